"""Measure the FLOP/s of a run's training step, as a share of the machine's peak.

The peak is the best rate at which PyTorch, oneDNN or NumPy multiplies large float32 matrices on the
same threads.

python benchmarks/utilisation.py RUN

Only the model's own matrix products on real frames are counted: no padding, depthwise convolution,
attention, loss or optimiser. The time is that of everything, from loading to the optimiser.
"""

import argparse
import statistics
import timeit
from pathlib import Path

import torch
from common import print_hardware, training_speed
from torch.utils.flop_counter import FlopCounterMode

from sonant.model.io import load_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path, help="its recipe is trained again, briefly")
parser.add_argument("--updates", type=int, default=200, help="in each round")
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()


def best_rates(size):
    """Return each library's FLOP/s when it multiplies square matrices of this size."""
    plain = torch.randn(size, size)
    array, blocked = plain.numpy(), plain.to_mkldnn()
    ways = {
        "PyTorch": lambda: plain @ plain,
        "oneDNN": lambda: torch._C._nn.mkldnn_linear(blocked, blocked),
        "NumPy": lambda: array @ array,
    }
    return {
        name: 2 * size**3 / min(timeit.repeat(way, number=1, repeat=4))
        for name, way in ways.items()
    }


def operations_a_second(model, seconds=60):
    """Count the FLOPs of a forward and a backward pass, for each second of audio.

    The model must not have the fused kernels, whose operations PyTorch cannot count.
    """
    frames = round(seconds / model.frontend.axes.frame_seconds)
    inputs = torch.randn(1, frames, model.frontend.width)
    with FlopCounterMode(display=False) as counter:
        taps = model.requires_grad_()(inputs, torch.tensor([frames]))
        sum(head.logits(taps).sum() for head in model.heads.values()).backward()
    counts = counter.get_flop_counts()["Global"]
    return (counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm]) / seconds


print_hardware()
operations, shares = operations_a_second(load_model(options.run)), []
for _ in range(options.rounds):
    best, name = max((rate, name) for n in (2048, 4096) for name, rate in best_rates(n).items())
    speed = training_speed(options.updates, config=options.run / "recipe.yaml")
    shares.append(speed * operations / best)
    print(
        f"{speed:.0f}× real time is {speed * operations / 1e9:.0f} GFLOP/s, "
        f"and {name} reaches {best / 1e9:.0f}: {shares[-1]:.0%}"
    )
print(f"Median: {statistics.median(shares):.0%}")
