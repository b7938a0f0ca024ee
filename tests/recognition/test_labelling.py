"""Labelling pieces of audio with a model, and keeping its transcripts."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile

import sonant
from sonant.audio.io import AudioSpan
from sonant.corpus.utterance import Utterance
from sonant.recognition.labelling import Labeller, transcript_cache_path
from tests.helpers import speak


def clip(path, samples):
    soundfile.write(path, samples, 16_000)
    return Utterance(path.stem, AudioSpan.of(path))


def test_speech_is_labelled_and_the_rest_is_dropped_with_its_reason(trained, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.003, 8 * 16_000)
    pieces = [
        clip(tmp_path / "speech.wav", speak("cad ab")),
        clip(tmp_path / "silence.wav", np.zeros(16_000)),
        clip(tmp_path / "blip.wav", np.concatenate([speak("a"), noise])),
        Utterance("missing", AudioSpan.of(tmp_path / "missing.wav")),
    ]
    labeller = Labeller(sonant.load(trained), "teacher")
    [labelled], problems = labeller.label(pieces)
    assert (labelled.text, labelled.labels) == ("cad ab", {"labelled_by": "teacher"})
    assert [problem.id for problem in problems] == ["silence", "blip", "missing"]
    assert [problem.kind for problem in problems] == ["skipped", "skipped", "error"]
    labelled, [problem] = labeller.label(pieces[:1], min_confidence=1.01)
    assert not labelled and "very unsure" in problem.reason


def test_the_cache_follows_the_audios_content_and_survives_a_torn_line(trained, tmp_path):
    recognizer, cache = sonant.load(trained), tmp_path / "cache/transcripts.jsonl"
    first, second = clip(tmp_path / "1.wav", speak("cad")), clip(tmp_path / "2.wav", speak("ab"))
    expected = Labeller(recognizer, "", cache).transcribe([first, second])
    cache.write_bytes(cache.read_bytes()[:-9])
    moved = replace(first, audio=AudioSpan.of(first.audio.source.path.rename(tmp_path / "m.wav")))
    labeller = Labeller(recognizer, "", cache)
    assert labeller.pending([moved, second]) == [second]
    assert labeller.throughput.audio_seconds == expected[0].duration
    assert labeller.transcribe([moved, second])[0] == expected[0]
    assert not Labeller(recognizer, "", cache).pending([moved, second])
    edited = clip(tmp_path / "m.wav", speak("bad"))  # It has the same name and size.
    assert Labeller(recognizer, "", cache).transcribe([edited])[0].text == "bad"


def test_each_model_has_its_own_cache_under_any_name(trained):
    paths = {transcript_cache_path(model) for model in (str(trained.path), "hf:a/b", "hf:a/c")}
    assert len(paths) == 3 and transcript_cache_path(str(trained.model_path)) in paths


def test_a_cache_that_cannot_be_written_is_explained(trained, tmp_path):
    speech = clip(tmp_path / "a.wav", speak("ab"))
    with pytest.raises(sonant.SonantError, match="SONANT_CACHE"):
        Labeller(sonant.load(trained), "", tmp_path / "a.wav/cache.jsonl").transcribe([speech])
