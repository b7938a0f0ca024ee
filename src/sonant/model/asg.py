"""The auto-segmentation criterion (Collobert et al., 2016), as a PyTorch loss that stands alone."""

from typing import Literal

import torch
from torch import Tensor, nn

from sonant.devices import beside
from sonant.kernels.asg import NEVER, force_align, full_connect, path_score
from sonant.kernels.asg_states import States

Join = Literal["logadd", "max"]


class AsgLoss(nn.Module):
    """The score of all paths, less that of the paths that spell the target.

    `transitions[to, from]` is learned, and starts at `diagonal` on its diagonal. With `garbage`,
    one more output may follow every label; with `states`, each label has that many outputs in a
    row, state s of label n being output `s * labels + n`. `outputs` is how many there are in all.
    `forced` and `full` say how the two terms join their paths.
    """

    def __init__(
        self,
        labels: int,
        *,
        garbage: bool = False,
        states: int = 1,
        forced: Join = "logadd",
        full: Join = "logadd",
        diagonal: float = 0.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> None:
        super().__init__()
        if {forced, full} - {"logadd", "max"} or reduction not in ("mean", "sum", "none"):
            raise ValueError("forced and full are logadd or max; reduction is mean, sum or none.")
        self._states = layout = States(labels, garbage, states)
        self._forced_is_max, self._full_is_max = forced == "max", full == "max"
        self._reduction, self.outputs = reduction, layout.outputs
        self.transitions = nn.Parameter(diagonal * torch.eye(labels * states))
        for name in ("columns", "rows", "may_start", "may_end", "may_move"):
            self.register_buffer(name, torch.tensor(getattr(layout, name)), persistent=False)

    def forward(
        self,
        emissions: Tensor,  # (B, T, outputs), not normalised
        targets: Tensor,  # (B, L), no label twice in a row
        lengths: Tensor,  # (B,) frames
        target_lengths: Tensor,  # (B,)
    ) -> Tensor:
        """An utterance with too few frames for its target has an infinite loss, and no gradient."""
        given = targets, lengths, target_lengths
        targets, lengths, target_lengths = (torch.as_tensor(one).cpu() for one in given)
        frames, moves = self._frames(emissions, lengths), self._moves()
        every = full_connect(frames, lengths, moves, self._full_is_max)
        spelt = self._force_align(frames, lengths, moves, targets, target_lengths)
        losses = (every - spelt).where(spelt > -torch.inf, torch.inf)
        return losses if self._reduction == "none" else getattr(losses, self._reduction)()

    def _frames(self, emissions: Tensor, lengths: Tensor) -> Tensor:
        """A score for each state, (B, T, K), which also rules out a wrong start or end."""
        if emissions.ndim != 3 or emissions.size(2) != self.outputs:
            raise ValueError(f"emissions must be (B, T, {self.outputs}), not {emissions.shape}.")
        if lengths.shape != emissions.shape[:1] or not _within(lengths, 1, emissions.size(1)):
            raise ValueError(f"each utterance needs a length from 1 to {emissions.size(1)}.")
        frames = emissions.to(self.transitions.dtype)
        if self._states.parts == 1:
            return frames
        time = torch.arange(frames.size(1), device=frames.device)[:, None]  # (T, 1)
        is_early = (time == 0) & ~self.get_buffer("may_start")
        is_late = (time == beside(lengths, frames)[:, None, None] - 1) & ~self.get_buffer("may_end")
        return frames.index_select(2, self.get_buffer("columns")).masked_fill(
            is_early | is_late, NEVER
        )

    def _moves(self) -> Tensor:
        rows = self.get_buffer("rows")
        moves = self.transitions.index_select(0, rows).index_select(1, rows)
        return moves.masked_fill(~self.get_buffer("may_move"), NEVER)

    def _force_align(
        self, frames: Tensor, lengths: Tensor, moves: Tensor, targets: Tensor, counts: Tensor
    ) -> Tensor:
        labels, parts = self._states.labels, self._states.parts
        if targets.ndim != 2 or not len(targets) == len(counts) == len(frames):
            raise ValueError("targets must be (B, L), with a length for each utterance.")
        is_real = torch.arange(targets.size(1)) < counts[:, None]
        targets = targets.long() * is_real
        if not (_within(counts, 1, targets.size(1)) and _within(targets, 0, labels - 1)):
            raise ValueError(f"each target needs one label or more, each from 0 to {labels - 1}.")
        if (
            is_real[:, 1:] & (targets[:, 1:] == targets[:, :-1])
        ).any() and not self._states.garbage:
            raise ValueError("a target has a label twice in a row. Merge them, or use a replabel.")
        chains = (targets[..., None] + labels * torch.arange(parts)).flatten(1)
        sizes = (parts * counts).long()
        fitting = sizes.minimum(lengths)
        scores = force_align(frames, lengths, moves, chains, fitting, self._forced_is_max)
        return scores.where(beside(sizes <= lengths, scores), -torch.inf)

    def _against(self, emissions: Tensor, lengths: Tensor, paths: Tensor) -> Tensor:
        """The loss when each frame's state is given, which is that of a linear-chain CRF."""
        frames, moves = self._frames(emissions, lengths), self._moves()
        every = full_connect(frames, lengths, moves, self._full_is_max)
        return every - path_score(frames, lengths, moves, paths)


def _within(numbers: Tensor, low: int, high: int) -> bool:
    return bool(((numbers >= low) & (numbers <= high)).all())
