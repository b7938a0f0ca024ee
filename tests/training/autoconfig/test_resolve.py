"""The settings that the plan chooses for a new run."""

import time

import pytest
import soundfile
import torch
import yaml

from sonant.training.autoconfig import resolve, sizing
from sonant.training.distributed import DistributedContext
from sonant.training.prepare import PreparedRun
from sonant.training.step import Task
from sonant.utils.devices import CPU
from sonant.utils.parallel import torch_threads
from tests.helpers import clocks, make_corpus, recipe, speak, train, write_table


def planned(hours, settings=None, seconds_left=None):
    base = recipe(settings)
    return base.with_defaults(sizing.size_defaults(base, [6.0] * int(hours * 600), seconds_left))


def written(run):
    return yaml.safe_load(run.recipe_path.read_text())


def test_size_follows_the_data_the_time_and_the_hardware(monkeypatch):
    def width(hours, minutes, rate):
        monkeypatch.setattr(sizing, "measure_matmul_flops", lambda *_: rate)
        return planned(hours, {"budget.minutes": minutes}, 60 * minutes).model.encoder.width

    assert width(0.5, 600, 2e11) < width(50, 600, 2e11)
    assert width(50, 2, 2e11) < width(50, 600, 2e11)
    assert width(50, 30, 5e10) < width(50, 30, 5e12)


def test_the_compiling_helper_does_not_make_the_machine_seem_slower(monkeypatch):
    monkeypatch.setattr(sizing, "is_compiling_ahead", lambda: True)
    monkeypatch.setattr(sizing, "measure_matmul_flops", lambda *_: 1e11 / torch.get_num_threads())
    with torch_threads(2):
        assert sizing.Hardware().peak_flops() == 2e11


@pytest.mark.parametrize(
    ("settings", "gains", "precision"),
    [
        ({}, True, "bfloat16"),
        ({}, False, "float32"),
        ({"precision": "float32"}, True, "float32"),
        ({"compile": True}, True, "float32"),
        ({"model.encoder.width": 40}, True, "float32"),
        ({"model.encoder.front": "vgg"}, True, "float32"),
        ({"model.frontend": {"kind": "waveform", "filters": 40}}, True, "float32"),
    ],
)
def test_a_cpu_mixes_precision_only_in_fused_layers(monkeypatch, settings, gains, precision):
    monkeypatch.setattr("sonant.model.encoders.conformer.gains_from_bfloat16", lambda: gains)
    base = recipe(settings)
    assert base.with_defaults(resolve.hardware_defaults(base, CPU)).precision == precision


def test_without_minutes_the_plan_never_times_the_machine(monkeypatch):
    monkeypatch.setattr(sizing, "measure_matmul_flops", None)
    little, much = planned(0.5), planned(100)
    assert little.budget.epochs > much.budget.epochs >= 10
    assert little.model.encoder.width < much.model.encoder.width
    assert little.optimizer.lr > much.optimizer.lr


def test_a_heavier_encoder_stays_narrower_and_augmentation_grows_with_the_passes():
    lean, heavy = (
        planned(50, {"budget.epochs": 2, "model.encoder.kind": kind})
        for kind in ("lean", "conformer")
    )
    assert heavy.model.encoder.width < lean.model.encoder.width
    short, long = (planned(1, {"budget.epochs": epochs}).augment for epochs in (10, 100))
    assert short["speed"].drift == short["colour"].probability == 0
    assert long["speed"].drift > 0 and long["colour"].probability == 1


def test_what_the_recipe_says_is_left_alone():
    settings = {"model.encoder.width": 200, "batch.utterances": 4, "optimizer.lr": 0.5}
    result = planned(100, settings | {"augment.specaugment": None})
    assert (result.model.encoder.width, result.batch.seconds, result.optimizer.lr) == (
        200,
        None,
        0.5,
    )
    assert list(result.augment) == ["speed", "colour", "non_speech"]


def test_fast_speech_gets_more_frames_and_wrong_transcripts_have_no_say():
    def stride(widest):
        return resolve.stride_defaults(recipe(), widest)["model"]["encoder"]["stride"]

    assert stride([20] * 90 + [0.5] * 10) > stride([20] * 90 + [2.5] * 10) == 2


def test_rate_and_case_follow_the_corpus(tmp_path):
    soundfile.write(tmp_path / "a.wav", speak("ab", 8000), 8000)
    write_table(tmp_path / "a.csv", [{"path": "a.wav", "text": "AB"}])
    model = written(train(tmp_path / "a.csv", tmp_path / "run", updates=1))["model"]
    assert (model["frontend"]["sample_rate"], model["text"]["case"]) == (8000, "upper")


def test_a_validation_split_is_used_and_caps_apply(tmp_path):
    rows = make_corpus(tmp_path / "data", 30, test=6)
    rows = [row | {"split": row["split"].replace("test", "dev")} for row in rows]
    write_table(tmp_path / "data/metadata.csv", rows)
    caps = {"data.train.max_utterances": 11, "validation.max_utterances": 4}
    log = (train(tmp_path / "data", tmp_path / "run", caps, updates=1).path / "log.txt").read_text()
    assert "train: 11 utterances" in log
    assert "valid: 4 utterances" in log
    assert "split dev" in log


def test_noam_with_no_lr_peaks_at_the_default_one():
    result = planned(1, {"schedule": "noam"})
    peak = result.schedule.at(clocks(result.schedule.warmup), result.optimizer.lr)
    assert peak == pytest.approx(planned(1).optimizer.lr, rel=0.01)


def test_a_large_alphabet_counts_in_what_a_budget_pays_for(monkeypatch):
    monkeypatch.setattr(sizing, "measure_matmul_flops", lambda *_: 1e11)
    base = recipe({"budget.minutes": 5})
    few, many = (sizing.size_defaults(base, [3.0] * 900, 300, outputs=n) for n in (60, 10_000))
    assert many["augment"]["colour"]["probability"] < few["augment"]["colour"]["probability"]


def test_many_cores_are_not_all_given_to_compiled_layers(monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 64)
    recipes = recipe(), recipe(preset="las"), recipe({"threads": 20})
    chosen = [base.with_defaults(resolve.hardware_defaults(base, CPU)).threads for base in recipes]
    assert chosen == [8, 64, 20]


def test_the_lean_encoder_is_deep_and_normalised_unless_its_shape_is_given_or_it_streams():
    def shape(settings):
        encoder = planned(0.5, settings).model.encoder
        return encoder.width, encoder.layers, encoder.mean_norm_every

    assert shape({}) == (64, 12, 2)
    assert shape({"model.encoder.heads": 5}) == (80, 6, 2)
    assert shape({"model.frontend.normalise": "running"}) == (80, 6, 0)


def test_a_streaming_model_can_start_from_one_that_normalises_by_the_utterance(
    trained, corpus, tmp_path, caplog
):
    assert written(trained)["model"]["encoder"]["mean_norm_every"] == 2
    run = train(corpus, tmp_path / "run", preset="streaming", init=trained.path, updates=1)
    assert written(run)["model"]["encoder"]["mean_norm_every"] == 0
    assert "cannot use the --init model's mean_norm_every" in caplog.text


@pytest.mark.parametrize(("every", "expected"), [("10%", (3, 5)), ("11%", (7, 11))])
def test_slow_validations_take_little_of_a_budget_of_minutes_unless_they_were_asked_for(
    corpus, tmp_path, monkeypatch, every, expected
):
    clock, step, validate = [time.monotonic()], Task.train_step, PreparedRun.validate

    def taking(seconds, function):
        return lambda *args: clock.append(clock[-1] + seconds) or function(*args)

    monkeypatch.setattr(DistributedContext, "now", lambda _: clock[-1])
    monkeypatch.setattr(Task, "train_step", taking(10, step))
    monkeypatch.setattr(PreparedRun, "validate", taking(15, validate))
    run = train(corpus, tmp_path / "run", {"validation.every": every}, minutes=10)
    updates = {line["update"] for line in run.metrics() if line["event"] == "valid"}
    assert expected[0] <= len(updates) <= expected[1]
