"""Train a model, and measure its test WER with greedy decoding and with the tuned search.

Other options are passed to `sonant train`.

python benchmarks/accuracy.py an4 --minutes 5 --seeds 3
"""

import argparse
import tempfile
import time

from common import corpus, evaluate, print_hardware, sonant, with_interval

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("corpus", help="a folder in SONANT_DATA")
parser.add_argument("--seeds", type=int, default=1)
parser.add_argument("--aligner", help="score as a stream, with this offline model's word times")
parser.add_argument("--keep", help="a folder to keep the runs in")
options, extra_args = parser.parse_known_args()

print_hardware()
data = corpus(options.corpus)
stream = ["--stream", "--aligner", options.aligner] if options.aligner else []
for seed in range(options.seeds):
    with tempfile.TemporaryDirectory() as scratch:
        run, started = f"{options.keep or scratch}/{seed}", time.monotonic()
        sonant("train", data, "--out", run, "--seed", seed, *extra_args)
        seconds = time.monotonic() - started
        greedy, tuned = (
            with_interval(evaluate(run, data, *stream, *flags)) for flags in (["--greedy"], [])
        )
    print(f"seed {seed}, {seconds:.0f} s: greedy {greedy}; as tuned {tuned}", flush=True)
