"""The auto-segmentation criterion (Collobert et al., 2016), as a PyTorch loss that stands alone.

ASG's targets: from a text, or from a segmentation that also gives each frame its label.

wav2letter's head: no blank, learned transitions, and a loss for each of its stages.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from sonant.corpus.batch import Batch
from sonant.corpus.utterance import TimedLabel, Utterance
from sonant.kernels.losses.asg_loss import LOG_ZERO, force_align, full_connect, path_score
from sonant.model.heads.base import (
    FrameHead,
    FrameHeadSettings,
    HeadContext,
    HeadExport,
    Loss,
    Metric,
    NoTargetError,
)
from sonant.model.taps import Taps
from sonant.search.scorers import AsgEmissions, AsgLabels, AsgStates, FrameScores, IntArray
from sonant.text.normalizer import strip_tags
from sonant.text.tokenizer import TextProcessor, Tokenizer
from sonant.utils.devices import beside
from sonant.utils.errors import SonantError

PathReduction = Literal["logadd", "max"]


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
        forced: PathReduction = "logadd",
        full: PathReduction = "logadd",
        diagonal: float = 0.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> None:
        super().__init__()
        if {forced, full} - {"logadd", "max"} or reduction not in ("mean", "sum", "none"):
            raise ValueError("forced and full are logadd or max; reduction is mean, sum or none.")
        self._layout = layout = AsgStates(labels, garbage, states)
        self._forced_is_max, self._full_is_max = forced == "max", full == "max"
        self._reduction, self.outputs = reduction, layout.num_outputs
        self.transitions = nn.Parameter(diagonal * torch.eye(labels * states))
        for name in (
            "output_index",
            "transition_index",
            "is_initial",
            "is_final",
            "allowed_transitions",
        ):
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
        frames, moves = self.state_scores(emissions, lengths), self.state_transitions()
        every = full_connect(frames, lengths, moves, self._full_is_max)
        spelt = self.target_score(frames, lengths, moves, targets, target_lengths)
        losses = (every - spelt).where(spelt > -torch.inf, torch.inf)
        return losses if self._reduction == "none" else getattr(losses, self._reduction)()

    def state_scores(self, emissions: Tensor, lengths: Tensor) -> Tensor:
        """A score for each state, (B, T, K), which also rules out a wrong start or end."""
        if emissions.ndim != 3 or emissions.size(2) != self.outputs:
            raise ValueError(f"emissions must be (B, T, {self.outputs}), not {emissions.shape}.")
        if lengths.shape != emissions.shape[:1] or not _all_in_range(lengths, 1, emissions.size(1)):
            raise ValueError(f"each utterance needs a length from 1 to {emissions.size(1)}.")
        frames = emissions.to(self.transitions.dtype)
        if self._layout.parts_per_label == 1:
            return frames
        time = torch.arange(frames.size(1), device=frames.device)[:, None]  # (T, 1)
        is_early = (time == 0) & ~self.get_buffer("is_initial")
        is_late = (time == beside(lengths, frames)[:, None, None] - 1) & ~self.get_buffer(
            "is_final"
        )
        return frames.index_select(2, self.get_buffer("output_index")).masked_fill(
            is_early | is_late, LOG_ZERO
        )

    def state_transitions(self) -> Tensor:
        rows = self.get_buffer("transition_index")
        moves = self.transitions.index_select(0, rows).index_select(1, rows)
        return moves.masked_fill(~self.get_buffer("allowed_transitions"), LOG_ZERO)

    def target_score(
        self, frames: Tensor, lengths: Tensor, moves: Tensor, targets: Tensor, counts: Tensor
    ) -> Tensor:
        labels, parts = self._layout.labels, self._layout.parts_per_label
        if targets.ndim != 2 or not len(targets) == len(counts) == len(frames):
            raise ValueError("targets must be (B, L), with a length for each utterance.")
        is_real = torch.arange(targets.size(1)) < counts[:, None]
        targets = targets.long() * is_real
        if not (
            _all_in_range(counts, 1, targets.size(1)) and _all_in_range(targets, 0, labels - 1)
        ):
            raise ValueError(f"each target needs one label or more, each from 0 to {labels - 1}.")
        if (
            is_real[:, 1:] & (targets[:, 1:] == targets[:, :-1])
        ).any() and not self._layout.garbage:
            raise ValueError("a target has a label twice in a row. Merge them, or use a replabel.")
        chains = (targets[..., None] + labels * torch.arange(parts)).flatten(1)
        sizes = (parts * counts).long()
        fitting = sizes.minimum(lengths)
        scores = force_align(frames, lengths, moves, chains, fitting, self._forced_is_max)
        return scores.where(beside(sizes <= lengths, scores), -torch.inf)

    def path_loss(self, emissions: Tensor, lengths: Tensor, paths: Tensor) -> Tensor:
        """The loss when each frame's state is given, which is that of a linear-chain CRF."""
        frames, moves = self.state_scores(emissions, lengths), self.state_transitions()
        every = full_connect(frames, lengths, moves, self._full_is_max)
        return every - path_score(frames, lengths, moves, paths)


def _all_in_range(numbers: Tensor, low: int, high: int) -> bool:
    return bool(((numbers >= low) & (numbers <= high)).all())


_MIN_PAUSE_SECONDS = 0.005
_SILENCE_LABELS = ("sil", "sp", "spn", "pau", "<eps>")


class AsgTarget(NamedTuple):
    labels: IntArray
    starts: NDArray[np.float64] | None = None
    """Of each label, in seconds, if a segmentation gives them."""


class AsgTargetBuilder:
    def __init__(self, spelling: TextProcessor, labels: AsgLabels, surround: bool | str) -> None:
        self._spelling, self._tokenizer, self._labels = spelling, spelling.tokenizer, labels
        self._silence, symbols = int(labels.silence or 0), spelling.tokenizer.tokens
        self._ids = {symbol.strip(): index for index, symbol in enumerate(symbols)}
        are_whole = all(symbol[0] == " " != symbol for symbol in symbols)
        self._needs_separator = are_whole and not spelling.tokenizer.scored_as
        self._surround = [self._silence] * bool(surround)
        if isinstance(surround, str):
            if surround not in self._ids:
                raise SonantError(f"surround: '{surround}' is no unit. Name one, or true.")
            self._surround = [self._ids[surround]]

    def from_text(self, text: str, encode: Callable[[str], Sequence[int]]) -> AsgTarget:
        """Between words of phones, and between whole words, goes the head's own silence."""
        if not text:  # Non-speech is all silence.
            return AsgTarget(self._labels.pack([self._silence])[0])
        words = self._tokenizer.split_words(text) if self._needs_separator else [text]
        if not (ids := [one for word in words for one in (self._silence, *encode(word))][1:]):
            raise NoTargetError("the head's units can spell none of it. Check the transcript.")
        before, after = (self._surround * (self._surround != [end]) for end in (ids[0], ids[-1]))
        return AsgTarget(self._labels.pack([*before, *ids, *after])[0])

    def from_segmentation(self, utterance: Utterance, name: str) -> AsgTarget:
        if not (
            timed := list(self._token_starts(utterance.timings.get(name, ()), name == "words"))
        ):
            known = ", ".join(utterance.timings) or "none"
            raise NoTargetError(f"it has no timings called '{name}' with speech (it has {known}).")
        labels, places = self._labels.pack([unit for unit, _ in timed])
        return AsgTarget(labels, np.array([start for _, start in timed])[places])

    def _token_starts(
        self, segments: Sequence[TimedLabel], are_words: bool
    ) -> Iterator[tuple[int, float]]:
        """A word's units share its time evenly."""
        end = 0.0
        for segment in segments:
            if (ids := self._encode_label(segment.label, are_words)) is None:
                continue
            if ids and (segment.start > end + _MIN_PAUSE_SECONDS or (are_words and end)):
                yield self._silence, end
            times = np.linspace(segment.start, end := segment.end, len(ids), endpoint=False)
            yield from zip(ids, times.tolist(), strict=True)
        if end and self._surround == [self._silence]:
            yield self._silence, end

    def _encode_label(self, label: str, is_word: bool) -> list[int] | None:
        """`None` for silence, and none for a phone that folding deletes."""
        text = self._spelling.normalize(label)
        forms = () if is_word else (label, label.rstrip("012"), text)
        if own := [self._ids[form] for form in forms if form and form in self._ids]:
            return own[:1]
        if self._tokenizer.scored_as and not is_word and not self._tokenizer.oov_tokens(text):
            return self._tokenizer.encode(text)
        if not strip_tags(text) or label.lower() in _SILENCE_LABELS:
            return None
        if is_word:
            return self._tokenizer.encode(text)
        raise NoTargetError(f"'{label}' in its segmentation is no unit. Check the head's units.")

    def uniform_path(self, target: AsgTarget, frames: int) -> IntArray:
        """Each frame's state, when all get equal time."""
        chain = self._labels.layout.chain(target.labels)
        return chain[np.arange(frames) * len(chain) // frames]

    def segmented_path(self, target: AsgTarget, frames: int, seconds: float) -> IntArray:
        """Times count as shares of the whole, and so follow a change of speed."""
        assert target.starts is not None
        chain = self._labels.layout.chain(target.labels)
        bounds, places = np.append(target.starts, seconds) * frames / seconds, np.arange(len(chain))
        starts = np.interp(
            places / self._labels.layout.parts_per_label, np.arange(len(bounds)), bounds
        )
        # However short its segment, each state keeps a frame.
        spare = np.maximum.accumulate((starts.round() - places).clip(0, frames - len(chain)))
        return chain[(spare + places)[1:].searchsorted(np.arange(frames), "right")]


MAX_STATES = 4000
"""A frame costs the square of their number."""


class AsgSettings(FrameHeadSettings):
    """wav2letter's auto segmentation criterion, with learned transitions and no blank."""

    kind: str = "asg"
    extra_losses: ClassVar[tuple[str, ...]] = ("linseg", "zeronet", "aligned", "segmented")
    extra_metrics: ClassVar = {"fer": Metric("FER {:.1f}%", can_select=False)}

    replabels: int = Field(default=2, ge=0, le=10)
    """Labels that each stand for so many more copies of the unit before. With 0, copies merge."""
    surround: bool | str = True
    """Whether a target starts and ends with silence, or the unit that it does with."""
    garbage: bool = False
    """One more output, which follows every label."""
    states: int = Field(default=1, ge=1, le=10)
    """Outputs in a row for each label."""
    forced: PathReduction = "logadd"
    """How the paths that spell the target are joined."""
    full: PathReduction = "logadd"
    """How all paths are joined."""
    diagonal: float = 0.0
    """Where the transitions' diagonal starts."""
    segmentation: str | None = None
    """The name of the corpus's timings to take the targets from, such as `words` or `phones`."""

    @model_validator(mode="after")
    def _check_states(self) -> Self:
        AsgStates(1, self.garbage, self.states)
        return self

    def validate_loss(self, name: str) -> str | None:
        if name == "segmented" and not self.segmentation:
            return "it needs the head's segmentation. Name one, such as segmentation: phones."
        return None

    def labels(self, units: Tokenizer) -> AsgLabels:
        gap = units.tokens.index(" ") if " " in units.tokens else len(units)
        return AsgLabels(len(units), gap, self.replabels, self.garbage, self.states)

    def num_outputs(self, units: Tokenizer) -> int:
        return self.labels(units).layout.num_outputs

    def build(self, context: HeadContext) -> "AsgHead":
        return AsgHead(self, context)


class AsgHead(FrameHead):
    def __init__(self, settings: AsgSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        self._settings, self.labels = settings, settings.labels(self.tokenizer)
        layout = self.labels.layout
        if layout.labels * layout.parts_per_label > MAX_STATES:
            reason = f"ASG takes at most {MAX_STATES:,} states. Use fewer units, or a CTC head."
            raise SonantError(f"The head '{self.name}' has {len(self.tokenizer):,} units. {reason}")
        options = settings.model_dump(include={"garbage", "states", "forced", "full", "diagonal"})
        self.criterion = AsgLoss(layout.labels, reduction="none", **options)
        self._target_builder = AsgTargetBuilder(self.spelling, self.labels, settings.surround)

    def tokenize(self, text: str, rng: np.random.Generator | None = None) -> AsgTarget:
        return self._target_builder.from_text(text, partial(super().tokenize, rng=rng))

    def target(self, utterance: Utterance) -> AsgTarget:
        name = self._settings.segmentation
        return (
            self._target_builder.from_segmentation(utterance, name)
            if name
            else super().target(utterance)
        )

    def min_frames(self, target: AsgTarget) -> int:
        return len(target.labels) * self.labels.layout.parts_per_label

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        emissions, lengths, criterion = self.logits(taps), taps[self.tap].lengths, self.criterion
        is_timed = self._settings.segmentation
        targets = batch.targets(self.name) if is_timed else self.batch_targets(taps, batch)
        counts = torch.tensor([len(target.labels) for target in targets])
        labels = _pad_arrays([target.labels for target in targets])
        if not name:
            values = criterion(emissions, labels, lengths, counts)
        elif name == "aligned":
            frames, moves = (
                criterion.state_scores(emissions.log_softmax(-1), lengths),
                criterion.state_transitions(),
            )
            values = -criterion.target_score(frames, lengths, moves.detach(), labels, counts)
        else:
            even = map(self._target_builder.uniform_path, targets, lengths.tolist())
            paths = _pad_arrays(
                self._segmented_paths(batch, lengths) if name == "segmented" else [*even]
            )
            emissions = torch.zeros_like(emissions) if name == "zeronet" else emissions
            values = criterion.path_loss(emissions[:, : paths.size(1)], lengths, paths.to(labels))
        return self.normalize_loss(values, lengths, counts)

    def _segmented_paths(self, batch: Batch, lengths: Tensor) -> list[IntArray]:
        seconds = [example.seconds for example in batch.examples]
        return [
            *map(
                self._target_builder.segmented_path,
                batch.targets(self.name),
                lengths.tolist(),
                seconds,
            )
        ]

    def metrics(self, taps: Taps, batch: Batch) -> dict[str, Loss]:
        if not self._settings.segmentation:
            return {}
        lengths, labels = taps[self.tap].lengths, self.labels.layout.labels
        pairs = zip(self.scorer(taps).emissions, self._segmented_paths(batch, lengths), strict=True)
        wrong = [np.count_nonzero((one.best_path() - given) % labels) for one, given in pairs]
        return {"fer": Loss(100 * torch.tensor(wrong), int(lengths.sum()))}

    def transition_matrix(self) -> NDArray[np.float32]:  # (to, from)
        return self.criterion.state_transitions().numpy(force=True)

    def scorer(self, taps: Taps) -> FrameScores:
        """Normalising each frame changes no path's rank, and makes the scores confidences."""
        lengths, moves = taps[self.tap].lengths, self.transition_matrix()
        frames = self.criterion.state_scores(self.logits(taps).log_softmax(dim=-1), lengths)
        rows = zip(frames.numpy(force=True), lengths.tolist(), strict=True)
        return FrameScores([AsgEmissions(own[:length], moves, self.labels) for own, length in rows])

    def export(self) -> HeadExport:
        output_map, layout = self.labels.output_map, self.labels.layout

        def state_log_probs(taps: Taps) -> Tensor:
            return self.logits(taps).log_softmax(dim=-1)[..., torch.tensor(layout.output_index)]

        metadata = {
            "state_units": output_map.token_ids.tolist(),
            "state_copies": output_map.repeats.tolist(),
            "may_start": layout.is_initial.tolist(),
            "may_end": layout.is_final.tolist(),
        }
        constants = {"transitions": torch.tensor(self.transition_matrix())}
        return HeadExport("asg", "log_probs", state_log_probs, metadata, constants=constants)

    def heatmap_labels(self) -> tuple[str, list[str]]:
        names = [
            *map(str.strip, self.tokenizer.tokens),
            *[""] * (self.labels.silence == len(self.tokenizer)),
        ]
        names += [f"<{count}>" for count in range(1, self._settings.replabels + 1)]
        parts = itertools.product(range(self._settings.states), names)
        rows = [(name or "(space)") + "′" * part for part, name in parts]
        return "ASG emissions", rows + ["(garbage)"] * self._settings.garbage


def _pad_arrays(rows: list[IntArray]) -> Tensor:
    return pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True)
