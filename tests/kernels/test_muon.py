from itertools import chain

import pytest
import torch

from sonant.training.optim.muon import MuonParam, MuonUpdate


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("rank", [2, 200])
def test_muons_step_is_as_with_tensors(steps, rank):
    torch.manual_seed(0)
    shapes, sizes = [(160, 80), (16, 48), (32, 32), (80, 272), (16, 41)], [1, 0, 1e3, 1e-4, 1]
    actual = [
        MuonParam(
            torch.randn(shape), *size * torch.randn(2, shape[0], rank) @ torch.randn(rank, shape[1])
        )
        for shape, size in zip(shapes, sizes, strict=True)
    ]
    expected = [MuonParam(*map(torch.Tensor.double, param)) for param in actual]
    assert [param.can_use_kernel for param in actual] == [True] * 4 + [False]
    for params in (actual, expected):
        MuonUpdate(0.1, 0.5, 0.9, steps).apply(params)
    for tensor, reference in zip(chain(*actual), chain(*expected), strict=True):
        atol = 2e-5 * max(float(reference.abs().max()), 1)
        torch.testing.assert_close(tensor.double(), reference, atol=atol, rtol=0)
