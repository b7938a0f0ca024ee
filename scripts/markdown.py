"""The little Markdown that the references need."""

import re


def code(items):
    return ", ".join(f"`{one}`" for one in items)


def table(heading, rows):
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in [heading, *rows])
    first, *others = (f"| {line} |" for line in lines)
    return "\n".join([first, "|---" * len(heading) + "|", *others])


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
