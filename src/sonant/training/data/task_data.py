"""Giving each example its heads' targets, and finding those that cannot have them.

What a task's stream draws on: examples that are cached, or read only when their turn comes.

Deciding whether a task can learn from non-speech, and preparing that for its heads.

The batches that each task of a stage is given.
"""

import bisect
import itertools
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from sonant.audio.augment import FeatureAxes, GridAugmentation
from sonant.audio.io import Audio, AudioSpan, read_signal
from sonant.audio.non_speech import NonSpeech
from sonant.audio.sources import ArchiveSource, AudioError
from sonant.corpus.batch import (
    RECORDING_LABEL,
    BatchSettings,
    Example,
    Indices,
    group_conversations,
)
from sonant.corpus.labels import check_label
from sonant.corpus.utterance import Problem, Utterance, format_problems
from sonant.model.encoders.pretrained import PretrainedSettings
from sonant.model.frontends.base import AudioFrontend
from sonant.model.heads.base import NoTargetError, TextHead
from sonant.model.model import Model
from sonant.training.config.schema import Recipe, TaskSettings
from sonant.training.data.datasets import (
    DataModule,
    FeatureCache,
    round_to_float16,
    validate_signal,
)
from sonant.training.data.frozen_cache import make_frozen_cacher
from sonant.training.data.loader import BatchLoader, GpuBatchLoader, NonSpeechBank, ReplayLoader
from sonant.training.data.sampler import (
    BatchSampler,
    BucketingSampler,
    ConversationSampler,
    GroupSampler,
    MixtureSampler,
    group_by_label,
)
from sonant.training.data.splits import Dataset
from sonant.training.distributed import SINGLE_PROCESS, DistributedContext
from sonant.utils.devices import CPU
from sonant.utils.errors import SonantError
from sonant.utils.parallel import core_count
from sonant.utils.seeds import derive_seed
from sonant.utils.settings import SettingError


def attach_targets(
    model: Model, examples: Sequence[Example], heads: Sequence[str], is_training: bool = False
) -> list[Problem]:
    """An example gets no target for a head that cannot learn from it, and the reason is listed."""
    problems = []
    _prepare_heads(model, examples, heads)
    for example in examples:
        example.targets, example.min_frames, reason = {}, 1, None
        for name in heads:
            head = model.head(name)
            try:
                target = head.target(example.utterance)
                if is_training:
                    head.check_trainable(example.utterance)
            except NoTargetError as error:
                reason = reason or str(error)
                continue
            needed, stride = head.min_frames(target), model.taps[head.tap].stride
            if (
                input_frames := (needed - 1) * stride + model.frontend.min_input_frames
            ) <= example.frames:
                example.targets[name] = target
                if example.cached_layers:
                    input_frames = (needed - 1) * stride // model.layer_stride(
                        example.cached_layers[0]
                    ) + 1
                example.min_frames = max(example.min_frames, input_frames)
            else:
                is_ours = not isinstance(encoder := model.settings.encoder, PretrainedSettings)
                can_lower = is_ours and encoder.stride > 1
                cure = "lower model.encoder.stride" if can_lower else "leave out that head"
                given = max((example.frames - model.frontend.min_input_frames) // stride + 1, 0)
                reason = reason or (
                    f"it is too short for its text: {example.seconds:.2f} s gives "
                    f"{given} frames, and '{name}' needs {needed}. "
                    f"Check the transcript, or {cure}."
                )
        if reason:
            problems.append(example.utterance.problem(reason))
    return problems


def max_strides(model: Model, examples: Sequence[Example], heads: Sequence[str]) -> list[float]:
    """For each example, the input frames that it has for each output frame that it needs."""
    strides = []
    _prepare_heads(model, examples, heads)
    for example in examples:
        for head in map(model.head, heads):
            try:
                needed = head.min_frames(head.target(example.utterance))
            except NoTargetError:
                continue
            strides.append((example.frames - 1) / model.frontend.stride / max(needed - 1, 1e-9))
    return strides


def _prepare_heads(model: Model, examples: Sequence[Example], heads: Sequence[str]) -> None:
    for name in heads:
        model.head(name).prepare_targets(example.utterance for example in examples)


_TOKENIZER_LOCK = threading.Lock()  # Units that guess pronunciations remember them.


class TaskDataset:
    """Data sets laid end to end, as far as they serve these heads."""

    def __init__(
        self,
        datasets: Sequence[Dataset],
        model: Model,
        heads: Collection[str],
        problems: Sequence[Problem],
    ) -> None:
        self._model, self._heads = model, list(heads)
        self.is_lazy = any(one.is_lazy for one in datasets)
        self.can_extract_on_gpu = bool(model.frontend.batch_extractor) and all(
            one.is_lazy and not one.on_demand_reader for one in datasets
        )
        """Whether every example has audio, of which a device can make the features."""
        self.utterances: list[Utterance] = []
        self.seconds: list[np.ndarray] = []
        """For each data set."""
        self._getters: list[Callable[[int], Example | Problem]] = []
        for dataset in datasets:
            usable = [one for one in dataset.examples if one.targets.keys() >= {*heads}]
            if not usable:
                listed = format_problems(list(dict.fromkeys(problems)))
                raise SonantError(f"No utterance of {dataset.source.path} can be used:{listed}")
            self._add_dataset(dataset, usable)
        self.first_example, self.cached_layers = usable[0], usable[0].cached_layers
        self._offsets = [0, *itertools.accumulate(map(len, self.seconds))]

    def _add_dataset(self, dataset: Dataset, usable: list[Example]) -> None:
        if dataset.is_lazy:
            self.utterances += dataset.utterances
            self.seconds.append(dataset.durations)
            self._getters.append(lambda at: self._load_example(dataset, dataset.utterances[at]))
        else:
            self.utterances += [one.utterance for one in usable]
            self.seconds.append(np.array([one.seconds for one in usable]))
            self._getters.append(usable.__getitem__)

    def __getitem__(self, index: int) -> Example | Problem:
        part = bisect.bisect_right(self._offsets, index) - 1
        return self._getters[part](index - self._offsets[part])

    @cached_property
    def shards(self) -> Indices | None:
        """The archive that each is in, by number, if all are streamed from archives."""
        numbers, found = dict[str, int](), []
        for one in self.utterances if self.is_lazy else ():
            if not isinstance(source := one.audio.source, ArchiveSource):
                return None
            found.append(numbers.setdefault(source.archive.name, len(numbers)))
        return np.array(found) if found else None

    def _load_example(self, dataset: Dataset, utterance: Utterance) -> Example | Problem:
        result = (
            dataset.on_demand_reader(utterance)
            if dataset.on_demand_reader
            else self._decode(dataset, utterance)
        )
        if isinstance(result, Problem):
            return result
        example = replace(result)  # A cached one may also serve a task with other heads.
        with _TOKENIZER_LOCK:
            problems = attach_targets(self._model, [example], self._heads, is_training=True)
        return problems[0] if problems else example

    def _decode(self, dataset: Dataset, utterance: Utterance) -> Example | Problem:
        frontend = self._model.frontend
        try:
            signal = read_signal(utterance.audio)
            if reason := validate_signal(dataset.source, utterance, signal):
                return utterance.problem(reason)
            audio = frontend.conform_audio(signal) if isinstance(frontend, AudioFrontend) else None
            if audio and frontend.batch_extractor:
                frames = len(audio.samples) // frontend.batch_extractor.hop_samples + 1
                example = Example(
                    utterance,
                    signal.seconds,
                    frames,
                    lambda: round_to_float16(frontend.extract(audio)),
                )
            else:
                features = round_to_float16(frontend.extract(audio or signal))
                example = Example(utterance, signal.seconds, len(features), lambda: features)
        except AudioError as error:
            return utterance.problem(error)
        example.audio = (lambda: audio) if audio else None
        return example


_NON_SPEECH_BANK_SIZE = 1000
_UTTERANCES_PER_CACHED_SOUND = 8  # Each sound must go through the frozen layers, which is slow.
_NON_SPEECH_ID = "synthetic non-speech"


def build_non_speech_bank(
    recipe: Recipe, model: Model, head_names: Sequence[str], shelf: TaskDataset, cache: FeatureCache
) -> NonSpeechBank | None:
    """`None` unless the model reads audio and these heads learn from transcripts alone."""
    frontend, heads = (
        model.frontend,
        _transcript_only_heads(model, head_names, shelf.first_example.utterance),
    )
    if not (heads and isinstance(frontend, AudioFrontend)):
        return None
    labels = {head.spelling.transcript: "" for head in heads}
    utterance = Utterance(_NON_SPEECH_ID, AudioSpan.of(_NON_SPEECH_ID), "", labels)
    targets = {head.name: head.tokenize("") for head in heads}
    store, size = (
        make_frozen_cacher(recipe, model, cache) if shelf.cached_layers else None,
        _NON_SPEECH_BANK_SIZE,
    )
    if store:
        size = min(size, 1 + len(shelf.utterances) // _UTTERANCES_PER_CACHED_SOUND)

    def make_example(audio: Audio) -> Example:
        audio = Audio.from_channels([audio.samples] * frontend.channels, audio.sample_rate)
        features = frontend.extract(audio)
        example = Example(utterance, audio.seconds, len(features), features.copy, targets=targets)
        return store(example) if store else replace(example, features=cache.add(features))

    return NonSpeechBank(make_example, frontend.sample_rate, size)


def _transcript_only_heads(
    model: Model, head_names: Sequence[str], typical: Utterance
) -> list[TextHead]:
    """All the heads, or none if any of them needs more than a transcript, such as its timings."""
    heads, untimed = [], replace(typical, timings={})
    for head in map(model.head, head_names):
        if not isinstance(head, TextHead) or not head.settings.transcribes:
            return []
        try:
            head.target(untimed)
            head.check_trainable(untimed)
            head.tokenize("")
        except NoTargetError:
            return []
        heads.append(head)
    return heads


_MAX_LOADER_THREADS = 8


class ConversationTurn(NamedTuple):
    conversation: str
    is_last: bool


@dataclass(frozen=True)
class TaskData:
    loader: BatchLoader | ReplayLoader
    heads: list[str]
    """Those that the task trains."""
    turns: Mapping[str, ConversationTurn] = field(default_factory=dict)
    """By utterance, if a head follows conversations."""
    group_by: str = ""
    """That parts the groups, if there are any."""
    query_loader: BatchLoader | None = None
    """For meta-transfer."""
    data_parallel: DistributedContext = SINGLE_PROCESS
    """Those who each have a part of every batch."""


def build_task_data(
    recipe: Recipe, model: Model, data: DataModule, stage: int
) -> dict[str, TaskData]:
    tasks = recipe.tasks[stage]
    # A rule that works on groups shares those out itself.
    sharing = SINGLE_PROCESS if recipe.stages[stage].update.needs_groups else data.dist
    stream_for = partial(_build_loader, recipe, model, data, sharing)
    streams: dict[str, tuple[BatchLoader, dict[str, ConversationTurn]]] = {}
    made = {}
    for name, task in tasks.items():
        if not task.batch_of:
            takers = [one for one in tasks.values() if one is task or one.batch_of == name]
            heads = [head for one in takers for head in recipe.heads_of(one)]
            streams[name] = stream_for(name, task, list(dict.fromkeys(heads)))
        stream, turns = streams[task.batch_of or name]
        own = ReplayLoader(stream, task.accumulate) if task.batch_of else stream
        own_heads, queries = recipe.heads_of(task), None
        if task.query:
            target = task.model_copy(
                update={"data": task.query, "batch": task.batch.model_copy(update={"weights": {}})}
            )
            queries, _ = stream_for(f"{name}/query", target, own_heads)
        made[name] = TaskData(own, own_heads, turns, recipe.group_by or "", queries, sharing)
    return made


def _build_loader(
    recipe: Recipe,
    model: Model,
    data: DataModule,
    sharing: DistributedContext,
    name: str,
    task: TaskSettings,
    heads: list[str],
) -> tuple[BatchLoader, dict[str, ConversationTurn]]:
    seed, members = derive_seed(recipe.seed, name), recipe.mixed_sources(task.data)
    shelf = TaskDataset([data.training[member] for member in members], model, heads, data.problems)
    weights = [source.weight for source in members.values() if source.weight]
    pooled, turns, batch = np.concatenate(shelf.seconds), dict[str, ConversationTurn](), task.batch
    sampler: BatchSampler
    if any(recipe.model.heads[head].conversation_label() for head in heads):
        groups = _find_conversations(
            recipe.model.conversation_label, shelf.utterances, batch, bool(weights)
        )
        sampler = ConversationSampler(groups, pooled.tolist(), batch, seed)
        for group in groups:
            ids = [shelf.utterances[at].id for at in group]
            turns |= {one: ConversationTurn(ids[0], one == ids[-1]) for one in ids}
    elif recipe.group_by:
        _check_default_order(batch, bool(weights), "groups")
        named = group_by_label(shelf.utterances, recipe.group_by)
        sampler = GroupSampler(named, pooled.tolist(), batch, seed)
    elif weights:
        sampler = MixtureSampler(shelf.seconds, weights, batch, seed)
    else:
        sampler = BucketingSampler(pooled, batch, seed, shelf.shards)

    kind: Callable[..., BatchLoader] = BatchLoader
    augment = {name: one for name, one in task.augment.items() if one.probability}
    bank, wants_sounds = None, any(isinstance(one, NonSpeech) for one in augment.values())
    # Synthetic sounds belong to no group or conversation, and objectives need a text to compare.
    if (
        wants_sounds
        and isinstance(sampler, BucketingSampler | MixtureSampler)
        and not recipe.objectives
    ):
        bank = build_non_speech_bank(recipe, model, heads, shelf, data.cache)
    if model.device != CPU and all(
        isinstance(x, GridAugmentation | NonSpeech) for x in augment.values()
    ):
        kind = partial(
            GpuBatchLoader,
            model.device,
            model.frontend.batch_extractor if shelf.can_extract_on_gpu else None,
        )
    # Features in memory are not waited for, and a thread would only take a core from the model.
    prefetch = batch.prefetch * bool(shelf.is_lazy or data.cache.disk_bytes or model.device != CPU)
    cores = min(max(core_count() // data.dist.local_world_size, 1), _MAX_LOADER_THREADS)
    loaders = batch.loaders or (cores if shelf.is_lazy else 1)
    given = shelf, sampler, augment, feature_axes(model, shelf.cached_layers), seed, prefetch
    return kind(*given, model.frontend.extract, loaders, sharing.shard, bank), turns


def feature_axes(model: Model, stored: Sequence[int]) -> FeatureAxes:
    axes = model.frontend.axes
    return FeatureAxes(axes.frame_seconds * model.layer_stride(stored[0]), None) if stored else axes


def _check_default_order(batch: BatchSettings, is_weighted: bool, what: str) -> None:
    if is_weighted or batch.order != "shuffled" or batch.curriculum_epochs:
        reason = f"{what} set the order. Leave out order, curriculum_epochs and any --weight."
        raise SettingError(("batch",), reason)


def _find_conversations(
    label: str | None, utterances: list[Utterance], batch: BatchSettings, is_weighted: bool
) -> list[list[int]]:
    _check_default_order(batch, is_weighted, "conversations")
    if label and label != RECORDING_LABEL:
        check_label(label, utterances, f"conversation: {label}")
    if len(groups := group_conversations(utterances, label)) == len(utterances) > 1:
        raise SonantError(
            f"No two utterances have the same {label}, so there is no conversation to follow. "
            "Name another label in the head's conversation."
        )
    return groups
