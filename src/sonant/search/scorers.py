"""Scorers: the NumPy view of a head's outputs that a search works on, and greedy decoding.

There are three families:

- `FrameScores` holds the per-frame `Emissions` of a CTC or ASG head.
- `SequenceScorer` steps an attention decoder or a neural LM, one token at a time.
- `TransducerScorer` evaluates the joiner of a transducer (RNN-T).

In shapes, B is utterances, T frames, V the vocabulary size, and K or N hypotheses.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from sonant.utils.errors import SonantError

IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float64]
TokenIds = Sequence[int] | NDArray[np.int32]
FramePath = NDArray[np.int64]
"""One output class for each frame."""
PredictorState = tuple[NDArray[Any], ...]
"""A `Predictor`'s state for N hypotheses. The first array is its output."""
SearchRole = Literal["ctc", "crf", "forward", "backward", "transducer", "other"]
"""The part that a head plays in a search. `forward` and `backward` are attention decoders, and
`crf` comes with `ctc` if that head has scores from CTC-CRF too."""
SearchRoles = Collection[SearchRole]
"""The roles of all the heads that take part in one search."""

MAX_TOKENS_PER_SECOND = 1000.0
"""The highest output rate that a decoder may be allowed."""
MAX_TOKENS_PER_FRAME = 4
"""The most that a transducer emits in one frame. Training with the default band allows no more."""
IMPOSSIBLE_SCORE = -1e6
"""Stands in for -inf, so that a hypothesis with no other continuation can still take this one."""
_EXTRA_TOKENS = 10  # Added to a decoder's length limit, for very short utterances.
_FRAMES_PER_STEP = 8  # Greedy transducer decoding scores this many frames in each call.


class Token(NamedTuple):
    """A decoded token, with its position in output frames and its confidence."""

    id: int
    start: int
    """Its first frame."""
    end: int
    """One past its last frame."""
    probability: float


class Scorer(Protocol):
    """One head's scores for a batch of utterances."""

    def best_path(self) -> list[list[Token]]:
        """Decode each utterance greedily, by taking the most likely step every time."""


class OutputMap(NamedTuple):
    """Which tokens a path emits when it enters each output class."""

    vocab_size: int
    """The number of tokens. As an id, it means that nothing is emitted."""
    token_ids: NDArray[np.int32]
    """Each class's token, or -1 for a replabel, which repeats the previous class's token."""
    repeats: NDArray[np.int32]
    """How many copies of its token each class emits."""
    may_double: bool = False
    """Whether an unbroken run of one class may stand for its token twice."""

    def unpack(self, runs: Sequence[Token]) -> Iterator[tuple[int, Token]]:
        """Yield each token that the runs of classes emit, paired with the index of its run."""
        token_ids, repeats = self.token_ids.tolist(), self.repeats.tolist()
        previous_id = self.vocab_size
        for index, (class_id, start, end, probability) in enumerate(runs):
            is_replabel = token_ids[class_id] < 0
            token_id = previous_id if is_replabel else token_ids[class_id]
            previous_id = self.vocab_size if is_replabel else token_id
            count = repeats[class_id] if token_id < self.vocab_size else 0
            for i in range(count):  # The copies share the run's frames evenly.
                first, last = (start + (end - start) * j // count for j in (i, i + 1))
                yield index, Token(token_id, first, last, probability)


@cache
def ctc_output_map(vocab_size: int) -> OutputMap:
    """Return CTC's map, in which each class emits its own token and the last is the blank."""
    token_ids = np.arange(vocab_size + 1, dtype=np.int32)
    return OutputMap(vocab_size, token_ids, (token_ids < vocab_size).astype(np.int32))


@dataclass(frozen=True)
class Emissions:
    """One utterance's per-frame log-probabilities under CTC."""

    frames: NDArray[np.float32]  # (T, V + 1), the blank last
    lm_frames: NDArray[np.float32] | None = field(default=None, kw_only=True)
    """Scores of the same shape for a search that has an LM, if the head was trained by CTC-CRF."""

    def followed_by(self, later: Self) -> Self:
        """Return these frames and then those of a stream's next chunk."""
        lm_frames = None
        if self.lm_frames is not None and later.lm_frames is not None:
            lm_frames = np.concatenate([self.lm_frames, later.lm_frames])
        frames = np.concatenate([self.frames, later.frames])
        return replace(self, frames=frames, lm_frames=lm_frames)

    @property
    def transitions(self) -> NDArray[np.float32] | None:  # (to, from)
        """The scores of moving between classes, which ASG has in place of a blank."""
        return None

    @property
    def output_map(self) -> OutputMap:
        """Which tokens the classes emit."""
        return ctc_output_map(self.frames.shape[1] - 1)

    def best_path(self) -> FramePath:
        """Return the highest-scoring path."""
        return self.frames.argmax(axis=1)

    def path_to_tokens(self, path: FramePath, origin: int = 0) -> list[Token]:
        """Collapse a path that starts at frame `origin` into tokens."""
        blank = self.frames.shape[1] - 1
        return [run for run in self.merge_repeats(path, origin) if run.id != blank]

    def merge_repeats(self, path: FramePath, origin: int) -> list[Token]:
        """Merge each run of one class into a `Token` that has the run's highest probability."""
        starts = np.flatnonzero(np.diff(path, prepend=-1))
        ends = np.append(starts[1:], len(path))
        scores = self.frames[origin + np.arange(len(path)), path]
        peaks = np.exp(np.maximum.reduceat(scores, starts))
        columns = path[starts], origin + starts, origin + ends, peaks
        return list(map(Token, *(column.tolist() for column in columns)))


@dataclass(frozen=True)
class FrameScores:
    """The scorer of a head whose per-frame scores do not depend on earlier tokens, as in CTC."""

    emissions: Sequence[Emissions]

    def best_path(self) -> list[list[Token]]:
        """Decode each utterance greedily."""
        return [utt.path_to_tokens(utt.best_path()) for utt in self.emissions]


@dataclass(frozen=True)
class AsgStates:
    """The HMM-like states of the auto-segmentation criterion (ASG), and the allowed transitions.

    Each label consists of one or more parts in a row, and state `part * labels + label` is one
    part of one label. With `garbage`, a label's second part is its optional garbage state.
    """

    labels: int
    garbage: bool = False
    states: int = 1

    def __post_init__(self) -> None:
        if self.labels < 1 or self.states < 1:
            raise ValueError("there must be at least one label, and one state for each label.")
        if self.garbage and self.states > 1:
            raise ValueError("a label has either garbage or several states. Drop one.")

    @property
    def parts_per_label(self) -> int:
        """The number of states that make up one label, counting its garbage."""
        return 2 if self.garbage else self.states

    @property
    def num_outputs(self) -> int:
        """The number of scores that the network gives for a frame."""
        return self.labels * self.states + self.garbage

    @cached_property
    def _part_and_label(self) -> tuple[IntArray, IntArray]:
        return np.divmod(np.arange(self.parts_per_label * self.labels), self.labels)

    @property
    def output_index(self) -> IntArray:
        """The network output that scores each state. All garbage states share the last output."""
        return np.arange(self.parts_per_label * self.labels).clip(max=self.num_outputs - 1)

    @property
    def transition_index(self) -> IntArray:
        """Each state's row and column in the learned transitions. Garbage uses its label's."""
        return self._part_and_label[1] if self.garbage else self.output_index

    @property
    def is_initial(self) -> NDArray[np.bool_]:
        """Whether a path may start in each state."""
        return self._part_and_label[0] == 0

    @property
    def is_final(self) -> NDArray[np.bool_]:
        """Whether a path may end in each state."""
        return (self._part_and_label[0] == self.parts_per_label - 1) | self.garbage

    @property
    def allowed_transitions(self) -> NDArray[np.bool_]:  # (to, from)
        """A path may stay in a state, enter its label's next part, or go on to another label."""
        part, label = self._part_and_label
        is_same_label, part_step = label[:, None] == label, part[:, None] - part
        within_label = is_same_label & ((part_step == 0) | (part_step == 1))
        last_to_first = (part[:, None] == 0) & (part == self.parts_per_label - 1)
        return within_label | (last_to_first & (~is_same_label | self.garbage))

    def chain(self, labels: IntArray) -> IntArray:
        """Return the sequence of states that spells these labels."""
        return (labels[:, None] + self.labels * np.arange(self.parts_per_label)).reshape(-1)


@dataclass(frozen=True)
class AsgLabels:
    """ASG's label set: the tokens, then silence unless it is a token, then the replabels.

    ASG has no blank, so a label cannot follow itself. Replabel n stands for n more copies of the
    label before it.
    """

    vocab_size: int
    silence: int | None = None
    """The label for silence. It equals `vocab_size` if silence is not one of the tokens."""
    replabels: int = 0
    garbage: bool = False
    states: int = 1

    @property
    def _num_plain(self) -> int:
        """The number of labels that are not replabels."""
        return self.vocab_size + (self.silence == self.vocab_size)

    @cached_property
    def layout(self) -> AsgStates:
        """The states of these labels."""
        return AsgStates(self._num_plain + self.replabels, self.garbage, self.states)

    def pack(self, ids: Sequence[int]) -> tuple[IntArray, IntArray]:
        """Encode tokens as labels without repeats, and give each label's position in `ids`."""
        labels, positions, position = [], [], 0
        for token_id, run in itertools.groupby(ids):
            run_length = len(list(run))
            count = run_length if self.replabels and token_id != self.silence else 1
            for start in range(0, count, self.replabels + 1):
                labels.append(token_id)
                positions.append(position + start)
                if copies := min(count - start - 1, self.replabels):
                    labels.append(self._num_plain + copies - 1)
                    positions.append(position + start + 1)
            position += run_length
        return np.array(labels, np.int64), np.array(positions, np.int64)

    @cached_property
    def output_map(self) -> OutputMap:
        """Which tokens the states emit. Only the first part of a label emits anything."""
        num_parts = self.layout.parts_per_label
        token_ids = np.append(np.arange(self._num_plain), [-1] * self.replabels)
        repeats = np.append(np.ones(self._num_plain), np.arange(1, self.replabels + 1))
        later_parts = np.zeros((num_parts - 1) * len(repeats))
        return OutputMap(
            self.vocab_size,
            np.tile(token_ids, num_parts).astype(np.int32),
            np.append(repeats, later_parts).astype(np.int32),
            may_double=not self.replabels,
        )


@dataclass(frozen=True)
class AsgEmissions(Emissions):
    """One utterance's scores under ASG. The classes of `frames` are the states of `labels`."""

    transition_scores: NDArray[np.float32]  # (to, from)
    labels: AsgLabels

    @property
    def transitions(self) -> NDArray[np.float32]:
        return self.transition_scores

    @property
    def output_map(self) -> OutputMap:
        return self.labels.output_map

    def best_path(self) -> FramePath:
        from sonant.kernels.losses.loops import asg_viterbi  # numba is slow to import.

        if not len(self.frames):
            return np.zeros(0, np.int64)
        return asg_viterbi(np.ascontiguousarray(self.frames), self.transitions)

    def path_to_tokens(self, path: FramePath, origin: int = 0) -> list[Token]:
        """A token lasts through all the states of its label, except garbage."""
        runs = []
        for run in self.merge_repeats(path, origin):
            if run.id < self.labels.layout.labels:
                runs.append(run)
            elif runs and not self.labels.garbage:
                runs[-1] = runs[-1]._replace(end=run.end)
        return [token for _, token in self.output_map.unpack(runs)]


class StepScores(NamedTuple):
    """The output of one decoder step, for K hypotheses of each utterance."""

    log_probs: NDArray[np.float32]  # (B, K, V + 1), end-of-sentence (EOS) last
    peaks: IntArray  # (B, K, 1), the frame with the most attention


StepFn = Callable[[IntArray, IntArray, IntArray], StepScores]
"""One step of a decoder, `step(active, parents, tokens)`, which keeps the decoder's state.

`active` (B,) selects the utterances of the previous call that go on. For each of their K new
hypotheses, `parents` (B, K) is the previous hypothesis that it extends, and `tokens` (B, K) is the
token that it adds. In the first call each utterance has one hypothesis, and its token is EOS.
"""


class SequenceScorer:
    """The scorer of an attention decoder or neural LM, which predicts one token after another."""

    def __init__(
        self,
        vocab_size: int,
        is_backward: bool,
        lengths: IntArray,  # (B,) in frames
        frame_seconds: float,
        max_rate: float,  # In tokens a second.
    ) -> None:
        self.eos_id, self.is_backward, self.lengths = vocab_size, is_backward, lengths
        self.seconds = lengths * frame_seconds
        self._max_rate = max_rate

    def make_step_fn(self) -> StepFn:
        """Return a step function that starts before the first token of every utterance."""
        raise NotImplementedError

    def score(self, candidates: Sequence[Sequence[TokenIds]]) -> list[NDArray[np.float32]]:
        """Return the log-probabilities of each utterance's candidates, given in reading order."""
        raise NotImplementedError

    def max_lengths(self, max_rate: float | None = None) -> IntArray:
        """Return the most tokens that each utterance may have, by default at the head's rate."""
        rate = self._max_rate if max_rate is None else max_rate
        return (rate * self.seconds).astype(np.int64) + _EXTRA_TOKENS

    def best_path(self) -> list[list[Token]]:
        """Decode greedily. An utterance ends at EOS, at its length limit, or when it loops."""
        from sonant.kernels.beam_search import count_looping_tokens  # numba is slow to import.

        step, max_lengths = self.make_step_fn(), self.max_lengths()
        batch_size, num_steps = len(max_lengths), max_lengths.max() + 1
        traces = np.zeros((batch_size, num_steps, 3))  # Token, attention peak and probability.
        active = utts = np.arange(batch_size)
        tokens = np.full((batch_size, 1), self.eos_id)
        finished: dict[int, list[Token]] = {}
        for i in range(num_steps):
            log_probs, peaks = step(active, np.zeros_like(tokens), tokens)
            tokens = log_probs.argmax(axis=2)
            traces[utts, i] = np.hstack([tokens, peaks[:, 0], np.exp(log_probs.max(axis=2))])
            for utt, token in zip(utts.tolist(), tokens[:, 0].tolist(), strict=True):
                num_looping = count_looping_tokens(traces[utt], i)
                if token == self.eos_id or i == max_lengths[utt] or num_looping:
                    trace = traces[utt, : i - num_looping]
                    trace = trace[::-1] if self.is_backward else trace
                    finished[utt] = tokens_from_attention(trace, int(self.lengths[utt]))
            active = np.flatnonzero([utt not in finished for utt in utts.tolist()])
            if not len(active):
                break
            utts, tokens = utts[active], tokens[active]
        return [finished[utt] for utt in range(batch_size)]


def tokens_from_attention(trace: FloatArray, num_frames: int) -> list[Token]:
    """Time tokens by their attention peaks, given rows of (token, peak, probability).

    The peaks are sorted so that times never go backwards. A stray peak then shifts each of the
    other tokens by only one position.
    """
    starts = np.sort(trace[:, 1]).astype(int).clip(max=num_frames - 1)
    columns = trace[:, 0].astype(int), starts, starts + 1, trace[:, 2]
    return list(map(Token, *(column.tolist() for column in columns)))


def add_weighted_scores(
    scores: list[FloatArray],
    candidates: Sequence[Sequence[TokenIds]],
    rescorers: Sequence[tuple[float, SequenceScorer]],
) -> list[FloatArray]:
    """Rescore each utterance's candidates, by adding the weighted score of every rescorer."""
    for weight, rescorer in rescorers:
        if weight:
            pairs = zip(scores, rescorer.score(candidates), strict=True)
            scores = [total + weight * log_probs for total, log_probs in pairs]
    return scores


class Predictor(Protocol):
    """A network with a state of fixed size: a transducer's prediction network, or a neural LM."""

    def start(self, count: int) -> PredictorState:
        """Return the state of `count` empty hypotheses."""

    def advance(self, state: PredictorState, tokens: IntArray) -> PredictorState:
        """Return the state after each hypothesis has read one more token."""


class NeuralLm(Protocol):
    """A neural LM with the same vocabulary as the head that is being decoded."""

    @property
    def is_backward(self) -> bool:
        """Whether it reads from right to left."""

    def batch_scorer(self, count: int) -> SequenceScorer:
        """Return its scorer for any batch of `count` utterances."""

    def predictor(self) -> Predictor | None:
        """Return a predictor of log-probabilities, if the LM is forward and recurrent."""


class TransducerScorer:
    """The scorer of a transducer (RNN-T), whose scores at a frame depend on the earlier tokens."""

    def __init__(self, vocab_size: int, lengths: IntArray, predictor: Predictor) -> None:
        self.blank, self.lengths, self.predictor = vocab_size, lengths, predictor

    def log_probs(
        self,
        utts: IntArray,  # (N,) each hypothesis's utterance
        frames: IntArray,  # (N, W) the indices of the frames to score
        predicted: NDArray[np.float32],  # (N, D) the predictor's output
    ) -> NDArray[np.float32]:  # (N, W, V + 1)
        """Run the joiner on W frames for each hypothesis."""
        raise NotImplementedError

    def best_path(self, state: PredictorState = ()) -> list[list[Token]]:
        """Decode greedily. Each utterance moves at its own pace, and skips several blanks a step.

        If the predictor's `state` is given, decoding continues from it and updates it in place.
        """
        batch_size = len(self.lengths)
        state = state or self.predictor.start(batch_size)
        hyps: list[list[Token]] = [[] for _ in range(batch_size)]
        times = np.zeros(batch_size, np.int64)
        num_emitted = np.zeros(batch_size, np.int64)  # In the current frame.
        while len(utts := np.flatnonzero(times < self.lengths)):
            frames = times[utts, None] + np.arange(_FRAMES_PER_STEP)
            last_frame = self.lengths[utts, None] - 1
            log_probs = self.log_probs(utts, np.minimum(frames, last_frame), state[0][utts])
            is_token = (log_probs.argmax(axis=2) != self.blank) & (frames <= last_frame)
            is_token[:, 0] &= num_emitted[utts] < MAX_TOKENS_PER_FRAME
            emits = is_token.any(axis=1)
            num_blanks = np.where(emits, is_token.argmax(axis=1), _FRAMES_PER_STEP)
            times[utts] += num_blanks
            num_emitted[utts] = np.where(num_blanks, 0, num_emitted[utts]) + emits
            if not emits.any():
                continue
            utts, log_probs = utts[emits], log_probs[emits, num_blanks[emits]]
            tokens, probs = log_probs.argmax(axis=1), np.exp(log_probs.max(axis=1))
            columns = (column.tolist() for column in (utts, tokens, times[utts], probs))
            for utt, token, frame, prob in zip(*columns, strict=True):
                hyps[utt].append(Token(token, frame, frame + 1, prob))
            new_state = self.predictor.advance(tuple(part[utts] for part in state), tokens)
            for part, new_part in zip(state, new_state, strict=True):
                part[utts] = new_part
        return hyps


@dataclass(frozen=True)
class ScorerSet:
    """The scorers of the heads that decode together. `main` is that of the head asked for."""

    main: Scorer
    ctc: FrameScores | None = None
    forward: SequenceScorer | None = None
    backward: SequenceScorer | None = None

    @classmethod
    def wrap(cls, scorer: Scorer) -> "ScorerSet":
        """Return `scorer` if it is a set already, or else a set that holds it alone."""
        if isinstance(scorer, SequenceScorer):
            is_backward = scorer.is_backward
            return cls(scorer, backward=scorer) if is_backward else cls(scorer, forward=scorer)
        return scorer if isinstance(scorer, ScorerSet) else cls(scorer)

    @property
    def decoders(self) -> list[SequenceScorer]:
        """The attention decoders, with `main` first if it is one of them."""
        decoders = filter(None, (self.forward, self.backward))
        return sorted(decoders, key=lambda decoder: decoder is not self.main)

    def best_path(self) -> list[list[Token]]:
        """Decode greedily with the main head alone."""
        return self.main.best_path()


def get_emissions(scorer: Scorer) -> Sequence[Emissions]:
    """Return the per-frame scores of a head, or of its CTC partner."""
    if isinstance(scorer, ScorerSet):
        scorer = scorer.ctc or scorer.main
    if not isinstance(scorer, FrameScores):
        raise SonantError("This head gives no per-frame scores. Use a CTC or ASG head.")
    return scorer.emissions
