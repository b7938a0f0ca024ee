"""Defaults that follow from the amount of audio and the compute that the budget allows.

`size_defaults` proposes the model's size, the batch size, the learning rate, the regularisation and
the number of epochs. For a pretrained encoder, `finetuning_defaults` comes first and so overrides
it. The formulas are fitted to experiments, which docs/performance.md describes.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from sonant.audio.non_speech import NonSpeech
from sonant.corpus.batch import DurationsLike
from sonant.model.model import DecodeSettings
from sonant.training.config.schema import Recipe
from sonant.training.optim.optimizers import Precision
from sonant.training.precompile import is_compiling_ahead
from sonant.utils.devices import CPU, cpu_has
from sonant.utils.parallel import single_threaded
from sonant.utils.schedules import Clock
from sonant.utils.settings import RawConfig, merge_configs

_AUDIO_SECONDS_PER_PARAMETER = 0.3  # A larger model pays off only if it trains on this much.
_FLOPS_PER_PARAMETER_SECOND = 6 * 30  # Forward and backward, at about 30 frames a second.
_MIN_UPDATES, _MIN_FINETUNE_UPDATES = 500, 300  # For a run that is given no budget.
_GPU_BATCH_SECONDS = 300.0
_MIN_BATCHES_PER_EPOCH = 30  # Batches grow with the hardware only while an epoch has this many.


@dataclass(frozen=True)
class _ModelSize:
    """An encoder size that the plan can choose."""

    width: int
    layers: int
    min_hours: float
    """With fewer hours of data than this, it would only overfit sooner than a smaller one."""


_MODEL_SIZES = (
    _ModelSize(80, 6, 0),
    _ModelSize(128, 6, 2),
    _ModelSize(160, 8, 4),
    _ModelSize(192, 10, 10),
    _ModelSize(256, 12, 30),
    _ModelSize(384, 16, 200),
)


@dataclass(frozen=True)
class Hardware:
    """The kind of device that a run trains on, and its number of workers."""

    device: torch.device = CPU
    world_size: int = 1

    def batch_seconds(self, on_one_cpu: float, total_seconds: float) -> float:
        """Scale the batch that suits one CPU up to a global batch for all the workers."""
        per_worker = on_one_cpu if self.device == CPU else max(on_one_cpu, _GPU_BATCH_SECONDS)
        largest = total_seconds / _MIN_BATCHES_PER_EPOCH
        return max(min(per_worker * self.world_size, largest), on_one_cpu)

    def peak_flops(self, precision: Precision = "float32") -> float:
        """Measure the floating-point operations per second of all the workers together."""
        with timing_threads(self.device) as speed_up:
            return self.world_size * speed_up * measure_matmul_flops(precision, self.device)


_SINGLE_CPU = Hardware()


@contextmanager
def timing_threads(device: torch.device) -> Iterator[int]:
    """Set the threads for timing some work, and yield how many times as fast the run will be.

    While kernels are being compiled ahead, one core is taken, but only for some seconds. So the
    work is then timed on one thread, and the result stands for each of them.
    """
    if device != CPU or not is_compiling_ahead():
        yield 1
        return
    threads = torch.get_num_threads()
    with single_threaded():
        yield threads


def measure_matmul_flops(precision: Precision, device: torch.device) -> float:
    """Measure a device's floating-point operations per second, on a typical matrix product."""
    rows = 1024 if device == CPU else 8192
    left = torch.ones(rows, 256, dtype=getattr(torch, precision), device=device)
    right = left.new_ones(256, 256)
    fastest = math.inf
    for _ in range(30):
        started = time.perf_counter()
        (left @ right)[0, 0].item()  # Reading a value waits for a GPU to finish.
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * rows * 256 * 256 / fastest


def size_defaults(
    recipe: Recipe,
    seconds: DurationsLike,
    seconds_left: float | None,
    hardware: Hardware = _SINGLE_CPU,
    outputs: int = 0,
) -> RawConfig:
    """Propose the model's size, the batch, the optimiser, the regularisation and the run's length.

    `seconds` has each training utterance's duration, `seconds_left` is what remains of a budget of
    minutes, and `outputs` is the total size of the heads' vocabularies.
    """
    total, batch, encoder = float(np.sum(seconds)), recipe.batch, recipe.model.encoder
    batch_seconds, proposal = _batch_defaults(recipe, total, float(np.median(seconds)), hardware)
    # These, and `fixed_audio`, are seconds of audio.
    per_update = batch_seconds * recipe.accumulate
    per_epoch = batch.epoch_size * batch_seconds if batch.epoch_size else total
    fixed_audio, proposal["budget"] = _budget_defaults(recipe, total, per_update, per_epoch)
    flops = 0.0
    if seconds_left is not None:
        flops = seconds_left * encoder.flops_utilization(hardware.device) * hardware.peak_flops()
        if recipe.precision == "bfloat16":
            flops *= encoder.mixed_precision_speedup(hardware.device)

    def audio_trained_on(size: _ModelSize) -> float:
        """Return the seconds of audio, counting repeats, that the budget allows at this size."""
        params = encoder.estimate_parameters(size.width, size.layers) + outputs * size.width
        return fixed_audio + flops / (_FLOPS_PER_PARAMETER_SECOND * params)

    size = _MODEL_SIZES[0]
    for larger in _MODEL_SIZES[1:]:
        params = encoder.estimate_parameters(larger.width, larger.layers)
        is_affordable = audio_trained_on(larger) >= _AUDIO_SECONDS_PER_PARAMETER * params
        if is_affordable and total >= 3600 * larger.min_hours:
            size = larger
    if encoder.layers:
        size = replace(size, **encoder.model_dump(include={"width", "layers"}, exclude_unset=True))

    # Long recordings are decoded in pieces about as long as the longer training utterances.
    piece_seconds = float(np.clip(np.percentile(seconds, 95), 0.5, DecodeSettings().piece_seconds))
    proposal["model"] = {"decode": {"piece_seconds": round(piece_seconds, 1)}}
    passes = max(audio_trained_on(size) / total, 1)
    proposal = merge_configs(proposal, _model_defaults(recipe, size, passes))
    clock = Clock(1, audio_trained_on(size) / per_update, per_epoch / per_update)
    # CTC starts by emitting only blanks. In a very short run, rewarding that would hold it back.
    ramp = _log_ramp(clock.total, _MIN_UPDATES, 2 * _MIN_UPDATES)
    probability = round(NonSpeech.DEFAULT_PROBABILITY * ramp, 3)
    proposal["augment"]["non_speech"] = {"probability": probability}

    has_lr = "lr" in recipe.optimizer.model_fields_set
    proposal["schedule"] = recipe.schedule.propose_defaults(size.width, clock, has_lr)
    if not has_lr:
        proposal["optimizer"] = recipe.optimizer.propose_defaults(size.width, clock.total)
    return proposal


def _batch_defaults(
    recipe: Recipe, total: float, median: float, hardware: Hardware
) -> tuple[float, RawConfig]:
    """Return the seconds of audio in a batch, and a proposal of that if the recipe has no limit."""
    batch = recipe.batch
    if batch.per_group:
        return min(batch.per_group * min(batch.groups or 4, 10) * median, total), {}
    if batch.seconds or batch.utterances:
        return min(batch.batch_size_for(median) * median, total), {}
    # About 30 s for utterances of 2.5 s, and 55 s for those of 14 s, but at least three of them.
    seconds = hardware.batch_seconds(min(max(22 * median**0.35, 3 * median), total / 2), total)
    return seconds, {"batch": {"seconds": float(math.ceil(seconds))}}


def _budget_defaults(
    recipe: Recipe, total: float, per_update: float, per_epoch: float
) -> tuple[float, RawConfig]:
    """Return the seconds of audio in the run's updates or epochs, and a budget if it needs one.

    The default is 150 epochs for a few minutes of audio, falling to 10 for hundreds of hours.
    """
    budget = recipe.budget
    if budget.updates or budget.epochs or budget.minutes:
        return (budget.updates or 0) * per_update + (budget.epochs or 0) * per_epoch, {}
    audio_in_updates = sum(stage.updates or 0 for stage in recipe.stages) * per_update
    epochs = sum(stage.epochs or 0 for stage in recipe.stages)
    if not any(recipe.stage_shares):  # Every stage has a fixed length.
        return audio_in_updates + epochs * per_epoch, {}
    epochs += min(max(90 * (total / 3600) ** -0.4, 10), 150) * total / per_epoch
    epochs = math.ceil(max(epochs, _MIN_UPDATES * per_update / per_epoch))
    epochs += math.ceil(audio_in_updates / per_epoch)
    return epochs * per_epoch, {"epochs": epochs}


def _model_defaults(recipe: Recipe, size: _ModelSize, passes: float) -> RawConfig:
    """Propose the encoder, the decoders and the augmentation, for this many passes over the data.

    Dropout and augmentation grow with the passes, since in a short run they only slow learning.
    """
    may_stream = not recipe.model.frontend.validate_streaming()
    encoder = recipe.model.encoder.size_defaults(size.width, size.layers, may_stream) | {
        "heads": 4 if size.width >= 192 and size.width % 8 == 0 else 2,
        "dropout": round(0.1 * _log_ramp(passes, 40, 400), 3),
    }
    model: RawConfig = {"encoder": encoder}
    decoder: RawConfig = {"width": size.width + 48}
    if not recipe.model.encoder.layers:  # A language model is all decoder.
        model = {}
        decoder = {"width": 2 * size.width, "dropout": round(0.3 * _log_ramp(passes, 2, 30), 2)}
    model["heads"] = {name: {"decoder": decoder} for name in recipe.model.heads}
    strength = _log_ramp(passes, 12, 100)
    speed = {"drift": round(0.25 * strength**0.5, 2), "warp": round(0.025 * strength**0.5, 3)}
    augment = {"speed": speed, "colour": {"probability": strength}}
    augment["specaugment"] = {"probability": _log_ramp(passes, 12, 50)}
    return {"model": model, "augment": augment}


def _log_ramp(value: float, start: float, end: float) -> float:
    """Return 0 up to `start` and 1 from `end`, and rise on a logarithmic scale between them."""
    return round(min(max(math.log(max(value, start) / start) / math.log(end / start), 0.0), 1.0), 2)


def finetuning_defaults(
    recipe: Recipe,
    seconds: DurationsLike,
    seconds_left: float | None,
    hardware: Hardware,
    readings: float = 1.0,
) -> RawConfig:
    """Propose the settings for fine-tuning a pretrained encoder, following that encoder's advice.

    `readings` is how often the data has each sentence, on average, and the other arguments are as
    for `size_defaults`. The proposal is empty for any other run.
    """
    if not (recipe.init and recipe.model.encoder.is_pretrained):
        return {}
    precision: Precision = "bfloat16" if cpu_has("avx512_bf16", "amx_bf16") else "float32"
    precision = recipe.precision if "precision" in recipe.model_fields_set else precision
    total = float(np.sum(seconds))
    flops = None if seconds_left is None else seconds_left * hardware.peak_flops(precision)
    advice = recipe.model.encoder.finetuning_advice(total, flops)
    proposal: RawConfig = {
        "precision": precision,
        "init": {},
        "schedule": {"warmup": "5%"},
        "validation": {"every": "20%", "train_sample": 10},
        "augment": {
            "speed": {"tempo": 0.15, "drift": 0.0, "warp": 0.0},
            "colour": {"probability": 0.0},
            "specaugment": {"probability": 1.0},
        },
        "model": {
            "encoder": advice.encoder_defaults,
            "heads": {name: {"decoder": {"width": 192}} for name in recipe.model.heads},
        },
    }
    batch = hardware.batch_seconds(max(advice.batch_seconds, 3 * float(np.median(seconds))), total)
    if not (recipe.batch.seconds or recipe.batch.utterances):
        proposal["batch"] = {"seconds": float(math.ceil(min(batch, total / 2)))}
    train_layers = recipe.init.train_layers
    if train_layers is None and (advice.has_adapters or "freeze" not in recipe.model_fields_set):
        train_layers = proposal["init"]["train_layers"] = advice.train_layers
    epochs = max(40 if train_layers == 0 else 10, math.ceil(_MIN_FINETUNE_UPDATES * batch / total))
    if train_layers == 0 and recipe.model.encoder.has_new_layers:
        epochs = _new_layer_epochs(recipe, total, batch, readings)
        proposal["model"]["encoder"] = advice.encoder_defaults | advice.frozen_defaults
        if recipe.budget.minutes:  # More epochs would not lower the error.
            proposal["budget"] = {"max_epochs": 2 * epochs}
        proposal["augment"]["speed"]["tempo"] = 0.2
        if not (recipe.budget.updates or recipe.budget.epochs):  # Those may be very few.
            proposal["augment"]["non_speech"] = {"probability": NonSpeech.DEFAULT_PROBABILITY / 2}
        if hardware.device == CPU:
            proposal["precision"] = "float32"  # The frozen layers would be rounded too.
    if not any(recipe.budget.dump().values()) and all(recipe.stage_shares):
        proposal["budget"] = {"epochs": epochs}
    if "lr" not in recipe.optimizer.model_fields_set:
        proposal["optimizer"] = recipe.optimizer.finetuning_defaults(advice.new_lr)
        # An optimiser that proposes no learning rate trains every layer at its own default.
        if proposal["optimizer"] and train_layers != 0:
            proposal["init"]["lr"] = advice.pretrained_lr
    return proposal


def _new_layer_epochs(recipe: Recipe, total: float, batch_seconds: float, readings: float) -> int:
    """Return the epochs for new layers over a frozen encoder: 20 for an hour of audio, and fewer
    for more. Self-training has to train the model that labels as well.

    Each reading of a sentence counts as a pass over it, since further passes mostly make the
    layers overfit those sentences.
    """
    epochs = 20 * (total / readings / 3600) ** -0.3 / readings
    epochs = max(epochs, _MIN_UPDATES * batch_seconds / total)
    return math.ceil(epochs * (1.5 if recipe.self_training_sources else 1))
