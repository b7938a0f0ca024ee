"""The fused kernels of the encoder against the plain modules, in double precision."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sonant.kernels import encoder_ops
from sonant.model.encoders.base import Packing
from sonant.model.encoders.blocks import ConvModule, EncoderBlock, FeedForward, SelfAttention
from sonant.model.encoders.fused import fused_inference, gains_from_bfloat16, use_fused_kernels
from sonant.model.encoders.subsampling import PatchSubsampling
from sonant.model.taps import Frames
from sonant.utils.parallel import torch_threads

BRANCHES = {
    "feed-forward": lambda width: FeedForward(width, 2, 0.3, scale=0.5),
    "square": lambda width: FeedForward(width, 1, 0),
    "centred": lambda width: ConvModule(width, 15, 7, 0.3),
    "causal": lambda width: ConvModule(width, 4, 0, 0, inner_norm=True),
    "all ahead": lambda width: ConvModule(width, 5, 4, 0),
    "attention": lambda width: SelfAttention(width, 2, 8, 0.3, rotary=True),
    "unturned": lambda width: SelfAttention(width, 4, 0, 0),
}


def results(branch, x, grad_output, packing):
    x = x.clone().requires_grad_()
    use_fused_kernels(block := EncoderBlock(branch=branch))
    y = block(x, packing)
    assert ("Fused" in y.grad_fn.name()) == (x.dtype == torch.float32)
    return [y.detach(), *torch.autograd.grad(y, [x, *branch.parameters()], grad_output)]


def assert_close(actual, expected):
    for tensor, reference in zip(actual, expected, strict=True):
        atol = 2e-5 * max(float(reference.abs().max()), 1)
        torch.testing.assert_close(tensor.double(), reference, atol=atol, rtol=0)


def case(kind, width, lengths, chunk=0):
    torch.manual_seed(0)
    branch, packing = BRANCHES[kind](width), Packing(torch.tensor(lengths), torch.zeros(1, 250))
    packing.chunk = chunk
    for param in branch.norm.parameters():
        torch.nn.init.normal_(param)
    return branch, *(3 * torch.randn(2, sum(lengths), width) + 1), packing


@pytest.mark.parametrize("kind", BRANCHES)
@pytest.mark.parametrize(
    ("width", "lengths", "chunk", "threads"),
    [(16, [1], 0, 2), (112, [250, 1, 97, 3], 0, 1), (80, [30, 203, 9], 0, 3), (32, [99, 11], 4, 2)],
)
def test_a_branch_and_its_gradients_are_the_plain_ones(kind, width, lengths, chunk, threads):
    branch, x, grad_output, packing = case(kind, width, lengths, chunk)
    plain, scales = copy.deepcopy(branch).double(), branch.dropout_scales(x, packing)
    branch.dropout_scales = plain.dropout_scales = lambda like, _: scales.to(like)
    with torch_threads(threads):
        actual = results(branch, x, grad_output, packing)
    expected = results(plain, x.double(), grad_output.double(), packing)
    assert_close(actual, expected)


@pytest.mark.skipif(not gains_from_bfloat16(), reason="the kernels use no bfloat16 here")
@pytest.mark.parametrize("kind", BRANCHES)
@pytest.mark.parametrize("threads", [1, 3])
def test_in_mixed_precision_a_branch_is_as_close_as_bfloat16_allows(kind, threads):
    branch, x, grad_output, packing = case(kind, 80, [30, 203, 8])
    expected = results(branch.eval(), x, grad_output, packing)
    with torch_threads(threads), torch.autocast("cpu", torch.bfloat16):
        actual = results(branch, x, grad_output, packing)
    errors = [(a - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True)]
    assert 1e-4 < max(errors) < 1e-2 and actual[0].dtype == torch.float32


@pytest.mark.parametrize(
    ("bins", "channels", "stride", "lengths"), [(40, 16, 3, [700, 1, 95]), (9, 32, 1, [2])]
)
def test_the_patch_front_and_its_gradients_are_the_plain_ones(bins, channels, stride, lengths):
    def forward(front, x):
        y, _ = front(Frames(x, torch.tensor(lengths)))
        assert ("Fused" in y.grad_fn.name()) == (x.dtype == torch.float32)
        grad_output = torch.arange(y.numel()).view(y.shape).sin().to(y)
        return [y.detach(), *torch.autograd.grad(y, [*front.parameters()], grad_output)]

    torch.manual_seed(0)
    front, x = PatchSubsampling(bins, channels, 48, stride), torch.randn(len(lengths), 700, bins)
    use_fused_kernels(front)
    assert_close(forward(front, x), forward(front.double(), x.double()))


@pytest.mark.parametrize("kind", ["square", "all ahead", "attention"])
def test_what_is_not_a_number_stays_so_and_in_its_own_utterance(kind):
    branch, x, grad_output, packing = case(kind, 16, [20, 20])
    x[20, 3] = torch.nan
    y, *_, gradient = results(branch, x, grad_output, packing)
    assert y[:20].isfinite().all() and y[20].isnan().all() and not gradient.isnan().any()
    assert results(branch, x, grad_output, packing)[-2].isnan().any()


def test_two_threads_can_train_at_once():
    args = case("square", 32, [200, 150])
    with ThreadPoolExecutor(2) as pool:
        first, *others = pool.map(lambda _: results(*args), range(20))
    assert all(a.equal(b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize(
    ("is_asked", "seconds", "fuses"), [(True, 5, False), (True, 100, True), (False, 100, False)]
)
def test_inference_fuses_only_if_asked_and_on_much_audio_and_gives_the_same(
    monkeypatch, is_asked, seconds, fuses
):
    branch, x, _, packing = case("centred", 32, [99, 11])
    layer, calls, forward = EncoderBlock(branch=branch).eval(), [], encoder_ops.run_fused
    monkeypatch.setattr(encoder_ops, "run_fused", lambda *args: calls.append(1) or forward(*args))
    if is_asked:
        use_fused_kernels(layer)
    with fused_inference(seconds):
        actual = layer(x, packing)
    with torch.no_grad():
        assert_close([actual], [layer(x, packing).double()])
    assert len(calls) == fuses
