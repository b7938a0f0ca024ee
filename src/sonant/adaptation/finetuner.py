"""Fine-tuning a finished model for a few updates in memory, with no run folder.

`adapt` and `kshot` both train through `Finetuner`. This file also has the loss that stands in for
replay when the old data is gone, and the functions that add new tokens and words to a model.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional as F

from sonant.corpus.batch import Batch, Example
from sonant.corpus.utterance import Problem, Utterance
from sonant.model.heads.base import Loss
from sonant.model.model import Model
from sonant.model.taps import Frames, Taps
from sonant.model.weights import SkipRandomInit, assign_weights, frozen_names, unshare_weights
from sonant.recognition.decoding import TranscriptDecoder, load_language
from sonant.text.scoring import UtteranceScore
from sonant.training.config.loader import Overrides, RecipeBuilder
from sonant.training.config.schema import Recipe, TaskSettings
from sonant.training.config.sections import DataSource
from sonant.training.data.datasets import FeatureCache, load_example, load_examples
from sonant.training.data.frozen_cache import make_frozen_cacher
from sonant.training.data.loader import BatchLoader
from sonant.training.data.sampler import StratifiedSampler
from sonant.training.data.task_data import TaskData, attach_targets, feature_axes
from sonant.training.methods.base import Objective, PlainUpdate, UpdateRule
from sonant.training.optim.param_groups import validate_param_patterns
from sonant.training.step import Task, TaskState
from sonant.training.validation import run_validation
from sonant.training.warm_start import extend_vocabulary_weights
from sonant.utils.console import format_first_few, log
from sonant.utils.errors import SonantError, TrainingError, suggest
from sonant.utils.schedules import Clock, Clocks
from sonant.utils.seeds import derive_seed
from sonant.utils.settings import RawConfig, SettingError

_ALLOWED_KEYS = "optimizer schedule augment freeze groups losses clip_norm precision".split()
_LOWER_THE_LR = "Lower the learning rate with --set optimizer.lr=VALUE"


class Finetuner:
    """Trains and scores a model in place, as one task on the heads that its search uses.

    `task` holds the default task settings, which the user's `overrides` then change. The weights
    that it trains get memory of their own, so the model may share its weights with another.
    """

    def __init__(
        self, model: Model, task: RawConfig, overrides: Overrides, cache: FeatureCache
    ) -> None:
        self.model, self.head, self._cache = model, model.text_head(), cache
        heads = [head.name for head in model.search_heads(self.head).values()]
        builder = RecipeBuilder({"losses": dict.fromkeys(heads, 1 / len(heads)), **task})
        freeze, lr_scale = model.settings.encoder.adaptation_defaults()
        if freeze is not None:
            builder.document["freeze"] = freeze
        if lr_scale != 1:
            builder.set(("optimizer", "lr"), lr_scale * task["optimizer"]["lr"], "")
        if model.settings.frontend.input_type == "text":
            builder.document.pop("augment", None)
        builder.apply_overrides(overrides)
        with builder.locating_errors():
            for key in builder.document.keys() - _ALLOWED_KEYS:
                reason = f"this key cannot be set when adapting. {suggest(key, _ALLOWED_KEYS)}"
                raise SettingError((key,), reason)
            required: RawConfig = {"model": model.settings.dump(), "data": {"train": {"path": ""}}}
            recipe = Recipe.parse(builder.document | required).check()
            [self._task_settings] = recipe.tasks[0].values()
            validate_param_patterns(model, self._task_settings)
            if recipe.sound_effects:
                reason = "adapting takes only speed, colour and specaugment."
                raise SettingError(("augment",), reason)
        self.frozen_names = frozen_names(model, [self._task_settings.freeze])
        """The names in the model's state dict that training leaves as they are."""
        unshare_weights(model, self.frozen_names)
        self._heads = recipe.trained_heads()
        self._cache_frozen = make_frozen_cacher(recipe, model, cache)

    def load_examples(
        self, utterances: Sequence[Utterance], for_training: bool, max_seconds: float = math.inf
    ) -> tuple[list[Example], list[Problem]]:
        """Load usable utterances in order, up to about `max_seconds`, and list unusable ones."""
        examples, problems, limits = list[Example](), list[Problem](), DataSource(path="")
        read = partial(load_example, frontend=self.model.frontend, limits=limits, cache=self._cache)
        for item in load_examples(utterances, read):
            if isinstance(item, Problem):
                problems.append(item)
            elif not (for_training or self.head.reference(item.utterance)):
                problems.append(item.utterance.problem("it has no transcript. Add one."))
            else:
                examples.append(self._cache_frozen(item) if self._cache_frozen else item)
                max_seconds -= item.seconds
                if max_seconds <= 0:
                    break
        if for_training:
            problems += attach_targets(self.model, examples, self._heads)
            examples = [ex for ex in examples if ex.targets.keys() >= set(self._heads)]
        return examples, problems

    def train_steps(
        self,
        pools: Sequence[tuple[Sequence[Example], int]],
        updates: int,
        seed: int,
        objectives: Mapping[str, tuple[Objective, float]] | None = None,
        rule: UpdateRule | None = None,
        changes: RawConfig | None = None,
    ) -> Iterator[int]:
        """Train for up to `updates` steps, and yield the number done after each.

        Each of the `pools` is some examples, and how many of them go in every batch. `objectives`
        are further losses with their weights, and `changes` replace keys of the task.
        """
        examples, strata = list[Example](), []
        for pool, _ in pools:
            strata.append(range(len(examples), len(examples) + len(pool)))
            examples += pool
        # Augmentation is seeded by the id, so unique ids give each copy of an example its own.
        examples = [_with_id(ex, f"{ex.utterance.id}/{i}") for i, ex in enumerate(examples)]
        sampler = StratifiedSampler(strata, [count for _, count in pools], seed)
        settings = self._task_settings
        if changes:
            settings = TaskSettings.parse(settings.dump() | changes)
        axes = feature_axes(self.model, examples[0].cached_layers)
        data = TaskData(BatchLoader(examples, sampler, settings.augment, axes, seed), self._heads)
        extra_losses, weights = {}, dict(settings.losses)
        for name, (objective, weight) in (objectives or {}).items():
            extra_losses[name], weights[name] = objective, weight
        settings = settings.model_copy(update={"losses": weights})
        task = Task(settings, self.model, extra_losses, data, TaskState())
        for update in range(1, updates + 1):
            task.activate()
            clock = Clock(update, updates, updates)
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                clocks = Clocks(run=clock, stage=clock, task=clock)
                result = task.train_step(rule or PlainUpdate(), clocks, derive_seed(seed, update))
            if result.skip_reason:
                cure = "Use shorter audio" if result.oom_batches else _LOWER_THE_LR
                raise TrainingError(f"In update {update}, {result.skip_reason}. {cure}.")
            yield update

    def evaluate(
        self, examples: Sequence[Example], decoder: TranscriptDecoder
    ) -> list[UtteranceScore]:
        """Transcribe and score the examples, and return the scores in the same order."""
        # With no targets, no loss is computed. The numbers undo the sorting into batches.
        numbered = [replace(_with_id(ex, str(i)), targets={}) for i, ex in enumerate(examples)]
        result = run_validation(self.model, "", numbered, [self.head.name], decoder)
        scores = sorted(result.comparisons[""][self.head.name], key=lambda score: int(score.id))
        return [replace(score, id=examples[int(score.id)].utterance.id) for score in scores]


def _with_id(example: Example, utterance_id: str) -> Example:
    return replace(example, utterance=replace(example.utterance, id=utterance_id))


class AnchorObjective(Objective):
    """The cosine distance between the encoder's output and that of the model before adapting.

    It is measured on the batch played backwards. That sounds like speech, but holds none of the
    words whose recognition is meant to change.
    """

    model_config = Objective.model_config | {"arbitrary_types_allowed": True}
    base_model: Model
    """The model as it was before adapting."""

    def loss(self, model: Model, taps: Taps, batch: Batch) -> Loss:
        frames = (batch.lengths[:, None] - 1 - torch.arange(batch.inputs.size(1))).clamp(min=0)
        backwards = batch.inputs.take_along_dim(frames[..., None], 1)  # (B, T, F)
        cached_layers, tap = batch.examples[0].cached_layers, model.text_head().tap
        new = model(backwards, batch.lengths, stored=cached_layers)[tap]
        with torch.no_grad():
            old = self.base_model(backwards, batch.lengths, stored=cached_layers)[tap]
        distances = 1 - F.cosine_similarity(new.values, old.values, dim=2)[..., None]  # (B, T, 1)
        totals = Frames(distances, old.lengths).masked_values().sum(dim=(1, 2))
        return Loss(totals, int(old.lengths.sum()))


def extend_vocabulary(model: Model, utterances: Sequence[Utterance]) -> Model:
    """Return a model whose heads have every token of the transcripts, which may be `model`.

    A new model shares the memory of the weights that did not have to grow.
    """
    inventories, main = dict(model.inventories), model.text_head()
    for name in model.settings.text_heads:
        head = model.text_head(name)
        extended = head.settings.reuse_inventory(inventories[name], utterances, model.settings.text)
        if extended is None and head is main:
            texts = (head.target_text(utterance) for utterance in utterances)
            missing = {token for text in texts for token in head.units.oov_tokens(text)}
            raise SonantError(
                f"The model's tokenizer cannot spell: {format_first_few(sorted(missing))}. "
                "Spell the text another way, or train again with sonant train --init."
            )
        inventories[name] = extended or inventories[name]
    if inventories == model.inventories:
        return model
    new_tokens = set(inventories[main.name]["symbols"]) - set(main.units.tokens)
    if any(token.isdigit() for token in new_tokens):
        log.warning("The model has never written digits. Numbers are learned sooner as words.")
    with torch.random.fork_rng(devices=[]), SkipRandomInit():
        new_model = Model(model.settings, inventories)
    weights = model.state_dict()
    for name in model.heads:
        extend_vocabulary_weights(model, new_model, name, weights)
    assign_weights(new_model, weights)
    for name, value in vars(model).items():  # The LMs and all else that a new model lacks.
        if getattr(new_model, name, None) is None:
            setattr(new_model, name, value)
    if model.neural_lms:
        log.warning("The neural LM lacks the new letters, and is left out. Train one, and tune.")
    return new_model.eval()


def add_words(model: Model, utterances: Sequence[Utterance]) -> list[str]:
    """Add the transcripts' words to the LM and any lexicon, and return those that either lacked."""
    head = model.text_head()
    texts = (utterance.transcript(head.spelling.transcript) or "" for utterance in utterances)
    # Sorted, because in their spoken order the words would give the transcripts away.
    words = sorted({word for sentence in head.spelling.lm_sentences(texts) for word in sentence})
    language = load_language(model, head)
    new_words = [word for word in words if word not in language.lm_word_ids] if model.lm else []
    if model.lm and new_words:
        model.lm = model.lm.with_words(new_words)
    if model.lexicon is not None:
        unlisted = {word: list[str]() for word in words if word not in model.lexicon}
        model.lexicon = dict(sorted((model.lexicon | unlisted).items()))
        new_words += unlisted
    if language.phone_tokenizer:
        language.phone_tokenizer.add_words(words)
        model.inventories[head.name] = head.units.state()
    return list(dict.fromkeys(new_words))
