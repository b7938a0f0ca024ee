"""The transcripts that a model finds hardest to believe."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from sonant.audio.reading import read_signal
from sonant.audio.sources import AudioError
from sonant.console import Progress
from sonant.cores.sharing import sharing_cores_between_yields
from sonant.corpus.batching import Batch, pad
from sonant.corpus.cache import Example
from sonant.corpus.utterance import Utterance
from sonant.errors import SonantError
from sonant.model.heads.base import NoTargetError
from sonant.recognition.decoding import Decoder
from sonant.recognition.recognizer import Recognizer

_TOO_LONG_FOR_ITS_AUDIO = 99.0


@dataclass(frozen=True)
class Suspect:
    id: str
    where: str
    score: float
    """The loss for each unit of the transcript, or of what was heard if that is longer."""
    text: str
    heard: str


def rank_transcripts(recognizer: Recognizer, utterances: Sequence[Utterance]) -> list[Suspect]:
    """The likeliest to be wrong come first."""
    suspects = sorted(_suspects(recognizer, utterances), key=lambda one: -one.score)
    if not suspects:
        raise SonantError("--model: it can read none of the transcribed utterances. Check it.")
    return suspects


@sharing_cores_between_yields
@torch.inference_mode()
def _suspects(recognizer: Recognizer, utterances: Sequence[Utterance]) -> Iterator[Suspect]:
    model, head = recognizer._model, recognizer._head
    # An LM that has learned the transcripts would hear them whether or not they were said.
    decode, is_phones = Decoder.literal(model, head), bool(head.units.literal().scored_as)
    head.expect(utterances)
    with Progress("Listening") as progress:
        for done, utterance in enumerate(utterances, start=1):
            try:
                target, signal = head.target(utterance), read_signal(utterance.audio)
                features = model.frontend.extract(signal)
            except (NoTargetError, AudioError):
                continue
            example = Example(utterance, signal.seconds, len(features), features.copy)
            example.targets[head.name] = target
            batch = Batch([example], *pad([features]))
            taps = model(batch.inputs, batch.lengths)
            [heard] = decode(head.scorer(taps), [signal.seconds])
            written = head.units.encode(head.text(utterance))
            said = heard.words if is_phones else head.units.encode(heard.text)
            length = max(len(written), len(said), 1)
            score = head.loss("", taps, batch).values.item() / length
            score = round(score, 3) if math.isfinite(score) else _TOO_LONG_FOR_ITS_AUDIO
            yield Suspect(utterance.id, utterance.where, score, utterance.text or "", heard.text)
            progress.show(done / len(utterances))
