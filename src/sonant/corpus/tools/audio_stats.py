"""What decoding each recording of a corpus shows. It is cached until the file changes."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from sonant.audio.backends.damage import find_dropout
from sonant.audio.io import Audio, AudioSpan, is_silent, read_signal
from sonant.audio.sources import ArchiveSource, AudioError
from sonant.corpus.reader import Corpus
from sonant.utils import disk_cache
from sonant.utils.console import ProgressBar
from sonant.utils.parallel import prefetch_map

_SPANS_PER_JOB, _MIN_SPANS_TO_CACHE, _DIGEST_BYTES = 16, 500, 12
_CACHE_DTYPE = np.dtype("V12, f8, i4, ?, f8, V12, f8")  # A stamp, and then a `Measurement`.


@dataclass(frozen=True, slots=True)
class AudioStats:
    seconds: float
    sample_rate: int | None
    """`None` for stored features and text."""
    is_silent: bool
    clipped_share: float
    """The share of the samples that are at full scale."""
    digest: bytes
    dropout_at: float = 0.0
    """The second at which digital silence breaks into a sound, or 0 if it never does."""


def compute_audio_stats(corpus: Corpus, title: str) -> Iterator[AudioStats | AudioError]:
    """Decode everything, since headers and manifests can both be wrong about a length."""
    spans, key = [one.audio for one in corpus.utterances], f"measurements 3 {corpus.path}"
    is_cached = len(spans) >= _MIN_SPANS_TO_CACHE
    known, fresh = _load_cached(key) if is_cached else {}, dict[bytes, AudioStats]()

    @lru_cache(maxsize=4096)
    def measure(span: AudioSpan) -> AudioStats | AudioError:
        stamp = _cache_key(span) if is_cached else b""
        found = known.get(stamp) or _compute_stats(span)
        if stamp and isinstance(found, AudioStats):
            fresh[stamp] = found
        return found

    chunks = (
        spans[start : start + _SPANS_PER_JOB] for start in range(0, len(spans), _SPANS_PER_JOB)
    )
    with ProgressBar(title) as progress:
        for number, results in enumerate(prefetch_map(lambda own: [*map(measure, own)], chunks), 1):
            if _SPANS_PER_JOB * number >= len(spans) and fresh.keys() - known.keys():
                rows = [
                    (
                        stamp,
                        one.seconds,
                        one.sample_rate or 0,
                        one.is_silent,
                        one.clipped_share,
                        one.digest,
                        one.dropout_at,
                    )
                    for stamp, one in fresh.items()
                ]
                disk_cache.save_arrays(key, {"rows": np.array(rows, _CACHE_DTYPE).view(np.uint8)})
            yield from results
            progress.update(min(_SPANS_PER_JOB * number / len(spans), 1))


def _load_cached(key: str) -> dict[bytes, AudioStats]:
    rows = disk_cache.load_arrays(key).get("rows", np.zeros(0, np.uint8))
    return {
        stamp: AudioStats(seconds, rate or None, *rest)
        for stamp, seconds, rate, *rest in np.frombuffer(
            rows, _CACHE_DTYPE, len(rows) // _CACHE_DTYPE.itemsize
        ).tolist()
    }


def _cache_key(span: AudioSpan) -> bytes:
    """It changes if the recording does. Empty where that cannot be told."""
    source = span.source
    path, at = (
        (source.archive.path, source.offset)
        if isinstance(source, ArchiveSource)
        else (source.path, 0)
    )
    try:
        status = os.stat(path or "")
    except (OSError, ValueError):
        return b""
    facts = path, at, status.st_size, status.st_mtime_ns
    place = span.offset, span.duration, span.channel, span.speed
    return hashlib.blake2b(ascii([facts, place]).encode(), digest_size=_DIGEST_BYTES).digest()


def _compute_stats(span: AudioSpan) -> AudioStats | AudioError:
    try:
        signal = read_signal(span)
    except AudioError as error:
        return error.with_traceback(None)
    rate, samples = signal.sample_rate if isinstance(signal, Audio) else None, signal.samples
    magnitudes = np.abs(samples)
    peak = float(magnitudes.max(initial=0))
    at_peak = float((magnitudes >= 0.995 * peak).mean()) if rate and peak > 0.95 else 0.0
    digest = hashlib.blake2b(samples.tobytes(), digest_size=_DIGEST_BYTES).digest()
    dropout = (rate and find_dropout(samples, rate)) or 0.0
    return AudioStats(signal.seconds, rate, is_silent(signal), at_peak, digest, dropout)
