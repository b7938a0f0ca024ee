"""The best path through a graph of states. `search.graph` lays out the arguments."""

from typing import Any

import numpy as np

from sonant.kernels.compiling import Array, compiled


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
