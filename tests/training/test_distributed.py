"""Several workers, as real processes on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import sonant
from sonant.training.trainer import Trainer
from sonant.utils.errors import TrainingError, TrainingInterrupted
from tests.helpers import ROOT, TINY, events, last_state, train, write_text
from tests.training.families import FAMILIES, family

pytestmark = pytest.mark.slow
# Muon and Adam would make much of a gradient that is only rounding.
SMOOTH = {"optimizer": {"kind": "sgd", "lr": 0.05, "momentum": 0.5}, "validation.every": "50%"}
SMOOTH["precision"] = "float32"  # Runs are compared more closely than bfloat16 rounds.
PLAIN = SMOOTH | {"model.encoder.dropout": 0, "lm.enabled": False}
UPDATES = 6


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [*launcher, *map(str, arguments)],
        cwd=ROOT,
        env=env,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    return done


def train_family(name, corpus, out):
    settings, options = family(name, corpus)
    return train(corpus, out, settings | SMOOTH, updates=UPDATES, **options)


def assert_alike(run, expected_run):
    """Rounding can tip an input of the front's ReLU over zero, which shows in its momentum."""
    state, expected = last_state(run), last_state(expected_run)
    for key in [key for key in state if key.startswith("tasks/") and ".front.patch." in key]:
        torch.testing.assert_close(state.pop(key), expected.pop(key), atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(state, expected, atol=1e-4, rtol=1e-4)


def test_two_workers_learn_what_one_does_in_every_family(corpus, tmp_path):
    torchrun("-m", __name__, corpus, tmp_path / "two")
    for name in FAMILIES:
        shared = sonant.Run(tmp_path / "two" / name)
        single = train_family(name, corpus, tmp_path / name)
        assert json.loads((shared.path / "run.json").read_text())["launches"][0]["workers"] == 2
        assert_alike(shared, single)
        for line, expected in zip(shared.metrics(), single.metrics(), strict=True):
            if expected.get("head") != "contrastive":  # Its validation draws masks by batch.
                for key in expected.keys() & {"audio_seconds", "losses", "loss", "cer"}:
                    assert line[key] == pytest.approx(expected[key], rel=1e-3), (name, key)


def plugin(folder, update, action):
    """Write a plug-in that makes rank 1 do `action`, the first time that it reaches `update`."""
    return write_text(
        folder / "fault.py",
        "import os, pathlib, time, torch",
        "from sonant.model.heads.ctc import CtcHead",
        f"mark, real = pathlib.Path({str(folder / 'done')!r}), CtcHead.loss",
        "def loss(head, name, taps, batch):",
        f"    is_due = batch.clocks and batch.clocks.run.update == {update}",
        "    if is_due and os.environ.get('RANK') == '1' and not mark.exists():",
        "        mark.touch()",
        f"        {action}",
        "    return real(head, name, taps, batch)",
        "if 'RANK' in os.environ:",
        "    CtcHead.loss = loss",
    )


@pytest.fixture(scope="module")
def alone(corpus, tmp_path_factory):
    return train(corpus, tmp_path_factory.mktemp("alone"), PLAIN, updates=UPDATES)


def test_torchrun_starts_again_after_a_death_and_the_run_goes_on(corpus, alone, tmp_path):
    settings = [f"--set={key}={json.dumps(value)}" for key, value in (TINY | PLAIN).items()]
    command = ["train", corpus, "--out", tmp_path / "run", "--updates", UPDATES, *settings]
    done = torchrun(
        "--max-restarts=1", "-m", "sonant", *command, "--plugin", plugin(tmp_path, 5, "os._exit(9)")
    )
    assert "Resuming from update 3" in done.stderr and done.stdout == f"{tmp_path / 'run'}\n"
    assert_alike(tmp_path / "run", alone)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("os._exit(9)", "lost contact(?s:.*)Worker 1 exited with status 9"),
        ("time.sleep(999)", "hung"),
    ],
)
def test_a_lost_worker_is_explained_and_fewer_can_resume(action, message, corpus, alone, tmp_path):
    options = {"plugins": [path := plugin(tmp_path, 5, action)]}
    if message == "hung":  # Starting may take any time on a busy machine.
        write_text(path, path.read_text(), IMPATIENT)
    environment, handler = dict(os.environ), signal.getsignal(signal.SIGINT)
    with pytest.raises(TrainingError, match=message):
        train(corpus, tmp_path / "run", PLAIN, updates=UPDATES, workers=2, **options)
    assert os.environ == environment and signal.getsignal(signal.SIGINT) is handler
    assert_alike(sonant.resume(tmp_path / "run", quiet=True, **options), alone)


IMPATIENT = """
from sonant.training.trainer import Trainer
def update(trainer, name, clocks, real=Trainer._train_step):
    if clocks.run.update == 5:
        trainer.dist.init_groups(torch.device("cpu"), 2)
    real(trainer, name, clocks)
if 'RANK' in os.environ:
    Trainer._train_step = update
"""

# Rank 0 signals the process that launched it, and waits until the signal has been passed back.
SIGNALLING = """
import signal
from sonant.training.trainer import Trainer
def update(trainer, name, clocks, real=Trainer._train_step):
    if clocks.run.update == 4:  # No worker may still be in update 3 when the signal comes.
        trainer.dist.all_gather_object(None, "a barrier")
    if clocks.run.update == 4 and trainer.dist.is_main:
        os.kill(os.getppid(), signal.SIGINT)
        handler = signal.getsignal(signal.SIGINT)
        while not handler.__self__.received:
            time.sleep(0.05)
    real(trainer, name, clocks)
if 'RANK' in os.environ:
    Trainer._train_step = update
"""


def test_all_retry_and_stop_together_and_more_can_resume(
    corpus, alone, tmp_path, monkeypatch, capfd
):
    path = plugin(tmp_path, 3, "raise torch.OutOfMemoryError")
    options = {"plugins": [write_text(path, path.read_text(), SIGNALLING)]}
    train_step = Trainer._train_step

    def stopping(trainer, name, clocks):
        if clocks.run.update == 1:
            signal.raise_signal(signal.SIGTERM)
        train_step(trainer, name, clocks)

    monkeypatch.setattr(Trainer, "_train_step", stopping)
    with pytest.raises(TrainingInterrupted, match="update 1"):
        train(corpus, tmp_path / "run", PLAIN, updates=UPDATES, **options)
    with pytest.raises(TrainingInterrupted, match="update 5") as stop:  # All agree an update later.
        sonant.resume(tmp_path / "run", workers=2, quiet=True, **options)
    assert stop.value.exit_code == 130
    [warning] = capfd.readouterr().err.splitlines()  # The elastic agent adds nothing.
    assert "now split" in warning
    assert_alike(sonant.resume(tmp_path / "run", quiet=True, **options), alone)


def test_workers_keep_to_one_clock_and_share_streamed_data(corpus, tmp_path):
    settings = {"data.train.stream": True, "batch.utterances": 3, "validation.every": "30%"}
    run = train(corpus, tmp_path, settings, minutes=0.3, workers=2)
    assert events(run, "valid") and sonant.load(run)


def test_a_workers_mistake_is_raised_in_the_caller(corpus, tmp_path):
    with pytest.raises(sonant.SonantError, match=r"--set: seeed: .*'seed'") as caught:
        train(corpus, tmp_path / "run", {"seeed": 1}, updates=1, workers=2)
    assert caught.value.exit_code == 2 and not list(tmp_path.iterdir())


def listening_addresses(pid):
    """Return the TCP addresses that a process listens on, in the hexadecimal of /proc."""
    links = {
        os.path.realpath(path).rpartition("/")[2] for path in Path(f"/proc/{pid}/fd").iterdir()
    }
    tables = Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {
        row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links
    }


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_scripts_workers_keep_to_loopback_and_die_with_it(corpus, tmp_path):
    options = {"out": str(tmp_path / "run"), "overrides": TINY, "updates": 10**6, "workers": 2}
    script = write_text(
        tmp_path / "a.py", "import sonant", f"sonant.train({str(corpus)!r}, **{options})"
    )
    with subprocess.Popen([sys.executable, script], stderr=subprocess.PIPE) as parent:
        try:
            while parent.poll() is None and not any(tmp_path.glob("run/checkpoints/state-*")):
                time.sleep(0.1)
            main_pid = json.loads((tmp_path / "run/heartbeat.json").read_text())["pid"]
            assert listening_addresses(parent.pid) == set()
            assert listening_addresses(main_pid) == {"0100007F"}
        finally:
            parent.kill()
        parent.communicate(timeout=60)  # The pipe stays open until the workers have ended too.


def test_mistakes_in_launching_are_refused(corpus, tmp_path, monkeypatch):
    with pytest.raises(sonant.SonantError, match="from 1 to"):
        train(corpus, tmp_path, workers=0)
    for key, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(key, value)
    with pytest.raises(sonant.SonantError, match="Leave out --workers"):
        train(corpus, tmp_path, workers=2)
    with pytest.raises(sonant.SonantError, match="Give it --out"):
        train(corpus, None)


if __name__ == "__main__":
    from sonant.training.reporting import plots

    plots.plot_curves = plots.plot_heat_map = lambda *_, **__: ""
    for name in FAMILIES:
        train_family(name, sys.argv[1], f"{sys.argv[2]}/{name}")
