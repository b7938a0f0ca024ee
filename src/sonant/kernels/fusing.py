"""When `fused` is used. Asking does not import numba."""

import torch
from torch import Tensor, nn

from sonant.kernels import LANES


def can_fuse(x: Tensor, layer: nn.Module, *widths: int) -> bool:
    """Inference never waits for numba, and a hook on `layer` must see it run."""
    is_plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_watched = torch.compiler.is_compiling() or bool(layer._forward_hooks)
    fits = not any(width % LANES for width in widths)
    return is_plain and torch.is_grad_enabled() and not is_watched and fits
