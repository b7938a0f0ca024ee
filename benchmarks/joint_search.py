"""Time the joint CTC/attention search against ESPnet's BatchBeamSearch.

Both have a Transformer decoder of the same size with random weights, the same encoder output,
vocabulary, beam and CTC weight, and must write the same number of tokens. Our threshold is off, so
that both beams stay full. ESPnet searches one utterance at a time, which is all that it can; we are
timed in that way too. Our time includes finding the words and their times. Rounds alternate.
"""

import argparse
import logging
import statistics
import time

import torch
from common import print_hardware
from espnet.nets.batch_beam_search import BatchBeamSearch
from espnet.nets.scorers.ctc import CTCPrefixScorer
from espnet2.asr.ctc import CTC
from espnet2.asr.decoder.transformer_decoder import TransformerDecoder

from sonant.model.model import Model, ModelSettings
from sonant.model.taps import Frames
from sonant.search.joint import JointSettings
from sonant.search.lexicon import SearchLexicon

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--beam", type=int, default=10)
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()

UTTERANCES, CTC_WEIGHT, HEADS = 8, 0.3, 4
SIZES = {  # The width, the layers, the units, the frames of 40 ms and the tokens to write.
    "small, letters, 3 s": (128, 2, 28, 75, 30),
    "small, letters, 10 s": (128, 2, 28, 250, 150),
    "large, subwords, 10 s": (256, 6, 5000, 250, 35),
}


def espnet_search(encoded, width, layers, units, tokens):
    """Return a function that runs ESPnet's search on every utterance, and its decoder."""
    size = units + 2  # With the blank and the end.
    decoder = TransformerDecoder(size, width, HEADS, 4 * width, layers)
    decoder.output_layer.bias.data[[0, -1]] = -1e4
    scorers = {"decoder": decoder, "ctc": CTCPrefixScorer(CTC(size, width), size - 1)}
    weights = {"decoder": 1 - CTC_WEIGHT, "ctc": CTC_WEIGHT}
    search = BatchBeamSearch(
        scorers, weights, options.beam, size, size - 1, size - 1, pre_beam_score_key="full"
    ).eval()

    def run():
        for frames in encoded:
            assert len(search(frames, maxlenratio=-tokens)[0].yseq) == tokens + 2

    return run, decoder


def sonant_search(encoded, width, layers, units, tokens, batch_size):
    """Return a function that runs sonant's search on every utterance, and its attention head."""
    decoder = {"kind": "transformer", "width": width, "layers": layers, "heads": HEADS}
    heads = {"attention": {"kind": "attention", "decoder": decoder}, "ctc": "ctc"}
    settings = ModelSettings.parse({"encoder": {"width": width, "layers": 1}, "heads": heads})
    symbols = [f" w{number}" for number in range(units)]
    model = Model(settings, {name: {"symbols": symbols} for name in heads}).eval()
    head, seconds = model.text_head(), 0.04 * encoded.size(1)
    head.output.bias.data[-1] = -1e4
    rate = (tokens - 9.5) / seconds  # Ten more are always allowed.
    search = JointSettings(size=options.beam, ctc_weight=CTC_WEIGHT, threshold=1e3, max_rate=rate)
    searcher = search.build(SearchLexicon(head.units, settings.text))

    def run():
        for batch in encoded.split(batch_size):
            frames = Frames(batch, torch.full([len(batch)], batch.size(1)))
            for [best] in searcher(model.scorer(head, {"encoder": frames})):
                assert len(best.words) == tokens

    return run, head


logging.disable()  # ESPnet warns of every hypothesis that reaches the limit.
print_hardware()
for name, (width, layers, units, frames, tokens) in SIZES.items():
    torch.manual_seed(0)
    shape = torch.randn(UTTERANCES, frames, width), width, layers, units, tokens
    systems = {
        "ESPnet": espnet_search(*shape),
        "alone": sonant_search(*shape, 1),
        "batched": sonant_search(*shape, UTTERANCES),
    }
    times = {system: [] for system in systems}
    with torch.inference_mode():
        for _ in range(options.rounds + 1):
            for system, (run, _) in systems.items():
                started = time.perf_counter()
                run()
                times[system].append((time.perf_counter() - started) / UTTERANCES)
    medians = {system: statistics.median(seconds[1:]) for system, seconds in times.items()}
    print(name)
    for system, (_, network) in systems.items():
        millions = sum(param.numel() for param in network.parameters()) / 1e6
        ratio = medians["ESPnet"] / medians[system]
        print(
            f"  {system}: {millions:.2f}M, {1000 * medians[system]:.0f} ms, {ratio:.1f}×",
            flush=True,
        )
