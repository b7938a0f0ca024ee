"""The vocabulary as a trie of letters or phones, with the scores that a search needs.

A token walks the trie letter by letter, so subwords reach a word however they divide it.
"""

import itertools
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.lm.ngram import MARKERS, NEVER, UNKNOWN, NgramModel, Tables
from sonant.lm.spelling import spelling_model, unknown_log10

if TYPE_CHECKING:
    from sonant.search.beam import Beam

_LETTER_LOG10 = -0.5  # For each letter of a word that is spelt freely, with no spelling model.
_RAREST_TOKEN = 0.05  # Of an even share. No prior is lower.
_BOOSTED_LOG10 = -4.0  # A boosted phrase counts as at least this common.


class Entry(NamedTuple):
    """One way to spell a word."""

    word: str
    letters: Sequence[str]
    lm_word: int
    needs_gap: bool
    """Whether it ends only at a gap, and not with its last letter."""
    is_spare: bool = False
    """Whether only an open vocabulary has it."""
    boosted: tuple[int, ...] = ()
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
    spelt: NDArray[np.float32]  # and the score of its letters as those of an unlisted word.
    word: NDArray[np.int32]  # By entry: a number that a word's spellings share,
    lm_word: NDArray[np.int32]
    needs_gap: NDArray[np.bool_]
    bonus: NDArray[np.float32]  # and all of its score but the LM's.
    has_gap: NDArray[np.bool_]  # By token: whether a gap comes before it,
    starts: NDArray[np.int32]  # where in `letters` its own begin,
    token_scores: NDArray[np.float32]  # and what each frame of it scores.
    letters: NDArray[np.int32]
    letter_scores: NDArray[np.float32]
    unlisted_bonus: float
    ends_without_gap: bool
    outside: int  # The first node that is outside the trie.
    spelling: Tables
    spelling_state: NDArray[np.int32]  # By node.
    spelling_weight: float


class _Spelling(NamedTuple):
    """A spelling model, and what it makes of the letters that lead to each node of the trie."""

    model: NgramModel
    states: NDArray[np.int32]
    log10: NDArray[np.float64]


class Trie:
    def __init__(
        self,
        entries: Sequence[Entry],
        tokens: Sequence[Sequence[str]],
        free: Collection[str],
        lm: NgramModel,
    ) -> None:
        """`tokens` has each token's letters, and `free` those that may spell an unlisted word."""
        self.lm = lm
        alphabet = [" ", *sorted({letter for token in tokens for letter in token} - {" "})]
        self._ids = ids = {letter: index for index, letter in enumerate(alphabet)}
        self._is_free = np.array([letter in free and letter != " " for letter in alphabet])
        self._has_gap = np.array([*(token[0] == " " for token in tokens), False])
        spellings = [[ids[one] for one in token if one != " "] for token in tokens]
        self._starts = np.cumsum([0, *map(len, spellings), 0], dtype=np.int32)
        self._letters = np.array(list(itertools.chain(*spellings)), np.int32)

        ends = self._grow([entry.letters for entry in entries], ids)
        order = ends.argsort(kind="stable")
        self.entries, self._ends = [entries[index] for index in order.tolist()], ends[order]
        numbers = dict(zip((entry.word for entry in entries), itertools.count()))
        self._word = np.array([numbers[entry.word] for entry in self.entries], np.int32)
        self._lm_word = np.array([entry.lm_word for entry in self.entries], np.int32)
        self._needs_gap = np.array([entry.needs_gap for entry in self.entries], bool)
        self._is_spare = np.array([entry.is_spare for entry in self.entries], bool)
        self._boosted = [index for index, entry in enumerate(self.entries) if entry.boosted]

    def _grow(self, spellings: list[Sequence[str]], ids: dict[str, int]) -> NDArray[np.int64]:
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
        words = 10 ** self.lm.unigrams[self._lm_word].astype(float) * (self._lm_word != UNKNOWN)
        np.add.at(through, self._ends, words)
        for level in reversed(self._levels):
            np.add.at(through, self._parent[level], through[level])
        counts = np.bincount(self._letter[1:-1], through[1:-1], len(self._is_free))
        counts[0] = through[0] * self._has_gap.any()
        logs = np.log(counts / max(counts.sum(), 1e-30) + 1e-30)
        sums = np.diff(np.append(0, logs[self._letters].cumsum())[self._starts])
        priors = (sums + logs[0] * self._has_gap)[:-1]
        return priors.clip(min=np.log(_RAREST_TOKEN / len(priors)))

    @cached_property
    def _spelling(self) -> _Spelling | None:
        """It is learned from the LM's words, if any of them are in letters that are free."""
        words = [
            entry.letters
            for entry in self.entries
            if entry.lm_word != UNKNOWN and entry.needs_gap and not entry.boosted
        ]
        if not (words and self._is_free.any()):
            return None
        model = spelling_model(words, list(self._ids))
        states, log10 = np.zeros(len(self._letter), np.int32), np.zeros(len(self._letter))
        states[0] = model.start
        for level in self._levels:
            parents, letters = self._parent[level], self._letter[level] + len(MARKERS)
            gains, states[level] = model.step(states[parents], letters)
            log10[level] = log10[parents] + gains
        return _Spelling(model, states, log10)

    def weigh(self, beam: "Beam") -> WeightedTrie:
        """An LM's own figure for `<unk>` is not used, as it differs between toolkits."""
        unigrams, is_open = self.lm.unigrams.astype(float), beam.vocabulary == "open"
        real = unigrams[len(MARKERS) :]
        rarest = real[real > NEVER].min(initial=0)
        weight = beam.lm_weight if len(real) else 0.0
        unlisted_bonus = beam.unknown_score + weight * (rarest - unigrams[UNKNOWN])
        bonus = np.where(self._lm_word == UNKNOWN, unlisted_bonus, beam.word_score)
        bonus[self._is_spare & (not is_open)] = -np.inf
        expected = weight * unigrams[self._lm_word] + bonus

        spelling = self._spelling if beam.spelling == "ngram" and is_open else None
        per_letter = 0.0 if spelling else weight * _LETTER_LOG10
        letter_scores = np.where(self._is_free & is_open, per_letter, -np.inf)
        spelt, smear = np.zeros(len(self._letter)), np.full(len(self._letter), -np.inf)
        for level in self._levels:
            spelt[level] = spelt[self._parent[level]] + letter_scores[self._letter[level]]
        expected[self._boosted] = -np.inf
        combine = np.logaddexp if beam.smearing == "logadd" else np.maximum
        combine.at(smear, self._ends, expected)
        for level in reversed(self._levels):
            combine.at(smear, self._parent[level], smear[level])
        smear[-1] = beam.unknown_score + weight * (unknown_log10(self.lm) if spelling else rarest)
        if spelling:
            unlisted_bonus = smear[-1] - weight * unigrams[UNKNOWN]
            spelt += weight * spelling.log10
            smear = np.maximum(smear, smear[-1] + spelt)
        for index in self._boosted:
            entry, node = self.entries[index], self._ends[index]
            usual = sum(rarest if word == UNKNOWN else unigrams[word] for word in entry.boosted)
            score = weight * max(usual, _BOOSTED_LOG10) + beam.word_score * len(entry.boosted)
            bonus[index] = (
                score + beam.boost * len(entry.letters) - weight * unigrams[entry.lm_word]
            )
            for depth in range(len(entry.letters), 0, -1):  # It is earned letter by letter.
                smear[node], node = max(smear[node], score + beam.boost * depth), self._parent[node]
        if beam.smearing == "none":
            smear[smear > -np.inf] = 0
        smear[0] = 0

        count = len(self._letter)
        waits = np.bincount(self._ends[self._needs_gap], minlength=count) > 0
        is_dead_end = (np.diff(self._children) == 0) & ~waits & (spelt == -np.inf)
        is_silence = self._has_gap & (np.diff(self._starts) == 0)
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
            spelt=for_each_state(spelt.astype(np.float32)),
            word=self._word,
            lm_word=self._lm_word,
            needs_gap=self._needs_gap,
            bonus=bonus.astype(np.float32),
            has_gap=self._has_gap,
            starts=self._starts,
            token_scores=np.float32(beam.silence_score) * is_silence,
            letters=self._letters,
            letter_scores=letter_scores.astype(np.float32),
            unlisted_bonus=float(unlisted_bonus),
            ends_without_gap=not self._needs_gap.all(),
            outside=count - 1,
            spelling=tables,
            spelling_state=np.append(states[:-1], np.arange(len(tables.backoff), dtype=np.int32)),
            spelling_weight=float(weight if spelling else 0),
        )


def _offsets(owners: NDArray[Any], count: int) -> NDArray[np.int32]:
    """Where each owner's items begin, given that they are sorted by owner."""
    return np.append(0, np.bincount(owners, minlength=count).cumsum()).astype(np.int32)
