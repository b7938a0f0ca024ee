import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sonant.model.encoders.base import EncoderSettings, run_shifted
from sonant.model.taps import Frames
from sonant.training.config.loader import RecipeBuilder, preset_path
from sonant.utils.errors import SonantError

CHANNELS, IMAGE, VECTORS = "V -1 1 NFEAT 0", "V -1 NFEAT 1 0", "RO 1 0 3 2"
# Lines, the parameters counted by hand, the stride and the width, for 6 features and 5 labels.
NETWORKS = [
    (
        f"{CHANNELS};WN 3 C NFEAT 8 3 1 4;GLU 2;DO 0.2;C 4 4 4 2;RO 2 0 3 1;WN 0 L 4 NLABEL",
        258,
        2,
        5,
    ),
    (
        f"{CHANNELS};C1 6 4 3 1 -1 2 0 2;R6;AC 4 4 3 3 -1 0;ELU;M 2 1 2 1;A 3 1 1 1 -1 0;PR",
        89,
        6,
        4,
    ),
    (
        f"SAUG 80 2 2 9 1.0 2;{IMAGE};C2 1 2 4 3 2 2 -1 -1;BN 2 2;SH;LN 0 1 2;TDS 2 3 3 0.1 4",
        108,
        2,
        6,
    ),
    (
        f"{IMAGE};PD 0 4 0;C2 1 2 5 1 1 1;TDS 2 3 6 0 0 0 0;RO 2 1 0 3;V 12 -1 1 0;L 12 5 0",
        402,
        1,
        5,
    ),
    (f"{VECTORS};POSEMB 6 99;TR 6 8 2 3 0.1 0.1;SINPOSEMB 6;TR 6 8 2 0 0 0 1 1;LSM 0", 1213, 1, 6),
    (f"{VECTORS};CFR 6 8 2 2 4 0.1;PC f16;HT", 625, 1, 6),
    ("RO 1 3 0 2;LSTM 6 3 1 1;GRU 6 2 2 0 0.1;RNN 2 2;T", 264 + 96 + 12, 1, 2),
    (
        f"{CHANNELS};RES 2 1 2;C 6 6 3 1 -1;R;SKIP 0 3 0.7;RES 1 1;C 6 4 1 2;SKIPL 0 2 1;C 6 4 1 2",
        284,
        2,
        4,
    ),
    ("# Lua;C NCHANNEL 8 5 2;GLU;H;M 2 2;A 2 1;FLP;AD 2;L;DO 0.5;L 2 NLABEL;LSM", 264, 4, 5),
]


def network(lines, features=6):
    torch.manual_seed(0)
    settings = EncoderSettings.parse({"kind": "arch", "lines": lines.split(";")})
    return settings.build_with_outputs(features, 5).double().eval()


def alone(encoder, values):
    return encoder(Frames(values[None], torch.tensor([len(values)])))[-1].values[0]


@pytest.mark.parametrize(("lines", "parameters", "stride", "width"), NETWORKS)
def test_shapes_and_counts_and_that_padding_changes_nothing(lines, parameters, stride, width):
    encoder, lengths = network(lines), [23, 8, 1]
    assert sum(one.numel() for one in encoder.parameters()) == parameters
    assert (encoder.layer_taps[-1].stride, encoder.layer_taps[-1].width) == (stride, width)
    inputs = torch.randn(3, 23, 6, dtype=torch.float64)
    inputs[1, 8:] = torch.nan
    [together] = encoder(Frames(inputs, torch.tensor(lengths)))
    assert together.lengths.tolist() == [math.ceil(length / stride) for length in lengths]
    for row, length in enumerate(lengths):
        expected = alone(encoder, inputs[row, :length])
        torch.testing.assert_close(together.values[row, : together.lengths[row]], expected)
    [learning] = encoder.train()(Frames(inputs, torch.tensor(lengths)))
    learning.values[learning.is_real()].square().sum().backward()
    gradients = {name: parameter.grad for name, parameter in encoder.named_parameters()}
    assert [name for name, grad in gradients.items() if grad is None] == []
    assert all(grad.isfinite().all() for grad in gradients.values())
    assert all(grad.any() for grad in gradients.values() if grad.dim() > 1)


@pytest.mark.parametrize(
    "lines",
    ["C NCHANNEL 8 5 2;GLU;L 4 NLABEL", f"{CHANNELS};WN 3 C 6 8 5 2 2;GLU 2;RO 2 0 3 1;L 4 NLABEL"],
)
def test_both_dialects_equal_a_network_built_by_hand(lines):
    encoder, inputs = network(lines), torch.randn(11, 6, dtype=torch.float64)
    first, last = encoder.line2, encoder.output
    hidden = F.glu(F.conv1d(inputs.T, first.weight.view(8, 6, 5), first.bias, 2, 2), dim=0)
    torch.testing.assert_close(alone(encoder, inputs), F.linear(hidden.T, last.weight, last.bias))


def test_a_view_is_column_major_and_a_skip_scales_its_sum():
    inputs = torch.arange(12.0).view(2, 6).double()
    swapped = alone(network("V 0 2 3 0;RO 0 2 1 3"), inputs)
    assert swapped[0].tolist() == [0, 2, 4, 1, 3, 5]
    summed = alone(network(f"{IMAGE};RES 2 1;T;T;SKIP 0 2 0.5"), inputs)
    torch.testing.assert_close(summed, ((inputs.tanh() + inputs) / 2).tanh())


def test_weight_norm_ignores_the_length_of_the_weight():
    encoder, inputs = network(f"{CHANNELS};WN 3 C 6 4 3 1"), torch.randn(9, 6).double()
    before = alone(encoder, inputs)
    encoder.line2.weight.data *= torch.tensor([[2.0], [3.0], [0.1], [7.0]])
    torch.testing.assert_close(alone(encoder, inputs), before)


def test_batch_norm_learns_only_from_real_frames():
    encoder, inputs = network(f"{CHANNELS};BN 6 2").train(), torch.randn(2, 9, 6).double()
    [frames] = encoder(Frames(inputs, torch.tensor([9, 3])))
    real = inputs[frames.is_real()]
    torch.testing.assert_close(frames.values[frames.is_real()], nn.BatchNorm1d(6).double()(real))


def test_shifting_slides_the_receptive_field():
    strided, dense = (network(f"{CHANNELS};C 6 4 5 {stride} 2;T") for stride in (6, 2))
    inputs = Frames(torch.randn(2, 31, 6).double(), torch.tensor([31, 20]))
    [shifted], [expected] = run_shifted(strided, inputs, 3), dense(inputs)
    assert shifted.lengths.equal(expected.lengths)
    # The later copies have lost the frames before their start.
    torch.testing.assert_close(shifted.values[:, 3:10], expected.values[:, 3:10])


def test_the_published_network_has_its_published_size():
    draft = RecipeBuilder()
    draft.add_file(preset_path("wav2letter-paper"))
    settings = EncoderSettings.parse(draft.document["model"]["encoder"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "sonant.compat.wav2letter.arch._encoder_from_blocks", lambda _, blocks, __: blocks
        )
        blocks = settings.build(40)
    assert [block[0] for block in blocks[-2:]] == [
        "WN 3 C 826 1816 29 1 -1",
        "WN 3 C 908 1816 1 1 -1",
    ]
    assert blocks[-1][-1] == "DO 0.590433"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            f"{CHANNELS};C 7 4 3 1",
            r"lines:2: 'C 7 4 3 1': it takes 7 channels.*\(time, 1, 6, batch\)",
        ),
        (f"{CHANNELS};;C 6 4 3", "lines:3: .*4 to 8 arguments"),
        (f"{CHANNELS};C 6 4 0 1", "from 1 to"),
        (f"{CHANNELS};L 6 4", "Put an RO before it"),
        (f"{CHANNELS};GLUE 2", "Did you mean 'GLU'"),
        ("V -1 1 1 0", "mixes time"),
        (f"{CHANNELS};RES 3 1;R", "ends inside"),
        (f"{CHANNELS};RES 1 1;C 6 4 1 1;SKIP 0 2", "two shapes"),
        (f"{CHANNELS};E 6 99", "token ids"),
        (f"{CHANNELS};C 6 999999 99999 1", "over the limit"),
        ("# nothing", "no layers"),
    ],
)
def test_a_mistake_is_blamed_by_line(lines, message):
    with pytest.raises(SonantError, match=message):
        network(lines)
