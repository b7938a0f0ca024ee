"""Telling one label of an utterance, such as its language, from the mean of its frames."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.corpus.batch import Batch
from sonant.corpus.utterance import Utterance
from sonant.model.heads.base import (
    ACCURACY,
    Head,
    HeadContext,
    HeadSettings,
    Loss,
    NoTargetError,
    TrainingFacts,
)
from sonant.model.taps import Taps
from sonant.text.normalizer import TextPolicy
from sonant.utils.devices import beside
from sonant.utils.errors import suggest
from sonant.utils.schedules import ScheduledFloat, value_at
from sonant.utils.settings import RawConfig


class ClassifierSettings(HeadSettings):
    """Tells the value of a label from the mean of its tap."""

    kind: str = "classifier"
    extra_losses: ClassVar[tuple[str, ...]] = ("detached", "confusion")
    is_group_classifier: ClassVar[bool] = True
    extra_metrics: ClassVar = {"accuracy": ACCURACY}

    label: str = "category"
    classes: tuple[str, ...] = ()
    """By default, the label's values in the training data."""
    reversal: ScheduledFloat | None = None
    """β: the encoder gets the gradient of the main loss times −β, and so hides the label."""

    def validate_loss(self, name: str) -> str | None:
        if name and self.reversal is not None:
            return "it is the other way to hide a label. Leave out the head's reversal."
        return None

    def propose_defaults(self, name: str, facts: TrainingFacts) -> RawConfig:
        return {"model": {"heads": {name: {"label": facts.group_by}}}} if facts.group_by else {}

    def learn(self, utterances: Sequence[Utterance], policy: TextPolicy) -> RawConfig:
        found = sorted({one.label(self.label) for one in utterances} - {""})
        if len(classes := list(dict.fromkeys(self.classes or found))) < 2 or not found:
            hint = suggest(self.label, {name for one in utterances for name in one.labels})
            reason = f"the label '{self.label}' has fewer than two values. Name another. {hint}"
            raise NoTargetError(reason)
        return {"classes": classes}

    def build(self, context: HeadContext) -> Head:
        return ClassifierHead(self, context)


class ClassifierHead(Head):
    def __init__(self, settings: ClassifierSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        self._label, self._reversal = settings.label, settings.reversal
        self._ids = {name: at for at, name in enumerate(context.inventory["classes"])}
        self.output = nn.Linear(context.taps[self.tap].width, len(self._ids))

    def target(self, utterance: Utterance) -> int:
        if (value := utterance.label(self._label)) not in self._ids:
            hint = suggest(value, self._ids)
            raise NoTargetError(f"its {self._label} is '{value}', which is no class. {hint}")
        return self._ids[value]

    def _mean_pool(self, taps: Taps, batch: Batch) -> tuple[Tensor, Tensor]:
        frames = taps[self.tap]
        means = frames.masked_values().sum(dim=1) / beside(frames.lengths, frames.values)[:, None]
        # Or an adversarial encoder would raise the loss without limit, by its mere scale.
        means = F.layer_norm(means, means.shape[1:])
        return means, beside(torch.tensor([*map(int, batch.targets(self.name))]), means)

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        means, targets = self._mean_pool(taps, batch)
        if name == "confusion":  # The divergence of a fixed classifier from even odds.
            logits = F.linear(means, self.output.weight.detach(), self.output.bias.detach())
            return Loss(
                -logits.log_softmax(dim=1).mean(dim=1) - math.log(len(self._ids)), len(means)
            )
        if self._reversal is not None and batch.clocks and means.requires_grad:
            factor = -value_at(self._reversal, batch.clocks)
            means.register_hook(lambda gradient: factor * gradient)
        logits = self.output(means.detach() if name == "detached" else means)
        return Loss(F.cross_entropy(logits, targets, reduction="none"), len(means))

    def metrics(self, taps: Taps, batch: Batch) -> dict[str, Loss]:
        means, targets = self._mean_pool(taps, batch)
        return {
            "accuracy": Loss(100.0 * (self.output(means).argmax(dim=1) == targets), len(targets))
        }
