"""The frozen layers' outputs are shared between runs, and never stand in for other outputs."""

import numpy as np
import pytest
import soundfile

from sonant.corpus.hashing import AudioHasher
from sonant.training.data.output_store import SUBFOLDER, OutputStore, is_stored
from tests.helpers import speak, utterance

NAME = "w2v-bert", 16


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SONANT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / SUBFOLDER


@pytest.fixture
def clips(tmp_path):
    """Return 20 utterances, each with features of 100 kB in half precision."""
    rng, pairs = np.random.default_rng(0), []
    for index in range(20):
        soundfile.write(path := tmp_path / f"{index}.wav", speak("ab", seed=index), 16_000)
        pairs.append((utterance(f"u{index}", audio=path), rng.normal(size=(500, 100))))
    return pairs


class Layers:
    """Stands for an encoder, and counts the utterances that it is run on."""

    def __init__(self, weight=2.0, max_bytes=1 << 30):
        self.weight, self.calls = weight, 0
        self.store = OutputStore(NAME, AudioHasher(), max_bytes, self, probe_frames=3)

    def __call__(self, features):
        self.calls += len(features) > 3
        return (self.weight * features).astype("float32")

    def check(self, clips):
        for utt, features in clips:
            expected = (self.weight * features).astype("float32").astype("float16")
            np.testing.assert_array_equal(self.store.fetch(utt, features), expected)
        return self.calls


def test_a_later_run_computes_only_what_is_new(folder, clips):
    assert Layers().check(clips[:15]) == 15
    stored = is_stored(NAME, AudioHasher(), [utt for utt, _ in clips])
    assert stored.tolist() == [True] * 15 + [False] * 5
    assert Layers().check(clips) == 5
    assert not folder.stat().st_mode & 0o077  # The outputs give away what was said.


def test_other_weights_or_features_are_computed_again(folder, clips):
    assert Layers().check(clips) == 20
    assert Layers(weight=3.0).check(clips) == 20
    assert Layers(weight=3.0).check([(utt, -features) for utt, features in clips]) == 20


@pytest.mark.parametrize("damage", [lambda data: data[:999], lambda data: data[:-9] + bytes(9)])
def test_a_damaged_entry_is_computed_again(folder, clips, damage):
    Layers().check(clips[:1])
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert Layers().check(clips[:1]) == 1
    assert Layers().check(clips[:1]) == 0


def test_the_cache_keeps_to_its_limit_and_evicts_the_entries_of_earlier_runs(folder, clips):
    limit = 1_200_000
    for part in (clips[:10], clips[10:], clips):
        Layers(max_bytes=limit).check(part)
        assert sum(path.stat().st_size for path in folder.iterdir()) <= limit
        assert is_stored(NAME, AudioHasher(), [utt for utt, _ in part[:10]]).all()


def test_a_cache_that_cannot_be_written_only_warns_once(folder, clips, caplog):
    folder.parent.write_text("A file is in the way.")
    assert Layers().check(clips) == 20
    assert caplog.text.count("Nothing was cached") == 1
