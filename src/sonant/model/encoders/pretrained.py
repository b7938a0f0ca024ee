"""This module has the pretrained Transformer encoders, and says how to fine-tune them.

They are wav2vec 2.0 (with XLS-R and MMS), HuBERT, WavLM, data2vec and Whisper's encoder.

`transformers` has these modules too, but its versions let padding change the result, cannot start
from a middle layer, and in Whisper take nothing but 30 seconds. The tests compare the two.
`model/hf_convert` copies the weights.
"""

import math
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.encoders import base
from sonant.model.encoders.base import (
    Encoder,
    EncoderSettings,
    FinetuningAdvice,
    LayerOutputs,
    PackedFrames,
    Packing,
)
from sonant.model.encoders.positions import (
    ConvPositionEmbedding,
    PositionBiasGate,
    RelativePositionBias,
    WhisperStem,
)
from sonant.model.encoders.standardizer import Standardizer
from sonant.model.encoders.subsampling import SubsampledEncoderSettings
from sonant.model.lora_linear import LoraLinear
from sonant.model.taps import Frames, Tap
from sonant.utils.console import log
from sonant.utils.settings import RawConfig, SettingError

_FRAME_RATE, _TIMED_FRAMES = 50, 250
_FORWARD_FLOPS = 2 * _FRAME_RATE  # For each weight and second.
_FINETUNE_UTILIZATION = 0.6  # The share of the peak matrix-multiply speed that fine-tuning reaches.
_FINETUNE_EPOCHS = 1  # One epoch with many layers learning does more than several with a few.
_MIN_TRAINED_FRACTION = 1 / 3  # Training only the top layer makes it less sure, and so worse.
_MAX_TRAINED_PARAMETERS = 100e6  # With their gradients and Adam's moments, these take 1.6 GB.
_BATCH_SECONDS = 24.0
_SHORT_RUN_BATCH_SECONDS = 12.0  # For a run that cannot afford `_SHORT_RUN_UPDATES` full batches.
_SHORT_RUN_UPDATES = 600
_TOP_DEFAULTS = {"width": 128, "layers": 4, "heads": 4, "attention_every": 0, "kernel": 11}
_ADAPTED_LAYERS = 4  # How many of the top layers `sonant adapt` trains.
_ADAPTATION_LR_SCALE = 0.1


class PretrainedSettings(EncoderSettings):
    """The settings that the pretrained encoders share. `--init hf:NAME` sets the architecture's."""

    is_pretrained: ClassVar[bool] = True
    embedding_cost: ClassVar[float]
    """The cost of all that lies below the Transformer layers, as a number of their parameters."""

    width: PositiveInt = 768
    """The model dimension of the Transformer layers."""
    layers: PositiveInt = 12
    """The number of Transformer layers. With fewer than the pretrained model has, its top layers
    are cut off."""
    heads: PositiveInt = 12
    """The number of attention heads."""
    inner_width: PositiveInt = 3072
    """The inner width of the feed-forward modules."""
    pre_norm: bool = False
    """Whether each layer norm comes before its module, and not after the residual sum."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """The dropout probability of each attention and feed-forward module's output."""
    bottleneck: NonNegativeInt = 0
    """The inner width of MMS's language adapters, or 0 for none."""
    buckets: NonNegativeInt = 0
    """The number of buckets in WavLM's relative position bias, or 0 for no such bias."""
    max_distance: PositiveInt = 800
    """The distance, in frames, beyond which all positions share the last of the `buckets`."""

    adapter_rank: NonNegativeInt = 0
    """The LoRA rank. Unless it is 0, low-rank adapters learn in place of the layers' weights."""
    int8: bool = False
    """Whether the layers' weights are stored as 8-bit integers, which cannot learn but are smaller
    and faster."""
    mix: tuple[PositiveInt, ...] = ()
    """The numbers of the layers whose learned weighted sum is the output, in place of the last."""
    average: tuple[PositiveInt, ...] = ()
    """The numbers of the layers whose plain average is the output, if there is no `mix`. It takes
    the room of only one layer when it is cached."""
    standardise: bool = False
    """Give each channel of the output zero mean and unit variance over the training data."""
    noise: float = Field(default=0.0, ge=0, le=10)
    """The standard deviation of the noise that is added to the standardised output in training."""
    top: EncoderSettings | None = None
    """A new encoder, trained from scratch, between the pretrained layers and the heads."""

    @field_validator("top", mode="before")
    @classmethod
    def _fill_top_defaults(cls, top: Any) -> Any:
        if isinstance(top, str):
            top = {"kind": top}
        if not isinstance(top, dict):
            return top
        defaults = {"kind": "lean", "stride": 1}
        settings_type = EncoderSettings.kinds.get(str(top.get("kind", "lean")), object)
        if issubclass(settings_type, SubsampledEncoderSettings):
            defaults["front"] = "linear"
        return defaults | top

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"heads must divide the width, {self.width}. Change one of them.")
        numbers, key = self.combined_layers, "mix" if self.mix else "average"
        if numbers and (len(set(numbers)) < 2 or max(numbers) != self.layers):
            raise ValueError(
                f"{key} must name two layers or more, up to the last, {self.layers}. "
                "To stop at a lower one, set layers."
            )
        if self.noise and not self.standardise:
            raise ValueError("noise is added to the standardised output. Set standardise too.")
        return self

    @property
    def combined_layers(self) -> tuple[int, ...]:
        """The layers that are mixed or averaged, if any are."""
        return self.mix or self.average

    @property
    def params_per_layer(self) -> int:
        """The number of weights in one Transformer layer."""
        return 4 * self.width**2 + 2 * self.width * self.inner_width

    @property
    def has_new_layers(self) -> bool:
        return self.top is not None

    @torch.inference_mode()
    def measure_frozen_seconds(self, device: torch.device) -> float:
        with torch.random.fork_rng(devices=[]):
            layer = self.build_layer().eval().to(device)
        count = torch.get_num_threads() if device.type == "cpu" else 1
        lengths = torch.full([count], _TIMED_FRAMES)
        padded = torch.ones(len(lengths), _TIMED_FRAMES, self.width, device=device)
        packing, times = Packing(lengths, padded), []
        for _ in range(6):  # The first may compile a kernel.
            started = time.perf_counter()
            layer(packing.pack(padded), packing, None)[0, 0].item()  # This waits for a GPU.
            times.append(time.perf_counter() - started)
        num_layers = self.layers + self.embedding_cost / self.params_per_layer
        return num_layers * statistics.median(times[1:]) * _FRAME_RATE / int(lengths.sum())

    def frozen_patterns(self, train_layers: int) -> list[str]:
        parts = ["frontend"]
        if train_layers < self.layers:
            frozen = range(1, self.layers - train_layers + 1)
            parts += ["encoder.front", *(f"encoder.layer{number}" for number in frozen)]
        if not train_layers and self.pre_norm and not self.combined_layers:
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
            new_lr=0.02 if self.top else 0.003,
            batch_seconds=batch_seconds,
            encoder_defaults={"top": _TOP_DEFAULTS},
            frozen_defaults={"int8": True},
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
        """If the recipe combines layers of a deeper model, take those at the same depths here."""
        layers = encoder.get("layers")
        if not isinstance(layers, int) or layers <= self.layers:
            return
        for key in ("mix", "average"):
            if (numbers := encoder.get(key)) and isinstance(numbers, list | tuple):
                scaled = {
                    math.ceil(n * self.layers / layers) for n in numbers if isinstance(n, int)
                }
                encoder |= {"layers": self.layers, key: sorted(scaled) if len(scaled) > 1 else []}
                message = "That encoder has only %d layers, so the recipe reads lower ones."
                log.info(message, self.layers)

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
        """Build the module below the Transformer, which sets the width and adds positions."""
        raise NotImplementedError

    def build_layer(self) -> nn.Module:
        """Build a layer, which takes packed frames, their `Packing` and any position bias."""
        return PretrainedBlock(self)

    def build_linear(self, inputs: int, outputs: int, bias: bool = True) -> LoraLinear:
        """Build one of a layer's large linear layers."""
        return LoraLinear(inputs, outputs, bias, self.adapter_rank, self.int8)

    def build(self, input_width: int) -> Encoder:
        return PretrainedEncoder(self, input_width)


class Wav2vec2Settings(PretrainedSettings):
    """The encoder of wav2vec 2.0, HuBERT, WavLM and data2vec. `--init hf:NAME` sets its keys."""

    kind: str = "wav2vec2"
    embedding_cost: ClassVar[float] = 54e6
    stride: Literal[1] = 1
    """Always 1, since its convolutional frontend does the subsampling."""
    position_kernel: PositiveInt = 128
    """The kernel size of the convolutional position embedding, in frames."""
    position_groups: PositiveInt = 16
    """The number of groups in the position embedding's convolutions."""
    position_layers: PositiveInt = 1
    """The number of convolutions in the position embedding. data2vec has several."""

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if self.width % self.position_groups:
            raise ValueError(f"position_groups must divide the width, {self.width}. Change one.")
        return self

    def build_embedding(self, input_width: int) -> nn.Module:
        shape = self.position_kernel, self.position_groups, self.position_layers
        return ConvPositionEmbedding(input_width, self.width, *shape, has_norm=not self.pre_norm)


class WhisperEncoderSettings(PretrainedSettings):
    """The architecture of Whisper's encoder. `--init hf:NAME` sets its keys."""

    kind: str = "whisper"
    embedding_cost: ClassVar[float] = 3e6
    stride: Literal[2] = 2
    """Always 2, which is the stride of Whisper's second convolution."""
    pre_norm: bool = True
    """Whether each layer norm comes before its module, as it does in Whisper."""
    stored_positions: int = Field(default=0, ge=0, le=15_000)
    """The number of frames whose position embeddings are among the weights. Those of any later
    frames are computed as sinusoids."""

    def build_embedding(self, input_width: int) -> nn.Module:
        return WhisperStem(input_width, self.width, self.stored_positions)


class PretrainedEncoder(Encoder):
    """An input embedding, Transformer layers, an optional mix or average of those, and an optional
    new encoder on top, whose layers are numbered on from the pretrained ones."""

    def __init__(self, settings: PretrainedSettings, input_width: int) -> None:
        super().__init__()
        self.settings = settings
        width, stride = settings.width, settings.stride
        self.front = settings.build_embedding(input_width)
        if settings.buckets:
            shape = settings.buckets, settings.heads, settings.max_distance
            self.front.distances = RelativePositionBias(*shape)
        for number in range(1, settings.layers + 1):
            self.add_module(f"layer{number}", settings.build_layer())
        self.mix = nn.Parameter(torch.zeros(len(settings.mix))) if settings.mix else None
        has_norm = settings.pre_norm and not settings.combined_layers
        self.norm = nn.LayerNorm(width) if has_norm else nn.Identity()
        self.standardizer = Standardizer(width, settings.noise) if settings.standardise else None
        self.top = settings.top.build(width) if settings.top else None
        self.layer_taps = [Tap(width, stride)] * settings.layers
        if self.top:
            self.layer_taps += [replace(t, stride=t.stride * stride) for t in self.top.layer_taps]

    @property
    def middle_layer(self) -> int:
        return self.settings.layers + self.top.middle_layer if self.top else super().middle_layer

    def forward(self, inputs: Frames) -> list[Frames]:
        return list(self.forward_from({0: inputs}).values())[1:]

    def fit_statistics(self, run_model: Callable[[], object]) -> None:
        if self.standardizer and not self.standardizer.num_frames:
            self.standardizer.fit(run_model)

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
        # The last layer's output is already the average, but a mix is still to be learned.
        needed = (
            self.settings.combined_layers if depth < self.settings.layers else self.settings.mix
        )
        below = {number for number in (*needed, *tapped) if number < depth}
        return (*sorted(below), depth)

    def forward_until(self, known: Mapping[int, Frames], last: int) -> LayerOutputs:
        outputs, start = dict(known), max(known)
        if start >= last:
            return outputs
        inputs = known[start] if start else self.front(known[0])
        packing = base.Packing(inputs.lengths, inputs.values)
        x, bias = packing.pack(inputs.values), None
        if self.settings.buckets:
            bias = self.front.get_submodule("distances")(max(inputs.lengths.tolist()))
        for number in range(start + 1, last + 1):
            x = self.get_submodule(f"layer{number}")(x, packing, bias)
            outputs[number] = PackedFrames(x, packing)
        numbers = () if self.settings.mix else self.settings.average
        if numbers and last == self.settings.layers:
            first, *rest = (F.layer_norm(outputs[n].values, x.shape[1:]) for n in numbers)
            outputs[last] = Frames(sum(rest, first) / len(numbers), inputs.lengths)
        return outputs

    def forward_from(self, known: Mapping[int, Frames]) -> LayerOutputs:
        last, width = self.settings.layers, self.settings.width
        outputs = self.forward_until(known, last)
        if self.mix is not None:
            normed = (F.layer_norm(outputs[n].values, [width]) for n in self.settings.mix)
            first, *rest = (x * w for x, w in zip(normed, self.mix.softmax(0), strict=True))
            outputs[last] = Frames(sum(rest, first), outputs[last].lengths)
        outputs[last] = outputs[last].map(self.norm)
        if self.standardizer:
            outputs[last] = self.standardizer(outputs[last])
        if self.top:
            outputs.update(enumerate(self.top(outputs[last]), start=last + 1))
        return outputs


class PretrainedBlock(nn.Module):
    """A pre-norm or post-norm Transformer layer, with optional LoRA, WavLM's gated position bias
    and MMS's adapter."""

    def __init__(self, settings: PretrainedSettings) -> None:
        super().__init__()
        width, inner = settings.width, settings.inner_width
        self._settings = settings
        self.split = settings.build_linear(width, 3 * width)  # The queries, keys and values.
        self.join = settings.build_linear(width, width)  # The attention's output projection.
        self.expand = settings.build_linear(width, inner)
        self.project = settings.build_linear(inner, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.gate = PositionBiasGate(width, settings.heads) if settings.buckets else None
        self.bottleneck = None
        if settings.bottleneck:  # MMS has one such adapter for each language.
            down, up = nn.Linear(width, settings.bottleneck), nn.Linear(settings.bottleneck, width)
            self.bottleneck = nn.Sequential(nn.LayerNorm(width), down, nn.ReLU(), up)

    def forward(self, x: Tensor, packing: Packing, bias: Tensor | None) -> Tensor:
        """Run the layer on packed utterances (N, D), with any position bias (H, T, T)."""
        if self._settings.pre_norm:
            x = x + self._attend(self.norm1(x), packing, bias)
            x = x + self._feed_forward(self.norm2(x))
        else:
            x = self.norm1(x + self._attend(x, packing, bias))
            x = self.norm2(x + self._feed_forward(x))
        return x + self.bottleneck(x) if self.bottleneck else x

    def _attend(self, x: Tensor, packing: Packing, bias: Tensor | None) -> Tensor:
        heads, outputs = self._settings.heads, []
        for frames, qkv in zip(packing.split(x), packing.split(self.split(x)), strict=True):
            query, key, value = qkv.unflatten(1, (3, 1, heads, -1)).permute(1, 2, 3, 0, 4)
            mask = None
            if self.gate and bias is not None:
                mask = self.gate(frames) * bias[:, : frames.size(0), : frames.size(0)]
            attended = F.scaled_dot_product_attention(query, key, value, mask)  # (1, H, T, D / H)
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        return F.dropout(self.join(torch.cat(outputs)), self._settings.dropout, self.training)

    def _feed_forward(self, x: Tensor) -> Tensor:
        y = self.project(F.gelu(self.expand(x)))
        return F.dropout(y, self._settings.dropout, self.training)
