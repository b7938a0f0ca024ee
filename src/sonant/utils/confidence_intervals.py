"""Confidence intervals of error rates, in percent: the bootstrap's and Wilson's."""

import math

import numpy as np
from numpy.typing import NDArray

Interval = tuple[float, float]
BOOTSTRAP_DRAWS = 2000
_Z_95 = 1.959964  # 95% of a normal distribution lies within this many standard deviations.


def wilson_interval(errors: float, total: int) -> Interval:
    """Return the 95% Wilson score interval of an error rate, in percent.

    Insertions can make the errors outnumber the words. They are then treated as a Poisson count.
    """
    total = max(total, 1)
    is_proportion = errors <= total
    variance = errors * (1 - errors / total) if is_proportion else errors
    centre = errors + _Z_95**2 / 2
    margin = _Z_95 * math.sqrt(variance + _Z_95**2 / 4)
    scale = 100 / (total + _Z_95**2 if is_proportion else total)
    return (scale * (centre - margin) if errors else 0.0), scale * (centre + margin)


def widen_to_wilson(interval: Interval, errors: float, total: int) -> Interval:
    """Widen a bootstrap interval so that it covers the Wilson interval.

    The bootstrap finds no spread if the utterances are few or have no errors, although the rate is
    no more certain than if every word had been sampled independently.
    """
    low, high = wilson_interval(errors, total)
    return min(interval[0], low), max(interval[1], high)


def bootstrap_interval(errors: NDArray[np.int64], lengths: NDArray[np.int64]) -> Interval:
    """Return the 95% interval of an error rate, given each utterance's errors and length.

    Utterances are resampled (Bisani and Ney, 2004), and the result is widened to cover Wilson's.
    """
    resampled = central_95(bootstrap_rates(errors, lengths))
    return widen_to_wilson(resampled, int(errors.sum()), int(lengths.sum()))


def bootstrap_rates(errors: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the error rates of `BOOTSTRAP_DRAWS` resamplings of the utterances."""
    # Utterances with equal counts are interchangeable, so a draw only says how many of each.
    distinct, counts = np.unique(np.stack([errors, lengths], 1), axis=0, return_counts=True)
    rng = np.random.default_rng(0)
    totals = rng.multinomial(len(errors), counts / len(errors), BOOTSTRAP_DRAWS) @ distinct
    return 100 * totals[:, 0] / np.maximum(totals[:, 1], 1)  # (draws, 2) -> (draws,)


def central_95(values: NDArray[np.float64]) -> Interval:
    """Return the interval that holds the middle 95% of `values`."""
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)
