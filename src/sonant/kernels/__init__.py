"""Compiled loops for the CPU, each beside a tensor version that runs anywhere."""

LANES = 16
"""The loops that train take this many numbers at a time, and widths that are multiples of it."""
PATCH_BINS = 8
