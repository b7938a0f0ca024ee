"""The samples themselves, for an encoder that reads them or through filters that are learned.

wav2vec 2.0's feature encoder: unpadded convolutions over the samples, as matrix products.
"""

import math
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.audio.augment import FeatureAxes
from sonant.audio.features import Features, mel_filterbank
from sonant.audio.io import Samples
from sonant.model.frontends.base import AudioFrontend, AudioFrontendSettings, Frontend, TensorFn
from sonant.model.lora_linear import LoraLinear
from sonant.model.taps import Frames
from sonant.utils.devices import beside
from sonant.utils.settings import RawConfig

_WINDOW_SECONDS, _HOP_SECONDS, _ENERGY_FLOOR = 0.025, 0.01, 1e-3


class WaveformSettings(AudioFrontendSettings):
    """The samples, or the log energy of learned filters every 10 ms."""

    kind: str = "waveform"
    filters: int = Field(default=0, ge=0, le=1024)
    """With any, they make a frame every 10 ms. With 0, each sample is a frame."""

    def audio_defaults(self, sample_rate: int, encoder_accepts_waveform: bool) -> RawConfig:
        return {"sample_rate": sample_rate, "filters": 0 if encoder_accepts_waveform else 40}

    def build(self) -> Frontend:
        return LearnedFilterbank(self) if self.filters else WaveformFrontend(self)


class WaveformFrontend(AudioFrontend):
    def __init__(self, settings: AudioFrontendSettings) -> None:
        super().__init__(settings, 1, FeatureAxes(1 / settings.sample_rate, None))

    def compute_features(self, samples: Samples) -> Features:
        return samples[:, None] if len(samples) else np.zeros((1, 1), np.float32)

    def traceable_features(self) -> TensorFn:
        return lambda samples: samples[:, None]


class LearnedFilterbank(WaveformFrontend):
    """A strided convolution, with the log energy of each pair of its outputs. They start as Gabor
    filters on the mel scale (Zeghidour et al., 2018), so a few minutes of training can use them."""

    def __init__(self, settings: WaveformSettings) -> None:
        super().__init__(settings)
        rate, count, self.width = settings.sample_rate, settings.filters, settings.filters
        self._window_samples, self.stride = (
            round(_WINDOW_SECONDS * rate),
            round(_HOP_SECONDS * rate),
        )
        _, centres = mel_filterbank(np.zeros(1), count + 1, 0, rate / 2)
        time = (np.arange(self._window_samples) - self._window_samples / 2) / rate
        envelopes = np.exp(-((1.5 * np.diff(centres)[:, None] * time) ** 2)) * np.hanning(
            self._window_samples
        )
        waves = envelopes * np.exp(2j * np.pi * centres[:-1, None] * time)
        pairs = np.concatenate([waves.real, waves.imag])[:, None].repeat(settings.channels, axis=1)
        self.filters = nn.Parameter(torch.tensor(pairs, dtype=torch.float32))  # (2F, C, window)

    def forward(self, inputs: Frames) -> Frames:
        samples = inputs.masked_values()  # (B, N, C)
        samples = F.pad(samples, (0, 0, self._window_samples // 2, (self._window_samples - 1) // 2))
        windows = samples.unfold(1, self._window_samples, self.stride).flatten(2)
        energies = F.linear(windows, self.filters.flatten(1)).square().unflatten(2, (2, -1)).sum(2)
        logs = Frames((energies + _ENERGY_FLOOR).log(), -(-inputs.lengths // self.stride))
        values = logs.masked_values()
        mean = values.sum(dim=1, keepdim=True) / beside(logs.lengths, values)[:, None, None]
        return Frames((values - mean) / 3, logs.lengths)  # That leaves a deviation of about 1.


_BLOCK_FRAMES = 50  # A second of the first layer's output is 6 MB, which stays in the cache.


class LearnedFrontendSettings(AudioFrontendSettings):
    channels: Literal[1] = 1
    width: PositiveInt = 512
    final_norm: bool = True
    """Whether it ends with a layer norm."""
    gradient_scale: NonNegativeFloat = 0.1
    """Multiplies the gradient that reaches the layers below that norm."""
    dropout: float = Field(default=0.1, ge=0, lt=1)


@dataclass(frozen=True)
class LearnedFrames(Frames):
    mean_square: Tensor  # (B,): the mean square of each utterance's frames, before their final norm


class LearnedFrontend(WaveformFrontend):
    def __init__(self, settings: LearnedFrontendSettings, width: int) -> None:
        super().__init__(settings)
        self.width, self._grad_scale = width, settings.gradient_scale
        self.norm = nn.LayerNorm(width) if settings.final_norm else nn.Identity()
        self.dropout = nn.Dropout(settings.dropout)

    def encode(self, inputs: Frames) -> Frames:
        raise NotImplementedError

    def forward(self, inputs: Frames) -> Frames:
        frames = self.encode(inputs)
        if (values := frames.masked_values().to(inputs.values.dtype)).requires_grad:
            values.register_hook(lambda gradient: gradient * self._grad_scale)
        power = values.square().mean(dim=2).sum(dim=1) / beside(frames.lengths, values)
        return LearnedFrames(self.dropout(self.norm(values)), frames.lengths, power)


class ConvFrontendSettings(LearnedFrontendSettings):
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
        return ConvFrontend(self)


class ConvFrontend(LearnedFrontend):
    def __init__(self, settings: ConvFrontendSettings) -> None:
        super().__init__(settings, width := settings.width)
        self._conv_settings = settings
        kernels, strides = settings.kernels, settings.strides
        self.stride = math.prod(strides)
        self.min_input_frames = 1 + sum(
            (k - 1) * math.prod(strides[:at]) for at, k in enumerate(kernels)
        )
        self.first = nn.Linear(kernels[0], width, settings.bias)
        self.others = nn.ModuleList(
            LoraLinear(k * width, width, settings.bias) for k in kernels[1:]
        )
        for layer in (self.first, *self.others):
            nn.init.kaiming_normal_(layer.get_parameter("weight"))
        count = len(kernels) if settings.norm == "each" else 1
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(count))

    def encode(self, inputs: Frames) -> Frames:
        pairs = zip(inputs.values, inputs.lengths.tolist(), strict=True)
        rows = [self._encode_utterance(samples[:count, 0]) for samples, count in pairs]
        lengths = (inputs.lengths - self.min_input_frames).clamp(min=0) // self.stride + 1
        return Frames(nn.utils.rnn.pad_sequence(rows, batch_first=True), lengths)

    def _encode_utterance(self, samples: Tensor) -> Tensor:  # (N,) → (T, D)
        own, samples = (
            self._conv_settings,
            F.pad(samples, (0, max(self.min_input_frames - len(samples), 0))),
        )
        weight, bias = self._fold_first_norm(samples.unfold(0, own.kernels[0], own.strides[0]))
        blocks, step = [], _BLOCK_FRAMES * self.stride
        starts = range(0, len(samples) - self.min_input_frames + 1, step)
        parts = (
            samples[start : start + step - self.stride + self.min_input_frames] for start in starts
        )
        for part in [samples] if torch.jit.is_tracing() else parts:
            x = part[:, None]
            for at, (kernel, stride) in enumerate(zip(own.kernels, own.strides, strict=True)):
                x = x.unfold(0, kernel, stride).mT.flatten(1)
                x = self.others[at - 1](x) if at else _linear_full_precision(x, weight, bias)
                x = F.gelu(self.norms[at](x) if own.norm == "each" else x)
            blocks.append(x)
        return torch.cat(blocks)

    def _fold_first_norm(self, windows: Tensor) -> tuple[Tensor, Tensor | None]:
        """Its norm over time is folded in, since its outputs' moments follow from its inputs'."""
        weight, norm = self.first.weight, self.norms[0]
        if self._conv_settings.norm == "each":
            return weight, self.first.bias
        spread = windows.T.double().cov(correction=0).view(windows.size(1), -1)
        variances = ((weight.double() @ spread) * weight).sum(dim=1).to(weight)
        weight = weight * (norm.get_parameter("weight") * (variances + 1e-5).rsqrt())[:, None]
        return weight, norm.get_parameter("bias") - (weight * windows.mean(dim=0)).sum(dim=1)


def _linear_full_precision(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Samples need more bits than a lower precision has."""
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x, weight, bias)
