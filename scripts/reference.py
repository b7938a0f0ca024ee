"""Writes the files that are made from the code: python -m scripts.reference"""

import json
from pathlib import Path

from scripts import commands_page, keys_page, recipe_keys

ROOT = Path(__file__).parents[1]


def files():
    schema = json.dumps(recipe_keys.json_schema(), ensure_ascii=False)
    return {
        ROOT / "docs/commands.md": commands_page.page(),
        ROOT / "docs/keys.md": keys_page.page(),
        # A line for each key, so that a change shows as a small one.
        ROOT / "src/sonant/recipe.schema.json": schema.replace('}, "', '},\n"') + "\n",
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8", newline="\n")
