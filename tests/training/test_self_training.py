"""Self-training learns from the model's own transcripts of untranscribed audio."""

import json
import shutil

import numpy as np
import pytest
import soundfile

import sonant
from sonant.training.checkpoint import load_latest_checkpoint
from sonant.training.trainer import Trainer
from tests.helpers import (
    events,
    last_state,
    random_sentences,
    same_tensors,
    speak,
    speak_long,
    train,
    write_table,
)

PRESET = {"preset": "self-training"}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """A folder of untranscribed clips and a long recording, and the text of each clip by its id."""
    folder = tmp_path_factory.mktemp("archive")
    texts = {f"clip{n}": " ".join(words) for n, words in enumerate(random_sentences(30, seed=5))}
    for seed, (name, text) in enumerate(texts.items(), start=1000):
        soundfile.write(folder / f"{name}.wav", speak(text, seed=seed), 16_000)
    soundfile.write(folder / "long.flac", speak_long(random_sentences(60, seed=6))[0], 16_000)
    return folder, texts


def labels_of(run):
    return load_latest_checkpoint(run).header["objectives"]["self_training"]


def test_it_labels_the_audio_rightly_and_learns_the_labels(corpus, archive, tmp_path):
    folder, texts = archive
    settings = {"stages.0.share": 0.75, "watch.every": 2}
    run = train(
        corpus, tmp_path, settings, updates=360, extra_data={"unlabelled": folder}, **PRESET
    )
    labels = labels_of(run)
    assert sum(labels[name] == text for name, text in texts.items()) >= 27
    assert sum(name.startswith("long@") for name in labels) >= 8  # It is cut at its pauses.
    losses = [
        line["losses"]["self_training"] for line in events(run, "train", task="self_training")
    ]
    assert np.mean(losses[-5:]) < 0.3
    assert sonant.evaluate(sonant.load(run), corpus).wer <= 10


def test_the_labels_alone_can_teach_a_model(corpus, archive, tmp_path, monkeypatch):
    folder, texts = archive
    objective = "sonant.training.methods.self_training.SelfTrainingObjective"
    monkeypatch.setattr(f"{objective}.prepare", lambda *_: texts)
    shutil.copytree(folder, clips := tmp_path / "clips", ignore=shutil.ignore_patterns("long*"))
    settings = {"stages.0": {"share": None, "updates": 1}, "lm.enabled": False}
    settings |= {"stages.1.tasks.self_training.repeat": 1000}
    options = {"updates": 300, "extra_data": {"unlabelled": clips}, **PRESET}
    run = train(corpus, tmp_path / "run", settings, **options)
    assert sonant.evaluate(sonant.load(run), corpus).wer <= 15


def test_a_resumed_run_keeps_its_labels(corpus, archive, tmp_path, monkeypatch):
    options = {"updates": 20, "extra_data": {"unlabelled": archive[0]}, **PRESET}
    whole = train(corpus, tmp_path / "whole", {"validation.every": 6}, **options)
    real = Trainer._train_step

    def fail_late(trainer, *args):
        if trainer.timeline.updates == 14:
            raise RuntimeError("The power failed.")
        real(trainer, *args)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="power"):
        patch.setattr(Trainer, "_train_step", fail_late)
        train(corpus, tmp_path / "parted", {"validation.every": 6}, **options)
    resumed = sonant.resume(tmp_path / "parted", quiet=True)
    assert same_tensors(last_state(whole), last_state(resumed))
    assert (resumed.path / "log.txt").read_text().count("has labelled") == 1


def test_no_validation_or_test_audio_is_labelled(corpus, tmp_path):
    rows = [{"file_name": corpus / f"u{n}.wav", "text": "a", "split": "train"} for n in range(9)]
    rows += [{"file_name": corpus / "u20.wav", "text": "ab", "split": "dev"}]
    rows += [{"file_name": corpus / "u21.wav", "text": "dc", "split": "test"}]
    for number in (20, 21, 22):
        shutil.copy(corpus / f"u{number}.wav", tmp_path / f"bare{number}.wav")
        rows.append({"file_name": f"bare{number}.wav", "text": "", "split": "train"})
    write_table(table := tmp_path / "all.csv", rows)
    run = train(table, tmp_path / "run", updates=5, extra_data={"unlabelled": table}, **PRESET)
    assert list(labels_of(run)) == ["bare22"]
    skipped = map(json.loads, (run.path / "skipped.jsonl").read_text().splitlines())
    assert {"bare20", "bare21"} <= {line["id"] for line in skipped}
    assert not (run.path / "problems.jsonl").exists()


def test_it_needs_some_transcribed_data(corpus, tmp_path):
    settings = {"objectives.own": "self_training", "losses": {"ctc": None, "intermediate": None}}
    with pytest.raises(sonant.SonantError, match="needs a task on transcribed data"):
        train(corpus, tmp_path, settings | {"losses.own": 1}, updates=2)


def test_a_held_out_speaker_stays_new(corpus, tmp_path):
    rows = [(n, "a", "ana", "train") for n in range(9)]
    rows += [(20, "ab", "ben", "dev"), (21, "", "ben", "train"), (22, "", "ana", "train")]
    table = [
        {"file_name": corpus / f"u{number}.wav", "text": text, "speaker": speaker, "split": split}
        for number, text, speaker, split in rows
    ]
    write_table(path := tmp_path / "all.csv", table)
    run = train(path, tmp_path / "run", updates=5, extra_data={"unlabelled": path}, **PRESET)
    assert [name[-3:] for name in labels_of(run)] == ["u22"]
