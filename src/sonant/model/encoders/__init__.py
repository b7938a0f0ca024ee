"""The encoders. Importing one registers it."""

from sonant.compat.wav2letter import arch
from sonant.model.encoders import base, conformer, pretrained, rnn

__all__ = ["arch", "base", "conformer", "pretrained", "rnn"]
