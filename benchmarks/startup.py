"""Measure how long `sonant --help` takes."""

import statistics
import time

from common import print_hardware, sonant

seconds = []
for _ in range(21):
    started = time.perf_counter()
    sonant("--help")
    seconds.append(time.perf_counter() - started)
print_hardware()
print(f"sonant --help: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s")
