"""Compiled loops on as many threads as PyTorch has.

Where both use OpenMP, they use the same threads. Python's own would have to compete with those,
which spin while they wait. A parallel loop takes numba seconds to compile, so there is only one,
and it is given the address of the work to do.
"""

import threading
from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sonant.kernels.compiling import OPTIONS, compiled, inlined

_WORD = ir.IntType(64)
_WORK = ir.FunctionType(ir.VoidType(), [_WORD] * 4)  # Its arguments' address, thread, at, end.
_one_at_a_time = threading.Lock()  # Without OpenMP, numba aborts if two threads start loops.
_told = threading.local()  # numba keeps a number for each thread, and is slow to take it.


def in_parallel(loops: Callable[..., None]) -> Callable[..., None]:
    """Turns `loops(thread, at, end, *given)` into a function of `(count, size, *given)`, which
    deals the range of `count` out to the threads, in blocks of `size`."""
    # numba's cache goes by a function's file and name, and cannot tell closures apart.
    own = loops.__code__
    code = _entry.__code__.replace(co_filename=own.co_filename, co_firstlineno=own.co_firstlineno)
    entry = FunctionType(code, globals() | {"_loops": inlined(loops), "__name__": loops.__module__})
    entry.__name__ = entry.__qualname__ = loops.__name__
    start = compiled(entry)

    @wraps(loops, assigned=["__name__", "__doc__"])
    def run(count: int, size: int, *given: Any) -> None:
        with _one_at_a_time:
            start(_threads(), count, size, *given)

    return run


def _threads() -> int:
    if (threads := torch.get_num_threads()) != getattr(_told, "threads", 0):
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)  # Starting numba's can change OpenMP's number.
        _told.threads = threads
    return threads


_loops: Any = None  # Each copy of `_entry` has its own.


def _entry(threads: int, count: int, size: int, *given: Any) -> None:
    work, address = _addresses(_loops, given)
    _deal(work, address, threads, count, size)


@intrinsic
def _addresses(typing: Any, loops: Any, given: Any) -> Any:
    """Of a function that calls `loops`, and of `given` on the caller's stack."""
    call = typing.resolve_function_type(loops, (*[types.int64] * 3, *given), {})

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        held = cgutils.alloca_once_value(builder, arguments[1])
        work = ir.Function(builder.module, _WORK, f"{builder.function.name}.work")
        work.linkage, inner = "internal", ir.IRBuilder(work.append_basic_block())
        values = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(work.args[0], held.type)))
        result = loops.dispatcher.overloads[call.args]
        context.add_linking_libs([result.library])
        context.call_internal_no_propagate(inner, result.fndesc, call, [*work.args[1:], *values])
        inner.ret_void()
        return cgutils.pack_array(builder, [builder.ptrtoint(one, _WORD) for one in (work, held)])

    return types.UniTuple(types.int64, 2)(loops, given), build


@intrinsic
def _do(typing: Any, work: Any, address: Any, thread: Any, at: Any, end: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, given: Any) -> None:
        builder.call(builder.inttoptr(given[0], _WORK.as_pointer()), given[1:])

    return types.none(*[types.int64] * 5), build


@numba.njit(cache=True, parallel=True, **OPTIONS)
def _deal(work: int, address: int, threads: int, count: int, size: int) -> None:
    for thread in numba.prange(threads):
        for at in range(numba.int64(thread) * size, count, threads * size):
            _do(work, address, thread, at, min(at + size, count))
