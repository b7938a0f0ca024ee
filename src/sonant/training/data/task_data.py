"""Building the data loader of each task: its examples, their targets, and its sampler."""

import bisect
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from sonant.audio.augment import FeatureAxes, GridAugmentation
from sonant.audio.io import Audio, AudioSpan
from sonant.audio.non_speech import NonSpeech
from sonant.audio.sources import ArchiveSource
from sonant.corpus.batch import ConversationTurn, Example, Indices, find_conversations
from sonant.corpus.utterance import Problem, Utterance
from sonant.model.frontends.base import AudioFrontend
from sonant.model.heads.base import Head, NoTargetError, TextHead
from sonant.model.model import Model
from sonant.training.config.schema import Recipe, TaskSettings
from sonant.training.data import sampler as samplers
from sonant.training.data.datasets import DataModule, FeatureCache, load_example
from sonant.training.data.frozen_cache import make_frozen_cacher
from sonant.training.data.loader import BatchLoader, GpuBatchLoader, NonSpeechBank, ReplayLoader
from sonant.training.data.splits import Dataset
from sonant.training.distributed import SINGLE_PROCESS, DistributedContext
from sonant.utils.devices import CPU
from sonant.utils.parallel import core_count
from sonant.utils.seeds import derive_seed
from sonant.utils.settings import SettingError

_MAX_LOADER_THREADS = 8
_NON_SPEECH_ID = "synthetic non-speech"
_NON_SPEECH_BANK_SIZE = 1000
_UTTERANCES_PER_CACHED_SOUND = 8  # Each sound must go through the frozen layers, which is slow.
_TOKENIZER_LOCK = threading.Lock()  # A phone tokenizer stores the pronunciations from its G2P.


@dataclass(frozen=True)
class TaskData:
    """The source of one task's batches."""

    loader: BatchLoader | ReplayLoader
    heads: list[str]
    """The names of the heads that the task trains."""
    turns: Mapping[str, ConversationTurn] = field(default_factory=dict)
    """Each utterance's place in its conversation, by its id, if a head follows conversations."""
    group_by: str = ""
    """The label that divides the data into groups, if there is one."""
    query_loader: BatchLoader | None = None
    """For meta-transfer learning, the loader of the query batches."""
    data_parallel: DistributedContext = SINGLE_PROCESS
    """The workers that each take a part of every batch."""


class TaskDataset:
    """The concatenation of a task's datasets, without the examples that its heads cannot learn."""

    def __init__(
        self, datasets: Sequence[Dataset], model: Model, heads: list[str], problems: list[Problem]
    ) -> None:
        self._model, self.heads = model, heads
        self.is_lazy = any(dataset.is_lazy for dataset in datasets)
        self.is_streamed = all(data.is_lazy and not data.on_demand_reader for data in datasets)
        """Whether every example holds audio, from which a GPU could extract the features."""
        self.utterances: list[Utterance] = []
        self.seconds: list[np.ndarray] = []
        """The durations of each dataset's utterances."""
        self._getters: list[Callable[[int], Example | Problem]] = []
        for dataset in datasets:
            usable = [example for example in dataset.examples if example.targets.keys() >= {*heads}]
            if not usable:
                raise dataset.unusable_error(problems)
            if dataset.is_lazy:
                self.utterances += dataset.utterances
                self.seconds.append(dataset.durations)
                self._getters.append(partial(self._load_lazily, dataset))
            else:
                self.utterances += [example.utterance for example in usable]
                self.seconds.append(np.array([example.seconds for example in usable]))
                self._getters.append(usable.__getitem__)
        self.typical_example = usable[0]
        self._offsets = [0, *itertools.accumulate(map(len, self.seconds))]

    def __getitem__(self, index: int) -> Example | Problem:
        part = bisect.bisect_right(self._offsets, index) - 1
        return self._getters[part](index - self._offsets[part])

    @cached_property
    def shards(self) -> Indices | None:
        """The index of the archive that each utterance is in, if all are read lazily from some."""
        if not self.is_lazy:
            return None
        archive_ids, shards = dict[str, int](), []
        for utt in self.utterances:
            if not isinstance(utt.audio.source, ArchiveSource):
                return None
            shards.append(archive_ids.setdefault(utt.audio.source.archive.name, len(archive_ids)))
        return np.array(shards) if shards else None

    def _load_lazily(self, dataset: Dataset, index: int) -> Example | Problem:
        if dataset.on_demand_reader:
            result = dataset.on_demand_reader(dataset.utterances[index])
        else:
            result = load_example(dataset.utterances[index], self._model.frontend, dataset.source)
        if isinstance(result, Problem):
            return result
        example = replace(result)  # A cached example may also serve a task with other heads.
        with _TOKENIZER_LOCK:
            problems = attach_targets(self._model, [example], self.heads, is_training=True)
        return problems[0] if problems else example


def build_task_data(
    recipe: Recipe, model: Model, data: DataModule, stage: int
) -> dict[str, TaskData]:
    """Build the loaders of a stage's tasks, and return them by task name."""
    tasks = recipe.tasks[stage]
    # An update rule that works on groups, such as MAML, divides those among the workers itself.
    dist = SINGLE_PROCESS if recipe.stages[stage].update.needs_groups else data.dist
    build_loader = partial(_build_loader, recipe, model, data, dist)
    loaders, task_data = {}, {}
    for name, task in tasks.items():
        if not task.batch_of:  # Its examples need targets for the tasks that replay them too.
            users = [other for other in tasks.values() if other is task or other.batch_of == name]
            all_heads = [head for user in users for head in recipe.heads_of(user)]
            loaders[name] = build_loader(name, task, list(dict.fromkeys(all_heads)))
        source, turns = loaders[task.batch_of or name]
        loader = ReplayLoader(source, task.accumulate) if task.batch_of else source
        heads, query_loader = recipe.heads_of(task), None
        if task.query:
            unweighted = task.batch.model_copy(update={"weights": {}})
            query_task = task.model_copy(update={"data": task.query, "batch": unweighted})
            query_loader, _ = build_loader(f"{name}/query", query_task, heads)
        task_data[name] = TaskData(loader, heads, turns, recipe.group_by or "", query_loader, dist)
    return task_data


def _build_loader(
    recipe: Recipe,
    model: Model,
    data: DataModule,
    dist: DistributedContext,
    name: str,
    task: TaskSettings,
    heads: list[str],
) -> tuple[BatchLoader, dict[str, ConversationTurn]]:
    seed = derive_seed(recipe.seed, name)
    mixed = [data.training[source] for source in recipe.mixed_sources(task.data)]
    dataset = TaskDataset(mixed, model, heads, data.problems)
    sampler, turns = _build_sampler(recipe, task, dataset, seed)
    augment = {key: aug for key, aug in task.augment.items() if aug.probability}
    # Synthetic sounds belong to no group or conversation, and objectives need a text to compare.
    needs_text = any(objective.needs_transcripts for objective in recipe.objectives.values())
    allows_non_speech = not (turns or recipe.group_by or needs_text)
    bank = None
    if allows_non_speech and any(isinstance(aug, NonSpeech) for aug in augment.values()):
        bank = _build_non_speech_bank(recipe, model, dataset, data.cache)

    loader_class: Callable[..., BatchLoader] = BatchLoader
    on_gpu = model.device != CPU
    if on_gpu and all(isinstance(aug, GridAugmentation | NonSpeech) for aug in augment.values()):
        mel = model.frontend.batch_extractor if dataset.is_streamed else None
        loader_class = partial(GpuBatchLoader, model.device, mel)
    # Features in memory are never waited for, and a thread would only take a core from the model.
    prefetch = task.batch.prefetch if dataset.is_lazy or data.cache.disk_bytes or on_gpu else 0
    cores = min(max(core_count() // data.dist.local_world_size, 1), _MAX_LOADER_THREADS)
    threads = task.batch.loaders or (cores if dataset.is_lazy else 1)
    axes = feature_axes(model, dataset.typical_example.cached_layers)
    extract = model.frontend.extract
    loader = loader_class(
        dataset, sampler, augment, axes, seed, prefetch, extract, threads, dist.shard, bank
    )
    return loader, turns


def _build_sampler(
    recipe: Recipe, task: TaskSettings, dataset: TaskDataset, seed: int
) -> tuple[samplers.BatchSampler, dict[str, ConversationTurn]]:
    """Choose the task's sampler. Also return the utterances' turns, if it follows conversations."""
    seconds, batch = np.concatenate(dataset.seconds), task.batch
    weights = [data.weight for data in recipe.mixed_sources(task.data).values() if data.weight]
    has_conversations = any(recipe.model.heads[head].conversation_label() for head in dataset.heads)
    has_custom_order = weights or batch.order != "shuffled" or batch.curriculum_epochs
    if has_custom_order and (has_conversations or recipe.group_by):
        what = "conversations" if has_conversations else "groups"
        reason = f"{what} set the order. Leave out order, curriculum_epochs and any --weight."
        raise SettingError(("batch",), reason)
    if has_conversations:
        indices, turns = find_conversations(dataset.utterances, recipe.model.conversation_label)
        return samplers.ConversationSampler(indices, seconds, batch, seed), turns
    if recipe.group_by:
        groups = samplers.group_by_label(dataset.utterances, recipe.group_by)
        return samplers.GroupSampler(groups, seconds, batch, seed), {}
    if weights:
        return samplers.MixtureSampler(dataset.seconds, weights, batch, seed), {}
    return samplers.BucketingSampler(seconds, batch, seed, dataset.shards), {}


def feature_axes(model: Model, cached_layers: Sequence[int]) -> FeatureAxes:
    """Return the axes of the features that are augmented: the frontend's, or a cached layer's."""
    axes = model.frontend.axes
    if cached_layers:
        return FeatureAxes(axes.frame_seconds * model.layer_stride(cached_layers[0]), None)
    return axes


def _build_non_speech_bank(
    recipe: Recipe, model: Model, dataset: TaskDataset, cache: FeatureCache
) -> NonSpeechBank | None:
    """Return `None` unless the model reads audio and every head learns from transcripts alone."""
    frontend, typical = model.frontend, dataset.typical_example
    if not all(_learns_from_text(model.head(name), typical.utterance) for name in dataset.heads):
        return None
    if not dataset.heads or not isinstance(frontend, AudioFrontend):
        return None
    heads = [model.text_head(name) for name in dataset.heads]
    labels = {head.spelling.transcript: "" for head in heads}
    utterance = Utterance(_NON_SPEECH_ID, AudioSpan.of(_NON_SPEECH_ID), "", labels)
    targets = {head.name: head.tokenize("") for head in heads}
    cache_frozen = make_frozen_cacher(recipe, model, cache) if typical.cached_layers else None
    size = _NON_SPEECH_BANK_SIZE
    if cache_frozen:
        size = min(size, 1 + len(dataset.utterances) // _UTTERANCES_PER_CACHED_SOUND)

    def make_example(audio: Audio) -> Example:
        audio = Audio.from_channels([audio.samples] * frontend.channels, audio.sample_rate)
        features = frontend.extract(audio)
        example = Example(utterance, audio.seconds, len(features), features.copy, targets=targets)
        if cache_frozen:
            return cache_frozen(example)
        return replace(example, features=cache.add(features))

    return NonSpeechBank(make_example, frontend.sample_rate, size)


def _learns_from_text(head: Head, utterance: Utterance) -> bool:
    """Return whether the head can learn from a transcript with no timings, even an empty one."""
    if not isinstance(head, TextHead) or not head.settings.transcribes:
        return False
    untimed = replace(utterance, timings={})
    try:
        head.target(untimed)
        head.check_trainable(untimed)
        head.tokenize("")
    except NoTargetError:
        return False
    return True


def attach_targets(
    model: Model, examples: Sequence[Example], heads: Sequence[str], is_training: bool = False
) -> list[Problem]:
    """Set each example's `targets` and `min_frames` for these heads.

    An example gets no target for a head that cannot learn from it. Return a problem for each such
    example, with the first reason.
    """
    for name in heads:
        model.head(name).prepare_targets(example.utterance for example in examples)
    problems = []
    for example in examples:
        example.targets, example.min_frames = {}, 1
        reasons = []
        for name in heads:
            try:
                _attach_target(model, example, model.head(name), is_training)
            except NoTargetError as error:
                reasons.append(str(error))
        if reasons:
            problems.append(example.utterance.problem(reasons[0]))
    return problems


def _attach_target(model: Model, example: Example, head: Head, is_training: bool) -> None:
    target = head.target(example.utterance)
    if is_training:
        head.check_trainable(example.utterance)
    needed, stride = head.min_frames(target), model.taps[head.tap].stride
    available = (example.frames - model.frontend.min_input_frames) // stride + 1
    if available < needed:
        encoder = model.settings.encoder
        can_lower = not encoder.is_pretrained and encoder.stride > 1
        cure = "lower model.encoder.stride" if can_lower else "leave out that head"
        raise NoTargetError(
            f"it is too short for its text: {example.seconds:.2f} s gives {max(available, 0)} "
            f"frames, and '{head.name}' needs {needed}. Check the transcript, or {cure}."
        )
    min_frames = (needed - 1) * stride + model.frontend.min_input_frames
    if example.cached_layers:
        min_frames = (needed - 1) * stride // model.layer_stride(example.cached_layers[0]) + 1
    example.targets[head.name] = target
    example.min_frames = max(example.min_frames, min_frames)


def max_strides(model: Model, examples: Sequence[Example], heads: Sequence[str]) -> list[float]:
    """Return the largest encoder stride at which each example's target for each head still fits."""
    strides = []
    for head in map(model.head, heads):
        head.prepare_targets(example.utterance for example in examples)
        for example in examples:
            try:
                needed = head.min_frames(head.target(example.utterance))
            except NoTargetError:
                continue
            strides.append((example.frames - 1) / model.frontend.stride / max(needed - 1, 1e-9))
    return strides
