"""What the heads that predict one token after another have in common."""

import itertools
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator
from torch import Tensor, nn

from sonant.corpus.batch import Batch
from sonant.model.decoders.base import DecoderMemory, DecoderOutput, DecoderSettings, DecoderState
from sonant.model.heads.base import ACCURACY, HeadContext, Loss, TextHead, TextHeadSettings
from sonant.model.taps import Taps
from sonant.search.scorers import IntArray, SequenceScorer, StepFn, StepScores, TokenIds
from sonant.utils.devices import beside
from sonant.utils.schedules import ScheduledFloat, value_at


class AutoregressiveSettings(TextHeadSettings):
    extra_metrics: ClassVar = {"accuracy": ACCURACY}

    decoder: DecoderSettings = DecoderSettings.parse("lstm")
    backward: bool = False
    """Whether it writes from the last token to the first."""
    smoothing: float = Field(default=0.0, ge=0, lt=1)
    """The share of each target that is spread over the other tokens, in training."""
    sampling: ScheduledFloat = 0.0
    """The probability, in training, of reading its own last token and not the transcript's."""
    feed: Literal["sample", "argmax"] = "sample"
    """How it chooses that token."""

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        if isinstance(self.sampling, float) and self.sampling > 1:
            raise ValueError("sampling is a probability. Give one from 0 to 1.")
        if self.feed != "sample" and not self.sampling:
            raise ValueError("it never reads its own tokens. Add sampling, or leave out feed.")
        return self


class TeacherForced(NamedTuple):
    """A pass over known sequences, each in the head's own direction and followed by the end."""

    log_probs: Tensor  # (N, U, V + 1)
    targets: Tensor  # (N, U)
    is_real: Tensor  # (N, U)
    num_tokens: int
    """How many of those are real."""
    output: DecoderOutput
    boundaries: Tensor | None = None  # (N, U), the frames at which the targets are due

    def target_log_probs(self) -> Tensor:  # (N, U), the log-probability of each target
        return self.log_probs.gather(2, self.targets[..., None])[..., 0]

    def masked_sum(self, values: Tensor) -> Loss:  # (N, U)
        return Loss(values.where(self.is_real, 0).sum(dim=1), self.num_tokens)


class AutoregressiveHead(TextHead):
    settings: AutoregressiveSettings

    def __init__(
        self, settings: AutoregressiveSettings, context: HeadContext, frame_width: int | None
    ) -> None:
        super().__init__(settings, context)
        self.eos_id = len(self.tokenizer)
        """The token that ends a sequence, and that is read before its first."""
        self.decoder = settings.decoder.build(self.eos_id + 1, frame_width)
        self.output = nn.Linear(settings.decoder.width, self.eos_id + 1)

    def init_decoder(self, taps: Taps) -> tuple[DecoderState, DecoderMemory]:
        """Of each utterance, before its first token."""
        raise NotImplementedError

    def forward(
        self, tokens: Tensor, state: DecoderState, memory: DecoderMemory
    ) -> tuple[Tensor, DecoderOutput]:
        """The log-probabilities (N, U, V + 1) of what follows each of `tokens` (N, U)."""
        decoded = self.decoder(tokens, state, memory)
        return self.output(decoded.features).log_softmax(dim=-1), decoded

    def teacher_force(
        self,
        taps: Taps,
        sequences: Sequence[TokenIds],
        sampling: float = 0.0,
        owners: Tensor | None = None,
    ) -> TeacherForced:
        """`sequences` are in reading order, one for each utterance unless `owners` says whose."""
        lengths = np.array([len(one) + 1 for one in sequences])
        padded = np.full((len(sequences), lengths.max() + 1), self.eos_id)
        for row, one in zip(padded, sequences, strict=True):
            row[1 : len(one) + 1] = one[::-1] if self.settings.backward else one
        tokens = beside(torch.from_numpy(padded), self.output.weight)
        is_real = beside(torch.from_numpy(np.arange(lengths.max()) < lengths[:, None]), tokens)
        state, memory = self.init_decoder(taps)
        if owners is not None:
            state, memory = (tuple(part[owners] for part in one) for one in (state, memory))
        if sampling:
            log_probs, decoded = self._scheduled_sampling(tokens[:, :-1], state, memory, sampling)
        else:
            log_probs, decoded = self(tokens[:, :-1], state, memory)
        return TeacherForced(log_probs, tokens[:, 1:], is_real, int(lengths.sum()), decoded)

    def _scheduled_sampling(
        self, tokens: Tensor, state: DecoderState, memory: DecoderMemory, share: float
    ) -> tuple[Tensor, DecoderOutput]:
        steps: list[tuple[Tensor, DecoderOutput]] = []
        for token in tokens.split(1, dim=1):
            if steps:
                last, state = steps[-1][0][:, 0].detach(), steps[-1][1].state
                if self.settings.feed == "sample":  # Unlike `multinomial`, this bears a NaN.
                    last = last - torch.empty_like(last).exponential_().log()
                is_own = torch.rand(token.shape, device=token.device) < share
                token = last.argmax(dim=1, keepdim=True).where(is_own, token)
            steps.append(self(token, state, memory))
        log_probs, decoded = zip(*steps, strict=True)
        features, states, *others = zip(*decoded, strict=True)
        joined = (None if one[0] is None else torch.cat(one, dim=1) for one in others)
        return torch.cat(log_probs, 1), DecoderOutput(torch.cat(features, 1), states[-1], *joined)

    def score(self, taps: Taps, candidates: Sequence[Sequence[TokenIds]]) -> Sequence[Tensor]:
        """The log-probability of each of each utterance's sequences."""
        counts = torch.tensor(list(map(len, candidates)))
        owners = beside(torch.repeat_interleave(counts), self.output.weight)
        taught = self.teacher_force(taps, list(itertools.chain(*candidates)), owners=owners)
        return taught.masked_sum(taught.target_log_probs()).values.split(counts.tolist())

    def forward_batch(self, taps: Taps, batch: Batch) -> TeacherForced:
        """The pass over the batch's transcripts, which all of its losses share."""
        if batch.shared.get(self.name, [None])[0] is not taps:
            sampling = value_at(self.settings.sampling, batch.clocks) if batch.clocks else 0.0
            batch.shared[self.name] = taps, self._forward_batch(taps, batch, sampling)
        taught: TeacherForced = batch.shared[self.name][1]
        return taught

    def _forward_batch(self, taps: Taps, batch: Batch, sampling: float) -> TeacherForced:
        return self.teacher_force(taps, self.batch_targets(taps, batch), sampling)

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        taught, smoothing = self.forward_batch(taps, batch), self.settings.smoothing * self.training
        chosen = taught.target_log_probs()
        others = (taught.log_probs.sum(dim=2) - chosen) / self.eos_id
        return taught.masked_sum(-chosen.lerp(others, smoothing))

    def metrics(self, taps: Taps, batch: Batch) -> dict[str, Loss]:
        taught = self.forward_batch(taps, batch)
        return {
            "accuracy": taught.masked_sum(100.0 * (taught.log_probs.argmax(2) == taught.targets))
        }

    def scorer(self, taps: Taps) -> "DecoderScorer":
        return DecoderScorer(self, taps)


class DecoderScorer(SequenceScorer):
    def __init__(self, head: AutoregressiveHead, taps: Taps, max_rate: float = 0.0) -> None:
        self._head = head
        self._taps = {name: taps[name] for name in (head.tap, head.carryover_tap) if name in taps}
        frames = taps[head.tap].lengths.numpy(force=True)
        super().__init__(head.eos_id, head.settings.backward, frames, head.frame_seconds, max_rate)

    @torch.no_grad()
    def make_step_fn(self) -> StepFn:
        head, device = self._head, self._head.output.weight.device
        state, memory = head.init_decoder(self._taps)
        count, rows = len(self.lengths), 1

        @torch.no_grad()
        def step(going: IntArray, parents: IntArray, tokens: IntArray) -> StepScores:
            nonlocal state, memory, count, rows
            if len(going) < count:
                memory = tuple(part[torch.from_numpy(going)] for part in memory)
            chosen = torch.from_numpy(parents + rows * going[:, None]).to(device).flatten()
            state = tuple(part.index_select(0, chosen) for part in state)
            log_probs, decoded = head(
                torch.tensor(tokens, device=device).view(-1, 1), state, memory
            )
            state, (count, rows) = decoded.state, tokens.shape
            peaks = chosen * 0 if decoded.attention is None else attention_peaks(decoded.attention)
            return StepScores(
                *(one.view(count, rows, -1).numpy(force=True) for one in (log_probs, peaks))
            )

        return step

    @torch.no_grad()
    def score(self, candidates: Sequence[Sequence[TokenIds]]) -> list[NDArray[np.float32]]:
        return [one.numpy(force=True) for one in self._head.score(self._taps, candidates)]


def attention_peaks(attention: Tensor) -> Tensor:  # (N, U, T) → (N, U)
    """Monotonic attention that found nowhere to stop has run to the end."""
    heights, peaks = attention.max(dim=2)
    return peaks.where(heights > 0, attention.size(2) - 1)
