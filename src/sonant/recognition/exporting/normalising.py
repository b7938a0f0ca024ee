"""A frontend's ways to normalise features, as tensor operations on one utterance."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sonant.audio.speech_normalisation import standardise_by_speech
from sonant.model.frontends.base import AudioFrontend
from sonant.recognition.exporting.features import count_of

_LOWEST = -1e30
_MOST_FRAMES = 1 << 24  # Nearly two days, at the usual hop.


class Totals(NamedTuple):
    """What the running normaliser knows after each frame. Before any, it is all zeros."""

    frames: Tensor  # (T, 1), those since the first sound
    peak: Tensor  # (T, 1)
    sums: Tensor  # (T, F)
    squares: Tensor  # (T, 1)

    @classmethod
    def at_first(cls, bins: int) -> "Totals":
        return cls(*(torch.zeros(1, size, dtype=torch.double) for size in (1, 1, bins, 1)))


def normalised(frontend: AudioFrontend, features: Tensor) -> Tensor:  # (T, F)
    x = features.double()  # A sum over many samples needs the bits.
    match frontend.settings.normalise:
        case "speech":
            is_real = torch.ones_like(features[None, :, :1], dtype=torch.bool)
            return standardise_by_speech(features[None], is_real, frontend.axes.frame_seconds)[0]
        case "bins":
            x = x - x.mean(dim=0)
            x = x / (x.square().mean().sqrt() + 1e-3)
        case "utterance":
            x = x - x.mean()
            x = x / (x.square().mean() + 1e-7).sqrt()
        case "peak":
            x = x - x.mean()
            x = x / (peak := x.abs().max()).where(peak > frontend.QUIET, 1)
        case "local":
            (left, right), frames = frontend.context(), torch.arange(x.size(0))
            mean, variance = _moments(x, frames - left, frames + right + 1)
            x = (x - mean[:, None]) / (variance[:, None] + 1e-7).sqrt()
        case "windows":
            x = _by_windows(x, *frontend.context(), frontend.QUIET)
        case "running":
            return running(frontend, features, Totals.at_first(int(x.size(1))), _MOST_FRAMES)[0]
    return x.float()


def running(
    frontend: AudioFrontend, features: Tensor, before: Totals, most_frames: int
) -> tuple[Tensor, Totals]:
    own, x = frontend.running_normaliser(), features.double()
    top = x.amax(dim=1, keepdim=True)
    is_sound = before.frames + (top > x.amin(dim=1, keepdim=True)).double().cumsum(0) > 0
    frames = before.frames + is_sound.double().cumsum(0)
    peak = top.where(is_sound, _LOWEST).maximum(before.peak.where(before.frames > 0, _LOWEST))
    times = torch.arange(x.size(0))
    for power in range(most_frames.bit_length()):  # ONNX has no cumulative maximum.
        peak = peak.maximum(peak[(times - (1 << power)).clamp(min=0)])
    x = (x.logaddexp(peak - own.log_range) if own.log_range < torch.inf else x).where(is_sound, 0)
    sums = before.sums + x.cumsum(0)
    level = sums.mean(dim=1, keepdim=True) / frames.where(is_sound, 1)
    x = x - (sums + own.prior * level) / (frames + own.prior)
    squares = before.squares + x.square().mean(dim=1, keepdim=True).cumsum(0)
    x = x / ((own.prior_squares + squares) / (frames + own.prior)).sqrt()
    return x.float(), Totals(frames, peak, sums, squares)


def _by_windows(x: Tensor, size: int, hop: int, threshold: float) -> Tensor:
    count = ((count_of(x) - size).clamp(min=0) + hop - 1) // hop + 1
    starts, frames = hop * torch.arange(count), torch.arange(x.size(0))  # type: ignore[call-overload]
    mean, variance = _moments(x, starts, starts + size)
    scale = 1 / variance.sqrt().where(variance > threshold**2, 1)
    first, last = (frames - size) // hop + 1, frames // hop + 1
    factor, shift = (_means(one, first, last)[:, None] for one in (scale, scale * mean))
    return x * factor - shift


def _moments(x: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    mean, square = (_means(one.mean(dim=1), starts, ends) for one in (x, x.square()))
    return mean, (variance := square - mean.square()).where(variance > 0, 0)


def _means(values: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """Of so much of each span as exists."""
    starts, ends = starts.clamp(min=0), ends.minimum(count_of(values))
    sums = F.pad(values.cumsum(0), (1, 0))
    return (sums[ends] - sums[starts]) / (ends - starts).clamp(min=1)
