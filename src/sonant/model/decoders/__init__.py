"""Networks that predict each token from those before it. Importing one registers it."""

from sonant.model.decoders import attention, lstm, stateless, transformer

__all__ = ["attention", "lstm", "stateless", "transformer"]
