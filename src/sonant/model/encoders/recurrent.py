"""LSTM and GRU encoders, in one direction or both, which may halve their frames on the way up."""

from typing import Any, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import nn

from sonant.model.encoders.base import Encoder
from sonant.model.encoders.fronts import FrontedSettings, stacked
from sonant.model.taps import Frames, Tap


class RecurrentSettings(FrontedSettings):
    """The width is that of each direction."""

    bidirectional: bool = True
    projection: PositiveInt | None = None
    """Each layer ends in a linear map to this width, and tanh."""
    pyramid: tuple[PositiveInt, ...] = Field(default=(), max_length=8)
    """The layers that read half as many frames as the one before. The stride counts them."""
    halving: Literal["concatenate", "drop"] = "concatenate"
    residual: bool = True
    """Whether a layer reads normalised frames, and adds its output to them."""
    dropout: float = Field(default=0.1, ge=0, lt=1)

    @model_validator(mode="before")
    @classmethod
    def _give_a_pyramid_its_stride(cls, value: Any) -> Any:
        pyramid = value.get("pyramid") if isinstance(value, dict) else None
        if pyramid and isinstance(pyramid, list | tuple):
            return {"stride": 2 ** len(pyramid), **value}
        return value

    @model_validator(mode="after")
    def _check_pyramid(self) -> Self:
        halved = 2 ** len(self.pyramid)
        if len(set(self.pyramid)) < len(self.pyramid):
            raise ValueError("the pyramid lists a layer twice. List it once.")
        if "layers" in self.model_fields_set and max(self.pyramid, default=0) > self.layers:
            raise ValueError(f"there is no layer {max(self.pyramid)} for the pyramid. Add layers.")
        if self.stride % halved:
            raise ValueError(f"the pyramid alone has a stride of {halved}. Use a multiple of it.")
        return self

    @property
    def output_width(self) -> int:
        return self.projection or self.width * (1 + self.bidirectional)

    def cell(self, inputs: int) -> nn.RNNBase:
        raise NotImplementedError

    def build(self, input_width: int) -> Encoder:
        return Recurrent(self, input_width)


class LstmSettings(RecurrentSettings):
    kind: str = "lstm"

    def cell(self, inputs: int) -> nn.RNNBase:
        return nn.LSTM(inputs, self.width, batch_first=True)


class GruSettings(RecurrentSettings):
    kind: str = "gru"

    def cell(self, inputs: int) -> nn.RNNBase:
        return nn.GRU(inputs, self.width, batch_first=True)


class RecurrentLayer(nn.Module):
    def __init__(self, settings: RecurrentSettings, halves: bool) -> None:
        super().__init__()
        self._settings, self._halves, width = settings, halves, settings.output_width
        inputs = width * (2 if halves and settings.halving == "concatenate" else 1)
        self.norm = nn.LayerNorm(inputs) if settings.residual else nn.Identity()
        self.onward = settings.cell(inputs)
        self.reverse = settings.cell(inputs) if settings.bidirectional else None
        joined = settings.width * (1 + settings.bidirectional)
        self.project = nn.Linear(joined, width) if settings.projection else None
        self.dropout = nn.Dropout1d(settings.dropout)  # Of whole channels, as in `Branch`.

    def forward(self, below: Frames) -> Frames:
        x = below.values
        if self._halves:
            pairs = stacked(below, 2)
            below = Frames(x[:, ::2], pairs.lengths)
            x = pairs.values if self._settings.halving == "concatenate" else below.values
        x = self.norm(x)
        change = self.onward(x)[0]
        if self.reverse:
            # Each row is reversed within its length. Packed sequences miss the fast CPU routine.
            times = torch.arange(x.size(1), device=x.device)
            mirror = ((below.lengths[:, None] - 1 - times) % x.size(1))[..., None]  # (B, T, 1)
            backward = self.reverse(x.gather(1, mirror.expand_as(x)))[0]
            change = torch.cat([change, backward.gather(1, mirror.expand_as(backward))], dim=2)
        if self.project:
            change = self.project(change).tanh()
        change = self.dropout(change.mT).mT
        return Frames(below.values + change if self._settings.residual else change, below.lengths)


class Recurrent(Encoder):
    def __init__(self, settings: RecurrentSettings, input_width: int) -> None:
        super().__init__()
        width, stride = settings.output_width, settings.stride >> len(settings.pyramid)
        self.front = settings.build_front(input_width, width, stride)
        self._layers, self.layer_taps = [], []
        for number in range(1, settings.layers + 1):
            self._layers.append(RecurrentLayer(settings, halves := number in settings.pyramid))
            self.add_module(f"layer{number}", self._layers[-1])
            self.layer_taps.append(Tap(width, stride := stride << halves))
        self.norm = nn.LayerNorm(width) if settings.residual else nn.Identity()

    def forward(self, inputs: Frames) -> list[Frames]:
        packed, packing = self.front(inputs)
        outputs = [Frames(packing.unpack(packed), packing.lengths)]
        for layer in self._layers:
            outputs.append(layer(outputs[-1]))
        return [*outputs[1:-1], outputs[-1].through(self.norm)]
