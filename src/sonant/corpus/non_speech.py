"""Training examples with no speech in them, and so with empty transcripts."""

import math
from collections.abc import Callable

import numpy as np

from sonant.audio.non_speech import synthesise_non_speech
from sonant.audio.reading import Audio
from sonant.corpus.cache import Example
from sonant.seeds import derive_rng

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.4, 3.0


class NonSpeechBank:
    """A fixed series of synthetic sounds. Each is made when it is first drawn, and then kept."""

    def __init__(self, make_example: Callable[[Audio], Example], rate: int, size: int) -> None:
        self._make_example, self._rate, self._size = make_example, rate, size
        self._examples: dict[int, Example] = {}

    def draw(self, rng: np.random.Generator) -> Example:
        if (number := int(rng.integers(self._size))) not in self._examples:
            self._examples[number] = self._make_example(self._synthesise(number))
        return self._examples[number]

    def _synthesise(self, number: int) -> Audio:
        rng = derive_rng("non-speech", number)
        seconds = math.exp(rng.uniform(math.log(_SHORTEST_SECONDS), math.log(_LONGEST_SECONDS)))
        return Audio(synthesise_non_speech(seconds, self._rate, rng), self._rate)
