"""Models and runs that earlier releases wrote still load, transcribe and resume."""

import shutil
from pathlib import Path

import pytest

import sonant
from sonant.model.io import load_model
from sonant.recognition.leakage import get_training_record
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


@pytest.mark.parametrize("has_log", [True, False])
def test_a_run_that_was_begun_on_a_guess_at_cp1252_resumes(tmp_path, has_log):
    copy = shutil.copytree(RUNS[0], tmp_path / "run")
    table = shutil.copytree(ROOT / "tests/fixtures/tones", tmp_path / "tones") / "metadata.csv"
    table.write_bytes("Données\n".encode("cp1252") + table.read_bytes())
    options = {"updates": 301, "overrides": {"data.train": table.parent}, "quiet": True}
    if has_log:
        (copy / "log.txt").write_text(f"WARNING {table}:1 is not UTF-8, so it was read as cp1252")
    else:
        with pytest.raises(sonant.SonantError, match="--encoding cp1252"):
            sonant.resume(copy, **options)
        options["encoding"] = "cp1252"
    assert events(sonant.resume(copy, **options), "valid", head="ctc")[-1]["update"] == 301


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/fixtures/phones-v*")), ids=lambda path: path.name
)
def test_a_model_keeps_its_lexicon_its_guesses_and_its_lm(path):
    recognizer = sonant.load(path)
    assert recognizer.transcribe(speak("cad bad"), sample_rate=16_000).text == "cad bad"
    assert str(recognizer.model.lm) == "3-gram, 5 words, 103 n-grams"


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/fixtures/decoders-v*")), ids=lambda path: path.name
)
@pytest.mark.parametrize("head", ["attention", "backward", "transducer"])
def test_a_model_keeps_its_decoders_and_its_neural_lms(path, head):
    for options in ({}, {"search": {"neural_weight": 0.1}}):
        recognizer = sonant.load(path, head=head, **options)
        assert recognizer.transcribe(speak("cad ab"), sample_rate=16_000).text == "cad ab"


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/fixtures/streaming-v*")), ids=lambda path: path.name
)
@pytest.mark.parametrize("head", ["attention", "ctc"])
def test_a_model_still_streams(path, head):
    assert streamed(sonant.load(path, head=head), speak("cad ab"))[-1].text == "cad ab"


@pytest.fixture
def held_out(tmp_path, monkeypatch):
    """Version 1 took each numbered clip folder for a speaker, and held out two of the 24."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/heldout-v1", tmp_path / "copy"))


@pytest.mark.parametrize("model", ["run", "run/model.sonant", "adapted.sonant"])
def test_a_version_1_model_is_scored_on_what_it_held_out(held_out, model):
    result = sonant.evaluate(sonant.load(model), "data")
    assert (result.utterances, result.left_out, result.wer) == (2, 22, 0)


def test_a_version_1_run_resumes_with_the_same_validation_data(held_out):
    before = get_training_record(load_model("run"))
    for updates in (302, 304):
        run = sonant.resume("run", updates=updates, quiet=True)
    after = load_model(run).record
    assert len(after.validated) == 2 and after.validated.overlaps(before.validated).all()
    assert [line["update"] for line in events(run, "valid", head="ctc")] == [300, 302, 304]


def test_an_adapted_model_of_version_1_goes_on_and_gives_up_its_secrets(held_out):
    correction = {"audio": speak("ab dc"), "sample_rate": 16_000, "text": "ab dc", "updates": 1}
    result = sonant.adapt("adapted.sonant", out="next.sonant", **correction)
    assert (result.replayed, result.valid_wer_before) == (23, 0)
    assert b"correction.flac" in Path("adapted.sonant").read_bytes()
    assert b"correction.flac" not in result.model.read_bytes()
    assert sonant.adapt(result.model, out="last.sonant", **correction).replayed == 23


def test_a_version_1_run_whose_corpus_has_grown_validates_on_nothing(held_out):
    for number in range(25, 60):
        shutil.copytree("data/01", f"data/{number}")
    record = get_training_record(load_model("run"))
    assert (len(record.trained), len(record.validated)) == (59, 0)
