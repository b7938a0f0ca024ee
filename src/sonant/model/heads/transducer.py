"""A transducer's joint network, and its loss.

The whole lattice has B × T × U × V scores. So a joint that merely adds two sets of logits first
finds where the paths are, and the real one scores only a band around them (Kuang et al., 2022).

Greedy decoding that goes on from where it was, as each chunk of an utterance arrives.

The transducer: at each frame, any number of tokens and then a blank.
"""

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
from sonant.search.scorers import (
    MAX_TOKENS_PER_FRAME,
    IntArray,
    PredictorState,
    SearchRole,
    Token,
    TransducerScorer,
)
from sonant.utils.devices import beside


class Joiner(nn.Module):
    def __init__(
        self, frame_width: int, token_width: int, width: int, classes: int, band: int
    ) -> None:
        """The last class is the blank. With a band of 0, the whole lattice is scored."""
        super().__init__()
        self._band, self._blank = band, classes - 1
        self.hear = nn.Linear(frame_width, width)
        self.recall = nn.Linear(token_width, width, bias=False)
        self.output = nn.Linear(width, classes)
        if band:
            self.by_frame = nn.ModuleDict({"output": nn.Linear(frame_width, classes)})
            self.by_token = nn.ModuleDict({"output": nn.Linear(token_width, classes)})

    def forward(self, heard: Tensor, recalled: Tensor) -> Tensor:
        """Log-probabilities, from what `hear` and `recall` gave."""
        return self.output((heard + recalled).tanh_()).log_softmax(dim=-1)

    def losses(
        self,
        frames: Frames,
        predicted: Tensor,  # (B, U + 1, D), after each number of tokens
        targets: Tensor,  # (B, U), any class past a count
        counts: Tensor,  # (B,)
    ) -> tuple[Tensor, Tensor]:
        """Each utterance's negative log-probability under this joint, and under the simple one."""
        values, (count, height, _) = frames.masked_values(), predicted.shape
        lengths, counts = beside(frames.lengths, values), beside(counts, values)
        following = F.pad(targets, (0, 1), value=self._blank)
        classes = torch.stack(
            [torch.full_like(following, self._blank), following], 2
        )  # (B, U + 1, 2)
        simple, us = values.new_zeros(count), torch.arange(height, device=values.device)
        places = us.expand(count, values.size(1), -1)  # (B, T, S): the tokens written at each node
        if self._band:
            simple, shares = rnnt_log_likelihood(
                self._simple_log_probs(values, predicted, classes), lengths, counts
            )
            size = min(self._band, height)
            places = prune_range_starts(shares, lengths, counts, size)[..., None] + us[:size]
        rows = torch.arange(count, device=values.device)[:, None, None]
        nodes = (rows * height + places).flatten()
        recalled = self.recall(predicted).flatten(0, 1).index_select(0, nodes)
        log_probs = self(self.hear(values)[:, :, None], recalled.view(*places.shape, -1))
        inside = log_probs.gather(3, classes[rows, places])
        moves = inside.new_full((count, values.size(1), height, 2), LOG_ZERO)
        moves = moves.scatter(2, places[..., None].expand_as(inside), inside)
        return -rnnt_log_likelihood(moves, lengths, counts)[0], -simple

    def _simple_log_probs(self, values: Tensor, predicted: Tensor, classes: Tensor) -> Tensor:
        """The moves under softmax(frame's logits + tokens' logits), whose sums are one product."""
        by_frame = self.by_frame["output"](values).log_softmax(dim=2)  # (B, T, V + 1)
        by_token = self.by_token["output"](predicted).log_softmax(dim=2)  # (B, U + 1, V + 1)
        sums = (by_frame.exp() @ by_token.exp().mT + 1e-30).log()
        wanted = classes.flatten(1)[:, None].expand(-1, values.size(1), -1)
        chosen = (
            by_frame.gather(2, wanted).unflatten(2, (-1, 2)) + by_token.gather(2, classes)[:, None]
        )
        return chosen - sums[..., None]


def prune_range_starts(
    shares: Tensor, frames: Tensor, counts: Tensor, size: int
) -> Tensor:  # (B, T)
    """For each frame, the first of the `size` nodes that most paths pass, so far as that leaves a
    way from the lattice's start to its end."""
    passed = F.pad(shares.sum(dim=3).cumsum(dim=2), (1, 0))
    starts = (passed[..., size:] - passed[..., :-size]).nan_to_num().argmax(dim=2)
    climb = (size - 1) * torch.arange(shares.size(1), device=shares.device)  # The most by frame t.
    last = (counts + 1 - size).clamp(min=0)[:, None]
    starts = starts.maximum(last - (size - 1) * (frames[:, None] - 1) + climb).minimum(climb)
    starts = starts.minimum(last).cummax(dim=1).values
    return (starts - climb).flip(1).cummax(dim=1).values.flip(1) + climb


class OnlineTransducerDecoder:
    def __init__(self, head: TextHead) -> None:
        self._head, self._frame_offset, self._tokens = head, 0, list[Token]()
        self._state: PredictorState = ()

    def __call__(self, taps: Taps) -> Sequence[Token]:
        lattices = self._head.scorer(taps)
        assert isinstance(lattices, TransducerScorer)
        self._state, origin = self._state or lattices.predictor.start(1), self._frame_offset
        for one in lattices.best_path(self._state)[0]:
            self._tokens.append(one._replace(start=origin + one.start, end=origin + one.end))
        self._frame_offset += int(lattices.lengths[0])
        return self._tokens


class TransducerSettings(TextHeadSettings):
    """Writes any number of tokens at each frame, given those before."""

    kind: str = "transducer"
    default_search = "transducer"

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
        self.decoder.check_no_attention()
        if self.band == 1:
            raise ValueError("a band of 1 leaves no room for a token. Use 2 or more, or 0.")
        if not self.band and self.simple_weight != type(self).model_fields["simple_weight"].default:
            raise ValueError("with no band there is no simple joint. Leave out simple_weight.")
        return self

    @property
    def role(self) -> SearchRole:
        return "transducer"

    def build(self, context: HeadContext) -> "TransducerHead":
        return TransducerHead(self, context)


class TransducerHead(TextHead):
    settings: TransducerSettings

    def __init__(self, settings: TransducerSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        self.blank = len(self.tokenizer)
        """It is also what the decoder reads before the first token."""
        heard, own = context.taps[self.tap].width, settings.decoder.width
        self.norm = nn.Identity() if self.tap == "encoder" else nn.LayerNorm(heard)
        self.decoder = settings.decoder.build(self.blank + 1, None)
        self.joiner = Joiner(heard, own, settings.joint_width or own, self.blank + 1, settings.band)

    def min_frames(self, target: NDArray[np.int32]) -> int:
        return max(-(-len(target) // (self.settings.band - 1)), 1) if self.settings.band else 1

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        frames, rows = (
            taps[self.tap],
            [torch.from_numpy(one) for one in self.batch_targets(taps, batch)],
        )
        targets = beside(pad_sequence(rows, batch_first=True).long(), frames.values)
        counts = frames.lengths.new_tensor(list(map(len, rows)))
        read = F.pad(targets, (1, 0), value=self.blank)
        predicted = self.decoder(read, self.decoder.init_state(len(rows), ()), ()).features
        own, simple = self.joiner.losses(frames.map(self.norm), predicted, targets, counts)
        return Loss(own + self.training * self.settings.simple_weight * simple, int(counts.sum()))

    def scorer(self, taps: Taps) -> TransducerScorer:
        return _JoinerScorer(
            self, self.joiner.hear(self.norm(taps[self.tap].values)), taps[self.tap].lengths
        )

    def online_decoder(self) -> OnlineTransducerDecoder:
        return OnlineTransducerDecoder(self)

    def export(self) -> HeadExport:
        def encode(taps: Taps) -> Tensor:
            return self.joiner.hear(self.norm(taps[self.tap].values))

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
        metadata = {"blank": self.blank, "max_frame_tokens": MAX_TOKENS_PER_FRAME}
        return HeadExport("transducer", "encoded", encode, metadata, subgraphs)


class _JoinerScorer(TransducerScorer):
    def __init__(self, head: TransducerHead, heard: Tensor, lengths: Tensor) -> None:
        predictor = NetworkPredictor(head.decoder, head.joiner.recall)
        super().__init__(head.blank, lengths.numpy(force=True), predictor)
        self._joiner, self._encoded = head.joiner, heard

    @torch.no_grad()
    def log_probs(
        self, owners: IntArray, frames: IntArray, predicted: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        heard = self._encoded[torch.from_numpy(owners[:, None]), torch.from_numpy(frames)]
        recalled = torch.from_numpy(predicted).to(heard.device)[:, None]
        log_probs: NDArray[np.float32] = self._joiner(heard, recalled).numpy(force=True)
        return log_probs
