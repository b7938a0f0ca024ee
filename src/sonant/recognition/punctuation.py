"""Giving a model its `Punctuator`, and punctuating transcripts with it.

Punctuation comes after decoding, and changes only how each word is written. The words, their times
and their confidences stay as they are.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from sonant.corpus.holdout import is_pseudo_labeled
from sonant.corpus.inputs import read_sentences
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Utterance
from sonant.model.heads.base import TextHead
from sonant.model.model import Model
from sonant.recognition.transcript import Transcript
from sonant.text.orthography import sample_lines
from sonant.text.punctuation.labels import LabelReader
from sonant.text.punctuation.restorer import Punctuator
from sonant.text.punctuation.scoring import CAPITALS, RestorationScores
from sonant.text.punctuation.training import MAX_WORDS, train_punctuator
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.files import StrPath

_MAX_SCORED_UTTERANCES = 1000
_MIN_REPORTED = 5  # A mark that the validation data has fewer of gets no score of its own.
_WORDS_PER_TRANSCRIPT = 10  # Roughly. It decides how thinly a large corpus is sampled.


class TranscriptPunctuator:
    """Adds capitals and punctuation to the transcripts of one head of a model."""

    def __init__(self, model: Model, head: TextHead) -> None:
        """Raise `SonantError` if the model cannot punctuate what this head writes."""
        if (
            not _writes_words(head)
            or head.spelling.transcript != model.text_head().spelling.transcript
        ):
            raise SonantError(
                f"The head '{head.name}' does not write the words of the main transcript, so they "
                "cannot be punctuated. Do not ask for punctuation, or name another head."
            )
        if not model.punctuator and model.settings.text.punctuation == "drop":
            raise SonantError(
                "This model has not learned capitals or punctuation, so it cannot add them. Teach "
                "it from transcripts or other text that has them: "
                "sonant tune MODEL DATA [--lm-text TEXT]"
            )
        self._punctuator, self._reader = model.punctuator, LabelReader(model.settings.text)

    def __call__(self, transcript: Transcript) -> Transcript:
        """Return the transcript and its alternatives with capitals and punctuation."""
        if not self._punctuator:  # The network writes them itself.
            return transcript
        words = transcript.words
        pauses = [round(after.start - word.end, 3) for word, after in itertools.pairwise(words)]
        texts = self._punctuator.restore([word.word for word in words], self._reader, pauses)
        return replace(
            transcript,
            words=tuple(replace(word, word=text) for word, text in zip(words, texts, strict=True)),
            alternatives=tuple(map(self, transcript.alternatives)),
        )


def _writes_words(head: TextHead) -> bool:
    return head.settings.units.uses_text_policy and not head.units.scored_as


def _transcripts(head: TextHead, utterances: Iterable[Utterance]) -> list[str]:
    """Return the transcripts that people wrote. A model's own would only repeat its mistakes."""
    written = (utt for utt in utterances if not is_pseudo_labeled(utt))
    return list(filter(None, (utt.transcript(head.spelling.transcript) for utt in written)))


def learn_punctuator(
    model: Model,
    corpora: Sequence[Iterable[Utterance]],
    texts: Mapping[StrPath, Reading],
    held_out: Iterable[Utterance],
) -> Punctuator | None:
    """Learn capitals and punctuation for a model, from training corpora and other `texts`.

    Return `None` if there is nothing to learn. Nothing is learned from the `held_out` transcripts,
    even if one of the `texts` repeats them.
    """
    head, policy = model.text_head(), model.settings.text
    if not _writes_words(head) or policy.case == policy.punctuation == "keep":
        return None
    max_lines = MAX_WORDS // _WORDS_PER_TRANSCRIPT
    transcripts = [sample_lines(_transcripts(head, corpus), max_lines) for corpus in corpora]
    others = [read_sentences([source], "train", reading) for source, reading in texts.items()]
    return train_punctuator(transcripts, LabelReader(policy), others, _transcripts(head, held_out))


def retune_punctuator(
    model: Model,
    training: Iterable[Utterance],
    texts: Mapping[StrPath, Reading],
    validation: Sequence[Utterance],
) -> bool:
    """Give the model a new punctuator if it has none or there are `texts`, as for its LM.

    Return whether it got one. Text that teaches nothing leaves it as it is.
    """
    if model.punctuator and not texts:
        return False
    if new := learn_punctuator(model, [training], texts, validation):
        model.punctuator = new
        log.info("%s", describe_punctuator(model, validation))
    elif not model.punctuator and model.settings.text.punctuation == "drop":
        log.info("Capitals and punctuation: no training transcripts or --lm-text teach any.")
    return bool(new)


def describe_punctuator(model: Model, held_out: Iterable[Utterance]) -> str:
    """Say what a model's punctuator writes, and how well it does on the `held_out` transcripts."""
    assert model.punctuator
    references = sample_lines(_transcripts(model.text_head(), held_out), _MAX_SCORED_UTTERANCES)
    scores = RestorationScores.of(model.punctuator, LabelReader(model.settings.text), references)
    text = f"With --punctuate, it writes {model.punctuator}"
    figures = ", ".join(_format_scores(scores))
    return f"{text} (F1 on the validation transcripts: {figures})" if figures else text


def _format_scores(scores: RestorationScores) -> Iterator[str]:
    for label, count in scores.expected.most_common():
        if count >= _MIN_REPORTED:
            yield f"{scores.f1(label):.0f}% for " + (label if label == CAPITALS else f'"{label}"')
