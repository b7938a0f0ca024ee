"""Frontends turn audio into frames. Importing one registers it."""

from sonant.model.frontends import (
    arch,
    classic,
    convolutional,
    logmel,
    stored,
    text,
    waveform,
    whisper,
)

__all__ = ["arch", "classic", "convolutional", "logmel", "stored", "text", "waveform", "whisper"]
