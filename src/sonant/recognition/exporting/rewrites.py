"""Simpler forms of the operations that the ONNX exporter lacks, or fixes to one size."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    places = torch.arange(0, x.size(dim) - size + 1, step)[:, None] + torch.arange(size)
    windows = _unflatten(x.index_select(dim, places.flatten()), dim, (-1, size))
    return windows.movedim(dim % x.ndim + 1, -1)


def _unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    dim %= x.ndim
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


def _fold(columns: Tensor, size: Sequence[int], kernel: Sequence[int]) -> Tensor:
    """For one row of one channel."""
    rows = (F.pad(columns[:, at], (at, kernel[1] - 1 - at)) for at in range(kernel[1]))
    return torch.stack(list(rows)).sum(dim=0)[:, None, None]


def _repeat_interleave(x: Tensor, counts: Tensor) -> Tensor:
    is_past = torch.arange(counts.sum())[:, None] >= counts.cumsum(0)  # type: ignore[call-overload]
    return x[is_past.long().sum(dim=1)]


def _pad_sequence(rows: Sequence[Tensor], *_: Any) -> Tensor:
    [row] = rows  # A graph hears one utterance at a time.
    return row[None]


def _covariance(x: Tensor, correction: int) -> Tensor:
    centred = x - x.mean(dim=1, keepdim=True)
    return centred @ centred.transpose(0, 1) / (x.size(1) - correction)


def _lstm_cell(x: Tensor, state: Sequence[Tensor], *weights: Tensor) -> tuple[Tensor, Tensor]:
    gates = F.linear(x, *weights[::2]) + F.linear(state[0], *weights[1::2])
    entering, staying, new, leaving = gates.split(weights[1].size(1), dim=1)
    cells = staying.sigmoid() * state[1] + entering.sigmoid() * new.tanh()
    return leaving.sigmoid() * cells.tanh(), cells


_REWRITES: dict[str, Callable[..., Any]] = {
    "__floordiv__": lambda a, b: torch.div(a, b, rounding_mode="floor"),  # It would truncate.
    "__or__": lambda a, b: a | torch.as_tensor(b),
    "T": lambda x: x.transpose(0, 1),
    "mT": lambda x: x.transpose(-2, -1),
    "cov": _covariance,
    "cumsum": lambda x, dim: (x.long() if x.dtype == torch.bool else x).cumsum(dim),
    "fold": lambda x, output_size, kernel_size, **_: _fold(x, output_size, kernel_size),
    "layer_norm": lambda x, shape, **rest: F.layer_norm(x, list(map(int, shape)), **rest),
    "logaddexp": lambda a, b: a.maximum(b) + (1 + (-(a - b).abs()).exp()).log(),
    "logspace": lambda a, b, count, **_: torch.tensor(np.logspace(a, b, int(count), dtype="f")),
    "lstm_cell": _lstm_cell,
    "pad_sequence": _pad_sequence,
    "repeat_interleave": _repeat_interleave,
    "rsqrt": lambda x: x.sqrt().reciprocal(),  # ONNX Runtime breaks a loop that has 1 / x * w.
    "tolist": lambda x: list(x.unbind()),  # Numbers would be constants.
    "unflatten": _unflatten,
    "unfold": _unfold,
}


class Rewriting(TorchFunctionMode):
    """Each form covers only the ways that the models call it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        return _REWRITES.get(name, func)(*args, **kwargs or {})
