"""What a head provides: targets, losses and, if it transcribes, a scorer.

Greedy decoding that goes on from where it was, as each chunk of an utterance arrives.

What the heads that score every frame have in common.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sonant.corpus.batch import Batch
from sonant.corpus.utterance import Utterance
from sonant.model.taps import Tap, Taps
from sonant.search.base import SearchSettings
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import Emissions, Scorer, SearchRole, Token, get_emissions
from sonant.text import (
    phones,  # noqa: F401 (they register their kinds of units)
)
from sonant.text.normalizer import TextPolicy
from sonant.text.tokenizer import TextProcessor, Tokenizer, TokenizerSettings
from sonant.utils.devices import beside
from sonant.utils.errors import SonantError
from sonant.utils.seeds import derive_rng
from sonant.utils.settings import Component, RawConfig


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
class Metric:
    """How a validation metric is printed and compared."""

    template: str
    """A format string for its value, such as `"WER {:.1f}%"`."""
    higher_is_better: bool = False
    can_select: bool = True
    """Whether `validation.metric` may name it, to choose the best model."""
    is_shown: bool = True
    """Whether the progress line prints it even when it does not choose the best model."""


ACCURACY = Metric("accuracy {:.1f}%", higher_is_better=True, is_shown=False)
_ERROR_RATES = {
    "per": Metric("PER {:.1f}%", can_select=False),
    "wer": Metric("WER {:.1f}%"),
    "cer": Metric("CER {:.1f}%"),
}
_BLEU = Metric("BLEU {:.1f}", higher_is_better=True, is_shown=False)


@dataclass(frozen=True)
class TrainingFacts:
    """What is known about a new run when its heads propose their defaults."""

    main_head: str
    median_chars: float
    """The median length of the training transcripts, in characters."""
    budget_minutes: float | None
    group_by: str | None
    """The label that groups the utterances, such as `accent`, if the recipe names one."""


TensorDict = dict[str, Tensor]


class Subgraph(NamedTuple):
    """A function that is exported as a graph of its own, such as one step of a decoder."""

    function: Callable[[TensorDict], TensorDict]
    examples: Sequence[TensorDict]
    """Inputs to call it with. The first is traced, and an axis is dynamic if the others differ."""


@dataclass(frozen=True)
class HeadExport:
    """What a head adds to an exported model."""

    kind: str
    """Tells a runtime how to decode the outputs."""
    output_name: str
    compute: Callable[[Taps], Tensor]
    """Computes the main graph's output, (B, T, D)."""
    metadata: RawConfig
    subgraphs: dict[str, Subgraph] = field(default_factory=dict)
    constants: TensorDict = field(default_factory=dict)
    """Further outputs of the main graph, which do not depend on its input."""


def name_tensors(prefix: str, tensors: Sequence[Tensor]) -> TensorDict:
    """Name the tensors `PREFIX0`, `PREFIX1` and so on, as a graph's inputs or outputs."""
    return {f"{prefix}{index}": tensor for index, tensor in enumerate(tensors)}


def select_tensors(prefix: str, tensors: TensorDict) -> tuple[Tensor, ...]:
    """Return the tensors that `name_tensors` named with this prefix, in order."""
    return tuple(tensor for name, tensor in tensors.items() if name.startswith(prefix))


def decoder_step_examples(
    step: Callable[[TensorDict], TensorDict], initial: TensorDict, batch_size: int, start_id: int
) -> list[TensorDict]:
    """Return example inputs for the first three steps of a decoder, the latest step first."""
    examples = [{"tokens": torch.full([batch_size], start_id)} | initial]
    for _ in range(2):
        state = name_tensors("state", select_tensors("next_state", step(examples[0])))
        tokens = torch.randint(start_id + 1, [batch_size])
        examples.insert(0, examples[0] | {"tokens": tokens} | state)
    return examples


@dataclass(frozen=True)
class Heatmap:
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
    inventory: RawConfig
    """What `HeadSettings.learn` found in the training data."""
    hop_seconds: float
    """The length of the frames that strides count."""


class HeadSettings(Component):
    """What reads a tap, and offers losses."""

    extra_losses: ClassVar[tuple[str, ...]] = ()
    """Further losses, which recipes call `HEAD.LOSS`. The main one is just `HEAD`."""
    extra_metrics: ClassVar[Mapping[str, Metric]] = {}
    """Describes what `Head.metrics` and `Head.derived_metrics` return, by name."""
    needs_masks: ClassVar[bool] = False
    """Whether it learns from frames that the model's `masking` has hidden."""
    is_group_classifier: ClassVar[bool] = False
    """Whether it tells groups apart, which is no part of adapting to one."""

    tap: str = "encoder"
    """What it reads: `encoder`, `middle`, `layerN` or `frontend`."""

    @property
    def metrics(self) -> dict[str, Metric]:
        """All the metrics that validation may report for the head, in the order to print them."""
        return {**self.extra_metrics, "loss": Metric("loss {:.3f}")}

    @property
    def selection_metrics(self) -> list[str]:
        """The names of the metrics that can choose the best model."""
        return [name for name, metric in self.metrics.items() if metric.can_select]

    def propose_defaults(self, name: str, facts: TrainingFacts) -> RawConfig:
        """Return the part of a recipe that suits this head, which the recipe calls `name`.

        The proposal fills only the keys that the user has left out.
        """
        return {}

    def learn(self, utterances: Sequence[Utterance], policy: TextPolicy) -> RawConfig:
        """Whatever the head's shape depends on, such as its units, as JSON for the model file."""
        return {}

    def reuse_inventory(
        self, inventory: RawConfig, utterances: Sequence[Utterance], policy: TextPolicy
    ) -> RawConfig | None:
        """An earlier model's inventory, if it can serve for these utterances or be made to."""
        return inventory if inventory == self.learn(utterances, policy) else None

    def validate_loss(self, name: str) -> str | None:
        """Why one of its losses cannot be used with these settings, if it cannot."""
        return None

    def defaults_from_files(self) -> RawConfig:
        """Settings that follow from the files that it names, for those that a recipe leaves out."""
        return {}

    def conversation_label(self) -> str | None:
        """The label whose utterances are a conversation, if it carries a state through those."""
        return None

    def build(self, context: HeadContext) -> "Head":
        raise NotImplementedError


class Head(nn.Module):
    def __init__(self, settings: HeadSettings, context: HeadContext) -> None:
        super().__init__()
        self.name, self.tap = context.name, settings.tap
        self.frame_seconds = context.hop_seconds * context.taps[self.tap].stride
        self.carryover_tap = f"carried/{self.name}"
        """Where the state that it carries is found, unless every conversation is just starting."""

    def link_heads(self, heads: Mapping[str, "Head"]) -> None:
        """Find any other head that it consults, once all are built."""

    def init_weights(self) -> None:
        """Adjust the random weights of a new run, before any pretrained weights are loaded."""

    def load_init_weights(self, taken: HeadSettings | None = None) -> None:
        """Take whatever weights it starts a new run with from the files that it names. If it has
        the weights of an earlier head, it leaves out the files that that one named too."""

    def prepare_targets(self, utterances: Iterable[Utterance]) -> None:
        """Get ready for their targets, where that is quicker for all at once than one by one."""

    def target(self, utterance: Utterance) -> Any:
        """What `loss` will find in `batch.targets(self.name)`. May raise `NoTargetError`."""
        return None

    def check_trainable(self, utterance: Utterance) -> None:
        """Raise `NoTargetError` if it lacks something that only training needs."""

    def min_frames(self, target: Any) -> int:
        """The fewest frames of its tap in which `target` fits."""
        return 1

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        """The loss called `name`, which is empty for the main one."""
        raise NotImplementedError

    def after_update(self, figures: Mapping[str, float]) -> None:
        """See its main loss's figures after an update, which is when they are known."""

    def metrics(self, taps: Taps, batch: Batch) -> dict[str, Loss]:
        """Further figures for validation to report, by name."""
        return {}

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """Compute further metrics from the means of the loss and `metrics` over a whole set."""
        return {}

    def carryover_state(self, taps: Taps, batch: Batch | None) -> Tensor:  # (B, S)
        """Its state after the batch's transcripts, or with no batch, after what it hears."""
        raise NotImplementedError

    def heatmap(self, taps: Taps) -> Heatmap | None:
        """Of the one utterance in `taps`."""
        return None


class TextHeadSettings(HeadSettings):
    transcribes: ClassVar[bool] = True
    """A language model only predicts text."""
    default_search: ClassVar[str] = "beam"
    """The kind of search that is tuned for the head, and used where greedy decoding will not do."""

    units: TokenizerSettings = TokenizerSettings.parse("char")
    transcript: str = "text"
    """Which transcript it learns: the main one, or any other column or label."""

    @property
    def role(self) -> SearchRole:
        return "other"

    @property
    def metrics(self) -> dict[str, Metric]:
        if not self.transcribes:
            return super().metrics
        shown = {name: metric for name, metric in self.extra_metrics.items() if metric.is_shown}
        return _ERROR_RATES | shown | {"bleu": _BLEU} | super().metrics

    def resolve_search(self, search: SearchSettings, language: SearchLexicon) -> SearchSettings:
        """Return `search`, or the head's default if that is greedy, adapted to `language`."""
        if search.is_greedy:
            search = SearchSettings.parse(self.default_search)
        return search.adapted_to(language)

    def learn(self, utterances: Sequence[Utterance], policy: TextPolicy) -> RawConfig:
        texts = self._normalized_texts(utterances, policy)
        if not texts:
            raise NoTargetError(
                f"no utterance has a transcript called '{self.transcript}'. "
                "Add a column of that name to the data."
            )
        return self.units.learn(texts, policy).state()

    def reuse_inventory(
        self, inventory: RawConfig, utterances: Sequence[Utterance], policy: TextPolicy
    ) -> RawConfig | None:
        units = self.units.restore(inventory, policy)
        if not any(map(units.oov_tokens, texts := self._normalized_texts(utterances, policy))):
            return inventory
        extended = self.units.extend(units, texts, policy)
        return extended.state() if extended else None

    def _normalized_texts(self, utterances: Sequence[Utterance], policy: TextPolicy) -> list[str]:
        written = (utterance.transcript(self.transcript) or "" for utterance in utterances)
        return [text for one in written if (text := self.units.normalize(one, policy))]


class TextHead(Head):
    """A head that writes text."""

    def __init__(self, settings: TextHeadSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        self.settings, self.context = settings, context
        self.tokenizer = settings.units.restore(context.inventory, context.policy)
        self.spelling = TextProcessor(context.policy, self.tokenizer, settings.transcript)

    def output_signature(self) -> object:
        """Equal for heads whose tokens and frames mean the same."""
        return self.tokenizer.tokens, self.spelling.transcript, self.context.taps[self.tap].stride

    def target_text(self, utterance: Utterance) -> str:
        """Its transcript for this head, normalised."""
        return self.spelling.normalize(utterance.transcript(self.spelling.transcript) or "")

    def prepare_targets(self, utterances: Iterable[Utterance]) -> None:
        self.tokenizer.prefetch(map(self.target_text, utterances))

    def reference(self, utterance: Utterance) -> str | None:
        """What this head's output is scored against, if the corpus has it."""
        return self.spelling.reference(utterance.transcript(self.spelling.transcript))

    def tokenize(self, text: str, rng: np.random.Generator | None = None) -> Any:
        """The target for normalised text. With `rng`, it may be any of the ways to spell it."""
        return np.array(
            self.tokenizer.sample_encoding(text, rng) if rng else self.tokenizer.encode(text),
            np.int32,
        )

    def target(self, utterance: Utterance) -> Any:
        if not (text := self.target_text(utterance)):
            name = self.spelling.transcript
            raise NoTargetError(f"its transcript ('{name}') has no words. Add them.")
        return self.tokenize(text)

    def batch_targets(self, taps: Taps, batch: Batch) -> list[Any]:
        """The batch's targets. In training, units that can vary are drawn afresh each pass."""
        targets = batch.targets(self.name)
        for row, seed in enumerate(batch.seeds if self.tokenizer.can_sample else ()):
            text = self.target_text(batch.examples[row].utterance)
            drawn = self.tokenize(text, derive_rng(seed, self.name))
            if self.min_frames(drawn) <= taps[self.tap].lengths[row]:
                targets[row] = drawn
        return targets

    def scorer(self, taps: Taps) -> Scorer:
        raise NotImplementedError

    def online_decoder(self) -> Callable[[Taps], Sequence[Token]] | None:
        """If it can write before an utterance ends: from each chunk in turn, the tokens so far."""
        return None

    def export(self) -> HeadExport:
        """Describe the head's part of an ONNX export."""
        raise SonantError(
            f"The head '{self.name}' is of the kind {self.settings.kind}, which has no form as a "
            "graph. Name a ctc, asg, transducer or attention head with --head."
        )


class OnlineFrameDecoder:
    def __init__(self, head: TextHead) -> None:
        self._head = head
        self._frames: list[NDArray[np.float32]] = []

    def emissions(self, taps: Taps) -> Emissions:
        """Of this chunk and all before it."""
        [new] = get_emissions(self._head.scorer(taps))
        self._frames = [np.concatenate([*self._frames, new.frames])]
        return replace(new, frames=self._frames[0])

    def __call__(self, taps: Taps) -> Sequence[Token]:
        emissions = self.emissions(taps)
        return emissions.path_to_tokens(emissions.best_path())


_MAX_HEATMAP_ROWS = 24


class FrameHeadSettings(TextHeadSettings):
    normalise: Literal["tokens", "none", "input", "target", "root_input", "root_target"] = "tokens"
    """`tokens` divides the batch's loss by all of its tokens. The others average over utterances,
    each divided by 1, by its frames or tokens, or by the root of those."""

    def num_outputs(self, units: Tokenizer) -> int:
        """How many scores it gives for a frame."""
        raise NotImplementedError


class FrameHead(TextHead):
    def __init__(self, settings: FrameHeadSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        tap, outputs = context.taps[self.tap], settings.num_outputs(self.tokenizer)
        is_ready = tap.is_scores and tap.width == outputs
        self._loss_normalization = settings.normalise
        self.norm = nn.Identity() if self.tap == "encoder" or is_ready else nn.LayerNorm(tap.width)
        self.output = nn.Identity() if is_ready else nn.Linear(tap.width, outputs)

    def logits(self, taps: Taps) -> Tensor:  # (B, T, outputs), not normalised
        return self.output(self.norm(taps[self.tap].values))

    def normalize_loss(self, values: Tensor, frames: Tensor, tokens: Tensor) -> Loss:  # (B,) each
        if self._loss_normalization == "tokens":
            return Loss(values, int(tokens.sum()))
        sizes = (
            frames if self._loss_normalization.endswith("input") else tokens.to(frames).clamp(min=1)
        )
        power = {"none": 0, "input": 1, "target": 1}.get(self._loss_normalization, 0.5)
        return Loss(values / beside(sizes**power, values), len(values))

    def online_decoder(self) -> OnlineFrameDecoder:
        return OnlineFrameDecoder(self)

    def heatmap_labels(self) -> tuple[str, list[str]]:
        """A title, and the name of each output."""
        raise NotImplementedError

    def heatmap(self, taps: Taps) -> Heatmap:
        probabilities = self.logits(taps)[0].softmax(dim=-1).numpy(force=True).T  # (outputs, T)
        likeliest = np.argsort(-probabilities.max(axis=1))[:_MAX_HEATMAP_ROWS]
        shown = [index for index in likeliest if probabilities[index].max() > 0.1] or [likeliest[0]]
        title, names = self.heatmap_labels()
        shown.sort(key=lambda index: (names[index] != "(blank)", probabilities[index].argmax()))
        return Heatmap(title, [names[index] for index in shown], probabilities[shown])
