from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from sonant import SonantError
from sonant.model.batched_inference import ConversationStates
from sonant.model.decoders.attention import AttentionSettings
from sonant.model.heads.lm import NeuralLmFile
from sonant.model.model import match_parameters
from sonant.model.taps import Frames
from tests.helpers import clocks, hear, tiny_hybrid, tiny_lm

DECODERS = [
    {"kind": "lstm"},
    {"kind": "lstm", "layers": 2, "attention": {"kind": "location", "heads": 2}},
    {"kind": "lstm", "attention": {"kind": "dot", "heads": 3}},
    {"kind": "transformer"},
]
FRAMES, TARGETS = (40, 13, 25), ([1, 2, 0, 1], [2], [1, 1])


@pytest.mark.parametrize("decoder", DECODERS, ids=str)
@pytest.mark.parametrize("name", ["attention", "backward"])
def test_padding_changes_no_loss(decoder, name):
    model = tiny_hybrid(decoder=decoder)
    taps, batch = hear(model, *FRAMES, targets=TARGETS)
    taps["encoder"].values.data[1, 4:] = torch.nan
    alone = [hear(model, n, targets=[ids]) for n, ids in zip(FRAMES, TARGETS, strict=True)]
    expected = torch.cat([model.head(name).loss("", *inputs).values for inputs in alone])
    torch.testing.assert_close(model.head(name).loss("", taps, batch).values, expected)


@pytest.mark.parametrize("decoder", DECODERS, ids=str)
def test_a_token_at_a_time_gives_what_all_at_once_does(decoder):
    head = (model := tiny_hybrid(decoder=decoder)).text_head()
    taps, _ = hear(model, *FRAMES)
    whole, stepped = (
        head.teacher_force(taps, TARGETS),
        head.teacher_force(taps, TARGETS, sampling=1e-12),
    )
    torch.testing.assert_close(stepped.log_probs, whole.log_probs)
    torch.testing.assert_close(stepped.output.attention, whole.output.attention)


@pytest.mark.parametrize("decoder", DECODERS, ids=str)
def test_gradients_match_finite_differences(decoder):
    model = tiny_hybrid(decoder=decoder).double()
    taps, batch = hear(model, *FRAMES, targets=TARGETS)

    def loss(values):
        frames = Frames(values, taps["encoder"].lengths)
        return model.text_head().loss("", {"encoder": frames}, batch).mean()

    assert torch.autograd.gradcheck(
        loss, taps["encoder"].values.detach().requires_grad_(), fast_mode=True
    )


def test_location_aware_attention_follows_its_formula():
    attention = AttentionSettings.parse({"kind": "location", "reach": 2}).build(5, 6)
    frames, query = Frames(torch.randn(1, 9, 6), torch.tensor([7])), torch.randn(1, 5)
    memory, real = attention.init_memory(frames), frames.values[0, :7]
    assert attention.init_alignment(memory).tolist() == [[pytest.approx([1 / 7] * 7 + [0] * 2)]]
    previous = F.pad(torch.rand(1, 1, 7), (0, 2))
    location = F.conv1d(previous[0, :, :7], attention.filters.weight[:, None], padding=2).T
    summed = attention.query(query) + attention.key(real) + attention.place(location).tanh()
    expected = (attention.output(summed.tanh())[:, 0] / 0.5).softmax(0)
    context, weights = attention(query, previous, memory)
    torch.testing.assert_close(weights[0, 0], F.pad(expected, (0, 2)))
    torch.testing.assert_close(context[0], expected @ real)


def test_dot_product_attention_equals_pytorchs():
    attention = AttentionSettings.parse("dot").build(5, 6)
    frames, query = Frames(torch.randn(1, 9, 6), torch.tensor([9])), torch.randn(1, 5)
    memory = attention.init_memory(frames)
    parts = attention.query(query)[None], attention.key(frames.values), frames.values
    context, _ = attention(query, attention.init_alignment(memory), memory)
    torch.testing.assert_close(context, F.scaled_dot_product_attention(*parts)[0])


def test_label_smoothing_equals_pytorchs_and_is_only_for_training():
    head = (model := tiny_hybrid(smoothing=0.2)).text_head()
    taps, batch = hear(model, *FRAMES, targets=TARGETS)
    forced = head.forward_batch(taps, batch)
    real = forced.log_probs[forced.is_real], forced.targets[forced.is_real]
    torch.testing.assert_close(head.loss("", taps, batch).mean(), F.cross_entropy(*real))
    expected = F.cross_entropy(*real, label_smoothing=0.2 * 4 / 3)
    torch.testing.assert_close(head.train().loss("", taps, batch).mean(), expected)


def test_a_backward_head_reverses_before_it_pads_and_ends():
    model = tiny_hybrid()
    forced = model.head("backward").forward_batch(*hear(model, 9, 9, targets=[[1, 2, 0], [2]]))
    assert forced.targets.tolist() == [[0, 2, 1, 3], [2, 3, 3, 3]]


@pytest.mark.parametrize("feed", ["argmax", "sample"])
def test_it_reads_its_own_tokens_as_often_as_the_schedule_says(feed):
    schedule = {"kind": "constant", "value": 0.8, "warmup": "100%"}
    head = (model := tiny_hybrid(sampling=schedule, feed=feed)).text_head()
    head.output.weight.data.zero_()
    head.output.bias.data = torch.tensor([0, 0, 0.75, 0.25]).log().clamp(min=-99)
    read = []
    head.decoder.embedding.register_forward_hook(lambda _, inputs, out: read.append(inputs[0]))
    taps, batch = hear(model, *[8] * 100, targets=[[1] * 30] * 100)
    head.loss("", taps, replace(batch, clocks=clocks(50, total=100)))
    shares = torch.cat(read[1:]).flatten().bincount(minlength=4) / 3000
    expected = [0, 0.6, 0.4, 0] if feed == "argmax" else [0, 0.6, 0.3, 0.1]
    assert shares.tolist() == pytest.approx(expected, abs=0.03)


def test_a_conversation_goes_on_from_its_last_real_token_and_starts_as_if_alone():
    head = (model := tiny_hybrid(conversation="speaker")).text_head()
    carried, (taps, batch) = ConversationStates(model), hear(model, *FRAMES, targets=TARGETS)
    alone = head.loss("", taps, batch).values
    carried.save(taps, "xyz", batch)
    short = head.forward_batch(*hear(model, FRAMES[1], targets=TARGETS[1:2])).output.state[:2]
    state = carried.state_dict()["carried/attention/y"]
    torch.testing.assert_close(state, torch.cat(short, 1).flatten())
    assert not state.requires_grad
    carried.drop("z")
    later = head.loss("", carried.restore(taps, ["new", "y", "z"]), batch).values
    assert torch.isclose(later, alone).tolist() == [True, False, True]


def test_an_lm_is_put_into_the_heads_order_and_refused_if_it_lacks_a_unit(tmp_path):
    head, original = tiny_hybrid().text_head(), tiny_lm(tmp_path / "lm", "ba ")
    loaded = NeuralLmFile(tmp_path / "lm").load_for(head)
    expected = original.batch_scorer(1).score([[original.units.encode("ab b")]])
    assert loaded.batch_scorer(1).score([[head.units.encode("ab b")]])[0] == pytest.approx(
        expected[0]
    )
    tiny_lm(tmp_path / "small", " a")
    with pytest.raises(SonantError, match=r"lacks tokens.*'b'.*--units-of"):
        NeuralLmFile(tmp_path / "small").load_for(head)


@pytest.mark.parametrize(
    "decoder", [{"kind": "lstm", "layers": 2}, {"kind": "transformer"}], ids=str
)
def test_a_decoder_that_starts_as_an_lm_has_its_states(tmp_path, decoder):
    lm = tiny_lm(tmp_path / "lm", decoder=decoder)
    head = (model := tiny_hybrid(decoder=decoder, init_lm=str(tmp_path / "lm"))).text_head()
    head.load_init_weights()
    taps, _ = hear(model, *FRAMES)
    state, lm_state = (network.teacher_force(taps, TARGETS).output.state for network in (head, lm))
    torch.testing.assert_close(state[: len(lm_state)], lm_state)


@pytest.mark.parametrize("reads", ["hidden", "logits"])
def test_fusion_hears_a_frozen_lm_unless_its_gate_is_closed(tmp_path, reads):
    tiny_lm(tmp_path / "lm")
    fusion = {"lm": str(tmp_path / "lm"), "reads": reads, "decoder": {"width": 16}}
    head = (model := tiny_hybrid(fusion=fusion).train()).text_head()
    taps, batch = hear(model, *FRAMES, targets=TARGETS)
    before = head.teacher_force(taps, TARGETS).log_probs
    head.load_init_weights()
    assert not torch.allclose(head.teacher_force(taps, TARGETS).log_probs, before)
    head.loss("", taps, batch).mean().backward()
    named = dict(head.named_parameters())
    idle = {name for name, param in named.items() if param.grad is None}
    assert idle == match_parameters(named, ["fusion.lm"], "")
    head.fusion.gate.bias.data.fill_(-1e4)
    closed = head.teacher_force(taps, TARGETS).log_probs
    head.fusion.lm.decoder.embedding.weight.data.normal_()
    assert np.array_equal(head.teacher_force(taps, TARGETS).log_probs.data, closed.data)
