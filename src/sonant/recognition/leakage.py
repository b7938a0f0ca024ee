"""Preventing data leakage: keeping a model's training data out of what it is scored and tuned on.

Utterances are matched with the model's `TrainingRecord` by hashes of their audio.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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
    """Return the model's record, working it out first if its file is too old to hold one.

    It is empty for a model from elsewhere, such as Hugging Face, whose training data is unknown.
    """
    if model.record is None:
        model.record = rebuild_record(model)
    return model.record


@dataclass(frozen=True)
class TrainingOverlap:
    """A corpus's utterances, sorted by whether a model was trained or validated on them."""

    trained: list[Utterance] = field(default_factory=list)
    known_sentences: list[Utterance] = field(default_factory=list)
    """Held-out readings of its training sentences. They are set apart only if the corpus has
    `trained` utterances too, since a split that is named on its own is meant to be used whole."""
    unseen: list[Utterance] = field(default_factory=list)
    """All the other utterances."""
    validated: list[Utterance] = field(default_factory=list)
    """The utterances in `unseen` that the model was selected or tuned on."""

    @classmethod
    def find(
        cls,
        record: TrainingRecord,
        utterances: Sequence[Utterance],
        hasher: AudioHasher | None = None,
    ) -> "TrainingOverlap":
        """Sort the utterances. Passing the same `hasher` each time avoids reading audio again."""
        if not (record.all_trained or record.validated):
            return cls(unseen=list(utterances))
        overlap, hashes = cls(), (hasher or AudioHasher())(utterances)
        is_trained = hashes.overlaps(record.all_trained)
        is_known = hashes.overlaps(record.known_sentences) & is_trained.any()
        is_validated = hashes.overlaps(record.validated)
        for i, utt in enumerate(utterances):
            if is_trained[i]:
                overlap.trained.append(utt)
            elif is_known[i]:
                overlap.known_sentences.append(utt)
            else:
                overlap.unseen.append(utt)
                if is_validated[i]:
                    overlap.validated.append(utt)
        return overlap


def filter_validation(
    record: TrainingRecord,
    utterances: Sequence[Utterance],
    source: object,
    hasher: AudioHasher | None = None,
) -> list[Utterance]:
    """Drop the training data and pseudo-labels from a validation set, which `source` names."""
    labelled = drop_pseudo_labeled(utterances, source)
    unseen = TrainingOverlap.find(record, labelled, hasher).unseen
    if not unseen:
        raise SonantError(
            f"The model was trained on all of {source}, so a score on it would mislead. "
            "Name other recordings, such as those that it was validated on."
        )
    if num_left_out := len(labelled) - len(unseen):
        rest = f"The other {num_left_out:,} are training data."
        log.info("Using %s utterances of %s. %s", f"{len(unseen):,}", source, rest)
    return unseen


def split_for_tuning(
    model: Model, data: StrPath, reading: Reading, hasher: AudioHasher
) -> tuple[list[Utterance], list[Utterance]]:
    """Return the utterances whose transcripts an LM may learn, and the utterances to tune on."""
    corpus, record = read_corpus(data, None, reading), get_training_record(model)
    log_problems(corpus.problems, "Entries left out")
    usable = [utt for utt in corpus.utterances if split_role(utt.split) != "test"]
    if not usable:
        raise SonantError(f"{data} is a test split, which must not steer tuning. Name another.")
    if not record.all_trained:
        model.record = record = replace(record, trained=hasher(_find_seen_by_lm(model, usable)))
    overlap = TrainingOverlap.find(record, usable, hasher)
    names_split = bool(parse_data_path(data)[1])  # As in `DATA:train`, which is then tuned on.
    training = [] if names_split else [utt for utt in usable if split_role(utt.split) == "train"]
    valid_ids = {utt.id for utt in usable if split_role(utt.split) == "valid"}
    if valid_ids:
        # Training holds out more than the validation split, if that repeats its sentences.
        valid_ids |= {utt.id for utt in overlap.validated}
        validation = [utt for utt in overlap.unseen if utt.id in valid_ids] or usable
    elif len(training) >= MIN_FOR_HOLDOUT and not (overlap.trained or overlap.validated):
        split = hold_out(training)
        validation = split.validation
        log.info("There is no validation split, so some is held out by %s.", split.grouped_by)
    else:
        validation = overlap.validated if overlap.trained and overlap.validated else usable
    validation = filter_validation(record, validation, data, hasher)
    held_out_ids = {utt.id for utt in validation}
    training = [utt for utt in training or overlap.trained if utt.id not in held_out_ids]
    return training + _load_other_training_data(model, training, hasher), validation


def _load_other_training_data(
    model: Model, known: Sequence[Utterance], hasher: AudioHasher
) -> list[Utterance]:
    """Return the model's training utterances beyond `known`, if its recipe says where they are.

    Their transcripts belong in a new LM, and must be taken out of an old one.
    """
    missing = get_training_record(model).trained.without(hasher(known))
    if not (missing and model.path):
        return []
    recipe = model.private_state or find_run_recipe(model.path) or {}
    utterances: list[Utterance] = []
    for source in recipe.get("data", {}).values():
        try:
            reading = reading_from_recipe(source)
            if recipe["validation"].get("split_version", 1) == 1:
                reading = ReadingV1.from_reading(reading)
            corpus = read_corpus(source["path"], "train", reading)
            utterances += compress(corpus.utterances, hasher(corpus.utterances).overlaps(missing))
            missing = missing.without(hasher(utterances))  # Self-training names a corpus again.
        except (SonantError, LookupError, TypeError) as error:
            log.warning("Going on without the run's training transcripts: %s", error)
    return utterances


def _find_seen_by_lm(model: Model, utterances: Sequence[Utterance]) -> list[Utterance]:
    """Guess the training utterances of a version 1 model that has left its run folder.

    Its LM has every n-gram of each training sentence. That is hardly ever so for a new sentence,
    unless the corpus is a set of commands. The guess counts only if it covers half of the corpus.
    """
    if not model.lm or model.lm.transcript_ngrams != "unknown" or is_command_corpus(utterances):
        return []
    head = model.text_head()
    texts = (utt.transcript(head.spelling.transcript) or "" for utt in utterances)
    sentences = [next(head.spelling.lm_sentences([text]), []) for text in texts]
    is_known = covers_sentences(model.lm, load_language(model, head).lm_word_ids, sentences)
    return list(compress(utterances, is_known)) if 2 * is_known.sum() >= len(utterances) else []


def record_tuning(model: Model, validated: AudioHashes, scores: ErrorRates) -> None:
    """Record that the model's search was tuned on the `validated` audio, and what it scored."""
    record = get_training_record(model)
    is_phones = "phones" in model.text_head().units.scored_as
    score = RecordedScore.from_scores("the data that its search was tuned on", scores, is_phones)
    model.record = replace(record, validated=record.validated | validated, scores=(score,))
