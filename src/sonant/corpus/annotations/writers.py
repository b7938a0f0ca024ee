"""Writing ELAN files, TextGrids, and SRT and WebVTT subtitles, with any markup in text escaped."""

import html
import mimetypes
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import pympi
import pysubs2
from praatio.utilities.textgrid_io import getTextgridAsStr

from sonant.corpus.annotations.subtitles import WORD_JOINER
from sonant.corpus.annotations.textgrid import escape_trigraphs
from sonant.corpus.annotations.tiers import Segment, SegmentsByTier

# Players take `{\` for the start of a style, and pysubs2 takes `\n`, `\N` and `\h` for spacing.
_STYLE_START = r"\{(?=\\)|\\(?=[hnNp])"
_SRT_MARKUP_START = rf"{_STYLE_START}|[<{{]|&(?=#?\w)|-(?=>)"


def format_elan(tiers: SegmentsByTier, media: Path | None, folder: Path) -> str:
    """Return the text of an `.eaf` file that will be saved in `folder` and that links `media`."""
    document = pympi.Eaf(author="")
    # pympi's own date is not valid in time zones such as India's.
    document.adocument["DATE"] = datetime.now(UTC).isoformat(timespec="seconds")
    document.header["TIME_UNITS"] = "milliseconds"
    document.remove_tier("default")
    for name, segments in tiers.items():
        document.add_tier(name)
        for segment in segments:
            start, end = _to_ms(segment.start), _to_ms(segment.end)
            document.add_annotation(name, start, end, segment.text)
    # ELAN numbers new annotations from this property, which pympi misnames and leaves at 0.
    document.properties = [("lastUsedAnnotationId", document.maxaid)]
    if media:
        # ELAN does not decode percent escapes, so the paths are written as they are.
        absolute = Path(os.path.abspath(media)).as_posix()
        relative = None
        with suppress(ValueError):  # On Windows, it may be on another drive.
            relative = Path(os.path.relpath(media, folder)).as_posix()
            relative = relative if relative.startswith("../") else f"./{relative}"
        url = f"file:{absolute}" if absolute[:2] == "//" else f"file:///{absolute.lstrip('/')}"
        document.add_linked_file(url, relative, _mime_type(media))
    text = f'<?xml version="1.0" encoding="UTF-8"?>\n{pympi.Elan.to_string(document)}'
    # A file name may have characters that XML cannot hold.
    return re.sub(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


def _mime_type(media: Path) -> str:
    """Return the MIME type for ELAN, which draws a waveform only for `audio/x-wav`.

    WAV is a special case because systems differ in what they call it.
    """
    if media.suffix.lower() == ".wav":
        return "audio/x-wav"
    kind = mimetypes.guess_type(media)[0] or ""
    return kind if kind.startswith("video/") else "audio/*"


def format_textgrid(tiers: SegmentsByTier, duration: float) -> str:
    """Return a TextGrid in the long form. Each tier's segments must be in order and not overlap."""
    extent = {"xmin": 0, "xmax": max(round(duration, 3), 0.001)}
    tier_dicts = [
        {
            "class": "IntervalTier",
            "name": escape_trigraphs(name),
            "entries": [(seg.start, seg.end, escape_trigraphs(seg.text)) for seg in segments],
            **extent,
        }
        for name, segments in tiers.items()
    ]
    return getTextgridAsStr(
        {"tiers": tier_dicts, **extent}, "long_textgrid", includeBlankSpaces=True
    )


def format_srt(cues: Sequence[Segment]) -> str:
    """Return SRT subtitles. SRT has no escapes, so an invisible joiner breaks up any markup."""
    texts = [re.sub(_SRT_MARKUP_START, rf"\g<0>{WORD_JOINER}", cue.text) for cue in cues]
    return _format_subtitles(cues, texts, "srt")


def format_vtt(cues: Sequence[Segment]) -> str:
    """Return WebVTT subtitles."""
    texts = [re.sub(_STYLE_START, rf"\g<0>{WORD_JOINER}", cue.text) for cue in cues]
    return _format_subtitles(cues, [html.escape(text, quote=False) for text in texts], "vtt")


def _format_subtitles(cues: Sequence[Segment], texts: Sequence[str], kind: str) -> str:
    subtitles = pysubs2.SSAFile()
    subtitles.events = [
        pysubs2.SSAEvent(_to_ms(cue.start), _to_ms(cue.end), text)
        for cue, text in zip(cues, texts, strict=True)
    ]
    return subtitles.to_string(kind, keep_ssa_tags=True)


def _to_ms(seconds: float) -> int:
    return round(1000 * seconds)
