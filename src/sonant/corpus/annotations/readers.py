"""Detecting the format of an annotation file, and reading it with that format's parser."""

import re
from contextlib import suppress
from pathlib import Path

from sonant.corpus.annotations import tiers
from sonant.corpus.annotations.chat_stm_trs import CHAT, STM, TRANSCRIBER
from sonant.corpus.annotations.elan import ELAN, ELAN_EXPORT, read_elan
from sonant.corpus.annotations.subtitles import SUBTITLES
from sonant.corpus.annotations.textgrid import TEXTGRID, is_binary_textgrid
from sonant.corpus.annotations.tiers import AnnotationDocument, AnnotationFormat, Tier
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
"""The formats, in the order in which their signatures are tried."""
_SIGNATURE_CHARS = 4000
_PAUSE_LABEL = re.compile(r"sil|sp|<sil>|<eps>|<p:?>|[#_]")  # Those of Kaldi, HTK, MAUS and SPPAS.
_VAD_LABEL = re.compile(r"silent|sounding|Sound \d+")  # By Praat's and Audacity's detectors.
_XML_DECLARATION = re.compile(r"""\s*<\?xml[^>]*\sencoding=["'](?!(?i:utf))([\w-]+)""")


def detect_annotation_format(path: Path, by_content: bool = True) -> AnnotationFormat | None:
    """Return the annotation format of a file, or `None` if it has none.

    A matching signature wins over the suffix. Without `by_content`, the file is opened only if its
    suffix is one that several formats share, such as `.txt`.
    """
    suffix = path.suffix.lower()
    candidates = [
        reader for reader in ANNOTATION_FORMATS if by_content or suffix in reader.shared_suffixes
    ]
    start = peek_text(path)[:_SIGNATURE_CHARS].translate(FULLWIDTH_TO_ASCII) if candidates else ""
    for reader in candidates:
        if reader.signature and re.match(reader.signature, start):
            return reader
    return next((reader for reader in ANNOTATION_FORMATS if suffix in reader.suffixes), None)


def read_annotations(
    path: Path, encoding: str | None, as_version_1: bool = False
) -> list[AnnotationDocument]:
    """Read an annotation file, which has one document for each recording that it describes.

    With `as_version_1`, the segments are those that a run of format version 1 took.
    """
    reader = detect_annotation_format(path)
    assert reader, "only files that have a reader are passed here"
    if is_binary_textgrid(path):
        cure = "Save it from Praat as a text file."
        raise SonantError(f"{path}: it is in Praat's binary form. {cure}")
    text = read_text(path, encoding or _declared_encoding(path))
    if not text.strip():
        raise SonantError(f"{path}: it is empty. Save it again, or remove it.")
    if reader is TEXTGRID and as_version_1:  # Version 1 did not decode Praat's trigraphs.
        text = text.replace("\\", "\\bs")
    if reader is ELAN and as_version_1:
        documents = read_elan(path, text, join_same_slots=True)
    else:
        documents = reader.read(path, text)
    for document in documents:
        for tier in document.tiers:
            tier.file = path
            if reader in (TEXTGRID, ELAN, ELAN_EXPORT, AUDACITY, TIMED_TABLE) and not as_version_1:
                _skip_pause_labels(tier)
    return documents


def _skip_pause_labels(tier: Tier) -> None:
    """Skip the segments labelled as pauses, such as `sil`, except on a forced aligner's tiers."""
    if tiers.ALIGNER_TIER_NAME.fullmatch(tier.name):
        return
    labels = {segment.text for segment in tier.segments if _PAUSE_LABEL.fullmatch(segment.text)}
    vad_labels = [segment.text for segment in tier.segments if _VAD_LABEL.fullmatch(segment.text)]
    if len(vad_labels) >= 0.1 * len(tier.segments):  # Fewer may be the entries of a word list.
        labels.update(vad_labels)
    for segment in tier.segments:
        if segment.text in labels:
            reason = f"its label, '{segment.text}', marks a pause or untranscribed sound."
            tier.problems.append(Problem("", segment.where, reason, kind="skipped"))
    tier.segments = [segment for segment in tier.segments if segment.text not in labels]


def _declared_encoding(path: Path) -> str | None:
    """Return the non-Unicode encoding that an XML file declares, as Transcriber's files do."""
    with suppress(SonantError):
        if match := _XML_DECLARATION.match(peek_text(path)):
            return check_encoding(match[1])
    return None
