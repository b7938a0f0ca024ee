"""Resampling, normalising and finding utterances, in audio that arrives in parts."""

import io
import struct

import numpy as np
import pytest
import soundfile
import soxr

from sonant.audio.features import OnlineCmvn
from sonant.audio.streaming import Endpointer, PcmReader, StreamingResampler, read_pipe
from sonant.utils.errors import SonantError
from tests.helpers import in_pieces, speak, speak_long

NOTHING = np.zeros(0, "float32")


@pytest.mark.parametrize(
    ("old", "new"),
    [(8000, 16_000), (44_100.0, 16_000), (48_000, 8000), (15_999, 16_000), (8000, 8000)],
)
def test_resampling_agrees_with_soxr_however_it_is_parted(old, new):
    samples = soxr.resample(speak("cad", 6000), 6000, old)
    whole, resample = StreamingResampler(old, new)(samples, True), StreamingResampler(old, new)
    parts = [resample(chunk, False) for chunk in in_pieces(samples)]
    assert sum(map(len, parts)) / new >= len(samples) / old - resample.delay_seconds - 1 / new
    assert np.array_equal(np.concatenate([*parts, resample(NOTHING, True)]), whole)
    expected = soxr.resample(samples, old, new)
    assert 0 <= len(whole) - len(expected) <= 1
    np.testing.assert_allclose(whole[: len(expected)], expected, atol=2e-3)


def test_running_normalisation_ignores_gain_and_how_it_is_parted():
    features = np.random.default_rng(0).normal(np.arange(8), 2, (3000, 8)).astype("float32")
    whole, normalise = OnlineCmvn(0.01, 18)(features), OnlineCmvn(0.01, 18)
    parts = [normalise(chunk + 7) for chunk in in_pieces(features)]
    np.testing.assert_allclose(np.concatenate(parts), whole, atol=1e-4)
    assert np.abs(whole[2000:].mean(axis=0)).max() < 0.2 and 0.9 < whole[2000:].std() < 1.1


def test_digital_silence_at_the_start_changes_no_later_frame():
    features = np.random.default_rng(0).normal(size=(50, 8)).astype("float32")
    padded = np.concatenate([np.full((30, 8), -27, "float32"), features])
    assert np.array_equal(OnlineCmvn(0.01)(padded)[30:], OnlineCmvn(0.01)(features))


def utterances(pieces, pause=0.8, piece_seconds=5.0):
    """The start and the samples of each."""
    endpointer, results, parts = Endpointer(16_000, 16_000, piece_seconds, pause), [], []
    for chunk in [*(ready for piece in pieces for ready in endpointer(piece)), *endpointer.close()]:
        parts += chunk.audio.samples.tolist()
        if chunk.is_last:
            results.append((chunk.start, parts))
            parts = []
    return results


@pytest.mark.parametrize("gain", [1, 0.02])
def test_a_pause_ends_an_utterance_however_the_audio_is_parted(gain):
    samples, starts = speak_long([["cad", "ab"], ["dc"], ["bad"]], pause=2)
    segments = utterances([samples := gain * samples])
    assert segments == utterances(in_pieces(samples))
    for (start, segment), first, last in zip(
        segments, np.take(starts, [0, 2, 3]), starts[1:], strict=True
    ):
        assert (
            first - 0.5 < start < first and last + 0.24 < start + len(segment) / 16_000 < last + 1
        )
        assert segment == samples[round(start * 16_000) :][: len(segment)].tolist()
    assert len(utterances([samples], pause=5, piece_seconds=20)) == 1


def test_a_quiet_room_is_no_utterance_and_endless_speech_is_cut():
    room = np.random.default_rng(0).normal(0, 0.003, 320_000).astype("float32")
    assert utterances([room]) == utterances([0 * room]) == []
    segments = utterances([speak("abcd" * 100)], piece_seconds=3)
    assert len(segments) > 4 and max(len(segment) for _, segment in segments) <= 9.1 * 16_000


def test_a_brief_level_sound_between_digital_silences_is_an_utterance():
    sound, zeros = np.sin(np.arange(4000, dtype="float32")), np.zeros(16_000, "float32")
    assert [start for start, _ in utterances([zeros, sound, zeros, sound])] == [1, 2.25]


def test_pieces_may_be_bytes_parted_anywhere_or_integers_or_stereo():
    whole, read = np.array([0, 16384, -32768, 8192], "<i2"), PcmReader(16_000)
    expected = [0, 0.5, -1, 0.25]
    assert [*read(whole.tobytes()[:3]), *read(whole.tobytes()[3:])] == expected
    assert read(whole).tolist() == read(np.array([expected, expected]).T).tolist() == expected
    for wrong in (np.zeros((2, 100)), "text", [1, 2], np.array([np.nan])):
        with pytest.raises(SonantError, match="was given"):
            read(wrong)


def encoded(subtype="PCM_16", kind="WAV"):
    soundfile.write(file := io.BytesIO(), np.full((800, 2), 0.5), 8000, subtype, format=kind)
    return file.getvalue()


def piped(content, rate=None):
    return list(read_pipe(io.BufferedReader(io.BytesIO(content)), rate))


def test_a_pipe_may_have_a_wav_header_whose_size_is_true_or_unknown():
    unknown = encoded()[:40] + struct.pack("<I", 0xFFFFFFFF) + encoded()[44:]
    for content in (encoded() + b"LIST\4\0\0\0INFO", unknown):
        [audio] = piped(content)
        assert (audio.sample_rate, audio.samples.tolist()) == (8000, [0.5] * 800)


@pytest.mark.parametrize(
    ("content", "rate", "message"),
    [
        (encoded(kind="FLAC"), None, "not plain samples"),
        (encoded("FLOAT"), None, "not 16-bit"),
        (encoded()[:30], None, "damaged"),
        (encoded(), 16_000, "rate is 8000"),
        (b"\0\0", 0, "0 Hz"),
        (b"", None, "is empty"),
        *((encoded(None, kind), None, "not plain") for kind in ("MP3", "AU", "CAF")),
    ],
    ids=range(9),
)
def test_other_pipes_are_refused(content, rate, message):
    with pytest.raises(SonantError, match=message):
        piped(content, rate)
