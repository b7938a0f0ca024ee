"""CPU kernels, compiled by numba. Those that training needs have a PyTorch version for any device.

Importing numba takes a while, so other modules import these inside the functions that call them.
Most kernels allocate nothing: the caller passes in their outputs and their scratch space.
"""

LANES = 16
"""The number of floats in a SIMD vector. Training kernels need widths that it divides."""
PATCH_BINS = 8
"""The number of frequency bins in a patch of the patch subsampling."""
INT8_CHUNK = 128
"""A linear layer can be quantised if its number of inputs is a multiple of this."""
