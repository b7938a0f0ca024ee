"""What `transcribe --out` leaves behind, when it is stopped, repeated or run twice at once."""

import shutil

import pytest
import soundfile

from sonant.recognition.recognizer import Recognizer
from sonant.utils.files import dir_lock, file_lock
from tests.helpers import ROOT, speak, write_table

OTHER_MODEL = ROOT / "tests/fixtures/streaming-v1.sonant"
CLIPS = {"a": "cad ab", "b": "dc", "c": "bad"}


@pytest.fixture(autouse=True)
def clips(tmp_path):
    (tmp_path / "clips").mkdir()
    for name, text in CLIPS.items():
        soundfile.write(tmp_path / f"clips/{name}.wav", speak(text), 16_000)


def results(folder):
    return {path.stem: path.read_text().strip() for path in folder.glob("[!.]*")}


def after_one_result(patch, act):
    real = Recognizer.transcribe_corpus

    def transcribe(*args):
        for result in real(*args):
            yield result
            act()

    patch.setattr(Recognizer, "transcribe_corpus", transcribe)


def stop():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("command", "lock"),
    [
        ("transcribe MODEL clips --out out.txt", file_lock),
        ("transcribe MODEL clips --out out", dir_lock),
        ("align MODEL clips/b.wav dc --out out.ctm", file_lock),
        ("export MODEL --out out.onnx", file_lock),
        ("data export clips --out out.jsonl", file_lock),
        ("data export clips --format kaldi --out out", dir_lock),
    ],
)
def test_a_second_writer_is_refused(sonant, trained, tmp_path, command, lock):
    arguments = [trained.path if word == "MODEL" else word for word in command.split()]
    with lock(tmp_path / arguments[-1]):
        status, _, err = sonant(*arguments)
    assert (status, "in use" in err) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["clips"]


def test_a_file_appears_only_when_it_is_whole(sonant, trained, tmp_path, monkeypatch):
    command, out = ("transcribe", trained.path, "clips", "--out", "out.txt"), tmp_path / "out.txt"
    with monkeypatch.context() as patch:
        after_one_result(patch, stop)
        status, _, err = sonant(*command)
    assert (status, ".out.txt.partial" in err, out.exists()) == (130, True, False)
    assert (tmp_path / ".out.txt.partial").read_text().count("\n") == 1
    assert sonant(*command)[0] == 0 and out.read_text().count("\n") == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clips", "out.txt"]


def test_a_file_that_the_user_makes_meanwhile_is_kept(sonant, trained, tmp_path, monkeypatch):
    after_one_result(monkeypatch, lambda: (tmp_path / "out.txt").write_text("mine"))
    assert sonant("transcribe", trained.path, "clips", "--out", "out.txt")[0] == 2
    assert (tmp_path / "out.txt").read_text() == "mine"


def test_a_stopped_job_goes_on_with_a_copy_of_its_model(sonant, trained, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        after_one_result(patch, stop)
        assert sonant("transcribe", trained.path, "clips", "--out", "out")[0] == 130
    copy, moved = shutil.copy(trained.model_path, "copy.sonant"), shutil.move("clips", "moved")
    status, _, err = sonant("transcribe", copy, moved, "--out", "out", "--threads", 1)
    assert (status, "exist and were kept (1)" in err, results(tmp_path / "out")) == (0, True, CLIPS)


def test_results_of_another_model_are_replaced_but_edits_never(sonant, trained, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "c.txt").write_text("mine")
    sonant("transcribe", OTHER_MODEL, "clips", "--out", out)
    (out / "b.txt").write_text("edited")
    status, _, err = sonant("transcribe", trained.path, "clips", "--out", out)
    assert (status, "other input (1): a.txt" in err) == (0, True)
    assert results(out) == {"a": "cad ab", "b": "edited", "c": "mine"}
    assert "already" in sonant("transcribe", trained.path, "clips", "--out", out)[2]
    assert "Replacing" in sonant("transcribe", trained.path, "clips", "--out", out, "--beam", 3)[2]


def test_a_changed_recording_is_redone_but_a_namesake_is_refused(sonant, trained, tmp_path):
    sonant("transcribe", trained.path, "clips/a.wav", "--out", "out")
    status, _, err = sonant(
        "transcribe", trained.path, shutil.copy("clips/b.wav", "a.wav"), "--out", "out"
    )
    assert (status, "another recording" in err) == (2, True)
    assert results(tmp_path / "out") == {"a": "cad ab"}
    shutil.copy("clips/c.wav", "clips/a.wav")
    sonant("transcribe", trained.path, "clips/a.wav", "--out", "out")
    assert results(tmp_path / "out") == {"a": "bad"}


@pytest.mark.parametrize(("out", "name"), [("out", "out/a.srt"), ("a.srt", "a.srt")])
def test_a_recording_with_a_failed_segment_is_not_written(sonant, trained, tmp_path, out, name):
    command = "transcribe", trained.path, "data.csv", "--format", "srt", "--out", out
    for offset, status in ((99, 2), (0.4, 0)):
        rows = [
            {"file_name": "clips/a.wav", "offset": start, "duration": 0.3} for start in (0, offset)
        ]
        write_table(tmp_path / "data.csv", rows)
        assert (sonant(*command)[0], (tmp_path / name).exists()) == (status, not status)
    assert not list(tmp_path.rglob("*.partial"))
