"""Where tensors are computed. Lengths and counts always stay on the host, so that nothing in an
update has to wait for a GPU.

Running a part of a network on one thread, in its backward pass as well.
"""

import ctypes
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from sonant.utils.errors import SonantError
from sonant.utils.parallel import set_omp_threads, single_threaded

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


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that the host does not wait for."""
    # `torch.compile` cannot trace the pinning of memory.
    if not tensor.is_cpu or device.type == "cpu" or torch.compiler.is_compiling():
        return tensor.to(device)
    return pin_for_device(tensor, device).to(device, non_blocking=True)


def beside(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor if tensor.is_cpu and other.is_cpu else to_device(tensor, other.device)


def pin_for_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory() if device.type == "cuda" else tensor


def seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def is_out_of_memory(error: BaseException) -> bool:
    is_cpus = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_cpus or isinstance(error, torch.OutOfMemoryError | MemoryError)


def disable_malloc_trim() -> None:
    """glibc would give each update's activations back to the system, and faulting them in again
    takes a quarter of the next. This holds for the rest of the process."""
    if platform.libc_ver()[0] == "glibc":
        for option, size in ((_TRIM_THRESHOLD, 1 << 30), (_MMAP_THRESHOLD, 1 << 25)):
            ctypes.CDLL(None).mallopt(option, size)


@contextmanager
def device_context(device: torch.device, is_deterministic: bool) -> Iterator[None]:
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


def run_single_threaded(
    function: Callable[[Tensor], tuple[Tensor, ...]], inputs: Tensor
) -> tuple[Tensor, ...]:
    """`function(inputs)`, for many operations that are each too small to gain from threads.

    PyTorch would still wake its threads for most of them, which is costly on a busy machine. On a
    CPU, autograd undoes operations in the reverse of their order, so those of `function` come
    between the gradient of its first output and that of `inputs`.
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
