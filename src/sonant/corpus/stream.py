"""An endless supply of augmented training batches."""

import itertools
from collections.abc import Callable, Generator, Mapping, Sequence

import numpy as np

from sonant.audio.augment import Augmentation, FeatureAxes
from sonant.audio.effects import Effect
from sonant.audio.features import Features
from sonant.audio.reading import Audio
from sonant.corpus.batching import Batch, BatchOrder, pad
from sonant.corpus.cache import Example
from sonant.parallel import map_ahead
from sonant.schedules import Clocks, current
from sonant.seeds import derive_rng, derive_seed

_Fetched = tuple[list[Example], list[Features]]


class Stream:
    def __init__(
        self,
        examples: Sequence[Example],
        sampler: BatchOrder,
        augmentations: Mapping[str, Augmentation],
        axes: FeatureAxes,
        seed: int,
        prefetch: int = 0,
        extract: Callable[[Audio], Features] | None = None,
    ) -> None:
        self._examples, self._augmentations = examples, augmentations
        self._axes, self._seed = axes, seed
        self._ahead, self._extract = prefetch, extract
        self._fetched: Generator[_Fetched, None, None] | None = None
        self.sampler = sampler
        self.position = 0
        """How many batches have been taken. To move it, `close` the stream first."""

    def take(self, clocks: Clocks) -> Batch:
        self._fetched = self._fetched or self._fetch_from(self.position)
        self.position += 1
        return self.batch_at(self.position - 1, clocks, next(self._fetched))

    def batch_at(self, position: int, clocks: Clocks, fetched: _Fetched | None = None) -> Batch:
        examples, features = fetched or self._fetch(position)
        number = self.sampler.pass_at(position)
        seeds = [derive_seed(self._seed, number, example.utterance.id) for example in examples]
        chosen = [(one, current(one.probability, clocks)) for one in self._augmentations.values()]
        effects = [(one, share) for one, share in chosen if isinstance(one, Effect)]
        for index, example in enumerate(examples if chosen else ()):
            rng = derive_rng(seeds[index], "augment")
            if (heard := self._through(effects, example, rng)) is not None:
                features[index] = heard
            for augmentation, probability in chosen:
                if not isinstance(augmentation, Effect) and rng.random() < probability:
                    changed = augmentation.apply(features[index], self._axes, rng)
                    if len(changed) >= example.min_frames:  # Too fast, and the text no longer fits.
                        features[index] = changed
        return Batch(examples, *pad(features), clocks, seeds)

    def _through(
        self, effects: Sequence[tuple[Effect, float]], example: Example, rng: np.random.Generator
    ) -> Features | None:
        """Its features after the effects that are drawn, if any is and its text still fits."""
        if not (drawn := [effect for effect, probability in effects if rng.random() < probability]):
            return None
        assert example.audio and self._extract, "audio is kept whenever a recipe has effects"
        audio = example.audio()
        for effect in drawn:
            audio = effect.play(audio, rng)
        features = self._extract(audio)
        return features if len(features) >= example.min_frames else None

    def close(self) -> None:
        if self._fetched:
            self._fetched.close()
        self._fetched = None

    def _fetch(self, position: int) -> _Fetched:
        examples = [self._examples[index] for index in self.sampler[position]]
        return examples, [example.features() for example in examples]

    def _fetch_from(self, position: int) -> Generator[_Fetched, None, None]:
        positions = itertools.count(position)
        if self._ahead:
            return map_ahead(self._fetch, positions, workers=1, ahead=self._ahead)
        return (self._fetch(position) for position in positions)


class Echo:
    """Gives again the last few batches of another stream. They are made afresh, so that it does
    not matter if the run was resumed in between."""

    def __init__(self, leader: Stream, count: int) -> None:
        self._leader, self._offsets = leader, itertools.cycle(range(-count, 0))
        self.sampler, self.position = leader.sampler, 0

    def take(self, clocks: Clocks) -> Batch:
        batch = self._leader.batch_at(self._leader.position + next(self._offsets), clocks)
        self.position = self._leader.position
        return batch

    def close(self) -> None:
        pass
