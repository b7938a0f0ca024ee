"""A transducer's joint network, and its loss.

The whole lattice has B × T × U × V scores. So a joint that merely adds two sets of logits first
finds where the paths are, and the real one scores only a band around them (Kuang et al., 2022).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.devices import beside
from sonant.kernels.lattice import NEVER, sum_paths
from sonant.model.taps import Frames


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
        values, (count, height, _) = frames.zeroed(), predicted.shape
        lengths, counts = beside(frames.lengths, values), beside(counts, values)
        following = F.pad(targets, (0, 1), value=self._blank)
        classes = torch.stack(
            [torch.full_like(following, self._blank), following], 2
        )  # (B, U + 1, 2)
        simple, us = values.new_zeros(count), torch.arange(height, device=values.device)
        places = us.expand(count, values.size(1), -1)  # (B, T, S): the tokens written at each node
        if self._band:
            simple, shares = sum_paths(self._simple(values, predicted, classes), lengths, counts)
            size = min(self._band, height)
            places = band_starts(shares, lengths, counts, size)[..., None] + us[:size]
        rows = torch.arange(count, device=values.device)[:, None, None]
        nodes = (rows * height + places).flatten()
        recalled = self.recall(predicted).flatten(0, 1).index_select(0, nodes)
        log_probs = self(self.hear(values)[:, :, None], recalled.view(*places.shape, -1))
        inside = log_probs.gather(3, classes[rows, places])
        moves = inside.new_full((count, values.size(1), height, 2), NEVER)
        moves = moves.scatter(2, places[..., None].expand_as(inside), inside)
        return -sum_paths(moves, lengths, counts)[0], -simple

    def _simple(self, values: Tensor, predicted: Tensor, classes: Tensor) -> Tensor:
        """The moves under softmax(frame's logits + tokens' logits), whose sums are one product."""
        by_frame = self.by_frame["output"](values).log_softmax(dim=2)  # (B, T, V + 1)
        by_token = self.by_token["output"](predicted).log_softmax(dim=2)  # (B, U + 1, V + 1)
        sums = (by_frame.exp() @ by_token.exp().mT + 1e-30).log()
        wanted = classes.flatten(1)[:, None].expand(-1, values.size(1), -1)
        chosen = (
            by_frame.gather(2, wanted).unflatten(2, (-1, 2)) + by_token.gather(2, classes)[:, None]
        )
        return chosen - sums[..., None]


def band_starts(shares: Tensor, frames: Tensor, counts: Tensor, size: int) -> Tensor:  # (B, T)
    """For each frame, the first of the `size` nodes that most paths pass, so far as that leaves a
    way from the lattice's start to its end."""
    passed = F.pad(shares.sum(dim=3).cumsum(dim=2), (1, 0))
    starts = (passed[..., size:] - passed[..., :-size]).nan_to_num().argmax(dim=2)
    climb = (size - 1) * torch.arange(shares.size(1), device=shares.device)  # The most by frame t.
    last = (counts + 1 - size).clamp(min=0)[:, None]
    starts = starts.maximum(last - (size - 1) * (frames[:, None] - 1) + climb).minimum(climb)
    starts = starts.minimum(last).cummax(dim=1).values
    return (starts - climb).flip(1).cummax(dim=1).values.flip(1) + climb
