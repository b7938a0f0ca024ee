"""One step of the search that goes a token at a time. `search.stepping` lays out its arguments.

Words are followed, and the beam is kept, just as in the search that goes a frame at a time.
"""

import math
from typing import Any

import numpy as np

from sonant.kernels import prefix_loops
from sonant.kernels.beam_loops import THE_END, enter, prune
from sonant.kernels.compiling import Array, compiled, inlined, whole
from sonant.kernels.repeating_loops import looped


@inlined
def _by_ctc(ctc: Any, row: int, state: Array, token: int, last: int) -> float:
    """The weighted score that CTC gives the token."""
    if not ctc.weight:
        return 0.0
    if token == ctc.heard.shape[1] - 1:
        return float(ctc.weight * math.log(prefix_loops.ending(state, ctc.frames[row])))
    gained = prefix_loops.gain(state, ctc.heard[row, token], ctc.frames[row], token == last)
    return float(ctc.weight * math.log(gained) if gained > 0 else -np.inf)


@compiled
def extend(
    length: int,
    owners: Array,  # (A,) the utterances that are still going
    scores: Array,  # (A, K, V + 1) from the networks
    candidates: Array,  # (A, K, C) the tokens to try
    trails: Array,  # (A, K, length or more, 2 or more), for `looped`
    ctc: Any,
    beams: Any,
    words: Any,
) -> None:
    """Replace each utterance's paths with their best extensions, those that have ended last.
    A path's `link` is the place of its parent."""
    trie, lm, rules, work = words
    tally, end = work.tally[0], scores.shape[2] - 1
    for a in range(len(owners)):
        row = owners[a]
        paths, before, after = (
            beams.paths[row],
            ctc.states[length & 1, row],
            ctc.states[~length & 1, row],
        )
        tally.count, tally.best, tally.cutoff = 0, -np.inf, beams.floors[row]
        for k in range(beams.going[row]):
            path = paths[k]
            path.link, path.history, beams.last[k] = k, k, path.token  # No two paths are merged.
            must_end = length >= beams.longest[row] or (
                not ctc.weight and looped(trails[a, k], length) > 0
            )
            for turn in range(1 if must_end else candidates.shape[2]):
                token = whole(end if must_end else candidates[a, k, turn])
                score = path.score + scores[a, k, token]
                if score + rules.slack >= tally.cutoff:
                    score += _by_ctc(ctc, row, before[k], token, whole(path.token))
                    enter(work, trie, lm, rules, path, THE_END if token == end else token, score)
        count = prune(work, work.beam)
        first, last = 0, count
        for at in range(count):
            path = work.beam[at]
            token, parent = whole(end if path.token == THE_END else path.token), path.link
            gained = _by_ctc(ctc, row, before[parent], token, beams.last[parent])
            place = last - 1 if token == end else first
            first, last = first + (token != end), last - (token == end)
            paths[place], beams.gains[row, place] = path, scores[a, parent, token] + gained
            if ctc.weight and token != end:
                heard, is_repeat = ctc.heard[row], token == beams.last[parent]
                prefix_loops.advance(
                    before[parent],
                    heard[token],
                    heard[end],
                    ctc.frames[row],
                    is_repeat,
                    after[place],
                )
        beams.going[row], beams.counts[row] = first, count
