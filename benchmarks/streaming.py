"""A stream's speed on one core and its memory, over two hours of AN4's test set, again and again.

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
clips = [(one.text, read_signal(one.audio).resample(16_000)) for one in utterances]
rounds = (random.Random(seed).sample(clips, len(clips)) for seed in itertools.count())
recognizer, size = sonant.load(options.model), round(16_000 * options.piece)
recognizer.stream().feed(clips[0][1])  # Loads the compiled loops.

stream, said, heard, marks = recognizer.stream(), [], [], np.array([0.1, 0.5, 1]) * options.minutes
started = time.perf_counter()
for text, samples in itertools.chain.from_iterable(rounds):  # With no pause between them.
    said.append(text)
    for at in range(0, len(samples), size):
        heard += [one.text for one in stream.feed(samples[at : at + size]) if one.is_final]
    if stream.seconds >= 60 * marks[0]:
        speed, peak = (
            stream.seconds / (time.perf_counter() - started),
            resource.getrusage(0).ru_maxrss,
        )
        print(
            f"{marks[0]:.0f} minutes: {speed:.0f}× real time, peak {peak / 1024:.0f} MB", flush=True
        )
        if not len(marks := marks[1:]):
            break
heard += [one.text for one in stream.close()]
print(f"WER {ErrorRates([UtteranceScore('', ' '.join(said), ' '.join(heard))]).wer:.2f}%")
