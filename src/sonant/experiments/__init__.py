"""Whole workflows, built from training and recognition."""
