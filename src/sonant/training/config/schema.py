"""The recipe: a model, its data, and stages of tasks."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from sonant.audio import (
    non_speech,  # noqa: F401 (they register their kinds)
)
from sonant.audio.augment import Augmentation
from sonant.audio.effects import Effect
from sonant.corpus.batch import BatchSettings
from sonant.model.file_format import AbsolutePath
from sonant.model.model import ChunkSeconds, ModelSettings
from sonant.training.config.sections import (
    Budget,
    CheckpointSettings,
    Identifier,
    InitSettings,
    LengthSettings,
    LmSettings,
    TrainingSource,
    ValidationSettings,
    WatchSettings,
)
from sonant.training.methods import (
    distillation,  # noqa: F401 (they register their kinds)
    maml,  # noqa: F401 (they register their kinds)
    mbr,  # noqa: F401 (they register their kinds)
)
from sonant.training.methods.base import Objective, UpdateRule
from sonant.training.optim.optimizers import OptimizerSettings, Precision
from sonant.utils.errors import suggest
from sonant.utils.schedules import Schedule, ScheduledFloat
from sonant.utils.settings import KeyPath, RawConfig, SettingError, Settings, merge_configs

_BATCH_LIMIT_KEYS = {"seconds", "utterances"}  # A task that gives either inherits neither.
_LOADER_KEYS = ("data", "batch", "augment", "accumulate")
TRAIN_SAMPLE_TAG = "train"
"""The tag under which a sample of the training data is scored."""


class ParamGroupSettings(Settings):
    """Parameters that are optimised in their own way. The first group that matches has them."""

    match: tuple[str, ...] = Field(min_length=1)
    """Names of parameters, as for `freeze`."""
    optimizer: RawConfig | str = Field(default_factory=dict)
    """How it differs from the task's."""
    schedule: RawConfig | str = Field(default_factory=dict)
    """How it differs from the task's."""


class TaskDefaults(Settings):
    """What a task may set. At the top of a recipe, these keys set it for every task."""

    losses: dict[str, ScheduledFloat] = Field(default_factory=dict)
    """Weights by name: `HEAD`, `HEAD.LOSS` or an objective. A task's replace those it inherits."""
    batch: BatchSettings = BatchSettings()
    augment: dict[str, Augmentation] = Field(default_factory=dict)
    chunk_seconds: tuple[ChunkSeconds, ...] = ()
    """Each batch is heard in chunks of one of these, at random; by default, as in decoding."""
    mask: ScheduledFloat | None = None
    """The probability for the model's masking. By default, its own if a loss needs it, else 0."""
    precision: Precision = "float32"
    """Of the encoder's matrix products. The plan sets it."""
    optimizer: OptimizerSettings = OptimizerSettings.parse("muon")
    schedule: Schedule = Schedule.parse("constant")
    """Multiplies the optimiser's rate."""
    groups: tuple[ParamGroupSettings, ...] = ()
    freeze: tuple[str, ...] = ()
    """Names of parameters, such as `encoder`, `encoder.layer1`, `heads.ctc` or `*.bias`."""
    clip_norm: PositiveFloat | None = None
    """The most that the norm of all the gradients may be, after `clip_value`."""
    clip_value: PositiveFloat | None = None
    """The most that any one gradient may be."""
    clip_scale: PositiveFloat | None = None
    """Each gradient may pass `clip_value` by this many times the size of its parameter."""
    accumulate: PositiveInt = 1
    """Batches to each update."""

    @field_validator("augment", mode="before")
    @classmethod
    def _default_kind_to_name(cls, augment: Any) -> Any:
        if not isinstance(augment, dict):
            return augment
        return {
            name: {"kind": name, **one} if isinstance(one, dict) else one
            for name, one in augment.items()
        }

    @property
    def group_patterns(self) -> list[str]:
        return [pattern for group in self.groups for pattern in group.match]

    def group_settings(self, index: int, place: KeyPath = ()) -> tuple[OptimizerSettings, Schedule]:
        """The optimiser and schedule of one of the groups."""
        group, place = self.groups[index], (*place, "groups", index)
        optimizer = merge_configs(self.optimizer.dump(), group.optimizer)
        schedule = merge_configs(self.schedule.dump(), group.schedule)
        return (
            OptimizerSettings.parse(optimizer, (*place, "optimizer")),
            Schedule.parse(schedule, (*place, "schedule")),
        )


class TaskSettings(TaskDefaults):
    """A stream of batches, weighted losses and an optimiser."""

    data: str = "train"
    """The name of what it learns from."""
    repeat: PositiveInt = 1
    """Updates in a row, each time its turn comes."""
    batch_of: str | None = None
    """An earlier task of the stage, whose last batch it learns from in place of a new one."""
    query: str | None = None
    """For meta-transfer: the data that every query is from."""


class Stage(LengthSettings):
    """Tasks that take turns, for one of three lengths. With none, it gets the rest."""

    share: PositiveFloat | None = None
    """Of the budget that stages with a fixed length leave over."""
    updates: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    update: UpdateRule = UpdateRule.parse("plain")
    tasks: dict[Identifier, RawConfig | None] = Field(default={"main": {}}, min_length=1)
    """How each differs from the top of the recipe, or from itself in an earlier stage."""

    @property
    def has_fixed_length(self) -> bool:
        return bool(self.updates or self.epochs)


class Recipe(TaskDefaults):
    """A model, its data, and stages of tasks."""

    model: ModelSettings
    objectives: dict[Identifier, Objective] = Field(default_factory=dict)
    """Losses that may run the model again, by the names that `losses` gives them."""
    stages: tuple[Stage, ...] = Field((Stage(),), min_length=1)
    budget: Budget = Budget()
    data: dict[Identifier, TrainingSource] = Field(default_factory=dict)
    """By the names that tasks use. `DATA` is `train`."""
    group_by: str | None = Field(default=None, min_length=1)
    """The label that parts the data into groups."""
    validation: ValidationSettings = ValidationSettings()
    lm: LmSettings = LmSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()
    watch: WatchSettings = WatchSettings()
    init: InitSettings | None = None
    units_of: AbsolutePath | None = None
    """A model whose units and text policy are taken, in place of ones learned from the data."""
    seed: NonNegativeInt = 0
    """Of the weights, the order of the data and its augmentation."""
    threads: PositiveInt | None = Field(None, le=1024)
    """For each worker. The plan sets it from the cores."""
    device: str = "auto"
    """`cpu`, `cuda` or `cuda:N`. By default, a GPU if there is one."""
    deterministic: bool = False
    """On a GPU too, use only algorithms that give the same result each time."""
    compile: bool = False
    """Train the encoder's layers through `torch.compile`."""
    recompute: bool = False
    """Keep only each layer's input for the backward pass, and run the layer again there."""
    worker_timeout_seconds: float = Field(default=600.0, ge=1, le=1e6)
    """The longest that a worker waits for the others."""
    cache_megabytes: NonNegativeInt = 1024
    """Features past this much memory are cached on disk."""
    max_skipped: PositiveInt = 20
    """The run stops after this many skipped updates in a row."""

    @cached_property
    def tasks(self) -> list[dict[str, TaskSettings]]:
        """Each stage's tasks, with all that they inherit."""
        defaults = {
            key: one for key, one in self.dump().items() if key in TaskDefaults.model_fields
        }
        latest: dict[str, RawConfig] = {}
        stages = []
        for number, stage in enumerate(self.stages):
            tasks: dict[str, TaskSettings] = {}
            for name, changes in stage.tasks.items():
                place, changes = ("stages", number, "tasks", name), changes or {}
                inherited = dict(latest.get(name, defaults))
                if "losses" in changes:  # Listing a task's losses must be able to drop one.
                    inherited["losses"] = {}
                if (
                    isinstance(batch := changes.get("batch"), dict)
                    and batch.keys() & _BATCH_LIMIT_KEYS
                ):
                    inherited["batch"] = merge_configs(
                        inherited["batch"], dict.fromkeys(_BATCH_LIMIT_KEYS)
                    )
                task = TaskSettings.parse(merge_configs(inherited, changes), place)
                tasks[name] = task = _inherit_loader_settings(task, tasks, changes, place)
                latest[name] = task.dump()
                self._check_task(task, place, changes)
                tasks[name] = self._complete_task(task)
            stages.append(tasks)
        return stages

    def _complete_task(self, task: TaskSettings) -> TaskSettings:
        """With what follows from the rest of the recipe."""
        changes: RawConfig = {}
        if self.model.masking and task.mask is None and self._needs_masks(task):
            changes["mask"] = self.model.masking.probability
        if self.init and (parts := self.init.frozen_parts(self.model.encoder)):
            changes["freeze"] = (*task.freeze, *parts)
        if self.init and (
            match := self.init.parts_with_own_lr(self.model.encoder, task.group_patterns)
        ):
            own = ParamGroupSettings(match=match, optimizer={"kind": "adamw", "lr": self.init.lr})
            changes["groups"] = (*task.groups, own)
        return task.model_copy(update=changes)

    def _needs_masks(self, task: TaskSettings) -> bool:
        heads = self.model.heads
        return any(name in heads and heads[name].needs_masks for name in self.heads_of(task))

    @property
    def stage_shares(self) -> list[float]:
        """Each stage's share: 0 if it has a fixed length, and what is left if it has none."""
        open_ended = sum(not (stage.share or stage.has_fixed_length) for stage in self.stages)
        left = 1 - sum(stage.share or 0 for stage in self.stages)
        if open_ended and left < 1e-9:
            raise SettingError(("stages",), "the shares leave nothing for a stage that has none.")
        return [
            0 if stage.has_fixed_length else stage.share or left / open_ended
            for stage in self.stages
        ]

    @property
    def sound_effects(self) -> list[Effect]:
        every = (
            one for stage in self.tasks for task in stage.values() for one in task.augment.values()
        )
        return [one for one in every if isinstance(one, Effect)]

    def heads_of(self, task: TaskDefaults) -> list[str]:
        """The heads whose targets `task` needs."""
        heads: list[str] = []
        for loss in filter(task.losses.get, task.losses):
            objective = self.objectives.get(loss)
            heads += objective.heads if objective else [loss.partition(".")[0]]
        return list(dict.fromkeys(heads))

    def mixed_sources(self, data: str) -> dict[str, TrainingSource]:
        """The data of this name, and all that is mixed into it."""
        return {name: one for name, one in self.data.items() if data in (name, one.mix_into)}

    def trained_heads(self, data: str | None = None) -> list[str]:
        """The heads that any task trains, or any task on this data."""
        data = data and (self.data[data].mix_into or data)
        tasks = [
            task
            for stage in self.tasks
            for task in stage.values()
            if data in (None, task.data, task.query)
        ]
        return list(dict.fromkeys(head for task in tasks for head in self.heads_of(task)))

    def up_to_date_heads(self, trained_before: Collection[str]) -> list[str]:
        """Those that fit the encoder when the run ends: the last stage trains them, or they come
        trained and it never moves."""
        fresh = {head for task in self.tasks[-1].values() for head in self.heads_of(task)}
        if all("encoder" in task.freeze for tasks in self.tasks for task in tasks.values()):
            fresh |= {*trained_before, *self.trained_heads()}
        return [name for name in self.model.heads if name in fresh]

    def dump_explicit(self) -> RawConfig:
        """Without what was left open."""
        return self.model_dump(mode="json", serialize_as_any=True, exclude_unset=True)

    def with_changes(self, changes: RawConfig) -> "Recipe":
        """A copy with `changes`, in which what was left open is still open."""
        return Recipe.parse(merge_configs(self.dump_explicit(), changes))

    def check(self) -> Self:
        """Refuse names that lead nowhere, and settings that nothing would use."""
        tasks = [task for stage in self.tasks for task in stage.values()]
        assert self.stage_shares
        used = {name for task in tasks for name in (task.data, task.query)}
        self._check_groups()
        for name, source in self.data.items():
            if source.mix_into and (source.mix_into not in used or name in used):
                reason = "it must be mixed into data that a task names, and not be named itself."
                raise SettingError(("data", name, "mix_into"), reason)
            if not source.mix_into and name not in used:
                reason = f"no task trains on it. Give a task 'data: {name}', or leave it out."
                raise SettingError(("data", name), reason)
            weights = [one.weight for one in self.mixed_sources(source.mix_into or name).values()]
            if source.weight and (len(weights) == 1 or None in weights):
                reason = "a weight is for a mix of corpora, in which every one has a weight."
                raise SettingError(("data", name, "weight"), reason)
        for name, objective in self.objectives.items():
            if name in self.model.heads:
                raise SettingError(("objectives", name), "a head has this name. Rename one.")
            if not any(name in task.losses for task in tasks):
                raise SettingError(("objectives", name), "it has no weight. Add it to 'losses'.")
            for head in set(objective.heads) - self.model.heads.keys():
                reason = f"there is no head '{head}'. {suggest(head, self.model.heads)}"
                raise SettingError(("objectives", name, "heads"), reason)
        if TRAIN_SAMPLE_TAG in self.validation.sets:
            reason = "this tag is kept for the sample of the training data. Choose another."
            raise SettingError(("validation", "sets", TRAIN_SAMPLE_TAG), reason)
        return self

    @property
    def split_by(self) -> str | None:
        """The label whose groups are held out whole. A meta-test needs groups that are new."""
        needs_groups = self.validation.meta_test and not self.validation.sets
        return self.validation.split_by or (self.group_by if needs_groups else None)

    @property
    def meta_stage(self) -> int | None:
        """The last whose update rule works on groups."""
        return max(
            (at for at, one in enumerate(self.stages) if one.update.needs_groups), default=None
        )

    def _check_groups(self) -> None:
        if self.validation.meta_test and self.meta_stage is None:
            raise SettingError(("validation", "meta_test"), "no stage has update: meta. Add that.")
        if self.group_by and self.model.conversation_label:
            raise SettingError(("group_by",), "it does not go with conversations. Leave one out.")
        for number, (stage, tasks) in enumerate(zip(self.stages, self.tasks, strict=True)):
            for name, task in tasks.items():
                batch, place = task.batch, ("stages", number, "tasks", name)
                if not self.group_by and (
                    stage.update.needs_groups or batch.groups or batch.per_group or batch.weights
                ):
                    raise SettingError(place, "it needs groups. Name their label with --group-by.")
                if stage.update.needs_groups and batch.per_group == 1 and not task.query:
                    reason = "a group needs 2 utterances, for support and query. Raise per_group."
                    raise SettingError(place, reason)
                if task.query and not stage.update.needs_groups:
                    raise SettingError((*place, "query"), "it is for update: meta. Add that.")

    def _check_task(self, task: TaskSettings, place: KeyPath, changes: RawConfig) -> None:
        def place_of(key: str) -> KeyPath:
            return place if key in changes else ()

        known = [*self.objectives]
        for name, head in self.model.heads.items():
            known += [name, *(f"{name}.{loss}" for loss in head.extra_losses)]
        for loss in task.losses.keys() - known:
            reason = f"no head or objective offers this loss. {suggest(loss, known)}"
            raise SettingError((*place_of("losses"), "losses", loss), reason)
        for loss in task.losses.keys() - self.objectives.keys():
            name, _, own = loss.partition(".")
            if objection := self.model.heads[name].validate_loss(own):
                raise SettingError((*place_of("losses"), "losses", loss), objection)
        if not any(task.losses.values()):
            reason = f"there is nothing to learn from. Add a weight, such as {known[0]}: 1."
            raise SettingError((*place_of("losses"), "losses"), reason)
        if task.chunk_seconds and (objection := self._validate_chunking()):
            raise SettingError((*place_of("chunk_seconds"), "chunk_seconds"), objection)
        if task.mask and not self.model.masking:
            raise SettingError(
                (*place_of("mask"), "mask"), "the model has none. Add model.masking."
            )
        if self._needs_masks(task) and (isinstance(task.mask, Schedule) or task.mask == 0):
            reason = "a contrastive loss always needs hidden frames. Give a number above 0."
            raise SettingError((*place_of("mask"), "mask"), reason)
        for name in {task.data, task.query or task.data} - self.data.keys():
            option = "DATA" if name == "train" else f"--data {name}=DATA"
            raise SettingError(place, f"there is no data called '{name}'. Pass {option}.")
        for index in range(len(task.groups)):
            task.group_settings(index, place_of("groups"))

    def _validate_chunking(self) -> str | None:
        if self.model.encoder.is_causal:
            return "the encoder never reads ahead, so all chunks give the same. Set this to null."
        return self.model.validate_streaming()


def _inherit_loader_settings(
    task: TaskSettings, earlier: Mapping[str, TaskSettings], changes: RawConfig, place: KeyPath
) -> TaskSettings:
    """With the settings that make the batches, from the task whose batches it takes."""
    if not task.batch_of:
        return task
    leaders = [name for name, one in earlier.items() if not one.batch_of]
    if task.batch_of not in leaders:
        reason = f"it must name an earlier task with batches of its own. {suggest('', leaders)}"
        raise SettingError((*place, "batch_of"), reason)
    for key in changes.keys() & _LOADER_KEYS:
        reason = f"its batches are those of '{task.batch_of}'. Set it there."
        raise SettingError((*place, key), reason)
    leader = earlier[task.batch_of]
    return task.model_copy(update={key: getattr(leader, key) for key in _LOADER_KEYS})
