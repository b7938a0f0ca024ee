"""What a model was trained on and what it scored. Every model file holds one such record."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch

from sonant.corpus.hashing import AudioHashes
from sonant.intervals import format_interval
from sonant.settings import Document, Settings
from sonant.text.scoring import Scores

_HASHES = ("trained", "inherited", "validated", "known_sentences")


class RecordedScore(Settings):
    """Rates are in percent."""

    data: str
    """What was scored, such as "new sentences from 3 new speakers"."""
    utterances: int
    wer: float
    wer_interval: tuple[float, float]
    cer: float | None
    """`None` if the "words" are phones."""
    cer_interval: tuple[float, float] | None

    @classmethod
    def of(cls, data: str, scores: Scores, is_phones: bool = False) -> Self:
        return cls(
            data=data,
            utterances=len(scores.comparisons),
            wer=scores.wer,
            wer_interval=scores.wer_interval(),
            cer=None if is_phones else scores.cer,
            cer_interval=None if is_phones else scores.cer_interval(),
        )

    def __str__(self) -> str:
        rates = f"{self.wer:.1f}% (95% interval {format_interval(self.wer_interval)})"
        if self.cer is None or self.cer_interval is None:
            rates = f"PER {rates}"
        else:
            rates = f"WER {rates}, CER {self.cer:.1f}% ({format_interval(self.cer_interval)})"
        return (
            f"{rates} on {self.utterances:,} utterance{'s' * (self.utterances != 1)}: {self.data}"
        )


@dataclass(frozen=True)
class TrainingRecord:
    """Hashes of audio only. A hash of a transcript would let anyone confirm a guess at it."""

    trained: AudioHashes = field(default_factory=AudioHashes)
    """The transcribed audio that its run, or a later adaptation, learned from."""
    inherited: AudioHashes = field(default_factory=AudioHashes)
    """The same for the models that its run started from."""
    validated: AudioHashes = field(default_factory=AudioHashes)
    """What selected it, or tuned its search."""
    known_sentences: AudioHashes = field(default_factory=AudioHashes)
    """Held-out readings of sentences that it was trained on."""
    scores: tuple[RecordedScore, ...] = ()

    @property
    def learned(self) -> AudioHashes:
        """All that has gone into its weights."""
        return self.trained | self.inherited

    def having_learned(self, more: AudioHashes) -> Self:
        """The old scores are those of other weights, and so are dropped."""
        validated = self.validated.without(more)
        return replace(self, trained=self.trained | more, validated=validated, scores=())

    def dump(self) -> tuple[Document, dict[str, torch.Tensor]]:
        header = {"scores": [score.dump() for score in self.scores]}
        return header, {name: torch.from_numpy(getattr(self, name).rows) for name in _HASHES}

    @classmethod
    def parse(cls, header: Document, tensors: Mapping[str, torch.Tensor]) -> Self:
        rows = {name: tensors[name].numpy().astype(np.int64).reshape(-1, 4) for name in _HASHES}
        scores = tuple(RecordedScore.parse(score) for score in header["scores"])
        return cls(scores=scores, **{name: AudioHashes(rows[name]) for name in _HASHES})
