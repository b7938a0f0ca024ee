"""Handling a large model's weights without copying them: building, loading and sharing them."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sonant.model.file_format import is_quantized
from sonant.model.model import match_parameters

_Module = TypeVar("_Module", bound=nn.Module)
_RANDOM_FILLS = {"uniform_", "normal_", "kaiming_uniform_"}
"""The methods and `nn.init` functions through which all the usual initialisers go."""


class SkipRandomInit(TorchFunctionMode):
    """In this context and thread, new parameters are not filled with random values.

    Their memory is then never touched, and costs nothing. They must all be loaded afterwards.
    Unlike on the `meta` device, whatever is not in the state dict is computed as usual.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _RANDOM_FILLS:
            target = args[0] if args else kwargs.get("tensor")
            if isinstance(target, nn.Parameter):
                return target
        if func is torch.zeros and kwargs == {"dtype": torch.int8}:
            # This is room for quantised weights. NumPy's zeros take no memory until they are used.
            return torch.from_numpy(np.zeros(args[0] if len(args) == 1 else args, np.int8))
        return func(*args, **kwargs)


def assign_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load a state dict into a new model, which takes over its tensors' memory where it can.

    Unlike `load_state_dict(assign=True)`, this keeps tied parameters tied, and converts types.
    """
    for name, target in model.state_dict(keep_vars=True).items():
        if name in weights and _layout(weights[name]) == _layout(target):
            target.data = weights[name]
    model.load_state_dict(weights)  # Copying a tensor onto itself takes no time.


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def frozen_names(model: nn.Module, freeze_by_task: Iterable[Iterable[str]]) -> set[str]:
    """Return the names in the state dict that no task can change, given each task's `freeze`.

    They are the parameters that every task freezes, quantised weights, and the buffers of wholly
    frozen modules, which stay in evaluation mode and so keep their running statistics.
    """
    params = dict(model.named_parameters())
    matches = (match_parameters(params, patterns, "freeze") for patterns in freeze_by_task)
    frozen = {id(params[name]) for name in set(params).intersection(*matches)}
    for module in model.modules():
        is_frozen = [id(param) in frozen for param in module.parameters()]
        if is_frozen and all(is_frozen):
            frozen.update(map(id, module.buffers()))
    tensors = model.state_dict(keep_vars=True).items()
    return {name for name, tensor in tensors if id(tensor) in frozen or is_quantized(tensor)}


def changeable_weights(model: nn.Module, frozen: Collection[str]) -> dict[str, Tensor]:
    """Return the state dict without the names in `frozen`."""
    return {name: tensor for name, tensor in model.state_dict().items() if name not in frozen}


def copy_sharing_weights(model: _Module) -> _Module:
    """Return a deep copy whose parameters and buffers use the memory of the original's.

    Call `unshare_weights` on it before changing any of them.
    """
    copies: dict[int, Any] = {id(buffer): buffer.detach() for buffer in model.buffers()}
    copies |= {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, copies)


def unshare_weights(model: nn.Module, frozen: Collection[str]) -> None:
    """Give each parameter and buffer memory of its own, unless it is named in `frozen`."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name not in frozen:
            tensor.data = tensor.detach().clone()


def count_parameters(model: nn.Module) -> int:
    """Return the number of parameters, including quantised weights that are held as buffers."""
    tensors = (*model.parameters(), *filter(is_quantized, model.buffers()))
    return sum(tensor.numel() for tensor in tensors)
