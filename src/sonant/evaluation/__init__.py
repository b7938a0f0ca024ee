"""Scoring a recogniser on a corpus: error rates, label errors and streaming latency."""
