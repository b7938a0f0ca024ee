"""Measure how much faster a run trains on several threads than on one.

python benchmarks/thread_scaling.py RUN [--threads 2]

By Amdahl's law, the speed-up gives the share of an update that does not run in parallel (the
Karp-Flatt metric), and that share predicts the speed-up on more cores. The prediction is an upper
bound, since the cost of summing the threads' gradients grows with their number.
"""

import argparse
import statistics
from pathlib import Path

from common import print_hardware, training_speed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path, help="its recipe is trained again, briefly")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--updates", type=int, default=200, help="in each round")
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()

print_hardware()
recipe, ratios = options.run / "recipe.yaml", []
for _ in range(options.rounds):
    one, several = (
        training_speed(options.updates, overrides={"threads": threads}, config=recipe)
        for threads in (1, options.threads)
    )
    ratios.append(several / one)
    print(f"{one:.0f}× real time on one thread, and {several:.0f}× on {options.threads}")
ratio = statistics.median(ratios)
serial = (options.threads / ratio - 1) / (options.threads - 1)
print(f"Median speed-up: {ratio:.2f}×, so {serial:.0%} of an update on one thread is serial")
for cores in (4, 8, 16):
    print(f"That predicts at most {1 / (serial + (1 - serial) / cores):.1f}× on {cores} cores")
