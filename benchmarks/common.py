"""Helpers that the benchmarks share, for finding corpora, running commands and timing them."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from sonant import train

SONANT = [sys.executable, "-m", "sonant"]


def corpus(name):
    """Return the path of a corpus in the folder that SONANT_DATA names."""
    if "SONANT_DATA" not in os.environ:
        sys.exit("Set SONANT_DATA to the folder that holds the corpora. See docs/performance.md.")
    return Path(os.environ["SONANT_DATA"], name)


def sonant(*arguments):
    """Run a `sonant` command, and return its standard output."""
    command = [*SONANT, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def evaluate(run, data, *options):
    """Run `sonant eval`, and return its JSON result."""
    return json.loads(sonant("eval", run, data, "--json", *options))


def print_hardware():
    """Print the processor, its SIMD level, the thread count and PyTorch's version."""
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = match[1] if match else platform.processor()
    print(
        f"{processor}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads, PyTorch {torch.__version__}"
    )


def books():
    """Return the path of the English text that language models are trained on."""
    return corpus("text") / "books.txt.xz"


def kichwa_chapters(parent, count, untranscribed=0):
    """Make a folder in `parent` with links to Kichwa's first training chapters, and return it.

    That many further chapters are there as recordings alone.
    """
    folder = parent / f"chapters-{count}{f'+{untranscribed}' if untranscribed else ''}"
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(1, count + untranscribed + 1):
        for file in corpus("kichwa/train").glob(f"Chapter{number}.*"):
            if (number <= count or file.suffix != ".eaf") and not (folder / file.name).exists():
                (folder / file.name).symlink_to(file.absolute())
    return folder


def rates(score):
    """Format a WER and a CER with their confidence intervals."""
    intervals = "{:.1f} to {:.1f}".format(*score["wer_interval"])
    text = f"WER {score['wer']:.1f} ({intervals}), CER {score['cer']:.1f}"
    return text + " ({:.1f} to {:.1f})".format(*score["cer_interval"])


def with_interval(result):
    """Format an evaluation's WER with its confidence interval, and a stream's delays."""
    text = "WER {wer:.2f}% ({wer_interval[0]:.1f} to {wer_interval[1]:.1f})"
    if "delay_median_seconds" in result:
        text += ", look-ahead {look_ahead_seconds} s, delay {delay_median_seconds} s (median)"
        text += " and {delay_p90_seconds} s (90%)"
    return text.format(**result)


def measured(*command, **options):
    """Run a command, and return its seconds, peak memory in GB and standard output (Unix only)."""
    started = time.perf_counter()
    # Use a small parent process, since a child's peak includes that of the process that started it.
    parent = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-S", "-c", parent, *map(str, command)]
    out = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout
    out, _, peak = out.strip().rpartition("\n")
    gigabytes = int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e9
    return time.perf_counter() - started, gigabytes, out


def cpu_minutes(*command, **options):
    """Run a command, and return the processor time of it and its children (Unix only)."""
    before = os.times()
    subprocess.run([*map(str, command)], check=True, **options)
    after = os.times()
    user = after.children_user - before.children_user
    return (user + after.children_system - before.children_system) / 60


def cached(stem, compute, *args):
    """Return the JSON result that is stored under this name, computing it first if need be."""
    if not (path := Path(f"{stem}.json")).exists():
        path.write_text(json.dumps(compute(*args)))
    print(stem.name, text := path.read_text(), flush=True)
    return json.loads(text)


def speed_of(metrics):
    """Return the seconds of audio trained per second spent on updates.

    The first line of metrics is left out, since it may include loading the compiled kernels.
    """
    lines = [line for line in metrics if line["event"] == "train"]
    lines = lines[1:] or lines
    seconds = sum(sum(line["seconds"].values()) for line in lines)
    return sum(line["audio_seconds"] for line in lines) / seconds


def training_speed(updates, data=None, overrides=None, config=None):
    """Train briefly, and return the seconds of audio trained per second of wall time.

    The run is not validated until its end.
    """
    overrides = {"validation.every": "100%", "watch.every": 10, "lm": None} | (overrides or {})
    overrides["lm.enabled"] = False
    with tempfile.TemporaryDirectory() as out:
        run = train(data, out=out, config=config, updates=updates, overrides=overrides, quiet=True)
        lines = [line for line in run.metrics() if line["event"] == "train"]
    audio = sum(line["audio_seconds"] for line in lines[1:])
    return audio / (lines[-1]["elapsed"] - lines[0]["elapsed"])
