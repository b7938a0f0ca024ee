"""Transcripts: normalisation, output units and scoring."""
