"""The HTML reports. Each is one file, with no scripts and nothing loaded from elsewhere."""

from pathlib import Path
from typing import Any

from sonant.utils.confidence_intervals import format_interval


def render_page(template: str, **values: Any) -> str:
    """Every value is escaped, so a user's text stays text."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["interval"] = format_interval
    return environment.get_template(template).render(**values)
