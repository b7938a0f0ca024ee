"""The parts of wav2vec 2.0, of its relatives, and of Whisper's encoder.

`transformers` has these too, but its versions let padding change the result, cannot start from a
middle layer, and in Whisper take nothing but 30 seconds. The tests hold these to those.

Encoders in the shapes that pretrained models have, and the ways to build on one.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.encoders.base import (
    Encoder,
    EncoderSettings,
    FinetuningAdvice,
    LayerOutputs,
    Packing,
)
from sonant.model.encoders.subsampling import SubsampledEncoderSettings
from sonant.model.lora_linear import LoraLinear
from sonant.model.taps import Frames, Tap
from sonant.utils.console import log
from sonant.utils.settings import RawConfig, SettingError

_FORWARD_FLOPS = 2 * 50  # For each parameter and second of audio. Training takes three times this.
_FINETUNE_UTILIZATION = 0.6  # The share of the peak matrix-multiply speed that fine-tuning reaches.
_FINETUNE_EPOCHS = 1  # One epoch with many layers learning does more than several with a few.
_MIN_TRAINED_FRACTION = 1 / 3  # Training only the top layer makes it less sure, and so worse.
_MAX_TRAINED_PARAMETERS = 100e6  # With their gradients and Adam's moments, these take 1.6 GB.
_BATCH_SECONDS = 24.0
_SHORT_RUN_BATCH_SECONDS = 12.0  # For a run that cannot afford `_SHORT_RUN_UPDATES` full batches.
_SHORT_RUN_UPDATES = 600
_ADAPTED_LAYERS = 4  # How many of the top layers `sonant adapt` trains.
_ADAPTATION_LR_SCALE = 0.1


class ConvPositionEmbedding(nn.Module):
    """A linear map, to which wide grouped convolutions add each frame's place."""

    def __init__(
        self, inputs: int, width: int, kernel: int, groups: int, layers: int, has_norm: bool
    ) -> None:
        super().__init__()
        self.project = nn.Linear(inputs, width)
        self.positions = nn.ModuleList(
            nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=groups)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width) if has_norm else nn.Identity()

    def forward(self, inputs: Frames) -> Frames:
        x = change = self.project(inputs.values)
        for convolution in self.positions:
            change = convolution(Frames(change, inputs.lengths).masked_values().mT).mT[
                :, : x.size(1)
            ]
            is_deep = len(self.positions) > 1  # As in data2vec.
            change = F.gelu(F.layer_norm(change, x.shape[2:]) if is_deep else change)
        return Frames(self.norm((x + change).to(inputs.values.dtype)), inputs.lengths)


class WhisperStem(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Conv1d(inputs, width, 3, 1, 1),
            nn.Conv1d(width, width, 3, 2, 1),
        )

    def forward(self, inputs: Frames) -> Frames:
        x = Frames(F.gelu(self.first(inputs.masked_values().mT)).mT, inputs.lengths)
        y = F.gelu(self.second(x.masked_values().mT)).mT
        rates = torch.logspace(0, -4, y.size(2) // 2, device=y.device)
        angles = torch.arange(y.size(1), device=y.device)[:, None] * rates
        return Frames(y + torch.cat([angles.sin(), angles.cos()], dim=1), -(-inputs.lengths // 2))


class RelativePositionBias(nn.Module):
    """WavLM's bias for each head, by distance: exact when near, then logarithmic up to a limit."""

    def __init__(self, heads: int, buckets: int, farthest: int) -> None:
        super().__init__()
        self.embedding, self._half_buckets, self._max_distance = (
            nn.Embedding(buckets, heads),
            buckets // 2,
            farthest,
        )

    def forward(self, count: int) -> Tensor:  # (H, T, T)
        times, exact = (
            torch.arange(count, device=self.embedding.weight.device),
            self._half_buckets // 2,
        )
        apart = (ahead := times - times[:, None]).abs()
        share = (apart.clamp(min=exact) / exact).log() / math.log(self._max_distance / exact)
        far = (
            (exact + share * (self._half_buckets - exact)).long().clamp(max=self._half_buckets - 1)
        )
        return self.embedding(
            apart.where(apart < exact, far) + self._half_buckets * (ahead > 0)
        ).permute(2, 0, 1)


class PositionBiasGate(nn.Module):
    """How much of that bias each frame wants."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.project, self.gain = nn.Linear(width // heads, 8), nn.Parameter(torch.ones(heads))

    def forward(self, x: Tensor) -> Tensor:  # (T, D) → (H, T, 1)
        summed = self.project(x.unflatten(1, (len(self.gain), -1))).unflatten(2, (2, 4)).sum(dim=3)
        first, second = summed.sigmoid().unbind(2)
        return (first * (second * self.gain - 1) + 2).T[..., None]


class PretrainedBlock(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        inner: int,
        *,
        pre_norm: bool,
        dropout: float,
        rank: int,
        has_gate: bool,
        bottleneck: int,
    ) -> None:
        super().__init__()
        self._heads, self._pre_norm, self._dropout = heads, pre_norm, dropout
        self.split, self.join = (
            LoraLinear(width, 3 * width, rank=rank),
            LoraLinear(width, width, rank=rank),
        )
        self.expand, self.project = (
            LoraLinear(width, inner, rank=rank),
            LoraLinear(inner, width, rank=rank),
        )
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.gate = PositionBiasGate(width, heads) if has_gate else None
        self.bottleneck = None
        if bottleneck:  # MMS has one for each language.
            narrow, widen = nn.Linear(width, bottleneck), nn.Linear(bottleneck, width)
            self.bottleneck = nn.Sequential(nn.LayerNorm(width), narrow, nn.ReLU(), widen)

    def forward(self, x: Tensor, lengths: list[int], bias: Tensor | None) -> Tensor:
        """The utterances lie end to end: (N, D)."""
        if self._pre_norm:
            x = x + self._attend(self.norm1(x), lengths, bias)
            x = x + self._feed_forward(self.norm2(x))
        else:
            x = self.norm1(x + self._attend(x, lengths, bias))
            x = self.norm2(x + self._feed_forward(x))
        return x + self.bottleneck(x) if self.bottleneck else x

    def _attend(self, x: Tensor, lengths: list[int], bias: Tensor | None) -> Tensor:
        parts = []
        for own, split in zip(x.split(lengths), self.split(x).split(lengths), strict=True):
            query, key, value = split.unflatten(1, (3, 1, self._heads, -1)).permute(1, 2, 3, 0, 4)
            mask = None
            if self.gate and bias is not None:
                mask = self.gate(own) * bias[:, : own.size(0), : own.size(0)]
            attended = F.scaled_dot_product_attention(query, key, value, mask)
            parts.append(attended[0].transpose(0, 1).flatten(1))
        return F.dropout(self.join(torch.cat(parts)), self._dropout, self.training)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return F.dropout(self.project(F.gelu(self.expand(x))), self._dropout, self.training)


class PretrainedSettings(EncoderSettings):
    is_pretrained: ClassVar[bool] = True
    embedding_cost: ClassVar[float]
    """The cost of all that lies below the Transformer layers, as a number of their parameters."""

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
    def _fill_top_defaults(cls, top: Any) -> Any:
        if not isinstance(top := {"kind": top} if isinstance(top, str) else top, dict):
            return top
        kind = EncoderSettings.kinds.get(str(top.get("kind", "lean")), object)
        front = {"front": "linear"} if issubclass(kind, SubsampledEncoderSettings) else {}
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
    def params_per_layer(self) -> int:
        return 4 * self.width**2 + 2 * self.width * self.inner_width

    def frozen_patterns(self, train_layers: int) -> list[str]:
        parts = ["frontend"]
        if lower := max(self.layers - train_layers, 0):
            parts += ["encoder.front", *(f"encoder.layer{n + 1}" for n in range(lower))]
        if not train_layers and self.pre_norm and not self.mix:
            parts.append("encoder.norm")
        if self.adapter_rank:
            parts += ["encoder.front", "encoder.layer*.weight", "encoder.layer*.bias"]
        return parts

    def pretrained_parts(self) -> tuple[str, ...]:
        return "frontend", "encoder.front", "encoder.layer*"

    def adaptation_defaults(self) -> tuple[list[str], float]:
        if self.top:
            return self.frozen_patterns(0), 1.0
        return self.frozen_patterns(_ADAPTED_LAYERS), _ADAPTATION_LR_SCALE

    def finetuning_advice(self, audio_seconds: float, peak_flops: float | None) -> FinetuningAdvice:
        batch_seconds = _BATCH_SECONDS
        if peak_flops and not self.top:
            flops_per_second = 3 * _FORWARD_FLOPS * self.layers * self.params_per_layer
            affordable_seconds = _FINETUNE_UTILIZATION * peak_flops / flops_per_second
            if affordable_seconds < _SHORT_RUN_UPDATES * _BATCH_SECONDS:
                batch_seconds = _SHORT_RUN_BATCH_SECONDS
        return FinetuningAdvice(
            train_layers=self._affordable_layers(audio_seconds, peak_flops),
            has_adapters=bool(self.adapter_rank),
            pretrained_lr=1e-3 if self.adapter_rank else 1e-4,
            new_lr=0.005 if self.top else 0.003,
            batch_seconds=batch_seconds,
            encoder_defaults={"top": {"width": 192, "layers": 3, "heads": 4, "attention_every": 0}},
        )

    def _affordable_layers(self, audio_seconds: float, peak_flops: float | None) -> int:
        """Return how many of the top layers there is the memory and the time to train."""
        if self.top and not self.adapter_rank:
            return 0  # Under a new encoder, only adapters are worth their cost.
        limit = (
            self.layers if self.adapter_rank else _MAX_TRAINED_PARAMETERS // self.params_per_layer
        )
        if peak_flops is not None:
            # The budget in forward passes of one layer over the data. Every layer runs once, and
            # a trained one costs three passes in each epoch.
            budget = _FINETUNE_UTILIZATION * peak_flops / audio_seconds / _FORWARD_FLOPS
            layer_passes = (budget - self.embedding_cost) / self.params_per_layer
            affordable = (layer_passes - self.layers) // (3 * _FINETUNE_EPOCHS - 1)
            limit = min(limit, max(affordable, math.ceil(_MIN_TRAINED_FRACTION * self.layers)))
        return int(min(limit, self.layers))

    def fit_recipe(self, encoder: RawConfig) -> None:
        """If the recipe mixes layers of a deeper model, mix those at the same relative depths."""
        layers, mix = encoder.get("layers"), encoder.get("mix")
        if isinstance(layers, int) and layers > self.layers and isinstance(mix, list | tuple):
            scaled = {math.ceil(n * self.layers / layers) for n in mix if isinstance(n, int)}
            encoder |= {"layers": self.layers, "mix": sorted(scaled) if len(scaled) > 1 else []}
            log.info(
                "That encoder has only %d layers, so the recipe reads lower ones.", self.layers
            )

    def check_init(self, source: EncoderSettings, train_layers: int | None) -> None:
        if not isinstance(source, PretrainedSettings):
            return
        if self.layers > source.layers:
            reason = f"the pretrained encoder has only {source.layers}. For more, add a top."
            raise SettingError(("model", "encoder", "layers"), reason)
        if self.adapter_rank > source.adapter_rank and train_layers == 0:
            reason = (
                "with 0, the new adapters would not learn. Raise it, or leave out adapter_rank."
            )
            raise SettingError(("init", "train_layers"), reason)

    def build_embedding(self, input_width: int) -> nn.Module:
        raise NotImplementedError

    def build(self, input_width: int) -> Encoder:
        return PretrainedEncoder(self, input_width)


class Wav2vec2Settings(PretrainedSettings):
    """The shape of wav2vec 2.0 and its family. `--init hf:NAME` sets its keys."""

    kind: str = "wav2vec2"
    embedding_cost: ClassVar[float] = 54e6
    stride: Literal[1] = 1
    position_kernel: PositiveInt = 128
    position_groups: PositiveInt = 16
    position_layers: PositiveInt = 1

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if self.width % self.position_groups:
            raise ValueError(f"position_groups must divide the width, {self.width}. Change one.")
        return self

    def build_embedding(self, input_width: int) -> nn.Module:
        shape = self.position_kernel, self.position_groups, self.position_layers
        return ConvPositionEmbedding(input_width, self.width, *shape, has_norm=not self.pre_norm)


class WhisperEncoderSettings(PretrainedSettings):
    """The shape of Whisper's encoder. `--init hf:NAME` sets its keys."""

    kind: str = "whisper"
    embedding_cost: ClassVar[float] = 3e6
    stride: Literal[2] = 2
    pre_norm: bool = True

    def build_embedding(self, input_width: int) -> nn.Module:
        return WhisperStem(input_width, self.width)


class PretrainedEncoder(Encoder):
    """The layers of any `top` are numbered on from its own."""

    def __init__(self, settings: PretrainedSettings, input_width: int) -> None:
        super().__init__()
        self.settings, width, heads = settings, settings.width, settings.heads
        self.front = settings.build_embedding(input_width)
        if settings.buckets:
            self.front.distances = RelativePositionBias(
                heads, settings.buckets, settings.max_distance
            )
        for number in range(1, settings.layers + 1):
            layer = PretrainedBlock(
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
    def middle_layer(self) -> int:
        return self.settings.layers + self.top.middle_layer if self.top else super().middle_layer

    def forward(self, inputs: Frames) -> list[Frames]:
        return list(self.forward_from({0: inputs}).values())[1:]

    def cacheable_layers(
        self, trainable: Collection[str], tapped: Collection[int]
    ) -> tuple[int, ...]:
        def is_trained(part: str) -> bool:
            return any(name.startswith(f"encoder.{part}.") for name in trainable)

        if 0 in tapped or is_trained("front"):
            return (0,)
        depth = 0
        while depth < self.settings.layers and not is_trained(f"layer{depth + 1}"):
            depth += 1
        below = {number for number in (*self.settings.mix, *tapped) if number < depth}
        return (*sorted(below), depth)

    def forward_until(self, known: Mapping[int, Frames], last: int) -> LayerOutputs:
        """With the layers from the highest that is known, as they come."""
        found, start = dict(known), max(known)
        if start >= last:
            return found
        below = known[start] if start else self.front(known[0])
        packing = Packing(below.lengths, below.values)
        x, lengths = packing.pack(below.values), below.lengths.tolist()
        bias = (
            self.front.get_submodule("distances")(max(lengths)) if self.settings.buckets else None
        )
        for number in range(start + 1, last + 1):
            x = self.get_submodule(f"layer{number}")(x, lengths, bias)
            found[number] = Frames(packing.unpack(x), below.lengths)
        return found

    def forward_from(self, known: Mapping[int, Frames]) -> LayerOutputs:
        """With every layer above those, of which the last is mixed or normalised."""
        found = self.forward_until(known, last := self.settings.layers)
        if self.mix is not None:
            each = (F.layer_norm(found[n].values, [self.settings.width]) for n in self.settings.mix)
            first, *rest = (x * share for x, share in zip(each, self.mix.softmax(0), strict=True))
            found[last] = Frames(sum(rest, first), found[last].lengths)
        found[last] = found[last].map(self.norm)
        return found | dict(enumerate(self.top(found[last]) if self.top else (), start=last + 1))
