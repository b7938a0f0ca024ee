"""Damaged recordings are left out of training, and runs that once took them in still resume."""

import shutil

import pytest
import soundfile

import sonant
from sonant.audio.io import Audio
from tests.helpers import make_corpus, train, write_table


def with_damage(folder):
    """Some of the clips become MP3, and one of each kind is cut short."""
    rows = make_corpus(folder, 12)
    for row in rows[:6]:
        samples, rate = soundfile.read(folder / row["file_name"])
        row["file_name"] = row["file_name"].replace(".wav", ".mp3")
        soundfile.write(folder / row["file_name"], samples, rate)
    for name in ("u1.mp3", "u7.wav"):
        content = (folder / name).read_bytes()
        (folder / name).write_bytes(content[: len(content) * 3 // 4])
    write_table(folder / "metadata.csv", rows)
    return rows


@pytest.mark.parametrize("stream", [False, True])
def test_training_lists_them_and_leaves_them_out(tmp_path, stream):
    with_damage(data := tmp_path / "data")
    make_corpus(tmp_path / "valid", 2, seed=1)
    settings = {"data.train.stream": stream}
    run = train(data, tmp_path / "run", settings, valid=tmp_path / "valid", updates=2)
    listed = (run.path / "problems.jsonl").read_text()
    assert "u1.mp3 is cut short" in listed and "u7.wav is cut short" in listed


def test_an_old_run_that_trained_on_them_resumes_unless_its_data_changed(tmp_path, monkeypatch):
    def read_unchecked(span):
        return Audio(*soundfile.read(str(span), dtype="float32"))

    rows = with_damage(data := tmp_path / "data")
    with monkeypatch.context() as patch:
        patch.setattr("sonant.__version__", "0.1.0")  # A later release shares no features with it.
        patch.setattr("sonant.training.data.datasets.read_signal", read_unchecked)
        newer = train(data, tmp_path / "newer", updates=1)
        patch.setattr("sonant.training.worker.SPLIT_VERSION", 1)
        run = train(data, tmp_path / "run", updates=1)
    assert "cut short" in (sonant.resume(newer, updates=2).path / "problems.jsonl").read_text()
    copy = shutil.copytree(run.path, tmp_path / "copy")
    assert (
        "cut short"
        in (sonant.resume(run, updates=2, quiet=True).path / "problems.jsonl").read_text()
    )
    rows[7]["text"] += " a"
    write_table(data / "metadata.csv", rows)
    with pytest.raises(sonant.SonantError, match="have changed since"):
        sonant.resume(copy, updates=2, quiet=True)
