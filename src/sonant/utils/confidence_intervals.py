"""Confidence intervals of error rates, in percent."""

import math

Interval = tuple[float, float]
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


def format_interval(interval: Interval, sign: str = "") -> str:
    """Format an interval with one decimal, or as many more as it takes for its ends to differ."""
    low, high = interval
    digits = next((n for n in range(1, 6) if round(low, n) != round(high, n)), 6)
    return f"{low:{sign}.{digits}f} to {high:{sign}.{digits}f}"
