"""Defaults that follow from how much audio there is, and how much of it the budget can pay for.

docs/performance.md gives the reasons for the numbers.
"""

import math
import time
from dataclasses import dataclass, replace

import numpy as np
import torch

from sonant.audio.non_speech import NonSpeech
from sonant.corpus.batching import Lengths
from sonant.devices import CPU
from sonant.model.encoders.stack import StackSettings
from sonant.model.model import DecodeSettings
from sonant.schedules import Clock
from sonant.settings import Document, merge
from sonant.training.precision import Precision
from sonant.training.recipe import Recipe


@dataclass(frozen=True)
class _Size:
    width: int
    layers: int
    min_hours: float
    """With less data than this, it would only overfit sooner."""


_SIZES = (
    _Size(80, 6, 0),
    _Size(128, 6, 2),
    _Size(160, 8, 4),
    _Size(192, 10, 10),
    _Size(256, 12, 30),
    _Size(384, 16, 200),
)
_AUDIO_SECONDS_PER_PARAMETER = 0.3  # A model is worth its size only if it hears this much.
_FLOPS_PER_PARAMETER_SECOND = 6 * 30  # Forward and backward, at about 30 frames a second.
# Of PyTorch's matrix-multiply rate, what a whole training step reaches.
_COMPILED_SHARE, _PLAIN_SHARE = 0.55, 0.25
_MIN_UPDATES = 500
_GPU_BATCH_SECONDS, _LEAST_BATCHES = 300.0, 30  # Batches grow with the hardware, within an epoch.


@dataclass(frozen=True)
class Hardware:
    device: torch.device = CPU
    workers: int = 1

    def batch_seconds(self, usual: float, total: float) -> float:
        """For the whole team."""
        each = usual if self.device == CPU else max(usual, _GPU_BATCH_SECONDS)
        return max(min(each * self.workers, total / _LEAST_BATCHES), usual)

    def rate(self, precision: Precision = "float32") -> float:
        return self.workers * matrix_rate(precision, self.device)


ONE_CPU = Hardware()


def from_amount(
    recipe: Recipe,
    seconds: Lengths,
    seconds_left: float | None,
    hardware: Hardware = ONE_CPU,
    outputs: int = 0,
) -> Document:
    """Size, batch, rate, regularisation and length, given each training utterance's duration
    and the units of all the heads."""
    total, batch, encoder = float(np.sum(seconds)), recipe.batch, recipe.model.encoder
    batch_seconds, proposal = _batch(recipe, total, float(np.median(seconds)), hardware)
    per_update = batch_seconds * recipe.accumulate
    per_epoch = batch.epoch_size * batch_seconds if batch.epoch_size else total
    counted, proposal["budget"] = _length(recipe, total, per_update, per_epoch)
    is_compiled = isinstance(encoder, StackSettings) and hardware.device == CPU
    share = _COMPILED_SHARE if is_compiled else _PLAIN_SHARE
    flops = seconds_left * share * hardware.rate() if seconds_left is not None else 0.0

    def heard(size: _Size) -> float:
        """The seconds of audio that a model of this size would be trained on."""
        parameters = _parameters(recipe, size) + outputs * size.width
        return counted + flops / (_FLOPS_PER_PARAMETER_SECOND * parameters)

    size = _SIZES[0]
    for larger in _SIZES[1:]:
        is_fed = heard(larger) >= _AUDIO_SECONDS_PER_PARAMETER * _parameters(recipe, larger)
        size = larger if is_fed and total >= 3600 * larger.min_hours else size
    given = {key: getattr(encoder, key) for key in {"width", "layers"} & encoder.model_fields_set}
    size = replace(size, **given) if encoder.layers else size

    longish = float(np.clip(np.percentile(seconds, 95), 0.5, DecodeSettings().piece_seconds))
    proposal["model"] = {"decode": {"piece_seconds": round(longish, 1)}}
    proposal = merge(proposal, _model(recipe, size, passes=max(heard(size) / total, 1)))
    clock = Clock(1, heard(size) / per_update, per_epoch / per_update)
    proposal["augment"]["non_speech"] = {"probability": _non_speech_probability(clock.total)}
    return proposal | _optimization(recipe, size.width, clock)


def _batch(
    recipe: Recipe, total: float, typical: float, hardware: Hardware
) -> tuple[float, Document]:
    """Its seconds, and a proposal of them if the recipe has no limit."""
    batch = recipe.batch
    if batch.per_group:
        return min(batch.per_group * min(batch.groups or 4, 10) * typical, total), {}
    if batch.seconds or batch.utterances:
        return min(batch.fit(typical) * typical, total), {}
    seconds = hardware.batch_seconds(min(max(22 * typical**0.35, 3 * typical), total / 2), total)
    return seconds, {"batch": {"seconds": float(math.ceil(seconds))}}


def _length(
    recipe: Recipe, total: float, per_update: float, per_epoch: float
) -> tuple[float, Document]:
    """The seconds of audio in the updates or epochs, and a budget if the recipe needs one."""
    budget = recipe.budget
    if budget.updates or budget.epochs or budget.minutes:
        return (budget.updates or 0) * per_update + (budget.epochs or 0) * per_epoch, {}
    by_updates = sum(stage.updates or 0 for stage in recipe.stages) * per_update
    epochs = sum(stage.epochs or 0 for stage in recipe.stages)
    if not any(recipe.shares):
        return by_updates + epochs * per_epoch, {}
    epochs += min(max(90 * (total / 3600) ** -0.4, 10), 150) * total / per_epoch
    epochs = math.ceil(max(epochs, _MIN_UPDATES * per_update / per_epoch))
    epochs += math.ceil(by_updates / per_epoch)
    return epochs * per_epoch, {"epochs": epochs}


def _parameters(recipe: Recipe, size: _Size) -> float:
    """An encoder that is not made of branches is taken to have as many as the lean one."""
    squares = 8.0
    if isinstance(encoder := recipe.model.encoder, StackSettings):
        with torch.device("meta"):
            layer = encoder.model_copy(update={"width": size.width}).layer(1)
        squares = sum(one.numel() for one in layer.parameters()) / size.width**2
    return squares * size.layers * size.width**2


def _model(recipe: Recipe, size: _Size, passes: float) -> Document:
    """Until the data has been seen many times over, regularisation only slows learning."""
    encoder: Document = {
        "width": size.width,
        "layers": size.layers,
        "heads": 4 if size.width >= 192 and size.width % 8 == 0 else 2,
        "dropout": round(0.1 * _ramp(passes, 40, 400), 3),
    }
    model: Document = {"encoder": encoder}
    decoder: Document = {"width": size.width + 48}
    if size.width < 192:
        encoder["attention_every"] = 0
    if not recipe.model.encoder.layers:  # A language model is all decoder.
        model = {}
        decoder = {"width": 2 * size.width, "dropout": round(0.3 * _ramp(passes, 2, 30), 2)}
    model["heads"] = {name: {"decoder": decoder} for name in recipe.model.heads}
    masks, rest = _ramp(passes, 12, 50), _ramp(passes, 12, 100)
    augment = {
        "speed": {"drift": round(0.25 * rest**0.5, 2), "warp": round(0.025 * rest**0.5, 3)},
        "colour": {"probability": rest},
        "specaugment": {"probability": masks},
    }
    return {"model": model, "augment": augment}


def _non_speech_probability(updates: float) -> float:
    """CTC begins by writing nothing at all, and in a very short run, examples that reward this
    would only hold it back."""
    return round(NonSpeech.USUAL_PROBABILITY * _ramp(updates, _MIN_UPDATES, 2 * _MIN_UPDATES), 3)


def _optimization(recipe: Recipe, width: int, clock: Clock) -> Document:
    warmup: float = int(min(clock.total / 10, 0.6 * width))
    proposal: Document = {"schedule": {"warmup": warmup}}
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
                warmup = clock.updates_in(recipe.schedule.warmup)
            proposal["schedule"]["value"] = round(math.sqrt(width * max(warmup, 1)), 1)
    return proposal


def _ramp(value: float, start: float, end: float) -> float:
    """From 0 at `start` to 1 at `end`, on a logarithmic scale."""
    return round(min(max(math.log(max(value, start) / start) / math.log(end / start), 0.0), 1.0), 2)


def matrix_rate(precision: Precision, device: torch.device) -> float:
    """This machine's floating-point operations per second, on a product of a typical size."""
    rows, kind = 1024 if device == CPU else 8192, getattr(torch, precision)
    left, right = (torch.ones(n, 256, dtype=kind, device=device) for n in (rows, 256))
    fastest = math.inf
    for _ in range(30):
        started = time.perf_counter()
        (left @ right)[0, 0].item()  # That waits for a GPU.
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * rows * 256 * 256 / fastest
