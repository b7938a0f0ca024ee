"""Reading SRT and WebVTT subtitles.

pysubs2 is not used for reading. It takes WebVTT's notes and cue names for speech, drops a last line
that is a number, and adds a cue with a mistyped time to the text of the one before. See
tests/corpus/annotations/test_libraries.py.
"""

import html
import re
from pathlib import Path

from sonant.audio.sources import has_audio_suffix
from sonant.corpus.annotations.tiers import AnnotationDocument, MediaLink, Segment, Tier
from sonant.corpus.formats.base import parse_seconds
from sonant.corpus.utterance import Problem

WORD_JOINER = "\u2060"
"""An invisible character that the writers put after a character that would start markup."""
_TIMING = re.compile(r"\s*([\d:.,]+)\s*-->\s*([\d:.,]+)(\s.*)?")
_VOICE = re.compile(r"<v(?:\.[^\s>]*)?\s+([^>]*)>")
_MARKUP = re.compile(
    r"<rt>[^<]*</rt>|</?(?:[biucv]|font|lang|ruby|rt)(?:[.\s][^<>]*)?>|<[\d:.]+>|\{\\[^{}]*\}",
    re.IGNORECASE,
)
_ESCAPE = re.compile(rf"(?<=[-<{{\\&]){WORD_JOINER}")
_MALFORMED_TIMING = re.compile(r"[\d:]+:\d\d[.,]\d+ *([-–—=]*> *\d|[-–—→ ]+[\d:]+:\d\d[.,]\d+$)")
_VTT_NON_CUE = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)(\s|$)")
_LANGUAGE_SUFFIX = re.compile(r"(.+)\.([A-Za-z]{2,3}(?:[-_]\w{2,8})*)")

SIGNATURE = r"\s*WEBVTT|\s*\d+\s*\n[\d:.,]+ *-->"


def read_subtitles(path: Path, text: str) -> list[AnnotationDocument]:
    """Parse subtitles into one tier. `talk.fr.srt` is the tier `fr` of the recording `talk`."""
    tagged = None if has_audio_suffix(path.stem) else _LANGUAGE_SUFFIX.fullmatch(path.stem)
    link = MediaLink((path.stem, tagged[1]) if tagged else (path.stem,))
    tier = Tier(tagged[2] if tagged else path.suffix[1:].lower(), is_transcript=not tagged)
    # Automatic captions roll: each cue repeats the last line of the one before.
    is_rolling = bool(re.search(r"<[\d:.]+><c>", text))
    last_line = ""
    for number, timing, lines in _parse_cues(text):
        if is_rolling and lines:
            is_repeat = _MARKUP.sub("", lines[0]) == last_line
            last_line = _MARKUP.sub("", lines[-1])
            lines = lines[1:] if is_repeat and "<c>" not in lines[0] else lines
        where, joined = f"{path}:{number}", " ".join(lines)
        words = " ".join(_ESCAPE.sub("", html.unescape(_MARKUP.sub("", joined))).split())
        voices = set(_VOICE.findall(joined))
        if timing is None:
            reason = "it comes before the first cue."
            tier.problems.append(Problem("", where, reason, kind="skipped"))
            continue
        try:
            if not (match := _TIMING.fullmatch(timing)):
                raise ValueError("its times should read like 00:00:01,500 --> 00:00:03,000.")
            start, end = parse_seconds(match[1], "start"), parse_seconds(match[2], "end")
        except ValueError as error:
            tier.problems.append(Problem("", where, str(error), text=words))
            continue
        speaker = html.unescape(voices.pop()).strip() if len(voices) == 1 else ""
        tier.segments.append(Segment(start, end, words, where, speaker))
    return [AnnotationDocument([link], [tier])]


def _parse_cues(text: str) -> list[tuple[int, str | None, list[str]]]:
    """Return each cue's line number, timing line and lines of text.

    Blank lines may be missing or doubled. Text that comes before the first cue has `None` for its
    timing.
    """
    lines = [line.strip() for line in text.split("\n")] + ["", ""]
    cues: list[tuple[int, str | None, list[str]]] = []
    is_vtt = text.lstrip().startswith("WEBVTT")
    is_comment, cue_number = False, ""
    for index, line in enumerate(lines[:-2]):
        starts_block = not index or not lines[index - 1]
        following = lines[index + 1] or lines[index + 2]
        if _is_timing(line):
            cues.append((index + 1, line, []))
            is_comment = False
        elif is_vtt and starts_block and _VTT_NON_CUE.match(line):
            is_comment = True
        elif not line or is_comment:
            continue
        elif _is_timing(following) and line.isdecimal() and (starts_block or lines[index + 1]):
            cue_number = line[:9]
        elif is_vtt and starts_block and _is_timing(lines[index + 1]):
            continue  # The name of the next cue.
        elif starts_block and lines[index + 1] and line == str(int(cue_number or 0) + 1):
            cue_number = line  # The next cue has no timing line that can be recognised.
            cues.append((index + 2, "", []))
        elif cues:
            cues[-1][2].append(line)
        else:
            cues.append((index + 1, None, [line]))
    return cues


def _is_timing(line: str) -> bool:
    return "-->" in line or bool(_MALFORMED_TIMING.match(line))
