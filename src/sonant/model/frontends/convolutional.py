"""wav2vec 2.0's feature encoder: unpadded convolutions over the samples, as matrix products."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.devices import beside
from sonant.model.dense import Dense
from sonant.model.frontends.base import AudioSettings, Frontend
from sonant.model.frontends.waveform import Waveform
from sonant.model.taps import Frames

_BLOCK_FRAMES = 50  # A second of the first layer's output is 6 MB, which stays in the cache.


class LearnedSettings(AudioSettings):
    channels: Literal[1] = 1
    width: PositiveInt = 512
    final_norm: bool = True
    """Whether it ends with a layer norm."""
    gradient_scale: NonNegativeFloat = 0.1
    """Multiplies the gradient that reaches the layers below that norm."""
    dropout: float = Field(default=0.1, ge=0, lt=1)


@dataclass(frozen=True)
class Encoded(Frames):
    power: Tensor  # (B,): the mean square of each utterance's frames, before their final norm


class Learned(Waveform):
    def __init__(self, settings: LearnedSettings, width: int) -> None:
        super().__init__(settings)
        self.width, self._scale = width, settings.gradient_scale
        self.norm = nn.LayerNorm(width) if settings.final_norm else nn.Identity()
        self.dropout = nn.Dropout(settings.dropout)

    def encode(self, inputs: Frames) -> Frames:
        raise NotImplementedError

    def forward(self, inputs: Frames) -> Frames:
        frames = self.encode(inputs)
        if (values := frames.zeroed().to(inputs.values.dtype)).requires_grad:
            values.register_hook(lambda gradient: gradient * self._scale)
        power = values.square().mean(dim=2).sum(dim=1) / beside(frames.lengths, values)
        return Encoded(self.dropout(self.norm(values)), frames.lengths, power)


class ConvolutionalFrontendSettings(LearnedSettings):
    """wav2vec 2.0's learned convolutions over the samples."""

    kind: str = "convolutional"
    kernels: tuple[PositiveInt, ...] = Field(default=(10, 3, 3, 3, 3, 2, 2), min_length=1)
    strides: tuple[PositiveInt, ...] = (5, 2, 2, 2, 2, 2, 2)
    bias: bool = False
    norm: Literal["first", "each"] = "first"
    """The first layer is normalised over time, or each layer over its channels."""

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if len(self.kernels) != len(self.strides):
            raise ValueError("its kernels and strides differ in number. Give one for each layer.")
        return self

    def build(self) -> Frontend:
        return Convolutional(self)


class Convolutional(Learned):
    def __init__(self, settings: ConvolutionalFrontendSettings) -> None:
        super().__init__(settings, width := settings.width)
        self._own = settings
        kernels, strides = settings.kernels, settings.strides
        self.stride = math.prod(strides)
        self.window = 1 + sum((k - 1) * math.prod(strides[:at]) for at, k in enumerate(kernels))
        self.first = nn.Linear(kernels[0], width, settings.bias)
        self.others = nn.ModuleList(Dense(k * width, width, settings.bias) for k in kernels[1:])
        for layer in (self.first, *self.others):
            nn.init.kaiming_normal_(layer.get_parameter("weight"))
        count = len(kernels) if settings.norm == "each" else 1
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(count))

    def encode(self, inputs: Frames) -> Frames:
        pairs = zip(inputs.values, inputs.lengths.tolist(), strict=True)
        rows = [self._encode(samples[:count, 0]) for samples, count in pairs]
        lengths = (inputs.lengths - self.window).clamp(min=0) // self.stride + 1
        return Frames(nn.utils.rnn.pad_sequence(rows, batch_first=True), lengths)

    def _encode(self, samples: Tensor) -> Tensor:  # (N,) → (T, D)
        own, samples = self._own, F.pad(samples, (0, max(self.window - len(samples), 0)))
        weight, bias = self._first_layer(samples.unfold(0, own.kernels[0], own.strides[0]))
        blocks, step = [], _BLOCK_FRAMES * self.stride
        starts = range(0, len(samples) - self.window + 1, step)
        parts = (samples[start : start + step - self.stride + self.window] for start in starts)
        for part in [samples] if torch.jit.is_tracing() else parts:
            x = part[:, None]
            for at, (kernel, stride) in enumerate(zip(own.kernels, own.strides, strict=True)):
                x = x.unfold(0, kernel, stride).mT.flatten(1)
                x = self.others[at - 1](x) if at else _exactly(x, weight, bias)
                x = F.gelu(self.norms[at](x) if own.norm == "each" else x)
            blocks.append(x)
        return torch.cat(blocks)

    def _first_layer(self, windows: Tensor) -> tuple[Tensor, Tensor | None]:
        """Its norm over time is folded in, since its outputs' moments follow from its inputs'."""
        weight, norm = self.first.weight, self.norms[0]
        if self._own.norm == "each":
            return weight, self.first.bias
        spread = windows.T.double().cov(correction=0).view(windows.size(1), -1)
        variances = ((weight.double() @ spread) * weight).sum(dim=1).to(weight)
        weight = weight * (norm.get_parameter("weight") * (variances + 1e-5).rsqrt())[:, None]
        return weight, norm.get_parameter("bias") - (weight * windows.mean(dim=0)).sum(dim=1)


def _exactly(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Samples need more bits than a lower precision has."""
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x, weight, bias)
