"""Feature normalisation that counts speech, and ignores however much silence surrounds it.

The tensor version serves batches on any device, and exported graphs. The NumPy version gives
the same for one utterance, in a fraction of the time.
"""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from sonant.audio.activity import opening

_BACKGROUND_SECONDS = 0.5  # A level that is held for this long is background.
_SMOOTHING_FRAMES = 3
# In nepers of power, which are 4.3 dB. Steady noise stays within the first of its background.
_LEAST_RISE, _FULL_RISE = 0.6, 4.0
_LEAST_WEIGHT = 1e-6  # If nothing stands out, all frames count alike.
_PRIOR_VARIANCE = 1.0  # Keeps steady noise from being scaled up to the contrast of speech.
_FAR = 1e4


def _reach(frame_seconds: float) -> int:
    return max(round(_BACKGROUND_SECONDS / frame_seconds / 2), 1)


def standardise_utterance_by_speech(
    features: NDArray[np.float32], frame_seconds: float
) -> NDArray[np.float32]:  # (T, F)
    bins = features.shape[1]
    level = features @ np.full(bins, 1 / bins, np.float32)
    window = np.full(_SMOOTHING_FRAMES, 1 / _SMOOTHING_FRAMES, np.float32)
    level = np.convolve(level - level.min(), window)[None]  # This adds a frame at each end.
    rise = level - opening(level, _reach(frame_seconds), np.zeros((1, 1), np.float32))
    weights = np.maximum(np.minimum(rise[0, 1:-1], _FULL_RISE) - _LEAST_RISE, _LEAST_WEIGHT)
    shares = weights / weights.sum()
    centred: NDArray[np.float32] = features - shares @ features
    centred /= np.sqrt(np.einsum("tf,tf->t", centred, centred) @ shares / bins + _PRIOR_VARIANCE)
    return centred


def standardise_by_speech(
    features: Tensor,  # (B, T, F) log spectra
    is_real: Tensor,  # (B, T, 1), false for padding, which comes out as zero
    frame_seconds: float,
) -> Tensor:
    """Remove each bin's mean and scale to about unit deviation, both measured over speech."""
    weights = speech_weights(features, is_real, frame_seconds)
    shares = weights / weights.sum(dim=1, keepdim=True)
    centred = features - (features * shares).sum(dim=1, keepdim=True)
    variance = (centred.square().mean(dim=2, keepdim=True) * shares).sum(dim=1, keepdim=True)
    return centred * (is_real / (variance + _PRIOR_VARIANCE).sqrt())


def speech_weights(features: Tensor, is_real: Tensor, frame_seconds: float) -> Tensor:  # (B, T, 1)
    """How far each frame's level rises above the background, up to a limit.

    The background is the morphological opening of the level: what is left when every peak
    narrower than `_BACKGROUND_SECONDS` is cut off. It follows steps exactly, so silence, hiss and
    hum get no weight, however loud or long they are.
    """
    reach = _reach(frame_seconds)
    level, is_real = features.mean(dim=2)[:, None], is_real.transpose(1, 2)  # (B, 1, T)
    # Beyond its ends, an utterance is taken to be as quiet as it ever is.
    lowest = level.where(is_real, _FAR).amin(dim=2, keepdim=True)
    level = F.pad((level - lowest) * is_real, [2 * reach + _SMOOTHING_FRAMES // 2] * 2)
    level = F.avg_pool1d(level, _SMOOTHING_FRAMES, 1)
    background = F.max_pool1d(-F.max_pool1d(-level, 2 * reach + 1, 1), 2 * reach + 1, 1)
    rise = (level[:, :, 2 * reach : -2 * reach] - background).clamp(_LEAST_RISE, _FULL_RISE)
    weights: Tensor = (rise - _LEAST_RISE).clamp(min=_LEAST_WEIGHT) * is_real
    return weights.transpose(1, 2)
