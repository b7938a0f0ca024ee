"""Measuring how many cores are available to this process."""

import time
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

STATISTICS = Path("/proc/stat")
_TICKS_PER_SECOND = 100  # The unit of that file.
# Idle, waiting for a disk, and stolen by a hypervisor. Fewer threads would not win the last back.
_UNUSED_COLUMNS = 3, 4, 7
# Another core must have been this much freer. Otherwise the system may already have moved the
# other program there, and this one would follow it back and forth.
_WORTH_MOVING = 0.4


@dataclass(frozen=True)
class Usage:
    """How the cores were used over an interval, as fractions of one core."""

    own: float
    """By all the threads of this process."""
    idle: dict[int, float]
    """By the number of each core that this process may use."""

    @property
    def available(self) -> float:
        return self.own + sum(self.idle.values())

    def freest(self, count: int, in_use: Set[int]) -> frozenset[int]:
        """The cores that other programs used least, given those that this process ran on."""
        ours = self.own / max(len(in_use), 1) + _WORTH_MOVING
        ranked = sorted(self.idle, key=lambda core: -self.idle[core] - ours * (core in in_use))
        return frozenset(ranked[:count])


@dataclass(frozen=True)
class Counters:
    """The system's running totals at one moment."""

    wall_seconds: float
    own_seconds: float
    ticks: dict[int, list[int]]
    """Each core's row of /proc/stat."""

    @classmethod
    def read(cls) -> "Counters":
        with STATISTICS.open("rb", buffering=0) as file:
            # Nothing between the clocks and the read may wait for Python's lock.
            wall_seconds, own_seconds, text = time.monotonic(), time.process_time(), file.read()
        rows = [line.split() for line in text.splitlines() if line.startswith(b"cpu")]
        ticks = {int(row[0][3:]): [*map(int, row[1:])] for row in rows if row[0] != b"cpu"}
        return cls(wall_seconds, own_seconds, ticks)

    def since(self, before: "Counters", cores: Set[int]) -> Usage | None:
        """None if the system does not keep count of these cores, as some sandboxes do not."""
        if self.ticks == before.ticks or not cores <= self.ticks.keys() & before.ticks.keys():
            return None
        seconds = self.wall_seconds - before.wall_seconds

        def idle(core: int) -> float:
            ticks = sum(self.ticks[core][at] - before.ticks[core][at] for at in _UNUSED_COLUMNS)
            return ticks / _TICKS_PER_SECOND / seconds

        own = (self.own_seconds - before.own_seconds) / seconds
        return Usage(own, {core: idle(core) for core in cores})
