"""Seconds of AN4 trained per second, against ESPnet's Conformer of the same width, depth and
frame rate (40 ms).

Our figure comes from a real run, and counts loading, augmentation, both CTC heads and Muon.
ESPnet gets its fair best: features made and padded in advance, the same 40 bins and narrow
feed-forward layers, one CTC head, fused AdamW, and the fastest of several batch sizes and
attention kinds. Rounds alternate, so a noisy machine slows both alike.
"""

import argparse
import itertools
import statistics
import tempfile
import time

import torch
from common import corpus, print_hardware
from espnet2.asr.ctc import CTC
from espnet2.asr.encoder.conformer_encoder import ConformerEncoder
from espnet2.asr.specaug.specaug import SpecAug

import sonant
from sonant.audio.reading import read_signal
from sonant.corpus.batching import BatchSettings, Sampler, pad
from sonant.corpus.reading import read_corpus
from sonant.model.frontends.logmel import LogMelSettings
from sonant.text.policy import TextPolicy
from sonant.text.units import CharacterSettings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=80)
parser.add_argument("--layers", type=int, default=6)
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()

ATTENTION = {
    "relative": {"pos_enc_layer_type": "rel_pos", "selfattention_layer_type": "rel_selfattn"},
    "absolute": {"pos_enc_layer_type": "abs_pos", "selfattention_layer_type": "selfattn"},
}


def ours(encoder, **settings):
    shape = {"kind": encoder, "width": options.width, "layers": options.layers, "stride": 4}
    overrides = {
        "model.encoder": shape | {"expansion": 2, "dropout": 0.1} | settings,
        "augment.specaugment.probability": 1,
        "validation.every": "100%",
    }
    with tempfile.TemporaryDirectory() as out:
        run = sonant.train(corpus("an4"), out=out, updates=250, overrides=overrides, quiet=True)
        lines = [line for line in run.metrics() if line["event"] == "train"]
    audio = sum(line["audio_seconds"] for line in lines[1:])
    return audio / (lines[-1]["elapsed"] - lines[0]["elapsed"])


def peer_batches(batch_seconds):
    seconds = [len(one) / 100 for one in features]
    sampler = Sampler(seconds, BatchSettings(seconds=batch_seconds), seed=0)
    batches = []
    for indices in (sampler[position] for position in range(sampler.per_pass)):
        texts = [targets[index] for index in indices]
        padded = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-1)
        counts = torch.tensor([len(text) for text in texts])
        batches.append((*pad([features[index] for index in indices]), padded, counts))
    return batches


def peer(batch_seconds, attention, seconds):
    encoder = ConformerEncoder(
        input_size=40,
        output_size=options.width,
        attention_heads=2,
        linear_units=2 * options.width,
        num_blocks=options.layers,
        macaron_style=True,
        rel_pos_type="latest",
        cnn_module_kernel=15,
        use_flash_attn=False,
        **ATTENTION[attention],
    )
    ctc = CTC(len(units) + 1, options.width)
    augment = SpecAug(apply_time_warp=False, freq_mask_width_range=6, time_mask_width_range=15)
    parameters = [*encoder.parameters(), *ctc.parameters()]
    optimizer = torch.optim.AdamW(parameters, 1e-3, fused=True)

    def step(inputs, lengths, texts, counts):
        encoded, frames, _ = encoder(*augment(inputs.clone(), lengths))
        optimizer.zero_grad()
        ctc(encoded, frames, texts, counts).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 5, foreach=True)
        optimizer.step()
        return int(lengths.sum()) / 100

    # One pass first, so that the convolutions have been compiled for every shape.
    batches = peer_batches(batch_seconds)[: int(seconds * 200 / batch_seconds)]
    for batch in batches:
        step(*batch)
    started = time.perf_counter()
    return sum(step(*batch) for batch in batches) / (time.perf_counter() - started)


print_hardware()
utterances = read_corpus(corpus("an4"), "train").utterances
frontend = LogMelSettings().build()
features = [frontend.extract(read_signal(utterance.audio)) for utterance in utterances]
units = CharacterSettings().learn(
    [utterance.text for utterance in utterances], TextPolicy(case="keep")
)
targets = [torch.tensor(units.encode(utterance.text)) + 1 for utterance in utterances]

trials = {one: peer(*one, seconds=3) for one in itertools.product((20, 40, 80), ATTENTION)}
for (batch_seconds, attention), speed in trials.items():
    print(f"ESPnet, batches of {batch_seconds} s, {attention} positions: {speed:.0f}×")
best = max(trials, key=trials.get)
contenders = {
    "ESPnet's Conformer": lambda: peer(*best, seconds=10),
    "sonant, lean (the default)": lambda: ours("lean"),
    "sonant, lean with attention": lambda: ours("lean", attention_every=2),
    "sonant, Conformer": lambda: ours("conformer"),
}
rounds = [{name: run() for name, run in contenders.items()} for _ in range(options.rounds)]
medians = {name: statistics.median(one[name] for one in rounds) for name in contenders}
baseline = next(iter(medians.values()))
for name, speed in medians.items():
    spread = ", ".join(f"{one[name]:.0f}" for one in rounds)
    print(f"{name}: {speed:.0f}× real time ({spread}); {speed / baseline:.2f}× ESPnet")
