"""What is generated from the code is current, and the manual's links lead somewhere."""

import json
import re

import pytest
import yaml
from jsonschema import Draft202012Validator

from scripts import commands_page, recipe_keys, reference
from scripts.markdown import anchor
from sonant.cli.main import run
from sonant.training.config.loader import PRESETS_DIR, SCHEMA_PATH
from tests.helpers import ROOT

RECIPES = [
    *PRESETS_DIR.glob("*.yaml"),
    *ROOT.glob("examples/*/*.yaml"),
    ROOT / "examples/stages.yaml",
]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.fixture(scope="module")
def validator():
    Draft202012Validator.check_schema(schema := json.loads(SCHEMA_PATH.read_text("utf-8")))
    return Draft202012Validator(schema)


def test_the_generated_files_are_current():
    stale = [path.name for path, new in reference.files().items() if path.read_text("utf-8") != new]
    assert not stale, "Run: make reference"


def test_every_recipe_key_and_kind_is_documented():
    undocumented = set()
    for section in recipe_keys.sections().values():
        for settings in [section.settings, *section.kinds.values()]:
            if not recipe_keys.summary(settings):
                undocumented.add(settings.__name__)
            for key in recipe_keys.keys(settings):
                if len(key.meaning.split()) < 3:
                    undocumented.add(f"{key.owner.__name__}.{key.name}")
    assert not undocumented, f"Write a docstring for each of: {' '.join(sorted(undocumented))}"


def test_every_option_is_documented():
    undocumented = [
        f"{command} {argument.name}"
        for command, _, arguments in commands_page.commands()
        for argument in arguments
        if not argument.parameter.help
    ]
    assert not undocumented


def test_the_schema_takes_every_recipe_that_ships_or_that_a_run_writes(validator, trained):
    for path in [*RECIPES, *ROOT.glob("tests/fixtures/*/recipe.yaml"), trained.recipe_path]:
        assert validator.is_valid(yaml.safe_load(path.read_text("utf-8"))), path


@pytest.mark.parametrize(
    "recipe",
    [
        "modle: {}",
        "model: {encoder: {kind: leen}}",
        "model: {encoder: {kind: transformer, kernel: 3}}",
        "model: {heads: {ctc: {units: {size: many}}}}",
        "schedule: {warmup: soon}",
        "stages: [{tasks: {main: {repeat: 0}}}]",
        "groups: [{match: [encoder], optimizer: {rate: 1}}]",
    ],
)
def test_the_schema_refuses_a_mistake(validator, recipe):
    assert not validator.is_valid(yaml.safe_load(recipe))


def test_the_command_prints_the_schema(capsys):
    assert run(["presets", "--schema"]) == 0
    assert json.loads(capsys.readouterr().out)["title"] == "A sonant recipe"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, place in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if place:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert place in map(anchor, headings), f"{file}#{place}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme]
