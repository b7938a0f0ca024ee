"""Trading memory, or a slow start, for the speed of the encoder's layers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sonant.model.model import Model
from sonant.settings import SettingError
from sonant.training.recipe import Recipe


def layers_of(model: Model, recipe: Recipe) -> list[nn.Module]:
    """Those that `compile` and `recompute` are for."""
    children = model.encoder.named_children()
    layers = [one for name, one in children if name.removeprefix("layer").isdecimal()]
    keys = [key for key in ("compile", "recompute") if getattr(recipe, key)]
    # A recurrent layer's state, or a running mean, would move on each time that it was run.
    has_state = any(
        isinstance(x, nn.RNNBase) or [*x.buffers()] for one in layers for x in one.modules()
    )
    if keys and (has_state or not layers):
        reason = f"the {recipe.model.encoder.kind} encoder's layers cannot do this. Leave it out."
        raise SettingError((keys[0],), reason)
    return layers if keys else []


@contextmanager
def sped_up(model: Model, recipe: Recipe) -> Iterator[None]:
    for layer in (layers := layers_of(model, recipe)):
        vars(layer)["forward"] = _for_training(layer.forward, recipe)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _for_training(plain: Callable[..., Any], recipe: Recipe) -> Callable[..., Any]:
    quick = torch.compile(plain, dynamic=True) if recipe.compile else plain

    def forward(*given: Any) -> Any:
        if not torch.is_grad_enabled():
            return plain(*given)
        return checkpoint(quick, *given, use_reentrant=False) if recipe.recompute else quick(*given)

    return forward
