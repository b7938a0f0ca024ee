"""Measure how fast a loaded model transcribes a corpus's test files.

python benchmarks/transcription.py MODEL [--corpus an4]
"""

import argparse
import statistics
import time

from common import corpus, print_hardware

import sonant
from sonant.corpus.reader import read_corpus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--corpus", default="an4")
parser.add_argument("--rounds", type=int, default=9)
options = parser.parse_args()

print_hardware()
files = [str(utt.audio) for utt in read_corpus(corpus(options.corpus), "test").utterances]
# Greedy decoding goes first, so that its first round includes whatever a fresh process loads.
for name, is_greedy in {"Greedy": True, "With its LM": False}.items():
    recognizer, speeds = sonant.load(options.model, greedy=is_greedy), []
    for _ in range(options.rounds):
        started = time.perf_counter()
        seconds = sum(transcript.duration for transcript in recognizer.transcribe(files))
        speeds.append(seconds / (time.perf_counter() - started))
    print(
        f"{name}: {statistics.median(speeds):.0f}× real time at the median, "
        f"and {speeds[0]:.0f}× the first time"
    )
