"""Running a part of a network on one thread, in its backward pass as well."""

from collections.abc import Callable

import torch
from torch import Tensor

from sonant.cores.openmp import set_threads, single_threaded


def run_serially(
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
        set_threads(1)
        # A backward pass that wants only some gradients may never reach the inputs.
        torch.autograd.Variable._execution_engine.queue_callback(lambda: set_threads(threads))

    with single_threaded():
        outputs = function(inputs)
    if inputs.requires_grad and outputs[0].requires_grad:
        outputs[0].register_hook(begin_backward)
        inputs.register_hook(lambda _: set_threads(threads))
    return outputs
