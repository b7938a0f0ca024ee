"""Write the little Markdown that the reference pages need."""

import re


def code(items):
    """Format the items as inline code, separated by commas."""
    return ", ".join(f"`{item}`" for item in items)


def table(heading, rows):
    """Format a table, escaping any `|` in its cells."""
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in [heading, *rows])
    first, *others = (f"| {line} |" for line in lines)
    return "\n".join([first, "|---" * len(heading) + "|", *others])


def anchor(heading):
    """Return the anchor that GitHub gives to a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
