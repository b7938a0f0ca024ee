"""The batches that each task of a stage is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from sonant.audio.augment import FeatureAxes, Rereading
from sonant.audio.non_speech import NonSpeech
from sonant.corpus.batching import BatchOrder, BatchSettings, Mixture, Sampler
from sonant.corpus.conversations import RECORDING, ConversationSampler, conversations_in
from sonant.corpus.device_stream import DeviceStream
from sonant.corpus.groups import GroupSampler, groups_in
from sonant.corpus.selection import check_label
from sonant.corpus.stream import Repeater, Stream
from sonant.corpus.utterance import Utterance
from sonant.devices import CPU
from sonant.errors import SonantError
from sonant.model.model import Model
from sonant.parallel import core_count
from sonant.seeds import derive_seed
from sonant.settings import SettingError
from sonant.training.datasets import Datasets
from sonant.training.non_speech import non_speech_bank
from sonant.training.recipe import Recipe, TaskSettings
from sonant.training.shelves import Shelf
from sonant.training.team import ALONE, Team

_MOST_LOADERS = 8


class Turn(NamedTuple):
    conversation: str
    is_last: bool


@dataclass(frozen=True)
class Feed:
    stream: Stream | Repeater
    heads: list[str]
    """Those that the task trains."""
    turns: Mapping[str, Turn] = field(default_factory=dict)
    """By utterance, if a head follows conversations."""
    label: str = ""
    """That parts the groups, if there are any."""
    queries: Stream | None = None
    """For meta-transfer."""
    sharing: Team = ALONE
    """Those who each have a part of every batch."""


def feeds(recipe: Recipe, model: Model, data: Datasets, stage: int) -> dict[str, Feed]:
    tasks = recipe.tasks[stage]
    # A rule that works on groups shares those out itself.
    sharing = ALONE if recipe.stages[stage].update.needs_groups else data.team
    stream_for = partial(_stream, recipe, model, data, sharing)
    streams: dict[str, tuple[Stream, dict[str, Turn]]] = {}
    made = {}
    for name, task in tasks.items():
        if not task.batch_of:
            takers = [one for one in tasks.values() if one is task or one.batch_of == name]
            heads = [head for one in takers for head in recipe.heads_of(one)]
            streams[name] = stream_for(name, task, list(dict.fromkeys(heads)))
        stream, turns = streams[task.batch_of or name]
        own = Repeater(stream, task.accumulate) if task.batch_of else stream
        own_heads, queries = recipe.heads_of(task), None
        if task.query:
            target = task.model_copy(
                update={"data": task.query, "batch": task.batch.model_copy(update={"weights": {}})}
            )
            queries, _ = stream_for(f"{name}/query", target, own_heads)
        made[name] = Feed(own, own_heads, turns, recipe.group_by or "", queries, sharing)
    return made


def _stream(
    recipe: Recipe,
    model: Model,
    data: Datasets,
    sharing: Team,
    name: str,
    task: TaskSettings,
    heads: list[str],
) -> tuple[Stream, dict[str, Turn]]:
    seed, members = derive_seed(recipe.seed, name), recipe.members(task.data)
    shelf = Shelf([data.training[member] for member in members], model, heads, data.problems)
    weights = [source.weight for source in members.values() if source.weight]
    pooled, turns, batch = np.concatenate(shelf.seconds), dict[str, Turn](), task.batch
    sampler: BatchOrder
    if any(recipe.model.heads[head].follows() for head in heads):
        groups = _conversations(recipe.model.conversation, shelf.utterances, batch, bool(weights))
        sampler = ConversationSampler(groups, pooled.tolist(), batch, seed)
        for group in groups:
            ids = [shelf.utterances[at].id for at in group]
            turns |= {one: Turn(ids[0], one == ids[-1]) for one in ids}
    elif recipe.group_by:
        _check_order(batch, bool(weights), "groups")
        named = groups_in(shelf.utterances, recipe.group_by)
        sampler = GroupSampler(named, pooled.tolist(), batch, seed)
    elif weights:
        sampler = Mixture(shelf.seconds, weights, batch, seed)
    else:
        sampler = Sampler(pooled, batch, seed, shelf.shards)

    kind: Callable[..., Stream] = Stream
    augment = {name: one for name, one in task.augment.items() if one.probability}
    bank, wants_sounds = None, any(isinstance(one, NonSpeech) for one in augment.values())
    # Synthetic sounds belong to no group or conversation, and objectives need a text to compare.
    if wants_sounds and isinstance(sampler, Sampler | Mixture) and not recipe.objectives:
        bank = non_speech_bank(recipe, model, heads, shelf, data.cache)
    if model.device != CPU and all(isinstance(x, Rereading | NonSpeech) for x in augment.values()):
        kind = partial(
            DeviceStream, model.device, model.frontend.batched if shelf.can_defer else None
        )
    # Features in memory are not waited for, and a thread would only take a core from the model.
    prefetch = batch.prefetch * bool(
        shelf.is_streamed or data.cache.disk_bytes or model.device != CPU
    )
    cores = min(max(core_count() // data.team.local_size, 1), _MOST_LOADERS)
    loaders = batch.loaders or (cores if shelf.is_streamed else 1)
    given = shelf, sampler, augment, axes_of(model, shelf.stored), seed, prefetch
    return kind(*given, model.frontend.extract, loaders, sharing.share, bank), turns


def axes_of(model: Model, stored: Sequence[int]) -> FeatureAxes:
    axes = model.frontend.axes
    return FeatureAxes(axes.frame_seconds * model.stride_of(stored[0]), None) if stored else axes


def _check_order(batch: BatchSettings, is_weighted: bool, what: str) -> None:
    if is_weighted or batch.order != "shuffled" or batch.curriculum_epochs:
        reason = f"{what} set the order. Leave out order, curriculum_epochs and any --weight."
        raise SettingError(("batch",), reason)


def _conversations(
    label: str | None, utterances: list[Utterance], batch: BatchSettings, is_weighted: bool
) -> list[list[int]]:
    _check_order(batch, is_weighted, "conversations")
    if label and label != RECORDING:
        check_label(label, utterances, f"conversation: {label}")
    if len(groups := conversations_in(utterances, label)) == len(utterances) > 1:
        raise SonantError(
            f"No two utterances have the same {label}, so there is no conversation to follow. "
            "Name another label in the head's conversation."
        )
    return groups
