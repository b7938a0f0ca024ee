"""Decoder networks, which predict each token from those before it.

Attention heads, transducers and neural LMs use them. Importing one registers its kind.
"""

from sonant.model.decoders import attention, lstm, stateless, transformer

__all__ = ["attention", "lstm", "stateless", "transformer"]
