"""Cutting long recordings into equal windows, for learning that needs no transcript."""

import math
from collections.abc import Sequence
from dataclasses import replace

from sonant.audio.reading import measure_seconds
from sonant.corpus.utterance import Utterance
from sonant.parallel import map_threaded


def in_windows(utterances: Sequence[Utterance], longest_seconds: float) -> list[Utterance]:
    def cut(one: Utterance) -> list[Utterance]:
        seconds = measure_seconds(span := one.audio)
        if (count := math.ceil(seconds / longest_seconds)) <= 1:
            return [one]
        size = math.floor(1000 * seconds / count) / 1000
        spans = (
            replace(span, offset=span.offset + at * size, duration=size) for at in range(count)
        )
        return [
            replace(one, id=f"{one.id}-{number}", audio=own, text=None)
            for number, own in enumerate(spans, start=1)
        ]

    return [piece for pieces in map_threaded(cut, utterances) for piece in pieces]
