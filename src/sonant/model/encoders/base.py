"""What an encoder provides.

A batch's real frames laid end to end, so that no work is spent on padding.

Fronts: what lowers the frame rate, and sets the width, before an encoder's layers.

What an encoder provides if it can stream: layers that go a chunk at a time, over a front.

No encoder, for a model that only predicts text.

Input shifting: more frames from a strided encoder, by running it on advanced copies.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.audio.streaming import ReceptiveField
from sonant.model.taps import Frames, Tap
from sonant.utils.devices import beside
from sonant.utils.settings import Component, RawConfig, SettingError

LayerOutputs = dict[int, Frames]
"""The outputs of an encoder's layers by number, where 0 is the frontend's output."""

_PRETRAINED_ONLY = "it is for a pretrained encoder. Name this one's parts in freeze or groups."


class Encoder(nn.Module):
    layer_taps: list[Tap]
    """The width and stride of each layer's output."""

    @property
    def middle_layer(self) -> int:
        """The number of the layer that the tap of this name reads."""
        return max(len(self.layer_taps) // 2, 1)

    def forward(self, inputs: Frames) -> list[Frames]:
        """Every layer's output, the last being the encoder's. Padding must not affect them."""
        raise NotImplementedError

    def cacheable_layers(
        self, trainable: Collection[str], tapped: Collection[int]
    ) -> tuple[int, ...]:
        """Return the frozen layers whose outputs can be computed once and replace the features.

        `trainable` has the names, within the model, of the parameters that some task updates, and
        `tapped` the layers whose outputs are needed. Layer 0 is the frontend. An encoder that
        returns any layers must implement `forward_until` and `forward_from`.
        """
        return ()

    def forward_until(self, known: Mapping[int, Frames], last: int) -> LayerOutputs:
        """Add to `known` the raw outputs of the layers above it, up to layer `last`."""
        raise NotImplementedError

    def forward_from(self, known: Mapping[int, Frames]) -> LayerOutputs:
        """Add to `known` the outputs of all the layers above it, as `forward` gives them."""
        raise NotImplementedError


@dataclass(frozen=True)
class FinetuningAdvice:
    """How a pretrained encoder is best fine-tuned, for some amount of data and computation."""

    train_layers: int
    """How many of the top layers to train."""
    has_adapters: bool
    """Whether LoRA adapters learn in place of those layers' own weights."""
    pretrained_lr: float
    """The learning rate of AdamW for the pretrained layers."""
    new_lr: float
    """The learning rate of Muon for the layers that are added."""
    batch_seconds: float
    """The audio in a batch, on one CPU."""
    encoder_defaults: RawConfig
    """Defaults for the recipe's `model.encoder`."""


class EncoderSettings(Component):
    """The layers between the frontend and the heads. Their sizes and dropout are planned."""

    accepts_waveform: ClassVar[bool] = False
    """Whether it can take a waveform as it is."""
    is_pretrained: ClassVar[bool] = False
    """Whether its shape, stride and frontend are those of a pretrained model, and so not planned.
    Such an encoder implements `finetuning_advice`, `frozen_patterns` and `pretrained_parts`."""

    width: PositiveInt = 96
    layers: PositiveInt = 4
    stride: PositiveInt = 4
    """Frontend frames to each output frame."""

    def validate_streaming(self) -> str | None:
        """Why it cannot run a chunk at a time, if it cannot."""
        return f"the {self.kind} encoder cannot stream. Use lean, conformer, transformer or lstm."

    @property
    def is_causal(self) -> bool:
        """Whether its layers never read ahead, so that every size of chunk gives the same."""
        return False

    def build(self, input_width: int) -> Encoder:
        raise NotImplementedError

    def build_with_outputs(self, input_width: int, outputs: int) -> Encoder:
        """For an encoder that needs to know how many scores the main head gives for a frame."""
        return self.build(input_width)

    def hardware_defaults(self, device: torch.device) -> RawConfig:
        """Propose top-level recipe keys, such as `threads` or `precision`, for this device."""
        return {}

    def flops_utilization(self, device: torch.device) -> float:
        """Return the share of the device's peak matrix-multiply speed that training reaches."""
        return 0.25

    def estimate_parameters(self, width: int, layers: int) -> float:
        """Estimate the number of parameters at this size. The default is the lean encoder's."""
        return 8.0 * layers * width**2

    def finetuning_advice(self, audio_seconds: float, peak_flops: float | None) -> FinetuningAdvice:
        """Propose how to fine-tune a pretrained encoder on this much audio.

        `peak_flops` is the number of operations that the hardware could do in the time allowed, or
        `None` if there is no limit.
        """
        raise NotImplementedError

    def frozen_patterns(self, train_layers: int) -> list[str]:
        """Return patterns for the parameters to freeze, so that only the top layers learn."""
        raise SettingError(("init", "train_layers"), _PRETRAINED_ONLY)

    def pretrained_parts(self) -> tuple[str, ...]:
        """Return patterns for the pretrained parameters, which `init.lr` applies to."""
        raise SettingError(("init", "lr"), _PRETRAINED_ONLY)

    def adaptation_defaults(self) -> tuple[list[str] | None, float]:
        """Return what adapting should freeze (`None` for no preference), and a factor for its
        learning rate."""
        return None, 1.0

    def fit_recipe(self, encoder: RawConfig) -> None:
        """Adjust, in place, the `model.encoder` of a recipe that starts from this encoder."""

    def check_init(self, source: "EncoderSettings", train_layers: int | None) -> None:
        """Raise `SettingError` if this encoder cannot start from the weights of `source`."""


class Packing:
    def __init__(self, lengths: Tensor, padded: Tensor, time: int = 1) -> None:
        """`time` is the axis of `padded` that the lengths count along."""
        self.lengths, frames = lengths, padded.size(time)  # (B,)
        self.chunk = 0
        """If not 0, no frame may depend on any past the end of its chunk of this many."""
        is_real = torch.arange(frames) < lengths[:, None]
        self.is_real = beside(is_real, padded)  # (B, T)
        self._indices = beside(is_real.flatten().nonzero()[:, 0], padded)  # (N,)
        self.batch_index = self._indices // frames  # (N,): the utterance that each frame belongs to

    def pack(self, padded: Tensor) -> Tensor:  # (B, T, …) → (N, …)
        return padded.flatten(0, 1).index_select(0, self._indices)

    def unpack(self, packed: Tensor) -> Tensor:  # (N, D) → (B, T, D), zero on padding
        padded = packed.new_zeros(self.is_real.numel(), packed.size(1))
        return padded.index_copy_(0, self._indices, packed).unflatten(0, self.is_real.shape)

    @cached_property
    def chunk_lengths(self) -> Tensor:
        """Of every utterance's chunks, in order."""
        starts = torch.arange(0, self.is_real.size(1), self.chunk)
        sizes = (self.lengths[:, None] - starts).clamp(max=self.chunk)
        return sizes[sizes > 0]

    @cached_property
    def offsets(self) -> NDArray[np.int64]:  # (B + 1,)
        """Where each utterance starts, and where the last ends."""
        return np.append(0, self.lengths.numpy().cumsum())

    @cached_property
    def spans(self) -> NDArray[np.int64]:  # (N, 4)
        """Where each frame's utterance and chunk start, and where its chunk and utterance end."""
        rows = self.batch_index.numpy()
        start, end = self.offsets[rows], self.offsets[rows + 1]
        if not self.chunk:
            return np.stack([start, start, end, end], axis=1)
        own = start + (np.arange(len(rows)) - start) // self.chunk * self.chunk
        return np.stack([start, own, np.minimum(own + self.chunk, end), end], axis=1)

    def attention_mask(self, history: int) -> Tensor:  # (B, 1, T or 1, T)
        """Which frames each can attend to: those of its chunk, and `history` before that."""
        if not self.chunk:
            return self.is_real[:, None, None]
        times = torch.arange(self.is_real.size(1), device=self.is_real.device)
        places = times - (times - times % self.chunk)[:, None]  # From the start of the chunk.
        is_near = (places >= -history) & (places < self.chunk)
        return (is_near & (self.is_real[:, None] | ~self.is_real[..., None]))[:, None]


class PackedFrames(Frames):
    """They are unpacked only if they are read, which most layers' never are."""

    def __init__(self, packed: Tensor, packing: Packing) -> None:
        vars(self).update(lengths=packing.lengths, _packed=packed, _packing=packing)

    _packed: Tensor
    _packing: Packing

    @cached_property
    def values(self) -> Tensor:
        with torch.set_grad_enabled(self._packed.requires_grad):
            return self._packing.unpack(self._packed)


class Subsampling(nn.Module):
    receptive_field: ReceptiveField

    def forward(self, inputs: Frames) -> tuple[Tensor, Packing]:
        """The frames packed end to end, and their packing."""
        raise NotImplementedError


EncoderCache = dict[nn.Module, Any]
"""What each part of an encoder keeps of one stream's earlier chunks."""


class StreamingEncoder(Encoder):
    """A chunk is counted in output frames."""

    front: Subsampling
    lookahead = 0
    """The output frames past its end that a chunk reads."""

    def forward(self, inputs: Frames, chunk: int = 0) -> list[Frames]:
        """With a chunk of 0, every frame can depend on the whole utterance."""
        raise NotImplementedError

    def forward_chunk(self, fronted: Tensor, chunk: int, past: EncoderCache) -> list[Tensor]:
        """Every layer's output (T, D) for the next chunk, from what the front gave for that and for
        its future. Both may be cut short by the end."""
        raise NotImplementedError


class IdentityEncoderSettings(EncoderSettings):
    """No encoder. The data is then text, for an `lm` head."""

    kind: str = "none"
    width: int = Field(default=0, ge=0, le=0)
    layers: int = Field(default=0, ge=0, le=0)
    stride: int = Field(default=1, ge=1, le=1)

    def build(self, input_width: int) -> Encoder:
        return IdentityEncoder(input_width)


class IdentityEncoder(Encoder):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layer_taps = [Tap(width, 1)]

    def forward(self, inputs: Frames) -> list[Frames]:
        return [inputs]


def shifted_taps(encoder: Encoder, shifts: int) -> list[Tap]:
    """Only the layers at the encoder's full stride gain frames."""
    full = encoder.layer_taps[-1].stride
    finer = {full: full // shifts}
    return [
        Tap(one.width, finer.get(one.stride, one.stride), one.is_scores)
        for one in encoder.layer_taps
    ]


def run_shifted(encoder: Encoder, inputs: Frames, shifts: int) -> list[Frames]:
    """Frame `t · shifts + k` is frame t of the copy that starts k steps in."""
    if shifts == 1:
        return encoder(inputs)
    full, (batch, length, _) = encoder.layer_taps[-1].stride, inputs.values.shape
    step = full // shifts
    values = F.pad(inputs.masked_values(), (0, 0, 0, full))
    copies = torch.cat([values[:, start : start + length] for start in range(0, full, step)])
    lengths = torch.cat([(inputs.lengths - start).clamp(min=1) for start in range(0, full, step)])
    outputs = []
    for tap, frames in zip(encoder.layer_taps, encoder(Frames(copies, lengths)), strict=True):
        if tap.stride == full:
            woven = torch.stack(frames.values.split(batch), dim=2).flatten(1, 2)
            outputs.append(Frames(woven[:, : -(-length // step)], -(-inputs.lengths // step)))
        else:
            outputs.append(Frames(frames.values[:batch], frames.lengths[:batch]))
    return outputs
