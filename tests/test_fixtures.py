"""What earlier releases wrote still opens."""

import shutil

import pytest

import sonant
from tests.helpers import ROOT, events, speak, streamed

RUNS = sorted(ROOT.glob("tests/fixtures/run-v*"))


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_its_model_transcribes_as_it_did(run):
    transcript = sonant.load(run / "model.sonant").transcribe(speak("cad ab"), sample_rate=16_000)
    assert transcript.text == "cad ab"


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_it_resumes(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    data = {"data.train": ROOT / "tests/fixtures/tones"}
    resumed = sonant.resume(copy, updates=305, overrides=data, quiet=True)
    assert [line["update"] for line in events(resumed, "valid", head="ctc")] == [300, 305]
    assert events(resumed, "valid", head="ctc")[-1]["wer"] == 0


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/fixtures/phones-v*")), ids=lambda one: one.name
)
def test_a_model_keeps_its_lexicon_its_guesses_and_its_lm(path):
    recognizer = sonant.load(path)
    assert recognizer.transcribe(speak("cad bad"), sample_rate=16_000).text == "cad bad"
    assert str(recognizer._model.lm) == "3-gram, 5 words, 103 n-grams"


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/fixtures/decoders-v*")), ids=lambda one: one.name
)
@pytest.mark.parametrize("head", ["attention", "backward", "transducer"])
def test_a_model_keeps_its_decoders_and_its_neural_lms(path, head):
    for options in ({}, {"search": {"neural_weight": 0.1}}):
        recognizer = sonant.load(path, head=head, **options)
        assert recognizer.transcribe(speak("cad ab"), sample_rate=16_000).text == "cad ab"


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/fixtures/streaming-v*")), ids=lambda one: one.name
)
@pytest.mark.parametrize("head", ["attention", "ctc"])
def test_a_model_still_streams(path, head):
    assert streamed(sonant.load(path, head=head), speak("cad ab"))[-1].text == "cad ab"
