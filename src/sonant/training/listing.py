"""A run's data, listed and parted into training and validation."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from sonant.console import log, some_of
from sonant.corpus.cache import Example
from sonant.corpus.durations import Durations
from sonant.corpus.reading import Corpus, read_corpus
from sonant.corpus.selection import NothingSelectedError, check_label
from sonant.corpus.sentences import read_text_corpus
from sonant.corpus.splits import HeldOut, Role, hold_out, role_of
from sonant.corpus.timings import with_timings
from sonant.corpus.utterance import Problem, Utterance
from sonant.corpus.windows import in_windows
from sonant.errors import SonantError, suggest
from sonant.model.heads.base import TextHeadSettings
from sonant.settings import SettingError
from sonant.training.recipe import Recipe
from sonant.training.sections import DataSource, ValidationSettings

FEWEST_TO_HOLD_OUT = 20
_TYPICAL, _AT_ONCE = 50_000, 1000


@dataclass
class Dataset:
    utterances: list[Utterance]
    limits: DataSource
    origin: str
    """Where it came from, in a few words."""
    report_only: bool = False
    examples: list[Example] = field(default_factory=list)
    """The usable utterances, once they are loaded. If it is streamed, only a few."""
    stated: Durations | None = None
    """If it is streamed, what the headers say of each utterance."""

    @property
    def is_streamed(self) -> bool:
        return self.stated is not None

    @property
    def used(self) -> list[Utterance]:
        return self.utterances if self.is_streamed else [one.utterance for one in self.examples]

    @property
    def durations(self) -> Durations:
        return np.array([x.seconds for x in self.examples]) if self.stated is None else self.stated

    @property
    def seconds(self) -> float:
        return float(self.durations.sum())

    @cached_property
    def typical(self) -> list[Utterance]:
        """Enough of those used to learn units from: all, or a sample that has every character."""
        if not self.is_streamed or len(chosen := thinned(self.utterances)) == len(self.utterances):
            return self.used
        known = set("".join(one.text or "" for one in chosen))
        for at in range(0, len(self.utterances), _AT_ONCE):
            some = self.utterances[at : at + _AT_ONCE]
            if "".join(one.text or "" for one in some).translate(dict.fromkeys(map(ord, known))):
                for one in some:
                    if not known.issuperset(one.text or ""):
                        chosen.append(one)
                        known.update(one.text or "")
        return chosen


def thinned(utterances: list[Utterance], most: int | None = None) -> list[Utterance]:
    return utterances[:: max(-(-len(utterances) // (most or _TYPICAL)), 1)]


class Listing:
    """Which utterances are for what. No audio has been loaded yet."""

    def __init__(self, recipe: Recipe, allow_commands: bool = False) -> None:
        self._settings = settings = recipe.validation.model_copy(
            update={"split_by": recipe.split_by}
        )
        self._allow_commands = allow_commands
        self._reader = read_corpus if recipe.model.encoder.layers else read_text_corpus
        self.problems: list[Problem] = []
        self.training: dict[str, Dataset] = {}
        self.validation: dict[str, Dataset] = {}
        self.held_out: dict[str, HeldOut | None] = {one.path: None for one in recipe.data.values()}
        corpora = {}
        for name, source in recipe.data.items():
            corpus = self._read(source.path, "train", source)
            corpus = corpora[name] = _cut(corpus, source, recipe, recipe.trained_heads(name))
            self.training[name] = _dataset(corpus, source)
            if corpus.holds_test_data:
                log.warning("%s is a test split. Scores on it will mean nothing.", corpus.source)
        for tag, named in settings.sets.items():
            corpus = _cut(self._read(named.path, "valid", named), named, recipe, recipe.model.heads)
            self.validation[tag] = _dataset(corpus, named)
            self.validation[tag].report_only = named.report_only or corpus.holds_test_data

        main = "train" if "train" in corpora else next(iter(corpora))
        self.main = self.training[main]
        members = list(recipe.members(recipe.data[main].mix_into or main))
        if not self.steering_tags:
            found = [self._find_validation(corpora[name], self.training[name]) for name in members]
            for name, dataset in zip(members, found, strict=True) if len(found) > 1 else ():
                dataset.utterances = _from_corpus(dataset.utterances, name)
            pooled = [utterance for dataset in found for utterance in dataset.utterances]
            origin = "; ".join(dict.fromkeys(dataset.origin for dataset in found))
            tag = "held-out" if "valid" in self.validation else "valid"
            self.validation = {tag: Dataset(pooled, found[0].limits, origin)} | self.validation
        elif settings.split_by or settings.hold_out != ValidationSettings().hold_out:
            option = "--split-by" if settings.split_by else "validation.hold_out"
            raise SonantError(f"{option} has nothing to do when --valid is given. Drop one.")
        else:
            self._warn_of_overlap()
        for name, source in recipe.data.items():
            if len(recipe.members(source.mix_into or name)) > 1:
                self.training[name].utterances = _from_corpus(self.training[name].utterances, name)
        if recipe.group_by:
            every = [one for dataset in self.training.values() for one in dataset.utterances]
            check_label(recipe.group_by, every, "--group-by")
            if len({one.label(recipe.group_by) for one in every}) == 1:
                log.warning("All the data has one %s, so there is one group.", recipe.group_by)
        if settings.select and settings.select not in self.steering_tags:
            hint = suggest(settings.select, self.steering_tags)
            reason = f"'{settings.select}' is not a set that may select (tests may not). {hint}"
            raise SettingError(("validation", "select"), reason)

    @property
    def steering_tags(self) -> list[str]:
        return [tag for tag, dataset in self.validation.items() if not dataset.report_only]

    def _warn_of_overlap(self) -> None:
        seen = {one.audio for dataset in self.training.values() for one in dataset.utterances}
        for tag, dataset in self.validation.items():
            if count := sum(utterance.audio in seen for utterance in dataset.utterances):
                log.warning("%d utterances of '%s' are also trained on.", count, tag)

    def _read(self, path: str | Path, role: Role, source: DataSource) -> Corpus:
        corpus = self._reader(path, role, source.reading(self._allow_commands))
        self.problems += corpus.problems
        for name, file in source.timings.items():
            timed = with_timings(corpus.utterances, name, Path(file), source.encoding)
            if role == "train" and not any(name in one.timings for one in timed):
                raise SonantError(f"{file} names no utterance or recording of {path}. Check both.")
            corpus = replace(corpus, utterances=timed)
        return corpus

    def _find_validation(self, corpus: Corpus, training: Dataset) -> Dataset:
        settings = self._settings
        limits = training.limits.model_copy(update={"max_utterances": None, "weight": None})
        in_training = {utterance.split for utterance in corpus.utterances}
        is_spare = [role_of(split) == "valid" for split in set(corpus.splits) - in_training]
        if any(is_spare) and not settings.split_by:
            with suppress(NothingSelectedError):  # The conditions may name training speakers.
                return _dataset(self._read(corpus.path, "valid", limits), limits)
        if len(training.utterances) < FEWEST_TO_HOLD_OUT and not settings.split_by:
            log.warning(
                "%d utterances are too few to hold any out, so validation uses the training data "
                "and says nothing about new speech.",
                len(training.utterances),
            )
            return Dataset(training.utterances, limits, "the training data itself")
        how = self.held_out[training.limits.path] = HeldOut(settings.hold_out, settings.split_by)
        training.utterances, held, unit = hold_out(training.utterances, *how)
        return Dataset(held, limits, f"held out by {unit}")


def _cut(corpus: Corpus, source: DataSource, recipe: Recipe, heads: Iterable[str]) -> Corpus:
    """Into windows, if these heads only learn from masks, and perhaps from labels."""
    own = [recipe.model.heads[name] for name in heads]
    if any(isinstance(one, TextHeadSettings) for one in own) or not any(
        one.needs_masks for one in own
    ):
        return corpus
    longest = min(source.window_seconds, source.max_seconds)
    return replace(corpus, utterances=in_windows(corpus.utterances, longest))


def _dataset(corpus: Corpus, limits: DataSource) -> Dataset:
    splits = sorted({utterance.split for utterance in corpus.utterances} - {""})
    origin = f"{corpus.format}, split {some_of(splits, ' + ')}" if splits else corpus.format
    return Dataset(corpus.utterances, limits, origin)


def _from_corpus(utterances: list[Utterance], name: str) -> list[Utterance]:
    """Mixed corpora may use the same ids."""
    return [
        replace(one, id=f"{name}/{one.id}", labels={"corpus": name, **one.labels})
        for one in utterances
    ]
