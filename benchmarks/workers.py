"""Audio trained per second on AN4, by one worker and by two, each with one thread.

Each round runs all three in turn. The time is the clock's, between the first and last lines of
metrics, so it has the waiting and the exchanges in it.
"""

import argparse
import tempfile

import numpy as np
from common import corpus, print_hardware

import sonant

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--updates", type=int, default=120)
options = parser.parse_args()

BRIEF = {"validation.every": "100%", "validation.max_utterances": 2, "lm.enabled": False}
RUNS = {"one": (1, 31), "two, with a batch each": (2, 62), "two, sharing one": (2, 31)}


def speed(workers, seconds):
    with tempfile.TemporaryDirectory() as folder:
        own = {"overrides": BRIEF | {"batch.seconds": seconds}, "workers": workers, "threads": 1}
        run = sonant.train(corpus("an4"), out=folder, updates=options.updates, quiet=True, **own)
        first, *rest = (line for line in run.metrics() if line["event"] == "train")
    return sum(line["audio_seconds"] for line in rest) / (rest[-1]["elapsed"] - first["elapsed"])


print_hardware()
speeds = np.array([[speed(*one) for one in RUNS.values()] for _ in range(options.rounds)])
for name, own in zip(RUNS, speeds.T, strict=True):
    ratios = own / speeds[:, 0]
    print(f"{name}: {np.median(own):.0f}× real time, {np.median(ratios):.2f}× {ratios.round(2)}")
