import pytest
import torch

from sonant.kernels.runtime.matmul import matmul, transpose


@pytest.mark.parametrize("rows", [1, 6, 13])
@pytest.mark.parametrize("columns", [16, 48, 176])
def test_the_product_adds_to_what_it_starts_from_and_writes_nowhere_else(rows, columns):
    torch.manual_seed(0)
    left, right = torch.randn(7, rows).T, torch.randn(7, columns)
    for count in (0, 1, rows):
        out = torch.randn(rows + 1, columns)
        expected = torch.cat([left @ right + (out[:count] if count else 0), out[rows:]])
        start = out[:count] if count == rows else out[:count].clone()
        matmul(left.numpy(), right.numpy(), start.numpy(), out[:rows].numpy())
        torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("shape", [(1, 1), (8, 16), (21, 35), (7, 40)])
def test_transposing_writes_nowhere_else(shape):
    source, target = torch.randn(shape), torch.zeros(shape[1] + 1, shape[0] + 1)
    transpose(source.numpy(), target[:-1, :-1].numpy())
    assert target.equal(torch.nn.functional.pad(source.T, (0, 1, 0, 1)))
