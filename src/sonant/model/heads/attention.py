"""A decoder that attends to the encoder's frames, and writes one token at a time."""

from collections.abc import Mapping
from typing import ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from sonant.corpus.batching import Batch
from sonant.corpus.utterance import Utterance
from sonant.errors import SonantError
from sonant.model.decoders.base import Decoded, Memory, State
from sonant.model.files import FileSetting
from sonant.model.heads.base import Head, HeadContext, HeadSettings, Loss, Picture
from sonant.model.heads.boundaries import Boundaries, BoundarySettings
from sonant.model.heads.embedding import Embedding, EmbeddingSettings
from sonant.model.heads.following import MonotonicFollower
from sonant.model.heads.fusion import Fusion, FusionSettings
from sonant.model.heads.lm import LmHead, StoredLm, lm_for
from sonant.model.heads.sequences import HeadSequences, SequenceHead, SequenceHeadSettings, Taught
from sonant.model.taps import Frames, Taps
from sonant.search.base import Role
from sonant.search.sequences import MAX_RATE
from sonant.settings import Document

_ROWS_PICTURED = 80
_LIMITS = "limits"


class AttentionHeadSettings(SequenceHeadSettings):
    """A decoder that attends to the frames, and writes a token at a time."""

    kind: str = "attention"
    losses: ClassVar[tuple[str, ...]] = ("embedding", "quantity", "latency")

    smoothing: float = Field(default=0.1, ge=0, lt=1)
    max_rate: float = Field(default=40.0, gt=0, le=MAX_RATE)
    """The most tokens that it writes for a second. Quick speech has about 20 letters."""
    conversation: str | None = None
    """A label, or `recording`. The decoder goes on from each utterance that has it to the next."""
    init_lm: FileSetting | None = None
    """A neural LM whose weights the decoder starts with."""
    fusion: FusionSettings | None = None
    embedding: EmbeddingSettings | None = None
    boundaries: BoundarySettings | None = None

    @model_validator(mode="after")
    def _check_decoder(self) -> Self:
        if not self.decoder.can_attend:
            raise ValueError(
                f"a {self.decoder.kind} decoder cannot attend. Use lstm or transformer."
            )
        if self.conversation and (self.backward or not self.decoder.is_recurrent):
            raise ValueError("only a forward LSTM decoder can follow a conversation. Use one.")
        if self.backward and self.decoder.is_monotonic:
            raise ValueError("monotonic attention goes only forwards. Use another kind.")
        if self.boundaries and not self.decoder.is_monotonic:
            raise ValueError("boundaries are for monotonic attention. Use attention: mocha.")
        return self

    @property
    def role(self) -> Role:
        return "backward" if self.backward else "forward"

    def follows(self) -> str | None:
        return self.conversation

    def check_loss(self, name: str) -> str | None:
        if name == "embedding" and not self.embedding:
            return "it needs word vectors. Give the head embedding: {vectors: FILE}."
        if name == "quantity" and not self.decoder.is_monotonic:
            return "it is for monotonic attention. Give the decoder attention: mocha."
        if name == "latency" and not self.boundaries:
            return "it needs boundaries. Give the head boundaries: {head: ctc}."
        return None

    def implied(self) -> Document:
        implied: Document = {}
        if self.init_lm:
            implied["decoder"] = StoredLm(self.init_lm).settings.decoder.shape()
        if self.fusion:
            implied["fusion"] = {"decoder": StoredLm(self.fusion.lm).settings.decoder.shape()}
        if self.embedding:
            implied["embedding"] = {"width": self.embedding.find_width()}
        return implied

    def build(self, context: HeadContext) -> "AttentionHead":
        return AttentionHead(self, context)


class AttentionHead(SequenceHead):
    settings: AttentionHeadSettings

    def __init__(self, settings: AttentionHeadSettings, context: HeadContext) -> None:
        frame_width, width = context.taps[settings.tap].width, settings.decoder.width
        super().__init__(settings, context, frame_width)
        self.norm = (
            torch.nn.Identity() if self.tap == "encoder" else torch.nn.LayerNorm(frame_width)
        )
        self.boundaries: Boundaries | None = None
        self.fusion: Fusion | None = None
        self.embedding: Embedding | None = None
        if fusion := settings.fusion:
            self.fusion = Fusion(fusion, lm_for(self, {"decoder": fusion.decoder}), width)
        if settings.embedding:
            self.embedding = Embedding(settings.embedding, self.units.symbols, width)

    def meet(self, heads: Mapping[str, Head]) -> None:
        if self.settings.boundaries:
            self.boundaries = Boundaries(self.settings.boundaries, self, heads)

    def check_training(self, utterance: Utterance) -> None:
        if self.boundaries:
            self.boundaries.check(utterance)

    def read_files(self, taken: HeadSettings | None = None) -> None:
        own = self.settings
        before = taken if isinstance(taken, AttentionHeadSettings) else AttentionHeadSettings()
        if own.init_lm and own.init_lm != before.init_lm:
            self.decoder.start_as(self._lm(own.init_lm, own, "decoder").decoder)
        if self.fusion and own.fusion and own.fusion.lm != (before.fusion and before.fusion.lm):
            lm = self._lm(own.fusion.lm, own.fusion, "fusion.decoder")
            self.fusion.lm.load_state_dict(lm.state_dict())
        vectors = [one.embedding and one.embedding.vectors for one in (own, before)]
        if self.embedding and vectors[0] != vectors[1]:
            self.embedding.read_table()

    def _lm(self, source: str, like: AttentionHeadSettings | FusionSettings, key: str) -> LmHead:
        lm = StoredLm(source).for_head(self)
        if lm.is_backward != self.settings.backward:
            raise SonantError(f"{source} reads in the other direction. Use an LM like the head.")
        if (shape := lm.settings.decoder.shape()) != like.decoder.shape():
            raise SonantError(f"{source} is {shape}, unlike the head's {key}. Leave that out.")
        return lm

    def begin(self, taps: Taps) -> tuple[State, Memory]:
        frames, before = taps[self.tap], taps.get(self.carried_tap)
        memory = self.decoder.remember(frames.through(self.norm))
        carried = before.values[:, 0] if before else None
        state = self.decoder.start(frames.lengths.size(0), memory, carried)
        if limits := taps.get(_LIMITS):
            state += (limits.values[..., 0],)
        if self.fusion:
            state += self.fusion.lm.decoder.start(frames.lengths.size(0), ())
        return state, memory

    def forward(self, tokens: Tensor, state: State, memory: Memory) -> tuple[Tensor, Decoded]:
        own = len(state) - (self.fusion.lm.decoder.state_parts if self.fusion else 0)
        decoded = self.decoder(tokens, state[:own], memory)
        if self.fusion:
            features, lm_state = self.fusion(decoded.features, tokens, state[own:])
            decoded = decoded._replace(features=features, state=decoded.state + lm_state)
        log_probs = self.output(decoded.features).log_softmax(dim=-1)
        if self.embedding:
            log_probs = self.embedding.fused(log_probs, decoded.features)
        return log_probs, decoded

    def _teach_batch(self, taps: Taps, batch: Batch, sampling: float) -> Taught:
        if not (self.training and self.boundaries and self.settings.boundaries):
            return super()._teach_batch(taps, batch, sampling)
        boundaries = self.boundaries(taps, batch, sequences := self.tokens(taps, batch))
        if (delay := self.settings.boundaries.max_delay_seconds) is not None:
            limits = boundaries[..., None] + round(delay / self.frame_seconds)
            taps = taps | {_LIMITS: Frames(limits, taps[self.tap].lengths)}
        return self.teach(taps, sequences, sampling)._replace(boundaries=boundaries)

    def _alignment_loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        taught = self.taught(taps, batch)
        alignment = taught.decoded.attention
        assert alignment is not None
        if name == "quantity":
            lacking = taught.summed(1 - alignment.sum(dim=2)).values
            return Loss(lacking.abs(), taught.size)
        assert self.boundaries
        if (due := taught.boundaries) is None:
            due = self.boundaries(taps, batch, self.tokens(taps, batch))
        times = torch.arange(alignment.size(2), dtype=alignment.dtype, device=alignment.device)
        return taught.summed((alignment @ times - due).abs())

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        if name in ("quantity", "latency"):
            return self._alignment_loss(name, taps, batch)
        if name == "embedding" and self.embedding:
            return self.embedding.loss(self.taught(taps, batch), self.settings.backward)
        return super().loss(name, taps, batch)

    def measures(self, taps: Taps, batch: Batch) -> dict[str, Loss]:
        weights = self.embedding.weights() if self.embedding else {}
        return super().measures(taps, batch) | {name: Loss(weights[name], 1) for name in weights}

    def scorer(self, taps: Taps) -> HeadSequences:
        return HeadSequences(self, taps, self.settings.max_rate)

    def follower(self) -> MonotonicFollower | None:
        return MonotonicFollower(self) if self.settings.decoder.is_monotonic else None

    def carried(self, taps: Taps, batch: Batch | None) -> Tensor:
        taught = self.taught(taps, batch) if batch else self.teach(taps, self._heard(taps))
        assert taught.decoded.carried is not None
        return taught.decoded.carried[range(len(taught.targets)), taught.is_real.sum(dim=1) - 1]

    def picture(self, taps: Taps) -> Picture:
        [ids] = self._heard(taps)
        attention = self.teach(taps, [ids]).decoded.attention
        assert attention is not None
        names = [self.units.symbols[at].strip() or "(space)" for at in ids]
        rows = [*names[:: -1 if self.settings.backward else 1], "(end)"][:_ROWS_PICTURED]
        weights = attention[0, : len(rows)]
        weights = weights / weights.amax(dim=1, keepdim=True).clamp(min=1e-9)
        return Picture("Attention", rows, weights.numpy(force=True))

    def _heard(self, taps: Taps) -> list[list[int]]:
        return [[token.id for token in tokens] for tokens in self.scorer(taps).best_path()]
