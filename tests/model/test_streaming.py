"""Encoders in chunks, and monotonic attention."""

from dataclasses import replace

import pytest
import torch

from sonant.audio.io import Audio
from sonant.corpus.utterance import TimedLabel
from sonant.model.streaming import StreamingModel
from sonant.utils.settings import SettingError
from tests.helpers import STREAMING_ENCODERS, hear, in_pieces, speak, tiny_streaming, utterance

SAMPLES = speak("cad ab dc")
MODELS = pytest.mark.parametrize(
    "settings",
    [
        *({"encoder": kind} for kind in STREAMING_ENCODERS),
        *({"encoder": {"front": kind, "stride": 3}} for kind in ("vgg", "convolutional", "linear")),
        *({"frontend": {"kind": kind}} for kind in ("mfcc", "power")),
    ],
    ids=str,
)


@torch.no_grad()
def whole(model, samples, chunk_seconds=None):
    features = torch.from_numpy(model.frontend.extract(Audio(samples, 16_000)))
    taps = model(features[None], torch.tensor([len(features)]), chunk_seconds)
    return {name: frames.values[0] for name, frames in taps.items()}


@MODELS
@pytest.mark.parametrize("length", [len(SAMPLES), 9000, 300])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode], ids=["plain", "compiled"])
def test_a_stream_gives_the_taps_of_the_whole(settings, length, mode):
    stream = StreamingModel(model := tiny_streaming(**settings))
    with mode():
        chunks = [taps for piece in in_pieces(SAMPLES[:length]) for taps in stream(piece, False)]
        chunks += stream(SAMPLES[:0], True)
    joined = {name: torch.cat([taps[name].values[0] for taps in chunks]) for name in model.taps}
    torch.testing.assert_close(joined, whole(model, SAMPLES[:length]), atol=2e-4, rtol=0)


@MODELS
def test_audio_past_the_look_ahead_changes_nothing_and_audio_just_within_it_does(settings):
    model = tiny_streaming(**settings)
    first, seconds = 3 * model.chunk_frames(), model.text_head().frame_seconds
    edge = round(16_000 * (first * seconds + StreamingModel(model).look_ahead_seconds))
    original = whole(model, SAMPLES)["encoder"][: first + model.chunk_frames()]
    for start, is_same in ((edge, True), (edge - 400, False)):
        changed = SAMPLES.copy()
        changed[start:] = torch.randn(len(SAMPLES) - start)
        assert whole(model, changed)["encoder"][: len(original)].equal(original) == is_same


@pytest.mark.parametrize("encoder", STREAMING_ENCODERS, ids=str)
def test_one_huge_chunk_is_offline_and_padding_changes_nothing(encoder):
    model = tiny_streaming(encoder)
    torch.testing.assert_close(whole(model, SAMPLES, 10), whole(model, SAMPLES, 0))
    together, alone = (hear(model, *frames)[0]["encoder"].values for frames in ([90, 31], [31]))
    torch.testing.assert_close(together[1, : alone.size(1)], alone[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": {"kind": "tds"}}, "tds encoder cannot stream"),
        ({"frontend": {"normalise": "bins"}}, "normalise: running"),
        ({"encoder": {"kind": "lstm", "bidirectional": False, "future": 2}}, "reads the future"),
        ({"head": {"kind": "attention", "boundaries": {"head": "ctc"}}}, "for monotonic"),
    ],
)
def test_mistakes_are_explained(settings, message):
    with pytest.raises(SettingError, match=message):
        tiny_streaming(**settings)


def mocha(boundaries=None, **attention):
    decoder = {"kind": "lstm", "width": 16, "dropout": 0}
    decoder["attention"] = {"kind": "mocha", "noise": 0, "offset": 0, **attention}
    model = tiny_streaming(head={"kind": "attention", "decoder": decoder, "boundaries": boundaries})
    return model, model.head("own")


def test_soft_attention_that_is_sure_equals_hard_attention():
    model, head = mocha()
    head.decoder.attention.output.weight.data[0] *= -1e6
    taps, targets = hear(model, 90, 50)[0], [[1, 2, 0, 1], [2]]
    hard, soft = (head.train(mode).teacher_force(taps, targets).output for mode in (False, True))
    assert hard.attention[0].argmax(dim=1).max() > 0 and hard.attention[0].sum() > 1
    torch.testing.assert_close(soft.features, hard.features)


def test_the_losses_follow_their_formulas_and_the_constraint_bars_late_frames():
    model, head = mocha({"head": "ctc", "max_delay_seconds": 0.08}, offset=-2)
    taps, batch = hear(model.train(), 90, 50, targets=[[1, 2, 0, 1], [2]])
    forced, times = head.forward_batch(taps, batch), torch.arange(23.0)
    for row, count, last in ((0, 5, 22), (1, 2, 12)):
        alignment, boundaries = forced.output.attention[row, :count], forced.boundaries[row, :count]
        assert boundaries[-1] == last and (boundaries[:-1].diff() > 0).all()
        assert (alignment > 0).any(dim=0)[last] and not alignment[
            times > boundaries[:, None] + 2
        ].any()
        expected = [count - alignment.sum(), (alignment @ times - boundaries).abs().sum()]
        actual = [head.loss(name, taps, batch).values[row] for name in ("quantity", "latency")]
        torch.testing.assert_close(actual, expected)


def test_a_words_time_is_shared_among_its_letters():
    model, head = mocha({"segmentation": "words"})
    taps, batch = hear(model, 100)
    timings = {"words": (TimedLabel(0.2, 0.44, "AB"), TimedLabel(0.6, 0.8, "b"))}
    batch.examples[0].utterance = replace(utterance("", "ab b"), timings=timings)
    assert head.boundaries(taps, batch, [[1, 2, 0, 2]]).tolist() == [[8, 11, 15, 20, 24]]
