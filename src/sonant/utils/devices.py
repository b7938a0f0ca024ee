"""PyTorch devices: choosing one, copying tensors to it, and its seeds, memory and threads.

Lengths and counts always stay on the host, so that nothing in an update has to wait for a GPU.
"""

import ctypes
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from sonant.utils.errors import SonantError
from sonant.utils.parallel import set_omp_threads, single_threaded

CPU = torch.device("cpu")
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # Options of glibc's `mallopt`.


@cache
def cpu_has(*features: str) -> bool:
    """Return whether the processor has any of these features, such as `avx512_f`."""
    return any(map(torch.cpu.get_capabilities().get, features))


def choose_device(name: str, index: int = 0) -> torch.device:
    """Return the device that `--device` names. `auto` means a GPU if there is one.

    `index` is the worker's local rank, which is added to the number of the GPU.
    """
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,4})?", name):
        raise SonantError(f"There is no device '{name}'. Choose from: auto, cpu, cuda, cuda:N.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    gpu = int(name.partition(":")[2] or 0) + index
    num_gpus = torch.cuda.device_count()
    if gpu >= num_gpus:
        raise SonantError(
            f"This needs GPU {gpu}, counted from 0, but PyTorch {torch.__version__} sees "
            f"{num_gpus}. Each worker needs its own: use fewer, or --device cpu."
        )
    return torch.device("cuda", gpu)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to `device`. A copy from the host to a GPU does not block."""
    # `torch.compile` cannot trace the pinning of memory.
    if not tensor.is_cpu or device.type == "cpu" or torch.compiler.is_compiling():
        return tensor.to(device)
    return pin_for_device(tensor, device).to(device, non_blocking=True)


def beside(tensor: Tensor, other: Tensor) -> Tensor:
    """Return `tensor` on the same device as `other`."""
    return tensor if tensor.is_cpu and other.is_cpu else to_device(tensor, other.device)


def pin_for_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Pin a tensor's memory if `device` is a GPU, so that it can be copied asynchronously."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed PyTorch's random number generators for the CPU and for `device`."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an exception means that the CPU or a GPU has run out of memory."""
    is_cpu_oom = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_cpu_oom or isinstance(error, torch.OutOfMemoryError | MemoryError)


def disable_malloc_trim() -> None:
    """Make glibc keep freed memory, for the rest of the process.

    It would otherwise return each update's activations to the system, and faulting those pages in
    again takes a quarter of the next update.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, size in ((_TRIM_THRESHOLD, 1 << 30), (_MMAP_THRESHOLD, 1 << 25)):
            ctypes.CDLL(None).mallopt(option, size)


@contextmanager
def device_context(device: torch.device, is_deterministic: bool) -> Iterator[None]:
    """Make `device` current inside the block, optionally with deterministic algorithms.

    The caller's random number generators and settings are restored afterwards.
    """
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    gpus = [device] if device.type == "cuda" else []
    if is_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with torch.cuda.device(device if gpus else -1), torch.random.fork_rng(gpus):
            yield
    finally:
        if is_deterministic:
            torch.use_deterministic_algorithms(was_deterministic)


def run_single_threaded(
    function: Callable[[Tensor], tuple[Tensor, ...]], inputs: Tensor
) -> tuple[Tensor, ...]:
    """Return `function(inputs)`, running both its forward and its backward pass on one thread.

    This suits many operations that are each too small to gain from threads. PyTorch would still
    wake its threads for most of them, which is costly on a busy machine. On a CPU, autograd runs
    operations in reverse order, so the backward pass of `function` lies between the gradient of its
    first output and the gradient of `inputs`. Hooks on those two switch the thread count.
    """
    threads = torch.get_num_threads()
    if threads == 1 or not inputs.is_cpu:
        return function(inputs)

    def begin_backward(_: Tensor) -> None:
        set_omp_threads(1)
        # A backward pass that wants only some gradients may never reach the inputs.
        torch.autograd.Variable._execution_engine.queue_callback(lambda: set_omp_threads(threads))

    with single_threaded():
        outputs = function(inputs)
    if inputs.requires_grad and outputs[0].requires_grad:
        outputs[0].register_hook(begin_backward)
        inputs.register_hook(lambda _: set_omp_threads(threads))
    return outputs
