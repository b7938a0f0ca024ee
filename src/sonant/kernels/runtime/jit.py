"""The decorators that compile kernels with numba, on first use, and cache them on disk."""

import atexit
import hashlib
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

from llvmlite.binding import add_symbol
from numba import config, int64, njit, types
from numba.core import cgutils, event
from numba.core.typing.templates import infer_global, make_concrete_template
from numba.extending import lower_builtin
from numpy.typing import NDArray

from sonant.utils import disk_cache
from sonant.utils.console import log

Array = NDArray[Any]


@cache
def _cache_dir() -> str:
    """Return a writable folder whose name has a hash of all the kernels' source.

    numba itself would notice a change only to a kernel's own file, and not to what the kernel
    calls.
    """
    package = Path(__file__).parents[1]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py"))))
    for parent in (lambda: Path(config.CACHE_DIR or package / "__pycache__"), disk_cache.cache_dir):
        with suppress(OSError, RuntimeError):  # It is read-only, or the user has no home.
            folder = parent() / f"loops-{digest.hexdigest()[:12]}"
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return str(folder)
    log.warning("Compiled code cannot be kept. Set SONANT_CACHE to a writable folder for it.")
    scratch = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return scratch


def is_cached(kernel: str) -> bool:
    """Return whether a kernel, named as `MODULE.FUNCTION`, has been compiled by an earlier run."""
    return any(Path(_cache_dir()).glob(f"*/{kernel}-*.nbi"))


def with_cache(compiler: Any, *signature: Any, **options: Any) -> Callable[[Any], Any]:
    """Return numba's decorator `compiler` with these options, caching in `_cache_dir`."""

    def decorate(function: Any) -> Any:
        previous, config.CACHE_DIR = config.CACHE_DIR, _cache_dir()
        try:
            return compiler(*signature, cache=True, **options)(function)
        finally:
            config.CACHE_DIR = previous

    return decorate


# These kernels allocate nothing, so numba's reference counting, which would take most of the time
# of a small function that is passed arrays, can be left out. They release the GIL.
JIT_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
compiled = with_cache(njit, **JIT_OPTIONS)
"""The decorator for a kernel that Python calls."""
inlined = njit(forceinline=True, no_cpython_wrapper=True, **JIT_OPTIONS)
"""The decorator for a function that only compiled code calls."""
as_int64 = int64
"""Widens an integer argument, so that a function is not compiled again for each integer type."""


def linked(signature: Any) -> Callable[[Any], Any]:
    """Return the decorator for a large function that many kernels call, and Python may too.

    numba copies a function into each of its callers, and optimises and compiles it again there.
    This one is compiled once, for `signature`, and its callers find it by name.
    """

    def decorate(function: Any) -> Any:
        dispatcher = with_cache(njit, signature, **JIT_OPTIONS)(function)
        result, name = dispatcher.overloads[signature.args], f"sonant.{function.__name__}"
        add_symbol(name, result.library.get_pointer_to_function(result.fndesc.llvm_func_name))
        kinds = signature.return_type, signature.args

        @wraps(function)
        def call(*args: Any) -> Any:
            return dispatcher(*args)

        @lower_builtin(call, *signature.args)
        def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
            kind = context.call_conv.get_function_type(*kinds)
            callee = cgutils.get_or_insert_function(builder.module, kind, name)
            return context.call_conv.call_function(builder, callee, *kinds, args)[1]

        infer_global(call, types.Function(make_concrete_template(name, call, [signature])))
        return call

    return decorate


class _CompileNotice(event.Listener):
    """Tells the user why the first compilation takes a while. Loading from the cache is silent."""

    is_pending = True

    def on_start(self, started: event.Event) -> None:
        if self.is_pending and started.data["dispatcher"].__module__.startswith("sonant."):
            self.is_pending = False
            log.info("Compiling for this processor, which can take a minute. The result is kept.")

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _CompileNotice())
