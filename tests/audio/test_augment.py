import numpy as np
import pytest
import soxr

from sonant.audio.augment import FeatureAxes, SpecAugment, Speed, change_speed
from sonant.audio.features import LogMel
from tests.helpers import speak

MEL = LogMel(16_000, 80, 400, 160)
AXES = FeatureAxes(0.01, MEL.centres_hz)


@pytest.mark.parametrize("speed", [0.85, 1.15])
def test_speed_on_features_resembles_resampling_the_audio(speed):
    samples = speak("bcd cb")
    truth = MEL(soxr.resample(samples, 16_000 * speed, 16_000))
    changed = change_speed(MEL(samples), AXES, speed, speed)
    assert abs(len(changed) - len(truth)) <= 1
    loud = np.flatnonzero(truth.max(axis=1) > truth.max() - 2)
    assert np.abs(changed[loud].argmax(axis=1) - truth[loud].argmax(axis=1)).max() <= 1


def test_speed_stays_within_its_range_and_can_be_still():
    features, rng = MEL(speak("abc")), np.random.default_rng(0)
    ratios = [len(features) / len(Speed(tempo=0.2).apply(features, AXES, rng)) for _ in range(99)]
    assert 0.79 < min(ratios) < 0.85 < 1.15 < max(ratios) < 1.21
    assert Speed(tempo=0, pitch=0).apply(features, AXES, rng) == pytest.approx(features, abs=1e-4)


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
