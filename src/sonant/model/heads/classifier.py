"""Telling one label of an utterance, such as its language, from the mean of its frames."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.corpus.batching import Batch
from sonant.corpus.utterance import Utterance
from sonant.errors import suggest
from sonant.model.heads.base import Head, HeadContext, HeadSettings, Loss, NoTargetError
from sonant.model.taps import Taps
from sonant.settings import Document
from sonant.text.policy import TextPolicy


class ClassifierSettings(HeadSettings):
    kind: str = "classifier"
    measured: ClassVar[tuple[str, ...]] = ("accuracy",)

    label: str = "category"
    classes: tuple[str, ...] = ()
    """By default, the label's values in the training data."""

    def learn(self, utterances: Sequence[Utterance], policy: TextPolicy) -> Document:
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
        self._label = settings.label
        self._ids = {name: at for at, name in enumerate(context.inventory["classes"])}
        self.output = nn.Linear(context.taps[self.tap].width, len(self._ids))

    def target(self, utterance: Utterance) -> int:
        if (value := utterance.label(self._label)) not in self._ids:
            hint = suggest(value, self._ids)
            raise NoTargetError(f"its {self._label} is '{value}', which is no class. {hint}")
        return self._ids[value]

    def _scored(self, taps: Taps, batch: Batch) -> tuple[Tensor, Tensor]:
        frames = taps[self.tap]
        logits = self.output(frames.zeroed().sum(dim=1) / frames.lengths[:, None])
        return logits, torch.tensor(batch.targets(self.name), device=logits.device)

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        return Loss(
            F.cross_entropy(*self._scored(taps, batch), reduction="none"), len(batch.examples)
        )

    def measures(self, taps: Taps, batch: Batch) -> dict[str, Loss]:
        logits, targets = self._scored(taps, batch)
        return {"accuracy": Loss(100.0 * (logits.argmax(dim=1) == targets), len(targets))}
