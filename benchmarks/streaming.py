"""Measure a stream's speed on one core and its memory, over two hours of repeated AN4 clips.

python benchmarks/streaming.py MODEL
"""

import argparse
import itertools
import random
import resource
import time

import numpy as np
import torch
from common import corpus, print_hardware

import sonant
from sonant.audio.io import read_signal
from sonant.corpus.reader import read_corpus
from sonant.text.scoring import ErrorRates, UtteranceScore

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--minutes", type=float, default=120)
parser.add_argument("--piece", type=float, default=0.02, help="seconds fed at a time")
options = parser.parse_args()

torch.set_num_threads(1)
print_hardware()
utterances = read_corpus(corpus("an4"), "test").utterances
clips = [(utt.text, read_signal(utt.audio).resample(16_000)) for utt in utterances]
rounds = (random.Random(seed).sample(clips, len(clips)) for seed in itertools.count())
recognizer, size = sonant.load(options.model), round(16_000 * options.piece)
recognizer.stream().feed(clips[0][1])  # Loads the compiled kernels.

stream, refs, hyps = recognizer.stream(), [], []
marks = np.array([0.1, 0.5, 1]) * options.minutes  # The times at which to report.
started = time.perf_counter()
for text, samples in itertools.chain.from_iterable(rounds):  # With no pause between them.
    refs.append(text)
    for offset in range(0, len(samples), size):
        results = stream.feed(samples[offset : offset + size])
        hyps += [result.text for result in results if result.is_final]
    if stream.seconds >= 60 * marks[0]:
        speed = stream.seconds / (time.perf_counter() - started)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(
            f"{marks[0]:.0f} minutes: {speed:.0f}× real time, peak {peak / 1024:.0f} MB", flush=True
        )
        marks = marks[1:]
        if not len(marks):
            break
hyps += [result.text for result in stream.close()]
print(f"WER {ErrorRates([UtteranceScore('', ' '.join(refs), ' '.join(hyps))]).wer:.2f}%")
