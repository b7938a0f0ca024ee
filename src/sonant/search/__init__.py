"""Decoding: greedy and beam searches, N-best rescoring, hotwords and forced alignment.

A search sees only NumPy arrays and scorers, never a model. Importing a search registers its kind.
"""

from sonant.search import beam, joint, rescoring, transducer

__all__ = ["beam", "joint", "rescoring", "transducer"]
