"""Output formats: text, JSON Lines, CTM, SRT and VTT subtitles, Praat TextGrid and ELAN.

`OUTPUT_FORMATS`, at the end, has a function for each, which renders transcripts or alignments.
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

RecognitionResult = Transcript | Alignment | SonantError
UtteranceResults = Sequence[tuple[Utterance, RecognitionResult]]

MAX_LINE_COLUMNS = 42
_MIN_CUE_SECONDS, _MAX_CUE_SECONDS = 1.0, 7.0
_CUE_PADDING_SECONDS = 0.3
"""How long a subtitle stays after its last word, if the next one leaves room."""
_CUE_BREAK_SECONDS = 1.0
"""A pause of this length always ends a subtitle."""
_PUNCTUATION_BONUS = {r"[.?!…。？！।؟]\W*$": 0.6, r"[,;:—，、；،]\W*$": 0.2}
"""The seconds of pause that the end of a sentence or a clause is worth, as a place to break."""
_MAX_UNTIMED_WORDS = 8
"""A longer run of words that could not be aligned was probably never said."""
_UNTIMED_WORD_SECONDS = 0.6
"""The most time that a subtitle gives such a word."""
_CONTROL_CHARS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class FormatOptions:
    """The choices that some of the formats have."""

    has_ids: bool = True
    """Whether a line of plain text starts with its utterance's id."""
    by_token: bool = False
    """Whether CTM has a line for each token, instead of each word."""
    token_tier: str = "tokens"
    """The name of an alignment's second tier, in TextGrid and ELAN files."""
    folder: Path = Path()
    """Where the output will be saved. An ELAN file links to its recording from there."""


@dataclass(frozen=True)
class OutputFormat:
    """A format's file suffix, and the function that renders results in it."""

    suffix: str
    render: Callable[[UtteranceResults, FormatOptions], str]
    per_recording: bool = True
    """Whether a file describes one recording. If not, it is lines that can be appended to."""


def recording_name(utterance: Utterance) -> str:
    """Return the utterance's id if it is a whole recording, and otherwise the audio file's name."""
    span = utterance.audio
    if span.offset or span.duration is not None or span.channel is not None:
        return strip_audio_suffix(Path(str(span)).name)
    return strip_audio_suffix(utterance.id)


def _timed_words(utt: Utterance, result: RecognitionResult, by_token: bool = False) -> list[Word]:
    """Return the words or tokens that have times, on the clock of the whole recording."""
    words: Sequence[Word] = () if isinstance(result, SonantError) else result.words
    if isinstance(result, Alignment):
        tokens = [token for word in result.words for token in word.tokens]
        words = tokens if by_token else [word for word in result.words if word.tokens]
    timed = []
    for word in words:
        start, end = round(utt.audio.offset + word.start, 3), round(utt.audio.offset + word.end, 3)
        timed.append(Word(_CONTROL_CHARS.sub("", word.word), start, end, word.confidence))
    return timed


def _end_time(results: UtteranceResults) -> float:
    ends = (utt.audio.offset + getattr(result, "duration", 0.0) for utt, result in results)
    return round(max(ends), 3)


def _format_txt(results: UtteranceResults, options: FormatOptions) -> str:
    lines = []
    for utt, result in results:
        prefix = " ".join(escape_control_chars(utt.id).split()) + "\t" if options.has_ids else ""
        lines.append(f"{prefix}{'' if isinstance(result, SonantError) else result.text}\n")
    return "".join(lines)


def _format_jsonl(results: UtteranceResults, _: FormatOptions) -> str:
    return "".join(json.dumps(to_json_record(*pair), ensure_ascii=False) + "\n" for pair in results)


def to_json_record(utterance: Utterance, result: RecognitionResult) -> dict[str, object]:
    """Return the fields of one line of `--format jsonl`."""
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
    elif nbest := result.alternatives:
        record["alternatives"] = [{"text": hyp.text, "score": hyp.score} for hyp in nbest]
    return record


def _format_ctm(results: UtteranceResults, options: FormatOptions) -> str:
    lines = []
    for utt, result in results:
        name = sanitize_id(escape_control_chars(recording_name(utt)))
        channel = utt.audio.channel or 0
        # A line that starts with a semicolon would be a comment.
        prefix = f"{re.sub('^;', '_', name)} {'AB'[channel] if channel < 2 else channel + 1}"
        for word in _timed_words(utt, result, options.by_token):
            times = f"{word.start:.3f} {word.end - word.start:.3f}"
            lines.append(f"{prefix} {times} {'_'.join(word.word.split())} {word.confidence:.2f}\n")
    return "".join(lines)


def format_subtitles(transcript: Transcript, kind: str) -> str:
    """Return one transcript as subtitles. `kind` is `srt` or `vtt`."""
    results = [(Utterance("", AudioSpan.of(b"")), transcript)]
    return OUTPUT_FORMATS[kind].render(results, FormatOptions())


def _collect_cues(results: UtteranceResults) -> list[Segment]:
    cues = []
    for utt, result in results:
        result = _fill_missing_times(result) if isinstance(result, Alignment) else result
        cues += make_subtitle_cues(_timed_words(utt, result), _end_time([(utt, result)]))
    return sorted(cues, key=lambda cue: cue.start)


def _fill_missing_times(alignment: Alignment) -> Transcript:
    """Give words that could not be aligned, such as numbers, some of the gap that they are in."""
    words: list[Word] = []
    runs = [list(run) for _, run in itertools.groupby(alignment.words, lambda w: not w.tokens)]
    for i, run in enumerate(runs):
        if run[0].tokens:
            words += run
        elif len(run) <= _MAX_UNTIMED_WORDS:
            end = runs[i + 1][0].start if i + 1 < len(runs) else alignment.duration
            start = run[0].start if i else max(end - _UNTIMED_WORD_SECONDS * len(run), 0)
            step = min((end - start) / len(run), _UNTIMED_WORD_SECONDS)
            for n, word in enumerate(run):
                words.append(Word(word.word, start + n * step, start + (n + 1) * step, 0))
    return Transcript(tuple(words), alignment.duration)


def make_subtitle_cues(words: Sequence[Word], duration: float) -> list[Segment]:
    """Group timed words into subtitles of at most two short lines, at pauses and punctuation."""
    words = [piece for word in words for piece in _split_long_word(word)]
    if not words:
        return []
    texts = [word.word for word in words]
    pauses = np.array([word.start for word in words[1:]]) - [word.end for word in words[:-1]]
    bonuses = [
        sum(bonus for pattern, bonus in _PUNCTUATION_BONUS.items() if re.search(pattern, text))
        for text in texts[:-1]
    ]

    def needs_split(first: int, stop: int) -> bool:
        return (
            words[stop - 1].end - words[first].start > _MAX_CUE_SECONDS
            or pauses[first : stop - 1].max() >= _CUE_BREAK_SECONDS
            or not _wrap_cue(texts[first:stop])
        )

    cues = []
    for first, stop in split_at_pauses(pauses + bonuses, needs_split):
        start, end = words[first].start, words[stop - 1].end
        limit = words[stop].start if stop < len(words) else duration
        end = max(end, min(max(end + _CUE_PADDING_SECONDS, start + _MIN_CUE_SECONDS), limit))
        cues.append(Segment(start, end, _wrap_cue(texts[first:stop]) or texts[first]))
    return cues


def split_at_pauses(
    pauses: NDArray[np.float64], needs_split: Callable[[int, int], bool]
) -> Iterator[tuple[int, int]]:
    """Split a sequence at its longest pause, again and again until no group `needs_split`.

    `pauses[i]` is the pause after item i. Of pauses that are about as long, the middle one is
    taken. Yield the groups in order, each as the index of its first item and one past its last.
    """
    stack = [(0, len(pauses) + 1)]
    while stack:
        first, stop = stack.pop()
        if stop - first > 1 and needs_split(first, stop):
            off_centre = np.abs(np.linspace(-1, 1, stop - first + 1)[1:-1])
            cut = first + 1 + int((pauses[first : stop - 1] - 0.1 * off_centre**2).argmax())
            stack += [(cut, stop), (first, cut)]
        else:
            yield first, stop


def _wrap_cue(words: list[str]) -> str | None:
    """Return the words as one line or the two most even lines, or `None` if they do not fit."""
    line = join_words(words)
    if cell_len(line) <= MAX_LINE_COLUMNS:
        return line
    if cell_len(line) > 2 * MAX_LINE_COLUMNS + 1 or len(words) == 1:
        return None
    pairs = ((join_words(words[:i]), join_words(words[i:])) for i in range(1, len(words)))
    best = min(pairs, key=lambda pair: max(map(cell_len, pair)))
    return "\n".join(best) if max(map(cell_len, best)) <= MAX_LINE_COLUMNS else None


def _split_long_word(word: Word) -> Iterator[Word]:
    """Cut a word that is longer than a line into pieces, which share its time evenly.

    In a script without spaces, a "word" can be a whole sentence. A combining mark is never cut off.
    """
    text = word.word
    num_pieces = math.ceil(cell_len(text) / (MAX_LINE_COLUMNS // 2))
    if num_pieces <= 2:
        yield word
        return
    cuts = [i for i, char in enumerate(text) if i == 0 or unicodedata.category(char)[0] != "M"]
    bounds = [*cuts[:: max(len(cuts) // num_pieces, 1)], len(text)]
    times = np.interp(bounds, (0, len(text)), (word.start, word.end)).round(3).tolist()
    for i in range(len(bounds) - 1):
        yield Word(text[bounds[i] : bounds[i + 1]], times[i], times[i + 1], word.confidence)


def _format_textgrid(results: UtteranceResults, options: FormatOptions) -> str:
    return format_textgrid(_make_tiers(results, options), _end_time(results))


def _format_elan(results: UtteranceResults, options: FormatOptions) -> str:
    recording = results[0][0].audio.source.path
    return format_elan(_make_tiers(results, options), recording, options.folder)


def _make_tiers(results: UtteranceResults, options: FormatOptions) -> SegmentsByTier:
    """Return a tier of words, and for an alignment a tier of tokens.

    Several speakers get their own tiers, named as by the Montreal Forced Aligner: `NAME - words`.
    """
    speakers = [_speaker_name(utt) for utt, _ in results]
    has_several, end = len(set(speakers)) > 1, _end_time(results)
    tiers: SegmentsByTier = {}
    for speaker, (utt, result) in zip(speakers, results, strict=True):
        prefix = f"{speaker} - " if has_several else ""
        names = ["words", options.token_tier] if isinstance(result, Alignment) else ["words"]
        for name in names:
            words = _timed_words(utt, result, by_token=name != "words")
            tier = tiers.setdefault(prefix + name, [])
            tier += [Segment(word.start, word.end, word.word) for word in words]
    return {name: _remove_overlaps(segments, end) for name, segments in tiers.items()}


def _speaker_name(utterance: Utterance) -> str:
    channel = utterance.audio.channel
    parts = [utterance.label("speaker"), "" if channel is None else f"channel {channel}"]
    return _CONTROL_CHARS.sub("", " ".join(filter(None, parts))) or "unknown"


def _remove_overlaps(segments: list[Segment], duration: float) -> list[Segment]:
    """Trim the overlaps, which a tier cannot have. A word left with no time joins the last one."""
    kept: list[Segment] = []
    for segment in sorted(segments, key=lambda segment: segment.start):
        start, end = max(segment.start, kept[-1].end if kept else 0), min(segment.end, duration)
        if start < end:
            kept.append(replace(segment, start=start, end=end))
        elif kept:
            kept[-1] = replace(kept[-1], text=f"{kept[-1].text} {segment.text}")
    return kept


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
