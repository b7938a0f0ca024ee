"""The heads. Importing one registers it."""

from sonant.model.heads import ctc

__all__ = ["ctc"]
