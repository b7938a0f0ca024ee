"""Looking things up in a back-off n-gram model. `lm.ngram.Tables` describes its arrays."""

from typing import Any

import numpy as np

from sonant.kernels.compiling import Array, compiled, inlined, whole


@inlined
def find(values: Array, low: int, high: int, wanted: int) -> int:
    """The place of `wanted` in the sorted `values[low:high]`, or -1."""
    low, count = whole(low), whole(high - low)
    while count > 1:
        half = count >> 1
        low += half if values[low + half] <= wanted else 0
        count -= half
    return low if count and values[low] == wanted else -1


@inlined
def _back_off(lm: Any, state: int, word: int) -> tuple[float, int, int]:
    """The back-offs paid on the way to a context that `word` follows, that, and the n-gram."""
    paid = 0.0
    while state:
        node = find(lm.word, lm.children[state], lm.children[state + 1], word)
        if node >= 0:
            return paid, state, node
        paid, state = paid + lm.backoff[state], whole(lm.shorter[state])
    return paid, state, word + 1


@compiled
def step(lm: Any, state: int, word: int) -> tuple[float, int]:
    """The log10 probability of `word` in `state`, and the state after it."""
    paid, state, node = _back_off(lm, state, word)
    score = paid + lm.log10[node]
    if node >= len(lm.backoff):  # An n-gram of the highest order is no context.
        node = _back_off(lm, whole(lm.shorter[state]), word)[2]
        node = node if node < len(lm.backoff) else 0
    # Histories that predict alike share one state, so that a search can merge them.
    while node and lm.children[node] == lm.children[node + 1] and lm.backoff[node] == 0:
        node = whole(lm.shorter[node])
    return score, node


@compiled
def link(lm: Any) -> None:
    """Fill in `shorter`, and the probabilities of n-grams that are there only as contexts."""
    for parent in range(1, len(lm.backoff)):
        for node in range(lm.children[parent], lm.children[parent + 1]):
            if node < len(lm.backoff):
                paid, _, found = _back_off(lm, whole(lm.shorter[parent]), whole(lm.word[node]))
                lm.shorter[node] = found
                if np.isnan(lm.log10[node]):
                    lm.log10[node] = lm.backoff[parent] + paid + lm.log10[found]


@compiled
def step_each(lm: Any, states: Array, words: Array, scores: Array) -> None:
    """Move each state on by its word. A state of -1 goes on from the one before it, and a word
    of -1 is impossible."""
    for at in range(len(words)):
        state = states[at] if states[at] >= 0 else states[at - 1]
        scores[at], states[at] = step(lm, state, words[at]) if words[at] >= 0 else (-np.inf, state)
