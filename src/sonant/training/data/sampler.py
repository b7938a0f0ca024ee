"""Which utterances share a batch, and in what order batches come.

Utterances parted by a label, such as their accent, and batches that are fair to each part.

Utterances that follow one another, and batches that keep them in order.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from sonant.corpus.batch import BatchSettings, DurationsLike, Indices, split_into_batches
from sonant.corpus.utterance import Utterance
from sonant.utils.errors import suggest
from sonant.utils.seeds import derive_rng, derive_seed
from sonant.utils.settings import SettingError

_BUCKET_MIN_RATIO = 0.88  # A bucket's shortest utterance, as a share of its longest.
_INTERLEAVED_SHARDS = 8


class BatchSampler(Protocol):
    """Which examples are in the batch at each position."""

    batches_per_pass: int
    batches_per_epoch: int

    def __getitem__(self, position: int) -> Indices: ...

    def pass_index(self, position: int) -> int: ...


class BucketingSampler:
    """Batches as a function of seed and position, so a stream's whole state is one number.

    Utterances are sorted into buckets of similar length. Each pass shuffles inside the
    buckets and then shuffles the batches, and always has the same number of them.
    """

    def __init__(
        self,
        seconds: DurationsLike,
        settings: BatchSettings,
        seed: int,
        shards: Indices | None = None,
    ) -> None:
        """Given each utterance's shard, a pass takes those in a random order, a few at once."""
        self._settings, self._seed, self._shards = settings, seed, shards
        self._seconds = lengths = np.array(seconds)
        if settings.order == "fixed":
            batches = split_into_batches(np.arange(len(lengths)), lengths, settings)
            self._buckets = [(batch, len(batch)) for batch in batches]
        else:
            self._buckets = _make_buckets(lengths, settings)
        self.batches_per_pass = sum(-(-len(members) // size) for members, size in self._buckets)
        self.batches_per_epoch = settings.epoch_size or self.batches_per_pass
        self._cached_pass: tuple[int, list[Indices]] = (-1, [])

    def __getitem__(self, position: int) -> Indices:
        number, index = divmod(position, self.batches_per_pass)
        if (latest := self._cached_pass)[0] != number:  # A thread that fetches ahead may change it.
            self._cached_pass = latest = number, self._make_pass(number)
        return latest[1][index]

    def pass_index(self, position: int) -> int:
        """How many times the utterances of this batch have been seen before."""
        return position // self.batches_per_pass

    def _make_pass(self, number: int) -> list[Indices]:
        shortest_first = number < self._settings.curriculum_epochs
        shuffled = self._settings.order == "shuffled" and not shortest_first
        rng = derive_rng(self._seed, "order", number)
        if shuffled and self._shards is not None:
            return self._shuffle_by_shard(self._shards, rng)
        batches = []
        for members, size in self._buckets:
            members = rng.permutation(members) if shuffled else members
            batches += [members[start : start + size] for start in range(0, len(members), size)]
        if shortest_first:
            return sorted(batches, key=lambda batch: self._seconds[batch].max())
        return [batches[index] for index in rng.permutation(len(batches))] if shuffled else batches

    def _shuffle_by_shard(self, shards: Indices, rng: np.random.Generator) -> list[Indices]:
        turns = rng.permutation(shards.max() + 1)[shards] + _INTERLEAVED_SHARDS * rng.random(
            len(shards)
        )
        batches = []
        for members, size in self._buckets:
            ordered = members[turns[members].argsort()]
            batches += [ordered[start : start + size] for start in range(0, len(ordered), size)]
        return sorted(batches, key=lambda batch: turns[batch[len(batch) // 2]])


class MixtureSampler:
    """A sampler over corpora laid end to end, which gives each its weight's share of the batches.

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
        numbered = enumerate(seconds)
        self._samplers = [
            BucketingSampler(own, settings, derive_seed(seed, n)) for n, own in numbered
        ]
        self._offsets = np.cumsum([0, *map(len, seconds)])
        self._weights = np.array(weights) / sum(weights)
        self.batches_per_pass = sum(sampler.batches_per_pass for sampler in self._samplers)
        self.batches_per_epoch = settings.epoch_size or self.batches_per_pass

    def _locate(self, position: int) -> tuple[int, int]:
        """Whose turn it is, and how many turns that corpus has had."""
        left = 1.0
        for corpus, share in enumerate(self._weights[:-1]):  # Each takes evenly spaced turns.
            before, after = (int(turns * share / left + 0.5) for turns in (position, position + 1))
            if after > before:
                return corpus, before
            position, left = position - before, left - share
        return len(self._weights) - 1, position

    def __getitem__(self, position: int) -> Indices:
        corpus, own = self._locate(position)
        return self._samplers[corpus][own] + self._offsets[corpus]

    def pass_index(self, position: int) -> int:
        corpus, own = self._locate(position)
        return self._samplers[corpus].pass_index(own)


def _make_buckets(
    seconds: NDArray[np.float64], settings: BatchSettings
) -> list[tuple[Indices, int]]:
    """Each bucket's members and batch size. All but the last hold only whole batches."""
    order = np.argsort(seconds, kind="stable")
    ascending = seconds[order]
    buckets = []
    end = len(order)
    while end:
        size = settings.batch_size_for(ascending[end - 1])
        similar = end - int(np.searchsorted(ascending, _BUCKET_MIN_RATIO * ascending[end - 1]))
        start = max(end - size * max(similar // size, 1), 0)
        buckets.append((order[start:end], size))
        end = start
    return buckets


_UNLABELED = "(none)"
_DEFAULT_GROUPS_PER_BATCH = 4


def group_name(utterance: Utterance, label: str) -> str:
    return utterance.label(label) or _UNLABELED


def group_by_label(utterances: Iterable[Utterance], label: str) -> dict[str, list[int]]:
    """The places of each group's members, by name in order."""
    groups: dict[str, list[int]] = {}
    for at, utterance in enumerate(utterances):
        groups.setdefault(group_name(utterance, label), []).append(at)
    return dict(sorted(groups.items()))


class StratifiedSampler:
    """Each batch has so many from each part, none twice. It depends on its position alone."""

    batches_per_pass = batches_per_epoch = 1

    def __init__(self, parts: Sequence[Sequence[int]], counts: Sequence[int], seed: int) -> None:
        self._strata, self._counts, self._seed = (
            [np.array(one, np.intp) for one in parts],
            counts,
            seed,
        )

    def _draw_counts(self, rng: np.random.Generator) -> Iterable[int]:
        return self._counts

    def __getitem__(self, position: int) -> Indices:
        rng = derive_rng(self._seed, "draw", position)
        pairs = zip(self._strata, self._draw_counts(rng), strict=True)
        return np.concatenate([rng.choice(own, min(n, len(own)), False) for own, n in pairs if n])

    def pass_index(self, position: int) -> int:
        return position


class GroupSampler(StratifiedSampler):
    """Each batch has equal shares of a few groups, which are drawn evenly or by weight."""

    def __init__(
        self,
        groups: Mapping[str, list[int]],
        seconds: Sequence[float],
        settings: BatchSettings,
        seed: int,
    ) -> None:
        super().__init__(list(groups.values()), (), seed)
        for name in settings.weights.keys() - groups.keys():
            reason = f"there is no such group. {suggest(name, groups)}"
            raise SettingError(("batch", "weights", name), reason)
        weights = np.array([settings.weights.get(name, 1.0) for name in groups])
        self._weights = weights / weights.sum() if settings.weights else None
        size = settings.batch_size_for(float(np.median(seconds)))
        self._num_groups = min(
            settings.groups or min(_DEFAULT_GROUPS_PER_BATCH, max(size // 2, 1)), len(groups)
        )
        self._per_group = settings.per_group or max(size // self._num_groups, 2)
        self.batches_per_pass = -(-len(seconds) // (self._num_groups * self._per_group))
        self.batches_per_epoch = settings.epoch_size or self.batches_per_pass

    def _draw_counts(self, rng: np.random.Generator) -> Iterable[int]:
        drawn = rng.choice(
            len(self._strata), self._num_groups, self._weights is not None, self._weights
        )
        return self._per_group * np.bincount(drawn, minlength=len(self._strata))


class ConversationSampler:
    """Each row of the batches goes through whole conversations, which each pass shuffles."""

    def __init__(
        self,
        conversations: Sequence[Sequence[int]],
        seconds: Sequence[float],
        settings: BatchSettings,
        seed: int,
    ) -> None:
        self._seed, count = (
            seed,
            min(settings.batch_size_for(float(np.median(seconds))), len(conversations)),
        )
        self._rows: list[list[Sequence[int]]] = [[] for _ in range(count)]
        sizes = np.zeros(count, int)
        for conversation in sorted(conversations, key=len, reverse=True):
            self._rows[sizes.argmin()].append(conversation)
            sizes[sizes.argmin()] += len(conversation)
        self.batches_per_pass = int(sizes.max())
        self.batches_per_epoch = settings.epoch_size or self.batches_per_pass
        self._cached_pass: tuple[int, list[list[int]]] = (-1, [])

    def __getitem__(self, position: int) -> Indices:
        number, index = divmod(position, self.batches_per_pass)
        if (latest := self._cached_pass)[0] != number:
            rng = derive_rng(self._seed, "order", number)
            rows = [[at for n in rng.permutation(len(row)) for at in row[n]] for row in self._rows]
            self._cached_pass = latest = number, rows
        return np.array([row[index] for row in latest[1] if index < len(row)])

    def pass_index(self, position: int) -> int:
        return position // self.batches_per_pass
