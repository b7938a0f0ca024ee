"""The transducer: at each frame, any number of tokens and then a blank."""

from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from sonant.corpus.batching import Batch
from sonant.devices import beside
from sonant.model.decoders.base import DecoderSettings
from sonant.model.heads.base import HeadContext, Loss, TextHead, TextHeadSettings
from sonant.model.heads.following import LatticeFollower
from sonant.model.heads.predicting import NetworkPredictor
from sonant.model.joiner import Joiner
from sonant.model.taps import Taps
from sonant.search.base import Role
from sonant.search.lattices import Lattices
from sonant.search.sequences import Ints


class TransducerSettings(TextHeadSettings):
    """Writes any number of tokens at each frame, given those before."""

    kind: str = "transducer"
    decoder: DecoderSettings = DecoderSettings.parse("stateless")
    """The prediction network."""
    joint_width: PositiveInt | None = None
    """By default, the decoder's."""
    band: int = Field(default=5, ge=0, le=1000)
    """How many token positions the loss scores at each frame, or 0 for all."""
    simple_weight: NonNegativeFloat = 0.5
    """In training, of the loss of the simple joint that places the band."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.decoder.is_recurrent:
            raise ValueError("a transducer needs an lstm or a stateless decoder. Use one.")
        self.decoder.check_alone()
        if self.band == 1:
            raise ValueError("a band of 1 leaves no room for a token. Use 2 or more, or 0.")
        if not self.band and self.simple_weight != type(self).model_fields["simple_weight"].default:
            raise ValueError("with no band there is no simple joint. Leave out simple_weight.")
        return self

    @property
    def role(self) -> Role:
        return "transducer"

    def build(self, context: HeadContext) -> "TransducerHead":
        return TransducerHead(self, context)


class TransducerHead(TextHead):
    settings: TransducerSettings

    def __init__(self, settings: TransducerSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        self.blank = len(self.units)
        """It is also what the decoder reads before the first token."""
        heard, own = context.taps[self.tap].width, settings.decoder.width
        self.norm = nn.Identity() if self.tap == "encoder" else nn.LayerNorm(heard)
        self.decoder = settings.decoder.build(self.blank + 1, None)
        self.joiner = Joiner(heard, own, settings.joint_width or own, self.blank + 1, settings.band)

    def min_frames(self, target: NDArray[np.int32]) -> int:
        return max(-(-len(target) // (self.settings.band - 1)), 1) if self.settings.band else 1

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        frames, rows = taps[self.tap], [torch.from_numpy(one) for one in self.tokens(taps, batch)]
        targets = beside(pad_sequence(rows, batch_first=True).long(), frames.values)
        counts = frames.lengths.new_tensor(list(map(len, rows)))
        read = F.pad(targets, (1, 0), value=self.blank)
        predicted = self.decoder(read, self.decoder.start(len(rows), ()), ()).features
        own, simple = self.joiner.losses(frames.through(self.norm), predicted, targets, counts)
        return Loss(own + self.training * self.settings.simple_weight * simple, int(counts.sum()))

    def scorer(self, taps: Taps) -> Lattices:
        return _HeadLattices(
            self, self.joiner.hear(self.norm(taps[self.tap].values)), taps[self.tap].lengths
        )

    def follower(self) -> LatticeFollower:
        return LatticeFollower(self)


class _HeadLattices(Lattices):
    def __init__(self, head: TransducerHead, heard: Tensor, lengths: Tensor) -> None:
        predictor = NetworkPredictor(head.decoder, head.joiner.recall)
        super().__init__(head.blank, lengths.numpy(force=True), predictor)
        self._joiner, self._heard = head.joiner, heard

    @torch.no_grad()
    def log_probs(
        self, owners: Ints, frames: Ints, predicted: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        heard = self._heard[torch.from_numpy(owners[:, None]), torch.from_numpy(frames)]
        recalled = torch.from_numpy(predicted).to(heard.device)[:, None]
        log_probs: NDArray[np.float32] = self._joiner(heard, recalled).numpy(force=True)
        return log_probs
