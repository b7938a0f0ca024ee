"""wav2letter's auto-segmentation criterion (ASG; Collobert et al., 2016): its head and its loss.

ASG is like CTC, but it has no blank, learns transition scores between labels, and normalises over
whole paths. `AsgLoss` is a PyTorch loss that also works on its own. The labels and their states
are laid out by `search.scorers.AsgLabels`.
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
from sonant.model.heads import base
from sonant.model.heads.base import HeadContext, HeadExport, Loss, Metric, NoTargetError
from sonant.model.taps import Taps
from sonant.search.scorers import AsgEmissions, AsgLabels, AsgStates, FrameScores, IntArray
from sonant.text.normalizer import strip_tags
from sonant.text.tokenizer import TextProcessor, Tokenizer
from sonant.utils.devices import beside
from sonant.utils.errors import SonantError

PathReduction = Literal["logadd", "max"]

MAX_STATES = 4000
"""The time for a frame grows with the square of the number of states."""
_MIN_PAUSE_SECONDS = 0.005  # A longer gap between two segments is silence.
_SILENCE_LABELS = ("sil", "sp", "spn", "pau", "<eps>")
_STATE_TABLES = "output_index", "transition_index", "is_initial", "is_final", "allowed_transitions"


class AsgLoss(nn.Module):
    """The ASG loss: the score of all paths, minus that of the paths that spell the target.

    `transitions[to, from]` is learned, and starts at `diagonal` on its diagonal. With `garbage`,
    one more output may follow every label. With `states`, each label has that many outputs in a
    row, and state s of label n is output `s * labels + n`. `outputs` is the total number.
    `forced` and `full` say whether the target's paths, and all paths, are summed (`logadd`) or only
    the best counts (`max`).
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
        for name in _STATE_TABLES:
            self.register_buffer(name, torch.tensor(getattr(layout, name)), persistent=False)

    def forward(
        self,
        emissions: Tensor,  # (B, T, outputs), not normalised
        targets: Tensor,  # (B, L), no label twice in a row
        lengths: Tensor,  # (B,) frames
        target_lengths: Tensor,  # (B,)
    ) -> Tensor:
        """Compute the loss. It is infinite, with no gradient, for a target that does not fit."""
        on_host = (torch.as_tensor(x).cpu() for x in (targets, lengths, target_lengths))
        targets, lengths, target_lengths = on_host
        scores, transitions = self.state_scores(emissions, lengths), self.state_transitions()
        all_paths = full_connect(scores, lengths, transitions, self._full_is_max)
        target_paths = self.target_score(scores, lengths, transitions, targets, target_lengths)
        losses = (all_paths - target_paths).where(target_paths > -torch.inf, torch.inf)
        return losses if self._reduction == "none" else getattr(losses, self._reduction)()

    def state_scores(self, emissions: Tensor, lengths: Tensor) -> Tensor:
        """Return each state's score, (B, T, states), ruling out a wrong first or last state."""
        if emissions.ndim != 3 or emissions.size(2) != self.outputs:
            raise ValueError(f"emissions must be (B, T, {self.outputs}), not {emissions.shape}.")
        if lengths.shape != emissions.shape[:1] or not _all_in_range(lengths, 1, emissions.size(1)):
            raise ValueError(f"each utterance needs a length from 1 to {emissions.size(1)}.")
        scores = emissions.to(self.transitions.dtype)
        if self._layout.parts_per_label == 1:
            return scores
        time = torch.arange(scores.size(1), device=scores.device)[:, None]  # (T, 1)
        last_frame = beside(lengths, scores)[:, None, None] - 1
        is_bad_start = (time == 0) & ~self.get_buffer("is_initial")
        is_bad_end = (time == last_frame) & ~self.get_buffer("is_final")
        scores = scores.index_select(2, self.get_buffer("output_index"))
        return scores.masked_fill(is_bad_start | is_bad_end, LOG_ZERO)

    def state_transitions(self) -> Tensor:
        """Return the scores of moving between states, (to, from), with forbidden moves masked."""
        index = self.get_buffer("transition_index")
        transitions = self.transitions.index_select(0, index).index_select(1, index)
        return transitions.masked_fill(~self.get_buffer("allowed_transitions"), LOG_ZERO)

    def target_score(
        self, scores: Tensor, lengths: Tensor, transitions: Tensor, targets: Tensor, counts: Tensor
    ) -> Tensor:
        """Compute the score, (B,), of the paths that spell each target, which has `counts` labels.

        `scores` and `transitions` are those of the states.
        """
        num_labels, num_parts = self._layout.labels, self._layout.parts_per_label
        if targets.ndim != 2 or not len(targets) == len(counts) == len(scores):
            raise ValueError("targets must be (B, L), with a length for each utterance.")
        is_real = torch.arange(targets.size(1)) < counts[:, None]
        targets, top = targets.long() * is_real, num_labels - 1
        if not (_all_in_range(counts, 1, targets.size(1)) and _all_in_range(targets, 0, top)):
            raise ValueError(f"each target needs one label or more, each from 0 to {top}.")
        is_repeat = is_real[:, 1:] & (targets[:, 1:] == targets[:, :-1])
        if is_repeat.any() and not self._layout.garbage:
            raise ValueError("a target has a label twice in a row. Merge them, or use a replabel.")
        states = (targets[..., None] + num_labels * torch.arange(num_parts)).flatten(1)
        num_states = (num_parts * counts).long()
        clipped = num_states.minimum(lengths)
        totals = force_align(scores, lengths, transitions, states, clipped, self._forced_is_max)
        return totals.where(beside(num_states <= lengths, totals), -torch.inf)

    def path_loss(self, emissions: Tensor, lengths: Tensor, paths: Tensor) -> Tensor:
        """Compute the loss of a linear-chain CRF, for which each frame's state is given."""
        scores, transitions = self.state_scores(emissions, lengths), self.state_transitions()
        all_paths = full_connect(scores, lengths, transitions, self._full_is_max)
        return all_paths - path_score(scores, lengths, transitions, paths)


def _all_in_range(numbers: Tensor, low: int, high: int) -> bool:
    return bool(((numbers >= low) & (numbers <= high)).all())


class AsgTarget(NamedTuple):
    """One utterance's ASG labels."""

    labels: IntArray
    starts: NDArray[np.float64] | None = None
    """The start of each label in seconds, if the target comes from a segmentation."""


class AsgTargetBuilder:
    """Makes ASG's targets, from a transcript or from a segmentation into words or phones."""

    def __init__(self, spelling: TextProcessor, labels: AsgLabels, surround: bool | str) -> None:
        self._spelling, self._tokenizer, self._labels = spelling, spelling.tokenizer, labels
        self._silence = int(labels.silence or 0)
        self._ids = {token.strip(): i for i, token in enumerate(self._tokenizer.tokens)}
        all_start_words = all(token[0] == " " and token != " " for token in self._tokenizer.tokens)
        self._needs_separator = all_start_words and not self._tokenizer.scored_as
        self._surround = self._silence if surround else None
        if isinstance(surround, str):
            if surround not in self._ids:
                raise SonantError(f"surround: '{surround}' is no token. Name one, or true.")
            self._surround = self._ids[surround]

    def from_text(self, text: str, encode: Callable[[str], Sequence[int]]) -> AsgTarget:
        """Encode a transcript. With phone or whole-word tokens, silence separates the words."""
        if not text:  # Non-speech is all silence.
            return AsgTarget(self._labels.pack([self._silence])[0])
        words = self._tokenizer.split_words(text) if self._needs_separator else [text]
        ids = [token for word in words for token in (self._silence, *encode(word))][1:]
        if not ids:
            raise NoTargetError("the head's tokens can spell none of it. Check the transcript.")
        if self._surround is not None and ids[0] != self._surround:
            ids.insert(0, self._surround)
        if self._surround is not None and ids[-1] != self._surround:
            ids.append(self._surround)
        return AsgTarget(self._labels.pack(ids)[0])

    def from_segmentation(self, utterance: Utterance, name: str) -> AsgTarget:
        """Take the labels and their start times from the utterance's timings called `name`."""
        timed = list(self._token_starts(utterance.timings.get(name, ()), name == "words"))
        if not timed:
            known = ", ".join(utterance.timings) or "none"
            raise NoTargetError(f"it has no timings called '{name}' with speech (it has {known}).")
        labels, positions = self._labels.pack([token for token, _ in timed])
        return AsgTarget(labels, np.array([start for _, start in timed])[positions])

    def _token_starts(
        self, segments: Sequence[TimedLabel], are_words: bool
    ) -> Iterator[tuple[int, float]]:
        """Yield each token and its start in seconds. A word's tokens share its time evenly."""
        end = 0.0
        for segment in segments:
            ids = self._encode_label(segment.label, are_words)
            if ids is None:
                continue
            if ids and (segment.start > end + _MIN_PAUSE_SECONDS or (are_words and end)):
                yield self._silence, end
            end = segment.end
            times = np.linspace(segment.start, end, len(ids), endpoint=False)
            yield from zip(ids, times.tolist(), strict=True)
        if end and self._surround == self._silence:
            yield self._silence, end

    def _encode_label(self, label: str, is_word: bool) -> list[int] | None:
        """Return a segment's tokens: `None` for silence, and `[]` if phone folding drops it."""
        text = self._spelling.normalize(label)
        if not is_word:
            for form in (label, label.rstrip("012"), text):  # The digits mark ARPAbet's stress.
                if form and form in self._ids:
                    return [self._ids[form]]
            if self._tokenizer.scored_as and not self._tokenizer.oov_tokens(text):
                return self._tokenizer.encode(text)
        if not strip_tags(text) or label.lower() in _SILENCE_LABELS:
            return None
        if is_word:
            return self._tokenizer.encode(text)
        raise NoTargetError(f"'{label}' in its segmentation is no token. Check the head's units.")

    def uniform_path(self, target: AsgTarget, num_frames: int) -> IntArray:
        """Return each frame's state when all the target's states get equal time (LinSeg)."""
        states = self._labels.layout.chain(target.labels)
        return states[np.arange(num_frames) * len(states) // num_frames]

    def segmented_path(self, target: AsgTarget, num_frames: int, seconds: float) -> IntArray:
        """Return each frame's state by the target's times, scaled to follow speed perturbation."""
        assert target.starts is not None
        layout = self._labels.layout
        states = layout.chain(target.labels)
        positions = np.arange(len(states))
        bounds = np.append(target.starts, seconds) * num_frames / seconds
        starts = np.interp(positions / layout.parts_per_label, np.arange(len(bounds)), bounds)
        # However short its segment, each state keeps one frame.
        spare = np.maximum.accumulate(
            (starts.round() - positions).clip(0, num_frames - len(states))
        )
        return states[(spare + positions)[1:].searchsorted(np.arange(num_frames), "right")]


class AsgSettings(base.FrameHeadSettings):
    """wav2letter's auto-segmentation criterion (ASG), with learned transitions and no blank."""

    kind: str = "asg"
    extra_losses = ("linseg", "zeronet", "aligned", "segmented")
    extra_metrics: ClassVar = {"fer": Metric("FER {:.1f}%", can_select=False)}

    replabels: int = Field(default=2, ge=0, le=10)
    """The number of repetition labels. Label n stands for n more copies of the token before it.
    With 0, repeated tokens merge into one."""
    surround: bool | str = True
    """Whether each target starts and ends with silence, or the token to use in its place."""
    garbage: bool = False
    """Whether there is one more output, a garbage state that follows every label."""
    states: int = Field(default=1, ge=1, le=10)
    """The number of left-to-right states for each label, each with its own output."""
    forced: PathReduction = "logadd"
    """Whether the paths that spell the target are summed (`logadd`), or the best taken (`max`)."""
    full: PathReduction = "logadd"
    """Whether the normaliser sums all paths (`logadd`), or takes the best (`max`)."""
    diagonal: float = 0.0
    """The initial transition score of staying in the same state."""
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

    def labels(self, tokenizer: Tokenizer) -> AsgLabels:
        """Return the label set. The word separator token, if there is one, serves as silence."""
        silence = tokenizer.tokens.index(" ") if " " in tokenizer.tokens else len(tokenizer)
        return AsgLabels(len(tokenizer), silence, self.replabels, self.garbage, self.states)

    def num_outputs(self, tokenizer: Tokenizer) -> int:
        return self.labels(tokenizer).layout.num_outputs

    def build(self, context: HeadContext) -> "AsgHead":
        return AsgHead(self, context)


class AsgHead(base.FrameHead):
    """wav2letter's head. Besides ASG itself, it has a loss for each of wav2letter's other stages.

    - `linseg` takes a uniform segmentation as the one correct path.
    - `zeronet` does the same with zero emissions, and so trains only the transitions.
    - `aligned` is ASG's target term alone, with normalised frames and fixed transitions.
    - `segmented` takes the corpus's segmentation as the one correct path.
    """

    settings: AsgSettings

    def __init__(self, settings: AsgSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        self.labels = settings.labels(self.units)
        layout = self.labels.layout
        if layout.labels * layout.parts_per_label > MAX_STATES:
            raise SonantError(
                f"The head '{self.name}' has {len(self.units):,} tokens, and ASG takes at most "
                f"{MAX_STATES:,} states. Use a smaller vocabulary, or a CTC head."
            )
        options = settings.model_dump(include={"garbage", "states", "forced", "full", "diagonal"})
        self.criterion = AsgLoss(layout.labels, reduction="none", **options)
        self._target_builder = AsgTargetBuilder(self.spelling, self.labels, settings.surround)

    def tokenize(self, text: str, rng: np.random.Generator | None = None) -> AsgTarget:
        return self._target_builder.from_text(text, partial(super().tokenize, rng=rng))

    def target(self, utterance: Utterance) -> AsgTarget:
        if self.settings.segmentation:
            return self._target_builder.from_segmentation(utterance, self.settings.segmentation)
        return super().target(utterance)

    def min_frames(self, target: AsgTarget) -> int:
        return len(target.labels) * self.labels.layout.parts_per_label

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        emissions, lengths, criterion = self.logits(taps), taps[self.tap].lengths, self.criterion
        is_timed = self.settings.segmentation
        targets = batch.targets(self.name) if is_timed else self.batch_targets(taps, batch)
        target_lengths = torch.tensor([len(target.labels) for target in targets])
        labels = _pad_arrays([target.labels for target in targets])
        if not name:
            losses = criterion(emissions, labels, lengths, target_lengths)
        elif name == "aligned":
            scores = criterion.state_scores(emissions.log_softmax(-1), lengths)
            transitions = criterion.state_transitions().detach()
            losses = -criterion.target_score(scores, lengths, transitions, labels, target_lengths)
        else:
            if name == "segmented":
                paths = _pad_arrays(self._segmented_paths(batch, lengths))
            else:
                uniform = map(self._target_builder.uniform_path, targets, lengths.tolist())
                paths = _pad_arrays(list(uniform))
            emissions = torch.zeros_like(emissions) if name == "zeronet" else emissions
            losses = criterion.path_loss(emissions[:, : paths.size(1)], lengths, paths.to(labels))
        return self.normalize_loss(losses, lengths, target_lengths)

    def _segmented_paths(self, batch: Batch, lengths: Tensor) -> list[IntArray]:
        targets, seconds = batch.targets(self.name), [example.seconds for example in batch.examples]
        return list(map(self._target_builder.segmented_path, targets, lengths.tolist(), seconds))

    def metrics(self, taps: Taps, batch: Batch) -> dict[str, Loss]:
        """With a segmentation, compute the frame error rate (FER) of the labels."""
        if not self.settings.segmentation:
            return {}
        lengths, num_labels = taps[self.tap].lengths, self.labels.layout.labels
        hyps = [emissions.best_path() for emissions in self.scorer(taps).emissions]
        pairs = zip(hyps, self._segmented_paths(batch, lengths), strict=True)
        errors = [np.count_nonzero((hyp - ref) % num_labels) for hyp, ref in pairs]
        return {"fer": Loss(100 * torch.tensor(errors), int(lengths.sum()))}

    def transition_matrix(self) -> NDArray[np.float32]:
        """Return the scores of moving between states, (to, from), for a search."""
        return self.criterion.state_transitions().numpy(force=True)

    def scorer(self, taps: Taps) -> FrameScores:
        """Normalising each frame changes no path's rank, and turns the scores into confidences."""
        lengths, transitions = taps[self.tap].lengths, self.transition_matrix()
        scores = self.criterion.state_scores(self.logits(taps).log_softmax(dim=-1), lengths)
        rows = zip(scores.numpy(force=True), lengths.tolist(), strict=True)
        return FrameScores([AsgEmissions(row[:n], transitions, self.labels) for row, n in rows])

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
        names = [token.strip() or "(space)" for token in self.units.tokens]
        if self.labels.silence == len(self.units):
            names.append("(space)")
        names += [f"<{count}>" for count in range(1, self.settings.replabels + 1)]
        states = itertools.product(range(self.settings.states), names)
        rows = [name + "′" * part for part, name in states]
        return "ASG emissions", [*rows, "(garbage)"] if self.settings.garbage else rows


def _pad_arrays(rows: list[IntArray]) -> Tensor:
    return pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True)
