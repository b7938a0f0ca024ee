"""The best path through a graph of states. `search.graph` lays out the arguments.

Pairing each letter of a word with the few phones that it stands for.
"""

from typing import Any

import numpy as np

from sonant.kernels.runtime.jit import Array, compiled, inlined


@compiled
def viterbi(
    frames: Array,  # (T, classes)
    graph: Any,
    low: Array,  # (T,) the first state that each frame may be in, which never falls
    rows: Array,  # (T + 1,) where each frame's states begin in `came_by`, and so how many it has
    came_by: Array,  # For each of those, which of its arcs was the best.
    columns: Array,  # (2, states), all -inf
    path: Array,  # (T,) is given each frame's state
) -> float:
    """From state 0 to the last state. One of class -1 takes no frame, and its arcs come from
    earlier states."""
    columns[1, 0], floor_before = 0.0, 0
    for t in range(len(frames)):
        now, before = columns[t & 1], columns[~t & 1]
        for state in range(low[t], low[t] + rows[t + 1] - rows[t]):
            heard, best, chosen = graph.classes[state], -np.inf, 0
            scores, floor = (before, floor_before) if heard >= 0 else (now, low[t])
            for arc in range(graph.arcs[state], graph.arcs[state + 1]):
                source = graph.sources[arc]
                if source >= floor and scores[source] + graph.weights[arc] > best:
                    best, chosen = scores[source] + graph.weights[arc], arc - graph.arcs[state]
            now[state] = best + frames[t, heard] if heard >= 0 else best
            came_by[rows[t] + state - low[t]] = chosen
        floor_before = low[t]
    t, state = len(frames) - 1, len(graph.classes) - 1
    total = float(columns[t & 1, state])
    while t >= 0 and total > -np.inf:
        source = graph.sources[graph.arcs[state] + came_by[rows[t] + state - low[t]]]
        if graph.classes[state] >= 0:
            path[t], t = state, t - 1
        state = source
    return total


@inlined
def _hash_pair(table: Array, letter: int, chunk: int) -> int:
    return (letter * 1_000_003 + chunk) * -0x61C8864680B583EB >> 32 & len(table) - 1


@compiled
def g2p_em_step(
    letters: Array,  # Every word's, end to end.
    chunks: Array,  # (phones + 1, widest + 1): a number for the phones that start at each place
    bounds: Array,  # (words + 1, 2): where each word's letters and phones begin
    weights: Array,  # A hashed table over (letter, chunk), to which `counts` is the successor.
    priors: Array,  # By the length of a chunk.
    lattice: Array,  # (2, longest word + 1, most phones + 1), to work in
    counts: Array,
    chosen: Array,  # For each letter, its likeliest chunk.
) -> None:
    """One step of expectation-maximisation, by the forward-backward algorithm."""
    forward, backward = lattice[0], lattice[1]
    for word in range(len(bounds) - 1):
        letter, phone = bounds[word, 0], bounds[word, 1]
        height, width = bounds[word + 1, 0] - letter, bounds[word + 1, 1] - phone
        for i in range(height + 1):
            for j in range(width + 1):
                forward[i, j], backward[i, j] = i == j == 0, i == height and j == width
        for i in range(height - 1, -1, -1):
            for j in range(width + 1):
                for n in range(min(len(priors), width - j + 1)):
                    cell = _hash_pair(weights, letters[letter + i], chunks[phone + j, n])
                    backward[i, j] += priors[n] * weights[cell] * backward[i + 1, j + n]
        place = 0
        for i in range(height):
            best, length = -1.0, 0
            for j in range(width + 1):
                for n in range(min(len(priors), width - j + 1) if forward[i, j] else 0):
                    cell = _hash_pair(weights, letters[letter + i], chunks[phone + j, n])
                    reach = forward[i, j] * priors[n] * weights[cell]
                    forward[i + 1, j + n] += reach
                    counts[cell] += reach * backward[i + 1, j + n] / (backward[0, 0] + 1e-300)
                    if j == place and reach * backward[i + 1, j + n] > best:
                        best, length = reach * backward[i + 1, j + n], n
            chosen[letter + i], place = chunks[phone + place, length], place + length
