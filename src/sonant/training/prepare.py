"""All that the trainer needs, once a run is prepared.

From a recipe with gaps to all that the trainer needs: plan, data and model.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import nn

from sonant.audio.sources import TextSource
from sonant.corpus.batch import Example
from sonant.corpus.splits import sample_utterances
from sonant.corpus.utterance import Utterance
from sonant.model.frontends.non_audio import TextFrontendSettings
from sonant.model.heads.base import Head, NoTargetError, TextHead
from sonant.model.heads.ctc import CtcHead
from sonant.model.model import Model
from sonant.recognition.decoding import TranscriptDecoder
from sonant.training.autoconfig import defaults, sizing
from sonant.training.autoconfig import sizing as finetuning
from sonant.training.checkpoint import Checkpoint
from sonant.training.config.schema import TRAIN_SAMPLE_TAG, Recipe
from sonant.training.data.datasets import DataModule, fingerprint_datasets
from sonant.training.data.fingerprint_v1 import dataset_digest_v1
from sonant.training.data.frozen_cache import make_frozen_cacher
from sonant.training.data.splits import evenly_spaced_sample
from sonant.training.data.task_data import TaskData, attach_targets, build_task_data, max_strides
from sonant.training.distributed import DistributedContext
from sonant.training.language_model import DecodingSetup
from sonant.training.methods.maml import MamlUpdate
from sonant.training.optim.param_groups import validate_param_patterns
from sonant.training.run_dir import Run
from sonant.training.step import Task, TaskState, blocks_to_wrap
from sonant.training.validation import (
    MetaTestEpisode,
    SelectionMetric,
    ValidationResult,
    run_meta_test,
    run_validation,
    sample_episodes,
)
from sonant.training.warm_start import WarmStart
from sonant.utils.console import format_first_few, log
from sonant.utils.errors import SonantError
from sonant.utils.seeds import derive_seed
from sonant.utils.settings import RawConfig, SettingError

_FINAL_VALIDATIONS = 4  # The last model's, the best model's, the average's and the LM's.
_NEURAL_SEARCH_COST = 3  # With a search that runs networks on a whole beam.


@dataclass(frozen=True)
class PreparedRun:
    recipe: Recipe
    """With nothing left open."""
    model: Model
    data: DataModule
    validation_sets: dict[str, list[Example]]
    fingerprint: dict[str, str]
    decoding: DecodingSetup | None = None
    """`None` if no head transcribes."""
    meta_test_episodes: Sequence[MetaTestEpisode] = ()
    """For a meta-test of the set that selects."""

    @property
    def selection_tags(self) -> list[str]:
        return self.data.selection_tags

    @property
    def validated_heads(self) -> list[str]:
        return list(dict.fromkeys([self.recipe.model.main_head, *self.recipe.trained_heads()]))

    @property
    def selection_metric(self) -> SelectionMetric:
        settings = self.recipe.validation
        tag = settings.select or self.selection_tags[0]
        head = self.recipe.model.main_head
        return SelectionMetric(tag, head, settings.metric, self.recipe.model.heads[head])

    @property
    def final_validation_cost(self) -> int:
        """The work that follows the last update, apart from tuning, in the time of a validation."""
        is_dearer = self.decoding and self.decoding.runs_networks
        is_counted = self.recipe.validation.decoder
        return _FINAL_VALIDATIONS * (_NEURAL_SEARCH_COST if is_dearer and not is_counted else 1)

    def with_decoding(self, is_final: bool) -> "PreparedRun":
        """Until the run ends, streamed data gives the LM only a sample of its transcripts."""
        head, sets = self.selection_metric.head, self.data.training.values()
        texts: list[Utterance] = []
        for dataset in sets:
            taught = [one.utterance for one in dataset.examples if head in one.targets]
            if taught and dataset.is_lazy:
                taught = dataset.used_utterances if is_final else dataset.representative
            texts += taught
        texts = texts or [one.utterance for dataset in sets for one in dataset.examples]
        valid = self.validation_sets[self.selection_metric.tag]
        held_out = [
            example.utterance
            for tag, examples in self.validation_sets.items()
            if tag != TRAIN_SAMPLE_TAG
            for example in examples
        ]
        is_training_data = self.data.validation[self.selection_metric.tag].is_training_data
        language = DecodingSetup(self.recipe, self.model, texts, valid, held_out, is_training_data)
        return replace(self, decoding=language)

    def validate(self, model: Model, decoder: TranscriptDecoder | None = None) -> ValidationResult:
        if self.decoding and self.recipe.validation.decoder:
            decoder = decoder or self.decoding.decoder
        result = ValidationResult({}, {})
        for tag, examples in self.validation_sets.items():
            label = None if tag == TRAIN_SAMPLE_TAG else self.recipe.group_by
            score = partial(
                run_validation,
                model,
                tag,
                heads=self.validated_heads,
                decoder=decoder,
                label=label,
                dist=self.data.dist,
            )
            is_adapted = self.meta_test_episodes and tag == self.selection_metric.tag
            result |= self._meta_test(model, score) if is_adapted else score(examples)
        return result

    def _meta_test(
        self, model: Model, score: Callable[[Sequence[Example]], ValidationResult]
    ) -> ValidationResult:
        stage = self.recipe.meta_stage or 0
        rule, (name, feed) = (
            self.recipe.stages[stage].update,
            next(iter(self.task_data(stage).items())),
        )
        assert isinstance(rule, MamlUpdate)
        settings = self.recipe.tasks[stage][name].model_copy(update={"precision": "float32"})
        task = Task(settings, model, self.recipe.objectives, feed, TaskState())
        return run_meta_test(self.selection_metric.tag, self.meta_test_episodes, task, rule, score)

    def task_data(self, stage: int) -> dict[str, TaskData]:
        return build_task_data(self.recipe, self.model, self.data, stage)

    def batches_per_epoch(self) -> list[dict[str, int]]:
        """For each stage, by task."""
        stages = map(self.task_data, range(len(self.recipe.stages)))
        return [
            {name: own[name].loader.sampler.batches_per_epoch for name in own} for own in stages
        ]


_MAX_INPUT_OOV_RATE = 0.05  # Of a text input's symbols. More that are unknown get a warning.
# Of a budget of minutes. Work that would take longer is done during training, as it is needed.
_LOADING_TIME_FRACTION = 0.15
_CACHING_TIME_FRACTION = 0.6  # The frozen layers' outputs, counted from the start of the command.


def prepare_new_run(
    run: Run, recipe: Recipe, data: DataModule, started: float, device: torch.device
) -> PreparedRun:
    """Read the data, and plan whatever the recipe leaves open."""
    team, listed = data.dist, {name: one.utterances for name, one in data.training.items()}
    typical = evenly_spaced_sample(every := list(itertools.chain(*listed.values())))
    inheritance = WarmStart(recipe)
    recipe = inheritance.resolve_recipe(recipe, typical)
    recipe = defaults.fill_defaults(
        recipe,
        defaults.corpus_defaults(recipe, typical) | defaults.hardware_defaults(recipe, device),
    )
    torch.set_num_threads(recipe.threads or 1)
    recipe = defaults.configure_text_input(recipe, every)
    recipe = _broadcast_recipe(
        defaults.fill_defaults(recipe, defaults.lazy_loading_defaults(recipe, listed)), team
    )

    allowed = 60 * recipe.budget.minutes if recipe.budget.minutes else None
    data.load(recipe, team.now() + _LOADING_TIME_FRACTION * allowed if allowed else None)
    seconds = np.concatenate([one.durations for one in data.training.values()])
    left = max(started + allowed - team.now(), 0) if allowed else None
    hardware = sizing.Hardware(device, team.world_size)
    recipe = defaults.fill_defaults(
        recipe, finetuning.finetuning_defaults(recipe, seconds, left, hardware)
    )
    inventories = {
        name: _build_inventory(recipe, name, data, inheritance) for name in recipe.model.heads
    }
    outputs = sum(len(one.get("symbols", ())) for one in inventories.values())
    sized = sizing.size_defaults(recipe, seconds, left, hardware, outputs)
    recipe = _broadcast_recipe(defaults.fill_defaults(recipe, sized), team)

    model, strides = Model(recipe.model.model_copy(update={"shifts": 1}), inventories), []
    for name, dataset in data.training.items():
        some = dataset.examples[:: 1 + len(dataset.examples) // 5000]
        strides += max_strides(model, some, recipe.trained_heads(name))
    recipe = defaults.fill_defaults(
        recipe, defaults.search_defaults(recipe, inheritance.pretrained_search_heads(inventories))
    )
    recipe = Recipe.parse(
        defaults.fill_defaults(recipe, defaults.stride_defaults(recipe, strides)).dump()
    )

    torch.default_generator.manual_seed(derive_seed(recipe.seed, "weights"))
    model = Model(recipe.model, inventories)
    _init_blank_bias(model)
    inheritance.load_weights(model)
    team.broadcast_weights(model.move_to(device))
    for name in inheritance.borrowed_inventories:
        _warn_of_oov_targets(model.head(name), data.main.examples, "The training data")
    if store := make_frozen_cacher(recipe, model, data.cache):
        data.map_examples(store, started + _CACHING_TIME_FRACTION * allowed if allowed else None)
    return _attach_targets_and_check(run, recipe, model, data)


def _init_blank_bias(model: Model) -> None:
    """Make each new CTC head start with about half of every frame's probability on the blank.

    All silent frames look alike, so a random output layer favours one symbol for all of them. If
    that is a letter, training can settle on alignments that write it in the pauses.
    """
    for head in model.heads.values():
        if isinstance(head, CtcHead) and isinstance(head.output, nn.Linear):
            head.output.bias.data[head.blank] += math.log(max(len(head.tokenizer), 1))


def _broadcast_recipe(recipe: Recipe, team: DistributedContext) -> Recipe:
    """Plans depend on the machine, and the leader's hold."""
    return (
        recipe
        if team.world_size == 1
        else Recipe.parse(team.broadcast_object(recipe.dump_explicit(), "the plan"))
    )


def prepare_resumed_run(
    run: Run, recipe: Recipe, data: DataModule, checkpoint: Checkpoint, device: torch.device
) -> PreparedRun:
    """Read the data of a run that was planned before, and make sure that it is the same."""
    data.lazy_durations = {
        name: one.numpy() for name, one in checkpoint.tensors_under("seconds/").items()
    }
    data.load(recipe, deadline=None)
    model = Model(recipe.model, (header := checkpoint.header)["inventories"])
    model.load_state_dict(checkpoint.tensors_under("model/"))
    model.move_to(device)
    if store := make_frozen_cacher(recipe, model, data.cache):
        allowed = 60 * (recipe.budget.minutes or 0)
        data.map_examples(
            store, data.dist.now() + _CACHING_TIME_FRACTION * allowed if allowed else None
        )
    setup = _attach_targets_and_check(run, recipe, model, data)
    if changed := _changed_datasets(setup, header["fingerprint"]):
        names = ", ".join(sorted(changed))
        raise SonantError(
            f"The audio, transcripts or labels of {names} have changed since this run began. "
            f"Put them back, or start a new run from its model: sonant train DATA --init {run.path}"
        )
    return setup


def _changed_datasets(setup: PreparedRun, stored: dict[str, str]) -> set[str]:
    """The names of the data sets that do not have their stored fingerprints."""
    changed = {name for name, _ in set(setup.fingerprint.items()) ^ set(stored.items())}
    data, most_validated = setup.data, setup.recipe.validation.max_utterances
    loaded = [(f"data.{name}", dataset, 0) for name, dataset in data.training.items()]
    loaded += [
        (f"validation.{tag}", held, most_validated or 0) for tag, held in data.validation.items()
    ]
    for name, dataset, most in loaded:
        if name in changed and not dataset.is_lazy:
            digest = dataset_digest_v1(dataset, dataset.source.max_utterances or most or None)
            changed -= {name} if digest == stored.get(name) else set()
    return changed


def _build_inventory(
    recipe: Recipe, head: str, data: DataModule, inheritance: WarmStart
) -> RawConfig:
    names = [name for name in data.training if head in recipe.trained_heads(name)]
    utterances = [
        one for name in names or data.training for one in data.training[name].representative
    ]
    try:
        inherited = inheritance.inherited_inventory(head, recipe.model, utterances)
        return inherited or recipe.model.heads[head].learn(utterances, recipe.model.text)
    except NoTargetError as error:
        paths = ", ".join(recipe.data[name].path for name in names or data.training)
        raise SonantError(f"{paths}: the head '{head}' cannot learn: {error}") from None


def _attach_targets_and_check(
    run: Run, recipe: Recipe, model: Model, data: DataModule
) -> PreparedRun:
    """Attach the targets, and list all that has to be left out."""
    for name, dataset in data.training.items():
        data.problems += attach_targets(
            model, dataset.examples, recipe.trained_heads(name), is_training=True
        )
    sets = {tag: dataset.examples for tag, dataset in data.validation.items()}
    prints = fingerprint_datasets(
        {f"data.{name}": dataset.examples for name, dataset in data.training.items()}
        | {f"validation.{tag}": examples for tag, examples in sets.items()}
    )
    prints |= {f"data.{name}": digest for name, digest in data.lazy_digests.items()}
    if any(one != prints for one in data.dist.all_gather_object(prints, "the data")):
        raise SonantError("The workers see different data. Give every machine the same files.")
    setup = PreparedRun(recipe, model, data, sets, prints)
    blocks_to_wrap(model, recipe)
    for tag, examples in sets.items():
        attach_targets(model, examples, setup.validated_heads)
        _check_validation(setup, tag, examples)
    if (
        isinstance(frontend := recipe.model.frontend, TextFrontendSettings)
        and recipe.model.encoder.layers
    ):
        for what, examples in {"The training data": data.main.examples, **sets}.items():
            _warn_of_oov_inputs(frontend, examples, what)
    if recipe.validation.meta_test and recipe.group_by:
        heads = [
            one for one in recipe.trained_heads() if not recipe.model.heads[one].is_group_classifier
        ]
        episodes = sample_episodes(
            sets[setup.selection_metric.tag], recipe.group_by, heads, recipe.validation.meta_test
        )
        setup = replace(setup, meta_test_episodes=episodes)
    if count := recipe.validation.train_sample:
        sets[TRAIN_SAMPLE_TAG] = _sample_examples(data.main.examples, count)

    for stage, tasks in enumerate(recipe.tasks):
        for task in tasks.values():
            validate_param_patterns(model, task)
        setup.task_data(stage)
    for name, objective in recipe.objectives.items():
        try:
            objective.check(model)
        except SonantError as error:
            raise SettingError(("objectives", name), str(error)) from None
    data.problems = list(dict.fromkeys(data.problems))
    if data.dist.is_main:
        data.skip_report.write(run, data.problems)
    if setup.selection_metric.head not in recipe.trained_heads() and not recipe.init:
        reason = f"no task trains '{setup.selection_metric.head}', which decodes. Name another head here."  # noqa: E501
        raise SettingError(("model", "decode", "head"), reason)
    if not recipe.model.text_heads:
        if not recipe.lm.is_default or recipe.validation.decoder:
            raise SettingError(("lm",), "no head transcribes, so there is nothing to decode.")
        return setup
    setup = setup.with_decoding(is_final=False)
    if setup.decoding and data.dist.is_main:
        setup.decoding.write_g2p_guesses(run)
    return setup


def _check_validation(setup: PreparedRun, tag: str, examples: Sequence[Example]) -> None:
    head = setup.model.head(setup.selection_metric.head)
    metric, own = setup.selection_metric.metric, setup.recipe.model.heads[head.name]
    rates = ("wer", "bleu") if head.name in setup.recipe.model.text_heads else ()
    if metric not in ("cer", "loss", *rates, *own.selection_metrics):
        raise SettingError(("validation", "metric"), f"'{head.name}' has no {metric}. Change it.")
    if not isinstance(head, TextHead):
        return
    references = [head.reference(example.utterance) for example in examples]
    if not any(references):
        raise SonantError(f"The validation set '{tag}' has no transcripts. Give --valid some.")
    setup.data.problems += [
        example.utterance.problem("it has no transcript to be scored against. Add one.")
        for example, reference in zip(examples, references, strict=True)
        if reference is None and not setup.data.validation[tag].is_training_data  # Listed already.
    ]
    _warn_of_oov_targets(head, examples, f"'{tag}'")


def _warn_of_oov_targets(head: Head, examples: Sequence[Example], what: str) -> None:
    assert isinstance(head, TextHead)
    if unknown := set().union(
        *(head.tokenizer.oov_tokens(head.target_text(one.utterance)) for one in examples)
    ):
        shown = " ".join(sorted(unknown)[:20])
        log.warning("%s has units that '%s' lacks, and so cannot write: %s", what, head.name, shown)


def _warn_of_oov_inputs(
    frontend: TextFrontendSettings, examples: Sequence[Example], what: str
) -> None:
    sources = (one.utterance.audio.source for one in examples)
    symbols = [
        x for one in sources if isinstance(one, TextSource) for x in frontend.split(one.content)
    ]
    known = set(frontend.symbols)
    if len(unknown := [one for one in symbols if one not in known]) > _MAX_INPUT_OOV_RATE * len(
        symbols
    ):
        log.warning(
            "%s: the model has no vector for %.0f%% of the source's symbols, such as: %s. Check "
            "model.frontend.units, and any --init.",
            *(
                what,
                100 * len(unknown) / len(symbols),
                format_first_few(list(dict.fromkeys(unknown))),
            ),
        )


def _sample_examples(examples: Iterable[Example], count: int) -> list[Example]:
    by_id = {example.utterance.id: example for example in examples if example.targets}
    chosen = sample_utterances([example.utterance for example in by_id.values()], count)
    return [by_id[utterance.id] for utterance in chosen]
