"""Test WER after a run of so many minutes with default settings, decoded greedily.

python benchmarks/accuracy.py an4 --minutes 5 --seeds 3
"""

import argparse
import statistics
import tempfile
import time

from common import corpus, evaluate, print_hardware, sonant

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("corpus", help="a folder in SONANT_DATA")
parser.add_argument("--minutes", type=float, required=True)
parser.add_argument("--seeds", type=int, default=1)
options, passed_on = parser.parse_known_args()

print_hardware()
data, rates = corpus(options.corpus), []
for seed in range(options.seeds):
    with tempfile.TemporaryDirectory() as run:
        started = time.monotonic()
        sonant(
            "train", data, "--out", run, "--minutes", options.minutes, "--seed", seed, *passed_on
        )
        seconds = time.monotonic() - started
        result = evaluate(run, f"{data}:test", "--greedy")
    low, high = result["wer_interval"]
    rates.append(result["wer"])
    print(
        f"seed {seed}: WER {result['wer']:.2f}% ({low:.1f} to {high:.1f}), "
        f"CER {result['cer']:.2f}%, trained in {seconds:.0f} s",
        flush=True,
    )
print(f"mean WER {statistics.fmean(rates):.2f}%")
