"""docs/commands.md."""

import inspect
from typing import Literal, get_args, get_origin

from scripts.markdown import anchor, code, table
from sonant.cli.main import app

_INTRODUCTION = """# Commands

`make reference` writes this page from the code, and `sonant COMMAND --help` shows the same.
Results go to standard output, and progress and warnings to standard error. A mistake in the input
exits 2, and a job that cannot go on exits 1. An argument marked … can be given several times."""
_OWN_GROUPS = "Arguments", "Parameters"


def commands(parent=app, path=()):
    """Each one's words, its function, and its arguments."""
    for name in parent:
        if name.startswith("-"):
            continue
        if (own := parent[name]).default_command:
            found = own.assemble_argument_collection(parse_docstring=True)
            yield " ".join([*path, name]), own.default_command, [x for x in found if not x.children]
        else:
            yield from commands(own, (*path, name))


def is_option(argument):
    return argument.name.startswith("--")


def choices(hint):
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [choice for one in get_args(hint) for choice in choices(one)]


def _is_repeated(argument):
    return get_origin(argument.hint) is tuple


def _row(argument):
    name = argument.name + " …" * _is_repeated(argument)
    values = f" One of {code(own)}." if (own := choices(argument.hint)) else ""
    needed = " Needed." if argument.required and is_option(argument) else ""
    return [code([name]), " ".join((argument.parameter.help or "").split()) + values + needed]


def page():
    parts, shared = [_INTRODUCTION], {}
    for name, function, arguments in commands():
        groups = {}
        for one in arguments:
            titles = (group.name for group in one.parameter.group if group.name not in _OWN_GROUPS)
            groups.setdefault(next(titles, ""), []).append(_row(one))
        parts += f"## `sonant {name}`", " ".join(inspect.getdoc(function).split("\n\n")[0].split())
        parts.append(table(["Argument", "Meaning"], groups.pop("")))
        if links := [f"[{title.lower()}](#{anchor(title)})" for title in groups]:
            parts.append(f"Further options: {', '.join(links)}.")
        shared |= groups
    for title, rows in shared.items():
        parts += f"## {title}", table(["Option", "Meaning"], rows)
    return "\n\n".join(parts) + "\n"
