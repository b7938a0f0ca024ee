"""Batch samplers, which choose the utterances of each training batch.

There are samplers that bucket by length, mix corpora by weight, balance groups such as accents, and
follow conversations. Each is a pure function of its seed and the batch's position, so a resumed run
needs only that position to continue exactly.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from sonant.corpus.batch import BatchSettings, DurationsLike, Indices, split_into_batches
from sonant.corpus.utterance import Utterance
from sonant.utils.errors import suggest
from sonant.utils.seeds import derive_rng, derive_seed
from sonant.utils.settings import SettingError

_BUCKET_MIN_RATIO = 0.88  # A bucket's shortest utterance, as a fraction of its longest.
_INTERLEAVED_SHARDS = 8  # About this many archives are read from at any time.
_UNLABELED = "(none)"  # The group of the utterances that lack the label.
_DEFAULT_GROUPS_PER_BATCH = 4


class BatchSampler(Protocol):
    """Maps a batch's position in training to the indices of its examples."""

    batches_per_pass: int
    """The number of batches in one pass over the data."""
    batches_per_epoch: int
    """The same, unless `batch.epoch_size` is set."""

    def __getitem__(self, position: int) -> Indices: ...

    def pass_index(self, position: int) -> int:
        """Return the pass over the data that this batch is in. It seeds the augmentation."""


class _PassSampler:
    """The base of samplers that lay out all the batches of a pass over the data at once."""

    batches_per_pass: int
    _cached_pass: tuple[int, Sequence[Indices]] = (-1, ())

    def __getitem__(self, position: int) -> Indices:
        pass_index, batch_index = divmod(position, self.batches_per_pass)
        cached_index, batches = self._cached_pass  # Read once: a prefetch thread may replace it.
        if cached_index != pass_index:
            batches = self._make_pass(pass_index)
            self._cached_pass = pass_index, batches
        return batches[batch_index]

    def pass_index(self, position: int) -> int:
        """Return how many times the utterances of this batch have been seen before."""
        return position // self.batches_per_pass

    def _make_pass(self, pass_index: int) -> list[Indices]:
        raise NotImplementedError


class BucketingSampler(_PassSampler):
    """The default sampler, which batches utterances of similar duration together.

    Each pass shuffles within the buckets and then shuffles the batches. Every pass has the same
    number of batches. If `shards` gives the archive that each utterance is in, a pass works through
    the archives in a random order, a few at a time.
    """

    def __init__(
        self,
        seconds: DurationsLike,
        settings: BatchSettings,
        seed: int,
        shards: Indices | None = None,
    ) -> None:
        self._settings, self._seed, self._shards = settings, seed, shards
        self._seconds = np.array(seconds)
        if settings.order == "fixed":
            batches = split_into_batches(np.arange(len(seconds)), self._seconds, settings)
            self._buckets = [(batch, len(batch)) for batch in batches]
        else:
            self._buckets = _make_buckets(self._seconds, settings)
        self.batches_per_pass = sum(math.ceil(len(bucket) / size) for bucket, size in self._buckets)
        self.batches_per_epoch = settings.epoch_size or self.batches_per_pass

    def _make_pass(self, pass_index: int) -> list[Indices]:
        shortest_first = pass_index < self._settings.curriculum_epochs
        shuffled = self._settings.order == "shuffled" and not shortest_first
        rng = derive_rng(self._seed, "order", pass_index)
        if shuffled and self._shards is not None:
            return self._shuffle_by_shard(self._shards, rng)
        batches = []
        for bucket, size in self._buckets:
            ordered = rng.permutation(bucket) if shuffled else bucket
            batches += [ordered[start : start + size] for start in range(0, len(ordered), size)]
        if shortest_first:
            return sorted(batches, key=lambda batch: self._seconds[batch].max())
        return [batches[index] for index in rng.permutation(len(batches))] if shuffled else batches

    def _shuffle_by_shard(self, shards: Indices, rng: np.random.Generator) -> list[Indices]:
        """Order utterances by their shard's random rank, plus noise that mixes nearby shards."""
        shard_ranks = rng.permutation(shards.max() + 1)
        sort_keys = shard_ranks[shards] + _INTERLEAVED_SHARDS * rng.random(len(shards))
        batches = []
        for bucket, size in self._buckets:
            ordered = bucket[sort_keys[bucket].argsort()]
            batches += [ordered[start : start + size] for start in range(0, len(ordered), size)]
        return sorted(batches, key=lambda batch: sort_keys[batch[len(batch) // 2]])


def _make_buckets(
    seconds: NDArray[np.float64], settings: BatchSettings
) -> list[tuple[Indices, int]]:
    """Return each bucket's indices and batch size. All but the last hold only full batches."""
    order = np.argsort(seconds, kind="stable")
    ascending = seconds[order]
    buckets = []
    end = len(order)
    while end:
        size = settings.batch_size_for(ascending[end - 1])
        num_similar = end - int(np.searchsorted(ascending, _BUCKET_MIN_RATIO * ascending[end - 1]))
        start = max(end - size * max(num_similar // size, 1), 0)
        buckets.append((order[start:end], size))
        end = start
    return buckets


class MixtureSampler:
    """Samples from concatenated corpora, giving each a share of the batches by its weight.

    A pass has as many batches as the corpora have between them, and each corpus goes through
    its own passes at its own pace.
    """

    def __init__(
        self,
        seconds: Sequence[DurationsLike],
        weights: Sequence[float],
        settings: BatchSettings,
        seed: int,
    ) -> None:
        self._samplers = [
            BucketingSampler(durations, settings, derive_seed(seed, corpus))
            for corpus, durations in enumerate(seconds)
        ]
        self._offsets = np.cumsum([0, *map(len, seconds)])
        self._weights = np.array(weights) / sum(weights)
        self.batches_per_pass = sum(sampler.batches_per_pass for sampler in self._samplers)
        self.batches_per_epoch = settings.epoch_size or self.batches_per_pass

    def __getitem__(self, position: int) -> Indices:
        corpus, corpus_position = self._locate(position)
        return self._samplers[corpus][corpus_position] + self._offsets[corpus]

    def pass_index(self, position: int) -> int:
        """Return how many times the utterances of this batch have been seen before."""
        corpus, corpus_position = self._locate(position)
        return self._samplers[corpus].pass_index(corpus_position)

    def _locate(self, position: int) -> tuple[int, int]:
        """Return the corpus that supplies this batch, and how many it has supplied before.

        Each corpus takes evenly spaced positions among those that the earlier corpora leave.
        """
        remaining = 1.0
        for corpus, weight in enumerate(self._weights[:-1]):
            before, after = (int(n * weight / remaining + 0.5) for n in (position, position + 1))
            if after > before:
                return corpus, before
            position -= before
            remaining -= weight
        return len(self._weights) - 1, position


def group_name(utterance: Utterance, label: str) -> str:
    """Return the utterance's value of `label`, or a placeholder if it has none."""
    return utterance.label(label) or _UNLABELED


def group_by_label(utterances: Iterable[Utterance], label: str) -> dict[str, list[int]]:
    """Return the indices of the utterances in each group, with the groups sorted by name."""
    groups: dict[str, list[int]] = {}
    for index, utterance in enumerate(utterances):
        groups.setdefault(group_name(utterance, label), []).append(index)
    return dict(sorted(groups.items()))


class StratifiedSampler:
    """Draws a fixed number of examples from each stratum for every batch, without replacement."""

    batches_per_pass = batches_per_epoch = 1

    def __init__(self, strata: Sequence[Sequence[int]], counts: Sequence[int], seed: int) -> None:
        self._strata = [np.array(stratum, np.intp) for stratum in strata]
        self._counts, self._seed = counts, seed

    def __getitem__(self, position: int) -> Indices:
        rng = derive_rng(self._seed, "draw", position)
        draws = [
            rng.choice(stratum, min(count, len(stratum)), replace=False)
            for stratum, count in zip(self._strata, self._draw_counts(rng), strict=True)
            if count
        ]
        return np.concatenate(draws)

    def pass_index(self, position: int) -> int:
        """Return the position itself, since every batch is drawn independently."""
        return position

    def _draw_counts(self, rng: np.random.Generator) -> Iterable[int]:
        return self._counts


class GroupSampler(StratifiedSampler):
    """Fills each batch equally from a few groups, which are drawn uniformly or by weight.

    Drawing by weight is with replacement, so one group can then fill several of the shares.
    """

    def __init__(
        self,
        groups: Mapping[str, list[int]],
        seconds: DurationsLike,
        settings: BatchSettings,
        seed: int,
    ) -> None:
        super().__init__(list(groups.values()), (), seed)
        for name in settings.weights.keys() - groups.keys():
            reason = f"there is no such group. {suggest(name, groups)}"
            raise SettingError(("batch", "weights", name), reason)
        weights = np.array([settings.weights.get(name, 1.0) for name in groups])
        self._weights = weights / weights.sum() if settings.weights else None
        batch_size = settings.batch_size_for(float(np.median(seconds)))
        default_groups = min(_DEFAULT_GROUPS_PER_BATCH, max(batch_size // 2, 1))
        self._num_groups = min(settings.groups or default_groups, len(groups))
        self._per_group = settings.per_group or max(batch_size // self._num_groups, 2)
        self.batches_per_pass = math.ceil(len(seconds) / (self._num_groups * self._per_group))
        self.batches_per_epoch = settings.epoch_size or self.batches_per_pass

    def _draw_counts(self, rng: np.random.Generator) -> Iterable[int]:
        is_weighted = self._weights is not None
        drawn = rng.choice(
            len(self._strata), self._num_groups, replace=is_weighted, p=self._weights
        )
        return self._per_group * np.bincount(drawn, minlength=len(self._strata))


class ConversationSampler(_PassSampler):
    """Keeps conversations in order, so that a decoder can carry its state between utterances.

    Each row of the batches works through whole conversations, whose order each pass shuffles.
    """

    def __init__(
        self,
        conversations: Sequence[Sequence[int]],
        seconds: DurationsLike,
        settings: BatchSettings,
        seed: int,
    ) -> None:
        self._seed = seed
        num_rows = min(settings.batch_size_for(float(np.median(seconds))), len(conversations))
        self._rows: list[list[Sequence[int]]] = [[] for _ in range(num_rows)]
        row_lengths = np.zeros(num_rows, int)
        for conversation in sorted(conversations, key=len, reverse=True):
            self._rows[row_lengths.argmin()].append(conversation)
            row_lengths[row_lengths.argmin()] += len(conversation)
        self.batches_per_pass = int(row_lengths.max())
        self.batches_per_epoch = settings.epoch_size or self.batches_per_pass

    def _make_pass(self, pass_index: int) -> list[Indices]:
        rng = derive_rng(self._seed, "order", pass_index)
        rows = [[i for n in rng.permutation(len(row)) for i in row[n]] for row in self._rows]
        turns = range(self.batches_per_pass)
        return [np.array([row[turn] for row in rows if turn < len(row)]) for turn in turns]
