"""A few updates of a finished model, in memory: one task of the usual kind, with no run folder."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from sonant.corpus.cache import Example, FeatureCache, load_examples
from sonant.corpus.groups import Draws
from sonant.corpus.stream import Stream
from sonant.corpus.utterance import Problem, Utterance
from sonant.errors import TrainingError, suggest
from sonant.model.encoders.pretrained import PretrainedSettings
from sonant.model.model import Model
from sonant.recognition.decoding import Decoder
from sonant.schedules import Clock, Clocks
from sonant.seeds import derive_seed
from sonant.settings import Document, SettingError
from sonant.text.scoring import Comparison
from sonant.training.datasets import objection
from sonant.training.documents import Draft, Overrides
from sonant.training.feeding import Feed, axes_of
from sonant.training.objectives import Objective
from sonant.training.optimization import check_names
from sonant.training.recipe import Recipe, TaskSettings
from sonant.training.sections import DataSource
from sonant.training.storing import storer
from sonant.training.targets import attach_targets
from sonant.training.task import Task, TaskState
from sonant.training.updates import Plain, Rule
from sonant.training.validation import validate

_KEYS = "optimizer", "schedule", "augment", "freeze", "groups", "losses", "clip_norm", "precision"
_PRETRAINED_LAYERS, _PRETRAINED_RATE = 4, 0.1  # The latter is a share of the usual rate.


class Brief:
    def __init__(
        self, model: Model, task: Document, overrides: Overrides, cache: FeatureCache
    ) -> None:
        """`task` has the defaults. The heads that learn are those of the model's own search."""
        self.model, self.head, self._cache = model, model.text_head(), cache
        heads = [head.name for head in model.panel(self.head).values()]
        draft = Draft({"losses": dict.fromkeys(heads, 1 / len(heads)), **task})
        own: Document = {"model": model.settings.dump(), "data": {"train": {"path": ""}}}
        if isinstance(encoder := model.settings.encoder, PretrainedSettings):
            draft.document["freeze"] = encoder.frozen(0 if encoder.top else _PRETRAINED_LAYERS)
            if not encoder.top:
                draft.set(("optimizer", "lr"), _PRETRAINED_RATE * task["optimizer"]["lr"], "")
        if model.settings.frontend.kind == "text":
            draft.document.pop("augment", None)
        draft.override(overrides)
        with draft.blame():
            for key in draft.document.keys() - _KEYS:
                raise SettingError((key,), f"this is no key for adapting. {suggest(key, _KEYS)}")
            self._recipe = Recipe.parse(draft.document | own).check()
            [self._task] = self._recipe.tasks[0].values()
            check_names(model, self._task)
            if self._recipe.effects:
                raise SettingError(
                    ("augment",), "adapting takes only speed, colour and specaugment."
                )
        self._heads, self._store = self._recipe.trained_heads(), storer(self._recipe, model, cache)

    def load(
        self, utterances: Sequence[Utterance], to_learn: bool, seconds: float = float("inf")
    ) -> tuple[list[Example], list[Problem]]:
        """The first usable ones that last about this long in all, and what is wrong with others."""
        examples, problems, limits = list[Example](), list[Problem](), DataSource(path="")
        extract = self.model.frontend.extract
        for one in load_examples(
            utterances, extract, self._cache, lambda *own: objection(limits, *own)
        ):
            if isinstance(one, Problem):
                problems.append(one)
            elif not (to_learn or self.head.reference(one.utterance)):
                problems.append(one.utterance.problem("it has no transcript. Add one."))
            else:
                examples.append(self._store(one) if self._store else one)
                if (seconds := seconds - one.seconds) <= 0:
                    break
        if not to_learn:
            return examples, problems
        problems += attach_targets(self.model, examples, self._heads)
        return [one for one in examples if one.targets.keys() >= {*self._heads}], problems

    def updates(
        self,
        parts: Sequence[tuple[Sequence[Example], int]],
        total: int,
        seed: int,
        objectives: Mapping[str, tuple[Objective, float]] | None = None,
        rule: Rule | None = None,
        changes: Document | None = None,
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
        sampler = Draws(places, [count for _, count in parts], seed)
        axes = axes_of(self.model, examples[0].stored)
        own = TaskSettings.parse(self._task.dump() | changes) if changes else self._task
        stream = Stream(examples, sampler, own.augment, axes, seed)
        losses = own.losses | {name: weight for name, (_, weight) in more.items()}
        settings, feed = own.model_copy(update={"losses": losses}), Feed(stream, self._heads)
        task = Task(
            settings, self.model, {name: one for name, (one, _) in more.items()}, feed, TaskState()
        )
        for update in range(1, total + 1):
            task.take_over()
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                clocks = Clocks(*[Clock(update, total, total)] * 3)
                outcome = task.update(rule or Plain(), clocks, derive_seed(seed, update))
            if outcome.fault:
                cure = "Use shorter audio" if outcome.too_large else "Lower optimizer.lr with --set"
                raise TrainingError(f"In update {update}, {outcome.fault}. {cure}.")
            yield update

    def compare(self, examples: Sequence[Example], decoder: Decoder) -> list[Comparison]:
        """In the order given."""
        bare = [
            replace(one, targets={}, utterance=replace(one.utterance, id=str(at)))
            for at, one in enumerate(examples)
        ]
        found = validate(self.model, "", bare, [self.head.name], decoder).comparisons[""]
        ordered = sorted(found[self.head.name], key=lambda one: int(one.id))
        return [replace(one, id=examples[int(one.id)].utterance.id) for one in ordered]
