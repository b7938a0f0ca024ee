"""The schema of a recipe, which is a run's whole configuration: a model, its data and its stages.

A stage is a set of tasks that take turns, and a task is a data loader, weighted losses and an
optimiser. The docstring of each field is its entry in docs/keys.md.
"""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from sonant.audio import non_speech  # noqa: F401 (it registers its kind)
from sonant.audio.augment import Augmentation
from sonant.audio.effects import Effect
from sonant.corpus.batch import BatchSettings
from sonant.model.file_format import AbsolutePath
from sonant.model.model import ChunkSeconds, ModelSettings
from sonant.training.config import sections
from sonant.training.config.sections import Identifier, TrainingSource

# Importing the methods registers their kinds.
from sonant.training.methods import distillation, maml, mbr, self_training  # noqa: F401
from sonant.training.methods.base import Objective, UpdateRule
from sonant.training.optim.optimizers import OptimizerSettings, Precision
from sonant.utils.errors import suggest
from sonant.utils.schedules import Schedule, ScheduledFloat
from sonant.utils.settings import KeyPath, RawConfig, SettingError, Settings, merge_configs

TRAIN_SAMPLE_TAG = "train"
"""The tag under which a sample of the training data is scored."""
MAX_THREADS = 1024
_BATCH_LIMIT_KEYS = {"seconds", "utterances"}  # A task that sets either inherits neither.
_LOADER_KEYS = ("data", "batch", "augment", "accumulate")  # A task with `batch_of` copies these.


class ParamGroupSettings(Settings):
    """A parameter group with its own optimiser or schedule. The first group that matches wins."""

    match: tuple[str, ...] = Field(min_length=1)
    """The group's parameters, named as for `freeze`."""
    optimizer: RawConfig | str = Field(default_factory=dict)
    """The keys in which the group's optimiser differs from the task's."""
    schedule: RawConfig | str = Field(default_factory=dict)
    """The keys in which the group's learning rate schedule differs from the task's."""


class TaskDefaults(Settings):
    """The keys of a task that can also stand at the top of a recipe, for all tasks to inherit."""

    losses: dict[str, ScheduledFloat] = Field(default_factory=dict)
    """The weight of each loss, by its name: `HEAD`, `HEAD.LOSS` or an objective's. A task that
    lists any losses inherits none."""
    batch: BatchSettings = BatchSettings()
    """The size of the batches, and their order."""
    augment: dict[str, Augmentation] = Field(default_factory=dict)
    """The data augmentations, by name. The name is also the kind, unless `kind` is given."""
    chunk_seconds: tuple[ChunkSeconds, ...] = ()
    """Dynamic chunk training: each batch is encoded in chunks of one of these lengths in seconds,
    chosen at random. The default is the length used in decoding."""
    mask: ScheduledFloat | None = None
    """The `probability` of span masking. The default is that of `model.masking` if a loss needs
    masked frames, and otherwise 0."""
    precision: Precision = "float32"
    """The floating-point type of the encoder's matrix products. The plan sets it."""
    optimizer: OptimizerSettings = OptimizerSettings.parse("muon")
    """The optimiser, with its learning rate."""
    schedule: Schedule = Schedule.parse("constant")
    """The learning rate schedule, which multiplies the optimiser's `lr`."""
    groups: tuple[ParamGroupSettings, ...] = ()
    """Parameter groups that have their own optimiser or schedule."""
    freeze: tuple[str, ...] = ()
    """The parameters not to train, such as `encoder`, `encoder.layer1`, `heads.ctc` or `*.bias`."""
    clip_norm: PositiveFloat | None = None
    """Clip the norm of all the gradients to this. It is applied after `clip_value`."""
    clip_value: PositiveFloat | None = None
    """Clip the magnitude of each gradient to this."""
    clip_scale: PositiveFloat | None = None
    """Let each gradient exceed `clip_value` by this many times the magnitude of its parameter."""
    accumulate: PositiveInt = 1
    """Gradient accumulation: the number of batches in each update."""

    @field_validator("augment", mode="before")
    @classmethod
    def _default_kind_to_name(cls, augment: Any) -> Any:
        if not isinstance(augment, dict):
            return augment
        return {
            name: {"kind": name, **config} if isinstance(config, dict) else config
            for name, config in augment.items()
        }

    @property
    def group_patterns(self) -> list[str]:
        """The parameter patterns of all the groups."""
        return [pattern for group in self.groups for pattern in group.match]

    def group_settings(self, index: int, path: KeyPath = ()) -> tuple[OptimizerSettings, Schedule]:
        """Return a group's optimiser and schedule. `path` is the task's, for error messages."""
        group, path = self.groups[index], (*path, "groups", index)
        optimizer = merge_configs(self.optimizer.dump(), group.optimizer)
        schedule = merge_configs(self.schedule.dump(), group.schedule)
        return (
            OptimizerSettings.parse(optimizer, (*path, "optimizer")),
            Schedule.parse(schedule, (*path, "schedule")),
        )


class TaskSettings(TaskDefaults):
    """A task: a source of batches, weighted losses and an optimiser."""

    data: str = "train"
    """The name of the training data, among the recipe's `data`."""
    repeat: PositiveInt = 1
    """The number of consecutive updates that the task makes in each of its turns."""
    batch_of: str | None = None
    """The name of an earlier task of the stage. This task then trains on that one's last batch,
    instead of a new one."""
    query: str | None = None
    """For meta-transfer learning, the name of the data that every query batch comes from."""


class Stage(sections.LengthSettings):
    """A phase of training in which tasks take turns. With no length, it gets what is left."""

    share: PositiveFloat | None = None
    """The stage's length, as a fraction of the budget that stages of a fixed length leave."""
    updates: PositiveInt | None = None
    """The stage's length, as a fixed number of updates."""
    epochs: PositiveFloat | None = None
    """The stage's length, as a fixed number of epochs."""
    update: UpdateRule = UpdateRule.parse("plain")
    """The update rule, which computes the gradients for a batch, such as `meta` for MAML."""
    tasks: dict[Identifier, RawConfig | None] = Field(default={"main": {}}, min_length=1)
    """The tasks, by name. Each gives only the keys in which it differs from the top of the recipe,
    or from the task of the same name in an earlier stage."""

    @property
    def has_fixed_length(self) -> bool:
        """Whether its length is independent of the run's budget."""
        return bool(self.updates or self.epochs)


class Recipe(TaskDefaults):
    """The configuration of a run: a model, its data, and stages of tasks."""

    model: ModelSettings
    """The architecture of the model, and how it normalises text and decodes."""
    objectives: dict[Identifier, Objective] = Field(default_factory=dict)
    """Losses that may run the model again, such as MBR and distillation, under the names that
    `losses` uses for them."""
    stages: tuple[Stage, ...] = Field((Stage(),), min_length=1)
    """The phases of training, in order. The default is one stage with one task."""
    budget: sections.Budget = sections.Budget()
    """The length of the run."""
    data: dict[Identifier, TrainingSource] = Field(default_factory=dict)
    """The training corpora, under the names that tasks use. The command's `DATA` is `train`."""
    group_by: str | None = Field(default=None, min_length=1)
    """A label, such as `accent`, that divides the data into groups for sampling and scoring."""
    validation: sections.ValidationSettings = sections.ValidationSettings()
    """The validation sets, and how the best model is selected."""
    lm: sections.LmSettings = sections.LmSettings()
    """The language model that is stored with the model."""
    checkpoints: sections.CheckpointSettings = sections.CheckpointSettings()
    """Which checkpoints and models are saved."""
    watch: sections.WatchSettings = sections.WatchSettings()
    """What is logged during training."""
    init: sections.InitSettings | None = None
    """The model to start from, instead of random weights."""
    choose_encoder: bool = False
    """Let the plan put a pretrained encoder in place of the recipe's, if that suits the data and
    the budget. `sonant train` sets it, unless an option describes the model or its training."""
    units_of: AbsolutePath | None = None
    """A model whose tokenizer and text policy are reused, instead of being learned from the
    data."""
    seed: NonNegativeInt = 0
    """The random seed of the initial weights, the order of the data and its augmentation."""
    threads: PositiveInt | None = Field(None, le=MAX_THREADS)
    """The number of CPU threads for each worker. The plan sets it from the number of cores."""
    device: str = "auto"
    """The device to train on: `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    deterministic: bool = False
    """Use only deterministic algorithms on a GPU, as is always done on a CPU."""
    compile: bool = False
    """Train the encoder's layers through `torch.compile`."""
    recompute: bool = False
    """Activation checkpointing: save memory by keeping only each layer's input, and running the
    layer again in the backward pass."""
    worker_timeout_seconds: float = Field(default=600.0, ge=1, le=1e6)
    """The most seconds that a worker waits for the others."""
    cache_megabytes: NonNegativeInt = 1024
    """The megabytes of memory for cached features. The rest are cached on disk."""
    disk_cache_megabytes: NonNegativeInt = 10_240
    """The size limit of each of the two caches that later runs read: that of the features, and
    that of the outputs of frozen pretrained layers. With 0, this run uses neither."""
    max_skipped: PositiveInt = 20
    """Stop the run after this many skipped updates in a row."""

    def dump_explicit(self) -> RawConfig:
        """Return only the keys that have been set, without the defaults of the others."""
        return self.model_dump(mode="json", serialize_as_any=True, exclude_unset=True)

    def with_changes(self, changes: RawConfig) -> "Recipe":
        """Return a copy with `changes` merged in. Other keys that were unset remain unset."""
        return Recipe.parse(merge_configs(self.dump_explicit(), changes))

    def with_defaults(self, proposal: RawConfig) -> "Recipe":
        """Return a copy that takes from `proposal` only the keys that exist and are still unset."""
        return self.with_changes(_unset_only(self, proposal))

    @cached_property
    def tasks(self) -> list[dict[str, TaskSettings]]:
        """Each stage's tasks by name, complete with the settings that they inherit."""
        defaults = self.dump()
        defaults = {key: defaults[key] for key in TaskDefaults.model_fields}
        previous: dict[str, RawConfig] = {}  # Each task's settings in its latest stage so far.
        stages = []
        for index, stage in enumerate(self.stages):
            tasks: dict[str, TaskSettings] = {}
            for name, changes in stage.tasks.items():
                path, changes = ("stages", index, "tasks", name), changes or {}
                task = TaskSettings.parse(_merge_task(previous.get(name, defaults), changes), path)
                if task.batch_of:
                    task = _copy_loader_settings(task, tasks, changes, path)
                previous[name] = task.dump()
                self._check_task(task, path, changes)
                tasks[name] = self._complete_task(task)
            stages.append(tasks)
        return stages

    @property
    def all_tasks(self) -> list[TaskSettings]:
        """The tasks of all the stages, in one list."""
        return [task for stage in self.tasks for task in stage.values()]

    @property
    def stage_shares(self) -> list[float]:
        """Each stage's share of the budget: 0 for a fixed length, or the rest if it has none."""
        num_open = sum(not (stage.share or stage.has_fixed_length) for stage in self.stages)
        rest = 1 - sum(stage.share or 0 for stage in self.stages)
        if num_open and rest < 1e-9:
            reason = "the shares leave nothing for a stage that has none. Lower them."
            raise SettingError(("stages",), reason)
        return [
            0 if stage.has_fixed_length else stage.share or rest / num_open for stage in self.stages
        ]

    @property
    def sound_effects(self) -> list[Effect]:
        """The augmentations of any task that work on the waveform, and not on features."""
        augmentations = [aug for task in self.all_tasks for aug in task.augment.values()]
        return [aug for aug in augmentations if isinstance(aug, Effect)]

    @property
    def split_by(self) -> str | None:
        """The label whose groups are held out whole. A meta-test needs groups that are unseen."""
        needs_groups = self.validation.meta_test and not self.validation.sets
        return self.validation.split_by or (self.group_by if needs_groups else None)

    @property
    def meta_stage(self) -> int | None:
        """The index of the last stage whose update rule works on groups, as MAML does."""
        indices = [index for index, stage in enumerate(self.stages) if stage.update.needs_groups]
        return max(indices, default=None)

    def mixed_sources(self, data: str) -> dict[str, TrainingSource]:
        """Return the training corpus of this name, and all those that are mixed into it."""
        sources = self.data.items()
        return {name: source for name, source in sources if data in (name, source.mix_into)}

    @property
    def self_training_sources(self) -> list[str]:
        """The names of the corpora whose losses are all objectives that need no transcripts."""
        objectives = {name for name, item in self.objectives.items() if not item.needs_transcripts}
        losses: dict[str, set[str]] = {}
        for task in self.all_tasks:
            for name in filter(None, (task.data, task.query)):
                losses.setdefault(name, set()).update(task.losses)
        return [
            name
            for name, source in self.data.items()
            if losses.get(source.mix_into or name, {""}) <= objectives
        ]

    def heads_of(self, task: TaskDefaults) -> list[str]:
        """Return the names of the heads whose targets the task's losses need."""
        heads: list[str] = []
        for loss, weight in task.losses.items():
            if weight:
                objective = self.objectives.get(loss)
                heads += objective.heads if objective else [loss.partition(".")[0]]
        return list(dict.fromkeys(heads))

    def tasks_on(self, data: str) -> list[TaskSettings]:
        """Return the tasks that train on a corpus, alone or in a mix."""
        data = self.data[data].mix_into or data
        return [task for task in self.all_tasks if data in (task.data, task.query)]

    def trained_heads(self, data: str | None = None) -> list[str]:
        """Return the names of the heads that any task trains, or that train on this corpus."""
        tasks = self.tasks_on(data) if data else self.all_tasks
        return list(dict.fromkeys(head for task in tasks for head in self.heads_of(task)))

    def up_to_date_heads(self, pretrained: Collection[str]) -> list[str]:
        """Return the names of the heads that will match the encoder when the run ends.

        Those are the heads that the last stage trains. If the encoder is always frozen, they also
        include the heads of earlier stages, and the `pretrained` ones.
        """
        names = {head for task in self.tasks[-1].values() for head in self.heads_of(task)}
        if all("encoder" in task.freeze for task in self.all_tasks):
            names |= {*pretrained, *self.trained_heads()}
        return [name for name in self.model.heads if name in names]

    def check(self) -> Self:
        """Raise `SettingError` for a name that refers to nothing, or a setting with no effect."""
        tasks, _ = self.all_tasks, self.stage_shares  # Computing these checks them.
        self._check_groups()
        self._check_data(used={name for task in tasks for name in (task.data, task.query)})
        if self.data and len(self.self_training_sources) == len(self.data):
            reason = "self-training needs a task on transcribed data too. Add one."
            raise SettingError(("stages",), reason)
        for name, objective in self.objectives.items():
            if name in self.model.heads:
                raise SettingError(("objectives", name), "a head has this name. Rename one.")
            if not any(name in task.losses for task in tasks):
                raise SettingError(("objectives", name), "it has no weight. Add it to 'losses'.")
            for head in set(objective.heads) - self.model.heads.keys():
                reason = f"there is no head '{head}'. {suggest(head, self.model.heads)}"
                raise SettingError(("objectives", name, "heads"), reason)
        if TRAIN_SAMPLE_TAG in self.validation.sets:
            reason = "this tag is reserved for the sample of the training data. Choose another."
            raise SettingError(("validation", "sets", TRAIN_SAMPLE_TAG), reason)
        metric, head = self.validation.metric, self.model.main_head
        offered = self.model.heads[head].selection_metrics
        if metric not in ("cer", *offered):  # The default stands for the loss if there is no CER.
            reason = f"the head '{head}' has no {metric}. {suggest(metric, offered)}"
            raise SettingError(("validation", "metric"), reason)
        return self

    def _check_data(self, used: Collection[str | None]) -> None:
        for name, source in self.data.items():
            if source.mix_into and (source.mix_into not in used or name in used):
                reason = "it must be mixed into data that a task names, and not be named itself."
                raise SettingError(("data", name, "mix_into"), reason)
            if not source.mix_into and name not in used:
                reason = f"no task trains on it. Give a task 'data: {name}', or leave it out."
                raise SettingError(("data", name), reason)
            weights = [part.weight for part in self.mixed_sources(source.mix_into or name).values()]
            if source.weight and (len(weights) == 1 or None in weights):
                reason = "a weight is for a mix of corpora, in which every one has a weight."
                raise SettingError(("data", name, "weight"), reason)

    def _check_groups(self) -> None:
        if self.validation.meta_test and self.meta_stage is None:
            raise SettingError(("validation", "meta_test"), "no stage has update: meta. Add that.")
        if self.group_by and self.model.conversation_label:
            raise SettingError(("group_by",), "it does not go with conversations. Leave one out.")
        for index, stage in enumerate(self.stages):
            is_meta = stage.update.needs_groups
            for name, task in self.tasks[index].items():
                batch, path = task.batch, ("stages", index, "tasks", name)
                needs_groups = is_meta or batch.groups or batch.per_group or batch.weights
                if needs_groups and not self.group_by:
                    raise SettingError(path, "it needs groups. Name their label with --group-by.")
                if is_meta and batch.per_group == 1 and not task.query:
                    reason = "a group needs 2 utterances, for support and query. Raise per_group."
                    raise SettingError(path, reason)
                if task.query and not is_meta:
                    raise SettingError((*path, "query"), "it is for update: meta. Add that.")

    def _check_task(self, task: TaskSettings, path: KeyPath, changes: RawConfig) -> None:
        def path_to(key: str) -> KeyPath:  # A key that the task inherits is blamed at the top.
            return (*path, key) if key in changes else (key,)

        offered = list(self.objectives)
        for name, head in self.model.heads.items():
            offered += [name, *(f"{name}.{loss}" for loss in head.extra_losses)]
        for loss in task.losses.keys() - offered:
            reason = f"no head or objective offers this loss. {suggest(loss, offered)}"
            raise SettingError((*path_to("losses"), loss), reason)
        for loss in task.losses.keys() - self.objectives.keys():
            name, _, extra_loss = loss.partition(".")
            if problem := self.model.heads[name].validate_loss(extra_loss):
                raise SettingError((*path_to("losses"), loss), problem)
        if not any(task.losses.values()):
            reason = f"there is nothing to learn from. Add a weight, such as {offered[0]}: 1."
            raise SettingError(path_to("losses"), reason)
        if task.chunk_seconds and self.model.encoder.is_causal:
            reason = "the encoder never reads ahead, so all chunks give the same. Set this to null."
            raise SettingError(path_to("chunk_seconds"), reason)
        if task.chunk_seconds and (problem := self.model.validate_streaming()):
            raise SettingError(path_to("chunk_seconds"), problem)
        if task.mask and not self.model.masking:
            raise SettingError(path_to("mask"), "the model has no masking. Add model.masking.")
        if self._needs_masks(task) and (isinstance(task.mask, Schedule) or task.mask == 0):
            reason = "a contrastive loss always needs masked frames. Give a number above 0."
            raise SettingError(path_to("mask"), reason)
        for name in {task.data, task.query or task.data} - self.data.keys():
            option = "DATA" if name == "train" else f"--data {name}=DATA"
            raise SettingError(path, f"there is no data called '{name}'. Pass {option}.")
        for index in range(len(task.groups)):
            task.group_settings(index, path if "groups" in changes else ())

    def _complete_task(self, task: TaskSettings) -> TaskSettings:
        """Add the masking, freezing and parameter group that the rest of the recipe implies."""
        changes: RawConfig = {}
        if self.model.masking and task.mask is None and self._needs_masks(task):
            changes["mask"] = self.model.masking.probability
        if self.init:
            changes["freeze"] = (*task.freeze, *self.init.frozen_parts(self.model.encoder))
            if match := self.init.parts_with_own_lr(self.model.encoder, task.group_patterns):
                adamw = {"kind": "adamw", "lr": self.init.lr}
                changes["groups"] = (*task.groups, ParamGroupSettings(match=match, optimizer=adamw))
        return task.model_copy(update=changes)

    def _needs_masks(self, task: TaskSettings) -> bool:
        heads = self.model.heads
        return any(name in heads and heads[name].needs_masks for name in self.heads_of(task))


def _merge_task(inherited: RawConfig, changes: RawConfig) -> RawConfig:
    """Merge a task's own keys into those that it inherits."""
    inherited, batch = dict(inherited), changes.get("batch")
    if "losses" in changes:  # Listing a task's losses must be able to drop one.
        inherited["losses"] = {}
    if isinstance(batch, dict) and batch.keys() & _BATCH_LIMIT_KEYS:
        inherited["batch"] = merge_configs(inherited["batch"], dict.fromkeys(_BATCH_LIMIT_KEYS))
    merged: RawConfig = merge_configs(inherited, changes)
    return merged


def _copy_loader_settings(
    task: TaskSettings, earlier: Mapping[str, TaskSettings], changes: RawConfig, path: KeyPath
) -> TaskSettings:
    """Give a task the data and batch settings of the earlier one that its `batch_of` names."""
    sources = [name for name in earlier if not earlier[name].batch_of]
    if task.batch_of not in sources:
        reason = f"it must name an earlier task with batches of its own. {suggest('', sources)}"
        raise SettingError((*path, "batch_of"), reason)
    for key in changes.keys() & _LOADER_KEYS:
        reason = f"its batches are those of '{task.batch_of}'. Set it there."
        raise SettingError((*path, key), reason)
    source = earlier[task.batch_of]
    return task.model_copy(update={key: getattr(source, key) for key in _LOADER_KEYS})


def _unset_only(section: Settings | Mapping[str, Any], proposal: RawConfig) -> RawConfig:
    """Return the part of `proposal` whose keys exist in `section` and have not been set."""
    accepted: RawConfig = {}
    for key, value in proposal.items():
        if isinstance(section, Settings) and key in type(section).model_fields:
            child, is_set = getattr(section, key), key in section.model_fields_set
        elif isinstance(section, Mapping) and key in section:
            child, is_set = section[key], True
        else:
            continue
        kind = getattr(child, "kind", None)
        if isinstance(value, dict) and value.get("kind") in (None, kind):
            if changes := _unset_only(child, value):
                accepted[key] = changes | {"kind": kind} if kind else changes
        elif not is_set:  # It is a single value, or a section of another kind.
            accepted[key] = value
    return accepted
