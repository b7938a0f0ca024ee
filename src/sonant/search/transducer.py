"""Beam search for a transducer, over a whole batch, with words and LMs."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat

from sonant.search.base import Hypothesis, Panel, Role, Scorer
from sonant.search.emissions import Token
from sonant.search.language import Language
from sonant.search.lattices import USUAL_MAX_TOKENS, Lattices
from sonant.search.parsing import Parser, TokenSearch
from sonant.search.sequences import RULED_OUT, Floats, Ints, Predictor, Rows, with_opinions

_MIX = np.int64(0x2545F4914F6CDD1D)


class TransducerSearch(TokenSearch):
    """At each frame, a path writes some tokens and then a blank. Paths that have written the same
    are then summed."""

    kind: str = "transducer"
    threshold: PositiveFloat = 8.0
    max_tokens: int = Field(default=USUAL_MAX_TOKENS, ge=1, le=100)
    """In one frame."""

    def objection(self, roles: Collection[Role], language: Language) -> str | None:
        return (
            None if "transducer" in roles else "this search needs a transducer head. Use another."
        )

    def prepare(self, language: Language) -> "TransducerSearcher":
        return TransducerSearcher(self, language)


class _Paths(NamedTuple):
    owner: Ints
    words: NDArray[Any]
    """Where it is among the words, and its whole score."""
    score: Floats
    """Without that of the words."""
    name: Ints
    """A hash of its tokens."""
    last: Ints
    """The place of its last token among all that were written, or -1."""
    states: tuple[Rows, ...]
    """Of the prediction network, and then of each LM."""

    def take(self, which: NDArray[Any]) -> "_Paths":
        states = tuple(tuple(part[which] for part in rows) for rows in self.states)
        return _Paths._make([*(column[which] for column in self[:-1]), states])

    def join(self, other: "_Paths") -> "_Paths":
        pairs = zip(self.states, other.states, strict=True)
        states = tuple(tuple(map(np.concatenate, zip(*pair, strict=True))) for pair in pairs)
        return _Paths._make([*map(np.concatenate, zip(self[:-1], other[:-1], strict=True)), states])

    def plus(self, gains: NDArray[Any]) -> "_Paths":
        words = self.words.copy()
        words["score"] += gains
        return self._replace(words=words, score=self.score + gains)


class TransducerSearcher:
    def __init__(self, settings: TransducerSearch, language: Language) -> None:
        self._settings, self._parser = settings, Parser(settings, language)
        self._size = max(settings.size, settings.nbest)
        lms = [(lm, lm.predictor()) for lm in language.neural if settings.neural_weight]
        self._fused = [predictor for _, predictor in lms if predictor]
        self._rescoring = [lm for lm, predictor in lms if not predictor]

    def __call__(self, scorer: Scorer) -> list[list[Hypothesis]]:
        lattices = Panel.of(scorer).lead
        assert isinstance(lattices, Lattices)
        written: list[tuple[int, Token]] = []  # Each token, after the place of the one before it.
        found: list[list[list[Token]]] = [[] for _ in lattices.frames]
        scores: list[list[float]] = [[] for _ in lattices.frames]
        ended = self._search(lattices, written)
        totals = ended.score + self._by_lms(ended)[..., -1]
        for owner, last, total in zip(
            *(one.tolist() for one in (ended.owner, ended.last, totals)), strict=True
        ):
            found[owner].append(_trace(written, last))
            scores[owner].append(total)
        ids = [[[token.id for token in tokens] for tokens in own] for own in found]
        judges = [(self._settings.neural_weight, lm.sequences(len(ids))) for lm in self._rescoring]
        rows = zip(ids, with_opinions(list(map(np.array, scores)), ids, judges), found, strict=True)
        return [self._parser.best(own, totals, tokens.__getitem__) for own, totals, tokens in rows]

    def _search(self, lattices: Lattices, written: list[tuple[int, Token]]) -> _Paths:
        count, predictors = len(lattices.frames), [lattices.predictor, *self._fused]
        tables = self._parser.words.for_steps(self._size, self._settings.threshold)
        words, zeros = self._parser.words.starting_paths(count), np.zeros(count, np.int64)
        states = tuple(predictor.start(count) for predictor in predictors)
        paths = _Paths(np.arange(count), words, np.zeros(count), zeros, zeros - 1, states)
        ended = paths.take(zeros[:0])
        for frame in range(lattices.frames.max()):
            paths = self._through(frame, paths, lattices, predictors, tables, written)
            if (is_over := lattices.frames[paths.owner] == frame + 1).any():
                ended, paths = ended.join(paths.take(is_over)), paths.take(~is_over)
        return ended

    def _through(
        self,
        frame: int,
        paths: _Paths,
        lattices: Lattices,
        predictors: Sequence[Predictor],
        tables: Any,
        written: list[tuple[int, Token]],
    ) -> _Paths:
        from sonant.kernels.transducer_loops import expand  # Importing numba takes a while.

        settings, closed = self._settings, None
        for count in itertools.count():
            frames = np.full((len(paths.owner), 1), frame)
            log_probs = lattices.log_probs(paths.owner, frames, paths.states[0][0])[:, 0]
            log_probs = np.fmax(log_probs, RULED_OUT)
            waited = paths.plus(log_probs[:, -1])
            closed, floors = self._pruned(closed.join(waited) if closed else waited, lattices)
            if count == settings.max_tokens:
                break
            gains = (log_probs + self._by_lms(paths))[:, :-1] + settings.token_score
            new = np.empty(len(floors) * self._size, paths.words.dtype)
            if not len(new := new[: expand(paths.owner, paths.words, gains, floors, tables, new)]):
                break
            parents, tokens = new["link"], new["token"].astype(np.int64)
            paths, sureness = paths.take(parents), np.exp(log_probs[parents, tokens])
            for last, token, sure in zip(
                *(x.tolist() for x in (paths.last, tokens, sureness)), strict=True
            ):
                written.append((last, Token(token, frame, frame + 1, sure)))
            paths = _Paths(
                paths.owner,
                new,
                paths.score + gains[parents, tokens],
                (paths.name + tokens + 1) * _MIX ^ paths.name >> 29,
                np.arange(len(written) - len(new), len(written)),
                tuple(
                    one.advance(rows, tokens)
                    for one, rows in zip(predictors, paths.states, strict=True)
                ),
            )
        assert closed
        return closed

    def _by_lms(self, paths: _Paths) -> Floats:  # (N, V + 1), or something that broadcasts to it
        total: Floats = sum((rows[0] for rows in paths.states[1:]), np.zeros((1, 1)))
        return self._settings.neural_weight * total

    def _pruned(self, paths: _Paths, lattices: Lattices) -> tuple[_Paths, Floats]:
        """Merged and in order, with what a path of each utterance must score to join them."""
        scores = paths.words["score"]
        keys = paths.words["node"], paths.words["state"], paths.name, paths.owner
        order = np.lexsort((-scores, *keys))
        firsts = np.flatnonzero(np.any([np.diff(key[order], prepend=-1) for key in keys], axis=0))
        kept, sums = order[firsts], np.logaddexp.reduceat(scores[order], firsts)
        order = np.lexsort((-sums, paths.owner[kept]))
        kept, sums, owners = kept[order], sums[order], paths.owner[kept[order]]
        leaders = owners.searchsorted(owners)
        ranks, floors = np.arange(len(kept)) - leaders, np.zeros(len(lattices.frames))
        floors[owners] = sums[leaders] - self._settings.threshold
        is_kept = (ranks < self._size) & (sums >= floors[owners])
        is_last = is_kept & (ranks == self._size - 1)
        floors[owners[is_last]] = sums[is_last]
        return paths.take(kept[is_kept]).plus((sums - scores[kept])[is_kept]), floors


def _trace(written: Sequence[tuple[int, Token]], last: int) -> list[Token]:
    tokens = []
    while last >= 0:
        last, token = written[last]
        tokens.append(token)
    return tokens[::-1]
