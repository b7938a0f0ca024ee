"""Caching the outputs of a pretrained encoder's frozen layers, so that they run only once."""

import copy
import threading
from collections.abc import Callable
from dataclasses import replace

import torch

from sonant.audio.features import Features
from sonant.corpus.batch import Example
from sonant.corpus.hashing import AudioHasher
from sonant.model.model import Model, match_parameters
from sonant.model.taps import Frames
from sonant.training.config.schema import Recipe
from sonant.training.data.datasets import FeatureCache
from sonant.training.data.output_store import OutputStore
from sonant.training.optim.optimizers import autocast
from sonant.utils.devices import to_device

_PROBE_SECONDS = 0.5


def layers_to_cache(recipe: Recipe, model: Model) -> tuple[int, ...]:
    """Return the layers whose outputs can be cached, in ascending order, where 0 is the frontend.

    The last is the highest layer up to which every task freezes everything. Any others are lower
    layers that a head or the encoder's layer mix reads.
    """
    tasks, heads = recipe.all_tasks, recipe.model.heads.values()
    is_streamed = any(source.stream for source in recipe.data.values())
    needs_features = not all(item.accepts_cached_layers for item in recipe.objectives.values())
    needs_audio = recipe.sound_effects or needs_features or recipe.model.shifts > 1
    if is_streamed or needs_audio or any(head.needs_masks for head in heads):
        return ()
    names = dict(model.named_parameters()).keys()
    frozen = set.intersection(*(match_parameters(names, task.freeze, "freeze") for task in tasks))
    trainable = names - frozen
    if any(name.startswith("frontend.") for name in trainable):
        return ()
    tapped = {model.tap_layers[head.tap] for head in heads}
    if any(task.mask for task in tasks):  # Masking is applied to the frontend's output.
        tapped.add(0)
    layers = model.encoder.cacheable_layers(trainable, tapped)
    # The output of a frontend without parameters is just the features, which are cached anyway.
    return () if layers == (0,) and not list(model.frontend.parameters()) else layers


def make_frozen_cacher(
    recipe: Recipe, model: Model, cache: FeatureCache, hasher: AudioHasher | None = None
) -> Callable[[Example], Example] | None:
    """Return a function that replaces an example's features by the frozen layers' outputs.

    The outputs are computed when they are first fetched, which may be in the middle of training.
    Given a `hasher`, they are also shared with other runs through the disk cache. Return `None` if
    no layer can be cached.
    """
    layers = layers_to_cache(recipe, model)
    if not layers:
        return None
    # These copies share the model's tensors, but stay in evaluation mode while it trains.
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    frontend = copy.deepcopy(model.frontend, shared).eval()
    encoder = copy.deepcopy(model.encoder, shared).eval()

    @torch.no_grad()
    def run_frozen_layers(features: Features) -> Features:  # (T, F) -> (T', len(layers) * D)
        with autocast(recipe.precision, model.device):
            inputs = Frames.from_single(to_device(torch.from_numpy(features), model.device))
            outputs = encoder.forward_until({0: frontend(inputs)}, layers[-1])
        stacked = torch.cat([outputs[layer].values[0] for layer in layers], dim=1)
        return stacked.float().numpy(force=True)

    store = None
    if hasher and recipe.disk_cache_megabytes and layers[-1]:
        name, max_bytes = (recipe.model.encoder.kind, layers[-1]), recipe.disk_cache_megabytes << 20
        frames = max(round(_PROBE_SECONDS / frontend.axes.frame_seconds), frontend.min_input_frames)
        store = OutputStore(name, hasher, max_bytes, run_frozen_layers, frames)

    def convert(example: Example) -> Example:
        fetch, is_computed, lock = example.features, False, threading.Lock()

        def features() -> Features:
            nonlocal fetch, is_computed
            with lock:
                if not is_computed:
                    inputs, utt = fetch(), example.utterance
                    outputs = store.fetch(utt, inputs) if store else run_frozen_layers(inputs)
                    fetch, is_computed = cache.add(outputs), True
            return fetch()

        return replace(example, features=features, cached_layers=layers)

    return convert
