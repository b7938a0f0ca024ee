"""The formats of annotation file, and which of them a file is in."""

import re
from contextlib import suppress
from pathlib import Path

from sonant.corpus.annotations.chat_stm_trs import CHAT, STM, TRANSCRIBER
from sonant.corpus.annotations.elan import ELAN, ELAN_EXPORT, read_elan
from sonant.corpus.annotations.subtitles import SUBTITLES
from sonant.corpus.annotations.textgrid import TEXTGRID, is_binary_textgrid
from sonant.corpus.annotations.tiers import (
    ALIGNER_TIER_NAME,
    AnnotationDocument,
    AnnotationFormat,
    Tier,
)
from sonant.corpus.annotations.timed_tables import AUDACITY, FULLWIDTH_TO_ASCII, TIMED_TABLE
from sonant.corpus.utterance import Problem
from sonant.utils.errors import SonantError
from sonant.utils.text_files import check_encoding, peek_text, read_text

ANNOTATION_FORMATS = [
    ELAN,
    STM,
    SUBTITLES,
    TEXTGRID,
    CHAT,
    TRANSCRIBER,
    ELAN_EXPORT,
    AUDACITY,
    TIMED_TABLE,
]
_SIGNATURE_CHARS = 4000
_PAUSE_LABEL = re.compile(r"sil|sp|<sil>|<eps>|<p:?>|[#_]")  # Those of Kaldi, HTK, MAUS and SPPAS.
_VAD_LABEL = re.compile(r"silent|sounding|Sound \d+")  # By Praat's and Audacity's detectors.
_XML_DECLARATION = re.compile(r"""\s*<\?xml[^>]*\sencoding=["'](?!(?i:utf))([\w-]+)""")


def detect_annotation_format(path: Path, by_content: bool = True) -> AnnotationFormat | None:
    """Without `by_content`, a file is opened only if its suffix leaves the format open."""
    suffix = path.suffix.lower()
    possible = [
        reader for reader in ANNOTATION_FORMATS if by_content or suffix in reader.shared_suffixes
    ]
    start = peek_text(path)[:_SIGNATURE_CHARS].translate(FULLWIDTH_TO_ASCII) if possible else ""
    for reader in possible:
        if reader.signature and re.match(reader.signature, start):
            return reader
    return next((reader for reader in ANNOTATION_FORMATS if suffix in reader.suffixes), None)


def read_annotations(
    path: Path, encoding: str | None, as_version_1: bool = False
) -> list[AnnotationDocument]:
    """With `as_version_1`, the segments are those that a run of format version 1 took."""
    reader = detect_annotation_format(path)
    assert reader, "only files that have a reader are passed here"
    if is_binary_textgrid(path):
        raise SonantError(
            f"{path}: it is in Praat's binary form. Save it from Praat as a text file."
        )
    if not (text := read_text(path, encoding or _declared_encoding(path))).strip():
        raise SonantError(f"{path}: it is empty. Save it again, or remove it.")
    if reader is TEXTGRID and as_version_1:  # Its backslashes stand for themselves.
        text = text.replace("\\", "\\bs")
    is_old_elan = reader is ELAN and as_version_1
    annotations = (
        read_elan(path, text, join_same_slots=True) if is_old_elan else reader.read(path, text)
    )
    for annotation in annotations:
        for tier in annotation.tiers:
            tier.file = path
            if reader in (TEXTGRID, ELAN, ELAN_EXPORT, AUDACITY, TIMED_TABLE) and not as_version_1:
                _skip_pause_labels(tier)
    return annotations


def _skip_pause_labels(tier: Tier) -> None:
    """Labels such as `sil` are no transcripts. An aligner's tiers keep them, for their timings."""
    if ALIGNER_TIER_NAME.fullmatch(tier.name):
        return
    labels = {segment.text for segment in tier.segments if _PAUSE_LABEL.fullmatch(segment.text)}
    detected = [segment.text for segment in tier.segments if _VAD_LABEL.fullmatch(segment.text)]
    if len(detected) >= 0.1 * len(tier.segments):  # Or they are entries of a word list.
        labels.update(detected)
    for segment in tier.segments if labels else ():
        if segment.text in labels:
            reason = f"its label, '{segment.text}', marks a pause or untranscribed sound."
            tier.problems.append(Problem("", segment.where, reason, kind="skipped"))
    tier.segments = [segment for segment in tier.segments if segment.text not in labels]


def _declared_encoding(path: Path) -> str | None:
    """The code page that an XML file names, as Transcriber's files do."""
    with suppress(SonantError):
        if match := _XML_DECLARATION.match(peek_text(path)):
            return check_encoding(match[1])
    return None
