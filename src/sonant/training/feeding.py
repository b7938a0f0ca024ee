"""The batches that each task of a stage is given."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sonant.audio.augment import FeatureAxes
from sonant.corpus.batching import BatchOrder, BatchSettings, Mixture, Sampler
from sonant.corpus.cache import Example
from sonant.corpus.conversations import RECORDING, ConversationSampler, conversations_in
from sonant.corpus.groups import GroupSampler, groups_in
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
    turns: Mapping[str, Turn] = field(default_factory=dict)
    """By utterance, if a head follows conversations."""
    label: str = ""
    """That parts the groups, if there are any."""
    queries: Stream | None = None
    """For meta-transfer."""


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
        own_heads, queries = recipe.heads_of(task), None
        if task.query:
            target = task.model_copy(
                update={"data": task.query, "batch": task.batch.model_copy(update={"weights": {}})}
            )
            queries, _ = _stream(recipe, model, data, f"{name}/query", target, set(own_heads))
        made[name] = Feed(own, own_heads, turns, recipe.group_by or "", queries)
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
    elif recipe.group_by:
        sampler = _by_groups(recipe.group_by, examples, task.batch, bool(weights), seed)
    elif weights:
        sampler = Mixture(seconds, weights, task.batch, seed)
    else:
        sampler = Sampler(pooled, task.batch, seed)
    # Features in memory are not waited for, and a thread would only take a core from the model.
    prefetch, frontend = task.batch.prefetch if data.cache.disk_bytes else 0, model.frontend
    axes = axes_of(model, examples)
    stream = Stream(examples, sampler, task.augment, axes, seed, prefetch, frontend.extract)
    return stream, turns


def axes_of(model: Model, examples: Sequence[Example]) -> FeatureAxes:
    axes, stored = model.frontend.axes, examples[0].stored
    return FeatureAxes(axes.frame_seconds * model.stride_of(stored[0]), None) if stored else axes


def _by_groups(
    label: str, examples: Sequence[Example], batch: BatchSettings, is_weighted: bool, seed: int
) -> GroupSampler:
    if is_weighted or batch.order != "shuffled" or batch.curriculum_epochs:
        reason = "groups set the order. Leave out order, curriculum_epochs and any --weight."
        raise SettingError(("batch",), reason)
    groups = groups_in((one.utterance for one in examples), label)
    return GroupSampler(groups, [one.seconds for one in examples], batch, seed)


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
