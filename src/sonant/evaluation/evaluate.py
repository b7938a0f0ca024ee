"""Another system's output, matched to a corpus's utterances.

Scoring a recogniser, or another system's output, on a corpus.

An evaluation as files: an HTML report, and TRN for sclite.
"""

import base64
import operator
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sonant.audio.io import Audio, AudioSpan, read_signal
from sonant.audio.sources import AudioError
from sonant.corpus.annotations.chat_stm_trs import keep_first_alternatives, read_stm
from sonant.corpus.annotations.ctm import read_ctm
from sonant.corpus.formats.base import split_first_word
from sonant.corpus.formats.columns import is_audio_heading, strip_audio_suffix
from sonant.corpus.formats.manifest import looks_like_json, read_json_records, scalar_fields
from sonant.corpus.holdout import is_pseudo_labeled
from sonant.corpus.labels import label_values
from sonant.corpus.options import Reading
from sonant.corpus.reader import Corpus, read_corpus
from sonant.corpus.splits import split_role
from sonant.corpus.utterance import Problem, Utterance, log_problems, sanitize_id
from sonant.text.characters import split_words
from sonant.text.normalizer import TextPolicy
from sonant.text.scoring import AlignMethod, ErrorRates, UtteranceScore
from sonant.text.tokenizer import TextProcessor, Tokenizer
from sonant.utils.console import ProgressBar, log
from sonant.utils.errors import SonantError
from sonant.utils.files import atomic_write, file_lock, parse_data_path, staged_dir
from sonant.utils.pages import render_page
from sonant.utils.text_files import MAX_FILE_CHARS, peek_text, read_lines, read_text

if TYPE_CHECKING:
    from sonant.recognition.recognizer import Recognizer

_TRN_LINE = re.compile(r"(.*?)\s*\(([^()]+)\)")
_TEXT_KEYS = (
    "pred_text",
    "hypothesis",
    "hyp",
    "prediction",
    "pred",
    "text",
    "transcript",
    "transcription",
)


@dataclass(frozen=True)
class _HypothesisLine:
    where: str
    name: str
    """An utterance's id, or if there is a time, a recording's name."""
    text: str
    time: float | None = None
    channel: int | None = None
    speaker: str = ""


def read_hypotheses(
    path: Path, utterances: Sequence[Utterance], encoding: str | None = None
) -> dict[str, str]:
    """The text for each id that the file has something for."""
    index, strays = _UtteranceIndex(utterances), []
    texts: dict[str, str] = {}
    lines = list(_read_hyp_lines(path, encoding))
    for line in sorted(lines, key=lambda line: line.time or 0):
        if (found := index.find(line)) is None:
            strays.append(Problem(line.name, line.where, "it matches no one utterance."))
        elif line.time is None and found in texts:
            raise SonantError(f"{line.where}: {found} has a hypothesis already. Remove one.")
        else:
            texts[found] = f"{texts.get(found, '')} {line.text}".strip()
    if not texts:
        example = f"Its first is '{lines[0].name}'" if lines else "It is empty"
        raise SonantError(
            f"{path}: none of its ids is in the data. {example}, and the data has ids like "
            f"'{utterances[0].id}'. Check the split, and write each line as: id text"
        )
    log_problems(strays, "Hypotheses that were not scored")
    # A file of timed words has no way to write that a stretch was empty.
    return (
        dict.fromkeys(index.ids_in_recordings(lines), "") if lines[0].time is not None else {}
    ) | texts


def _read_hyp_lines(path: Path, encoding: str | None) -> Iterator[_HypothesisLine]:
    if looks_like_json(peek_text(path)):
        yield from _read_json_hyps(path, encoding)
        return
    if path.suffix.lower() == ".stm":
        for annotation in read_stm(path, read_text(path, encoding)):
            for problem in annotation.problems:
                raise SonantError(str(problem))
            for one in annotation.tiers[0].segments:
                time, name = (one.start + one.end) / 2, annotation.media[0].names[0]
                yield _HypothesisLine(one.where, name, one.text, time, one.channel, one.speaker)
        return
    if path.suffix.lower() == ".ctm":
        for where, name, channel, timed in read_ctm(path, encoding):
            yield _HypothesisLine(where, name, timed.label, (timed.start + timed.end) / 2, channel)
        return
    lines = [(where, line) for where, line in read_lines(path, encoding) if line[:2] != ";;"]
    is_trn = path.suffix.lower() == ".trn" or all(line[-1] == ")" for _, line in lines)
    for where, line in lines:
        try:
            if is_trn:
                if not (match := _TRN_LINE.fullmatch(line)):
                    raise ValueError("write it as: text (id)")
                yield _HypothesisLine(where, match[2].strip(), keep_first_alternatives(match[1]))
            else:
                name, text = line.split("\t", 1) if "\t" in line else split_first_word(line)
                yield _HypothesisLine(where, name, text)
        except ValueError as error:
            raise SonantError(f"{where}: {error}") from None


def _read_json_hyps(path: Path, encoding: str | None) -> Iterator[_HypothesisLine]:
    for item in read_json_records(path, encoding, MAX_FILE_CHARS):  # A line may hold hours.
        if isinstance(item, Problem):
            raise SonantError(str(item))
        where, fields = item[0], scalar_fields(item[1])
        name = fields.get("id") or next(
            (fields[key] for key in fields if is_audio_heading(key)), ""
        )
        text = next((fields.get(key, "") for key in _TEXT_KEYS if key in item[1]), None)
        if not name or text is None:
            raise SonantError(f"{where}: it needs an 'id' and a 'text'. Add them.")
        time = None
        if "id" not in fields and "offset" in fields and "duration" in fields:
            with suppress(ValueError):
                time = float(fields["offset"]) + float(fields["duration"]) / 2
        yield _HypothesisLine(where, name, text, time)


def _path_parts(name: str) -> list[str]:
    return re.split(r"[/\\]", strip_audio_suffix(name))


class _UtteranceIndex:
    def __init__(self, utterances: Sequence[Utterance]) -> None:
        self._ids = {sanitize_id(one.id): one.id for one in utterances}
        self._ids |= {one.id: one.id for one in utterances}
        self._by_recording: dict[str, list[Utterance]] = {}
        for one in utterances:
            names = {_path_parts(str(one.audio))[-1], _path_parts(one.id)[-1]}
            for name in names | set(map(sanitize_id, names)):
                self._by_recording.setdefault(name, []).append(one)
        self._recording = cache(self._match_recording)

    def _match_recording(self, name: str) -> list[Utterance]:
        """The utterances of the one recording whose path or id ends most like `name`."""
        steps = _path_parts(name)[::-1]
        near = self._by_recording.get(steps[0], [])

        def likeness(one: Utterance) -> int:
            own = (_path_parts(text)[::-1] for text in (str(one.audio), one.id))
            return max(sum(takewhile(bool, map(operator.eq, steps, other))) for other in own)

        best = max(map(likeness, near), default=0)
        near = [one for one in near if likeness(one) == best]
        return near if len({one.audio.source for one in near}) == 1 else []

    def ids_in_recordings(self, lines: Sequence[_HypothesisLine]) -> list[str]:
        """The ids of the utterances in the recordings that these lines are about."""
        return [one.id for name in {line.name for line in lines} for one in self._recording(name)]

    def find(self, line: _HypothesisLine) -> str | None:
        if line.time is None and line.name in self._ids:
            return self._ids[line.name]
        near = self._recording(line.name)
        if line.time is None:
            return near[0].id if len(near) == 1 else None
        time = line.time

        def distance(one: Utterance) -> tuple[bool, float, bool]:
            start, channel = one.audio.offset, one.audio.channel
            end = time if one.audio.duration is None else start + one.audio.duration
            other_channel = None not in (channel, line.channel) and channel != line.channel
            other_speaker = one.labels.get("speaker") != line.speaker
            return other_channel, max(start - time, time - end, 0), other_speaker

        return min(near, key=distance).id if near else None


@dataclass(frozen=True)
class Evaluation:
    """Rates are in percent."""

    data: str
    wer: float
    cer: float
    utterances: int
    words: int
    failed: int
    """Utterances that could not be decoded. All their words count as deleted."""
    audio_seconds: float
    decode_seconds: float
    wer_interval: tuple[float, float]
    """The 95% interval, as is `cer_interval`."""
    cer_interval: tuple[float, float]
    substitutions: int
    deletions: int
    insertions: int
    sentence_accuracy: float
    """The share of the utterances that have no error."""
    bleu: float
    scored_as: str
    """What the "words" are: words, characters, or phones, whose WER is the PER."""
    left_out: int = 0
    """Utterances of the corpus that are not scored, because the model was trained on them or on
    another reading of their sentence."""
    trained_on: int = 0
    """Those that are scored although it was trained on them, as is done only on request."""
    validated_on: int = 0
    """Those that are scored, and that it was selected or tuned on."""
    by: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    """For each label that was asked for, each value's scores."""
    look_ahead_seconds: float | None = None
    """This and the rest are known only for a stream."""
    delay_median_seconds: float | None = None
    """From a word's end until it appears for good."""
    delay_p90_seconds: float | None = None
    delay_words: int | None = None
    word_ends: str | None = None
    """Where they came from: the `aligner`, the `corpus`, or the `model` with whole utterances."""


def evaluate(
    recognizer: "Recognizer",
    data: str | os.PathLike[str],
    *,
    by: Sequence[str] = (),
    reading: Reading | None = None,
    stream: bool = False,
    aligner: "Recognizer | None" = None,
    include_training: bool = False,
) -> Evaluation:
    """Score on the split that `data` names; without one, on its test split, or all of it.
    What the model was trained on is scored only with `include_training`, or as `DATA:train`.
    With `stream`, also time the words against their ends, which an offline `aligner` finds."""
    references = ReferenceSet.for_model(
        read_corpus(data, "test", reading), recognizer, include_training
    )
    scored = references.score_recognizer(recognizer, stream, aligner)
    return scored.to_evaluation([by] if isinstance(by, str) else by)


@dataclass(frozen=True)
class SystemScores:
    """One system's output on one corpus."""

    references: "ReferenceSet"
    scores: ErrorRates
    failed: int
    audio_seconds: float = 0.0
    decode_seconds: float = 0.0
    latency: dict[str, Any] = field(default_factory=dict)

    def scores_by_label(self, label: str) -> dict[str, ErrorRates]:
        utterances = self.references.utterances
        groups: dict[str, list[UtteranceScore]] = {}
        values = label_values(utterances, label, f"--by {label}")
        for value, comparison in zip(values, self.scores.comparisons, strict=True):
            groups.setdefault(value, []).append(comparison)
        return {value: ErrorRates(groups[value]) for value in sorted(groups)}

    def to_evaluation(self, by: Sequence[str] = ()) -> Evaluation:
        units = self.references.spelling.tokenizer
        return Evaluation(
            data=self.references.source,
            failed=self.failed,
            audio_seconds=self.audio_seconds,
            decode_seconds=self.decode_seconds,
            scored_as=units.scored_as or ("characters" if self.scores.is_by_character else "words"),
            by={
                label: {
                    value: _score_metrics(one) for value, one in self.scores_by_label(label).items()
                }
                for label in by
            },
            **_score_metrics(self.scores),
            **self.references.overlap_counts,
            **self.latency,
        )


def _score_metrics(scores: ErrorRates) -> dict[str, Any]:
    names = (
        "wer",
        "cer",
        "words",
        "substitutions",
        "deletions",
        "insertions",
        "sentence_accuracy",
        "bleu",
    )
    figures = {name: getattr(scores, name) for name in names}
    intervals = {"wer_interval": scores.wer_interval(), "cer_interval": scores.cer_interval()}
    return figures | {"utterances": len(scores.comparisons), **intervals}


class ReferenceSet:
    """A corpus's transcripts, normalised once for every system that is scored on them."""

    def __init__(
        self,
        corpus: Corpus,
        spelling: TextProcessor | TextPolicy,
        method: AlignMethod = "levenshtein",
    ) -> None:
        if isinstance(spelling, TextPolicy):
            spelling = TextProcessor(spelling, Tokenizer([]))
        self.source, self.spelling, self._method = corpus.source, spelling, method
        self.overlap_counts: dict[str, Any] = {}
        """The counts `left_out`, `trained_on` and `validated_on` of an `Evaluation`."""
        self._left_out: list[Utterance] = []
        self._missing_audio: dict[str, Problem] = {}
        candidates, unscored = list(corpus.utterances), []
        for number, problem in enumerate(corpus.problems):
            if problem.text:  # It has a transcript, so it counts even though it has no audio.
                name = problem.id or f"entry-{number}"
                candidates.append(Utterance(name, AudioSpan.of(b""), problem.text))
                self._missing_audio[name] = problem
            else:
                unscored.append(problem)
        if spelling.tokenizer.scored_as:
            written = (one.transcript(spelling.transcript) or "" for one in candidates)
            spelling.tokenizer.prefetch(map(spelling.normalize, written))
        self.utterances, self._refs = [], []
        for utterance in candidates:
            if (text := spelling.reference(utterance.transcript(spelling.transcript))) is None:
                unscored.append(utterance.problem("it has no transcript. Add one."))
            else:
                self.utterances.append(utterance)
                self._refs.append(text)
        if not any(self._refs):
            raise SonantError(f"{self.source} has no transcripts to score against. Add them.")
        log_problems(unscored, "Entries that cannot be scored")

    @classmethod
    def for_model(
        cls,
        corpus: Corpus,
        recognizer: "Recognizer",
        include_training: bool = False,
        method: AlignMethod = "levenshtein",
    ) -> "ReferenceSet":
        """Of the utterances that are new to the model, unless its training data is asked for."""
        from sonant.recognition.leakage import TrainingOverlap, get_training_record

        found = TrainingOverlap.find(get_training_record(recognizer.model), corpus.utterances)
        is_asked = (
            include_training or split_role(parse_data_path(corpus.source)[1] or "") == "train"
        )
        left_out = [] if is_asked else found.trained + found.known_sentences
        if left_out and not any(utterance.text or utterance.labels for utterance in found.unseen):
            raise SonantError(
                f"The model was trained on all of {corpus.source}, so a score on it would say "
                "nothing about new speech. Name other recordings, or pass --include-training."
            )
        if len(left_out) > len(found.unseen):  # An entry with no audio was then meant for training.
            corpus = replace(
                corpus, problems=[replace(item, text=None) for item in corpus.problems]
            )
        if left_out:
            corpus = replace(corpus, utterances=found.unseen)
        if count := sum(map(is_pseudo_labeled, corpus.utterances)):
            log.warning("A model wrote %d of the references, so they may be wrong too.", count)
        references = cls(corpus, recognizer.head.spelling, method)
        references._left_out = left_out
        references.overlap_counts = {
            "left_out": len(left_out),
            "trained_on": len(found.trained) * is_asked,
            "validated_on": len(found.validated),
        }
        return references

    def _score(self, heard: Sequence[str | Problem], heading: str) -> SystemScores:
        failures = [one for one in heard if isinstance(one, Problem)]
        log_problems(failures, f"{heading}, which count as deleted")
        texts = (
            "" if isinstance(one, Problem) else self.spelling.for_scoring(one) for one in heard
        )
        rows = zip(self.utterances, self._refs, texts, strict=True)
        scores = ErrorRates(
            UtteranceScore(one.id, said, text, self._method) for one, said, text in rows
        )
        return SystemScores(self, scores, len(failures))

    def score_recognizer(
        self, recognizer: "Recognizer", stream: bool = False, aligner: "Recognizer | None" = None
    ) -> SystemScores:
        from sonant.evaluation.latency import LatencyMeter

        if aligner and not stream:
            raise SonantError("An aligner is for timing a stream. Add --stream, or leave it out.")
        meter = LatencyMeter(recognizer, aligner, self.utterances) if stream else None
        started, audio_seconds = time.monotonic(), 0.0
        heard: list[str | Problem] = []
        results = meter.transcribe() if meter else recognizer.transcribe_corpus(self.utterances)
        with ProgressBar("Scoring") as progress:
            for utterance, result in zip(self.utterances, results, strict=True):
                if isinstance(result, SonantError):
                    heard.append(self._missing_audio.get(utterance.id) or utterance.problem(result))
                else:
                    heard.append(result.text)
                    audio_seconds += result.duration
                progress.update(len(heard) / len(self.utterances))
        seconds = time.monotonic() - started
        scored = self._score(heard, "Utterances that could not be decoded")
        delays = meter.metrics() if meter else {}
        return replace(scored, audio_seconds=audio_seconds, decode_seconds=seconds, latency=delays)

    def score_file(self, path: Path, encoding: str | None = None) -> SystemScores:
        texts = read_hypotheses(path, self.utterances + self._left_out, encoding)
        if not self.spelling.tokenizer.scored_as:  # Phones are taken as they are written.
            texts = {name: self.spelling.normalize(text) for name, text in texts.items()}
        reason = f"{path} has nothing for it."
        heard = [texts.get(one.id, one.problem(reason)) for one in self.utterances]
        return self._score(heard, "Utterances with no hypothesis")


_MAX_WORST_SHOWN = 200
_MAX_CONFUSIONS_SHOWN = 15
_MAX_EMBEDDED_SECONDS = 900.0  # Embedded for each corpus, at about 4 kB a second.


@dataclass(frozen=True)
class WerDifference:
    """One system's WER minus another's, in points."""

    against: str
    difference: float
    interval: tuple[float, float]
    p_value: float


def compare_systems(systems: Mapping[str, SystemScores]) -> dict[str, WerDifference]:
    """Each later system against the first, by paired bootstrap."""
    (first, baseline), *others = systems.items()
    return {
        name: WerDifference(
            first, one.scores.wer - baseline.scores.wer, *one.scores.compare(baseline.scores)
        )
        for name, one in others
    }


def write_html_report(
    path: Path, corpora: Sequence[Mapping[str, SystemScores]], by: Sequence[str]
) -> None:
    """`corpora` holds each corpus's systems, by name."""
    sections = [_report_section(systems, by) for systems in corpora]
    with file_lock(path):
        atomic_write(path, render_page("evaluation.html", title="Evaluation", sections=sections))


def _report_section(systems: Mapping[str, SystemScores], by: Sequence[str]) -> dict[str, Any]:
    references = next(iter(systems.values())).references
    rows = zip(*(one.scores.comparisons for one in systems.values()), strict=True)
    wrong = [
        (utterance, row)
        for utterance, row in zip(references.utterances, rows, strict=True)
        if any(one.word_errors for one in row)
    ]
    wrong.sort(key=lambda item: -max(one.word_errors for one in item[1]))
    worst, room = [], _MAX_EMBEDDED_SECONDS
    for utterance, row in wrong[:_MAX_WORST_SHOWN]:
        audio = _try_read_audio(utterance) if room > 0 else None
        room -= audio.seconds if audio else 0
        worst.append((utterance.id, _to_data_url(audio) if audio and room > 0 else None, row))
    return {
        "data": references.source,
        "summaries": {name: one.to_evaluation(by) for name, one in systems.items()},
        "differences": compare_systems(systems),
        "confusions": {
            name: one.scores.confusions.most_common(_MAX_CONFUSIONS_SHOWN)
            for name, one in systems.items()
        },
        "wrong": len(wrong),
        "worst": worst,
    }


def _try_read_audio(utterance: Utterance) -> Audio | None:
    try:
        signal = read_signal(utterance.audio)
    except AudioError:
        return None
    return signal if isinstance(signal, Audio) and signal.seconds else None


def _to_data_url(audio: Audio) -> str:
    mp3 = Audio(audio.resample(16_000), 16_000).encode("MP3")  # Every browser plays it.
    return "data:audio/mpeg;base64," + base64.b64encode(mp3).decode()


def write_trn(folder: Path, corpora: Sequence[Mapping[str, SystemScores]]) -> None:
    """`ref.trn`, and `hyp.trn`, `hyp2.trn` and so on, holding the text as it was scored."""
    files: dict[str, list[str]] = {}
    for index, systems in enumerate(corpora, start=1):
        for number, scored in enumerate(systems.values(), start=1):
            for one in scored.scores.comparisons:
                name = sanitize_id(one.id) + (f"-{index}" if len(corpora) > 1 else "")
                texts = {f"hyp{number if number > 1 else ''}": one.hypothesis}
                for file, text in (
                    texts | {"ref": one.reference} if number == 1 else texts
                ).items():
                    files.setdefault(file, []).append(" ".join([*split_words(text), f"({name})\n"]))
    with staged_dir(folder, "--trn") as staging:
        for file, lines in files.items():
            atomic_write(staging / f"{file}.trn", "".join(lines))
