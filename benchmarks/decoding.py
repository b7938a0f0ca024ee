"""Compare the beam search with flashlight-text and pyctcdecode, on wav2vec2's emissions.

python benchmarks/decoding.py [CORPUS] [--keep FOLDER]

All run on one thread. Each peer is tried with several weights and prunings, on the test data
itself. Its best is the fastest setting within 0.05 points of its lowest WER. sonant uses its
defaults.
"""

import argparse
import itertools
import logging
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyctcdecode
import torch
from common import books, corpus, print_hardware, sonant
from flashlight.lib.text import decoder as flashlight
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

from sonant.corpus.reader import read_corpus
from sonant.model.io import load_model
from sonant.recognition.alignment import compute_emissions
from sonant.recognition.decoding import load_language
from sonant.search.base import GreedySettings
from sonant.search.beam import BeamSettings
from sonant.search.scorers import Emissions, FrameScores
from sonant.text.scoring import ErrorRates, UtteranceScore

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("corpus", nargs="?", default="librispeech")
parser.add_argument("--keep", help="a folder for the LM and the emissions, which are slow to make")
options = parser.parse_args()
scratch = tempfile.TemporaryDirectory()
folder = Path(options.keep or scratch.name)

model = load_model("hf:facebook/wav2vec2-base-960h")
head, arpa, saved = model.text_head(), folder / "books.arpa", folder / f"{options.corpus}.npz"
utterances = read_corpus(corpus(options.corpus), "test").utterances
if not arpa.exists():
    sonant("lm", "train", books(), "--out", arpa)
if not saved.exists():
    emitted = compute_emissions(model, head, (utt.audio for utt in utterances))
    np.savez(saved, *(output.emissions.frames for output in emitted))
emissions, language = list(np.load(saved).values()), load_language(model, head, arpa)
audio_seconds = sum(map(len, emissions)) * head.frame_seconds
torch.set_num_threads(1)
print_hardware()


def run(name, decode, rounds=1):
    """Print and return a decoder's WER and its speed in the best round. Loading is not timed."""
    decode(emissions[0])
    seconds = []
    for _ in range(rounds):
        started, texts = time.perf_counter(), [decode(frames) for frames in emissions]
        seconds.append(time.perf_counter() - started)
    pairs = zip(utterances, texts, strict=True)
    scores = ErrorRates(UtteranceScore(utt.id, head.reference(utt), text) for utt, text in pairs)
    speed = audio_seconds / min(seconds)
    interval = "{:.1f} to {:.1f}".format(*scores.wer_interval())
    print(f"{name:<62} WER {scores.wer:5.2f}% ({interval}) {speed:7.0f}× real time", flush=True)
    return scores.wer, speed


def sonant_decoder(search):
    """Return a function that decodes an utterance's emissions with one of sonant's searches."""
    searcher = search.build(language)

    def decode(frames):
        [[best]] = searcher(FrameScores([Emissions(frames)]))
        return " ".join(word.word for word in best.words)

    return decode


def flashlight_decoders():
    """Return a function that builds flashlight-text's lexicon decoder for some settings."""
    words, blank = list(language.lm_word_ids), len(head.units)
    lm, trie = KenLM(str(arpa), Dictionary([*words, "<unk>"])), flashlight.Trie(blank + 1, 0)
    for index, word in enumerate(words):
        trie.insert(head.units.encode(f"{word} "), index, lm.score(lm.start(False), index)[1])
    trie.smear(flashlight.SmearingMode.MAX)

    def make(beam, weight, threshold, tokens):
        settings = flashlight.LexiconDecoderOptions(
            *(beam, tokens, threshold, weight, 0, -np.inf, 0, False, flashlight.CriterionType.CTC)
        )
        decoder = flashlight.LexiconDecoder(settings, trie, lm, 0, blank, len(words), [], False)

        def decode(frames):
            decoder.decode_begin()
            decoder.decode_step(frames.ctypes.data, *frames.shape)
            decoder.decode_end()
            return " ".join(words[i] for i in decoder.get_best_hypothesis().words if i >= 0)

        return decode

    return make


def pyctcdecode_decoders():
    """Return a function that builds pyctcdecode's decoder for some settings."""
    logging.getLogger("pyctcdecode").setLevel(logging.ERROR)
    decoder = pyctcdecode.build_ctcdecoder([*head.units.tokens, ""], str(arpa), alpha=0.5, beta=1)

    def make(beam, threshold, token_floor):
        settings = {"beam_prune_logp": -threshold, "token_min_logp": -token_floor}
        return partial(decoder.decode, beam_width=beam, **settings)

    return make


def race(peer, make, grid, beams):
    """Find the peer's best settings in the grid, and time sonant's searches against them."""
    tried = [dict(zip(grid, row, strict=True)) for row in itertools.product(*grid.values())]
    results = [
        run(f"  {' '.join(f'{k} {v}' for k, v in params.items())}", make(**params))
        for params in tried
    ]
    max_wer = min(wer for wer, _ in results) + 0.05
    best = tried[max((speed, i) for i, (wer, speed) in enumerate(results) if wer <= max_wer)[1]]
    _, peer_speed = run(f"{peer}, {' '.join(f'{k} {v}' for k, v in best.items())}", make(**best), 3)
    for beam in beams:
        _, speed = run(f"sonant, beam {beam.size}, {beam.vocabulary}", sonant_decoder(beam), 3)
        print(f"  {speed / peer_speed:.1f}× as fast as {peer}\n")


run("greedy", sonant_decoder(GreedySettings()))
make = flashlight_decoders()
for size in (50, 500):
    grid = {"beam": [size], "weight": [1.2, 2], "threshold": [25, 18, 14], "tokens": [29, 10, 5]}
    race(
        "flashlight-text",
        make,
        grid,
        [BeamSettings(size=size, vocabulary=kind) for kind in ("closed", "open")],
    )
grid = {"beam": [50], "threshold": [10, 7], "token_floor": [5, 3]}
race("pyctcdecode", pyctcdecode_decoders(), grid, [BeamSettings()])
