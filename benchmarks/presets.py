"""Train every preset on AN4 with the same budget, and print the table of docs/presets.md.

python benchmarks/presets.py FOLDER [--minutes 5] [PRESET …]

What FOLDER already holds is not done again. The groups are the speakers, and the unlabelled audio
is the training set. `pretrain` shares its budget equally with a `ctc` run that starts from it, and
`lm` with the `ctc` run that it helps.
"""

import argparse
import json
import shutil
import subprocess
from pathlib import Path

from common import corpus, evaluate, print_hardware, sonant, speed_of

from sonant.model.io import load_model
from sonant.training.config.loader import list_presets
from sonant.training.run_dir import Run

# AN4 has no untranscribed audio, and a large encoder would not get through it in minutes.
COMPARED = [name for name in list_presets() if name not in ("self-training", "low-resource")]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("presets", nargs="*", default=COMPARED)
parser.add_argument("--minutes", type=float, default=5)
options = parser.parse_intermixed_args()
AN4 = corpus("an4")


def train(name, run):
    """Train a preset in the folder `run`, and return the finished `Run`."""
    flags, minutes = ["--preset", name], options.minutes
    if name in ("pretrain", "lm"):
        first, minutes = run / "first", minutes / 2
        sonant("train", AN4, "--out", first, "--minutes", minutes, *flags)
        flags = ["--init", first] if name == "pretrain" else ["--set", f"lm.neural=[{first}]"]
    if name.startswith("accent"):
        flags += ["--group-by", "speaker"]
    if name.startswith("joint"):
        flags += ["--data", f"unlabelled={AN4}"]
    sonant("train", AN4, "--out", run / "run", "--minutes", minutes, *flags)
    return Run(run / "run")


def measure(name):
    """Train and evaluate a preset, and return its figures."""
    shutil.rmtree(options.folder / name, ignore_errors=True)
    model = load_model(run := train(name, options.folder / name))
    results = {"greedy": evaluate(run.path, AN4, "--greedy"), "tuned": evaluate(run.path, AN4)}
    if model.chunk_frames():
        aligner = options.folder / "ctc/run"
        results["stream"] = evaluate(run.path, AN4, "--stream", "--aligner", aligner)
    return results | {
        "parameters": sum(param.numel() for param in model.parameters()),
        "megabytes": run.model_path.stat().st_size / 1e6,
        "training": speed_of(run.metrics()),
        "minutes": run.metrics()[-1]["elapsed"] / 60,
    }


def row(name, results):
    """Format a preset's figures as a row of the Markdown table."""

    def rate(result):
        return "{:.1f} ({:.1f} to {:.1f})".format(result["wer"], *result["wer_interval"])

    def speed(times):
        return f"{times:,.{int(times < 10)}f}×"

    tuned, delay = results["tuned"], results.get("stream", {}).get("delay_median_seconds")
    cells = [f"`{name}`", rate(results["greedy"]), rate(tuned), speed(results["training"])]
    cells.append(speed(tuned["audio_seconds"] / tuned["decode_seconds"]))
    cells += (
        f"{results['parameters'] / 1e6:.2f}M",
        "" if delay is None else f"{1000 * delay:.0f} ms",
    )
    return f"| {' | '.join(cells)} |"


print_hardware()
options.folder.mkdir(parents=True, exist_ok=True)
print("| Preset | Greedy WER | As tuned | Training | Decoding | Parameters | Delay |")
print("|---" * 7 + "|")
for name in dict.fromkeys(["ctc", *options.presets]):  # `ctc` is the streams' aligner.
    try:
        if not (path := options.folder / f"{name}.json").exists():
            path.write_text(json.dumps(measure(name)))
        print(row(name, json.loads(path.read_text())), flush=True)
    except subprocess.CalledProcessError as error:
        print(f"| `{name}` | It exited {error.returncode} |", flush=True)
