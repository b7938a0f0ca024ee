"""Networks that predict each token from those before it. Importing one registers it."""

from sonant.model.decoders import lstm, mocha, stateless, transformer

__all__ = ["lstm", "mocha", "stateless", "transformer"]
