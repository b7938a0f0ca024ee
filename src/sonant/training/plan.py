"""Defaults that follow from the data, the hardware and the budget.

Each function proposes settings, and `fill` takes only those that the recipe left out.
docs/performance.md gives the reasons for the numbers.
"""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from sonant.audio.reading import Audio, Sentence, read_signal
from sonant.audio.sources import AudioError, Text
from sonant.corpus.batching import Lengths
from sonant.corpus.durations import estimate_hours
from sonant.corpus.splits import sample
from sonant.corpus.utterance import Utterance
from sonant.devices import CPU
from sonant.model.encoders.pretrained import PretrainedSettings
from sonant.model.encoders.recurrent import RecurrentSettings
from sonant.model.frontends.text import TextSettings
from sonant.model.heads.attention import AttentionHeadSettings
from sonant.model.model import DecodeSettings
from sonant.schedules import Clock
from sonant.search.sequences import MAX_RATE
from sonant.settings import Document, SettingError, Settings, merge
from sonant.text.policy import usual_case
from sonant.training.precision import Precision, quickest_on_gpu
from sonant.training.recipe import Recipe


@dataclass(frozen=True)
class _Size:
    width: int
    layers: int
    min_hours: float
    """With less data than this, it would only overfit sooner."""

    @property
    def parameters(self) -> float:
        """Of the lean encoder."""
        return 8 * self.layers * self.width**2


_SIZES = (
    _Size(80, 6, 0),
    _Size(128, 6, 1),
    _Size(160, 8, 3),
    _Size(192, 10, 10),
    _Size(256, 12, 30),
    _Size(384, 16, 200),
)
_AUDIO_SECONDS_PER_PARAMETER = 0.15  # A model is worth its size only if it hears this much.
_FLOPS_PER_PARAMETER_SECOND = 6 * 30  # Forward and backward, at about 30 frames a second.
_SHARE_OF_PEAK = 0.25  # Of the matrix-multiply rate, which a whole training step reaches.
_MIN_UPDATES = 500
_RATE_TO_SPARE = 2  # Times the most text for its source that training has, but for outliers.
_LONG_TEXT = 60  # Characters. Past this, an LSTM decoder's steps take most of the training time.
_VALIDATED_A_MINUTE = 500  # Characters of validation data, for each minute of the budget.
_STRIDES = (3, 2)
_MOST_CACHED, _MOST_HOURS_CACHED = 100_000, 100.0
_GPU_BATCH_SECONDS, _LEAST_BATCHES = 300.0, 30  # Batches grow with the hardware, within an epoch.


def fill(recipe: Recipe, proposal: Document) -> Recipe:
    return recipe.changed(_left_open(recipe, proposal))


def _left_open(section: Settings | Mapping[str, Any], proposal: Document) -> Document:
    """The part of `proposal` that names settings which exist and were not given."""
    accepted: Document = {}
    for key, value in proposal.items():
        if isinstance(section, Settings) and key in type(section).model_fields:
            child, is_given = getattr(section, key), key in section.model_fields_set
        elif isinstance(section, Mapping) and key in section:
            child, is_given = section[key], True
        else:
            continue
        if isinstance(value, dict) and value.get("kind", None) not in (
            None,
            getattr(child, "kind", None),
        ):
            accepted |= {} if is_given else {key: value}
        elif isinstance(value, dict):
            if changes := _left_open(child, value):
                accepted[key] = changes | ({"kind": child.kind} if hasattr(child, "kind") else {})
        elif not is_given:
            accepted[key] = value
    return accepted


def from_listing(recipe: Recipe, utterances: Sequence[Utterance]) -> Document:
    """What has to be settled before any features are made."""
    signals = []
    for utterance in sample(utterances, 30):
        with suppress(AudioError):  # It will be reported when the data is loaded.
            signals.append(read_signal(replace(utterance.audio, duration=0.01)))
    rates = [signal.rate for signal in signals if isinstance(signal, Audio)]
    frontend: Document = {"sample_rate": 8000 if rates and np.median(rates) <= 8000 else 16_000}
    frontend["filters"] = 0 if recipe.model.encoder.reads_samples else 40
    if any(isinstance(signal, Sentence) for signal in signals):
        frontend = {"kind": "text"}
    elif len(rates) < len(signals) / 2:
        bins = next(one.samples.shape[1] for one in signals if not isinstance(one, Audio))
        frontend = {"kind": "stored", "bins": bins}
    texts = [utterance.text for utterance in utterances if utterance.text]
    proposal: Document = {
        "model": {
            "frontend": frontend,
            "text": {"case": usual_case(texts)},
        },
    }
    if recipe.group_by:
        heads = recipe.model.heads.items()
        proposal["model"]["heads"] = {
            name: {"label": recipe.group_by} for name, one in heads if one.learns_groups
        }
    if minutes := recipe.budget.minutes:
        proposal["validation"] = {"max_utterances": max(200, round(50 * minutes))}
    return merge(proposal, _for_decoders(recipe, float(np.median([1, *map(len, texts)]))))


def from_hardware(recipe: Recipe, device: torch.device) -> Document:
    """cuDNN's recurrent layers may take float16 whatever is asked, and so need its loss scale."""
    is_recurrent = isinstance(recipe.model.encoder, RecurrentSettings)
    own: Document = {"threads": torch.get_num_threads()}
    if device.type == "cuda":
        own["precision"] = "float16" if is_recurrent else quickest_on_gpu()
    return own


def from_size(recipe: Recipe, listed: Mapping[str, Sequence[Utterance]]) -> Document:
    """Which data is too much to decode beforehand."""
    large = [
        name
        for name, own in listed.items()
        if len(own) > _MOST_CACHED
        or (
            len(own) * recipe.data[name].max_seconds > 3600 * _MOST_HOURS_CACHED
            and estimate_hours(own) > _MOST_HOURS_CACHED
        )
    ]
    is_text = isinstance(recipe.model.frontend, TextSettings)
    unbounded = [name for name in large if not (is_text or recipe.data[name].max_utterances)]
    return {"data": {name: {"stream": True} for name in unbounded}}


def _for_decoders(recipe: Recipe, characters: float) -> Document:
    """For attention, whose cost grows with the product of a typical utterance's text and audio."""
    heads = recipe.model.heads
    if not (own := [name for name in heads if isinstance(heads[name], AttentionHeadSettings)]):
        return {}
    validation: Document = {"metric": "accuracy"} if recipe.model.main_head in own else {}
    if minutes := recipe.budget.minutes:
        count = int(np.clip(_VALIDATED_A_MINUTE * minutes / characters, 20, max(200, 50 * minutes)))
        validation |= {"max_utterances": count, "train_sample": min(count // 2, 50)}
    parallel = [name for name in own if characters > _LONG_TEXT and not heads[name].follows()]
    decoders = {name: {"decoder": {"kind": "transformer"}} for name in parallel}
    return {"validation": validation, "model": {"heads": decoders}}


def from_stages(recipe: Recipe, trained_before: Collection[str]) -> Document:
    """A head that the encoder has moved on from stays out of the search."""
    heads = recipe.model.text_heads
    fresh = [name for name in recipe.fresh_heads(trained_before) if name in heads]
    return {"model": {"decode": {"partners": fresh}}} if fresh != heads else {}


def for_text(recipe: Recipe, utterances: Sequence[Utterance]) -> Recipe:
    """If the input is text: its symbols, a frame for each, room to answer, and no augmentation."""
    if not isinstance(frontend := recipe.model.frontend, TextSettings):
        return recipe
    pairs = [
        (one.audio.source.content, one.text or "")
        for one in utterances
        if isinstance(one.audio.source, Text)
    ]
    rates = [len(text) / max(len(frontend.split(source)), 1) for source, text in pairs]
    rate = _RATE_TO_SPARE * np.percentile([1, *rates], 99) / frontend.symbol_seconds
    model = {
        "frontend": {"symbols": frontend.commonest(source for source, _ in pairs)},
        "encoder": {"stride": 1, "front": "linear"},
        "heads": {
            name: {"max_rate": min(math.ceil(rate), MAX_RATE)} for name in recipe.model.heads
        },
    }
    recipe = fill(recipe, {"model": model}).changed({"augment": None})
    if any(task.augment for tasks in recipe.tasks for task in tasks.values()):
        raise SettingError(("stages",), "a task augments its input, which is text. Leave that out.")
    return recipe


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
    recipe: Recipe, seconds: Lengths, seconds_left: float | None, hardware: Hardware = ONE_CPU
) -> Document:
    """Size, batch, rate, regularisation and length, given each training utterance's duration."""
    total, budget, batch = float(np.sum(seconds)), recipe.budget, recipe.batch
    hours, typical = total / 3600, float(np.median(seconds))
    proposal: Document = {}

    batch_seconds = min(max(22 * typical**0.35, 3 * typical), total / 2)
    batch_seconds = hardware.batch_seconds(batch_seconds, total)
    if batch.per_group:
        batch_seconds = min(batch.per_group * min(batch.groups or 4, 10) * typical, total)
    elif batch.seconds or batch.utterances:
        batch_seconds = min(batch.fit(typical) * typical, total)
    else:
        proposal["batch"] = {"seconds": float(math.ceil(batch_seconds))}
    per_update = batch_seconds * recipe.accumulate
    per_epoch = batch.epoch_size * batch_seconds if batch.epoch_size else total

    updates, epochs = budget.updates or 0, budget.epochs or 0.0
    if not (updates or epochs or budget.minutes):
        updates = sum(stage.updates or 0 for stage in recipe.stages)
        epochs = sum(stage.epochs or 0 for stage in recipe.stages)
        if any(recipe.shares):
            epochs += min(max(90 * hours**-0.4, 10), 150) * total / per_epoch
            epochs = math.ceil(max(epochs, _MIN_UPDATES * per_update / per_epoch))
            epochs, updates = epochs + math.ceil(updates * per_update / per_epoch), 0
            proposal["budget"] = {"epochs": epochs}
    flops = seconds_left * _SHARE_OF_PEAK * hardware.rate() if seconds_left is not None else 0.0

    def heard(size: _Size) -> float:
        """The seconds of audio that a model of this size would be trained on."""
        in_time = flops / (_FLOPS_PER_PARAMETER_SECOND * size.parameters)
        return in_time + updates * per_update + epochs * per_epoch

    size = _SIZES[0]
    for larger in _SIZES[1:]:
        is_fed = heard(larger) >= _AUDIO_SECONDS_PER_PARAMETER * larger.parameters
        size = larger if is_fed and hours >= larger.min_hours else size
    encoder = recipe.model.encoder
    given = {key: getattr(encoder, key) for key in {"width", "layers"} & encoder.model_fields_set}
    size = replace(size, **given) if encoder.layers else size

    # Until the data has been seen several times over, regularisation only slows learning.
    passes = max(heard(size) / total, 1)
    proposal["augment"] = {"specaugment": {"probability": _ramp(passes, 4, 60)}}
    proposal["model"] = {
        "encoder": {
            "width": size.width,
            "layers": size.layers,
            "heads": 4 if size.width >= 192 and size.width % 8 == 0 else 2,
            "dropout": round(0.1 * _ramp(passes, 60, 600), 3),
        }
    }
    proposal["model"]["heads"] = {
        name: {"decoder": {"width": size.width + 48}} for name in recipe.model.heads
    }
    if not encoder.layers:  # A language model is all decoder.
        decoder = {"width": 2 * size.width, "dropout": round(0.3 * _ramp(passes, 2, 30), 2)}
        proposal["model"] = {"heads": {name: {"decoder": decoder} for name in recipe.model.heads}}
    longish = float(np.clip(np.percentile(seconds, 95), 0.5, DecodeSettings().piece_seconds))
    proposal["model"]["decode"] = {"piece_seconds": round(longish, 1)}
    if "attention_every" in type(encoder).model_fields and size.width < 192:
        proposal["model"]["encoder"]["attention_every"] = 0
    proposal["schedule"] = {"warmup": int(min(heard(size) / per_update / 10, 0.6 * size.width))}
    if recipe.optimizer.kind == "muon":
        proposal["optimizer"] = {"lr": round(0.015 * (96 / max(size.width, 80)) ** 0.5, 4)}
    if recipe.schedule.kind == "noam":
        proposal["schedule"]["width"] = size.width
        if "lr" not in recipe.optimizer.model_fields_set:  # Then it peaks at the usual rate.
            warmup = proposal["schedule"]["warmup"]
            if "warmup" in recipe.schedule.model_fields_set:
                warmup = Clock(1, heard(size) / per_update, per_epoch / per_update).updates_in(
                    recipe.schedule.warmup
                )
            proposal["schedule"]["value"] = round(math.sqrt(size.width * max(warmup, 1)), 1)
    return proposal


def _ramp(value: float, start: float, end: float) -> float:
    """From 0 at `start` to 1 at `end`, on a logarithmic scale."""
    return round(min(max(math.log(value / start) / math.log(end / start), 0.0), 1.0), 2)


def from_speaking_rate(recipe: Recipe, widest_strides: Sequence[float]) -> Document:
    """The cheapest stride in which nearly all the transcripts fit."""
    if isinstance(recipe.model.encoder, PretrainedSettings):
        return {}
    strides, shifts = np.array(widest_strides), recipe.model.shifts
    # What does not fit even the narrowest is a wrong transcript, and should not decide.
    strides = strides[strides >= _STRIDES[-1]] if np.median([0, *strides]) >= 3 else strides
    limit = np.percentile(strides, 0.5) if len(strides) else 0
    stride = next((stride for stride in _STRIDES if stride <= limit), 1 if len(strides) else 2)
    return {"model": {"encoder": {"stride": stride * shifts}}}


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
