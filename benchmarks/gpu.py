"""Measure the training speed of `conformer-paper` on a GPU, and its share of the peak FLOP/s.

Other arguments are recipe keys, such as compile=true. `--device cpu` only tries the script out: its
share is too low, because the compiled kernels' operations are not counted.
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
train_step, flops_per_audio_second = Task.train_step, []


def counting_train_step(*args):
    """Make an update. During the first, count the FLOPs for each second of audio."""
    if flops_per_audio_second:
        return train_step(*args)
    with FlopCounterMode(display=False) as counter:
        result = train_step(*args)
    flops_per_audio_second.append(counter.get_total_flops() / result.audio_seconds)
    return result


print_hardware()
Task.train_step = counting_train_step
with tempfile.TemporaryDirectory() as folder:
    kwargs = {"preset": "conformer-paper", "overrides": SETTINGS, "device": options.device}
    run = sonant.train(corpus("librispeech"), out=folder, updates=options.updates, **kwargs)
    first, *rest = (line for line in run.metrics() if line["event"] == "train")
speed = sum(line["audio_seconds"] for line in rest) / (rest[-1]["elapsed"] - first["elapsed"])
size = 1024 if options.device == "cpu" else 8192
matrix = torch.randn(size, size, device=options.device, dtype=getattr(torch, precision))
timer = Timer("x @ x", globals={"x": matrix}, num_threads=torch.get_num_threads())
peak = 2 * size**3 / timer.blocked_autorange(min_run_time=1).median
share = speed * flops_per_audio_second[0] / peak
print(f"{speed:,.0f}× real time, {share:.0%} of {peak / 1e12:.2f} TFLOP/s")
