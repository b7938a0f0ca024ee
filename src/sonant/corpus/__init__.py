"""Corpora: formats, splits, cached features and batches."""
