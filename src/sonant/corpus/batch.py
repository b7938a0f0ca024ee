"""Examples and batches, which training, validation and inference share.

An `Example` is an utterance with its features and targets, and a `Batch` is a padded group of
them. This module also splits utterances into batches by duration, and groups them into
conversations. The samplers that order training batches are in `training.data.sampler`.
"""

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from sonant.audio.features import Features
from sonant.audio.io import Audio, Signal
from sonant.corpus.labels import check_label
from sonant.corpus.utterance import Problem, Utterance
from sonant.utils.errors import SonantError
from sonant.utils.schedules import Clocks
from sonant.utils.settings import Settings

Indices = NDArray[np.intp]
DurationsLike = Sequence[float] | NDArray[np.float64]
RECORDING_LABEL = "recording"
"""The conversation label that groups utterances by their audio file, if they have no such label."""
_INFERENCE_BATCH_SECONDS = 120.0


@dataclass(slots=True)
class Example:
    """An utterance with its features and targets, ready to go into a batch."""

    utterance: Utterance
    seconds: float
    frames: int
    """The number of frames that the frontend extracts."""
    features: Callable[[], Features]
    """Returns the features, of shape (T, F). They may come from a cache on disk."""
    checksum: int = 0
    """The `audio_checksum` of the decoded audio, or 0 if it is streamed."""
    targets: dict[str, Any] = field(default_factory=dict)
    """The training target of each head, by the head's name."""
    min_frames: int = 1
    """The fewest input frames that all its targets fit in. Augmentation never goes below this."""
    audio: Callable[[], Audio] | None = None
    """Returns the waveform, if it is kept for sound effects or for extraction on a GPU."""
    cached_layers: tuple[int, ...] = ()
    """The frozen encoder layers whose outputs `features` returns in place of the frontend's.
    If there are any, `min_frames` counts the frames of those layers."""


@dataclass(frozen=True)
class Batch:
    """A group of examples, with their features padded to the same length."""

    examples: Sequence[Example]
    inputs: Tensor  # (B, T, F), zero past each length
    lengths: Tensor  # (B,)
    clocks: Clocks | None = None
    """The progress of training, which schedules are computed from. It is `None` at other times."""
    seeds: Sequence[int] = ()
    """In training, a random seed for each example, which changes with every pass over the data."""
    problems: Sequence[Problem] = ()
    """Why any utterances that were sampled for this batch had to be left out."""
    shared: dict[str, Any] = field(default_factory=dict, compare=False)
    """A cache in which a head keeps intermediate results that several of its losses need."""

    def targets(self, head: str) -> list[Any]:
        """Return each example's target for the head of this name."""
        return [example.targets[head] for example in self.examples]

    def select_rows(self, rows: Iterable[int]) -> "Batch":
        """Return a batch of only these rows, with an empty `shared` cache."""
        rows = list(rows)
        lengths = self.lengths[rows]
        seeds = [self.seeds[row] for row in rows] if self.seeds else ()
        inputs = self.inputs[rows, : int(lengths.max())]
        return Batch([self.examples[row] for row in rows], inputs, lengths, self.clocks, seeds)


class BatchSettings(Settings):
    """How utterances are batched. If a task sets either `seconds` or `utterances`, it inherits
    neither of the two from the recipe."""

    seconds: PositiveFloat | None = None
    """The maximum seconds of audio in a batch, padding included. A longer utterance gets a batch
    of its own. The plan sets it if there is no limit."""
    utterances: PositiveInt | None = None
    """The maximum number of utterances in a batch."""
    order: Literal["shuffled", "fixed"] = "shuffled"
    """`shuffled` buckets utterances by length and shuffles them. `fixed` keeps the corpus's order,
    with no bucketing."""
    curriculum_epochs: NonNegativeInt = 0
    """The number of initial passes over the data that go from the shortest utterance to the
    longest (SortaGrad)."""
    epoch_size: PositiveInt | None = None
    """The number of batches that count as an epoch. By default, an epoch is a pass over the
    data."""
    prefetch: NonNegativeInt = 2
    """The number of batches that each loader thread reads from the disk ahead of their use."""
    loaders: PositiveInt | None = Field(default=None, le=256)
    """The number of threads that read streamed data. The default is this worker's share of the
    cores, up to 8."""
    groups: PositiveInt | None = None
    """With `group_by`, the number of groups in a batch. The default is up to 4."""
    per_group: PositiveInt | None = None
    """With `group_by`, the number of utterances from each group. By default, the groups share the
    batch that `seconds` and `utterances` allow."""
    weights: dict[str, PositiveFloat] = Field(default_factory=dict)
    """With `group_by`, the sampling weight of each group, by its name. The default weight is 1."""

    def batch_size_for(self, longest_seconds: float) -> int:
        """Return how many utterances fit in a batch whose longest has this duration."""
        by_duration = (self.seconds or np.inf) / max(longest_seconds, 1e-3)
        return max(int(min(by_duration, self.utterances or np.inf, 1 << 20)), 1)


def pad_features(features: Sequence[Features], min_frames: int = 0) -> tuple[Tensor, Tensor]:
    """Pad (T, F) arrays with zeros, and return the inputs (B, T, F) and their lengths (B,)."""
    lengths = [len(array) for array in features]
    inputs = torch.empty(len(features), max(*lengths, min_frames), features[0].shape[1])
    for row, array in zip(inputs.numpy(), features, strict=True):
        row[: len(array)] = array
        row[len(array) :] = 0
    return inputs, torch.tensor(lengths)


def split_into_batches(
    order: Indices, seconds: NDArray[np.float64], settings: BatchSettings
) -> list[Indices]:
    """Cut the indices in `order` into consecutive batches, each as large as the limits allow."""
    starts, longest = [0], 0.0
    for position, length in enumerate(seconds[order].tolist()):
        longest = max(longest, length)
        if position - starts[-1] >= settings.batch_size_for(longest):
            starts.append(position)
            longest = length
    return np.split(order, starts[1:]) if len(order) else []


def inference_batches(
    seconds: Sequence[float], conversations: Sequence[Hashable] | None = None
) -> list[Indices]:
    """Batch utterances by duration, so that inference wastes little on padding.

    If each utterance's conversation is given, the turns of a conversation go in different batches,
    in their original order, so that a decoder can carry its state from one to the next.
    """
    settings = BatchSettings(seconds=_INFERENCE_BATCH_SECONDS)
    durations, turns = np.array(seconds), np.zeros(len(seconds), int)
    turn_counts = Counter[Hashable]()
    for index, conversation in enumerate(conversations or ()):
        turns[index] = turn_counts[conversation]
        turn_counts[conversation] += 1
    order = np.lexsort((durations, turns))
    by_turn = np.split(order, np.flatnonzero(np.diff(turns[order])) + 1)
    return [batch for part in by_turn for batch in split_into_batches(part, durations, settings)]


def group_conversations(utterances: Sequence[Utterance], label: str | None) -> list[list[int]]:
    """Return the indices of each conversation's utterances, which share a value of `label`.

    A conversation is ordered by its recordings' order in the corpus, and then by time. An utterance
    that lacks the label is a conversation by itself.
    """
    groups: dict[Hashable, list[int]] = {}
    recording_order: dict[Hashable, int] = {}
    for index, utt in enumerate(utterances):
        recording_order.setdefault(utt.audio.source, index)
        value = label and (utt.label(label) or (label == RECORDING_LABEL and utt.audio.source))
        groups.setdefault((utt.label("corpus"), value) if value else index, []).append(index)

    def start_time(index: int) -> tuple[int, float]:
        return recording_order[utterances[index].audio.source], utterances[index].audio.offset

    return [sorted(group, key=start_time) for group in groups.values()]


def conversation_order(
    utterances: Sequence[Utterance], label: str | None
) -> tuple[list[int], list[int]]:
    """Return the utterances' indices, ordered by conversation, and each one's conversation id."""
    groups = group_conversations(utterances, label)
    order = [index for group in groups for index in group]
    return order, [number for number, group in enumerate(groups) for _ in group]


class ConversationTurn(NamedTuple):
    """An utterance's place in its conversation."""

    conversation: str
    """The id of the conversation's first utterance."""
    is_last: bool


def find_conversations(
    utterances: Sequence[Utterance], label: str | None
) -> tuple[list[list[int]], dict[str, ConversationTurn]]:
    """Return the indices of each conversation's utterances, and each utterance's turn by its id."""
    if label and label != RECORDING_LABEL:
        check_label(label, utterances, f"conversation: {label}")
    conversations = group_conversations(utterances, label)
    if len(conversations) == len(utterances) > 1:
        raise SonantError(
            f"No two utterances have the same {label}, so there is no conversation to follow. "
            "Set the head's 'conversation' to another label."
        )
    turns: dict[str, ConversationTurn] = {}
    for conversation in conversations:
        ids = [utterances[index].id for index in conversation]
        turns |= {utt_id: ConversationTurn(ids[0], utt_id == ids[-1]) for utt_id in ids}
    return conversations, turns


def audio_checksum(signal: Signal) -> int:
    """Hash a signal's length and energy. Its exact samples can vary with the decoder's version."""
    energy = float(np.square(signal.samples).sum(dtype=np.float64))
    return zlib.crc32(f"{signal.samples.size} {energy:.2e}".encode())


def dataset_digest(checksums: Iterable[tuple[Utterance, int]]) -> str:
    """Hash the utterances' ids, transcripts, labels and audio checksums, but not their paths."""
    digest = hashlib.sha256()
    for utterance, checksum in checksums:
        fields = [utterance.id, utterance.text, sorted(utterance.labels.items()), checksum]
        digest.update(json.dumps(fields).encode())
    return digest.hexdigest()[:16]
