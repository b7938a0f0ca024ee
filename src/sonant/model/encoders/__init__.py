"""The encoders. Importing one registers it."""

from sonant.model.encoders import conformer, convolutional, lean, pretrained, transformer

__all__ = ["conformer", "convolutional", "lean", "pretrained", "transformer"]
