"""How loops are compiled: on first use, and then cached on disk."""

from typing import Any

from numba import int64, njit
from numba.core import event
from numpy.typing import NDArray

from sonant.console import log

Array = NDArray[Any]

# These loops allocate nothing, so numba's reference counting, which would take most of the time
# of a small function that is passed arrays, can be left out. Threads run them side by side.
OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
compiled = njit(cache=True, **OPTIONS)
inlined = njit(forceinline=True, no_cpython_wrapper=True, **OPTIONS)
"""For a function that only compiled code calls."""
whole = int64
"""Widens an integer, so that the function that it is passed to is compiled only once."""


class _Notice(event.Listener):
    """Explains the first wait. Loading from the cache is no event."""

    is_due = True

    def on_start(self, started: event.Event) -> None:
        if self.is_due and started.data["dispatcher"].__module__.startswith("sonant."):
            self.is_due = False
            log.info("Compiling for this processor, which can take a minute. The result is kept.")

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _Notice())
