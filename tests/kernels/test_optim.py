import math

import pytest
import torch

from sonant.kernels.optim import are_plain, total_norm
from sonant.training.optim.muon import AuxiliaryAdam
from sonant.utils.parallel import torch_threads

SHAPES = [(), (0,), (7,), (16,), (33, 5), (80, 160)]


def test_the_norm_is_pytorchs_whatever_the_threads():
    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in SHAPES]
    expected = float(torch.cat([x.flatten() for x in tensors]).double().norm())
    with torch_threads(3):
        assert (norm := total_norm(tensors)) == pytest.approx(expected, rel=1e-6)
    with torch_threads(1):
        assert total_norm(tensors) == norm
    for bad in (math.nan, math.inf):
        tensors[4][-1, -1] = bad
        assert not math.isfinite(total_norm(tensors))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "plain"])
def test_adam_is_pytorchs(dtype):
    torch.manual_seed(0)
    ours = [torch.randn(shape, dtype=dtype).requires_grad_() for shape in SHAPES]
    theirs = [param.detach().clone().requires_grad_() for param in ours]
    assert are_plain(ours) == (dtype == torch.float32)
    optimizer, oracle = AuxiliaryAdam(ours, 1), torch.optim.Adam(theirs, 0.1, (0.9, 0.98))
    optimizer.param_groups[0]["lr"] = 0.1
    for step in range(8):
        for index, (param, twin) in enumerate(zip(ours, theirs, strict=True)):
            is_skipped = step % 3 == 1 and index == 2
            param.grad = twin.grad = None if is_skipped else torch.randn_like(param) * 10.0**-step
        optimizer.step()
        oracle.step()
    torch.testing.assert_close(ours, theirs)
