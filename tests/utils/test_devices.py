import sys

import pytest
import torch

from sonant.utils.devices import run_single_threaded
from sonant.utils.parallel import torch_threads


@pytest.mark.skipif(sys.platform != "linux", reason="the OpenMP runtime may be out of reach")
def test_only_the_serial_part_runs_on_one_thread_forward_and_backward():
    threads = {}

    def recorded(name, tensor):
        threads[name] = torch.get_num_threads()
        tensor.register_hook(lambda _: threads.update({f"{name} back": torch.get_num_threads()}))
        return tensor * 1

    def total():
        before = recorded("before", first * 2)
        [inside] = run_single_threaded(lambda x: (recorded("inside", x * second),), before)
        return recorded("after", inside * 1).sum()

    first, second = (torch.tensor([value], requires_grad=True) for value in (3.0, 5.0))
    with torch_threads(3):
        total().backward()
        assert {name for name, count in threads.items() if count == 1} == {"inside", "inside back"}
        assert (first.grad.item(), second.grad.item()) == (10.0, 6.0)
        torch.autograd.grad(total(), second)  # This never reaches the serial part's inputs.
        assert torch.get_num_threads() == 3
