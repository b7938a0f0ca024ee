"""Cutting long recordings into equal windows, for learning that needs no transcript.

Making a run's validation data new to its model: no audio in common, and no prompts.

A run's data, listed and parted into training and validation.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np

from sonant.audio.io import measure_seconds
from sonant.corpus.annotations.ctm import attach_ctm
from sonant.corpus.batch import Example
from sonant.corpus.compat_v1 import DEFAULT_SHARE_V1, ReadingV1, hold_out_v1
from sonant.corpus.hashing import AudioHasher, AudioHashes
from sonant.corpus.holdout import (
    MIN_FOR_HOLDOUT,
    ValidationNovelty,
    drop_pseudo_labeled,
    hold_out,
    hold_out_sentences,
    is_command_corpus,
    is_pseudo_labeled,
    repeats_sentences,
    sentence_key,
)
from sonant.corpus.inputs import read_text_corpus
from sonant.corpus.labels import EmptySelectionError, check_label
from sonant.corpus.reader import Corpus, read_corpus
from sonant.corpus.splits import SplitRole, split_role
from sonant.corpus.utterance import Durations, Problem, Utterance
from sonant.model.file_format import TrainingRecord
from sonant.model.heads.base import TextHeadSettings
from sonant.training.config.schema import Recipe
from sonant.training.config.sections import DataSource
from sonant.training.data.skip_report import SkipReport
from sonant.utils.console import format_first_few, log
from sonant.utils.errors import SonantError, suggest
from sonant.utils.parallel import thread_map
from sonant.utils.settings import SettingError


def cut_into_windows(utterances: Sequence[Utterance], longest_seconds: float) -> list[Utterance]:
    def cut(one: Utterance) -> list[Utterance]:
        seconds = measure_seconds(span := one.audio)
        if (count := math.ceil(seconds / longest_seconds)) <= 1:
            return [one]
        size = math.floor(1000 * seconds / count) / 1000
        spans = (
            replace(span, offset=span.offset + at * size, duration=size) for at in range(count)
        )
        return [
            replace(one, id=f"{one.id}-{number}", audio=own, text=None)
            for number, own in enumerate(spans, start=1)
        ]

    return [piece for pieces in thread_map(cut, utterances) for piece in pieces]


_MIN_NEW_UTTERANCES = 100  # Utterances. With fewer, they must be at least half of their set.


def remove_audio_overlap(
    validation: Sequence[Utterance],
    training: Mapping[str, Sequence[Utterance]],
    transcribed: Collection[str],
    inherited: AudioHashes,
    hashes: AudioHasher,
    name: str,
) -> tuple[list[Utterance], dict[str, list[Utterance]]]:
    """Both sides, with the speech that they share on only one. It is removed from training, so
    that the validation set stays comparable, unless a corpus would lose over half of its true
    transcripts. Audio that is not `transcribed` then stays on both sides: it teaches no words."""
    held, kept = hashes(validation), {}
    is_trained = held.overlaps(inherited)
    for data, utterances in training.items():
        is_shared = (trained := hashes(utterances)).overlaps(AudioHashes(held.rows[~is_trained]))
        is_pseudo = np.array([is_pseudo_labeled(utterance) for utterance in utterances], bool)
        if 2 * (is_shared & ~is_pseudo).sum() > len(utterances):
            is_trained |= held.overlaps(trained) & (data in transcribed)
            is_shared = np.zeros_like(is_shared)
        elif is_shared.all() and utterances:
            raise SonantError(
                f"All of {data} is pseudo-labelled audio from {name}, so a score on that set "
                "would mean nothing. Label other recordings, or validate on others."
            )
        elif is_shared.any():
            message = "%d utterances of %s are also in %s, and so are not trained on."
            log.warning(message, is_shared.sum(), data, name)
        kept[data] = list(compress(utterances, ~is_shared))
    if is_trained.any():
        message = "%d of the %d utterances in %s are training data, and so are not scored."
        log.warning(message, is_trained.sum(), len(validation), name)
    return list(compress(validation, ~is_trained)), kept


@dataclass(frozen=True)
class SentenceSplit:
    new: list[Utterance]
    """Readings of sentences that training lacks."""
    known: list[Utterance]
    """The rest of the validation data."""
    held_out: set[str]
    """The sentences that training must give up, as `sentence_of` gives them."""


def split_by_sentence(
    validation: Sequence[Utterance],
    training: Sequence[Utterance],
    share: float | None,
    barred: Collection[str],
) -> SentenceSplit | None:
    """`None` if the validation sentences are new already, or if training has none to spare."""
    known = set(map(sentence_key, training))
    if not repeats_sentences(validation, known):
        return None
    held_out: set[str] = set()
    count = sum(sentence_key(utterance) not in known for utterance in validation)
    if count < min(len(validation) / 2, _MIN_NEW_UTTERANCES):
        if not (held_out := hold_out_sentences(training, share, barred)):
            return None
        known -= held_out
    taken = {utterance.id for utterance in validation}
    moved = [
        replace(item, id=f"train/{item.id}") if item.id in taken else item
        for item in training
        if sentence_key(item) in held_out
    ]
    return SentenceSplit(
        new=[item for item in validation if sentence_key(item) not in known] + moved,
        known=[item for item in validation if sentence_key(item) in known],
        held_out=held_out,
    )


NEW_SENTENCES_TAG, KNOWN_SENTENCES_TAG = "new-sentences", "known-sentences"
"""The tags of the sets that are added where validation would repeat the training sentences."""
_REPRESENTATIVE_SIZE, _SCAN_CHUNK = 50_000, 1000


@dataclass
class Dataset:
    utterances: list[Utterance]
    source: DataSource
    origin: str
    """Where it came from, in a few words."""
    report_only: bool = False
    examples: list[Example] = field(default_factory=list)
    """The usable utterances, once they are loaded. If it is streamed, only a few."""
    lazy_durations: Durations | None = None
    """If it is streamed, what the headers say of each utterance."""
    on_demand_reader: Callable[[Utterance], Example | Problem] | None = None
    """If it is streamed only to start sooner, this decodes an utterance once and caches it."""
    novelty: ValidationNovelty | None = None
    """For a validation set: what it has that training lacks."""
    is_training_data: bool = False
    """For a validation set: whether the corpus was too small to hold any out."""
    held_out_by: str | None = None
    """For a validation set that was taken from the training data: the `unit` of that split."""

    @property
    def is_lazy(self) -> bool:
        return self.lazy_durations is not None

    @property
    def used_utterances(self) -> list[Utterance]:
        return self.utterances if self.is_lazy else [one.utterance for one in self.examples]

    @property
    def durations(self) -> Durations:
        return (
            np.array([x.seconds for x in self.examples])
            if self.lazy_durations is None
            else self.lazy_durations
        )

    @property
    def seconds(self) -> float:
        return float(self.durations.sum())

    @cached_property
    def representative(self) -> list[Utterance]:
        """Enough of those used to learn units from: all, or a sample that has every character."""
        if not self.is_lazy or len(chosen := evenly_spaced_sample(self.utterances)) == len(
            self.utterances
        ):
            return self.used_utterances
        known = set("".join(one.text or "" for one in chosen))
        for at in range(0, len(self.utterances), _SCAN_CHUNK):
            some = self.utterances[at : at + _SCAN_CHUNK]
            if "".join(one.text or "" for one in some).translate(dict.fromkeys(map(ord, known))):
                for one in some:
                    if not known.issuperset(one.text or ""):
                        chosen.append(one)
                        known.update(one.text or "")
        return chosen


def evenly_spaced_sample(utterances: list[Utterance], most: int | None = None) -> list[Utterance]:
    return utterances[:: max(-(-len(utterances) // (most or _REPRESENTATIVE_SIZE)), 1)]


class DataSplits:
    """Which utterances are for what. No audio has been decoded yet."""

    def __init__(
        self, recipe: Recipe, allow_commands: bool = False, inherited: AudioHashes | None = None
    ) -> None:
        """`inherited` is what the model that the run starts from was trained on."""
        self._settings = settings = recipe.validation.model_copy(
            update={"split_by": recipe.split_by}
        )
        self._allow_commands, self._is_version_1 = allow_commands, settings.split_version == 1
        self._has_input = bool(recipe.model.encoder.layers)  # A language model has none.
        self._hasher, self._inherited_hashes = AudioHasher(), inherited or AudioHashes()
        text_heads = set(recipe.model.text_heads)
        self._transcribed_names = [
            x for x in recipe.data if text_heads & {*recipe.trained_heads(x)}
        ]
        self.problems: list[Problem] = []
        self.skip_report = SkipReport()
        self.training: dict[str, Dataset] = {}
        self.validation: dict[str, Dataset] = {}
        corpora = {}
        for name, source in recipe.data.items():
            corpus = self._read_corpus(source.path, "train", source)
            corpus = corpora[name] = _window_for_pretraining(
                corpus, source, recipe, recipe.trained_heads(name)
            )
            self.training[name] = _make_dataset(corpus, source)
            if corpus.has_test_data:
                log.warning("%s is a test split. Scores on it will mean nothing.", corpus.source)
        for tag, named in settings.sets.items():
            corpus = _window_for_pretraining(
                self._read_corpus(named.path, "valid", named), named, recipe, recipe.model.heads
            )
            self.validation[tag] = _make_dataset(corpus, named)
            self.validation[tag].report_only = named.report_only or corpus.has_test_data
        if self.selection_tags and (
            settings.split_by or settings.hold_out not in (None, DEFAULT_SHARE_V1)
        ):
            option = "--split-by" if settings.split_by else "validation.hold_out"
            raise SonantError(f"{option} has nothing to do when --valid is given. Drop one.")
        for tag in settings.sets:
            self._remove_overlap(tag)

        main = "train" if "train" in corpora else next(iter(corpora))
        self.main = self.training[main]
        if not (is_given := bool(self.selection_tags)):
            members = recipe.mixed_sources(recipe.data[main].mix_into or main)
            self._add_validation({name: corpora[name] for name in members})
        for name, source in recipe.data.items():
            if len(recipe.mixed_sources(source.mix_into or name)) > 1:
                self.training[name].utterances = _prefix_ids(self.training[name].utterances, name)
        if not (self._is_version_1 or settings.meta_test or settings.select):
            self._hold_out_sentences(is_given)
        if recipe.group_by:
            every = [one for dataset in self.training.values() for one in dataset.utterances]
            check_label(recipe.group_by, every, "--group-by")
            if len({one.label(recipe.group_by) for one in every}) == 1:
                log.warning("All the data has one %s, so there is one group.", recipe.group_by)
        if settings.select and settings.select not in self.selection_tags:
            hint = suggest(settings.select, self.selection_tags)
            reason = f"'{settings.select}' is not a set that may select (tests may not). {hint}"
            raise SettingError(("validation", "select"), reason)
        taught = self.transcribed_utterances
        for dataset in self.validation.values():
            if taught and not dataset.is_training_data:
                dataset.novelty = ValidationNovelty.measure(dataset.utterances, taught)

    @property
    def selection_tags(self) -> list[str]:
        return [tag for tag, dataset in self.validation.items() if not dataset.report_only]

    @property
    def transcribed_utterances(self) -> list[Utterance]:
        """The training utterances whose transcripts a recogniser learns."""
        return [item for name in self._transcribed_names for item in self.training[name].utterances]

    def training_record(self) -> TrainingRecord:
        """Hash the training and validation audio. Audio with no transcript is left out, so
        that a model pretrained on a whole archive can still be scored on part of it."""
        if not self._has_input:
            return TrainingRecord()
        validated = [self.validation[tag] for tag in self.selection_tags]
        known = self.validation.get(KNOWN_SENTENCES_TAG)
        trained = self._hasher(
            item for item in self.transcribed_utterances if item.text or item.labels
        )
        return TrainingRecord(
            trained=trained,
            inherited=self._inherited_hashes,
            validated=self._hasher(x for data in validated for x in data.utterances).without(
                trained
            ),
            known_sentences=self._hasher(known.utterances if known else ()),
        )

    def _read_corpus(self, path: str | Path, role: SplitRole, source: DataSource) -> Corpus:
        reading = source.reading_options(self._allow_commands)
        if self._has_input:
            reading = ReadingV1.from_reading(reading) if self._is_version_1 else reading
            corpus = read_corpus(path, role, reading)
        else:
            corpus = read_text_corpus(path, role, reading)
        self.problems += corpus.problems
        self.skip_report.add_corpus(corpus, source.timings.values())
        for name, file in source.timings.items():
            timed = attach_ctm(corpus.utterances, name, Path(file), source.encoding)
            if role == "train" and not any(name in one.timings for one in timed):
                raise SonantError(f"{file} names no utterance or recording of {path}. Check both.")
            corpus = replace(corpus, utterances=timed)
        return corpus

    def _remove_overlap(self, tag: str) -> None:
        """Leave nothing in a validation set that is trained on, and drop it if that is all."""
        if self._is_version_1 or not self._has_input:
            return
        dataset, name = self.validation[tag], f"the validation set '{tag}'"
        by_people = drop_pseudo_labeled(dataset.utterances, name)
        reason = "a model wrote its transcript, so it is not validated on."
        self.skip_report.add_dropped(dataset.utterances, by_people, reason)
        dataset.utterances, kept = remove_audio_overlap(
            by_people,
            {key: data.utterances for key, data in self.training.items()},
            *(self._transcribed_names, self._inherited_hashes, self._hasher, name),
        )
        reason = "its audio is also training data, so it is not validated on."
        self.skip_report.add_dropped(by_people, dataset.utterances, reason)
        for key, utterances in kept.items():
            reason = f"its audio is also in {name}, so it is not trained on."
            self.skip_report.add_dropped(self.training[key].utterances, utterances, reason)
            self.training[key].utterances = utterances
        if not dataset.utterances:
            del self.validation[tag]

    def _add_validation(self, corpora: Mapping[str, Corpus]) -> None:
        """From each of the corpora that are mixed: its validation split, or a part held out."""
        tag, given = "held-out" if "valid" in self.validation else "valid", self.validation
        for may_take_split in (True, False):  # The split may turn out to be training data.
            found = {
                name: dataset
                for name, corpus in corpora.items()
                if (dataset := self._find_validation(corpus, self.training[name], may_take_split))
            }
            self.validation = (
                {tag: _pool_datasets(found, len(corpora) > 1)} | given if found else given
            )
            if found:
                self._remove_overlap(tag)
            if tag in self.validation:
                return
        itself = {name: _as_validation(self.training[name]) for name in corpora}
        pooled = _pool_datasets(itself, len(corpora) > 1)
        pooled.utterances = drop_pseudo_labeled(pooled.utterances, "the training data")
        if len(self._seen_by_init_model(pooled.utterances)) >= MIN_FOR_HOLDOUT:
            raise SonantError(
                "The --init model was trained on all of this data, so none of it can show how good "
                "the new model is. Give --valid other recordings, such as those that it was "
                "validated on."
            )
        log.warning(
            "%d utterances are too few to hold any out, so validation uses the training data "
            "and says nothing about new speech.",
            len(pooled.utterances),
        )
        self.validation = {tag: pooled} | given

    def _find_validation(
        self, corpus: Corpus, training: Dataset, may_take_split: bool
    ) -> Dataset | None:
        settings, itself = self._settings, _as_validation(training)
        in_training = {utterance.split for utterance in corpus.utterances}
        is_spare = [split_role(split) == "valid" for split in set(corpus.splits) - in_training]
        if may_take_split and any(is_spare) and not settings.split_by:
            with suppress(EmptySelectionError):  # The conditions may name training speakers.
                return _make_dataset(
                    self._read_corpus(corpus.path, "valid", itself.source), itself.source
                )
        pseudo = 0 if self._is_version_1 else sum(map(is_pseudo_labeled, training.utterances))
        if len(training.utterances) - pseudo < MIN_FOR_HOLDOUT and not settings.split_by:
            return itself if self._is_version_1 else None
        how = training.utterances, settings.hold_out, settings.split_by
        if self._is_version_1:
            split = hold_out_v1(*how)
        else:
            split = hold_out(*how, barred=self._seen_by_init_model(training.utterances))
        training.utterances = split.training
        return (
            _held_out_dataset(split.validation, itself.source, split.grouped_by)
            if split.validation
            else None
        )

    def _seen_by_init_model(self, utterances: Sequence[Utterance]) -> set[str]:
        """The ids of those that the model which the run starts from was trained on."""
        if not self._inherited_hashes:
            return set()
        is_learned = self._hasher(utterances).overlaps(self._inherited_hashes)
        return {utterance.id for utterance in compress(utterances, is_learned)}

    def _hold_out_sentences(self, is_given: bool) -> None:
        """If the set that selects repeats the training sentences, put one before it that does not.
        A set that the user named stays whole, and any other is parted in two."""
        tag, wanted = self.selection_tags[0], self._settings.new_sentences
        first = self.validation[tag]
        if wanted is False or first.is_training_data:
            return
        # Every one of a fixed set of commands is to be learned, whatever it is mixed with.
        datasets = [self.training[name] for name in self._transcribed_names]
        datasets = [data for data in datasets if wanted or not is_command_corpus(data.utterances)]
        taught = [utterance for dataset in datasets for utterance in dataset.utterances]
        barred = self._seen_by_init_model(taught)
        split = split_by_sentence(first.utterances, taught, self._settings.hold_out, barred)
        if split is None:
            return
        for dataset in datasets:
            dataset.utterances = [
                item for item in dataset.utterances if sentence_key(item) not in split.held_out
            ]
        new, known = replace(first, utterances=split.new, examples=[]), split.known
        if split.held_out:
            new = _held_out_dataset(split.new, first.source, "sentence")
        if is_given:
            self.validation = {NEW_SENTENCES_TAG: new} | self.validation
        elif first.held_out_by in ("stretch", "utterance") and split.held_out:
            self.validation[tag] = new  # Those are no new speakers, and are better trained on.
            self.main.utterances = self.main.utterances + known
        else:
            self.validation[tag] = new
            if known:
                self.validation[KNOWN_SENTENCES_TAG] = replace(
                    first, utterances=known, report_only=True
                )


def _held_out_dataset(utterances: list[Utterance], limits: DataSource, unit: str) -> Dataset:
    return Dataset(utterances, limits, f"held out by {unit}", held_out_by=unit)


def _as_validation(training: Dataset) -> Dataset:
    limits = training.source.model_copy(update={"max_utterances": None, "weight": None})
    return Dataset(training.utterances, limits, "the training data itself", is_training_data=True)


def _pool_datasets(datasets: Mapping[str, Dataset], is_mix: bool) -> Dataset:
    utterances = [
        utterance
        for name, data in datasets.items()
        for utterance in (_prefix_ids(data.utterances, name) if is_mix else data.utterances)
    ]
    origin = "; ".join(dict.fromkeys(dataset.origin for dataset in datasets.values()))
    first = next(iter(datasets.values()))
    is_training_data = all(dataset.is_training_data for dataset in datasets.values())
    units = {dataset.held_out_by for dataset in datasets.values()}
    return Dataset(
        utterances,
        first.source,
        origin,
        is_training_data=is_training_data,
        held_out_by=first.held_out_by if len(units) == 1 else None,
    )


def _window_for_pretraining(
    corpus: Corpus, source: DataSource, recipe: Recipe, heads: Iterable[str]
) -> Corpus:
    """Into windows, if these heads only learn from masks, and perhaps from labels."""
    own = [recipe.model.heads[name] for name in heads]
    if any(isinstance(one, TextHeadSettings) for one in own) or not any(
        one.needs_masks for one in own
    ):
        return corpus
    longest = min(source.window_seconds, source.max_seconds)
    return replace(corpus, utterances=cut_into_windows(corpus.utterances, longest))


def _make_dataset(corpus: Corpus, limits: DataSource) -> Dataset:
    splits = sorted({utterance.split for utterance in corpus.utterances} - {""})
    origin = (
        f"{corpus.format}, split {format_first_few(splits, ' + ')}" if splits else corpus.format
    )
    return Dataset(corpus.utterances, limits, origin)


def _prefix_ids(utterances: list[Utterance], name: str) -> list[Utterance]:
    """Mixed corpora may use the same ids."""
    return [
        replace(one, id=f"{name}/{one.id}", labels={"corpus": name, **one.labels})
        for one in utterances
    ]
