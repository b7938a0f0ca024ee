import numpy as np
import pytest
import scipy.fft

from sonant.audio import features as spectra
from sonant.audio.io import Audio
from sonant.audio.sources import AudioError
from sonant.model.frontends.base import FrontendSettings
from sonant.utils.errors import SonantError

SAMPLES = np.random.default_rng(0).uniform(-0.3, 0.3, 2000).astype("float32")
VALUES = np.random.default_rng(1).normal(3, 2, (23, 4)).astype("float32")


def extract(kind, audio=None, **settings):
    frontend = FrontendSettings.parse({"kind": kind, "normalise": "none", **settings}).build()
    return frontend.extract(audio or Audio(SAMPLES, 16_000))


def magnitudes():
    rows = []
    for start in range(0, len(SAMPLES) - 399, 160):
        frame = 32768 * SAMPLES[start : start + 400].astype(float)
        emphasised = [value - 0.97 * frame[max(i - 1, 0)] for i, value in enumerate(frame)]
        rows.append(np.abs(np.fft.rfft(emphasised * np.hamming(400), 512)))
    return np.array(rows)


def log_mel(bins):
    edges = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + 8000 / 700), bins + 2) / 2595) - 1)
    filters = [np.interp(np.arange(257) * 31.25, edges[i : i + 3], [0, 1, 0]) for i in range(bins)]
    return np.log(np.maximum(magnitudes() @ np.transpose(filters), 1))


def slopes(rows):
    def frame_at(t):
        return rows[min(max(t, 0), len(rows) - 1)]

    return np.array(
        [
            sum(k * (frame_at(t + k) - frame_at(t - k)) for k in (1, 2)) / 10
            for t in range(len(rows))
        ]
    )


def test_each_kind_agrees_with_a_plain_loop():
    cepstra = scipy.fft.dct(log_mel(20), norm="ortho")[:, :13] * ([2**0.5] + [1] * 12)
    cepstra *= 1 + 11 * np.sin(np.pi * np.arange(13) / 22)
    assert magnitudes().shape == (11, 257)
    np.testing.assert_allclose(
        extract("power", normalise="peak"), spectra.normalize_peak(magnitudes(), 0), atol=1e-4
    )
    np.testing.assert_allclose(extract("mfsc"), log_mel(40), atol=1e-3)
    expected = np.hstack([cepstra, slopes(cepstra), slopes(slopes(cepstra))])
    np.testing.assert_allclose(extract("mfcc"), expected, atol=1e-2)


def test_local_normalisations_agree_with_plain_loops():
    windows = [VALUES[max(t - 3, 0) : t + 2] for t in range(23)]
    expected = [
        (row - window.mean()) / window.std() for row, window in zip(VALUES, windows, strict=True)
    ]
    np.testing.assert_allclose(spectra.normalize_local(VALUES, 3, 1), expected, atol=1e-4)
    sums, counts = np.zeros(VALUES.shape), np.zeros((23, 1))
    for start in range(0, 16, 3):
        window = VALUES[start : start + 8]
        sums[start : start + 8] += (window - window.mean()) / window.std()
        counts[start : start + 8] += 1
    np.testing.assert_allclose(
        spectra.normalize_windowed(VALUES, 8, 3, 0.01), sums / counts, atol=1e-4
    )
    assert np.abs(spectra.normalize_peak(VALUES / 1e4, 0.01)).max() < 0.01


@pytest.mark.parametrize("kind", ["logmel", "power", "mfsc", "mfcc", "waveform"])
@pytest.mark.parametrize("normalise", ["bins", "utterance", "peak", "local", "windows", "none"])
def test_silence_and_the_shortest_audio_give_finite_frames(kind, normalise):
    if (kind, normalise) == ("power", "none"):
        with pytest.raises(SonantError, match="too large"):
            extract(kind)
        return
    floor = {"floor": 0} if kind.startswith("mf") else {}
    for samples in (np.zeros(0), np.ones(1), np.zeros(900), SAMPLES):
        features = extract(
            kind, Audio(samples.astype("float32"), 16_000), normalise=normalise, **floor
        )
        assert (len(features) > 0, features.dtype) == (True, np.float32)
        assert np.isfinite(features.astype("float16")).all()


def test_channels_lie_side_by_side():
    both = extract("mfsc", Audio.from_channels([SAMPLES, SAMPLES[::-1]], 16_000), channels=2)
    assert (both.shape, np.array_equal(both[:, :40], extract("mfsc"))) == ((11, 80), True)
    with pytest.raises(AudioError, match="has 1 channel, but the model reads 2"):
        extract("mfsc", channels=2)
