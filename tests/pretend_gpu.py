"""A stand-in for a GPU, which holds code to a GPU's rules while the CPU does the arithmetic.

It refuses to mix its tensors with the host's or to give them to NumPy, and it lists each place
where a real one would make the host wait.
"""

import traceback

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

DEVICE, CPU = torch.device("xpu"), torch.device("cpu")
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal"}
_SHAPED_BY_VALUES = {"nonzero", "masked_select", "unique"}
_MAY_MIX = {"__getitem__", "__setitem__", "copy_", "ctc_loss", "_pack_padded_sequence"}
_MAY_MIX |= {"_has_compatible_shallow_copy_type", "view_as", "expand_as", "lstm", "gru"}


def is_on_gpu(tensor):
    """Return whether the tensor is on the pretend GPU."""
    return hasattr(tensor.untyped_storage(), "is_on_gpu")


def _put_on_gpu(tensor):
    tensor.untyped_storage().is_on_gpu = True
    return tensor


def _tensors(values):
    """Return the tensors among the values, followed by those in nested lists and tuples."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    for value in values:
        if isinstance(value, list | tuple):
            tensors += _tensors(value)
    return tensors


class PretendGpu(TorchFunctionMode):
    """Tracks which tensors are on `DEVICE`, and records each host synchronisation in `waits`."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def _wait(self):
        """Record the innermost function of the package as one that made the host wait."""
        codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
        code = next((code for code in codes if "/src/sonant/" in code.co_filename), None)
        if code:
            self.waits.append(f"{code.co_filename.rpartition('/')[2]}:{code.co_name}")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        tensors = _tensors([*args, *kwargs.values()])
        gpu_tensors = [tensor for tensor in tensors if is_on_gpu(tensor)]
        if gpu_tensors and name in ("device", "is_cpu"):
            return DEVICE if name == "device" else False
        if name in ("to", "cpu"):
            return self._move(name, args, kwargs)
        if name in ("__set__", "_parse_to"):
            return function(*args, **kwargs)
        device = kwargs.get("device")
        to_gpu = torch.device(device) == DEVICE if device is not None else bool(gpu_tensors)
        if device is not None and to_gpu:
            kwargs["device"] = CPU
        if gpu_tensors:
            self._check(name, args, kwargs, tensors)
        result = function(*args, **kwargs)
        if to_gpu and name != "copy_":
            for output in _tensors([result]):
                if not any(output is tensor for tensor in tensors):
                    _put_on_gpu(output)
        if name == "_pack_padded_sequence":
            del result[1].untyped_storage().is_on_gpu
        return result

    def _check(self, name, args, kwargs, tensors):
        """Refuse an operation that a GPU would refuse, and record one that would synchronise."""
        if name == "__array__" or (name == "numpy" and not kwargs.get("force")):
            raise TypeError("NumPy cannot read a GPU's tensor.")
        is_masked = name == "__getitem__" and any(
            tensor.dtype == torch.bool for tensor in tensors[1:]
        )
        is_repeated = name == "repeat_interleave" and not isinstance(args[-1], int)
        if name in {"numpy", *_READS, *_SHAPED_BY_VALUES} or is_masked or is_repeated:
            self._wait()
        is_mixed = any(tensor.ndim and not is_on_gpu(tensor) for tensor in tensors)
        if is_mixed and (name not in _MAY_MIX or ("item" in name and not is_on_gpu(tensors[0]))):
            raise RuntimeError(f"{name} was given tensors on two devices.")

    def _move(self, name, args, kwargs):
        """Carry out `Tensor.to` or `Tensor.cpu`, copying the tensor if it changes device."""
        tensor, targets = args[0], [CPU] if name == "cpu" else [*args[1:], *kwargs.values()]
        to_gpu = is_on_gpu(tensor)
        for target in targets:
            if isinstance(target, Tensor | torch.device | str):
                to_gpu = (
                    is_on_gpu(target)
                    if isinstance(target, Tensor)
                    else torch.device(target) == DEVICE
                )
        args, kwargs = tree_map(lambda x: CPU if isinstance(x, torch.device) else x, (args, kwargs))
        result = tensor if name == "cpu" else Tensor.to(*args, **kwargs)
        if to_gpu == is_on_gpu(tensor):
            return _put_on_gpu(result) if to_gpu else result
        if not (to_gpu and kwargs.get("non_blocking")):
            self._wait()
        return _put_on_gpu(result.clone()) if to_gpu else result.clone()
