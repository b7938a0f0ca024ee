"""Standardising the channels of a frozen encoder's output, for the layers that learn from it.

A few channels of a pretrained encoder are far larger than the rest, and a layer norm leaves them
so. They would then dominate both what a new layer learns, and any noise that is added for it.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sonant.model.taps import Frames

_MIN_STD = 1e-3
_BYTE_MEAN, _BYTE_STD = -0.5, ((256**2 - 1) / 12) ** 0.5  # Of a uniformly random signed byte.


class Standardizer(nn.Module):
    """Gives each channel zero mean and unit variance over the training data.

    In training, it then adds noise with the standard deviation `noise`.
    """

    mean: Tensor
    std: Tensor
    num_frames: Tensor
    """How many frames the statistics were measured on, which is 0 until `fit` is called."""

    def __init__(self, width: int, noise: float) -> None:
        super().__init__()
        self._noise = noise
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))
        self.register_buffer("num_frames", torch.zeros(()))

    def forward(self, inputs: Frames) -> Frames:
        """Standardise the frames (B, T, D)."""
        scale = 1 / self.std
        step = self._noise / _BYTE_STD if self.training else 0.0
        x = torch.addcmul(-self.mean * scale - step * _BYTE_MEAN, inputs.values, scale)
        return Frames(x.add_(_random_bytes(x), alpha=step) if step else x, inputs.lengths)

    @torch.no_grad()
    def fit(self, run_model: Callable[[], object]) -> None:
        """Measure the statistics of all that `run_model` sends through this module."""
        batches = []

        def record(module: nn.Module, args: tuple[Frames]) -> None:
            batches.append(args[0].values[args[0].is_real()].float().cpu())

        with self.register_forward_pre_hook(record):
            run_model()
        frames = torch.cat(batches)
        std, mean = torch.std_mean(frames, dim=0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_(std.clamp(min=_MIN_STD))
        self.num_frames.fill_(len(frames))


def _random_bytes(like: Tensor) -> Tensor:
    """Draw a signed byte for each element. Normal numbers would take as long as the new layers do,
    and a sum over hundreds of channels is normal either way."""
    words = like.new_empty(-(-like.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
    return words.view(torch.int8)[: like.numel()].view(like.shape)
