"""Utilities that know nothing of speech."""
