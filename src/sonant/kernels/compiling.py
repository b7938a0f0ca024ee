"""How loops are compiled: on first use, and then cached on disk."""

from typing import Any

from numba import int64, njit
from numpy.typing import NDArray

Array = NDArray[Any]

# These loops allocate nothing, so numba's reference counting, which would take most of the time
# of a small function that is passed arrays, can be left out. Threads run them side by side.
OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
compiled = njit(cache=True, **OPTIONS)
inlined = njit(forceinline=True, no_cpython_wrapper=True, **OPTIONS)
"""For a function that only compiled code calls."""
whole = int64
"""Widens an integer, so that the function that it is passed to is compiled only once."""
