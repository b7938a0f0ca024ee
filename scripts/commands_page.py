"""Generate docs/commands.md from the commands' signatures and docstrings."""

import inspect
from typing import Literal, get_args, get_origin

from scripts.markdown import anchor, code, table
from sonant.cli.main import app

_INTRODUCTION = """# Commands

`make reference` generates this page from the code, and `sonant COMMAND --help` shows the same text.
Results go to standard output, and progress and warnings go to standard error. A command exits with
status 2 if its input has a mistake, and with status 1 if the job cannot continue. An argument that
is marked … can be given several times."""
_DEFAULT_GROUPS = "Arguments", "Parameters"


def commands(parent=app, path=()):
    """Yield each command's full name, its function and its arguments."""
    for name in parent:
        if name.startswith("-"):
            continue
        command = parent[name]
        if command.default_command:
            arguments = command.assemble_argument_collection(parse_docstring=True)
            leaves = [argument for argument in arguments if not argument.children]
            yield " ".join([*path, name]), command.default_command, leaves
        else:
            yield from commands(command, (*path, name))


def is_option(argument):
    """Return whether the argument is an option, as opposed to a positional argument."""
    return argument.name.startswith("--")


def choices(hint):
    """Return the literal values that a type hint allows."""
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [choice for member in get_args(hint) for choice in choices(member)]


def _is_repeated(argument):
    return get_origin(argument.hint) is tuple


def _row(argument):
    name = f"{argument.name} …" if _is_repeated(argument) else argument.name
    allowed = choices(argument.hint)
    values = f" One of {code(allowed)}." if allowed else ""
    needed = " Needed." if argument.required and is_option(argument) else ""
    return [code([name]), " ".join((argument.parameter.help or "").split()) + values + needed]


def page():
    """Return the page. Groups of options that commands share are listed once, at its end."""
    parts, shared = [_INTRODUCTION], {}
    for name, function, arguments in commands():
        groups = {}
        for arg in arguments:
            titles = (
                group.name for group in arg.parameter.group if group.name not in _DEFAULT_GROUPS
            )
            groups.setdefault(next(titles, ""), []).append(_row(arg))
        parts += f"## `sonant {name}`", " ".join(inspect.getdoc(function).split("\n\n")[0].split())
        parts.append(table(["Argument", "Meaning"], groups.pop("")))
        if links := [f"[{title.lower()}](#{anchor(title)})" for title in groups]:
            parts.append(f"Further options: {', '.join(links)}.")
        shared |= groups
    for title, rows in shared.items():
        parts += f"## {title}", table(["Option", "Meaning"], rows)
    return "\n\n".join(parts) + "\n"
