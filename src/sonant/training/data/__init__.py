"""Training data: splits, datasets, batch samplers, the loader and feature caches."""
