"""What happened in one update."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from sonant.corpus.utterance import Problem
from sonant.devices import beside
from sonant.model.heads.base import Loss

PHASES = ("loading", "forward", "loss", "backward", "update")


class Unread(NamedTuple):
    """A loss that may still be being computed."""

    name: str
    loss: Loss
    ids: list[str]
    share: float
    """What the sum of its values adds to the update's mean."""
    weight: float


@dataclass
class Outcome:
    losses: dict[str, float] = field(default_factory=dict)
    """Each loss by name, before weighting, and their weighted `total`."""
    figures: dict[str, float] = field(default_factory=dict)
    """What else the losses report, such as `contrastive.accuracy`."""
    rates: dict[str, float] = field(default_factory=dict)
    gradient_norm: float = 0.0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    audio_seconds: float = 0.0
    utterances: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """Of utterances that were left out of their batch."""
    not_finite: list[str] = field(default_factory=list)
    """The utterances whose own loss was infinite or not a number."""
    too_large: list[list[str]] = field(default_factory=list)
    """Those that were together when memory ran out."""
    unread: list[Unread] = field(default_factory=list)

    @property
    def is_finite(self) -> bool:
        return not self.not_finite and math.isfinite(self.gradient_norm)

    @property
    def fault(self) -> str | None:
        """Why it cannot be applied, if it cannot."""
        if self.too_large:
            fewest = min(self.too_large, key=len)
            return f"there is too little memory for {', '.join(fewest)}"
        if not self.is_finite:
            names = ", ".join(dict.fromkeys(self.not_finite or self.utterances))
            return f"the {'loss' if self.not_finite else 'gradient'} is not finite for {names}"
        return None if self.utterances else "none of its utterances could be used"

    def read(self, gradient_norm: Tensor) -> None:
        """Turn tensors into numbers. On a GPU, this is the update's one wait."""
        figures = {
            f"{one.name}.{key}": value
            for one in self.unread
            for key, value in one.loss.figures.items()
            if one.share
        }
        wanted = [*figures.values(), *(one.loss.values.sum() for one in self.unread)]
        like = self.unread[0].loss.values if self.unread else gradient_norm
        scalars = [beside(torch.as_tensor(one).float(), like) for one in (gradient_norm, *wanted)]
        self.gradient_norm, *numbers = torch.stack(scalars).tolist()
        self.figures = dict(zip(figures, numbers, strict=False))
        for one, total in zip(self.unread, numbers[len(figures) :], strict=True):
            if not math.isfinite(total):
                rows = (~one.loss.values.isfinite()).nonzero()[:, 0].tolist()
                self.not_finite += [one.ids[row] for row in rows] or one.ids
            for name, factor in ((one.name, 1), ("total", one.weight)) if one.share else ():
                self.losses[name] = self.losses.get(name, 0.0) + factor * one.share * total
        self.unread = []

    @classmethod
    def joined(cls, outcomes: Sequence["Outcome"]) -> "Outcome":
        """Of the whole team. The gradient's norm is the leader's."""
        if len(outcomes) == 1:
            return outcomes[0]
        whole = cls(gradient_norm=outcomes[0].gradient_norm)
        losses = Counter[str]()
        for one in outcomes:
            losses.update(one.losses)
            whole.audio_seconds += one.audio_seconds
            for key in ("utterances", "problems", "not_finite", "too_large"):
                getattr(whole, key).extend(getattr(one, key))
        whole.losses, whole.figures = dict(losses), means([one.figures for one in outcomes])
        return whole

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - started


def means(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: fmean(row[name] for row in rows if name in row) for name in names}
