"""A run's data: listed, parted into training and validation, decoded and checked."""

import hashlib
import json
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from sonant.console import Progress, log
from sonant.corpus.cache import Example, FeatureCache, load_examples
from sonant.corpus.reading import Corpus, read_corpus
from sonant.corpus.splits import hold_out, role_of, sample
from sonant.corpus.utterance import Problem, Utterance, list_problems
from sonant.errors import SonantError, suggest
from sonant.model.frontends import Frontend
from sonant.settings import SettingError
from sonant.training.heartbeat import Heartbeat
from sonant.training.recipe import Recipe, Source

_FEWEST_TO_HOLD_OUT = 20


@dataclass
class Dataset:
    utterances: list[Utterance]
    limits: Source
    origin: str
    """Where it came from, in a few words."""
    report_only: bool = False
    examples: list[Example] = field(default_factory=list)
    """The usable utterances, once they are loaded."""

    @property
    def seconds(self) -> float:
        return sum(example.seconds for example in self.examples)


class Datasets:
    def __init__(self, recipe: Recipe) -> None:
        self._settings = settings = recipe.validation
        self.problems: list[Problem] = []
        self.training: dict[str, Dataset] = {}
        self.validation: dict[str, Dataset] = {}
        corpora = {name: read_corpus(one.path, "train") for name, one in recipe.data.items()}
        for name, corpus in corpora.items():
            self.training[name] = self._adopt(corpus, recipe.data[name])
            if corpus.holds_test_data:
                log.warning("%s is a test split. Scores on it will mean nothing.", corpus.source)
        for tag, source in settings.sets.items():
            corpus = read_corpus(source.path, "valid")
            self.validation[tag] = self._adopt(corpus, source)
            self.validation[tag].report_only = source.report_only or corpus.holds_test_data

        main = "train" if "train" in corpora else next(iter(corpora))
        self.main = self.training[main]
        if not self.steering_tags:
            tag = "held-out" if "valid" in self.validation else "valid"
            self.validation = {tag: self._find_validation(corpora[main])} | self.validation
        elif settings.split_by:
            raise SonantError("--split-by has nothing to do when --valid is given. Drop one.")
        if settings.select and settings.select not in self.steering_tags:
            hint = suggest(settings.select, self.steering_tags)
            reason = f"'{settings.select}' is not a set that may select (tests may not). {hint}"
            raise SettingError(("validation", "select"), reason)

    @property
    def steering_tags(self) -> list[str]:
        return [tag for tag, dataset in self.validation.items() if not dataset.report_only]

    def _adopt(self, corpus: Corpus, limits: Source) -> Dataset:
        self.problems += corpus.problems
        splits = sorted({utterance.split for utterance in corpus.utterances} - {""})
        origin = f"{corpus.format}, split {' + '.join(splits)}" if splits else corpus.format
        return Dataset(corpus.utterances, limits, origin)

    def _find_validation(self, corpus: Corpus) -> Dataset:
        settings, training = self._settings, self.main
        limits = training.limits.model_copy(update={"max_utterances": None})
        in_training = {utterance.split for utterance in corpus.utterances}
        is_spare = [role_of(split) == "valid" for split in set(corpus.splits) - in_training]
        if any(is_spare) and not settings.split_by:
            return self._adopt(read_corpus(corpus.path, "valid"), limits)
        if len(training.utterances) < _FEWEST_TO_HOLD_OUT and not settings.split_by:
            log.warning(
                "%d utterances are too few to hold any out, so validation uses the training data "
                "and says nothing about new speech.",
                len(training.utterances),
            )
            return Dataset(training.utterances, training.limits, "the training data itself")
        training.utterances, held, unit = hold_out(
            training.utterances, settings.hold_out, settings.split_by
        )
        return Dataset(held, limits, f"held out by {unit}")

    def load(
        self, recipe: Recipe, cache: FeatureCache, heartbeat: Heartbeat, deadline: float | None
    ) -> dict[str, int]:
        """Decode everything. Returns how much was read of each set that `deadline` cut short."""
        load = partial(self._load, recipe.model.frontend.build(), cache, heartbeat)
        for dataset in self.validation.values():
            load(dataset, dataset.limits.max_utterances or recipe.validation.max_utterances, None)
        cut_short = {}
        for index, (name, dataset) in enumerate(self.training.items()):
            now = time.monotonic()  # The sets still to come share the time that is left.
            stop_at = deadline and now + (deadline - now) / (len(self.training) - index)
            if not load(dataset, dataset.limits.max_utterances, stop_at):
                cut_short[name] = len(dataset.examples)
        return cut_short

    def _load(
        self,
        frontend: Frontend,
        cache: FeatureCache,
        heartbeat: Heartbeat,
        dataset: Dataset,
        cap: int | None,
        stop_at: float | None,
    ) -> bool:
        """Reads in a fixed random order, so stopping early gives a fair, repeatable sample."""
        utterances, in_time = dataset.utterances, True
        wanted = min(cap or len(utterances), len(utterances))
        objection = partial(_objection, dataset.limits)
        results = load_examples(sample(utterances, None), frontend.extract, cache, objection)
        problems = []
        with Progress("Reading audio") as progress, closing(results):
            for seen, result in enumerate(results, start=1):
                if isinstance(result, Problem):
                    problems.append(result)
                else:
                    dataset.examples.append(result)
                heartbeat.report("reading audio")
                progress.show(max(len(dataset.examples) / wanted, seen / len(utterances)))
                if len(dataset.examples) == wanted or seen == len(utterances):
                    break
                if stop_at and len(dataset.examples) >= 100 and time.monotonic() > stop_at:
                    in_time = False
                    break
        order = {utterance.id: index for index, utterance in enumerate(utterances)}
        dataset.examples.sort(key=lambda example: order[example.utterance.id])
        self.problems += sorted(problems, key=lambda problem: order[problem.id])
        if not dataset.examples:
            raise SonantError(
                f"No utterance of {dataset.limits.path} ({dataset.origin}) can be used:"
                + list_problems(problems)
            )
        return in_time


def _objection(limits: Source, utterance: Utterance, seconds: float) -> str | None:
    if not seconds:
        return f"{utterance.audio} has no samples. Export it again."
    measures = [("seconds", seconds, limits.min_seconds, limits.max_seconds)]
    if utterance.text is not None:
        count = len(utterance.text)
        measures.append(
            ("characters", count, limits.min_characters, limits.max_characters or count)
        )
    for unit, amount, least, most in measures:
        if not least <= amount <= most:
            key, limit = (f"min_{unit}", least) if amount < least else (f"max_{unit}", most)
            return f"it has {amount:g} {unit}, and the data's {key} is {limit:g}."
    return None


def fingerprint(sets: Mapping[str, Sequence[Example]]) -> dict[str, str]:
    """A digest of each set's ids, transcripts, labels and decoded audio, but not its paths."""
    digests = {}
    for name, examples in sets.items():
        digest = hashlib.sha256()
        for example in examples:
            one = example.utterance
            fields = [one.id, one.text, sorted(one.labels.items()), example.checksum]
            digest.update(json.dumps(fields).encode())
        digests[name] = digest.hexdigest()[:16]
    return digests
