"""wav2letter's head: no blank, learned transitions, and a loss for each of its stages."""

import itertools
from collections.abc import Iterator
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sonant.corpus.batching import Batch
from sonant.corpus.utterance import Timed, Utterance
from sonant.errors import SonantError
from sonant.kernels.asg_states import Ints, States
from sonant.model.asg import AsgLoss, Join
from sonant.model.heads.base import HeadContext, Loss, NoTargetError
from sonant.model.heads.frames import FrameHead, FrameHeadSettings
from sonant.model.taps import Taps
from sonant.search.asg import AsgEmissions, Labels
from sonant.search.emissions import FrameScores
from sonant.text.policy import without_tags
from sonant.text.units import Units

MAX_STATES = 4000
"""A frame costs the square of their number."""
_SHORTEST_PAUSE = 0.005
_SILENCES = ("sil", "sp", "spn", "pau", "<eps>")


class AsgSettings(FrameHeadSettings):
    kind: str = "asg"
    losses: ClassVar[tuple[str, ...]] = ("linseg", "zeronet", "aligned", "segmented")

    replabels: int = Field(default=2, ge=0, le=10)
    """Labels that each stand for so many more copies of the unit before. With 0, copies merge."""
    surround: bool | str = True
    """Whether a target starts and ends with silence, or the unit that it does with."""
    garbage: bool = False
    states: int = Field(default=1, ge=1, le=10)
    forced: Join = "logadd"
    full: Join = "logadd"
    diagonal: float = 0.0
    segmentation: str | None = None
    """The name of the corpus's timings to take the targets from, such as `words` or `phones`."""

    @model_validator(mode="after")
    def _check_states(self) -> Self:
        States(1, self.garbage, self.states)
        return self

    def check_loss(self, name: str) -> str | None:
        if name == "segmented" and not self.segmentation:
            return "it needs the head's segmentation. Name one, such as segmentation: phones."
        return None

    def labels(self, units: Units) -> Labels:
        gap = units.symbols.index(" ") if " " in units.symbols else len(units)
        return Labels(len(units), gap, self.replabels, self.garbage, self.states)

    def outputs(self, units: Units) -> int:
        return self.labels(units).layout.outputs

    def build(self, context: HeadContext) -> "AsgHead":
        return AsgHead(self, context)


class Target(NamedTuple):
    labels: Ints
    starts: NDArray[np.float64] | None = None
    """Of each label, in seconds, if a segmentation gives them."""


class AsgHead(FrameHead):
    def __init__(self, settings: AsgSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        self._settings, self._labels = settings, settings.labels(self.units)
        layout, self._gap = self._labels.layout, int(self._labels.gap or 0)
        if layout.labels * layout.parts > MAX_STATES:
            reason = f"ASG takes at most {MAX_STATES:,} states. Use fewer units, or a CTC head."
            raise SonantError(f"The head '{self.name}' has {len(self.units):,} units. {reason}")
        options = settings.model_dump(include={"garbage", "states", "forced", "full", "diagonal"})
        self.criterion = AsgLoss(layout.labels, reduction="none", **options)
        self._ids = {symbol.strip(): index for index, symbol in enumerate(self.units.symbols)}
        are_whole = all(symbol[0] == " " != symbol for symbol in self.units.symbols)
        self._is_parted = are_whole and not self.units.scored_as
        self._edge = [self._gap] * bool(settings.surround)
        if isinstance(settings.surround, str):
            if settings.surround not in self._ids:
                raise SonantError(f"surround: '{settings.surround}' is no unit. Name one, or true.")
            self._edge = [self._ids[settings.surround]]

    def spell(self, text: str, rng: np.random.Generator | None = None) -> Target:
        """Between words of phones, and between whole words, goes the head's own silence."""
        words = self.units.words_of(text) if self._is_parted else [text]
        ids = [
            one for word in words for one in (self._gap, *super(AsgHead, self).spell(word, rng))
        ][1:]
        if not ids:
            raise NoTargetError("the head's units can spell none of it. Check the transcript.")
        before, after = (self._edge * (self._edge != [end]) for end in (ids[0], ids[-1]))
        return Target(self._labels.pack([*before, *ids, *after])[0])

    def target(self, utterance: Utterance) -> Target:
        if not (name := self._settings.segmentation):
            return super().target(utterance)
        if not (timed := list(self._timed_units(utterance.timings.get(name, ()), name == "words"))):
            known = ", ".join(utterance.timings) or "none"
            raise NoTargetError(
                f"it has no timings called '{name}' in the head's units (it has {known})."
            )
        labels, places = self._labels.pack([unit for unit, _ in timed])
        return Target(labels, np.array([start for _, start in timed])[places])

    def _timed_units(
        self, segments: tuple[Timed, ...], are_words: bool
    ) -> Iterator[tuple[int, float]]:
        """A word's units share its time evenly."""
        end = 0.0
        for segment in segments:
            if (ids := self._units_of(segment.label, are_words)) is None:
                continue
            if ids and (segment.start > end + _SHORTEST_PAUSE or (are_words and end)):
                yield self._gap, end
            times = np.linspace(segment.start, end := segment.end, len(ids), endpoint=False)
            yield from zip(ids, times.tolist(), strict=True)
        if end and self._settings.surround is True:
            yield self._gap, end

    def _units_of(self, label: str, is_word: bool) -> list[int] | None:
        """`None` for silence, and none for a phone that folding deletes."""
        text = self.spelling.normalise(label)
        forms = () if is_word else (label, label.rstrip("012"), text)
        if own := [self._ids[form] for form in forms if form and form in self._ids]:
            return own[:1]
        if self.units.scored_as and not is_word and not self.units.unknown(text):
            return self.units.encode(text)
        if not without_tags(text) or label.lower() in _SILENCES:
            return None
        if is_word:
            return self.units.encode(text)
        raise NoTargetError(f"'{label}' in its segmentation is no unit. Check the head's units.")

    def min_frames(self, target: Target) -> int:
        return len(target.labels) * self._labels.layout.parts

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        emissions, lengths, criterion = self.scores(taps), taps[self.tap].lengths, self.criterion
        targets = (
            batch.targets(self.name) if self._settings.segmentation else self.tokens(taps, batch)
        )
        counts = torch.tensor([len(target.labels) for target in targets]).to(lengths)
        labels = _padded([target.labels for target in targets]).to(lengths.device)
        if not name:
            values = criterion(emissions, labels, lengths, counts)
        elif name == "aligned":
            frames = criterion._frames(emissions.log_softmax(dim=-1), lengths)
            values = -criterion._force_align(
                frames, lengths, criterion._moves().detach(), labels, counts
            )
        else:
            paths = self._paths(targets, lengths, batch, is_even=name != "segmented")
            emissions = torch.zeros_like(emissions) if name == "zeronet" else emissions
            values = criterion._against(emissions[:, : paths.size(1)], lengths, paths)
        return self.normalised(values, lengths, counts)

    def _paths(self, targets: list[Target], lengths: Tensor, batch: Batch, is_even: bool) -> Tensor:
        """Each frame's state. Times are shares of the whole, and so follow a change of speed."""
        paths, parts = [], self._labels.layout.parts
        for target, length, example in zip(targets, lengths.tolist(), batch.examples, strict=True):
            chain = self._labels.layout.chain(target.labels)
            places = np.arange(len(chain))
            if is_even or target.starts is None:
                starts = -(-places * length // len(chain))
            else:
                bounds = np.append(target.starts, example.seconds) * length / example.seconds
                starts = (
                    np.interp(places / parts, np.arange(len(bounds)), bounds).round().astype(int)
                )
                # However short its segment, each state keeps a frame.
                starts = (
                    np.maximum.accumulate((starts - places).clip(0, length - len(chain))) + places
                )
            paths.append(chain[starts[1:].searchsorted(np.arange(length), "right")])
        return _padded(paths).to(lengths.device)

    def measures(self, taps: Taps, batch: Batch) -> dict[str, Loss]:
        if not self._settings.segmentation:
            return {}
        lengths, labels = taps[self.tap].lengths, self._labels.layout.labels
        given = self._paths(batch.targets(self.name), lengths, batch, is_even=False).tolist()
        pairs = zip(self.scorer(taps).emissions, given, strict=True)
        wrong = [
            ((one.best_path() - path[: len(one.frames)]) % labels != 0).sum() for one, path in pairs
        ]
        return {"fer": Loss(100 * torch.tensor(wrong), int(lengths.sum()))}

    def scorer(self, taps: Taps) -> FrameScores:
        """Normalising each frame changes no path's rank, and makes the scores confidences."""
        lengths, moves = taps[self.tap].lengths, self.criterion._moves().numpy(force=True)
        frames = self.criterion._frames(self.scores(taps).log_softmax(dim=-1), lengths)
        rows = zip(frames.numpy(force=True), lengths.tolist(), strict=True)
        return FrameScores(
            [AsgEmissions(own[:length], moves, self._labels) for own, length in rows]
        )

    def pictured(self) -> tuple[str, list[str]]:
        names = [*map(str.strip, self.units.symbols), *[""] * (self._gap == len(self.units))]
        names += [f"<{count}>" for count in range(1, self._settings.replabels + 1)]
        parts = itertools.product(range(self._settings.states), names)
        rows = [(name or "(space)") + "′" * part for part, name in parts]
        return "ASG emissions", rows + ["(garbage)"] * self._settings.garbage


def _padded(rows: list[Ints]) -> Tensor:
    return pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True)
