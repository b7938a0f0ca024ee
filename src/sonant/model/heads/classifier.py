"""An utterance classifier, for a label such as the accent or language.

With gradient reversal or the confusion loss it is an adversary, and the encoder learns features
that do not depend on the label.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.corpus.batch import Batch
from sonant.corpus.utterance import Utterance
from sonant.model.heads import base
from sonant.model.heads.base import Head, HeadContext, Loss, NoTargetError, TrainingFacts
from sonant.model.taps import Taps
from sonant.text.normalizer import TextPolicy
from sonant.utils.devices import beside
from sonant.utils.errors import suggest
from sonant.utils.schedules import ScheduledFloat, value_at
from sonant.utils.settings import RawConfig


class ClassifierSettings(base.HeadSettings):
    """Predicts a label of the utterance, such as its accent, from the mean of its frames."""

    kind: str = "classifier"
    extra_losses = ("detached", "confusion")
    is_group_classifier = True
    extra_metrics: ClassVar = {"accuracy": base.ACCURACY}

    label: str = "category"
    """The label to predict. By default it is the recipe's `group_by`, if there is one."""
    classes: tuple[str, ...] = ()
    """The classes. By default they are the label's values in the training data."""
    reversal: ScheduledFloat | None = None
    """The weight β of gradient reversal. The gradient of this classifier's cross-entropy is
    multiplied by −β before it reaches the encoder, which therefore learns to hide the label."""

    def validate_loss(self, name: str) -> str | None:
        if name and self.reversal is not None:
            return "it is an alternative to gradient reversal. Leave out the head's reversal."
        return None

    def propose_defaults(self, name: str, facts: TrainingFacts) -> RawConfig:
        return {"model": {"heads": {name: {"label": facts.group_by}}}} if facts.group_by else {}

    def learn(self, utterances: Sequence[Utterance], policy: TextPolicy) -> RawConfig:
        values = sorted({utt.label(self.label) for utt in utterances} - {""})
        classes = list(dict.fromkeys(self.classes or values))
        if len(classes) < 2 or not values:
            hint = suggest(self.label, {name for utt in utterances for name in utt.labels})
            reason = f"the label '{self.label}' has fewer than two values. Name another. {hint}"
            raise NoTargetError(reason)
        return {"classes": classes}

    def build(self, context: HeadContext) -> Head:
        return ClassifierHead(self, context)


class ClassifierHead(Head):
    """A linear classifier on mean-pooled frames.

    Its main loss is the cross-entropy. `detached` is the same, but trains only the classifier.
    `confusion` trains only the encoder, to make the classifier's output uniform.
    """

    def __init__(self, settings: ClassifierSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        self._label, self._reversal = settings.label, settings.reversal
        self._ids = {name: i for i, name in enumerate(context.inventory["classes"])}
        self.output = nn.Linear(context.taps[self.tap].width, len(self._ids))

    def target(self, utterance: Utterance) -> int:
        if (value := utterance.label(self._label)) not in self._ids:
            hint = suggest(value, self._ids)
            raise NoTargetError(f"its {self._label} is '{value}', which is not a class. {hint}")
        return self._ids[value]

    def _mean_pool(self, taps: Taps, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each utterance's mean frame, (B, D), and its class, (B,)."""
        frames = taps[self.tap]
        means = frames.masked_values().sum(dim=1) / beside(frames.lengths, frames.values)[:, None]
        # Without this, an adversarial encoder could raise the loss without limit by its scale.
        means = F.layer_norm(means, means.shape[1:])
        return means, beside(torch.tensor([*map(int, batch.targets(self.name))]), means)

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        means, targets = self._mean_pool(taps, batch)
        if name == "confusion":  # The KL divergence from the uniform distribution.
            logits = F.linear(means, self.output.weight.detach(), self.output.bias.detach())
            divergence = -logits.log_softmax(dim=1).mean(dim=1) - math.log(len(self._ids))
            return Loss(divergence, len(means))
        if self._reversal is not None and batch.clocks and means.requires_grad:
            factor = -value_at(self._reversal, batch.clocks)
            means.register_hook(lambda gradient: factor * gradient)
        logits = self.output(means.detach() if name == "detached" else means)
        return Loss(F.cross_entropy(logits, targets, reduction="none"), len(means))

    def metrics(self, taps: Taps, batch: Batch) -> dict[str, Loss]:
        means, targets = self._mean_pool(taps, batch)
        is_correct = self.output(means).argmax(dim=1) == targets
        return {"accuracy": Loss(100.0 * is_correct, len(targets))}
