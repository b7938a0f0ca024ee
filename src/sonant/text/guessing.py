"""Guessing pronunciations, in a lexicon's own phones, from the words that it has.

Each letter is paired with the phones that it stands for, and an n-gram model over those pairs
says which are likeliest for a new word: a joint-sequence model (Bisani and Ney, 2008).
"""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from sonant import caching
from sonant.lm.kneser_ney import NgramSettings, estimate_from_ids
from sonant.lm.ngram import END, MARKERS, START, Ints
from sonant.text.lexicon import Lexicon

_ORDER, _BEAM, _PAIRS_TRIED, _ROUNDS = 6, 6, 16, 4
_LONGEST = 60  # Longer words teach nothing, and could underflow.
_WORDS_AT_ONCE = 2000
_ENTRIES_WORTH_CACHING = 20_000


def guess_pronunciations(lexicon: Lexicon, words: Sequence[str]) -> list[str]:
    entries = "\n".join(f"{word} {one}" for word in sorted(lexicon) for one in lexicon[word])
    if len(lexicon) + len(words) < _ENTRIES_WORTH_CACHING:
        return _guesser(entries).guess(words)

    def make() -> caching.Arrays:
        return {"text": np.frombuffer("\n".join(_guesser(entries).guess(words)).encode(), np.uint8)}

    key = f"guesses 1 {' '.join(words)}\n{entries}"
    return caching.cached(key, make, lambda arrays: arrays["text"].tobytes().decode().split("\n"))


@lru_cache(maxsize=1)
def _guesser(entries: str) -> "Guesser":
    rows = map(str.split, entries.split("\n"))
    return Guesser([(_letters(word), phones) for word, *phones in rows])


def _letters(word: str) -> str:
    """Accents and Hangul come apart, so that an unseen combination can still be read."""
    return unicodedata.normalize("NFD", word.lower())


class Guesser:
    def __init__(self, entries: list[tuple[str, list[str]]]) -> None:
        self._commonest = Counter(one for _, phones in entries for one in phones).most_common(1)[0][
            0
        ]
        ratios = [len(phones) / len(word) for word, phones in entries]
        widest = int(np.clip(np.ceil(np.percentile(ratios, 95)), 2, 6))
        entries = [
            (word, phones)
            for word, phones in entries
            if len(word) <= _LONGEST and len(phones) <= widest * len(word)
        ] or [("?", [self._commonest])]
        alphabet, letters = _numbered([letter for word, _ in entries for letter in word])
        lengths = np.array([(0, 0), *((len(word), len(phones)) for word, phones in entries)])
        names, chunks = _chunks([one for _, phones in entries for one in phones], widest)
        chosen = _pair(letters, chunks, lengths)

        pairs, ids, counts = np.unique(letters * len(names) + chosen, False, True, True)
        self._sounds = ["", "", "", *(names[chunk] for chunk in (pairs % len(names)).tolist())]
        self._rows = {letter: row for row, letter in enumerate(alphabet)}
        self._choices = np.full((len(alphabet), _PAIRS_TRIED), -1)
        for row in range(len(alphabet)):
            own = np.arange(*pairs.searchsorted([row * len(names), (row + 1) * len(names)]))
            best = own[np.argsort(-counts[own], kind="stable")][:_PAIRS_TRIED]
            self._choices[row, : len(best)] = best + len(MARKERS)
        bounds = lengths[:, 0].cumsum()
        places, markers = bounds.repeat(2)[1:-1], [START, END] * len(entries)
        text = np.insert(ids + len(MARKERS), places, markers)
        self._model = estimate_from_ids(self._sounds, text, NgramSettings(order=_ORDER)).model

    def guess(self, words: Sequence[str]) -> list[str]:
        """Letters that the lexicon lacks are silent, but every word gets a phone."""
        rows = [[self._rows[one] for one in _letters(word) if one in self._rows] for word in words]
        guesses = [""] * len(words)
        by_length = sorted(range(len(words)), key=lambda at: len(rows[at]))
        for _, group in itertools.groupby(by_length, lambda at: len(rows[at])):
            while batch := list(itertools.islice(group, _WORDS_AT_ONCE)):
                paths = self._search(np.array([rows[at] for at in batch], int))
                for at, ranked in zip(batch, paths.tolist(), strict=True):
                    sounds = ("".join(self._sounds[pair] for pair in path) for path in ranked)
                    guesses[at] = next(filter(None, sounds), self._commonest).strip()
        return guesses

    def _search(self, letters: Ints) -> Ints:  # (words, length) → (words, beam, length)
        count, each = len(letters), np.arange(len(letters))[:, None]
        states, scores = np.full((count, 1), self._model.start), np.zeros((count, 1))
        paths = np.zeros((count, 1, 0), int)
        for choices in [*self._choices[letters.T], np.full((count, 1), END)]:
            gains, states = self._model.step(states[:, :, None], choices[:, None, :])
            scores = (scores[:, :, None] + gains).reshape(count, -1)
            best = np.argsort(-scores, axis=1, kind="stable")[:, :_BEAM]
            before, choice = np.divmod(best, choices.shape[1])
            paths = np.concatenate([paths[each, before], choices[each, choice, None].clip(0)], 2)
            states, scores = states.reshape(count, -1)[each, best], scores[each, best]
        return paths


def _numbered(symbols: list[str]) -> tuple[list[str], Ints]:
    ids = {symbol: index for index, symbol in enumerate(sorted(set(symbols)))}
    return list(ids), np.fromiter(map(ids.__getitem__, symbols), int, len(symbols))


def _chunks(phones: list[str], widest: int) -> tuple[list[str], Ints]:
    """Every run of up to `widest` phones as text, and the number of that at each place."""
    inventory, ids = _numbered(phones)
    names, chunks = [""], np.zeros((len(ids) + 1, widest + 1), int)
    for length in range(1, widest + 1):
        last = np.append(ids, [0] * widest)[length - 1 :][: len(chunks)]
        runs, places = np.unique(chunks[:, length - 1] * len(inventory) + last, return_inverse=True)
        chunks[:, length] = len(names) + places
        parts = (divmod(run, len(inventory)) for run in runs.tolist())
        names += [f"{names[start]} {inventory[phone]}" for start, phone in parts]
    return names, chunks


def _pair(letters: Ints, chunks: Ints, lengths: Ints) -> Ints:
    from sonant.kernels.pairing_loops import pair_letters  # Importing numba takes a while.

    priors = np.array([0.5, *0.1 ** np.arange(chunks.shape[1] - 1)])
    weights, chosen = np.ones(1 << 20), np.zeros(len(letters), int)
    lattice, bounds = np.empty((2, *(lengths.max(axis=0) + 1))), lengths.cumsum(axis=0)
    for _ in range(_ROUNDS):
        counts = np.full(len(weights), 1e-3)
        pair_letters(letters, chunks, bounds, weights, priors, lattice, counts, chosen)
        weights = counts / counts.max()
    return chosen
