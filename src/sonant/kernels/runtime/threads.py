"""Compiled loops on as many threads as PyTorch has.

They run on PyTorch's own OpenMP threads, which spin while they wait, so that any others would have
to compete with them. numba's parallel loops would bring a second runtime on some systems. Where
PyTorch's cannot be reached, as on Windows, Python's threads serve.

The work is divided into one share for each of PyTorch's threads, and each share has its own partial
sums. So the results are the same when a busy machine leaves one thread to run all the shares.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, wraps
from types import FunctionType
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import cfunc, types
from numba.core import cgutils
from numba.extending import intrinsic

from sonant.kernels.runtime.jit import Array, compiled, inlined, with_cache
from sonant.utils import parallel
from sonant.utils.parallel import core_count, has_one_core

_INT64 = ir.IntType(64)
_WORK_TYPE = ir.FunctionType(
    ir.VoidType(), [_INT64] * 4
)  # Its arguments' address, thread, at, end.
_NO_OPENMP = np.empty(0, np.int64)
_thread_pool = ThreadPoolExecutor(core_count())


def parallel_for(loops: Callable[..., None]) -> Callable[..., None]:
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
        job = (threads := torch.get_num_threads()), count, size, *given
        if threads > 1 and (team := _openmp_addresses(has_one_core())) is not None:
            start(team, 0, *job)
            return
        others = [
            _thread_pool.submit(start, _NO_OPENMP, thread, *job) for thread in range(1, threads)
        ]
        start(_NO_OPENMP, 0, *job)
        for one in others:
            one.result()

    return run


@cache
def _openmp_addresses(is_serial: bool = False) -> Array | None:
    """The addresses that `_entry` needs, and the size of its team, where 0 means the usual one."""
    names = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
    if not all(functions := [parallel.find_torch_symbol(name) for name in names]):
        return None
    found = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    return np.array([*found, _openmp_worker.address, is_serial], np.int64)


_loops: Any = None  # Each copy of `_entry` has its own.


def _entry(team: Array, thread: int, threads: int, count: int, size: int, *given: Any) -> None:
    work, address = _closure_addresses(_loops, given)
    if len(team):
        job = _address_of((team[1], team[2], work, address, threads, count, size))
        _call_c(team[0], (team[3], job, team[4], np.int64(0)))
    else:
        _run_share(thread, work, address, threads, count, size)


@intrinsic
def _closure_addresses(typing: Any, loops: Any, given: Any) -> Any:
    """Of a function that calls `loops`, and of `given` on the caller's stack."""
    call = typing.resolve_function_type(loops, (*[types.int64] * 3, *given), {})

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        held = cgutils.alloca_once_value(builder, arguments[1])
        work = ir.Function(builder.module, _WORK_TYPE, f"{builder.function.name}.work")
        work.linkage, inner = "internal", ir.IRBuilder(work.append_basic_block())
        values = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(work.args[0], held.type)))
        result = loops.dispatcher.overloads[call.args]
        context.add_linking_libs([result.library])
        context.call_internal_no_propagate(inner, result.fndesc, call, [*work.args[1:], *values])
        inner.ret_void()
        return cgutils.pack_array(builder, [builder.ptrtoint(one, _INT64) for one in (work, held)])

    return types.UniTuple(types.int64, 2)(loops, given), build


@intrinsic
def _address_of(typing: Any, words: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, given[0]), _INT64)

    return types.int64(words), build


@intrinsic
def _call_c(typing: Any, address: Any, words: Any) -> Any:
    """A C function of integers or pointers, which gives an `int` or nothing."""
    kind = ir.FunctionType(ir.IntType(32), [_INT64] * len(words))

    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        function = builder.inttoptr(given[0], kind.as_pointer())
        return builder.call(function, cgutils.unpack_tuple(builder, given[1], len(words)))

    return types.int32(types.int64, words), build


@inlined
def _run_share(thread: int, work: int, address: int, threads: int, count: int, size: int) -> None:
    for at in range(thread * size, count, threads * size):
        _call_c(work, (address, thread, at, min(at + size, count)))


@with_cache(cfunc, types.void(types.CPointer(types.int64)))
def _openmp_worker(job: Any) -> None:
    """OpenMP may start fewer threads than it is asked for."""
    for thread in range(_call_c(job[0], ()), job[4], _call_c(job[1], ())):
        _run_share(thread, job[2], job[3], job[4], job[5], job[6])
