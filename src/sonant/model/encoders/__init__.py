"""The encoders. Importing one registers it."""

from sonant.model.encoders import conformer, lean, pretrained, transformer

__all__ = ["conformer", "lean", "pretrained", "transformer"]
