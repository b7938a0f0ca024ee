"""Cold and deep fusion: a gate through which a decoder hears a frozen LM (Sriram et al., 2018)."""

from typing import Literal, Self

import torch
from torch import Tensor, nn

from sonant.model.decoders.base import DecoderSettings, State
from sonant.model.files import FileSetting
from sonant.model.heads.lm import LmHead
from sonant.settings import Settings


class FusionSettings(Settings):
    """Cold or deep fusion with a frozen neural LM."""

    lm: FileSetting
    """It is read when training begins, and is then a part of the model."""
    reads: Literal["hidden", "logits"] = "hidden"
    """What the gate lets in: the LM's state, or its scores."""
    decoder: DecoderSettings = DecoderSettings.parse("lstm")
    """The LM's, which is filled in from its file."""


class Fusion(nn.Module):
    def __init__(self, settings: FusionSettings, lm: LmHead, width: int) -> None:
        super().__init__()
        self.lm, self._reads_logits = lm, settings.reads == "logits"
        self.hear = nn.Linear(lm.end + 1 if self._reads_logits else settings.decoder.width, width)
        self.gate, self.project = nn.Linear(2 * width, width), nn.Linear(2 * width, width)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.lm.eval()
        return self

    def forward(self, features: Tensor, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        with torch.no_grad():
            decoded = self.lm.decoder(tokens, state, ())
            said = self.lm.output(decoded.features) if self._reads_logits else decoded.features
        heard = self.hear(said)
        gate = self.gate(torch.cat([features, heard], dim=2)).sigmoid()
        return self.project(torch.cat([features, gate * heard], dim=2)).tanh(), decoded.state
