"""Holding out validation data that is as new to a model as the speech that it will be used on.

No seed takes part, so all runs on one corpus are validated on the same utterances. A change to
what is chosen here needs a new `SPLIT_VERSION`, or runs that have begun could not resume.

What a validation set has that training lacks, and so which speech its score predicts.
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

SPLIT_VERSION = 2
MIN_FOR_HOLDOUT = 20
_MIN_SHARE, _MAX_SHARE, _TARGET_COUNT, _MAX_HELD_OUT = 0.05, 0.1, 50, 500
_MIN_GROUPS, _MAX_GROUP_SHARE = 4, 0.3  # The latter is a share of the corpus.
_SIZE_TOLERANCE = 1.25
_MIN_COMMAND_GROUPS = 10  # Of speakers or recordings. A few people's commands are for their use.
_MAX_STRETCHES = 4
_MAX_REPEAT_SHARE = 0.1  # Of the characters. "Yes" and greetings recur in any speech.
_MIN_SENTENCES = 10
_NOT_SPOKEN = re.compile(r"\[[^\]]*\]|<[^>]*>|[\W_]")

_Groups = list[list[Utterance]]


@dataclass(frozen=True)
class HoldoutSplit:
    training: list[Utterance]
    validation: list[Utterance]
    grouped_by: str
    """What was kept whole: a label such as `speaker`, or `stretch`, `sentence` or `utterance`."""


def is_pseudo_labeled(utterance: Utterance) -> bool:
    """Whether a model wrote its transcript, as `sonant data label` does."""
    return bool(utterance.labels.get("labelled_by"))


def drop_pseudo_labeled(utterances: Sequence[Utterance], name: object) -> list[Utterance]:
    """The utterances that a model may be scored on. Messages call their corpus `name`."""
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
    """What two transcripts of one sentence share, however they are punctuated or capitalised."""
    return _NOT_SPOKEN.sub("", unicodedata.normalize("NFC", utterance.text or "").casefold())


def is_command_corpus(utterances: Sequence[Utterance]) -> bool:
    """Whether the corpus is plainly a few short phrases, or a few words such as digits, that are
    said again and again. Its model is then meant for those, and must learn every one."""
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
    """Whether more of it is made of `known` sentences than happens by chance, as it does when
    several people read the same prompts."""
    sentences = [sentence_key(utterance) for utterance in validation]
    repeated = sum(len(sentence) for sentence in sentences if sentence in known)
    return repeated > _MAX_REPEAT_SHARE * sum(map(len, sentences))


def hold_out(
    utterances: Sequence[Utterance],
    share: float | None = None,
    label: str | None = None,
    barred: Collection[str] = (),
) -> HoldoutSplit:
    """Hold out groups of `label`, or else the largest kind of group that the corpus can spare.
    Utterances whose ids are `barred` stay in training, as do those with no human transcript."""
    eligible = [item for item in utterances if not is_pseudo_labeled(item)]
    eligible = [item for item in eligible if item.text] or eligible
    target = _target_count(len(eligible), share)
    held, unit = _choose_held_out(eligible, target, label) if eligible else ([], "utterance")
    if any(utterance.id in barred for utterance in held):
        held = [utterance for utterance in eligible if utterance.id not in barred]
        if len(held) > 2 * target:
            held, unit = _choose_held_out(held, target, label)
    return _make_split(utterances, held, unit)


def hold_out_sentences(
    utterances: Sequence[Utterance], share: float | None = None, barred: Collection[str] = ()
) -> set[str]:
    """Sentences of which every reading is to be held out, as `sentence_of` gives them."""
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
        and not any(is_pseudo_labeled(item) or item.id in barred for item in group)
    ]
    return {sentence_key(item) for item in _sample_groups(eligible, target)} if eligible else set()


def _target_count(count: int, share: float | None) -> float:
    """A small corpus gives a larger share, or its score would be mostly noise."""
    share = share or min(max(_TARGET_COUNT / max(count, 1), _MIN_SHARE), _MAX_SHARE)
    return min(share * count, _MAX_HELD_OUT)


def _choose_held_out(
    utterances: Sequence[Utterance], target: float, label: str | None
) -> tuple[list[Utterance], str]:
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
        for unit, names in _groupings(utterances):
            groups = _group_by(utterances, names)
            fewest = _MIN_COMMAND_GROUPS if is_commands else _MIN_GROUPS
            if fewest <= len(groups) and (unit == "speaker" or 2 * len(groups) <= len(utterances)):
                held = _sample_groups(groups, target)
                if len(held) <= 2 * target or _text_length(held) <= _MAX_GROUP_SHARE * _text_length(
                    utterances
                ):
                    return held, unit
        if not is_commands:  # A list of commands is often sorted by command.
            return _sample_stretches(utterances, target), "stretch"
    return _sample_groups([[utterance] for utterance in utterances], target), "utterance"


def _groupings(utterances: Sequence[Utterance]) -> Iterator[tuple[str, Sequence[Hashable]]]:
    """Ways to group the utterances, from the one that leaves the least in common."""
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
    """One name for all the speakers who share recordings, directly or through each other."""
    leaders: dict[str, str] = {}

    def leader_of(speaker: str) -> str:
        while (leader := leaders.setdefault(speaker, speaker)) != speaker:
            leaders[speaker] = leaders[leader]  # The next search is shorter.
            speaker = leader
        return speaker

    first_speakers: dict[str, str] = {}
    for speaker, recording in zip(speakers, recordings, strict=True):
        leaders[leader_of(speaker)] = leader_of(first_speakers.setdefault(recording, speaker))
    return [leader_of(speaker) for speaker in speakers]


def _group_by(utterances: Sequence[Utterance], values: Iterable[Hashable]) -> _Groups:
    groups: dict[Hashable, list[Utterance]] = {}
    for utterance, value in zip(utterances, values, strict=True):
        groups.setdefault(value, []).append(utterance)
    return list(groups.values())


def _sample_groups(groups: _Groups, target: float) -> list[Utterance]:
    """Whole groups at random, with about `target` utterances in all, and never every group."""
    shuffled = sorted(groups, key=lambda group: derive_seed("hold out", group[0].id))
    held: list[Utterance] = []
    spare = []
    for group in shuffled[:-1]:
        if len(held) + len(group) / 2 < target:  # It brings the count nearer.
            held += group
        else:
            spare.append(group)
    if len(held) < target / 2 and (spare or not held):
        held += _last_small_group([*spare, shuffled[-1]])
    return held


def _last_small_group(groups: _Groups) -> list[Utterance]:
    """For when one group must stand for all later speech. Voices and topics drift through a
    collection, so of those that cost about as little as any, the last by name is the best guide."""

    def place(group: list[Utterance]) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(12), group[0].id)

    most = _SIZE_TOLERANCE * min(map(_text_length, groups))
    return sorted((group for group in groups if _text_length(group) <= most), key=place)[-1]


def _text_length(utterances: Iterable[Utterance]) -> int:
    """The length of their text, which follows the amount of speech better than a count does."""
    return sum(len(utterance.text or "") or 1 for utterance in utterances)


def _sample_stretches(utterances: Sequence[Utterance], target: float) -> list[Utterance]:
    """Long runs of neighbours, which share less with the rest than scattered utterances would.
    They are taken from well inside each recording, since beginnings and ends are untypical."""
    recordings = recording_paths(utterances)
    if 2 * len(set(recordings)) <= len(utterances):
        lists = _group_by(utterances, recordings)
        lists = [sorted(listed, key=lambda item: item.audio.offset) for listed in lists]
    else:  # Clips that are listed side by side were usually recorded so.
        lists = _group_by(utterances, (utterance.label("speaker") for utterance in utterances))
    held: list[Utterance] = []
    for listed in lists:
        wanted = target * len(listed) / len(utterances)
        count = min(max(int(wanted / _TARGET_COUNT), 1), _MAX_STRETCHES)
        for number in range(1, count + 1):
            start = round(number * len(listed) / (count + 1) - wanted / count / 2)
            held += listed[start : start + round(wanted / count)]
    return held or [utterances[len(utterances) // 2]]


def _make_split(
    utterances: Sequence[Utterance], held: Iterable[Utterance], unit: str
) -> HoldoutSplit:
    ids = {utterance.id for utterance in held}
    training = [utterance for utterance in utterances if utterance.id not in ids]
    return HoldoutSplit(
        training, [utterance for utterance in utterances if utterance.id in ids], unit
    )


_MIN_NEW_SHARE = 0.8


@dataclass(frozen=True)
class ValidationNovelty:
    """Each field says whether those are new, or is `None` if the corpus does not tell."""

    has_new_sentences: bool | None
    has_new_speakers: bool | None
    has_new_recordings: bool | None
    """`None` for clips, of which each is a file."""
    speaker_count: int
    recording_count: int

    @classmethod
    def measure(cls, validation: Sequence[Utterance], training: Sequence[Utterance]) -> Self:
        sentences = None
        if any(utterance.text for utterance in validation):
            sentences = not repeats_sentences(validation, set(map(sentence_key, training)))
        speakers = [name for utterance in validation if (name := speaker_key(utterance))]
        known_speakers = set(map(speaker_key, training))
        segments = [item for item in validation if item.audio.duration or "cut_from" in item.labels]
        recordings = recording_paths(segments)
        known_recordings = set(recording_paths(training)) if recordings else set()
        return cls(
            has_new_sentences=sentences,
            has_new_speakers=_is_mostly_new(speakers, known_speakers)
            if any(known_speakers)
            else None,
            has_new_recordings=_is_mostly_new(recordings, known_recordings),
            speaker_count=_count_majority(speakers, known_speakers),
            recording_count=_count_majority(recordings, known_recordings),
        )

    def __str__(self) -> str:
        """Such as "new sentences from 3 new speakers"."""
        parts = [
            {True: "new sentences", False: "training sentences", None: "speech"}[
                self.has_new_sentences
            ]
        ]
        if self.has_new_speakers is not None:
            parts.append(
                f"from {_describe_count(self.speaker_count, self.has_new_speakers, 'speaker')}"
            )
        if self.has_new_recordings is not None:
            parts.append(
                f"in {_describe_count(self.recording_count, self.has_new_recordings, 'recording')}"
            )
        return " ".join(parts)

    @property
    def caveat(self) -> str:
        """What the score does not cover, as a sentence. It is empty if nothing is known of that."""
        others = [
            name
            for name, is_new in (
                ("sentences", self.has_new_sentences),
                ("speakers", self.has_new_speakers),
                ("recordings", self.has_new_recordings),
            )
            if is_new is False
        ]
        if others:
            return f"Expect more errors with {' or '.join(others)} that training did not have."
        if self.has_new_speakers is None:
            return "The speakers are not labelled, so expect more errors if a voice is new."
        return ""


def _is_mostly_new(values: Sequence[str], known: set[str]) -> bool | None:
    return (
        sum(value not in known for value in values) >= _MIN_NEW_SHARE * len(values)
        if values
        else None
    )


def _count_majority(values: Sequence[str], known: set[str]) -> int:
    """Of the new ones if those prevail, and otherwise of the known ones."""
    return len(set(values) - known if _is_mostly_new(values, known) else set(values) & known)


def _describe_count(count: int, is_new: bool, noun: str) -> str:
    return f"{count:,} {'new' if is_new else 'training'} {noun}{'s' * (count != 1)}"
