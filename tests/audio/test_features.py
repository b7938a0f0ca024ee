import numpy as np
import pytest

from sonant.audio.features import LogMel, normalize_utterance

MEL = LogMel(16_000, 40, 400, 160)


def test_equals_a_plain_loop():
    samples = np.random.default_rng(0).normal(size=2000).astype("float32")
    padded = np.pad(samples / np.abs(samples).max(), 200)
    mels = np.linspace(*(1127 * np.log1p(hz / 700) for hz in (20, 8000)), 42)
    edges, hz = 700 * np.expm1(mels / 1127), np.arange(257) * 16_000 / 512
    expected = np.zeros((13, 40))
    for t in range(13):
        power = np.abs(np.fft.rfft(padded[160 * t :][:400] * np.hanning(401)[:-1], 512)) ** 2
        for m in range(40):
            expected[t, m] = np.log(power @ np.interp(hz, edges[m : m + 3], [0, 1, 0]))
    assert MEL(samples) == pytest.approx(expected, abs=1e-3)


def test_gain_changes_nothing():
    samples = np.pad(np.random.default_rng(0).normal(size=2000), 2000).astype("float32")
    assert MEL(samples * np.float32(1e-4)) == pytest.approx(MEL(samples), abs=1e-3)


@pytest.mark.parametrize("length", [0, 1, 100, 16_000])
def test_silence_and_audio_shorter_than_a_window_give_finite_frames(length):
    features = normalize_utterance(MEL(np.zeros(length, "float32")))
    assert features.shape == (1 + length // 160, 40)
    assert np.isfinite(features).all()
