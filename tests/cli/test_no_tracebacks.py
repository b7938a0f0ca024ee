"""Full disks, absurd nesting and damaged run folders get a message."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from sonant import SonantError, resume
from sonant.training.config.loader import RecipeBuilder
from sonant.training.run_dir import Run
from tests.helpers import ROOT

FIXTURES = ROOT / "tests/fixtures"
needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="No /dev/full")


@needs_full_device
@pytest.mark.parametrize("arguments", ["presets", "presets --schema", "--help"])
def test_a_full_disk_on_standard_output_is_one_message(arguments):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "sonant", *arguments.split()]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    [message] = done.stderr.splitlines()
    assert (done.returncode, "standard output: No space left" in message) == (2, True)


@needs_full_device
def test_a_full_disk_on_standard_error_stops_nothing(tmp_path):
    command = [sys.executable, "-m", "sonant", "data", "export", FIXTURES / "tones", "--out"]
    with open("/dev/full", "w") as full:
        done = subprocess.run([*command, tmp_path / "out"], stdout=subprocess.PIPE, stderr=full)
    assert (done.returncode, done.stdout.strip()) == (0, bytes(tmp_path / "out"))


ALIAS_BOMB = ", ".join(f"&a{n + 1} [*a{n}, *a{n}, *a{n}]" for n in range(30))
ABSURD_VALUES = {
    "lists": "[" * 60 + "]" * 60,
    "mappings": "{a: " * 600 + "1" + "}" * 600,
    "itself": "&a [*a]",
    "aliases": f"[&a0 [1], {ALIAS_BOMB}]",
    "digits": "9" * 5000,
    "tag": "!!bool maybe",
}


@pytest.mark.parametrize("name", ABSURD_VALUES)
def test_an_absurd_value_is_refused_in_an_option_and_in_a_recipe(sonant, tmp_path, name):
    (tmp_path / "recipe.yaml").write_text(f"seed: {ABSURD_VALUES[name]}")
    for option in (f"--set=seed={ABSURD_VALUES[name]}", "--config=recipe.yaml"):
        status, _, err = sonant("train", FIXTURES / "tones", "--out", "run", option)
        assert (status, len(err) < 400, (tmp_path / "run").exists()) == (2, True, False)


def test_deep_keys_and_python_values_are_refused():
    looped = []
    looped.append(looped)
    for overrides in (["a." * 2000 + "a=1"], {"seed": looped}):
        with pytest.raises(SonantError, match=r"over 50 parts|too deeply"):
            RecipeBuilder().apply_overrides(overrides)


@pytest.mark.parametrize("key", ["version", "id", "plugins", "launches", "request"])
def test_a_key_that_run_json_lacks_or_has_wrong_is_named(tmp_path, key):
    record = json.loads((FIXTURES / "run-v1/run.json").read_text())
    del record[key]
    for damaged in (record, *(record | {key: value} for value in (None, 0.5, [3]))):
        (tmp_path / "run.json").write_text(json.dumps(damaged))
        with pytest.raises(SonantError, match=f"run.json is damaged: '{key}"):
            resume(tmp_path)


@pytest.mark.parametrize("content", ["", "[]", '{"version": 1', "[" * 9999], ids=len)
def test_a_run_json_that_is_no_record_is_refused(tmp_path, content):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(SonantError, match="damaged"):
        resume(tmp_path)


def test_a_damaged_line_of_metrics_is_passed_over(tmp_path, caplog):
    shutil.copy(FIXTURES / "run-v1/metrics.jsonl", (run := Run(tmp_path)).path)
    whole = run.metrics()
    run.metrics_path.write_bytes(b"\0\xff\n3\n" + run.metrics_path.read_bytes())
    assert run.metrics() == whole and "metrics.jsonl:2 is damaged" in caplog.text
