"""Confidence intervals of error rates, in percent."""

import math

Interval = tuple[float, float]
_Z_95 = 1.959964


def wilson_interval(errors: float, total: int) -> Interval:
    """Wilson's 95% interval of a rate, in percent. Insertions can make the errors outnumber the
    words, and they are then taken for a Poisson count."""
    total, square = max(total, 1), _Z_95**2
    is_share = errors <= total
    variance = errors * (1 - errors / total) if is_share else errors
    centre, reach = errors + square / 2, _Z_95 * math.sqrt(variance + square / 4)
    scale = 100 / (total + square * is_share)
    return (scale * (centre - reach) if errors else 0.0), scale * (centre + reach)


def widen_to_wilson(interval: Interval, errors: float, total: int) -> Interval:
    """Resampling finds no spread among few or faultless utterances, though the rate is no surer
    than if every word had been drawn on its own."""
    low, high = wilson_interval(errors, total)
    return min(interval[0], low), max(interval[1], high)


def format_interval(interval: Interval, sign: str = "") -> str:
    """With one decimal, or as many more as it takes for the two ends to differ."""
    low, high = interval
    digits = next((n for n in range(1, 6) if round(low, n) != round(high, n)), 6)
    return f"{low:{sign}.{digits}f} to {high:{sign}.{digits}f}"
