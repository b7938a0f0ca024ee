"""Replaying a recording of an encoder's kernels, against running its layers one by one."""

import copy

import pytest
import torch

from sonant.model.encoders import blocks, fused
from sonant.model.encoders.base import EncoderSettings
from sonant.model.encoders.fused import use_fused_kernels
from sonant.model.taps import Frames
from sonant.utils.parallel import torch_threads

ENCODERS = {
    "lean": {"kind": "lean", "attention_every": 0, "mean_norm_every": 2, "dropout": 0},
    "attending": {"kind": "lean", "dropout": 0.2},
    "conformer": {"kind": "conformer", "dropout": 0.1, "history": 5},
}
BATCHES = [[300, 120, 7], [40], [900, 850], [31] * 9, [300, 120, 7]]


def encoders(kind="lean"):
    """Return an encoder that replays a recording, and a copy that runs layer by layer."""
    torch.manual_seed(0)
    replaying = EncoderSettings.parse(ENCODERS[kind] | {"width": 32, "layers": 4}).build(16)
    use_fused_kernels(replaying)
    one_by_one = copy.deepcopy(replaying)
    one_by_one.stack.__class__ = blocks.BlockStack
    return replaying, one_by_one


def forward(encoder, lengths, chunk=0):
    torch.manual_seed(sum(lengths))
    inputs = Frames(torch.randn(len(lengths), max(lengths), 16), torch.tensor(lengths))
    return encoder(inputs, chunk)


def is_replayed(outputs):
    return "Replay" in outputs[0]._packed.grad_fn.name()


def gradients(encoder, outputs, taps=(1, 3)):
    values = [outputs[tap].values for tap in taps]
    total = sum(value.sin().sum() for value in values)
    return [*values, *torch.autograd.grad(total, [*encoder.parameters()], allow_unused=True)]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ENCODERS)
@pytest.mark.parametrize(("threads", "is_mixed"), [(1, False), (3, False), (2, True)])
def test_batches_of_any_size_give_the_same_bits_and_share_a_recording(
    kind, threads, is_mixed, monkeypatch
):
    made, make = [], fused.RecordedBlocks
    monkeypatch.setattr(fused, "RecordedBlocks", lambda *args: made.append(1) or make(*args))
    monkeypatch.setattr(fused, "cpu_has", lambda _: False)
    pair = encoders(kind)
    for number, lengths in enumerate(BATCHES):
        chunk, results = 0 if kind == "lean" else 4 * (number % 2), []
        for encoder in pair:
            with torch_threads(threads):
                with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
                    outputs = forward(encoder, lengths, chunk)
                assert is_replayed(outputs) == (encoder is pair[0])
                results.append(gradients(encoder, outputs))
        assert_identical(*results)
    assert len(made) == 3  # For the first batch, the longest, and the one of most utterances.


def test_layers_above_the_highest_used_one_get_no_gradient():
    actual, expected = (gradients(e, forward(e, [90, 60]), taps=[1]) for e in encoders())
    assert any(gradient is None for gradient in expected)
    assert_identical(actual, expected)


def test_a_second_batch_leaves_the_first_whole_until_it_is_let_go():
    results = []
    for encoder in encoders():
        first, second = forward(encoder, [90, 60]), forward(encoder, [70, 80])
        assert not is_replayed(second)
        results.append([gradients(encoder, second), gradients(encoder, first)])
    assert_identical(*results)

    encoder, _ = encoders()
    loss = forward(encoder, [90, 60])[-1].values.sum()
    assert not is_replayed(forward(encoder, [90, 60]))
    loss.backward()
    assert is_replayed(forward(encoder, [90, 60]))


CHANGES = {
    "in place": lambda layer: layer.weight.detach().mul_(2),
    "new memory": lambda layer: setattr(layer.weight, "data", 2 * layer.weight.data),
    "new parameter": lambda layer: setattr(layer, "bias", torch.nn.Parameter(layer.bias + 1)),
    "transposed": lambda layer: setattr(layer.weight, "data", layer.weight.data.T.contiguous().T),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_parameter_is_noticed(change):
    results = []
    for encoder in encoders():
        for _ in range(2):
            gradients(encoder, forward(encoder, [90]))
            CHANGES[change](encoder.layer2.convolution.expand)
        encoder.layer2.convolution.expand.weight.detach().add_(0.1)
        results.append(gradients(encoder, forward(encoder, [90])))
    assert_identical(*results)


def test_dropout_stops_in_evaluation_mode():
    results = []
    for encoder in encoders("attending"):
        gradients(encoder, forward(encoder, [90]))
        results.append(gradients(encoder, forward(encoder.eval(), [90])))
    assert_identical(*results)


def test_mean_normalisation_subtracts_a_share_of_each_utterances_own_mean():
    torch.manual_seed(0)
    block = blocks.EncoderBlock(branch=blocks.FeedForward(32, 1, 0))
    block.mean_norm = blocks.MeanNorm(32)
    gain = torch.nn.init.normal_(block.mean_norm.gain)
    lengths = [50, 1, 20]
    packing = blocks.Packing(torch.tensor(lengths), torch.zeros(3, 50))
    x = (torch.randn(71, 32) + 2).requires_grad_()

    def results(y):
        return [y, *torch.autograd.grad(y.sin().sum(), [x, gain])]

    by_hand = torch.cat([part - gain * part.mean(dim=0) for part in x.split(lengths)])
    expected = results(block.branch(by_hand, packing))
    torch.testing.assert_close(results(block(x, packing)), expected, atol=1e-4, rtol=1e-4)
    use_fused_kernels(block)
    with torch_threads(2):
        y = block(x, packing)
        assert "Fused" in y.grad_fn.name()
        torch.testing.assert_close(results(y), expected, atol=1e-4, rtol=1e-4)
