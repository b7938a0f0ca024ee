"""Phones as units: from a lexicon, or from transcripts that are written in phones."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from sonant.text.lexicon import Lexicon, read_lexicon
from sonant.text.policy import TextPolicy
from sonant.text.units import Units, UnitsSettings

_TIMIT_SILENCE = "h#"
# Lee and Hon's 39 classes (1989), and the phones that each absorbs.
_TIMIT_CLASSES = {
    "aa": "ao",
    "ah": "ax ax-h",
    "er": "axr",
    "hh": "hv",
    "ih": "ix",
    "l": "el",
    "m": "em",
    "n": "en nx",
    "ng": "eng",
    "sh": "zh",
    "uw": "ux",
    _TIMIT_SILENCE: "bcl dcl gcl kcl pcl tcl pau epi",
}
_TIMIT_FOLD = {old: new for new, absorbed in _TIMIT_CLASSES.items() for old in absorbed.split()}
TIMIT_SCORING = "TIMIT's phones folded from 61 to 39, with q deleted and repeats merged"


def fold_timit(phones: Iterable[str]) -> list[str]:
    folded = (_TIMIT_FOLD.get(phone, phone) for phone in phones if phone != "q")
    return [phone for phone, _ in itertools.groupby(folded)]


class Phones(Units):
    """The model writes phones with spaces between them, so its word errors are phone errors."""

    def __init__(self, symbols: Sequence[str], lexicon: Lexicon, settings: "PhoneSettings") -> None:
        super().__init__(symbols)
        self._lexicon, self._settings = lexicon, settings
        self._is_timit = f" {_TIMIT_SILENCE}" in symbols
        self.scored_as = TIMIT_SCORING if self._is_timit else "phones"
        self.can_vary = settings.sample > 0

    def normalise(self, text: str, policy: TextPolicy) -> str:
        return self._settings.normalise(text, policy)

    def split(self, text: str, rng: np.random.Generator | None = None) -> list[str]:
        phones = []
        for word in text.split():
            spellings = self._lexicon.get(word, [word])
            is_drawn = rng is not None and rng.random() < self._settings.sample
            phones += spellings[rng.integers(len(spellings)) if rng and is_drawn else 0].split()
        return [f" {phone}" for phone in (fold_timit(phones) if self._settings.fold else phones)]

    def vary(self, text: str, rng: np.random.Generator) -> list[int]:
        return [self._ids[symbol] for symbol in self.split(text, rng)]

    def unknown(self, text: str) -> set[str]:
        return set(text.split()) - self._lexicon.keys() if self._lexicon else super().unknown(text)

    def objection(self, text: str) -> str | None:
        if self._lexicon and (missing := self.unknown(text)):
            return f"the lexicon lacks {', '.join(sorted(missing))}. Add that to it."
        return None

    def written(self, text: str) -> str:
        return "".join(self.split(text)).strip()

    def for_scoring(self, text: str) -> str:
        return " ".join(fold_timit(text.split())) if self._is_timit else text

    def state(self) -> dict[str, Any]:
        return {**super().state(), "lexicon": self._lexicon}


class PhoneSettings(UnitsSettings):
    kind: str = "phone"
    lexicon: str | None = None
    """A file. Without one, the head's transcript is already in phones."""
    sample: float = Field(default=0.0, ge=0, le=1)
    """How often a word's pronunciation is drawn from all of its own, instead of the first."""
    keep_stress: bool = False
    fold: bool = False
    """Train on TIMIT's 39 classes. Scoring is folded either way."""

    def normalise(self, text: str, policy: TextPolicy) -> str:
        return policy.apply(text) if self.lexicon else " ".join(text.split())

    def learn(self, texts: Sequence[str], policy: TextPolicy) -> Units:
        lexicon = read_lexicon(Path(self.lexicon), policy, self.keep_stress) if self.lexicon else {}
        spellings = itertools.chain(*lexicon.values()) if lexicon else texts
        phones = {phone for spelling in spellings for phone in spelling.split()}
        phones = set(fold_timit(phones)) if self.fold else phones
        return Phones([f" {phone}" for phone in sorted(phones)], lexicon, self)

    def restore(self, state: dict[str, Any], policy: TextPolicy) -> Units:
        return Phones(state["symbols"], state["lexicon"], self)

    @model_validator(mode="after")
    def _check_lexicon(self) -> Self:
        if not self.lexicon and (self.sample or self.keep_stress):
            raise ValueError("sample and keep_stress are about a lexicon. Name one too.")
        return self
