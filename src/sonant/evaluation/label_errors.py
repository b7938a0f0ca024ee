"""Finding label errors: ranking a corpus's transcripts by how unlikely a model finds them."""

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
"""Stands in for an infinite loss, as when a transcript is too long for its audio."""


@dataclass(frozen=True)
class SuspectTranscript:
    """A transcript that may be wrong, as `sonant data check --model` lists it."""

    id: str
    where: str
    score: float
    """The loss per token of the transcript, or of the hypothesis if that is longer."""
    text: str
    heard: str
    """The model's greedy hypothesis."""


def rank_label_errors(
    recognizer: Recognizer, utterances: Sequence[Utterance]
) -> list[SuspectTranscript]:
    """Score every transcript, and return them with the likeliest to be wrong first."""
    suspects = list(_score_transcripts(recognizer, utterances))
    if not suspects:
        raise SonantError("--model: it can read none of the transcribed utterances. Check it.")
    return sorted(suspects, key=lambda suspect: -suspect.score)


@with_adaptive_threads
@torch.inference_mode()
def _score_transcripts(
    recognizer: Recognizer, utterances: Sequence[Utterance]
) -> Iterator[SuspectTranscript]:
    model, head = recognizer.model, recognizer.head
    # An LM that has learned the transcripts would reproduce them whether or not they were said.
    decode = TranscriptDecoder.greedy_tokens(model, head)
    words_are_tokens = bool(head.units.token_level().scored_as)  # As they are for phones.
    head.prepare_targets(utterances)
    with ProgressBar("Transcribing") as progress:
        for count, utt in enumerate(utterances, start=1):
            try:
                target = head.target(utt)
                signal = read_signal(utt.audio)
                features = model.frontend.extract(signal)
            except (NoTargetError, AudioError):
                continue
            example = Example(utt, signal.seconds, len(features), features.copy)
            example.targets[head.name] = target
            batch = Batch([example], *pad_features([features]))
            taps = model(batch.inputs, batch.lengths)
            [hyp] = decode(head.scorer(taps), [signal.seconds])
            ref_tokens = head.units.encode(head.target_text(utt))
            hyp_tokens = hyp.words if words_are_tokens else head.units.encode(hyp.text)
            num_tokens = max(len(ref_tokens), len(hyp_tokens), 1)
            loss = head.loss("", taps, batch).values.item() / num_tokens
            score = round(loss, 3) if math.isfinite(loss) else _INFINITE_LOSS_SCORE
            yield SuspectTranscript(utt.id, utt.where, score, utt.text or "", hyp.text)
            progress.update(count / len(utterances))
