"""Truecasing and punctuation restoration: putting back what text normalisation takes out."""
