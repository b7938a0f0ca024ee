"""Detecting the format of an annotation file, and reading it with that format's parser."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sonant.corpus.annotations import chat_stm_trs, elan, subtitles, textgrid, tiers, timed_tables
from sonant.corpus.annotations.tiers import AnnotationDocument, Tier
from sonant.corpus.annotations.timed_tables import FULLWIDTH_TO_ASCII
from sonant.corpus.utterance import Problem
from sonant.utils.errors import SonantError
from sonant.utils.text_files import check_encoding, peek_text, read_text

_SIGNATURE_CHARS = 4000
_PAUSE_LABEL = re.compile(r"sil|sp|<sil>|<eps>|<p:?>|[#_]")  # Those of Kaldi, HTK, MAUS and SPPAS.
_VAD_LABEL = re.compile(r"silent|sounding|Sound \d+")  # By Praat's and Audacity's detectors.
_XML_DECLARATION = re.compile(r"""\s*<\?xml[^>]*\sencoding=["'](?!(?i:utf))([\w-]+)""")


@dataclass(frozen=True)
class AnnotationFormat:
    """The parser of one annotation format, and the suffixes and signature that identify it."""

    read: Callable[[Path, str], list[AnnotationDocument]]
    """The parser, which takes a file's path and text. It raises only if none of it can be used."""
    suffixes: tuple[str, ...] = ()
    """Lower-case suffixes that mean this format."""
    signature: str = ""
    """A regular expression that matches at the start of such a file, and of no other."""
    shared_suffixes: tuple[str, ...] = ()
    """Suffixes such as `.txt`, which mean this format only if the signature matches too."""


ELAN = AnnotationFormat(elan.read_elan, (".eaf",), elan.EAF_SIGNATURE)
STM = AnnotationFormat(chat_stm_trs.read_stm, (".stm",))
SUBTITLES = AnnotationFormat(subtitles.read_subtitles, (".srt", ".vtt"), subtitles.SIGNATURE)
TEXTGRID = AnnotationFormat(textgrid.read_textgrid, (".textgrid",), textgrid.SIGNATURE)
CHAT = AnnotationFormat(chat_stm_trs.read_chat, (".cha",), chat_stm_trs.CHAT_SIGNATURE)
TRS = AnnotationFormat(chat_stm_trs.read_transcriber, (".trs",), chat_stm_trs.TRANSCRIBER_SIGNATURE)
ELAN_EXPORT = AnnotationFormat(
    elan.read_elan_export, (), elan.EXPORT_SIGNATURE, shared_suffixes=(".txt", ".tsv", ".csv")
)
AUDACITY = AnnotationFormat(
    timed_tables.read_audacity, (), timed_tables.AUDACITY_SIGNATURE, shared_suffixes=(".txt",)
)
TIMED_TABLE = AnnotationFormat(
    timed_tables.read_timed_table,
    (),
    timed_tables.TABLE_SIGNATURE,
    shared_suffixes=(".txt", ".table"),
)
ANNOTATION_FORMATS = [ELAN, STM, SUBTITLES, TEXTGRID, CHAT, TRS, ELAN_EXPORT, AUDACITY, TIMED_TABLE]
"""The formats, in the order in which their signatures are tried."""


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
    if textgrid.is_binary_textgrid(path):
        cure = "Save it from Praat as a text file."
        raise SonantError(f"{path}: it is in Praat's binary form. {cure}")
    text = read_text(path, encoding or _declared_encoding(path))
    if not text.strip():
        raise SonantError(f"{path}: it is empty. Save it again, or remove it.")
    if reader is TEXTGRID and as_version_1:  # Version 1 did not decode Praat's trigraphs.
        text = text.replace("\\", "\\bs")
    if reader is ELAN and as_version_1:
        documents = elan.read_elan(path, text, join_same_slots=True)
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
