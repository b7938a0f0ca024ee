"""Frontends turn audio into frames. Importing one registers it."""

from sonant.model.frontends import classic, logmel, stored, text, waveform

__all__ = ["classic", "logmel", "stored", "text", "waveform"]
