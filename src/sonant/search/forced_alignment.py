"""A graph of states, and the best path through it.

Roughly where a long text lies in what was heard, so that an alignment need look nowhere else.

Forced alignment of a head's scores with a text that may be long, and wrong in places.

A first pass may go astray: pass over words that were not said, and speech that is not written.
A second pass gives the words that were passed over their likeliest place all the same.
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.search.scorers import AsgEmissions, Emissions, FramePath, Token
from sonant.utils.errors import SonantError

Arc = tuple[int, float]
"""The state that it comes from, and its score."""
Band = tuple[NDArray[np.int64], NDArray[np.int64]]
"""For each frame, the first state that it may be in, and one past the last. Neither ever falls."""

NON_EMITTING = -1
"""The class of a state that is passed through between two frames."""
MAX_CELLS = 2_000_000_000
"""Frames times the states that each may be in. A cell takes a byte."""


class _GraphArrays(NamedTuple):
    classes: NDArray[np.int32]
    arcs: NDArray[np.int32]  # Where each state's incoming arcs begin.
    sources: NDArray[np.int32]
    weights: NDArray[np.float32]


class AlignmentGraph:
    """Paths start in the first state, and end in the last."""

    def __init__(self, transitions: NDArray[np.float32] | None = None) -> None:
        """`transitions[to, from]` adds to every arc between two classes."""
        self._transitions = transitions
        self.classes: list[int] = []
        self._starts = [0]
        self._arcs: list[Arc] = []

    def __len__(self) -> int:
        return len(self.classes)

    def add_state(self, heard_as: int, arcs: Iterable[Arc], stay: float | None = 0.0) -> int:
        """Add a state with up to 256 incoming arcs. `stay` scores each of its further frames."""
        self._arcs += arcs
        if heard_as != NON_EMITTING and stay is not None:
            self._arcs.append((len(self), stay))
        self.classes.append(heard_as)
        self._starts.append(len(self._arcs))
        return len(self) - 1

    def best_path(
        self, frames: NDArray[np.float32], band: Band | None = None
    ) -> tuple[float, NDArray[np.int64]]:
        """Its score, which is -inf if there is none, and each frame's state."""
        from sonant.kernels.alignment import viterbi  # Importing numba takes a while.

        low, high = band or (np.zeros(len(frames), np.int64), np.full(len(frames), len(self)))
        rows, path = np.append(0, (high - low).cumsum()), np.zeros(len(frames), np.int64)
        if rows[-1] > MAX_CELLS:
            raise SonantError(
                "Too much of this text and recording are unlike each other to be aligned at once. "
                "Check that they belong together and suit the model, or align them in parts."
            )
        sources, weights = np.array(self._arcs).T
        numbers = (np.array(one, np.int32) for one in (self.classes, self._starts, sources))
        if self._transitions is not None:
            classes = np.array(self.classes)
            to, start = classes.repeat(np.diff(self._starts)), classes[sources.astype(int)]
            weights = weights + self._transitions[to, start] * (
                np.minimum(to, start) != NON_EMITTING
            )
        graph = _GraphArrays._make([*numbers, weights.astype(np.float32)])
        came_by, columns = np.empty(rows[-1], np.uint8), np.full((2, len(self)), -np.inf)
        return viterbi(np.ascontiguousarray(frames), graph, low, rows, came_by, columns, path), path


Ints = NDArray[np.int64]

_MAX_NGRAM = 64
_PAIRS_PER_TOKEN = 2


def find_anchors(heard: Ints, written: Ints) -> tuple[Ints, Ints]:
    """Places in each, both rising, where the same run of tokens begins.

    Runs are as short as they can be without matching everywhere by chance, so that a weak
    model still gets some right. The longest rising chain of matches is then the true one.
    """
    tokens = np.concatenate([heard, written])
    runs, base = tokens, int(tokens.max(initial=0)) + 1
    for length in range(1, _MAX_NGRAM + 1):
        ours, theirs = runs[: len(heard)], runs[len(heard) :]
        order = theirs.argsort(kind="stable")
        first, last = (theirs[order].searchsorted(ours, side) for side in ("left", "right"))
        if (last - first).sum() <= _PAIRS_PER_TOKEN * len(tokens) or length == _MAX_NGRAM:
            break
        runs = np.unique(runs * base + np.roll(tokens, -length), return_inverse=True)[1]
    counts = np.where(last - first <= _MAX_NGRAM, last - first, 0)
    places = np.repeat(np.arange(len(heard)), counts)
    # One place's matches are listed falling, so that a rising chain takes at most one of them.
    matches = order[np.repeat(last - 1 + counts.cumsum() - counts, counts) - np.arange(len(places))]
    chain = _longest_increasing(matches.tolist())
    return places[chain], matches[chain]


def _longest_increasing(values: list[int]) -> list[int]:
    """The places of a longest strictly rising subsequence."""
    lowest_ends: list[int] = []
    lengths = []
    for value in values:
        lengths.append(length := bisect.bisect_left(lowest_ends, value))
        lowest_ends[length : length + 1] = [value]
    chain: list[int] = []
    for place in reversed(range(len(values))):
        if lengths[place] == len(lowest_ends) - 1 - len(chain):
            chain.append(place)
    return chain[::-1]


Spellings = Sequence[Sequence[int]]
"""The ways to say one word, the usual one first. There are none if the units cannot spell it."""

# Costs, against the log-probability that a path loses to the best of all.
_MISMATCH_COST, _INSERTION_COST, _DELETION_COST = 7.0, 1.5, 1.5
_PAUSE_IN_WORD_COST = 0.02  # For each frame. It keeps a token that was not heard beside its word.
_MIN_MATCH_TOKENS = 10  # Between two mismatches, fewer may have matched by chance.
_MARGIN_FRAMES, _MARGIN_WORDS = 150, 8  # How far from its anchors the path may go.
_MAX_UNBANDED_CELLS = 50_000_000
_MIN_LOG_PROB = -1e4
_MAX_SPELLINGS = 15


class WordAlignment(NamedTuple):
    tokens: list[list[Token]]
    """For each word. There are none if there is no room for it, or no way to spell it."""
    is_matched: list[bool]
    mismatches: list[tuple[int, int]]
    """The frames where speech and text differ. Words that were not said take none."""


class _WordGraph(NamedTuple):
    graph: AlignmentGraph
    pauses: NDArray[np.int64]
    """The state before each word, and then that after the last. A word's states follow it."""


class CtcAligner:
    """For CTC. Two classes are added to its own: a pause, and speech that is not written."""

    def __init__(self, emissions: Emissions, gap: int | None) -> None:
        """`gap` is the unit that parts words, if there is one."""
        self._emissions, self._space_id = (
            replace(emissions, frames=np.fmax(emissions.frames, _MIN_LOG_PROB)),
            gap,
        )
        frames, best = self._emissions.frames, self._emissions.best_path()
        self._pause, self._garbage = frames.shape[1], frames.shape[1] + 1
        self._greedy_tokens = [
            token for token in self._emissions.path_to_tokens(best) if token.id != gap
        ]
        self._is_speech, stray = np.zeros(len(frames), bool), np.zeros(len(frames), np.float32)
        for token in self._greedy_tokens:
            self._is_speech[token.start : token.end], stray[token.start] = True, -_INSERTION_COST
        regrets = frames - self._path_scores(best)[:, None]
        self._frames = np.column_stack(
            [regrets, regrets[:, self._silence_classes()].max(axis=1), stray]
        )

    def _path_scores(self, path: FramePath) -> NDArray[np.float32]:
        """What each frame adds to the score of a path."""
        return self._emissions.frames[np.arange(len(path)), path]

    def _silence_classes(self) -> list[int]:
        """The classes that a pause can be."""
        return [self._pause - 1, *([] if self._space_id is None else [self._space_id])]

    def _new_graph(self) -> AlignmentGraph:
        return AlignmentGraph()

    def _add_word(self, graph: AlignmentGraph, spelling: Sequence[int], arcs: list[Arc]) -> int:
        """Returns its last state."""
        state = graph.add_state(spelling[0], arcs)
        for last, token in itertools.pairwise(spelling):
            blank = graph.add_state(
                self._pause - 1, [(state, -_PAUSE_IN_WORD_COST)], -_PAUSE_IN_WORD_COST
            )
            state = graph.add_state(token, [(blank, 0.0), *[(state, 0.0)] * (token != last)])
        return state

    def align(self, words: Sequence[Spellings]) -> WordAlignment:
        words = [spellings[:_MAX_SPELLINGS] for spellings in words]
        layout = self._build_graph(words, may_skip=True)
        _, path = layout.graph.best_path(self._frames, self._band(words, layout))
        tokens = self._word_tokens(layout, path, 0)
        is_stray = np.array(layout.graph.classes)[path] == self._garbage
        is_matched, mismatches = self._find_mismatches(tokens, is_stray & self._is_speech)
        for is_missing, group in itertools.groupby(range(len(words)), lambda at: not tokens[at]):
            if is_missing:
                run = list(group)
                self._force_words(words, tokens, run[0], run[-1] + 1)
        return WordAlignment(tokens, is_matched, mismatches)

    def _build_graph(self, words: Sequence[Spellings], may_skip: bool) -> _WordGraph:
        """Before each word is a pause, from which the path may go astray and come back."""
        graph, pauses = self._new_graph(), []
        ends: list[Arc] = []  # Out of the word before,
        skip: list[Arc] = []  # and over it.
        for spellings in [*words, ()]:
            pause, stray, astray = range(len(graph), len(graph) + 3)
            pauses.append(graph.add_state(self._pause, [*ends, (astray, 0.0)]))
            graph.add_state(self._garbage, [(astray, 0.0)], stay=None)
            leaving = [(state, -_MISMATCH_COST) for state, _ in [(pause, 0.0), *ends]]
            graph.add_state(NON_EMITTING, [(stray, 0.0), *leaving, *skip])
            before, ends = ends, []
            for spelling in spellings:
                touching = [arc for arc in before if graph.classes[arc[0]] != spelling[0]]
                arcs = [(pause, 0.0), (astray, 0.0), *touching]
                ends.append((self._add_word(graph, spelling, arcs), 0.0))
            cost = _DELETION_COST * min(map(len, spellings), default=0)
            skip = [(astray, -cost)] if may_skip or not spellings else []
        graph.add_state(NON_EMITTING, [(pause, 0.0), (astray, 0.0), *before])
        return _WordGraph(graph, np.array(pauses))

    def _band(self, words: Sequence[Spellings], layout: _WordGraph) -> Band | None:
        if len(self._frames) * len(layout.graph) <= _MAX_UNBANDED_CELLS:
            return None
        heard = self._greedy_tokens
        written = [
            (token, number)
            for number, spellings in enumerate(words)
            for token in (spellings[0] if spellings else ())
            if token != self._space_id
        ]
        ids, owners = np.array(written, np.int64).reshape(-1, 2).T
        ours, theirs = find_anchors(np.array([token.id for token in heard], np.int64), ids)
        times = np.array([token.start for token in heard], np.int64)[ours]
        numbers = np.concatenate([[0], owners[theirs], [len(words)]])
        frames = np.arange(len(self._frames))
        first = numbers[times.searchsorted(frames - _MARGIN_FRAMES)] - _MARGIN_WORDS
        last = numbers[times.searchsorted(frames + _MARGIN_FRAMES) + 1] + _MARGIN_WORDS
        bounds = np.append(layout.pauses, len(layout.graph))
        return bounds[first.clip(min=0)], bounds[last.clip(max=len(words)) + 1]

    def _word_tokens(
        self, layout: _WordGraph, path: NDArray[np.int64], origin: int
    ) -> list[list[Token]]:
        """Each word's, for a path that starts at the frame `origin`."""
        classes = np.array(layout.graph.classes)[path]
        owners = np.where(classes < self._pause, layout.pauses.searchsorted(path, "right") - 1, -1)
        edges = np.flatnonzero(np.diff(owners, prepend=-1, append=-1)).tolist()
        tokens: list[list[Token]] = [[] for _ in layout.pauses[1:]]
        for start, end in itertools.pairwise(edges):
            if owners[start] >= 0:
                own = self._emissions.path_to_tokens(classes[start:end], origin + start)
                tokens[owners[start]] = [token for token in own if token.id != self._space_id]
        return tokens

    def _find_mismatches(
        self, tokens: list[list[Token]], is_unwritten: NDArray[np.bool_]
    ) -> tuple[list[bool], list[tuple[int, int]]]:
        is_matched = list(map(bool, tokens))
        mismatches: list[tuple[int, int]] = []
        found, since = [at for at, own in enumerate(tokens) if own], 0
        for left, right in itertools.pairwise([-1, *found, len(tokens)]):
            start = tokens[left][-1].end if left >= 0 else 0
            end = tokens[right][0].start if right < len(tokens) else len(is_unwritten)
            unwritten = (start + np.flatnonzero(is_unwritten[start:end])).tolist()
            if not unwritten and right == left + 1:
                continue
            start, end = (
                (unwritten[0], unwritten[-1] + 1) if unwritten else [(start + end) // 2] * 2
            )
            if mismatches and sum(map(len, tokens[since : left + 1])) < _MIN_MATCH_TOKENS:
                is_matched[since : left + 1] = [False] * (left + 1 - since)
                start = mismatches.pop()[0]
            mismatches.append((start, end))
            since = right
        return is_matched, mismatches

    def _force_words(
        self, words: Sequence[Spellings], tokens: list[list[Token]], first: int, last: int
    ) -> None:
        """Fit words in between their neighbours, which may make room for one or two."""
        for reach in range(2 if last - first <= 2 else 1):
            low, high = max(first - reach, 0), min(last + reach, len(words))
            earlier = (tokens[at][-1].end for at in reversed(range(low)) if tokens[at])
            later = (tokens[at][0].start for at in range(high, len(words)) if tokens[at])
            start, end = next(earlier, 0), next(later, len(self._frames))
            layout = self._build_graph(words[low:high], may_skip=False)
            if 0 < (end - start) * len(layout.graph) <= _MAX_UNBANDED_CELLS:
                score, path = layout.graph.best_path(self._frames[start:end])
                if score > -np.inf:
                    tokens[low:high] = self._word_tokens(layout, path, start)
                    return


class AsgAligner(CtcAligner):
    def __init__(self, emissions: AsgEmissions) -> None:
        self._labels, self._transitions = emissions.labels, emissions.moves
        super().__init__(emissions, emissions.labels.silence)
        silent, size = self._silence_classes(), len(self._transitions)
        self._transitions = np.pad(self._transitions, (0, 2))  # A pause moves as silence does.
        self._transitions[size], self._transitions[:, size] = (
            self._transitions[silent[0]],
            self._transitions[:, silent[-1]],
        )
        self._transitions[size, size] = self._transitions[silent, silent].max()

    def _path_scores(self, path: FramePath) -> NDArray[np.float32]:
        return super()._path_scores(path) + np.pad(self._transitions[path[1:], path[:-1]], (1, 0))

    def _silence_classes(self) -> list[int]:
        return list(self._labels.layout.chain(np.array([self._space_id])))

    def _new_graph(self) -> AlignmentGraph:
        return AlignmentGraph(self._transitions)

    def _add_word(self, graph: AlignmentGraph, spelling: Sequence[int], arcs: list[Arc]) -> int:
        for state in self._labels.layout.chain(self._labels.pack(spelling)[0]).tolist():
            arcs = [(graph.add_state(state, arcs), 0.0)]
        return arcs[0][0]


def build_aligner(emissions: Emissions, gap: int | None) -> CtcAligner:
    return (
        AsgAligner(emissions) if isinstance(emissions, AsgEmissions) else CtcAligner(emissions, gap)
    )


def align_tokens(emissions: Emissions, ids: Sequence[int]) -> list[Token] | None:
    """CTC's best path for exactly these tokens, if they fit."""
    graph, blank = AlignmentGraph(), emissions.frames.shape[1] - 1
    arcs: list[Arc] = [(graph.add_state(blank, []), 0.0)]
    for token in ids:
        state = graph.add_state(token, [arc for arc in arcs if graph.classes[arc[0]] != token])
        arcs = [(state, 0.0), (graph.add_state(blank, [(state, 0.0)]), 0.0)]
    graph.add_state(NON_EMITTING, arcs)
    score, path = graph.best_path(np.fmax(emissions.frames, _MIN_LOG_PROB))
    return emissions.path_to_tokens(np.array(graph.classes)[path]) if score > -np.inf else None
