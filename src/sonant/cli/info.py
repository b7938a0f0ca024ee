"""`info`."""

import json
from dataclasses import asdict

from sonant.cli.options import AsJson, Plugins
from sonant.console import printable


def info(model: str, /, *, as_json: AsJson = False, plugins: Plugins = ()) -> None:
    """Say what a model file holds, what it gives away about its data, and what it scored.

    Args:
        model: A run folder or a .sonant file.
    """
    from sonant.plugins import load_plugins
    from sonant.recognition.contents import contents_of

    load_plugins(plugins)
    contents = contents_of(model)
    if as_json:
        print(json.dumps(asdict(contents)))
    else:
        print(printable("\n".join(f"{title:<10} {text}" for title, text in contents.rows())))
