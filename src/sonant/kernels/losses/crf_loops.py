"""The compiled forward-backward algorithm over the denominator graph of CTC-CRF.

The graph holds every CTC path, weighted by a trigram LM of the tokens that the path spells. A state
is the last two tokens, `older` and `last`, and whether the path is in that last token or in a blank
after it. The id V, which is also the blank's, stands for the start of the utterance.

Few of the V² states are likely at any time, so each frame keeps a list of those within a beam of
its best. The passes work with probabilities, which are scaled to sum to 1 in each frame.
"""

import numpy as np

from sonant.kernels import LANES
from sonant.kernels.runtime.jit import Array, inlined
from sonant.kernels.runtime.simd import add_to, load, maximum, reduce_max, reduce_sum, store, zeros
from sonant.kernels.runtime.threads import parallel_for

ACTIVE = np.dtype([("older", "i2"), ("last", "i2"), ("in_blank", "f4"), ("in_token", "f4")])
"""An entry in a frame's list: two tokens, and the probabilities of their two states."""
NUM_TABLES = 3
"""The number of (V + 1, V + 1) tables in a thread's scratch space, which are these:"""
_BLANK, _TOKEN, _OTHER = range(NUM_TABLES)
_PROBS, _IS_TOUCHED = 0, 1  # The rows of `_OTHER`: a frame's probabilities, and the rows in use.


@inlined
def _advance(active: Array, trigram: Array, blank_prob: float, tables: Array) -> None:
    """Add to the tables where the paths in these states can go next, without the tokens' scores."""
    blanks, tokens, other = tables[_BLANK], tables[_TOKEN], tables[_OTHER]
    for i in range(len(active)):
        older, last, in_token = active[i].older, active[i].last, active[i].in_token
        total, weights = active[i].in_blank + in_token, trigram[older]
        # Only a path that has passed a blank may enter the same token again.
        repeated = tokens[last, last] + weights[last, last] * active[i].in_blank
        for c in range(0, tokens.shape[1], LANES):
            add_to(tokens, last, c, load(weights, last, c, LANES) * total)
        tokens[last, last] = repeated
        tokens[older, last] += in_token
        blanks[older, last] += total * blank_prob
        other[_IS_TOUCHED, older] = other[_IS_TOUCHED, last] = 1


@inlined
def _collect(tables: Array, beam: float, active: Array) -> tuple[int, float]:
    """Apply the tokens' scores, and move the likely states from the tables to `active`, scaled to
    sum to about 1. Return their number, and the sum that they were divided by."""
    blanks, tokens, other = tables[_BLANK], tables[_TOKEN], tables[_OTHER]
    sums = peaks = zeros(LANES)
    for row in range(len(tokens)):
        for c in range(0, tokens.shape[1] if other[_IS_TOUCHED, row] else 0, LANES):
            scored = load(tokens, row, c, LANES) * load(other, _PROBS, c, LANES)
            store(tokens, row, c, scored)
            scored += load(blanks, row, c, LANES)
            sums, peaks = sums + scored, maximum(peaks, scored)
    total, cutoff, count = reduce_sum(sums), beam * reduce_max(peaks), 0
    for row in range(len(tokens)):
        for c in range(0, tokens.shape[1] if other[_IS_TOUCHED, row] else 0, LANES):
            is_kept = reduce_max(load(tokens, row, c, LANES) + load(blanks, row, c, LANES)) > cutoff
            for last in range(c, min(c + LANES, len(tokens)) if is_kept else c):
                if blanks[row, last] + tokens[row, last] > cutoff:
                    entry, count = active[count], count + 1
                    entry.older, entry.last = row, last
                    entry.in_blank = blanks[row, last] / total
                    entry.in_token = tokens[row, last] / total
            store(tokens, row, c, zeros(LANES))
            store(blanks, row, c, zeros(LANES))
        other[_IS_TOUCHED, row] = 0
    return count, total


@parallel_for
def crf_denominator(
    thread: int, b: int, _: int, probs: Array, lengths: Array, trigram: Array, beam: float,
    totals: Array, posteriors: Array, tables: Array, active: Array, frames: Array,
) -> None:  # fmt: skip
    """Write the log of the total weight of utterance `b`'s paths to `totals`, and each output's
    posterior probability in each frame to `posteriors`, which must start as zeros.

    `trigram[older, last]` has the weight of each next token, padded with zeros to whole vectors.
    Each thread has `tables` of zeros, room in `active` for every state of every frame, and in
    `frames`, a row for the start of each frame's list and for its scale.
    """
    probs, posteriors, length, blank = probs[b], posteriors[b], lengths[b], len(trigram) - 1
    tables, active, frames = tables[thread], active[thread], frames[thread]
    blanks, tokens = tables[_BLANK], tables[_TOKEN]
    active[0].older, active[0].last, active[0].in_blank, active[0].in_token = blank, blank, 1, 0
    start, end, log_total = 0, 1, 0.0
    for t in range(length):
        for token in range(blank):
            tables[_OTHER, _PROBS, token] = probs[t, token]
        _advance(active[start:end], trigram, probs[t, blank], tables)
        count, total = _collect(tables, beam, active[end:])
        frames[t, 0], frames[t, 1] = start, total
        start, end, log_total = end, end + count, log_total + np.log(total)
    kept = 0.0
    for i in range(start, end):
        kept += active[i].in_blank + active[i].in_token
    totals[b] = log_total + np.log(kept)

    # Going back, an entry's forward probabilities are replaced by its backward ones.
    for i in range(start, end):
        posteriors[length - 1, blank] += active[i].in_blank / kept
        posteriors[length - 1, active[i].last] += active[i].in_token / kept
        active[i].in_blank = active[i].in_token = 1 / kept
    for t in range(length - 1, 0, -1):
        previous, scale = int(frames[t, 0]), 1 / frames[t, 1]
        for i in range(start, end):
            older, last = active[i].older, active[i].last
            blanks[older, last] = active[i].in_blank * probs[t, blank] * scale
            tokens[older, last] = active[i].in_token * probs[t, last] * scale * (last != blank)
        for i in range(previous, start):
            older, last, sums = active[i].older, active[i].last, zeros(LANES)
            repeated, tokens[last, last] = tokens[last, last], 0
            for c in range(0, tokens.shape[1], LANES):
                sums += load(trigram[older], last, c, LANES) * load(tokens, last, c, LANES)
            tokens[last, last], from_either = repeated, reduce_sum(sums) + blanks[older, last]
            from_blank = from_either + trigram[older, last, last] * repeated
            from_token = from_either + tokens[older, last]
            posteriors[t - 1, blank] += active[i].in_blank * from_blank
            posteriors[t - 1, last] += active[i].in_token * from_token
            active[i].in_blank, active[i].in_token = from_blank, from_token
        for i in range(start, end):
            blanks[active[i].older, active[i].last] = tokens[active[i].older, active[i].last] = 0
        start, end = previous, start
