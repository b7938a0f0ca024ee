import json
import re

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sonant
from tests.helpers import events, train


def test_tensorboard_continues_across_a_resume_without_repeats(corpus, tmp_path):
    settings = {"watch": {"every": 1, "trackers": ["tensorboard"]}, "validation.every": 2}
    run = train(corpus, tmp_path, settings, updates=4)
    max(tmp_path.glob("checkpoints/state-*")).unlink()  # As if it was killed before saving.
    sonant.resume(run, updates=6, quiet=True)
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    points = [(event.step, round(event.value, 3)) for event in logged.Scalars("main/losses/ctc")]
    assert [step for step, _ in points] == [1, 2, 3, 4, 5, 6]
    assert abs(points[-1][1] - events(run, "train")[-1]["losses"]["ctc"]) < 1e-3
    assert [event.step for event in logged.Scalars("valid/valid/ctc/wer")] == [2, 4, 6]


def test_wandb_continues_under_one_id_offline(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / folder))
    settings = {"watch": {"every": 1, "trackers": [{"kind": "wandb", "mode": "offline"}]}}
    run = train(corpus, tmp_path / "run", settings, updates=2)
    sonant.resume(run, updates=4, quiet=True)
    run_id = json.loads((run.path / "run.json").read_text())["id"]
    files = sorted(run.path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{run_id}.wandb"}
    logged = b"".join(file.read_bytes() for file in files)
    assert b"main/losses/ctc" in logged
    assert set(re.findall(rb"\x06update\x82\x01\x01(\d)", logged)) == {b"1", b"2", b"3", b"4"}
