import pytest
import torch

from sonant.kernels.runtime.matmul import (
    HAS_BFLOAT16,
    matmul,
    mixed_matmul,
    mixed_scratch_size,
    transpose,
)


@pytest.mark.parametrize("rows", [1, 6, 13])
@pytest.mark.parametrize("columns", [16, 48, 80, 96, 176])
def test_the_product_adds_to_what_it_starts_from_and_writes_nowhere_else(rows, columns):
    torch.manual_seed(0)
    left, right = torch.randn(7, rows).T, torch.randn(7, columns)
    for count in (0, 1, rows):
        out = torch.randn(rows + 1, columns)
        expected = torch.cat([left @ right + (out[:count] if count else 0), out[rows:]])
        start = out[:count] if count == rows else out[:count].clone()
        matmul(left.numpy(), right.numpy(), start.numpy(), out[:rows].numpy())
        torch.testing.assert_close(out, expected)


@pytest.mark.skipif(not HAS_BFLOAT16, reason="the processor cannot multiply bfloat16")
@pytest.mark.parametrize("columns", [16, 80, 176])
@pytest.mark.parametrize("shape", [(1, 16), (7, 48), (96, 160)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_mixed_product_is_that_of_the_rounded_factors(is_transposed, shape, columns):
    torch.manual_seed(0)
    left = torch.randn(shape).T if is_transposed else torch.randn(shape)
    right, out = torch.randn(left.size(1), columns), torch.randn(len(left) + 1, columns)
    for factor in (left, right):  # An odd last bit rules out ties, which PyTorch rounds to even.
        factor.view(torch.int32).bitwise_or_(1)
    expected = out.double()
    expected[:-1] += left.bfloat16().double() @ right.bfloat16().double()
    scratch = torch.full([mixed_scratch_size(*shape) + 64], torch.nan)
    result = out[:-1].numpy()
    mixed_matmul(left.numpy(), right.numpy(), result, result, scratch[:-64].numpy())
    torch.testing.assert_close(out.double(), expected, atol=5e-5, rtol=0)
    assert scratch[-64:].isnan().all()


@pytest.mark.parametrize("shape", [(1, 1), (8, 16), (21, 35), (7, 40)])
def test_transposing_writes_nowhere_else(shape):
    source, target = torch.randn(shape), torch.zeros(shape[1] + 1, shape[0] + 1)
    transpose(source.numpy(), target[:-1, :-1].numpy())
    assert target.equal(torch.nn.functional.pad(source.T, (0, 1, 0, 1)))
