import itertools
import math

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from sonant.model.encoders.base import Packing
from sonant.model.encoders.blocks import FeedForward, apply_rotary
from sonant.model.model import match_parameters
from sonant.model.taps import Frames
from sonant.utils.settings import SettingError
from tests.helpers import batch_of, example, tiny_model

ENCODERS = ["lean", "conformer", "transformer", "gated", "tds", "lstm", "gru"]
VARIANTS = [
    *((kind, {}) for kind in ENCODERS),  # Lean attends in its second layer.
    *(("lean", {"front": front}) for front in ("vgg", "convolutional", "linear")),
    ("lstm", {"bidirectional": False, "projection": 10, "residual": False}),
]
PYRAMIDS = [("gru", {"pyramid": [1, 2], "halving": how}) for how in ("concatenate", "drop")]


@pytest.mark.parametrize(
    ("variant", "stride"),
    [*itertools.product(VARIANTS, [1, 3, 4]), *zip(PYRAMIDS, [4, 12], strict=True)],
    ids=str,
)
@pytest.mark.parametrize("learning", [False, True])
def test_padding_changes_no_tap(variant, stride, learning):
    model = tiny_model(variant[0], stride=stride, **variant[1])
    examples = [example("", n) for n in (37, 14, 1)]
    batch = batch_of(examples)
    batch.inputs[1, 14:] = 1e6
    with torch.set_grad_enabled(learning):
        together = model(batch.inputs, batch.lengths)
        for row, sample in enumerate(examples):
            single = batch_of([sample])
            for name, alone in model(single.inputs, single.lengths).items():
                length = math.ceil(sample.frames / model.taps[name].stride)
                assert alone.values.shape == (1, length, model.taps[name].width)
                assert together[name].lengths[row] == length
                torch.testing.assert_close(together[name].values[row, :length], alone.values[0])


@pytest.mark.parametrize(("encoder", "settings"), VARIANTS + PYRAMIDS, ids=str)
def test_gradients_match_finite_differences(encoder, settings):
    model = tiny_model(encoder, **settings).double()
    batch = batch_of([example("", 20, {"ctc": [1, 2]}), example("", 9, {"ctc": [1]})])

    def loss(inputs):
        return model.head("ctc").loss("", model(inputs, batch.lengths), batch).mean()

    assert torch.autograd.gradcheck(loss, batch.inputs.double().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("target", [[1], [1, 2], [1, 1], [2, 1, 1]])
def test_ctc_loss_equals_the_enumerated_paths(target):
    model, batch = tiny_model(), batch_of([example("", 20, {"ctc": target})])
    head, taps = model.head("ctc"), model(batch.inputs, batch.lengths)
    log_probs, mass, shortest = head(taps)[0].detach(), 0.0, 99
    for length in range(1, 6):
        for path in itertools.product(range(4), repeat=length):
            if [token for token, _ in itertools.groupby(path) if token != head.blank] == target:
                shortest = min(shortest, length)
                mass += log_probs[range(5), path].sum().exp().item() if length == 5 else 0
    assert head.loss("", taps, batch).values.item() == pytest.approx(-math.log(mass), rel=1e-5)
    assert head.min_frames(np.array(target)) == shortest


def test_smoothing_is_the_divergence_from_uniform_over_real_frames():
    model = tiny_model()
    batch = batch_of([example("", 20, {"ctc": [1]}), example("", 8, {"ctc": [1]})])
    head, taps = model.head("ctc"), model(batch.inputs, batch.lengths)
    entropy = torch.distributions.Categorical(logits=head(taps)[1, :2]).entropy()
    torch.testing.assert_close(
        head.loss("smoothing", taps, batch).values[1], (math.log(4) - entropy).sum()
    )


def test_an_intermediate_head_trains_nothing_above_its_tap():
    model, batch = tiny_model(), batch_of([example("", 20, {"low": [1]})])
    model.head("low").loss("", model(batch.inputs, batch.lengths), batch).mean().backward()
    reached = {name for name, param in model.named_parameters() if param.grad is not None}
    below = ["encoder.front", "encoder.layer1", "heads.low"]
    assert reached == match_parameters(dict(model.named_parameters()), below, "")


def test_a_bidirectional_layer_equals_pytorchs_on_packed_sequences():
    layer = tiny_model("lstm", residual=False).encoder.layer1
    oracle = torch.nn.LSTM(32, 16, batch_first=True, bidirectional=True)
    reverse = {f"{key}_reverse": weight for key, weight in layer.reverse.state_dict().items()}
    oracle.load_state_dict(layer.onward.state_dict() | reverse)
    frames = Frames(torch.randn(3, 9, 32), torch.tensor([9, 4, 1]))
    packed = pack_padded_sequence(frames.values, frames.lengths, batch_first=True)
    expected, _ = pad_packed_sequence(oracle(packed)[0], batch_first=True)
    torch.testing.assert_close(layer(frames, 3, 0, {}).masked_values(), expected)


def test_each_layer_of_a_pyramid_has_its_own_stride():
    model = tiny_model("lstm", pyramid=[2], stride=6)
    assert [model.taps[name].stride for name in ("layer1", "encoder")] == [3, 6]
    with pytest.raises(SettingError, match="multiple"):
        tiny_model("lstm", pyramid=[2], stride=3)


def test_rotary_products_depend_on_distance_alone():
    query, key = torch.randn(2, 1, 8).expand(2, 10, 8)
    products = apply_rotary(query) @ apply_rotary(key).T
    torch.testing.assert_close(products[:-1, :-1], products[1:, 1:])
    assert not torch.isclose(products[0, 0], products[0, 3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rotary_positions_of_late_frames_are_right_in_half_precision(dtype):
    frames = torch.ones(3000, 40)
    rotated = apply_rotary(frames.to(dtype))
    assert rotated.dtype == dtype
    torch.testing.assert_close(rotated.double(), apply_rotary(frames.double()), atol=0.02, rtol=0)


def test_dropout_keeps_the_expected_value():
    torch.manual_seed(0)
    branch, x = FeedForward(8, 2, dropout=0.3, scale=0.5), torch.randn(3, 8)
    dropped = branch(x.repeat(20_000, 1), Packing(torch.full((20_000,), 3), x[None])).view(-1, 3, 8)
    assert (dropped == x).float().mean().item() == pytest.approx(0.3, abs=0.01)
    torch.testing.assert_close(dropped.mean(0), branch.eval()(x, {}), atol=0.01, rtol=0)


def test_names_select_whole_parts():
    names = ["encoder.layer1.weight", "encoder.layer10.weight", "heads.ctc.bias"]
    assert match_parameters(names, ["encoder.layer1", "*.bias"], "") == {names[0], names[2]}
    with pytest.raises(SettingError, match="Did you mean 'encoder'"):
        match_parameters(names, ["encodr"], "freeze")


@pytest.mark.parametrize(
    ("normalise", "sizes"),
    [
        ("none", [1, 1]),
        ("input", [9, 4]),
        ("target", [4, 1]),
        ("root_input", [3, 2]),
        ("root_target", [2, 1]),
    ],
)
def test_each_utterances_loss_is_divided_by_its_own_size(normalise, sizes):
    model = tiny_model()
    batch = batch_of([example("", 36, {"ctc": [1, 2, 1, 0]}), example("", 16, {"ctc": [1]})])
    head, taps = model.head("ctc"), model(batch.inputs, batch.lengths)
    plain = head.loss("", taps, batch).values
    head._loss_normalization = normalise
    torch.testing.assert_close(
        head.loss("", taps, batch).mean(), (plain / torch.tensor(sizes)).mean()
    )
