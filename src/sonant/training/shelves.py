"""What a task's stream draws on: examples that are cached, or read only when their turn comes."""

import bisect
import itertools
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from sonant.audio.reading import read_signal
from sonant.audio.sources import AudioError, Member
from sonant.corpus.batching import Indices
from sonant.corpus.cache import Example, halved
from sonant.corpus.utterance import Problem, Utterance, list_problems
from sonant.errors import SonantError
from sonant.model.frontends.base import AudioFrontend
from sonant.model.model import Model
from sonant.training.datasets import objection
from sonant.training.listing import Dataset
from sonant.training.targets import attach_targets

_spelling = threading.Lock()  # Units that guess pronunciations remember them.


class Shelf:
    """Data sets laid end to end, as far as they serve these heads."""

    def __init__(
        self,
        datasets: Sequence[Dataset],
        model: Model,
        heads: Collection[str],
        problems: Sequence[Problem],
    ) -> None:
        self._model, self._heads = model, list(heads)
        self.is_streamed = any(one.is_streamed for one in datasets)
        self.can_defer = bool(model.frontend.batched) and all(
            one.is_streamed and not one.fetch for one in datasets
        )
        """Whether every example has audio, of which a device can make the features."""
        self.utterances: list[Utterance] = []
        self.seconds: list[np.ndarray] = []
        """For each data set."""
        self._takers: list[Callable[[int], Example | Problem]] = []
        for dataset in datasets:
            usable = [one for one in dataset.examples if one.targets.keys() >= {*heads}]
            if not usable:
                listed = list_problems(list(dict.fromkeys(problems)))
                raise SonantError(f"No utterance of {dataset.limits.path} can be used:{listed}")
            self._add(dataset, usable)
        self.typical, self.stored = usable[0], usable[0].stored
        self._starts = [0, *itertools.accumulate(map(len, self.seconds))]

    def _add(self, dataset: Dataset, usable: list[Example]) -> None:
        if dataset.is_streamed:
            self.utterances += dataset.utterances
            self.seconds.append(dataset.durations)
            self._takers.append(lambda at: self._read(dataset, dataset.utterances[at]))
        else:
            self.utterances += [one.utterance for one in usable]
            self.seconds.append(np.array([one.seconds for one in usable]))
            self._takers.append(usable.__getitem__)

    def __getitem__(self, index: int) -> Example | Problem:
        part = bisect.bisect_right(self._starts, index) - 1
        return self._takers[part](index - self._starts[part])

    @cached_property
    def shards(self) -> Indices | None:
        """The archive that each is in, by number, if all are streamed from archives."""
        numbers, found = dict[str, int](), []
        for one in self.utterances if self.is_streamed else ():
            if not isinstance(source := one.audio.source, Member):
                return None
            found.append(numbers.setdefault(source.archive.name, len(numbers)))
        return np.array(found) if found else None

    def _read(self, dataset: Dataset, utterance: Utterance) -> Example | Problem:
        result = dataset.fetch(utterance) if dataset.fetch else self._decode(dataset, utterance)
        if isinstance(result, Problem):
            return result
        example = replace(result)  # A cached one may also serve a task with other heads.
        with _spelling:
            problems = attach_targets(self._model, [example], self._heads, is_training=True)
        return problems[0] if problems else example

    def _decode(self, dataset: Dataset, utterance: Utterance) -> Example | Problem:
        frontend = self._model.frontend
        try:
            signal = read_signal(utterance.audio)
            if reason := objection(dataset.limits, utterance, signal):
                return utterance.problem(reason)
            audio = frontend.heard(signal) if isinstance(frontend, AudioFrontend) else None
            if audio and frontend.batched:
                frames = len(audio.samples) // frontend.batched.hop + 1
                example = Example(
                    utterance, signal.seconds, frames, lambda: halved(frontend.extract(audio))
                )
            else:
                features = halved(frontend.extract(audio or signal))
                example = Example(utterance, signal.seconds, len(features), lambda: features)
        except AudioError as error:
            return utterance.problem(error)
        example.audio = (lambda: audio) if audio else None
        return example
