"""`parallel_for`, which runs a compiled loop on as many threads as PyTorch has, and `Recording`,
which runs many such loops again without returning to Python between them.

It uses PyTorch's own OpenMP threads, because those spin while they wait, and any others would have
to compete with them. numba's parallel loops would bring a second OpenMP runtime on some systems.
Where PyTorch's cannot be reached, as on Windows, it uses Python's threads.

The work is divided into one share for each of PyTorch's threads, and each share has its own partial
sums. So the results are the same when a busy machine leaves one thread to run all the shares.
"""

import ctypes
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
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

_INT64 = ir.IntType(64)
# A loop body as a C function of (the address of its other arguments, thread, start, end).
_WORK_TYPE = ir.FunctionType(ir.VoidType(), [_INT64] * 4)
_CLOSURE_WORDS = 256  # The room for the arguments of one loop. An array takes up to 13 words.
_NO_OPENMP = np.empty(0, np.int64)
_thread_pool = ThreadPoolExecutor(parallel.core_count())
_recording = ContextVar["Recording | None"]("recording", default=None)
_body: Any = None  # Each copy of `_entry` has its own, among its globals.


def parallel_for(body: Callable[..., None]) -> Callable[..., None]:
    """Compile `body(thread, start, end, *args)` into a function of `(count, block_size, *args)`.

    That function splits `range(count)` into blocks, and deals them out to the threads in turn.
    """
    # numba's cache goes by a function's file and name, and cannot tell closures apart. So each
    # body gets a copy of `_entry` that has the body's file, line and name.
    file, line = body.__code__.co_filename, body.__code__.co_firstlineno
    code = _entry.__code__.replace(co_filename=file, co_firstlineno=line)
    entry = FunctionType(code, globals() | {"_body": inlined(body), "__name__": body.__module__})
    entry.__name__ = entry.__qualname__ = body.__name__
    bind = compiled(entry)

    @wraps(body, assigned=["__name__", "__doc__"])
    def run(count: int, block_size: int, *args: Any) -> None:
        closure = np.empty(_CLOSURE_WORDS, np.int64)
        loop = *bind(closure, *args), count, block_size
        if (recording := _recording.get()) is None:
            run_loops(np.array([loop], np.int64))
        else:
            recording.add(loop, closure, *args)

    return run


class Recording:
    """Calls of `parallel_for` loops, with their arguments, to be run later by `run_loops`.

    It keeps the memory of the arguments alive, but not the arrays that view it.
    """

    def __init__(self) -> None:
        self.loops: list[tuple[int, ...]] = []
        """For each call: the addresses of its code and its arguments, its count and block size."""
        self._owners: list[object] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        """Record the loops that this thread calls during the block, instead of running them."""
        token = _recording.set(self)
        try:
            yield
        finally:
            _recording.reset(token)

    def add(self, loop: tuple[int, ...], *args: Any) -> None:
        """Add a call, and hold on to the owner of each argument's memory."""
        self.loops.append(loop)
        for owner in args:
            while isinstance(owner, np.ndarray) and owner.base is not None:
                owner = owner.base
            self._owners.append(owner)


def run_loops(loops: Array) -> None:
    """Run one loop after another, each on all the threads. The rows are as in `Recording.loops`."""
    threads = torch.get_num_threads()
    openmp = _openmp_addresses(parallel.has_one_core()) if threads > 1 else _NO_OPENMP
    if openmp is not None:
        _launch(openmp, 0, threads, loops)
        return
    for loop in loops[:, None]:
        shares = range(1, threads)
        futures = [_thread_pool.submit(_launch, _NO_OPENMP, i, threads, loop) for i in shares]
        _launch(_NO_OPENMP, 0, threads, loop)
        for future in futures:
            future.result()


@cache
def _openmp_addresses(is_serial: bool = False) -> Array | None:
    """Return the addresses of three OpenMP functions and of `_openmp_worker`, and the number of
    threads to start (0 for OpenMP's default). Return `None` if PyTorch's OpenMP is out of reach."""
    names = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
    functions = [parallel.find_torch_symbol(name) for name in names]
    if not all(functions):
        return None
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    return np.array([*addresses, _openmp_worker.address, is_serial], np.int64)


@compiled
def _launch(openmp: Array, thread: int, threads: int, loops: Array) -> None:
    """Run the loops on all of OpenMP's threads or, if `openmp` is empty, on `thread` alone."""
    for i in range(len(loops)):
        work, address, count, block_size = loops[i, 0], loops[i, 1], loops[i, 2], loops[i, 3]
        if len(openmp) and count > block_size:
            job = _address_of((openmp[1], openmp[2], work, address, threads, count, block_size))
            _call_c(openmp[0], (openmp[3], job, openmp[4], np.int64(0)))
        else:
            _run_share(thread, work, address, threads, count, block_size)


def _entry(closure: Array, *args: Any) -> Any:
    """Copy `args` to `closure`. Return the addresses of a C function for `_body`, and of them."""
    return _closure_addresses(_body, args, closure.ctypes.data)


@intrinsic
def _closure_addresses(typing: Any, body: Any, args: Any, address: Any) -> Any:
    """Store `args` at `address`. Return the address of a C function that calls `body`, and that."""
    call = typing.resolve_function_type(body, (*[types.int64] * 3, *args), {})

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        assert context.get_abi_sizeof(values[1].type) <= 8 * _CLOSURE_WORDS
        pointer = values[1].type.as_pointer()
        builder.store(values[1], builder.inttoptr(values[2], pointer))
        work = ir.Function(builder.module, _WORK_TYPE, f"{builder.function.name}.work")
        work.linkage, inner = "internal", ir.IRBuilder(work.append_basic_block())
        unpacked = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(work.args[0], pointer)))
        result = body.dispatcher.overloads[call.args]
        context.add_linking_libs([result.library])
        context.call_internal_no_propagate(inner, result.fndesc, call, [*work.args[1:], *unpacked])
        inner.ret_void()
        return cgutils.pack_array(builder, [builder.ptrtoint(work, _INT64), values[2]])

    return types.UniTuple(types.int64, 2)(body, args, types.int64), codegen


@intrinsic
def _address_of(typing: Any, words: Any) -> Any:
    """Copy a tuple of integers to the stack, and return its address."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, args[0]), _INT64)

    return types.int64(words), codegen


@intrinsic
def _call_c(typing: Any, address: Any, words: Any) -> Any:
    """Call a C function that takes integers or pointers, and returns an `int` or nothing."""
    function_type = ir.FunctionType(ir.IntType(32), [_INT64] * len(words))

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function = builder.inttoptr(args[0], function_type.as_pointer())
        return builder.call(function, cgutils.unpack_tuple(builder, args[1], len(words)))

    return types.int32(types.int64, words), codegen


@inlined
def _run_share(
    thread: int, work: int, address: int, threads: int, count: int, block_size: int
) -> None:
    for start in range(thread * block_size, count, threads * block_size):
        _call_c(work, (address, thread, start, min(start + block_size, count)))


@with_cache(cfunc, types.void(types.CPointer(types.int64)))
def _openmp_worker(job: Any) -> None:
    """Run this thread's shares, of which there are several if OpenMP started too few threads. `job`
    is the tuple that `_launch` makes."""
    for thread in range(_call_c(job[0], ()), job[4], _call_c(job[1], ())):
        _run_share(thread, job[2], job[3], job[4], job[5], job[6])
