"""The transducer (RNN-T) head: its joiner, its pruned loss, and greedy streaming decoding.

At each frame, a transducer emits any number of tokens and then a blank. Its whole lattice has
B × T × U × V scores. So the loss is pruned (Kuang et al., 2022): a simple joiner, which only adds
two sets of logits, finds where the paths lie, and the real joiner scores only a band around them.
"""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from sonant.corpus.batch import Batch
from sonant.kernels.losses.rnnt_loss import LOG_ZERO, rnnt_log_likelihood
from sonant.model.decoders.base import DecoderSettings, NetworkPredictor
from sonant.model.heads.base import (
    HeadContext,
    HeadExport,
    Loss,
    Subgraph,
    TensorDict,
    TextHead,
    TextHeadSettings,
    decoder_step_examples,
    name_tensors,
    select_tensors,
)
from sonant.model.taps import Frames, Taps
from sonant.search import scorers
from sonant.search.scorers import IntArray, SearchRole, Token, TransducerScorer
from sonant.utils.devices import beside


class TransducerSettings(TextHeadSettings):
    """A transducer (RNN-T), which emits any number of tokens at each frame, given those before."""

    kind: str = "transducer"
    default_search = "transducer"

    decoder: DecoderSettings = DecoderSettings.parse("stateless")
    """The prediction network."""
    joint_width: PositiveInt | None = None
    """The hidden size of the joiner. By default it is the prediction network's width."""
    band: int = Field(default=5, ge=0, le=1000)
    """The prune range: how many token positions the loss scores at each frame, or 0 for all."""
    simple_weight: NonNegativeFloat = 0.5
    """The weight, in training, of the loss of the additive joiner that chooses the prune range."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.decoder.is_recurrent:
            raise ValueError("a transducer needs an lstm or a stateless decoder. Use one.")
        self.decoder.check_no_attention()
        if self.band == 1:
            raise ValueError("a band of 1 leaves no room for a token. Use 2 or more, or 0.")
        if not self.band and self.simple_weight != type(self).model_fields["simple_weight"].default:
            raise ValueError("with no band there is no simple joiner. Leave out simple_weight.")
        return self

    @property
    def role(self) -> SearchRole:
        return "transducer"

    def build(self, context: HeadContext) -> "TransducerHead":
        return TransducerHead(self, context)


class TransducerHead(TextHead):
    """A prediction network and a joiner, trained with the RNN-T loss."""

    settings: TransducerSettings

    def __init__(self, settings: TransducerSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        self.blank = len(self.units)
        """The blank's id, which the prediction network also reads before the first token."""
        frame_width, token_width = context.taps[self.tap].width, settings.decoder.width
        self.norm = nn.Identity() if self.tap == "encoder" else nn.LayerNorm(frame_width)
        self.decoder = settings.decoder.build(self.blank + 1, None)
        joint_width = settings.joint_width or token_width
        self.joiner = Joiner(frame_width, token_width, joint_width, self.blank + 1, settings.band)

    def describe(self) -> str:
        return f"{super().describe()}, {self.settings.decoder.describe()}"

    def min_frames(self, target: NDArray[np.int32]) -> int:
        """Within a band of S positions, a frame can emit at most S - 1 tokens."""
        band = self.settings.band
        return max(math.ceil(len(target) / (band - 1)), 1) if band else 1

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        frames = taps[self.tap]
        sequences = [torch.from_numpy(ids) for ids in self.batch_targets(taps, batch)]
        targets = beside(pad_sequence(sequences, batch_first=True).long(), frames.values)
        target_lengths = frames.lengths.new_tensor([len(ids) for ids in sequences])
        inputs = F.pad(targets, (1, 0), value=self.blank)
        predicted = self.decoder(inputs, self.decoder.init_state(len(sequences), ()), ()).features
        loss, simple = self.joiner.losses(frames.map(self.norm), predicted, targets, target_lengths)
        simple_weight = self.settings.simple_weight if self.training else 0.0
        return Loss(loss + simple_weight * simple, int(target_lengths.sum()))

    def _project_frames(self, taps: Taps) -> Tensor:
        """Compute the encoder's input to the joiner, (B, T, joint_width)."""
        return self.joiner.hear(self.norm(taps[self.tap].values))

    def scorer(self, taps: Taps) -> TransducerScorer:
        return _JoinerScorer(self, self._project_frames(taps), taps[self.tap].lengths)

    def online_decoder(self) -> "OnlineTransducerDecoder":
        return OnlineTransducerDecoder(self)

    def export(self) -> HeadExport:
        def start(inputs: TensorDict, batch_size: int = 1) -> TensorDict:
            return name_tensors("state", self.decoder.init_state(batch_size, ()))

        def step(inputs: TensorDict) -> TensorDict:
            decoded = self.decoder(inputs["tokens"][:, None], select_tensors("state", inputs), ())
            predicted = self.joiner.recall(decoded.features[:, 0])
            return {"predicted": predicted} | name_tensors("next_state", decoded.state)

        def join(inputs: TensorDict) -> TensorDict:
            return {"log_probs": self.joiner(inputs["encoded"], inputs["predicted"])}

        step_examples, join_examples = [], []
        for batch_size in (3, 1):
            initial = start({}, batch_size)
            step_examples += decoder_step_examples(step, initial, batch_size, self.blank)
            encoded, predicted = torch.randn(2, batch_size, self.joiner.hear.out_features)
            join_examples.append({"encoded": encoded, "predicted": predicted})
        subgraphs = {
            "start": Subgraph(start, [{}]),
            "decoder": Subgraph(step, step_examples),
            "joiner": Subgraph(join, join_examples),
        }
        metadata = {"blank": self.blank, "max_frame_tokens": scorers.MAX_TOKENS_PER_FRAME}
        return HeadExport("transducer", "encoded", self._project_frames, metadata, subgraphs)


class Joiner(nn.Module):
    """The joint network. Its last output class is the blank.

    `hear` projects the encoder's output, and `recall` that of the prediction network. `by_frame`
    and `by_token` are the two halves of the simple joiner. Model files store these names.
    """

    def __init__(
        self, frame_width: int, token_width: int, width: int, num_classes: int, band: int
    ) -> None:
        """With a `band` of 0, the loss scores the whole lattice."""
        super().__init__()
        self._band, self._blank = band, num_classes - 1
        self.hear = nn.Linear(frame_width, width)
        self.recall = nn.Linear(token_width, width, bias=False)
        self.output = nn.Linear(width, num_classes)
        if band:  # Muon leaves out the modules that are called `output`.
            self.by_frame = nn.ModuleDict({"output": nn.Linear(frame_width, num_classes)})
            self.by_token = nn.ModuleDict({"output": nn.Linear(token_width, num_classes)})

    def forward(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        """Compute log-probabilities from the outputs of `hear` and `recall`, which broadcast."""
        return self.output((encoded + predicted).tanh_()).log_softmax(dim=-1)

    def losses(
        self,
        frames: Frames,
        predicted: Tensor,  # (B, U + 1, D), the prediction after each number of tokens
        targets: Tensor,  # (B, U), padded with any class
        target_lengths: Tensor,  # (B,)
    ) -> tuple[Tensor, Tensor]:
        """Compute each utterance's RNN-T loss under this joiner, and under the simple one."""
        encoded = frames.masked_values()
        batch_size, num_frames, num_positions = len(encoded), encoded.size(1), predicted.size(1)
        lengths, target_lengths = beside(frames.lengths, encoded), beside(target_lengths, encoded)
        next_tokens = F.pad(targets, (0, 1), value=self._blank)
        # The two arcs out of each lattice node are the blank and the next token: (B, U + 1, 2).
        arc_classes = torch.stack([torch.full_like(next_tokens, self._blank), next_tokens], 2)

        simple_log_prob = encoded.new_zeros(batch_size)
        offsets = torch.arange(num_positions, device=encoded.device)
        positions = offsets.expand(batch_size, num_frames, -1)  # (B, T, S), the nodes to score
        if self._band:
            simple_arcs = self._simple_log_probs(encoded, predicted, arc_classes)
            simple_log_prob, occupancy = rnnt_log_likelihood(simple_arcs, lengths, target_lengths)
            band = min(self._band, num_positions)
            starts = prune_range_starts(occupancy, lengths, target_lengths, band)
            positions = starts[..., None] + offsets[:band]

        utts = torch.arange(batch_size, device=encoded.device)[:, None, None]
        flat_positions = (utts * num_positions + positions).flatten()
        pruned = self.recall(predicted).flatten(0, 1).index_select(0, flat_positions)
        log_probs = self(self.hear(encoded)[:, :, None], pruned.view(*positions.shape, -1))
        band_arcs = log_probs.gather(3, arc_classes[utts, positions])  # (B, T, S, 2)
        arcs = band_arcs.new_full((batch_size, num_frames, num_positions, 2), LOG_ZERO)
        arcs = arcs.scatter(2, positions[..., None].expand_as(band_arcs), band_arcs)
        return -rnnt_log_likelihood(arcs, lengths, target_lengths)[0], -simple_log_prob

    def _simple_log_probs(self, encoded: Tensor, predicted: Tensor, arc_classes: Tensor) -> Tensor:
        """Score the arcs, (B, T, U + 1, 2), under softmax(frame's logits + prediction's logits).

        All the softmax's normalisers come from one matrix product.
        """
        by_frame = self.by_frame["output"](encoded).log_softmax(dim=2)  # (B, T, V + 1)
        by_token = self.by_token["output"](predicted).log_softmax(dim=2)  # (B, U + 1, V + 1)
        normalizers = (by_frame.exp() @ by_token.exp().mT + 1e-30).log()
        index = arc_classes.flatten(1)[:, None].expand(-1, encoded.size(1), -1)
        frame_scores = by_frame.gather(2, index).unflatten(2, (-1, 2))
        return frame_scores + by_token.gather(2, arc_classes)[:, None] - normalizers[..., None]


def prune_range_starts(
    occupancy: Tensor, lengths: Tensor, target_lengths: Tensor, band: int
) -> Tensor:
    """Choose the first token position, (B, T), of each frame's band.

    The band covers the most of the arcs' posteriors, `occupancy` (B, T, U + 1, 2). It is then moved
    as far as is needed to leave a path from the lattice's start to its end.
    """
    cumulative = F.pad(occupancy.sum(dim=3).cumsum(dim=2), (1, 0))
    starts = (cumulative[..., band:] - cumulative[..., :-band]).nan_to_num().argmax(dim=2)
    # A band rises by at most `band - 1` a frame. It starts at 0, never falls, and ends at `last`.
    max_start = (band - 1) * torch.arange(occupancy.size(1), device=occupancy.device)
    last = (target_lengths + 1 - band).clamp(min=0)[:, None]
    min_start = last - (band - 1) * (lengths[:, None] - 1) + max_start
    starts = starts.maximum(min_start).minimum(max_start).minimum(last).cummax(dim=1).values
    return (starts - max_start).flip(1).cummax(dim=1).values.flip(1) + max_start


class _JoinerScorer(TransducerScorer):
    """Runs the joiner for a search, converting between NumPy and PyTorch."""

    def __init__(self, head: TransducerHead, encoded: Tensor, lengths: Tensor) -> None:
        predictor = NetworkPredictor(head.decoder, head.joiner.recall)
        super().__init__(head.blank, lengths.numpy(force=True), predictor)
        self._joiner, self._encoded = head.joiner, encoded

    @torch.no_grad()
    def log_probs(
        self, utts: IntArray, frames: IntArray, predicted: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        encoded = self._encoded[torch.from_numpy(utts[:, None]), torch.from_numpy(frames)]
        prediction = torch.from_numpy(predicted).to(encoded.device)[:, None]
        log_probs: NDArray[np.float32] = self._joiner(encoded, prediction).numpy(force=True)
        return log_probs


class OnlineTransducerDecoder:
    """Greedy streaming decoding, which keeps the prediction network's state between chunks."""

    def __init__(self, head: TransducerHead) -> None:
        self._head, self._num_frames = head, 0
        self._tokens: list[Token] = []
        self._state: scorers.PredictorState = ()

    def __call__(self, taps: Taps) -> Sequence[Token]:
        scorer, offset = self._head.scorer(taps), self._num_frames
        self._state = self._state or scorer.predictor.start(1)
        for token in scorer.best_path(self._state)[0]:
            self._tokens.append(token._replace(start=offset + token.start, end=offset + token.end))
        self._num_frames += int(scorer.lengths[0])
        return self._tokens
