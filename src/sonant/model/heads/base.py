"""What a head provides: targets, losses and, if it transcribes, a scorer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from sonant.corpus.batching import Batch
from sonant.corpus.utterance import Utterance
from sonant.model.taps import Tap, Taps
from sonant.search.base import Role, Scorer
from sonant.search.emissions import Token
from sonant.seeds import derive_rng
from sonant.settings import Component, Document
from sonant.text import phones, tokens  # noqa: F401 (they register their kinds of units)
from sonant.text.policy import TextPolicy
from sonant.text.units import Spelling, UnitsSettings


@dataclass(frozen=True)
class Loss:
    """Kept for each utterance, so that one which goes wrong can be named."""

    values: Tensor  # (B,)
    count: int
    """What their sum is divided by: the batch's tokens, frames or utterances."""
    figures: Mapping[str, float | Tensor] = field(default_factory=dict)
    """Anything else that training is to log about the batch."""

    def mean(self) -> Tensor:
        return self.values.sum() / max(self.count, 1)


@dataclass(frozen=True)
class Picture:
    """What a head made of one utterance, for the report."""

    title: str
    rows: Sequence[str]
    values: NDArray[np.float32]  # (rows, T), from 0 to 1


class NoTargetError(Exception):
    """An utterance lacks what a head learns from. The message says what, and what to do."""


@dataclass(frozen=True)
class HeadContext:
    """All that a head is built from, besides its settings."""

    name: str
    taps: Mapping[str, Tap]
    policy: TextPolicy
    inventory: Document
    """What `HeadSettings.learn` found in the training data."""
    hop_seconds: float
    """The length of the frames that strides count."""


class HeadSettings(Component):
    """What reads a tap, and offers losses."""

    losses: ClassVar[tuple[str, ...]] = ()
    """Further losses, which recipes call `HEAD.LOSS`. The main one is just `HEAD`."""
    measured: ClassVar[tuple[str, ...]] = ()
    """Those of its `measures` that can select a model."""
    needs_masks: ClassVar[bool] = False
    """Whether it learns from frames that the model's `masking` has hidden."""
    learns_groups: ClassVar[bool] = False
    """Whether it tells groups apart, which is no part of adapting to one."""

    tap: str = "encoder"
    """What it reads: `encoder`, `middle`, `layerN` or `frontend`."""

    def learn(self, utterances: Sequence[Utterance], policy: TextPolicy) -> Document:
        """Whatever the head's shape depends on, such as its units, as JSON for the model file."""
        return {}

    def inherit(
        self, inventory: Document, utterances: Sequence[Utterance], policy: TextPolicy
    ) -> Document | None:
        """An earlier model's inventory, if it can serve for these utterances or be made to."""
        return inventory if inventory == self.learn(utterances, policy) else None

    def check_loss(self, name: str) -> str | None:
        """Why one of its losses cannot be used with these settings, if it cannot."""
        return None

    def implied(self) -> Document:
        """Settings that follow from the files that it names, for those that a recipe leaves out."""
        return {}

    def follows(self) -> str | None:
        """The label whose utterances are a conversation, if it carries a state through those."""
        return None

    def build(self, context: HeadContext) -> "Head":
        raise NotImplementedError


class Head(nn.Module):
    def __init__(self, settings: HeadSettings, context: HeadContext) -> None:
        super().__init__()
        self.name, self.tap = context.name, settings.tap
        self.frame_seconds = context.hop_seconds * context.taps[self.tap].stride
        self.carried_tap = f"carried/{self.name}"
        """Where the state that it carries is found, unless every conversation is just starting."""

    def meet(self, heads: Mapping[str, "Head"]) -> None:
        """Find any other head that it consults, once all are built."""

    def read_files(self, taken: HeadSettings | None = None) -> None:
        """Take whatever weights it starts a new run with from the files that it names. If it has
        the weights of an earlier head, it leaves out the files that that one named too."""

    def expect(self, utterances: Iterable[Utterance]) -> None:
        """Get ready for their targets, where that is quicker for all at once than one by one."""

    def target(self, utterance: Utterance) -> Any:
        """What `loss` will find in `batch.targets(self.name)`. May raise `NoTargetError`."""
        return None

    def check_training(self, utterance: Utterance) -> None:
        """Raise `NoTargetError` if it lacks something that only training needs."""

    def min_frames(self, target: Any) -> int:
        """The fewest frames of its tap in which `target` fits."""
        return 1

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        """The loss called `name`, which is empty for the main one."""
        raise NotImplementedError

    def review(self, figures: Mapping[str, float]) -> None:
        """See its main loss's figures after an update, which is when they are known."""

    def measures(self, taps: Taps, batch: Batch) -> dict[str, Loss]:
        """Further figures for validation to report, by name."""
        return {}

    def carried(self, taps: Taps, batch: Batch | None) -> Tensor:  # (B, S)
        """Its state after the batch's transcripts, or with no batch, after what it hears."""
        raise NotImplementedError

    def picture(self, taps: Taps) -> Picture | None:
        """Of the one utterance in `taps`."""
        return None


class TextHeadSettings(HeadSettings):
    transcribes: ClassVar[bool] = True
    """A language model only predicts text."""

    units: UnitsSettings = UnitsSettings.parse("char")
    transcript: str = "text"
    """Which transcript it learns: the main one, or any other column or label."""

    @property
    def role(self) -> Role:
        return "other"

    def learn(self, utterances: Sequence[Utterance], policy: TextPolicy) -> Document:
        texts = self._texts(utterances, policy)
        if not texts:
            raise NoTargetError(
                f"no utterance has a transcript called '{self.transcript}'. "
                "Add a column of that name to the data."
            )
        return self.units.learn(texts, policy).state()

    def inherit(
        self, inventory: Document, utterances: Sequence[Utterance], policy: TextPolicy
    ) -> Document | None:
        units = self.units.restore(inventory, policy)
        if not any(map(units.unknown, texts := self._texts(utterances, policy))):
            return inventory
        extended = self.units.extend(units, texts, policy)
        return extended.state() if extended else None

    def _texts(self, utterances: Sequence[Utterance], policy: TextPolicy) -> list[str]:
        written = (utterance.transcript(self.transcript) or "" for utterance in utterances)
        return [text for one in written if (text := self.units.normalise(one, policy))]


class TextHead(Head):
    """A head that writes text."""

    def __init__(self, settings: TextHeadSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        self.settings, self.context = settings, context
        self.units = settings.units.restore(context.inventory, context.policy)
        self.spelling = Spelling(context.policy, self.units, settings.transcript)

    def writes(self) -> object:
        """Equal for heads whose tokens and frames mean the same."""
        return self.units.symbols, self.spelling.transcript, self.context.taps[self.tap].stride

    def text(self, utterance: Utterance) -> str:
        """Its transcript for this head, normalised."""
        return self.spelling.normalise(utterance.transcript(self.spelling.transcript) or "")

    def expect(self, utterances: Iterable[Utterance]) -> None:
        self.units.expect(map(self.text, utterances))

    def reference(self, utterance: Utterance) -> str | None:
        """What this head's output is scored against, if the corpus has it."""
        return self.spelling.reference(utterance.transcript(self.spelling.transcript))

    def spell(self, text: str, rng: np.random.Generator | None = None) -> Any:
        """The target for normalised text. With `rng`, it may be any of the ways to spell it."""
        return np.array(self.units.vary(text, rng) if rng else self.units.encode(text), np.int32)

    def target(self, utterance: Utterance) -> Any:
        if not (text := self.text(utterance)):
            name = self.spelling.transcript
            raise NoTargetError(f"its transcript ('{name}') has no words. Add them.")
        return self.spell(text)

    def tokens(self, taps: Taps, batch: Batch) -> list[Any]:
        """The batch's targets. In training, units that can vary are drawn afresh each pass."""
        targets = batch.targets(self.name)
        for row, seed in enumerate(batch.seeds if self.units.can_vary else ()):
            text = self.text(batch.examples[row].utterance)
            drawn = self.spell(text, derive_rng(seed, self.name))
            if self.min_frames(drawn) <= taps[self.tap].lengths[row]:
                targets[row] = drawn
        return targets

    def scorer(self, taps: Taps) -> Scorer:
        raise NotImplementedError

    def follower(self) -> Callable[[Taps], Sequence[Token]] | None:
        """If it can write before an utterance ends: from each chunk in turn, the tokens so far."""
        return None
