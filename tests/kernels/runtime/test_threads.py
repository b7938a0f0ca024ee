import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sonant.kernels.runtime import threads
from sonant.model.encoders.conformer import ConformerSettings
from sonant.model.encoders.fused import fused_inference, use_fused_kernels
from sonant.model.taps import Frames
from sonant.utils.parallel import torch_threads


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    encoder = ConformerSettings(width=96, layers=2, dropout=0).build(40)
    use_fused_kernels(encoder)
    return encoder


def encoded(encoder, seed):
    inputs = torch.randn(3, 900, 40, generator=torch.Generator().manual_seed(seed))
    return encoder(Frames(inputs, torch.tensor([900, 411, 3])))[-1].values


def gradients(encoder, count):
    with torch_threads(count):
        total = encoded(encoder, 0).sin().sum()
        return torch.autograd.grad(total, list(encoder.parameters()))


@pytest.mark.skipif(sys.platform != "linux", reason="it may rightly be missing")
def test_pytorchs_own_threads_are_found():
    assert threads._openmp_addresses()[:4].all()


def test_pythons_threads_give_the_same_bits_and_one_thread_the_same_values(encoder, monkeypatch):
    usual = gradients(encoder, 3)
    torch.testing.assert_close(gradients(encoder, 1), usual, atol=2e-3, rtol=1e-3)
    monkeypatch.setattr(threads, "_openmp_addresses", lambda _: None)
    assert all(map(torch.equal, gradients(encoder, 3), usual))


def test_callers_at_the_same_time_do_not_disturb_each_other(encoder):
    def infer(seed):
        with fused_inference(1000):
            return encoded(encoder, seed)

    with torch_threads(2), ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, list(pool.map(infer, range(12))), map(infer, range(12))))
