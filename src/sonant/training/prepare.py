"""Preparing a run: from a recipe and its listed data to the model and examples that it trains on.

A new run is planned by `autoconfig.resolve` and gets fresh weights. A resumed run takes both from
its checkpoint. Then either attaches the targets, and checks all it can before the first update.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from sonant.corpus.batch import Example
from sonant.corpus.splits import sample_utterances
from sonant.corpus.utterance import Utterance
from sonant.model.batched_inference import run_inference
from sonant.model.heads.base import TextHead
from sonant.model.model import Model
from sonant.model.weights import SkipRandomInit, assign_weights
from sonant.recognition.decoding import TranscriptDecoder
from sonant.training import validation
from sonant.training.autoconfig.resolve import resolve
from sonant.training.checkpoint import Checkpoint
from sonant.training.config.schema import TRAIN_SAMPLE_TAG, Recipe
from sonant.training.data.datasets import DataModule
from sonant.training.data.fingerprint_v1 import matches_fingerprint_v1
from sonant.training.data.frozen_cache import make_frozen_cacher
from sonant.training.data.task_data import TaskData, TaskDataset, attach_targets, build_task_data
from sonant.training.language_model import DecodingSetup
from sonant.training.methods.maml import MamlUpdate
from sonant.training.optim.param_groups import validate_param_patterns
from sonant.training.run_dir import Run
from sonant.training.step import Task, TaskState, blocks_to_wrap
from sonant.training.validation import MetaTestEpisode, SelectionMetric, ValidationResult
from sonant.training.warm_start import WarmStart
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.seeds import derive_seed
from sonant.utils.settings import RawConfig, SettingError

_FINAL_VALIDATIONS = 4  # Of the last model, the best model, the average, and the model with its LM.
_NEURAL_SEARCH_COST = 3  # How much slower validation is with a beam search that runs networks.
_CACHING_TIME_FRACTION = 0.8  # Of a budget of minutes, by which frozen layers must be cached.
_STATISTICS_SECONDS = 300.0  # Of training audio, for an encoder that standardises its output.


@dataclass(frozen=True)
class PreparedRun:
    """Everything that the trainer needs: the complete recipe, the model and the loaded data."""

    recipe: Recipe
    model: Model
    data: DataModule
    validation_sets: dict[str, list[Example]]
    """The examples to score, by tag. They include the sample of the training data."""
    fingerprint: dict[str, str]
    """A digest of each dataset, which must be the same when the run is resumed."""
    decoding: DecodingSetup | None = None
    """The LM and the search to tune, or `None` if no head transcribes."""
    meta_test_episodes: Sequence[MetaTestEpisode] = ()
    """If there are any, the set that selects the model is scored after adapting in each of them."""

    @property
    def validated_heads(self) -> list[str]:
        """The names of the heads that are scored: the main one, and then all that are trained."""
        return list(dict.fromkeys([self.recipe.model.main_head, *self.recipe.trained_heads()]))

    @property
    def selection_metric(self) -> SelectionMetric:
        """The validation set, head and metric that select the best model."""
        settings, head = self.recipe.validation, self.recipe.model.main_head
        tag = settings.select or self.data.selection_tags[0]
        return SelectionMetric(tag, head, settings.metric, self.recipe.model.heads[head])

    @property
    def final_validation_cost(self) -> int:
        """The time of the scoring after the last update, as a multiple of one validation's."""
        if self.decoding and self.decoding.runs_networks and not self.recipe.validation.decoder:
            return _FINAL_VALIDATIONS * _NEURAL_SEARCH_COST
        return _FINAL_VALIDATIONS

    def task_data(self, stage: int) -> dict[str, TaskData]:
        """Build new data loaders for a stage's tasks."""
        return build_task_data(self.recipe, self.model, self.data, stage)

    def prepare_objective(self, name: str, stage: int) -> RawConfig:
        """Let an objective work out its state, from the data that it trains on in this stage."""
        tasks = [task for task in self.recipe.tasks[stage].values() if name in task.losses]
        names = dict.fromkeys(key for task in tasks for key in self.recipe.mixed_sources(task.data))
        dataset = TaskDataset([self.data.training[key] for key in names], self.model, [], [])
        results = (dataset[index] for index in range(len(dataset.utterances)))
        examples = (result for result in results if isinstance(result, Example))
        language = self.decoding.language if self.decoding else None
        return self.recipe.objectives[name].prepare(self.model, examples, language)

    def batches_per_epoch(self) -> list[dict[str, int]]:
        """Return the number of batches in an epoch of each task, stage by stage."""
        return [
            {name: data.loader.sampler.batches_per_epoch for name, data in tasks.items()}
            for tasks in map(self.task_data, range(len(self.recipe.stages)))
        ]

    def with_decoding(self, is_final: bool) -> "PreparedRun":
        """Return a copy whose `decoding` has an LM that is estimated from the transcripts.

        Unless it `is_final`, a lazy dataset contributes only a sample of its transcripts.
        """
        metric, datasets = self.selection_metric, self.data.training.values()
        train: list[Utterance] = []
        for dataset in datasets:
            learned = [ex.utterance for ex in dataset.examples if metric.head in ex.targets]
            if learned and dataset.is_lazy:
                learned = dataset.used_utterances if is_final else dataset.representative
            train += learned
        train = train or [example.utterance for data in datasets for example in data.examples]
        valid = self.data.validation[metric.tag]
        held_out = [utt for data in self.data.validation.values() for utt in data.used_utterances]
        decoding = DecodingSetup(
            self.recipe, self.model, train, valid.examples, held_out, valid.is_training_data
        )
        return replace(self, decoding=decoding)

    def validate(self, model: Model, decoder: TranscriptDecoder | None = None) -> ValidationResult:
        """Score `model` on every validation set. Without a `decoder`, the recipe chooses one."""
        if self.decoding and self.recipe.validation.decoder:
            decoder = decoder or self.decoding.decoder
        result = ValidationResult({}, {})
        for tag in self.validation_sets:
            result |= self._validate_set(model, decoder, tag)
        return result

    def _validate_set(
        self, model: Model, decoder: TranscriptDecoder | None, tag: str
    ) -> ValidationResult:
        label = None if tag == TRAIN_SAMPLE_TAG else self.recipe.group_by
        heads, dist = self.validated_heads, self.data.dist

        def score(examples: Sequence[Example]) -> ValidationResult:
            return validation.run_validation(model, tag, examples, heads, decoder, label, dist)

        if not self.meta_test_episodes or tag != self.selection_metric.tag:
            return score(self.validation_sets[tag])
        # Each episode adapts as the first task of the last MAML stage does.
        stage = self.recipe.meta_stage or 0
        rule = self.recipe.stages[stage].update
        assert isinstance(rule, MamlUpdate)
        name, data = next(iter(self.task_data(stage).items()))
        settings = self.recipe.tasks[stage][name].model_copy(update={"precision": "float32"})
        task = Task(settings, model, self.recipe.objectives, data, TaskState())
        return validation.run_meta_test(tag, self.meta_test_episodes, task, rule, score)


def prepare_new_run(
    run: Run,
    recipe: Recipe,
    data: DataModule,
    warm_start: WarmStart,
    device: torch.device,
    started: float,
) -> PreparedRun:
    """Plan the run, load its data, and build its model with random or inherited weights."""
    recipe, inventories = resolve(recipe, data, warm_start, device, started)
    torch.default_generator.manual_seed(derive_seed(recipe.seed, "weights"))
    model = Model(recipe.model, inventories)
    for name in model.heads:
        model.head(name).init_weights()
    warm_start.load_weights(model, recipe.init)
    data.dist.broadcast_weights(model.move_to(device))
    for name in warm_start.borrowed_inventories:
        _warn_of_oov_targets(model, name, data.main.examples, "The training data")
    _cache_frozen_layers(recipe, model, data, started)
    model.encoder.fit_statistics(partial(_run_on_sample, model, data.main.examples))
    setup = _finish_preparing(run, recipe, model, data)
    examples = [example for dataset in data.training.values() for example in dataset.examples]
    for name in recipe.trained_heads():
        model.head(name).fit_statistics([ex.targets[name] for ex in examples if name in ex.targets])
    return setup


def prepare_resumed_run(
    run: Run, recipe: Recipe, data: DataModule, checkpoint: Checkpoint, device: torch.device
) -> PreparedRun:
    """Load the data and the checkpoint's weights, and check that the data has not changed."""
    durations = checkpoint.tensors_under("seconds/")
    data.lazy_durations = {name: seconds.numpy() for name, seconds in durations.items()}
    data.load(recipe, deadline=None)
    with SkipRandomInit():
        model = Model(recipe.model, checkpoint.header["inventories"])
    assign_weights(model, checkpoint.weights())
    _cache_frozen_layers(recipe, model.move_to(device), data, data.dist.now())
    setup = _finish_preparing(run, recipe, model, data)
    stored = checkpoint.header["fingerprint"]
    changed = [
        key
        for key in sorted(setup.fingerprint | stored)
        if setup.fingerprint.get(key) != stored.get(key)
        and not matches_fingerprint_v1(data, key, stored.get(key), recipe.validation)
    ]
    if changed:
        raise SonantError(
            f"The audio, transcripts or labels of {', '.join(changed)} have changed since this run "
            "began. Put them back, or start a new run from its model: "
            f"sonant train DATA --init {run.path}"
        )
    return setup


def _cache_frozen_layers(recipe: Recipe, model: Model, data: DataModule, started: float) -> None:
    if convert := make_frozen_cacher(recipe, model, data.cache, data.hasher):
        budget = 60 * (recipe.budget.minutes or 0)
        deadline = started + _CACHING_TIME_FRACTION * budget if budget else None
        data.map_examples(convert, deadline)


def _run_on_sample(model: Model, examples: Sequence[Example]) -> None:
    """Run the model on evenly spaced examples that last about `_STATISTICS_SECONDS` in all."""
    step = 1 + int(sum(example.seconds for example in examples) / _STATISTICS_SECONDS)
    for _ in run_inference(model.eval(), examples[::step]):
        pass


def _finish_preparing(run: Run, recipe: Recipe, model: Model, data: DataModule) -> PreparedRun:
    """Attach the targets, check the recipe, report what is left out, and estimate the LM."""
    for name, dataset in data.training.items():
        heads = recipe.trained_heads(name)
        data.problems += attach_targets(model, dataset.examples, heads, is_training=True)
    fingerprint = data.fingerprint()
    if any(other != fingerprint for other in data.dist.all_gather_object(fingerprint, "the data")):
        raise SonantError("The workers see different data. Give every machine the same files.")
    sets = {tag: dataset.examples for tag, dataset in data.validation.items()}
    setup = _prepare_validation(PreparedRun(recipe, model, data, sets, fingerprint))
    _check_tasks(setup)
    data.problems = list(dict.fromkeys(data.problems))
    if data.dist.is_main:
        data.skip_report.write(run, data.problems)

    main_head = recipe.model.main_head
    if main_head not in recipe.trained_heads() and not recipe.init:
        reason = f"no task trains '{main_head}', which decodes. Name another head here."
        raise SettingError(("model", "decode", "head"), reason)
    if not recipe.model.text_heads:
        if not recipe.lm.is_default or recipe.validation.decoder:
            raise SettingError(("lm",), "no head transcribes, so there is nothing to decode.")
        return setup
    setup = setup.with_decoding(is_final=False)
    if setup.decoding and data.dist.is_main:
        setup.decoding.write_g2p_guesses(run)
    return setup


def _prepare_validation(setup: PreparedRun) -> PreparedRun:
    """Attach and check the validation targets, and add the episodes and the training sample."""
    recipe, sets, training = setup.recipe, setup.validation_sets, setup.data.main.examples
    for tag, examples in sets.items():
        attach_targets(setup.model, examples, setup.validated_heads)
        _check_references(setup, tag)
    if recipe.model.encoder.layers:  # A language model reads no input.
        for name, examples in {"The training data": training, **sets}.items():
            recipe.model.frontend.check_inputs((example.utterance for example in examples), name)
    if recipe.validation.train_sample:
        by_id = {example.utterance.id: example for example in training if example.targets}
        utterances = [example.utterance for example in by_id.values()]
        sample = sample_utterances(utterances, recipe.validation.train_sample)
        sets[TRAIN_SAMPLE_TAG] = [by_id[utterance.id] for utterance in sample]
    if not (recipe.validation.meta_test and recipe.group_by):
        return setup
    heads = recipe.trained_heads()
    heads = [name for name in heads if not recipe.model.heads[name].is_group_classifier]
    examples, settings = sets[setup.selection_metric.tag], recipe.validation.meta_test
    episodes = validation.sample_episodes(examples, recipe.group_by, heads, settings)
    return replace(setup, meta_test_episodes=episodes)


def _check_references(setup: PreparedRun, tag: str) -> None:
    """Check that a validation set has transcripts, and that the main head can write them."""
    head, dataset = setup.model.head(setup.selection_metric.head), setup.data.validation[tag]
    if not isinstance(head, TextHead):
        return
    references = [head.reference(utterance) for utterance in dataset.used_utterances]
    if not any(references):
        raise SonantError(f"The validation set '{tag}' has no transcripts. Give --valid some.")
    setup.data.problems += [
        utterance.problem("it has no transcript to be scored against. Add one.")
        for utterance, reference in zip(dataset.used_utterances, references, strict=True)
        if reference is None and not dataset.is_training_data  # Those are listed already.
    ]
    _warn_of_oov_targets(setup.model, head.name, dataset.examples, f"The validation set '{tag}'")


def _warn_of_oov_targets(model: Model, name: str, examples: Sequence[Example], what: str) -> None:
    head = model.head(name)
    assert isinstance(head, TextHead)
    texts = (head.target_text(example.utterance) for example in examples)
    if oov := {token for text in texts for token in head.units.oov_tokens(text)}:
        message = "%s has tokens that are not in the vocabulary of '%s', so it cannot write: %s"
        log.warning(message, what, name, " ".join(sorted(oov)[:20]))


def _check_tasks(setup: PreparedRun) -> None:
    """Raise now the errors that a task or an objective would otherwise raise when it starts."""
    recipe, model = setup.recipe, setup.model
    blocks_to_wrap(model, recipe)
    for stage, tasks in enumerate(recipe.tasks):
        for task in tasks.values():
            validate_param_patterns(model, task)
        setup.task_data(stage)
    for name, objective in recipe.objectives.items():
        try:
            objective.check(model)
        except SonantError as error:
            raise SettingError(("objectives", name), str(error)) from None
