"""The states that ASG's labels are made of, and the moves between them.

Scores for every frame, and how a path through them is read as tokens.

How units become ASG's labels and states, and how a path of states is read back.

The scorer of a head, or a language model, that predicts each token from those before it.

The scorer of a transducer, whose frames depend on what was written before them.

What a search is given, and what it finds.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from sonant.utils.errors import SonantError

IntArray = NDArray[np.int64]


@dataclass(frozen=True)
class AsgStates:
    """State `part · labels + label`. A label's garbage is its second part."""

    labels: int
    garbage: bool = False
    states: int = 1

    def __post_init__(self) -> None:
        if self.labels < 1 or self.states < 1:
            raise ValueError("there must be at least one label, and one state to each.")
        if self.garbage and self.states > 1:
            raise ValueError("a label has either garbage or several states. Drop one.")

    @property
    def parts_per_label(self) -> int:
        return 2 if self.garbage else self.states

    @property
    def num_outputs(self) -> int:
        """How many scores the network gives for a frame."""
        return self.labels * self.states + self.garbage

    @cached_property
    def _part_and_label(self) -> tuple[IntArray, IntArray]:
        return np.divmod(np.arange(self.parts_per_label * self.labels), self.labels)

    @property
    def output_index(self) -> IntArray:
        """For each state, the output that it emits. All garbage shares the last."""
        return np.arange(self.parts_per_label * self.labels).clip(max=self.num_outputs - 1)

    @property
    def transition_index(self) -> IntArray:
        """For each state, its row and column of the transitions. Garbage has its label's."""
        return self._part_and_label[1] if self.garbage else self.output_index

    @property
    def is_initial(self) -> NDArray[np.bool_]:
        return self._part_and_label[0] == 0

    @property
    def is_final(self) -> NDArray[np.bool_]:
        return (self._part_and_label[0] == self.parts_per_label - 1) | self.garbage

    @property
    def allowed_transitions(self) -> NDArray[np.bool_]:  # (to, from)
        part, label = self._part_and_label
        is_same, rise = label[:, None] == label, part[:, None] - part
        goes_on = (
            (part[:, None] == 0) & (part == self.parts_per_label - 1) & (~is_same | self.garbage)
        )
        return (is_same & ((rise == 0) | (rise == 1))) | goes_on

    def chain(self, labels: IntArray) -> IntArray:
        """The states that a path goes through to spell these labels."""
        return (labels[:, None] + self.labels * np.arange(self.parts_per_label)).reshape(-1)


FramePath = NDArray[np.int64]
"""A class for each frame."""


class Token(NamedTuple):
    id: int
    start: int
    """Its first frame."""
    end: int
    """One past its last frame."""
    probability: float


class OutputMap(NamedTuple):
    """What a path writes as it enters each class."""

    vocab_size: int
    """The number of units, which is also the unit that stands for nothing."""
    token_ids: NDArray[np.int32]
    """The unit that the class belongs to, or -1 if it repeats that of the class before."""
    repeats: NDArray[np.int32]
    may_double: bool = False
    """Whether one stay in a class can be its unit twice."""

    def unpack(self, runs: Sequence[Token]) -> Iterator[tuple[int, Token]]:
        """The tokens that runs of classes write, each after its run's place."""
        units, copies, last = self.token_ids.tolist(), self.repeats.tolist(), self.vocab_size
        for place, (entered, start, end, probability) in enumerate(runs):
            unit, count = (units[entered] if units[entered] >= 0 else last), copies[entered]
            last = unit if units[entered] >= 0 else self.vocab_size
            for copy in range(count if unit < self.vocab_size else 0):
                edges = (start + (end - start) * at // count for at in (copy, copy + 1))
                yield place, Token(unit, next(edges), next(edges), probability)


@dataclass(frozen=True)
class Emissions:
    """One utterance's log-probabilities under CTC."""

    frames: NDArray[np.float32]  # (T, V + 1), the blank last

    @property
    def transitions(self) -> NDArray[np.float32] | None:  # (to, from)
        """What a criterion may have in place of a blank."""
        return None

    @property
    def output_map(self) -> OutputMap:
        return ctc_output_map(self.frames.shape[1] - 1)

    def best_path(self) -> FramePath:
        return self.frames.argmax(axis=1)

    def path_to_tokens(self, path: FramePath, origin: int = 0) -> list[Token]:
        """For a path that starts at the frame `origin`."""
        blank = self.frames.shape[1] - 1
        return [run for run in self.merge_repeats(path, origin) if run.id != blank]

    def merge_repeats(self, path: FramePath, origin: int) -> list[Token]:
        """Each stay in one class, with its highest probability."""
        starts = np.flatnonzero(np.diff(path, prepend=-1))
        scores = self.frames[origin + np.arange(len(path)), path]
        peaks = np.exp(np.maximum.reduceat(scores, starts))
        columns = path[starts], origin + starts, origin + np.append(starts[1:], len(path)), peaks
        return list(map(Token, *(column.tolist() for column in columns)))


@cache
def ctc_output_map(size: int) -> OutputMap:
    units = np.arange(size + 1, dtype=np.int32)
    return OutputMap(size, units, (units < size).astype(np.int32))


@dataclass(frozen=True)
class FrameScores:
    """The scorer of a head whose frames do not depend on what was written before them."""

    emissions: Sequence[Emissions]

    def best_path(self) -> list[list[Token]]:
        return [one.path_to_tokens(one.best_path()) for one in self.emissions]


@dataclass(frozen=True)
class AsgLabels:
    """The units, then a gap if they have none of their own, then the replabels."""

    vocab_size: int
    silence: int | None = None
    """The label for silence. It is `units` if it is not one of them."""
    replabels: int = 0
    garbage: bool = False
    states: int = 1

    @property
    def _num_plain(self) -> int:
        return self.vocab_size + (self.silence == self.vocab_size)

    @cached_property
    def layout(self) -> AsgStates:
        return AsgStates(self._num_plain + self.replabels, self.garbage, self.states)

    def pack(self, ids: Sequence[int]) -> tuple[IntArray, IntArray]:
        """Labels with no two alike in a row, and for each, the place in `ids` where it begins."""
        labels, places, place = [], [], 0
        for unit, run in itertools.groupby(ids):
            count = len(list(run))
            is_merged = not self.replabels or unit == self.silence
            for start in range(0, 1 if is_merged else count, self.replabels + 1):
                copies = 0 if is_merged else min(count - start - 1, self.replabels)
                labels += [unit, self._num_plain + copies - 1][: 1 + bool(copies)]
                places += [place + start, place + start + 1][: 1 + bool(copies)]
            place += count
        return np.array(labels, np.int64), np.array(places, np.int64)

    @cached_property
    def output_map(self) -> OutputMap:
        ordinary, parts = self._num_plain, self.layout.parts_per_label
        units = np.append(np.arange(ordinary), [-1] * self.replabels)
        copies = np.append(np.ones(ordinary), np.arange(1, self.replabels + 1))
        silent = np.zeros((parts - 1) * len(copies))
        return OutputMap(
            self.vocab_size,
            np.tile(units, parts).astype(np.int32),
            np.append(copies, silent).astype(np.int32),
            may_double=not self.replabels,
        )


@dataclass(frozen=True)
class AsgEmissions(Emissions):
    """Its classes are the states of `labels`."""

    moves: NDArray[np.float32]  # (to, from)
    labels: AsgLabels

    @property
    def transitions(self) -> NDArray[np.float32]:
        return self.moves

    @property
    def output_map(self) -> OutputMap:
        return self.labels.output_map

    def best_path(self) -> IntArray:
        from sonant.kernels.losses.loops import asg_viterbi  # Importing numba takes a while.

        if not len(self.frames):
            return np.zeros(0, np.int64)
        return asg_viterbi(np.ascontiguousarray(self.frames), self.moves)

    def path_to_tokens(self, path: IntArray, origin: int = 0) -> list[Token]:
        """A label's token lasts through all of its states but its garbage."""
        runs, labels = [], self.labels
        for run in self.merge_repeats(path, origin):
            if run.id < labels.layout.labels:
                runs.append(run)
            elif runs and not labels.garbage:
                runs[-1] = runs[-1]._replace(end=run.end)
        return [token for _, token in self.output_map.unpack(runs)]


FloatArray = NDArray[np.float64]
TokenIds = Sequence[int] | NDArray[np.int32]

MAX_TOKENS_PER_SECOND = 1000.0
"""Tokens a second."""
IMPOSSIBLE_SCORE = -1e6
"""In place of a score of -inf, so that a path with no other way can still take this one."""
_EXTRA_TOKENS = 10


class StepScores(NamedTuple):
    log_probs: NDArray[np.float32]  # (B, K, V + 1), the end last
    peaks: IntArray  # (B, K, 1), the frame that was listened to most


StepFn = Callable[[IntArray, IntArray, IntArray], StepScores]
"""Takes which of the last call's utterances go on (B,), and for each of their K new hypotheses,
which of that utterance's last ones it extends (B, K) and by what token (B, K). At first each
utterance has one hypothesis, and the token to give it is the end."""


class SequenceScorer:
    def __init__(
        self, size: int, is_backward: bool, frames: IntArray, frame_seconds: float, max_rate: float
    ) -> None:
        """`size` is the number of units, and so the token that is the end."""
        self.eos_id, self.is_backward, self.lengths = size, is_backward, frames
        self.seconds, self._max_rate = frames * frame_seconds, max_rate

    def make_step_fn(self) -> StepFn:
        raise NotImplementedError

    def score(self, candidates: Sequence[Sequence[TokenIds]]) -> list[NDArray[np.float32]]:
        """The log-probability of each of each utterance's sequences, given in reading order."""
        raise NotImplementedError

    def max_lengths(self, max_rate: float | None = None) -> IntArray:
        rate = self._max_rate if max_rate is None else max_rate
        return (rate * self.seconds).astype(np.int64) + _EXTRA_TOKENS

    def best_path(self) -> list[list[Token]]:
        from sonant.kernels.beam_search import (
            count_looping_tokens,  # Importing numba takes a while.
        )

        step, longest = self.make_step_fn(), self.max_lengths()
        trails = np.zeros((len(longest), longest.max() + 1, 3))  # Token, peak and probability.
        going = owners = np.arange(len(longest))
        tokens, found = np.full((len(going), 1), self.eos_id), {}
        for at in range(longest.max() + 1):
            log_probs, peaks = step(going, np.zeros_like(tokens), tokens)
            tokens = log_probs.argmax(axis=2)
            trails[owners, at] = np.hstack([tokens, peaks[:, 0], np.exp(log_probs.max(axis=2))])
            for row, token in zip(owners.tolist(), tokens[:, 0].tolist(), strict=True):
                surplus = count_looping_tokens(trails[row], at)
                if token == self.eos_id or at == longest[row] or surplus:
                    found[row] = self.trace_to_tokens(row, trails[row, : at - surplus])
            if not len(going := np.flatnonzero([row not in found for row in owners.tolist()])):
                break
            owners, tokens = owners[going], tokens[going]
        return [found[row] for row in range(len(longest))]

    def trace_to_tokens(self, row: int, trail: NDArray[np.float64]) -> list[Token]:
        """Tokens in reading order, from rows of token, peak and probability as written."""
        return tokens_from_attention(
            trail[::-1] if self.is_backward else trail, int(self.lengths[row])
        )


def tokens_from_attention(trail: NDArray[np.float64], frames: int) -> list[Token]:
    """Sorting the peaks puts the tokens in order, and a stray peak moves each by only one place."""
    starts = np.sort(trail[:, 1]).astype(int).clip(max=frames - 1)
    columns = trail[:, 0].astype(int), starts, starts + 1, trail[:, 2]
    return list(map(Token, *(column.tolist() for column in columns)))


def add_weighted_scores(
    scores: list[FloatArray],
    candidates: Sequence[Sequence[TokenIds]],
    judges: Sequence[tuple[float, SequenceScorer]],
) -> list[FloatArray]:
    """Each utterance's scores for its candidates, plus each judge's weighted ones."""
    for weight, judge in judges:
        if weight:
            scores = [a + weight * b for a, b in zip(scores, judge.score(candidates), strict=True)]
    return scores


PredictorState = tuple[NDArray[Any], ...]
"""A predictor's state for N hypotheses. The first part is its prediction."""


class Predictor(Protocol):
    def start(self, count: int) -> PredictorState: ...

    def advance(self, rows: PredictorState, tokens: IntArray) -> PredictorState: ...


class NeuralLm(Protocol):
    """In the units of the head that it helps."""

    @property
    def is_backward(self) -> bool: ...

    def batch_scorer(self, count: int) -> SequenceScorer: ...

    def predictor(self) -> Predictor | None:
        """Of log-probabilities, if it reads forwards and its state does not grow."""


MAX_TOKENS_PER_FRAME = 4
"""In one frame. It is what training allows, with the usual band."""
_FRAMES_PER_STEP = 8


class TransducerScorer:
    def __init__(self, size: int, frames: IntArray, predictor: Predictor) -> None:
        """`size` is the number of units, and so the class that is the blank."""
        self.blank, self.lengths, self.predictor = size, frames, predictor

    def log_probs(
        self,
        owners: IntArray,  # (N,) the utterances
        frames: IntArray,  # (N, W) some frames of each
        predicted: NDArray[np.float32],  # (N, D) from the predictor
    ) -> NDArray[np.float32]:  # (N, W, V + 1)
        raise NotImplementedError

    def best_path(self, rows: PredictorState = ()) -> list[list[Token]]:
        """Each utterance goes at its own pace, and passes over several blanks in a step. If the
        predictor's `rows` are given, it goes on from those, and changes them."""
        count, ahead = len(self.lengths), np.arange(_FRAMES_PER_STEP)
        rows, found = rows or self.predictor.start(count), [list[Token]() for _ in range(count)]
        times, written = np.zeros((2, count), np.int64)  # The latter, in the frame that it is at.
        while len(owners := np.flatnonzero(times < self.lengths)):
            frames, last = times[owners, None] + ahead, self.lengths[owners, None] - 1
            log_probs = self.log_probs(owners, np.minimum(frames, last), rows[0][owners])
            is_token = (log_probs.argmax(axis=2) != self.blank) & (frames <= last)
            is_token[:, 0] &= written[owners] < MAX_TOKENS_PER_FRAME
            writes = is_token.any(axis=1)
            waits = np.where(writes, is_token.argmax(axis=1), _FRAMES_PER_STEP)
            times[owners] += waits
            written[owners] = np.where(waits, 0, written[owners]) + writes
            if len(writers := owners[writes]):
                chosen = log_probs[writes, waits[writes]]
                tokens, sureness = chosen.argmax(axis=1), np.exp(chosen.max(axis=1))
                columns = writers, tokens, times[writers], sureness
                for row, token, at, sure in zip(*(one.tolist() for one in columns), strict=True):
                    found[row].append(Token(token, at, at + 1, sure))
                moved = self.predictor.advance(tuple(part[writers] for part in rows), tokens)
                for part, new in zip(rows, moved, strict=True):
                    part[writers] = new
        return found


class Scorer(Protocol):
    """One head's view of a batch."""

    def best_path(self) -> list[list[Token]]:
        """For each utterance, the tokens got by taking the likeliest step every time."""


SearchRole = Literal["ctc", "forward", "backward", "transducer", "other"]
"""The part that a head can play in a search."""


@dataclass(frozen=True)
class ScorerSet:
    """The scorers of the heads that write the same units. The lead is the one asked for."""

    main: Scorer
    ctc: FrameScores | None = None
    forward: SequenceScorer | None = None
    backward: SequenceScorer | None = None

    @classmethod
    def wrap(cls, scorer: Scorer) -> "ScorerSet":
        if isinstance(scorer, SequenceScorer):
            return cls(scorer, None, *((None, scorer) if scorer.is_backward else (scorer, None)))
        return scorer if isinstance(scorer, ScorerSet) else cls(scorer)

    @property
    def decoders(self) -> list[SequenceScorer]:
        """The lead first, if it is one."""
        both = filter(None, (self.forward, self.backward))
        return sorted(both, key=lambda one: one is not self.main)

    def best_path(self) -> list[list[Token]]:
        return self.main.best_path()


def get_emissions(scorer: Scorer) -> Sequence[Emissions]:
    if isinstance(scorer, ScorerSet):
        scorer = scorer.ctc or scorer.main
    if not isinstance(scorer, FrameScores):
        raise SonantError("This head gives no scores by frame. Use a CTC or ASG head.")
    return scorer.emissions
