"""Searches. They see arrays and scorers, never a model."""
