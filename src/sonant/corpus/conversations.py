"""Utterances that follow one another, and batches that keep them in order."""

from collections.abc import Hashable, Sequence

import numpy as np

from sonant.corpus.batching import BatchSettings, Indices
from sonant.corpus.utterance import Utterance
from sonant.seeds import derive_rng

RECORDING = "recording"


def conversations_in(utterances: Sequence[Utterance], label: str | None) -> list[list[int]]:
    """The places of the utterances that share each value of `label`, or each recording. They are
    in the corpus's order of recordings, and by time within one. One with no label is alone."""
    groups: dict[Hashable, list[int]] = {}
    firsts: dict[Hashable, int] = {}
    for at, one in enumerate(utterances):
        firsts.setdefault(one.audio.source, at)
        value = label and (one.label(label) or (label == RECORDING and one.audio.source))
        groups.setdefault((one.label("corpus"), value) if value else at, []).append(at)

    def time(at: int) -> tuple[int, float]:
        return firsts[utterances[at].audio.source], utterances[at].audio.offset

    return [sorted(group, key=time) for group in groups.values()]


def in_conversation(
    utterances: Sequence[Utterance], label: str | None
) -> tuple[list[int], list[int]]:
    """Their places, a conversation at a time, and for each the number of its conversation."""
    groups = conversations_in(utterances, label)
    order = [at for group in groups for at in group]
    return order, [number for number, group in enumerate(groups) for _ in group]


class ConversationSampler:
    """Each row of the batches goes through whole conversations, which each pass shuffles."""

    def __init__(
        self,
        conversations: Sequence[Sequence[int]],
        seconds: Sequence[float],
        settings: BatchSettings,
        seed: int,
    ) -> None:
        self._seed, count = seed, min(settings.fit(float(np.median(seconds))), len(conversations))
        self._rows: list[list[Sequence[int]]] = [[] for _ in range(count)]
        sizes = np.zeros(count, int)
        for conversation in sorted(conversations, key=len, reverse=True):
            self._rows[sizes.argmin()].append(conversation)
            sizes[sizes.argmin()] += len(conversation)
        self.per_pass = int(sizes.max())
        self.per_epoch = settings.epoch_size or self.per_pass
        self._latest: tuple[int, list[list[int]]] = (-1, [])

    def __getitem__(self, position: int) -> Indices:
        number, index = divmod(position, self.per_pass)
        if (latest := self._latest)[0] != number:
            rng = derive_rng(self._seed, "order", number)
            rows = [[at for n in rng.permutation(len(row)) for at in row[n]] for row in self._rows]
            self._latest = latest = number, rows
        return np.array([row[index] for row in latest[1] if index < len(row)])

    def pass_at(self, position: int) -> int:
        return position // self.per_pass
