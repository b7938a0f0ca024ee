"""Self-training: learning from untranscribed audio, on the model's own transcripts of it.

The pseudo-labels are made once, by the beam search and the LM, when the first stage that needs them
starts. Making them anew for each batch would feed the LM's bias back into the model again and
again, which raises the error rate.
"""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar, Self

import torch
from pydantic import PrivateAttr

from sonant.corpus.batch import Batch, Example
from sonant.model.batched_inference import run_inference
from sonant.model.heads.base import Loss, TextHead
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.recognition.decoding import TranscriptDecoder
from sonant.search.base import GreedySettings, SearchSettings
from sonant.search.lexicon import SearchLexicon
from sonant.training.methods.base import Objective, eval_mode
from sonant.utils.console import log
from sonant.utils.settings import RawConfig

_EXAMPLES_AT_ONCE = 500  # Data that is streamed is read this much at a time.


class SelfTrainingObjective(Objective):
    """Self-training: the main head's loss on the transcripts that it and the LM made of the audio.

    Of data that only this loss trains on, the untranscribed audio is taken, and cut at its pauses.
    """

    kind: str = "self_training"
    needs_transcripts: ClassVar[bool] = False
    accepts_cached_layers: ClassVar[bool] = True
    _labels: dict[str, str] = PrivateAttr()

    def check(self, model: Model) -> None:
        model.text_head()

    @torch.no_grad()
    def prepare(
        self, model: Model, examples: Iterable[Example], language: SearchLexicon | None
    ) -> RawConfig:
        """Return the transcript of each example, by its utterance's id."""
        assert language, "a head transcribes"
        head, labels, remaining = model.text_head(), {}, iter(examples)
        search: SearchSettings = GreedySettings()
        if language.lm:
            search = head.settings.resolve_search(search, language)
            search = search.tuning_start(model.search_heads(head), language, "open")
        decode = TranscriptDecoder.for_head(model, head, search, language)
        with eval_mode(model):
            while some := list(itertools.islice(remaining, _EXAMPLES_AT_ONCE)):
                for batch, taps in run_inference(model, some):
                    hyps = decode(model.scorer(head, taps), [ex.seconds for ex in batch.examples])
                    for example, hyp in zip(batch.examples, hyps, strict=True):
                        labels[example.utterance.id] = hyp.text
        log.info("The model has labelled %s utterances, to learn from.", f"{len(labels):,}")
        return labels

    def with_state(self, state: RawConfig) -> Self:
        prepared = self.model_copy()
        prepared._labels = state
        return prepared

    def loss(self, model: Model, taps: Taps, batch: Batch) -> Loss:
        head = model.text_head()
        rows = zip(batch.examples, taps[head.tap].lengths.tolist(), strict=True)
        examples = [self._with_target(example, head, frames) for example, frames in rows]
        # With no seeds, a tokenizer that can sample keeps the targets that it is given.
        return head.loss("", taps, replace(batch, examples=examples, seeds=(), shared={}))

    def _with_target(self, example: Example, head: TextHead, frames: int) -> Example:
        """Augmentation can leave very fast speech a frame or two short, and then its end is cut."""
        target = head.tokenize(self._labels.get(example.utterance.id, ""))
        while head.min_frames(target) > frames:
            target = target[:-1]
        return replace(example, targets={head.name: target})
