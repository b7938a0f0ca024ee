"""Keeping a model's training data out of what it is scored and tuned on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.hashing import AudioHasher, AudioHashes
from sonant.corpus.holdout import MIN_FOR_HOLDOUT, drop_pseudo_labeled, hold_out, is_command_corpus
from sonant.corpus.options import Reading, reading_from_recipe
from sonant.corpus.reader import read_corpus
from sonant.corpus.splits import split_role
from sonant.corpus.utterance import Utterance, log_problems
from sonant.lm.leakage import covers_sentences
from sonant.model.file_format import RecordedScore, TrainingRecord
from sonant.model.io import find_run_recipe
from sonant.model.model import Model
from sonant.recognition.decoding import load_language
from sonant.recognition.record_v1 import rebuild_record
from sonant.text.scoring import ErrorRates
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.files import StrPath, parse_data_path


def get_training_record(model: Model) -> TrainingRecord:
    """It is empty for a model from elsewhere, whose training data nobody here can know."""
    if model.record is None:
        model.record = rebuild_record(model)
    return model.record


@dataclass(frozen=True)
class TrainingOverlap:
    """A corpus, sorted by what a model has had to do with each utterance."""

    trained: list[Utterance]
    known_sentences: list[Utterance]
    """Held-out readings of its training sentences. They are told apart only beside `trained`,
    since a split that is named alone is meant whole."""
    unseen: list[Utterance]
    validated: list[Utterance]
    """Those of `new` that it was selected or tuned on."""

    @classmethod
    def find(
        cls,
        record: TrainingRecord,
        utterances: Sequence[Utterance],
        hasher: AudioHasher | None = None,
    ) -> "TrainingOverlap":
        """A `hasher` that is passed from call to call reads each recording only once."""
        is_empty = not (record.all_trained or record.validated)
        hashes = AudioHashes() if is_empty else (hasher or AudioHasher())(utterances)
        found = cls([], [], [*utterances] if is_empty else [], [])
        is_trained = hashes.overlaps(record.all_trained)
        is_known = hashes.overlaps(record.known_sentences) & is_trained.any()
        for at, is_validated in enumerate(hashes.overlaps(record.validated)):
            if is_trained[at] or is_known[at]:
                (found.trained if is_trained[at] else found.known_sentences).append(utterances[at])
            else:
                found.unseen.append(utterances[at])
                found.validated.extend([utterances[at]] if is_validated else [])
        return found


def filter_validation(
    record: TrainingRecord,
    utterances: Sequence[Utterance],
    source: object,
    hasher: AudioHasher | None = None,
) -> list[Utterance]:
    """Without what the model was trained on, and without transcripts that a model wrote."""
    labelled = drop_pseudo_labeled(utterances, source)
    if not (new := TrainingOverlap.find(record, labelled, hasher).unseen):
        raise SonantError(
            f"The model was trained on all of {source}, so a score on it would mislead. "
            "Name other recordings, such as those that it was validated on."
        )
    if left_out := len(labelled) - len(new):
        log.info(
            "Using %s utterances of %s. The other %s are training data.",
            *(f"{len(new):,}", source, f"{left_out:,}"),
        )
    return new


def split_for_tuning(
    model: Model, data: StrPath, reading: Reading, hasher: AudioHasher
) -> tuple[list[Utterance], list[Utterance]]:
    """The utterances of `data` whose transcripts an LM may learn, and those to tune on."""
    corpus, record = read_corpus(data, None, reading), get_training_record(model)
    log_problems(corpus.problems, "Entries left out")
    if not (usable := [item for item in corpus.utterances if split_role(item.split) != "test"]):
        raise SonantError(f"{data} is a test split, which must not steer tuning. Name another.")
    if not record.all_trained:
        model.record = record = replace(record, trained=hasher(_find_seen_by_lm(model, usable)))
    found, is_named = TrainingOverlap.find(record, usable, hasher), bool(parse_data_path(data)[1])
    training = [] if is_named else [item for item in usable if split_role(item.split) == "train"]
    spare = {item.id for item in usable if split_role(item.split) == "valid"}
    if spare:  # Training holds out more if those repeat its sentences.
        wanted = spare | {item.id for item in found.validated}
        validation = [item for item in found.unseen if item.id in wanted] or usable
    elif len(training) >= MIN_FOR_HOLDOUT and not (found.trained or found.validated):
        validation = (split := hold_out(training)).validation
        log.info("There is no validation split, so some is held out by %s.", split.grouped_by)
    else:
        validation = found.validated if found.trained and found.validated else usable
    validation = filter_validation(record, validation, data, hasher)
    held = {utterance.id for utterance in validation}
    training = [item for item in training or found.trained if item.id not in held]
    return training + _load_other_training_data(model, training, hasher), validation


def _load_other_training_data(
    model: Model, known: Sequence[Utterance], hasher: AudioHasher
) -> list[Utterance]:
    """What else the model was trained on, if it lies in a run folder that says where that is.
    Its transcripts belong in a new LM, and must be taken out of an old one."""
    missing = get_training_record(model).trained.without(hasher(known))
    if not (
        missing and model.path and (recipe := model.private_state or find_run_recipe(model.path))
    ):
        return []
    found: list[Utterance] = []
    for source in recipe.get("data", {}).values():
        try:
            reading = reading_from_recipe(source)
            if recipe["validation"].get("split_version", 1) == 1:
                reading = ReadingV1.from_reading(reading)
            corpus = read_corpus(source["path"], "train", reading)
            found += compress(corpus.utterances, hasher(corpus.utterances).overlaps(missing))
        except (SonantError, LookupError, TypeError) as error:
            log.warning("Going on without the run's training transcripts: %s", error)
    return found


def _find_seen_by_lm(model: Model, utterances: Sequence[Utterance]) -> list[Utterance]:
    """The training utterances of a model of format version 1 that has left its run folder.

    Its LM has every n-gram of its training sentences, which new speech hardly ever has, unless it
    is a set of commands.
    """
    if not model.lm or model.lm.transcript_ngrams != "unknown" or is_command_corpus(utterances):
        return []
    head = model.text_head()
    texts = (utterance.transcript(head.spelling.transcript) or "" for utterance in utterances)
    sentences = [next(head.spelling.lm_sentences([text]), []) for text in texts]
    is_known = covers_sentences(model.lm, load_language(model, head).lm_word_ids, sentences)
    if 2 * is_known.sum() < len(utterances):
        return []
    return list(compress(utterances, is_known))


def record_tuning(model: Model, validated: AudioHashes, scores: ErrorRates) -> None:
    """Bring the record up to date with a new search, which was tuned on the `validated` audio."""
    record, is_phones = (
        get_training_record(model),
        "phones" in model.text_head().tokenizer.scored_as,
    )
    model.record = replace(
        record,
        validated=record.validated | validated,
        scores=(
            RecordedScore.from_scores("the data that its search was tuned on", scores, is_phones),
        ),
    )
