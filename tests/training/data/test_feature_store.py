"""Features are shared between runs, and never stand in for those of other audio or settings."""

import os
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from sonant.corpus.utterance import Problem
from sonant.model.frontends.base import FrontendSettings
from sonant.model.io import load_model
from sonant.training.config.sections import DataSource
from sonant.training.data import datasets
from sonant.training.data.feature_store import SUBFOLDER, FeatureStore
from tests.helpers import same_tensors, speak, train, utterance


@pytest.fixture
def decoded(tmp_path, monkeypatch):
    """The spans that training has decoded, with a cache that starts empty."""
    monkeypatch.setenv("SONANT_CACHE", str(tmp_path / "cache"))
    spans, read = [], datasets.read_signal
    monkeypatch.setattr(datasets, "read_signal", lambda span: spans.append(span) or read(span))
    return spans


@pytest.fixture
def clip(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", speak("abcab"), 16_000)
    return utterance("a", audio=path)


def load(utt, limits=None, is_stored=True, **settings):
    frontend = FrontendSettings.parse({"kind": "logmel", **settings}).build()
    store = FeatureStore(frontend, 1 << 20) if is_stored else None
    source, cache = DataSource(path="corpus", **limits or {}), datasets.FeatureCache()
    result = datasets.load_example(utt, frontend, source, cache, store=store)
    cache.close()
    if isinstance(result, Problem):
        return result
    return result.seconds, result.frames, result.checksum, result.features().tolist()


def test_a_second_run_decodes_nothing_and_trains_the_same_weights(decoded, corpus, tmp_path):
    first = train(corpus, tmp_path / "first", updates=3)
    assert len(decoded) >= 60
    decoded.clear()
    second = train(corpus, tmp_path / "second", updates=3)
    assert not decoded
    assert same_tensors(*(load_model(run.model_path).state_dict() for run in (first, second)))
    assert not (tmp_path / "cache" / SUBFOLDER).stat().st_mode & 0o077


def test_a_limit_of_zero_stores_nothing(decoded, corpus, tmp_path):
    train(corpus, tmp_path / "run", {"disk_cache_megabytes": 0}, updates=1)
    assert decoded and not (tmp_path / "cache" / SUBFOLDER).exists()


@pytest.mark.parametrize(
    ("span", "settings"),
    [
        ({"offset": 0.1}, {}),
        ({"duration": 0.3}, {}),
        ({"speed": 1.1}, {}),
        ({}, {"bins": 24}),
        ({}, {"normalise": "speech"}),
    ],
)
def test_another_part_or_frontend_has_features_of_its_own(decoded, clip, span, settings):
    whole, other = load(clip), replace(clip, audio=replace(clip.audio, **span))
    assert load(other, **settings) == load(other, is_stored=False, **settings) != whole
    decoded.clear()
    assert load(clip) == whole != load(other, **settings) and not decoded


def test_a_recording_that_is_edited_in_place_is_decoded_again(decoded, clip):
    before, path = load(clip), clip.audio.source.path
    samples, status = soundfile.read(path)[0], path.stat()
    soundfile.write(path, np.where(np.arange(len(samples)) < 3000, 0, samples), 16_000)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # As some editors do.
    assert path.stat().st_size == status.st_size
    assert load(clip) == load(clip, is_stored=False) != before
    path.unlink()
    assert "missing" in str(load(clip))


def test_stored_features_are_still_held_to_the_limits(decoded, clip):
    load(clip)
    limits = {"max_seconds": 0.2}
    assert "max_seconds" in str(problem := load(clip, limits))
    assert len(decoded) == 1 and problem == load(clip, limits, is_stored=False)
