"""Where tensors are computed. Lengths and counts always stay on the host, so that nothing in an
update has to wait for a GPU."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from sonant.errors import SonantError

CPU = torch.device("cpu")
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # Options of glibc's `mallopt`.


def choose_device(name: str, index: int = 0) -> torch.device:
    """`auto` is a GPU if there is one. `index` is that of this worker on its machine."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,4})?", name):
        raise SonantError(f"There is no device '{name}'. Choose from: auto, cpu, cuda, cuda:N.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    number, count = int(name.partition(":")[2] or 0) + index, torch.cuda.device_count()
    if number >= count:
        raise SonantError(
            f"This needs GPU {number}, counted from 0, but PyTorch {torch.__version__} sees "
            f"{count}. Each worker needs its own: use fewer, or --device cpu."
        )
    return torch.device("cuda", number)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that the host does not wait for."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    return pinned(tensor, device).to(device, non_blocking=True)


def beside(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor if tensor.is_cpu and other.is_cpu else send(tensor, other.device)


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory() if device.type == "cuda" else tensor


def seed_with(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def is_out_of_memory(error: BaseException) -> bool:
    is_cpus = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_cpus or isinstance(error, torch.OutOfMemoryError | MemoryError)


def keep_freed_memory() -> None:
    """glibc would give each update's activations back to the system, and faulting them in again
    takes a quarter of the next. This holds for the rest of the process."""
    if platform.libc_ver()[0] == "glibc":
        for option, size in ((_TRIM_THRESHOLD, 1 << 30), (_MMAP_THRESHOLD, 1 << 25)):
            ctypes.CDLL(None).mallopt(option, size)


@contextmanager
def working_on(device: torch.device, is_deterministic: bool) -> Iterator[None]:
    """The caller's generators and settings are its own again afterwards."""
    before, gpus = torch.are_deterministic_algorithms_enabled(), [device] * (device.type == "cuda")
    if is_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with torch.cuda.device(device if gpus else -1), torch.random.fork_rng(gpus):
            yield
    finally:
        if is_deterministic:
            torch.use_deterministic_algorithms(before)
