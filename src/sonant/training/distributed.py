"""The workers that share a run. All of them make every call here, in the same order."""

import os
import pickle
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

from sonant.utils.errors import TrainingError

_T = TypeVar("_T")
_SMALL_OBJECT_BYTES = 8192  # A value up to this size takes one exchange, and a larger one three.


class LostWorkerError(TrainingError):
    """It follows from what went wrong elsewhere."""


class DistributedContext:
    """Of one. A topic names the step, for the message if the workers fall out of it."""

    rank, world_size = 0, 1
    local_rank, local_world_size = 0, 1
    """On this machine."""

    @property
    def is_main(self) -> bool:
        """The leader alone writes, and its clock is everyone's."""
        return self.rank == 0

    @property
    def shard(self) -> slice:
        """This worker's items of any sequence."""
        return slice(self.rank, None, self.world_size)

    def now(self) -> float:
        return time.monotonic()

    def init_groups(self, device: torch.device, timeout_seconds: float) -> None:
        """Say where the model is, and how long to wait for each other from now on."""

    def all_gather_object(self, value: _T, topic: str) -> list[_T]:
        """Every worker's, in order."""
        return [value]

    def broadcast_object(self, value: _T, topic: str) -> _T:
        """The leader's."""
        return value

    def sync_signal(self, number: int) -> int:
        """Given the signal that this worker has had, or 0, that on which all are to stop."""
        return number

    def all_reduce_ints(self, numbers: Sequence[int], topic: str) -> list[int]:
        return list(numbers)

    def all_reduce_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """A parameter that has a gradient nowhere is left with none."""

    def broadcast_weights(self, module: nn.Module) -> None:
        """Give everyone its weights and running statistics."""

    def shutdown(self) -> None:
        """The leader goes on alone."""


SINGLE_PROCESS = DistributedContext()


class MultiProcessContext(DistributedContext):
    """Numbers and objects always go between the hosts, so that no GPU is waited for."""

    def __init__(self, local_rank: int, local_size: int, timeout_seconds: float) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.local_rank, self.local_world_size = local_rank, local_size
        self._main_time, self._local_signal, self._global_signal = time.monotonic(), 0, 0
        self._create_groups(torch.device("cpu"), timeout_seconds)

    def now(self) -> float:
        """The leader's time at the last `gather`."""
        return self._main_time if self.world_size > 1 else time.monotonic()

    def init_groups(self, device: torch.device, timeout_seconds: float) -> None:
        if len(set(kinds := self.all_gather_object(device.type, "the devices"))) > 1:
            raise TrainingError(f"The workers have different devices ({kinds}). Give --device.")
        self._create_groups(device, timeout_seconds)

    def _create_groups(self, device: torch.device, seconds: float) -> None:
        self._timeout_seconds, timeout = seconds, timedelta(seconds=seconds)
        with self._collective("connecting"), _batch_scheduling():
            self._cpu_group = self._device_group = dist.new_group(backend="gloo", timeout=timeout)
            if device.type == "cuda":
                self._device_group = dist.new_group(backend="nccl", timeout=timeout)

    def all_gather_object(self, value: _T, topic: str) -> list[_T]:
        if self.world_size == 1:
            return [value]
        with self._collective(topic):
            found = self._all_gather_pickled((topic, time.monotonic(), self._local_signal, value))
        topics, times, signals, values = zip(*found, strict=True)
        if len(set(topics)) > 1:
            raise TrainingError(
                f"The workers are out of step ({', '.join(dict.fromkeys(topics))}). Check that all "
                "see the same data at the same paths, and have the same version of sonant."
            )
        self._main_time, self._global_signal = times[0], max(signals)
        return list(values)

    def _all_gather_pickled(self, value: object) -> list[Any]:
        """`all_gather_object`, which pickles too, always sends the sizes first."""
        pickled = pickle.dumps(value)
        own = bytearray(pickled * (len(pickled) <= _SMALL_OBJECT_BYTES)).ljust(
            _SMALL_OBJECT_BYTES, b"\0"
        )
        rows = torch.empty(self.world_size, _SMALL_OBJECT_BYTES, dtype=torch.uint8)
        dist.all_gather(list(rows), torch.frombuffer(own, dtype=torch.uint8), self._cpu_group)
        if rows[:, 0].all():
            return [pickle.loads(row) for row in rows.numpy()]
        dist.all_gather_object(found := [None] * self.world_size, value, self._cpu_group)
        return found

    def sync_signal(self, number: int) -> int:
        """It goes with the next `gather`."""
        self._local_signal = number
        return self._global_signal

    def broadcast_object(self, value: _T, topic: str) -> _T:
        box = [value if self.is_main else None]
        with self._collective(topic):
            dist.broadcast_object_list(box, 0, self._cpu_group)
        return box[0]  # type: ignore[return-value]

    def all_reduce_ints(self, numbers: Sequence[int], topic: str) -> list[int]:
        totals = torch.tensor(numbers, dtype=torch.long)
        with self._collective(topic):
            dist.all_reduce(totals, group=self._cpu_group)
        return totals.tolist()

    def all_reduce_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        learning = [one for one in parameters if one.requires_grad]
        held = [one.grad is not None for one in learning]
        # A GPU would have to be waited for, if the flags went with its gradients.
        flags = [] if self.uses_nccl else [torch.tensor(held, dtype=learning[0].dtype)]
        flat = torch.cat([*(_grad_or_zeros(one).flatten() for one in learning), *flags])
        with self._collective("the gradients"):
            dist.all_reduce(flat, group=self._device_group)
        totals = flat.split([one.numel() for one in (*learning, *flags)])
        holders = totals[-1].tolist() if flags else self.all_reduce_ints(held, "the gradients")
        for one, total, count in zip(learning, totals, holders, strict=False):
            one.grad = total.view_as(one) if count else None

    def broadcast_weights(self, module: nn.Module) -> None:
        with self._collective("the weights"):
            for tensor in module.state_dict().values():
                dist.broadcast(tensor, 0, self._device_group)

    def shutdown(self) -> None:
        self.all_gather_object(None, "the end")
        if self.uses_nccl:  # That waits for everyone, so it cannot be left until the leader ends.
            dist.destroy_process_group(self._device_group)
        self.world_size, self._device_group = 1, self._cpu_group

    @property
    def uses_nccl(self) -> bool:
        return self._device_group is not self._cpu_group

    @contextmanager
    def _collective(self, topic: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = "lost contact with another, which has died or failed"
            if any(words in str(error).lower() for words in ("timed out", "timeout")):
                cause = (
                    f"waited {self._timeout_seconds:g} s for another, which is hung or cut off; if it is "  # noqa: E501
                    "only slow, raise worker_timeout_seconds"
                )
            raise LostWorkerError(
                f"While sharing {topic}, worker {self.rank} of {self.world_size} {cause}. What was saved "  # noqa: E501
                "is kept: use sonant resume, or the same torchrun command."
            ) from None


@contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Linux lets gloo's thread take the core of a worker that holds its lock, and it then spins
    for some milliseconds. Threads that start in this block never take another's core."""
    with ExitStack() as stack:
        with suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _grad_or_zeros(parameter: nn.Parameter) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
