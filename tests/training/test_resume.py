"""A run that is killed at any point resumes to the same weights as an unbroken one."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from safetensors.torch import load_file

import sonant
from sonant.training.trainer import Trainer
from sonant.utils.errors import TrainingInterrupted
from tests.helpers import TINY, events, last_state, make_corpus, same_tensors, train, write_table

STAGES = [
    {"updates": 4, "tasks": {"low": {"losses": {"intermediate": 1}}}},
    {"tasks": {"low": {}, "main": {"repeat": 2, "accumulate": 2, "schedule": "plateau"}}},
    {"updates": 3, "tasks": {"main": {"optimizer": {"kind": "sgd", "momentum": 0.9}}}},
]
SETTINGS = {
    "stages": STAGES,
    "model.encoder.dropout": 0.1,
    "validation.every": 5,
    "checkpoints": {"top": 2, "every": 7, "average": "top"},
}


class Killed(BaseException):
    pass


def assert_same_run(run, unbroken):
    assert same_tensors(last_state(run), last_state(unbroken))
    assert same_tensors(load_file(run.model_path), load_file(unbroken.model_path))
    assert sum(line["updates"] for line in events(run, "train")) == 16
    scores = [[(x["update"], x["loss"]) for x in events(r, "valid")] for r in (run, unbroken)]
    assert scores[0] == scores[1]
    files = [sorted(x.name for x in r.path.glob("checkpoints/*")) for r in (run, unbroken)]
    assert files[0] == files[1]


@pytest.fixture(scope="module")
def unbroken(corpus, tmp_path_factory):
    return train(corpus, tmp_path_factory.mktemp("unbroken"), SETTINGS, updates=16)


@pytest.mark.parametrize("first_death", range(2, 39, 3))
def test_dying_in_any_write_changes_nothing(corpus, unbroken, tmp_path, monkeypatch, first_death):
    real, writes = type(tmp_path).replace, itertools.count(1)

    def replace(partial, target):
        if target.name != "heartbeat.json" and next(writes) in (first_death, first_death + 7):
            raise Killed
        return real(partial, target)

    monkeypatch.setattr(type(tmp_path), "replace", replace)
    with pytest.raises(Killed):
        train(corpus, tmp_path, SETTINGS, updates=16)
    try:
        run = sonant.resume(tmp_path, quiet=True)
    except Killed:
        run = sonant.resume(tmp_path, quiet=True)
    assert_same_run(run, unbroken)


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(corpus, unbroken, tmp_path, monkeypatch, signum):
    real, handler = Trainer._train_step, signal.getsignal(signum)

    def update(self, name, clocks):
        if clocks.run.update == 3:
            signal.raise_signal(signum)
        real(self, name, clocks)

    monkeypatch.setattr(Trainer, "_train_step", update)
    with pytest.raises(TrainingInterrupted, match="Saved at update 3") as caught:
        train(corpus, tmp_path, SETTINGS, updates=16)
    assert (caught.value.exit_code, signal.getsignal(signum)) == (128 + signum, handler)
    assert sonant.load(tmp_path)
    assert_same_run(sonant.resume(tmp_path, quiet=True), unbroken)


def test_a_process_killed_before_and_after_its_first_checkpoint(corpus, unbroken, tmp_path):
    def kill_at(pattern, *arguments):
        process = subprocess.Popen([sys.executable, "-m", "sonant", *arguments, "--quiet"])
        while process.poll() is None and not any(tmp_path.glob(pattern)):
            time.sleep(0.005)
        process.kill()
        assert process.wait() != 0

    options = [f"--set={key}={value}" for key, value in (TINY | SETTINGS).items()]
    kill_at("run.json", "train", corpus, "--out", tmp_path, "--updates", "16", *options)
    assert not (tmp_path / "checkpoints").exists()
    kill_at("checkpoints/periodic-*", "resume", tmp_path)
    assert_same_run(sonant.resume(tmp_path, quiet=True), unbroken)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(unbroken, tmp_path, caplog):
    shutil.copytree(unbroken.path, tmp_path / "run")
    os.truncate(max(tmp_path.glob("run/checkpoints/state-*")), 100)
    run = sonant.resume(tmp_path / "run", quiet=True)
    assert "Going back" in caplog.text
    assert same_tensors(last_state(run), last_state(unbroken))


def test_only_safe_settings_may_change(tmp_path):
    rows = make_corpus(tmp_path / "data", 6)
    run = train(tmp_path / "data", tmp_path / "run", updates=3)
    recipe, metrics = run.recipe_path.read_text(), run.metrics()
    assert sonant.resume(run, quiet=True).metrics() == metrics

    with pytest.raises(sonant.SonantError, match=r"optimizer\.lr cannot change"):
        sonant.resume(run, overrides=["optimizer.lr=1"])
    run.recipe_path.write_text(recipe.replace("seed: 0", "seed: 1"))
    with pytest.raises(sonant.SonantError, match="seed cannot change"):
        sonant.resume(run)
    run.recipe_path.write_text(recipe)

    moved = (tmp_path / "data").rename(tmp_path / "moved")
    sonant.resume(run, updates=5, overrides={"data.train": moved, "watch.every": 1}, quiet=True)
    assert [line["update"] for line in events(run, "train")] == [3, 4, 5]
    write_table(moved / "metadata.csv", [*rows[:-1], rows[-1] | {"text": "dad"}])
    with pytest.raises(sonant.SonantError, match=r"data\.train.* changed"):
        sonant.resume(run, updates=9, quiet=True)


def test_a_resume_that_would_do_nothing_or_harm_is_refused(unbroken, corpus, tmp_path):
    with pytest.raises(sonant.SonantError, match="fixed length"):
        sonant.resume(shutil.copytree(unbroken.path, tmp_path / "fixed"), updates=99, quiet=True)
    run = train(corpus, tmp_path / "run", updates=4)
    with pytest.raises(sonant.SonantError, match="nothing to do"):
        sonant.resume(run, updates=2, quiet=True)
    assert "updates: 4" in run.recipe_path.read_text()
    shutil.rmtree(run.path / "checkpoints")
    with pytest.raises(sonant.SonantError, match="--init"):
        sonant.resume(run, quiet=True)
