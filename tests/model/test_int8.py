"""Quantised linear layers and their kernels, against exact integers and SciPy's matrices."""

import numpy as np
import pytest
import scipy.linalg
import torch

from sonant.kernels import INT8_CHUNK, LANES
from sonant.kernels import int8 as kernels
from sonant.model import int8
from sonant.model.lora_linear import LoraLinear, match_quantization
from sonant.utils.devices import cpu_has
from sonant.utils.parallel import torch_threads

needs_avx2 = pytest.mark.skipif(not cpu_has("avx2"), reason="The processor lacks AVX2.")
IS_FIRST_HALF = np.arange(INT8_CHUNK) % 4 < 2
"""Which of a chunk's inputs go into the first of its two 16-bit sums."""


@pytest.fixture(params=[pytest.param("avx2", marks=needs_avx2), "avx512_vnni", "floats"])
def processor(request, monkeypatch):
    """Take the path of a processor that has only this feature."""
    monkeypatch.setattr(int8, "cpu_has", lambda *names: request.param in names)
    return request.param


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def rotation(width):
    """Return the unnormalised Hadamard matrix, in blocks of the largest power of two that fits."""
    size = max(2**power for power in range(14) if width % 2**power == 0)
    return scipy.linalg.block_diag(*[scipy.linalg.hadamard(size)] * (width // size)).astype(float)


def quantize(x, factors, limits):
    ints = torch.empty(x.shape, dtype=torch.int8)
    scales = int8._quantize_rows(x, factors, limits, 0, ints)
    return ints.numpy().astype(np.int64), scales.numpy()


def largest_half_norm(ints):
    chunks = ints.reshape(-1, INT8_CHUNK)
    return max(np.linalg.norm(chunks[:, h], axis=1).max() for h in (IS_FIRST_HALF, ~IS_FIRST_HALF))


def hard_rows(width):
    """Return rotated rows that come nearest to the limits, with their negatives."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], width)
    rows = [np.ones(width), signs, np.resize(IS_FIRST_HALF, width) * 1.0]
    rows += [np.arange(width) < count for count in range(1, 40)]  # A few at the largest integer.
    # One value sets the scale, and the others are spread so that many of them round upwards.
    rows += [np.append(1, np.full(width - 1, level)) for level in np.linspace(0.1, 1, 60)]
    return np.concatenate([rows, -np.array(rows)])


def unrotate(rows, factors):
    matrix = rotation(len(factors))
    return torch.from_numpy(rows @ np.linalg.inv(matrix) / factors.numpy()).float()


def assert_is_exact(x, weight, bias):
    """Compare the layer with the product of its own integers, which is taken in 64 bits."""
    ints, scales = quantize(x, weight.factors, int8._INPUT_LIMITS)
    sums = ints @ weight.ints.numpy().astype(np.int64).T
    unscaled = weight._replace(scales=torch.ones_like(weight.scales))
    found = int8.int8_linear(x, unscaled, None).double().numpy() / scales[:, None]
    assert np.array_equal(found.round(), sums)
    expected = sums * scales[:, None].astype(float) * weight.scales.numpy() + bias.numpy()
    np.testing.assert_allclose(int8.int8_linear(x, weight, bias), expected, rtol=1e-5, atol=1e-5)
    return sums


@pytest.mark.parametrize("width", [128, 384, 768, 1024, 4096])
def test_rows_are_rotated_and_rounded_to_the_nearest_integer(width):
    x, factors = random(21, width), random(width, seed=1)
    x[3] = 0
    rotated = (x * factors).double().numpy() @ rotation(width)
    np.testing.assert_allclose(int8.hadamard(x * factors), rotated, atol=1e-3)
    ints, scales = quantize(x, factors, int8._INPUT_LIMITS)
    assert np.abs(ints - rotated / scales[:, None]).max() <= 0.501


@pytest.mark.parametrize("limits", [int8._WEIGHT_LIMITS, int8._INPUT_LIMITS])
def test_no_row_passes_the_limits_that_rule_out_overflow(limits):
    ones = torch.ones(256)
    ints, _ = quantize(unrotate(hard_rows(256), ones), ones, limits)
    assert np.abs(ints).max() == limits[0]
    assert 0.98 * limits[1] < largest_half_norm(ints) <= limits[1]


@pytest.mark.parametrize(
    "processor", [pytest.param("avx2", marks=needs_avx2), "avx512_vnni"], indirect=True
)
class TestIntegerProducts:
    @pytest.mark.parametrize(
        ("rows", "inputs", "outputs"), [(1, 128, 16), (7, 384, 48), (389, 128, 32), (13, 4096, 16)]
    )
    def test_they_are_exact(self, processor, rows, inputs, outputs):
        weight = int8.quantize_weight(random(outputs, inputs))
        assert_is_exact(random(rows, inputs, seed=1), weight, random(outputs, seed=2))

    def test_they_are_exact_where_every_sum_is_nearly_full(self, processor):
        factors = int8.quantize_weight(random(16, 256)).factors
        x = unrotate(hard_rows(256), factors)
        weight = int8.quantize_weight(torch.cat([x, x])[: len(x) + -len(x) % LANES])
        sums = assert_is_exact(x, weight, torch.zeros(len(weight.ints)))
        assert sums.max() > 0.96 * 4 * 2**15 and sums.min() < -0.96 * 4 * 2**15

    def test_neither_the_batch_nor_the_threads_change_a_bit(self, processor):
        floats, x, bias = random(80, 256), random(400, 256, seed=1), random(80, seed=2)
        expected = int8.int8_linear(x, int8.quantize_weight(floats), bias)
        for threads in (1, 2, 3):
            with torch_threads(threads):
                weight = int8.quantize_weight(floats)
                for sizes in ([400], [1, 5, 6, 388]):
                    parts = [int8.int8_linear(part, weight, bias) for part in x.split(sizes)]
                    assert torch.cat(parts).equal(expected)


@needs_avx2
def test_the_kernel_is_exact_at_the_very_limits():
    """A pair of products must not saturate, and nor may a chunk's sum overflow."""

    def extremes(largest, norm):
        peaked = np.zeros(INT8_CHUNK)
        peaked[: 4 * int(norm**2 / largest**2 / 2)] = largest
        level = np.full(INT8_CHUNK, norm // 8)
        level[:4] += int(((norm**2 - 62 * level[-1] ** 2) / 2) ** 0.5) - level[-1]
        rows = np.tile([peaked, level, -peaked, -level], 32).astype(np.int64)
        assert largest_half_norm(rows) <= norm
        return rows

    left = np.resize(extremes(*int8._INPUT_LIMITS), (kernels.TILE_ROWS, 4096))
    right = np.resize(extremes(*int8._WEIGHT_LIMITS), (LANES, 4096))
    out, ones = np.empty((len(left), LANES), np.float32), np.ones((1, LANES), np.float32)
    unsigned = (left + kernels.INPUT_OFFSET).astype(np.int8), ones[0, : len(left)]
    weights = right.astype(np.int8).view(np.float32), ones
    kernels.matmul(1, 1, *unsigned, *weights, 0 * ones, out, int8._scratch(1100, LANES))
    assert np.array_equal(out, left @ right.T)
    assert out.max() > 0.99 * 64 * 2**15


@needs_avx2
@pytest.mark.parametrize("threads", [2, 6, 16])
def test_every_thread_gets_a_share_of_the_narrowest_real_layer(threads, monkeypatch):
    calls, weight = [], int8.quantize_weight(random(1024, 128))
    monkeypatch.setattr(kernels, "matmul", lambda *args: calls.append(args[:2]))
    with torch_threads(threads):
        int8._multiply_avx2(random(1, 128), weight, torch.zeros(1024), int8.NO_PROLOGUE)
    [(groups, share)] = calls
    assert len(range(0, groups, share)) == threads


def test_a_few_huge_channels_leave_the_error_small(processor):
    floats, x, bias = random(32, 1024), random(50, 1024, seed=1), random(32, seed=2)
    x[:, [5, 700]] *= 20
    floats[:, [5, 700]] /= 20  # So the small channels decide the result.
    expected = x @ floats.T + bias
    error = int8.int8_linear(x, int8.quantize_weight(floats), bias) - expected
    assert 0 < error.norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("silu", [False, True])
@pytest.mark.parametrize("has_norm", [False, True])
@torch.no_grad()
def test_a_norm_and_a_silu_are_applied_on_the_way_in(processor, has_norm, silu):
    weight, x = int8.quantize_weight(random(32, 256)), 3 + 5 * random(9, 256, seed=1)
    norm = torch.nn.LayerNorm(256)
    norm.load_state_dict({"weight": random(256, seed=2), "bias": random(256, seed=3)})
    inputs = norm(x) if has_norm else x
    expected = int8.int8_linear(inputs * inputs.sigmoid() if silu else inputs, weight, None)
    found = int8.int8_linear(x, weight, None, int8.Prologue(norm if has_norm else None, silu))
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_frame_that_is_not_finite_shows_and_spoils_no_other(processor, bad):
    weight, x = int8.quantize_weight(random(16, 384)), random(3, 384, seed=1)
    expected = int8.int8_linear(x, weight, None)
    x[1, 300] = bad
    output = int8.int8_linear(x, weight, None)
    assert not output[1].isfinite().any() and output[::2].equal(expected[::2])
    assert int8.int8_linear(x[:0], weight, None).shape == (0, 16)


@pytest.mark.parametrize("learner", [0, 1])
def test_gradients_are_those_of_the_dequantised_layer(processor, learner):
    weight = int8.quantize_weight(random(16, 384))
    x, bias = inputs = random(5, 384, seed=1), random(16, seed=2)
    inputs[learner].requires_grad_()
    outputs = int8.int8_linear(x, weight, bias), x @ weight.dequantize().T + bias
    gradients = [torch.autograd.grad(y.square().sum(), inputs[learner]) for y in outputs]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-2)


def test_weights_are_converted_to_suit_the_layer_that_takes_them():
    floats, ints = (torch.nn.Sequential(LoraLinear(128, 16, int8=flag)) for flag in (False, True))
    original = floats[0].weight.detach().clone()
    ints.load_state_dict(match_quantization(floats.state_dict(), ints))
    floats.load_state_dict(match_quantization(ints.state_dict(), floats))
    assert ints[0].is_int8 and 0 < (floats[0].weight - original).norm() < 0.02 * original.norm()
    assert not LoraLinear(100, 16, int8=True).is_int8
