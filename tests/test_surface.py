"""The public surface is what `surface.txt` lists. A line may be added there, but never removed."""

import dataclasses
import inspect
import json
import re
import shutil

import pytest
from fastapi.routing import iter_route_contexts

import sonant
from scripts import commands_page, recipe_keys
from sonant import extend
from sonant.cli.main import run
from sonant.model.file_format import MODEL_FORMAT
from sonant.serve import corrections, transcription
from sonant.serve.server import open_server
from sonant.training.checkpoint import CHECKPOINT_FORMAT
from sonant.training.config.loader import list_presets
from sonant.training.run_dir import RUN_VERSION
from tests.helpers import ROOT

FIXTURES = ROOT / "tests/fixtures"


def arguments_of(name, function):
    yield name
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        if one.name != "self":
            where = "" if one.kind is one.KEYWORD_ONLY else f" at {place}"
            yield f"{name}({one.name}{'' if one.default is one.empty else '='}){where}"


def python():
    for module in (sonant, extend):
        for own in module.__all__:
            name, value = f"{module.__name__}.{own}", getattr(module, own)
            yield from arguments_of(name, value) if inspect.isfunction(value) else [name]
            if dataclasses.is_dataclass(value):
                yield from (f"{name}.{one.name}" for one in dataclasses.fields(value))
            if module is sonant and inspect.isclass(value):
                for key, member in vars(value).items():
                    if not key.startswith("_") or (own, key) == ("AsgLoss", "__init__"):
                        is_method, full = inspect.isfunction(member), f"{name}.{key}"
                        yield from arguments_of(full, member) if is_method else [full]


def command():
    for name, _, arguments in commands_page.commands():
        for place, one in enumerate(arguments):
            own = one.name if commands_page.is_option(one) else f"{one.name} at {place}"
            yield f"{name} {own}"
            yield from (f"{name} {own} {value}" for value in commands_page.choices(one.hint))


def key():
    for section in recipe_keys.sections().values():
        for kind, settings in (section.kinds or {"": section.settings}).items():
            path = f"{section.path}[{kind}]" if kind else section.path
            yield from [path] * bool(kind)
            for one in recipe_keys.keys(settings):
                yield (own := f"{path}.{one.name}".lstrip("."))
                yield from (f"{own} {value}" for value in one.values.get("enum", ()))


def preset():
    return list_presets()


def version():
    versions = {one.name: one.version for one in (MODEL_FORMAT, CHECKPOINT_FORMAT)}
    for name, latest in (
        versions | {"run": RUN_VERSION, "corrections": corrections._VERSION}
    ).items():
        for number in range(1, latest + 1):
            assert (FIXTURES / f"{name if name == 'corrections' else 'run'}-v{number}").is_dir()
            yield f"{name} {number}"


def variable():
    sources = (path.read_text("utf-8") for path in ROOT.glob("src/**/*.py"))
    return (name for text in sources for name in re.findall(r'"(SONANT_[A-Z_]+)"', text))


def fields_of(value, path):
    """Down through lists, but not into mappings, whose keys may be the data's."""
    for name, inner in value.items():
        yield f"{path} {name}"
        for item in inner if isinstance(inner, list) else ():
            yield from fields_of(item, f"{path} {name}") if isinstance(item, dict) else ()


def assert_pinned(kind, lines):
    every = (ROOT / "tests/surface.txt").read_text("utf-8").splitlines()
    pinned, now = (
        {one for one in every if one.startswith(f"{kind} ")},
        {f"{kind} {x}" for x in lines},
    )
    assert not pinned - now, "Programs rely on these. Put them back."
    new = "\n".join(sorted(now - pinned))
    assert not new, f"If these are to be promised, document them and add them to the list:\n{new}"


@pytest.mark.parametrize("names", [python, command, key, preset, version, variable])
def test_names(names):
    assert_pinned(names.__name__, names())


def test_json_fields(trained, corpus, tmp_path, capsys):
    clip, model, lines = FIXTURES / "tones/0.flac", FIXTURES / "phones-v1.sonant", []
    commands = {
        "transcribe": [model, clip, "--format=jsonl", "--nbest=2"],
        "align": [trained.path, clip, "ab"],
        "eval": [FIXTURES / "streaming-v1.sonant", clip.parent, "--head=ctc", "--stream", "--json"],
        "data check": [clip.parent, "--json", "--model", trained.path],
        "data export": [clip.parent, "--out", tmp_path / "all.jsonl"],
        "lm score": [tmp_path / "lm.arpa", corpus, "--json"],
    }
    assert run(["lm", "train", str(corpus), "--out", str(tmp_path / "lm.arpa")]) == 0
    for name, arguments in commands.items():
        capsys.readouterr()
        assert run([*name.split(), *map(str, arguments)]) == 0
        out = capsys.readouterr().out
        out = (tmp_path / "all.jsonl").read_text() if name == "data export" else out
        lines += fields_of(json.loads(out.splitlines()[0]), name)
    for line in trained.metrics():
        lines += fields_of(line, f"metrics.jsonl {line['event']}")
    assert_pinned("json", lines)


def test_routes(tmp_path):
    model = shutil.copy(FIXTURES / "streaming-v1.sonant", tmp_path)
    with open_server(
        model, sonant.load, host="127.0.0.1", port=0, key=None, corrections=None
    ) as server:
        routes = list(iter_route_contexts(server.config.app.routes))
    lines = [f"{verb} {one.path}" for one in routes for verb in one.methods or ["any"]]
    lines += (f"field {name}" for name in transcription.TranscriptionForm.model_fields)
    lines += (f"correction {name}" for name in corrections.Correction.model_fields)
    assert_pinned("route", lines)
