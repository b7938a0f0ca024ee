"""Write the files that are generated from the code: python -m scripts.reference"""

import json
from pathlib import Path

from scripts import commands_page, keys_page, recipe_keys

ROOT = Path(__file__).parents[1]


def files():
    """Return the text of each generated file by its path."""
    schema = json.dumps(recipe_keys.json_schema(), ensure_ascii=False)
    return {
        ROOT / "docs/commands.md": commands_page.page(),
        ROOT / "docs/keys.md": keys_page.page(),
        # Each key gets a line, so that a small change makes a small diff.
        ROOT / "src/sonant/recipe.schema.json": schema.replace('}, "', '},\n"') + "\n",
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8", newline="\n")
