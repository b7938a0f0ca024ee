"""A seed fixes the weights, whatever else the machine is doing."""

import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

import sonant
from sonant.training.trainer import Trainer
from sonant.utils.errors import TrainingInterrupted
from tests.helpers import last_state, make_corpus, same_tensors, train

QUICK = ["ctc", "hybrid"]
SLOW = ["conformer", "transformer", "las", "transducer", "streaming", "mocha", "wav2letter"]
SLOW += ["joint-cpc", "pretrain"]
SETTINGS = {"model.encoder.width": 64, "batch.seconds": 16, "lm.enabled": False}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    make_corpus(folder := tmp_path_factory.mktemp("tones"), 30)
    return folder


@pytest.mark.parametrize(
    "preset", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_losing_and_regaining_cores_and_resuming_change_no_bit(
    preset, data, tmp_path, leave_free, monkeypatch
):
    def run(name, threads=3):
        settings = SETTINGS | {"threads": threads}
        settings |= {"data.unlabelled": str(data)} if preset == "joint-cpc" else {}
        return train(data, tmp_path / name, settings, preset=preset, updates=4)

    def disturb(trainer, _):
        leave_free({1: 1.0, 2: 2.0, 3: 3.0, 4: 1.0}[trainer.timeline.updates])
        if trainer.timeline.updates == 2:
            signal.raise_signal(signal.SIGINT)
        return ()

    idle = last_state(run("idle"))
    # The comparison would notice if the sums were divided differently.
    assert not same_tensors(last_state(run("alone", threads=1)), idle)
    monkeypatch.setattr(Trainer, "_validate_or_save", disturb)
    with pytest.raises(TrainingInterrupted):
        run("busy")
    assert same_tensors(last_state(sonant.resume(tmp_path / "busy", quiet=True)), idle)


@pytest.mark.slow
def test_the_command_gives_the_same_weights_beside_a_busy_program(data, tmp_path):
    def weights(name):
        command = [sys.executable, "-m", "sonant", "train", data, "--out", tmp_path / name]
        options = "--preset=hybrid", "--updates=6", "--threads=2", "--set=lm.enabled=false"
        subprocess.run([*command, *options, "--quiet"], check=True)
        return last_state(tmp_path / name)

    idle = weights("idle")
    with ExitStack() as stack:
        busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        stack.callback(busy.kill)
        assert same_tensors(weights("busy"), idle)
