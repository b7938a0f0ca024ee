"""The user's answers to what a corpus leaves open.

Giving one encoding to all the text files that a recipe names.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from sonant.corpus.splits import SplitRole
from sonant.utils.errors import SonantError, suggest
from sonant.utils.text_files import check_encoding

COLUMN_FIELDS = ("audio", "text", "id", "speaker", "split", "offset", "end", "duration", "channel")
"""What a table's columns can mean."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read a corpus. The fields are the command line's options."""

    where: Sequence[str] = ()
    """Conditions on labels that must all hold, such as `speaker=a,b` or `age>=18`."""
    tiers: Sequence[str] = ()
    """The tiers, or the subtitle language, to take the transcript from. Each is a name, in which
    `*` is a wildcard, or conditions such as `type=utterance,participant=Ana`."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The name or number of a table's column, by field, such as `{"text": "Satz"}`."""
    splits: Mapping[str, str] = field(default_factory=dict)
    """Which splits are for `train`, `valid` and `test`, such as `{"train": "tr,extra"}`."""
    transcript_suffix: str | None = None
    """How the names of transcripts end, if they lie beside their recordings: `.trn`, `_tx.txt`."""
    encoding: str | None = None
    """Of files that are not in Unicode."""
    channel: int | Literal["mix", "each"] = "mix"
    """One channel, counted from 0; or `each`, which makes an utterance of every channel."""
    allow_commands: bool = False
    """Run the shell commands that a corpus gives in place of audio files."""

    def __post_init__(self) -> None:
        for name in ("where", "tiers"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))
        if "start" in self.columns:
            named = {"offset" if key == "start" else key: x for key, x in self.columns.items()}
            object.__setattr__(self, "columns", named)
        for name in self.columns.keys() - COLUMN_FIELDS:
            raise SonantError(
                f"--column: there is no field '{name}'. {suggest(name, COLUMN_FIELDS)}"
            )
        for name in self.splits.keys() - set(get_args(SplitRole)):
            raise SonantError(
                f"--split {name}={self.splits[name]}: write train, valid or test first, "
                "and then the split's name, as in --split train=tr."
            )
        if (suffix := self.transcript_suffix) and suffix.lstrip("*")[:1].isalnum():
            object.__setattr__(self, "transcript_suffix", "." + suffix.lstrip("*"))
        elif suffix:
            object.__setattr__(self, "transcript_suffix", suffix.lstrip("*"))
        is_number = isinstance(self.channel, int) and self.channel >= 0
        if not is_number and self.channel not in ("mix", "each"):
            raise SonantError(f"--channel {self.channel}: write mix, each, or a number from 0.")
        check_encoding(self.encoding)


def reading_from_recipe(source: Mapping[str, Any], allow_commands: bool = False) -> Reading:
    """The reading options among the settings of one of a recipe's corpora.

    Only the user can allow commands, since a recipe may have come with the data.
    """
    options = {item.name: source[item.name] for item in fields(Reading) if item.name in source}
    options["allow_commands"] = allow_commands
    return Reading(**options)


def set_default_encoding(recipe: Any, encoding: str | None) -> None:
    """Set `encoding` wherever a recipe's document names text files and gives them none."""
    if not encoding or not isinstance(recipe, dict):
        return
    parts = [
        *_dict_values(recipe.get("data")),
        *_dict_values(_get_nested(recipe, "validation", "sets")),
    ]
    if any(_get_nested(recipe, "lm", key) for key in ("text", "file", "lexicon")):
        parts.append(recipe["lm"])
    for head in _dict_values(_get_nested(recipe, "model", "heads")):
        if _get_nested(head, "units", "kind") == "phone" and _get_nested(head, "units", "lexicon"):
            parts.append(head["units"])
    for part in parts:
        if isinstance(part, dict) and not part.get("encoding"):
            part["encoding"] = encoding


def _get_nested(document: Any, *keys: str) -> Any:
    """The document is not yet validated, so any part of it may be of the wrong type."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _dict_values(mapping: Any) -> list[Any]:
    return list(mapping.values()) if isinstance(mapping, dict) else []
