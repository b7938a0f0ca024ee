"""This module defines the interface of a frontend, and what the audio frontends share.

They share resampling, the handling of channels, and feature normalisation (CMVN).
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, model_validator
from torch import Tensor, nn

from sonant.audio import features as dsp
from sonant.audio.augment import FeatureAxes
from sonant.audio.features import Features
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
    """Turns an input into frames, in two halves. `extract` computes fixed features, which can be
    cached. `forward` runs on a batch of those, and may have parameters."""

    width: int
    """The number of features in a frame that `forward` returns."""
    axes: FeatureAxes
    """The frame rate and the frequencies of what `extract` returns, for augmentation."""
    channels = 1
    stride = 1
    """How many frames of `extract` make one frame of `forward`."""
    min_input_frames = 1
    """How many frames of `extract` the first frame of `forward` needs."""
    batch_extractor: dsp.LogMel | None = None
    """If it has one, an equivalent of `extract` for a batch of samples on any device."""

    def extract(self, signal: Signal) -> Features:
        """Compute one input's features (T, F), or raise `AudioError` if its type is wrong."""
        raise NotImplementedError

    def forward(self, inputs: Frames) -> Frames:
        """Apply the learned half to a batch of features. By default, there is none."""
        return inputs


class FrontendSettings(Component):
    """The feature extraction: what turns an utterance into frames for the encoder."""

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
        """Return the reason why it cannot take audio as it arrives, or `None` if it can."""
        return f"the {self.kind} frontend cannot stream. Use logmel."

    def build(self) -> Frontend:
        """Build the frontend."""
        raise NotImplementedError


class AudioFrontendSettings(FrontendSettings):
    """The settings that all the frontends that read audio share."""

    sample_rate: int = Field(default=16_000, ge=1000, le=192_000)
    """Audio is resampled to this rate, in Hz. Training chooses 8,000 for telephone audio."""
    channels: int = Field(default=1, ge=1, le=64)
    """With 1, a recording's channels are mixed down. With more, their features are concatenated."""
    normalise: Normalization = "utterance"
    """How the features are normalised (CMVN). `utterance` uses one mean and variance for all of an
    utterance's values, `bins` a mean for each bin, and `speech` the same from the speech alone.
    `peak` scales by the largest value. `local` and `windows` use sliding windows. `running` uses
    only the past, and so can stream."""
    context_seconds: tuple[NonNegativeFloat, NonNegativeFloat] | None = None
    """Two durations, in seconds. For `normalise: local`, they are the context before and after each
    frame. For `windows`, they are the length of a window and the hop."""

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
        channels = f", {self.channels} channels" if self.channels > 1 else ""
        return f"{self.kind} at {self.sample_rate / 1000:g} kHz{channels}"


class SpectralSettings(AudioFrontendSettings):
    """The settings of the frontends that take a short-time Fourier transform (STFT)."""

    window_seconds: float = Field(default=0.025, ge=0.002, le=1)
    """The length of the analysis window, in seconds."""
    hop_seconds: float = Field(default=0.01, ge=0.001, le=1)
    """The frame shift, in seconds."""

    def validate_streaming(self) -> str | None:
        if self.normalise != "running":
            return "its frontend normalises by audio to come. Give it normalise: running."
        return "a stream has one channel. Give its frontend 1." if self.channels > 1 else None

    @property
    def window_samples(self) -> int:
        """The length of the analysis window, in samples."""
        return round(self.window_seconds * self.sample_rate)

    @property
    def hop_samples(self) -> int:
        """The frame shift, in samples."""
        return round(self.hop_seconds * self.sample_rate)


class AudioFrontend(Frontend):
    """A frontend that reads audio. A subclass passes the `width` and `axes` of one channel, and
    implements `compute_features`. This class resamples, joins the channels and normalises."""

    MIN_SCALE = 0.01
    """With `peak` and `windows` normalisation, features that vary by less are not scaled up."""
    receptive_field: ReceptiveField
    """The samples that a frame of `compute_features` depends on. Only streaming needs this."""

    def __init__(self, settings: AudioFrontendSettings, width: int, axes: FeatureAxes) -> None:
        super().__init__()
        self.settings = settings
        self.width = width * settings.channels
        self.channels, self.sample_rate = settings.channels, settings.sample_rate
        axes = replace(axes, is_by_speech=settings.normalise == "speech")
        self.axes = axes if settings.channels == 1 else FeatureAxes(axes.frame_seconds, None)

    def compute_features(self, samples: Samples) -> Features:
        """Compute one channel's unnormalised features (T, F), with at least one frame."""
        raise NotImplementedError

    def traceable_features(self) -> TensorFn:
        """Return `compute_features` as tensor operations, (N,) → (T, F), for export to ONNX."""
        raise SonantError(
            f"model.frontend: the {self.settings.kind} frontend has no form as a graph. "
            "Train with a built-in one, such as logmel, or run the model with sonant.load."
        )

    def conform_audio(self, signal: Signal) -> Audio:
        """Return the audio at this frontend's sample rate, and with its number of channels."""
        if not isinstance(signal, Audio):
            raise AudioError("This input", "is stored features or text, but the model reads audio.")
        channels = signal.split_channels() if self.channels > 1 else [signal]
        if len(channels) != self.channels:
            count = "1 channel" if len(channels) == 1 else f"{len(channels)} channels"
            raise AudioError("This input", f"has {count}, but the model reads {self.channels}.")
        resampled = [channel.resample(self.sample_rate) for channel in channels]
        return Audio.from_channels(resampled, self.sample_rate)

    def extract(self, signal: Signal) -> Features:
        channels = self.conform_audio(signal).split_channels()
        features = [self.compute_features(channel.samples) for channel in channels]
        return self._normalize(np.hstack(features))

    def running_normalizer(self) -> dsp.OnlineCmvn:
        """Return a new online normaliser, for one stream or utterance."""
        return dsp.OnlineCmvn(self.axes.frame_seconds)

    def context_frames(self) -> tuple[int, int]:
        """Return `context_seconds`, or its default, in frames."""
        is_local = self.settings.normalise == "local"
        context = self.settings.context_seconds or ((1.5, 1.5) if is_local else (0.5, 1 / 6))
        first, second = (round(min(seconds, 1e4) / self.axes.frame_seconds) for seconds in context)
        return (first, second) if is_local else (max(first, 1), max(min(first, second), 1))

    def _normalize(self, features: Features) -> Features:
        match self.settings.normalise:
            case "speech":
                return dsp.normalize_by_speech(features, self.axes.frame_seconds)
            case "bins":
                return dsp.normalize_utterance(features)
            case "utterance":
                return dsp.normalize_scalar(features)
            case "peak":
                return dsp.normalize_peak(features, self.MIN_SCALE)
            case "local":
                return dsp.normalize_local(features, *self.context_frames())
            case "windows":
                return dsp.normalize_windowed(features, *self.context_frames(), self.MIN_SCALE)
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
