"""The names that the user docs show keep working, unless the changelog gives an upgrade step.

Each line of `surface.txt` is `KIND OWNER: NAME NAME ...`. `NAME@N` is the positional argument
number N, and `NAME=VALUE` is a value that an option or a recipe key accepts.
"""

import inspect
import json
import re
import shutil
from collections import defaultdict
from functools import reduce

import pytest
from fastapi.routing import iter_route_contexts

import sonant
import sonant.extend
from scripts import commands_page, recipe_keys
from sonant.cli.main import run
from sonant.model.file_format import MODEL_FORMAT
from sonant.model.heads.base import HeadSettings
from sonant.serve import corrections, transcription
from sonant.serve.server import open_server
from sonant.training.checkpoint import CHECKPOINT_FORMAT
from sonant.training.config.loader import list_presets
from sonant.training.run_dir import RUN_VERSION
from tests.helpers import ROOT

FIXTURES = ROOT / "tests/fixtures"


def promised(kind):
    """Return the (owner, name) pairs of one kind that `surface.txt` lists."""
    pairs = set()
    for line in (ROOT / "tests/surface.txt").read_text("utf-8").splitlines():
        heading, _, names = line.partition(": ")
        line_kind, _, owner = heading.partition(" ")
        if line_kind == kind:
            pairs.update((owner, name) for name in names.split())
    assert pairs
    return pairs


def unannounced(removed, changelog):
    """Return the removed names that the changelog's `### Removed` sections do not quote."""
    sections = " ".join(re.findall(r"(?ms)^### Removed$(.*?)(?=^#|\Z)", changelog))
    quoted = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`(.*?)`", sections))))
    return {
        (owner, name)
        for owner, name in removed
        if not set(re.findall(r"[\w-]+", name.partition("@")[0])) <= quoted
    }


def assert_promises_kept(kind, current, is_all_documented=True):
    current, expected = set(current), promised(kind)
    broken = unannounced(expected - current, (ROOT / "CHANGELOG.md").read_text("utf-8"))
    assert not broken, "Restore these, or give an upgrade step under '### Removed' in CHANGELOG.md."
    if is_all_documented:
        new_names = defaultdict(list)
        for owner, name in sorted(current - expected):
            new_names[owner].append(name)
        assert not new_names, f"Add these to the '{kind}' lines of surface.txt: {dict(new_names)}"


def python_names(owner):
    """Yield a function's parameters if `owner` ends in `()`, and otherwise its members."""
    try:
        value = reduce(getattr, owner.removesuffix("()").split(".")[1:], sonant)
    except AttributeError:
        return
    if owner.endswith("()"):
        parameters = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
        for index, parameter in enumerate(parameters):
            yield parameter.name
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"{parameter.name}@{index}"
    else:
        yield from dir(value)
        for base in getattr(value, "__mro__", ()):
            yield from inspect.get_annotations(base)
            if base.__module__.startswith("sonant."):
                yield from re.findall(r"self\.(\w+) = ", inspect.getsource(base))


def test_python_names():
    owners = {owner for owner, _ in promised("python")}
    current = [(owner, name) for owner in owners for name in python_names(owner)]
    assert_promises_kept("python", current, is_all_documented=False)
    for module in (sonant, sonant.extend):
        assert {(module.__name__, name) for name in module.__all__} <= promised("python")


def test_commands():
    current = []
    for command, _, arguments in commands_page.commands():
        for index, argument in enumerate(arguments):
            position = "" if commands_page.is_option(argument) else f"@{index}"
            name = argument.name.replace(" ", "_")
            current.append((command, name + position))
            current += [(command, f"{name}={x}") for x in commands_page.choices(argument.hint)]
    assert_promises_kept("command", current)


def test_recipe_keys():
    current = []
    for section in recipe_keys.sections().values():
        current += [(section.path, f"kind={kind}") for kind in section.kinds]
        for kind, settings in (section.kinds or {"": section.settings}).items():
            owner = f"{section.path}[{kind}]" if kind else section.path
            for key in recipe_keys.keys(settings):
                current.append((owner, key.name))
                current += [(owner, f"{key.name}={value}") for value in key.values.get("enum", ())]
    attention = HeadSettings.parse({"kind": "attention"})  # It offers every built-in metric.
    current += [("validation", f"metric={name}") for name in attention.selection_metrics]
    assert_promises_kept("key", current)


def test_presets():
    assert_promises_kept("preset", [("", name) for name in list_presets()])


def test_environment_variables():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("src/**/*.py"))
    names = re.findall(r'"(SONANT_[A-Z_]+)"', source)
    assert_promises_kept("variable", [("", name) for name in names])


def test_each_format_version_has_a_fixture():
    latest = {file.name: file.version for file in (MODEL_FORMAT, CHECKPOINT_FORMAT)}
    latest |= {"run": RUN_VERSION, "corrections": corrections._VERSION}
    current = {(name, str(n)) for name, last in latest.items() for n in range(1, last + 1)}
    assert current == promised("version")
    for name, version in current:
        assert (FIXTURES / f"{name if name == 'corrections' else 'run'}-v{version}").is_dir()


def json_fields(owner, record):
    """Yield a record's fields, and those of records in its lists. Other keys may be the data's."""
    for name, value in record.items():
        yield owner, name
        if isinstance(value, list):
            for item in value:
                if isinstance(item, dict):
                    yield from json_fields(f"{owner} {name}", item)


def test_json_fields(trained, corpus, tmp_path, capsys):
    clip, model, current = FIXTURES / "tones/0.flac", FIXTURES / "phones-v1.sonant", []
    commands = {
        "transcribe": [model, clip, "--format=jsonl", "--nbest=2"],
        "align": [trained.path, clip, "ab"],
        "eval": [FIXTURES / "streaming-v1.sonant", clip.parent, "--head=ctc", "--stream", "--json"],
        "data check": [clip.parent, "--json", "--model", trained.path],
        "data export": [clip.parent, "--out", tmp_path / "all.jsonl"],
        "lm score": [tmp_path / "lm.arpa", corpus, "--json"],
    }
    assert run(["lm", "train", str(corpus), "--out", str(tmp_path / "lm.arpa")]) == 0
    for command, arguments in commands.items():
        capsys.readouterr()
        assert run([*command.split(), *map(str, arguments)]) == 0
        out = capsys.readouterr().out
        out = (tmp_path / "all.jsonl").read_text() if command == "data export" else out
        current += json_fields(command, json.loads(out.splitlines()[0]))
    for line in trained.metrics():
        current += json_fields(f"metrics.jsonl {line['event']}", line)
    assert_promises_kept("json", current)


def test_routes(tmp_path):
    model = shutil.copy(FIXTURES / "streaming-v1.sonant", tmp_path)
    options = {"host": "127.0.0.1", "port": 0, "key": None, "corrections": None}
    with open_server(model, sonant.load, **options) as server:
        routes = list(iter_route_contexts(server.config.app.routes))
    current = [(method, route.path) for route in routes for method in route.methods or ["any"]]
    current += [("field", name) for name in transcription.TranscriptionForm.model_fields]
    current += [("correction", name) for name in corrections.Correction.model_fields]
    assert_promises_kept("route", current)


@pytest.mark.parametrize(
    ("changelog", "is_announced"),
    [
        ("### Removed\n\n- `train --split-by` is gone. Pass `--group-by`.\n", True),
        ("### Removed\n\n- `--split` is gone.\n\n### Scores\n\n- `--split-by` is faster.\n", False),
        ("### Removed\n\n- --split-by is not quoted.\n", False),
    ],
)
def test_a_removal_needs_its_own_upgrade_step(changelog, is_announced):
    assert bool(unannounced({("train", "--split-by")}, changelog)) != is_announced
