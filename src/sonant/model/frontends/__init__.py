"""Frontends turn audio into frames. Importing one registers it."""

from sonant.compat.wav2letter import arch
from sonant.model.frontends import non_audio, spectral, waveform

__all__ = ["arch", "non_audio", "spectral", "waveform"]
