import math

import pytest
import torch
from torch.nn import functional as F

from sonant.corpus.batch import Batch
from sonant.model.heads.contrastive import sample_negatives
from sonant.model.masking import MASK_TAP, sample_span_mask
from sonant.model.model import Model, ModelSettings
from sonant.model.taps import Frames

UNSEEDED = Batch([], torch.empty(0), torch.empty(0))
LENGTHS = torch.tensor([200, 90, 7])
WAVEFORM = {"kind": "convolutional", "width": 8, "kernels": [4, 2], "strides": [2, 2], "dropout": 0}


def tiny(frontend="logmel", **head):
    torch.manual_seed(0)
    document = {
        "frontend": frontend,
        "masking": {"span": 3},
        "encoder": {"width": 16, "layers": 1, "stride": 2, "dropout": 0},
        "heads": {"contrastive": {"kind": "contrastive", "width": 8, **head}},
    }
    model = Model(ModelSettings.parse(document), {"contrastive": {}})
    return model, model.head("contrastive"), torch.randn(3, 200, 40 if frontend == "logmel" else 1)


def test_spans_hide_about_half_and_never_padding():
    torch.manual_seed(0)
    hidden = sample_span_mask(torch.tensor([10_000, 40, 13]), 10_000, 0.075, 10)
    assert hidden[0].float().mean() == pytest.approx(1 - 0.925**10, abs=0.03)
    assert 5 <= hidden[1, :40].sum() == hidden[1].sum() <= 30 and not hidden[2].any()
    assert sample_span_mask(LENGTHS, 200, 0.1, 1).sum(dim=1).tolist() == [20, 9, 0]


def test_negatives_are_any_other_hidden_frame_but_a_neighbour():
    torch.manual_seed(0)
    negatives, is_used = sample_negatives(torch.tensor([6] * 100 + [9, 3, 0]), 8)
    assert is_used.sum(dim=2)[-4:].tolist() == [[6] * 6 + [0] * 3, [8] * 9, [0] * 9, [0] * 9]
    for frame in range(6):
        drawn = set(negatives[:100, frame][is_used[:100, frame]].tolist())
        assert drawn == {*range(6)} - {frame - 1, frame, frame + 1}


def test_the_loss_is_cross_entropy_over_the_negatives_and_both_sides_learn():
    model, head, inputs = tiny(negatives=5)
    taps = model(inputs.requires_grad_(), LENGTHS, mask=0.1)
    hidden = taps[MASK_TAP].values[..., 0]
    torch.manual_seed(1)
    negatives, _ = sample_negatives(hidden.sum(dim=1), 5)
    torch.manual_seed(1)
    loss = head.loss("", taps, UNSEEDED)
    for row in range(2):
        context = head.context(taps["encoder"].values[row, hidden[row]])
        targets = head.targets(inputs[row].view(100, 80)[hidden[row]])
        choices = torch.cat([targets[:, None], targets[negatives[row, : len(targets)]]], dim=1)
        logits = F.cosine_similarity(context[:, None], choices, dim=2) / 0.1
        expected = F.cross_entropy(logits, torch.zeros(len(logits)).long(), reduction="sum")
        torch.testing.assert_close(loss.values[row], expected)
    assert loss.values[2] == 0 and loss.count == hidden.sum()
    loss.mean().backward()
    assert inputs.grad.view(3, 100, 80)[hidden].all() and not inputs.grad[1, 90:].any()
    assert model.masking.vector.grad.all()


def test_the_encoder_never_sees_what_is_hidden():
    model, _, inputs = tiny()
    torch.manual_seed(1)
    first = model(inputs, LENGTHS, mask=0.1)
    torch.manual_seed(1)
    second = model(inputs + first[MASK_TAP].values.repeat_interleave(2, dim=1), LENGTHS, mask=0.1)
    assert first["encoder"].values.equal(second["encoder"].values)


def test_identical_vectors_give_chance_and_a_warning(caplog):
    model, head, inputs = tiny(negatives=5)
    taps = model(inputs, LENGTHS, mask=0.1) | {"frontend": Frames(inputs * 0, LENGTHS)}
    for _ in range(60):
        head.after_update((loss := head.loss("", taps, UNSEEDED)).figures)
    assert loss.mean().item() == pytest.approx(math.log(6)) and loss.figures["accuracy"] == 0
    assert caplog.text.count("collapsed") == 1


def test_the_penalty_and_the_scale_of_the_frontends_gradient():
    gradients = []
    for scale in (1, 0.1):
        model, head, inputs = tiny(WAVEFORM | {"gradient_scale": scale})
        taps = model(inputs, LENGTHS, mask=0.2)
        penalty, raw = (
            head.loss("penalty", taps, UNSEEDED),
            model.frontend.encode(Frames.from_single(inputs[1, :90])),
        )
        expected = raw.values.square().mean() * taps[MASK_TAP].values[1].sum()
        torch.testing.assert_close(penalty.values[1], expected)
        (penalty.mean() + head.loss("", taps, UNSEEDED).mean()).backward()
        gradients.append([model.frontend.first.weight.grad / scale, model.frontend.norm.bias.grad])
    torch.testing.assert_close(*gradients)
