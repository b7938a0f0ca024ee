"""When `fused` is used. Asking does not import numba."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from sonant.kernels import LANES

_MIN_FUSED_SECONDS = 30.0
_fuse_in_inference = ContextVar("in_inference", default=False)


def can_fuse(x: Tensor, layer: nn.Module, *widths: int) -> bool:
    """A hook on `layer` must see it run."""
    is_plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_watched = torch.compiler.is_compiling() or bool(layer._forward_hooks)
    fits = not any(width % LANES for width in widths)
    return (
        is_plain
        and (torch.is_grad_enabled() or _fuse_in_inference.get())
        and not is_watched
        and fits
    )


@contextmanager
def fused_inference(seconds: float) -> Iterator[None]:
    """Importing numba takes longer than it saves on half an hour of audio, so inference fuses only
    where a search has already done that, and never for a short clip."""
    is_worthwhile = seconds >= _MIN_FUSED_SECONDS and "numba" in sys.modules
    token = _fuse_in_inference.set(is_worthwhile or _fuse_in_inference.get())
    try:
        with torch.inference_mode():
            yield
    finally:
        _fuse_in_inference.reset(token)
