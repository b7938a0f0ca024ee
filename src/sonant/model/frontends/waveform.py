"""These frontends read the raw waveform.

They give the samples themselves, a learned filterbank, or the output of wav2vec 2.0's convolutional
feature encoder.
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

_WINDOW_SECONDS, _HOP_SECONDS = 0.025, 0.01  # Of the learned filterbank.
_ENERGY_FLOOR = 1e-3
_BLOCK_FRAMES = 50  # A second of the first convolution's output is 6 MB, which stays in the cache.


class WaveformSettings(AudioFrontendSettings):
    """The raw waveform, either as it is or through a learned filterbank."""

    kind: str = "waveform"
    filters: int = Field(default=0, ge=0, le=1024)
    """The number of learned filters, which give a frame every 10 ms. With 0, each sample is a
    frame. Training chooses 40, unless the encoder can read samples."""

    def audio_defaults(self, sample_rate: int, encoder_accepts_waveform: bool) -> RawConfig:
        return {"sample_rate": sample_rate, "filters": 0 if encoder_accepts_waveform else 40}

    def build(self) -> Frontend:
        return LearnedFilterbank(self) if self.filters else WaveformFrontend(self)


class WaveformFrontend(AudioFrontend):
    """Gives each sample as a frame of width 1."""

    def __init__(self, settings: AudioFrontendSettings) -> None:
        super().__init__(settings, 1, FeatureAxes(1 / settings.sample_rate, None))

    def compute_features(self, samples: Samples) -> Features:
        return samples[:, None] if len(samples) else np.zeros((1, 1), np.float32)

    def traceable_features(self) -> TensorFn:
        return lambda samples: samples[:, None]


class LearnedFilterbank(WaveformFrontend):
    """A strided convolution, and the log energy of each pair of its outputs.

    The pairs start as complex Gabor filters on the mel scale (Zeghidour et al., 2018), so that they
    are useful after only a few minutes of training.
    """

    def __init__(self, settings: WaveformSettings) -> None:
        super().__init__(settings)
        rate = settings.sample_rate
        self.width = settings.filters
        self.stride = round(_HOP_SECONDS * rate)
        self._window_samples = window = round(_WINDOW_SECONDS * rate)
        _, centres = mel_filterbank(np.zeros(1), settings.filters + 1, 0, rate / 2)
        time = (np.arange(window) - window / 2) / rate
        envelopes = np.exp(-((1.5 * np.diff(centres)[:, None] * time) ** 2)) * np.hanning(window)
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


class LearnedFrontendSettings(AudioFrontendSettings):
    """The settings of the frontends that are neural networks over the raw waveform."""

    channels: Literal[1] = 1
    """Always 1: a recording's channels are mixed down."""
    width: PositiveInt = 512
    """The number of features in each output frame."""
    final_norm: bool = True
    """Whether the frontend ends with a layer norm."""
    gradient_scale: NonNegativeFloat = 0.1
    """The factor for the gradient that reaches the layers below the final norm."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """The dropout probability of the frontend's output."""


@dataclass(frozen=True)
class LearnedFrames(Frames):
    """A learned frontend's output, with what wav2vec 2.0's L2 penalty on the features needs."""

    mean_square: Tensor  # (B,): of each utterance's frames, before the final norm


class LearnedFrontend(WaveformFrontend):
    """A network over the samples (`encode`), followed by a layer norm and dropout."""

    def __init__(self, settings: LearnedFrontendSettings, width: int) -> None:
        super().__init__(settings)
        self.width, self._grad_scale = width, settings.gradient_scale
        self.norm = nn.LayerNorm(width) if settings.final_norm else nn.Identity()
        self.dropout = nn.Dropout(settings.dropout)

    def encode(self, inputs: Frames) -> Frames:
        """Turn samples (B, N, 1) into frames (B, T, D)."""
        raise NotImplementedError

    def forward(self, inputs: Frames) -> Frames:
        frames = self.encode(inputs)
        values = frames.masked_values().to(inputs.values.dtype)
        if values.requires_grad:
            values.register_hook(lambda gradient: gradient * self._grad_scale)
        power = values.square().mean(dim=2).sum(dim=1) / beside(frames.lengths, values)
        return LearnedFrames(self.dropout(self.norm(values)), frames.lengths, power)


class ConvFrontendSettings(LearnedFrontendSettings):
    """wav2vec 2.0's feature encoder: learned, unpadded convolutions over the raw waveform."""

    kind: str = "convolutional"
    kernels: tuple[PositiveInt, ...] = Field(default=(10, 3, 3, 3, 3, 2, 2), min_length=1)
    """The kernel size of each convolution. The first is in samples."""
    strides: tuple[PositiveInt, ...] = (5, 2, 2, 2, 2, 2, 2)
    """The stride of each convolution."""
    bias: bool = False
    """Whether the convolutions have biases."""
    norm: Literal["first", "each"] = "first"
    """`first` normalises each channel of the first layer over time (group norm). `each` gives every
    layer a layer norm."""

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if len(self.kernels) != len(self.strides):
            raise ValueError("its kernels and strides differ in number. Give one for each layer.")
        return self

    def build(self) -> Frontend:
        return ConvFrontend(self)


class ConvFrontend(LearnedFrontend):
    """wav2vec 2.0's feature encoder. It runs each utterance alone, so that padding cannot affect
    the norm over time, and computes the convolutions as matrix products."""

    def __init__(self, settings: ConvFrontendSettings) -> None:
        super().__init__(settings, settings.width)
        self._conv_settings = settings
        width, kernels, strides = settings.width, settings.kernels, settings.strides
        self.stride = math.prod(strides)
        extents = [(kernel - 1) * math.prod(strides[:i]) for i, kernel in enumerate(kernels)]
        self.min_input_frames = 1 + sum(extents)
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
        kernels, strides = self._conv_settings.kernels, self._conv_settings.strides
        samples = F.pad(samples, (0, max(self.min_input_frames - len(samples), 0)))
        weight, bias = self._fold_first_norm(samples.unfold(0, kernels[0], strides[0]))
        step = _BLOCK_FRAMES * self.stride
        size = step - self.stride + self.min_input_frames
        starts = range(0, len(samples) - self.min_input_frames + 1, step)
        # A trace would fix the number of blocks, so it takes the utterance whole.
        blocks = [samples] if torch.jit.is_tracing() else (samples[i : i + size] for i in starts)
        outputs = []
        for block in blocks:
            x = block[:, None]
            for i, (kernel, stride) in enumerate(zip(kernels, strides, strict=True)):
                x = x.unfold(0, kernel, stride).mT.flatten(1)
                x = self.others[i - 1](x) if i else _linear_full_precision(x, weight, bias)
                x = F.gelu(self.norms[i](x) if self._conv_settings.norm == "each" else x)
            outputs.append(x)
        return torch.cat(outputs)

    def _fold_first_norm(self, windows: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the first layer's weight and bias, with any norm over time folded in. That is
        possible because the mean and variance of its outputs follow from those of its input
        `windows`."""
        weight, norm = self.first.weight, self.norms[0]
        if self._conv_settings.norm == "each":
            return weight, self.first.bias
        covariance = windows.T.double().cov(correction=0).view(windows.size(1), -1)
        variances = ((weight.double() @ covariance) * weight).sum(dim=1).to(weight)
        weight = weight * (norm.get_parameter("weight") * (variances + 1e-5).rsqrt())[:, None]
        return weight, norm.get_parameter("bias") - (weight * windows.mean(dim=0)).sum(dim=1)


def _linear_full_precision(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` outside autocast, since samples need more bits than half precision has."""
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x, weight, bias)
