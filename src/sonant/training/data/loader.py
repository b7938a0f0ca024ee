"""Training examples with no speech in them, and so with empty transcripts.

An endless supply of augmented training batches.

A stream for a GPU: loaders only read, pad and pin, and the device does the arithmetic.
"""

import itertools
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from sonant.audio.augment import Augmentation, FeatureAxes, GridAugmentation, SamplingGrid
from sonant.audio.effects import Effect
from sonant.audio.features import Features, LogMel
from sonant.audio.io import Audio
from sonant.audio.non_speech import NonSpeech, synthesize_non_speech
from sonant.corpus.batch import Batch, Example, pad_features
from sonant.corpus.utterance import Problem
from sonant.training.data.sampler import BatchSampler
from sonant.utils.devices import beside, pin_for_device, to_device
from sonant.utils.errors import SonantError, TrainingError
from sonant.utils.parallel import prefetch_map
from sonant.utils.schedules import Clocks, value_at
from sonant.utils.seeds import derive_rng, derive_seed

_MIN_NON_SPEECH_SECONDS, _MAX_NON_SPEECH_SECONDS = 0.4, 3.0


class NonSpeechBank:
    """A fixed series of synthetic sounds. Each is made when it is first drawn, and then kept."""

    def __init__(self, make_example: Callable[[Audio], Example], rate: int, size: int) -> None:
        self._make_example, self._sample_rate, self._size = make_example, rate, size
        self._examples: dict[int, Example] = {}

    def draw(self, rng: np.random.Generator) -> Example:
        if (number := int(rng.integers(self._size))) not in self._examples:
            self._examples[number] = self._make_example(self._synthesize(number))
        return self._examples[number]

    def _synthesize(self, number: int) -> Audio:
        rng = derive_rng("non-speech", number)
        seconds = math.exp(
            rng.uniform(math.log(_MIN_NON_SPEECH_SECONDS), math.log(_MAX_NON_SPEECH_SECONDS))
        )
        return Audio(synthesize_non_speech(seconds, self._sample_rate, rng), self._sample_rate)


_AugmentProbs = Sequence[tuple[Augmentation, float]]
_ALL_ROWS = slice(None)
_SEED_MODULUS = (
    1 << 20
)  # A seed modulo this is an even draw, and quicker than starting a generator.


class ExampleSource(Protocol):
    """They may be read only when they are asked for, and so turn out to be unusable."""

    def __getitem__(self, index: int, /) -> Example | Problem: ...


class _FetchedBatch(NamedTuple):
    examples: list[Example]
    problems: list[Problem]
    inputs: Any


class BatchLoader:
    def __init__(
        self,
        examples: ExampleSource,
        sampler: BatchSampler,
        augmentations: Mapping[str, Augmentation],
        axes: FeatureAxes,
        seed: int,
        prefetch: int = 0,
        extract: Callable[[Audio], Features] | None = None,
        loaders: int = 1,
        rows: slice = _ALL_ROWS,
        non_speech: NonSpeechBank | None = None,
    ) -> None:
        """`rows` are those of each batch that this worker takes. Without a bank of `non_speech`,
        the augmentation of that kind adds nothing."""
        self._non_speech = non_speech
        self._examples, self._augmentations = examples, augmentations
        self._axes, self._seed, self._rows = axes, seed, rows
        self._prefetch, self._num_threads, self._extract = prefetch, loaders, extract
        self._prefetcher: Generator[_FetchedBatch, None, None] | None = None
        self.sampler = sampler
        self.position = 0
        """How many batches have been taken. To move it, `close` the stream first."""

    def next_batch(self, clocks: Clocks) -> Batch:
        self._prefetcher = self._prefetcher or self._fetch_from(self.position)
        self.position += 1
        return self.batch_at(self.position - 1, clocks, next(self._prefetcher))

    def batch_at(
        self, position: int, clocks: Clocks, fetched: _FetchedBatch | None = None
    ) -> Batch:
        examples, problems, inputs = fetched or self._fetch(position)
        if not examples:
            return Batch([], torch.empty(0, 0, 0), torch.empty(0), clocks, problems=problems)
        number = self.sampler.pass_index(position)
        seeds = [derive_seed(self._seed, number, example.utterance.id) for example in examples]
        chances = [(one, value_at(one.probability, clocks)) for one in self._augmentations.values()]
        share = sum(one.probability_at(clocks) for one, _ in chances if isinstance(one, NonSpeech))
        chances = [(one, chance) for one, chance in chances if not isinstance(one, NonSpeech)]
        rngs = [derive_rng(seed, "augment") for seed in seeds if chances]
        padded, lengths = self._collate(examples, inputs, chances, rngs)
        batch = Batch(examples, padded, lengths, clocks, seeds, problems)
        return self._add_non_speech(batch, share, chances)

    def _add_non_speech(self, batch: Batch, share: float, chances: _AugmentProbs) -> Batch:
        """This share of the utterances each bring a sound along, which is no longer than they are.
        It follows from the utterance's seed, so it does not matter how workers share the batch."""
        if not self._non_speech:
            return batch
        examples, seeds, rows = list(batch.examples), list(batch.seeds), []
        for companion, seed, length in zip(
            batch.examples, batch.seeds, batch.lengths.tolist(), strict=True
        ):
            if derive_seed(seed, "has non-speech") % _SEED_MODULUS >= share * _SEED_MODULUS:
                continue
            sound = self._non_speech.draw(rng := derive_rng(seed, "non-speech"))
            features = self._augment(whole := sound.features(), 1, chances, rng)
            start = rng.integers(max(len(features) - length, 0) + 1)
            rows.append(features[start : start + length])
            seconds = min(sound.seconds * len(rows[-1]) / len(whole), companion.seconds)
            examples.append(replace(sound, seconds=seconds))
            seeds.append(seed)
        if not rows:
            return batch
        added, lengths = pad_features(rows, min_frames=batch.inputs.size(1))
        inputs = torch.cat([batch.inputs, to_device(added, batch.inputs.device)])
        lengths = torch.cat([batch.lengths, lengths])
        return replace(batch, examples=examples, inputs=inputs, lengths=lengths, seeds=seeds)

    def _load_inputs(self, examples: Sequence[Example]) -> Any:
        """The work that needs no clock, and so can be done ahead."""
        return [example.features() for example in examples]

    def _collate(
        self,
        examples: Sequence[Example],
        gathered: Any,
        chances: _AugmentProbs,
        rngs: Sequence[np.random.Generator],
    ) -> tuple[Tensor, Tensor]:
        features: list[Features] = gathered
        effects = [(one, share) for one, share in chances if isinstance(one, Effect)]
        for index, (example, rng) in enumerate(zip(examples, rngs, strict=False)):
            if (heard := self._apply_effects(effects, example, rng)) is not None:
                features[index] = heard
            features[index] = self._augment(features[index], example.min_frames, chances, rng)
        return pad_features(features)

    def _augment(
        self, features: Features, min_frames: int, chances: _AugmentProbs, rng: np.random.Generator
    ) -> Features:
        for augmentation, probability in chances:
            if not isinstance(augmentation, Effect) and rng.random() < probability:
                changed = augmentation.apply(features, self._axes, rng)
                if len(changed) >= min_frames:  # Too fast, and the text no longer fits.
                    features = changed
        return features

    def _apply_effects(
        self, effects: Sequence[tuple[Effect, float]], example: Example, rng: np.random.Generator
    ) -> Features | None:
        """Its features after the effects that are drawn, if any is and its text still fits."""
        if not (drawn := [effect for effect, probability in effects if rng.random() < probability]):
            return None
        assert example.audio and self._extract, "audio is kept whenever a recipe has effects"
        audio = example.audio()
        for effect in drawn:
            audio = effect.process_audio(audio, rng)
        features = self._extract(audio)
        return features if len(features) >= example.min_frames else None

    def close(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()
        self._prefetcher = None

    def _fetch(self, position: int) -> _FetchedBatch:
        try:
            found = [self._examples[index] for index in self.sampler[position][self._rows]]
            examples = [one for one in found if isinstance(one, Example)]
            problems = [one for one in found if isinstance(one, Problem)]
            return _FetchedBatch(
                examples, problems, self._load_inputs(examples) if examples else None
            )
        except SonantError:
            raise
        except Exception as error:
            raise TrainingError(
                f"The loader died on batch {position + 1:,} ({type(error).__name__}: {error}). "
                "Check the disk and the free memory, then use sonant resume."
            ) from error

    def _fetch_from(self, position: int) -> Generator[_FetchedBatch, None, None]:
        positions = itertools.count(position)
        if self._prefetch:
            ahead = self._prefetch * self._num_threads
            return prefetch_map(self._fetch, positions, workers=self._num_threads, ahead=ahead)
        return (self._fetch(position) for position in positions)


class ReplayLoader:
    """Gives again the last few batches of another stream. They are made afresh, so that it does
    not matter if the run was resumed in between."""

    def __init__(self, leader: BatchLoader, count: int) -> None:
        self._source, self._offsets = leader, itertools.cycle(range(-count, 0))
        self.sampler, self.position = leader.sampler, 0

    def next_batch(self, clocks: Clocks) -> Batch:
        batch = self._source.batch_at(self._source.position + next(self._offsets), clocks)
        self.position = self._source.position
        return batch

    def close(self) -> None:
        pass


class GpuBatchLoader(BatchLoader):
    """It gives the batches that a `Stream` would. Every augmentation must be a `Rereading`."""

    def __init__(self, device: torch.device, mel: LogMel | None, *given: Any, **more: Any) -> None:
        """With `mel`, the examples have audio, and their features are yet to be made."""
        super().__init__(*given, **more)
        self._device, self._mel = device, mel

    def _load_inputs(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        rows = [
            one.audio().samples[:, None] if self._mel and one.audio else one.features()
            for one in examples
        ]
        inputs, lengths = pad_features(rows)
        return pin_for_device(inputs, self._device), lengths

    def _collate(
        self,
        examples: Sequence[Example],
        gathered: tuple[Tensor, Tensor],
        chances: _AugmentProbs,
        rngs: Sequence[np.random.Generator],
    ) -> tuple[Tensor, Tensor]:
        inputs, lengths = to_device(gathered[0], self._device), gathered[1]
        if self._mel:
            lengths = lengths // self._mel.hop_samples + 1
            is_real = beside(torch.arange(int(lengths.max())) < lengths[:, None], inputs)
            inputs = self._mel.extract_batch(inputs[..., 0], is_real[..., None])
        for augmentation, probability in chances:
            assert isinstance(augmentation, GridAugmentation)
            places = []
            for example, length, rng in zip(examples, lengths.tolist(), rngs, strict=True):
                own = SamplingGrid(np.arange(float(length)), np.arange(float(inputs.size(2))))
                if rng.random() < probability:
                    drawn = augmentation.draw_grid((length, inputs.size(2)), self._axes, rng)
                    own = drawn if len(drawn.frames) >= example.min_frames else own
                places.append(own)
            inputs, lengths = interpolate_batch(inputs, places)
        return inputs, lengths


def interpolate_batch(
    inputs: Tensor, places: Sequence[SamplingGrid]
) -> tuple[Tensor, Tensor]:  # (B, T, F), (B,)
    lengths = torch.tensor([len(one.frames) for one in places])
    rows = np.full((len(places), int(lengths.max())), -1.0)
    for row, own in zip(rows, places, strict=True):
        row[: len(own.frames)] = own.frames
    columns = np.stack([one.bins for one in places])
    for axis, wanted in ((1, rows[:, :, None]), (2, columns[:, None, :])):
        below = wanted.clip(min=0).astype(np.int64)
        above, share = (below + 1).clip(max=inputs.size(axis) - 1), (wanted - below).astype("f4")
        lower, upper, weight = (beside(torch.from_numpy(x), inputs) for x in (below, above, share))
        between = inputs.take_along_dim(lower, axis).lerp(
            inputs.take_along_dim(upper, axis), weight
        )
        inputs = between.where(weight >= 0, 0)
    return inputs, lengths
