"""Training data that is decoded when a batch first needs it, so that a short run starts soon."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from sonant.audio.reading import Audio, AudioSpan, Signal, read_signal
from sonant.audio.sources import AudioError, Member, Text
from sonant.corpus.cache import Example, FeatureCache
from sonant.corpus.durations import Durations
from sonant.corpus.utterance import Problem, Utterance
from sonant.model.frontends.base import Frontend

_SHARE_TO_JUDGE = 0.2  # Of the time allowed. Before that, warming up would distort the pace.


@dataclass(frozen=True)
class Allowance:
    """The time in which a piece of preparation is worth doing before training starts."""

    started: float
    deadline: float

    def is_too_short(self, now: float, share_done: float) -> bool:
        """Whether the work, at its pace so far, would end after the deadline."""
        spent, allowed = now - self.started, self.deadline - self.started
        return spent >= _SHARE_TO_JUDGE * allowed and spent > share_done * allowed


class OnDemandReader:
    """Gives the example that reading beforehand would, and caches it. Threads can share it."""

    def __init__(
        self,
        frontend: Frontend,
        cache: FeatureCache,
        objection: Callable[[Utterance, Signal], str | None],
        audio_to_keep: Callable[[Signal], Audio] | None,
        known: Iterable[Example],
    ) -> None:
        self._frontend, self._cache, self._objection = frontend, cache, objection
        self._audio_to_keep, self._lock = audio_to_keep, threading.Lock()
        self._known = {example.utterance.id: example for example in known}

    def __call__(self, utterance: Utterance) -> Example | Problem:
        if example := self._known.get(utterance.id):
            return example
        try:
            signal = read_signal(utterance.audio)
            if reason := self._objection(utterance, signal):
                return utterance.problem(reason)
            features = self._frontend.extract(signal)
            audio = self._audio_to_keep(signal) if self._audio_to_keep else None
        except AudioError as error:
            return utterance.problem(error)
        with self._lock:
            example = Example(utterance, signal.seconds, len(features), self._cache.add(features))
            example.audio = self._cache.add_audio(audio) if audio else None
            return self._known.setdefault(utterance.id, example)


def estimate_seconds(utterances: Sequence[Utterance], known: Sequence[Example]) -> Durations:
    """Lengths from the sizes of the files, at the rate of `known` files of the same type.

    They serve only to form batches, for recordings whose headers there was no time to read.
    """
    rates: dict[str, list[float]] = {}
    for example in known:
        kind, size = _kind_and_size(example.utterance.audio)
        if size:
            rates.setdefault(kind, []).append(example.seconds / size)
    typical_rates = {kind: float(np.median(values)) for kind, values in rates.items()}
    # Too high a guess only makes a batch small, while too low a one could exhaust the memory.
    longest = max(example.seconds for example in known)

    def estimate(span: AudioSpan) -> float:
        if span.duration is not None:
            return span.duration
        kind, size = _kind_and_size(span)
        return size * typical_rates.get(kind, 0.0) or longest

    return np.array([estimate(utterance.audio) for utterance in utterances])


def _kind_and_size(span: AudioSpan) -> tuple[str, int]:
    """A size of 0 means that it is unknown, or says nothing about the span."""
    if isinstance(source := span.source, Text):
        return "text", len(source.content)
    if span.offset or span.duration is not None:
        return "", 0
    if isinstance(source, Member):
        return os.path.splitext(source.name)[1], source.size or 0
    with suppress(OSError, ValueError):
        if path := source.path:
            return path.suffix, path.stat().st_size
    return "", 0


def decoded_seconds(span: AudioSpan) -> float:
    """For text and stored features, which have no header. 0 for what cannot be read."""
    try:
        return read_signal(span).seconds
    except AudioError:
        return 0.0
