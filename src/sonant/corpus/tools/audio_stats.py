"""Decoding each utterance of a corpus to measure its duration, silence, clipping and dropouts.

For a large corpus the results are cached until a recording's file changes.
"""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import lru_cache

import numpy as np

from sonant.audio.backends.damage import find_dropout
from sonant.audio.io import Audio, AudioSpan, is_silent, read_signal
from sonant.audio.sources import ArchiveSource, AudioError
from sonant.corpus.reader import Corpus
from sonant.utils import disk_cache
from sonant.utils.console import ProgressBar
from sonant.utils.parallel import prefetch_map

_SPANS_PER_JOB = 16
_MIN_SPANS_TO_CACHE = 500
_DIGEST_BYTES = 12
_CACHE_DTYPE = np.dtype("V12, f8, i4, ?, f8, V12, f8")  # A span's key, and then its `AudioStats`.


@dataclass(frozen=True, slots=True)
class AudioStats:
    """The measurements of one utterance's decoded audio."""

    seconds: float
    sample_rate: int | None
    """The sample rate in hertz, or `None` for stored features and text."""
    is_silent: bool
    clipped_share: float
    """The share of the samples that are at full scale."""
    digest: bytes
    """A hash of the samples, by which duplicates are found."""
    dropout_at: float = 0.0
    """The time in seconds at which digital silence interrupts a sound, or 0 if it never does."""


def compute_audio_stats(corpus: Corpus, title: str) -> Iterator[AudioStats | AudioError]:
    """Yield each utterance's measurements or its error, under a progress bar with this `title`.

    All the audio is decoded, because headers and manifests can both be wrong about a duration.
    """
    spans = [utterance.audio for utterance in corpus.utterances]
    corpus_key = f"measurements 3 {corpus.path}"
    use_cache = len(spans) >= _MIN_SPANS_TO_CACHE
    cached = _load_cached(corpus_key) if use_cache else {}
    current: dict[bytes, AudioStats] = {}

    @lru_cache(maxsize=4096)
    def measure(span: AudioSpan) -> AudioStats | AudioError:
        key = _span_key(span) if use_cache else b""
        stats = cached.get(key) or _compute_stats(span)
        if key and isinstance(stats, AudioStats):
            current[key] = stats
        return stats

    jobs = (spans[i : i + _SPANS_PER_JOB] for i in range(0, len(spans), _SPANS_PER_JOB))
    num_done = 0
    with ProgressBar(title) as progress:
        for results in prefetch_map(lambda job: [measure(span) for span in job], jobs):
            num_done += len(results)
            # Save before the last yield, since the caller may never resume this generator.
            if num_done == len(spans) and current.keys() - cached.keys():
                _save_cached(corpus_key, current)
            yield from results
            progress.update(num_done / len(spans))


def _save_cached(corpus_key: str, stats: dict[bytes, AudioStats]) -> None:
    fields = ((key, *astuple(value)) for key, value in stats.items())
    rows = [(key, seconds, rate or 0, *rest) for key, seconds, rate, *rest in fields]
    disk_cache.save_arrays(corpus_key, {"rows": np.array(rows, _CACHE_DTYPE).view(np.uint8)})


def _load_cached(corpus_key: str) -> dict[bytes, AudioStats]:
    data = disk_cache.load_arrays(corpus_key).get("rows", np.zeros(0, np.uint8))
    rows = np.frombuffer(data, _CACHE_DTYPE, len(data) // _CACHE_DTYPE.itemsize).tolist()
    return {key: AudioStats(seconds, rate or None, *rest) for key, seconds, rate, *rest in rows}


def _span_key(span: AudioSpan) -> bytes:
    """Return a cache key that changes when the recording does, or b"" if it has no file."""
    source = span.source
    path = source.archive.path if isinstance(source, ArchiveSource) else source.path
    byte_offset = source.offset if isinstance(source, ArchiveSource) else 0
    try:
        status = os.stat(path or "")
    except (OSError, ValueError):
        return b""
    file = path, byte_offset, status.st_size, status.st_mtime_ns
    excerpt = span.offset, span.duration, span.channel, span.speed
    return hashlib.blake2b(ascii([file, excerpt]).encode(), digest_size=_DIGEST_BYTES).digest()


def _compute_stats(span: AudioSpan) -> AudioStats | AudioError:
    try:
        signal = read_signal(span)
    except AudioError as error:
        return error.with_traceback(None)
    samples = signal.samples
    rate = signal.sample_rate if isinstance(signal, Audio) else None
    magnitudes = np.abs(samples)
    peak = float(magnitudes.max(initial=0))
    clipped = float((magnitudes >= 0.995 * peak).mean()) if rate and peak > 0.95 else 0.0
    digest = hashlib.blake2b(samples.tobytes(), digest_size=_DIGEST_BYTES).digest()
    dropout = (rate and find_dropout(samples, rate)) or 0.0
    return AudioStats(signal.seconds, rate, is_silent(signal), clipped, digest, dropout)
