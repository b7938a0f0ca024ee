"""`sonant data check`: what a corpus holds, and what is wrong with it.

The part of `sonant data check` that is about spelling and transcribers' marks.
"""

import itertools
import os
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ftfy
import numpy as np

from sonant.audio.sources import AudioError, TextSource, has_audio_suffix
from sonant.corpus.formats.base import walk_files
from sonant.corpus.labels import find_similar_speakers, speaker_key
from sonant.corpus.reader import Corpus, find_unread_files
from sonant.corpus.splits import split_role
from sonant.corpus.tools.audio_stats import AudioStats, compute_audio_stats
from sonant.corpus.utterance import (
    MAX_TRAINING_SECONDS,
    Problem,
    Utterance,
    count_entries,
    drop_moot_warnings,
)
from sonant.text.normalizer import TAG, TextPolicy, is_untranscribed_speech
from sonant.text.orthography import infer_policy
from sonant.text.spelling_report import SpellingReport, describe_homoglyph

DURATION_BINS = (0, 0.5, 1, 2, 4, 8, 15, 30, 60)
_MAX_CLIPPED_SHARE = 0.01
# In letters a second, spaces included. Fast reading is about 20.
_WARN_CHARS_PER_SECOND, _MAX_CHARS_PER_SECOND = 30, 50
_MAX_SLOWDOWN = 8
_RARE_COUNT, _RARE_SHARE = 10, 1e-3
_LOCATION_SUFFIX = re.compile(r"(:\d|, (?!.*\.\w+(:|$))).*")


@dataclass
class CheckReport:
    """Each entry of the corpus is in one of `usable`, `errors` and `skipped`."""

    format: str
    usable: list[tuple[Utterance, AudioStats]] = field(default_factory=list)
    errors: list[Problem] = field(default_factory=list)
    """Entries that training would leave out."""
    warnings: list[Problem] = field(default_factory=list)
    """Entries that it would use, but that deserve a look."""
    skipped: list[Problem] = field(default_factory=list)
    """Entries that are left out on purpose."""
    unread: list[Problem] = field(default_factory=list)
    """Files that seem to hold transcripts, and that no reader took."""
    alphabet: Counter[str] = field(default_factory=Counter)
    first_use: dict[str, str] = field(default_factory=dict)
    """Where each letter first appears."""
    dropped: Counter[str] = field(default_factory=Counter)
    spelling: list[str] = field(default_factory=list)
    """The text policy's decisions, with examples."""
    notes: list[str] = field(default_factory=list)

    @property
    def entry_count(self) -> int:
        return len(self.usable) + count_entries(self.errors) + count_entries(self.skipped)

    @property
    def rare_letters(self) -> list[str]:
        limit = min(_RARE_COUNT, _RARE_SHARE * self.alphabet.total() + 1)
        return sorted(letter for letter, count in self.alphabet.items() if count < limit)

    def summary(self, split: str | None = None) -> dict[str, float]:
        rows = [row for row in self.usable if split in (None, row[0].split)]
        return {
            "utterances": len(rows),
            "hours": sum(measured.seconds for _, measured in rows) / 3600,
            "speakers": len({one.label("speaker") for one, _ in rows} - {""}),
        }

    @property
    def splits(self) -> list[str]:
        return sorted({one.split for one, _ in self.usable} - {""})

    @property
    def duration_histogram(self) -> list[int]:
        """How many utterances lie from each of `LENGTH_EDGES` to the next."""
        seconds = [measured.seconds for _, measured in self.usable]
        return list(map(int, np.histogram(seconds, [*DURATION_BINS, np.inf])[0]))


def check_corpus(corpus: Corpus, policy: TextPolicy) -> CheckReport:
    files = find_unread_files(corpus)
    findings = CheckReport(
        corpus.format,
        errors=list(corpus.problems),
        warnings=list(corpus.warnings),
        skipped=corpus.skipped + files.skipped,
        unread=files.problems,
    )
    is_labelled = any(utterance.text for utterance in corpus.utterances)
    if not is_labelled:
        state = "No transcripts were read" if files.problems else "There are no transcripts"
        findings.notes.append(f"{state}, so this is unlabelled audio.")
    texts, measurements = [], compute_audio_stats(corpus, "Checking")
    for utterance, measured in zip(corpus.utterances, measurements, strict=True):
        text = policy.apply(utterance.text or "")
        findings.dropped += policy.dropped(utterance.text or "")
        if isinstance(measured, AudioError):
            findings.errors.append(utterance.problem(measured))
        elif reason := _unusable_reason(utterance, measured, text if is_labelled else None):
            findings.errors.append(utterance.problem(reason))
        else:
            findings.usable.append((utterance, measured))
            texts.append(text)
    findings.warnings = drop_moot_warnings(findings.warnings, findings.errors)
    findings.notes += _describe_sources(corpus, files.others)
    findings.warnings += find_similar_speakers(corpus.utterances)
    review = SpellingReport(policy, [item.text for item in corpus.utterances if item.text])
    findings.spelling = review.decisions()
    findings.warnings += spelling_warnings([item for item, _ in findings.usable], policy, review)
    _check_utterances(findings, texts, policy, review.letter_digits)
    _check_splits(findings, texts, policy)
    return findings


def _describe_sources(corpus: Corpus, other_files: list[str]) -> Iterator[str]:
    def name_some(files: Iterable[str | Path]) -> str:
        return _join_first([os.path.relpath(file, corpus.path) for file in files])

    if not corpus.path.is_dir():
        return
    if tables := [part.path for part in corpus.parts if part.path.is_file()]:
        yield f"Read from {name_some(tables)}."
    elif corpus.format == "folder":
        files = {_LOCATION_SUFFIX.sub("", item.where) for item in corpus.utterances if item.text}
        kinds = Counter(os.path.splitext(file)[1] for file in files)
        if named := [f"{kind} ({count:,})" for kind, count in sorted(kinds.items()) if kind]:
            yield f"Read from files that end in {_join_first(named)}."
    if other_files:
        yield f"Not read, and with no sign of transcripts: {name_some(other_files)}."
    if set(corpus.splits) == {one.split for one in corpus.utterances}:
        sources = {one.audio.source for one in corpus.utterances}
        listed = {os.path.realpath(path) for source in sources if (path := source.path)}
        found = (file for file in walk_files(corpus.path) if has_audio_suffix(file.name))
        if others := [file for file in found if os.path.realpath(file) not in listed]:
            yield f"Recordings in the folder that are not part of this: {name_some(others)}."


def _join_first(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if names[5:] else "")


def _unusable_reason(utterance: Utterance, measured: AudioStats, text: str | None) -> str | None:
    if not measured.seconds:
        return f"{utterance.audio} has no samples here. Check it, and the times."
    if measured.is_silent:
        return f"{utterance.audio} is silent. Check it, and the channel."
    if text == "" and (utterance.text or "").strip():
        return "its transcript is empty but for tags or punctuation. See --tags and --brackets."
    if text == "":
        return "its transcript is empty or missing. Add one."
    is_speech = not isinstance(utterance.audio.source, TextSource)
    if text and is_speech and len(text) > _MAX_CHARS_PER_SECOND * measured.seconds + 1:
        return f"{_speaking_rate_message(text, measured)} Its audio is too short for its text; check both."  # noqa: E501
    return None


def _speaking_rate_message(text: str, measured: AudioStats) -> str:
    return f"its speaking rate is implausible: {len(text)} characters in {measured.seconds:.2f} s."


def _check_utterances(
    findings: CheckReport, texts: list[str], policy: TextPolicy, digits: set[str]
) -> None:
    """`digits` are those that are letters inside words."""
    rows = list(zip(findings.usable, texts, strict=True))
    usual = statistics.median([len(text) / one.seconds for (_, one), text in rows] or [0])
    for (utterance, measured), text in rows:
        reasons, rate = [], len(text) / measured.seconds
        letters = [letter for letter in policy.split_letters(text) if letter != " "]
        findings.alphabet.update(letters)
        for letter in set(letters) - findings.first_use.keys():
            findings.first_use[letter] = utterance.where
        undeclared = [x for x in set(letters) if not policy.is_declared(x) and not TAG.match(x)]
        if measured.clipped_share > _MAX_CLIPPED_SHARE:
            reasons.append(
                f"{measured.clipped_share:.0%} of its audio is clipped. Record more quietly."
            )
        if measured.dropout_at:
            reasons.append(
                f"its audio drops out {measured.dropout_at:.2f} s in, in the middle of a sound. "
                "Listen to it: the file may be damaged."
            )
        if measured.seconds > MAX_TRAINING_SECONDS:
            reasons.append(
                f"it is {measured.seconds:.0f} s long, and training takes up to "
                f"{MAX_TRAINING_SECONDS:.0f} s. Cut it up, or raise the data's max_seconds."
            )
        is_speech = not isinstance(utterance.audio.source, TextSource)
        if is_speech and rate > _WARN_CHARS_PER_SECOND and len(text) > 10:
            reasons.append(
                f"{_speaking_rate_message(text, measured)} Check that the text is this audio's."
            )
        elif is_speech and rate < usual / _MAX_SLOWDOWN and measured.seconds > 4:
            reasons.append(
                f"{_speaking_rate_message(text, measured)} Check that the transcript is whole."
            )
        numbers = {x for x in undeclared if x.isdigit()}
        if numbers - digits or (numbers and any(map(str.isdigit, text.split()))):
            reasons.append("its text has digits. Spell them out, or declare them in --alphabet.")
        if policy.alphabet and (strange := sorted(x for x in undeclared if not x.isdigit())):
            reasons.append(f"its text has {' '.join(strange)}, which the alphabet lacks.")
        findings.warnings += map(utterance.problem, reasons)


def _check_splits(findings: CheckReport, texts: list[str], policy: TextPolicy) -> None:
    first_with: dict[bytes, Utterance] = {}
    for utterance, measured in findings.usable:
        first = first_with.setdefault(measured.digest, utterance)
        if first.split != utterance.split:
            reason = f"splits overlap: its audio is also in '{first.split}', at {first.where}."
            findings.warnings.append(utterance.problem(f"{reason} Remove one."))
        elif first is not utterance:
            reason = f"its audio is a duplicate of that at {first.where}. Remove one."
            findings.warnings.append(utterance.problem(reason))

    rows = [(one, text) for (one, _), text in zip(findings.usable, texts, strict=True)]
    training = [(one, text) for one, text in rows if split_role(one.split) == "train"]
    speakers = {speaker_key(one) for one, _ in training} - {""}
    sentences = {text for _, text in training} - {""}
    letters = set(itertools.chain.from_iterable(map(policy.split_letters, sentences))) | {" "}
    for split in findings.splits if training else ():
        if split_role(split) not in ("valid", "test"):
            continue
        own = [(one, text) for one, text in rows if one.split == split]
        if shared := speakers & {speaker_key(one) for one, _ in own}:
            findings.notes.append(
                f"'{split}' shares {len(shared):,} of its speakers with training."
            )
        if repeated := sum(text in sentences for _, text in own):
            findings.notes.append(f"{repeated:,} transcripts in '{split}' are also in training.")
        for utterance, text in own if sentences else ():
            if unseen := sorted(set(policy.split_letters(text)) - letters):
                reason = (
                    f"its text has {' '.join(unseen)}, which training lacks, so a model cannot "
                    "write it. Check the spelling, or add training data."
                )
                findings.warnings.append(utterance.problem(reason))


def format_letter(letter: str) -> str:
    """A mark is shown on a dotted circle, and an invisible character by its code point."""
    kind = unicodedata.category(letter)[0] if len(letter) == 1 else ""
    return f"U+{ord(letter):04X}" if kind in ("C", "Z") else "◌" * (kind == "M") + letter


_UNTRANSCRIBED_WARNING = (
    "some of its speech is not transcribed, and would be learned as silence. Transcribe it or cut "
    "it out, or pass --tags keep to learn it as a symbol."
)
_BRACKETS_WARNING = (
    "it has ordinary words in brackets, which are dropped as tags. If they were said, pass "
    "--brackets speech."
)
_SPREADSHEET_ERROR = re.compile(r"#[¿¡]?[A-ZА-Я/0]{3,} ?[?!]|#N/[AD]|Err:\d{3}")
_FORMULA_WARNING = (
    "its text is a spreadsheet's error, such as #NAME?, which replaces a text that begins with =, "
    "+ or -. Format the column as text, and type it again."
)
_LOST_LETTERS_WARNING = (
    "its text has \ufffd (U+FFFD), which stands for a letter that was lost in saving the file. "
    "Go back to the original file, or type the letter again."
)
_MOJIBAKE_WARNING = (
    "its letters look garbled, as when Ã© stands for é: the file was once opened in the wrong "
    "encoding. Go back to the original file, and open it as UTF-8."
)


def infer_corpus_policy(corpora: Iterable[Corpus], given: Mapping[str, Any]) -> TextPolicy:
    """What training would infer: from the training split, if there is one."""
    written = [utterance for corpus in corpora for utterance in corpus.utterances if utterance.text]
    held_out = {
        split
        for split in {item.split for item in written}
        if split_role(split) in ("valid", "test")
    }
    training = [utterance for utterance in written if utterance.split not in held_out]
    return infer_policy([utterance.text or "" for utterance in training or written], given)


def spelling_warnings(
    utterances: Sequence[Utterance], policy: TextPolicy, review: SpellingReport
) -> Iterator[Problem]:
    """Each look-alike is reported once, where its example is."""
    for pair in review.homoglyphs if utterances else ():
        example = pair.example.lower()
        places = (item for item in utterances if example in policy.apply(item.text or "").lower())
        yield next(places, utterances[0]).problem(describe_homoglyph(pair), "warning")
    for utterance in utterances:
        if reason := _corruption_warning(utterance.text or ""):
            yield utterance.problem(reason, "warning")
    for utterance in utterances if policy.tags == "drop" else ():
        text = utterance.text or ""
        tags = [text[start:end] for start, end in policy.normalizer.tag_spans(text)]
        if any(map(is_untranscribed_speech, tags)):
            yield utterance.problem(_UNTRANSCRIBED_WARNING, "warning")
        if any(map(review.may_be_speech, tags)):
            yield utterance.problem(_BRACKETS_WARNING, "warning")


def _corruption_warning(text: str) -> str | None:
    """What another program seems to have done to a transcript, if anything."""
    if _SPREADSHEET_ERROR.fullmatch(text.strip()):
        return _FORMULA_WARNING
    if "\ufffd" in text:
        return _LOST_LETTERS_WARNING
    return None if text.isascii() or ftfy.fix_encoding(text) == text else _MOJIBAKE_WARNING
