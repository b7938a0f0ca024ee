"""Features, computed once: kept in memory up to a bound, and on disk past it.

Which utterances share a batch, and in what order batches come.

Utterances that follow one another, and batches that keep them in order.
"""

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from sonant.audio.features import Features
from sonant.audio.io import Audio, Signal
from sonant.corpus.utterance import Problem, Utterance
from sonant.utils.schedules import Clocks
from sonant.utils.settings import Settings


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
    cached_layers: tuple[int, ...] = ()
    """If any, `features` gives these frozen layers' outputs, whose frames `min_frames` counts."""


def audio_checksum(signal: Signal) -> int:
    """Of its length and loudness. The samples themselves can differ between decoders' versions."""
    energy = float(np.square(signal.samples).sum(dtype=np.float64))
    return zlib.crc32(f"{signal.samples.size} {energy:.2e}".encode())


def dataset_digest(checksums: Iterable[tuple[Utterance, int]]) -> str:
    """Of the utterances' ids, transcripts, labels and audio, but not their paths."""
    digest = hashlib.sha256()
    for utterance, checksum in checksums:
        fields = [utterance.id, utterance.text, sorted(utterance.labels.items()), checksum]
        digest.update(json.dumps(fields).encode())
    return digest.hexdigest()[:16]


Indices = NDArray[np.intp]
DurationsLike = Sequence[float] | NDArray[np.float64]
_INFERENCE_BATCH_SECONDS = 120.0


class BatchSettings(Settings):
    """How utterances are put into batches. A task that gives either limit inherits neither."""

    seconds: PositiveFloat | None = None
    """The most audio in a batch, padding included. A longer utterance goes alone."""
    utterances: PositiveInt | None = None
    """The most utterances in a batch."""
    order: Literal["shuffled", "fixed"] = "shuffled"
    """`fixed` is the corpus's own order, with no bucketing."""
    curriculum_epochs: NonNegativeInt = 0
    """This many first passes over the data go from the shortest utterance to the longest."""
    epoch_size: PositiveInt | None = None
    """Call this many batches an epoch, instead of one pass over the data."""
    prefetch: NonNegativeInt = 2
    """How many batches each loader fetches from the disk ahead of their use."""
    loaders: PositiveInt | None = Field(default=None, le=256)
    """Threads that read streamed data. By default, this worker's share of the cores, up to 8."""
    groups: PositiveInt | None = None
    """With `group_by`, the groups in a batch (up to 4),"""
    per_group: PositiveInt | None = None
    """the utterances from each, if they are not to share the limits above,"""
    weights: dict[str, PositiveFloat] = Field(default_factory=dict)
    """and how often each is drawn, where that is not 1."""

    def batch_size_for(self, longest_seconds: float) -> int:
        """How many utterances go in a batch whose longest has this length."""
        by_duration = (self.seconds or np.inf) / max(longest_seconds, 1e-3)
        return max(int(min(by_duration, self.utterances or np.inf, 1 << 20)), 1)


@dataclass(frozen=True)
class Batch:
    examples: Sequence[Example]
    inputs: Tensor  # (B, T, F), zero past each length
    lengths: Tensor  # (B,)
    clocks: Clocks | None = None
    """For whatever follows a schedule. `None` outside training."""
    seeds: Sequence[int] = ()
    """In training, one for each example, which changes with every pass over the data."""
    problems: Sequence[Problem] = ()
    """Of utterances that were to be in it."""
    shared: dict[str, Any] = field(default_factory=dict, compare=False)
    """Where a head keeps work that several losses need."""

    def targets(self, head: str) -> list[Any]:
        return [example.targets[head] for example in self.examples]

    def select_rows(self, rows: Iterable[int]) -> "Batch":
        """A batch of these alone, which shares no work with this one."""
        lengths = self.lengths[at := list(rows)]
        seeds = [self.seeds[row] for row in at] if self.seeds else ()
        inputs = self.inputs[at, : int(lengths.max())]
        return Batch([self.examples[row] for row in at], inputs, lengths, self.clocks, seeds)


def pad_features(features: Sequence[Features], min_frames: int = 0) -> tuple[Tensor, Tensor]:
    """Inputs (B, T, F) and lengths (B,)."""
    lengths = [len(one) for one in features]
    inputs = torch.empty(len(features), max(*lengths, min_frames), features[0].shape[1])
    for row, one in zip(inputs.numpy(), features, strict=True):
        row[: len(one)] = one
        row[len(one) :] = 0
    return inputs, torch.tensor(lengths)


def inference_batches(
    seconds: Sequence[float], conversations: Sequence[Hashable] | None = None
) -> list[Indices]:
    """Batches for inference, where only the padding matters. Utterances of the same conversation
    are in different batches, in the order given."""
    settings, counts = BatchSettings(seconds=_INFERENCE_BATCH_SECONDS), Counter[Hashable]()
    turns = np.zeros(len(seconds), int)
    for at, name in enumerate(conversations or ()):
        turns[at], counts[name] = counts[name], counts[name] + 1
    order = np.lexsort((np.array(seconds), turns))
    rounds = np.split(order, np.flatnonzero(np.diff(turns[order])) + 1)
    return [
        one
        for members in rounds
        for one in split_into_batches(members, np.array(seconds), settings)
    ]


def split_into_batches(
    order: Indices, seconds: NDArray[np.float64], settings: BatchSettings
) -> list[Indices]:
    starts, longest = [0], 0.0
    for position, length in enumerate(seconds[order].tolist()):
        longest = max(longest, length)
        if position - starts[-1] >= settings.batch_size_for(longest):
            starts.append(position)
            longest = length
    return np.split(order, starts[1:]) if len(order) else []


RECORDING_LABEL = "recording"


def group_conversations(utterances: Sequence[Utterance], label: str | None) -> list[list[int]]:
    """The places of the utterances that share each value of `label`, or each recording. They are
    in the corpus's order of recordings, and by time within one. One with no label is alone."""
    groups: dict[Hashable, list[int]] = {}
    firsts: dict[Hashable, int] = {}
    for at, one in enumerate(utterances):
        firsts.setdefault(one.audio.source, at)
        value = label and (one.label(label) or (label == RECORDING_LABEL and one.audio.source))
        groups.setdefault((one.label("corpus"), value) if value else at, []).append(at)

    def time(at: int) -> tuple[int, float]:
        return firsts[utterances[at].audio.source], utterances[at].audio.offset

    return [sorted(group, key=time) for group in groups.values()]


def conversation_order(
    utterances: Sequence[Utterance], label: str | None
) -> tuple[list[int], list[int]]:
    """Their places, a conversation at a time, and for each the number of its conversation."""
    groups = group_conversations(utterances, label)
    order = [at for group in groups for at in group]
    return order, [number for number, group in enumerate(groups) for _ in group]
