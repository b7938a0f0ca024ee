"""Data-parallel training: launching the workers, and the collectives that they share.

Workers are started by `torchrun`, or for `--workers N` by `launch_workers`, which calls the same
machinery (`elastic_launch`). Each then joins the process group with `init_distributed`, and
communicates only through the `DistributedContext` that it gets.
"""

import logging
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import distributed as dist
from torch import nn

from sonant.utils.errors import SonantError, TrainingError, TrainingInterrupted
from sonant.utils.parallel import default_num_threads

_T = TypeVar("_T")
_SMALL_PICKLE_BYTES = 8192
_STARTUP_TIMEOUT_SECONDS = 600  # Applies until the recipe's own timeout is known.
_SHUTDOWN_TIMEOUT_SECONDS = 3600  # After Ctrl-C, for the workers to finish the update and save.
_LAUNCH_DIR_VAR = "_SONANT_LAUNCH_DIR"  # The folder that `launch_workers` shares with its workers.
_HOW_TO_RESUME = "What was saved is kept: use sonant resume, or the same torchrun command."


class LostWorkerError(TrainingError):
    """A worker could not reach the others. The root cause is usually in one of those."""


class DistributedContext:
    """A worker's rank and its collectives. This base class is for a single process.

    Every worker must call the same collectives in the same order. Their `topic` names what is
    being shared, for the error message if the exchange fails.
    """

    rank, world_size = 0, 1
    local_rank, local_world_size = 0, 1
    """The same, among the workers on this machine."""

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the only worker that writes to the run folder."""
        return self.rank == 0

    @property
    def shard(self) -> slice:
        """The slice that selects this worker's share of any sequence."""
        return slice(self.rank, None, self.world_size)

    def now(self) -> float:
        """Return a time in seconds on which all the workers agree, so that they stop together."""
        return time.monotonic()

    def init_groups(self, device: torch.device, timeout_seconds: float) -> None:
        """Create the process groups for a model on `device`, with a timeout for each collective."""

    def all_gather_object(self, value: _T, topic: str) -> list[_T]:
        """Return every worker's `value`, in order of rank."""
        return [value]

    def broadcast_object(self, value: _T, topic: str) -> _T:
        """Return rank 0's `value`."""
        return value

    def sync_signal(self, signum: int) -> int:
        """Report the signal that this worker received, and return the one that stops them all.

        Zero means no signal.
        """
        return signum

    def all_reduce_ints(self, numbers: Sequence[int], topic: str) -> list[int]:
        """Return the sum of each number over the workers."""
        return list(numbers)

    def all_reduce_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Sum the gradients over the workers. One that is `None` on all of them stays `None`."""

    def broadcast_weights(self, module: nn.Module, frozen: Collection[str] = ()) -> None:
        """Copy rank 0's parameters and buffers to every worker, except those named in `frozen`."""

    def shutdown(self) -> None:
        """Wait for all the workers, after which rank 0 goes on as a single process."""


SINGLE_PROCESS = DistributedContext()


class MultiProcessContext(DistributedContext):
    """The collectives of `torch.distributed`.

    Gradients and weights on a GPU go through NCCL. Everything else goes through Gloo, so that
    sharing a number or an object never waits for the GPU.
    """

    def __init__(self) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._main_time = time.monotonic()
        self._local_signal = self._global_signal = 0
        self._create_groups(torch.device("cpu"), _STARTUP_TIMEOUT_SECONDS)

    @property
    def uses_nccl(self) -> bool:
        """Whether gradients and weights are exchanged between GPUs."""
        return self._device_group is not self._cpu_group

    def now(self) -> float:
        """Return rank 0's time at the last `all_gather_object`."""
        return self._main_time if self.world_size > 1 else time.monotonic()

    def init_groups(self, device: torch.device, timeout_seconds: float) -> None:
        devices = self.all_gather_object(device.type, "the devices")
        if len(set(devices)) > 1:
            raise TrainingError(f"The workers have different devices ({devices}). Give --device.")
        self._create_groups(device, timeout_seconds)

    def _create_groups(self, device: torch.device, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        timeout = timedelta(seconds=timeout_seconds)
        with self._explaining_failure("connections"), _batch_scheduling():
            self._cpu_group = self._device_group = dist.new_group(backend="gloo", timeout=timeout)
            if device.type == "cuda":
                self._device_group = dist.new_group(backend="nccl", timeout=timeout)

    def all_gather_object(self, value: _T, topic: str) -> list[_T]:
        """Gather the values. The time and any signal travel with them, which saves exchanges."""
        if self.world_size == 1:
            return [value]
        message = (topic, time.monotonic(), self._local_signal, value)
        with self._explaining_failure(topic):
            topics, times, signals, values = zip(*self._all_gather_pickled(message), strict=True)
        if len(set(topics)) > 1:
            raise TrainingError(
                f"The workers are out of step ({', '.join(dict.fromkeys(topics))}). Check that all "
                "see the same data at the same paths, and have the same version of sonant."
            )
        self._main_time, self._global_signal = times[0], max(signals)
        return list(values)

    def _all_gather_pickled(self, value: object) -> list[Any]:
        """Gather small objects in one exchange, since this happens at every update.

        `dist.all_gather_object` takes two, as it sends the sizes first. It is the fallback if any
        worker's object is too large, which that worker shows by sending only zeros.
        """
        pickled = pickle.dumps(value)
        padded = bytearray(_SMALL_PICKLE_BYTES)
        if len(pickled) <= _SMALL_PICKLE_BYTES:
            padded[: len(pickled)] = pickled
        rows = torch.empty(self.world_size, _SMALL_PICKLE_BYTES, dtype=torch.uint8)
        dist.all_gather(list(rows), torch.frombuffer(padded, dtype=torch.uint8), self._cpu_group)
        if rows[:, 0].all():
            return [pickle.loads(row) for row in rows.numpy()]
        values = [None] * self.world_size
        dist.all_gather_object(values, value, self._cpu_group)
        return values

    def broadcast_object(self, value: _T, topic: str) -> _T:
        objects: list[Any] = [value if self.is_main else None]
        with self._explaining_failure(topic):
            dist.broadcast_object_list(objects, 0, self._cpu_group)
        return objects[0]

    def sync_signal(self, signum: int) -> int:
        """Queue the signal for the next `all_gather_object`. All then stop one update later."""
        self._local_signal = signum
        return self._global_signal

    def all_reduce_ints(self, numbers: Sequence[int], topic: str) -> list[int]:
        totals = torch.tensor(numbers, dtype=torch.long)
        with self._explaining_failure(topic):
            dist.all_reduce(totals, group=self._cpu_group)
        return totals.tolist()

    def all_reduce_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        # DistributedDataParallel does not serve here. It expects a fixed set of trainable
        # parameters, and matching backward passes on every worker. Tasks freeze different
        # parameters, and MAML or running out of memory gives workers different numbers of passes.
        params = [param for param in parameters if param.requires_grad]
        has_grad = [param.grad is not None for param in params]
        tensors = [torch.zeros_like(p) if p.grad is None else p.grad for p in params]
        if not self.uses_nccl:  # Reading the flags back from a GPU would mean waiting for it.
            tensors.append(torch.tensor(has_grad, dtype=params[0].dtype))
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with self._explaining_failure("the gradients"):
            dist.all_reduce(flat, group=self._device_group)
        sums = list(flat.split([tensor.numel() for tensor in tensors]))
        if self.uses_nccl:
            counts = self.all_reduce_ints(has_grad, "the gradients")
        else:
            counts = sums.pop().tolist()
        for param, grad, count in zip(params, sums, counts, strict=True):
            param.grad = grad.view_as(param) if count else None

    def broadcast_weights(self, module: nn.Module, frozen: Collection[str] = ()) -> None:
        with self._explaining_failure("the weights"):
            for name, tensor in module.state_dict().items():
                if name not in frozen:
                    dist.broadcast(tensor, 0, self._device_group)

    def shutdown(self) -> None:
        self.all_gather_object(None, "the end")
        if self.uses_nccl:  # Destroying the group waits for every worker, so do it while all live.
            dist.destroy_process_group(self._device_group)
        self.world_size, self._device_group = 1, self._cpu_group

    @contextmanager
    def _explaining_failure(self, topic: str) -> Iterator[None]:
        """Turn the `RuntimeError` of a failed collective into a `LostWorkerError`."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = "lost contact with another, which has died or failed"
            if any(words in str(error).lower() for words in ("timed out", "timeout")):
                cause = (
                    f"waited {self._timeout_seconds:g} s for another, which is hung or cut off; "
                    "if it is only slow, raise worker_timeout_seconds"
                )
            worker = f"worker {self.rank} of {self.world_size}"
            message = f"While sharing {topic}, {worker} {cause}. {_HOW_TO_RESUME}"
            raise LostWorkerError(message) from None


@contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Give the threads that start in this block Linux's `SCHED_BATCH`, so they never preempt.

    Otherwise Gloo's thread can preempt a worker that holds its lock, and spin for milliseconds.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


@contextmanager
def init_distributed(world_size: int) -> Iterator[DistributedContext]:
    """Join the process group that the launcher's environment variables describe.

    If the caller's script has already initialised a group, that one is used and left open.
    """
    if world_size == 1:
        yield SINGLE_PROCESS
        return
    if dist.is_initialized():
        yield MultiProcessContext()
        return
    rank, timeout = int(os.environ["RANK"]), timedelta(seconds=_STARTUP_TIMEOUT_SECONDS)
    try:
        store = _open_store(world_size, timeout)
        dist.init_process_group("gloo", None, timeout, world_size, rank, store)
    except (RuntimeError, ValueError) as error:
        raise LostWorkerError(
            f"Worker {rank} of {world_size} could not connect ({str(error).splitlines()[0]}). "
            "Check that the others started and can reach it. GLOO_SOCKET_IFNAME sets the interface."
        ) from None
    context = None
    try:
        context = MultiProcessContext()
        yield context
    finally:
        if context and context.uses_nccl:  # After a failure, NCCL would wait for the others.
            dist.distributed_c10d._abort_process_group()
        else:
            dist.destroy_process_group()


def _open_store(world_size: int, timeout: timedelta) -> dist.Store:
    """Open the key-value store through which the workers exchange their addresses."""
    if launch_dir := os.environ.get(_LAUNCH_DIR_VAR):
        return dist.FileStore(os.path.join(launch_dir, "store"), world_size)
    # torchrun's store survives a restart, with the dead workers' addresses still in it. So rank 0
    # picks a fresh prefix, and sends it to each worker under a key that the worker has just chosen.
    store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
    fresh_key = f"sonant/{uuid.uuid4()}"
    if rank > 0:
        store.set(f"sonant/{rank}", fresh_key)
        prefix = store.get(fresh_key).decode()
        store.add(f"{prefix}/joined", 1)
        return dist.PrefixStore(prefix, store)
    deadline = time.monotonic() + timeout.total_seconds()
    while store.add(f"{fresh_key}/joined", 0) < world_size - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("timed out waiting for the other workers")
        for other in range(1, world_size):
            store.set(store.get(f"sonant/{other}").decode(), fresh_key)
        time.sleep(0.05)
    return dist.PrefixStore(fresh_key, store)


def launch_workers(world_size: int, function: Callable[[], object]) -> None:
    """Call the picklable `function` in `world_size` new processes on this machine, and wait.

    Ctrl-C and SIGTERM are passed on to the workers, and the error that stops them is raised here.
    """
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    with tempfile.TemporaryDirectory() as folder, _agent_environment(folder, world_size):
        Path(folder, "job").write_bytes(pickle.dumps((function, sys.argv, os.getpid())))
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=world_size,
            max_restarts=0,
            run_id="sonant",
            rdzv_backend="c10d",
            rdzv_configs={"store_type": "file"},  # A TCP store would listen on every interface.
            rdzv_endpoint=os.path.join(folder, "rendezvous"),
            local_addr="127.0.0.1",
            logs_specs=DefaultLogsSpecs(folder),
            signals_to_handle="SIGINT,SIGTERM",
            shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        # Given a function, the agent would import the user's script again in every worker.
        code = f"import {__name__} as module; module.run_launched_worker()"
        exit_codes, signum = {}, 0
        try:
            elastic_launch(config, sys.executable)("-c", code)
        except ChildFailedError as error:
            exit_codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
        except SignalException as error:
            signum = error.sigval
        _raise_worker_error(Path(folder), exit_codes, signum)


@contextmanager
def _agent_environment(folder: str, world_size: int) -> Iterator[None]:
    """Prepare this process to be the elastic agent, and afterwards undo what the agent changes."""
    from unittest.mock import patch

    variables = {
        _LAUNCH_DIR_VAR: folder,
        "OMP_NUM_THREADS": str(max(default_num_threads() // world_size, 1)),
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    for loopback in {name for _, name in socket.if_nameindex()} & {"lo", "lo0"}:
        for key in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            variables[key] = os.environ.get(key, loopback)
    agent_log = logging.getLogger("torch.distributed.elastic")
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, variables))
        silent = {"handlers": [logging.NullHandler()], "propagate": False}
        stack.enter_context(patch.dict(vars(agent_log), silent))
        if threading.current_thread() is threading.main_thread():
            for signum in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, signum, signal.getsignal(signum))
        yield


def run_launched_worker() -> None:
    """Run the job of `launch_workers` in a worker, and leave any error in a file for it."""
    folder = Path(os.environ[_LAUNCH_DIR_VAR])
    function, sys.argv, parent_pid = pickle.loads((folder / "job").read_bytes())
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()
    try:
        function()
    except (SonantError, OSError, KeyboardInterrupt) as error:
        (folder / f"error-{os.environ['RANK']}").write_bytes(pickle.dumps(error.__reduce__()))
        # A failure makes the agent stop the others. That is right if one may be hung, but
        # otherwise rank 0 must be left to finish saving.
        sys.exit(1 if isinstance(error, LostWorkerError) else 0)


def _exit_with_parent(parent_pid: int) -> None:
    """Exit if the parent is killed, since its lock on the run folder is then gone."""
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    os._exit(1)


def _raise_worker_error(folder: Path, exit_codes: dict[int, int], signum: int) -> None:
    """Raise what stopped the workers, if anything did. A root cause comes before a lost contact."""
    errors = [_read_error(path) for path in sorted(folder.glob("error-*"))]
    for error in errors:
        if not isinstance(error, LostWorkerError):
            raise error
    if signum:
        raise TrainingInterrupted("", signum)
    for rank, code in exit_codes.items():  # The first to fail comes first.
        if not (folder / f"error-{rank}").exists():
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            # The agent may stop the others before they can report the lost contact themselves.
            effect = errors[0] if errors else f"The workers lost contact. {_HOW_TO_RESUME}"
            raise TrainingError(f"{effect}\nWorker {rank} {how}.")
    if errors:
        raise errors[0]


def _read_error(path: Path) -> BaseException:
    """Rebuild a worker's error without calling `__init__`, whose arguments may not be stored."""
    error_type, args, *attributes = pickle.loads(path.read_bytes())
    error = error_type.__new__(error_type, *args)
    vars(error).update(*attributes)
    return error
