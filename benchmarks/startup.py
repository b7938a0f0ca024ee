"""Measure how long `sonant --help` takes, and how long training on AN4 takes to its first update.

The first run is as if sonant had just been installed: nothing is compiled and nothing is cached.
It goes on for a minute, and the later runs find what it has left.
"""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from common import SONANT, corpus, print_hardware, sonant


def seconds_to_first_update(folder, name, is_finished):
    """Start a run of one minute, and return the time until it logs an update."""
    caches = {"NUMBA_CACHE_DIR": str(folder / "compiled"), "SONANT_CACHE": str(folder / "cache")}
    options = "--preset", "ctc", "--minutes", "1", "--set", "watch.every=1", "--quiet"
    command = [*SONANT, "train", corpus("an4"), "--out", folder / name, *options]
    metrics, started = folder / name / "metrics.jsonl", time.perf_counter()
    with subprocess.Popen(command, env=os.environ | caches) as process:
        while not (metrics.exists() and metrics.stat().st_size):
            assert process.poll() is None, "training has failed"
            time.sleep(0.02)
        seconds = time.perf_counter() - started
        if not is_finished:
            process.kill()
    return seconds


print_hardware()
seconds = []
for _ in range(21):
    started = time.perf_counter()
    sonant("--help")
    seconds.append(time.perf_counter() - started)
print(f"sonant --help: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s")
with tempfile.TemporaryDirectory() as scratch:
    first, *later = (seconds_to_first_update(Path(scratch), f"run{n}", n == 0) for n in range(6))
print(f"To the first update, just installed: {first:.1f} s")
print(f"Afterwards: median {statistics.median(later):.1f} s, slowest {max(later):.1f} s")
