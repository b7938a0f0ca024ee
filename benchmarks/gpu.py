"""`conformer-paper` on a GPU: audio trained per second, and its share of the peak matrix rate.

Other options are keys for the recipe, such as compile=true. This has never been run on a GPU.
`--device cpu` only tries the script out: its share is too low, as compiled loops go uncounted.
"""

import argparse
import sys
import tempfile

import torch
from common import corpus, print_hardware
from torch.utils.benchmark import Timer
from torch.utils.flop_counter import FlopCounterMode

import sonant
from sonant.training.optim.optimizers import best_gpu_precision
from sonant.training.step import Task

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("settings", nargs="*")
parser.add_argument("--device", default="cuda")
parser.add_argument("--updates", type=int, default=100)
options = parser.parse_args()
if options.device != "cpu" and not torch.cuda.is_available():
    sys.exit(print("Skipped: there is no GPU."))

precision = "float32" if options.device == "cpu" else best_gpu_precision()
SETTINGS = ["accumulate=1", "batch.seconds=600", f"precision={precision}", "lm.enabled=false"]
SETTINGS += [f"model.heads.{name}.units.size=1000" for name in ("ctc", "attention")]
SETTINGS += ["validation={every: 100%, max_utterances: 2, train_sample: 0}", "checkpoints=null"]
SETTINGS += ["model.decode.search=greedy"]
SETTINGS += [f"watch.every={max(options.updates // 5, 1)}", *options.settings]
update, counted = Task.train_step, []


def counting(*given):
    """The first update's multiplications for each second of its audio."""
    if counted:
        return update(*given)
    with FlopCounterMode(display=False) as counter:
        outcome = update(*given)
    counted.append(counter.get_total_flops() / outcome.audio_seconds)
    return outcome


print_hardware()
Task.train_step = counting
with tempfile.TemporaryDirectory() as folder:
    own = {"preset": "conformer-paper", "overrides": SETTINGS, "device": options.device}
    run = sonant.train(corpus("librispeech"), out=folder, updates=options.updates, **own)
    first, *rest = (line for line in run.metrics() if line["event"] == "train")
speed = sum(line["audio_seconds"] for line in rest) / (rest[-1]["elapsed"] - first["elapsed"])
size = 1024 if options.device == "cpu" else 8192
matrix = torch.randn(size, size, device=options.device, dtype=getattr(torch, precision))
timer = Timer("x @ x", globals={"x": matrix}, num_threads=torch.get_num_threads())
peak = 2 * size**3 / timer.blocked_autorange(min_run_time=1).median
print(f"{speed:,.0f}× real time, {speed * counted[0] / peak:.0%} of {peak / 1e12:.2f} TFLOP/s")
