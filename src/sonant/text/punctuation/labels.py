"""Reading capitals and punctuation off written text, as labels for its normalised words.

Quotation marks, brackets and dashes are not read. They come in pairs or stand alone, so they cannot
be restored a word at a time.
"""

import re
import unicodedata
from functools import cache
from typing import NamedTuple

from sonant.text import characters
from sonant.text.normalizer import TextPolicy

OPENING_MARKS = {"?": "¿", "!": "¡"}
"""The marks that open a question and an exclamation in Spanish, by the mark that closes each."""

_NOT_RESTORED = '"*/\\¿¡•§¶†‡′″＂＇／＼＊・'
_MAX_MARK_CHARACTERS = 3


class LabelledWord(NamedTuple):
    """A word, and how it was written. In a script without spaces, each character is a word."""

    word: str
    """The normalised word, in lower case unless the text policy keeps case."""
    form: str
    """The word with its capitals."""
    mark: str = ""
    """The punctuation that follows it."""
    opens: bool = False
    """Whether one of the `OPENING_MARKS` precedes it."""
    is_joined: bool = False
    """Whether the next word follows with no space, even in normalised text."""


def split_joined(text: str) -> list[tuple[str, bool]]:
    """Split text into words, each with whether the next one follows with no space."""
    runs = map(characters.split_words, text.split())
    return [(word, i + 1 < len(run)) for run in runs for i, word in enumerate(run)]


class LabelReader:
    """Finds how each word was written, for text that a `TextPolicy` will normalise."""

    def __init__(self, policy: TextPolicy) -> None:
        self.policy = policy
        # Irish tUisce is normalised to t-uisce. The hyphen belongs only to the small letter.
        replace = {old: new for old, new in policy.replace.items() if new != "-".join(old)}
        cased = {"case": "keep", "tags": "drop", "replace": replace}
        self._cased = policy.with_keys(**cased, punctuation="drop")
        self._written = policy.with_keys(**cased, punctuation="keep")
        self.fold = (policy if policy.case == "keep" else policy.lower_cased).fold
        """Converts a word in any case to the `word` of its `LabelledWord`."""

    def read(self, text: str) -> list[LabelledWord]:
        """Label the words of a text. Return none if they cannot be found in it as it is written."""
        forms = split_joined(self._cased.apply(text))
        written = characters.straighten_quotes(self._written.apply(text))
        written = re.sub(r"[^\w\s]", lambda match: self._without_bracket(match[0]), written)
        gaps, position = [], 0
        for form, _ in forms:
            start = written.find(characters.straighten_quotes(form), position)
            if start < 0:
                return []
            gaps.append(written[position:start])
            position = start + len(form)
        gaps.append(written[position:])
        return [
            LabelledWord(self.fold(form), form, self._mark_in(after), _opens(before), is_joined)
            for (form, is_joined), before, after in zip(forms, gaps, gaps[1:], strict=False)
        ]

    def _without_bracket(self, character: str) -> str:
        is_ignored = characters.is_ignored_mark(character) and not self.policy.is_declared(
            character
        )
        return "" if is_ignored else character

    def _mark_in(self, gap: str) -> str:
        """Return the first run of marks in what stands between two words."""
        if gap == " ":
            return ""
        is_letter = self.policy.has_final_letter
        kept = "".join(c for c in gap if c == " " or (can_restore(c) and not is_letter(c)))
        return "".join(kept.split()[:1])[:_MAX_MARK_CHARACTERS]


def _opens(gap: str) -> bool:
    return "¿" in gap or "¡" in gap


@cache
def can_restore(character: str) -> bool:
    """Return whether a character is a mark that follows a word. `|` is typed for the danda."""
    is_unpaired = unicodedata.category(character) == "Po" or character == "|"
    return is_unpaired and characters.is_mark(character) and character not in _NOT_RESTORED
