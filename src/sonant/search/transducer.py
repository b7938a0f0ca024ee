"""Beam search for a transducer, over a whole batch, with words and LMs."""

import itertools
from collections.abc import Collection, Sequence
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
    Predictor,
    PredictorState,
    Scorer,
    ScorerSet,
    SearchRole,
    Token,
    TransducerScorer,
    add_weighted_scores,
)

_HASH_MULTIPLIER = np.int64(0x2545F4914F6CDD1D)


class TransducerSearchSettings(TokenSearchSettings):
    """At each frame, a path writes some tokens and then a blank. Paths that have written the same
    are then summed."""

    kind: str = "transducer"
    threshold: PositiveFloat = 8.0
    max_tokens: int = Field(default=MAX_TOKENS_PER_FRAME, ge=1, le=100)
    """In one frame."""

    def validate_for(self, roles: Collection[SearchRole], language: SearchLexicon) -> str | None:
        return (
            None if "transducer" in roles else "this search needs a transducer head. Use another."
        )

    def build(self, language: SearchLexicon) -> "TransducerSearcher":
        return TransducerSearcher(self, language)


class _TransducerPaths(NamedTuple):
    batch_index: IntArray
    words: NDArray[Any]
    """Where it is among the words, and its whole score."""
    score: FloatArray
    """Without that of the words."""
    token_hash: IntArray
    """A hash of its tokens."""
    last: IntArray
    """The place of its last token among all that were written, or -1."""
    states: tuple[PredictorState, ...]
    """Of the prediction network, and then of each LM."""

    def take(self, which: NDArray[Any]) -> "_TransducerPaths":
        states = tuple(tuple(part[which] for part in rows) for rows in self.states)
        return _TransducerPaths._make([*(column[which] for column in self[:-1]), states])

    def concat(self, other: "_TransducerPaths") -> "_TransducerPaths":
        pairs = zip(self.states, other.states, strict=True)
        states = tuple(tuple(map(np.concatenate, zip(*pair, strict=True))) for pair in pairs)
        return _TransducerPaths._make(
            [*map(np.concatenate, zip(self[:-1], other[:-1], strict=True)), states]
        )

    def add_scores(self, gains: NDArray[Any]) -> "_TransducerPaths":
        words = self.words.copy()
        words["score"] += gains
        return self._replace(words=words, score=self.score + gains)


class TransducerSearcher:
    def __init__(self, settings: TransducerSearchSettings, language: SearchLexicon) -> None:
        self._settings, self._parser = settings, WordParser(settings, language)
        self._size = max(settings.size, settings.nbest)
        lms = [(lm, lm.predictor()) for lm in language.neural_lms if settings.neural_weight]
        self._fusion_lms = [predictor for _, predictor in lms if predictor]
        self._rescoring_lms = [lm for lm, predictor in lms if not predictor]

    def __call__(self, scorer: Scorer) -> list[list[Hypothesis]]:
        lattices = ScorerSet.wrap(scorer).main
        assert isinstance(lattices, TransducerScorer)
        written: list[tuple[int, Token]] = []  # Each token, after the place of the one before it.
        found: list[list[list[Token]]] = [[] for _ in lattices.lengths]
        scores: list[list[float]] = [[] for _ in lattices.lengths]
        ended = self._search(lattices, written)
        totals = ended.score + self._lm_scores(ended)[..., -1]
        for owner, last, total in zip(
            *(one.tolist() for one in (ended.batch_index, ended.last, totals)), strict=True
        ):
            found[owner].append(_backtrace(written, last))
            scores[owner].append(total)
        ids = [[[token.id for token in tokens] for tokens in own] for own in found]
        judges = [
            (self._settings.neural_weight, lm.batch_scorer(len(ids))) for lm in self._rescoring_lms
        ]
        rows = zip(
            ids, add_weighted_scores(list(map(np.array, scores)), ids, judges), found, strict=True
        )
        return [self._parser.nbest(own, totals, tokens.__getitem__) for own, totals, tokens in rows]

    def _search(
        self, lattices: TransducerScorer, written: list[tuple[int, Token]]
    ) -> _TransducerPaths:
        count, predictors = len(lattices.lengths), [lattices.predictor, *self._fusion_lms]
        tables = self._parser.searcher.kernel_args(self._size, self._settings.threshold)
        words, zeros = self._parser.searcher.initial_paths(count), np.zeros(count, np.int64)
        states = tuple(predictor.start(count) for predictor in predictors)
        paths = _TransducerPaths(np.arange(count), words, np.zeros(count), zeros, zeros - 1, states)
        ended = paths.take(zeros[:0])
        for frame in range(lattices.lengths.max()):
            paths = self._step_frame(frame, paths, lattices, predictors, tables, written)
            if (is_over := lattices.lengths[paths.batch_index] == frame + 1).any():
                ended, paths = ended.concat(paths.take(is_over)), paths.take(~is_over)
        return ended

    def _step_frame(
        self,
        frame: int,
        paths: _TransducerPaths,
        lattices: TransducerScorer,
        predictors: Sequence[Predictor],
        tables: Any,
        written: list[tuple[int, Token]],
    ) -> _TransducerPaths:
        from sonant.kernels.beam_search import transducer_step  # Importing numba takes a while.

        settings, closed = self._settings, None
        for count in itertools.count():
            frames = np.full((len(paths.batch_index), 1), frame)
            log_probs = lattices.log_probs(paths.batch_index, frames, paths.states[0][0])[:, 0]
            log_probs = np.fmax(log_probs, IMPOSSIBLE_SCORE)
            waited = paths.add_scores(log_probs[:, -1])
            closed, floors = self._merge_and_prune(
                closed.concat(waited) if closed else waited, lattices
            )
            if count == settings.max_tokens:
                break
            gains = (log_probs + self._lm_scores(paths))[:, :-1] + settings.token_score
            new = np.empty(len(floors) * self._size, paths.words.dtype)
            if not len(
                new := new[
                    : transducer_step(paths.batch_index, paths.words, gains, floors, tables, new)
                ]
            ):
                break
            parents, tokens = new["link"], new["token"].astype(np.int64)
            paths, sureness = paths.take(parents), np.exp(log_probs[parents, tokens])
            for last, token, sure in zip(
                *(x.tolist() for x in (paths.last, tokens, sureness)), strict=True
            ):
                written.append((last, Token(token, frame, frame + 1, sure)))
            paths = _TransducerPaths(
                paths.batch_index,
                new,
                paths.score + gains[parents, tokens],
                (paths.token_hash + tokens + 1) * _HASH_MULTIPLIER ^ paths.token_hash >> 29,
                np.arange(len(written) - len(new), len(written)),
                tuple(
                    one.advance(rows, tokens)
                    for one, rows in zip(predictors, paths.states, strict=True)
                ),
            )
        assert closed
        return closed

    def _lm_scores(
        self, paths: _TransducerPaths
    ) -> FloatArray:  # (N, V + 1), or something that broadcasts to it
        total: FloatArray = sum((rows[0] for rows in paths.states[1:]), np.zeros((1, 1)))
        return self._settings.neural_weight * total

    def _merge_and_prune(
        self, paths: _TransducerPaths, lattices: TransducerScorer
    ) -> tuple[_TransducerPaths, FloatArray]:
        """Merged and in order, with what a path of each utterance must score to join them."""
        scores = paths.words["score"]
        keys = paths.words["node"], paths.words["state"], paths.token_hash, paths.batch_index
        order = np.lexsort((-scores, *keys))
        firsts = np.flatnonzero(np.any([np.diff(key[order], prepend=-1) for key in keys], axis=0))
        kept, sums = order[firsts], np.logaddexp.reduceat(scores[order], firsts)
        order = np.lexsort((-sums, paths.batch_index[kept]))
        kept, sums, owners = kept[order], sums[order], paths.batch_index[kept[order]]
        leaders = owners.searchsorted(owners)
        ranks, floors = np.arange(len(kept)) - leaders, np.zeros(len(lattices.lengths))
        floors[owners] = sums[leaders] - self._settings.threshold
        is_kept = (ranks < self._size) & (sums >= floors[owners])
        is_last = is_kept & (ranks == self._size - 1)
        floors[owners[is_last]] = sums[is_last]
        return paths.take(kept[is_kept]).add_scores((sums - scores[kept])[is_kept]), floors


def _backtrace(written: Sequence[tuple[int, Token]], last: int) -> list[Token]:
    tokens = []
    while last >= 0:
        last, token = written[last]
        tokens.append(token)
    return tokens[::-1]
