"""The audio that an export is checked on, and what PyTorch makes of it."""

import numpy as np
import torch
from torch import Tensor

from sonant.audio.reading import Audio
from sonant.model.frontends.base import AudioFrontend
from sonant.model.model import Model
from sonant.model.taps import Taps


def probe(frontend: AudioFrontend, count: int) -> Tensor:  # (N,) or (N, C)
    """A buzz that swells and fades, in noise."""
    time = np.arange(count) / frontend.rate
    buzz = (140 * time + 5 * np.sin(7 * time)) % 1 - 0.5
    noise = np.random.default_rng(count).normal(0, 0.01, (count, frontend.channels))
    samples = (0.3 * buzz * np.sin(9 * time) ** 2)[:, None] + noise
    return torch.tensor(samples, dtype=torch.float32).squeeze(1)


def taps_of(model: Model, samples: Tensor) -> Taps:
    frontend = model.frontend
    assert isinstance(frontend, AudioFrontend)
    channels = samples.view(len(samples), -1).T.contiguous().numpy()
    features = frontend.extract(Audio.of_channels(list(channels), frontend.rate))
    return model(torch.from_numpy(features)[None], torch.tensor([len(features)]))
