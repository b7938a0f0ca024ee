"""Cutting aligned recordings into a training corpus, leaving out what does not match."""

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
_MIN_PAUSE_SECONDS, _SPLIT_PAUSE_SECONDS = (
    0.2,
    1.5,
)  # One can part a clip from a mismatch, the other always parts.
_MARGIN_SECONDS = 0.4


class AlignedClip(NamedTuple):
    start: float
    end: float
    text: str


class _WordSpan(NamedTuple):
    start: float
    end: float
    word: AlignedWord | None
    """`None` for a mismatch, or for audio that is lost."""


def choose_clips(alignment: Alignment) -> Iterator[AlignedClip]:
    """Each lies between two pauses, and holds only words that matched."""
    stretches = [_WordSpan(word.start, word.end, word) for word in alignment.words if word.matched]
    stretches += [_WordSpan(*times, None) for times in (*alignment.mismatches, *alignment.lost)]
    if not stretches:
        return
    stretches.sort(key=lambda one: one[:2])
    pauses = np.array([one.start for one in stretches[1:]]) - [one.end for one in stretches[:-1]]
    room = np.concatenate([[stretches[0].start], pauses / 2, [alignment.duration]])
    faults = np.cumsum([0, *(one.word is None for one in stretches)])

    def times(first: int, last: int) -> tuple[float, float]:
        before, after = room[[first, last]].clip(0, _MARGIN_SECONDS).tolist()
        end = min(stretches[last - 1].end + after, alignment.duration)
        return round(stretches[first].start - before, 3), round(end, 3)

    def needs_parting(first: int, last: int) -> bool:
        (start, end), longest = times(first, last), pauses[first : last - 1].max()
        is_faulty = faults[last] > faults[first]
        return end - start > MAX_CLIP_SECONDS or longest >= (
            _MIN_PAUSE_SECONDS if is_faulty else _SPLIT_PAUSE_SECONDS
        )

    for first, last in split_at_pauses(pauses, needs_parting):
        opening, closing, (start, end) = (
            stretches[first].word,
            stretches[last - 1].word,
            times(first, last),
        )
        if (
            opening
            and closing
            and faults[last] == faults[first]
            and end - start <= MAX_CLIP_SECONDS
        ):
            text = alignment.text[opening.place[0] : closing.place[1]]
            yield AlignedClip(start, end, " ".join(text.split()))


def pseudo_label(transcript: Transcript, least: float) -> Alignment:
    """As if it had been aligned with its own text, of which the doubtful words did not match."""
    words, at = [], 0
    for one in transcript.words:
        place, at = (at, at + len(one.word)), at + len(one.word) + 1
        words.append(
            AlignedWord(**vars(one), matched=one.confidence >= least, place=place, tokens=())
        )
    doubtful = tuple((one.start, one.end) for one in words if not one.matched)
    return Alignment(tuple(words), transcript.duration, transcript.text, doubtful, transcript.lost)


class ClipWriter:
    """Writes FLAC files and `metadata.csv`. They appear only if its block ends with no error."""

    def __init__(self, folder: Path, labelled_by: str = "") -> None:
        """`labelled_by` names the model that wrote the texts, if one did."""
        require_empty_dir(folder)
        self._model_label = {"labelled_by": labelled_by} if labelled_by else {}
        self._folder, self._names = folder, UniqueFileNames()
        self._rows: list[dict[str, object]] = []
        self._kept_seconds = self._total_seconds = 0.0

    def add(self, utterance: Utterance, alignment: Alignment) -> None:
        name, clips = self._names.allocate(utterance.id), list(choose_clips(alignment))
        self._total_seconds += alignment.duration
        if (
            self._model_label and split_role(utterance.split) != "test"
        ):  # A model's text is for training.
            utterance = replace(utterance, split="")
        sounds = zip(clips, _read_clips(utterance.audio, clips), strict=True)
        for number, (clip, audio) in enumerate(sounds, start=1):
            file = f"audio/{name}-{number:04}.flac"
            start = round(utterance.audio.offset + clip.start, 3)
            original = replace(utterance.audio, offset=start, duration=audio.seconds)
            atomic_write(self._staging / file, embed_source_hash(audio.encode(), original))
            origin = {"cut_from": str(utterance.audio), "cut_at": start}
            self._rows.append(
                {"file_name": file, "text": clip.text}
                | exported_labels(utterance)
                | origin
                | self._model_label
            )
            self._kept_seconds += audio.seconds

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

    def _write_metadata(self) -> None:
        if self._rows:
            write_csv(self._staging / "metadata.csv", self._rows)
            log.info(
                "Cut %s clips into %s: %s of the %s.",
                *(f"{len(self._rows):,}", self._folder),
                *(format_duration(self._kept_seconds), format_duration(self._total_seconds)),
            )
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
    """In one pass, since seeking in compressed audio is slow and inexact."""
    blocks, held, origin, rate = read_blocks(span, warn=False), np.zeros(0, np.float32), 0, 0
    for clip in clips:
        while (not rate or origin + len(held) < clip.end * rate) and (block := next(blocks, None)):
            if not isinstance(block, Audio):
                raise SonantError(f"{span} is features, not audio, and cannot be cut.")
            rate = rate or block.sample_rate
            passed = min(max(round(clip.start * rate) - origin, 0), len(held))
            held, origin = np.concatenate([held[passed:], block.resample(rate)]), origin + passed
        yield Audio(held[round(clip.start * rate) - origin : round(clip.end * rate) - origin], rate)
