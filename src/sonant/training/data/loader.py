"""The data loader: an endless supply of augmented, padded training batches.

`BatchLoader` prefetches the examples that a sampler chooses, augments them, and adds synthetic
non-speech. `GpuBatchLoader` gives the same batches with the arithmetic done on the device.
"""

import itertools
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from sonant.audio.augment import Augmentation, FeatureAxes, GridAugmentation, Rng, SamplingGrid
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

_NON_SPEECH_SECONDS = 0.4, 3.0  # The shortest and the longest synthetic sound.
_SEED_MODULUS = 1 << 20  # A seed modulo this is a uniform draw, without starting a generator.
_ALL_ROWS = slice(None)

_AugmentProbs = Sequence[tuple[Augmentation, float]]
"""Each augmentation, with its probability at the current update."""


class ExampleSource(Protocol):
    """Examples by index. One that is read lazily may turn out to be unusable, and so a problem."""

    def __getitem__(self, index: int, /) -> Example | Problem: ...


class NonSpeechBank:
    """A fixed set of synthetic sounds with empty transcripts, each made when it is first drawn."""

    def __init__(
        self, make_example: Callable[[Audio], Example], sample_rate: int, size: int
    ) -> None:
        self._make_example, self._sample_rate, self._size = make_example, sample_rate, size
        self._examples: dict[int, Example] = {}

    def draw(self, rng: Rng) -> Example:
        """Return one of the sounds at random."""
        index = int(rng.integers(self._size))
        if index not in self._examples:
            self._examples[index] = self._make_example(self._synthesize(index))
        return self._examples[index]

    def _synthesize(self, index: int) -> Audio:
        rng = derive_rng("non-speech", index)
        shortest, longest = _NON_SPEECH_SECONDS
        seconds = math.exp(rng.uniform(math.log(shortest), math.log(longest)))
        return Audio(synthesize_non_speech(seconds, self._sample_rate, rng), self._sample_rate)


class _FetchedBatch(NamedTuple):
    """A batch that has been read, but not yet augmented."""

    examples: list[Example]
    problems: list[Problem]
    inputs: Any
    """What `_load_inputs` returned."""


class BatchLoader:
    """Loads, augments and pads the batches that a sampler chooses.

    `loaders` threads each read `prefetch` batches ahead. `extract` computes features again after a
    sound effect. `rows` selects this worker's part of every batch. Without a `non_speech` bank, the
    augmentation of that kind adds nothing.
    """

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
        self._examples, self.sampler, self._rows = examples, sampler, rows
        self._augmentations, self._axes, self._seed = augmentations, axes, seed
        self._extract, self._non_speech = extract, non_speech
        self._prefetch, self._num_threads = prefetch, loaders
        self._prefetcher: Generator[_FetchedBatch, None, None] | None = None
        self.position = 0
        """The number of batches taken so far. Call `close` before changing it."""

    def next_batch(self, clocks: Clocks) -> Batch:
        """Return the batch at `position`, and advance to the next."""
        self._prefetcher = self._prefetcher or self._fetch_from(self.position)
        self.position += 1
        return self.batch_at(self.position - 1, clocks, next(self._prefetcher))

    def batch_at(self, position: int, clocks: Clocks, loaded: _FetchedBatch | None = None) -> Batch:
        """Return the augmented batch at any position, without advancing.

        Each example's augmentation is seeded by its id and the pass over the data, so it does not
        depend on the rest of the batch.
        """
        examples, problems, inputs = loaded or self._fetch(position)
        if not examples:
            return Batch([], torch.empty(0, 0, 0), torch.empty(0), clocks, problems=problems)
        pass_index = self.sampler.pass_index(position)
        seeds = [derive_seed(self._seed, pass_index, example.utterance.id) for example in examples]
        probs, non_speech_prob = [], 0.0
        for augmentation in self._augmentations.values():
            if isinstance(augmentation, NonSpeech):
                non_speech_prob += augmentation.probability_at(clocks)
            else:
                probs.append((augmentation, value_at(augmentation.probability, clocks)))
        rngs = [derive_rng(seed, "augment") for seed in seeds] if probs else []
        padded, lengths = self._collate(examples, inputs, probs, rngs)
        batch = Batch(examples, padded, lengths, clocks, seeds, problems)
        return self._add_non_speech(batch, non_speech_prob, probs)

    def close(self) -> None:
        """Stop prefetching. The next call of `next_batch` starts it again."""
        if self._prefetcher:
            self._prefetcher.close()
        self._prefetcher = None

    def _fetch_from(self, start: int) -> Generator[_FetchedBatch, None, None]:
        positions = itertools.count(start)
        if self._prefetch:
            ahead = self._prefetch * self._num_threads
            return prefetch_map(self._fetch, positions, workers=self._num_threads, ahead=ahead)
        return (self._fetch(position) for position in positions)

    def _fetch(self, position: int) -> _FetchedBatch:
        try:
            results = [self._examples[index] for index in self.sampler[position][self._rows]]
            examples = [result for result in results if isinstance(result, Example)]
            problems = [result for result in results if isinstance(result, Problem)]
            inputs = self._load_inputs(examples) if examples else None
        except SonantError:
            raise
        except Exception as error:
            raise TrainingError(
                f"The data loader died on batch {position + 1:,} ({type(error).__name__}: "
                f"{error}). Check the disk and the free memory, then use sonant resume."
            ) from error
        return _FetchedBatch(examples, problems, inputs)

    def _load_inputs(self, examples: Sequence[Example]) -> Any:
        """Do the work that no schedule affects, and that can therefore be done ahead."""
        return [example.features() for example in examples]

    def _collate(
        self, examples: Sequence[Example], inputs: Any, probs: _AugmentProbs, rngs: Sequence[Rng]
    ) -> tuple[Tensor, Tensor]:
        """Augment and pad what `_load_inputs` gave. Return inputs (B, T, F) and lengths (B,)."""
        for row, (example, rng) in enumerate(zip(examples, rngs, strict=False)):
            features = self._apply_effects(inputs[row], example, probs, rng)
            inputs[row] = self._augment(features, example.min_frames, probs, rng)
        return pad_features(inputs)

    def _apply_effects(
        self, features: Features, example: Example, probs: _AugmentProbs, rng: Rng
    ) -> Features:
        """Draw sound effects, apply them to the waveform, and extract the features again.

        `features` are returned unchanged if no effect is drawn, or the targets would no longer fit.
        """
        effects = [aug for aug, prob in probs if isinstance(aug, Effect) and rng.random() < prob]
        if not effects:
            return features
        assert example.audio and self._extract, "audio is kept whenever a recipe has effects"
        audio = example.audio()
        for effect in effects:
            audio = effect.process_audio(audio, rng)
        augmented = self._extract(audio)
        return augmented if len(augmented) >= example.min_frames else features

    def _augment(
        self, features: Features, min_frames: int, probs: _AugmentProbs, rng: Rng
    ) -> Features:
        """Apply the augmentations that work on features, such as SpecAugment."""
        for augmentation, probability in probs:
            if not isinstance(augmentation, Effect) and rng.random() < probability:
                augmented = augmentation.apply(features, self._axes, rng)
                if len(augmented) >= min_frames:  # A speed-up can leave too few for the targets.
                    features = augmented
        return features

    def _add_non_speech(self, batch: Batch, probability: float, probs: _AugmentProbs) -> Batch:
        """With this probability, add a non-speech row for each utterance, no longer than it is.

        The draw uses the utterance's seed, so it does not matter how workers divide the batch.
        """
        if not self._non_speech:
            return batch
        examples, seeds, new_rows = list(batch.examples), list(batch.seeds), []
        rows = zip(batch.examples, batch.seeds, batch.lengths.tolist(), strict=True)
        for speech, seed, length in rows:
            if derive_seed(seed, "has non-speech") % _SEED_MODULUS >= probability * _SEED_MODULUS:
                continue
            rng = derive_rng(seed, "non-speech")
            sound = self._non_speech.draw(rng)
            original = sound.features()
            features = self._augment(original, 1, probs, rng)
            start = rng.integers(max(len(features) - length, 0) + 1)
            new_rows.append(features[start : start + length])
            seconds = min(sound.seconds * len(new_rows[-1]) / len(original), speech.seconds)
            examples.append(replace(sound, seconds=seconds))
            seeds.append(seed)
        if not new_rows:
            return batch
        new_inputs, new_lengths = pad_features(new_rows, min_frames=batch.inputs.size(1))
        inputs = torch.cat([batch.inputs, to_device(new_inputs, batch.inputs.device)])
        lengths = torch.cat([batch.lengths, new_lengths])
        return replace(batch, examples=examples, inputs=inputs, lengths=lengths, seeds=seeds)


class ReplayLoader:
    """Repeats the last `count` batches of another loader, for a task that has `batch_of`.

    The batches are built again and not stored, so the run can be resumed between the two tasks.
    """

    def __init__(self, source: BatchLoader, count: int) -> None:
        self._source, self.sampler = source, source.sampler
        self._offsets = itertools.cycle(range(-count, 0))
        self.position = 0

    def next_batch(self, clocks: Clocks) -> Batch:
        """Return the next of the source's most recent batches."""
        self.position = self._source.position
        return self._source.batch_at(self.position + next(self._offsets), clocks)

    def close(self) -> None:
        """Do nothing, since the source's own task closes it."""


class GpuBatchLoader(BatchLoader):
    """Gives the same batches as `BatchLoader`, but its threads only read, pad and pin them.

    The device does the augmentations, which must all be `GridAugmentation`s. If `mel` is given, the
    examples hold audio, and the device extracts their features too.
    """

    def __init__(self, device: torch.device, mel: LogMel | None, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._device, self._mel = device, mel

    def _load_inputs(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        rows = [
            example.audio().samples[:, None] if self._mel and example.audio else example.features()
            for example in examples
        ]
        inputs, lengths = pad_features(rows)
        return pin_for_device(inputs, self._device), lengths

    def _collate(
        self, examples: Sequence[Example], inputs: Any, probs: _AugmentProbs, rngs: Sequence[Rng]
    ) -> tuple[Tensor, Tensor]:
        padded, lengths = to_device(inputs[0], self._device), inputs[1]
        if self._mel:
            lengths = lengths // self._mel.hop_samples + 1
            is_real = beside(torch.arange(int(lengths.max())) < lengths[:, None], padded)
            padded = self._mel.extract_batch(padded[..., 0], is_real[..., None])
        for augmentation, probability in probs:
            assert isinstance(augmentation, GridAugmentation)
            grids = []
            for example, length, rng in zip(examples, lengths.tolist(), rngs, strict=True):
                grid = SamplingGrid(np.arange(float(length)), np.arange(float(padded.size(2))))
                if rng.random() < probability:
                    drawn = augmentation.draw_grid((length, padded.size(2)), self._axes, rng)
                    grid = drawn if len(drawn.frames) >= example.min_frames else grid
                grids.append(grid)
            padded, lengths = _interpolate_batch(padded, grids)
        return padded, lengths


def _interpolate_batch(inputs: Tensor, grids: Sequence[SamplingGrid]) -> tuple[Tensor, Tensor]:
    """Resample each row of `inputs` (B, T, F) bilinearly at its grid's frames and bins.

    Negative coordinates give zeros. Return the new inputs (B, T', F) and their lengths (B,).
    """
    lengths = torch.tensor([len(grid.frames) for grid in grids])
    frames = np.full((len(grids), int(lengths.max())), -1.0)
    for row, grid in zip(frames, grids, strict=True):
        row[: len(grid.frames)] = grid.frames
    bins = np.stack([grid.bins for grid in grids])
    for axis, coordinates in ((1, frames[:, :, None]), (2, bins[:, None, :])):
        floor = coordinates.clip(min=0).astype(np.int64)
        ceil = (floor + 1).clip(max=inputs.size(axis) - 1)
        lower = inputs.take_along_dim(beside(torch.from_numpy(floor), inputs), axis)
        upper = inputs.take_along_dim(beside(torch.from_numpy(ceil), inputs), axis)
        weight = beside(torch.from_numpy((coordinates - floor).astype(np.float32)), inputs)
        inputs = lower.lerp(upper, weight).where(weight >= 0, 0)
    return inputs, lengths
