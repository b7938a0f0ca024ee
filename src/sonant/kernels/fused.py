"""The three steps of an encoder's branch, each as one pass over the frames, for training on a CPU.

`Branch` has the plain versions. The frames are packed, (N, D). Importing this imports numba,
which takes a while.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from sonant.kernels import fused_loops as loops
from sonant.kernels.threads import run


def _room(width: int, rows: int = loops.BLOCK) -> Any:
    return _shared_room(torch.get_num_threads(), rows, width)


@lru_cache(maxsize=32)
def _shared_room(*shape: int) -> Any:
    """Only one loop runs at a time, and none leaves anything here."""
    return torch.empty(shape).numpy()


def _sums(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.zeros(torch.get_num_threads(), *shape) for shape in shapes]


class Expand(Function):
    """linear(layer_norm(x))"""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, shift: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*(given := (x.contiguous(), gain[None], shift[None])), weight)
        out = torch.empty(len(x), len(weight))
        run(loops.expand, *given, weight.T.contiguous(), bias[None], out, _room(x.size(1)))
        return out

    @staticmethod
    def backward(ctx: Any, to_out: Tensor) -> tuple[Tensor, ...]:
        x, gain, shift, weight = ctx.saved_tensors
        to_x, sums = (
            torch.empty_like(x),
            _sums(gain.shape, gain.shape, weight.shape, (1, len(weight))),
        )
        run(loops.expand_back, x, gain, shift, weight, to_out.contiguous(), to_x, *sums)
        return to_x, *(one.sum(0).squeeze(0) for one in sums)


class Mix(Function):
    """depthwise_conv(glu(x)). `spans` are as `Packing` gives them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, spans: Tensor, back: int) -> Tensor:
        ctx.save_for_backward(*(given := (x.contiguous(), kernel, spans)))
        ctx.back, (size, width) = back, kernel.shape
        run(
            loops.mix,
            *given,
            back,
            out := torch.empty(len(x), width),
            _room(width, loops.BLOCK + size),
        )
        return out

    @staticmethod
    def backward(ctx: Any, to_out: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, kernel, spans = ctx.saved_tensors
        to_x, [sums] = torch.empty_like(x), _sums(kernel.shape)
        run(loops.mix_back, x, kernel, spans, ctx.back, to_out.contiguous(), to_x, sums)
        return to_x, sums.sum(0), None, None


class Project(Function):
    """x + kept[rows] · linear(hidden), after a SiLU if it activates."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        kept: Tensor,  # (B, D)
        rows: Tensor,  # (N,)
        activates: bool,
    ) -> Tensor:
        ctx.save_for_backward(hidden := hidden.contiguous(), weight, kept, rows)
        ctx.activates, out = activates, torch.empty(x.shape)
        given = x.contiguous(), hidden, weight.T.contiguous(), bias[None], kept, rows, activates
        run(loops.project, *given, out, _room(hidden.size(1)))
        return out

    @staticmethod
    def backward(ctx: Any, to_out: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, *_ = saved = ctx.saved_tensors
        to_hidden, sums = torch.empty_like(hidden), _sums(weight.shape, (1, len(weight)))
        given = *saved, ctx.activates, to_out.contiguous()
        rooms = _room(len(weight)), _room(hidden.size(1), loops.BLOCK + 1)  # Never the same one.
        run(loops.project_back, *given, to_hidden, *sums, *rooms)
        return to_out, to_hidden, *(one.sum(0).squeeze(0) for one in sums), None, None, None
