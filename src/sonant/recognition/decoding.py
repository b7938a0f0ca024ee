"""From a batch's taps to timed words."""

from collections.abc import Sequence

from sonant.model.heads.base import TextHead
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.recognition.transcript import Transcript, Word
from sonant.search.base import Search


def decode(
    model: Model, head: TextHead, search: Search, taps: Taps, durations: Sequence[float]
) -> list[Transcript]:
    step = model.frame_seconds(head)
    transcripts = []
    for tokens, duration in zip(search.run(head.scorer(taps)), durations, strict=True):
        words = []
        for word, positions in head.units.words([token.id for token in tokens]):
            own = tokens[positions.start : positions.stop]
            end = min(round(own[-1].end * step, 3), duration)
            start = min(round(own[0].start * step, 3), end)
            confidence = round(min(token.probability for token in own), 4)
            words.append(Word(word, start, end, confidence))
        transcripts.append(Transcript(tuple(words), duration))
    return transcripts
