"""The compiled paths of a quantised w2v-BERT layer, against its plain PyTorch.

`test_hf_convert` compares that PyTorch with `transformers`.
"""

import pytest
import torch

from sonant.model import int8
from sonant.model.encoders import w2v_bert
from sonant.model.encoders.base import Packing
from sonant.model.lora_linear import multiply_in_floats, quantize_int8
from sonant.utils.parallel import torch_threads

LENGTHS = [1, 7, 16, 75, 230]


def quantised_layer(**keys):
    torch.manual_seed(0)
    settings = w2v_bert.W2vBertSettings(**{"width": 128, "heads": 4, "inner_width": 256} | keys)
    layer = settings.build_layer().eval()
    with torch.no_grad():
        for parameter in layer.parameters():  # So that no norm or adapter is the identity.
            parameter.add_(0.05 * torch.randn_like(parameter))
    quantize_int8(layer)
    return layer


def run(layer, x, lengths):
    lengths = torch.tensor(lengths)
    return layer(x, Packing(lengths, torch.empty(len(lengths), int(lengths.max()))), None)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"left_positions": 0, "right_positions": 0, "kernel": 1},
        {"left_positions": 3, "right_positions": 45, "kernel": 4, "heads": 1},
        {"heads": 16},  # Too narrow for the kernel.
        {"adapter_rank": 2},
    ],
)
@torch.no_grad()
def test_the_kernels_agree_with_pytorch(keys, monkeypatch):
    monkeypatch.setattr(int8, "cpu_has", lambda *_: False)  # Rounded inputs would hide a fault.
    layer, x = quantised_layer(**keys), torch.randn(sum(LENGTHS), 128)
    found = run(layer, x, LENGTHS)
    multiply_in_floats(layer)
    expected = run(layer, x, LENGTHS)
    assert not found.equal(expected)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not int8.cpu_has("avx2"), reason="The processor lacks AVX2.")
@torch.no_grad()
def test_neither_the_batch_nor_the_threads_change_a_bit():
    layer, x = quantised_layer(), torch.randn(sum(LENGTHS), 128)
    expected = run(layer, x, LENGTHS)
    for threads in (1, 2, 3):
        with torch_threads(threads):
            alone = [run(layer, part, [len(part)]) for part in x.split(LENGTHS)]
            assert torch.cat(alone).equal(expected)


def test_every_parameter_of_a_quantised_layer_can_still_get_a_gradient():
    layer, x = quantised_layer(), torch.randn(20, 128)
    for parameter in layer.parameters():
        layer.requires_grad_(False)
        parameter.requires_grad_()
        (gradient,) = torch.autograd.grad((run(layer, x, [20]) * x).sum(), parameter)
        assert gradient.abs().sum() > 0
