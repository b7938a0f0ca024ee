"""Recognising audio by its content, wherever it has been moved and whatever it is called.

The lengths of many recordings, from their headers.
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

_BLOCKS, _BLOCK_BYTES = 8, 8192  # So much of a file is hashed, at even distances.
_SOURCES_PER_JOB = 256
_UNREADABLE, _ALL_CHANNELS, _END_OF_FILE_MS = 0, -1, 1 << 40
_SOURCE_BLOCK_OFFSET = 42  # In a FLAC file, just after the STREAMINFO block.
_SOURCE_BLOCK = struct.Struct("<8s4q")  # Its mark, and a row of `AudioHashes`.
_SOURCE_MARK = b"\x02\x00\x00\x24SNNT"  # An APPLICATION block of 36 bytes, and its id.
_MIN_OVERLAP = 0.2  # Of the shorter span. Neighbouring annotations often overlap by less.

_HashRow = tuple[int, int, int, int]


@dataclass(frozen=True)
class AudioHashes:
    """A row for each utterance: its recording's hash, its start and end in milliseconds, and its
    channel. Nothing can be learned from them about a recording that one does not have."""

    rows: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 4), np.int64))

    def __len__(self) -> int:
        return len(self.rows)

    def __or__(self, other: "AudioHashes") -> Self:
        return type(self)(np.unique(np.concatenate([self.rows, other.rows]), axis=0))

    def without(self, other: "AudioHashes") -> Self:
        return type(self)(self.rows[~self.overlaps(other)])

    def overlaps(self, other: "AudioHashes") -> NDArray[np.bool_]:
        """For each row, whether it shares speech with any row of `other`."""
        known = other.rows[np.argsort(other.rows[:, 0])]
        firsts = np.searchsorted(known[:, 0], self.rows[:, 0], "left")
        lasts = np.searchsorted(known[:, 0], self.rows[:, 0], "right")
        found = np.zeros(len(self), bool)
        for row in np.flatnonzero((lasts > firsts) & (self.rows[:, 0] != _UNREADABLE)):
            _, start, end, channel = self.rows[row]
            _, starts, ends, channels = known[firsts[row] : lasts[row]].T
            shared = np.minimum(end, ends) - np.maximum(start, starts)
            overlaps = shared > _MIN_OVERLAP * np.minimum(end - start, ends - starts)
            if channel != _ALL_CHANNELS:
                overlaps &= (channels == channel) | (channels == _ALL_CHANNELS)
            found[row] = overlaps.any()
        return found


class AudioHasher:
    """Hashes utterances, and reads each recording only once."""

    def __init__(self) -> None:
        self._source_hashes: dict[AudioSource, _HashRow] = {}

    def __call__(self, utterances: Iterable[Utterance]) -> AudioHashes:
        spans = [utterance.audio for utterance in utterances]
        new = [
            *dict.fromkeys(span.source for span in spans if span.source not in self._source_hashes)
        ]
        jobs = [new[at : at + _SOURCES_PER_JOB] for at in range(0, len(new), _SOURCES_PER_JOB)]
        results = prefetch_map(lambda sources: [*map(_hash_source, sources)], jobs)
        for sources, wholes in zip(jobs, results, strict=True):
            self._source_hashes.update(zip(sources, wholes, strict=True))
        rows = np.empty((len(spans), 4), np.int64)
        for number, span in enumerate(spans):
            rows[number] = _hash_span(span, self._source_hashes[span.source])
        return AudioHashes(rows)


def embed_source_hash(flac: bytes, original: AudioSpan) -> bytes:
    """A FLAC file that holds the audio of `original`, with a note that makes it hash the same.
    Without that, a model would take an exported copy of its training data for new speech."""
    block = _SOURCE_BLOCK.pack(_SOURCE_MARK, *_hash_span(original, _hash_source(original.source)))
    is_followed = not flac[4] & 0x80  # Or STREAMINFO is the last block, and nothing may follow.
    return flac[:_SOURCE_BLOCK_OFFSET] + block * is_followed + flac[_SOURCE_BLOCK_OFFSET:]


def _hash_span(span: AudioSpan, whole: _HashRow) -> _HashRow:
    digest, first, last, channel = whole
    end = math.inf if span.duration is None else span.offset + span.duration
    start, end = (min(first + 1000 * span.speed * time, last) for time in (span.offset, end))
    is_chosen = span.channel is not None and channel == _ALL_CHANNELS
    return digest, round(start), round(end), span.channel or 0 if is_chosen else channel


def _hash_source(source: AudioSource) -> _HashRow:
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
    """A recording gives the same bytes in a tar archive as in a file of its own."""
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
    for number in range(_BLOCKS):
        file.seek(start + (size - _BLOCK_BYTES) * number // (_BLOCKS - 1))
        blocks.append(file.read(_BLOCK_BYTES))
    return b"".join(blocks) + size.to_bytes(8, "little")


def hash_metadata(utterances: Sequence[Utterance]) -> str:
    """Of all that their corpus says of them, but for paths."""
    digest = hashlib.sha256()
    for at in range(0, len(utterances), 10_000):
        lines = [
            f"{x.id} {x.text} {x.audio.offset} {x.audio.duration} {x.audio.channel} {x.labels}\0"
            for x in utterances[at : at + 10_000]
        ]
        digest.update("".join(lines).encode(errors="surrogatepass"))
    return digest.hexdigest()[:16]
