"""Defaults that follow from how much audio there is, and how much of it the budget can pay for.

docs/performance.md gives the reasons for the numbers.

Defaults for a run that starts from a pretrained encoder. They come before those of `sizing`.
"""

import math
import time
from dataclasses import dataclass, replace

import numpy as np
import torch

from sonant.audio.non_speech import NonSpeech
from sonant.corpus.batch import DurationsLike
from sonant.model.encoders.conformer import BlockEncoderSettings
from sonant.model.encoders.pretrained import PretrainedSettings
from sonant.model.lora_linear import cpu_has
from sonant.model.model import DecodeSettings
from sonant.training.config.schema import Recipe
from sonant.training.optim.optimizers import Precision
from sonant.utils.devices import CPU
from sonant.utils.schedules import Clock
from sonant.utils.settings import RawConfig, merge_configs


@dataclass(frozen=True)
class _ModelSize:
    width: int
    layers: int
    min_hours: float
    """With less data than this, it would only overfit sooner."""


_MODEL_SIZES = (
    _ModelSize(80, 6, 0),
    _ModelSize(128, 6, 2),
    _ModelSize(160, 8, 4),
    _ModelSize(192, 10, 10),
    _ModelSize(256, 12, 30),
    _ModelSize(384, 16, 200),
)
_AUDIO_SECONDS_PER_PARAMETER = 0.3  # A model is worth its size only if it hears this much.
_FLOPS_PER_PARAMETER_SECOND = 6 * 30  # Forward and backward, at about 30 frames a second.
# Of PyTorch's matrix-multiply rate, what a whole training step reaches.
_FUSED_UTILIZATION, _PLAIN_UTILIZATION = 0.55, 0.25
_MIN_UPDATES = 500
_GPU_BATCH_SECONDS, _MIN_BATCHES_PER_EPOCH = (
    300.0,
    30,
)  # Batches grow with the hardware, within an epoch.


@dataclass(frozen=True)
class Hardware:
    device: torch.device = CPU
    world_size: int = 1

    def batch_seconds(self, usual: float, total: float) -> float:
        """For the whole team."""
        each = usual if self.device == CPU else max(usual, _GPU_BATCH_SECONDS)
        return max(min(each * self.world_size, total / _MIN_BATCHES_PER_EPOCH), usual)

    def peak_flops(self, precision: Precision = "float32") -> float:
        return self.world_size * measure_matmul_flops(precision, self.device)


_SINGLE_CPU = Hardware()


def size_defaults(
    recipe: Recipe,
    seconds: DurationsLike,
    seconds_left: float | None,
    hardware: Hardware = _SINGLE_CPU,
    outputs: int = 0,
) -> RawConfig:
    """Size, batch, rate, regularisation and length, given each training utterance's duration
    and the units of all the heads."""
    total, batch, encoder = float(np.sum(seconds)), recipe.batch, recipe.model.encoder
    batch_seconds, proposal = _batch_defaults(recipe, total, float(np.median(seconds)), hardware)
    per_update = batch_seconds * recipe.accumulate
    per_epoch = batch.epoch_size * batch_seconds if batch.epoch_size else total
    counted, proposal["budget"] = _budget_defaults(recipe, total, per_update, per_epoch)
    is_compiled = isinstance(encoder, BlockEncoderSettings) and hardware.device == CPU
    share = _FUSED_UTILIZATION if is_compiled else _PLAIN_UTILIZATION
    flops = seconds_left * share * hardware.peak_flops() if seconds_left is not None else 0.0

    def heard(size: _ModelSize) -> float:
        """The seconds of audio that a model of this size would be trained on."""
        parameters = _estimate_parameters(recipe, size) + outputs * size.width
        return counted + flops / (_FLOPS_PER_PARAMETER_SECOND * parameters)

    size = _MODEL_SIZES[0]
    for larger in _MODEL_SIZES[1:]:
        is_fed = heard(larger) >= _AUDIO_SECONDS_PER_PARAMETER * _estimate_parameters(
            recipe, larger
        )
        size = larger if is_fed and total >= 3600 * larger.min_hours else size
    given = {key: getattr(encoder, key) for key in {"width", "layers"} & encoder.model_fields_set}
    size = replace(size, **given) if encoder.layers else size

    longish = float(np.clip(np.percentile(seconds, 95), 0.5, DecodeSettings().piece_seconds))
    proposal["model"] = {"decode": {"piece_seconds": round(longish, 1)}}
    proposal = merge_configs(
        proposal, _model_defaults(recipe, size, passes=max(heard(size) / total, 1))
    )
    clock = Clock(1, heard(size) / per_update, per_epoch / per_update)
    proposal["augment"]["non_speech"] = {"probability": _non_speech_probability(clock.total)}
    return proposal | _optimizer_defaults(recipe, size.width, clock)


def _batch_defaults(
    recipe: Recipe, total: float, typical: float, hardware: Hardware
) -> tuple[float, RawConfig]:
    """Its seconds, and a proposal of them if the recipe has no limit."""
    batch = recipe.batch
    if batch.per_group:
        return min(batch.per_group * min(batch.groups or 4, 10) * typical, total), {}
    if batch.seconds or batch.utterances:
        return min(batch.batch_size_for(typical) * typical, total), {}
    seconds = hardware.batch_seconds(min(max(22 * typical**0.35, 3 * typical), total / 2), total)
    return seconds, {"batch": {"seconds": float(math.ceil(seconds))}}


def _budget_defaults(
    recipe: Recipe, total: float, per_update: float, per_epoch: float
) -> tuple[float, RawConfig]:
    """The seconds of audio in the updates or epochs, and a budget if the recipe needs one."""
    budget = recipe.budget
    if budget.updates or budget.epochs or budget.minutes:
        return (budget.updates or 0) * per_update + (budget.epochs or 0) * per_epoch, {}
    by_updates = sum(stage.updates or 0 for stage in recipe.stages) * per_update
    epochs = sum(stage.epochs or 0 for stage in recipe.stages)
    if not any(recipe.stage_shares):
        return by_updates + epochs * per_epoch, {}
    epochs += min(max(90 * (total / 3600) ** -0.4, 10), 150) * total / per_epoch
    epochs = math.ceil(max(epochs, _MIN_UPDATES * per_update / per_epoch))
    epochs += math.ceil(by_updates / per_epoch)
    return epochs * per_epoch, {"epochs": epochs}


def _estimate_parameters(recipe: Recipe, size: _ModelSize) -> float:
    """An encoder that is not made of branches is taken to have as many as the lean one."""
    squares = 8.0
    if isinstance(encoder := recipe.model.encoder, BlockEncoderSettings):
        with torch.device("meta"):
            layer = encoder.model_copy(update={"width": size.width}).build_block(1)
        squares = sum(one.numel() for one in layer.parameters()) / size.width**2
    return squares * size.layers * size.width**2


def _model_defaults(recipe: Recipe, size: _ModelSize, passes: float) -> RawConfig:
    """Until the data has been seen many times over, regularisation only slows learning."""
    encoder: RawConfig = {
        "width": size.width,
        "layers": size.layers,
        "heads": 4 if size.width >= 192 and size.width % 8 == 0 else 2,
        "dropout": round(0.1 * _log_ramp(passes, 40, 400), 3),
    }
    model: RawConfig = {"encoder": encoder}
    decoder: RawConfig = {"width": size.width + 48}
    if size.width < 192:
        encoder["attention_every"] = 0
    if not recipe.model.encoder.layers:  # A language model is all decoder.
        model = {}
        decoder = {"width": 2 * size.width, "dropout": round(0.3 * _log_ramp(passes, 2, 30), 2)}
    model["heads"] = {name: {"decoder": decoder} for name in recipe.model.heads}
    masks, rest = _log_ramp(passes, 12, 50), _log_ramp(passes, 12, 100)
    augment = {
        "speed": {"drift": round(0.25 * rest**0.5, 2), "warp": round(0.025 * rest**0.5, 3)},
        "colour": {"probability": rest},
        "specaugment": {"probability": masks},
    }
    return {"model": model, "augment": augment}


def _non_speech_probability(updates: float) -> float:
    """CTC begins by writing nothing at all, and in a very short run, examples that reward this
    would only hold it back."""
    return round(
        NonSpeech.DEFAULT_PROBABILITY * _log_ramp(updates, _MIN_UPDATES, 2 * _MIN_UPDATES), 3
    )


def _optimizer_defaults(recipe: Recipe, width: int, clock: Clock) -> RawConfig:
    warmup: float = int(min(clock.total / 10, 0.6 * width))
    proposal: RawConfig = {"schedule": {"warmup": warmup}}
    has_rate = "lr" in recipe.optimizer.model_fields_set
    if recipe.optimizer.kind == "muon" and not has_rate:
        rate = 0.023 * (96 / max(width, 80)) ** 0.5 * (2000 / max(clock.total, 2000)) ** 0.15
        memory = 10 * math.sqrt(max(clock.total, 2000))  # The updates in which a weight fades.
        proposal["optimizer"] = {
            "lr": round(rate, 4),
            "weight_decay": round(1 / (rate * memory), 3),
        }
    if recipe.schedule.kind == "noam":
        proposal["schedule"]["width"] = width
        if not has_rate:  # Then it peaks at the usual rate.
            if "warmup" in recipe.schedule.model_fields_set:
                warmup = clock.to_updates(recipe.schedule.warmup)
            proposal["schedule"]["value"] = round(math.sqrt(width * max(warmup, 1)), 1)
    return proposal


def _log_ramp(value: float, start: float, end: float) -> float:
    """From 0 at `start` to 1 at `end`, on a logarithmic scale."""
    return round(min(max(math.log(max(value, start) / start) / math.log(end / start), 0.0), 1.0), 2)


def measure_matmul_flops(precision: Precision, device: torch.device) -> float:
    """This machine's floating-point operations per second, on a product of a typical size."""
    rows, kind = 1024 if device == CPU else 8192, getattr(torch, precision)
    left, right = (torch.ones(n, 256, dtype=kind, device=device) for n in (rows, 256))
    fastest = math.inf
    for _ in range(30):
        started = time.perf_counter()
        (left @ right)[0, 0].item()  # That waits for a GPU.
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * rows * 256 * 256 / fastest


_PRETRAINED_FORWARD_FLOPS = 2 * 50  # Forward, at 50 frames a second. Training takes three times.
_SUBSAMPLING_PARAMETERS = {
    "wav2vec2": 54e6,
    "whisper": 3e6,
}  # What lies below, as so many parameters.
_FINETUNE_UTILIZATION = 0.6
_FINETUNE_EPOCHS = 1  # One pass with many layers learning does more than several with a few.
_MIN_TRAINED_FRACTION = (
    1 / 3
)  # Of the layers. The top one alone only grows less sure, and so worse.
_MAX_TRAINED_PARAMETERS = 100e6  # Parameters. With their gradients and moments, these take 1.6 GB.
_MIN_FINETUNE_UPDATES = 300
_FINETUNE_BATCH_SECONDS, _SHORT_RUN_BATCH_SECONDS, _SHORT_RUN_UPDATES = 24.0, 12.0, 600


def finetuning_defaults(
    recipe: Recipe, seconds: DurationsLike, seconds_left: float | None, hardware: Hardware
) -> RawConfig:
    """Given each training utterance's duration."""
    encoder, init = recipe.model.encoder, recipe.init
    if not (init and isinstance(encoder, PretrainedSettings)):
        return {}
    precision: Precision = "bfloat16" if cpu_has("avx512_bf16", "amx_bf16") else "float32"
    precision = recipe.precision if "precision" in recipe.model_fields_set else precision
    proposed: RawConfig = {
        "precision": precision,
        "schedule": {"warmup": "5%"},
        "validation": {"every": "20%", "train_sample": 10},
        "augment": {
            "speed": {"tempo": 0.15, "drift": 0.0, "warp": 0.0},
            "colour": {"probability": 0.0},
            "specaugment": {"probability": 1.0},
        },
        "model": {
            "encoder": {"top": {"width": 192, "layers": 3, "heads": 4, "attention_every": 0}},
            "heads": {name: {"decoder": {"width": 192}} for name in recipe.model.heads},
        },
    }
    total, usual = float(np.sum(seconds)), _FINETUNE_BATCH_SECONDS
    peak = None if seconds_left is None else seconds_left * hardware.peak_flops(precision)
    cost = 3 * _PRETRAINED_FORWARD_FLOPS * encoder.layers * encoder.params_per_layer
    if (
        peak
        and not encoder.top
        and _FINETUNE_UTILIZATION * peak / cost < _SHORT_RUN_UPDATES * usual
    ):
        usual = _SHORT_RUN_BATCH_SECONDS
    batch = hardware.batch_seconds(max(usual, 3 * float(np.median(seconds))), total)
    if not (recipe.batch.seconds or recipe.batch.utterances):
        proposed["batch"] = {"seconds": float(math.ceil(min(batch, total / 2)))}
    count = init.train_layers
    if count is None and (encoder.adapter_rank or "freeze" not in recipe.model_fields_set):
        count = _affordable_layers(encoder, total, peak)
        proposed["init"] = {"train_layers": count}
    if not any(recipe.budget.dump().values()) and all(recipe.stage_shares):
        epochs = 10 if count != 0 else 40
        proposed["budget"] = {
            "epochs": max(epochs, math.ceil(_MIN_FINETUNE_UPDATES * batch / total))
        }
    if recipe.optimizer.kind == "muon" and "lr" not in recipe.optimizer.model_fields_set:
        proposed["optimizer"] = {"lr": 0.005 if encoder.top else 0.003}
        if count != 0:
            proposed.setdefault("init", {})["lr"] = 1e-3 if encoder.adapter_rank else 1e-4
    return proposed


def _affordable_layers(
    encoder: PretrainedSettings, audio_seconds: float, peak_flops: float | None
) -> int:
    """How many of the top layers to train. Under a new encoder, only adapters are worth it."""
    if encoder.top and not encoder.adapter_rank:
        return 0
    most = (
        encoder.layers
        if encoder.adapter_rank
        else _MAX_TRAINED_PARAMETERS // encoder.params_per_layer
    )
    if peak_flops is not None:
        flops = _FINETUNE_UTILIZATION * peak_flops
        spare = (
            flops / audio_seconds / _PRETRAINED_FORWARD_FLOPS
            - _SUBSAMPLING_PARAMETERS[encoder.kind]
        )
        paid_for = (spare / encoder.params_per_layer - encoder.layers) // (3 * _FINETUNE_EPOCHS - 1)
        most = min(most, max(paid_for, math.ceil(_MIN_TRAINED_FRACTION * encoder.layers)))
    return int(min(most, encoder.layers))
