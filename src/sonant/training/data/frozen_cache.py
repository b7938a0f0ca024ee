"""Running a pretrained encoder's frozen layers once, and keeping their outputs as the features."""

import copy
import threading
from collections.abc import Callable
from dataclasses import replace

import torch

from sonant.audio.features import Features
from sonant.corpus.batch import Example
from sonant.model.encoders.pretrained import PretrainedEncoder
from sonant.model.model import Model, match_parameters
from sonant.model.taps import Frames
from sonant.training.config.schema import Recipe
from sonant.training.data.datasets import FeatureCache
from sonant.training.optim.optimizers import autocast
from sonant.utils.devices import to_device


def layers_to_cache(recipe: Recipe, model: Model) -> tuple[int, ...]:
    """The highest layer up to which no task changes anything, after any below it that are read.
    0 is the frontend."""
    encoder, tasks = model.encoder, [one for stage in recipe.tasks for one in stage.values()]
    needs_audio = recipe.sound_effects or recipe.objectives or recipe.model.shifts > 1
    needs_audio = needs_audio or any(one.stream for one in recipe.data.values())
    if not isinstance(encoder, PretrainedEncoder) or needs_audio:
        return ()
    if any(head.needs_masks for head in recipe.model.heads.values()):
        return ()
    names = dict(model.named_parameters())
    moving = names.keys() - set.intersection(
        *(match_parameters(names, t.freeze, "freeze") for t in tasks)
    )
    read = {
        *encoder.settings.mix,
        *(model.tap_layers[head.tap] for head in recipe.model.heads.values()),
    }
    depth = 0 if 0 in read or any(task.mask for task in tasks) else encoder.settings.layers
    for part, number in (
        *((f"encoder.layer{number}.", number) for number in range(1, depth + 1)),
        *(("encoder.front.", 1), ("frontend.", 0)),
    ):
        depth = min(depth, number - 1) if any(one.startswith(part) for one in moving) else depth
    if depth < 0 or (depth == 0 and not [*model.frontend.parameters()]):
        return ()
    return tuple(sorted({depth, *(number for number in read if number < depth)}))


def make_frozen_cacher(
    recipe: Recipe, model: Model, cache: FeatureCache
) -> Callable[[Example], Example] | None:
    """What turns an example into one that holds those layers' outputs, if there are any.
    They are computed when they are first asked for, which may be in the middle of training."""
    if not (layers := layers_to_cache(recipe, model)):
        return None
    # These share the model's tensors, but stay in evaluation mode while it trains.
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    frontend = copy.deepcopy(model.frontend, shared).eval()
    encoder = copy.deepcopy(model.encoder, shared).eval()
    assert isinstance(encoder, PretrainedEncoder)
    one_at_a_time = threading.Lock()

    @torch.no_grad()
    def compute(features: Features) -> Features:
        with autocast(recipe.precision, model.device):
            inputs = Frames.from_single(to_device(torch.from_numpy(features), model.device))
            known = encoder.forward_until({0: frontend(inputs)}, layers[-1])
        outputs = torch.cat([known[number].values[0] for number in layers], dim=1)
        return outputs.float().numpy(force=True)

    def convert(example: Example) -> Example:
        fetch, is_computed = example.features, False

        def features() -> Features:
            nonlocal fetch, is_computed
            with one_at_a_time:
                if not is_computed:
                    fetch, is_computed = cache.add(compute(fetch())), True
            return fetch()

        return replace(example, features=features, cached_layers=layers)

    return convert
