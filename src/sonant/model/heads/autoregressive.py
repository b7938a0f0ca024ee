"""What attention heads and neural LMs share: teacher forcing, scheduled sampling, cross-entropy.

In shapes, N is sequences, U tokens and V the vocabulary size. Id V is end-of-sentence (EOS).
"""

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
    """A head that predicts each token from those before it."""

    extra_metrics: ClassVar = {"accuracy": ACCURACY}

    decoder: DecoderSettings = DecoderSettings.parse("lstm")
    """The decoder network."""
    backward: bool = False
    """Whether the head predicts from right to left."""
    smoothing: float = Field(default=0.0, ge=0, lt=1)
    """Label smoothing: the share of each target's probability that goes to the other tokens."""
    sampling: ScheduledFloat = 0.0
    """Scheduled sampling: the probability, in training, that the decoder reads its own previous
    prediction in place of the transcript's token."""
    feed: Literal["sample", "argmax"] = "sample"
    """Whether scheduled sampling draws each token at random, or takes the most likely."""

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        if isinstance(self.sampling, float) and self.sampling > 1:
            raise ValueError("sampling is a probability. Give one from 0 to 1.")
        if self.feed != "sample" and not self.sampling:
            raise ValueError("feed has no effect without sampling. Add that, or leave out feed.")
        return self


class TeacherForced(NamedTuple):
    """The result of teacher forcing. Each sequence is in the head's direction, and ends in EOS."""

    log_probs: Tensor  # (N, U, V + 1)
    targets: Tensor  # (N, U)
    is_real: Tensor  # (N, U), False on padding
    num_tokens: int
    """How many targets are not padding."""
    output: DecoderOutput
    boundaries: Tensor | None = None  # (N, U), the frame at which each target should be emitted

    def target_log_probs(self) -> Tensor:
        """Return the log-probability of each target, (N, U)."""
        return self.log_probs.gather(2, self.targets[..., None])[..., 0]

    def masked_sum(self, values: Tensor) -> Loss:
        """Sum the values, (N, U), of each sequence's real tokens, as a loss per token."""
        return Loss(values.where(self.is_real, 0).sum(dim=1), self.num_tokens)


class AutoregressiveHead(TextHead):
    """A decoder network and an output layer, trained with label-smoothed cross-entropy."""

    settings: AutoregressiveSettings

    def __init__(
        self, settings: AutoregressiveSettings, context: HeadContext, frame_width: int | None
    ) -> None:
        super().__init__(settings, context)
        self.eos_id = len(self.units)
        """The end-of-sentence token, which also serves as the start-of-sentence token."""
        self.decoder = settings.decoder.build(self.eos_id + 1, frame_width)
        self.output = nn.Linear(settings.decoder.width, self.eos_id + 1)

    def describe(self) -> str:
        return f"{super().describe()}, {self.settings.decoder.describe()}"

    def init_decoder(self, taps: Taps) -> tuple[DecoderState, DecoderMemory]:
        """Return each utterance's decoder state before its first token, and its encoder memory."""
        raise NotImplementedError

    def forward(
        self, tokens: Tensor, state: DecoderState, memory: DecoderMemory
    ) -> tuple[Tensor, DecoderOutput]:
        """Compute the log-probabilities, (N, U, V + 1), of what follows each token, (N, U)."""
        decoded = self.decoder(tokens, state, memory)
        return self.output(decoded.features).log_softmax(dim=-1), decoded

    def teacher_force(
        self,
        taps: Taps,
        sequences: Sequence[TokenIds],
        sampling: float = 0.0,
        utts: Tensor | None = None,
    ) -> TeacherForced:
        """Run the decoder over known sequences, which are given in reading order.

        There is one sequence for each utterance, unless `utts` (N,) gives each one's utterance.
        `sampling` is the probability of scheduled sampling.
        """
        lengths = np.array([len(ids) + 1 for ids in sequences])
        padded = np.full((len(sequences), lengths.max() + 1), self.eos_id)
        for row, ids in zip(padded, sequences, strict=True):
            row[1 : len(ids) + 1] = ids[::-1] if self.settings.backward else ids
        tokens = beside(torch.from_numpy(padded), self.output.weight)
        is_real = beside(torch.from_numpy(np.arange(lengths.max()) < lengths[:, None]), tokens)
        state, memory = self.init_decoder(taps)
        if utts is not None:
            state = tuple(part[utts] for part in state)
            memory = tuple(part[utts] for part in memory)
        if sampling:
            log_probs, decoded = self._scheduled_sampling(tokens[:, :-1], state, memory, sampling)
        else:
            log_probs, decoded = self(tokens[:, :-1], state, memory)
        return TeacherForced(log_probs, tokens[:, 1:], is_real, int(lengths.sum()), decoded)

    def _scheduled_sampling(
        self, tokens: Tensor, state: DecoderState, memory: DecoderMemory, probability: float
    ) -> tuple[Tensor, DecoderOutput]:
        """Like `forward`, but replace each input by the previous prediction with `probability`."""
        log_probs: list[Tensor] = []
        outputs = []
        for token in tokens.split(1, dim=1):
            if log_probs:
                scores = log_probs[-1][:, 0].detach()
                if self.settings.feed == "sample":  # Gumbel-max: `multinomial` would fail on NaN.
                    scores = scores - torch.empty_like(scores).exponential_().log()
                is_replaced = torch.rand(token.shape, device=token.device) < probability
                token = scores.argmax(dim=1, keepdim=True).where(is_replaced, token)
            step_log_probs, decoded = self(token, state, memory)
            state = decoded.state
            log_probs.append(step_log_probs)
            outputs.append(decoded)
        features, _, *optional = zip(*outputs, strict=True)
        joined = (None if steps[0] is None else torch.cat(steps, dim=1) for steps in optional)
        return torch.cat(log_probs, 1), DecoderOutput(torch.cat(features, 1), state, *joined)

    def score(self, taps: Taps, candidates: Sequence[Sequence[TokenIds]]) -> Sequence[Tensor]:
        """Compute the log-probabilities of each utterance's candidate sequences."""
        counts = torch.tensor(list(map(len, candidates)))
        utts = beside(torch.repeat_interleave(counts), self.output.weight)
        forced = self.teacher_force(taps, list(itertools.chain(*candidates)), utts=utts)
        return forced.masked_sum(forced.target_log_probs()).values.split(counts.tolist())

    def forward_batch(self, taps: Taps, batch: Batch) -> TeacherForced:
        """Teacher-force the batch's transcripts, and cache the result for all losses to share."""
        if batch.shared.get(self.name, [None])[0] is not taps:
            sampling = value_at(self.settings.sampling, batch.clocks) if batch.clocks else 0.0
            batch.shared[self.name] = taps, self._forward_batch(taps, batch, sampling)
        forced: TeacherForced = batch.shared[self.name][1]
        return forced

    def _forward_batch(self, taps: Taps, batch: Batch, sampling: float) -> TeacherForced:
        return self.teacher_force(taps, self.batch_targets(taps, batch), sampling)

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        forced = self.forward_batch(taps, batch)
        smoothing = self.settings.smoothing if self.training else 0.0
        target_log_probs = forced.target_log_probs()
        mean_of_others = (forced.log_probs.sum(dim=2) - target_log_probs) / self.eos_id
        return forced.masked_sum(-target_log_probs.lerp(mean_of_others, smoothing))

    def metrics(self, taps: Taps, batch: Batch) -> dict[str, Loss]:
        forced = self.forward_batch(taps, batch)
        is_correct = forced.log_probs.argmax(2) == forced.targets
        return {"accuracy": forced.masked_sum(100.0 * is_correct)}

    def scorer(self, taps: Taps) -> "DecoderScorer":
        return DecoderScorer(self, taps)


class DecoderScorer(SequenceScorer):
    """Runs an autoregressive head for a search, converting between NumPy and PyTorch."""

    def __init__(self, head: AutoregressiveHead, taps: Taps, max_rate: float = 0.0) -> None:
        self._head = head
        self._taps = {name: taps[name] for name in (head.tap, head.carryover_tap) if name in taps}
        lengths = taps[head.tap].lengths.numpy(force=True)
        super().__init__(head.eos_id, head.settings.backward, lengths, head.frame_seconds, max_rate)

    @torch.no_grad()
    def make_step_fn(self) -> StepFn:
        head, device = self._head, self._head.output.weight.device
        state, memory = head.init_decoder(self._taps)
        batch_size, beam_size = len(self.lengths), 1

        @torch.no_grad()
        def step(active: IntArray, parents: IntArray, tokens: IntArray) -> StepScores:
            nonlocal state, memory, batch_size, beam_size
            if len(active) < batch_size:
                memory = tuple(part[torch.from_numpy(active)] for part in memory)
            rows = torch.from_numpy(parents + beam_size * active[:, None]).to(device).flatten()
            state = tuple(part.index_select(0, rows) for part in state)
            inputs = torch.tensor(tokens, device=device).view(-1, 1)
            log_probs, decoded = head(inputs, state, memory)
            state = decoded.state
            batch_size, beam_size = tokens.shape
            peaks = rows * 0 if decoded.attention is None else attention_peaks(decoded.attention)
            outputs = (x.view(batch_size, beam_size, -1) for x in (log_probs, peaks))
            return StepScores(*(output.numpy(force=True) for output in outputs))

        return step

    @torch.no_grad()
    def score(self, candidates: Sequence[Sequence[TokenIds]]) -> list[NDArray[np.float32]]:
        return [scores.numpy(force=True) for scores in self._head.score(self._taps, candidates)]


def attention_peaks(attention: Tensor) -> Tensor:  # (N, U, T) → (N, U)
    """Return each token's most attended frame, or the last if monotonic attention never stopped."""
    heights, peaks = attention.max(dim=2)
    return peaks.where(heights > 0, attention.size(2) - 1)
