"""Defaults for a run that starts from a pretrained encoder. They come before those of `sizing`."""

import math

import numpy as np

from sonant.corpus.batching import Lengths
from sonant.kernels.products import cpu_has
from sonant.model.encoders.pretrained import PretrainedSettings
from sonant.settings import Document
from sonant.training.precision import Precision
from sonant.training.recipe import Recipe
from sonant.training.sizing import Hardware

_FLOPS_PER_PARAMETER_SECOND = 2 * 50  # Forward, at 50 frames a second. Training takes three times.
_FRONT_LAYERS = {"wav2vec2": 54e6, "whisper": 3e6}  # What lies below, as so many parameters.
_SHARE_OF_PEAK = 0.6
_EPOCHS = 1  # One pass with many layers learning does more than several with a few.
_LEAST_SHARE = 1 / 3  # Of the layers. The top one alone only grows less sure, and so worse.
_MOST_TRAINED = 100e6  # Parameters. With their gradients and moments, these take 1.6 GB.
_MIN_UPDATES = 300
_BATCH_SECONDS, _BRIEF_BATCH_SECONDS, _BRIEF_UPDATES = 24.0, 12.0, 600


def proposal(
    recipe: Recipe, seconds: Lengths, seconds_left: float | None, hardware: Hardware
) -> Document:
    """Given each training utterance's duration."""
    encoder, init = recipe.model.encoder, recipe.init
    if not (init and isinstance(encoder, PretrainedSettings)):
        return {}
    precision: Precision = "bfloat16" if cpu_has("avx512_bf16", "amx_bf16") else "float32"
    precision = recipe.precision if "precision" in recipe.model_fields_set else precision
    proposed: Document = {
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
    total, usual = float(np.sum(seconds)), _BATCH_SECONDS
    peak = None if seconds_left is None else seconds_left * hardware.rate(precision)
    cost = 3 * _FLOPS_PER_PARAMETER_SECOND * encoder.layers * encoder.layer_parameters
    if peak and not encoder.top and _SHARE_OF_PEAK * peak / cost < _BRIEF_UPDATES * usual:
        usual = _BRIEF_BATCH_SECONDS
    batch = hardware.batch_seconds(max(usual, 3 * float(np.median(seconds))), total)
    if not (recipe.batch.seconds or recipe.batch.utterances):
        proposed["batch"] = {"seconds": float(math.ceil(min(batch, total / 2)))}
    count = init.train_layers
    if count is None and (encoder.adapter_rank or "freeze" not in recipe.model_fields_set):
        count = _affordable(encoder, total, peak)
        proposed["init"] = {"train_layers": count}
    if not any(recipe.budget.dump().values()) and all(recipe.shares):
        epochs = 10 if count != 0 else 40
        proposed["budget"] = {"epochs": max(epochs, math.ceil(_MIN_UPDATES * batch / total))}
    if recipe.optimizer.kind == "muon" and "lr" not in recipe.optimizer.model_fields_set:
        proposed["optimizer"] = {"lr": 0.005 if encoder.top else 0.003}
        if count != 0:
            proposed.setdefault("init", {})["lr"] = 1e-3 if encoder.adapter_rank else 1e-4
    return proposed


def _affordable(encoder: PretrainedSettings, audio_seconds: float, peak_flops: float | None) -> int:
    """How many of the top layers to train. Under a new encoder, only adapters are worth it."""
    if encoder.top and not encoder.adapter_rank:
        return 0
    most = encoder.layers if encoder.adapter_rank else _MOST_TRAINED // encoder.layer_parameters
    if peak_flops is not None:
        flops = _SHARE_OF_PEAK * peak_flops
        spare = flops / audio_seconds / _FLOPS_PER_PARAMETER_SECOND - _FRONT_LAYERS[encoder.kind]
        paid_for = (spare / encoder.layer_parameters - encoder.layers) // (3 * _EPOCHS - 1)
        most = min(most, max(paid_for, math.ceil(_LEAST_SHARE * encoder.layers)))
    return int(min(most, encoder.layers))
