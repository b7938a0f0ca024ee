"""Where a model's data is: what to replay and to validate on, and past adaptations.

This is private, so it stays in the run folder or beside an adapted model. Which of the utterances
there were trained on is for the model's own record to say.

`sonant.adapt`: teaching a finished model a little more, without harming what it knows.
"""

import copy
import hashlib
import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field

from sonant.adaptation.finetuner import AnchorObjective, Finetuner, add_words, extend_vocabulary
from sonant.adaptation.kfac import KFAC_TASK, KfacUpdate, supports_kfac
from sonant.audio.io import Audio, AudioSpan, read_array_blocks
from sonant.corpus.batch import Example
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.hashing import AudioHasher, AudioHashes
from sonant.corpus.holdout import MIN_FOR_HOLDOUT, hold_out
from sonant.corpus.options import Reading
from sonant.corpus.reader import Corpus, read_corpus
from sonant.corpus.splits import SplitRole, sample_utterances, split_role
from sonant.corpus.utterance import Utterance, format_problems, log_problems
from sonant.model.file_format import RecordedScore, TrainingRecord
from sonant.model.io import find_run_recipe, load_model, save_model
from sonant.model.model import Model
from sonant.recognition.decoding import TranscriptDecoder
from sonant.recognition.inference import AudioInput
from sonant.recognition.leakage import TrainingOverlap, filter_validation, get_training_record
from sonant.text.scoring import ErrorRates
from sonant.training.config.loader import Overrides
from sonant.training.config.schema import Recipe
from sonant.training.config.sections import DataSource, TrainingSource, ValidationSettings
from sonant.training.data.datasets import FeatureCache
from sonant.training.data.splits import remove_audio_overlap
from sonant.utils.console import ProgressBar, console_logging, format_first_few, log
from sonant.utils.errors import SonantError
from sonant.utils.files import (
    StrPath,
    StrPaths,
    absolute_data_path,
    file_lock,
    parse_data_path,
    require_new_path,
)
from sonant.utils.parallel import adaptive_threads
from sonant.utils.plugins import load_plugins
from sonant.utils.seeds import derive_rng
from sonant.utils.settings import Settings

_HOLDOUT_FRACTION = 0.1  # Of the data to replay, if there is nothing else to validate on.


class AdaptationData(Settings):
    """A corpus, or one recording and its text."""

    data: DataSource | None = None
    audio: str | None = None
    text: str | None = None
    digest: str | None = None
    """Of that file, since its name may be used again for other speech."""

    @classmethod
    def from_corpus(cls, data: StrPath, reading: Reading) -> Self:
        return cls(data=_to_data_source(data, reading))

    @classmethod
    def from_recording(cls, audio: StrPath, text: str) -> Self:
        path = os.path.abspath(os.path.expanduser(audio))
        return cls(audio=path, text=text, digest=_file_sha256(path))

    def read_utterances(self, transcript: str, allow_commands: bool) -> list[Utterance]:
        if not self.data:
            if _file_sha256(self.audio or "") != self.digest:
                raise SonantError(f"{self.audio} is gone, or is no longer the same recording.")
            return [
                _correction_utterance(AudioSpan.of(self.audio or ""), self.text or "", transcript)
            ]
        corpus = _read_source(self.data, "train", allow_commands)
        log_problems(corpus.problems, "Entries left out")
        if corpus.has_test_data:
            log.warning("%s is a test split. Scores on it will mean nothing.", corpus.source)
        return corpus.utterances


def _to_data_source(data: StrPath, reading: Reading) -> DataSource:
    options = {key: one for key, one in asdict(reading).items() if key != "allow_commands"}
    return DataSource.parse({"path": absolute_data_path(data), **options})


def _read_source(source: DataSource, role: SplitRole, allow_commands: bool) -> Corpus:
    return read_corpus(source.path, role, source.reading_options(allow_commands))


def _file_sha256(path: str) -> str | None:
    with suppress(OSError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _correction_utterance(audio: AudioSpan, text: str, transcript: str) -> Utterance:
    one = Utterance(Path(str(audio)).stem, audio, text)
    return one if transcript == "text" else replace(one, labels={transcript: text})


class AdaptationState(Settings):
    data: dict[str, TrainingSource] = Field(default_factory=dict)
    validation: ValidationSettings = ValidationSettings()
    """These two are as in the recipe that trained it, and say where its data is."""
    replay: DataSource | None = None
    valid: DataSource | None = None
    """These two were named in their place."""
    lessons: tuple[AdaptationData, ...] = ()
    first_wer: float | None = None
    """On that validation data, before the first adaptation."""

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """An adapted model has its own. Any other has those of the run folder that it is in."""
        if model.private_state is not None:
            return cls.parse(model.private_state, (str(model.path),))
        if not (model.path and (document := find_run_recipe(model.path))):
            return cls()
        recipe, head = Recipe.parse(document, ("recipe.yaml",)), model.settings.main_head
        data = {
            name: one for name, one in recipe.data.items() if head in recipe.trained_heads(name)
        }
        sets = {tag: one for tag, one in recipe.validation.sets.items() if not one.report_only}
        validation = ValidationSettings(sets=sets, split_version=recipe.validation.split_version)
        return cls(data=data, validation=validation)

    @property
    def has_data(self) -> bool:
        return bool(self.data or self.validation.sets or self.replay or self.valid)

    def with_data(self, replay: StrPath | None, valid: StrPath | None, reading: Reading) -> Self:
        """As in training, the labels in `reading` choose only among what is taught."""
        whole, changes = replace(reading, where=()), dict[str, Any]()
        if replay:
            changes["replay"] = _to_data_source(replay, whole)
        if valid:
            changes["valid"] = _to_data_source(valid, whole)
        if valid or (replay and not (self.data or self.valid)):  # Other utterances now decide.
            changes["first_wer"] = None
        return self.model_copy(update=changes)

    def read_replay_and_valid(
        self, record: TrainingRecord, allow_commands: bool, named: Collection[str]
    ) -> tuple[list[Utterance], list[Utterance]]:
        """To replay, and to validate on. Either may be gone, unless it was `named` just now."""
        replay, valid = list[Utterance](), list[Utterance]()
        if not (self.replay and self.valid):
            for source in (*self.data.values(), *self.validation.sets.values()):
                with _skip_if_missing("run's data"):
                    reading = source.reading_options(allow_commands)
                    if self.validation.split_version == 1:
                        reading = ReadingV1.from_reading(reading)
                    found = _training_overlap(record, source.path, reading)
                    replay, valid = replay + found.trained, valid + found.validated
        if self.replay:
            with _skip_if_missing("data to replay", "replay" in named):
                replay = _read_source(self.replay, "train", allow_commands).utterances
                if not (valid or self.valid):
                    reading = self.replay.reading_options(allow_commands)
                    valid = _training_overlap(record, self.replay.path, reading).validated
        if self.valid:
            with _skip_if_missing("validation data", "valid" in named):
                if (corpus := _read_source(self.valid, "valid", allow_commands)).has_test_data:
                    raise SonantError(
                        f"{corpus.source} is a test split, which must not decide. Name another."
                    )
                valid = filter_validation(record, corpus.utterances, corpus.source)
        elif not valid and len(replay) >= MIN_FOR_HOLDOUT:
            trained = {utterance.id for utterance in TrainingOverlap.find(record, replay).trained}
            valid = hold_out(replay, _HOLDOUT_FRACTION, barred=trained).validation
        return replay, valid

    def read_earlier(self, transcript: str, allow_commands: bool) -> list[Utterance]:
        """Of past adaptations, the latest first."""
        found = []
        for lesson in reversed(self.lessons):
            with _skip_if_missing("data of an earlier adaptation"):
                found += lesson.read_utterances(transcript, allow_commands)
        return found


def _training_overlap(record: TrainingRecord, source: str, reading: Reading) -> TrainingOverlap:
    """Of all the corpus's splits, since validation may have used another than the one named."""
    path, split = parse_data_path(source)
    whole = path if split_role(split or "train") else source
    corpus = read_corpus(whole, None, replace(reading, where=()))
    return TrainingOverlap.find(record, corpus.utterances)


@contextmanager
def _skip_if_missing(what: str, must_exist: bool = False) -> Iterator[None]:
    try:
        yield
    except SonantError as error:
        if must_exist:
            raise
        log.warning("Going on without the %s: %s", what, error)


_DEFAULT_TASK = {
    "optimizer": {"kind": "adam", "lr": 3e-4},
    "clip_norm": 2,
    "augment": {"speed": {"probability": 0.5}},
}
_NEW_TOKEN_OVERRIDES = {"groups": [{"match": ["heads"], "optimizer": {"lr": 1e-2}}]}
DEFAULT_TOLERANCE = 1.0
NO_VALIDATION_MESSAGE = (
    "There is no validation data, so nothing could show whether this harms the model. Name the "
    "model's run folder, or give --valid some transcribed recordings that it was not trained on. "
    "--tolerance inf accepts the result unchecked."
)
_MAX_UPDATES, _MIN_UPDATES, _EPOCHS = 40, 20, 5  # The first for a correction; else for a corpus.
_NUM_CORRECTED, _NUM_NEW, _NUM_EARLIER, _NUM_REPLAYED = (
    2,
    8,
    2,
    8,
)  # Utterances of each kind in a batch.
_MAX_LOAD_SECONDS, _LARGE_MODEL_PARAMS = (
    600.0,
    20e6,
)  # Of each kind of old data. A large model reads a fifth.
_ANCHOR_WEIGHT, _MAX_RECHECKED = 5.0, 30
_KFAC_BATCHES, _KFAC_BATCH_SIZE = 3, 24  # Batches, and the old utterances in each.


@dataclass(frozen=True)
class Adaptation:
    """Rates are in percent."""

    model: Path | None
    """Where the new model was written, or `None` if it was refused."""
    reason: str | None
    """Why it was refused."""
    updates: int
    wer_before: float
    """On what it was taught, as is `wer_after`."""
    wer_after: float
    valid_wer_before: float | None
    """`None` if there was nothing to validate on, as is `valid_wer_after`."""
    valid_wer_after: float | None
    heard_before: str
    """The first utterance that it was taught, as is `heard_after`."""
    heard_after: str
    new_words: tuple[str, ...]
    replayed: int
    """How many old utterances it had to draw on."""


@adaptive_threads(exact=True)
def adapt(
    model: StrPath,
    data: StrPath | None = None,
    *,
    out: StrPath,
    audio: AudioInput | None = None,
    text: str | None = None,
    sample_rate: int | None = None,
    replay: StrPath | None = None,
    valid: StrPath | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    updates: int | None = None,
    overrides: Overrides = (),
    seed: int = 0,
    reading: Reading | None = None,
    plugins: StrPaths = (),
    quiet: bool = False,
) -> Adaptation:
    """Teach `model` a corpus, or that `audio` says `text`, and write the result to `out`.

    Nothing is written if the validation WER rises by more than `tolerance` points, or if there is
    nothing to validate on and `tolerance` is not infinite. `replay` and `valid` name data in place
    of those that the model was trained with.
    """
    if (data is None) == (audio is None) or (audio is None) != (text is None):
        raise SonantError("Give either a corpus, or --audio with --text.")
    if not tolerance >= 0 or (updates is not None and updates < 1):
        raise SonantError("--tolerance starts at 0, and --updates at 1. Change them.")
    path = Path(out).expanduser()
    with console_logging(quiet), file_lock(path), closing(FeatureCache()) as cache:
        require_new_path(path)
        load_plugins(plugins)
        old, reading = load_model(model), reading or Reading()
        record, origins = (
            get_training_record(old),
            AdaptationState.from_model(old).with_data(replay, valid, reading),
        )
        transcript = old.text_head().spelling.transcript
        if data is not None:
            lesson: AdaptationData | None = AdaptationData.from_corpus(data, reading)
            new = AdaptationData.from_corpus(data, reading).read_utterances(
                transcript, reading.allow_commands
            )
        else:
            span = _to_audio_span(audio, sample_rate)
            lesson = (
                AdaptationData.from_recording(audio, text or "")
                if isinstance(audio, str | os.PathLike)
                else None
            )
            new = [_correction_utterance(span, text or "", transcript)]
        earlier = origins.read_earlier(transcript, reading.allow_commands)
        named = [key for key, one in {"replay": replay, "valid": valid}.items() if one]
        replayed, held = origins.read_replay_and_valid(record, reading.allow_commands, named)
        hashes = AudioHasher()
        had_validation, name = bool(held), "the data to learn"
        held, apart = remove_audio_overlap(
            held, {name: new}, [name], AudioHashes(), hashes, "the validation data"
        )
        if had_validation and not held and math.isfinite(tolerance):
            raise SonantError(
                "All the validation data is among what is being taught, so nothing could show "
                "whether that harms the model. Give --valid other recordings."
            )
        new, earlier, replayed = (
            apart[name],
            *(
                list(compress(old_data, ~hashes(old_data).overlaps(hashes(held))))
                for old_data in (earlier, replayed)
            ),
        )
        learner = extend_vocabulary(copy.deepcopy(old), new)
        task = (
            _DEFAULT_TASK
            if learner.inventories == old.inventories
            else _DEFAULT_TASK | _NEW_TOKEN_OVERRIDES
        )
        brief = Finetuner(learner, task, overrides, cache)
        session = _AdaptationJob(old, brief, new, earlier, replayed, held, seed)
        session.validate(named, needs_validation=math.isfinite(tolerance))
        is_usual = task is _DEFAULT_TASK and not (overrides or updates)
        result = session.run(updates, data is None, may_be_gentle=data is None and is_usual)
        if reason := _rejection_reason(result, origins.first_wer, tolerance):
            return replace(result, reason=reason)
        first = result.valid_wer_before if origins.first_wer is None else origins.first_wer
        lessons = (*origins.lessons, *filter(None, [lesson]))
        brief.model.private_state = origins.model_copy(
            update={"lessons": lessons, "first_wer": first}
        ).dump()
        record = record.with_trained(hashes([*new, *session.replayed]))
        brief.model.record = replace(
            record, validated=record.validated | hashes(held), scores=session.scores
        )
        save_model(brief.model, path, is_retuned=True)
        if data is None and result.wer_after:
            log.warning("It still mishears this recording. Check the text, or give more --updates.")
        return replace(result, model=path)


def _to_audio_span(audio: AudioInput | None, rate: int | None) -> AudioSpan:
    if isinstance(audio, str | os.PathLike | bytes):
        return AudioSpan.of(audio if isinstance(audio, bytes) else Path(audio).expanduser())
    blocks = list(read_array_blocks(audio, rate))
    samples = np.concatenate([block.samples for block in blocks])
    peak = max(np.abs(samples).max(initial=0), 1)
    return AudioSpan.of(Audio(samples / peak, blocks[0].sample_rate).encode())


def _rejection_reason(result: Adaptation, first: float | None, tolerance: float) -> str | None:
    """Measuring from the first model too keeps small losses from adding up."""
    before, after = result.valid_wer_before, result.valid_wer_after
    if before is None or after is None:
        return None
    if after <= min(before, before if first is None else first) + tolerance or after <= before:
        return None
    since = f" ({first:.1f}% before any adaptation)" if first is not None and first < before else ""
    return (
        f"The validation WER would go from {before:.1f}%{since} to {after:.1f}%, a rise of more "
        f"than {tolerance:g}. Check that the text is what was said, or raise --tolerance."
    )


class _AdaptationJob:
    def __init__(
        self,
        old: Model,
        brief: Finetuner,
        new: Sequence[Utterance],
        earlier: Sequence[Utterance],
        replay: Sequence[Utterance],
        valid: Sequence[Utterance],
        seed: int,
    ) -> None:
        self._base_model, self._finetuner, self._seed = old, brief, seed
        self.scores: tuple[RecordedScore, ...] = ()
        """On the validation data, once it has run."""
        self._new, problems = brief.load_examples(new, to_learn=True)
        if not self._new:
            raise SonantError(f"There is nothing to learn from:{format_problems(problems)}")
        log_problems(problems, "Utterances left out")
        is_large = sum(one.numel() for one in old.parameters()) > _LARGE_MODEL_PARAMS
        seconds, taught = _MAX_LOAD_SECONDS / (5 if is_large else 1), {one.audio for one in new}
        order = derive_rng(seed, len(earlier)).permutation(len(replay))
        most = _NUM_REPLAYED * _MIN_UPDATES if len(new) == 1 else None

        def load(utterances: Sequence[Utterance], what: str, to_learn: bool) -> list[Example]:
            """What is taught now replaces anything that was known of the same audio."""
            own = [one for one in utterances if one.audio not in taught or not to_learn]
            examples, problems = brief.load_examples(own, to_learn, seconds)
            log_problems(problems, f"Utterances of {what} that are left out")
            return examples

        latest = {one.audio: one for one in reversed(earlier)}
        self._earlier = load([*reversed(latest.values())], "earlier adaptations", True)
        self._replay = load([replay[at] for at in order[:most]], "the training data", True)
        self._valid = load(sample_utterances(valid, None), "the validation data", False)

    @property
    def replayed(self) -> list[Utterance]:
        return [example.utterance for example in self._replay]

    def validate(self, named: Sequence[str], needs_validation: bool) -> None:
        for key in named:
            if not (self._valid if key == "valid" else self._replay):
                raise SonantError(f"Nothing in --{key} can be used. Check its transcripts.")
        if needs_validation and not self._valid:
            raise SonantError(NO_VALIDATION_MESSAGE)

    def run(self, updates: int | None, is_correction: bool, may_be_gentle: bool) -> Adaptation:
        brief, model, new = self._finetuner, self._finetuner.model, self._new
        before = self._evaluate(TranscriptDecoder.from_options(model, brief.head))
        known = self._still_correct_ids(TranscriptDecoder.from_options(model, brief.head))
        words = add_words(model, [one.utterance for one in new])
        decoder = TranscriptDecoder.from_options(model, brief.head)
        if may_be_gentle and self._replay and supports_kfac(model):
            done = self._correct_with_kfac(decoder, known)
        else:
            done = self._train(updates, is_correction, decoder)
        after = self._evaluate(decoder)
        if lost := sorted(known - self._still_correct_ids(decoder)):
            log.warning("It now mishears what it was taught earlier: %s", format_first_few(lost))
        if self._valid:
            is_phones = "phones" in brief.head.tokenizer.scored_as
            self.scores = (
                RecordedScore.from_scores(
                    "its validation data, after adapting", after[1], is_phones
                ),
            )
        return Adaptation(
            model=None,
            reason=None,
            updates=done,
            wer_before=round(before[0].wer, 2),
            wer_after=round(after[0].wer, 2),
            valid_wer_before=round(before[1].wer, 2) if self._valid else None,
            valid_wer_after=round(after[1].wer, 2) if self._valid else None,
            heard_before=before[0].comparisons[0].hypothesis,
            heard_after=after[0].comparisons[0].hypothesis,
            new_words=tuple(words),
            replayed=len(self._replay) + len(self._earlier),
        )

    def _correct_with_kfac(self, decoder: TranscriptDecoder, known: set[str]) -> int:
        """Until it is right, and so is all that was taught earlier and is `known`."""
        rule, kept = KfacUpdate(), [one for one in self._earlier if one.utterance.id in known]
        steps = partial(self._finetuner.train_steps, seed=self._seed, rule=rule, changes=KFAC_TASK)
        with rule.estimate_curvature(self._finetuner.model):
            list(
                steps(
                    [(self._earlier, _NUM_EARLIER), (self._replay, _KFAC_BATCH_SIZE)], _KFAC_BATCHES
                )
            )

        def misheard(examples: Sequence[Example]) -> list[Example]:
            pairs = zip(examples, self._finetuner.evaluate(examples, decoder), strict=True)
            return [example for example, found in pairs if found.word_errors]

        for done in range(_MAX_UPDATES):
            if not (wrong := misheard(self._new) or misheard(kept)):
                return done
            list(steps([(wrong, len(wrong))], 1))
        return _MAX_UPDATES

    def _train(self, updates: int | None, is_correction: bool, decoder: TranscriptDecoder) -> int:
        brief, new, objectives = self._finetuner, self._new, {}
        parts = [(new * _NUM_CORRECTED, _NUM_CORRECTED) if is_correction else (new, _NUM_NEW)]
        parts += [
            (self._earlier, _NUM_EARLIER if self._replay else _NUM_REPLAYED),
            (self._replay, _NUM_REPLAYED),
        ]
        if not self._replay:
            objectives["anchor"] = (
                AnchorObjective(kind="anchor", before=self._base_model),
                _ANCHOR_WEIGHT,
            )
            log.warning(
                "There is no other training data to replay, so the model is held near its old "
                "outputs. --replay names some."
            )
        for_corpus = max(_MIN_UPDATES, math.ceil(_EPOCHS * len(new) / _NUM_NEW))
        total = updates or (_MAX_UPDATES if is_correction else for_corpus)
        stops_early, done = is_correction and not updates, 0
        with ProgressBar("Adapting") as progress:
            steps = brief.train_steps(parts, total, self._seed, objectives)
            while done < total and not (
                stops_early and not brief.evaluate(new, decoder)[0].word_errors
            ):
                progress.update((done := next(steps)) / total)
        return done

    def _still_correct_ids(self, decoder: TranscriptDecoder) -> set[str]:
        """Of the latest earlier lessons."""
        found = self._finetuner.evaluate(self._earlier[:_MAX_RECHECKED], decoder)
        return {one.id for one in found if not one.word_errors}

    def _evaluate(self, decoder: TranscriptDecoder) -> list[ErrorRates]:
        return [
            ErrorRates(self._finetuner.evaluate(own, decoder)) for own in (self._new, self._valid)
        ]
