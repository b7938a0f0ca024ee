"""Alignment kernels: Viterbi search through a graph, for `search/forced_alignment`, and the EM
alignment of letters with phones, for the G2P model in `text/g2p`."""

from typing import Any

import numpy as np

from sonant.kernels.runtime.jit import Array, compiled, inlined


@compiled
def viterbi(
    emissions: Array,  # (T, classes)
    graph: Any,
    low: Array,  # (T,): the first state of each frame's band, which never decreases
    offsets: Array,  # (T + 1,): where each frame's band begins in `backpointers`
    backpointers: Array,  # Scratch: the best incoming arc of each state of each band
    columns: Array,  # Scratch (2, states), all -inf: the scores of two frames
    path: Array,  # Output (T,): each frame's state
) -> float:
    """Find the best path from the first state to the last, and return its score.

    A state of class -1 is non-emitting: it takes no frame, and its arcs come from earlier states.
    Each frame is limited to a band of states.
    """
    columns[1, 0], previous_low = 0.0, 0
    for t in range(len(emissions)):
        current, previous = columns[t & 1], columns[~t & 1]
        for state in range(low[t], low[t] + offsets[t + 1] - offsets[t]):
            label, best, best_arc = graph.classes[state], -np.inf, 0
            scores, floor = (previous, previous_low) if label >= 0 else (current, low[t])
            for arc in range(graph.arcs[state], graph.arcs[state + 1]):
                source = graph.sources[arc]
                if source >= floor and scores[source] + graph.weights[arc] > best:
                    best, best_arc = scores[source] + graph.weights[arc], arc - graph.arcs[state]
            current[state] = best + emissions[t, label] if label >= 0 else best
            backpointers[offsets[t] + state - low[t]] = best_arc
        previous_low = low[t]
    t, state = len(emissions) - 1, len(graph.classes) - 1
    total = float(columns[t & 1, state])
    while t >= 0 and total > -np.inf:
        source = graph.sources[graph.arcs[state] + backpointers[offsets[t] + state - low[t]]]
        if graph.classes[state] >= 0:
            path[t], t = state, t - 1
        state = source
    return total


@inlined
def _hash_pair(table: Array, letter: int, chunk: int) -> int:
    return (letter * 1_000_003 + chunk) * -0x61C8864680B583EB >> 32 & len(table) - 1


@compiled
def g2p_em_step(
    letters: Array,  # Those of all the words, end to end
    chunks: Array,  # (phones + 1, longest + 1): the id of the n phones from each position
    bounds: Array,  # (words + 1, 2): where each word's letters and phones begin
    weights: Array,  # The weight of each (letter, chunk) pair, in a hashed table
    priors: Array,  # The prior of each length of chunk
    lattice: Array,  # Scratch (2, most letters + 1, most phones + 1)
    counts: Array,  # Output: the pairs' expected counts are added to it
    alignment: Array,  # Output: the likeliest chunk of each letter
) -> None:
    """Take one step of expectation-maximisation, by the forward-backward algorithm. Each letter
    stands for a chunk of zero or more phones."""
    forward, backward = lattice[0], lattice[1]
    for word in range(len(bounds) - 1):
        letter, phone = bounds[word, 0], bounds[word, 1]
        num_letters, num_phones = bounds[word + 1, 0] - letter, bounds[word + 1, 1] - phone
        for i in range(num_letters + 1):
            for j in range(num_phones + 1):
                forward[i, j], backward[i, j] = i == j == 0, i == num_letters and j == num_phones
        for i in range(num_letters - 1, -1, -1):
            for j in range(num_phones + 1):
                for n in range(min(len(priors), num_phones - j + 1)):
                    cell = _hash_pair(weights, letters[letter + i], chunks[phone + j, n])
                    backward[i, j] += priors[n] * weights[cell] * backward[i + 1, j + n]
        pos = 0
        for i in range(num_letters):
            best, length = -1.0, 0
            for j in range(num_phones + 1):
                for n in range(min(len(priors), num_phones - j + 1) if forward[i, j] else 0):
                    cell = _hash_pair(weights, letters[letter + i], chunks[phone + j, n])
                    alpha = forward[i, j] * priors[n] * weights[cell]
                    forward[i + 1, j + n] += alpha
                    counts[cell] += alpha * backward[i + 1, j + n] / (backward[0, 0] + 1e-300)
                    if j == pos and alpha * backward[i + 1, j + n] > best:
                        best, length = alpha * backward[i + 1, j + n], n
            alignment[letter + i], pos = chunks[phone + pos, length], pos + length
