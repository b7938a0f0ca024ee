"""Bringing a team together: from `torchrun`'s environment, or by starting the other workers."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from sonant.utils.errors import SonantError, TrainingError

if TYPE_CHECKING:
    from torch.distributed import Store

    from sonant.training.distributed import DistributedContext

MAX_WORKERS = 256
_RENDEZVOUS_VAR = "_SONANT_MEETING"  # A file, through which workers on one machine find each other.
_RENDEZVOUS_SECONDS, _EXIT_WAIT_SECONDS = 600.0, 3.0


def rank_from_env() -> int | None:
    """`None` unless a launcher has started this process as a worker."""
    is_worker = "RANK" in os.environ and os.environ.keys() & {"MASTER_ADDR", _RENDEZVOUS_VAR}
    return int(os.environ["RANK"]) if is_worker else None


def resolve_world_size(workers: int | None) -> int:
    if rank_from_env() is None:
        if not 1 <= (workers := 1 if workers is None else workers) <= MAX_WORKERS:
            raise SonantError(f"--workers {workers}: give a number from 1 to {MAX_WORKERS}.")
        return workers
    if workers is not None:
        raise SonantError("torchrun has started the workers. Leave out --workers.")
    return int(os.environ["WORLD_SIZE"])


@contextmanager
def init_distributed(size: int, arguments: Sequence[str] = ()) -> Iterator["DistributedContext"]:
    """With no launcher, this process leads, and starts the others as `sonant ARGUMENTS`."""
    from sonant.training.distributed import SINGLE_PROCESS  # It imports PyTorch.

    if size == 1:
        yield SINGLE_PROCESS
    elif (rank := rank_from_env()) is not None:
        local = (
            int(os.environ.get(f"LOCAL_{key}", n)) for n, key in enumerate(("RANK", "WORLD_SIZE"))
        )
        with _process_group(os.environ.get(_RENDEZVOUS_VAR), rank, size, *local) as team:
            yield team
    else:
        with _spawn_workers(size, arguments) as team:
            yield team


@contextmanager
def _process_group(
    file: str | None, rank: int, size: int, local_rank: int, local_size: int
) -> Iterator["DistributedContext"]:
    from torch import distributed as dist

    from sonant.training.distributed import LostWorkerError, MultiProcessContext

    is_ours, timeout = not dist.is_initialized(), timedelta(seconds=_RENDEZVOUS_SECONDS)
    try:
        if is_ours:
            store = dist.FileStore(file, size) if file else _torchrun_store(timeout)
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=size, timeout=timeout
            )
    except (RuntimeError, ValueError) as error:
        raise LostWorkerError(
            f"Worker {rank} of {size} could not meet the others ({str(error).splitlines()[0]}). "
            "Check that they started and can reach it. GLOO_SOCKET_IFNAME names the interface."
        ) from None
    team = None
    try:
        yield (team := MultiProcessContext(local_rank, local_size, _RENDEZVOUS_SECONDS))
    finally:
        if is_ours and team and team.uses_nccl:  # After a failure, NCCL would wait for the others.
            dist.distributed_c10d._abort_process_group()
        elif is_ours:
            dist.destroy_process_group()


def _torchrun_store(timeout: timedelta) -> "Store":
    """torchrun's store outlives its workers, and holds the addresses of dead ones. So the leader
    picks an unused part of it, and tells each worker under a name that is that worker's own."""
    from torch import distributed as dist

    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    name, deadline = f"sonant/{uuid.uuid4()}", time.monotonic() + timeout.total_seconds()
    if rank:
        store.set(f"sonant/{rank}", name)
        store.add(f"{(name := store.get(name).decode())}/told", 1)
    while not rank and store.add(f"{name}/told", 0) < size - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("not all of them came")
        for other in range(1, size):
            store.set(store.get(f"sonant/{other}").decode(), name)
        time.sleep(0.05)
    return dist.PrefixStore(name, store)


@contextmanager
def _spawn_workers(size: int, arguments: Sequence[str]) -> Iterator["DistributedContext"]:
    from sonant.training.distributed import LostWorkerError
    from sonant.utils.parallel import default_num_threads, torch_threads

    threads = max(default_num_threads() // size, 1)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(_bind_to_loopback())
        shared = os.environ | {
            _RENDEZVOUS_VAR: str(folder / "meeting"),
            "OMP_NUM_THREADS": str(threads),
        }
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size))
        others = {}
        for rank in range(1, size):
            own = shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            with (folder / str(rank)).open("wb") as file:
                others[rank] = process = subprocess.Popen(
                    [sys.executable, "-m", "sonant", *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    env=own,
                    start_new_session=True,  # Ctrl-C reaches the leader alone, which tells them.
                    creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # Windows.
                )
            stack.callback(process.wait)
            stack.callback(process.kill)
        stack.enter_context(torch_threads(threads))  # The others must not inherit fewer cores.
        try:
            yield stack.enter_context(_process_group(shared[_RENDEZVOUS_VAR], 0, size, 0, size))
        except LostWorkerError as error:
            ends = [_describe_exit(rank, one, folder / str(rank)) for rank, one in others.items()]
            raise TrainingError("\n".join([str(error), *filter(None, ends)])) from None


def _describe_exit(rank: int, process: "subprocess.Popen[bytes]", output: Path) -> str | None:
    with suppress(subprocess.TimeoutExpired):
        status = process.wait(_EXIT_WAIT_SECONDS)
        last = output.read_text(errors="replace").strip().splitlines()[-1:]
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return ": ".join([f"Worker {rank} {how}", *last])
    return None


@contextmanager
def _bind_to_loopback() -> Iterator[None]:
    """They would otherwise listen on the machine's public address."""
    names = {name for _, name in socket.if_nameindex()} & {"lo", "lo0"}
    keys = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys() if names else set()
    os.environ.update(dict.fromkeys(keys, min(names, default="")))
    try:
        yield
    finally:
        for key in keys:
            del os.environ[key]
