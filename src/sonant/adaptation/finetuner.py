"""A few updates of a finished model, in memory: one task of the usual kind, with no run folder.

A loss that stands in for replay, when the old data is gone.

Making a finished model able to write the letters and words of new texts.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch.nn import functional as F

from sonant.corpus.batch import Batch, Example
from sonant.corpus.utterance import Problem, Utterance
from sonant.model.encoders.pretrained import PretrainedSettings
from sonant.model.heads.base import Loss
from sonant.model.model import Model
from sonant.model.taps import Frames, Taps
from sonant.recognition.decoding import TranscriptDecoder, load_language
from sonant.text.scoring import UtteranceScore
from sonant.training.config.loader import Overrides, RecipeBuilder
from sonant.training.config.schema import Recipe, TaskSettings
from sonant.training.config.sections import DataSource
from sonant.training.data.datasets import FeatureCache, load_examples, validate_signal
from sonant.training.data.frozen_cache import make_frozen_cacher
from sonant.training.data.loader import BatchLoader
from sonant.training.data.sampler import StratifiedSampler
from sonant.training.data.task_data import TaskData, attach_targets, feature_axes
from sonant.training.methods.base import Objective, PlainUpdate, UpdateRuleLike
from sonant.training.optim.param_groups import validate_param_patterns
from sonant.training.step import Task, TaskState
from sonant.training.validation import run_validation
from sonant.training.warm_start import extend_vocabulary_weights
from sonant.utils.console import format_first_few, log
from sonant.utils.errors import SonantError, TrainingError, suggest
from sonant.utils.schedules import Clock, Clocks
from sonant.utils.seeds import derive_seed
from sonant.utils.settings import RawConfig, SettingError

_ALLOWED_KEYS = (
    "optimizer",
    "schedule",
    "augment",
    "freeze",
    "groups",
    "losses",
    "clip_norm",
    "precision",
)
_PRETRAINED_LAYERS, _PRETRAINED_LR_SCALE = 4, 0.1  # The latter is a share of the usual rate.


class Finetuner:
    def __init__(
        self, model: Model, task: RawConfig, overrides: Overrides, cache: FeatureCache
    ) -> None:
        """`task` has the defaults. The heads that learn are those of the model's own search."""
        self.model, self.head, self._cache = model, model.text_head(), cache
        heads = [head.name for head in model.search_heads(self.head).values()]
        draft = RecipeBuilder({"losses": dict.fromkeys(heads, 1 / len(heads)), **task})
        own: RawConfig = {"model": model.settings.dump(), "data": {"train": {"path": ""}}}
        if isinstance(encoder := model.settings.encoder, PretrainedSettings):
            draft.document["freeze"] = encoder.frozen_patterns(
                0 if encoder.top else _PRETRAINED_LAYERS
            )
            if not encoder.top:
                draft.set(("optimizer", "lr"), _PRETRAINED_LR_SCALE * task["optimizer"]["lr"], "")
        if model.settings.frontend.kind == "text":
            draft.document.pop("augment", None)
        draft.apply_overrides(overrides)
        with draft.locating_errors():
            for key in draft.document.keys() - _ALLOWED_KEYS:
                raise SettingError(
                    (key,), f"this is no key for adapting. {suggest(key, _ALLOWED_KEYS)}"
                )
            self._recipe = Recipe.parse(draft.document | own).check()
            [self._task_settings] = self._recipe.tasks[0].values()
            validate_param_patterns(model, self._task_settings)
            if self._recipe.sound_effects:
                raise SettingError(
                    ("augment",), "adapting takes only speed, colour and specaugment."
                )
        self._heads, self._cache_frozen = (
            self._recipe.trained_heads(),
            make_frozen_cacher(self._recipe, model, cache),
        )

    def load_examples(
        self, utterances: Sequence[Utterance], to_learn: bool, seconds: float = float("inf")
    ) -> tuple[list[Example], list[Problem]]:
        """The first usable ones that last about this long in all, and what is wrong with others."""
        examples, problems, limits = list[Example](), list[Problem](), DataSource(path="")
        extract = self.model.frontend.extract
        for one in load_examples(
            utterances, extract, self._cache, lambda *own: validate_signal(limits, *own)
        ):
            if isinstance(one, Problem):
                problems.append(one)
            elif not (to_learn or self.head.reference(one.utterance)):
                problems.append(one.utterance.problem("it has no transcript. Add one."))
            else:
                examples.append(self._cache_frozen(one) if self._cache_frozen else one)
                if (seconds := seconds - one.seconds) <= 0:
                    break
        if not to_learn:
            return examples, problems
        problems += attach_targets(self.model, examples, self._heads)
        return [one for one in examples if one.targets.keys() >= {*self._heads}], problems

    def train_steps(
        self,
        parts: Sequence[tuple[Sequence[Example], int]],
        total: int,
        seed: int,
        objectives: Mapping[str, tuple[Objective, float]] | None = None,
        rule: UpdateRuleLike | None = None,
        changes: RawConfig | None = None,
    ) -> Iterator[int]:
        """Yields the count after each. A batch has so many examples from each of the parts, and
        `changes` replace keys of the task."""
        examples, places, more = list[Example](), [], objectives or {}
        for part, _ in parts:
            places.append(range(len(examples), len(examples) + len(part)))
            examples += part
        # Augmentation follows the id, so an example that is there twice is then heard in two ways.
        examples = [
            replace(one, utterance=replace(one.utterance, id=f"{one.utterance.id}/{at}"))
            for at, one in enumerate(examples)
        ]
        sampler = StratifiedSampler(places, [count for _, count in parts], seed)
        axes = feature_axes(self.model, examples[0].cached_layers)
        own = (
            TaskSettings.parse(self._task_settings.dump() | changes)
            if changes
            else self._task_settings
        )
        stream = BatchLoader(examples, sampler, own.augment, axes, seed)
        losses = own.losses | {name: weight for name, (_, weight) in more.items()}
        settings, feed = own.model_copy(update={"losses": losses}), TaskData(stream, self._heads)
        task = Task(
            settings, self.model, {name: one for name, (one, _) in more.items()}, feed, TaskState()
        )
        for update in range(1, total + 1):
            task.activate()
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                clocks = Clocks(*[Clock(update, total, total)] * 3)
                outcome = task.train_step(rule or PlainUpdate(), clocks, derive_seed(seed, update))
            if outcome.skip_reason:
                cure = (
                    "Use shorter audio" if outcome.oom_batches else "Lower optimizer.lr with --set"
                )
                raise TrainingError(f"In update {update}, {outcome.skip_reason}. {cure}.")
            yield update

    def evaluate(
        self, examples: Sequence[Example], decoder: TranscriptDecoder
    ) -> list[UtteranceScore]:
        """In the order given."""
        bare = [
            replace(one, targets={}, utterance=replace(one.utterance, id=str(at)))
            for at, one in enumerate(examples)
        ]
        found = run_validation(self.model, "", bare, [self.head.name], decoder).comparisons[""]
        ordered = sorted(found[self.head.name], key=lambda one: int(one.id))
        return [replace(one, id=examples[int(one.id)].utterance.id) for one in ordered]


class AnchorObjective(Objective):
    """Holds the encoder to what it gave before. It is held on the batch played backwards, which
    has the sounds of speech, but not those that are to change."""

    model_config = Objective.model_config | {"arbitrary_types_allowed": True}
    before: Model

    def loss(self, model: Model, taps: Taps, batch: Batch) -> Loss:
        places = (batch.lengths[:, None] - 1 - torch.arange(batch.inputs.size(1))).clamp(min=0)
        inputs, stored = (
            batch.inputs.take_along_dim(places[..., None], 1),
            batch.examples[0].cached_layers,
        )
        now, tap = model(inputs, batch.lengths, stored=stored), model.text_head().tap
        with torch.no_grad():
            then = self.before(inputs, batch.lengths, stored=stored)[tap]
        apart = 1 - F.cosine_similarity(now[tap].values, then.values, dim=2)[..., None]
        return Loss(
            Frames(apart, then.lengths).masked_values().sum(dim=(1, 2)), int(then.lengths.sum())
        )


def extend_vocabulary(model: Model, utterances: Sequence[Utterance]) -> Model:
    """The model itself, or one whose heads have gained what they lack."""
    inventories, main = dict(model.inventories), model.text_head()
    for name in model.settings.text_heads:
        head = model.text_head(name)
        found = head.settings.reuse_inventory(inventories[name], utterances, model.settings.text)
        if found is None and head is main:
            lacking = set().union(
                *(head.tokenizer.oov_tokens(head.target_text(one)) for one in utterances)
            )
            raise SonantError(
                f"The model's units cannot spell: {format_first_few(sorted(lacking))}. "
                "Spell the text another way, or train again with sonant train --init."
            )
        inventories[name] = found or inventories[name]
    if inventories == model.inventories:
        return model
    if any(
        one.isdigit() for one in {*inventories[main.name]["symbols"]} - {*main.tokenizer.tokens}
    ):
        log.warning("The model has never written digits. Numbers are learned sooner as words.")
    with torch.random.fork_rng(devices=[]):
        wider, weights = Model(model.settings, inventories), model.state_dict()
    for name in model.heads:
        extend_vocabulary_weights(model, wider, name, weights)
    wider.load_state_dict(weights)
    wider.lm, wider.lexicon = model.lm, model.lexicon
    if model.neural_lms:
        log.warning("The neural LM lacks the new letters, and is left out. Train one, and tune.")
    return wider.eval()


def add_words(model: Model, utterances: Sequence[Utterance]) -> list[str]:
    """To the LM and to any lexicon. Returns those that either lacked."""
    head = model.text_head()
    texts = (one.transcript(head.spelling.transcript) or "" for one in utterances)
    # In the order in which they were said, the words would give the texts away.
    words = sorted({word for own in head.spelling.lm_sentences(texts) for word in own})
    language, new = load_language(model, head), list[str]()
    if model.lm and (new := [word for word in words if word not in language.lm_word_ids]):
        model.lm = model.lm.with_words(new)
    if model.lexicon is not None:
        unlisted = [word for word in words if word not in model.lexicon]
        lexicon = model.lexicon | {word: list[str]() for word in unlisted}
        model.lexicon, new = dict(sorted(lexicon.items())), new + unlisted
    if language.phone_tokenizer:
        language.phone_tokenizer.add_words(words)
        model.inventories[head.name] = head.tokenizer.state()
    return list(dict.fromkeys(new))
