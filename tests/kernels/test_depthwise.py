import pytest
import torch

from sonant.kernels.depthwise import depthwise_conv, depthwise_conv_tensor

LENGTHS = torch.tensor([9, 4, 1])


def arguments(size, dtype):
    torch.manual_seed(0)
    return [
        torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((3, 9, 11), (size, 11))
    ]


@pytest.mark.parametrize("size", [1, 5, 21])
def test_compiled_and_tensor_versions_agree_whatever_the_padding_holds(size):
    inputs, kernel = arguments(size, torch.float32)
    inputs.data[1, 4:] = torch.nan
    gradient, results = torch.randn(3, 9, 11), []
    for version in (depthwise_conv, depthwise_conv_tensor):
        outputs = version(inputs, kernel, LENGTHS)
        results.append([outputs, *torch.autograd.grad(outputs, [inputs, kernel], gradient)])
    torch.testing.assert_close(*results)


def test_gradient_matches_finite_differences():
    assert torch.autograd.gradcheck(depthwise_conv, [*arguments(5, torch.float64), LENGTHS])
