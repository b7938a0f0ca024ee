"""The frame by which each token has been said, for teaching a monotonic decoder to be prompt."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, model_validator
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sonant.corpus.batching import Batch
from sonant.corpus.cache import Example
from sonant.corpus.utterance import Timed, Utterance
from sonant.devices import beside
from sonant.errors import suggest
from sonant.model.heads.base import Head, NoTargetError, TextHead
from sonant.model.heads.ctc import CtcHead
from sonant.model.taps import Taps
from sonant.search.aligning import align_tokens
from sonant.search.emissions import Emissions
from sonant.search.sequences import Ids
from sonant.settings import SettingError, Settings


class BoundarySettings(Settings):
    """Where monotonic attention ought to stop for each token."""

    head: str | None = None
    """A CTC head, whose forced alignment gives them afresh for each batch,"""
    segmentation: str | None = None
    """or the name of the corpus's timings of words."""
    max_delay_seconds: NonNegativeFloat | None = None
    """In training, the attention cannot stop any later than this after a boundary."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if bool(self.head) == bool(self.segmentation):
            raise ValueError("they come from a CTC head or from a segmentation. Name one of those.")
        return self


class Boundaries:
    def __init__(
        self, settings: BoundarySettings, own: TextHead, heads: Mapping[str, Head]
    ) -> None:
        self._own, self._segmentation, self._ctc = own, settings.segmentation, None
        if settings.head:
            ctc = {name: one for name, one in heads.items() if isinstance(one, CtcHead)}
            able = {name: one for name, one in ctc.items() if one.writes() == own.writes()}
            if not (found := able.get(settings.head)):
                reason = "it must be a CTC head with the same units and frames. "
                place = "model", "heads", own.name, "boundaries", "head"
                raise SettingError(place, reason + suggest(settings.head, able))
            self._ctc = found

    def check(self, utterance: Utterance) -> None:
        if not self._segmentation:
            return
        timed = "".join(word.label for word in self._words(utterance))
        if not timed or timed.replace(" ", "") != self._own.text(utterance).replace(" ", ""):
            raise NoTargetError(
                f"its timings ('{self._segmentation}') are missing, or are not of its words. "
                "Make them with sonant align --format ctm, and name that in the data's timings."
            )

    @torch.no_grad()
    def __call__(self, taps: Taps, batch: Batch, sequences: Sequence[Ids]) -> Tensor:  # (B, U + 1)
        """That of the end is the last frame."""
        lengths = taps[self._own.tap].lengths
        if self._ctc:
            rows = list(map(_by_ctc, self._ctc.scorer(taps).emissions, sequences))
        else:
            rows = list(map(self._by_words, batch.examples, sequences, lengths.tolist()))
        padded = pad_sequence([torch.tensor([*row, np.inf]) for row in rows], True, np.inf)
        return beside(padded.float().minimum(lengths[:, None] - 1), taps[self._own.tap].values)

    def _words(self, utterance: Utterance) -> list[Timed]:
        written = utterance.timings.get(self._segmentation or "", ())
        words = (
            Timed(one.start, one.end, self._own.spelling.normalise(one.label)) for one in written
        )
        return [word for word in words if word.label]

    def _by_words(self, example: Example, ids: Ids, frames: int) -> NDArray[np.float64]:
        """A word's time is shared among its tokens by their letters, and a gap goes with the next
        word's start. Times count as shares of the whole, and so follow a change of speed."""
        words, letters = self._words(example.utterance), self._letters(ids)
        sizes = np.array([self._letters(self._own.units.encode(one.label)).sum() for one in words])
        # Spelt another way, a word may have another number of letters.
        ends, places = sizes.cumsum(), letters.cumsum() * sizes.sum() / max(letters.sum(), 1)
        at = ends.searchsorted(places + np.where(letters, -1e-6, 1e-6)).clip(max=len(words) - 1)
        start, end = np.array([(one.start, one.end) for one in words])[at].T
        seconds = end - (end - start) * (ends[at] - places) / sizes[at].clip(min=1)
        return np.floor(seconds * frames / example.seconds + 1e-6)

    def _letters(self, ids: Iterable[int]) -> NDArray[np.int64]:
        return np.array([len(self._own.units.symbols[at].strip()) for at in ids], np.int64)


def _by_ctc(emissions: Emissions, ids: Ids) -> NDArray[np.float64]:
    if (tokens := align_tokens(emissions, list(ids))) is None:  # They are too many for CTC.
        return np.linspace(0, len(emissions.frames), len(ids), endpoint=False).round()
    return np.array([token.start for token in tokens], float)
