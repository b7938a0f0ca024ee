"""`sonant data check`: what a corpus holds, and what is wrong with its audio, text and splits."""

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
"""The lower edges, in seconds, of the histogram of durations."""
_MAX_CLIPPED_SHARE = 0.01
# Speaking rates, spaces included. Fast reading is about 20 characters a second.
_WARN_CHARS_PER_SECOND, _MAX_CHARS_PER_SECOND = 30, 50
_MAX_SLOWDOWN = 8  # Speech this many times slower than the median suggests missing text.
_RARE_COUNT, _RARE_SHARE = 10, 1e-3  # A letter is rare if it is below both of these.
_LOCATION_SUFFIX = re.compile(r"(:\d|, (?!.*\.\w+(:|$))).*")  # What follows the file in a `where`.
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


@dataclass
class CheckReport:
    """What checking a corpus found. Each entry is in one of `usable`, `errors` and `skipped`."""

    format: str
    usable: list[tuple[Utterance, AudioStats]] = field(default_factory=list)
    errors: list[Problem] = field(default_factory=list)
    """Entries that training would leave out."""
    warnings: list[Problem] = field(default_factory=list)
    """Warnings about entries that training would use."""
    skipped: list[Problem] = field(default_factory=list)
    """Entries that are left out on purpose."""
    unread: list[Problem] = field(default_factory=list)
    """Files that seem to hold transcripts, but were not read."""
    alphabet: Counter[str] = field(default_factory=Counter)
    """How often each letter occurs in the normalised transcripts."""
    first_use: dict[str, str] = field(default_factory=dict)
    """Where each letter first appears."""
    dropped: Counter[str] = field(default_factory=Counter)
    """The tags and characters that normalisation removes."""
    spelling: list[str] = field(default_factory=list)
    """The text policy's decisions, with examples."""
    notes: list[str] = field(default_factory=list)

    @property
    def entry_count(self) -> int:
        """The number of entries in the corpus, whether they are usable or not."""
        return len(self.usable) + count_entries(self.errors) + count_entries(self.skipped)

    @property
    def rare_letters(self) -> list[str]:
        """The letters that occur so seldom that they may be typing errors."""
        limit = min(_RARE_COUNT, _RARE_SHARE * self.alphabet.total() + 1)
        return sorted(letter for letter, count in self.alphabet.items() if count < limit)

    def summary(self, split: str | None = None) -> dict[str, float]:
        """Count the usable utterances, hours and speakers of one split, or of the whole corpus."""
        rows = [row for row in self.usable if split in (None, row[0].split)]
        return {
            "utterances": len(rows),
            "hours": sum(stats.seconds for _, stats in rows) / 3600,
            "speakers": len({utt.label("speaker") for utt, _ in rows} - {""}),
        }

    @property
    def splits(self) -> list[str]:
        """The names of the splits that have usable utterances."""
        return sorted({utt.split for utt, _ in self.usable} - {""})

    @property
    def duration_histogram(self) -> list[int]:
        """The number of usable utterances in each of the `DURATION_BINS`."""
        seconds = [stats.seconds for _, stats in self.usable]
        return list(map(int, np.histogram(seconds, [*DURATION_BINS, np.inf])[0]))


def check_corpus(corpus: Corpus, policy: TextPolicy) -> CheckReport:
    """Decode all of a corpus's audio, normalise its text by `policy`, and report what is wrong."""
    files = find_unread_files(corpus)
    report = CheckReport(
        corpus.format,
        errors=list(corpus.problems),
        warnings=list(corpus.warnings),
        skipped=corpus.skipped + files.skipped,
        unread=files.problems,
    )
    is_labelled = any(utterance.text for utterance in corpus.utterances)
    if not is_labelled:
        state = "No transcripts were read" if files.problems else "There are no transcripts"
        report.notes.append(f"{state}, so this is unlabelled audio.")
    texts, measurements = [], compute_audio_stats(corpus, "Checking")
    for utterance, stats in zip(corpus.utterances, measurements, strict=True):
        text = policy.apply(utterance.text or "")
        report.dropped += policy.dropped(utterance.text or "")
        if isinstance(stats, AudioError):
            report.errors.append(utterance.problem(stats))
        elif reason := _unusable_reason(utterance, stats, text if is_labelled else None):
            report.errors.append(utterance.problem(reason))
        else:
            report.usable.append((utterance, stats))
            texts.append(text)
    report.warnings = drop_moot_warnings(report.warnings, report.errors)
    report.notes += _describe_sources(corpus, files.others)
    report.warnings += find_similar_speakers(corpus.utterances)
    spelling = SpellingReport(policy, [utt.text for utt in corpus.utterances if utt.text])
    report.spelling = spelling.decisions()
    report.warnings += spelling_warnings([utt for utt, _ in report.usable], policy, spelling)
    _check_utterances(report, texts, policy, spelling.letter_digits)
    _check_splits(report, texts, policy)
    return report


def _describe_sources(corpus: Corpus, other_files: list[str]) -> Iterator[str]:
    """Yield notes on which files in the corpus's folder were read, and which were not."""

    def name_files(files: Iterable[str | Path]) -> str:
        return _join_first([os.path.relpath(file, corpus.path) for file in files])

    if not corpus.path.is_dir():
        return
    if tables := [part.path for part in corpus.parts if part.path.is_file()]:
        yield f"Read from {name_files(tables)}."
    elif corpus.format == "folder":
        files = {_LOCATION_SUFFIX.sub("", utt.where) for utt in corpus.utterances if utt.text}
        kinds = Counter(os.path.splitext(file)[1] for file in files)
        if named := [f"{kind} ({count:,})" for kind, count in sorted(kinds.items()) if kind]:
            yield f"Read from files that end in {_join_first(named)}."
    if other_files:
        yield f"Not read, and with no sign of transcripts: {name_files(other_files)}."
    if set(corpus.splits) == {utt.split for utt in corpus.utterances}:
        sources = {utt.audio.source for utt in corpus.utterances}
        listed = {os.path.realpath(path) for source in sources if (path := source.path)}
        recordings = (file for file in walk_files(corpus.path) if has_audio_suffix(file.name))
        if others := [file for file in recordings if os.path.realpath(file) not in listed]:
            yield f"Recordings in the folder that are not part of this: {name_files(others)}."


def _join_first(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if names[5:] else "")


def _unusable_reason(utterance: Utterance, stats: AudioStats, text: str | None) -> str | None:
    """Say why training would leave an utterance out. `text` is `None` in an unlabelled corpus."""
    if not stats.seconds:
        return f"{utterance.audio} has no samples here. Check it, and the times."
    if stats.is_silent:
        return f"{utterance.audio} is silent. Check it, and the channel."
    if text == "" and (utterance.text or "").strip():
        return "its transcript is empty but for tags or punctuation. See --tags and --brackets."
    if text == "":
        return "its transcript is empty or missing. Add one."
    is_speech = not isinstance(utterance.audio.source, TextSource)
    if text and is_speech and len(text) > _MAX_CHARS_PER_SECOND * stats.seconds + 1:
        return _speaking_rate_message(
            text, stats, "Its audio is too short for its text; check both."
        )
    return None


def _speaking_rate_message(text: str, stats: AudioStats, cure: str) -> str:
    rate = f"{len(text)} characters in {stats.seconds:.2f} s"
    return f"its speaking rate is implausible: {rate}. {cure}"


def _check_utterances(
    report: CheckReport, texts: list[str], policy: TextPolicy, letter_digits: set[str]
) -> None:
    """Count the letters, and add warnings about single utterances.

    `texts` are the normalised transcripts of `report.usable`. `letter_digits` are the digits that
    the orthography uses as letters.
    """
    rows = list(zip(report.usable, texts, strict=True))
    median_rate = statistics.median([len(text) / stats.seconds for (_, stats), text in rows] or [0])
    for (utterance, stats), text in rows:
        reasons, rate = [], len(text) / stats.seconds
        letters = [letter for letter in policy.split_letters(text) if letter != " "]
        report.alphabet.update(letters)
        for letter in set(letters) - report.first_use.keys():
            report.first_use[letter] = utterance.where
        undeclared = [c for c in set(letters) if not policy.is_declared(c) and not TAG.match(c)]
        if stats.clipped_share > _MAX_CLIPPED_SHARE:
            reasons.append(
                f"{stats.clipped_share:.0%} of its audio is clipped. Record more quietly."
            )
        if stats.dropout_at:
            reasons.append(
                f"its audio drops out {stats.dropout_at:.2f} s in, in the middle of a sound. "
                "Listen to it: the file may be damaged."
            )
        if stats.seconds > MAX_TRAINING_SECONDS:
            reasons.append(
                f"it is {stats.seconds:.0f} s long, and training takes up to "
                f"{MAX_TRAINING_SECONDS:.0f} s. Cut it up, or raise the data's max_seconds."
            )
        is_speech = not isinstance(utterance.audio.source, TextSource)
        if is_speech and rate > _WARN_CHARS_PER_SECOND and len(text) > 10:
            cure = "Check that the text is this audio's."
            reasons.append(_speaking_rate_message(text, stats, cure))
        elif is_speech and rate < median_rate / _MAX_SLOWDOWN and stats.seconds > 4:
            cure = "Check that the transcript is whole."
            reasons.append(_speaking_rate_message(text, stats, cure))
        digits = {c for c in undeclared if c.isdigit()}
        if digits - letter_digits or (digits and any(map(str.isdigit, text.split()))):
            reasons.append("its text has digits. Spell them out, or declare them in --alphabet.")
        if policy.alphabet and (unknown := sorted(c for c in undeclared if not c.isdigit())):
            reasons.append(f"its text has {' '.join(unknown)}, which the alphabet lacks.")
        report.warnings += map(utterance.problem, reasons)


def _check_splits(report: CheckReport, texts: list[str], policy: TextPolicy) -> None:
    """Report duplicate audio, and what the validation and test splits share with training."""
    first_with: dict[bytes, Utterance] = {}
    for utterance, stats in report.usable:
        first = first_with.setdefault(stats.digest, utterance)
        if first.split != utterance.split:
            reason = f"splits overlap: its audio is also in '{first.split}', at {first.where}."
            report.warnings.append(utterance.problem(f"{reason} Remove one."))
        elif first is not utterance:
            reason = f"its audio is a duplicate of that at {first.where}. Remove one."
            report.warnings.append(utterance.problem(reason))

    rows = [(utt, text) for (utt, _), text in zip(report.usable, texts, strict=True)]
    training = [(utt, text) for utt, text in rows if split_role(utt.split) == "train"]
    speakers = {speaker_key(utt) for utt, _ in training} - {""}
    sentences = {text for _, text in training} - {""}
    letters = set(itertools.chain.from_iterable(map(policy.split_letters, sentences))) | {" "}
    for split in report.splits:
        if not training or split_role(split) not in ("valid", "test"):
            continue
        held_out = [(utt, text) for utt, text in rows if utt.split == split]
        if shared := speakers & {speaker_key(utt) for utt, _ in held_out}:
            report.notes.append(f"'{split}' shares {len(shared):,} of its speakers with training.")
        if repeated := sum(text in sentences for _, text in held_out):
            report.notes.append(f"{repeated:,} transcripts in '{split}' are also in training.")
        if not sentences:
            continue
        for utterance, text in held_out:
            if unseen := sorted(set(policy.split_letters(text)) - letters):
                reason = (
                    f"its text has {' '.join(unseen)}, which the training data lacks, so a model "
                    "cannot write it. Check the spelling, or add training data."
                )
                report.warnings.append(utterance.problem(reason))


def format_letter(letter: str) -> str:
    """Show a combining mark on a dotted circle, and an invisible character as its code point."""
    category = unicodedata.category(letter)[0] if len(letter) == 1 else ""
    if category in ("C", "Z"):
        return f"U+{ord(letter):04X}"
    return f"◌{letter}" if category == "M" else letter


def infer_corpus_policy(corpora: Iterable[Corpus], overrides: Mapping[str, Any]) -> TextPolicy:
    """Infer the text policy as training would: from the training split, if there is one."""
    transcribed = [utt for corpus in corpora for utt in corpus.utterances if utt.text]
    training = [utt for utt in transcribed if split_role(utt.split) not in ("valid", "test")]
    return infer_policy([utt.text or "" for utt in training or transcribed], overrides)


def spelling_warnings(
    utterances: Sequence[Utterance], policy: TextPolicy, spelling: SpellingReport
) -> Iterator[Problem]:
    """Warn of look-alike characters, once each, and of damaged text and doubtful tags."""
    if not utterances:
        return
    for pair in spelling.homoglyphs:
        example = pair.example.lower()
        matches = (utt for utt in utterances if example in policy.apply(utt.text or "").lower())
        yield next(matches, utterances[0]).problem(describe_homoglyph(pair), "warning")
    for utterance in utterances:
        if reason := _corruption_warning(utterance.text or ""):
            yield utterance.problem(reason, "warning")
    if policy.tags != "drop":
        return
    for utterance in utterances:
        text = utterance.text or ""
        tags = [text[start:end] for start, end in policy.normalizer.tag_spans(text)]
        if any(map(is_untranscribed_speech, tags)):
            yield utterance.problem(_UNTRANSCRIBED_WARNING, "warning")
        if any(map(spelling.may_be_speech, tags)):
            yield utterance.problem(_BRACKETS_WARNING, "warning")


def _corruption_warning(text: str) -> str | None:
    """Describe the damage that another program seems to have done to a transcript, if any."""
    if _SPREADSHEET_ERROR.fullmatch(text.strip()):
        return _FORMULA_WARNING
    if "\ufffd" in text:
        return _LOST_LETTERS_WARNING
    return None if text.isascii() or ftfy.fix_encoding(text) == text else _MOJIBAKE_WARNING
