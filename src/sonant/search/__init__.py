"""Searches. They see arrays and scorers, never a model. Importing one registers it."""

from sonant.search import beam, joint, rescoring, transducer

__all__ = ["beam", "joint", "rescoring", "transducer"]
