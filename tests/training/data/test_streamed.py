"""Streamed training data, and what can go wrong with it and with the disk."""

import errno
import json
import os
import shutil
import tarfile

import numpy as np
import pytest

import sonant
from sonant.corpus.batch import BatchSettings
from sonant.corpus.formats import webdataset
from sonant.corpus.reader import read_corpus
from sonant.corpus.tools import audio_stats
from sonant.model.io import load_model
from sonant.training.data.sampler import BucketingSampler
from sonant.training.trainer import Trainer
from sonant.utils.errors import TrainingError
from tests.helpers import ROOT, events, last_state, make_corpus, same_tensors, train, write_table

STREAMED = {"data.train.stream": True}


def learned(run):
    return {
        key: tensor for key, tensor in last_state(run).items() if not key.startswith("seconds/")
    }


def at_update(monkeypatch, number, act):
    real = Trainer._train_step

    def update(trainer, name, clocks):
        if clocks.run.update == number:
            monkeypatch.setattr(Trainer, "_train_step", real)
            act()
        real(trainer, name, clocks)

    monkeypatch.setattr(Trainer, "_train_step", update)


def stop():
    raise KeyboardInterrupt


@pytest.fixture
def shards(tmp_path):
    rows = make_corpus(files := tmp_path / "files", 48)
    (folder := tmp_path / "shards").mkdir()
    for number in range(12):
        with tarfile.open(folder / f"{number:02}.tar", "w") as tar:
            for row in rows[4 * number :][:4]:
                (text := files / row["file_name"].replace("wav", "txt")).write_text(row["text"])
                for path in (files / row["file_name"], text):
                    tar.add(path, path.name)
    return folder


def test_streaming_is_planned_by_size_and_changes_nothing(corpus, tmp_path, monkeypatch):
    cached = train(corpus, tmp_path / "cached", updates=12)
    monkeypatch.setattr("sonant.training.autoconfig.resolve._MAX_CACHED_HOURS", 0.01)
    streamed = train(corpus, tmp_path / "streamed", updates=12)
    assert ["stream: true" in run.recipe_path.read_text() for run in (cached, streamed)] == [0, 1]
    assert same_tensors(learned(cached), learned(streamed))


def test_a_sample_plans_the_run_but_loses_no_letter_or_word(tmp_path, monkeypatch):
    rows = make_corpus(data := tmp_path / "data", 18)
    rows[7]["text"], rows[11]["text"] = "é", "dab"
    write_table(data / "metadata.csv", rows)
    monkeypatch.setattr("sonant.training.data.splits._REPRESENTATIVE_SIZE", 3)
    monkeypatch.setattr("sonant.training.data.datasets._PLANNING_SAMPLE_SIZE", 3)
    model = load_model(
        train(data, tmp_path / "run", STREAMED | {"model.decode.search": "beam"}, updates=2)
    )
    assert "é" in model.text_head().units.tokens and "dab" in model.lm.words


def test_a_pass_has_each_utterance_once_and_works_through_the_shards():
    shards, seconds = np.arange(20_000) // 200, np.random.default_rng(0).uniform(2, 12, 20_000)
    sampler = BucketingSampler(seconds, BatchSettings(seconds=60), 0, shards)
    passes = [
        [sampler[n * sampler.batches_per_pass + i] for i in range(sampler.batches_per_pass)]
        for n in (0, 1)
    ]
    for batches in passes:
        assert sorted(np.concatenate(batches)) == list(range(20_000))
        assert 6 <= len(set(shards[np.concatenate(batches[1000:1020])])) <= 12
    assert len({frozenset(shards[np.concatenate(batches[:100])]) for batches in passes}) == 2


def test_shards_resume_exactly_and_are_gone_through_only_once(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(webdataset, "_MIN_CACHED_BYTES", 0)
    settings = STREAMED | {"validation.every": 5}
    whole = train(shards, tmp_path / "whole", settings, updates=16)
    with monkeypatch.context() as patch:
        patch.setattr(webdataset, "_scan_tar", None)
        patch.setattr("sonant.training.data.datasets.read_durations", None)
        at_update(patch, 8, stop)
        with pytest.raises(KeyboardInterrupt):
            train(shards, tmp_path / "parted", settings, updates=16)
        assert same_tensors(last_state(sonant.resume(tmp_path / "parted")), last_state(whole))
    shutil.copy(shards / "01.tar", shards / "00.tar")
    assert read_corpus(shards / "00.tar").utterances[0].id == "u4"


def test_the_check_decodes_only_what_has_changed(tmp_path, monkeypatch):
    make_corpus(tmp_path, 40)
    monkeypatch.setattr(audio_stats, "_MIN_SPANS_TO_CACHE", 0)
    first = list(audio_stats.compute_audio_stats(read_corpus(tmp_path), ""))
    read, real = [], audio_stats._compute_stats
    monkeypatch.setattr(
        audio_stats, "_compute_stats", lambda span: read.append(str(span)) or real(span)
    )
    shutil.copy(tmp_path / "u0.wav", tmp_path / "u1.wav")
    assert list(audio_stats.compute_audio_stats(read_corpus(tmp_path), "")) == [
        first[0],
        first[0],
        *first[2:],
    ]
    assert read == [str(tmp_path / "u1.wav")]


def test_audio_that_vanishes_is_reported_and_the_run_goes_on(tmp_path, monkeypatch, caplog):
    make_corpus(data := tmp_path / "data", 30)
    (data / "u5.wav").unlink()
    at_update(monkeypatch, 2, (data / "u3.wav").unlink)
    run = train(data, tmp_path / "run", STREAMED, epochs=4)
    assert caplog.text.count("u3.wav is missing") == 1
    assert not any(line["skipped"] for line in events(run, "train"))
    lines = (run.path / "problems.jsonl").read_text().splitlines()
    assert [json.loads(line)["id"] for line in lines] == ["u5", "u3"]
    monkeypatch.setenv("SONANT_CACHE", str(tmp_path / "empty"))
    at_update(
        monkeypatch, events(run, "train")[-1]["update"] + 1, lambda: data.rename(tmp_path / "x")
    )
    with pytest.raises(TrainingError, match="data is still there"):
        sonant.resume(run, epochs=30, quiet=True)


def test_a_loader_that_dies_is_explained(corpus, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        at_update(
            patch, 2, lambda: patch.setattr("sonant.training.data.datasets.read_signal", None)
        )
        with pytest.raises(TrainingError, match=r"loader died.*sonant resume"):
            train(corpus, tmp_path, STREAMED | {"batch.loaders": 2}, updates=12)
    assert events(sonant.resume(tmp_path, quiet=True), "train")[-1]["update"] == 12


def test_a_full_disk_loses_nothing_that_was_saved(corpus, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    settings = {"validation.every": 2, "lm.enabled": False}
    whole = train(corpus, tmp_path / "whole", settings, updates=6)
    with monkeypatch.context() as patch:
        at_update(patch, 3, lambda: patch.setattr("os.fsync", full))
        with pytest.raises(sonant.SonantError, match=r"No space left.*free space"):
            train(corpus, tmp_path / "run", settings, updates=6)
    assert sonant.load(tmp_path / "run")
    assert same_tensors(last_state(sonant.resume(tmp_path / "run", quiet=True)), last_state(whole))


@pytest.mark.parametrize(
    "config", sorted(ROOT.glob("examples/librispeech/*")), ids=lambda x: x.stem
)
def test_the_librispeech_recipes_train_when_made_small(config, corpus, tmp_path):
    settings = STREAMED | {"model.heads.attention.decoder": {"width": 16, "layers": 1}}
    run = train(corpus, tmp_path, settings | {"lm.enabled": False}, config=config, updates=2)
    assert events(run, "train")[-1]["gradient_norm"] > 0
