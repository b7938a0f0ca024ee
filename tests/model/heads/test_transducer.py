import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sonant.model.heads.transducer import prune_range_starts
from sonant.model.taps import Frames
from tests.helpers import hear, tiny_transducer, transducer_score

FRAMES, TARGETS = (20, 7, 13), ([1, 2, 0, 1, 1, 2], [2, 1, 1], [1])


@pytest.mark.parametrize("decoder", ["stateless", "lstm"])
@pytest.mark.parametrize("band", [0, 7])
def test_with_a_wide_band_or_none_the_loss_equals_the_enumerated_alignments(decoder, band):
    head = (model := tiny_transducer(decoder, band=band)).text_head()
    taps, batch = hear(model, *FRAMES, targets=TARGETS)
    taps["encoder"].values.data[1, 2:] = torch.nan
    pairs = zip(FRAMES, TARGETS, strict=True)
    expected = [-transducer_score(head, hear(model, count)[0], ids) for count, ids in pairs]
    assert head.loss("", taps, batch).values.tolist() == pytest.approx(expected, rel=1e-5)


def test_a_band_loses_paths_but_does_not_depend_on_the_batch():
    head = (model := tiny_transducer(band=3)).text_head()
    together = head.loss("", *hear(model, *FRAMES, targets=TARGETS)).values.tolist()
    alone = [hear(model, count, targets=[ids]) for count, ids in zip(FRAMES, TARGETS, strict=True)]
    assert together == pytest.approx(
        [head.loss("", *inputs).values.item() for inputs in alone], rel=1e-5
    )
    assert -transducer_score(head, alone[0][0], TARGETS[0]) < together[0] < 100


def test_the_simple_joint_is_the_softmax_of_the_summed_logits():
    joiner, values, predicted = tiny_transducer().text_head().joiner, *torch.randn(2, 1, 3, 16)
    logits = joiner.by_frame.output(values)[:, :, None] + joiner.by_token.output(predicted)[:, None]
    classes = torch.tensor([[[3, 1], [3, 0], [3, 3]]])
    expected = logits.log_softmax(3).gather(3, classes[:, None].expand(1, 3, 3, 2))
    torch.testing.assert_close(joiner._simple_log_probs(values, predicted, classes), expected)


@pytest.mark.parametrize("band", [0, 3])
def test_gradients_match_finite_differences(band):
    model = tiny_transducer(band=band).double().train()
    taps, batch = hear(model, *FRAMES, targets=TARGETS)

    def loss(values):
        frames = Frames(values, taps["encoder"].lengths)
        return model.text_head().loss("", {"encoder": frames}, batch).mean()

    values = taps["encoder"].values.detach().requires_grad_()
    assert torch.autograd.gradcheck(loss, values, fast_mode=True)


@given(st.integers(1, 12), st.integers(2, 5), st.floats(0, 1), st.integers(0, 99))
def test_a_band_always_leaves_a_way_through(frames, size, fullness, seed):
    count = round(fullness * frames * (size - 1))
    shares = torch.rand(1, frames + 3, count + size + 2, 2, generator=torch.manual_seed(seed))
    starts = prune_range_starts(shares, torch.tensor([frames]), torch.tensor([count]), size)[0]
    assert (starts[0], starts[frames - 1], starts.max()) == (0, *[max(count + 1 - size, 0)] * 2)
    assert set(starts.diff().tolist()) <= set(range(size))
