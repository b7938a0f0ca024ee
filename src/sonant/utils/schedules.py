"""Numbers that change as training goes on: rates, loss weights and probabilities."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
)

from sonant.utils.settings import Component

_SPAN_PATTERN = re.compile(r"(\d+(?:\.\d+)?) *(%|epochs?)")
_EPS = 1e-9


def _validate_span(value: Any) -> int | str:
    is_count = isinstance(value, int) and not isinstance(value, bool) and value >= 0
    if is_count or (isinstance(value, str) and _SPAN_PATTERN.fullmatch(value)):
        return value
    raise ValueError(f"write a number of updates, or text like '10%' or '2 epochs', not {value!r}.")


UpdateSpan = Annotated[int | str, PlainValidator(_validate_span)]
"""A stretch of training: `500` updates, `10%` of the clock's total, or `2 epochs`."""


@dataclass(frozen=True)
class Clock:
    """How far the run, a stage or a task has come."""

    update: int
    """The update in hand, counted from 1."""
    total: float
    """Updates in all. Under a budget of minutes this is a running estimate."""
    updates_per_epoch: float
    scores: tuple[float, ...] = ()
    """The selecting validation score each time so far; lower is better."""

    def to_updates(self, span: int | str) -> float:
        if isinstance(span, int):
            return span
        match = _SPAN_PATTERN.fullmatch(span)
        assert match, "spans are checked when the recipe is read"
        return float(match[1]) * (self.total / 100 if match[2] == "%" else self.updates_per_epoch)

    def num_periods(self, span: int | str) -> int:
        """How many times `span` has been completed, counting the update in hand."""
        return math.floor(self.update / max(self.to_updates(span), _EPS) + _EPS)


@dataclass(frozen=True)
class Clocks:
    run: Clock
    stage: Clock
    task: Clock


FINAL_CLOCKS = Clocks(*[Clock(10**9, 10**9, 1)] * 3)


class Schedule(Component):
    """Zero until `delay`, a linear rise over `warmup`, and then the kind's own shape."""

    value: NonNegativeFloat = 1.0
    """Multiplies the whole curve."""
    clock: Literal["task", "stage", "run"] = "task"
    """Whose updates it counts."""
    delay: UpdateSpan = 0
    warmup: UpdateSpan = 0

    def at(self, clocks: Clocks, base: float = 1.0) -> float:
        """`base` times the curve, for the update in hand."""
        clock: Clock = getattr(clocks, self.clock)
        if delay := clock.to_updates(self.delay):
            clock = Clock(
                round(clock.update - delay),
                clock.total - delay,
                clock.updates_per_epoch,
                clock.scores,
            )
        if clock.update <= 0:
            return 0.0
        warmup = clock.to_updates(self.warmup)
        rise = clock.update / warmup if clock.update < warmup else 1.0
        return base * self.value * rise * self.multiplier(clock)

    def multiplier(self, clock: Clock) -> float:
        raise NotImplementedError


class ConstantSchedule(Schedule):
    """It stays at its peak."""

    kind: str = "constant"

    def multiplier(self, clock: Clock) -> float:
        return 1.0


class _HoldSchedule(Schedule):
    hold: UpdateSpan = 0
    """The curve stays at its peak until this point."""

    def peak_end(self, clock: Clock) -> float:
        return max(clock.to_updates(self.warmup), clock.to_updates(self.hold))


class InverseSqrtSchedule(_HoldSchedule):
    """After the hold, it falls as the inverse root of the update."""

    kind: str = "inv_sqrt"

    def multiplier(self, clock: Clock) -> float:
        return min(1.0, math.sqrt(max(self.peak_end(clock), 1) / clock.update))


class LinearSchedule(_HoldSchedule):
    """After the hold, it falls in a line to `final`."""

    kind: str = "linear"
    final: NonNegativeFloat = 0.1
    """Where the curve ends, as a multiple of its peak."""

    def multiplier(self, clock: Clock) -> float:
        return self.final + (1 - self.final) * self.fraction_left(clock)

    def fraction_left(self, clock: Clock) -> float:
        start = self.peak_end(clock)
        if clock.update <= start:
            return 1.0
        return max(clock.total - clock.update, 0) / max(clock.total - start, _EPS)


class CosineSchedule(LinearSchedule):
    """After the hold, it falls in half a cosine to `final`."""

    kind: str = "cosine"

    def fraction_left(self, clock: Clock) -> float:
        return (1 - math.cos(math.pi * super().fraction_left(clock))) / 2


class CustomSchedule(LinearSchedule):
    """Drops to `final` after the warm-up, then climbs to rejoin `linear`."""

    kind: str = "custom"
    ramp_start: UpdateSpan = 750_000
    ramp_end: UpdateSpan = 760_000

    def multiplier(self, clock: Clock) -> float:
        if clock.update <= clock.to_updates(self.warmup):
            return 1.0
        start, end = clock.to_updates(self.ramp_start), clock.to_updates(self.ramp_end)
        climbed = min(max((clock.update - start) / max(end - start, _EPS), 0.0), 1.0)
        return self.final + climbed * (super().multiplier(clock) - self.final)


class StepSchedule(_HoldSchedule):
    """Multiplied by `factor` when the hold ends, and again after each `every`."""

    kind: str = "step"
    every: UpdateSpan = 50_000
    factor: PositiveFloat = 0.5

    def multiplier(self, clock: Clock) -> float:
        every = max(clock.to_updates(self.every), 1)
        start = max(clock.to_updates(self.warmup) + every, clock.to_updates(self.hold))
        if clock.update <= start:
            return 1.0
        return self.factor ** (1 + (clock.update - start) // every)


class NoamSchedule(Schedule):
    """base · width^−½ · min(u^−½, u · warmup^−1.5), from "Attention Is All You Need"."""

    kind: str = "noam"
    warmup: UpdateSpan = 25_000
    width: PositiveInt = 256
    cap: PositiveFloat | None = None
    """The result never passes cap / √width. The Conformer uses 0.05."""

    def at(self, clocks: Clocks, base: float = 1.0) -> float:
        return min(super().at(clocks, base), (self.cap or math.inf) / math.sqrt(self.width))

    def multiplier(self, clock: Clock) -> float:
        return (self.width * max(clock.update, clock.to_updates(self.warmup))) ** -0.5


class EpochDecaySchedule(Schedule):
    """Multiplied by `factor` at the end of every epoch, from `start_epoch` on."""

    kind: str = "epoch_decay"
    start_epoch: PositiveInt = 1
    factor: PositiveFloat = 0.9

    def multiplier(self, clock: Clock) -> float:
        finished = math.floor((clock.update - 1) / clock.updates_per_epoch + _EPS)
        return self.factor ** max(finished - self.start_epoch + 1, 0)


class FlashlightSchedule(Schedule):
    """wav2letter's: a smooth fall by `factor` in each `every`, or a quarter of a cosine."""

    kind: str = "flashlight"
    factor: PositiveFloat = Field(default=1.0, le=1)
    every: UpdateSpan = "100%"
    cosine: bool = False
    halve_at: NonNegativeInt | None = None
    """It is also halved in this epoch, counted from 1, and again each `halve_every`."""
    halve_every: PositiveInt = 1

    def multiplier(self, clock: Clock) -> float:
        height: float = self.factor ** (clock.update / max(clock.to_updates(self.every), 1))
        if self.cosine:
            height *= math.cos(min(clock.update / clock.total, 1) * math.pi / 2)
        epoch = math.floor((clock.update - 1) / clock.updates_per_epoch + _EPS) + 1
        if self.halve_at is not None and epoch >= self.halve_at:
            height *= 0.5 ** (1 + (epoch - self.halve_at) // self.halve_every)
        return height


class PlateauSchedule(Schedule):
    """Multiplied by `factor` whenever more than `patience` validations bring no new best."""

    kind: str = "plateau"
    patience: NonNegativeInt = 0
    factor: PositiveFloat = 0.5
    start_validation: PositiveInt = 1
    """Validations before this one never count against the patience."""

    def multiplier(self, clock: Clock) -> float:
        best, waited, cuts = math.inf, 0, 0
        for number, score in enumerate(clock.scores, start=1):
            waited = 0 if score < best or number < self.start_validation else waited + 1
            best = min(best, score)
            if waited > self.patience:
                waited, cuts = 0, cuts + 1
        return self.factor**cuts


_NON_NEGATIVE_FLOAT: TypeAdapter[float] = TypeAdapter(
    Annotated[float, Field(ge=0, allow_inf_nan=False)]
)


def _validate_scheduled(value: Any) -> "float | Schedule":
    if isinstance(value, dict | Schedule):
        return Schedule.model_validate(value)
    return _NON_NEGATIVE_FLOAT.validate_python(value)


ScheduledFloat = Annotated[float | Schedule, PlainValidator(_validate_scheduled)]
"""A number, or a schedule in its place."""


def value_at(number: float | Schedule, clocks: Clocks) -> float:
    return number.at(clocks) if isinstance(number, Schedule) else number
