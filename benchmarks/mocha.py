"""Measure MoChA's WER and delay on the AN4 test set, with and without the latency losses.

They train for the same number of epochs, except that the delay constraint continues the `quantity`
run for a quarter as long. Each run has one thread. Runs are kept in FOLDER, and finished ones are
reused.

python benchmarks/mocha.py FOLDER
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import corpus, evaluate, print_hardware, sonant, with_interval

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--epochs", type=int, default=20)
options = parser.parse_args()

AN4, EXAMPLES = corpus("an4").resolve(), Path(__file__).resolve().parents[1] / "examples/mocha"
RUNS = {"mocha": ["--preset", "mocha"]}
RUNS |= {name: ["--config", EXAMPLES / f"{name}.yaml"] for name in ("quantity", "word-alignment")}


def train(name, arguments, epochs=options.epochs):
    """Train a run, unless it has finished."""
    if not Path(name, "report.html").exists():
        budget = ["--epochs", epochs, "--threads", 1]
        sonant("train", AN4, *arguments, *budget, "--out", name, "--quiet")


def run(name, *args):
    """Train a run, and print its streaming WER and delay with greedy and tuned decoding."""
    train(name, *args)
    for search in (["--greedy"], []):
        result = evaluate(name, AN4, "--stream", "--aligner", "offline", "--threads", 1, *search)
        print(name, *search, with_interval(result), flush=True)


print_hardware()
options.folder.mkdir(parents=True, exist_ok=True)
os.chdir(options.folder)
train("offline", [])
sonant("align", "offline", f"{AN4}:train", "--out", "words.ctm")
with ThreadPoolExecutor(os.cpu_count()) as pool:
    list(pool.map(run, RUNS, RUNS.values()))
constrained = ["--config", EXAMPLES / "delay-constraint.yaml", "--init", "quantity"]
run("delay-constraint", constrained, options.epochs / 4)
