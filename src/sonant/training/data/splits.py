"""Reading a run's corpora, and splitting them into training and validation sets.

If no validation set is given, one is held out. Validation is then kept honest: it shares no audio
with training, has no pseudo-labels, and selects the model on sentences that training lacks. The
rules that choose what to hold out are in `corpus.holdout`. Nothing here decodes audio.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, filterfalse
from pathlib import Path

import numpy as np

from sonant.audio.io import measure_seconds
from sonant.corpus import holdout
from sonant.corpus.annotations.ctm import attach_ctm
from sonant.corpus.batch import Example
from sonant.corpus.compat_v1 import DEFAULT_SHARE_V1, ReadingV1, hold_out_v1
from sonant.corpus.hashing import AudioHasher, AudioHashes
from sonant.corpus.inputs import read_text_corpus
from sonant.corpus.labels import EmptySelectionError, check_label
from sonant.corpus.reader import Corpus, read_corpus
from sonant.corpus.splits import SplitRole, split_role
from sonant.corpus.untranscribed import has_transcript
from sonant.corpus.utterance import Durations, Problem, Utterance, format_problems
from sonant.model.file_format import TrainingRecord
from sonant.model.heads.base import TextHeadSettings
from sonant.training.config.schema import Recipe
from sonant.training.config.sections import DataSource
from sonant.training.data.skip_report import SkipReport
from sonant.training.data.untranscribed import untranscribed_pieces, without_held_out
from sonant.utils.console import errors_only, format_first_few, log
from sonant.utils.errors import SonantError, suggest
from sonant.utils.parallel import thread_map
from sonant.utils.settings import SettingError

# The tags of the sets that are added when validation would repeat the training sentences.
NEW_SENTENCES_TAG, KNOWN_SENTENCES_TAG = "new-sentences", "known-sentences"
_MIN_NEW_UTTERANCES = 100  # With fewer new sentences, they must be at least half of their set.
_REPRESENTATIVE_SIZE = 50_000  # Utterances of a lazy dataset that a tokenizer is learned from.
_SCAN_CHUNK = 1000  # Transcripts that are searched for new characters at a time.

ExampleReader = Callable[[Utterance], Example | Problem]


@dataclass
class Dataset:
    """One training or validation set: its utterances and, once they are loaded, its examples."""

    utterances: list[Utterance]
    source: DataSource
    origin: str
    """A few words for the log on where it came from, such as "held out by speaker"."""
    report_only: bool = False
    """Whether it is a validation set that is scored, but never selects the model."""
    examples: list[Example] = field(default_factory=list)
    """The usable utterances, once they are loaded. A lazy dataset has only a sample here."""
    lazy_durations: Durations | None = None
    """For a lazy dataset, each utterance's duration according to its header."""
    on_demand_reader: ExampleReader | None = None
    """For a dataset that is read on demand, the function that loads and caches an utterance."""
    novelty: holdout.ValidationNovelty | None = None
    """For a validation set, what it has that the training data lacks."""
    is_training_data: bool = False
    """For a validation set, whether the corpus was too small to hold anything out."""
    held_out_by: str | None = None
    """For a held-out validation set, what was kept whole (`HoldoutSplit.grouped_by`)."""
    untranscribed: list[Utterance] = field(default_factory=list)
    """For a training set whose tasks all need a transcript, the unused utterances that have none.
    They are not among `utterances`, so that an archive beside a corpus is not decoded in vain."""

    @property
    def is_lazy(self) -> bool:
        """Whether it is streamed or read on demand, instead of being loaded before training."""
        return self.lazy_durations is not None

    @property
    def used_utterances(self) -> list[Utterance]:
        """The utterances that are usable, as far as is known."""
        return self.utterances if self.is_lazy else [example.utterance for example in self.examples]

    @property
    def durations(self) -> Durations:
        """The duration of each used utterance, in seconds."""
        if self.lazy_durations is not None:
            return self.lazy_durations
        return np.array([example.seconds for example in self.examples])

    @property
    def seconds(self) -> float:
        """The total duration of the used utterances."""
        return float(self.durations.sum())

    @cached_property
    def representative(self) -> list[Utterance]:
        """The utterances to learn a tokenizer from: all, or a sample that has every character."""
        sample = evenly_spaced_sample(self.utterances)
        if not self.is_lazy or len(sample) == len(self.utterances):
            return self.used_utterances
        seen_chars = set("".join(utt.text or "" for utt in sample))
        for start in range(0, len(self.utterances), _SCAN_CHUNK):
            chunk = self.utterances[start : start + _SCAN_CHUNK]
            text = "".join(utt.text or "" for utt in chunk)
            if text.translate(dict.fromkeys(map(ord, seen_chars))):  # Something new is left.
                for utt in chunk:
                    if not seen_chars.issuperset(utt.text or ""):
                        sample.append(utt)
                        seen_chars.update(utt.text or "")
        return sample

    def unusable_error(self, problems: Sequence[Problem]) -> SonantError:
        """Return the error for a dataset in which every utterance has a problem."""
        reasons = format_problems(list(dict.fromkeys(problems)))
        path = self.source.path
        return SonantError(f"No utterance of {path} ({self.origin}) can be used:{reasons}")


def evenly_spaced_sample(utterances: list[Utterance], count: int | None = None) -> list[Utterance]:
    """Return at most `count` utterances, at equal intervals. The default suits a tokenizer."""
    return utterances[:: max(math.ceil(len(utterances) / (count or _REPRESENTATIVE_SIZE)), 1)]


class DataSplits:
    """A run's training and validation sets, before any audio is decoded.

    `inherited` holds the hashes of the audio that the `--init` model was trained on.
    """

    def __init__(
        self, recipe: Recipe, allow_commands: bool = False, inherited: AudioHashes | None = None
    ) -> None:
        settings = recipe.validation.model_copy(update={"split_by": recipe.split_by})
        self._settings, self._allow_commands = settings, allow_commands
        self._is_version_1 = settings.split_version == 1
        self._has_input = bool(recipe.model.encoder.layers)  # A language model has none.
        self.hasher, self._inherited_hashes = AudioHasher(), inherited or AudioHashes()
        text_heads = set(recipe.model.text_heads)
        self._transcribed_names = [
            name for name in recipe.data if text_heads.intersection(recipe.trained_heads(name))
        ]
        self.problems: list[Problem] = []
        self.skip_report = SkipReport()
        self.training: dict[str, Dataset] = {}
        self.validation: dict[str, Dataset] = {}

        corpora = self._read_training_sets(recipe)
        self._read_validation_sets(recipe)
        main_name = "train" if "train" in corpora else next(iter(corpora))
        self.main = self.training[main_name]
        has_named_set = bool(self.selection_tags)
        if not has_named_set:
            mixed = recipe.mixed_sources(recipe.data[main_name].mix_into or main_name)
            self._add_validation({name: corpora[name] for name in mixed})
        for name in corpora:
            if len(recipe.mixed_sources(recipe.data[name].mix_into or name)) > 1:
                self.training[name].utterances = _prefix_ids(self.training[name].utterances, name)
        if not (self._is_version_1 or settings.meta_test or settings.select):
            self._hold_out_sentences(has_named_set)

        if recipe.group_by:
            self._check_groups(recipe.group_by)
        if settings.select and settings.select not in self.selection_tags:
            hint = suggest(settings.select, self.selection_tags)
            reason = f"'{settings.select}' is not a validation set, or is a test split. {hint}"
            raise SettingError(("validation", "select"), reason)
        if settings.split_version >= 3:
            self._set_aside_untranscribed(recipe)
        self._add_untranscribed(recipe)
        transcribed = self.transcribed_utterances
        for dataset in self.validation.values():
            if transcribed and not dataset.is_training_data:
                dataset.novelty = holdout.ValidationNovelty.measure(dataset.utterances, transcribed)

    def _set_aside_untranscribed(self, recipe: Recipe) -> None:
        """Remove the untranscribed utterances from each training set that needs transcripts.

        They are reported as problems, unless self-training reads the same corpus.
        """
        taken = {recipe.data[name].path for name in recipe.self_training_sources}
        for name in self._transcribed_names:
            dataset = self.training[name]
            transcribed = list(filter(has_transcript, dataset.utterances))
            if not (transcribed and _needs_transcripts(recipe, name)):
                continue
            if recipe.data[name].path not in taken:
                dataset.untranscribed = list(filterfalse(has_transcript, dataset.utterances))
                reason = "it has no transcript. Add one."
                self.problems += [utt.problem(reason) for utt in dataset.untranscribed]
            dataset.utterances = transcribed

    def _add_untranscribed(self, recipe: Recipe) -> None:
        """Add the recipe's data for self-training, which shares no audio with validation or tests.

        Nor has it the speakers or recordings that only validation has, since those count as new.
        """
        held_out = [utt for dataset in self.validation.values() for utt in dataset.utterances]
        for name in recipe.self_training_sources:
            source = recipe.data[name]
            corpus = self._read_corpus(source.path, "train", source)
            barred = list(held_out)
            if "test" in map(split_role, corpus.splits):
                reading = replace(source.reading_options(self._allow_commands), where=())
                with suppress(SonantError), errors_only():  # Only training needs to be readable.
                    barred += read_corpus(corpus.path, "test", reading).utterances
            allowed = without_held_out(corpus.utterances, held_out, self.transcribed_utterances)
            reason = "its speaker or its recording is held out for validation."
            self.skip_report.add_dropped(corpus.utterances, allowed, reason)
            pieces, problems = untranscribed_pieces(
                allowed, barred, self.hasher, source.max_utterances
            )
            self.skip_report.add_skipped([item for item in problems if item.kind != "error"])
            self.problems += [item for item in problems if item.kind == "error"]
            pieces = _prefix_ids(pieces, name) if source.mix_into else pieces
            self.training[name] = _make_dataset(replace(corpus, utterances=pieces), source)
            self.training[name].origin = "with no transcripts, cut at pauses"

    @property
    def datasets(self) -> dict[str, Dataset]:
        """All the sets, by the keys of their fingerprints: `data.NAME` and `validation.TAG`."""
        training = {f"data.{name}": dataset for name, dataset in self.training.items()}
        return training | {f"validation.{tag}": data for tag, data in self.validation.items()}

    @property
    def selection_tags(self) -> list[str]:
        """The tags of the validation sets that may select the model."""
        return [tag for tag, dataset in self.validation.items() if not dataset.report_only]

    @property
    def transcribed_datasets(self) -> list[Dataset]:
        """The training sets whose transcripts the model learns."""
        return [self.training[name] for name in self._transcribed_names]

    @property
    def transcribed_utterances(self) -> list[Utterance]:
        """The utterances of those sets."""
        return [utt for dataset in self.transcribed_datasets for utt in dataset.utterances]

    def training_record(self) -> TrainingRecord:
        """Hash the training and validation audio, for the model's record.

        Audio with no transcript is left out, so that a model pretrained on a whole archive can
        still be scored on part of it.
        """
        if not self._has_input:
            return TrainingRecord()
        trained = self.hasher(utt for utt in self.transcribed_utterances if utt.text or utt.labels)
        validated = [utt for tag in self.selection_tags for utt in self.validation[tag].utterances]
        known = self.validation.get(KNOWN_SENTENCES_TAG)
        return TrainingRecord(
            trained=trained,
            inherited=self._inherited_hashes,
            validated=self.hasher(validated).without(trained),
            known_sentences=self.hasher(known.utterances if known else ()),
        )

    def _read_training_sets(self, recipe: Recipe) -> dict[str, Corpus]:
        corpora = {}
        for name, source in recipe.data.items():
            if name in recipe.self_training_sources:
                continue
            corpus = self._read_corpus(source.path, "train", source)
            corpus = _window_for_pretraining(corpus, source, recipe, recipe.trained_heads(name))
            corpora[name], self.training[name] = corpus, _make_dataset(corpus, source)
            if corpus.has_test_data:
                log.warning("%s is a test split. Scores on it will mean nothing.", corpus.source)
        return corpora

    def _read_validation_sets(self, recipe: Recipe) -> None:
        settings = self._settings
        for tag, source in settings.sets.items():
            corpus = self._read_corpus(source.path, "valid", source)
            corpus = _window_for_pretraining(corpus, source, recipe, recipe.model.heads)
            self.validation[tag] = _make_dataset(corpus, source)
            self.validation[tag].report_only = source.report_only or corpus.has_test_data
        asks_to_hold_out = settings.split_by or settings.hold_out not in (None, DEFAULT_SHARE_V1)
        if self.selection_tags and asks_to_hold_out:
            option = "--split-by" if settings.split_by else "validation.hold_out"
            raise SonantError(f"{option} has no effect when --valid is given. Drop one of them.")
        for tag in settings.sets:
            self._remove_overlap(tag)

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
            if role == "train" and not any(name in utt.timings for utt in timed):
                raise SonantError(f"{file} names no utterance or recording of {path}. Check both.")
            corpus = replace(corpus, utterances=timed)
        return corpus

    def _check_groups(self, label: str) -> None:
        utterances = [utt for dataset in self.training.values() for utt in dataset.utterances]
        check_label(label, utterances, "--group-by")
        if len({utt.label(label) for utt in utterances}) == 1:
            log.warning("All the data has one %s, so there is one group.", label)

    def _remove_overlap(self, tag: str) -> None:
        """Remove a validation set's pseudo-labels and training audio. Drop it if that is all."""
        if self._is_version_1 or not self._has_input:
            return
        dataset, name = self.validation[tag], f"the validation set '{tag}'"
        human_labeled = holdout.drop_pseudo_labeled(dataset.utterances, name)
        reason = "a model wrote its transcript, so it is not validated on."
        self.skip_report.add_dropped(dataset.utterances, human_labeled, reason)
        before = {key: data.utterances for key, data in self.training.items()}
        transcribed, inherited = self._transcribed_names, self._inherited_hashes
        dataset.utterances, after = remove_audio_overlap(
            human_labeled, before, transcribed, inherited, self.hasher, name
        )
        reason = "its audio is also training data, so it is not validated on."
        self.skip_report.add_dropped(human_labeled, dataset.utterances, reason)
        for key, utterances in after.items():
            reason = f"its audio is also in {name}, so it is not trained on."
            self.skip_report.add_dropped(before[key], utterances, reason)
            self.training[key].utterances = utterances
        if not dataset.utterances:
            del self.validation[tag]

    def _add_validation(self, corpora: Mapping[str, Corpus]) -> None:
        """Make one validation set from the corpora of a mix, and put it before any others.

        Each corpus gives its validation split, or else a held-out part. If they are all too small,
        the training data itself is validated on.
        """
        other_sets, is_mix = self.validation, len(corpora) > 1
        tag = "held-out" if "valid" in other_sets else "valid"
        for use_valid_split in (True, False):  # That split may turn out to be training data.
            parts = {}
            for name, corpus in corpora.items():
                if part := self._find_validation(corpus, self.training[name], use_valid_split):
                    parts[name] = part
            if parts:
                self.validation = {tag: _pool_datasets(parts, is_mix)} | other_sets
                self._remove_overlap(tag)
            if tag in self.validation:
                return
        parts = {name: _as_validation(self.training[name]) for name in corpora}
        pooled = _pool_datasets(parts, is_mix)
        pooled.utterances = holdout.drop_pseudo_labeled(pooled.utterances, "the training data")
        if len(self._seen_by_init_model(pooled.utterances)) >= holdout.MIN_FOR_HOLDOUT:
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
        self.validation = {tag: pooled} | other_sets

    def _find_validation(
        self, corpus: Corpus, training: Dataset, use_valid_split: bool
    ) -> Dataset | None:
        """Return the corpus's validation split, or else take a part out of `training`."""
        share, label = self._settings.hold_out, self._settings.split_by
        limits, utterances = _as_validation(training).source, training.utterances
        unused_splits = set(corpus.splits) - {utt.split for utt in corpus.utterances}
        if use_valid_split and not label and "valid" in map(split_role, unused_splits):
            with suppress(EmptySelectionError):  # --where may name only training speakers.
                return _make_dataset(self._read_corpus(corpus.path, "valid", limits), limits)
        num_pseudo = 0 if self._is_version_1 else sum(map(holdout.is_pseudo_labeled, utterances))
        if len(utterances) - num_pseudo < holdout.MIN_FOR_HOLDOUT and not label:
            return _as_validation(training) if self._is_version_1 else None
        if self._is_version_1:
            split = hold_out_v1(utterances, share, label)
        else:
            split = holdout.hold_out(utterances, share, label, self._seen_by_init_model(utterances))
        training.utterances = split.training
        return _held_out(split.validation, limits, split.grouped_by) if split.validation else None

    def _seen_by_init_model(self, utterances: Sequence[Utterance]) -> set[str]:
        """Return the ids of the utterances that the `--init` model was trained on."""
        if not self._inherited_hashes:
            return set()
        is_seen = self.hasher(utterances).overlaps(self._inherited_hashes)
        return {utt.id for utt in compress(utterances, is_seen)}

    def _hold_out_sentences(self, is_named: bool) -> None:
        """If the first validation set repeats the training sentences, select on new ones instead.

        A set that the user named stays whole, behind the new one. Any other is split in two.
        """
        tag, setting = self.selection_tags[0], self._settings.new_sentences
        first = self.validation[tag]
        if setting is False or first.is_training_data:
            return
        datasets = self.transcribed_datasets
        if setting is None:  # Every one of a set of commands is to be learned, even in a mix.
            datasets = [data for data in datasets if not holdout.is_command_corpus(data.utterances)]
        training = [utt for dataset in datasets for utt in dataset.utterances]
        barred = self._seen_by_init_model(training)
        split = _split_by_sentence(first.utterances, training, self._settings.hold_out, barred)
        if split is None:
            return
        for dataset in datasets:
            dataset.utterances = [
                utt for utt in dataset.utterances if holdout.sentence_key(utt) not in split.held_out
            ]
        new_set = replace(first, utterances=split.new, examples=[])
        if split.held_out:
            new_set = _held_out(split.new, first.source, "sentence")
        if is_named:
            self.validation = {NEW_SENTENCES_TAG: new_set} | self.validation
            return
        self.validation[tag] = new_set
        if first.held_out_by in ("stretch", "utterance") and split.held_out:
            # The rest has no new speakers either, so it is better trained on.
            self.main.utterances = self.main.utterances + split.known
        elif split.known:
            known_set = replace(first, utterances=split.known, report_only=True)
            self.validation[KNOWN_SENTENCES_TAG] = known_set


def remove_audio_overlap(
    validation: Sequence[Utterance],
    training: Mapping[str, Sequence[Utterance]],
    transcribed: Collection[str],
    inherited: AudioHashes,
    hasher: AudioHasher,
    name: str,
) -> tuple[list[Utterance], dict[str, list[Utterance]]]:
    """Return the validation set and the training sets, with any shared audio on only one side.

    Shared audio is removed from training, so that validation scores stay comparable. If a corpus
    would lose over half of its human transcripts, it is removed from validation instead, unless the
    corpus is not among the `transcribed` ones and so teaches no words. `inherited` audio, which an
    earlier model was trained on, is always removed from validation. `name` is for messages.
    """
    valid_hashes, kept = hasher(validation), {}
    is_trained = valid_hashes.overlaps(inherited)
    for corpus, utterances in training.items():
        train_hashes = hasher(utterances)
        is_shared = train_hashes.overlaps(AudioHashes(valid_hashes.rows[~is_trained]))
        is_pseudo = np.array([holdout.is_pseudo_labeled(utt) for utt in utterances], bool)
        if 2 * (is_shared & ~is_pseudo).sum() > len(utterances):
            is_trained |= valid_hashes.overlaps(train_hashes) & (corpus in transcribed)
            is_shared = np.zeros_like(is_shared)
        elif is_shared.all() and utterances:
            raise SonantError(
                f"All of {corpus} is pseudo-labelled audio from {name}, so a score on that set "
                "would mean nothing. Label other recordings, or validate on others."
            )
        elif is_shared.any():
            message = "%d utterances of %s are also in %s, and so are not trained on."
            log.warning(message, is_shared.sum(), corpus, name)
        kept[corpus] = list(compress(utterances, ~is_shared))
    if is_trained.any():
        message = "%d of the %d utterances in %s are training data, and so are not scored."
        log.warning(message, is_trained.sum(), len(validation), name)
    return list(compress(validation, ~is_trained)), kept


@dataclass(frozen=True)
class _SentenceSplit:
    """A validation set, divided by whether its sentences occur in training."""

    new: list[Utterance]
    """The readings of sentences that training lacks."""
    known: list[Utterance]
    """The rest of the validation data."""
    held_out: set[str]
    """The sentences that training must give up, as `holdout.sentence_key` gives them."""


def _split_by_sentence(
    validation: Sequence[Utterance],
    training: Sequence[Utterance],
    share: float | None,
    barred: Collection[str],
) -> _SentenceSplit | None:
    """Return `None` if the validation sentences are new already, or training has none to spare."""
    sentence = holdout.sentence_key
    known = set(map(sentence, training))
    if not holdout.repeats_sentences(validation, known):
        return None
    held_out: set[str] = set()
    num_new = sum(sentence(utt) not in known for utt in validation)
    if num_new < min(len(validation) / 2, _MIN_NEW_UTTERANCES):
        held_out = holdout.hold_out_sentences(training, share, barred)
        if not held_out:
            return None
        known -= held_out
    valid_ids = {utt.id for utt in validation}
    moved = [utt for utt in training if sentence(utt) in held_out]
    moved = [replace(utt, id=f"train/{utt.id}") if utt.id in valid_ids else utt for utt in moved]
    new = [utt for utt in validation if sentence(utt) not in known] + moved
    return _SentenceSplit(new, [utt for utt in validation if sentence(utt) in known], held_out)


def _needs_transcripts(recipe: Recipe, name: str) -> bool:
    """Return whether every task on a corpus trains a head that learns the main transcript."""
    heads = {
        key
        for key, head in recipe.model.heads.items()
        if isinstance(head, TextHeadSettings) and head.transcript == "text"
    }
    return all(heads.intersection(recipe.heads_of(task)) for task in recipe.tasks_on(name))


def _window_for_pretraining(
    corpus: Corpus, source: DataSource, recipe: Recipe, head_names: Iterable[str]
) -> Corpus:
    """Cut long recordings into equal windows, if the heads learn from masks and not from text."""
    heads = [recipe.model.heads[name] for name in head_names]
    learns_text = any(isinstance(head, TextHeadSettings) for head in heads)
    if learns_text or not any(head.needs_masks for head in heads):
        return corpus

    def cut(utt: Utterance) -> list[Utterance]:
        seconds = measure_seconds(utt.audio)
        count = math.ceil(seconds / min(source.window_seconds, source.max_seconds))
        if count <= 1:
            return [utt]
        duration = math.floor(1000 * seconds / count) / 1000
        windows = []
        for i in range(count):
            span = replace(utt.audio, offset=utt.audio.offset + i * duration, duration=duration)
            windows.append(replace(utt, id=f"{utt.id}-{i + 1}", audio=span, text=None))
        return windows

    windows = thread_map(cut, corpus.utterances)
    return replace(corpus, utterances=[utt for recording in windows for utt in recording])


def _make_dataset(corpus: Corpus, limits: DataSource) -> Dataset:
    splits = format_first_few(sorted({utt.split for utt in corpus.utterances} - {""}), " + ")
    origin = f"{corpus.format}, split {splits}" if splits else corpus.format
    return Dataset(corpus.utterances, limits, origin)


def _held_out(utterances: list[Utterance], limits: DataSource, grouped_by: str) -> Dataset:
    return Dataset(utterances, limits, f"held out by {grouped_by}", held_out_by=grouped_by)


def _as_validation(training: Dataset) -> Dataset:
    limits = training.source.model_copy(update={"max_utterances": None, "weight": None})
    return Dataset(training.utterances, limits, "the training data itself", is_training_data=True)


def _pool_datasets(datasets: Mapping[str, Dataset], is_mix: bool) -> Dataset:
    """Join the validation sets that the corpora of a mix gave."""
    parts = list(datasets.values())
    origin = "; ".join(dict.fromkeys(part.origin for part in parts))
    pooled = Dataset([], parts[0].source, origin)
    for name, part in datasets.items():
        pooled.utterances += _prefix_ids(part.utterances, name) if is_mix else part.utterances
    pooled.is_training_data = all(part.is_training_data for part in parts)
    if len({part.held_out_by for part in parts}) == 1:
        pooled.held_out_by = parts[0].held_out_by
    return pooled


def _prefix_ids(utterances: list[Utterance], name: str) -> list[Utterance]:
    """Label utterances with their corpus and prefix their ids, which mixed corpora may share."""
    return [
        replace(utt, id=f"{name}/{utt.id}", labels={"corpus": name, **utt.labels})
        for utt in utterances
    ]
