"""Holding out a validation set from the training data, when the user gives none.

The validation set should be as new to the model as the speech that it will be used on, so whole
speakers or recordings are held out where the corpus can spare them. `ValidationNovelty` says what
is new in a validation set, and so what kind of speech its score predicts.

The run's seed plays no part, so all runs on one corpus validate on the same utterances. A change to
what is chosen here needs a new `SPLIT_VERSION`, or runs that have begun could not resume.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from sonant.audio.sources import TextSource
from sonant.corpus.labels import folder_names, label_values, recording_paths, speaker_key
from sonant.corpus.utterance import Utterance
from sonant.text.characters import split_words
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.seeds import derive_seed

SPLIT_VERSION = 3
"""Version 3 holds out what version 2 does, but does not load utterances with no transcript."""
MIN_FOR_HOLDOUT = 20
"""The fewest utterances from which a validation set is held out."""
_TARGET_COUNT, _MAX_HELD_OUT = 50, 500  # Utterances.
_MIN_SHARE, _MAX_SHARE = 0.05, 0.1  # Of the corpus. The target count is kept between these.
_MIN_GROUPS = 4  # With fewer speakers or recordings than this, none is held out whole.
_MIN_COMMAND_GROUPS = 10  # The same for commands, which a few people record for their own use.
_MAX_GROUP_SHARE = 0.3  # Of the corpus's text, for whole groups that far exceed the target.
_SIZE_TOLERANCE = 1.25  # A group up to this many times the smallest counts as equally small.
_MAX_STRETCHES = 4  # Per recording.
_MAX_REPEAT_SHARE = 0.1  # Of the characters. "Yes" and greetings recur in any speech.
_MIN_SENTENCES = 10  # With fewer distinct sentences, none is held out.
_MIN_NEW_SHARE = 0.8  # Speakers or recordings count as new if this share of the utterances' are.
_NOT_SPOKEN = re.compile(r"\[[^\]]*\]|<[^>]*>|[\W_]")

_Groups = list[list[Utterance]]


@dataclass(frozen=True)
class HoldoutSplit:
    """A corpus, divided into a training set and a validation set."""

    training: list[Utterance]
    validation: list[Utterance]
    grouped_by: str
    """What was kept whole: a label such as `speaker`, or `stretch`, `sentence` or `utterance`."""


def is_pseudo_labeled(utterance: Utterance) -> bool:
    """Return whether a model wrote the transcript, as `sonant data label` does."""
    return bool(utterance.labels.get("labelled_by"))


def drop_pseudo_labeled(utterances: Sequence[Utterance], name: object) -> list[Utterance]:
    """Drop pseudo-labelled utterances, which must not be scored on. `name` is their corpus's."""
    kept = [utterance for utterance in utterances if not is_pseudo_labeled(utterance)]
    if not kept:
        raise SonantError(
            f"A model wrote the transcripts of {name}, so they cannot show what is right. "
            "Validate on recordings that a person has transcribed."
        )
    if count := len(utterances) - len(kept):
        log.warning("%d utterances of %s are left out, as a model labelled them.", count, name)
    return kept


def sentence_key(utterance: Utterance) -> str:
    """Return a key that is equal for transcripts that differ only in case, tags or punctuation."""
    return _NOT_SPOKEN.sub("", unicodedata.normalize("NFC", utterance.text or "").casefold())


def is_command_corpus(utterances: Sequence[Utterance]) -> bool:
    """Return whether a corpus only repeats a few short phrases, or a few words such as digits.

    Such a corpus has at most 20 distinct words, or at most 60 short phrases that are said at least
    three times each on average. Its model is meant for those, and must be trained on every one.
    """
    texts: dict[str, str] = {}
    for utterance in utterances:
        texts.setdefault(sentence_key(utterance), utterance.text or "")
        if len(texts) > 20_000:
            return False
    sentences = [split_words(text.casefold()) for key, text in texts.items() if key]
    words = Counter(_NOT_SPOKEN.sub("", word) or word for tokens in sentences for word in tokens)
    if len(words) <= 20:
        return len(utterances) >= len(words) > 0
    is_short = len(sentences) <= 60 and len(words) <= 100 and words.total() <= 6 * len(sentences)
    return is_short and len(utterances) >= 3 * len(sentences)


def repeats_sentences(validation: Sequence[Utterance], known: Collection[str]) -> bool:
    """Return whether more of the validation text is `known` sentences than chance would explain.

    That happens when several people read the same prompts. `known` holds `sentence_key`s.
    """
    sentences = [sentence_key(utterance) for utterance in validation]
    repeated = sum(len(sentence) for sentence in sentences if sentence in known)
    return repeated > _MAX_REPEAT_SHARE * sum(map(len, sentences))


def hold_out(
    utterances: Sequence[Utterance],
    share: float | None = None,
    label: str | None = None,
    barred: Collection[str] = (),
) -> HoldoutSplit:
    """Hold out whole groups of `label`, or else the largest kind of group the corpus can spare.

    Utterances whose ids are `barred` stay in training, as do those with no human transcript.
    """
    eligible = [utt for utt in utterances if not is_pseudo_labeled(utt)]
    eligible = [utt for utt in eligible if utt.text] or eligible
    target = _target_count(len(eligible), share)
    held_out, unit = _choose_held_out(eligible, target, label) if eligible else ([], "utterance")
    if any(utt.id in barred for utt in held_out):
        held_out = [utt for utt in eligible if utt.id not in barred]
        if len(held_out) > 2 * target:
            held_out, unit = _choose_held_out(held_out, target, label)
    valid_ids = {utt.id for utt in held_out}
    training = [utt for utt in utterances if utt.id not in valid_ids]
    return HoldoutSplit(training, [utt for utt in utterances if utt.id in valid_ids], unit)


def hold_out_sentences(
    utterances: Sequence[Utterance], share: float | None = None, barred: Collection[str] = ()
) -> set[str]:
    """Choose sentences to hold out in all their readings, and return their `sentence_key`s."""
    groups = _group_by(utterances, map(sentence_key, utterances))
    groups = [group for group in groups if sentence_key(group[0])]
    if len(groups) < _MIN_SENTENCES:
        return set()
    readings = sum(map(len, groups))
    target = min(_target_count(len(groups), share) * readings / len(groups), _MAX_HELD_OUT)
    letters = Counter(letter for group in groups for letter in set(group[0].text or ""))
    eligible = [
        group
        for group in groups
        if all(letters[letter] > 1 for letter in group[0].text or "")  # Training needs each one.
        and not any(is_pseudo_labeled(utt) or utt.id in barred for utt in group)
    ]
    return {sentence_key(utt) for utt in _sample_groups(eligible, target)} if eligible else set()


def _target_count(count: int, share: float | None) -> float:
    """Return how many to hold out. A small corpus gives a larger share, or its score is noise."""
    share = share or min(max(_TARGET_COUNT / max(count, 1), _MIN_SHARE), _MAX_SHARE)
    return min(share * count, _MAX_HELD_OUT)


def _choose_held_out(
    utterances: Sequence[Utterance], target: float, label: str | None
) -> tuple[list[Utterance], str]:
    """Return about `target` utterances to hold out, and the kind of group that was kept whole."""
    if label:
        values = label_values(utterances, "id" if label == "utterance" else label, "--split-by")
        values = [*map(speaker_key, utterances)] if label == "speaker" else values
        if len(groups := _group_by(utterances, values)) < 2:
            raise SonantError(
                f"All the training data has one {label}, so none can be held out. "
                "Choose another --split-by, or give --valid."
            )
        return _sample_groups(groups, target), label
    if not isinstance(utterances[0].audio.source, TextSource):
        is_commands = is_command_corpus(utterances)
        min_groups = _MIN_COMMAND_GROUPS if is_commands else _MIN_GROUPS
        max_text = _MAX_GROUP_SHARE * _text_length(utterances)
        for unit, names in _groupings(utterances):
            groups = _group_by(utterances, names)
            is_grouping = unit == "speaker" or 2 * len(groups) <= len(utterances)
            if is_grouping and len(groups) >= min_groups:
                held_out = _sample_groups(groups, target)
                if len(held_out) <= 2 * target or _text_length(held_out) <= max_text:
                    return held_out, unit
        if not is_commands:  # A list of commands is often sorted by command.
            return _sample_stretches(utterances, target), "stretch"
    return _sample_groups([[utterance] for utterance in utterances], target), "utterance"


def _groupings(utterances: Sequence[Utterance]) -> Iterator[tuple[str, Sequence[Hashable]]]:
    """Yield ways to group the utterances, starting with the one whose groups share the least."""
    speakers = [*map(speaker_key, utterances)]
    recordings = recording_paths(utterances)
    is_labelled = 2 * sum(map(bool, speakers)) > len(speakers)
    if is_labelled:
        yield "speaker", _link_speakers(speakers, recordings)
    yield "recording", recordings
    if is_labelled:
        yield "speaker", speakers
    yield "folder", folder_names(utterances)


def _link_speakers(speakers: Sequence[str], recordings: Sequence[str]) -> list[str]:
    """Give one name to all speakers who are connected by shared recordings, using union-find."""
    parents: dict[str, str] = {}

    def find_root(speaker: str) -> str:
        while (parent := parents.setdefault(speaker, speaker)) != speaker:
            parents[speaker] = parents[parent]  # Shorten the path for the next search.
            speaker = parent
        return speaker

    first_speakers: dict[str, str] = {}
    for speaker, recording in zip(speakers, recordings, strict=True):
        parents[find_root(speaker)] = find_root(first_speakers.setdefault(recording, speaker))
    return [find_root(speaker) for speaker in speakers]


def _group_by(utterances: Sequence[Utterance], values: Iterable[Hashable]) -> _Groups:
    groups: dict[Hashable, list[Utterance]] = {}
    for utterance, value in zip(utterances, values, strict=True):
        groups.setdefault(value, []).append(utterance)
    return list(groups.values())


def _sample_groups(groups: _Groups, target: float) -> list[Utterance]:
    """Sample whole groups, with about `target` utterances in all. One group is always left."""
    shuffled = sorted(groups, key=lambda group: derive_seed("hold out", group[0].id))
    held_out: list[Utterance] = []
    spare = []
    for group in shuffled[:-1]:
        if len(held_out) + len(group) / 2 < target:  # It brings the count nearer to the target.
            held_out += group
        else:
            spare.append(group)
    if len(held_out) < target / 2 and (spare or not held_out):
        held_out += _last_small_group([*spare, shuffled[-1]])
    return held_out


def _last_small_group(groups: _Groups) -> list[Utterance]:
    """Choose the one group to hold out, when every group is too large for the target.

    Voices and topics drift through a collection, so among the smallest groups the last by name is
    the best guide to later speech.
    """

    def natural_order(group: list[Utterance]) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(12), group[0].id)

    limit = _SIZE_TOLERANCE * min(map(_text_length, groups))
    return sorted((g for g in groups if _text_length(g) <= limit), key=natural_order)[-1]


def _text_length(utterances: Iterable[Utterance]) -> int:
    """Count the characters of text, which track the amount of speech better than utterances do."""
    return sum(len(utterance.text or "") or 1 for utterance in utterances)


def _sample_stretches(utterances: Sequence[Utterance], target: float) -> list[Utterance]:
    """Hold out runs of consecutive utterances, which share less with the rest than scattered ones.

    The runs are taken from well inside each recording, since beginnings and ends are untypical.
    """
    recordings = recording_paths(utterances)
    if 2 * len(set(recordings)) <= len(utterances):
        sequences = _group_by(utterances, recordings)
        sequences = [sorted(sequence, key=lambda utt: utt.audio.offset) for sequence in sequences]
    else:  # Clips that are listed side by side were usually recorded so.
        sequences = _group_by(utterances, (utterance.label("speaker") for utterance in utterances))
    held_out: list[Utterance] = []
    for sequence in sequences:
        quota = target * len(sequence) / len(utterances)
        num_runs = min(max(int(quota / _TARGET_COUNT), 1), _MAX_STRETCHES)
        for i in range(1, num_runs + 1):
            start = round(i * len(sequence) / (num_runs + 1) - quota / num_runs / 2)
            held_out += sequence[start : start + round(quota / num_runs)]
    return held_out or [utterances[len(utterances) // 2]]


@dataclass(frozen=True)
class ValidationNovelty:
    """What a validation set has that the training set lacks.

    Each `has_new_*` field is `None` if the corpus does not tell. The counts are of the new speakers
    or recordings if those prevail, and otherwise of the ones that training has too.
    """

    has_new_sentences: bool | None
    has_new_speakers: bool | None
    has_new_recordings: bool | None
    """This is also `None` for a corpus of clips, where every utterance is a file of its own."""
    speaker_count: int
    recording_count: int

    @classmethod
    def measure(cls, validation: Sequence[Utterance], training: Sequence[Utterance]) -> Self:
        """Compare the sentences, speakers and recordings of the two sets."""
        sentences = None
        if any(utterance.text for utterance in validation):
            sentences = not repeats_sentences(validation, set(map(sentence_key, training)))
        speakers = [name for utterance in validation if (name := speaker_key(utterance))]
        known_speakers = set(map(speaker_key, training))
        segments = [utt for utt in validation if utt.audio.duration or "cut_from" in utt.labels]
        recordings = recording_paths(segments)
        known_recordings = set(recording_paths(training)) if recordings else set()
        new_speakers = _is_mostly_new(speakers, known_speakers) if any(known_speakers) else None
        return cls(
            has_new_sentences=sentences,
            has_new_speakers=new_speakers,
            has_new_recordings=_is_mostly_new(recordings, known_recordings),
            speaker_count=_count_majority(speakers, known_speakers),
            recording_count=_count_majority(recordings, known_recordings),
        )

    def __str__(self) -> str:
        """Describe the validation set, as in "new sentences from 3 new speakers"."""
        phrases = {True: "new sentences", False: "training sentences", None: "speech"}
        text = phrases[self.has_new_sentences]
        if self.has_new_speakers is not None:
            text += " from " + _describe(self.speaker_count, self.has_new_speakers, "speaker")
        if self.has_new_recordings is not None:
            text += " in " + _describe(self.recording_count, self.has_new_recordings, "recording")
        return text

    @property
    def caveat(self) -> str:
        """A sentence on what the validation score does not cover, or "" if nothing is known."""
        is_new = {
            "sentences": self.has_new_sentences,
            "speakers": self.has_new_speakers,
            "recordings": self.has_new_recordings,
        }
        if shared := [name for name in is_new if is_new[name] is False]:
            return f"Expect more errors with {' or '.join(shared)} that training did not have."
        if self.has_new_speakers is None:
            return "The speakers are not labelled, so expect more errors if a voice is new."
        return ""


def _is_mostly_new(values: Sequence[str], known: set[str]) -> bool | None:
    num_new = sum(value not in known for value in values)
    return num_new >= _MIN_NEW_SHARE * len(values) if values else None


def _count_majority(values: Sequence[str], known: set[str]) -> int:
    """Count the distinct new values if those prevail, and otherwise the distinct known ones."""
    return len(set(values) - known if _is_mostly_new(values, known) else set(values) & known)


def _describe(count: int, is_new: bool, noun: str) -> str:
    return f"{count:,} {'new' if is_new else 'training'} {noun}{'s' * (count != 1)}"
