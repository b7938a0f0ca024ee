"""Each compiled step of training against its plain version, in double precision."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sonant.kernels.encoder import fused
from sonant.kernels.runtime.matmul import matmul, transpose
from sonant.model.encoders.base import Packing
from sonant.model.encoders.blocks import ConvModule, EncoderBlock, FeedForward, SelfAttention
from sonant.model.encoders.fused import fused_inference, use_fused_kernels
from sonant.model.encoders.subsampling import PatchSubsampling
from sonant.model.taps import Frames
from sonant.training.optim.optimizers import MuonParam, MuonUpdate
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


def results(branch, x, above, packing):
    x = x.clone().requires_grad_()
    use_fused_kernels(block := EncoderBlock(branch=branch))
    y = block(x, packing)
    assert ("Fused" in y.grad_fn.name()) == (x.dtype == torch.float32)
    return [y.detach(), *torch.autograd.grad(y, [x, *branch.parameters()], above)]


def assert_close(ours, theirs):
    for own, wanted in zip(ours, theirs, strict=True):
        atol = 2e-5 * max(float(wanted.abs().max()), 1)
        torch.testing.assert_close(own.double(), wanted, atol=atol, rtol=0)


def case(kind, width, lengths, chunk=0):
    torch.manual_seed(0)
    branch, packing = BRANCHES[kind](width), Packing(torch.tensor(lengths), torch.zeros(1, 250))
    packing.chunk = chunk
    for one in branch.norm.parameters():
        torch.nn.init.normal_(one)
    return branch, *(3 * torch.randn(2, sum(lengths), width) + 1), packing


@pytest.mark.parametrize("kind", BRANCHES)
@pytest.mark.parametrize(
    ("width", "lengths", "chunk", "threads"),
    [(16, [1], 0, 2), (112, [250, 1, 97, 3], 0, 1), (80, [30, 203, 9], 0, 3), (32, [99, 11], 4, 2)],
)
def test_a_branch_and_its_gradients_are_the_plain_ones(kind, width, lengths, chunk, threads):
    branch, x, above, packing = case(kind, width, lengths, chunk)
    plain, kept = copy.deepcopy(branch).double(), branch.dropout_scales(x, packing)
    branch.dropout_scales = plain.dropout_scales = lambda like, _: kept.to(like)
    with torch_threads(threads):
        ours = results(branch, x, above, packing)
    theirs = results(plain, x.double(), above.double(), packing)
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("bins", "channels", "stride", "lengths"), [(40, 16, 3, [700, 1, 95]), (9, 32, 1, [2])]
)
def test_the_patch_front_and_its_gradients_are_the_plain_ones(bins, channels, stride, lengths):
    def through(front, x):
        y, _ = front(Frames(x, torch.tensor(lengths)))
        assert ("Fused" in y.grad_fn.name()) == (x.dtype == torch.float32)
        above = torch.arange(y.numel()).view(y.shape).sin().to(y)
        return [y.detach(), *torch.autograd.grad(y, [*front.parameters()], above)]

    torch.manual_seed(0)
    front, x = PatchSubsampling(bins, channels, 48, stride), torch.randn(len(lengths), 700, bins)
    use_fused_kernels(front)
    assert_close(through(front, x), through(front.double(), x.double()))


@pytest.mark.parametrize("kind", ["square", "all ahead", "attention"])
def test_what_is_not_a_number_stays_so_and_in_its_own_utterance(kind):
    branch, x, above, packing = case(kind, 16, [20, 20])
    x[20, 3] = torch.nan
    y, *_, gradient = results(branch, x, above, packing)
    assert y[:20].isfinite().all() and y[20].isnan().all() and not gradient.isnan().any()
    assert results(branch, x, above, packing)[-2].isnan().any()


def test_two_threads_can_train_at_once():
    given = case("square", 32, [200, 150])
    with ThreadPoolExecutor(2) as pool:
        first, *others = pool.map(lambda _: results(*given), range(20))
    assert all(a.equal(b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize("rows", [1, 6, 13])
@pytest.mark.parametrize("columns", [16, 48, 176])
def test_the_product_adds_to_what_it_starts_from_and_writes_nowhere_else(rows, columns):
    torch.manual_seed(0)
    left, right = torch.randn(7, rows).T, torch.randn(7, columns)
    for count in (0, 1, rows):
        out = torch.randn(rows + 1, columns)
        wanted = torch.cat([left @ right + (out[:count] if count else 0), out[rows:]])
        start = out[:count] if count == rows else out[:count].clone()
        matmul(left.numpy(), right.numpy(), start.numpy(), out[:rows].numpy())
        torch.testing.assert_close(out, wanted)


@pytest.mark.parametrize("shape", [(1, 1), (8, 16), (21, 35), (7, 40)])
def test_transposing_writes_nowhere_else(shape):
    source, target = torch.randn(shape), torch.zeros(shape[1] + 1, shape[0] + 1)
    transpose(source.numpy(), target[:-1, :-1].numpy())
    assert target.equal(torch.nn.functional.pad(source.T, (0, 1, 0, 1)))


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("rank", [2, 200])
def test_muons_step_is_as_with_tensors(steps, rank):
    torch.manual_seed(0)
    shapes, sizes = [(160, 80), (16, 48), (32, 32), (80, 272), (16, 41)], [1, 0, 1e3, 1e-4, 1]
    ours = [
        MuonParam(
            torch.randn(shape), *size * torch.randn(2, shape[0], rank) @ torch.randn(rank, shape[1])
        )
        for shape, size in zip(shapes, sizes, strict=True)
    ]
    theirs, descent = (
        [MuonParam(*map(torch.Tensor.double, one)) for one in ours],
        MuonUpdate(0.1, 0.5, 0.9, steps),
    )
    assert [one.can_use_kernel for one in ours] == [True] * 4 + [False]
    for own in (ours, theirs):
        descent.apply(own)
    for own, wanted in zip(ours, theirs, strict=True):
        assert_close(own, wanted)


@pytest.mark.parametrize(
    ("is_asked", "seconds", "fuses"), [(True, 5, False), (True, 100, True), (False, 100, False)]
)
def test_inference_fuses_only_if_asked_and_on_much_audio_and_gives_the_same(
    monkeypatch, is_asked, seconds, fuses
):
    branch, x, _, packing = case("centred", 32, [99, 11])
    layer, calls, through = EncoderBlock(branch=branch).eval(), [], fused.run_fused
    monkeypatch.setattr(fused, "run_fused", lambda *given: calls.append(1) or through(*given))
    if is_asked:
        use_fused_kernels(layer)
    with fused_inference(seconds):
        ours = layer(x, packing)
    with torch.no_grad():
        assert_close([ours], [layer(x, packing).double()])
    assert len(calls) == fuses
