"""The transcripts that a model finds hardest to believe."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from sonant.audio.io import read_signal
from sonant.audio.sources import AudioError
from sonant.corpus.batch import Batch, Example, pad_features
from sonant.corpus.utterance import Utterance
from sonant.model.heads.base import NoTargetError
from sonant.recognition.decoding import TranscriptDecoder
from sonant.recognition.recognizer import Recognizer
from sonant.utils.console import ProgressBar
from sonant.utils.errors import SonantError
from sonant.utils.parallel import with_adaptive_threads

_INFINITE_LOSS_SCORE = 99.0


@dataclass(frozen=True)
class SuspectTranscript:
    id: str
    where: str
    score: float
    """The loss for each unit of the transcript, or of what was heard if that is longer."""
    text: str
    heard: str


def rank_label_errors(
    recognizer: Recognizer, utterances: Sequence[Utterance]
) -> list[SuspectTranscript]:
    """The likeliest to be wrong come first."""
    suspects = sorted(_score_transcripts(recognizer, utterances), key=lambda one: -one.score)
    if not suspects:
        raise SonantError("--model: it can read none of the transcribed utterances. Check it.")
    return suspects


@with_adaptive_threads
@torch.inference_mode()
def _score_transcripts(
    recognizer: Recognizer, utterances: Sequence[Utterance]
) -> Iterator[SuspectTranscript]:
    model, head = recognizer.model, recognizer.head
    # An LM that has learned the transcripts would hear them whether or not they were said.
    decode, is_phones = (
        TranscriptDecoder.greedy_tokens(model, head),
        bool(head.tokenizer.token_level().scored_as),
    )
    head.prepare_targets(utterances)
    with ProgressBar("Listening") as progress:
        for done, utterance in enumerate(utterances, start=1):
            try:
                target, signal = head.target(utterance), read_signal(utterance.audio)
                features = model.frontend.extract(signal)
            except (NoTargetError, AudioError):
                continue
            example = Example(utterance, signal.seconds, len(features), features.copy)
            example.targets[head.name] = target
            batch = Batch([example], *pad_features([features]))
            taps = model(batch.inputs, batch.lengths)
            [heard] = decode(head.scorer(taps), [signal.seconds])
            written = head.tokenizer.encode(head.target_text(utterance))
            said = heard.words if is_phones else head.tokenizer.encode(heard.text)
            length = max(len(written), len(said), 1)
            score = head.loss("", taps, batch).values.item() / length
            score = round(score, 3) if math.isfinite(score) else _INFINITE_LOSS_SCORE
            yield SuspectTranscript(
                utterance.id, utterance.where, score, utterance.text or "", heard.text
            )
            progress.update(done / len(utterances))
