"""Batched, time-synchronous beam search for a transducer (RNN-T), with a lexicon and LMs."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat

from sonant.search.base import Hypothesis
from sonant.search.beam import TokenSearchSettings, WordParser
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import (
    IMPOSSIBLE_SCORE,
    MAX_TOKENS_PER_FRAME,
    FloatArray,
    IntArray,
    PredictorState,
    Scorer,
    ScorerSet,
    SearchRoles,
    Token,
    TransducerScorer,
    add_weighted_scores,
)

_HASH_MULTIPLIER = np.int64(0x2545F4914F6CDD1D)  # That of the xorshift64* generator.

_History = list[tuple[int, Token]]
"""Every token that any hypothesis has emitted, paired with the index of the token before it."""


class TransducerSearchSettings(TokenSearchSettings):
    """Beam search for a transducer (RNN-T).

    At each frame a hypothesis emits some tokens and then a blank. Hypotheses with the same tokens
    are then merged, and their probabilities summed.
    """

    kind: str = "transducer"
    threshold: PositiveFloat = 8.0
    """The beam threshold: a hypothesis whose score is this far below the best is pruned."""
    max_tokens: int = Field(default=MAX_TOKENS_PER_FRAME, ge=1, le=100)
    """The most tokens that a hypothesis may emit in one frame."""

    def validate_for(self, roles: SearchRoles, language: SearchLexicon) -> str | None:
        if "transducer" not in roles:
            return "this search needs a transducer head. Use another kind of search."
        return None

    def build(self, language: SearchLexicon) -> "TransducerSearcher":
        return TransducerSearcher(self, language)


class _Hyps(NamedTuple):
    """The hypotheses of a whole batch, as parallel arrays of length N."""

    utts: IntArray  # Each one's utterance.
    paths: NDArray[Any]  # Its position in the trie and the n-gram LM, and its total score.
    scores: FloatArray  # Its score without those of the n-gram LM and the words.
    hashes: IntArray  # A hash of its tokens.
    last: IntArray  # The index of its last token in the history, or -1.
    states: tuple[PredictorState, ...]  # The prediction network's, and then each neural LM's.

    def take(self, index: NDArray[Any]) -> "_Hyps":
        states = tuple(tuple(part[index] for part in state) for state in self.states)
        return _Hyps._make([*(column[index] for column in self[:-1]), states])

    def concat(self, other: "_Hyps") -> "_Hyps":
        columns = map(np.concatenate, zip(self[:-1], other[:-1], strict=True))
        pairs = zip(self.states, other.states, strict=True)
        states = tuple(tuple(map(np.concatenate, zip(*pair, strict=True))) for pair in pairs)
        return _Hyps._make([*columns, states])

    def add_scores(self, gains: NDArray[Any]) -> "_Hyps":
        paths = self.paths.copy()
        paths["score"] += gains
        return self._replace(paths=paths, scores=self.scores + gains)


class TransducerSearcher:
    """Runs the transducer's beam search.

    Forward recurrent LMs join the search by shallow fusion. Other neural LMs rescore its result.
    """

    def __init__(self, settings: TransducerSearchSettings, language: SearchLexicon) -> None:
        self._settings, self._parser = settings, WordParser(settings, language)
        self._beam_size = max(settings.size, settings.nbest)
        lms = [(lm, lm.predictor()) for lm in language.neural_lms if settings.neural_weight]
        self._fusion_lms = [predictor for _, predictor in lms if predictor]
        self._rescoring_lms = [lm for lm, predictor in lms if not predictor]

    def __call__(self, scorer: Scorer) -> list[list[Hypothesis]]:
        transducer = ScorerSet.wrap(scorer).main
        assert isinstance(transducer, TransducerScorer)
        history: _History = []
        ended = self._search(transducer, history)
        totals = ended.scores + self._lm_scores(ended)[..., -1]  # The LMs score end-of-sentence.
        masks = [ended.utts == utt for utt in range(len(transducer.lengths))]
        tokens = [[_backtrace(history, last) for last in ended.last[mask]] for mask in masks]
        sequences = [[[token.id for token in hyp] for hyp in hyps] for hyps in tokens]
        weight = self._settings.neural_weight
        rescorers = [(weight, lm.batch_scorer(len(masks))) for lm in self._rescoring_lms]
        scores = add_weighted_scores([totals[mask] for mask in masks], sequences, rescorers)
        return [
            self._parser.nbest(sequences[utt], scores[utt], tokens[utt].__getitem__)
            for utt in range(len(masks))
        ]

    def _search(self, scorer: TransducerScorer, history: _History) -> _Hyps:
        """Search all the frames, and return each utterance's beam after its last frame."""
        batch_size = len(scorer.lengths)
        kernel_args = self._parser.searcher.kernel_args(self._beam_size, self._settings.threshold)
        paths = self._parser.searcher.initial_paths(batch_size)
        zeros = np.zeros(batch_size, np.int64)
        states = tuple(net.start(batch_size) for net in (scorer.predictor, *self._fusion_lms))
        hyps = _Hyps(np.arange(batch_size), paths, np.zeros(batch_size), zeros, zeros - 1, states)
        ended = hyps.take(zeros[:0])
        for frame in range(scorer.lengths.max()):
            hyps = self._step_frame(frame, hyps, scorer, kernel_args, history)
            has_ended = scorer.lengths[hyps.utts] == frame + 1
            if has_ended.any():
                ended, hyps = ended.concat(hyps.take(has_ended)), hyps.take(~has_ended)
        return ended

    def _step_frame(
        self, frame: int, hyps: _Hyps, scorer: TransducerScorer, kernel_args: Any, history: _History
    ) -> _Hyps:
        """Extend the hypotheses by up to `max_tokens` tokens and a blank, and return the beam."""
        from sonant.kernels.beam_search import transducer_step  # numba is slow to import.

        predictors = [scorer.predictor, *self._fusion_lms]
        beam = None  # The hypotheses that have emitted this frame's blank.
        for num_emitted in itertools.count():
            frames = np.full((len(hyps.utts), 1), frame)
            log_probs = scorer.log_probs(hyps.utts, frames, hyps.states[0][0])[:, 0]
            log_probs = np.fmax(log_probs, IMPOSSIBLE_SCORE)
            with_blank = hyps.add_scores(log_probs[:, -1])
            beam = beam.concat(with_blank) if beam else with_blank
            beam, floors = self._merge_and_prune(beam, len(scorer.lengths))
            if num_emitted == self._settings.max_tokens:
                break

            gains = (log_probs + self._lm_scores(hyps))[:, :-1] + self._settings.token_score
            paths = np.empty(len(floors) * self._beam_size, hyps.paths.dtype)
            count = transducer_step(hyps.utts, hyps.paths, gains, floors, kernel_args, paths)
            if not count:
                break
            paths = paths[:count]
            parent_rows, tokens = paths["link"], paths["token"].astype(np.int64)
            parents, probs = hyps.take(parent_rows), np.exp(log_probs[parent_rows, tokens])
            columns = parents.last.tolist(), tokens.tolist(), probs.tolist()
            for last, token, prob in zip(*columns, strict=True):
                history.append((last, Token(token, frame, frame + 1, prob)))
            states = zip(predictors, parents.states, strict=True)
            hyps = _Hyps(
                utts=parents.utts,
                paths=paths,
                scores=parents.scores + gains[parent_rows, tokens],
                hashes=((parents.hashes + tokens + 1) * _HASH_MULTIPLIER) ^ (parents.hashes >> 29),
                last=np.arange(len(history) - count, len(history)),
                states=tuple(predictor.advance(state, tokens) for predictor, state in states),
            )
        assert beam
        return beam

    def _lm_scores(self, hyps: _Hyps) -> FloatArray:
        """Return the fused LMs' weighted scores for the next token, broadcastable to (N, V + 1)."""
        total: FloatArray = sum((state[0] for state in hyps.states[1:]), np.zeros((1, 1)))
        return self._settings.neural_weight * total

    def _merge_and_prune(self, hyps: _Hyps, batch_size: int) -> tuple[_Hyps, FloatArray]:
        """Merge equal hypotheses, and keep each utterance's best, sorted by utterance and score.

        Also return the score (B,) that a new hypothesis needs to enter each utterance's beam.
        """
        scores = hyps.paths["score"]
        keys = hyps.paths["node"], hyps.paths["state"], hyps.hashes, hyps.utts
        order = np.lexsort((-scores, *keys))
        starts = np.flatnonzero(np.any([np.diff(key[order], prepend=-1) for key in keys], axis=0))
        rows, merged = order[starts], np.logaddexp.reduceat(scores[order], starts)

        order = np.lexsort((-merged, hyps.utts[rows]))
        rows, merged = rows[order], merged[order]
        utts = hyps.utts[rows]
        best_of_utt = utts.searchsorted(utts)
        ranks = np.arange(len(rows)) - best_of_utt
        floors = np.zeros(batch_size)
        floors[utts] = merged[best_of_utt] - self._settings.threshold
        is_kept = (ranks < self._beam_size) & (merged >= floors[utts])
        fills_beam = is_kept & (ranks == self._beam_size - 1)
        floors[utts[fills_beam]] = merged[fills_beam]
        return hyps.take(rows[is_kept]).add_scores((merged - scores[rows])[is_kept]), floors


def _backtrace(history: Sequence[tuple[int, Token]], last: int) -> list[Token]:
    tokens = []
    while last >= 0:
        last, token = history[last]
        tokens.append(token)
    return tokens[::-1]
