"""Measure the audio trained per second by one worker and by two, each with one thread.

Two separate runs at once show the most that two cores can give. Each round runs all in turn. The
time is the clock's, between lines of metrics, so it has the waiting and the exchanges in it.
Other options are keys for the recipe.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from common import corpus, print_hardware, sonant

from sonant import Run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("settings", nargs="*")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--updates", type=int, default=200)
options = parser.parse_args()

BRIEF = ["validation={every: 100%, max_utterances: 2}", "lm.enabled=false", "watch.every=10"]
RUNS = {"one": [1], "two workers": [2], "two separate runs": [1, 1]}


def speed(workers):
    """Return the speed of a run in which each worker has a batch of the usual size."""
    keys = [f"--set={key}" for key in (*BRIEF, f"batch.seconds={31 * workers}", *options.settings)]
    with tempfile.TemporaryDirectory() as folder:
        flags = "--workers", workers, "--threads", 1, "--updates", options.updates, "--quiet"
        sonant("train", corpus("an4"), "--out", folder, *flags, *keys)
        first, *rest = (line for line in Run(folder).metrics() if line["event"] == "train")
    return sum(line["audio_seconds"] for line in rest) / (rest[-1]["elapsed"] - first["elapsed"])


print_hardware()
with ThreadPoolExecutor(2) as pool:
    rounds = range(options.rounds)
    speeds = np.array([[sum(pool.map(speed, counts)) for counts in RUNS.values()] for _ in rounds])
for name, column in zip(RUNS, speeds.T, strict=True):
    ratios = column / speeds[:, 0]
    print(f"{name}: {np.median(column):.0f}× real time, {np.median(ratios):.2f}× {ratios.round(2)}")
