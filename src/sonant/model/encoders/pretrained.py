"""Encoders in the shapes that pretrained models have, and the ways to build on one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator
from torch import nn
from torch.nn import functional as F

from sonant.model.encoders.base import Encoder, EncoderSettings
from sonant.model.encoders.fronts import FrontedSettings
from sonant.model.encoders.packing import Packing
from sonant.model.encoders.pretrained_layers import Distances, Layer, PositionFront, WhisperFront
from sonant.model.taps import Frames, Tap

Known = dict[int, Frames]
"""The outputs of layers by number, where 0 is the frontend."""


class PretrainedSettings(EncoderSettings):
    width: PositiveInt = 768
    layers: PositiveInt = 12
    """With fewer than the model that it starts from, those above are cut off."""
    heads: PositiveInt = 12
    inner_width: PositiveInt = 3072
    """Of the feed-forward layers."""
    pre_norm: bool = False
    dropout: float = Field(default=0.1, ge=0, lt=1)
    bottleneck: NonNegativeInt = 0
    """The width of MMS's adapters."""
    buckets: NonNegativeInt = 0
    """Of WavLM's relative positions."""
    max_distance: PositiveInt = 800
    """Of those positions, in frames."""

    adapter_rank: NonNegativeInt = 0
    """With any, low-rank adapters learn in place of the layers' own weights."""
    mix: tuple[PositiveInt, ...] = ()
    """Its output is a learned mix of these layers, and not the last."""
    top: EncoderSettings | None = None
    """A new encoder, which reads that output."""

    @field_validator("top", mode="before")
    @classmethod
    def _fit_top(cls, top: Any) -> Any:
        if not isinstance(top := {"kind": top} if isinstance(top, str) else top, dict):
            return top
        kind = EncoderSettings.kinds.get(str(top.get("kind", "lean")), object)
        front = {"front": "linear"} if issubclass(kind, FrontedSettings) else {}
        return {"kind": "lean", "stride": 1} | front | top

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.width % self.heads:
            raise ValueError(
                f"{self.heads} heads cannot share a width of {self.width}. Change one."
            )
        if self.mix and (len(set(self.mix)) < 2 or max(self.mix) != self.layers):
            raise ValueError(
                f"mix must name two layers or more, up to the last, {self.layers}. "
                "To stop at a lower one, set layers."
            )
        return self

    @property
    def layer_parameters(self) -> int:
        return 4 * self.width**2 + 2 * self.width * self.inner_width

    def frozen(self, train_layers: int) -> list[str]:
        """The parts that stay as they are if only this many of the top layers learn."""
        parts = ["frontend"]
        if lower := max(self.layers - train_layers, 0):
            parts += ["encoder.front", *(f"encoder.layer{n + 1}" for n in range(lower))]
        if not train_layers and self.pre_norm and not self.mix:
            parts.append("encoder.norm")
        if self.adapter_rank:
            parts += ["encoder.front", "encoder.layer*.weight", "encoder.layer*.bias"]
        return parts

    def front(self, input_width: int) -> nn.Module:
        raise NotImplementedError

    def build(self, input_width: int) -> Encoder:
        return PretrainedEncoder(self, input_width)


class Wav2vec2Settings(PretrainedSettings):
    """The shape of wav2vec 2.0 and its family. `--init hf:NAME` sets its keys."""

    kind: str = "wav2vec2"
    stride: Literal[1] = 1
    position_kernel: PositiveInt = 128
    position_groups: PositiveInt = 16
    position_layers: PositiveInt = 1

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if self.width % self.position_groups:
            raise ValueError(f"position_groups must divide the width, {self.width}. Change one.")
        return self

    def front(self, input_width: int) -> nn.Module:
        shape = self.position_kernel, self.position_groups, self.position_layers
        return PositionFront(input_width, self.width, *shape, has_norm=not self.pre_norm)


class WhisperSettings(PretrainedSettings):
    """The shape of Whisper's encoder. `--init hf:NAME` sets its keys."""

    kind: str = "whisper"
    stride: Literal[2] = 2
    pre_norm: bool = True

    def front(self, input_width: int) -> nn.Module:
        return WhisperFront(input_width, self.width)


class PretrainedEncoder(Encoder):
    """The layers of any `top` are numbered on from its own."""

    def __init__(self, settings: PretrainedSettings, input_width: int) -> None:
        super().__init__()
        self.settings, width, heads = settings, settings.width, settings.heads
        self.front = settings.front(input_width)
        if settings.buckets:
            self.front.distances = Distances(heads, settings.buckets, settings.max_distance)
        for number in range(1, settings.layers + 1):
            layer = Layer(
                *(width, heads, settings.inner_width),
                pre_norm=settings.pre_norm,
                dropout=settings.dropout,
                rank=settings.adapter_rank,
                has_gate=bool(settings.buckets),
                bottleneck=settings.bottleneck,
            )
            self.add_module(f"layer{number}", layer)
        self.mix = nn.Parameter(torch.zeros(len(settings.mix))) if settings.mix else None
        self.norm = nn.LayerNorm(width) if settings.pre_norm and not settings.mix else nn.Identity()
        self.top = settings.top.build(width) if settings.top else None
        above = self.top.layer_taps if self.top else []
        self.layer_taps = [Tap(width, settings.stride)] * settings.layers
        self.layer_taps += [replace(one, stride=one.stride * settings.stride) for one in above]

    @property
    def middle(self) -> int:
        return self.settings.layers + self.top.middle if self.top else super().middle

    def forward(self, inputs: Frames) -> list[Frames]:
        return list(self.finish({0: inputs}).values())[1:]

    def climb(self, known: Mapping[int, Frames], until: int) -> Known:
        """With the layers from the highest that is known, as they come."""
        found, start = dict(known), max(known)
        if start >= until:
            return found
        below = known[start] if start else self.front(known[0])
        packing = Packing(below.lengths, below.values)
        x, lengths = packing.pack(below.values), below.lengths.tolist()
        bias = (
            self.front.get_submodule("distances")(max(lengths)) if self.settings.buckets else None
        )
        for number in range(start + 1, until + 1):
            x = self.get_submodule(f"layer{number}")(x, lengths, bias)
            found[number] = Frames(packing.unpack(x), below.lengths)
        return found

    def finish(self, known: Mapping[int, Frames]) -> Known:
        """With every layer above those, of which the last is mixed or normalised."""
        found = self.climb(known, last := self.settings.layers)
        if self.mix is not None:
            each = (F.layer_norm(found[n].values, [self.settings.width]) for n in self.settings.mix)
            first, *rest = (x * share for x, share in zip(each, self.mix.softmax(0), strict=True))
            found[last] = Frames(sum(rest, first), found[last].lengths)
        found[last] = found[last].through(self.norm)
        return found | dict(enumerate(self.top(found[last]) if self.top else (), start=last + 1))
