import torch

from sonant.model.encoders.blocks import depthwise_conv

LENGTHS = torch.tensor([9, 4, 1])


def arguments(size, dtype):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((14, 11), (size, 11))]


def test_each_utterance_is_convolved_as_if_alone():
    inputs, kernel = arguments(5, torch.float32)
    alone = [
        torch.conv1d(utt.T, kernel.T[:, None], padding=2, groups=11).T
        for utt in inputs.split(LENGTHS.tolist())
    ]
    torch.testing.assert_close(depthwise_conv(inputs, kernel, LENGTHS, 2), torch.cat(alone))


def test_gradient_matches_finite_differences():
    assert torch.autograd.gradcheck(depthwise_conv, [*arguments(5, torch.float64), LENGTHS, 3])


def test_a_short_depthwise_convolution_ends_in_mixed_precision():
    """oneDNN's own routine for this shape loops for ever, on processors that have bfloat16."""
    torch.manual_seed(0)
    x, args = torch.randn(3, 16).bfloat16(), (torch.randn(15, 16), torch.tensor([3]), 7)
    with torch.autocast("cpu", torch.bfloat16):
        actual = depthwise_conv(x, *args)
    assert actual.equal(depthwise_conv(x.float(), *args).bfloat16())
