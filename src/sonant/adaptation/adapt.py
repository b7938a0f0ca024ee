"""`sonant.adapt`: fine-tuning a finished model on new speech, without catastrophic forgetting.

The new speech, which is a corpus or one corrected recording, is mixed with replayed training data
and earlier adaptations. The result is kept only if the validation WER stays within a tolerance.
"""

import hashlib
import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple, Self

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
from sonant.model.frozen_file import FrozenWeights
from sonant.model.io import find_run_recipe, load_model, save_model
from sonant.model.model import Model
from sonant.model.weights import copy_sharing_weights, count_parameters
from sonant.recognition.decoding import TranscriptDecoder
from sonant.recognition.inference import AudioInput
from sonant.recognition.leakage import TrainingOverlap, filter_validation, get_training_record
from sonant.text.scoring import ErrorRates
from sonant.training.config.loader import Overrides
from sonant.training.config.schema import Recipe
from sonant.training.config.sections import DataSource, TrainingSource, ValidationSettings
from sonant.training.data.datasets import FeatureCache
from sonant.training.data.splits import remove_audio_overlap
from sonant.utils import files
from sonant.utils.console import ProgressBar, console_logging, format_first_few, log
from sonant.utils.errors import SonantError
from sonant.utils.files import StrPath, StrPaths
from sonant.utils.parallel import adaptive_threads
from sonant.utils.plugins import load_plugins
from sonant.utils.seeds import derive_rng
from sonant.utils.settings import RawConfig, Settings

DEFAULT_TOLERANCE = 1.0  # In points of WER.
NO_VALIDATION_MESSAGE = (
    "There is no validation data, so nothing could show whether this harms the model. Name the "
    "model's run folder, or give --valid some transcribed recordings that it was not trained on. "
    "--tolerance inf accepts the result unchecked."
)

_DEFAULT_TASK: RawConfig = {
    "optimizer": {"kind": "adam", "lr": 3e-4},
    "clip_norm": 2,
    "augment": {"speed": {"probability": 0.5}},
}
_NEW_TOKEN_OVERRIDES = {"groups": [{"match": ["heads"], "optimizer": {"lr": 1e-2}}]}
_MAX_CORRECTION_UPDATES = 40
_CORPUS_EPOCHS, _MIN_CORPUS_UPDATES = 5, 20
_EXTENDED_CORPUS_UPDATES = 60  # A small corpus goes on to this, unless its errors are mended.
# The utterances of each sort in a batch: copies of a correction or else utterances of a new
# corpus, those of earlier adaptations, and replayed training data.
_NUM_CORRECTED, _NUM_NEW, _NUM_EARLIER, _NUM_REPLAYED = 2, 8, 2, 8
_KFAC_BATCHES, _KFAC_BATCH_SIZE = 3, 24  # The replayed data that the curvature is measured on.
_ANCHOR_WEIGHT = 10.0
_MAX_RECHECKED = 30  # The latest utterances of earlier adaptations that are checked for forgetting.
_MAX_LOAD_SECONDS = 600.0  # The audio that is loaded of each sort of old data.
_LARGE_MODEL_PARAMS = 20e6  # A larger model loads a fifth as much.
_HOLDOUT_FRACTION = 0.1  # Of the data to replay, if there is nothing else to validate on.


@dataclass(frozen=True)
class Adaptation:
    """The result of `adapt`. Error rates are in percent."""

    model: Path | None
    """Where the new model was written, or `None` if it was refused."""
    reason: str | None
    """Why the new model was refused, if it was."""
    updates: int
    wer_before: float
    """The WER on the new speech before adapting. `wer_after` is the same afterwards."""
    wer_after: float
    valid_wer_before: float | None
    """The WER on the validation data, or `None` if there was none. So is `valid_wer_after`."""
    valid_wer_after: float | None
    heard_before: str
    """The hypothesis for the first new utterance before adapting. `heard_after` is that after."""
    heard_after: str
    new_words: tuple[str, ...]
    """The words that were added to the LM or the lexicon."""
    replayed: int
    """The number of old utterances that were available for replay."""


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
    self_contained: bool = True,
) -> Adaptation:
    """Fine-tune `model` on the corpus `data`, or on `audio` and its `text`, and write it to `out`.

    Nothing is written if the validation WER rises by more than `tolerance` points, or if there is
    nothing to validate on and `tolerance` is not infinite. `replay` and `valid` name data to use
    in place of the data that the model was trained and validated on. Unless the new model is to be
    `self_contained`, large frozen weights are stored once for all the models in its folder.
    """
    if (data is None) == (audio is None) or (audio is None) != (text is None):
        raise SonantError("Give either a corpus, or --audio with --text.")
    if not tolerance >= 0 or (updates is not None and updates < 1):
        raise SonantError("--tolerance must be at least 0, and --updates at least 1.")
    path, reading = Path(out).expanduser(), reading or Reading()
    named = [option for option, value in {"replay": replay, "valid": valid}.items() if value]
    with console_logging(quiet), files.file_lock(path), closing(FeatureCache()) as cache:
        files.require_new_path(path)
        load_plugins(plugins)
        base_model = load_model(model)
        record = get_training_record(base_model)
        state = AdaptationState.from_model(base_model).with_data(replay, valid, reading)

        # Read the new speech and the old data.
        transcript = base_model.text_head().spelling.transcript
        source = None  # Audio in memory cannot be found again, and so is never replayed.
        if data is not None:
            source = AdaptationData(data=_to_data_source(data, reading))
            new = source.read_utterances(transcript, reading.allow_commands)
        else:
            new = [_correction_utterance(_to_audio_span(audio, sample_rate), text, transcript)]
            if isinstance(audio, str | os.PathLike):
                audio_path = os.path.abspath(os.path.expanduser(audio))
                source = AdaptationData(audio=audio_path, text=text, digest=_sha256(audio_path))
        earlier = state.read_earlier(transcript, reading.allow_commands)
        old, held_out = state.read_replay_and_valid(record, reading.allow_commands, named)
        hasher = AudioHasher()
        splits = _Splits(new, earlier, old, held_out).without_leakage(hasher)
        if held_out and not splits.valid and math.isfinite(tolerance):
            raise SonantError(
                "All the validation data is also in the data to adapt on, so nothing could show "
                "whether adapting harms the model. Give --valid other recordings."
            )

        # Fine-tune a copy of the model.
        new_model = extend_vocabulary(copy_sharing_weights(base_model), splits.new)
        has_new_tokens = new_model.inventories != base_model.inventories
        task = _DEFAULT_TASK | _NEW_TOKEN_OVERRIDES if has_new_tokens else _DEFAULT_TASK
        finetuner = Finetuner(new_model, task, overrides, cache)
        job = _AdaptationJob(base_model, finetuner, splits, seed)
        job.check_data(named, needs_validation=math.isfinite(tolerance))
        is_correction = data is None
        allow_kfac = is_correction and not (has_new_tokens or overrides or updates)
        result, scores = job.run(updates, is_correction, allow_kfac)
        if reason := _rejection_reason(result, state.first_wer, tolerance):
            return replace(result, reason=reason)

        # Save it, with a record of what it has been trained and validated on.
        new_model.private_state = state.after_adapting(source, result.valid_wer_before).dump()
        record = record.with_trained(hasher([*splits.new, *(ex.utterance for ex in job.replay)]))
        validated = record.validated | hasher(splits.valid)
        new_model.record = replace(record, validated=validated, scores=scores)
        frozen = None if self_contained else _store_frozen(finetuner, path.parent)
        save_model(new_model, path, is_retuned=True, frozen=frozen)
        if is_correction and result.wer_after:
            log.warning("It still gets this recording wrong. Check the text, or raise --updates.")
        return replace(result, model=path)


def _store_frozen(finetuner: Finetuner, folder: Path) -> FrozenWeights | None:
    """Return the frozen weights if they are large, after writing them unless `folder` has them."""
    frozen = FrozenWeights.from_model(finetuner.model, finetuner.frozen_names)
    if frozen and not frozen.is_stored_in(frozen.path_in(folder)):
        frozen.write(folder)
    return frozen


def _to_audio_span(audio: AudioInput | None, sample_rate: int | None) -> AudioSpan:
    """Wrap a path, a file's bytes or an array. An array is scaled down if it would clip."""
    if isinstance(audio, str | os.PathLike | bytes):
        return AudioSpan.of(audio if isinstance(audio, bytes) else Path(audio).expanduser())
    blocks = list(read_array_blocks(audio, sample_rate))
    samples = np.concatenate([block.samples for block in blocks])
    peak = max(np.abs(samples).max(initial=0), 1)
    return AudioSpan.of(Audio(samples / peak, blocks[0].sample_rate).encode())


def _correction_utterance(audio: AudioSpan, text: str | None, transcript: str) -> Utterance:
    """Make an utterance that has `text` as the transcript which the model's head learns."""
    labels = {} if transcript == "text" else {transcript: text or ""}
    return Utterance(Path(str(audio)).stem, audio, text or "", labels=labels)


def _rejection_reason(result: Adaptation, first_wer: float | None, tolerance: float) -> str | None:
    """Say why the adapted model is refused, if it is.

    The rise in WER is also measured from the first model, so that small rises cannot add up.
    """
    before, after = result.valid_wer_before, result.valid_wer_after
    if before is None or after is None:
        return None
    baseline = before if first_wer is None else min(before, first_wer)
    if after <= baseline + tolerance or after <= before:
        return None
    original = f" ({baseline:.1f}% before any adaptation)" if baseline < before else ""
    return (
        f"The validation WER would go from {before:.1f}%{original} to {after:.1f}%, a rise of more "
        f"than {tolerance:g}. Check that the text is what was said, or raise --tolerance."
    )


class _Splits(NamedTuple):
    """The utterances that take part in one adaptation."""

    new: list[Utterance]
    earlier: list[Utterance]
    """Those of earlier adaptations, the latest first."""
    replay: list[Utterance]
    """The model's original training data."""
    valid: list[Utterance]

    def without_leakage(self, hasher: AudioHasher) -> "_Splits":
        """Remove utterances so that no audio is both trained and validated on."""
        name = "the data to adapt on"
        valid, kept = remove_audio_overlap(
            self.valid, {name: self.new}, [name], AudioHashes(), hasher, "the validation data"
        )
        earlier = compress(self.earlier, ~hasher(self.earlier).overlaps(hasher(valid)))
        replay = compress(self.replay, ~hasher(self.replay).overlaps(hasher(valid)))
        return _Splits(kept[name], list(earlier), list(replay), valid)


class _AdaptationJob:
    """Loads the examples for one adaptation, fine-tunes the model, and scores it."""

    def __init__(self, base_model: Model, finetuner: Finetuner, splits: _Splits, seed: int) -> None:
        self._base_model, self._finetuner, self._seed = base_model, finetuner, seed
        self._new, problems = finetuner.load_examples(splits.new, for_training=True)
        if not self._new:
            raise SonantError(f"There is nothing to learn from:{format_problems(problems)}")
        log_problems(problems, "Utterances left out")
        is_large = count_parameters(base_model) > _LARGE_MODEL_PARAMS
        max_seconds = _MAX_LOAD_SECONDS / 5 if is_large else _MAX_LOAD_SECONDS
        new_audio = {utterance.audio for utterance in splits.new}

        def load(utterances: Sequence[Utterance], name: str, for_training: bool) -> list[Example]:
            if for_training:  # A new transcript replaces any older one of the same audio.
                utterances = [utt for utt in utterances if utt.audio not in new_audio]
            examples, problems = finetuner.load_examples(utterances, for_training, max_seconds)
            log_problems(problems, f"Utterances of {name} that are left out")
            return examples

        latest = {utterance.audio: utterance for utterance in reversed(splits.earlier)}
        self._earlier = load(list(reversed(latest.values())), "earlier adaptations", True)
        order = derive_rng(seed, len(splits.earlier)).permutation(len(splits.replay))
        if len(splits.new) == 1:
            order = order[: _NUM_REPLAYED * _MIN_CORPUS_UPDATES]
        self.replay = load([splits.replay[index] for index in order], "the training data", True)
        self._valid = load(sample_utterances(splits.valid, None), "the validation data", False)

    def check_data(self, named: Sequence[str], needs_validation: bool) -> None:
        """Refuse a `named` option with no usable data, and a lack of needed validation data."""
        for option in named:
            if not (self._valid if option == "valid" else self.replay):
                raise SonantError(f"Nothing in --{option} can be used. Check its transcripts.")
        if needs_validation and not self._valid:
            raise SonantError(NO_VALIDATION_MESSAGE)

    def run(
        self, updates: int | None, is_correction: bool, allow_kfac: bool
    ) -> tuple[Adaptation, tuple[RecordedScore, ...]]:
        """Adapt the model. Return the result, and any validation score for the model's record."""
        model, head = self._finetuner.model, self._finetuner.head
        decoder = TranscriptDecoder.from_options(model, head)
        new_before, valid_before = self._evaluate(decoder)
        correct_ids = self._correct_earlier_ids(decoder)
        new_words = add_words(model, [example.utterance for example in self._new])
        decoder = TranscriptDecoder.from_options(model, head)  # This one has the new words.
        if allow_kfac and self.replay and supports_kfac(model):
            updates = self._correct_with_kfac(decoder, correct_ids)
        else:
            wrong = sum(bool(score.word_errors) for score in new_before.comparisons)
            updates = self._train(updates, is_correction, decoder, wrong)
        new_after, valid_after = self._evaluate(decoder)
        if forgotten := sorted(correct_ids - self._correct_earlier_ids(decoder)):
            log.warning("It has forgotten these earlier examples: %s", format_first_few(forgotten))
        result = Adaptation(
            model=None,
            reason=None,
            updates=updates,
            wer_before=round(new_before.wer, 2),
            wer_after=round(new_after.wer, 2),
            valid_wer_before=round(valid_before.wer, 2) if self._valid else None,
            valid_wer_after=round(valid_after.wer, 2) if self._valid else None,
            heard_before=new_before.comparisons[0].hypothesis,
            heard_after=new_after.comparisons[0].hypothesis,
            new_words=tuple(new_words),
            replayed=len(self.replay) + len(self._earlier),
        )
        if not self._valid:
            return result, ()
        name = "its validation data, after adapting"
        is_phones = "phones" in head.units.scored_as
        return result, (RecordedScore.from_scores(name, valid_after, is_phones),)

    def _correct_with_kfac(self, decoder: TranscriptDecoder, correct_ids: set[str]) -> int:
        """Take K-FAC steps until the correction and `correct_ids` are right. Return how many."""
        rule = KfacUpdate(kind="kfac")
        steps = partial(self._finetuner.train_steps, seed=self._seed, rule=rule, changes=KFAC_TASK)
        old_data = [(self._earlier, _NUM_EARLIER), (self.replay, _KFAC_BATCH_SIZE)]
        with rule.estimate_curvature(self._finetuner.model):
            list(steps(old_data, _KFAC_BATCHES))
        earlier = [example for example in self._earlier if example.utterance.id in correct_ids]
        for done in range(_MAX_CORRECTION_UPDATES):
            wrong = self._with_errors(self._new, decoder) or self._with_errors(earlier, decoder)
            if not wrong:
                return done
            list(steps([(wrong, len(wrong))], 1))
        return _MAX_CORRECTION_UPDATES

    def _train(
        self,
        updates: int | None,
        is_correction: bool,
        decoder: TranscriptDecoder,
        wrong_before: int,
    ) -> int:
        """Train on a mix of new and old data, and return the number of updates taken.

        Unless `updates` is given, a correction stops as soon as it is recognised correctly, and a
        small corpus gets further updates until nine in ten of its wrong utterances are right.
        """
        if is_correction:
            pools, total = [(self._new * _NUM_CORRECTED, _NUM_CORRECTED)], _MAX_CORRECTION_UPDATES
            checks, tolerated = range(total), 0
        else:
            pools = [(self._new, _NUM_NEW)]
            least = max(_MIN_CORPUS_UPDATES, math.ceil(_CORPUS_EPOCHS * len(self._new) / _NUM_NEW))
            total = max(least, _EXTENDED_CORPUS_UPDATES)
            checks, tolerated = range(least, total, _MIN_CORPUS_UPDATES), wrong_before // 10
        total = updates or total
        pools.append((self._earlier, _NUM_EARLIER if self.replay else _NUM_REPLAYED))
        pools.append((self.replay, _NUM_REPLAYED))
        objectives = {}
        if not self.replay:
            anchor = AnchorObjective(kind="anchor", base_model=self._base_model)
            objectives["anchor"] = anchor, _ANCHOR_WEIGHT
            log.warning(
                "There is no other training data to replay, so the model is held near its old "
                "outputs. --replay names some."
            )
        with ProgressBar("Adapting") as progress:
            steps = self._finetuner.train_steps(pools, total, self._seed, objectives)
            for done in range(total):
                is_checked = done in checks and not updates
                if is_checked and len(self._with_errors(self._new, decoder)) <= tolerated:
                    return done
                progress.update(next(steps) / total)
        return total

    def _with_errors(self, examples: list[Example], decoder: TranscriptDecoder) -> list[Example]:
        scores = self._finetuner.evaluate(examples, decoder)
        return [ex for ex, score in zip(examples, scores, strict=True) if score.word_errors]

    def _correct_earlier_ids(self, decoder: TranscriptDecoder) -> set[str]:
        """Return which of the latest earlier adaptations' utterances are recognised correctly."""
        scores = self._finetuner.evaluate(self._earlier[:_MAX_RECHECKED], decoder)
        return {score.id for score in scores if not score.word_errors}

    def _evaluate(self, decoder: TranscriptDecoder) -> list[ErrorRates]:
        """Return the error rates on the new speech, and on the validation data."""
        sets = self._new, self._valid
        return [ErrorRates(self._finetuner.evaluate(examples, decoder)) for examples in sets]


class AdaptationData(Settings):
    """Where one adaptation's speech can be found again: a corpus, or a recording and its text."""

    data: DataSource | None = None
    """The corpus, if it was one."""
    audio: str | None = None
    """The absolute path of the corrected recording, if it was one."""
    text: str | None = None
    """The recording's correct transcript."""
    digest: str | None = None
    """The recording's SHA-256, since its file name may be used again for other speech."""

    def read_utterances(self, transcript: str, allow_commands: bool) -> list[Utterance]:
        """Read the speech. `transcript` names the transcript that the model's head learns."""
        if not self.data:
            if _sha256(self.audio or "") != self.digest:
                raise SonantError(f"{self.audio} is gone, or is no longer the same recording.")
            return [_correction_utterance(AudioSpan.of(self.audio or ""), self.text, transcript)]
        corpus = _read_source(self.data, "train", allow_commands)
        log_problems(corpus.problems, "Entries left out")
        if corpus.has_test_data:
            log.warning("%s is a test split. Scores on it will mean nothing.", corpus.source)
        return corpus.utterances


class AdaptationState(Settings):
    """Where a model's old data is: what to replay, what to validate on, and earlier adaptations.

    These paths are private, so they are kept in the run folder or beside an adapted model. The
    model's own record says which of the utterances there it was trained on.
    """

    data: dict[str, TrainingSource] = Field(default_factory=dict)
    """The training data, as in the recipe that trained the model."""
    validation: ValidationSettings = ValidationSettings()
    """The validation sets, as in that recipe."""
    replay: DataSource | None = None
    """The data that `--replay` named in place of the training data."""
    valid: DataSource | None = None
    """The data that `--valid` named in place of the validation sets."""
    lessons: tuple[AdaptationData, ...] = ()
    """The speech of each earlier adaptation, oldest first."""
    first_wer: float | None = None
    """The WER on the current validation data, before the first adaptation."""

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return an adapted model's own state, or else make one from the run folder it is in."""
        if model.private_state is not None:
            return cls.parse(model.private_state, (str(model.path),))
        document = find_run_recipe(model.path) if model.path else None
        if not document:
            return cls()
        recipe, head = Recipe.parse(document, ("recipe.yaml",)), model.settings.main_head
        data = {key: src for key, src in recipe.data.items() if head in recipe.trained_heads(key)}
        sets = {tag: src for tag, src in recipe.validation.sets.items() if not src.report_only}
        validation = ValidationSettings(sets=sets, split_version=recipe.validation.split_version)
        return cls(data=data, validation=validation)

    @property
    def has_data(self) -> bool:
        """Whether it names any data to replay or to validate on."""
        return bool(self.data or self.validation.sets or self.replay or self.valid)

    def with_data(self, replay: StrPath | None, valid: StrPath | None, reading: Reading) -> Self:
        """Return a copy that uses the data of `--replay` and `--valid`, where those are given."""
        unfiltered = replace(reading, where=())  # `--where` applies only to the new speech.
        changes: RawConfig = {}
        if replay:
            changes["replay"] = _to_data_source(replay, unfiltered)
        if valid:
            changes["valid"] = _to_data_source(valid, unfiltered)
        if valid or (replay and not (self.data or self.valid)):  # The validation set has changed.
            changes["first_wer"] = None
        return self.model_copy(update=changes)

    def after_adapting(self, source: AdaptationData | None, wer_before: float | None) -> Self:
        """Return a copy that records one more adaptation."""
        lessons = (*self.lessons, source) if source else self.lessons
        first_wer = wer_before if self.first_wer is None else self.first_wer
        return self.model_copy(update={"lessons": lessons, "first_wer": first_wer})

    def read_replay_and_valid(
        self, record: TrainingRecord, allow_commands: bool, named: Collection[str]
    ) -> tuple[list[Utterance], list[Utterance]]:
        """Read the utterances to replay, and those to validate on.

        Missing data gets a warning, unless its option, "replay" or "valid", has just been `named`.
        """
        replay, valid = list[Utterance](), list[Utterance]()
        if not (self.replay and self.valid):
            for source in (*self.data.values(), *self.validation.sets.values()):
                with _skip_if_missing("run's data"):
                    reading = source.reading_options(allow_commands)
                    if self.validation.split_version == 1:
                        reading = ReadingV1.from_reading(reading)
                    overlap = _training_overlap(record, source.path, reading)
                    replay += overlap.trained
                    valid += overlap.validated
        if self.replay:
            with _skip_if_missing("data to replay", "replay" in named):
                replay = _read_source(self.replay, "train", allow_commands).utterances
                if not (valid or self.valid):
                    reading = self.replay.reading_options(allow_commands)
                    valid = _training_overlap(record, self.replay.path, reading).validated
        if self.valid:
            with _skip_if_missing("validation data", "valid" in named):
                corpus = _read_source(self.valid, "valid", allow_commands)
                if corpus.has_test_data:
                    cause = "is a test split, which must not be used for validation"
                    raise SonantError(f"{corpus.source} {cause}. Give --valid other data.")
                valid = filter_validation(record, corpus.utterances, corpus.source)
        elif not valid and len(replay) >= MIN_FOR_HOLDOUT:
            trained = {utterance.id for utterance in TrainingOverlap.find(record, replay).trained}
            valid = hold_out(replay, _HOLDOUT_FRACTION, barred=trained).validation
        return replay, valid

    def read_earlier(self, transcript: str, allow_commands: bool) -> list[Utterance]:
        """Read the utterances of earlier adaptations, the latest first."""
        utterances = []
        for source in reversed(self.lessons):
            with _skip_if_missing("data of an earlier adaptation"):
                utterances += source.read_utterances(transcript, allow_commands)
        return utterances


def _to_data_source(data: StrPath, reading: Reading) -> DataSource:
    options = {key: value for key, value in asdict(reading).items() if key != "allow_commands"}
    return DataSource.parse({"path": files.absolute_data_path(data), **options})


def _read_source(source: DataSource, role: SplitRole, allow_commands: bool) -> Corpus:
    return read_corpus(source.path, role, source.reading_options(allow_commands))


def _sha256(path: str) -> str | None:
    """Return a file's digest, or `None` if it cannot be read."""
    with suppress(OSError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _training_overlap(record: TrainingRecord, source: str, reading: Reading) -> TrainingOverlap:
    """Find what the model was trained and validated on, in any of the corpus's splits.

    Validation may have used a different split from the one that `source` names.
    """
    path, split = files.parse_data_path(source)
    all_splits = path if split_role(split or "train") else source
    corpus = read_corpus(all_splits, None, replace(reading, where=()))
    return TrainingOverlap.find(record, corpus.utterances)


@contextmanager
def _skip_if_missing(name: str, must_exist: bool = False) -> Iterator[None]:
    """Turn a failure to read some old data into a warning, unless it `must_exist`."""
    try:
        yield
    except SonantError as error:
        if must_exist:
            raise
        log.warning("Going on without the %s: %s", name, error)
