"""The encoders. Importing one registers it."""

from sonant.model.encoders import conformer, lean, transformer

__all__ = ["conformer", "lean", "transformer"]
