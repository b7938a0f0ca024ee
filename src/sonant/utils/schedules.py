"""Schedules for the learning rate, and for loss weights, probabilities and other numbers.

A schedule is a pure function of a `Clock`. It keeps no state, so a checkpoint needs to save none.
"""

import math
import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.functional_validators import PlainValidator
from pydantic.type_adapter import TypeAdapter

from sonant.utils.settings import Component, RawConfig

_SPAN_PATTERN = re.compile(r"(\d+(?:\.\d+)?) *(%|epochs?)")
_NON_NEGATIVE_FLOAT = TypeAdapter[float](Annotated[float, Field(ge=0, allow_inf_nan=False)])
_EPS = 1e-9  # Guards divisions by zero, and `floor` against rounding error.


def _validate_span(value: Any) -> int | str:
    is_count = isinstance(value, int) and not isinstance(value, bool) and value >= 0
    if is_count or (isinstance(value, str) and _SPAN_PATTERN.fullmatch(value)):
        return value
    raise ValueError(f"write a number of updates, or text like '10%' or '2 epochs', not {value!r}.")


UpdateSpan = Annotated[int | str, PlainValidator(_validate_span)]
"""A length of training: `500` updates, `10%` of the clock's total, or `2 epochs`."""


@dataclass(frozen=True)
class Clock:
    """The progress of the run, a stage or a task, counted in its own updates."""

    update: int
    """The number of the current update, counted from 1."""
    total: float
    """The total number of updates. Under a budget of minutes this is a running estimate."""
    updates_per_epoch: float
    scores: tuple[float, ...] = ()
    """The selection metric at each validation so far, where lower is better."""

    def to_updates(self, span: int | str) -> float:
        """Convert an `UpdateSpan` to a number of updates."""
        if isinstance(span, int):
            return span
        match = _SPAN_PATTERN.fullmatch(span)
        assert match, "spans are checked when the recipe is read"
        return float(match[1]) * (self.total / 100 if match[2] == "%" else self.updates_per_epoch)

    def num_periods(self, span: int | str) -> int:
        """Count how many times `span` has been completed, including the current update."""
        return math.floor(self.update / max(self.to_updates(span), _EPS) + _EPS)

    @property
    def completed_epochs(self) -> int:
        """The number of whole epochs before the current update."""
        return math.floor((self.update - 1) / self.updates_per_epoch + _EPS)


@dataclass(frozen=True)
class Clocks:
    """The three clocks that a schedule can follow."""

    run: Clock
    stage: Clock
    task: Clock


FINAL_CLOCKS = Clocks(*[Clock(10**9, 10**9, 1)] * 3)
"""The clocks at the end of a long run, where every schedule has its final value."""


class Schedule(Component):
    """A curve that is zero until `delay`, rises linearly over `warmup`, and then has its kind's
    shape."""

    value: NonNegativeFloat = 1.0
    """A factor on the whole curve. A schedule that stands in place of a number peaks at this."""
    clock: Literal["task", "stage", "run"] = "task"
    """Whether the schedule counts the updates of its task, of the stage or of the whole run."""
    delay: UpdateSpan = 0
    """How long the value stays at zero: a number of updates, a percentage, or epochs."""
    warmup: UpdateSpan = 0
    """The length of the linear warm-up: a number of updates, a percentage, or epochs."""

    def propose_defaults(self, width: int, clock: Clock, has_lr: bool) -> RawConfig:
        """Propose its own settings as a learning rate schedule, for an encoder of this width.

        `clock` has the run's expected length. `has_lr` is whether the recipe gives `optimizer.lr`.
        """
        # A wider encoder needs a longer warm-up, but it never takes over a tenth of the run.
        return {"warmup": int(min(clock.total / 10, 0.6 * width))}

    def at(self, clocks: Clocks, base: float = 1.0) -> float:
        """Return `base` times the curve's value at the current update."""
        clock: Clock = getattr(clocks, self.clock)
        if delay := clock.to_updates(self.delay):
            clock = replace(clock, update=round(clock.update - delay), total=clock.total - delay)
        if clock.update <= 0:
            return 0.0
        warmup = clock.to_updates(self.warmup)
        warmup_factor = clock.update / warmup if clock.update < warmup else 1.0
        return base * self.value * warmup_factor * self.multiplier(clock)

    def multiplier(self, clock: Clock) -> float:
        """Return the factor that gives the kind its shape. `clock` starts after the delay."""
        raise NotImplementedError


class ConstantSchedule(Schedule):
    """Stays at its peak after the warm-up."""

    kind: str = "constant"

    def multiplier(self, clock: Clock) -> float:
        return 1.0


class _HoldSchedule(Schedule):
    """A schedule that can stay at its peak for a while before it decays."""

    hold: UpdateSpan = 0
    """The value stays at its peak until this point, counted from the start of the warm-up."""

    def peak_end(self, clock: Clock) -> float:
        """Return the update at which the decay starts."""
        return max(clock.to_updates(self.warmup), clock.to_updates(self.hold))


class InverseSqrtSchedule(_HoldSchedule):
    """After the warm-up and hold, decays as the inverse square root of the update's number."""

    kind: str = "inv_sqrt"

    def multiplier(self, clock: Clock) -> float:
        return min(1.0, math.sqrt(max(self.peak_end(clock), 1) / clock.update))


class LinearSchedule(_HoldSchedule):
    """After the warm-up and hold, decays linearly to `final`."""

    kind: str = "linear"
    final: NonNegativeFloat = 0.1
    """The value at the last update, as a multiple of the peak."""

    def multiplier(self, clock: Clock) -> float:
        return self.final + (1 - self.final) * self.fraction_left(clock)

    def fraction_left(self, clock: Clock) -> float:
        """Return how much of the decay is still to come, from 1 down to 0."""
        start = self.peak_end(clock)
        if clock.update <= start:
            return 1.0
        return max(clock.total - clock.update, 0) / max(clock.total - start, _EPS)


class CosineSchedule(LinearSchedule):
    """After the warm-up and hold, decays to `final` along half a cosine (cosine annealing)."""

    kind: str = "cosine"

    def fraction_left(self, clock: Clock) -> float:
        return (1 - math.cos(math.pi * super().fraction_left(clock))) / 2


class DipSchedule(LinearSchedule):
    """Drops to `final` after the warm-up, and later ramps up to rejoin the `linear` schedule."""

    kind: str = "custom"
    ramp_start: UpdateSpan = 750_000
    """The point at which the value starts to rise from `final`."""
    ramp_end: UpdateSpan = 760_000
    """The point at which the value has rejoined the `linear` schedule."""

    def multiplier(self, clock: Clock) -> float:
        if clock.update <= clock.to_updates(self.warmup):
            return 1.0
        start, end = clock.to_updates(self.ramp_start), clock.to_updates(self.ramp_end)
        ramp = min(max((clock.update - start) / max(end - start, _EPS), 0.0), 1.0)
        return self.final + ramp * (super().multiplier(clock) - self.final)


class StepSchedule(_HoldSchedule):
    """Step decay, which multiplies the value by `factor` at regular intervals."""

    kind: str = "step"
    every: UpdateSpan = 50_000
    """The interval between cuts. The first comes this long after the warm-up, or when the hold
    ends if that is later."""
    factor: PositiveFloat = 0.5
    """What each cut multiplies the value by."""

    def multiplier(self, clock: Clock) -> float:
        interval = max(clock.to_updates(self.every), 1)
        start = max(clock.to_updates(self.warmup) + interval, clock.to_updates(self.hold))
        if clock.update <= start:
            return 1.0
        return self.factor ** (1 + (clock.update - start) // interval)


class NoamSchedule(Schedule):
    """The schedule of "Attention Is All You Need": at update u, it multiplies the learning rate by
    width^−½ · min(u^−½, u · warmup^−1.5)."""

    kind: str = "noam"
    warmup: UpdateSpan = 25_000
    """The length of the linear warm-up, which the plan sets. A longer one lowers the peak."""
    width: PositiveInt = 256
    """The model dimension, by whose square root the learning rate is divided. The plan sets it."""
    cap: PositiveFloat | None = None
    """Limits the resulting learning rate to cap / √width. The Conformer uses 0.05."""

    def propose_defaults(self, width: int, clock: Clock, has_lr: bool) -> RawConfig:
        proposal = super().propose_defaults(width, clock, has_lr) | {"width": width}
        if not has_lr:  # Scale the curve so that it peaks at the optimiser's default learning rate.
            warmup = self.warmup if "warmup" in self.model_fields_set else proposal["warmup"]
            proposal["value"] = round(math.sqrt(width * max(clock.to_updates(warmup), 1)), 1)
        return proposal

    def at(self, clocks: Clocks, base: float = 1.0) -> float:
        return min(super().at(clocks, base), (self.cap or math.inf) / math.sqrt(self.width))

    def multiplier(self, clock: Clock) -> float:
        return (self.width * max(clock.update, clock.to_updates(self.warmup))) ** -0.5


class EpochDecaySchedule(Schedule):
    """Exponential decay, with a cut at the end of every epoch."""

    kind: str = "epoch_decay"
    start_epoch: PositiveInt = 1
    """The epoch, counted from 1, at whose end the first cut comes."""
    factor: PositiveFloat = 0.9
    """What each cut multiplies the value by."""

    def multiplier(self, clock: Clock) -> float:
        return self.factor ** max(clock.completed_epochs - self.start_epoch + 1, 0)


class FlashlightSchedule(Schedule):
    """wav2letter's schedule: smooth exponential decay, with optional cosine decay and halvings."""

    kind: str = "flashlight"
    factor: PositiveFloat = Field(default=1.0, le=1)
    """What the value is multiplied by over each `every`."""
    every: UpdateSpan = "100%"
    """The interval over which the value decays by `factor`."""
    cosine: bool = False
    """Also decay to zero at the last update, along a quarter of a cosine."""
    halve_at: NonNegativeInt | None = None
    """The epoch, counted from 1, at whose start the value is first halved."""
    halve_every: PositiveInt = 1
    """The number of epochs between further halvings."""

    def multiplier(self, clock: Clock) -> float:
        multiplier: float = self.factor ** (clock.update / max(clock.to_updates(self.every), 1))
        if self.cosine:
            multiplier *= math.cos(min(clock.update / clock.total, 1) * math.pi / 2)
        epoch = clock.completed_epochs + 1
        if self.halve_at is not None and epoch >= self.halve_at:
            multiplier *= 0.5 ** (1 + (epoch - self.halve_at) // self.halve_every)
        return multiplier


class PlateauSchedule(Schedule):
    """Reduce on plateau, which cuts the value when the validation metric stops improving."""

    kind: str = "plateau"
    patience: NonNegativeInt = 0
    """The number of validations without a new best that are allowed before a cut."""
    factor: PositiveFloat = 0.5
    """What each cut multiplies the value by."""
    start_validation: PositiveInt = 1
    """The first validation, counted from 1, that can count against the patience."""

    def multiplier(self, clock: Clock) -> float:
        best, waited, cuts = math.inf, 0, 0
        for number, score in enumerate(clock.scores, start=1):
            waited = 0 if score < best or number < self.start_validation else waited + 1
            best = min(best, score)
            if waited > self.patience:
                waited, cuts = 0, cuts + 1
        return self.factor**cuts


def _validate_scheduled(value: Any) -> "float | Schedule":
    if isinstance(value, dict | Schedule):
        return Schedule.model_validate(value)
    return _NON_NEGATIVE_FLOAT.validate_python(value)


ScheduledFloat = Annotated[float | Schedule, PlainValidator(_validate_scheduled)]
"""A number, or a schedule in its place."""


def value_at(number: float | Schedule, clocks: Clocks) -> float:
    """Return the current value of a `ScheduledFloat`."""
    return number.at(clocks) if isinstance(number, Schedule) else number
