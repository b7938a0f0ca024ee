"""Beam search a token at a time, over a whole batch: decoders, neural LMs, CTC and the words."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.search.beam import BeamSearcher
from sonant.search.emissions import Emissions
from sonant.search.prefixes import start_prefixes
from sonant.search.sequences import RULED_OUT, Floats, Ints, Sequences

if TYPE_CHECKING:
    from sonant.search.joint import Joint

Trail = NDArray[np.float64]
"""A row for each token: its id, the attention's peak, the decoder's probability, and its score."""
TOKEN, PEAK, PROBABILITY, SCORE = range(4)

_FEWEST_TRIED = 32  # Of a path's next tokens. A lexicon may rule out most of the likeliest.


class Found(NamedTuple):
    trail: Trail
    """In the order written, without the end."""
    score: float
    """With that of the end, and without that of the words."""

    @property
    def ids(self) -> list[int]:
        return [int(token) for token in self.trail[:, TOKEN]]


class _Beams(NamedTuple):
    paths: NDArray[Any]  # (B, size)
    gains: NDArray[np.float64]  # (B, size), what each path's last token scored
    counts: Ints  # (B,) how many paths there are,
    going: Ints  # (B,) and how many of them have not ended.
    floors: NDArray[np.float64]  # (B,) the least score worth keeping
    longest: Ints  # (B,)
    last: Ints  # (size,) room for the parents' tokens


class Stepper:
    """One search of one batch. Below, A utterances are still going, with K paths each at most."""

    def __init__(
        self,
        settings: "Joint",
        words: BeamSearcher,
        decoder: Sequences,
        lms: Sequence[Sequences],
        emissions: Sequence[Emissions],
    ) -> None:
        count, size = len(decoder.frames), max(settings.size, settings.nbest)
        self._settings, self._size, self._end = settings, size, decoder.size
        self._step, self._lm_steps = decoder.steps(), [lm.steps() for lm in lms]
        self._ctc = start_prefixes(settings.ctc_weight, emissions, decoder, size)
        self._words = words.for_steps(size, settings.threshold)
        self._shortest = settings.min_rate * decoder.seconds
        self._beams = _Beams(
            paths=words.starting_paths(count, size),
            gains=np.zeros((count, size)),
            counts=np.ones(count, np.int64),
            going=np.ones(count, np.int64),
            floors=np.full(count, -np.inf),
            longest=decoder.longest(settings.max_rate),
            last=np.zeros(size, np.int64),
        )
        self._found = [list[Found]() for _ in range(count)]
        self._best = np.full(count, -np.inf)  # Of the paths that have ended, as they are ranked.

    def run(self) -> list[list[Found]]:
        """For each utterance, one hypothesis or more, in no order."""
        from sonant.kernels.joint_loops import extend  # Importing numba takes a while.

        beams, count = self._beams, len(self._found)
        going = owners = np.arange(count)
        parents, tokens = np.zeros((count, 1), np.int64), np.full((count, 1), self._end)
        trails = np.zeros((count, 1, 0, 4))  # (A, K, tokens so far, 4)
        while len(owners):
            length, (log_probs, peaks) = trails.shape[2], self._step(going, parents, tokens)
            log_probs = np.fmax(log_probs, RULED_OUT)
            others = self._others(log_probs, length < self._shortest[owners, None])
            for step in self._lm_steps:
                others += self._settings.neural_weight * step(going, parents, tokens).log_probs
            candidates = _candidates(log_probs + others, self._size)
            scores = others + (1 - self._ctc.weight) * log_probs
            extend(length, owners, scores, candidates, trails, self._ctc, beams, self._words)

            parents, tokens = self._links(owners)
            rows = np.arange(len(owners))[:, None]
            sureness, gains = np.exp(log_probs[rows, parents, tokens]), beams.gains[owners]
            added = [tokens, peaks[rows, parents, 0], sureness, gains[:, : tokens.shape[1]]]
            trails = np.concatenate([trails[rows, parents], np.stack(added, 2)[:, :, None]], 2)
            self._collect(owners, trails)

            going = np.flatnonzero(beams.going[owners])
            owners = owners[going]
            kept = going, slice(beams.going[owners].max(initial=0))
            parents, tokens, trails = parents[kept], tokens[kept], trails[kept].copy()
        return self._found

    def _others(self, log_probs: NDArray[np.float32], is_early: NDArray[np.bool_]) -> Floats:
        """The score of each token (A, K, V + 1) from the controls of the length."""
        settings, scores = (
            self._settings,
            np.full(log_probs.shape, self._settings.token_score, float),
        )
        if settings.end_threshold:
            rival = log_probs[..., :-1].max(axis=2)
            is_early = is_early | (log_probs[..., -1] < settings.end_threshold * rival)
        scores[..., -1] = RULED_OUT * is_early
        return scores

    def _links(self, owners: Ints) -> tuple[Ints, Ints]:
        """The parent and the token (A, K) of each new path, and harmless ones past the last."""
        counts = self._beams.counts[owners]
        paths = self._beams.paths[owners, : max(counts.max(), 1)]
        is_path = np.arange(paths.shape[1]) < counts[:, None]
        tokens = np.where(is_path & (paths["token"] >= 0), paths["token"], self._end)
        return (paths["link"] * is_path).astype(np.int64), tokens.astype(np.int64)

    def _collect(self, owners: Ints, trails: Floats) -> None:
        """Keep the paths that have just ended, and raise the floor for those that have not."""
        from sonant.kernels.repeating_loops import looped

        beams, length, power = self._beams, trails.shape[2], self._settings.length_power
        for row, own in zip(owners.tolist(), trails, strict=True):
            for place in range(beams.going[row], beams.counts[row]):
                kept = length - 1 - (0 if self._ctc.weight else looped(own[place], length - 1))
                self._found[row].append(Found(own[place, :kept].copy(), own[place, :, SCORE].sum()))
                ranked = beams.paths["score"][row, place] / length**power
                self._best[row] = max(self._best[row], ranked)
            if not (beams.going[row] or self._found[row]):  # A closed vocabulary left no way on.
                self._found[row].append(Found(own[0, :-1], 0.0))
        beams.floors[:] = self._best * (length + 1) ** power - self._settings.threshold


def _candidates(scores: NDArray[np.float64], size: int) -> Ints:
    """Each path's likeliest tokens, the best first, since those raise the cutoff."""
    tried = max(3 * size // 2, _FEWEST_TRIED)
    if scores.shape[2] <= 2 * tried:
        return (-scores).argsort(axis=2)
    best = (-scores).argpartition(tried, axis=2)[..., :tried]
    return np.take_along_axis(best, (-np.take_along_axis(scores, best, 2)).argsort(axis=2), 2)
