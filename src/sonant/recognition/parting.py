"""Parting timed things at the best breaks, until each group will do."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray


def part(
    merits: NDArray[np.float64], needs_parting: Callable[[int, int], bool]
) -> Iterator[tuple[int, int]]:
    """Groups in order, each as its first item and one past its last. `merits[i]` is how good a
    break after item i would be. Of breaks that are about as good, the middle one is taken."""
    waiting = [(0, len(merits) + 1)]
    while waiting:
        first, last = waiting.pop()
        if last - first > 1 and needs_parting(first, last):
            off_centre = np.abs(np.linspace(-1, 1, last - first + 1)[1:-1])
            at = first + 1 + int((merits[first : last - 1] - 0.1 * off_centre**2).argmax())
            waiting += [(at, last), (first, at)]
        else:
            yield first, last
