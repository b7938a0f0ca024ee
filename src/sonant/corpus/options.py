"""`Reading`: the options that say how to read a corpus, from the command line or from a recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from sonant.corpus.splits import SplitRole
from sonant.utils.errors import SonantError, suggest
from sonant.utils.text_files import check_encoding

COLUMN_FIELDS = ("audio", "text", "id", "speaker", "split", "offset", "end", "duration", "channel")
"""The fields of an utterance that a table's columns can supply."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Options for reading a corpus. Each field is also an option on the command line."""

    where: Sequence[str] = ()
    """Conditions on labels that must all hold, such as `speaker=a,b` or `age>=18`."""
    tiers: Sequence[str] = ()
    """The tiers, or the subtitle language, to take the transcript from. Each is a name, in which
    `*` is a wildcard, or conditions such as `type=utterance,participant=Ana`."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The name or number of the table column that holds each field, such as `{"text": "Satz"}`."""
    splits: Mapping[str, str] = field(default_factory=dict)
    """Which splits are for `train`, `valid` and `test`, such as `{"train": "tr,extra"}`."""
    transcript_suffix: str | None = None
    """The ending of transcript files that lie beside their recordings, such as `.trn`."""
    encoding: str | None = None
    """The text encoding of files that are not in Unicode."""
    channel: int | Literal["mix", "each"] = "mix"
    """The channel to use, counted from 0. `mix` mixes the channels down, and `each` makes an
    utterance of every channel."""
    allow_commands: bool = False
    """Whether to run the shell commands that a corpus gives in place of audio files."""

    def __post_init__(self) -> None:
        for name in ("where", "tiers"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))
        if "start" in self.columns:
            columns = {"offset" if k == "start" else k: v for k, v in self.columns.items()}
            object.__setattr__(self, "columns", columns)
        for name in self.columns.keys() - COLUMN_FIELDS:
            raise SonantError(
                f"--column: there is no field '{name}'. {suggest(name, COLUMN_FIELDS)}"
            )
        for name in self.splits.keys() - get_args(SplitRole):
            raise SonantError(
                f"--split {name}={self.splits[name]}: write train, valid or test first, "
                "and then the split's name, as in --split train=tr."
            )
        if self.transcript_suffix:
            suffix = self.transcript_suffix.lstrip("*")
            suffix = f".{suffix}" if suffix[:1].isalnum() else suffix
            object.__setattr__(self, "transcript_suffix", suffix)
        is_number = isinstance(self.channel, int) and self.channel >= 0
        if not is_number and self.channel not in ("mix", "each"):
            raise SonantError(f"--channel {self.channel}: write mix, each, or a number from 0.")
        check_encoding(self.encoding)


def reading_from_recipe(source: Mapping[str, Any], allow_commands: bool = False) -> Reading:
    """Build the reading options from the settings of one of a recipe's corpora.

    Only the caller can allow shell commands, because a recipe may have come with the data.
    """
    options = {item.name: source[item.name] for item in fields(Reading) if item.name in source}
    options["allow_commands"] = allow_commands
    return Reading(**options)


def set_default_encoding(recipe: Any, encoding: str | None) -> None:
    """Set `encoding` in each section of a raw recipe that names text files but no encoding."""
    if not encoding or not isinstance(recipe, dict):
        return
    sections = _nested_values(recipe, "data") + _nested_values(recipe, "validation", "sets")
    if any(_get_nested(recipe, "lm", key) for key in ("text", "file", "lexicon")):
        sections.append(recipe["lm"])
    for head in _nested_values(recipe, "model", "heads"):
        if _get_nested(head, "units", "kind") == "phone" and _get_nested(head, "units", "lexicon"):
            sections.append(head["units"])
    for section in sections:
        if isinstance(section, dict) and not section.get("encoding"):
            section["encoding"] = encoding


def _get_nested(document: Any, *keys: str) -> Any:
    """Look up a nested key, or return `None`. Before validation, any level may be of any type."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _nested_values(document: Any, *keys: str) -> list[Any]:
    mapping = _get_nested(document, *keys)
    return list(mapping.values()) if isinstance(mapping, dict) else []
