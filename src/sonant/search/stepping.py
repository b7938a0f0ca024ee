"""Beam search a token at a time, over a whole batch: decoders, neural LMs, CTC and the words."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.search.beam import BeamSearcher
from sonant.search.emissions import Emissions
from sonant.search.sequences import Ints, Sequences

if TYPE_CHECKING:
    from sonant.search.joint import Joint

Trail = NDArray[np.float64]
"""A row for each token: its id, the attention's peak, the decoder's probability, and its score."""
TOKEN, PEAK, PROBABILITY, SCORE = range(4)

_FEWEST_TRIED = 32  # Of a path's next tokens. A lexicon may rule out most of the likeliest.
_RULED_OUT = -1e6  # Yet a path that must end still can.


class Found(NamedTuple):
    trail: Trail
    """In the order written, without the end."""
    score: float
    """With that of the end, and without that of the words."""

    @property
    def ids(self) -> list[int]:
        return [int(token) for token in self.trail[:, TOKEN]]


class _Ctc(NamedTuple):
    weight: float
    heard: NDArray[np.float32]  # (B, V + 1, T) probabilities
    frames: Ints  # (B,)
    states: NDArray[np.float64]  # (2, B, size, 2, T + 1), before and after a step by turns


class _Beams(NamedTuple):
    paths: NDArray[Any]  # (B, size)
    gains: NDArray[np.float64]  # (B, size), what each path's last token scored
    counts: Ints  # (B,) how many paths there are,
    going: Ints  # (B,) and how many of them have not ended.
    floors: NDArray[np.float64]  # (B,) the least score worth keeping
    longest: Ints  # (B,)
    last: Ints  # (size,) room for the parents' tokens


def search_tokens(
    settings: "Joint",
    words: BeamSearcher,
    decoder: Sequences,
    lms: Sequence[Sequences],
    emissions: Sequence[Emissions] | None,
) -> list[list[Found]]:
    """For each utterance, one hypothesis or more, in no order."""
    from sonant.kernels import beam_loops, joint_loops  # Importing numba takes a while.
    from sonant.kernels.repeating_loops import looped

    count, size, end = len(decoder.frames), max(settings.size, settings.nbest), decoder.size
    ctc = _start_ctc(settings.ctc_weight, emissions, decoder, size)
    beams = _Beams(
        np.zeros((count, size), beam_loops.PATH),
        np.zeros((count, size)),
        np.ones(count, np.int64),
        np.ones(count, np.int64),
        np.full(count, -np.inf),
        decoder.longest(settings.max_rate),
        np.zeros(size, np.int64),
    )
    tables = words.for_steps(size, settings.threshold)
    beams.paths["state"], beams.paths["token"] = tables[2].start, -1
    step, lm_steps = decoder.steps(), [lm.steps() for lm in lms]
    shortest, found = settings.min_rate * decoder.seconds, [list[Found]() for _ in range(count)]
    going = owners = np.arange(count)
    parents, tokens, trails = (
        np.zeros((count, 1), int),
        np.full((count, 1), end),
        np.zeros((count, 1, 0, 4)),
    )
    best, power = np.full(count, -np.inf), settings.length_power  # Of those that have ended.
    while len(owners):
        length = trails.shape[2]
        log_probs, peaks = step(going, parents, tokens)
        log_probs = np.fmax(log_probs, _RULED_OUT)
        scores = (1 - ctc.weight) * log_probs.astype(float)
        for lm_step in lm_steps:
            scores += settings.neural_weight * lm_step(going, parents, tokens).log_probs
        scores[..., :end] += settings.token_score
        is_early = length < shortest[owners, None]
        if settings.end_threshold:
            rival = log_probs[..., :end].max(axis=2)
            is_early = is_early | (log_probs[..., end] < settings.end_threshold * rival)
        scores[..., end] += _RULED_OUT * is_early
        joint_loops.extend(
            length, owners, scores, _candidates(scores, size), trails, ctc, beams, tables
        )

        width, rows = max(beams.counts[owners].max(), 1), np.arange(len(owners))[:, None]
        paths = beams.paths[owners, :width]
        is_path = np.arange(width) < beams.counts[owners, None]
        parents = (paths["link"] * is_path).astype(int)
        tokens = np.where(is_path & (paths["token"] >= 0), paths["token"], end).astype(int)
        own = np.exp(log_probs[rows, parents, tokens])
        added = np.stack(
            [tokens, peaks[rows, parents, 0], own, beams.gains[owners, :width]], axis=2
        )
        trails = np.concatenate([trails[rows, parents], added[:, :, None]], axis=2)
        for at, place in np.argwhere(is_path & (tokens == end)).tolist():
            trail, row = trails[at, place], owners[at]
            kept = length - (0 if ctc.weight else looped(trail, length))
            found[row].append(Found(trail[:kept].copy(), float(trail[:, SCORE].sum())))
            best[row] = max(best[row], paths["score"][at, place] / (length + 1) ** power)
        beams.floors[:] = best * (length + 2) ** power - settings.threshold
        for at in np.flatnonzero(beams.going[owners] == 0).tolist():
            if not found[
                owners[at]
            ]:  # No path could go on or end, as a closed vocabulary may have it.
                found[owners[at]].append(Found(trails[at, 0, :-1], 0.0))
        going = np.flatnonzero(beams.going[owners])
        owners = owners[going]
        width = beams.going[owners].max(initial=0)
        parents, tokens, trails = (
            np.ascontiguousarray(one[going, :width]) for one in (parents, tokens, trails)
        )
    return found


def score_by_ctc(emissions: Emissions, sequences: Sequence[Sequence[int]]) -> NDArray[np.float64]:
    """The log-probability of each, over all its paths."""
    from sonant.kernels import prefix_loops as loops

    heard, frames = _heard(emissions.frames), len(emissions.frames)
    states, totals = np.empty((2, 2, frames + 1)), np.zeros(len(sequences))
    for at, ids in enumerate(sequences):
        loops.start(heard[-1], frames, states[0])
        for turn, (last, token) in enumerate(itertools.pairwise([-1, *ids])):
            state, new = states[turn & 1], states[~turn & 1]
            gained = loops.advance(state, heard[token], heard[-1], frames, token == last, new)
            totals[at] += math.log(gained) if gained > 0 else _RULED_OUT
        totals[at] += math.log(loops.ending(states[len(ids) & 1], frames))
    return totals


def _heard(log_probs: NDArray[np.float32]) -> NDArray[np.float32]:  # (T, V + 1) → (V + 1, T)
    from sonant.kernels.prefix_loops import LOWEST_LOG

    return np.exp(np.fmax(log_probs.T, LOWEST_LOG), order="C", dtype=np.float32)


def _candidates(scores: NDArray[np.float64], size: int) -> Ints:
    """Each path's likeliest tokens, the best first, since those raise the cutoff."""
    tried = max(3 * size // 2, _FEWEST_TRIED)
    if scores.shape[2] <= 2 * tried:
        return (-scores).argsort(axis=2)
    best = (-scores).argpartition(tried, axis=2)[..., :tried]
    return np.take_along_axis(best, (-np.take_along_axis(scores, best, 2)).argsort(axis=2), 2)


def _start_ctc(
    weight: float, emissions: Sequence[Emissions] | None, decoder: Sequences, size: int
) -> _Ctc:
    from sonant.kernels.prefix_loops import start

    if not (weight and emissions):
        unused = np.empty((2, len(decoder.frames), size, 2, 0))
        return _Ctc(0.0, np.empty((0, 0, 0), np.float32), decoder.frames, unused)
    frames = decoder.frames
    heard = np.zeros((len(frames), emissions[0].frames.shape[1], frames.max()), np.float32)
    states = np.empty((2, len(frames), size, 2, frames.max() + 1))
    for row, one in enumerate(emissions):
        ordered = one.frames[::-1] if decoder.is_backward else one.frames
        heard[row, :, : len(ordered)] = _heard(ordered)
        start(heard[row, -1], len(ordered), states[0, row, 0])
    return _Ctc(weight, heard, frames, states)
