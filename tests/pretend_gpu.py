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


def is_there(tensor):
    return hasattr(tensor.untyped_storage(), "is_there")


def _put_there(tensor):
    tensor.untyped_storage().is_there = True
    return tensor


def _tensors(values):
    found = [one for one in values if isinstance(one, Tensor)]
    return found + [x for one in values if isinstance(one, list | tuple) for x in _tensors(one)]


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = []

    def _wait(self):
        codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
        if code := next((one for one in codes if "/src/sonant/" in one.co_filename), None):
            self.waits.append(f"{code.co_filename.rpartition('/')[2]}:{code.co_name}")

    def __torch_function__(self, function, types, given=(), named=None):
        named, name = dict(named or {}), function.__name__
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        tensors = _tensors([*given, *named.values()])
        there = [one for one in tensors if is_there(one)]
        if there and name in ("device", "is_cpu"):
            return DEVICE if name == "device" else False
        if name in ("to", "cpu"):
            return self._move(name, given, named)
        if name in ("__set__", "_parse_to"):
            return function(*given, **named)
        wanted = named.get("device")
        goes = torch.device(wanted) == DEVICE if wanted is not None else bool(there)
        if wanted is not None and goes:
            named["device"] = CPU
        if there:
            self._check(name, given, named, tensors)
        result = function(*given, **named)
        for one in _tensors([result]) if goes and name != "copy_" else ():
            if not any(one is old for old in tensors):
                _put_there(one)
        if name == "_pack_padded_sequence":
            del result[1].untyped_storage().is_there
        return result

    def _check(self, name, given, named, tensors):
        if name == "__array__" or (name == "numpy" and not named.get("force")):
            raise TypeError("NumPy cannot read a GPU's tensor.")
        is_masked = name == "__getitem__" and any(one.dtype == torch.bool for one in tensors[1:])
        is_repeated = name == "repeat_interleave" and not isinstance(given[-1], int)
        if name in {"numpy", *_READS, *_SHAPED_BY_VALUES} or is_masked or is_repeated:
            self._wait()
        is_mixed = any(one.ndim and not is_there(one) for one in tensors)
        if is_mixed and (name not in _MAY_MIX or ("item" in name and not is_there(tensors[0]))):
            raise RuntimeError(f"{name} was given tensors on two devices.")

    def _move(self, name, given, named):
        tensor, targets = given[0], [CPU] if name == "cpu" else [*given[1:], *named.values()]
        goes = is_there(tensor)
        for one in targets:
            if isinstance(one, Tensor | torch.device | str):
                goes = is_there(one) if isinstance(one, Tensor) else torch.device(one) == DEVICE
        given, named = tree_map(lambda x: CPU if isinstance(x, torch.device) else x, (given, named))
        result = tensor if name == "cpu" else Tensor.to(*given, **named)
        if goes == is_there(tensor):
            return _put_there(result) if goes else result
        if not (goes and named.get("non_blocking")):
            self._wait()
        return _put_there(result.clone()) if goes else result.clone()
