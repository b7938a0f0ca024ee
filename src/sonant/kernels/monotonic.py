"""One token's expected alignment under monotonic chunkwise attention (Chiu and Raffel, 2018).

The attention scans on from where it stopped for the last token, and stops at each frame with that
frame's probability. It then takes a softmax over the `window` frames that end there. What scans
past the last frame is lost, so nothing is ever renormalised.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


def expected_alignment(
    stops: Tensor,  # (N, T) probabilities
    energies: Tensor,  # (N, T) for the softmax
    previous: Tensor,  # (N, T) the last token's alignment
    window: int,
) -> tuple[Tensor, Tensor]:
    """The chance of stopping at each frame, and the frames' expected weights, both (N, T)."""
    if stops.requires_grad and stops.is_cpu and stops.dtype in (torch.float32, torch.float64):
        alignment, weights = _Compiled.apply(stops, energies, previous, window)
        return alignment, weights
    return expected_alignment_tensor(stops, energies, previous, window)


def expected_alignment_tensor(
    stops: Tensor, energies: Tensor, previous: Tensor, window: int
) -> tuple[Tensor, Tensor]:
    # A scan by doubling. The usual division by a cumulative product fails on long inputs.
    reached, passing = previous, F.pad(1 - stops, (1, -1))
    for power in range((stops.size(1) - 1).bit_length()):
        later = 1 << power, -(1 << power)
        reached, passing = (
            reached + passing * F.pad(reached, later),
            passing * F.pad(passing, later),
        )
    return (alignment := stops * reached), spread(alignment, energies, window)


def spread(alignment: Tensor, energies: Tensor, window: int) -> Tensor:  # (N, T) each
    """Each stop's chance, shared among its window."""
    windows = F.pad(energies, (window - 1, 0), value=-torch.inf).unfold(1, window, 1)
    shares = (windows.softmax(dim=2) * alignment[..., None]).mT  # (N, window, T)
    return F.fold(shares, (1, alignment.size(1) + window - 1), (1, window))[:, 0, 0, window - 1 :]


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stops: Tensor, energies: Tensor, previous: Tensor, window: int
    ) -> tuple[Tensor, Tensor]:
        from sonant.kernels.monotonic_loops import expect

        own, *given = _arrays(stops, energies, previous)
        reached, alignment, weights = np.zeros((3, *own.shape), own.dtype)
        shares = np.zeros((*own.shape, window), own.dtype)
        expect(own, *given, reached, shares, alignment, weights)
        ctx.kept = own, reached, shares
        return torch.from_numpy(alignment), torch.from_numpy(weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        from sonant.kernels.monotonic_loops import differentiate

        results = np.zeros((3, *ctx.kept[0].shape), ctx.kept[0].dtype)
        differentiate(*ctx.kept, *_arrays(*gradients), *results)
        return *map(torch.from_numpy, results), None


def _arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]
