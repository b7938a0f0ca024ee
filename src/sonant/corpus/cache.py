"""Features, computed once: kept in memory up to a bound, and on disk past it."""

import hashlib
import json
import zlib
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sonant.audio.features import Features
from sonant.audio.reading import Audio, Signal, read_signal
from sonant.audio.sources import AudioError, Spool
from sonant.corpus.utterance import Problem, Utterance
from sonant.parallel import map_ahead, using_threads


@dataclass(slots=True)
class Example:
    """An utterance that is ready to go into batches."""

    utterance: Utterance
    seconds: float
    frames: int
    features: Callable[[], Features]
    checksum: int = 0
    """Of the decoded audio."""
    targets: dict[str, Any] = field(default_factory=dict)
    """What each head is to learn from it."""
    min_frames: int = 1
    """The fewest frames in which all its targets fit."""
    audio: Callable[[], Audio] | None = None
    """If it is kept, for sound effects."""
    stored: tuple[int, ...] = ()
    """If any, `features` gives these frozen layers' outputs, whose frames `min_frames` counts."""


class FeatureCache:
    """Holds features in half precision, so that memory and disk give the same numbers."""

    def __init__(self, memory_bytes: int = 1 << 30, folder: Path | None = None) -> None:
        self._room, self._spool = memory_bytes, Spool(folder)
        self.memory_bytes = 0

    @property
    def disk_bytes(self) -> int:
        return self._spool.size

    def add(self, features: Features) -> Callable[[], Features]:
        """Keep `features`, and return the function that fetches them."""
        stored = features.astype(np.float16)
        if self.memory_bytes + stored.nbytes <= self._room:
            self.memory_bytes += stored.nbytes
            return lambda: _widen(stored)
        fetch, shape = self._spool.add(stored.tobytes()), stored.shape
        return lambda: _widen(np.frombuffer(bytearray(fetch()), np.float16).reshape(shape))

    def add_audio(self, audio: Audio) -> Callable[[], Audio]:
        fetch, rate = self.add(np.stack([one.samples for one in audio.channels()])), audio.rate
        return lambda: Audio.of_channels(list(fetch()), rate)

    def close(self) -> None:
        self._spool.close()


def _widen(stored: NDArray[np.float16]) -> Features:
    return torch.from_numpy(stored).float().numpy()  # Several times as fast as NumPy's astype.


def halved(features: Features) -> Features:
    """As the cache would give them back."""
    return torch.from_numpy(features).half().float().numpy()


def checksum_of(signal: Signal) -> int:
    """Of its length and loudness. The samples themselves can differ between decoders' versions."""
    energy = float(np.square(signal.samples).sum(dtype=np.float64))
    return zlib.crc32(f"{signal.samples.size} {energy:.2e}".encode())


def digest_of_set(checksums: Iterable[tuple[Utterance, int]]) -> str:
    """Of the utterances' ids, transcripts, labels and audio, but not their paths."""
    digest = hashlib.sha256()
    for utterance, checksum in checksums:
        fields = [utterance.id, utterance.text, sorted(utterance.labels.items()), checksum]
        digest.update(json.dumps(fields).encode())
    return digest.hexdigest()[:16]


def load_examples(
    utterances: Iterable[Utterance],
    extract: Callable[[Signal], Features],
    cache: FeatureCache,
    objection: Callable[[Utterance, Signal], str | None],
    keep: Callable[[Signal], Audio] | None = None,
) -> Generator[Example | Problem, None, None]:
    """Decode and cache each utterance, in order, unless there is an objection to it.
    `keep` gives audio to cache beside the features."""

    def decode(utterance: Utterance) -> tuple[Example, Features, Audio | None] | Problem:
        try:
            signal = read_signal(utterance.audio)
            if reason := objection(utterance, signal):
                return utterance.problem(reason)
            features = extract(signal)
            example = Example(
                utterance, signal.seconds, len(features), features.copy, checksum_of(signal)
            )
            return example, features, keep(signal) if keep else None
        except AudioError as error:
            return utterance.problem(error)

    with using_threads(1) as threads:  # Each worker takes a whole utterance instead.
        for result in map_ahead(decode, utterances, workers=threads):
            if isinstance(result, tuple):
                example, features, audio = result
                yield replace(
                    example,
                    features=cache.add(features),
                    audio=cache.add_audio(audio) if audio else None,
                )
            else:
                yield result
