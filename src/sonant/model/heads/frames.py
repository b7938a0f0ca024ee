"""What the heads that score every frame have in common."""

from typing import Literal

import numpy as np
from torch import Tensor, nn

from sonant.devices import beside
from sonant.model.heads.base import HeadContext, Loss, Picture, TextHead, TextHeadSettings
from sonant.model.heads.following import FrameFollower
from sonant.model.taps import Taps
from sonant.text.units import Units

_ROWS_PICTURED = 24


class FrameHeadSettings(TextHeadSettings):
    normalise: Literal["tokens", "none", "input", "target", "root_input", "root_target"] = "tokens"
    """`tokens` divides the batch's loss by all of its tokens. The others average over utterances,
    each divided by 1, by its frames or tokens, or by the root of those."""

    def outputs(self, units: Units) -> int:
        """How many scores it gives for a frame."""
        raise NotImplementedError


class FrameHead(TextHead):
    def __init__(self, settings: FrameHeadSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        tap, outputs = context.taps[self.tap], settings.outputs(self.units)
        is_ready = tap.is_scores and tap.width == outputs
        self._normalise = settings.normalise
        self.norm = nn.Identity() if self.tap == "encoder" or is_ready else nn.LayerNorm(tap.width)
        self.output = nn.Identity() if is_ready else nn.Linear(tap.width, outputs)

    def scores(self, taps: Taps) -> Tensor:  # (B, T, outputs), not normalised
        return self.output(self.norm(taps[self.tap].values))

    def normalised(self, values: Tensor, frames: Tensor, tokens: Tensor) -> Loss:  # (B,) each
        if self._normalise == "tokens":
            return Loss(values, int(tokens.sum()))
        sizes = frames if self._normalise.endswith("input") else tokens.to(frames).clamp(min=1)
        power = {"none": 0, "input": 1, "target": 1}.get(self._normalise, 0.5)
        return Loss(values / beside(sizes**power, values), len(values))

    def follower(self) -> FrameFollower:
        return FrameFollower(self)

    def pictured(self) -> tuple[str, list[str]]:
        """A title, and the name of each output."""
        raise NotImplementedError

    def picture(self, taps: Taps) -> Picture:
        probabilities = self.scores(taps)[0].softmax(dim=-1).numpy(force=True).T  # (outputs, T)
        likeliest = np.argsort(-probabilities.max(axis=1))[:_ROWS_PICTURED]
        shown = [index for index in likeliest if probabilities[index].max() > 0.1] or [likeliest[0]]
        title, names = self.pictured()
        shown.sort(key=lambda index: (names[index] != "(blank)", probabilities[index].argmax()))
        return Picture(title, [names[index] for index in shown], probabilities[shown])
