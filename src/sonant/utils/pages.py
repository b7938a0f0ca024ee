"""Rendering of the HTML reports. Each is one self-contained file, with no scripts."""

from pathlib import Path
from typing import Any

from sonant.utils.console import format_interval


def render_page(template: str, **values: Any) -> str:
    """Render a Jinja template from `templates/`. Every value is escaped, so text stays text."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["interval"] = format_interval
    return environment.get_template(template).render(**values)
