"""LSTM and GRU encoders, in one direction or both, which may halve their frames on the way up.

In chunks, a bidirectional one is latency-controlled (Zhang et al., 2016): each chunk goes through
all the layers with some frames of its future. The onward state carries over from the chunk's last
frame, and the reverse state starts afresh.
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
    """The width is that of each direction."""

    bidirectional: bool = True
    future: int = Field(default=0, ge=0, le=1000)
    """In chunks, the output frames past a chunk's end from which the reverse direction starts."""
    projection: PositiveInt | None = None
    """Each layer ends in a linear map to this width, and tanh."""
    pyramid: tuple[PositiveInt, ...] = Field(default=(), max_length=8)
    """The layers that read half as many frames as the one before. The stride counts them."""
    halving: Literal["concatenate", "drop"] = "concatenate"
    """How a pyramid makes one frame of two."""
    residual: bool = True
    """Whether a layer reads normalised frames, and adds its output to them."""
    dropout: float = Field(default=0.1, ge=0, lt=1)

    @model_validator(mode="before")
    @classmethod
    def _default_pyramid_stride(cls, value: Any) -> Any:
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
        if self.future and not self.bidirectional:
            raise ValueError("only a bidirectional encoder reads the future. Leave that out.")
        return self

    @property
    def is_causal(self) -> bool:
        return not self.bidirectional

    @property
    def output_width(self) -> int:
        return self.projection or self.width * (1 + self.bidirectional)

    def build_rnn(self, inputs: int) -> nn.RNNBase:
        raise NotImplementedError

    def build(self, input_width: int) -> Encoder:
        return RnnEncoder(self, input_width)

    def hardware_defaults(self, device: torch.device) -> RawConfig:
        # cuDNN's recurrent layers may use float16 whatever is asked, and so need its loss scale.
        return {"precision": "float16"} if device.type == "cuda" else {}


class LstmSettings(RnnSettings):
    """LSTM layers, of `width` in each direction."""

    kind: str = "lstm"

    def build_rnn(self, inputs: int) -> nn.RNNBase:
        return nn.LSTM(inputs, self.width, batch_first=True)


class GruSettings(RnnSettings):
    """GRU layers, of `width` in each direction."""

    kind: str = "gru"

    def build_rnn(self, inputs: int) -> nn.RNNBase:
        return nn.GRU(inputs, self.width, batch_first=True)


class RnnLayer(nn.Module):
    def __init__(self, settings: RnnSettings, halves: bool) -> None:
        super().__init__()
        self._settings, self._subsamples, width = settings, halves, settings.output_width
        inputs = width * (2 if halves and settings.halving == "concatenate" else 1)
        self.norm = nn.LayerNorm(inputs) if settings.residual else nn.Identity()
        self.onward = settings.build_rnn(inputs)
        self.reverse = settings.build_rnn(inputs) if settings.bidirectional else None
        joined = settings.width * (1 + settings.bidirectional)
        self.project = nn.Linear(joined, width) if settings.projection else None
        self.dropout = nn.Dropout1d(settings.dropout)  # Of whole channels, as in `Branch`.

    def forward(self, below: Frames, rows: int, future: int, past: EncoderCache) -> Frames:
        """Each of `rows` utterances has as many of `below`'s rows, which are its chunks in order.
        Their last `future` frames, once halved, are the next chunk's."""
        x = below.values
        if self._subsamples:
            pairs = stack_frames(below, 2)
            below = Frames(x[:, ::2], pairs.lengths)
            x = pairs.values if self._settings.halving == "concatenate" else below.values
        x = self.norm(x)
        change = self._run_forward_rnn(x, rows, future, past)
        if self.reverse:
            # Each row is reversed within its length. Packed sequences miss the fast CPU routine.
            times = below.lengths[:, None] - 1 - torch.arange(x.size(1))
            mirror = beside(times % x.size(1), x)[..., None]  # (B, T, 1)
            backward = self.reverse(x.gather(1, mirror.expand_as(x)))[0]
            change = torch.cat([change, backward.gather(1, mirror.expand_as(backward))], dim=2)
        if self.project:
            change = self.project(change).tanh()
        change = self.dropout(change.mT).mT
        return Frames(below.values + change if self._settings.residual else change, below.lengths)

    def _run_forward_rnn(self, x: Tensor, rows: int, future: int, past: EncoderCache) -> Tensor:
        chunks, parts = x.unflatten(0, (rows, -1)), []  # (B, chunks, T, D)
        if not future:
            outputs, past[self] = self.onward(chunks.flatten(1, 2), past.get(self))
            return outputs.reshape(*x.shape[:2], -1)
        for chunk in chunks.unbind(1):
            own, past[self] = self.onward(chunk[:, :-future], past.get(self))
            parts.append(torch.cat([own, self.onward(chunk[:, -future:], past[self])[0]], dim=1))
        return torch.stack(parts, dim=1).flatten(0, 1)


class RnnEncoder(StreamingEncoder):
    def __init__(self, settings: RnnSettings, input_width: int) -> None:
        super().__init__()
        self.lookahead, self._is_causal = settings.future, settings.is_causal
        width, stride = settings.output_width, settings.stride >> len(settings.pyramid)
        self.front = settings.build_subsampling(input_width, width, stride)
        self._layers, self.layer_taps = [], []
        for number in range(1, settings.layers + 1):
            self._layers.append(RnnLayer(settings, halves := number in settings.pyramid))
            self.add_module(f"layer{number}", self._layers[-1])
            self.layer_taps.append(Tap(width, stride := stride << halves))
        self.norm = nn.LayerNorm(width) if settings.residual else nn.Identity()

    def forward(self, inputs: Frames, chunk: int = 0) -> list[Frames]:
        packed, packing = self.front(inputs)
        fronted, rows = Frames(packing.unpack(packed), packing.lengths), len(packing.lengths)
        if not chunk or self._is_causal:
            return self._run_layers(fronted, rows, 0, {})
        length, outputs = fronted.values.size(1), []
        windows = self._split_chunks(fronted, chunk, -(-length // self._num_frames(chunk)))
        for tap, own in zip(
            self.layer_taps, self._run_layers(windows, rows, self.lookahead, {}), strict=True
        ):
            halved = tap.stride // self.front.receptive_field.stride
            kept = own.values[:, : self._num_frames(chunk) // halved].reshape(rows, -1, tap.width)
            outputs.append(Frames(kept[:, : -(-length // halved)], -(-fronted.lengths // halved)))
        return outputs

    def forward_chunk(self, fronted: Tensor, chunk: int, past: EncoderCache) -> list[Tensor]:
        window = self._split_chunks(Frames.from_single(fronted), chunk, 1)
        pairs = zip(self.layer_taps, self._run_layers(window, 1, self.lookahead, past), strict=True)
        return [
            one.values[0, : self._num_frames(chunk, tap)][: one.lengths[0]] for tap, one in pairs
        ]

    def _num_frames(self, count: int, tap: Tap | None = None) -> int:
        """How many frames of `tap`, or of the front, last as long as `count` output frames."""
        return count * self.layer_taps[-1].stride // (tap or self.front.receptive_field).stride

    def _split_chunks(self, fronted: Frames, chunk: int, count: int) -> Frames:
        """A row for each of each utterance's first `count` chunks, with its future."""
        step, size = self._num_frames(chunk), self._num_frames(chunk + self.lookahead)
        x = F.pad(fronted.values, (0, 0, 0, (count - 1) * step + size - fronted.values.size(1)))
        lengths = fronted.lengths[:, None] - step * torch.arange(count)
        return Frames(x.unfold(1, size, step).mT.flatten(0, 1), lengths.flatten().clamp(0, size))

    def _run_layers(self, x: Frames, rows: int, future: int, past: EncoderCache) -> list[Frames]:
        pairs = zip(self._layers, self.layer_taps, strict=True)
        outputs = [x := layer(x, rows, self._num_frames(future, tap), past) for layer, tap in pairs]
        return [*outputs[:-1], x.map(self.norm)]
