"""Recognising audio by its content, wherever it has been moved and whatever it is called."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from sonant.audio.sources import Member, Source, Text
from sonant.corpus.utterance import Utterance
from sonant.errors import SonantError
from sonant.parallel import map_ahead

_BLOCKS, _BLOCK_BYTES = 8, 8192  # So much of a file is hashed, at even distances.
_SOURCES_PER_JOB = 256
_UNREADABLE, _ALL_CHANNELS, _TO_THE_END = 0, -1, 1 << 40
_SAME_SPEECH = 0.2  # Of the shorter span. Neighbouring annotations often overlap by less.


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
        return type(self)(self.rows[~self.found_in(other)])

    def found_in(self, other: "AudioHashes") -> NDArray[np.bool_]:
        """For each row, whether it shares speech with any row of `other`."""
        known = other.rows[np.argsort(other.rows[:, 0])]
        firsts = np.searchsorted(known[:, 0], self.rows[:, 0], "left")
        lasts = np.searchsorted(known[:, 0], self.rows[:, 0], "right")
        found = np.zeros(len(self), bool)
        for row in np.flatnonzero((lasts > firsts) & (self.rows[:, 0] != _UNREADABLE)):
            _, start, end, channel = self.rows[row]
            _, starts, ends, channels = known[firsts[row] : lasts[row]].T
            shared = np.minimum(end, ends) - np.maximum(start, starts)
            overlaps = shared > _SAME_SPEECH * np.minimum(end - start, ends - starts)
            if channel != _ALL_CHANNELS:
                overlaps &= (channels == channel) | (channels == _ALL_CHANNELS)
            found[row] = overlaps.any()
        return found


class AudioHasher:
    """Hashes utterances, and reads each recording only once."""

    def __init__(self) -> None:
        self._hashes: dict[Source, int] = {}

    def __call__(self, utterances: Iterable[Utterance]) -> AudioHashes:
        spans = [utterance.audio for utterance in utterances]
        new = [*dict.fromkeys(span.source for span in spans if span.source not in self._hashes)]
        jobs = [new[at : at + _SOURCES_PER_JOB] for at in range(0, len(new), _SOURCES_PER_JOB)]
        for sources, hashes in zip(jobs, map_ahead(_hash_each, jobs), strict=True):
            self._hashes.update(zip(sources, hashes, strict=True))
        rows = np.empty((len(spans), 4), np.int64)
        for row, span in enumerate(spans):
            end = _TO_THE_END if span.duration is None else span.offset + span.duration
            times = (min(1000 * span.speed * time, _TO_THE_END) for time in (span.offset, end))
            channel = _ALL_CHANNELS if span.channel is None else span.channel
            rows[row] = self._hashes[span.source], *map(round, times), channel
        return AudioHashes(rows)


def _hash_each(sources: Sequence[Source]) -> list[int]:
    hashes = []
    for source in sources:
        try:
            digest = hashlib.sha256(_sample_of(source)).digest()
            hashes.append(int.from_bytes(digest[:8], "little", signed=True))
        except (OSError, ValueError, SonantError):  # Whoever reads the audio reports that.
            hashes.append(_UNREADABLE)
    return hashes


def _sample_of(source: Source) -> bytes:
    """A recording gives the same bytes in a tar archive as in a file of its own."""
    if isinstance(source, Text):
        return source.content.encode(errors="surrogatepass")
    if isinstance(source, Member):
        with source.archive.open() as file:
            return _sample_between(file, source.offset, source.size or _BLOCKS * _BLOCK_BYTES)
    if source.path and not source.path.is_file():  # Opening a named pipe would wait for ever.
        raise FileNotFoundError
    with source.open() as file:
        return _sample_between(file, 0, file.seek(0, os.SEEK_END))


def _sample_between(file: BinaryIO, start: int, size: int) -> bytes:
    if size <= _BLOCKS * _BLOCK_BYTES:
        file.seek(start)
        return file.read(size)
    blocks = [size.to_bytes(8, "little")]
    for number in range(_BLOCKS):
        file.seek(start + (size - _BLOCK_BYTES) * number // (_BLOCKS - 1))
        blocks.append(file.read(_BLOCK_BYTES))
    return b"".join(blocks)
