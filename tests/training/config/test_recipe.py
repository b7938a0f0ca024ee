"""Loading recipes from files and overrides, and validating them."""

import re

import pytest

from sonant.training.config.loader import RecipeBuilder, list_presets, to_yaml
from sonant.training.config.schema import Recipe
from sonant.utils.errors import SonantError
from tests.helpers import ROOT, recipe


def from_file(path, text):
    path.write_text(text)
    builder = RecipeBuilder()
    builder.add_file(path)
    builder.apply_overrides({"data.train": "somewhere"})
    with builder.locating_errors():
        return Recipe.parse(builder.document).check()


@pytest.mark.parametrize("preset", list_presets())
def test_a_written_recipe_reads_back_the_same(preset, tmp_path):
    settings = {"augment.speed.probability": {"kind": "linear", "hold": "5%"}}
    settings |= {"data.unlabelled": "elsewhere"} if "cpc" in preset or "self" in preset else {}
    settings |= {"model.encoder.kind": "w2v-bert"} if preset == "low-resource" else {}
    original = recipe(settings, preset)
    assert from_file(tmp_path / "r.yaml", to_yaml(original.dump())).dump() == original.dump()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "model:\n  encoder:\n    widht: 9",
            r"yaml:3: model.encoder.widht: .*Did you mean 'width'",
        ),
        ("optimiser: {}", r"yaml:1: optimiser: .*Did you mean 'optimizer'"),
        ("optimizer: {kind: adamm}", r"yaml:1: optimizer.kind: .*Did you mean 'adam'"),
        ("augment: {sped: {}}", r"yaml:1: augment.sped.kind: .*Did you mean 'speed'"),
        ("stages:\n- tasks:\n    a: {optimizer: {lrr: 1}}", r"yaml:3: stages.0.tasks.a.*'lr'"),
        ("groups:\n- match: [a]\n  optimizer: {lrr: 1}", r"yaml:3: groups.0.optimizer.lrr"),
        ("losses: {ctcc: 1}", r"yaml:1: losses.ctcc: .*Did you mean 'ctc'"),
        ("losses: {ctc: {kind: linear, finl: 0}}", r"losses.ctc.finl: .*'final'"),
        ("batch: {seconds: -1}", r"yaml:1: batch.seconds: .*greater than 0, not -1"),
        ("stages:\n- {share: 1, updates: 5}", r"yaml:2: .*Keep one"),
        ("stages:\n- tasks: {a: {data: other}}", r"--data other=DATA"),
        ("data: {spare: x}", r"data.spare: no task trains on it"),
        ("checkpoints: {average: top}", r"Set checkpoints.top"),
        ("seed: 1\nseed: 2", r"yaml:2: 'seed' is written twice"),
        ("seed: 1\na: b: c", r"yaml:2: this is not valid YAML"),
        ("a: !!python/object/apply:os.getpid []", r"not valid YAML"),
        ("a: &a [*a]", r"too large"),
        ("extends: ctcc", r"yaml:1: .*Did you mean 'ctc'"),
        ("extends: r.yaml", r"extends itself"),
    ],
)
def test_a_mistake_names_its_line_and_its_cure(tmp_path, text, message):
    with pytest.raises(SonantError, match=message):
        from_file(tmp_path / "r.yaml", text)


def test_overrides_merge_remove_and_reach_into_lists():
    builder = RecipeBuilder(
        {"a": {"kind": "x", "b": 1, "c": 2}, "d": [{"e": 1}], "data": {"train": "p"}}
    )
    builder.apply_overrides(["a.b=null", "d.0.e=[x, y]", "d.1.f=3", "g.h=2024-01-31"])
    builder.apply_overrides(["data.train.max_seconds=5"])
    assert builder.document == {
        "a": {"kind": "x", "c": 2},
        "d": [{"e": ["x", "y"]}, {"f": 3}],
        "g": {"h": "2024-01-31"},
        "data": {"train": {"path": "p", "max_seconds": 5}},
    }
    builder.apply_overrides(["a.kind=y"])
    assert builder.document["a"] == {"kind": "y"}
    builder.apply_overrides(["a.b=2", "a.kind=z", "a.kind=w"])
    assert builder.document["a"] == {"kind": "w", "b": 2}
    with pytest.raises(SonantError, match="no item 5"):
        builder.apply_overrides(["d.5.e=1"])


def test_a_task_inherits_from_the_top_and_from_its_earlier_self():
    stages = [
        {"tasks": {"a": {"losses": {"intermediate": 1}, "augment": {"speed": None}}}},
        {"tasks": {"a": {"optimizer": {"lr": 0.5}}, "b": {"optimizer": {"kind": "sgd"}}}},
    ]
    first, second = recipe({"stages": stages, "optimizer.momentum": 0.7}).tasks
    assert first["a"].losses == second["a"].losses == {"intermediate": 1}
    assert list(second["a"].augment) == ["colour", "specaugment", "non_speech"]
    assert (second["a"].optimizer.lr, second["a"].optimizer.momentum) == (0.5, 0.7)
    assert (second["b"].optimizer.momentum, second["b"].losses["ctc"]) == (0, 0.7)


def test_short_forms():
    groups = [{"match": ["heads"], "optimizer": "sgd"}]
    stages = [{"tasks": {"main": {"batch": {"utterances": 5}}}}]
    settings = {"model.frontend.bins": 80, "losses.ctc.smoothing": 0.1, "batch.seconds": 9}
    result = recipe(settings | {"groups": groups, "stages": stages})
    task = result.tasks[0]["main"]
    assert (result.model.frontend.bins, task.losses["ctc.smoothing"]) == (80, 0.1)
    assert (task.batch.seconds, task.group_settings(0)[0].kind) == (None, "sgd")


def test_the_manuals_recipes_are_valid(tmp_path):
    examples = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/recipes.md").read_text("utf-8"))
    stages = [
        len(from_file(tmp_path / "r.yaml", text + "data: {extra: x}" * ("extra" in text)).stages)
        for text in examples
    ]
    assert stages == [2, 2]
