"""One round of the transducer's search, which follows words as the other searches do."""

from typing import Any

import numpy as np

from sonant.kernels.beam_loops import enter, prune
from sonant.kernels.compiling import Array, compiled, whole


@compiled
def expand(
    owners: Array,  # (N,) each path's utterance, in order
    paths: Array,  # (N,)
    gains: Array,  # (N, V) what each token would add to it
    floors: Array,  # (B,) the least score worth keeping
    words: Any,
    out: Array,
) -> int:
    """Write each utterance's best paths with one more token, and return their count. A path's
    `link` is the place of its parent."""
    trie, lm, rules, work = words
    tally, count = work.tally[0], 0
    for at in range(len(paths)):
        if at == 0 or owners[at] != owners[at - 1]:
            tally.count, tally.best, tally.cutoff = 0, -np.inf, floors[owners[at]]
        path = paths[at]
        path.link, path.history = at, at  # No two paths are merged here.
        for token in range(gains.shape[1]):
            score = path.score + gains[at, token]
            if score + rules.slack >= tally.cutoff:
                enter(work, trie, lm, rules, path, whole(token), score)
        if at == len(paths) - 1 or owners[at] != owners[at + 1]:
            count += prune(work, out[count:])
    return count
