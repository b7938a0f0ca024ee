"""Parting timed things at the best breaks, until each group will do.

Timed words as subtitles that can be read: two short lines at a time, parted at pauses.

Transcripts and alignments as the text of each output format.
"""

import itertools
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rich.cells import cell_len

from sonant.audio.io import AudioSpan
from sonant.corpus.annotations.tiers import Segment, SegmentsByTier
from sonant.corpus.annotations.writers import format_elan, format_srt, format_textgrid, format_vtt
from sonant.corpus.formats.columns import strip_audio_suffix
from sonant.corpus.utterance import Utterance, sanitize_id
from sonant.recognition.transcript import Alignment, Transcript, Word
from sonant.text.characters import join_words
from sonant.utils.console import escape_control_chars
from sonant.utils.errors import SonantError


def split_at_pauses(
    merits: NDArray[np.float64], needs_parting: Callable[[int, int], bool]
) -> Iterator[tuple[int, int]]:
    """Groups in order, each as its first item and one past its last. `merits[i]` is how good a
    break after item i would be. Of breaks that are about as good, the middle one is taken."""
    waiting = [(0, len(merits) + 1)]
    while waiting:
        first, last = waiting.pop()
        if last - first > 1 and needs_parting(first, last):
            off_centre = np.abs(np.linspace(-1, 1, last - first + 1)[1:-1])
            at = first + 1 + int((merits[first : last - 1] - 0.1 * off_centre**2).argmax())
            waiting += [(at, last), (first, at)]
        else:
            yield first, last


MAX_LINE_COLUMNS = 42
_MAX_CUE_SECONDS, _MIN_CUE_SECONDS, _CUE_PADDING_SECONDS = 7.0, 1.0, 0.3
_CUE_BREAK_SECONDS = 1.0
_PUNCTUATION_BONUS = {r"[.?!…。？！।؟]\W*$": 0.6, r"[,;:—，、；،]\W*$": 0.2}  # As seconds of pause.


def make_subtitle_cues(words: Sequence[Word], duration: float) -> list[Segment]:
    if not (words := [piece for word in words for piece in _split_long_word(word)]):
        return []
    texts = [word.word for word in words]
    pauses = np.array([word.start for word in words[1:]]) - [word.end for word in words[:-1]]
    marks = [
        sum(merit for mark, merit in _PUNCTUATION_BONUS.items() if re.search(mark, one))
        for one in texts
    ]

    def is_too_long(first: int, last: int) -> bool:
        return (
            words[last - 1].end - words[first].start > _MAX_CUE_SECONDS
            or pauses[first : last - 1].max() >= _CUE_BREAK_SECONDS
            or not _wrap_cue(texts[first:last])
        )

    cues = []
    for first, last in split_at_pauses(pauses + marks[:-1], is_too_long):
        start, end = words[first].start, words[last - 1].end
        limit = words[last].start if last < len(words) else duration
        end = max(end, min(max(end + _CUE_PADDING_SECONDS, start + _MIN_CUE_SECONDS), limit))
        cues.append(Segment(start, end, _wrap_cue(texts[first:last]) or texts[first]))
    return cues


def _wrap_cue(words: list[str]) -> str | None:
    """One line, or the two most even, or `None` if they do not fit."""
    if (width := cell_len(whole := join_words(words))) <= MAX_LINE_COLUMNS:
        return whole
    if width > 2 * MAX_LINE_COLUMNS + 1 or len(words) == 1:
        return None
    pairs = ((join_words(words[:at]), join_words(words[at:])) for at in range(1, len(words)))
    best = min(pairs, key=lambda pair: max(map(cell_len, pair)))
    return "\n".join(best) if max(map(cell_len, best)) <= MAX_LINE_COLUMNS else None


def _split_long_word(word: Word) -> Iterator[Word]:
    """In a script without spaces a "word" can be a sentence. Its pieces share its time evenly."""
    text, count = word.word, math.ceil(cell_len(word.word) / (MAX_LINE_COLUMNS // 2))
    if count <= 2:
        yield word
        return
    cuts = [
        at for at, letter in enumerate(text) if not at or unicodedata.category(letter)[0] != "M"
    ]
    bounds = [*cuts[:: max(len(cuts) // count, 1)], len(text)]
    times = np.interp(bounds, (0, len(text)), (word.start, word.end)).round(3).tolist()
    for at in range(len(bounds) - 1):
        yield Word(text[bounds[at] : bounds[at + 1]], times[at], times[at + 1], word.confidence)


RecognitionResult = Transcript | Alignment | SonantError
UtteranceResults = Sequence[tuple[Utterance, RecognitionResult]]

_MAX_UNTIMED_WORDS, _UNTIMED_WORD_SECONDS = 8, 0.6  # A longer run of them was probably never said.
_CONTROL_CHARS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class FormatOptions:
    has_ids: bool = True
    """Whether a line of plain text starts with its id."""
    by_token: bool = False
    """Whether CTM has a line for each token."""
    token_tier: str = "tokens"
    folder: Path = Path()
    """Where the text will be saved."""


@dataclass(frozen=True)
class OutputFormat:
    suffix: str
    render: Callable[[UtteranceResults, FormatOptions], str]
    per_recording: bool = True
    """Whether it is about one recording, and not lines that can be joined to any others."""


def recording_name(utterance: Utterance) -> str:
    """Its id if it is the whole recording, and otherwise the file's name."""
    span = utterance.audio
    if span.offset or span.duration is not None or span.channel is not None:
        return strip_audio_suffix(Path(str(span)).name)
    return strip_audio_suffix(utterance.id)


def _format_txt(results: UtteranceResults, style: FormatOptions) -> str:
    lines = []
    for utterance, result in results:
        name = " ".join(escape_control_chars(utterance.id).split()) + "\t" if style.has_ids else ""
        lines.append(f"{name}{'' if isinstance(result, SonantError) else result.text}\n")
    return "".join(lines)


def _format_jsonl(results: UtteranceResults, _: FormatOptions) -> str:
    return "".join(json.dumps(to_json_record(*pair), ensure_ascii=False) + "\n" for pair in results)


def to_json_record(utterance: Utterance, result: RecognitionResult) -> dict[str, object]:
    record: dict[str, object] = {"id": utterance.id, "audio": str(utterance.audio)}
    if utterance.audio.offset:
        record["offset"] = utterance.audio.offset
    if utterance.audio.channel is not None:
        record["channel"] = utterance.audio.channel
    if isinstance(result, SonantError):
        return record | {"duration": 0.0, "text": "", "words": [], "error": str(result)}
    words = [asdict(word) for word in result.words]
    record |= {"duration": result.duration, "text": result.text, "words": words}
    if result.lost:
        record["lost"] = result.lost
    if isinstance(result, Alignment):
        record["mismatches"] = result.mismatches
    elif result.alternatives:
        record["alternatives"] = [
            {"text": one.text, "score": one.score} for one in result.alternatives
        ]
    return record


def _timed_words(
    utterance: Utterance, result: RecognitionResult, by_token: bool = False
) -> list[Word]:
    """On the clock of the whole recording, and without the words that were given no time."""
    words: Sequence[Word] = () if isinstance(result, SonantError) else result.words
    if isinstance(result, Alignment):
        tokens = [token for word in result.words for token in word.tokens]
        words = tokens if by_token else [word for word in result.words if word.tokens]
    offset = utterance.audio.offset
    return [
        Word(
            _CONTROL_CHARS.sub("", word.word),
            *(round(offset + word.start, 3), round(offset + word.end, 3), word.confidence),
        )
        for word in words
    ]


def _end_time(results: UtteranceResults) -> float:
    ends = (one.audio.offset + getattr(result, "duration", 0.0) for one, result in results)
    return round(max(ends), 3)


def _format_ctm(results: UtteranceResults, style: FormatOptions) -> str:
    lines = []
    for utterance, result in results:
        name, channel = (
            sanitize_id(escape_control_chars(recording_name(utterance))),
            utterance.audio.channel or 0,
        )
        start = f"{re.sub('^;', '_', name)} {'AB'[channel] if channel < 2 else channel + 1}"
        for word in _timed_words(utterance, result, style.by_token):
            times = f"{word.start:.3f} {word.end - word.start:.3f}"
            lines.append(f"{start} {times} {'_'.join(word.word.split())} {word.confidence:.2f}\n")
    return "".join(lines)


def _fill_missing_times(result: RecognitionResult) -> RecognitionResult:
    """Subtitles need a few words with no time, such as a number, so those get some of the gap."""
    if not isinstance(result, Alignment):
        return result
    words: list[Word] = []
    groups = [list(run) for _, run in itertools.groupby(result.words, lambda word: not word.tokens)]
    for at, run in enumerate(groups):
        if run[0].tokens:
            words += run
        elif len(run) <= _MAX_UNTIMED_WORDS:
            start, end = (
                run[0].start,
                groups[at + 1][0].start if groups[at + 1 :] else result.duration,
            )
            start = start if at else max(end - _UNTIMED_WORD_SECONDS * len(run), 0)
            step = min((end - start) / len(run), _UNTIMED_WORD_SECONDS)
            words += [
                Word(one.word, start + n * step, start + (n + 1) * step, 0)
                for n, one in enumerate(run)
            ]
    return Transcript(tuple(words), result.duration)


def _collect_cues(results: UtteranceResults) -> list[Segment]:
    pairs = [(utterance, _fill_missing_times(result)) for utterance, result in results]
    cues = [
        cue for pair in pairs for cue in make_subtitle_cues(_timed_words(*pair), _end_time([pair]))
    ]
    return sorted(cues, key=lambda cue: cue.start)


def format_subtitles(transcript: Transcript, kind: str) -> str:
    """`kind` is srt or vtt."""
    return OUTPUT_FORMATS[kind].render(
        [(Utterance("", AudioSpan.of(b"")), transcript)], FormatOptions()
    )


def _make_tiers(results: UtteranceResults, style: FormatOptions) -> SegmentsByTier:
    """Several speakers' are named as the Montreal Forced Aligner names them."""
    voices = [_speaker_name(utterance) for utterance, _ in results]
    are_several, end = len(set(voices)) > 1, _end_time(results)
    tiers: SegmentsByTier = {}
    for voice, (utterance, result) in zip(voices, results, strict=True):
        prefix = f"{voice} - " if are_several else ""
        for name in ("words", style.token_tier)[: 1 + isinstance(result, Alignment)]:
            words = _timed_words(utterance, result, name != "words")
            own = tiers.setdefault(prefix + name, [])
            own += [Segment(word.start, word.end, word.word) for word in words]
    return {name: _remove_overlaps(segments, end) for name, segments in tiers.items()}


def _speaker_name(utterance: Utterance) -> str:
    channel = utterance.audio.channel
    parts = [utterance.label("speaker"), "" if channel is None else f"channel {channel}"]
    return _CONTROL_CHARS.sub("", " ".join(filter(None, parts))) or "unknown"


def _remove_overlaps(segments: list[Segment], duration: float) -> list[Segment]:
    """A tier has no overlaps or instants, so a word with no time of its own joins the last."""
    kept: list[Segment] = []
    for one in sorted(segments, key=lambda segment: segment.start):
        start, end = max(one.start, kept[-1].end if kept else 0), min(one.end, duration)
        if start < end:
            kept.append(replace(one, start=start, end=end))
        elif kept:
            kept[-1] = replace(kept[-1], text=f"{kept[-1].text} {one.text}")
    return kept


def _format_textgrid(results: UtteranceResults, style: FormatOptions) -> str:
    return format_textgrid(_make_tiers(results, style), _end_time(results))


def _format_elan(results: UtteranceResults, style: FormatOptions) -> str:
    return format_elan(_make_tiers(results, style), results[0][0].audio.source.path, style.folder)


OUTPUT_FORMATS = {
    "txt": OutputFormat(".txt", _format_txt, per_recording=False),
    "jsonl": OutputFormat(".jsonl", _format_jsonl, per_recording=False),
    "json": OutputFormat(".json", _format_jsonl, per_recording=False),
    "ctm": OutputFormat(".ctm", _format_ctm, per_recording=False),
    "srt": OutputFormat(".srt", lambda results, _: format_srt(_collect_cues(results))),
    "vtt": OutputFormat(".vtt", lambda results, _: format_vtt(_collect_cues(results))),
    "textgrid": OutputFormat(".TextGrid", _format_textgrid),
    "elan": OutputFormat(".eaf", _format_elan),
}
