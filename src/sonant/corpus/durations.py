"""The lengths of many recordings, from their headers."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sonant.audio.reading import measure_seconds
from sonant.corpus.utterance import Utterance
from sonant.parallel import map_ahead

Durations = NDArray[np.float64]
_AT_ONCE, _SAMPLED = 64, 30


def measure_each(utterances: Sequence[Utterance]) -> Durations:
    """0 for what cannot be read."""
    chunks = (utterances[at : at + _AT_ONCE] for at in range(0, len(utterances), _AT_ONCE))
    found = map_ahead(lambda chunk: [measure_seconds(one.audio) for one in chunk], chunks)
    return np.array([seconds for chunk in found for seconds in chunk])


def estimate_hours(utterances: Sequence[Utterance]) -> float:
    some = utterances[:: -(-len(utterances) // _SAMPLED)]
    return float(measure_each(some).mean()) * len(utterances) / 3600


def digest_of(utterances: Sequence[Utterance]) -> str:
    """Of all that their corpus says of them, but for paths."""
    digest = hashlib.sha256()
    for at in range(0, len(utterances), 10_000):
        lines = [
            f"{x.id} {x.text} {x.audio.offset} {x.audio.duration} {x.audio.channel} {x.labels}\0"
            for x in utterances[at : at + 10_000]
        ]
        digest.update("".join(lines).encode(errors="surrogatepass"))
    return digest.hexdigest()[:16]
