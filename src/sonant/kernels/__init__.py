"""Compiled loops for the CPU, each beside a tensor version that runs anywhere."""
