"""`sonant.evaluate`: the WER and CER of a recogniser, or of a file of hypotheses, on a corpus.

A `ReferenceSet` holds a corpus's transcripts, and gives `SystemScores` for each system. Those
become an `Evaluation`, an HTML report or TRN files for sclite. The last part of this file reads
other systems' hypotheses from JSON Lines, TRN, CTM, STM or plain text.
"""

import base64
import operator
import os
import re
import time
from collections import defaultdict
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
from sonant.recognition.scoring import ErrorCalculator, error_rates_by_group
from sonant.text.characters import split_words
from sonant.text.normalizer import TextPolicy
from sonant.text.scoring import AlignMethod, ErrorRates
from sonant.text.tokenizer import TextProcessor, Tokenizer
from sonant.utils.console import ProgressBar, log
from sonant.utils.errors import SonantError
from sonant.utils.files import atomic_write, file_lock, parse_data_path, staged_dir
from sonant.utils.pages import render_page
from sonant.utils.text_files import MAX_FILE_CHARS, peek_text, read_lines, read_text

if TYPE_CHECKING:  # Scoring a file of hypotheses must not import PyTorch.
    from sonant.recognition.recognizer import Recognizer

_METRICS = "wer cer words substitutions deletions insertions sentence_accuracy bleu".split()
"""The fields of an `Evaluation` that are attributes of `ErrorRates`."""
_MAX_WORST_SHOWN = 200
_MAX_CONFUSIONS_SHOWN = 15
_MAX_EMBEDDED_SECONDS = 900.0
"""How much of each corpus's audio a report embeds, at about 4 kB a second."""
_TRN_LINE = re.compile(r"(.*?)\s*\(([^()]+)\)")
_HYP_KEYS = "pred_text hypothesis hyp prediction pred text transcript transcription".split()
"""The JSON keys that may hold a hypothesis, in order of preference."""


@dataclass(frozen=True)
class Evaluation:
    """One system's scores on one corpus, as `sonant eval --json` prints them.

    Rates are in percent. The fields from `look_ahead_seconds` on are set only for a stream.
    """

    data: str
    wer: float
    cer: float
    utterances: int
    words: int
    failed: int
    """The number of utterances that could not be decoded. All their words count as deleted."""
    audio_seconds: float
    decode_seconds: float
    wer_interval: tuple[float, float]
    """The 95% confidence interval of the WER."""
    cer_interval: tuple[float, float]
    """The 95% confidence interval of the CER."""
    substitutions: int
    deletions: int
    insertions: int
    sentence_accuracy: float
    """The percentage of the utterances that have no error."""
    bleu: float
    scored_as: str
    """What the WER counts: words, characters, or phones, in which case it is the PER."""
    left_out: int = 0
    """The number of utterances that are not scored, because the model was trained on them or on
    another reading of the same sentence."""
    trained_on: int = 0
    """The number of scored utterances that the model was trained on, which happens on request."""
    validated_on: int = 0
    """The number of scored utterances that the model was selected or tuned on."""
    by: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    """The scores for each value of each label that was asked for."""
    look_ahead_seconds: float | None = None
    """The most audio that the model waits for before it can recognise a sound."""
    delay_median_seconds: float | None = None
    """The median time from the end of a word until it appears in the results for good."""
    delay_p90_seconds: float | None = None
    """The 90th percentile of that delay."""
    delay_words: int | None = None
    """The number of words whose delay was measured."""
    word_ends: str | None = None
    """Where the words' end times came from: the `aligner`, the `corpus`, or the `model` when it
    is given whole utterances."""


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
    """Score a recogniser on the split that `data` names, or else its test split, or else all of it.

    The model's training utterances are scored only with `include_training`, or as `DATA:train`.
    `by` names labels, such as `speaker`, to break the scores down by. With `stream`, the audio is
    streamed and each word's delay is measured from its end, which an offline `aligner` can find.
    """
    corpus = read_corpus(data, "test", reading)
    references = ReferenceSet.for_model(corpus, recognizer, include_training)
    scores = references.score_recognizer(recognizer, stream, aligner)
    return scores.to_evaluation([by] if isinstance(by, str) else by)


class ReferenceSet:
    """A corpus's transcripts, normalised once for all the systems that are scored on them."""

    def __init__(
        self,
        corpus: Corpus,
        spelling: TextProcessor | TextPolicy,
        method: AlignMethod = "levenshtein",
    ) -> None:
        if isinstance(spelling, TextPolicy):
            spelling = TextProcessor(spelling, Tokenizer([]))
        self.source, self.spelling = corpus.source, spelling
        self.overlap_counts: dict[str, Any] = {}
        """The fields `left_out`, `trained_on` and `validated_on` of an `Evaluation`."""
        self._left_out: list[Utterance] = []
        self._missing_audio: dict[str, Problem] = {}
        candidates, unscored = list(corpus.utterances), []
        for index, problem in enumerate(corpus.problems):
            if problem.text:  # It has a transcript, so it counts even though it has no audio.
                utt_id = problem.id or f"entry-{index}"
                candidates.append(Utterance(utt_id, AudioSpan.of(b""), problem.text))
                self._missing_audio[utt_id] = problem
            else:
                unscored.append(problem)
        if spelling.tokenizer.scored_as:
            texts = (utt.transcript(spelling.transcript) or "" for utt in candidates)
            spelling.tokenizer.prefetch(map(spelling.normalize, texts))
        self.utterances: list[Utterance] = []
        for utt in candidates:
            if utt.transcript(spelling.transcript) is None:
                unscored.append(utt.problem("it has no transcript. Add one."))
            else:
                self.utterances.append(utt)
        self._calculator = ErrorCalculator(spelling, self.utterances, method)
        if not any(self._calculator.refs):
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
        """Return the references without the model's training data, unless that is asked for."""
        from sonant.recognition.leakage import TrainingOverlap, get_training_record

        overlap = TrainingOverlap.find(get_training_record(recognizer.model), corpus.utterances)
        if split_role(parse_data_path(corpus.source)[1] or "") == "train":
            include_training = True
        left_out = [] if include_training else overlap.trained + overlap.known_sentences
        if left_out and not any(utt.text or utt.labels for utt in overlap.unseen):
            raise SonantError(
                f"The model was trained on all of {corpus.source}, so a score on it would say "
                "nothing about new speech. Name other recordings, or pass --include-training."
            )
        if len(left_out) > len(overlap.unseen):
            # This is mostly training data, so entries with no audio were meant for training too.
            problems = [replace(problem, text=None) for problem in corpus.problems]
            corpus = replace(corpus, problems=problems)
        if left_out:
            corpus = replace(corpus, utterances=overlap.unseen)
        if count := sum(map(is_pseudo_labeled, corpus.utterances)):
            log.warning("A model wrote %d of the references, so they may be wrong too.", count)
        references = cls(corpus, recognizer.head.spelling, method)
        references._left_out = left_out
        references.overlap_counts = {
            "left_out": len(left_out),
            "trained_on": len(overlap.trained) if include_training else 0,
            "validated_on": len(overlap.validated),
        }
        return references

    def score_recognizer(
        self, recognizer: "Recognizer", stream: bool = False, aligner: "Recognizer | None" = None
    ) -> "SystemScores":
        """Transcribe and score the utterances. With `stream`, measure the words' delay too."""
        from sonant.evaluation.latency import LatencyMeter

        if aligner and not stream:
            raise SonantError("An aligner is for timing a stream. Add --stream, or leave it out.")
        recognizer = recognizer.with_punctuation(False)  # The references are normalised.
        meter = LatencyMeter(recognizer, aligner, self.utterances) if stream else None
        start_time, audio_seconds = time.monotonic(), 0.0
        hyps: list[str | Problem] = []
        results = meter.transcribe() if meter else recognizer.transcribe_corpus(self.utterances)
        with ProgressBar("Scoring") as progress:
            for utt, result in zip(self.utterances, results, strict=True):
                if isinstance(result, SonantError):
                    hyps.append(self._missing_audio.get(utt.id) or utt.problem(result))
                else:
                    hyps.append(result.text)
                    audio_seconds += result.duration
                progress.update(len(hyps) / len(self.utterances))
        seconds = time.monotonic() - start_time
        scores = self._score(hyps, "Utterances that could not be decoded")
        latency = meter.metrics() if meter else {}
        return replace(scores, audio_seconds=audio_seconds, decode_seconds=seconds, latency=latency)

    def score_file(self, path: Path, encoding: str | None = None) -> "SystemScores":
        """Score the hypotheses that another system wrote to a file."""
        texts = read_hypotheses(path, self.utterances + self._left_out, encoding)
        if not self.spelling.tokenizer.scored_as:  # Phones are taken as they are written.
            texts = {utt_id: self.spelling.normalize(text) for utt_id, text in texts.items()}
        reason = f"{path} has nothing for it."
        hyps = [texts.get(utt.id, utt.problem(reason)) for utt in self.utterances]
        return self._score(hyps, "Utterances with no hypothesis")

    def _score(self, hyps: Sequence[str | Problem], failure_heading: str) -> "SystemScores":
        """Score a hypothesis for each utterance. A `Problem` is logged, and scored as empty."""
        failures = [hyp for hyp in hyps if isinstance(hyp, Problem)]
        log_problems(failures, f"{failure_heading}, which count as deleted")
        texts = ("" if isinstance(hyp, Problem) else hyp for hyp in hyps)
        return SystemScores(self, ErrorRates(self._calculator.score(texts)), len(failures))


@dataclass(frozen=True)
class SystemScores:
    """One system's hypotheses for one corpus, aligned with the references and scored."""

    references: ReferenceSet
    scores: ErrorRates
    failed: int
    audio_seconds: float = 0.0
    decode_seconds: float = 0.0
    latency: dict[str, Any] = field(default_factory=dict)

    def to_evaluation(self, by: Sequence[str] = ()) -> Evaluation:
        """Summarise the scores, overall and for each value of the labels in `by`."""
        references, by_label = self.references, {}
        for label in by:
            values = label_values(references.utterances, label, f"--by {label}")
            groups = error_rates_by_group(self.scores.comparisons, values)
            by_label[label] = {value: _to_metrics(scores) for value, scores in groups.items()}
        text_unit = "characters" if self.scores.is_by_character else "words"
        return Evaluation(
            data=references.source,
            failed=self.failed,
            audio_seconds=self.audio_seconds,
            decode_seconds=self.decode_seconds,
            scored_as=references.spelling.tokenizer.scored_as or text_unit,
            by=by_label,
            **_to_metrics(self.scores),
            **references.overlap_counts,
            **self.latency,
        )


def _to_metrics(scores: ErrorRates) -> dict[str, Any]:
    metrics = {name: getattr(scores, name) for name in _METRICS}
    intervals = {"wer_interval": scores.wer_interval(), "cer_interval": scores.cer_interval()}
    return metrics | {"utterances": len(scores.comparisons)} | intervals


Systems = Mapping[str, SystemScores]
"""The scores of several systems on one corpus, by the systems' names."""


@dataclass(frozen=True)
class WerDifference:
    """One system's WER minus another's, in percentage points, with its 95% interval."""

    against: str
    difference: float
    interval: tuple[float, float]
    p_value: float


def compare_systems(systems: Systems) -> dict[str, WerDifference]:
    """Compare each later system with the first, by paired bootstrap."""
    (baseline_name, baseline), *others = [(name, systems[name].scores) for name in systems]
    return {
        name: WerDifference(baseline_name, scores.wer - baseline.wer, *scores.compare(baseline))
        for name, scores in others
    }


def write_html_report(path: Path, corpora: Sequence[Systems], by: Sequence[str]) -> None:
    """Write a page with each corpus's scores, commonest confusions and worst utterances."""
    sections = [_report_section(systems, by) for systems in corpora]
    with file_lock(path):
        atomic_write(path, render_page("evaluation.html", title="Evaluation", sections=sections))


def _report_section(systems: Systems, by: Sequence[str]) -> dict[str, Any]:
    references = next(iter(systems.values())).references
    # A row holds each system's score for one utterance.
    rows = list(zip(*(system.scores.comparisons for system in systems.values()), strict=True))
    errors = [max(score.word_errors for score in row) for row in rows]
    wrong = sorted((i for i in range(len(rows)) if errors[i]), key=lambda i: -errors[i])
    worst, seconds_left = [], _MAX_EMBEDDED_SECONDS
    for i in wrong[:_MAX_WORST_SHOWN]:
        utt = references.utterances[i]
        audio = _try_read_audio(utt) if seconds_left > 0 else None
        seconds_left -= audio.seconds if audio else 0
        worst.append((utt.id, _to_data_url(audio) if audio and seconds_left > 0 else None, rows[i]))
    return {
        "data": references.source,
        "summaries": {name: system.to_evaluation(by) for name, system in systems.items()},
        "differences": compare_systems(systems),
        "confusions": {
            name: system.scores.confusions.most_common(_MAX_CONFUSIONS_SHOWN)
            for name, system in systems.items()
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


def write_trn(folder: Path, corpora: Sequence[Systems]) -> None:
    """Write the text as it was scored to `ref.trn`, `hyp.trn`, `hyp2.trn` and so on, for sclite."""
    files: dict[str, list[str]] = defaultdict(list)
    for corpus_number, systems in enumerate(corpora, start=1):
        id_suffix = f"-{corpus_number}" if len(corpora) > 1 else ""
        for number, system in enumerate(systems.values(), start=1):
            for score in system.scores.comparisons:
                ending = f"({sanitize_id(score.id)}{id_suffix})\n"
                hyp_line = " ".join([*split_words(score.hypothesis), ending])
                files["hyp" if number == 1 else f"hyp{number}"].append(hyp_line)
                if number == 1:
                    files["ref"].append(" ".join([*split_words(score.reference), ending]))
    with staged_dir(folder, "--trn") as staging:
        for name, lines in files.items():
            atomic_write(staging / f"{name}.trn", "".join(lines))


@dataclass(frozen=True)
class _HypothesisLine:
    """One entry of a file of hypotheses: an utterance's text, or some words at a time."""

    where: str
    name: str
    """An utterance's id or, if there is a `time`, a recording's name."""
    text: str
    time: float | None = None
    """The middle of the word or segment, in seconds."""
    channel: int | None = None
    speaker: str = ""


def read_hypotheses(
    path: Path, utterances: Sequence[Utterance], encoding: str | None = None
) -> dict[str, str]:
    """Read another system's output, and return the hypotheses by the ids of their utterances."""
    index, unmatched = _UtteranceIndex(utterances), []
    texts: dict[str, str] = {}
    lines = list(_read_hyp_lines(path, encoding))
    for line in sorted(lines, key=lambda line: line.time or 0):
        utt_id = index.find(line)
        if utt_id is None:
            unmatched.append(Problem(line.name, line.where, "it matches no single utterance."))
        elif line.time is None and utt_id in texts:
            raise SonantError(f"{line.where}: {utt_id} has a hypothesis already. Remove one.")
        else:
            texts[utt_id] = f"{texts.get(utt_id, '')} {line.text}".strip()
    if not texts:
        example = f"Its first is '{lines[0].name}'" if lines else "It is empty"
        raise SonantError(
            f"{path}: none of its ids is in the data. {example}, and the data has ids like "
            f"'{utterances[0].id}'. Check the split, and write each line as: id text"
        )
    log_problems(unmatched, "Hypotheses that were not scored")
    if lines[0].time is None:
        return texts
    # A file of timed words has no way to say that an utterance's hypothesis is empty.
    return dict.fromkeys(index.ids_in_recordings(lines), "") | texts


def _read_hyp_lines(path: Path, encoding: str | None) -> Iterator[_HypothesisLine]:
    if looks_like_json(peek_text(path)):
        yield from _read_json_hyps(path, encoding)
    elif path.suffix.lower() == ".stm":
        for annotation in read_stm(path, read_text(path, encoding)):
            if annotation.problems:
                raise SonantError(str(annotation.problems[0]))
            for seg in annotation.tiers[0].segments:
                name, middle = annotation.media[0].names[0], (seg.start + seg.end) / 2
                yield _HypothesisLine(seg.where, name, seg.text, middle, seg.channel, seg.speaker)
    elif path.suffix.lower() == ".ctm":
        for where, name, channel, word in read_ctm(path, encoding):
            yield _HypothesisLine(where, name, word.label, (word.start + word.end) / 2, channel)
    else:
        yield from _read_text_hyps(path, encoding)


def _read_text_hyps(path: Path, encoding: str | None) -> Iterator[_HypothesisLine]:
    """Read lines of `text (id)`, which is TRN, or of `id text`, as Kaldi writes."""
    lines = [(where, line) for where, line in read_lines(path, encoding) if line[:2] != ";;"]
    is_trn = path.suffix.lower() == ".trn" or all(line[-1] == ")" for _, line in lines)
    for where, line in lines:
        try:
            if not is_trn:
                name, text = line.split("\t", 1) if "\t" in line else split_first_word(line)
            elif match := _TRN_LINE.fullmatch(line):
                name, text = match[2].strip(), keep_first_alternatives(match[1])
            else:
                raise ValueError("write it as: text (id)")
        except ValueError as error:
            raise SonantError(f"{where}: {error}") from None
        yield _HypothesisLine(where, name, text)


def _read_json_hyps(path: Path, encoding: str | None) -> Iterator[_HypothesisLine]:
    for item in read_json_records(path, encoding, MAX_FILE_CHARS):  # A line may hold hours.
        if isinstance(item, Problem):
            raise SonantError(str(item))
        where, record = item
        fields = scalar_fields(record)
        audio = next((fields[key] for key in fields if is_audio_heading(key)), "")
        name = fields.get("id") or audio
        text = next((fields.get(key, "") for key in _HYP_KEYS if key in record), None)
        if not name or text is None:
            raise SonantError(f"{where}: it needs an 'id' and a 'text'. Add them.")
        middle = None
        if "id" not in fields and "offset" in fields and "duration" in fields:
            with suppress(ValueError):
                middle = float(fields["offset"]) + float(fields["duration"]) / 2
        yield _HypothesisLine(where, name, text, middle)


def _path_parts(name: str) -> list[str]:
    return re.split(r"[/\\]", strip_audio_suffix(name))


def _common_suffix_length(path: str, other: str) -> int:
    """Count the trailing components that two paths share."""
    are_equal = map(operator.eq, reversed(_path_parts(path)), reversed(_path_parts(other)))
    return sum(takewhile(bool, are_equal))


class _UtteranceIndex:
    """Finds the utterance that a hypothesis is for, by its id or by its recording and time."""

    def __init__(self, utterances: Sequence[Utterance]) -> None:
        self._ids = {sanitize_id(utt.id): utt.id for utt in utterances}
        self._ids |= {utt.id: utt.id for utt in utterances}
        self._by_file_name: dict[str, list[Utterance]] = {}
        for utt in utterances:
            names = {_path_parts(str(utt.audio))[-1], _path_parts(utt.id)[-1]}
            for name in names | set(map(sanitize_id, names)):
                self._by_file_name.setdefault(name, []).append(utt)
        self._recording = cache(self._match_recording)

    def find(self, line: _HypothesisLine) -> str | None:
        """Return the id of the line's utterance. A timed line goes to the nearest in time."""
        if line.time is None and line.name in self._ids:
            return self._ids[line.name]
        candidates, middle = self._recording(line.name), line.time
        if middle is None:
            return candidates[0].id if len(candidates) == 1 else None

        def distance(utt: Utterance) -> tuple[bool, float, bool]:
            start, channel = utt.audio.offset, utt.audio.channel
            end = middle if utt.audio.duration is None else start + utt.audio.duration
            is_other_channel = None not in (channel, line.channel) and channel != line.channel
            is_other_speaker = utt.labels.get("speaker") != line.speaker
            return is_other_channel, max(start - middle, middle - end, 0), is_other_speaker

        return min(candidates, key=distance).id if candidates else None

    def ids_in_recordings(self, lines: Sequence[_HypothesisLine]) -> list[str]:
        """Return the ids of all the utterances in the recordings that these lines name."""
        return [utt.id for name in {line.name for line in lines} for utt in self._recording(name)]

    def _match_recording(self, name: str) -> list[Utterance]:
        """Return the utterances of the one recording whose path or id ends most like `name`."""

        def similarity(utt: Utterance) -> int:
            return max(_common_suffix_length(name, path) for path in (str(utt.audio), utt.id))

        candidates = self._by_file_name.get(_path_parts(name)[-1], [])
        best = max(map(similarity, candidates), default=0)
        candidates = [utt for utt in candidates if similarity(utt) == best]
        return candidates if len({utt.audio.source for utt in candidates}) == 1 else []
