"""Forced alignment of a head's scores with a text that may be long, and wrong in places.

A first pass may go astray: pass over words that were not said, and speech that is not written.
A second pass gives the words that were passed over their likeliest place all the same.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.search.anchors import find_anchors
from sonant.search.asg import AsgEmissions
from sonant.search.emissions import Emissions, Path, Token
from sonant.search.graph import NO_FRAME, Arc, Band, Graph

Spellings = Sequence[Sequence[int]]
"""The ways to say one word, the usual one first. There are none if the units cannot spell it."""

# Costs, against the log-probability that a path loses to the best of all.
_GOING_ASTRAY, _STRAY_TOKEN, _SKIPPED_TOKEN = 7.0, 1.5, 1.5
_PAUSE_IN_WORD = 0.02  # For each frame. It keeps a token that was not heard beside its word.
_FEWEST_TOKENS = 10  # Between two mismatches, fewer may have matched by chance.
_MARGIN_FRAMES, _MARGIN_WORDS = 150, 8  # How far from its anchors the path may go.
_CELLS_WITHOUT_ANCHORS = 50_000_000
_LOWEST = -1e4
_MAX_SPELLINGS = 15


class Placed(NamedTuple):
    tokens: list[list[Token]]
    """For each word. There are none if there is no room for it, or no way to spell it."""
    is_matched: list[bool]
    mismatches: list[tuple[int, int]]
    """The frames where speech and text differ. Words that were not said take none."""


class _Layout(NamedTuple):
    graph: Graph
    pauses: NDArray[np.int64]
    """The state before each word, and then that after the last. A word's states follow it."""


class Aligner:
    """For CTC. Two classes are added to its own: a pause, and speech that is not written."""

    def __init__(self, emissions: Emissions, gap: int | None) -> None:
        """`gap` is the unit that parts words, if there is one."""
        self._emissions, self._gap = (
            replace(emissions, frames=np.fmax(emissions.frames, _LOWEST)),
            gap,
        )
        frames, best = self._emissions.frames, self._emissions.best_path()
        self._pause, self._stray = frames.shape[1], frames.shape[1] + 1
        self._heard = [token for token in self._emissions.tokens_along(best) if token.id != gap]
        self._is_speech, stray = np.zeros(len(frames), bool), np.zeros(len(frames), np.float32)
        for token in self._heard:
            self._is_speech[token.start : token.end], stray[token.start] = True, -_STRAY_TOKEN
        regrets = frames - self._gains(best)[:, None]
        self._frames = np.column_stack([regrets, regrets[:, self._silent()].max(axis=1), stray])

    def _gains(self, path: Path) -> NDArray[np.float32]:
        """What each frame adds to the score of a path."""
        return self._emissions.frames[np.arange(len(path)), path]

    def _silent(self) -> list[int]:
        """The classes that a pause can be."""
        return [self._pause - 1, *([] if self._gap is None else [self._gap])]

    def _graph(self) -> Graph:
        return Graph()

    def _add_word(self, graph: Graph, spelling: Sequence[int], arcs: list[Arc]) -> int:
        """Returns its last state."""
        state = graph.add(spelling[0], arcs)
        for last, token in itertools.pairwise(spelling):
            blank = graph.add(self._pause - 1, [(state, -_PAUSE_IN_WORD)], -_PAUSE_IN_WORD)
            state = graph.add(token, [(blank, 0.0), *[(state, 0.0)] * (token != last)])
        return state

    def place(self, words: Sequence[Spellings]) -> Placed:
        words = [spellings[:_MAX_SPELLINGS] for spellings in words]
        layout = self._lay_out(words, may_skip=True)
        _, path = layout.graph.best_path(self._frames, self._band(words, layout))
        tokens = self._tokens(layout, path, 0)
        is_stray = np.array(layout.graph.classes)[path] == self._stray
        is_matched, mismatches = self._judge(tokens, is_stray & self._is_speech)
        for is_missing, group in itertools.groupby(range(len(words)), lambda at: not tokens[at]):
            if is_missing:
                run = list(group)
                self._force(words, tokens, run[0], run[-1] + 1)
        return Placed(tokens, is_matched, mismatches)

    def _lay_out(self, words: Sequence[Spellings], may_skip: bool) -> _Layout:
        """Before each word is a pause, from which the path may go astray and come back."""
        graph, pauses = self._graph(), []
        ends: list[Arc] = []  # Out of the word before,
        skip: list[Arc] = []  # and over it.
        for spellings in [*words, ()]:
            pause, stray, astray = range(len(graph), len(graph) + 3)
            pauses.append(graph.add(self._pause, [*ends, (astray, 0.0)]))
            graph.add(self._stray, [(astray, 0.0)], stay=None)
            leaving = [(state, -_GOING_ASTRAY) for state, _ in [(pause, 0.0), *ends]]
            graph.add(NO_FRAME, [(stray, 0.0), *leaving, *skip])
            before, ends = ends, []
            for spelling in spellings:
                touching = [arc for arc in before if graph.classes[arc[0]] != spelling[0]]
                arcs = [(pause, 0.0), (astray, 0.0), *touching]
                ends.append((self._add_word(graph, spelling, arcs), 0.0))
            cost = _SKIPPED_TOKEN * min(map(len, spellings), default=0)
            skip = [(astray, -cost)] if may_skip or not spellings else []
        graph.add(NO_FRAME, [(pause, 0.0), (astray, 0.0), *before])
        return _Layout(graph, np.array(pauses))

    def _band(self, words: Sequence[Spellings], layout: _Layout) -> Band | None:
        if len(self._frames) * len(layout.graph) <= _CELLS_WITHOUT_ANCHORS:
            return None
        heard = self._heard
        written = [
            (token, number)
            for number, spellings in enumerate(words)
            for token in (spellings[0] if spellings else ())
            if token != self._gap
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

    def _tokens(self, layout: _Layout, path: NDArray[np.int64], origin: int) -> list[list[Token]]:
        """Each word's, for a path that starts at the frame `origin`."""
        classes = np.array(layout.graph.classes)[path]
        owners = np.where(classes < self._pause, layout.pauses.searchsorted(path, "right") - 1, -1)
        edges = np.flatnonzero(np.diff(owners, prepend=-1, append=-1)).tolist()
        tokens: list[list[Token]] = [[] for _ in layout.pauses[1:]]
        for start, end in itertools.pairwise(edges):
            if owners[start] >= 0:
                own = self._emissions.tokens_along(classes[start:end], origin + start)
                tokens[owners[start]] = [token for token in own if token.id != self._gap]
        return tokens

    def _judge(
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
            if mismatches and sum(map(len, tokens[since : left + 1])) < _FEWEST_TOKENS:
                is_matched[since : left + 1] = [False] * (left + 1 - since)
                start = mismatches.pop()[0]
            mismatches.append((start, end))
            since = right
        return is_matched, mismatches

    def _force(
        self, words: Sequence[Spellings], tokens: list[list[Token]], first: int, last: int
    ) -> None:
        """Fit words in between their neighbours, which may make room for one or two."""
        for reach in range(2 if last - first <= 2 else 1):
            low, high = max(first - reach, 0), min(last + reach, len(words))
            earlier = (tokens[at][-1].end for at in reversed(range(low)) if tokens[at])
            later = (tokens[at][0].start for at in range(high, len(words)) if tokens[at])
            start, end = next(earlier, 0), next(later, len(self._frames))
            layout = self._lay_out(words[low:high], may_skip=False)
            if 0 < (end - start) * len(layout.graph) <= _CELLS_WITHOUT_ANCHORS:
                score, path = layout.graph.best_path(self._frames[start:end])
                if score > -np.inf:
                    tokens[low:high] = self._tokens(layout, path, start)
                    return


class AsgAligner(Aligner):
    def __init__(self, emissions: AsgEmissions) -> None:
        self._labels, self._moves = emissions.labels, emissions.moves
        super().__init__(emissions, emissions.labels.gap)
        silent, size = self._silent(), len(self._moves)
        self._moves = np.pad(self._moves, (0, 2))  # A pause moves as silence does.
        self._moves[size], self._moves[:, size] = self._moves[silent[0]], self._moves[:, silent[-1]]
        self._moves[size, size] = self._moves[silent, silent].max()

    def _gains(self, path: Path) -> NDArray[np.float32]:
        return super()._gains(path) + np.pad(self._moves[path[1:], path[:-1]], (1, 0))

    def _silent(self) -> list[int]:
        return list(self._labels.layout.chain(np.array([self._gap])))

    def _graph(self) -> Graph:
        return Graph(self._moves)

    def _add_word(self, graph: Graph, spelling: Sequence[int], arcs: list[Arc]) -> int:
        for state in self._labels.layout.chain(self._labels.pack(spelling)[0]).tolist():
            arcs = [(graph.add(state, arcs), 0.0)]
        return arcs[0][0]


def aligner_for(emissions: Emissions, gap: int | None) -> Aligner:
    return AsgAligner(emissions) if isinstance(emissions, AsgEmissions) else Aligner(emissions, gap)


def align_tokens(emissions: Emissions, ids: Sequence[int]) -> list[Token] | None:
    """CTC's best path for exactly these tokens, if they fit."""
    graph, blank = Graph(), emissions.frames.shape[1] - 1
    arcs: list[Arc] = [(graph.add(blank, []), 0.0)]
    for token in ids:
        state = graph.add(token, [arc for arc in arcs if graph.classes[arc[0]] != token])
        arcs = [(state, 0.0), (graph.add(blank, [(state, 0.0)]), 0.0)]
    graph.add(NO_FRAME, arcs)
    score, path = graph.best_path(np.fmax(emissions.frames, _LOWEST))
    return emissions.tokens_along(np.array(graph.classes)[path]) if score > -np.inf else None
