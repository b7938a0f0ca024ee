"""Content hashes of audio, which identify an utterance even after its file is moved or renamed.

A model stores the hashes of its training data, so that it is not scored on that data by mistake.
"""

import hashlib
import math
import os
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from sonant.audio.io import AudioSpan
from sonant.audio.sources import ArchiveSource, AudioSource, TextSource
from sonant.corpus.utterance import Utterance
from sonant.utils.errors import SonantError
from sonant.utils.parallel import prefetch_map

_BLOCKS, _BLOCK_BYTES = 8, 8192  # Only this much of a file is hashed, in evenly spaced blocks.
_SOURCES_PER_JOB = 256
_UNREADABLE = 0  # The digest of a recording that cannot be read.
_ALL_CHANNELS = -1
_END_OF_FILE_MS = 1 << 40
_SOURCE_BLOCK_OFFSET = 42  # In a FLAC file, this is just after the STREAMINFO block.
_SOURCE_BLOCK = struct.Struct("<8s4q")  # `_SOURCE_MARK`, and then a row of `AudioHashes`.
_SOURCE_MARK = b"\x02\x00\x00\x24SNNT"  # The header of a 36-byte APPLICATION block, and its id.
_MIN_OVERLAP = 0.2  # A share of the shorter span. Neighbouring annotations often overlap by less.

_HashRow = tuple[int, int, int, int]


@dataclass(frozen=True)
class AudioHashes:
    """The hashes of some utterances. They reveal nothing about a recording that one does not have.

    `rows` has the shape (N, 4): the recording's digest, the start and end in milliseconds, and the
    channel.
    """

    rows: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 4), np.int64))

    def __len__(self) -> int:
        return len(self.rows)

    def __or__(self, other: "AudioHashes") -> Self:
        return type(self)(np.unique(np.concatenate([self.rows, other.rows]), axis=0))

    def without(self, other: "AudioHashes") -> Self:
        """Return the rows that share no speech with `other`."""
        return type(self)(self.rows[~self.overlaps(other)])

    def overlaps(self, other: "AudioHashes") -> NDArray[np.bool_]:
        """Return a mask (N,) that is true where a row shares speech with any row of `other`."""
        known = other.rows[np.argsort(other.rows[:, 0])]
        firsts = np.searchsorted(known[:, 0], self.rows[:, 0], "left")
        lasts = np.searchsorted(known[:, 0], self.rows[:, 0], "right")
        mask = np.zeros(len(self), bool)
        for row in np.flatnonzero((lasts > firsts) & (self.rows[:, 0] != _UNREADABLE)):
            _, start, end, channel = self.rows[row]
            _, starts, ends, channels = known[firsts[row] : lasts[row]].T
            shared = np.minimum(end, ends) - np.maximum(start, starts)
            overlaps = shared > _MIN_OVERLAP * np.minimum(end - start, ends - starts)
            if channel != _ALL_CHANNELS:
                overlaps &= (channels == channel) | (channels == _ALL_CHANNELS)
            mask[row] = overlaps.any()
        return mask


class AudioHasher:
    """Computes the `AudioHashes` of utterances, reading each recording only once."""

    def __init__(self) -> None:
        self._source_hashes: dict[AudioSource, _HashRow] = {}

    def __call__(self, utterances: Iterable[Utterance]) -> AudioHashes:
        spans = [utterance.audio for utterance in utterances]
        sources = dict.fromkeys(span.source for span in spans)
        new = [source for source in sources if source not in self._source_hashes]
        jobs = [new[i : i + _SOURCES_PER_JOB] for i in range(0, len(new), _SOURCES_PER_JOB)]
        for hashes in prefetch_map(lambda job: {src: _hash_source(src) for src in job}, jobs):
            self._source_hashes.update(hashes)
        rows = np.empty((len(spans), 4), np.int64)
        for i, span in enumerate(spans):
            rows[i] = _hash_span(span, self._source_hashes[span.source])
        return AudioHashes(rows)


def embed_source_hash(flac: bytes, original: AudioSpan) -> bytes:
    """Add a metadata block to a FLAC copy of `original`, so that the copy has the same hash.

    Without it, a model would take an exported copy of its training data for new speech.
    """
    if flac[4] & 0x80:  # STREAMINFO is flagged as the last block, so no other may follow it.
        return flac
    block = _SOURCE_BLOCK.pack(_SOURCE_MARK, *_hash_span(original, _hash_source(original.source)))
    return flac[:_SOURCE_BLOCK_OFFSET] + block + flac[_SOURCE_BLOCK_OFFSET:]


def _hash_span(span: AudioSpan, source_row: _HashRow) -> _HashRow:
    """Narrow the row of a whole recording to the times and channel of a span of it."""
    digest, first_ms, last_ms, channel = source_row
    end = math.inf if span.duration is None else span.offset + span.duration
    start_ms, end_ms = (min(first_ms + 1000 * span.speed * t, last_ms) for t in (span.offset, end))
    if span.channel is not None and channel == _ALL_CHANNELS:
        channel = span.channel
    return digest, round(start_ms), round(end_ms), channel


def _hash_source(source: AudioSource) -> _HashRow:
    """Return the row of a whole recording, or the row that `embed_source_hash` stored in it."""
    try:
        sample = _sample_bytes(source)
    except (OSError, ValueError, SonantError):  # Whoever reads the audio reports that.
        return _UNREADABLE, 0, _END_OF_FILE_MS, _ALL_CHANNELS
    if sample.startswith(b"fLaC") and sample.startswith(_SOURCE_MARK, _SOURCE_BLOCK_OFFSET):
        with suppress(struct.error):
            _, digest, start, end, channel = _SOURCE_BLOCK.unpack_from(sample, _SOURCE_BLOCK_OFFSET)
            if 0 <= start <= end <= _END_OF_FILE_MS:
                return digest, start, end, channel
    digest = int.from_bytes(hashlib.sha256(sample).digest()[:8], "little", signed=True)
    return digest, 0, _END_OF_FILE_MS, _ALL_CHANNELS


def _sample_bytes(source: AudioSource) -> bytes:
    """Read the bytes to hash. They are the same in a tar archive as in a file of their own."""
    if isinstance(source, TextSource):
        return source.content.encode(errors="surrogatepass")
    if isinstance(source, ArchiveSource):
        with source.archive.open() as file:
            return _sample_range(file, source.offset, source.size or _BLOCKS * _BLOCK_BYTES)
    if source.path and not source.path.is_file():  # Opening a named pipe would wait for ever.
        raise FileNotFoundError
    with source.open() as file:
        return _sample_range(file, 0, file.seek(0, os.SEEK_END))


def _sample_range(file: BinaryIO, start: int, size: int) -> bytes:
    if size <= _BLOCKS * _BLOCK_BYTES:
        file.seek(start)
        return file.read(size)
    blocks = []
    for i in range(_BLOCKS):
        file.seek(start + (size - _BLOCK_BYTES) * i // (_BLOCKS - 1))
        blocks.append(file.read(_BLOCK_BYTES))
    return b"".join(blocks) + size.to_bytes(8, "little")


def hash_metadata(utterances: Sequence[Utterance]) -> str:
    """Hash the ids, transcripts, times, channels and labels of utterances, but not their paths."""
    digest = hashlib.sha256()
    for start in range(0, len(utterances), 10_000):
        lines = [
            f"{u.id} {u.text} {u.audio.offset} {u.audio.duration} {u.audio.channel} {u.labels}\0"
            for u in utterances[start : start + 10_000]
        ]
        digest.update("".join(lines).encode(errors="surrogatepass"))
    return digest.hexdigest()[:16]
