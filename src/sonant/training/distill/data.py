"""Sorting the teacher's corpora and the user's audio into the student's data.

Each utterance is trained on with its transcript, left for the teacher to label, validated on, or
held out. Audio is matched by its hashes, so a recording is known under any name and in any corpus.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from sonant.audio.sources import AudioSource
from sonant.corpus import holdout
from sonant.corpus.hashing import AudioHasher, AudioHashes
from sonant.corpus.splits import sample_utterances
from sonant.corpus.untranscribed import find_untranscribed, has_transcript
from sonant.corpus.utterance import Problem, Utterance
from sonant.model.file_format import TrainingRecord
from sonant.recognition.leakage import filter_validation
from sonant.training.distill.sources import Sources, with_role
from sonant.utils.console import log
from sonant.utils.errors import SonantError

_MAX_VALIDATION = 1000  # Utterances. The teacher must transcribe them all, to be compared.
_NGRAM_LETTERS = 10  # Short enough that many n-grams survive the teacher's mistakes.
_MIN_SHARED_NGRAMS, _MIN_SHARED_FRACTION = 12, 0.25  # Less is only a word or two in common.
_MATCH_MARGIN_SECONDS = 60.0  # Beside a match lie sentences too short or misheard to match.


@dataclass
class StudentData:
    """The student's utterances, and an account of all the others."""

    transcribed: list[Utterance]
    untranscribed: list[Utterance]
    """The recordings, or stretches of them, that are for the teacher to label."""
    validation: list[Utterance]
    validation_origin: str
    """Where the validation data came from, in a few words."""
    problems: list[Problem]


def sort_data(sources: Sources, record: TrainingRecord) -> StudentData:
    """Sort all the audio. `record` says what the teacher was trained and validated on."""
    hasher, listed, offered = AudioHasher(), sources.listed, sources.offered
    test = hasher(with_role(listed, "test"))
    validation, origin = _choose_validation(sources, record, test, hasher)
    # A validation split is held out even if it is not used, unless the teacher was trained on it.
    valid_splits = hasher(sources.teacher_validation + with_role(listed, "valid"))
    held_out = test | hasher(validation) | valid_splits.without(record.all_trained)
    held_out |= record.validated | record.known_sentences
    validation = _drop_duplicates(validation, hasher)
    if len(validation) > _MAX_VALIDATION:
        validation = sample_utterances(validation, _MAX_VALIDATION)
        origin = f"a sample of {origin}"

    is_held_out = _find_held_out(offered, held_out, record, hasher)
    reason = "it is validation or test data, and so is not trained on."
    problems = [utt.problem(reason, "skipped") for utt in compress(offered, is_held_out)]
    usable = list(compress(offered, ~is_held_out))
    untranscribed, covered = find_untranscribed(usable, held_out, hasher)
    transcribed = _drop_duplicates(list(filter(has_transcript, usable)), hasher)

    if missing := len(record.trained.without(hasher(listed))):
        log.warning(
            f"{missing:,} of the {len(record.trained):,} utterances that the teacher was trained "
            "on were not found. The student learns more if you name their corpus as AUDIO too."
        )
    if not (transcribed or untranscribed):
        raise SonantError(
            "There is nothing for the student to learn from, apart from validation and test data. "
            "Name recordings after the teacher: sonant distill TEACHER AUDIO --out SMALL"
        )
    problems = list(dict.fromkeys(sources.problems + problems + covered))
    return StudentData(transcribed, untranscribed, validation, origin, problems)


def _choose_validation(
    sources: Sources, record: TrainingRecord, test: AudioHashes, hasher: AudioHasher
) -> tuple[list[Utterance], str]:
    """Return speech that a person has transcribed and the teacher has not learned, and its origin.

    It is that of `--valid`, or else the teacher's own, or else what `sonant train` would choose.
    """
    if named := sources.named_validation:
        return filter_validation(record, named, "the data of --valid", hasher), "--valid"
    human = [u for u in sources.listed if has_transcript(u) and not holdout.is_pseudo_labeled(u)]
    hashes = hasher(human)
    is_new = ~hashes.overlaps(record.all_trained)
    if teachers := list(compress(human, is_new & hashes.overlaps(record.validated))):
        return teachers, "the teacher's own validation data"
    unseen = list(compress(human, is_new & ~hashes.overlaps(test)))
    if split := with_role(unseen, "valid"):
        return split, "the corpus's validation split"
    unseen = _drop_duplicates(unseen, hasher)
    if len(unseen) < holdout.MIN_FOR_HOLDOUT:
        raise SonantError(
            "The student needs speech that a person has transcribed to be validated on, and no "
            "validation data of the teacher's was found. Name the teacher's run folder, or its "
            "corpus as AUDIO, or give --valid transcribed speech that it was not trained on."
        )
    held_out = holdout.hold_out(with_unique_ids(unseen))
    return held_out.validation, f"held out by {held_out.grouped_by}"


def _find_held_out(
    offered: Sequence[Utterance], held_out: AudioHashes, record: TrainingRecord, hasher: AudioHasher
) -> NDArray[np.bool_]:
    """Return a mask (N,) that is true where an utterance must be left out whole.

    A recording with held-out speech stays new to the student from start to end, unless another part
    of it is training data. In that case `find_untranscribed` cuts around what is held out.
    """
    hashes = hasher(offered)
    recordings, overlaps = hashes.rows[:, 0], hashes.overlaps(held_out)
    is_transcribed = np.array([has_transcript(utt) for utt in offered], bool)
    is_readable = hashes.overlaps(hashes)  # Audio that cannot be read overlaps nothing.
    trained_on = np.append(recordings[is_transcribed & ~overlaps], record.all_trained.rows[:, 0])
    is_new = is_readable & np.isin(recordings, np.setdiff1d(held_out.rows[:, 0], trained_on))
    return np.where(is_transcribed, overlaps, is_new)


def drop_validation_text(
    labelled: Sequence[Utterance], data: StudentData
) -> tuple[list[Utterance], list[Problem]]:
    """Drop the pieces that say what only the validation data says, and their neighbours.

    Hashes miss a converted copy of a validation recording, and another person's reading of its
    sentences. Either would flatter the student, so they are recognised by their character n-grams.
    """
    if holdout.is_command_corpus([*data.transcribed, *data.validation]):
        return list(labelled), []  # Every command is to be learned.
    new_ngrams = set[str]().union(*map(_letter_ngrams, data.validation))
    for utterance in data.transcribed:
        new_ngrams -= _letter_ngrams(utterance)
    match_times: dict[AudioSource, list[float]] = defaultdict(list)
    for piece in labelled:
        ngrams = _letter_ngrams(piece)
        if len(ngrams & new_ngrams) >= max(_MIN_SHARED_NGRAMS, _MIN_SHARED_FRACTION * len(ngrams)):
            match_times[piece.audio.source].append(piece.audio.offset)
    kept, problems = [], []
    for piece in labelled:
        times = match_times[piece.audio.source]
        if any(abs(time - piece.audio.offset) <= _MATCH_MARGIN_SECONDS for time in times):
            reason = "it is in or near what seems to be a copy or a reading of the validation data."
            problems.append(piece.problem(reason, "skipped"))
        else:
            kept.append(piece)
    return kept, problems


def _letter_ngrams(utterance: Utterance) -> set[str]:
    letters = holdout.sentence_key(utterance)
    return {letters[i : i + _NGRAM_LETTERS] for i in range(len(letters) - _NGRAM_LETTERS + 1)}


def _drop_duplicates(utterances: list[Utterance], hasher: AudioHasher) -> list[Utterance]:
    """Keep one of the utterances that have the same audio: the first, or else one by a person."""
    hashes, kept = hasher(utterances), dict[object, Utterance]()
    is_readable = hashes.overlaps(hashes)
    for utt, row, can_read in zip(utterances, hashes.rows.tolist(), is_readable, strict=True):
        key = tuple(row) if can_read else utt.audio
        if holdout.is_pseudo_labeled(kept.setdefault(key, utt)):
            kept[key] = utt
    return list(kept.values())


def with_unique_ids(utterances: Iterable[Utterance]) -> list[Utterance]:
    """Number the ids that different corpora share, so that one manifest can hold them all."""
    unique: dict[str, Utterance] = {}
    for utt in utterances:
        name, number = utt.id, 1
        while name in unique:
            name, number = f"{utt.id}#{number + 1}", number + 1
        unique[name] = replace(utt, id=name)
    return list(unique.values())
