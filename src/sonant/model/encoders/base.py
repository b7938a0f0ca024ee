"""The interface of an encoder, and what the encoders share.

`EncoderSettings` builds an `Encoder`, and answers the trainer's questions about its defaults, its
size and its fine-tuning. A `StreamingEncoder` can also run a chunk at a time. `Packing` lays a
batch's frames end to end, so that no work is spent on padding. `run_shifted` is input shifting,
which gets more frames out of a strided encoder.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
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
EncoderCache = dict[nn.Module, Any]
"""The state that each module of an encoder keeps between the chunks of one stream."""

_PRETRAINED_ONLY = (
    "it is for a pretrained encoder. For this one, name the parameters in freeze or groups."
)


class Encoder(nn.Module):
    """The network between the frontend and the heads."""

    layer_taps: list[Tap]
    """The width and stride of each layer's output."""

    @property
    def middle_layer(self) -> int:
        """The number of the layer that a head with `tap: middle` reads, counted from 1."""
        return max(len(self.layer_taps) // 2, 1)

    def forward(self, inputs: Frames) -> list[Frames]:
        """Return the output of every layer, in order. Padding must not affect any of them."""
        raise NotImplementedError

    def fit_statistics(self, run_model: Callable[[], object]) -> None:
        """Before training, measure any statistics of the data that the encoder does not yet have.

        `run_model` sends a sample of the training data through the model, in evaluation mode.
        """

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
        """Return `known` and the raw outputs of the layers above it, up to layer `last`."""
        raise NotImplementedError

    def forward_from(self, known: Mapping[int, Frames]) -> LayerOutputs:
        """Return `known` and the outputs of all the layers above it, as `forward` gives them."""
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
    frozen_defaults: RawConfig
    """Further defaults for it, if only new layers learn."""


class EncoderSettings(Component):
    """The layers between the frontend and the heads. Training chooses any size, stride and dropout
    that the recipe leaves out, from the amount of data and the budget."""

    accepts_waveform: ClassVar[bool] = False
    """Whether it can read raw samples, with no filterbank before it."""
    is_pretrained: ClassVar[bool] = False
    """Whether its shape, stride and frontend are those of a pretrained model, and so not planned.
    Such an encoder implements `finetuning_advice`, `frozen_patterns` and `pretrained_parts`."""
    whole_utterance_keys: ClassVar[tuple[str, ...]] = ()
    """Its settings that prevent streaming, which a streaming model therefore does not inherit."""

    width: PositiveInt = 96
    """The model dimension: the number of channels in each layer's output, or in an RNN, the hidden
    size of each direction."""
    layers: PositiveInt = 4
    """The number of layers."""
    stride: PositiveInt = 4
    """The subsampling factor: how many of the frontend's frames make one output frame."""

    def build(self, input_width: int) -> Encoder:
        """Build the encoder, for frames of `input_width` features."""
        raise NotImplementedError

    def build_with_outputs(self, input_width: int, outputs: int) -> Encoder:
        """Build an encoder that needs to know the size of the main head's output layer."""
        return self.build(input_width)

    def validate_streaming(self) -> str | None:
        """Return the reason why it cannot run a chunk at a time, or `None` if it can."""
        return f"the {self.kind} encoder cannot stream. Use lean, conformer, transformer or lstm."

    @property
    def is_causal(self) -> bool:
        """Whether its layers never read ahead, so that every chunk size gives the same output."""
        return False

    def hardware_defaults(self, device: torch.device) -> RawConfig:
        """Propose top-level recipe keys, such as `threads` or `precision`, for this device."""
        return {}

    def size_defaults(self, width: int, layers: int, may_stream: bool) -> RawConfig:
        """Propose its own settings, given the size that the data and the budget allow.

        `may_stream` says that the rest of the model could run a chunk at a time.
        """
        return {"width": width, "layers": layers}

    def lm_decoding_defaults(self) -> RawConfig:
        """Propose further settings, if an n-gram LM will supply the context of words."""
        return {}

    def flops_utilization(self, device: torch.device) -> float:
        """Return the share of the device's peak matrix-multiply speed that training reaches."""
        return 0.25

    def mixed_precision_speedup(self, device: torch.device) -> float:
        """Return the factor by which training in bfloat16 raises `flops_utilization`."""
        return 1.0

    def estimate_parameters(self, width: int, layers: int) -> float:
        """Estimate the number of parameters at this size. The default is the lean encoder's."""
        return 8.0 * layers * width**2

    def finetuning_advice(self, audio_seconds: float, peak_flops: float | None) -> FinetuningAdvice:
        """Propose how to fine-tune a pretrained encoder on this much audio.

        `peak_flops` is the number of operations that the hardware could do in the time allowed, or
        `None` if there is no limit.
        """
        raise NotImplementedError

    @property
    def has_new_layers(self) -> bool:
        """Whether it is pretrained, and has layers on top that are trained from scratch."""
        return False

    def measure_frozen_seconds(self, device: torch.device) -> float:
        """Measure the time that the pretrained layers take for a second of audio, if frozen."""
        raise NotImplementedError

    def frozen_patterns(self, train_layers: int) -> list[str]:
        """Return patterns for the parameters to freeze, so that only the top layers learn."""
        raise SettingError(("init", "train_layers"), _PRETRAINED_ONLY)

    def pretrained_parts(self) -> tuple[str, ...]:
        """Return patterns for the pretrained parameters, which `init.lr` applies to."""
        raise SettingError(("init", "lr"), _PRETRAINED_ONLY)

    def adaptation_defaults(self) -> tuple[list[str] | None, float]:
        """Return what adaptation should freeze (`None` for no preference), and a factor for its
        learning rate."""
        return None, 1.0

    def fit_recipe(self, encoder: RawConfig) -> None:
        """Adjust, in place, the `model.encoder` of a recipe that starts from this encoder."""

    def check_init(self, source: "EncoderSettings", train_layers: int | None) -> None:
        """Raise `SettingError` if this encoder cannot start from the weights of `source`."""


class Packing:
    """The layout of a padded batch (B, T, D) whose N real frames are packed end to end (N, D).

    `lengths` (B,) is on the CPU, and counts along the axis `time_dim` of `padded`.
    """

    def __init__(self, lengths: Tensor, padded: Tensor, time_dim: int = 1) -> None:
        self.lengths = lengths
        self.chunk = 0
        """The chunk size in frames, or 0. No frame may depend on any past the end of its chunk."""
        num_frames = padded.size(time_dim)
        is_real = torch.arange(num_frames) < lengths[:, None]
        self.is_real = beside(is_real, padded)  # (B, T), False on padding
        self._indices = beside(is_real.flatten().nonzero()[:, 0], padded)  # (N,)
        self.batch_index = self._indices // num_frames  # (N,): the utterance of each frame

    def pack(self, padded: Tensor) -> Tensor:  # (B, T, …) → (N, …)
        """Drop the padding."""
        return padded.flatten(0, 1).index_select(0, self._indices)

    def unpack(self, packed: Tensor) -> Tensor:  # (N, D) → (B, T, D)
        """Restore the padding, as zeros."""
        padded = packed.new_zeros(self.is_real.numel(), packed.size(1))
        return padded.index_copy_(0, self._indices, packed).unflatten(0, self.is_real.shape)

    def split(self, packed: Tensor) -> tuple[Tensor, ...]:  # (N, D) → B of (T, D)
        """Return each utterance's frames."""
        return packed.split(self.lengths.tolist())

    @cached_property
    def chunk_lengths(self) -> Tensor:
        """The length of every chunk of every utterance, in order."""
        starts = torch.arange(0, self.is_real.size(1), self.chunk)
        sizes = (self.lengths[:, None] - starts).clamp(max=self.chunk)
        return sizes[sizes > 0]

    @cached_property
    def offsets(self) -> NDArray[np.int64]:  # (B + 1,)
        """The packed index at which each utterance starts, and that at which the last ends."""
        return np.append(0, self.lengths.numpy().cumsum())

    @cached_property
    def spans(self) -> NDArray[np.int64]:  # (N, 4)
        """For each frame, the packed indices of its utterance's start, its chunk's start, its
        chunk's end and its utterance's end. Without chunks, an utterance is one chunk."""
        rows = self.batch_index.numpy()
        start, end = self.offsets[rows], self.offsets[rows + 1]
        if not self.chunk:
            return np.stack([start, start, end, end], axis=1)
        chunk_start = start + (np.arange(len(rows)) - start) // self.chunk * self.chunk
        chunk_end = np.minimum(chunk_start + self.chunk, end)
        return np.stack([start, chunk_start, chunk_end, end], axis=1)

    def attention_mask(self, left_context: int) -> Tensor:  # (B, 1, T or 1, T)
        """Return a mask that is True where a query may attend to a key.

        With chunks, a query sees its own chunk and the `left_context` frames before that.
        """
        if not self.chunk:
            return self.is_real[:, None, None]
        times = torch.arange(self.is_real.size(1), device=self.is_real.device)
        distances = times - (times - times % self.chunk)[:, None]  # From the query's chunk's start.
        is_near = (distances >= -left_context) & (distances < self.chunk)
        # A query in the padding may see padding, since a row with no keys would give NaN.
        return (is_near & (self.is_real[:, None] | ~self.is_real[..., None]))[:, None]


class PackedFrames(Frames):
    """Frames that are unpacked only when `values` is read, which for most layers is never."""

    _packed: Tensor
    _packing: Packing

    def __init__(self, packed: Tensor, packing: Packing) -> None:
        # `Frames` is frozen, so its attributes cannot be assigned.
        vars(self).update(lengths=packing.lengths, _packed=packed, _packing=packing)

    @cached_property
    def values(self) -> Tensor:
        with torch.set_grad_enabled(self._packed.requires_grad):
            return self._packing.unpack(self._packed)

    def in_full_precision(self) -> Frames:
        is_half = self._packed.element_size() == 2
        return PackedFrames(self._packed.float(), self._packing) if is_half else self


class Subsampling(nn.Module):
    """The first module of an encoder, which lowers the frame rate and sets the width."""

    receptive_field: ReceptiveField

    def forward(self, inputs: Frames) -> tuple[Tensor, Packing]:
        """Return the subsampled frames, packed (N, D), and their packing."""
        raise NotImplementedError


class StreamingEncoder(Encoder):
    """An encoder that can run a chunk at a time. Chunk sizes are counted in output frames."""

    front: Subsampling
    lookahead = 0
    """How many output frames past its end a chunk reads."""

    def forward(self, inputs: Frames, chunk: int = 0) -> list[Frames]:
        """Compute at once what a stream would give with this chunk size, or for 0, use the whole
        utterance as context."""
        raise NotImplementedError

    def forward_chunk(self, x: Tensor, chunk: int, cache: EncoderCache) -> list[Tensor]:
        """Return every layer's output (T, D) for a stream's next chunk, and update `cache`.

        `x` is the output of `front` for the chunk and its look-ahead. The end of the stream may cut
        either short.
        """
        raise NotImplementedError


class IdentityEncoderSettings(EncoderSettings):
    """No encoder, for a language model: the data is text, and the only head is an `lm`."""

    kind: str = "none"
    width: int = Field(default=0, ge=0, le=0)
    """Always 0, since there are no layers."""
    layers: int = Field(default=0, ge=0, le=0)
    """Always 0, since there are no layers."""
    stride: int = Field(default=1, ge=1, le=1)
    """Always 1, since nothing is subsampled."""

    def build(self, input_width: int) -> Encoder:
        return IdentityEncoder(input_width)


class IdentityEncoder(Encoder):
    """Returns its input unchanged."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layer_taps = [Tap(width, 1)]

    def forward(self, inputs: Frames) -> list[Frames]:
        return [inputs]


def shifted_taps(encoder: Encoder, shifts: int) -> list[Tap]:
    """Return the taps of `run_shifted`, in which only the layers at the full stride gain frames."""
    stride = encoder.layer_taps[-1].stride
    return [
        replace(tap, stride=stride // shifts) if tap.stride == stride else tap
        for tap in encoder.layer_taps
    ]


def run_shifted(encoder: Encoder, inputs: Frames, shifts: int) -> list[Frames]:
    """Run the encoder on `shifts` time-shifted copies of the input, and interleave the outputs.

    Output frame `t * shifts + k` is frame t of the copy shifted by `k * stride / shifts` frames.
    """
    if shifts == 1:
        return encoder(inputs)
    stride = encoder.layer_taps[-1].stride
    batch_size, length, _ = inputs.values.shape
    step = stride // shifts
    starts = range(0, stride, step)
    padded = F.pad(inputs.masked_values(), (0, 0, 0, stride))
    copies = torch.cat([padded[:, start : start + length] for start in starts])
    lengths = torch.cat([(inputs.lengths - start).clamp(min=1) for start in starts])
    outputs = []
    for tap, frames in zip(encoder.layer_taps, encoder(Frames(copies, lengths)), strict=True):
        if tap.stride == stride:
            merged = torch.stack(frames.values.split(batch_size), dim=2).flatten(1, 2)
            outputs.append(Frames(merged[:, : -(-length // step)], -(-inputs.lengths // step)))
        else:
            outputs.append(Frames(frames.values[:batch_size], frames.lengths[:batch_size]))
    return outputs
