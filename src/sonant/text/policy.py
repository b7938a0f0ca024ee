"""The one way text is normalised, for training and scoring alike. It travels with the model."""

import re
import unicodedata
from functools import cache
from typing import Literal

from sonant.settings import Settings

_TAG = re.compile(r"<[^\s<>]+>|\[[^\s\[\]]+\]")
_SPOKEN_SIGNS = "%‰&@#"
_JOINERS = "\u200c\u200d"  # Invisible, but part of the spelling in Persian and Indic scripts.
_SPACES = "\u200b▁"  # The zero-width space, and SentencePiece's sign for a space.


class TextPolicy(Settings):
    case: Literal["lower", "upper", "keep"] = "lower"
    punctuation: Literal["drop", "keep"] = "drop"

    def apply(self, text: str) -> str:
        """Composed Unicode, with single spaces and without tags such as `[noise]`."""
        text = "".join(map(_visible, text))
        text = unicodedata.normalize("NFC", _TAG.sub(" ", text))
        if self.case == "lower":
            text = text.replace("İ", "i").lower()  # `lower` would leave a loose dot above the i.
        elif self.case == "upper":
            text = text.upper()
        if self.punctuation == "drop":
            text = _drop_punctuation(text)
        return unicodedata.normalize("NFC", " ".join(text.split()))


@cache
def _visible(character: str) -> str:
    if character.isspace() or character in _SPACES:
        return " "
    if unicodedata.category(character) in ("Cc", "Cf", "Cs") and character not in _JOINERS:
        return ""
    return character


@cache
def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character)[0] == "P" and character not in _SPOKEN_SIGNS + "'"


def _drop_punctuation(text: str) -> str:
    """Keep apostrophes, which are letters in many languages, and the mark inside `3.5`."""
    text = re.sub(r"(?<!\w)‘(.+?)’(?!\w)", r" \1 ", text)
    text = text.replace("’", "'").replace("‘", "'")
    text = "".join(
        " "
        if _is_punctuation(character)
        and not (0 < at < len(text) - 1 and text[at - 1].isdigit() and text[at + 1].isdigit())
        else character
        for at, character in enumerate(text)
    )
    pairs = 1
    while pairs:  # An apostrophe that opens a word and one that closes a word are a quotation.
        text, pairs = re.subn(r"(?<!\S)'(.*?)'(?!\S)", r"\1", text)
    return " ".join(word for word in text.split() if word.strip("'"))
