"""A budget of minutes that is too short to read the data beforehand loses none of it."""

import numpy as np
import pytest
import yaml

import sonant
from sonant.audio.io import read_signal
from sonant.corpus.batch import Example
from sonant.corpus.reader import read_corpus
from sonant.training.autoconfig import resolve
from sonant.training.data import datasets
from sonant.training.data.datasets import DataModule, TimeLimit, estimate_seconds
from sonant.training.step import Task
from tests.helpers import (
    events,
    last_state,
    make_corpus,
    random_sentences,
    same_tensors,
    tiny_pretrained,
    train,
    write_text,
)

NO_LM = {"lm.enabled": False}


@pytest.fixture(autouse=True)
def few_suffice(monkeypatch):
    monkeypatch.setattr("sonant.training.data.datasets._MIN_PRELOADED", 5)


def without_time(patch):
    """Even a run of so many updates, which is repeatable, gets a deadline that has passed."""
    for name in ("load", "map_examples"):
        real = getattr(DataModule, name)
        patch.setattr(
            DataModule, name, lambda data, first, deadline=None, real=real: real(data, first, 1e-9)
        )


def weights(run):
    return {key: tensor for key, tensor in last_state(run).items() if key.startswith("model/")}


def test_a_larger_budget_trains_on_all_the_data_and_reads_it_once(tmp_path, monkeypatch):
    monkeypatch.setattr("sonant.training.data.datasets._TIMED_MEASURE_CHUNK", 10)
    monkeypatch.setattr(resolve, "_LOADING_TIME_FRACTION", 1e-9)
    make_corpus(data := tmp_path / "data", 30, seed=1)
    make_corpus(valid := tmp_path / "valid", 3, seed=2)
    settings = NO_LM | {"disk_cache_megabytes": 0}  # So that every read is a decoding.
    run = train(data, tmp_path / "run", settings, valid=valid, minutes=1e-4)
    assert "will be read during training" in (run.path / "log.txt").read_text()
    assert yaml.safe_load(run.recipe_path.read_text())["data"]["train"]["max_utterances"] is None

    trained_on, read = set(), []
    real_update, real_read = Task.train_step, read_signal

    def update(*args):
        trained_on.update((result := real_update(*args)).utterance_ids)
        return result

    monkeypatch.setattr(Task, "train_step", update)
    monkeypatch.setattr(datasets, "read_signal", lambda span: read.append(span) or real_read(span))
    sonant.resume(run, epochs=3, overrides={"batch.prefetch": 0}, quiet=True)
    assert trained_on == {utt.id for utt in read_corpus(data, "train").utterances}
    assert len(read) == len(set(read)) == 30 + 3  # The training and validation recordings.


def test_reading_on_demand_changes_nothing_and_resumes_exactly(corpus, tmp_path, monkeypatch):
    settings = NO_LM | {"augment.gain": {}, "schedule": {"kind": "constant", "warmup": 0}}
    settings |= {"model.encoder.dropout": 0.1, "optimizer": {"lr": 0.01, "weight_decay": 0.1}}
    beforehand = train(corpus, tmp_path / "beforehand", settings, updates=6)
    with monkeypatch.context() as patch:
        without_time(patch)
        parted = train(corpus, tmp_path / "parted", settings, updates=3)
    assert "seconds/train" in last_state(parted)
    assert same_tensors(weights(sonant.resume(parted, updates=6, quiet=True)), weights(beforehand))


def test_frozen_layers_give_the_same_when_they_run_during_training(corpus, tmp_path, monkeypatch):
    tiny_pretrained(tmp_path / "hub")
    settings = NO_LM | {"init.train_layers": 1, "model.encoder.dropout": 0.3, "batch.seconds": 8}
    settings |= {"validation": {"every": "100%", "train_sample": 0}, "precision": "float32"}
    options = {"init": f"hf:{tmp_path}/hub", "overrides": settings, "updates": 3, "threads": 1}
    beforehand = sonant.train(corpus, out=tmp_path / "beforehand", **options)
    without_time(monkeypatch)
    all_later = sonant.train(corpus, out=tmp_path / "all", **options)
    monkeypatch.setattr("sonant.training.data.datasets._MIN_PRELOADED", 1000)
    layers_later = sonant.train(corpus, out=tmp_path / "layers", **options)
    assert "when it is first used" in (layers_later.path / "log.txt").read_text()
    for run in (all_later, layers_later):
        assert "stored up to layer 2" in (run.path / "log.txt").read_text()
        assert same_tensors(weights(run), weights(beforehand))


def test_text_is_read_on_demand_too(tmp_path, monkeypatch):
    text = write_text(tmp_path / "text.txt", *map(" ".join, random_sentences(80, longest=8)))
    without_time(monkeypatch)
    run = sonant.train(text, out=tmp_path / "run", preset="lm", updates=2, threads=1)
    assert last_state(run)["seconds/train"].min() > 0 and not (run.path / "problems.jsonl").exists()
    assert events(run, "train")[-1]["gradient_norm"] > 0


def test_a_cap_that_is_in_the_recipe_still_holds_on_resuming(corpus, tmp_path):
    run = train(corpus, tmp_path, NO_LM | {"data.train.max_utterances": 11}, updates=1)
    sonant.resume(run, updates=2)
    assert (run.path / "log.txt").read_text().count("train: 11 utterances") == 2


def test_lengths_are_estimated_from_the_sizes_of_files(tmp_path):
    make_corpus(tmp_path, 12)
    utterances = read_corpus(tmp_path).utterances
    seconds = [datasets.decoded_seconds(utt.audio) for utt in utterances]
    known = [Example(utterances[i], seconds[i], 0, np.array) for i in range(3)]
    (tmp_path / "u11.wav").unlink()
    expected = [*seconds[:11], max(seconds[:3])]
    assert estimate_seconds(utterances, known) == pytest.approx(expected, rel=0.01)


def test_work_is_given_up_as_soon_as_its_pace_is_known_to_be_too_slow():
    time_limit = TimeLimit(started=100, deadline=110)
    assert not time_limit.will_overrun(101, share_done=0.001)
    assert not time_limit.will_overrun(105, share_done=0.6)
    assert time_limit.will_overrun(103, share_done=0.2)
