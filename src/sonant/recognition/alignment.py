"""Forced alignment of long recordings: finding when each word of a known text is said.

The model's emissions are computed a segment at a time and joined. `sonant.search.forced_alignment`
places the tokens among the frames, and this module turns those frames into timed words.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sonant.audio.io import lost_times
from sonant.model.encoders.fused import use_fused_kernels
from sonant.model.heads.base import TextHead
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.recognition.inference import AudioInput, SegmentOutputs, run_inference
from sonant.recognition.transcript import AlignedWord, Alignment, Word
from sonant.recognition.written_words import spoken_tokens, unspoken_token_ids
from sonant.search.forced_alignment import build_aligner
from sonant.search.scorers import Emissions, Token, get_emissions
from sonant.text.tokenizer import WrittenWord, tokenize_transcript
from sonant.utils.errors import SonantError

MAX_TEXT_CHARACTERS = 2_000_000
_AlignJob = tuple[AudioInput, str, list[WrittenWord]]
"""A recording, its text, and the text's words with their tokens."""


@dataclass(frozen=True)
class TimedEmissions:
    """A head's scores for every frame of one recording, and the time of each frame."""

    emissions: Emissions
    frame_times: NDArray[np.float64]  # (T,)
    """The second at which each frame starts. Long pauses have no frames."""
    frame_seconds: float
    duration: float
    lost: tuple[tuple[float, float], ...] = ()

    def time_span(self, first: int, stop: int) -> tuple[float, float]:
        """Return the start and end, in seconds, of the frames in `range(first, stop)`."""
        times = self.frame_times
        start = times[min(first, len(times) - 1)]
        end = times[stop - 1] + self.frame_seconds if stop > first else start
        if stop < len(times):
            end = min(end, times[stop])
        return min(round(float(start), 3), self.duration), min(round(float(end), 3), self.duration)


def compute_emissions(
    model: Model, head: TextHead, inputs: Iterable[AudioInput], sample_rate: int | None = None
) -> Iterator[TimedEmissions | SonantError]:
    """Yield the emissions of a CTC or ASG head for each input, however long, or else its error."""

    def to_emissions(taps: Taps, _: Sequence[float]) -> Sequence[Emissions]:
        return get_emissions(head.scorer(taps))

    use_fused_kernels(model)
    for result in run_inference(model, inputs, sample_rate, to_emissions):
        if isinstance(result, SonantError):
            yield result
        elif not result.outputs:
            yield SonantError("The audio is silent or empty. Check it, and the channel.")
        else:
            yield _merge_emissions(result, head.frame_seconds)


def _merge_emissions(segments: SegmentOutputs[Emissions], frame_seconds: float) -> TimedEmissions:
    """Join the segments' frames. Where two segments overlap, each gives its nearer half."""
    middles = [(end + start) / 2 for (_, end), (start, _) in itertools.pairwise(segments.spans)]
    bounds = [-np.inf, *middles, np.inf]
    kept_frames, kept_times = [], []
    for i, emissions in enumerate(segments.outputs):
        times = segments.spans[i][0] + frame_seconds * np.arange(len(emissions.frames))
        is_kept = (times >= bounds[i] - 1e-9) & (times < bounds[i + 1] - 1e-9)
        kept_frames.append(emissions.frames[is_kept])
        kept_times.append(times[is_kept])
    emissions = replace(segments.outputs[0], frames=np.concatenate(kept_frames), lm_frames=None)
    times, lost = np.concatenate(kept_times), lost_times(segments.gaps)
    return TimedEmissions(emissions, times, frame_seconds, segments.duration, lost)


def align_each(
    model: Model, head: TextHead, inputs: Iterable[tuple[AudioInput, str]], sample_rate: int | None
) -> Iterator[Alignment | SonantError]:
    """Yield the alignment of each (audio, text) pair, in order, or else its error."""

    def make_job(audio: AudioInput, text: str) -> _AlignJob | SonantError:
        try:
            return audio, text, _parse_text(text, head)
        except SonantError as error:  # Its audio is then never read.
            return error

    # Inference reads ahead of the results, so it gets its own iterator over the jobs.
    jobs, jobs_ahead = itertools.tee(itertools.starmap(make_job, inputs))
    recordings = (job[0] for job in jobs_ahead if isinstance(job, tuple))
    results = compute_emissions(model, head, recordings, sample_rate)
    for job in jobs:
        if isinstance(job, SonantError):
            yield job
            continue
        result = next(results)
        try:
            yield result if isinstance(result, SonantError) else _align(result, *job[1:], head)
        except SonantError as error:
            yield error


def _parse_text(text: str, head: TextHead) -> list[WrittenWord]:
    if not isinstance(text, str):
        raise SonantError(f"The text is a {type(text).__name__}. Pass the words, as a string.")
    if len(text) > MAX_TEXT_CHARACTERS:
        limit = f"{MAX_TEXT_CHARACTERS:,} characters"
        raise SonantError(f"The text is longer than the limit of {limit}. Align it in parts.")
    if not (words := tokenize_transcript(text, head.spelling)):
        raise SonantError("The text has no words to align. Write what is said.")
    if not any(word.encodings for word in words):
        raise SonantError("The model can spell no word of the text. Use a model for its alphabet.")
    return words


def _align(
    frames: TimedEmissions, text: str, written: Sequence[WrittenWord], head: TextHead
) -> Alignment:
    vocabulary = head.units.tokens
    aligner = build_aligner(frames.emissions, vocabulary.index(" ") if " " in vocabulary else None)
    path = aligner.align([word.encodings for word in written])
    unspoken = unspoken_token_ids(head.units, head.spelling.policy)

    def time_tokens(tokens: Sequence[Token]) -> tuple[Word, ...]:
        """Time one word's tokens. Each but the last lasts until the next one starts."""
        spans = [frames.time_span(token.start, token.end) for token in tokens]
        ends = [start for start, _ in spans[1:]] + [end for _, end in spans[-1:]]
        return tuple(
            Word(vocabulary[token.id].strip(), start, end, round(token.probability, 4))
            for token, (start, _), end in zip(tokens, spans, ends, strict=True)
        )

    words, end = [], 0.0
    for word, word_tokens, is_matched in zip(written, path.tokens, path.is_matched, strict=True):
        tokens = time_tokens(spoken_tokens(word_tokens, unspoken))
        start, end = (tokens[0].start, tokens[-1].end) if tokens else (end, end)
        confidence = min((token.confidence for token in tokens), default=0.0)
        label, offsets = " ".join(text[word.start : word.end].split()), (word.start, word.end)
        words.append(AlignedWord(label, start, end, confidence, is_matched, offsets, tokens))
    mismatches = tuple(frames.time_span(*span) for span in path.mismatches)
    return Alignment(tuple(words), frames.duration, text, mismatches, frames.lost)
