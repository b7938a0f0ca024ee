"""Pauses, faint speech and channels of opposite polarity, before any model sees them."""

import numpy as np
import pytest
import soundfile
import torch

from sonant.audio.io import Audio, AudioSpan, read_array_blocks, read_blocks, read_signal
from sonant.audio.segmentation import VadSegmenter
from sonant.audio.streaming import Endpointer, PcmReader
from sonant.model.frontends.base import FrontendSettings
from tests.helpers import in_pieces, speak

RATE = 16_000
SPEECH = speak("cad ab dc")


def hiss(seconds, deviation, seed=1):
    return np.random.default_rng(seed).normal(0, deviation, round(seconds * RATE)).astype("f")


def hum(seconds, amplitude):
    time = np.arange(round(seconds * RATE)) / RATE
    return (amplitude * np.sin(2 * np.pi * 50 * time) ** 3).astype("f")


def vowels(count):
    """Syllables of a buzz, which unlike the tones has a voice's broad spectrum."""
    time = np.arange(4000) / RATE
    syllable = np.append((130 * time % 1 - 0.5) * np.hanning(len(time)), np.zeros(1600))
    return np.tile(syllable, count).astype("f") + hiss(0.35 * count, 3e-4)


def spans(*parts, piece_seconds=5):
    blocks = read_array_blocks(np.concatenate(parts), RATE)
    return [(x.start, x.start + x.signal.seconds) for x in VadSegmenter(blocks, piece_seconds)]


PAUSES = {
    "silence": lambda seconds: hiss(seconds, 0),
    "faint hiss": lambda seconds: hiss(seconds, 1e-4),
    "the room": lambda seconds: hiss(seconds, 0.003),
    "loud hiss": lambda seconds: hiss(seconds, 0.03),
    "hum": lambda seconds: hum(seconds, 0.03),
}


@pytest.mark.parametrize("seconds", [2, 4, 20])
@pytest.mark.parametrize("pause", PAUSES.values(), ids=PAUSES)
def test_long_pauses_are_left_out_before_between_and_after(pause, seconds):
    segments = spans(pause(seconds), SPEECH, pause(seconds), SPEECH, pause(seconds))
    length = len(SPEECH) / RATE
    assert len(segments) == 2
    for (start, end), first in zip(segments, (seconds, 2 * seconds + length), strict=True):
        assert first - 0.6 < start < first + 0.1
        assert first + length - 0.1 < end < first + length + 0.6


def test_an_ordinary_utterance_is_heard_whole_with_or_without_digital_silence():
    audio = np.concatenate([hiss(0.9, 0.003), SPEECH, hiss(0.8, 0.003), SPEECH, hiss(0.505, 0.003)])
    assert spans(audio) == [(0, len(audio) / RATE)]
    [piece] = VadSegmenter(iter([Audio(np.append(hiss(4, 0), audio), RATE)]), 5)
    assert piece.start == 4 and np.array_equal(piece.signal.samples, audio)


@pytest.mark.parametrize(("seconds", "start"), [(1, 0), (3, 3)])
def test_a_model_that_counts_silence_keeps_the_pauses_that_it_was_trained_with(seconds, start):
    blocks = iter([Audio(np.append(hiss(seconds, 0), SPEECH), RATE)])
    assert [piece.start for piece in VadSegmenter(blocks, 5, keep_usual_pauses=True)] == [start]


@pytest.mark.parametrize("seconds", [0.3, 1])
def test_brief_hiss_around_an_utterance_is_left_out_too(seconds):
    segments = spans(hiss(seconds, 0.03), SPEECH, hiss(seconds, 0.03))
    assert segments == [pytest.approx((seconds, seconds + len(SPEECH) / RATE), abs=0.04)]


@pytest.mark.parametrize("gain", [1e-2, 1e-4])
def test_gain_changes_no_cut(gain):
    audio = np.concatenate([hiss(6, 0.003), SPEECH, hiss(6, 0.003)])
    assert spans(gain * audio) == spans(audio) != []


@pytest.mark.parametrize("gains", [(1, 0.1), (1, 0.003), (0.03, 1), (1, 0.03, 1)])
def test_a_much_quieter_voice_gets_a_piece_of_its_own(gains):
    segments = spans(*(gain * vowels(4) for gain in gains))
    assert [start for start, _ in segments] == pytest.approx(1.4 * np.arange(len(gains)), abs=0.12)
    assert sum(end - start for start, end in segments) > 1.35 * len(gains)


def test_a_breath_is_not_taken_for_a_quieter_voice():
    breath = hiss(0.5, 0.01) * np.hanning(8000).astype("f") + hiss(0.5, 3e-4, seed=2)
    assert len(spans(breath, hiss(0.1, 3e-4), vowels(4))) == 1


def test_speech_that_is_fainter_than_the_hiss_is_kept_in_a_long_recording():
    recording, speech = hiss(30, 0.05), speak("bcb")
    recording[15 * RATE :][: len(speech)] += 0.15 * speech
    [(start, end)] = spans(recording)
    assert start < 15.16 and end > 15.52


def test_a_long_note_is_kept_whole_and_lone_clicks_are_not():
    note = np.sin(0.2 * np.arange(round(2.5 * RATE))).astype("f")
    [(start, end)] = spans(hiss(3, 0.001), note, hiss(3, 0.001))
    assert start <= 3 and end >= 5.5
    ticks = hiss(30, 3e-4)
    ticks[RATE // 2 :: RATE] = 0.5
    assert spans(ticks) == []


@pytest.mark.parametrize("seconds", [1, 20])
@pytest.mark.parametrize("pause", PAUSES.values(), ids=PAUSES)
def test_features_of_speech_do_not_depend_on_the_pauses_around_it(pause, seconds):
    frontend = FrontendSettings.parse({"kind": "logmel", "normalise": "speech"}).build()
    audio = np.concatenate([hiss(0.6, 3e-4), vowels(4), hiss(0.6, 3e-4)])
    alone = frontend.extract(Audio(audio, RATE))
    padded = frontend.extract(Audio(np.concatenate([pause(seconds), audio, pause(seconds)]), RATE))
    np.testing.assert_allclose(padded[100 * seconds :][3 : len(alone) - 3], alone[3:-3], atol=0.03)


def test_normalising_by_speech_in_a_batch_ignores_the_padding():
    frontend = FrontendSettings.parse({"kind": "logmel", "normalise": "speech"}).build()
    rows = [vowels(5), vowels(1), hiss(0.8, 0.1), hiss(0.02, 0)]
    samples = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, rows)), batch_first=True)
    frames = torch.tensor([len(row) // 160 + 1 for row in rows])
    is_real = torch.arange(int(frames.max())) < frames[:, None]
    batch = frontend.batch_extractor.extract_batch(samples, is_real[..., None])
    for row, features, count in zip(rows, batch, frames, strict=True):
        np.testing.assert_allclose(features[:count], frontend.extract(Audio(row, RATE)), atol=2e-3)
        assert not features[count:].any()


def mixed_as_file(channels, folder):
    soundfile.write(folder / "a.wav", channels, RATE, "FLOAT")
    return read_signal(AudioSpan.of(folder / "a.wav")).samples


def mixed_in_blocks(channels, folder):
    soundfile.write(folder / "a.wav", channels, RATE, "FLOAT")
    return np.concatenate([x.samples for x in read_blocks(AudioSpan.of(folder / "a.wav"), 9000)])


def mixed_as_array(channels, _):
    return np.concatenate([block.samples for block in read_array_blocks(channels, RATE)])


def mixed_as_stream(channels, _):
    read = PcmReader(RATE)
    mixed = np.concatenate([read(piece) for piece in in_pieces(channels)])
    assert np.array_equal(mixed, PcmReader(RATE)(channels))
    return mixed


MIXERS = [mixed_as_file, mixed_in_blocks, mixed_as_array, mixed_as_stream]
LONG = np.tile(SPEECH, 4)
COMMON = 0.2 + hum(len(LONG) / RATE, 0.5)
OPPOSED = {
    "with its own noise": [LONG, hiss(len(LONG) / RATE, 0.03) - LONG],
    "at another gain": [LONG, -0.7 * LONG],
    "under a common hum": [COMMON + LONG, COMMON - LONG],
    "two of four": [LONG, -LONG, LONG, -LONG],
    "from halfway": [LONG, np.where(np.arange(len(LONG)) < len(LONG) / 2, LONG, -LONG)],
}


@pytest.mark.parametrize("channels", OPPOSED.values(), ids=OPPOSED)
@pytest.mark.parametrize("mix", MIXERS)
def test_channels_of_opposite_polarity_do_not_cancel(mix, channels, tmp_path):
    mixed, expected = mix(np.stack(channels, axis=1), tmp_path)[-len(SPEECH) :], SPEECH
    assert 0.8 < mixed @ expected / (expected @ expected) < 1.05


@pytest.mark.parametrize("mix", MIXERS)
def test_channels_that_agree_or_are_unrelated_are_averaged(mix, tmp_path):
    for other in (0.5 * LONG, 0 * LONG, hiss(len(LONG) / RATE, 0.1)):
        channels = np.stack([LONG, other], axis=1)
        assert np.array_equal(mix(channels, tmp_path), channels.mean(axis=1))


@pytest.mark.parametrize("silence", [0, 0.1, 3])
def test_a_stream_that_ends_on_its_last_sound_is_given_a_pause(silence):
    speech, endpointer = SPEECH[:-3000], Endpointer(RATE, RATE, 5, 0.8)
    stretches = [*endpointer(np.append(speech, hiss(silence, 0))), *endpointer.close()]
    passed = np.concatenate([stretch.audio.samples for stretch in stretches])
    assert np.array_equal(passed[: len(speech)], speech)
    pause = passed[len(speech) + 160 :]
    assert len(pause) > 0.3 * RATE and 0.001 < pause.std() < 0.006
