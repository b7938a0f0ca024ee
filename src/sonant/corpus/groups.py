"""Utterances parted by a label, such as their accent, and batches that are fair to each part."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from sonant.corpus.batching import BatchSettings, Indices
from sonant.corpus.utterance import Utterance
from sonant.errors import suggest
from sonant.seeds import derive_rng
from sonant.settings import SettingError

UNLABELLED = "(none)"
_USUAL_GROUPS = 4


def group_of(utterance: Utterance, label: str) -> str:
    return utterance.label(label) or UNLABELLED


def groups_in(utterances: Iterable[Utterance], label: str) -> dict[str, list[int]]:
    """The places of each group's members, by name in order."""
    groups: dict[str, list[int]] = {}
    for at, utterance in enumerate(utterances):
        groups.setdefault(group_of(utterance, label), []).append(at)
    return dict(sorted(groups.items()))


class Draws:
    """Each batch has so many from each part, none twice. It depends on its position alone."""

    per_pass = per_epoch = 1

    def __init__(self, parts: Sequence[Sequence[int]], counts: Sequence[int], seed: int) -> None:
        self._parts, self._counts, self._seed = (
            [np.array(one, np.intp) for one in parts],
            counts,
            seed,
        )

    def counts(self, rng: np.random.Generator) -> Iterable[int]:
        return self._counts

    def __getitem__(self, position: int) -> Indices:
        rng = derive_rng(self._seed, "draw", position)
        pairs = zip(self._parts, self.counts(rng), strict=True)
        return np.concatenate([rng.choice(own, min(n, len(own)), False) for own, n in pairs if n])

    def pass_at(self, position: int) -> int:
        return position


class GroupSampler(Draws):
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
        self._shares = weights / weights.sum() if settings.weights else None
        size = settings.fit(float(np.median(seconds)))
        self._groups = min(settings.groups or min(_USUAL_GROUPS, max(size // 2, 1)), len(groups))
        self._each = settings.per_group or max(size // self._groups, 2)
        self.per_pass = -(-len(seconds) // (self._groups * self._each))
        self.per_epoch = settings.epoch_size or self.per_pass

    def counts(self, rng: np.random.Generator) -> Iterable[int]:
        drawn = rng.choice(len(self._parts), self._groups, self._shares is not None, self._shares)
        return self._each * np.bincount(drawn, minlength=len(self._parts))
