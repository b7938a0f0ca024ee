"""Decoding a run's audio into examples, and the feature cache that holds them.

`load_example` is the one way in which an utterance becomes an example. `DataModule` loads each
dataset in one of three modes:

- Eagerly, the default: all features are extracted and cached before training starts.
- On demand, if that would take too much of a budget of minutes: an utterance is extracted and
  cached when a batch first needs it.
- Streamed, for a large corpus: an utterance is decoded each time it is needed, and never cached.

The last two modes are called lazy. In the first two, `feature_store` keeps the features on disk for
later runs.
"""

import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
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
from sonant.corpus.utterance import Durations, Problem, Utterance, estimate_hours, read_durations
from sonant.model.frontends.base import AudioFrontend, Frontend
from sonant.training.config.schema import Recipe
from sonant.training.config.sections import DataSource
from sonant.training.data.feature_store import Extracted, FeatureStore
from sonant.training.data.splits import Dataset, DataSplits, ExampleReader, evenly_spaced_sample
from sonant.training.distributed import DistributedContext
from sonant.training.run_dir import Heartbeat
from sonant.utils import disk_cache
from sonant.utils.console import ProgressBar, log
from sonant.utils.parallel import prefetch_map, torch_threads
from sonant.utils.settings import SettingError

_MIN_PRELOADED = 100  # Examples that are loaded to plan from, if the rest is read on demand.
_PLANNING_SAMPLE_SIZE = 300  # Examples that are loaded to plan from, if the rest is streamed.
_SYNC_INTERVAL = 25  # Examples between the workers' synchronisations while they load.
_MEASURE_CHUNK = 5000  # Durations that are measured between updates of the progress bar.
_TIMED_MEASURE_CHUNK = 200  # The same for each worker, when there is a deadline to check.
_WARMUP_FRACTION = 0.2  # Until this much of a time limit has passed, warm-up distorts the pace.


class FeatureCache:
    """Holds features in memory up to a limit, and in a temporary file in `folder` beyond it.

    Both hold float16, so the numbers do not depend on where they are kept. Threads can share it.
    """

    def __init__(self, memory_bytes: int = 1 << 30, folder: Path | None = None) -> None:
        self._max_memory_bytes, self.memory_bytes = memory_bytes, 0
        self._spool = SpoolFile(folder)
        self._lock = threading.Lock()

    @property
    def disk_bytes(self) -> int:
        """The size of the features that did not fit in memory."""
        return self._spool.size

    def add(self, features: NDArray[np.floating]) -> Callable[[], Features]:
        """Store `features`, and return a function that fetches them."""
        half = features.astype(np.float16)
        with self._lock:
            if self.memory_bytes + half.nbytes <= self._max_memory_bytes:
                self.memory_bytes += half.nbytes
                return lambda: _to_float32(half)
        fetch, shape = self._spool.add(half.tobytes()), half.shape
        return lambda: _to_float32(np.frombuffer(bytearray(fetch()), np.float16).reshape(shape))

    def add_audio(self, audio: Audio) -> Callable[[], Audio]:
        """Store a waveform, and return a function that fetches it."""
        fetch = self.add(np.stack([channel.samples for channel in audio.split_channels()]))
        sample_rate = audio.sample_rate  # The function must not keep `audio` alive.
        return lambda: Audio.from_channels(list(fetch()), sample_rate)

    def close(self) -> None:
        """Delete the temporary file."""
        self._spool.close()


def _to_float32(half: NDArray[np.float16]) -> Features:
    return torch.from_numpy(half).float().numpy()  # Several times as fast as NumPy's astype.


def load_example(
    utterance: Utterance,
    frontend: Frontend,
    limits: DataSource,
    cache: FeatureCache | None = None,
    keep_audio: bool = False,
    store: FeatureStore | None = None,
) -> Example | Problem:
    """Decode an utterance and extract its features, or return the reason that it is unusable.

    With a `cache`, the features are stored there, and with `keep_audio` so is the waveform.
    Without one, the example is for a single batch of streamed data. A `store` has the features
    that earlier runs extracted, and is given any new ones.
    """
    key = store.key(utterance.audio) if store and not keep_audio else None
    if store and key and cache and (stored := store.load(key)):
        reason = _validate_length(limits, utterance, stored.seconds)
        return utterance.problem(reason) if reason else _cached_example(utterance, stored, cache)
    try:
        signal = read_signal(utterance.audio)
        if reason := validate_signal(limits, utterance, signal):
            return utterance.problem(reason)
        if cache is None:
            return _uncached_example(utterance, signal, frontend)
        extracted = Extracted(frontend.extract(signal), signal.seconds, audio_checksum(signal))
        if store and key:
            store.save(key, extracted)
        example = _cached_example(utterance, extracted, cache)
        if keep_audio and isinstance(frontend, AudioFrontend):
            example.audio = cache.add_audio(frontend.conform_audio(signal))
        return example
    except AudioError as error:
        return utterance.problem(error)


def _cached_example(utterance: Utterance, extracted: Extracted, cache: FeatureCache) -> Example:
    features, seconds, checksum = extracted
    return Example(utterance, seconds, len(features), cache.add(features), checksum)


def _uncached_example(utterance: Utterance, signal: Signal, frontend: Frontend) -> Example:
    """Make an example that holds its waveform. If a GPU could extract its features, they wait."""
    audio = frontend.conform_audio(signal) if isinstance(frontend, AudioFrontend) else None

    def extract() -> Features:  # Rounding makes streamed features equal to cached ones.
        return torch.from_numpy(frontend.extract(audio or signal)).half().float().numpy()

    if audio and frontend.batch_extractor:
        frames = len(audio.samples) // frontend.batch_extractor.hop_samples + 1
        example = Example(utterance, signal.seconds, frames, extract)
    else:
        features = extract()
        example = Example(utterance, signal.seconds, len(features), lambda: features)
    example.audio = (lambda: audio) if audio else None
    return example


def load_examples(
    utterances: Iterable[Utterance], read: ExampleReader
) -> Generator[Example | Problem, None, None]:
    """Apply `read`, a partial of `load_example`, on several threads. Yield the results in order."""
    with torch_threads(1) as num_threads:  # Whole utterances run in parallel, and not operations.
        yield from prefetch_map(read, utterances, workers=num_threads)


def validate_signal(limits: DataSource, utterance: Utterance, signal: Signal) -> str | None:
    """Return why a decoded utterance is unusable, if it is silent or outside the length limits."""
    if is_silent(signal):
        return f"{utterance.audio} is silent or empty here. Check it, its times and the channel."
    input_chars = len(signal.text) if isinstance(signal, TextInput) else 0
    return _validate_length(limits, utterance, signal.seconds, input_chars)


def _validate_length(
    limits: DataSource, utterance: Utterance, seconds: float, input_chars: int = 0
) -> str | None:
    """Return the limit that an utterance breaks, if any. `input_chars` is for a text input."""
    lengths = [("seconds", seconds, limits.min_seconds, limits.max_seconds)]
    if utterance.text is not None:
        count = len(utterance.text)
        lengths.append(("characters", count, limits.min_characters, limits.max_characters or count))
    for unit, length, minimum, maximum in lengths:
        if not minimum <= length <= maximum:
            key, limit = (f"min_{unit}", minimum) if length < minimum else (f"max_{unit}", maximum)
            if input_chars and unit == "seconds":
                unit = f"seconds, the equivalent of its {input_chars:,} characters"
            return f"it has {length:g} {unit}, and the data's {key} is {limit:g}."
    return None


@dataclass(frozen=True)
class TimeLimit:
    """The time allowed for a step of preparation, in seconds of the monotonic clock."""

    started: float
    deadline: float

    def will_overrun(self, now: float, share_done: float) -> bool:
        """Return whether the work, at its pace so far, would end after the deadline."""
        elapsed, allowed = now - self.started, self.deadline - self.started
        return elapsed >= _WARMUP_FRACTION * allowed and elapsed > share_done * allowed


class DataModule(DataSplits):
    """A run's training and validation sets, whose audio `load` decodes into examples."""

    def __init__(
        self,
        recipe: Recipe,
        cache: FeatureCache,
        heartbeat: Heartbeat,
        allow_commands: bool,
        dist: DistributedContext,
        inherited: AudioHashes | None = None,
    ) -> None:
        super().__init__(recipe, allow_commands, inherited)
        self.cache, self._heartbeat, self.dist = cache, heartbeat, dist
        self.lazy_durations: dict[str, Durations] = {}
        """The durations of all the utterances that each lazy dataset lists. Checkpoints keep them,
        so that no batch ever changes, and so that a resumed run reads the same sets on demand."""
        self._lazy_digests: dict[str, str] = {}

    def load(self, recipe: Recipe, deadline: float | None) -> None:
        """Load every dataset. A training set that would miss the `deadline` is read on demand."""
        frontend = recipe.model.frontend.build()
        if recipe.sound_effects and not isinstance(frontend, AudioFrontend):
            reason = "sound effects need audio, not stored features. Leave them out."
            raise SettingError(("augment",), reason)
        for effect in recipe.sound_effects:
            effect.check()
        store = None
        if recipe.disk_cache_megabytes and isinstance(frontend, AudioFrontend):
            store = FeatureStore(frontend, recipe.disk_cache_megabytes << 20)
        load = partial(load_example, frontend=frontend, cache=self.cache, store=store)
        for dataset in self.validation.values():
            cap = dataset.source.max_utterances or recipe.validation.max_utterances
            self._load_eagerly(dataset, partial(load, limits=dataset.source), cap)
        for index, (name, dataset) in enumerate(self.training.items()):
            read = partial(load, limits=dataset.source)
            if recipe.data[name].stream:
                self._load_streamed(name, dataset, read)
                continue
            now, sets_left = self.dist.now(), len(self.training) - index  # They share the time.
            time_limit = TimeLimit(now, now + (deadline - now) / sets_left) if deadline else None
            read_with_audio = partial(read, keep_audio=bool(recipe.sound_effects))
            self._load_cached(name, dataset, read_with_audio, time_limit)

    def map_examples(self, convert: Callable[[Example], Example], deadline: float | None) -> None:
        """Replace every example by `convert(example)`, whose features are computed on first use.

        They are computed at once, except for training data that would miss the `deadline`.
        """
        for dataset in (*self.validation.values(), *self.training.values()):
            dataset.examples = list(map(convert, dataset.examples))
            if dataset.on_demand_reader:
                reader = _memoize_reader(dataset.on_demand_reader, dataset.examples, convert)
                dataset.on_demand_reader = reader
        self._compute_features(self.validation.values(), "validation", None)
        eager = [dataset for dataset in self.training.values() if not dataset.on_demand_reader]
        time_limit = TimeLimit(self.dist.now(), deadline) if deadline else None
        self._compute_features(eager, "training", time_limit)

    def fingerprint(self) -> dict[str, str]:
        """Return a digest of each dataset's ids, transcripts, labels and audio, but not its paths.

        The digest of a lazy dataset leaves out the audio, which has not been decoded.
        """
        digests = {
            key: dataset_digest((example.utterance, example.checksum) for example in data.examples)
            for key, data in self.datasets.items()
        }
        return digests | {f"data.{name}": digest for name, digest in self._lazy_digests.items()}

    def _load_eagerly(
        self,
        dataset: Dataset,
        read: ExampleReader,
        cap: int | None,
        time_limit: TimeLimit | None = None,
    ) -> bool:
        """Load up to `cap` examples, and return `False` if it gave up for lack of time.

        It reads in a fixed random order, so that stopping early gives a fair, repeatable sample.
        """
        utterances, examples, problems = dataset.utterances, dataset.examples, []
        num_wanted = min(cap or len(utterances), len(utterances))
        results = load_examples(sample_utterances(utterances, None), read)
        with ProgressBar("Reading audio") as progress, closing(results):
            for num_read, result in enumerate(results, start=1):
                if isinstance(result, Problem):
                    problems.append(result)
                else:
                    examples.append(result)
                self._heartbeat.set_status("reading audio")
                share_done = max(len(examples) / num_wanted, num_read / len(utterances))
                progress.update(share_done)
                if len(examples) == num_wanted or num_read == len(utterances):
                    break
                is_late = self._is_out_of_time(num_read, share_done, time_limit)
                if is_late and len(examples) >= _MIN_PRELOADED:
                    return False
        order = {utterance.id: index for index, utterance in enumerate(utterances)}
        examples.sort(key=lambda example: order[example.utterance.id])
        self.problems += sorted(problems, key=lambda problem: order[problem.id])
        if not examples:
            raise dataset.unusable_error(problems)
        unused = len(utterances) - len(examples) - len(problems)
        self.skip_report.add_capped(f"{dataset.source.path} ({dataset.origin})", unused, num_wanted)
        return True

    def _load_cached(
        self, name: str, dataset: Dataset, read: ExampleReader, time_limit: TimeLimit | None
    ) -> None:
        """Load a training set eagerly if there is time, or else only a sample to plan from."""
        was_on_demand, cap = name in self.lazy_durations, dataset.source.max_utterances
        if not was_on_demand and self._load_eagerly(dataset, read, cap, time_limit):
            return
        log.info("'%s' will be read during training, so that training starts sooner.", name)
        if time_limit:  # Measuring the durations gets the time that is left.
            time_limit = replace(time_limit, started=self.dist.now())
        dataset.on_demand_reader = _memoize_reader(read, dataset.examples)
        self._filter_by_duration(name, dataset, time_limit)
        dataset.examples = []
        # This is the order of `_load_eagerly`, so most of the sample is cached already.
        for result in map(dataset.on_demand_reader, sample_utterances(dataset.utterances, None)):
            if isinstance(result, Problem):
                self.problems.append(result)
            else:
                dataset.examples.append(result)
            self._heartbeat.set_status("reading audio")
            if len(dataset.examples) == _MIN_PRELOADED:
                break
        if not dataset.examples:
            raise dataset.unusable_error(self.problems)

    def _load_streamed(self, name: str, dataset: Dataset, read: ExampleReader) -> None:
        """Measure a streamed dataset's durations, and load a sample to plan from."""
        first_few = dataset.utterances[:9]  # If none is within the limits, these show the reason.
        self._filter_by_duration(name, dataset, None)
        utterances = evenly_spaced_sample(dataset.utterances, _PLANNING_SAMPLE_SIZE) or first_few
        sample = replace(dataset, utterances=utterances)
        self._load_eagerly(sample, read, None)
        dataset.examples = sample.examples

    def _filter_by_duration(
        self, name: str, dataset: Dataset, time_limit: TimeLimit | None
    ) -> None:
        """Make a dataset lazy, and drop utterances outside its limits without decoding them."""
        limits, utterances = dataset.source, dataset.utterances
        if limits.max_utterances:
            utterances = sample_utterances(utterances, limits.max_utterances)
            unused = len(dataset.utterances) - len(utterances)
            self.skip_report.add_capped(limits.path, unused, limits.max_utterances)
        self._lazy_digests[name] = digest = hash_metadata(utterances)
        if len(self.lazy_durations.get(name, ())) != len(utterances):
            key = f"lengths {limits.path} {digest} {estimate_hours(utterances)}"
            self.lazy_durations[name] = self._measure(key, utterances, dataset, time_limit)
        seconds = self.lazy_durations[name]
        is_kept = _is_within_limits(seconds, limits)
        for index in np.flatnonzero(~is_kept).tolist():
            utt = utterances[index]
            reason = _validate_length(limits, utt, seconds[index])
            if seconds[index] <= 0:
                reason = f"{utt.audio} is missing, empty or not audio. Check it."
            self.problems.append(utt.problem(reason))
        dataset.utterances = list(itertools.compress(utterances, is_kept.tolist()))
        dataset.lazy_durations = seconds[is_kept]

    def _measure(
        self, key: str, utterances: list[Utterance], dataset: Dataset, time_limit: TimeLimit | None
    ) -> Durations:
        """Return the utterances' durations, which the workers share the job of measuring.

        They are kept in the disk cache under `key`. One that was outside the limits is measured
        again, since its file may have been mended. Those that there is no time to measure are
        estimated, and checked when they are read.
        """
        limits, dist = dataset.source, self.dist
        cached = dict(disk_cache.load_arrays(key)) if dist.is_main else {}
        cached = dist.broadcast_object(cached, "the lengths")
        seconds = np.array(cached.get("seconds", np.zeros(len(utterances))))
        pending, num_done = np.flatnonzero(~_is_within_limits(seconds, limits)), 0
        chunk_size = _TIMED_MEASURE_CHUNK * dist.world_size if time_limit else _MEASURE_CHUNK
        with ProgressBar("Measuring audio") as progress:
            while num_done < len(pending):
                shard = pending[num_done : num_done + chunk_size][dist.shard]
                measured = read_durations([utterances[index] for index in shard])
                for i in np.flatnonzero(measured == 0):
                    measured[i] = decoded_seconds(utterances[shard[i]].audio)
                for indices, values in dist.all_gather_object((shard, measured), "the lengths"):
                    seconds[indices] = values
                self._heartbeat.set_status("measuring audio")
                num_done = min(num_done + chunk_size, len(pending))
                progress.update(num_done / len(pending))
                if time_limit and time_limit.will_overrun(dist.now(), num_done / len(pending)):
                    break
        if dist.is_main and len(pending):
            disk_cache.save_arrays(key, {"seconds": seconds})
        unmeasured = pending[num_done:]
        if len(unmeasured):
            estimates = estimate_seconds([utterances[i] for i in unmeasured], dataset.examples)
            seconds[unmeasured] = estimates.clip(limits.min_seconds, limits.max_seconds)
        return seconds

    def _compute_features(
        self, datasets: Iterable[Dataset], purpose: str, time_limit: TimeLimit | None
    ) -> None:
        """Fetch each example's features once, an utterance on each thread.

        The order is random, so that the pace is even when some are in the disk cache already.
        """
        examples = [example for dataset in datasets for example in dataset.examples]
        # Workers start at different places, and so find each other's results in the disk cache.
        start = len(examples) * self.dist.rank // self.dist.world_size
        order = np.roll(np.random.default_rng(0).permutation(len(examples)), -start).tolist()
        total_seconds, seconds_done = sum(example.seconds for example in examples), 0.0

        def compute(index: int) -> float:
            examples[index].features()
            return examples[index].seconds

        with (
            ProgressBar(f"Running the frozen layers on the {purpose} data") as progress,
            torch_threads(1) as num_threads,
            closing(prefetch_map(compute, order, workers=num_threads)) as results,
        ):
            for num_done, seconds in enumerate(results, start=1):
                self._heartbeat.set_status("running the frozen layers")
                seconds_done += seconds
                progress.update(seconds_done / total_seconds)
                if self._is_out_of_time(num_done, num_done / len(examples), time_limit):
                    log.info("The frozen layers will run on each utterance when it is first used.")
                    return

    def _is_out_of_time(self, count: int, share_done: float, time_limit: TimeLimit | None) -> bool:
        """Check the time limit. Several workers check it together, at intervals, so they agree.

        Synchronising also keeps any of them from waiting long for the others at the end.
        """
        if self.dist.world_size > 1:
            if count % _SYNC_INTERVAL:
                return False
            self.dist.all_gather_object(None, "the reading of the data")
        return bool(time_limit and time_limit.will_overrun(self.dist.now(), share_done))


def _memoize_reader(
    read: ExampleReader,
    loaded: Iterable[Example],
    convert: Callable[[Example], Example] = lambda example: example,
) -> ExampleReader:
    """Return a reader that reads and converts each utterance once. Threads can share it."""
    examples = {example.utterance.id: example for example in loaded}

    def read_once(utterance: Utterance) -> Example | Problem:
        if utterance.id in examples:
            return examples[utterance.id]
        result = read(utterance)
        if isinstance(result, Problem):
            return result
        return examples.setdefault(utterance.id, convert(result))

    return read_once


def _is_within_limits(seconds: Durations, limits: DataSource) -> NDArray[np.bool_]:
    return (seconds > 0) & (seconds >= limits.min_seconds) & (seconds <= limits.max_seconds)


def decoded_seconds(span: AudioSpan) -> float:
    """Measure an input that has no header, such as text or stored features. Unreadable is 0."""
    try:
        return read_signal(span).seconds
    except AudioError:
        return 0.0


def estimate_seconds(utterances: Sequence[Utterance], loaded: Sequence[Example]) -> Durations:
    """Estimate durations from file sizes, using the bit rate of `loaded` files of the same type.

    The estimates serve only to form batches, when there was no time to read the headers.
    """
    rates: dict[str, list[float]] = {}
    for example in loaded:
        file_type, size = _file_type_and_size(example.utterance.audio)
        if size:
            rates.setdefault(file_type, []).append(example.seconds / size)
    seconds_per_byte = {file_type: float(np.median(rates[file_type])) for file_type in rates}
    # Too high a guess only makes a batch small, while too low a one could exhaust the memory.
    longest = max(example.seconds for example in loaded)

    def estimate(span: AudioSpan) -> float:
        if span.duration is not None:
            return span.duration
        file_type, size = _file_type_and_size(span)
        return size * seconds_per_byte.get(file_type, 0.0) or longest

    return np.array([estimate(utterance.audio) for utterance in utterances])


def _file_type_and_size(span: AudioSpan) -> tuple[str, int]:
    """Return the file's suffix and size. The size is 0 if unknown, or if the span is only part."""
    source = span.source
    if isinstance(source, TextSource):
        return "text", len(source.content)
    if span.offset or span.duration is not None:
        return "", 0
    if isinstance(source, ArchiveSource):
        return os.path.splitext(source.name)[1], source.size or 0
    with suppress(OSError, ValueError):
        if source.path:
            return source.path.suffix, source.path.stat().st_size
    return "", 0
