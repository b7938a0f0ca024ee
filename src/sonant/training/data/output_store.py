"""The outputs of frozen layers, kept in the disk cache so that a later run need not compute them.

An entry is named after the encoder's kind and depth and the content hash of the audio, so the plan
can tell what is cached before it loads either. It is used only if its digest matches too. That
covers the exact input features, and what the layers make of a fixed random input, which changes
with their weights, their settings, the precision and the processor's rounding.
"""

import hashlib
import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from sonant.audio.features import Features
from sonant.corpus.hashing import AudioHasher
from sonant.corpus.utterance import Utterance
from sonant.utils import disk_cache
from sonant.utils.parallel import single_threaded

SUBFOLDER = "encoder-outputs"

EncoderName = tuple[str, int]
"""An encoder's kind, and the number of its last frozen layer."""


def is_stored(
    name: EncoderName, hasher: AudioHasher, utterances: Sequence[Utterance]
) -> NDArray[np.bool_]:
    """Return, for each utterance, whether the cache seems to have its outputs."""
    keys = _keys(name, hasher, utterances)
    return np.array([disk_cache.has_entry(key, SUBFOLDER) for key in keys], bool)


def _keys(name: EncoderName, hasher: AudioHasher, utterances: Sequence[Utterance]) -> list[str]:
    return [f"{name} {row}" for row in hasher(utterances).rows.tolist()]


class OutputStore:
    """Looks up an utterance's outputs, or else computes and stores them. Threads can share it.

    `compute` runs the frozen layers, and `probe_frames` is the length of the fixed random input.
    """

    def __init__(
        self,
        name: EncoderName,
        hasher: AudioHasher,
        max_bytes: int,
        compute: Callable[[Features], Features],
        probe_frames: int,
    ) -> None:
        self._name, self._hasher, self._compute = name, hasher, compute
        self._store = disk_cache.BoundedStore(SUBFOLDER, max_bytes)
        self._probe_frames = probe_frames
        self._lock = threading.Lock()
        self._probe_output = b""

    def fetch(self, utterance: Utterance, inputs: Features) -> NDArray[np.floating]:
        """Return the frozen layers' outputs for an utterance with these features."""
        (key,), digest = _keys(self._name, self._hasher, [utterance]), self._digest(inputs)
        entry = self._store.load(key)
        if np.array_equal(entry.get("digest", ()), digest):
            return entry["values"].reshape(entry["shape"])
        outputs = self._compute(inputs).astype(np.float16)
        if torch.get_num_threads() == 1:  # Several threads would round differently.
            entry = {"digest": digest, "shape": np.array(outputs.shape), "values": outputs.ravel()}
            self._store.save(key, entry)
        return outputs

    def _digest(self, inputs: Features) -> NDArray[np.uint8]:
        with self._lock, single_threaded():
            if not self._probe_output:
                shape = self._probe_frames, inputs.shape[1]
                probe = np.random.default_rng(0).standard_normal(shape, np.float32)
                self._probe_output = hashlib.sha256(self._compute(probe).tobytes()).digest()
        digest = hashlib.sha256(self._probe_output + inputs.tobytes()).digest()
        return np.frombuffer(digest, np.uint8)
