"""Work on a sequence that arrives in parts, with the result that the whole would give."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sonant.audio.features import Features
from sonant.audio.reading import Samples

_PRIOR_SECONDS, _PRIOR_DEVIATION = 1.0, 3.0
# A filter like that of soxr, for whole recordings: flat to 91% of the band, and then −90 dB.
_HALF_FILTER, _CUTOFF, _KAISER, _MAX_PHASES = 64, 0.955, 9.0, 1024


@dataclass(frozen=True)
class Reach:
    """An output stands for `stride` inputs, and also reads some before and after those."""

    stride: int
    before: int = 0
    after: int = 0


class Sliding:
    """Runs a function again on what it needs of the past, and keeps the outputs that are new."""

    def __init__(self, compute: Callable[[NDArray[Any]], NDArray[Any]], reach: Reach) -> None:
        self._compute, self._reach = compute, reach
        self._held: list[NDArray[Any]] = []
        self._given = 0  # Of the outputs for what is held.

    def __call__(self, inputs: NDArray[Any], is_last: bool) -> NDArray[Any]:
        reach, held = self._reach, np.concatenate([*self._held, inputs])
        outputs = self._compute(held)
        ready = len(outputs) if is_last else max(len(held) - reach.after, 0) // reach.stride
        new, self._given = (
            outputs[self._given : ready],
            min(ready, 1 + reach.before // reach.stride),
        )
        self._held = [held[(ready - self._given) * reach.stride :]]
        return new


class Resampler:
    """A windowed sinc that waits only for its own length. soxr's stream holds back up to 120 ms."""

    def __init__(self, old: int, new: int) -> None:
        old = int(old)  # Sound cards' libraries give their rates as floats.
        self._up, self._down = (rate // math.gcd(old, new) for rate in (new, old))
        narrowing = min(new / old, 1)
        self._half = half = math.ceil(_HALF_FILTER / narrowing) if old != new else 0
        self.delay = half / old
        phases = min(self._up, _MAX_PHASES)
        times = np.arange(1 - half, half + 1) - np.arange(phases)[:, None] / phases
        filters = np.sinc(_CUTOFF * narrowing * times) * np.i0(
            _KAISER * np.sqrt(1 - (times / max(half, 1)) ** 2)
        )
        self._filters = (filters / filters.sum(axis=1, keepdims=True)).astype(np.float32)
        self._held: Samples = np.zeros(max(half - 1, 0), np.float32)
        self._place = 0  # Of the next output's window in that, in parts of a sample.

    def __call__(self, samples: Samples, is_last: bool) -> Samples:
        if not self._half:
            return samples
        from sonant.kernels.resampling_loops import interpolate  # Importing numba takes a while.

        held = np.concatenate([self._held, samples, np.zeros(self._half * is_last, np.float32)])
        places = np.arange(self._place, (len(held) + 1 - 2 * self._half) * self._up, self._down)
        starts, parts = np.divmod(places, self._up)
        used, self._place = divmod(self._place + len(places) * self._down, self._up)
        self._held = held[used:]
        return interpolate(held, starts, self._filters, parts * len(self._filters) // self._up)


class RunningNormaliser:
    """Normalises each frame by the frames up to it.

    The level is removed from the first frame on. Each bin's own mean, which is mostly the channel,
    is removed only as evidence gathers, or the first sounds would lose their shape.
    """

    def __init__(self, frame_seconds: float, log_range: float = np.inf) -> None:
        """Logarithms are kept within `log_range` of the largest so far."""
        self.prior, self.log_range = _PRIOR_SECONDS / frame_seconds, log_range
        self.prior_squares = self.prior * _PRIOR_DEVIATION**2
        self._count, self._peak, self._squares = 0, -np.inf, self.prior_squares
        self._sums = np.zeros(1)

    def __call__(self, features: Features) -> Features:
        if not self._count and len(features) and not np.ptp(features[0]):
            # Digital silence at the start would pass for the level, and so counts for nothing.
            silent = int((np.ptp(features, axis=1) == 0).cumprod().sum())
            return np.concatenate([np.zeros_like(features[:silent]), self(features[silent:])])
        if not len(features):
            return features
        peaks = np.maximum.accumulate(features.max(axis=1, initial=self._peak, keepdims=True))
        values = np.logaddexp(features, peaks - self.log_range).astype(float)
        counts = self._count + np.arange(1, len(values) + 1)[:, None]
        sums = self._sums + values.cumsum(axis=0)
        level = sums.mean(axis=1, keepdims=True) / counts
        values -= (sums + self.prior * level) / (counts + self.prior)
        squares = self._squares + np.square(values).mean(axis=1, keepdims=True).cumsum(axis=0)
        self._count, self._peak, self._squares = counts[-1, 0], peaks[-1, 0], squares[-1, 0]
        self._sums = sums[-1]
        return (values / np.sqrt(squares / (counts + self.prior))).astype(np.float32)
