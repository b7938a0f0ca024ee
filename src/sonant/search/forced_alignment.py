"""Forced alignment of CTC or ASG emissions with a text that may be long, and wrong in places.

A Viterbi pass over a graph of the text may skip words that were not spoken, and speech that is not
in the text. A second pass then forces each skipped word into its most likely position. For a long
recording, runs of tokens that greedy decoding shares with the text serve as anchors, and the search
keeps to a band around them.
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.search.scorers import AsgEmissions, Emissions, FramePath, IntArray, Token
from sonant.utils.errors import SonantError

Arc = tuple[int, float]
"""An incoming arc: its source state and its score."""
Band = tuple[IntArray, IntArray]
"""For each frame, the first state that it may be in, and one past the last. Neither decreases."""
Spellings = Sequence[Sequence[int]]
"""The token sequences of one word, the usual one first. It has none if it cannot be spelled."""

NON_EMITTING = -1
"""The class of a state that a path passes through between two frames."""
MAX_CELLS = 2_000_000_000
"""The limit on frames times the states that each may be in. A cell takes a byte."""
_MAX_UNBANDED_CELLS = 50_000_000  # A larger search keeps to a band.
_MARGIN_FRAMES, _MARGIN_WORDS = 150, 8  # How far the band reaches from the anchors.
_MAX_NGRAM = 64  # The longest anchor, in tokens, and the most matches that one may have.
_PAIRS_PER_TOKEN = 2  # Anchors grow longer until there are at most this many matches per token.
# These costs are weighed against the log-probability that a path loses to the greedy path. The
# first is paid once for each mismatch, and the others for each token in it.
_MISMATCH_COST, _INSERTION_COST, _DELETION_COST = 7.0, 1.5, 1.5
_PAUSE_IN_WORD_COST = 0.02  # For each frame. It keeps an unrecognised token next to its word.
_MIN_MATCH_TOKENS = 10  # Fewer tokens between two mismatches may have matched by chance.
_MIN_LOG_PROB = -1e4
_MAX_SPELLINGS = 15  # So that the arcs between two words fit in a state's 256.


class _GraphArrays(NamedTuple):
    """An `AlignmentGraph` as the compiled Viterbi search reads it."""

    classes: NDArray[np.int32]  # The output class of each state.
    arcs: NDArray[np.int32]  # The index of each state's first incoming arc.
    sources: NDArray[np.int32]  # The source state of each arc.
    weights: NDArray[np.float32]  # The score of each arc.


class AlignmentGraph:
    """An HMM-like graph of states. Paths start in the first state, and end in the last."""

    def __init__(self, transitions: NDArray[np.float32] | None = None) -> None:
        """`transitions[to, from]` is added to every arc between two output classes."""
        self._transitions = transitions
        self.classes: list[int] = []
        self._starts = [0]
        self._arcs: list[Arc] = []

    def __len__(self) -> int:
        return len(self.classes)

    def add_state(self, class_id: int, arcs: Iterable[Arc], self_loop: float | None = 0.0) -> int:
        """Add a state with up to 256 incoming arcs, and return its number.

        `self_loop` is the score of staying for another frame, or `None` to forbid that.
        """
        self._arcs += arcs
        if class_id != NON_EMITTING and self_loop is not None:
            self._arcs.append((len(self), self_loop))
        self.classes.append(class_id)
        self._starts.append(len(self._arcs))
        return len(self) - 1

    def best_path(
        self, frames: NDArray[np.float32], band: Band | None = None
    ) -> tuple[float, IntArray]:
        """Return the Viterbi path's score (-inf if there is none), and its state in each frame."""
        from sonant.kernels.alignment import viterbi  # numba is slow to import.

        low, high = band or (np.zeros(len(frames), np.int64), np.full(len(frames), len(self)))
        offsets = np.append(0, (high - low).cumsum())  # Of each frame's cells.
        if offsets[-1] > MAX_CELLS:
            raise SonantError(
                "Too much of this text and recording are unlike each other to be aligned at once. "
                "Check that they belong together and suit the model, or align them in parts."
            )
        classes, starts = np.array(self.classes, np.int32), np.array(self._starts, np.int32)
        sources, weights = np.array(self._arcs).T
        sources = sources.astype(np.int32)
        if self._transitions is not None:
            to_class, from_class = classes.repeat(np.diff(starts)), classes[sources]
            both_emit = np.minimum(to_class, from_class) != NON_EMITTING
            weights = weights + self._transitions[to_class, from_class] * both_emit
        graph = _GraphArrays(classes, starts, sources, weights.astype(np.float32))
        backpointers, scores = np.empty(offsets[-1], np.uint8), np.full((2, len(self)), -np.inf)
        frames, path = np.ascontiguousarray(frames), np.zeros(len(frames), np.int64)
        return viterbi(frames, graph, low, offsets, backpointers, scores, path), path


def align_tokens(emissions: Emissions, ids: Sequence[int]) -> list[Token] | None:
    """Return CTC's best alignment of exactly these tokens, or `None` if they do not fit."""
    graph, blank = AlignmentGraph(), emissions.frames.shape[1] - 1
    arcs: list[Arc] = [(graph.add_state(blank, []), 0.0)]
    for token in ids:
        state = graph.add_state(token, [arc for arc in arcs if graph.classes[arc[0]] != token])
        arcs = [(state, 0.0), (graph.add_state(blank, [(state, 0.0)]), 0.0)]
    graph.add_state(NON_EMITTING, arcs)
    score, path = graph.best_path(np.fmax(emissions.frames, _MIN_LOG_PROB))
    return emissions.path_to_tokens(np.array(graph.classes)[path]) if score > -np.inf else None


class WordAlignment(NamedTuple):
    """The result of aligning a text with a recording."""

    tokens: list[list[Token]]
    """Each word's tokens. A word has none if there is no room for it or it cannot be spelled."""
    is_matched: list[bool]
    """Whether each word was found in the speech, as opposed to being forced into place."""
    mismatches: list[tuple[int, int]]
    """The frame ranges where speech and text differ. That of unspoken words is empty."""


class _WordGraph(NamedTuple):
    """The graph of a text, and where its words begin."""

    graph: AlignmentGraph
    pauses: IntArray
    """The pause state before each word, and the one after the last. A word's states follow it."""


class CtcAligner:
    """Aligns texts with one recording's CTC emissions.

    It adds two classes to the model's: a pause, and garbage for speech that is not in the text.
    """

    _transitions: NDArray[np.float32] | None = None  # CTC has no transition scores.

    def __init__(self, emissions: Emissions, space_id: int | None) -> None:
        """`space_id` is the word separator token, if there is one."""
        frames = np.fmax(emissions.frames, _MIN_LOG_PROB)
        self._emissions, self._space_id = replace(emissions, frames=frames), space_id
        self._pause, self._garbage = frames.shape[1], frames.shape[1] + 1
        greedy_path = self._emissions.best_path()
        greedy_tokens = self._emissions.path_to_tokens(greedy_path)
        self._greedy_tokens = [token for token in greedy_tokens if token.id != space_id]
        self._is_speech = np.zeros(len(frames), bool)
        garbage_scores = np.zeros(len(frames), np.float32)
        for token in self._greedy_tokens:
            self._is_speech[token.start : token.end] = True
            garbage_scores[token.start] = -_INSERTION_COST
        relative = frames - self._path_scores(greedy_path)[:, None]
        pause_scores = relative[:, self._silence_classes()].max(axis=1)
        self._frames = np.column_stack([relative, pause_scores, garbage_scores])

    def align(self, words: Sequence[Spellings]) -> WordAlignment:
        """Find the frames of each word, and the places where the speech differs from the text."""
        words = [spellings[:_MAX_SPELLINGS] for spellings in words]
        word_graph = self._build_graph(words, may_skip=True)
        _, path = word_graph.graph.best_path(self._frames, self._band(words, word_graph))
        tokens = self._word_tokens(word_graph, path, 0)
        is_garbage = np.array(word_graph.graph.classes)[path] == self._garbage
        is_matched, mismatches = self._find_mismatches(tokens, is_garbage & self._is_speech)
        for is_skipped, group in itertools.groupby(range(len(words)), lambda i: not tokens[i]):
            if is_skipped:
                run = list(group)
                self._force_words(words, tokens, run[0], run[-1] + 1)
        return WordAlignment(tokens, is_matched, mismatches)

    def _path_scores(self, path: FramePath) -> NDArray[np.float32]:
        """Return what each frame adds to the score of a path."""
        return self._emissions.frames[np.arange(len(path)), path]

    def _silence_classes(self) -> list[int]:
        """Return the model's classes that count as a pause: the blank, and the word separator."""
        blank = self._pause - 1
        return [blank] if self._space_id is None else [blank, self._space_id]

    def _add_word(self, graph: AlignmentGraph, spelling: Sequence[int], arcs: list[Arc]) -> int:
        """Add the states of one spelling, which `arcs` lead into, and return the last."""
        state = graph.add_state(spelling[0], arcs)
        for previous, token in itertools.pairwise(spelling):
            score = -_PAUSE_IN_WORD_COST
            arcs = [(graph.add_state(self._pause - 1, [(state, score)], self_loop=score), 0.0)]
            if token != previous:  # A repeated token needs the blank in between.
                arcs.append((state, 0.0))
            state = graph.add_state(token, arcs)
        return state

    def _build_graph(self, words: Sequence[Spellings], may_skip: bool) -> _WordGraph:
        """Build the graph of a text.

        Before each word are three states: a pause, a garbage state, and a non-emitting mismatch
        state. From the last, a path may loop through garbage, skip the word, or return to the text.
        """
        graph, pauses = AlignmentGraph(self._transitions), []
        word_ends: list[Arc] = []  # The arcs out of the previous word.
        skip: list[Arc] = []  # The arc over the previous word, if there is one.
        for spellings in [*words, ()]:
            pause, garbage, mismatch = range(len(graph), len(graph) + 3)
            pauses.append(graph.add_state(self._pause, [*word_ends, (mismatch, 0.0)]))
            graph.add_state(self._garbage, [(mismatch, 0.0)], self_loop=None)
            leaving = [(state, -_MISMATCH_COST) for state, _ in [(pause, 0.0), *word_ends]]
            graph.add_state(NON_EMITTING, [(garbage, 0.0), *leaving, *skip])
            previous_ends, word_ends = word_ends, []
            for spelling in spellings:
                direct = [arc for arc in previous_ends if graph.classes[arc[0]] != spelling[0]]
                arcs = [(pause, 0.0), (mismatch, 0.0), *direct]
                word_ends.append((self._add_word(graph, spelling, arcs), 0.0))
            cost = _DELETION_COST * min(map(len, spellings), default=0)
            skip = [(mismatch, -cost)] if may_skip or not spellings else []
        graph.add_state(NON_EMITTING, [(pause, 0.0), (mismatch, 0.0), *previous_ends])
        return _WordGraph(graph, np.array(pauses))

    def _band(self, words: Sequence[Spellings], word_graph: _WordGraph) -> Band | None:
        """Return the states near the anchors for each frame, unless a full search is cheap."""
        if len(self._frames) * len(word_graph.graph) <= _MAX_UNBANDED_CELLS:
            return None
        ref = [
            (token, i)
            for i, spellings in enumerate(words)
            for token in (spellings[0] if spellings else ())
            if token != self._space_id
        ]
        ref_ids, ref_words = np.array(ref, np.int64).reshape(-1, 2).T
        hyp_ids = np.array([token.id for token in self._greedy_tokens], np.int64)
        hyp_frames = np.array([token.start for token in self._greedy_tokens], np.int64)
        in_hyp, in_ref = find_anchors(hyp_ids, ref_ids)
        anchor_frames = hyp_frames[in_hyp]
        anchor_words = np.concatenate([[0], ref_words[in_ref], [len(words)]])
        frames = np.arange(len(self._frames))
        first = anchor_words[anchor_frames.searchsorted(frames - _MARGIN_FRAMES)] - _MARGIN_WORDS
        last = anchor_words[anchor_frames.searchsorted(frames + _MARGIN_FRAMES) + 1] + _MARGIN_WORDS
        bounds = np.append(word_graph.pauses, len(word_graph.graph))
        return bounds[first.clip(min=0)], bounds[last.clip(max=len(words)) + 1]

    def _word_tokens(
        self, word_graph: _WordGraph, path: IntArray, origin: int
    ) -> list[list[Token]]:
        """Return each word's tokens, for a path of states that starts at frame `origin`."""
        graph, pauses = word_graph
        classes = np.array(graph.classes)[path]
        frame_words = np.where(classes < self._pause, pauses.searchsorted(path, "right") - 1, -1)
        edges = np.flatnonzero(np.diff(frame_words, prepend=-1, append=-1)).tolist()
        word_tokens: list[list[Token]] = [[] for _ in pauses[1:]]
        for start, end in itertools.pairwise(edges):
            if (word := frame_words[start]) >= 0:
                tokens = self._emissions.path_to_tokens(classes[start:end], origin + start)
                word_tokens[word] = [token for token in tokens if token.id != self._space_id]
        return word_tokens

    def _find_mismatches(
        self, tokens: list[list[Token]], is_extra_speech: NDArray[np.bool_]
    ) -> tuple[list[bool], list[tuple[int, int]]]:
        """Return which words match, and the mismatches, merging any that lie close together."""
        is_matched = list(map(bool, tokens))
        aligned = [i for i, is_aligned in enumerate(is_matched) if is_aligned]
        mismatches: list[tuple[int, int]] = []
        since = 0  # The first word after the previous mismatch.
        for left, right in itertools.pairwise([-1, *aligned, len(tokens)]):
            start = tokens[left][-1].end if left >= 0 else 0
            end = tokens[right][0].start if right < len(tokens) else len(is_extra_speech)
            extra_frames = (start + np.flatnonzero(is_extra_speech[start:end])).tolist()
            if extra_frames:
                start, end = extra_frames[0], extra_frames[-1] + 1
            elif right > left + 1:  # Words were skipped.
                start = end = (start + end) // 2
            else:
                continue
            if mismatches and sum(map(len, tokens[since : left + 1])) < _MIN_MATCH_TOKENS:
                is_matched[since : left + 1] = [False] * (left + 1 - since)
                start = mismatches.pop()[0]
            mismatches.append((start, end))
            since = right
        return is_matched, mismatches

    def _force_words(
        self, words: Sequence[Spellings], tokens: list[list[Token]], first: int, stop: int
    ) -> None:
        """Align the skipped words `first:stop` between their neighbours, updating `tokens`.

        If just one or two words do not fit there, their neighbours are realigned to make room.
        """
        for margin in (0, 1) if stop - first <= 2 else (0,):
            low, high = max(first - margin, 0), min(stop + margin, len(words))
            earlier = (tokens[i][-1].end for i in reversed(range(low)) if tokens[i])
            later = (tokens[i][0].start for i in range(high, len(words)) if tokens[i])
            start, end = next(earlier, 0), next(later, len(self._frames))
            word_graph = self._build_graph(words[low:high], may_skip=False)
            if 0 < (end - start) * len(word_graph.graph) <= _MAX_UNBANDED_CELLS:
                score, path = word_graph.graph.best_path(self._frames[start:end])
                if score > -np.inf:
                    tokens[low:high] = self._word_tokens(word_graph, path, start)
                    return


class AsgAligner(CtcAligner):
    """Aligns texts with ASG emissions, which have transitions and a silence label but no blank."""

    _transitions: NDArray[np.float32]

    def __init__(self, emissions: AsgEmissions) -> None:
        self._labels, self._transitions = emissions.labels, emissions.transitions
        super().__init__(emissions, emissions.labels.silence)
        # A pause is entered like the first state of silence, and left like its last.
        silence, transitions = self._silence_classes(), np.pad(self._transitions, (0, 2))
        transitions[self._pause] = transitions[silence[0]]
        transitions[:, self._pause] = transitions[:, silence[-1]]
        transitions[self._pause, self._pause] = transitions[silence, silence].max()
        self._transitions = transitions

    def _path_scores(self, path: FramePath) -> NDArray[np.float32]:
        return super()._path_scores(path) + np.pad(self._transitions[path[1:], path[:-1]], (1, 0))

    def _silence_classes(self) -> list[int]:
        return list(self._labels.layout.chain(np.array([self._space_id])))

    def _add_word(self, graph: AlignmentGraph, spelling: Sequence[int], arcs: list[Arc]) -> int:
        for class_id in self._labels.layout.chain(self._labels.pack(spelling)[0]).tolist():
            arcs = [(graph.add_state(class_id, arcs), 0.0)]
        return arcs[0][0]


def build_aligner(emissions: Emissions, space_id: int | None) -> CtcAligner:
    """Return the aligner for these emissions. `space_id` is the word separator token, if any."""
    if isinstance(emissions, AsgEmissions):
        return AsgAligner(emissions)
    return CtcAligner(emissions, space_id)


def find_anchors(hyp: IntArray, ref: IntArray) -> tuple[IntArray, IntArray]:
    """Return increasing positions in `hyp` and in `ref` at which the same n-gram of tokens begins.

    The n-grams are as short as they can be without matching everywhere by chance, so that a weak
    model still gets some right. The longest increasing chain of matches is then the true one.
    """
    tokens = np.concatenate([hyp, ref])
    ngrams, base = tokens, int(tokens.max(initial=0)) + 1  # An id for the n-gram at each position.
    for n in range(1, _MAX_NGRAM + 1):
        hyp_ngrams, ref_ngrams = ngrams[: len(hyp)], ngrams[len(hyp) :]
        order = ref_ngrams.argsort(kind="stable")
        first = ref_ngrams[order].searchsorted(hyp_ngrams, "left")
        stop = ref_ngrams[order].searchsorted(hyp_ngrams, "right")
        if (stop - first).sum() <= _PAIRS_PER_TOKEN * len(tokens) or n == _MAX_NGRAM:
            break
        ngrams = np.unique(ngrams * base + np.roll(tokens, -n), return_inverse=True)[1]
    counts = np.where(stop - first <= _MAX_NGRAM, stop - first, 0)
    in_hyp = np.repeat(np.arange(len(hyp)), counts)
    # Each position's matches are listed in decreasing order, so a chain takes at most one of them.
    in_ref = order[np.repeat(stop - 1 + counts.cumsum() - counts, counts) - np.arange(len(in_hyp))]
    chain = _longest_increasing(in_ref.tolist())
    return in_hyp[chain], in_ref[chain]


def _longest_increasing(values: list[int]) -> list[int]:
    """Return the indices of a longest strictly increasing subsequence, by patience sorting."""
    lowest_ends: list[int] = []
    lengths = []
    for value in values:
        length = bisect.bisect_left(lowest_ends, value)
        lengths.append(length)
        lowest_ends[length : length + 1] = [value]
    chain: list[int] = []
    for i in reversed(range(len(values))):
        if lengths[i] == len(lowest_ends) - 1 - len(chain):
            chain.append(i)
    return chain[::-1]
