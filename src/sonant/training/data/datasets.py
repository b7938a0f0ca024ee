"""Features, computed once: kept in memory up to a bound, and on disk past it.

Training data that is decoded when a batch first needs it, so that a short run starts soon.

A run's data, decoded and held to its limits.
"""

import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from sonant.audio.features import Features
from sonant.audio.io import Audio, AudioSpan, Signal, TextInput, is_silent, read_signal
from sonant.audio.sources import ArchiveSource, AudioError, SpoolFile, TextSource
from sonant.corpus.batch import Example, audio_checksum, dataset_digest
from sonant.corpus.hashing import AudioHashes, hash_metadata
from sonant.corpus.splits import sample_utterances
from sonant.corpus.utterance import (
    Durations,
    Problem,
    Utterance,
    estimate_hours,
    format_problems,
    read_durations,
)
from sonant.model.frontends.base import AudioFrontend, Frontend
from sonant.training.config.schema import Recipe
from sonant.training.config.sections import DataSource
from sonant.training.data.splits import Dataset, DataSplits, evenly_spaced_sample
from sonant.training.distributed import DistributedContext
from sonant.training.run_dir import Heartbeat
from sonant.utils import disk_cache
from sonant.utils.console import ProgressBar, log
from sonant.utils.errors import SonantError
from sonant.utils.parallel import prefetch_map, torch_threads
from sonant.utils.settings import SettingError


class FeatureCache:
    """Holds features in half precision, so that memory and disk give the same numbers."""

    def __init__(self, memory_bytes: int = 1 << 30, folder: Path | None = None) -> None:
        self._max_memory_bytes, self._spool = memory_bytes, SpoolFile(folder)
        self.memory_bytes = 0

    @property
    def disk_bytes(self) -> int:
        return self._spool.size

    def add(self, features: Features) -> Callable[[], Features]:
        """Keep `features`, and return the function that fetches them."""
        stored = features.astype(np.float16)
        if self.memory_bytes + stored.nbytes <= self._max_memory_bytes:
            self.memory_bytes += stored.nbytes
            return lambda: _to_float32(stored)
        fetch, shape = self._spool.add(stored.tobytes()), stored.shape
        return lambda: _to_float32(np.frombuffer(bytearray(fetch()), np.float16).reshape(shape))

    def add_audio(self, audio: Audio) -> Callable[[], Audio]:
        fetch, rate = (
            self.add(np.stack([one.samples for one in audio.split_channels()])),
            audio.sample_rate,
        )
        return lambda: Audio.from_channels(list(fetch()), rate)

    def close(self) -> None:
        self._spool.close()


def _to_float32(stored: NDArray[np.float16]) -> Features:
    return torch.from_numpy(stored).float().numpy()  # Several times as fast as NumPy's astype.


def round_to_float16(features: Features) -> Features:
    """As the cache would give them back."""
    return torch.from_numpy(features).half().float().numpy()


def load_examples(
    utterances: Iterable[Utterance],
    extract: Callable[[Signal], Features],
    cache: FeatureCache,
    objection: Callable[[Utterance, Signal], str | None],
    keep: Callable[[Signal], Audio] | None = None,
) -> Generator[Example | Problem, None, None]:
    """Decode and cache each utterance, in order, unless there is an objection to it.
    `keep` gives audio to cache beside the features."""

    def decode(utterance: Utterance) -> tuple[Example, Features, Audio | None] | Problem:
        try:
            signal = read_signal(utterance.audio)
            if reason := objection(utterance, signal):
                return utterance.problem(reason)
            features = extract(signal)
            example = Example(
                utterance, signal.seconds, len(features), features.copy, audio_checksum(signal)
            )
            return example, features, keep(signal) if keep else None
        except AudioError as error:
            return utterance.problem(error)

    with torch_threads(1) as threads:  # Each worker takes a whole utterance instead.
        for result in prefetch_map(decode, utterances, workers=threads):
            if isinstance(result, tuple):
                example, features, audio = result
                yield replace(
                    example,
                    features=cache.add(features),
                    audio=cache.add_audio(audio) if audio else None,
                )
            else:
                yield result


_WARMUP_FRACTION = 0.2  # Of the time allowed. Before that, warming up would distort the pace.


@dataclass(frozen=True)
class TimeLimit:
    """The time in which a piece of preparation is worth doing before training starts."""

    started: float
    deadline: float

    def will_overrun(self, now: float, share_done: float) -> bool:
        """Whether the work, at its pace so far, would end after the deadline."""
        spent, allowed = now - self.started, self.deadline - self.started
        return spent >= _WARMUP_FRACTION * allowed and spent > share_done * allowed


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
        self._frontend, self._cache, self._validate = frontend, cache, objection
        self._audio_to_keep, self._lock = audio_to_keep, threading.Lock()
        self._examples = {example.utterance.id: example for example in known}

    def __call__(self, utterance: Utterance) -> Example | Problem:
        if example := self._examples.get(utterance.id):
            return example
        try:
            signal = read_signal(utterance.audio)
            if reason := self._validate(utterance, signal):
                return utterance.problem(reason)
            features = self._frontend.extract(signal)
            audio = self._audio_to_keep(signal) if self._audio_to_keep else None
        except AudioError as error:
            return utterance.problem(error)
        with self._lock:
            example = Example(utterance, signal.seconds, len(features), self._cache.add(features))
            example.audio = self._cache.add_audio(audio) if audio else None
            return self._examples.setdefault(utterance.id, example)


def estimate_seconds(utterances: Sequence[Utterance], known: Sequence[Example]) -> Durations:
    """Lengths from the sizes of the files, at the rate of `known` files of the same type.

    They serve only to form batches, for recordings whose headers there was no time to read.
    """
    rates: dict[str, list[float]] = {}
    for example in known:
        kind, size = _file_type_and_size(example.utterance.audio)
        if size:
            rates.setdefault(kind, []).append(example.seconds / size)
    typical_rates = {kind: float(np.median(values)) for kind, values in rates.items()}
    # Too high a guess only makes a batch small, while too low a one could exhaust the memory.
    longest = max(example.seconds for example in known)

    def estimate(span: AudioSpan) -> float:
        if span.duration is not None:
            return span.duration
        kind, size = _file_type_and_size(span)
        return size * typical_rates.get(kind, 0.0) or longest

    return np.array([estimate(utterance.audio) for utterance in utterances])


def _file_type_and_size(span: AudioSpan) -> tuple[str, int]:
    """A size of 0 means that it is unknown, or says nothing about the span."""
    if isinstance(source := span.source, TextSource):
        return "text", len(source.content)
    if span.offset or span.duration is not None:
        return "", 0
    if isinstance(source, ArchiveSource):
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


_MIN_PRELOADED, _SYNC_INTERVAL = 100, 25
_PLANNING_SAMPLE_SIZE, _MEASURE_CHUNK = 300, 5000
_TIMED_MEASURE_CHUNK = 200  # Between looks at the clock, for each worker.


class DataModule(DataSplits):
    """A listing that can decode its audio."""

    def __init__(
        self,
        recipe: Recipe,
        cache: FeatureCache,
        heartbeat: Heartbeat,
        allow_commands: bool,
        team: DistributedContext,
        inherited: AudioHashes | None = None,
    ) -> None:
        super().__init__(recipe, allow_commands, inherited)
        self.cache, self._heartbeat, self.dist = cache, heartbeat, team
        self.lazy_durations: dict[str, Durations] = {}
        """Of all that a set lists, if it is streamed or read on demand. A run keeps them, so that
        no batch ever changes, and so that a resumed run reads the same sets on demand."""
        self.lazy_digests: dict[str, str] = {}

    def load(self, recipe: Recipe, deadline: float | None) -> None:
        """Decode all but what is streamed. A training set that could not be read by the `deadline`
        is read on demand instead, during training."""
        frontend, keep = recipe.model.frontend.build(), None
        if recipe.sound_effects:
            if not isinstance(frontend, AudioFrontend):
                raise SettingError(("augment",), "sound effects need audio, not stored features.")
            keep = frontend.conform_audio
        for effect in recipe.sound_effects:
            effect.check()
        load = partial(self._load_eagerly, frontend)
        for dataset in self.validation.values():
            load(dataset, dataset.source.max_utterances or recipe.validation.max_utterances)
        for index, (name, dataset) in enumerate(self.training.items()):
            if recipe.data[name].stream:
                self._load_lazily(name, dataset, frontend)
                continue
            now, sets_left = self.dist.now(), len(self.training) - index  # They share the time.
            allowance = TimeLimit(now, now + (deadline - now) / sets_left) if deadline else None
            is_resumed_on_demand = name in self.lazy_durations
            cap = dataset.source.max_utterances
            if is_resumed_on_demand or not load(dataset, cap, allowance, keep):
                log.info("'%s' will be read during training, so that training starts sooner.", name)
                if allowance:  # Measuring gets the time that reading gave up.
                    allowance = replace(allowance, started=self.dist.now())
                check = partial(validate_signal, dataset.source)
                dataset.on_demand_reader = OnDemandReader(
                    frontend, self.cache, check, keep, dataset.examples
                )
                self._filter_by_duration(name, dataset, allowance)
                self._preload_sample(dataset, dataset.on_demand_reader)

    def map_examples(self, change: Callable[[Example], Example], deadline: float | None) -> None:
        """Replace every example by one whose features are computed on first use. Compute them now,
        except for training data if that could not be done by the `deadline`."""
        for dataset in (*self.validation.values(), *self.training.values()):
            dataset.examples = list(map(change, dataset.examples))
            if dataset.on_demand_reader:
                dataset.on_demand_reader = _mapped_reader(
                    dataset.on_demand_reader, change, dataset.examples
                )
        urgent = [one for dataset in self.validation.values() for one in dataset.examples]
        others = [
            one
            for data in self.training.values()
            if not data.on_demand_reader
            for one in data.examples
        ]
        self._compute_features(urgent, None)
        self._compute_features(others, TimeLimit(self.dist.now(), deadline) if deadline else None)

    def _compute_features(self, examples: Sequence[Example], allowance: TimeLimit | None) -> None:
        total, done = sum(example.seconds for example in examples), 0.0
        with ProgressBar("Running the frozen layers") as progress:
            for count, example in enumerate(examples):
                if self._is_out_of_time(count, done / total, allowance):
                    log.info("The frozen layers will run on each utterance when it is first used.")
                    return
                example.features()
                self._heartbeat.set_status("running the frozen layers")
                progress.update((done := done + example.seconds) / total)

    def _load_lazily(self, name: str, dataset: Dataset, frontend: Frontend) -> None:
        listed = dataset.utterances
        self._filter_by_duration(name, dataset, None)
        few = replace(
            dataset,
            utterances=evenly_spaced_sample(dataset.utterances, _PLANNING_SAMPLE_SIZE)
            or listed[:9],
        )
        self._load_eagerly(frontend, few, None)
        dataset.examples = few.examples

    def _preload_sample(
        self, dataset: Dataset, fetch: Callable[[Utterance], Example | Problem]
    ) -> None:
        """To plan the run from. They are the first that `_load` reads, so most are cached."""
        dataset.examples = []
        for utterance in sample_utterances(dataset.utterances, None):
            if isinstance(result := fetch(utterance), Problem):
                self.problems.append(result)
            else:
                dataset.examples.append(result)
            self._heartbeat.set_status("reading audio")
            if len(dataset.examples) == _MIN_PRELOADED:
                return
        if not dataset.examples:
            raise _no_usable_data_error(dataset, self.problems)

    def _filter_by_duration(self, name: str, dataset: Dataset, allowance: TimeLimit | None) -> None:
        """Keep the utterances whose lengths are within the limits, without decoding them."""
        limits, utterances = dataset.source, dataset.utterances
        if limits.max_utterances:
            utterances = sample_utterances(utterances, limits.max_utterances)
            unused = len(dataset.utterances) - len(utterances)
            self.skip_report.add_capped(limits.path, unused, limits.max_utterances)
        self.lazy_digests[name] = digest = hash_metadata(utterances)
        if len(self.lazy_durations.get(name, ())) != len(utterances):
            key = f"lengths {limits.path} {digest} {estimate_hours(utterances)}"
            self.lazy_durations[name] = self._measure_durations(key, utterances, dataset, allowance)
        seconds = self.lazy_durations[name]
        is_kept = _is_within_limits(seconds, limits)
        for at in np.flatnonzero(~is_kept).tolist():
            reason = f"{utterances[at].audio} is missing, empty or not audio. Check it."
            own = (
                _validate_limits(limits, utterances[at], seconds[at]) if seconds[at] > 0 else reason
            )
            self.problems.append(utterances[at].problem(own))
        dataset.utterances = list(itertools.compress(utterances, is_kept.tolist()))
        dataset.lazy_durations = seconds[is_kept]

    def _measure_durations(
        self, key: str, utterances: list[Utterance], dataset: Dataset, allowance: TimeLimit | None
    ) -> Durations:
        """Each worker takes a share. What was out of bounds the last time may have been mended.
        What there is no time to measure is estimated, and checked when it is read."""
        limits = dataset.source
        known = (
            self.dist.broadcast_object(
                self.dist.is_main and dict(disk_cache.load_arrays(key)), "the lengths"
            )
            or {}
        )
        seconds = np.array(known.get("seconds", np.zeros(len(utterances))))
        wanted, done = np.flatnonzero(~_is_within_limits(seconds, limits)), 0
        step = _TIMED_MEASURE_CHUNK * self.dist.world_size if allowance else _MEASURE_CHUNK
        with ProgressBar("Measuring audio") as progress:
            while done < len(wanted):
                own = wanted[done : done + step][self.dist.shard]
                found = read_durations([utterances[at] for at in own])
                for at in np.flatnonzero(found == 0):
                    found[at] = decoded_seconds(utterances[own[at]].audio)
                for places, values in self.dist.all_gather_object((own, found), "the lengths"):
                    seconds[places] = values
                self._heartbeat.set_status("measuring audio")
                progress.update((done := min(done + step, len(wanted))) / len(wanted))
                if allowance and allowance.will_overrun(self.dist.now(), done / len(wanted)):
                    break
        if self.dist.is_main and len(wanted):
            disk_cache.save_arrays(key, {"seconds": seconds})
        if len(rest := wanted[done:]):
            guesses = estimate_seconds([utterances[at] for at in rest], dataset.examples)
            seconds[rest] = guesses.clip(limits.min_seconds, limits.max_seconds)
        return seconds

    def _is_out_of_time(self, count: int, share_done: float, allowance: TimeLimit | None) -> bool:
        if (
            self.dist.world_size > 1
        ):  # Meeting now and then also keeps one from waiting long at the end.
            if count % _SYNC_INTERVAL:
                return False
            self.dist.all_gather_object(None, "the reading of the data")
        return bool(allowance and allowance.will_overrun(self.dist.now(), share_done))

    def _load_eagerly(
        self,
        frontend: Frontend,
        dataset: Dataset,
        cap: int | None,
        allowance: TimeLimit | None = None,
        keep: Callable[[Signal], Audio] | None = None,
    ) -> bool:
        """Reads in a fixed random order, so stopping early gives a fair, repeatable sample.
        Returns `False` if it gave up for lack of time."""
        utterances = dataset.utterances
        wanted = min(cap or len(utterances), len(utterances))
        check = partial(validate_signal, dataset.source)
        results = load_examples(
            sample_utterances(utterances, None), frontend.extract, self.cache, check, keep
        )
        problems = []
        with ProgressBar("Reading audio") as progress, closing(results):
            for seen, result in enumerate(results, start=1):
                if isinstance(result, Problem):
                    problems.append(result)
                else:
                    dataset.examples.append(result)
                self._heartbeat.set_status("reading audio")
                progress.update(
                    share := max(len(dataset.examples) / wanted, seen / len(utterances))
                )
                if len(dataset.examples) == wanted or seen == len(utterances):
                    break
                if (
                    self._is_out_of_time(seen, share, allowance)
                    and len(dataset.examples) >= _MIN_PRELOADED
                ):
                    return False
        order = {utterance.id: index for index, utterance in enumerate(utterances)}
        dataset.examples.sort(key=lambda example: order[example.utterance.id])
        self.problems += sorted(problems, key=lambda problem: order[problem.id])
        if not dataset.examples:
            raise _no_usable_data_error(dataset, problems)
        unused = len(utterances) - len(dataset.examples) - len(problems)
        self.skip_report.add_capped(f"{dataset.source.path} ({dataset.origin})", unused, wanted)
        return True


def _no_usable_data_error(dataset: Dataset, problems: Sequence[Problem]) -> SonantError:
    return SonantError(
        f"No utterance of {dataset.source.path} ({dataset.origin}) can be used:"
        + format_problems(problems)
    )


def _mapped_reader(
    fetch: Callable[[Utterance], Example | Problem],
    change: Callable[[Example], Example],
    converted: Sequence[Example],
) -> Callable[[Utterance], Example | Problem]:
    known = {example.utterance.id: example for example in converted}

    def fetch_converted(utterance: Utterance) -> Example | Problem:
        result = fetch(utterance)
        if isinstance(result, Problem):
            return result
        return known.setdefault(utterance.id, change(result))

    return fetch_converted


def _is_within_limits(seconds: Durations, limits: DataSource) -> NDArray[np.bool_]:
    return (seconds > 0) & (seconds >= limits.min_seconds) & (seconds <= limits.max_seconds)


def validate_signal(limits: DataSource, utterance: Utterance, signal: Signal) -> str | None:
    if is_silent(signal):
        return f"{utterance.audio} is silent or empty here. Check it, its times and the channel."
    characters = len(signal.text) if isinstance(signal, TextInput) else 0
    return _validate_limits(limits, utterance, signal.seconds, characters)


def _validate_limits(
    limits: DataSource, utterance: Utterance, seconds: float, characters: int = 0
) -> str | None:
    """`characters` are those of an input that is text."""
    measures = [("seconds", seconds, limits.min_seconds, limits.max_seconds)]
    if utterance.text is not None:
        count = len(utterance.text)
        measures.append(
            ("characters", count, limits.min_characters, limits.max_characters or count)
        )
    for unit, amount, least, most in measures:
        if not least <= amount <= most:
            key, limit = (f"min_{unit}", least) if amount < least else (f"max_{unit}", most)
            if characters and unit == "seconds":
                unit = f"seconds, as its {characters:,} characters count"
            return f"it has {amount:g} {unit}, and the data's {key} is {limit:g}."
    return None


def fingerprint_datasets(sets: Mapping[str, Sequence[Example]]) -> dict[str, str]:
    """A digest of each set's ids, transcripts, labels and audio, but not its paths."""
    return {
        name: dataset_digest((example.utterance, example.checksum) for example in examples)
        for name, examples in sets.items()
    }
