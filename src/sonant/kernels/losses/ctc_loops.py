"""The compiled forward-backward algorithm of the CTC loss, which `ctc_loss` wraps for autograd.

Position u of a transcript has two states: the blank before token u, and that token. The forward
pass works with log-probabilities, over the band of positions from which a path can still reach the
end. Wherever two paths merge, it records their log-odds. The backward pass then needs no second
table: it sends the posterior probability back through those merges, from the last frame to the
first, and visits only the few positions that still hold some.

All rows have a margin of `LANES` columns on each side, so position u is column `LANES + u`.
"""

import math

import numpy as np

from sonant.kernels import LANES
from sonant.kernels.runtime.jit import Array, inlined
from sonant.kernels.runtime.simd import add_to, load, logaddexp, maximum, sigmoid, store, zeros
from sonant.kernels.runtime.threads import parallel_for

NUM_ROWS = 4
"""The number of rows in a thread's scratch space, which are these:"""
_BLANK, _TOKEN, _EMITTED, _MAY_SKIP = range(NUM_ROWS)
_LOG_ZERO = np.float32(-1e30)
_MIN_POSTERIOR = np.float32(1e-10)  # Less than this is dropped. Sums of such would be rounded away.


@inlined
def _forward(log_probs: Array, tokens: Array, blank: int, rows: Array, odds: Array) -> None:
    """Leave each state's log-probability after the last frame in `rows`.

    Row 2t of `odds` gets the log-odds that a path into the blank of frame t was already there, and
    row 2t + 1 the same for the token.
    """
    frames, count = len(log_probs), len(tokens)
    for c in range(0, rows.shape[1], LANES):
        for row in (_BLANK, _TOKEN, _EMITTED):
            store(rows, row, c, zeros(LANES) + _LOG_ZERO)
        store(rows, _MAY_SKIP, c, zeros(LANES))
    for u in range(1, count):  # A blank must come between two equal tokens.
        rows[_MAY_SKIP, LANES + u] = tokens[u] != tokens[u - 1]
    rows[_BLANK, LANES] = 0
    for t in range(frames):
        first, last = max(count - frames + t, 0) // LANES * LANES, min(count, t)
        for u in range(first, min(last + 1, count)):
            rows[_EMITTED, np.uint64(LANES + u)] = log_probs[np.uint64(t), np.uint64(tokens[u])]
        blank_score = maximum(_LOG_ZERO, zeros(LANES) + log_probs[t, blank])
        # Going down, each vector is replaced only after the one above has read it.
        for c in range(LANES + last // LANES * LANES, first, -LANES):
            blanks, previous = load(rows, _BLANK, c, LANES), load(rows, _TOKEN, c - 1, LANES)
            into_blank = logaddexp(blanks, previous)
            barrier = (1 - load(rows, _MAY_SKIP, c, LANES)) * _LOG_ZERO
            stayed, entered = load(rows, _TOKEN, c, LANES), maximum(into_blank + barrier, blanks)
            token_scores = maximum(_LOG_ZERO, load(rows, _EMITTED, c, LANES))
            store(rows, _BLANK, c, into_blank + blank_score)
            store(rows, _TOKEN, c, logaddexp(stayed, entered) + token_scores)
            store(odds, 2 * t, c, blanks - previous)
            store(odds, 2 * t + 1, c, stayed - entered)


@inlined
def _backward(tokens: Array, blank: int, rows: Array, odds: Array, gradient: Array) -> None:
    """Subtract the posteriors from `gradient`. `rows` starts with those of the last frame."""
    first, last = max(len(tokens) - 1, 0), len(tokens)
    for t in range(len(gradient) - 1, -1, -1):
        positions, first, last = range(first, last + 1), last, first
        for u in positions:
            for state in (_BLANK, _TOKEN):
                posterior = rows[state, LANES + u]
                if posterior < _MIN_POSTERIOR:
                    rows[state, LANES + u] = 0
                else:
                    gradient[t, tokens[u] if state == _TOKEN else blank] -= posterior
                    first, last = min(first, u), max(last, u)
        for c in range(LANES + first // LANES * LANES, LANES + last + 1, LANES):
            in_token = load(rows, _TOKEN, c, LANES)
            stayed = in_token * sigmoid(load(odds, 2 * t + 1, c, LANES))
            entered = in_token - stayed
            from_either = entered * load(rows, _MAY_SKIP, c, LANES)
            merged = load(rows, _BLANK, c, LANES) + from_either
            from_blank = merged * sigmoid(load(odds, 2 * t, c, LANES))
            store(rows, _BLANK, c, from_blank + (entered - from_either))
            store(rows, _TOKEN, c, stayed)
            add_to(rows, _TOKEN, c - 1, merged - from_blank)
        first = max(first - 1, 0)


@parallel_for
def ctc_forward_backward(
    thread: int, b: int, _: int, log_probs: Array, lengths: Array, tokens: Array, starts: Array,
    blank: int, losses: Array, gradient: Array, scratch: Array,
) -> None:  # fmt: skip
    """Write the CTC loss of utterance `b` to `losses`, and its gradient to `gradient`, which must
    start as zeros. Each thread's `scratch` has `NUM_ROWS` rows, and two more for each frame."""
    target = tokens[starts[b] : starts[b + 1]]
    rows, odds = scratch[thread, :NUM_ROWS], scratch[thread, NUM_ROWS:]
    _forward(log_probs[b, : lengths[b]], target, blank, rows, odds)
    end = LANES + len(target)
    total = np.logaddexp(rows[_BLANK, end], rows[_TOKEN, end - 1])
    losses[b] = np.inf if total < _LOG_ZERO / 2 else -total
    if total >= _LOG_ZERO / 2:  # It is neither impossible nor NaN.
        share = 1 / (1 + math.exp(rows[_TOKEN, end - 1] - rows[_BLANK, end]))
        for c in range(0, rows.shape[1], LANES):
            store(rows, _BLANK, c, zeros(LANES))
            store(rows, _TOKEN, c, zeros(LANES))
        rows[_BLANK, end], rows[_TOKEN, end - 1] = share, 1 - share
        _backward(target, blank, rows, odds, gradient[b, : lengths[b]])
