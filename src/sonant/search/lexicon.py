"""The vocabulary as a trie of letters or phones, with the scores that a search needs.

A token walks the trie letter by letter, so subwords reach a word however they divide it.

The words that a search may write: units, lexicon, LM and phrases, checked against each other.
"""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.lm.ngram import (
    LOG10_ZERO,
    SPECIAL_WORDS,
    UNK_ID,
    NgramModel,
    NgramTables,
    oov_log10,
    train_char_ngram,
)
from sonant.search.scorers import NeuralLm
from sonant.text.characters import UNSPACED_SCRIPTS, split_words
from sonant.text.lexicon import Lexicon
from sonant.text.normalizer import TextPolicy
from sonant.text.phones import PhoneTokenizer
from sonant.text.tokenizer import Tokenizer
from sonant.utils.console import format_first_few, log
from sonant.utils.errors import SonantError

if TYPE_CHECKING:
    from sonant.search.beam import BeamSettings

_LETTER_LOG10 = -0.5  # For each letter of a word that is spelt freely, with no spelling model.
_MIN_TOKEN_PRIOR = 0.05  # Of an even share. No prior is lower.
_HOTWORD_LOG10 = -4.0  # A boosted phrase counts as at least this common.


class TrieEntry(NamedTuple):
    """One way to spell a word."""

    word: str
    letters: Sequence[str]
    lm_word: int
    needs_space: bool
    """Whether it ends only at a gap, and not with its last letter."""
    is_open_only: bool = False
    """Whether only an open vocabulary has it."""
    hotword_ids: tuple[int, ...] = ()
    """For a boosted phrase, the LM's id of each word."""
    parts: tuple[tuple[str, int], ...] = ()
    """For a phrase in phones, each word and its number of phones."""


class WeightedTrie(NamedTuple):
    """What the compiled search reads. Node 0 is the root. The last nodes are outside the trie, and
    there is one of those for each state of the spelling model."""

    letter: NDArray[np.int32]  # By node: the letter that leads to it,
    children: NDArray[np.int32]  # where its children begin,
    entries: NDArray[np.int32]  # where the entries that end at it begin,
    is_dead_end: NDArray[np.bool_]  # whether nothing can follow it,
    smear: NDArray[np.float32]  # the score that is paid in advance on reaching it,
    oov_score: NDArray[np.float32]  # and the score of its letters as those of an unlisted word.
    word: NDArray[np.int32]  # By entry: a number that a word's spellings share,
    lm_word: NDArray[np.int32]
    needs_space: NDArray[np.bool_]
    bonus: NDArray[np.float32]  # and all of its score but the LM's.
    has_space: NDArray[np.bool_]  # By token: whether a gap comes before it,
    starts: NDArray[np.int32]  # where in `letters` its own begin,
    token_scores: NDArray[np.float32]  # and what each frame of it scores.
    letters: NDArray[np.int32]
    letter_scores: NDArray[np.float32]
    oov_bonus: float
    ends_without_space: bool
    oov_node: int  # The first node that is outside the trie.
    spelling: NgramTables
    spelling_state: NDArray[np.int32]  # By node.
    spelling_weight: float


class _SpellingScores(NamedTuple):
    """A spelling model, and what it makes of the letters that lead to each node of the trie."""

    model: NgramModel
    states: NDArray[np.int32]
    log10: NDArray[np.float64]


class Trie:
    def __init__(
        self,
        entries: Sequence[TrieEntry],
        tokens: Sequence[Sequence[str]],
        free: Collection[str],
        lm: NgramModel,
    ) -> None:
        """`tokens` has each token's letters, and `free` those that may spell an unlisted word."""
        self.lm = lm
        alphabet = [" ", *sorted({letter for token in tokens for letter in token} - {" "})]
        self._ids = ids = {letter: index for index, letter in enumerate(alphabet)}
        self._is_oov_letter = np.array([letter in free and letter != " " for letter in alphabet])
        self._has_space = np.array([*(token[0] == " " for token in tokens), False])
        spellings = [[ids[one] for one in token if one != " "] for token in tokens]
        self._starts = np.cumsum([0, *map(len, spellings), 0], dtype=np.int32)
        self._letters = np.array(list(itertools.chain(*spellings)), np.int32)

        ends = self._add_nodes([entry.letters for entry in entries], ids)
        order = ends.argsort(kind="stable")
        self.entries, self._ends = [entries[index] for index in order.tolist()], ends[order]
        numbers = dict(zip((entry.word for entry in entries), itertools.count()))
        self._word = np.array([numbers[entry.word] for entry in self.entries], np.int32)
        self._lm_word = np.array([entry.lm_word for entry in self.entries], np.int32)
        self._needs_space = np.array([entry.needs_space for entry in self.entries], bool)
        self._is_open_only = np.array([entry.is_open_only for entry in self.entries], bool)
        self._hotwords = [index for index, entry in enumerate(self.entries) if entry.hotword_ids]

    def _add_nodes(self, spellings: list[Sequence[str]], ids: dict[str, int]) -> NDArray[np.int64]:
        """Add the nodes a depth at a time, and return the one at which each spelling ends."""
        lengths = np.fromiter(map(len, spellings), int, len(spellings))
        letters = np.fromiter(map(ids.__getitem__, itertools.chain(*spellings)), int)
        starts, reached = lengths.cumsum() - lengths, np.zeros(len(spellings), np.int64)
        levels, going = [np.zeros(1, np.int64)], np.arange(len(spellings))
        self._levels: list[slice] = []
        for depth in range(lengths.max(initial=0)):
            going, count = going[lengths[going] > depth], sum(map(len, levels))
            keys = reached[going] * len(ids) + letters[starts[going] + depth]
            level, places = np.unique(keys, return_inverse=True)
            levels.append(level)
            self._levels.append(slice(count, count + len(level)))
            reached[going] = count + places
        self._parent, letter = np.divmod(np.concatenate(levels), len(ids))
        self._letter = np.append(letter, -1).astype(np.int32)
        self._children = _offsets(self._parent[1:], len(self._letter)) + 1
        return reached

    def token_priors(self) -> NDArray[np.float64]:
        """The log of each token's share of running text, from its letters and the LM's unigrams."""
        through = np.zeros(len(self._letter))
        words = 10 ** self.lm.unigrams[self._lm_word].astype(float) * (self._lm_word != UNK_ID)
        np.add.at(through, self._ends, words)
        for level in reversed(self._levels):
            np.add.at(through, self._parent[level], through[level])
        counts = np.bincount(self._letter[1:-1], through[1:-1], len(self._is_oov_letter))
        counts[0] = through[0] * self._has_space.any()
        logs = np.log(counts / max(counts.sum(), 1e-30) + 1e-30)
        sums = np.diff(np.append(0, logs[self._letters].cumsum())[self._starts])
        priors = (sums + logs[0] * self._has_space)[:-1]
        return priors.clip(min=np.log(_MIN_TOKEN_PRIOR / len(priors)))

    @cached_property
    def _spelling(self) -> _SpellingScores | None:
        """It is learned from the LM's words, if any of them are in letters that are free."""
        words = [
            entry.letters
            for entry in self.entries
            if entry.lm_word != UNK_ID and entry.needs_space and not entry.hotword_ids
        ]
        if not (words and self._is_oov_letter.any()):
            return None
        model = train_char_ngram(words, list(self._ids))
        states, log10 = np.zeros(len(self._letter), np.int32), np.zeros(len(self._letter))
        states[0] = model.start_state
        for level in self._levels:
            parents, letters = self._parent[level], self._letter[level] + len(SPECIAL_WORDS)
            gains, states[level] = model.step(states[parents], letters)
            log10[level] = log10[parents] + gains
        return _SpellingScores(model, states, log10)

    def apply_weights(self, beam: "BeamSettings") -> WeightedTrie:
        """An LM's own figure for `<unk>` is not used, as it differs between toolkits."""
        unigrams, is_open = self.lm.unigrams.astype(float), beam.vocabulary == "open"
        real = unigrams[len(SPECIAL_WORDS) :]
        rarest = real[real > LOG10_ZERO].min(initial=0)
        weight = beam.lm_weight if len(real) else 0.0
        unlisted_bonus = beam.unknown_score + weight * (rarest - unigrams[UNK_ID])
        bonus = np.where(self._lm_word == UNK_ID, unlisted_bonus, beam.word_score)
        bonus[self._is_open_only & (not is_open)] = -np.inf
        expected = weight * unigrams[self._lm_word] + bonus

        spelling = self._spelling if beam.spelling == "ngram" and is_open else None
        per_letter = 0.0 if spelling else weight * _LETTER_LOG10
        letter_scores = np.where(self._is_oov_letter & is_open, per_letter, -np.inf)
        spelt, smear = np.zeros(len(self._letter)), np.full(len(self._letter), -np.inf)
        for level in self._levels:
            spelt[level] = spelt[self._parent[level]] + letter_scores[self._letter[level]]
        expected[self._hotwords] = -np.inf
        combine = np.logaddexp if beam.smearing == "logadd" else np.maximum
        combine.at(smear, self._ends, expected)
        for level in reversed(self._levels):
            combine.at(smear, self._parent[level], smear[level])
        smear[-1] = beam.unknown_score + weight * (oov_log10(self.lm) if spelling else rarest)
        if spelling:
            unlisted_bonus = smear[-1] - weight * unigrams[UNK_ID]
            spelt += weight * spelling.log10
            smear = np.maximum(smear, smear[-1] + spelt)
        for index in self._hotwords:
            entry, node = self.entries[index], self._ends[index]
            usual = sum(rarest if word == UNK_ID else unigrams[word] for word in entry.hotword_ids)
            score = weight * max(usual, _HOTWORD_LOG10) + beam.word_score * len(entry.hotword_ids)
            bonus[index] = (
                score + beam.boost * len(entry.letters) - weight * unigrams[entry.lm_word]
            )
            for depth in range(len(entry.letters), 0, -1):  # It is earned letter by letter.
                smear[node], node = max(smear[node], score + beam.boost * depth), self._parent[node]
        if beam.smearing == "none":
            smear[smear > -np.inf] = 0
        smear[0] = 0

        count = len(self._letter)
        waits = np.bincount(self._ends[self._needs_space], minlength=count) > 0
        is_dead_end = (np.diff(self._children) == 0) & ~waits & (spelt == -np.inf)
        is_silence = self._has_space & (np.diff(self._starts) == 0)
        tables = (spelling.model if spelling else NgramModel.empty()).tables
        states = spelling.states if spelling else np.zeros(count, np.int32)

        def for_each_state(by_node: NDArray[Any]) -> NDArray[Any]:
            return np.pad(by_node, (0, len(tables.backoff) - 1), "edge")

        return WeightedTrie(
            letter=for_each_state(self._letter),
            children=for_each_state(self._children),
            entries=for_each_state(_offsets(self._ends, count)),
            is_dead_end=for_each_state(is_dead_end),
            smear=for_each_state(smear.astype(np.float32)),
            oov_score=for_each_state(spelt.astype(np.float32)),
            word=self._word,
            lm_word=self._lm_word,
            needs_space=self._needs_space,
            bonus=bonus.astype(np.float32),
            has_space=self._has_space,
            starts=self._starts,
            token_scores=np.float32(beam.silence_score) * is_silence,
            letters=self._letters,
            letter_scores=letter_scores.astype(np.float32),
            oov_bonus=float(unlisted_bonus),
            ends_without_space=not self._needs_space.all(),
            oov_node=count - 1,
            spelling=tables,
            spelling_state=np.append(states[:-1], np.arange(len(tables.backoff), dtype=np.int32)),
            spelling_weight=float(weight if spelling else 0),
        )


def _offsets(owners: NDArray[Any], count: int) -> NDArray[np.int32]:
    """Where each owner's items begin, given that they are sorted by owner."""
    return np.append(0, np.bincount(owners, minlength=count).cumsum()).astype(np.int32)


MAX_HOTWORDS, MAX_HOTWORD_CHARS = 10_000, 200
_UNSPACED = re.compile(f"[{UNSPACED_SCRIPTS}]")


@dataclass(frozen=True, eq=False)
class SearchLexicon:
    tokenizer: Tokenizer
    policy: TextPolicy
    lm: NgramModel | None = None
    lexicon: Lexicon | None = None
    """In place of the units' own. For units that are letters, it is the whole vocabulary."""
    hotwords: Sequence[str] = ()
    """To boost, as the user wrote them."""
    neural_lms: Sequence[NeuralLm] = field(default=(), kw_only=True)
    is_quiet: bool = field(default=False, kw_only=True)
    """Whether the user has been told already what does not fit."""

    @property
    def phone_tokenizer(self) -> PhoneTokenizer | None:
        """The units, if they are phones that stand for words."""
        return (
            self.tokenizer
            if isinstance(self.tokenizer, PhoneTokenizer) and self.tokenizer.outputs_words
            else None
        )

    def without_lms(self) -> "SearchLexicon":
        return replace(self, lm=None, neural_lms=())

    @cached_property
    def lm_word_ids(self) -> dict[str, int]:
        """The LM's ids, by each word as this model writes it. Of two that agree, the likelier."""
        if self.lm is None:
            return {}
        ranked = (-self.lm.unigrams[len(SPECIAL_WORDS) :]).argsort(kind="stable") + len(
            SPECIAL_WORDS
        )
        ids: dict[str, int] = {}
        lost = []
        for index in ranked.tolist():
            word = self.lm.words[index]
            if not self.tokenizer.scored_as:  # Phones are taken as they are written.
                word = self.tokenizer.normalize(word, self.policy)
            if word and " " not in word:
                ids.setdefault(word, index)
            else:
                lost.append(self.lm.words[index])
        self._warn("Words of the LM that are dropped, being no single word once normalised", lost)
        return ids

    @cached_property
    def trie(self) -> Trie:
        tokens = [
            [symbol.strip()] if self.phone_tokenizer else symbol for symbol in self.tokenizer.tokens
        ]
        letters = {letter for token in tokens for letter in token}
        entries = self._phone_entries() if self.phone_tokenizer else self._letter_entries(letters)
        fitting = [entry for entry in entries if letters.issuperset(entry.letters)]
        if len(fitting) < len(entries):
            kept = {entry.word for entry in fitting}
            lost = list(dict.fromkeys(one.word for one in entries if one.word not in kept))
            self._warn("Words that are dropped, as the model's units cannot spell them", lost)
        if (self.lm or self.lexicon) and all(entry.is_open_only for entry in fitting):
            raise SonantError(
                "The model's units can spell no word of the LM or lexicon. Check that it is for "
                f"the same language and alphabet. The units are: {format_first_few(sorted(letters), ' ')}"  # noqa: E501
            )
        free = (
            set() if self.phone_tokenizer else {one for one in letters if not _UNSPACED.match(one)}
        )
        phrases = self._hotword_entries(letters)
        return Trie([*fitting, *phrases], tokens, free, self.lm or NgramModel.empty())

    def _letter_entries(self, letters: set[str]) -> list[TrieEntry]:
        """A word ends at a gap, unless it is of a script that has none."""
        known = self.lm_word_ids
        spellings: Iterable[tuple[str, str]] = zip(known, known, strict=True)
        spare = sorted(one for one in letters if _UNSPACED.match(one) and one not in known)
        if self.lexicon is not None:
            spellings, spare = self._spellings(self.lexicon), []
            lost = [word for word in known if word not in self.lexicon]
            self._warn("Words of the LM that are dropped, as the lexicon lacks them", lost)
            self._warn_oov(self.lexicon)
        return [
            *(
                TrieEntry(word, spelling, known.get(word, UNK_ID), not _UNSPACED.match(word[-1]))
                for word, spelling in spellings
            ),
            *(
                TrieEntry(letter, letter, UNK_ID, needs_space=False, is_open_only=True)
                for letter in spare
            ),
        ]

    def _spellings(self, lexicon: Lexicon) -> list[tuple[str, str]]:
        """A lexicon in other units, such as CMUdict for a model of letters, is a list of words."""

        def joined(spelling: str) -> str:
            return self.policy.apply("".join(spelling.split()).lstrip("_▁"))

        pairs = [
            (word, joined(one) or word) for word, own in lexicon.items() for one in own or [""]
        ]
        used = {unit for own in lexicon.values() for one in own for unit in one.split()}
        is_in_units = {"", *map(str.strip, self.tokenizer.tokens)}.issuperset(map(joined, used))
        if is_in_units or 2 * sum(word == spelling for word, spelling in pairs) >= len(lexicon):
            return list(dict.fromkeys(pairs))
        log.info("The lexicon's spellings are not in this model's units; its words are used.")
        return [(word, word) for word in lexicon]

    def _phone_entries(self) -> list[TrieEntry]:
        assert self.phone_tokenizer
        known, given = self.lm_word_ids, self.lexicon or {}
        if given:
            self._warn_oov(given)
        own = self.phone_tokenizer
        listed = [*own.lexicon, *own.guessed] if self.lexicon is None else list(given)
        self._run_g2p([word for word in (*known, *given) if not given.get(word)])
        return [
            TrieEntry(
                word,
                spelling.split(),
                known.get(word, UNK_ID),
                needs_space=False,
                is_open_only=bool(known) and word not in known and word not in given,
            )
            for word in dict.fromkeys([*known, *listed])
            for spelling in given.get(word) or self.phone_tokenizer.pronunciations(word)
        ]

    def _run_g2p(self, words: Sequence[str]) -> None:
        assert self.phone_tokenizer
        if guessed := self.phone_tokenizer.predict_oov(words):
            shown = format_first_few([f"{word} ({phones})" for word, phones in guessed.items()])
            log.warning("Pronunciations that were guessed (%d): %s", len(guessed), shown)

    def _hotword_entries(self, letters: set[str]) -> list[TrieEntry]:
        if len(self.hotwords) > MAX_HOTWORDS:
            raise SonantError(
                f"At most {MAX_HOTWORDS:,} phrases can be boosted. Use an LM instead."
            )
        phrases = {self.tokenizer.normalize(one, self.policy): one for one in self.hotwords}
        given, entries = self.lexicon or {}, []
        unwritable: dict[str, set[str]] = {}
        if self.phone_tokenizer:
            self._run_g2p(
                [one for text in phrases for one in split_words(text) if not given.get(one)]
            )
        for text, written in phrases.items():
            if not 0 < len(text) <= MAX_HOTWORD_CHARS:
                limit = f"1 to {MAX_HOTWORD_CHARS} letters"
                raise SonantError(f"--boost '{written[:40]}': a phrase has {limit}. Change it.")
            words = split_words(text)
            entry = TrieEntry(text, text, UNK_ID, not _UNSPACED.match(text[-1]))
            if self.phone_tokenizer:
                own = [
                    given.get(word) or self.phone_tokenizer.pronunciations(word) for word in words
                ]
                parts = tuple((w, len(one[0].split())) for w, one in zip(words, own, strict=True))
                phones = " ".join(one[0] for one in own).split()
                entry = TrieEntry(text, phones, UNK_ID, needs_space=False, parts=parts)
            if missing := set(entry.letters) - letters - {" "}:
                unwritable[f"'{written}'"] = missing
            ids = tuple(self.lm_word_ids.get(word, UNK_ID) for word in words)
            entries.append(entry._replace(lm_word=ids[-1], hotword_ids=ids))
        if unwritable:
            lacking = " ".join(sorted(set().union(*unwritable.values())))
            raise SonantError(
                f"--boost {format_first_few(list(unwritable))}: the model cannot write {lacking}. "
                "Spell each phrase as its training transcripts would."
            )
        return entries

    def _warn_oov(self, lexicon: Lexicon) -> None:
        if self.lm:
            lacking = [word for word in lexicon if word not in self.lm_word_ids]
            self._warn("Words of the lexicon that the LM lacks, and scores as unknown", lacking)

    def _warn(self, heading: str, words: Sequence[str]) -> None:
        if words and not self.is_quiet:
            log.warning("%s (%s): %s", heading, f"{len(words):,}", format_first_few(words))
