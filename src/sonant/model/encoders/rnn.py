"""The recurrent encoders are stacks of LSTM or GRU layers.

They may be unidirectional, bidirectional (BLSTM), or pyramidal as in Listen, Attend and Spell.

When streaming, a bidirectional one is latency-controlled (LC-BLSTM; Zhang et al., 2016). Each chunk
goes through all the layers with some frames of look-ahead. The forward state carries over from the
chunk's last frame, and the backward state starts afresh.
"""

from typing import Any, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.encoders.base import Encoder, EncoderCache, StreamingEncoder
from sonant.model.encoders.subsampling import SubsampledEncoderSettings, stack_frames
from sonant.model.taps import Frames, Tap
from sonant.utils.devices import beside
from sonant.utils.settings import RawConfig


class RnnSettings(SubsampledEncoderSettings):
    """The settings of the recurrent encoders, in which `width` is each direction's hidden size."""

    bidirectional: bool = True
    """Whether each layer also runs backwards in time."""
    future: int = Field(default=0, ge=0, le=1000)
    """When streaming, the look-ahead: the backward direction starts this many output frames past
    the end of each chunk."""
    projection: PositiveInt | None = None
    """If given, each layer ends in a linear projection to this width, followed by tanh."""
    pyramid: tuple[PositiveInt, ...] = Field(default=(), max_length=8)
    """The numbers of the layers that halve the frame rate. `stride` includes these halvings."""
    halving: Literal["concatenate", "drop"] = "concatenate"
    """Whether a pyramid layer concatenates each pair of frames, or drops the second."""
    residual: bool = True
    """Whether each layer has a layer norm before it, and a residual connection around it."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """The dropout probability of each layer's output. It drops a channel for a whole utterance."""

    @model_validator(mode="before")
    @classmethod
    def _default_pyramid_stride(cls, value: Any) -> Any:
        pyramid = value.get("pyramid") if isinstance(value, dict) else None
        if pyramid and isinstance(pyramid, list | tuple):
            return {"stride": 2 ** len(pyramid), **value}
        return value

    @model_validator(mode="after")
    def _check_pyramid(self) -> Self:
        factor = 2 ** len(self.pyramid)
        if len(set(self.pyramid)) < len(self.pyramid):
            raise ValueError("the pyramid lists a layer twice. List it once.")
        if "layers" in self.model_fields_set and max(self.pyramid, default=0) > self.layers:
            raise ValueError(f"there is no layer {max(self.pyramid)} for the pyramid. Add layers.")
        if self.stride % factor:
            raise ValueError(f"the pyramid alone has a stride of {factor}. Use a multiple of it.")
        if self.future and not self.bidirectional:
            raise ValueError("only a bidirectional encoder reads the future. Leave it out.")
        return self

    @property
    def is_causal(self) -> bool:
        return not self.bidirectional

    @property
    def output_width(self) -> int:
        """The width of each layer's output."""
        return self.projection or self.width * (2 if self.bidirectional else 1)

    def build_rnn(self, inputs: int) -> nn.RNNBase:
        """Build one direction of one layer."""
        raise NotImplementedError

    def build(self, input_width: int) -> Encoder:
        return RnnEncoder(self, input_width)

    def hardware_defaults(self, device: torch.device) -> RawConfig:
        # cuDNN's recurrent layers may use float16 whatever is asked, and so need its loss scale.
        return {"precision": "float16"} if device.type == "cuda" else {}


class LstmSettings(RnnSettings):
    """LSTM layers, with a hidden size of `width` in each direction."""

    kind: str = "lstm"

    def build_rnn(self, inputs: int) -> nn.RNNBase:
        return nn.LSTM(inputs, self.width, batch_first=True)


class GruSettings(RnnSettings):
    """GRU layers, with a hidden size of `width` in each direction."""

    kind: str = "gru"

    def build_rnn(self, inputs: int) -> nn.RNNBase:
        return nn.GRU(inputs, self.width, batch_first=True)


class RnnLayer(nn.Module):
    """One recurrent layer, in one direction or both, which may first halve the frame rate."""

    def __init__(self, settings: RnnSettings, halves: bool) -> None:
        super().__init__()
        self._settings, self._halves = settings, halves
        width = settings.output_width
        inputs = 2 * width if halves and settings.halving == "concatenate" else width
        self.norm = nn.LayerNorm(inputs) if settings.residual else nn.Identity()
        self.onward = settings.build_rnn(inputs)
        self.reverse = settings.build_rnn(inputs) if settings.bidirectional else None
        hidden = 2 * settings.width if settings.bidirectional else settings.width
        self.project = nn.Linear(hidden, width) if settings.projection else None
        self.dropout = nn.Dropout1d(settings.dropout)  # Of whole channels, as in `ResidualBranch`.

    def forward(self, inputs: Frames, batch_size: int, future: int, cache: EncoderCache) -> Frames:
        """Run the layer on (batch_size * chunks, T, D): a row for each chunk of each utterance.

        The last `future` output frames of a row are its look-ahead into the next chunk.
        """
        x = inputs.values
        if self._halves:
            pairs = stack_frames(inputs, 2)
            inputs = Frames(x[:, ::2], pairs.lengths)
            x = pairs.values if self._settings.halving == "concatenate" else inputs.values
        x = self.norm(x)
        y = self._run_forward_rnn(x, batch_size, future, cache)
        if self.reverse:
            # Each row is reversed within its length. Packed sequences miss the fast CPU routine.
            times = inputs.lengths[:, None] - 1 - torch.arange(x.size(1))
            mirror = beside(times % x.size(1), x)[..., None]  # (B, T, 1)
            backward = self.reverse(x.gather(1, mirror.expand_as(x)))[0]
            y = torch.cat([y, backward.gather(1, mirror.expand_as(backward))], dim=2)
        if self.project:
            y = self.project(y).tanh()
        y = self.dropout(y.mT).mT
        return Frames(inputs.values + y if self._settings.residual else y, inputs.lengths)

    def _run_forward_rnn(self, x: Tensor, batch: int, future: int, cache: EncoderCache) -> Tensor:
        chunks = x.unflatten(0, (batch, -1))  # (B, chunks, T, D)
        if not future:
            y, cache[self] = self.onward(chunks.flatten(1, 2), cache.get(self))
            return y.reshape(*x.shape[:2], -1)
        outputs = []
        for chunk in chunks.unbind(1):
            y, cache[self] = self.onward(chunk[:, :-future], cache.get(self))
            lookahead, _ = self.onward(chunk[:, -future:], cache[self])  # Its state is not kept.
            outputs.append(torch.cat([y, lookahead], dim=1))
        return torch.stack(outputs, dim=1).flatten(0, 1)


class RnnEncoder(StreamingEncoder):
    """Subsampling, a stack of `RnnLayer`s, and with residual connections, a final layer norm."""

    def __init__(self, settings: RnnSettings, input_width: int) -> None:
        super().__init__()
        self.lookahead, self._is_causal = settings.future, settings.is_causal
        width, stride = settings.output_width, settings.stride // 2 ** len(settings.pyramid)
        self.front = settings.build_subsampling(input_width, width, stride)
        self._layers, self.layer_taps = [], []
        for number in range(1, settings.layers + 1):
            halves = number in settings.pyramid
            stride *= 2 if halves else 1
            self._layers.append(RnnLayer(settings, halves))
            self.add_module(f"layer{number}", self._layers[-1])
            self.layer_taps.append(Tap(width, stride))
        self.norm = nn.LayerNorm(width) if settings.residual else nn.Identity()

    def forward(self, inputs: Frames, chunk: int = 0) -> list[Frames]:
        packed, packing = self.front(inputs)
        x = Frames(packing.unpack(packed), packing.lengths)
        batch_size, length = len(x.lengths), x.values.size(1)
        if not chunk or self._is_causal:
            return self._run_layers(x, batch_size, 0, {})
        windows = self._split_chunks(x, chunk, -(-length // self._num_frames(chunk)))
        layers = self._run_layers(windows, batch_size, self.lookahead, {})
        outputs = []
        for tap, frames in zip(self.layer_taps, layers, strict=True):
            # Drop each chunk's look-ahead, and join the chunks again.
            y = frames.values[:, : self._num_frames(chunk, tap)].reshape(batch_size, -1, tap.width)
            factor = tap.stride // self.front.receptive_field.stride
            outputs.append(Frames(y[:, : -(-length // factor)], -(-x.lengths // factor)))
        return outputs

    def forward_chunk(self, x: Tensor, chunk: int, cache: EncoderCache) -> list[Tensor]:
        window = self._split_chunks(Frames.from_single(x), chunk, 1)
        layers = self._run_layers(window, 1, self.lookahead, cache)
        return [
            frames.values[0, : self._num_frames(chunk, tap)][: frames.lengths[0]]
            for tap, frames in zip(self.layer_taps, layers, strict=True)
        ]

    def _num_frames(self, count: int, tap: Tap | None = None) -> int:
        """Convert `count` output frames to frames of `tap`, or by default, of the subsampling."""
        return count * self.layer_taps[-1].stride // (tap or self.front.receptive_field).stride

    def _split_chunks(self, frames: Frames, chunk: int, count: int) -> Frames:
        """Make a row of each of the first `count` chunks of each utterance, with its look-ahead."""
        step, size = self._num_frames(chunk), self._num_frames(chunk + self.lookahead)
        x = F.pad(frames.values, (0, 0, 0, (count - 1) * step + size - frames.values.size(1)))
        lengths = frames.lengths[:, None] - step * torch.arange(count)
        return Frames(x.unfold(1, size, step).mT.flatten(0, 1), lengths.flatten().clamp(0, size))

    def _run_layers(self, x: Frames, batch: int, future: int, cache: EncoderCache) -> list[Frames]:
        outputs = []
        for layer, tap in zip(self._layers, self.layer_taps, strict=True):
            x = layer(x, batch, self._num_frames(future, tap), cache)
            outputs.append(x)
        return [*outputs[:-1], x.map(self.norm)]
