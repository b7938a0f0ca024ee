"""What a frontend provides, and what those that read audio share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, model_validator
from torch import Tensor, nn

from sonant.audio import features as spectra
from sonant.audio.augment import FeatureAxes
from sonant.audio.features import (
    Features,
    LogMel,
    OnlineCmvn,
    normalize_by_speech,
    normalize_utterance,
)
from sonant.audio.io import Audio, Samples, Signal
from sonant.audio.sources import AudioError
from sonant.audio.streaming import ReceptiveField
from sonant.corpus.utterance import Utterance
from sonant.model.taps import Frames
from sonant.utils.errors import SonantError
from sonant.utils.settings import Component, RawConfig

TensorFn = Callable[[Tensor], Tensor]
InputType = Literal["audio", "features", "text"]
Normalization = Literal[
    "speech", "bins", "utterance", "peak", "local", "windows", "running", "none"
]


class Frontend(nn.Module):
    """Works in two halves: `extract` is fixed and can be cached, and `forward` may learn."""

    width: int
    axes: FeatureAxes
    """Of what `extract` gives."""
    channels = 1
    stride = 1
    """How many of those frames `forward` makes into one."""
    min_input_frames = 1
    """How many it needs for its first."""
    batch_extractor: LogMel | None = None
    """What can do the work of `extract` for a batch of samples, on any device."""

    def extract(self, signal: Signal) -> Features:
        """Raises `AudioError` for an input of the wrong kind."""
        raise NotImplementedError

    def forward(self, inputs: Frames) -> Frames:
        return inputs


class FrontendSettings(Component):
    """What turns an utterance into frames."""

    input_type: ClassVar[InputType] = "audio"
    """What it reads. Text is never augmented or streamed from disk."""

    def audio_defaults(self, sample_rate: int, encoder_accepts_waveform: bool) -> RawConfig:
        """Propose its own settings, for a corpus whose audio is best read at `sample_rate`."""
        return {"sample_rate": sample_rate}

    def model_defaults(self, utterances: Sequence[Utterance], heads: Iterable[str]) -> RawConfig:
        """Propose settings for the recipe's `model`, given the training data and head names."""
        return {}

    def check_inputs(self, utterances: Iterable[Utterance], set_name: str) -> None:
        """Warn if it cannot represent these utterances well."""

    def validate_streaming(self) -> str | None:
        """Why it cannot take audio as it arrives, if it cannot."""
        return f"the {self.kind} frontend cannot stream. Use logmel."

    def build(self) -> Frontend:
        raise NotImplementedError


class AudioFrontendSettings(FrontendSettings):
    sample_rate: int = Field(default=16_000, ge=1000, le=192_000)
    """Audio is resampled to this. The plan sets it."""
    channels: int = Field(default=1, ge=1, le=64)
    """With 1, a recording's channels are mixed. With more, their features lie side by side."""
    normalise: Normalization = "utterance"
    """How each utterance is normalised."""
    context_seconds: tuple[NonNegativeFloat, NonNegativeFloat] | None = None
    """For `local`, how far back and ahead it looks; for `windows`, their length and their hop."""

    @model_validator(mode="after")
    def _check_context(self) -> Self:
        if self.context_seconds and self.normalise not in ("local", "windows"):
            raise ValueError("context_seconds is for normalise: local or windows. Choose one.")
        return self

    @model_validator(mode="after")
    def _check_spectra(self) -> Self:
        if self.normalise == "speech" and not isinstance(self, SpectralSettings):
            raise ValueError("normalise: speech is for log spectra, such as logmel. Use utterance.")
        return self

    def __str__(self) -> str:
        channels = f", {self.channels} channels" * (self.channels > 1)
        return f"{self.kind} at {self.sample_rate / 1000:g} kHz{channels}"


class SpectralSettings(AudioFrontendSettings):
    window_seconds: float = Field(default=0.025, ge=0.002, le=1)
    hop_seconds: float = Field(default=0.01, ge=0.001, le=1)

    def validate_streaming(self) -> str | None:
        if self.normalise != "running":
            return "its frontend normalises by audio to come. Give it normalise: running."
        return "a stream has one channel. Give its frontend 1." if self.channels > 1 else None

    @property
    def window_samples(self) -> int:
        return round(self.window_seconds * self.sample_rate)

    @property
    def hop_samples(self) -> int:
        return round(self.hop_seconds * self.sample_rate)


class AudioFrontend(Frontend):
    MIN_SCALE = 0.01  # What varies by less is not scaled up.
    receptive_field: ReceptiveField
    """Of `features`, in samples, if it can stream."""

    def __init__(self, settings: AudioFrontendSettings, width: int, axes: FeatureAxes) -> None:
        """`width` and `axes` are those of one channel."""
        super().__init__()
        self.settings, self.width = settings, width * settings.channels
        self.channels, self.sample_rate = settings.channels, settings.sample_rate
        axes = replace(axes, is_by_speech=settings.normalise == "speech")
        self.axes = axes if settings.channels == 1 else FeatureAxes(axes.frame_seconds, None)

    def compute_features(self, samples: Samples) -> Features:
        """Of one channel, and at least one frame."""
        raise NotImplementedError

    def traceable_features(self) -> TensorFn:
        """Return `compute_features` as tensor operations, (N,) → (T, F), for export to ONNX."""
        raise SonantError(
            f"model.frontend: the {self.settings.kind} frontend has no form as a graph. "
            "Train with a built-in one, such as logmel, or run the model with sonant.load."
        )

    def conform_audio(self, signal: Signal) -> Audio:
        """At its own rate, and with its own number of channels."""
        if not isinstance(signal, Audio):
            raise AudioError("This input", "is stored features or text, but the model reads audio.")
        rate, wanted = self.sample_rate, self.channels
        if (
            count := len(channels := signal.split_channels() if wanted > 1 else [signal])
        ) != wanted:
            reason = f"has {count} channel{'s' * (count > 1)}, but the model reads {wanted}."
            raise AudioError("This input", reason)
        return Audio.from_channels([one.resample(rate) for one in channels], rate)

    def extract(self, signal: Signal) -> Features:
        channels = self.conform_audio(signal).split_channels()
        return self._normalize(np.hstack([self.compute_features(one.samples) for one in channels]))

    def running_normalizer(self) -> OnlineCmvn:
        return OnlineCmvn(self.axes.frame_seconds)

    def context_frames(self) -> tuple[int, int]:
        """`context_seconds` in frames."""
        is_local = self.settings.normalise == "local"
        context = self.settings.context_seconds or ((1.5, 1.5) if is_local else (0.5, 1 / 6))
        first, second = (round(min(seconds, 1e4) / self.axes.frame_seconds) for seconds in context)
        return (first, second) if is_local else (max(first, 1), max(min(first, second), 1))

    def _normalize(self, features: Features) -> Features:
        match self.settings.normalise:
            case "speech":
                return normalize_by_speech(features, self.axes.frame_seconds)
            case "bins":
                return normalize_utterance(features)
            case "utterance":
                return spectra.normalize_scalar(features)
            case "peak":
                return spectra.normalize_peak(features, self.MIN_SCALE)
            case "local":
                return spectra.normalize_local(features, *self.context_frames())
            case "windows":
                return spectra.normalize_windowed(features, *self.context_frames(), self.MIN_SCALE)
            case "running":
                return self.running_normalizer()(features)
        return features


def traced_len(x: Tensor) -> Tensor:
    """Return `len(x)` as a tensor, which a trace does not turn into a constant."""
    return torch.full((), x.size(0), dtype=torch.long)


def pad_to_length(x: Tensor, min_length: int) -> Tensor:
    """Append zeros to `x` if it is shorter than `min_length`, in a way that can be traced."""
    padded = torch.cat([x, x.new_zeros(min_length, *x.shape[1:])])
    return padded[: traced_len(x).clamp(min=min_length)]
