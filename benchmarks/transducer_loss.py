"""Time the pruned RNN-T loss and its gradient, against scoring the whole lattice in PyTorch.

The peer is given its best: the same layers, no more than a log-softmax and one gather over the
lattice, and our own compiled sum over the paths. Each runs in a fresh process, whose growth in peak
memory is reported (Linux only).
"""

import argparse
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from common import print_hardware

from sonant.kernels.losses.rnnt_loss import rnnt_log_likelihood
from sonant.model.heads.transducer import Joiner
from sonant.model.taps import Frames

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=256)
parser.add_argument("--only", choices=["whole", "pruned"])
options = parser.parse_args()

BATCH, FRAMES, TOKENS, CLASSES = 8, 250, 60, 500


def whole(joiner, frames, predicted, targets, target_lengths):
    """Compute each utterance's loss from the joiner's output over the whole lattice."""
    summed = joiner.hear(frames.values)[:, :, None] + joiner.recall(predicted)[:, None]
    log_probs = joiner.output(summed.tanh_()).log_softmax(dim=3)
    next_tokens = torch.nn.functional.pad(targets, (0, 1))
    classes = torch.stack([torch.full_like(next_tokens, CLASSES - 1), next_tokens], dim=2)
    arcs = log_probs.gather(3, classes[:, None].expand(-1, log_probs.size(1), -1, -1))
    return -rnnt_log_likelihood(arcs, frames.lengths, target_lengths)[0]


def pruned(joiner, *batch):
    """Compute each utterance's pruned loss, plus half of the simple joiner's loss."""
    pruned_loss, simple_loss = joiner.losses(*batch)
    return pruned_loss + 0.5 * simple_loss


def step(loss, joiner, frames, tokens):
    """Return the seconds that a forward and a backward pass take on random inputs."""
    values = torch.randn(BATCH, frames, options.width, requires_grad=True)
    predicted = torch.randn(BATCH, tokens + 1, options.width, requires_grad=True)
    targets, target_lengths = (
        torch.randint(CLASSES - 1, (BATCH, tokens)),
        torch.full([BATCH], tokens),
    )
    started = time.perf_counter()
    encoded = Frames(values, torch.full([BATCH], frames))
    loss(joiner, encoded, predicted, targets, target_lengths).sum().backward()
    return time.perf_counter() - started


def megabytes(field):
    """Return a field of this process's memory status, in MB."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


if options.only:
    run = globals()[options.only], Joiner(*[options.width] * 3, CLASSES, band=5)
    step(*run, 8, 6)
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    before = megabytes("VmRSS")
    seconds = [step(*run, FRAMES, TOKENS) for _ in range(6)]
    print(statistics.median(seconds[1:]), megabytes("VmHWM") - before)
else:
    print_hardware()
    results = {}
    for name in ("whole", "pruned"):
        out = subprocess.check_output([sys.executable, *sys.argv, "--only", name], text=True)
        seconds, memory = results[name] = [float(figure) for figure in out.split()]
        speed, share = results["whole"][0] / seconds, memory / results["whole"][1]
        print(f"{name}: {1000 * seconds:.0f} ms ({speed:.1f}×), {memory:.0f} MB ({share:.0%})")
