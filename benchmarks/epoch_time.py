"""Measure the time of an epoch and the peak memory as the corpus grows (Unix only).

python benchmarks/epoch_time.py [--copies 1 10 100]

Each corpus is AN4's training set over and over under new names, and the model stays the same.
"""

import argparse
import json
import tempfile
from pathlib import Path

from common import SONANT, corpus, measured, print_hardware, sonant, speed_of

from sonant.training.run_dir import Run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--copies", type=int, nargs="+", default=[1, 10, 100])
options = parser.parse_args()

print_hardware()
settings = "model.encoder={width: 80, layers: 6, dropout: 0.1}", "augment.specaugment.probability=1"
with tempfile.TemporaryDirectory() as scratch:
    manifest, source = Path(scratch, "corpus.jsonl"), f"{corpus('an4')}:train"
    sonant("data", "export", source, "--format", "jsonl", "--out", manifest)
    lines = [json.loads(line) for line in manifest.read_text().splitlines()]
    for copies in options.copies:
        rows = [row | {"id": f"{n}-{row['id']}"} for n in range(copies) for row in lines]
        manifest.write_text("".join(json.dumps(row) + "\n" for row in rows))
        run = Path(scratch, str(copies))
        sets = [f"--set={setting}" for setting in settings]
        seconds, peak, _ = measured(
            *SONANT, "train", manifest, "--preset=ctc", "--out", run, "--epochs", 1, *sets
        )
        metrics = Run(run).metrics()
        audio = sum(line["audio_seconds"] for line in metrics if line["event"] == "train")
        print(
            f"{audio / 3600:.1f} hours: {audio / speed_of(metrics):.1f} s for the epoch's updates, "
            f"{seconds:.0f} s for the command, {peak:.2f} GB",
            flush=True,
        )
