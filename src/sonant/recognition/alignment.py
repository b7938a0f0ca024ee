"""A head's scores for every frame of a recording, however long it is.

Finding when each word of a known text is said.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sonant.audio.io import lost_times
from sonant.model.heads.base import TextHead
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.recognition.inference import AudioInput, SegmentOutputs, run_inference
from sonant.recognition.transcript import AlignedWord, Alignment, Word
from sonant.search.forced_alignment import build_aligner
from sonant.search.scorers import Emissions, Token, get_emissions
from sonant.text.tokenizer import WrittenWord, tokenize_transcript
from sonant.utils.errors import SonantError


@dataclass(frozen=True)
class TimedEmissions:
    emissions: Emissions
    frame_times: NDArray[np.float64]
    """When each frame starts. Long pauses have no frames."""
    frame_seconds: float
    duration: float
    lost: tuple[tuple[float, float], ...] = ()

    def time_span(self, first: int, last: int) -> tuple[float, float]:
        """In seconds, the frames from `first` to before `last`."""
        start, following = (
            self.frame_times[min(at, len(self.frame_times) - 1)] for at in (first, last)
        )
        end = self.frame_times[last - 1] + self.frame_seconds if last > first else start
        end = min(end, following) if last < len(self.frame_times) else end
        return min(round(float(start), 3), self.duration), min(round(float(end), 3), self.duration)


def compute_emissions(
    model: Model, head: TextHead, inputs: Iterable[AudioInput], sample_rate: int | None = None
) -> Iterator[TimedEmissions | SonantError]:
    def read(taps: Taps, _: Sequence[float]) -> Sequence[Emissions]:
        return get_emissions(head.scorer(taps))

    for heard in run_inference(model, inputs, sample_rate, read):
        if isinstance(heard, SonantError):
            yield heard
        elif not heard.outputs:
            yield SonantError("The audio is silent or empty. Check it, and the channel.")
        else:
            yield _merge_emissions(heard, head.frame_seconds)


def _merge_emissions(heard: SegmentOutputs[Emissions], frame_seconds: float) -> TimedEmissions:
    """Where pieces overlap, each gives its nearer half."""
    frames, times = [], []
    for at, ((start, end), piece) in enumerate(zip(heard.spans, heard.outputs, strict=True)):
        low = (heard.spans[at - 1][1] + start) / 2 if at else -np.inf
        high = (end + heard.spans[at + 1][0]) / 2 if at + 1 < len(heard.spans) else np.inf
        own = start + frame_seconds * np.arange(len(piece.frames))
        is_kept = (own >= low - 1e-9) & (own < high - 1e-9)
        frames.append(piece.frames[is_kept])
        times.append(own[is_kept])
    emissions = replace(heard.outputs[0], frames=np.concatenate(frames))
    return TimedEmissions(
        emissions, np.concatenate(times), frame_seconds, heard.duration, lost_times(heard.gaps)
    )


MAX_TEXT_CHARACTERS = 2_000_000


def align_each(
    model: Model, head: TextHead, inputs: Iterable[tuple[AudioInput, str]], sample_rate: int | None
) -> Iterator[Alignment | SonantError]:
    def prepared(
        audio: AudioInput, text: str
    ) -> tuple[AudioInput, str, list[WrittenWord]] | SonantError:
        try:
            return audio, text, _parse_text(text, head)
        except SonantError as error:  # Its audio is then never read.
            return error

    jobs, ahead = itertools.tee(itertools.starmap(prepared, inputs))
    results = compute_emissions(
        model, head, (job[0] for job in ahead if isinstance(job, tuple)), sample_rate
    )
    for job in jobs:
        if isinstance(job, SonantError):
            yield job
        elif isinstance(emitted := next(results), SonantError):
            yield emitted
        else:
            try:
                yield _align(emitted, *job[1:], head)
            except SonantError as error:
                yield error


def _parse_text(text: str, head: TextHead) -> list[WrittenWord]:
    if not isinstance(text, str):
        raise SonantError(f"The text is a {type(text).__name__}. Pass the words, as a string.")
    if len(text) > MAX_TEXT_CHARACTERS:
        limit = f"{MAX_TEXT_CHARACTERS:,} characters"
        raise SonantError(f"The text is longer than the limit of {limit}. Align it in parts.")
    if not (script := tokenize_transcript(text, head.spelling)):
        raise SonantError("The text has no words to align. Write what is said.")
    if not any(word.encodings for word in script):
        raise SonantError("The model can spell no word of the text. Use one for its alphabet.")
    return script


def _align(
    emitted: TimedEmissions, text: str, script: Sequence[WrittenWord], head: TextHead
) -> Alignment:
    symbols = head.tokenizer.tokens
    aligner = build_aligner(emitted.emissions, symbols.index(" ") if " " in symbols else None)
    placed = aligner.align([word.encodings for word in script])

    def timed(own: Sequence[Token]) -> tuple[Word, ...]:
        """Inside a word, a token lasts until the next."""
        starts = [emitted.time_span(token.start, token.end)[0] for token in own]
        ends = [*starts[1:], *(emitted.time_span(token.start, token.end)[1] for token in own[-1:])]
        return tuple(
            Word(symbols[token.id].strip(), start, end, round(token.probability, 4))
            for token, start, end in zip(own, starts, ends, strict=True)
        )

    words, end = [], 0.0
    for written, own, is_matched in zip(script, placed.tokens, placed.is_matched, strict=True):
        tokens = timed(own)
        start, end = (tokens[0].start, tokens[-1].end) if tokens else (end, end)
        confidence = min((token.confidence for token in tokens), default=0.0)
        word, place = " ".join(text[written.start : written.end].split()), written[:2]
        words.append(AlignedWord(word, start, end, confidence, is_matched, place, tokens))
    mismatches = tuple(emitted.time_span(*frames) for frames in placed.mismatches)
    return Alignment(tuple(words), emitted.duration, text, mismatches, emitted.lost)
