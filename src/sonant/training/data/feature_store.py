"""The features of recordings, kept in the disk cache so that a later run need not decode them.

An entry is named after the file's path, size and times of change, and the part of it that was read.
The name also covers sonant's version, the frontend's settings, and what the frontend makes of a
fixed random sound, which changes with a plug-in's code and with the processor's rounding.
"""

import hashlib
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import sonant
from sonant.audio.io import Audio, AudioSpan
from sonant.audio.sources import ArchiveSource
from sonant.model.frontends.base import AudioFrontend
from sonant.utils.disk_cache import BoundedStore
from sonant.utils.parallel import single_threaded

SUBFOLDER = "features"
_PROBE_RATE = 22_050  # At this rate, the probe goes through the resampler too.


class Extracted(NamedTuple):
    """What training needs of a decoded utterance."""

    features: NDArray[np.floating]  # (T, F)
    seconds: float
    checksum: int
    """The `audio_checksum` of the decoded audio."""


class FeatureStore:
    """Saves and loads what one frontend extracts. Threads can share it."""

    def __init__(self, frontend: AudioFrontend, max_bytes: int) -> None:
        self._store = BoundedStore(SUBFOLDER, max_bytes)
        shape = frontend.channels, _PROBE_RATE
        noise = np.random.default_rng(0).uniform(-0.5, 0.5, shape).astype(np.float32)
        with single_threaded():
            probe = frontend.extract(Audio.from_channels(noise, _PROBE_RATE))
        digest = hashlib.sha256(probe.tobytes()).hexdigest()
        self._prefix = f"{sonant.__version__} {frontend.settings.dump()} {digest}"

    def key(self, span: AudioSpan) -> str | None:
        """Return the name of a span's entry, or `None` if its audio is not in a file.

        Ask before decoding, so that a file that changes meanwhile cannot pass for its new self.
        """
        source, member = span.source, None
        if isinstance(source, ArchiveSource):
            member = source.offset, source.size
            source = source.archive
        with suppress(OSError, ValueError):  # Whoever reads the audio reports that.
            if path := source.path:
                status = path.stat()
                file = path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns
                part = member, span.offset, span.duration, span.channel, span.speed
                return f"{self._prefix} {file} {part}"
        return None

    def load(self, key: str) -> Extracted | None:
        """Return the entry of this name, unless it is missing or damaged."""
        if not (entry := self._store.load(key)):
            return None
        features = entry["values"].reshape(entry["shape"])
        return Extracted(features, float(entry["seconds"][0]), int(entry["audio_checksum"][0]))

    def save(self, key: str, extracted: Extracted) -> None:
        """Store the features in half precision, as the cache in memory does, if there is room."""
        features, seconds, checksum = extracted
        entry = {"values": features.astype(np.float16).ravel(), "shape": np.array(features.shape)}
        entry |= {"seconds": np.array([seconds]), "audio_checksum": np.array([checksum])}
        self._store.save(key, entry)
