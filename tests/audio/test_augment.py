from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import soxr

from sonant.audio.augment import FeatureAxes, SpecAugment, SpectralColoring, SpeedPerturb
from sonant.audio.features import LogMel, normalize_utterance
from tests.helpers import speak

MEL = LogMel(16_000, 80, 400, 160)
AXES = FeatureAxes(0.01, MEL.centres_hz)


@pytest.mark.parametrize("speed", [0.85, 1.15])
def test_speed_on_features_resembles_resampling_the_audio(speed):
    samples = speak("bcd cb")
    truth = MEL(soxr.resample(samples, 16_000 * speed, 16_000))
    furthest = SimpleNamespace(uniform=lambda *_, size: np.full(size, np.sign(speed - 1)))
    changed = SpeedPerturb(tempo=0.15, pitch=0.15).apply(MEL(samples), AXES, furthest)
    assert abs(len(changed) - len(truth)) <= 1
    loud = np.flatnonzero(truth.max(axis=1) > truth.max() - 2)
    assert np.abs(changed[loud].argmax(axis=1) - truth[loud].argmax(axis=1)).max() <= 1


def test_speed_stays_within_its_range_and_can_be_still():
    features, rng = MEL(speak("abc")), np.random.default_rng(0)
    ratios = [
        len(features) / len(SpeedPerturb(tempo=0.2).apply(features, AXES, rng)) for _ in range(99)
    ]
    assert 0.79 < min(ratios) < 0.85 < 1.15 < max(ratios) < 1.21
    assert SpeedPerturb(tempo=0, pitch=0).apply(features, AXES, rng) == pytest.approx(
        features, abs=1e-4
    )


def test_a_drifting_tempo_keeps_the_ends_and_the_order():
    speed, rng = SpeedPerturb(tempo=0, pitch=0, drift=0.25, warp=0.025), np.random.default_rng(0)
    rows, columns = speed.draw_grid((20_000, 80), AXES, rng)
    assert (rows[0], rows[-1]) == pytest.approx((0, 19_999)) and (np.diff(rows) > 0).all()
    assert np.log(np.diff(rows)).std() == pytest.approx(0.25 * (2 / 3) ** 0.5, rel=0.1)
    assert 0 <= columns.min() < columns.max() <= 79 and 0 < abs(columns - range(80)).max() < 8


@pytest.mark.parametrize("frames", [1, 2, 57])
def test_speed_interpolates_at_its_places_whatever_the_layout_in_memory(frames):
    speed, features = (
        SpeedPerturb(drift=0.5, warp=0.2),
        np.random.default_rng(0).random((80, frames)).T,
    )
    for seed in range(5):
        rows, columns = speed.draw_grid(features.shape, AXES, np.random.default_rng(seed))
        stretched = np.array([np.interp(rows, range(frames), values) for values in features.T]).T
        expected = [np.interp(columns, range(80), values) for values in stretched]
        changed = speed.apply(features, AXES, np.random.default_rng(seed))
        np.testing.assert_allclose(changed, expected, atol=1e-6)


def test_noise_keeps_the_statistics_of_speech_if_that_is_what_normalises():
    features, axes = MEL(speak("bcd cb")), replace(AXES, is_by_speech=True)
    noisy = SpectralColoring(noise=1, contrast=0).apply(features, axes, np.random.default_rng(0))
    is_loud = features.sum(axis=1) >= features.sum(axis=1).mean()
    before, after = features[is_loud], noisy[is_loud]
    assert after.mean(axis=0) == pytest.approx(before.mean(axis=0), abs=1e-3)
    assert after.var(axis=0).mean() == pytest.approx(before.var(axis=0).mean(), rel=0.01)
    assert not np.allclose(noisy, features, atol=0.05)


def test_noise_buries_the_quiet_parts_and_leaves_the_loud_ones():
    features, rng = normalize_utterance(MEL(speak("bcd cb"))), np.random.default_rng(0)
    noisy = SpectralColoring(noise=1, contrast=0).apply(features, AXES, rng)
    assert noisy.std() == pytest.approx(features.std(), rel=0.01)
    loud, quiet = (features > np.percentile(features, 90)), (features < np.percentile(features, 10))
    assert np.corrcoef(noisy[loud], features[loud])[0, 1] > 0.9
    assert np.corrcoef(noisy[quiet], features[quiet])[0, 1] < 0.7
    assert SpectralColoring(noise=0, contrast=0).apply(features, AXES, rng) == pytest.approx(
        features
    )


@pytest.mark.parametrize(
    "augmentation", [SpectralColoring(noise=1), SpeedPerturb(drift=1, warp=0.2)]
)
@pytest.mark.parametrize("frames", [1, 2, 50])
@pytest.mark.parametrize("scale", [0, 1, 1e6])
def test_any_features_stay_finite(augmentation, frames, scale):
    rng = np.random.default_rng(0)
    changed = augmentation.apply(scale * rng.random((frames, 80), "float32"), AXES, rng)
    assert changed.dtype == np.float32 and np.isfinite(changed).all()


def test_masks_are_whole_bands_and_stretches_within_their_limits():
    features, rng = np.ones((100, 80), "float32"), np.random.default_rng(0)
    augment = SpecAugment(
        frequency_masks=1, frequency_share=0.1, time_masks_per_second=1, time_seconds=0.1
    )
    bands, stretches = set(), set()
    for _ in range(200):
        zero = augment.apply(features, AXES, rng) == 0
        assert (zero == zero.all(axis=0) | zero.all(axis=1)[:, None]).all()
        bands.add(zero.all(axis=0).sum())
        stretches.add(zero.all(axis=1).sum())
    assert (bands, stretches) == (set(range(9)), set(range(11)))
    assert features.all()
