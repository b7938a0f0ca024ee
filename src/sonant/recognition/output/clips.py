"""Cutting long recordings into a training corpus of clips, for `align --cut` and `label`.

The text comes from a forced alignment or from pseudo-labels. Stretches in which it does not match
the speech, or of which the model is unsure, are left out.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from sonant.audio.io import Audio, AudioSpan, read_blocks
from sonant.corpus.hashing import embed_source_hash
from sonant.corpus.splits import split_role
from sonant.corpus.tools.export import exported_labels
from sonant.corpus.utterance import Utterance
from sonant.recognition.output.formats import split_at_pauses
from sonant.recognition.transcript import AlignedWord, Alignment, Transcript
from sonant.utils.console import format_duration, log
from sonant.utils.errors import SonantError
from sonant.utils.files import UniqueFileNames, atomic_write, require_empty_dir, staged_dir
from sonant.utils.spreadsheets import write_csv

MAX_CLIP_SECONDS = 15.0
_MIN_PAUSE_SECONDS = 0.2
"""The shortest pause that can separate a clip from a mismatch."""
_SPLIT_PAUSE_SECONDS = 1.5
"""A pause of this length always ends a clip."""
_MARGIN_SECONDS = 0.4
"""The most silence that a clip keeps at each end."""


class AlignedClip(NamedTuple):
    """A stretch of a recording, in seconds, and what is said in it."""

    start: float
    end: float
    text: str


class _Span(NamedTuple):
    """A stretch of a recording that is either a matched word or unusable."""

    start: float
    end: float
    word: AlignedWord | None
    """This is `None` for a mismatch, or for audio that could not be decoded."""


def choose_clips(alignment: Alignment) -> Iterator[AlignedClip]:
    """Yield the clips to keep. Each lies between two pauses, and holds only words that matched."""
    spans = [_Span(word.start, word.end, word) for word in alignment.words if word.matched]
    spans += [_Span(*times, None) for times in (*alignment.mismatches, *alignment.lost)]
    if not spans:
        return
    spans.sort(key=lambda span: (span.start, span.end))
    pauses = np.array([span.start for span in spans[1:]]) - [span.end for span in spans[:-1]]
    # `margins[i]` is the silence that a cut before span i may keep.
    margins = np.concatenate([[spans[0].start], pauses / 2, [alignment.duration]])
    num_bad_before = np.cumsum([0, *(span.word is None for span in spans)])

    def clip_times(first: int, stop: int) -> tuple[float, float]:
        before, after = margins[[first, stop]].clip(0, _MARGIN_SECONDS).tolist()
        end = min(spans[stop - 1].end + after, alignment.duration)
        return round(spans[first].start - before, 3), round(end, 3)

    def needs_split(first: int, stop: int) -> bool:
        start, end = clip_times(first, stop)
        is_clean = num_bad_before[stop] == num_bad_before[first]
        min_pause = _SPLIT_PAUSE_SECONDS if is_clean else _MIN_PAUSE_SECONDS
        return end - start > MAX_CLIP_SECONDS or pauses[first : stop - 1].max() >= min_pause

    for first, stop in split_at_pauses(pauses, needs_split):
        words = [span.word for span in spans[first:stop] if span.word]
        start, end = clip_times(first, stop)
        if len(words) == stop - first and end - start <= MAX_CLIP_SECONDS:
            text = alignment.text[words[0].place[0] : words[-1].place[1]]
            yield AlignedClip(start, end, " ".join(text.split()))


def pseudo_label(transcript: Transcript, min_confidence: float) -> Alignment:
    """Return a transcript as an alignment with its own text, in which unsure words do not match."""
    words, offset = [], 0
    for word in transcript.words:
        is_sure, offsets = word.confidence >= min_confidence, (offset, offset + len(word.word))
        words.append(AlignedWord(**vars(word), matched=is_sure, place=offsets, tokens=()))
        offset += len(word.word) + 1
    unsure = tuple((word.start, word.end) for word in words if not word.matched)
    text = " ".join(word.word for word in words)
    return Alignment(tuple(words), transcript.duration, text, unsure, transcript.lost)


class ClipWriter:
    """Writes FLAC clips and a `metadata.csv`, which appear only if its `with` block succeeds."""

    def __init__(self, folder: Path, labelled_by: str = "") -> None:
        """`labelled_by` names the model that wrote the texts, if they are pseudo-labels."""
        require_empty_dir(folder)
        self._model_label = {"labelled_by": labelled_by} if labelled_by else {}
        self._folder, self._names = folder, UniqueFileNames()
        self._rows: list[dict[str, object]] = []
        self._kept_seconds = self._total_seconds = 0.0

    def __enter__(self) -> Self:
        self._stack = ExitStack()
        self._staging = self._stack.enter_context(staged_dir(self._folder))
        return self

    def __exit__(self, *exception: Any) -> None:
        if exception[0]:
            self._stack.__exit__(*exception)
            return
        with self._stack:
            self._write_metadata()

    def add(self, utterance: Utterance, alignment: Alignment) -> None:
        """Cut one recording, and write its clips."""
        name, clips = self._names.allocate(utterance.id), list(choose_clips(alignment))
        self._total_seconds += alignment.duration
        if self._model_label and split_role(utterance.split) != "test":
            utterance = replace(utterance, split="")  # Pseudo-labels must not be validation data.
        labels = exported_labels(utterance)
        pairs = zip(clips, _read_clips(utterance.audio, clips), strict=True)
        for number, (clip, audio) in enumerate(pairs, start=1):
            file = f"audio/{name}-{number:04}.flac"
            start = round(utterance.audio.offset + clip.start, 3)
            source = replace(utterance.audio, offset=start, duration=audio.seconds)
            atomic_write(self._staging / file, embed_source_hash(audio.encode(), source))
            origin = {"cut_from": str(utterance.audio), "cut_at": start, **self._model_label}
            self._rows.append({"file_name": file, "text": clip.text, **labels, **origin})
            self._kept_seconds += audio.seconds

    def _write_metadata(self) -> None:
        if self._rows:
            write_csv(self._staging / "metadata.csv", self._rows)
            kept, total = format_duration(self._kept_seconds), format_duration(self._total_seconds)
            log.info(f"Cut {len(self._rows):,} clips into {self._folder}: {kept} of the {total}.")
        elif self._model_label:
            raise SonantError(
                "The model is sure of no stretch between two pauses, so nothing was written. "
                "Lower --confidence, or use a better model."
            )
        else:
            raise SonantError(
                "No stretch between two pauses matches its text, so there is nothing to cut. "
                "Check that they belong together, and that the model knows the language."
            )


def _read_clips(span: AudioSpan, clips: list[AlignedClip]) -> Iterator[Audio]:
    """Yield each clip's audio. It is read in one pass, since seeking can be slow and inexact."""
    blocks, buffer = read_blocks(span, warn=False), np.zeros(0, np.float32)
    offset = rate = 0  # The buffer's first sample, and the first block's sample rate.
    for clip in clips:
        while not rate or offset + len(buffer) < clip.end * rate:
            if not (block := next(blocks, None)):
                break
            if not isinstance(block, Audio):
                raise SonantError(f"{span} is features, not audio, and cannot be cut.")
            rate = rate or block.sample_rate
            num_dropped = min(max(round(clip.start * rate) - offset, 0), len(buffer))
            buffer = np.concatenate([buffer[num_dropped:], block.resample(rate)])
            offset += num_dropped
        start, end = round(clip.start * rate), round(clip.end * rate)
        yield Audio(buffer[start - offset : end - offset], rate)
