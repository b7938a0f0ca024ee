"""The words that a search may write: units, lexicon, LM and phrases, checked against each other."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from sonant.console import log, some_of
from sonant.errors import SonantError
from sonant.lm.ngram import MARKERS, UNKNOWN, NgramModel
from sonant.search.sequences import NeuralLm
from sonant.search.trie import Entry, Trie
from sonant.text.alignment import UNSPACED, tokens_of
from sonant.text.lexicon import Lexicon
from sonant.text.phones import Phones
from sonant.text.policy import TextPolicy
from sonant.text.units import Units

MAX_PHRASES, MAX_PHRASE_CHARACTERS = 10_000, 200
_UNSPACED = re.compile(f"[{UNSPACED}]")


@dataclass(frozen=True, eq=False)
class Language:
    units: Units
    policy: TextPolicy
    lm: NgramModel | None = None
    lexicon: Lexicon | None = None
    """In place of the units' own. For units that are letters, it is the whole vocabulary."""
    phrases: Sequence[str] = ()
    """To boost, as the user wrote them."""
    neural: Sequence[NeuralLm] = field(default=(), kw_only=True)
    is_quiet: bool = field(default=False, kw_only=True)
    """Whether the user has been told already what does not fit."""

    @property
    def pronouncer(self) -> Phones | None:
        """The units, if they are phones that stand for words."""
        return self.units if isinstance(self.units, Phones) and self.units.writes_words else None

    def without_lms(self) -> "Language":
        return replace(self, lm=None, neural=())

    @cached_property
    def lm_words(self) -> dict[str, int]:
        """The LM's ids, by each word as this model writes it. Of two that agree, the likelier."""
        if self.lm is None:
            return {}
        ranked = (-self.lm.unigrams[len(MARKERS) :]).argsort(kind="stable") + len(MARKERS)
        ids: dict[str, int] = {}
        lost = []
        for index in ranked.tolist():
            word = self.lm.words[index]
            if not self.units.scored_as:  # Phones are taken as they are written.
                word = self.units.normalise(word, self.policy)
            if word and " " not in word:
                ids.setdefault(word, index)
            else:
                lost.append(self.lm.words[index])
        self._tell("Words of the LM that are dropped, being no single word once normalised", lost)
        return ids

    @cached_property
    def trie(self) -> Trie:
        tokens = [[symbol.strip()] if self.pronouncer else symbol for symbol in self.units.symbols]
        letters = {letter for token in tokens for letter in token}
        entries = self._pronounced() if self.pronouncer else self._written(letters)
        fitting = [entry for entry in entries if letters.issuperset(entry.letters)]
        if len(fitting) < len(entries):
            kept = {entry.word for entry in fitting}
            lost = list(dict.fromkeys(one.word for one in entries if one.word not in kept))
            self._tell("Words that are dropped, as the model's units cannot spell them", lost)
        if (self.lm or self.lexicon) and all(entry.is_spare for entry in fitting):
            raise SonantError(
                "The model's units can spell no word of the LM or lexicon. Check that it is for "
                f"the same language and alphabet. The units are: {some_of(sorted(letters), ' ')}"
            )
        free = set() if self.pronouncer else {one for one in letters if not _UNSPACED.match(one)}
        phrases = self._phrases(letters)
        return Trie([*fitting, *phrases], tokens, free, self.lm or NgramModel.empty())

    def _written(self, letters: set[str]) -> list[Entry]:
        """A word ends at a gap, unless it is of a script that has none."""
        known = self.lm_words
        spellings: Iterable[tuple[str, str]] = zip(known, known, strict=True)
        spare = sorted(one for one in letters if _UNSPACED.match(one) and one not in known)
        if self.lexicon is not None:
            spellings, spare = self._spellings(self.lexicon), []
            lost = [word for word in known if word not in self.lexicon]
            self._tell("Words of the LM that are dropped, as the lexicon lacks them", lost)
            self._tell_of_unknown(self.lexicon)
        return [
            *(
                Entry(word, spelling, known.get(word, UNKNOWN), not _UNSPACED.match(word[-1]))
                for word, spelling in spellings
            ),
            *(Entry(letter, letter, UNKNOWN, needs_gap=False, is_spare=True) for letter in spare),
        ]

    def _spellings(self, lexicon: Lexicon) -> list[tuple[str, str]]:
        """A lexicon in other units, such as CMUdict for a model of letters, is a list of words."""

        def joined(spelling: str) -> str:
            return self.policy.apply("".join(spelling.split()).lstrip("_▁"))

        pairs = [
            (word, joined(one) or word) for word, own in lexicon.items() for one in own or [""]
        ]
        used = {unit for own in lexicon.values() for one in own for unit in one.split()}
        is_in_units = {"", *map(str.strip, self.units.symbols)}.issuperset(map(joined, used))
        if is_in_units or 2 * sum(word == spelling for word, spelling in pairs) >= len(lexicon):
            return list(dict.fromkeys(pairs))
        log.info("The lexicon's spellings are not in this model's units; its words are used.")
        return [(word, word) for word in lexicon]

    def _pronounced(self) -> list[Entry]:
        assert self.pronouncer
        known, given = self.lm_words, self.lexicon or {}
        if given:
            self._tell_of_unknown(given)
        own = self.pronouncer
        listed = [*own.lexicon, *own.guessed] if self.lexicon is None else list(given)
        self._guess([word for word in (*known, *given) if not given.get(word)])
        return [
            Entry(
                word,
                spelling.split(),
                known.get(word, UNKNOWN),
                needs_gap=False,
                is_spare=bool(known) and word not in known and word not in given,
            )
            for word in dict.fromkeys([*known, *listed])
            for spelling in given.get(word) or self.pronouncer.pronunciations(word)
        ]

    def _guess(self, words: Sequence[str]) -> None:
        assert self.pronouncer
        if guessed := self.pronouncer.guess(words):
            shown = some_of([f"{word} ({phones})" for word, phones in guessed.items()])
            log.warning("Pronunciations that were guessed (%d): %s", len(guessed), shown)

    def _phrases(self, letters: set[str]) -> list[Entry]:
        if len(self.phrases) > MAX_PHRASES:
            raise SonantError(f"At most {MAX_PHRASES:,} phrases can be boosted. Use an LM instead.")
        phrases = {self.units.normalise(one, self.policy): one for one in self.phrases}
        given, entries = self.lexicon or {}, []
        unwritable: dict[str, set[str]] = {}
        if self.pronouncer:
            self._guess([one for text in phrases for one in tokens_of(text) if not given.get(one)])
        for text, written in phrases.items():
            if not 0 < len(text) <= MAX_PHRASE_CHARACTERS:
                limit = f"1 to {MAX_PHRASE_CHARACTERS} letters"
                raise SonantError(f"--boost '{written[:40]}': a phrase has {limit}. Change it.")
            words = tokens_of(text)
            entry = Entry(text, text, UNKNOWN, not _UNSPACED.match(text[-1]))
            if self.pronouncer:
                own = [given.get(word) or self.pronouncer.pronunciations(word) for word in words]
                parts = tuple((w, len(one[0].split())) for w, one in zip(words, own, strict=True))
                phones = " ".join(one[0] for one in own).split()
                entry = Entry(text, phones, UNKNOWN, needs_gap=False, parts=parts)
            if missing := set(entry.letters) - letters - {" "}:
                unwritable[f"'{written}'"] = missing
            ids = tuple(self.lm_words.get(word, UNKNOWN) for word in words)
            entries.append(entry._replace(lm_word=ids[-1], boosted=ids))
        if unwritable:
            lacking = " ".join(sorted(set().union(*unwritable.values())))
            raise SonantError(
                f"--boost {some_of(list(unwritable))}: the model cannot write {lacking}. "
                "Spell each phrase as its training transcripts would."
            )
        return entries

    def _tell_of_unknown(self, lexicon: Lexicon) -> None:
        if self.lm:
            lacking = [word for word in lexicon if word not in self.lm_words]
            self._tell("Words of the lexicon that the LM lacks, and scores as unknown", lacking)

    def _tell(self, heading: str, words: Sequence[str]) -> None:
        if words and not self.is_quiet:
            log.warning("%s (%s): %s", heading, f"{len(words):,}", some_of(words))
