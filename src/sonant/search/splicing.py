"""Forward-backward search: joining the start of one direction's hypothesis to the end of the
other's, since each is surest where it began (Mimura et al., 2018)."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from sonant.search.stepping import PEAK, SCORE, TOKEN, Found


def splices(forward: Sequence[Found], backward: Sequence[Found]) -> Iterator[Found]:
    """Both are in reading order. They meet at a token that they share, if the forward decoder
    heard it between where the backward one heard its neighbours."""
    for (left, _), (right, _) in itertools.product(forward, backward):
        bounds = np.concatenate([[-np.inf], right[:, PEAK], [np.inf]])
        peaks = left[:, PEAK, None]
        meets = (
            (left[:, TOKEN, None] == right[:, TOKEN])
            & (bounds[:-2] <= peaks)
            & (peaks <= bounds[2:])
        )
        starts = left[:, SCORE].cumsum() - left[:, SCORE]
        ends = right[:, SCORE].sum() - right[:, SCORE].cumsum()
        totals = starts[:, None] + np.maximum.outer(left[:, SCORE], right[:, SCORE]) + ends
        best: dict[bytes, tuple[int, int]] = {}  # Most places give the same tokens.
        for i, j in np.argwhere(meets)[(-totals[meets]).argsort(kind="stable")].tolist():
            best.setdefault(left[:i, TOKEN].tobytes() + right[j:, TOKEN].tobytes(), (i, j))
        for i, j in best.values():
            yield Found(np.concatenate([left[: i + 1], right[j + 1 :]]), float(totals[i, j]))
