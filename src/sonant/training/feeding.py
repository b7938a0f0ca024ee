"""The batches that each task of a stage is given."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sonant.audio.augment import FeatureAxes
from sonant.corpus.batching import BatchOrder, BatchSettings, Mixture, Sampler
from sonant.corpus.cache import Example
from sonant.corpus.conversations import RECORDING, ConversationSampler, conversations_in
from sonant.corpus.selection import check_label
from sonant.corpus.stream import Echo, Stream
from sonant.corpus.utterance import list_problems
from sonant.errors import SonantError
from sonant.model.model import Model
from sonant.seeds import derive_seed
from sonant.settings import SettingError
from sonant.training.datasets import Datasets
from sonant.training.recipe import Recipe, TaskSettings


class Turn(NamedTuple):
    conversation: str
    is_last: bool


@dataclass(frozen=True)
class Feed:
    stream: Stream | Echo
    heads: list[str]
    """Those that the task trains."""
    turns: Mapping[str, Turn]
    """By utterance, if a head follows conversations."""


def feeds(recipe: Recipe, model: Model, data: Datasets, stage: int) -> dict[str, Feed]:
    tasks = recipe.tasks[stage]
    streams: dict[str, tuple[Stream, dict[str, Turn]]] = {}
    made = {}
    for name, task in tasks.items():
        if not task.batch_of:
            sharing = [one for one in tasks.values() if one is task or one.batch_of == name]
            heads = {head for one in sharing for head in recipe.heads_of(one)}
            streams[name] = _stream(recipe, model, data, name, task, heads)
        stream, turns = streams[task.batch_of or name]
        own = Echo(stream, task.accumulate) if task.batch_of else stream
        made[name] = Feed(own, recipe.heads_of(task), turns)
    return made


def _stream(
    recipe: Recipe, model: Model, data: Datasets, name: str, task: TaskSettings, heads: set[str]
) -> tuple[Stream, dict[str, Turn]]:
    seed, members = derive_seed(recipe.seed, name), recipe.members(task.data)
    parts = [_usable(data, member, heads) for member in members]
    examples, seconds = list(itertools.chain(*parts)), [[one.seconds for one in p] for p in parts]
    weights = [source.weight for source in members.values() if source.weight]
    pooled, turns = list(itertools.chain(*seconds)), dict[str, Turn]()
    sampler: BatchOrder
    if any(recipe.model.heads[head].follows() for head in heads):
        groups = _conversations(recipe.model.conversation, examples, task.batch, bool(weights))
        sampler = ConversationSampler(groups, pooled, task.batch, seed)
        for group in groups:
            ids = [examples[at].utterance.id for at in group]
            turns |= {one: Turn(ids[0], one == ids[-1]) for one in ids}
    elif weights:
        sampler = Mixture(seconds, weights, task.batch, seed)
    else:
        sampler = Sampler(pooled, task.batch, seed)
    # Features in memory are not waited for, and a thread would only take a core from the model.
    prefetch, frontend = task.batch.prefetch if data.cache.disk_bytes else 0, model.frontend
    axes = frontend.axes
    if stored := examples[0].stored:
        axes = FeatureAxes(axes.frame_seconds * model.stride_of(stored[0]), None)
    stream = Stream(examples, sampler, task.augment, axes, seed, prefetch, frontend.extract)
    return stream, turns


def _usable(data: Datasets, name: str, heads: Collection[str]) -> list[Example]:
    """Those of one data set that have a target for every one of `heads`."""
    dataset = data.training[name]
    if not (usable := [one for one in dataset.examples if one.targets.keys() >= {*heads}]):
        listed = list_problems(list(dict.fromkeys(data.problems)))
        raise SonantError(f"No utterance of {dataset.limits.path} can be used:{listed}")
    return usable


def _conversations(
    label: str | None, examples: list[Example], batch: BatchSettings, is_weighted: bool
) -> list[list[int]]:
    if is_weighted or batch.order != "shuffled" or batch.curriculum_epochs:
        reason = "conversations set the order. Leave out order, curriculum_epochs and any --weight."
        raise SettingError(("batch",), reason)
    utterances = [one.utterance for one in examples]
    if label and label != RECORDING:
        check_label(label, utterances, f"conversation: {label}")
    if len(groups := conversations_in(utterances, label)) == len(examples) > 1:
        raise SonantError(
            f"No two utterances have the same {label}, so there is no conversation to follow. "
            "Name another label in the head's conversation."
        )
    return groups
