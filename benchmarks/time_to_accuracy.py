"""Measure greedy test WER against wall time, for sonant and for ESPnet's Conformer.

python benchmarks/time_to_accuracy.py FOLDER [--plot docs/race.svg]

Both have the same training and validation utterances, and the same threads. Each of sonant's points
is a whole `sonant train` command with its defaults, after one that compiles its kernels. ESPnet's
are from one run for each seed, with the best settings of several trials, whose time is not counted.
It takes over two hours. What FOLDER already holds is not done again, so empty it after a change.
"""

import argparse
import shutil
import statistics
import time
from dataclasses import replace
from pathlib import Path

import espnet_peer
from common import cached, corpus, evaluate, print_hardware, sonant
from matplotlib.figure import Figure

from sonant.corpus.holdout import hold_out
from sonant.corpus.reader import read_corpus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--corpus", default="an4")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--ours", type=float, nargs="+", default=[0.5, 1, 2, 5], help="minutes")
parser.add_argument("--theirs", type=float, nargs="+", default=[1, 2, 5, 10, 20], help="minutes")
parser.add_argument("--trial", type=float, default=3, help="minutes")
parser.add_argument("--plot", type=Path)
options = parser.parse_args()

# One setting at a time is changed from the best so far.
TRIALS = [{}, {"rate": 0.008}, {"rate": 0.002}, {"dropout": 0.0}, {"width": 64}, {"width": 144}]


def trial(settings):
    """Return ESPnet's validation CER after a short run with these settings."""
    [model] = espnet_peer.train(settings, training, valid, [options.trial], seed=0)
    return model.score(valid).cer


def espnet_points(settings, seed):
    """Train ESPnet once, and return its scores at each of its time limits."""
    models = espnet_peer.train(settings, training, valid, options.theirs, seed)
    scores = [(model.score(test), model.score(valid).cer) for model in models]
    return [
        {"minutes": minutes, "wer": rates.wer, "interval": rates.wer_interval(), "valid_cer": cer}
        for minutes, (rates, cer) in zip(options.theirs, scores, strict=True)
    ]


def cached_espnet_points(settings, seed):
    stem = options.folder / f"espnet-dropout{settings.dropout}-{seed}"
    return cached(stem, espnet_points, settings, seed)


def sonant_points(seed):
    """Train sonant once for each of its time limits, and return the scores."""
    points, run = [], options.folder / "run"
    for minutes in options.ours:
        shutil.rmtree(run, ignore_errors=True)
        started = time.monotonic()
        sonant("train", data, "--preset=ctc", "--out", run, "--seed", seed, "--minutes", minutes)
        taken, greedy = (time.monotonic() - started) / 60, evaluate(run, data, "--greedy")
        tuned = evaluate(run, data)
        points.append(
            {"minutes": taken, "wer": greedy["wer"], "interval": greedy["wer_interval"]}
            | {"tuned": tuned["wer"], "tuned_interval": tuned["wer_interval"]}
        )
    return points


def mean(points, key):
    """Average a figure, or both ends of an interval, over the seeds."""
    values = [point[key] for point in points]
    if isinstance(values[0], list):
        return [round(statistics.mean(side), 1) for side in zip(*values, strict=True)]
    return round(statistics.mean(values), 2)


def plot(curves):
    """Plot each system's mean WER against time, with the range over the seeds."""
    axes = (figure := Figure(figsize=(6, 3.4), layout="constrained")).add_subplot()
    for (name, seeds), colour in zip(curves.items(), ("#0b6bcb", "#888"), strict=True):
        columns = list(zip(*seeds, strict=True))
        means = [[mean(points, key) for points in columns] for key in ("minutes", "wer")]
        axes.plot(*means, "o-", color=colour, label=name)
        wers = [[point["wer"] for point in points] for points in columns]
        axes.fill_between(means[0], [*map(min, wers)], [*map(max, wers)], color=colour, alpha=0.15)
    axes.set(xscale="log", yscale="log", xlabel="Minutes of wall time")
    axes.set_ylabel(f"Greedy WER on the {options.corpus.upper()} test (%)")
    times, rates = sorted({*options.ours, *options.theirs}), [5, 10, 20, 50, 100]
    axes.set_xticks(times, [f"{minutes:g}" for minutes in times])
    axes.set_yticks(rates, rates)
    axes.minorticks_off()
    axes.grid(color="#eee")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, title=f"Mean and range of {options.seeds} seeds")
    figure.savefig(options.plot or options.folder / "race.svg", metadata={"Date": None})


print_hardware()
options.folder.mkdir(parents=True, exist_ok=True)
data = corpus(options.corpus)
split = hold_out(read_corpus(data, "train").utterances)
training, valid_utts = split.training, split.validation
valid, test = espnet_peer.Data(valid_utts), espnet_peer.Data(read_corpus(data, "test").utterances)

best, lowest = espnet_peer.Settings(), float("inf")
for number, change in enumerate(TRIALS):
    print(settings := replace(best, **change))
    if (cer := cached(options.folder / f"trial-{number}", trial, settings)) < lowest:
        best, lowest = settings, cer
# A short trial cannot tell how much dropout a long run needs.
finalists = [replace(best, dropout=dropout) for dropout in (0.0, 0.1)]
best = min(finalists, key=lambda settings: cached_espnet_points(settings, 0)[-1]["valid_cer"])
print("ESPnet's best:", best)

shutil.rmtree(options.folder / "run", ignore_errors=True)
sonant("train", data, "--preset=ctc", "--out", options.folder / "run", "--updates", 1)
curves = {"sonant": [], "ESPnet's Conformer": []}
for seed in range(options.seeds):
    curves["sonant"].append(cached(options.folder / f"sonant-{seed}", sonant_points, seed))
    curves["ESPnet's Conformer"].append(cached_espnet_points(best, seed))
for name, seeds in curves.items():
    for points in zip(*seeds, strict=True):
        print(name, {key: mean(points, key) for key in points[0]})
plot(curves)
