"""The base classes of heads, and the hooks through which a head answers for itself.

- `Head` reads a tap, and provides targets, losses and metrics.
- `TextHead` adds a tokenizer, a scorer for the searches, and ONNX export.
- `FrameHead` is a text head with one vector of logits for each frame, as in CTC and ASG.

Each has a settings class, which is its section of a recipe.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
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
from sonant.text import phones  # noqa: F401 (it registers the phone tokenizer)
from sonant.text.normalizer import TextPolicy
from sonant.text.tokenizer import TextProcessor, Tokenizer, TokenizerSettings
from sonant.utils.devices import beside
from sonant.utils.errors import SonantError
from sonant.utils.seeds import derive_rng
from sonant.utils.settings import Component, RawConfig

TensorDict = dict[str, Tensor]

_MAX_HEATMAP_ROWS = 24
_MIN_HEATMAP_PROB = 0.1  # An output that never gets above this has no row.


@dataclass(frozen=True)
class Loss:
    """A loss or metric. It has a value for each utterance, so that a bad one can be named."""

    values: Tensor  # (B,)
    count: int
    """What the sum of the values is divided by: the batch's tokens, frames or utterances."""
    figures: Mapping[str, float | Tensor] = field(default_factory=dict)
    """Other numbers about the batch for training to log, by name."""

    def mean(self) -> Tensor:
        """Return the sum of the values, divided by `count`."""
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
    """A head's posteriors or attention weights for one utterance, to plot in the report."""

    title: str
    rows: Sequence[str]
    values: NDArray[np.float32]  # (rows, T), from 0 to 1


class NoTargetError(Exception):
    """An utterance lacks the target of a head. The message says what is missing, and what to do."""


@dataclass(frozen=True)
class HeadContext:
    """All that a head is built from, besides its settings."""

    name: str
    taps: Mapping[str, Tap]
    policy: TextPolicy
    inventory: RawConfig
    """What `HeadSettings.learn` found in the training data, such as the vocabulary."""
    hop_seconds: float
    """The frame shift of the features, which the taps' strides multiply."""


class HeadSettings(Component):
    """An output layer, which reads one layer of the encoder and provides losses."""

    extra_losses: ClassVar[tuple[str, ...]] = ()
    """Its auxiliary losses, which a recipe calls `HEAD.LOSS`. The main loss is just `HEAD`."""
    extra_metrics: ClassVar[Mapping[str, Metric]] = {}
    """Describes what `Head.metrics` and `Head.derived_metrics` return, by name."""
    metric_charts: ClassVar[Mapping[str, str]] = {}
    """For each metric that `report.html` should plot, by name, the title of its chart."""
    transcribes: ClassVar[bool] = False
    """Whether it recognises speech. Only a text head can, and a language model does not."""
    needs_encoder: ClassVar[bool] = True
    """Whether it reads the input. A language model does not, and so can do without an encoder."""
    needs_masks: ClassVar[bool] = False
    """Whether it learns from frames that the model's `masking` has masked."""
    is_group_classifier: ClassVar[bool] = False
    """Whether it classifies groups, such as accents. If so, adapting to one group leaves it out."""

    tap: str = "encoder"
    """The layer that the head reads: `encoder` (the last), `middle`, `layerN` or `frontend`."""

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
        """Return the head's inventory: what its shape depends on, such as a vocabulary.

        It is learned from the training data, and stored as JSON in the model file.
        """
        return {}

    def reuse_inventory(
        self, inventory: RawConfig, utterances: Sequence[Utterance], policy: TextPolicy
    ) -> RawConfig | None:
        """Return an earlier model's inventory, extended if need be, or `None` if it is unfit."""
        return inventory if inventory == self.learn(utterances, policy) else None

    def validate_loss(self, name: str) -> str | None:
        """Return why the loss `name` cannot be used with these settings, or `None` if it can."""
        return None

    def defaults_from_files(self) -> RawConfig:
        """Return the defaults that follow from the files it names, such as an LM's size."""
        return {}

    def conversation_label(self) -> str | None:
        """Return the label that groups utterances, if the head carries a state between them."""
        return None

    def build(self, context: HeadContext) -> "Head":
        """Create the head, with random weights."""
        raise NotImplementedError


class Head(nn.Module):
    """An output layer with its targets, losses and metrics. A subclass must implement `loss`."""

    def __init__(self, settings: HeadSettings, context: HeadContext) -> None:
        super().__init__()
        self.name, self.tap = context.name, settings.tap
        self.frame_seconds = context.hop_seconds * context.taps[self.tap].stride
        self.carryover_tap = f"carried/{self.name}"
        """The tap with its state from earlier utterances. It is absent if there are none."""

    def link_heads(self, heads: Mapping[str, "Head"]) -> None:
        """Look up any other head that this one uses. It is called once all are built."""

    def init_weights(self) -> None:
        """Adjust the random weights of a new run, before any pretrained weights are loaded."""

    def fit_statistics(self, targets: Sequence[Any]) -> None:
        """Before a new run trains it, measure any statistics of its training targets."""

    def load_init_weights(self, earlier: HeadSettings | None = None) -> None:
        """Load a new run's initial weights from the files that the settings name.

        `earlier` is the head whose weights this one has taken over, if there is one. A file that
        it named too is not loaded again.
        """

    def prepare_targets(self, utterances: Iterable[Utterance]) -> None:
        """Do any work for `target` that is faster in bulk, such as G2P."""

    def target(self, utterance: Utterance) -> Any:
        """Return what `loss` will find in `batch.targets(self.name)`, or raise `NoTargetError`."""
        return None

    def check_trainable(self, utterance: Utterance) -> None:
        """Raise `NoTargetError` if the utterance lacks something that only training needs."""

    def min_frames(self, target: Any) -> int:
        """Return the fewest frames of the head's tap that `target` can be aligned with."""
        return 1

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        """Compute the loss `name`, which is one of `extra_losses`, or empty for the main loss."""
        raise NotImplementedError

    def after_update(self, figures: Mapping[str, float]) -> None:
        """Receive the main loss's `figures` as numbers, after each optimiser step."""

    def metrics(self, taps: Taps, batch: Batch) -> dict[str, Loss]:
        """Compute the head's own validation metrics for a batch, by name."""
        return {}

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """Compute further metrics from the means of the loss and `metrics` over a whole set."""
        return {}

    def carryover_state(self, taps: Taps, batch: Batch | None) -> Tensor:  # (B, S)
        """Return the state after the batch's transcripts, or without one, after the hypotheses."""
        raise NotImplementedError

    def heatmap(self, taps: Taps) -> Heatmap | None:
        """Return a picture of the head's output for the one utterance in `taps`, if it has one."""
        return None


class TextHeadSettings(HeadSettings):
    """A head that predicts the tokens of a transcript."""

    transcribes = True
    default_search: ClassVar[str] = "beam"
    """The kind of search that is tuned for the head, and used where greedy decoding will not do."""

    units: TokenizerSettings = TokenizerSettings.parse("char")
    """The tokenizer, which decides the output vocabulary: characters, subwords, words or phones."""
    transcript: str = "text"
    """The transcript that the head learns: `text`, or the name of another column or label."""

    @property
    def role(self) -> SearchRole:
        """The part that the head plays when several heads decode together."""
        return "other"

    @property
    def further_roles(self) -> tuple[SearchRole, ...]:
        """Anything else about its scores that decides where the tuning of a search starts."""
        return ()

    def lm_decoding_defaults(self, num_tokens: int) -> RawConfig:
        """Propose its own settings, if it will decode a large vocabulary with an n-gram LM."""
        return {}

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
        tokenizer = self.units.restore(inventory, policy)
        texts = self._normalized_texts(utterances, policy)
        if not any(map(tokenizer.oov_tokens, texts)):
            return inventory
        extended = self.units.extend(tokenizer, texts, policy)
        return extended.state() if extended else None

    def _normalized_texts(self, utterances: Sequence[Utterance], policy: TextPolicy) -> list[str]:
        raw_texts = (utterance.transcript(self.transcript) or "" for utterance in utterances)
        return [text for raw in raw_texts if (text := self.units.normalize(raw, policy))]


class TextHead(Head):
    """A head that outputs text. A subclass must implement `loss` and `scorer`."""

    def __init__(self, settings: TextHeadSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        self.settings, self.context = settings, context
        self.units = settings.units.restore(context.inventory, context.policy)
        """The head's tokenizer. Its length is the size of the vocabulary."""
        self.spelling = TextProcessor(context.policy, self.units, settings.transcript)

    def output_signature(self) -> object:
        """Return a value that is equal for heads with the same vocabulary, text and frame rate."""
        return self.units.tokens, self.spelling.transcript, self.context.taps[self.tap].stride

    def describe(self) -> str:
        """Summarise the head's vocabulary and any decoder network, for the plan of a run."""
        return f"{len(self.units)} {self.settings.units.kind} tokens"

    def target_text(self, utterance: Utterance) -> str:
        """Return the normalised transcript that this head learns from."""
        return self.spelling.normalize(utterance.transcript(self.spelling.transcript) or "")

    def prepare_targets(self, utterances: Iterable[Utterance]) -> None:
        self.units.prefetch(map(self.target_text, utterances))

    def reference(self, utterance: Utterance) -> str | None:
        """Return the text that this head's hypothesis is scored against, if the corpus has it."""
        return self.spelling.reference(utterance.transcript(self.spelling.transcript))

    def tokenize(self, text: str, rng: np.random.Generator | None = None) -> Any:
        """Return the target for normalised text. With `rng`, its tokenization is sampled."""
        ids = self.units.sample_encoding(text, rng) if rng else self.units.encode(text)
        return np.array(ids, np.int32)

    def target(self, utterance: Utterance) -> Any:
        if not (text := self.target_text(utterance)):
            name = self.spelling.transcript
            raise NoTargetError(f"its transcript ('{name}') has no words. Add them.")
        return self.tokenize(text)

    def batch_targets(self, taps: Taps, batch: Batch) -> list[Any]:
        """Return the batch's targets. In training, a tokenizer that can sample does so anew."""
        targets = batch.targets(self.name)
        if self.units.can_sample:
            for i, seed in enumerate(batch.seeds):
                text = self.target_text(batch.examples[i].utterance)
                sampled = self.tokenize(text, derive_rng(seed, self.name))
                if self.min_frames(sampled) <= taps[self.tap].lengths[i]:
                    targets[i] = sampled
        return targets

    def scorer(self, taps: Taps) -> Scorer:
        """Return the head's scores for a batch, in the form that its searches take."""
        raise NotImplementedError

    def online_decoder(self) -> Callable[[Taps], Sequence[Token]] | None:
        """Start greedy decoding of one streamed utterance, or return `None` if the head cannot.

        The result is called with each chunk in turn, and returns all the tokens so far.
        """
        return None

    def export(self) -> HeadExport:
        """Describe the head's part of an ONNX export."""
        raise SonantError(
            f"The head '{self.name}' is of the kind {self.settings.kind}, which cannot be "
            "exported. Name a ctc, asg, transducer or attention head with --head."
        )


class OnlineFrameDecoder:
    """Greedy streaming decoding for a CTC or ASG head."""

    def __init__(self, head: TextHead) -> None:
        self._head = head
        self._so_far: Emissions | None = None

    def emissions(self, taps: Taps) -> Emissions:
        """Score a new chunk, and return the emissions of the whole utterance so far."""
        [chunk] = get_emissions(self._head.scorer(taps))
        self._so_far = chunk if self._so_far is None else self._so_far.followed_by(chunk)
        return self._so_far

    def __call__(self, taps: Taps) -> Sequence[Token]:
        emissions = self.emissions(taps)
        return emissions.path_to_tokens(emissions.best_path())


class FrameHeadSettings(TextHeadSettings):
    """A text head that scores each frame independently of the tokens before it."""

    normalise: Literal["tokens", "none", "input", "target", "root_input", "root_target"] = "tokens"
    """How the loss is normalised. `tokens` divides the batch's loss by its total number of tokens.
    The others average over utterances, and divide each by 1 (`none`), by its frames (`input`), by
    its tokens (`target`), or by the square root of one of those."""

    def num_outputs(self, tokenizer: Tokenizer) -> int:
        """Return the number of logits for each frame."""
        raise NotImplementedError


class FrameHead(TextHead):
    """A linear projection of each frame to logits, which the CTC and ASG heads share."""

    def __init__(self, settings: FrameHeadSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        tap, num_outputs = context.taps[self.tap], settings.num_outputs(self.units)
        is_logits = tap.is_scores and tap.width == num_outputs
        self._loss_normalization = settings.normalise
        self.norm = nn.Identity() if self.tap == "encoder" or is_logits else nn.LayerNorm(tap.width)
        self.output = nn.Identity() if is_logits else nn.Linear(tap.width, num_outputs)

    def logits(self, taps: Taps) -> Tensor:
        """Compute the unnormalised scores, (B, T, outputs)."""
        return self.output(self.norm(taps[self.tap].values))

    def normalize_loss(self, losses: Tensor, lengths: Tensor, target_lengths: Tensor) -> Loss:
        """Normalise each utterance's loss as the `normalise` setting says. All inputs are (B,)."""
        mode = self._loss_normalization
        if mode == "tokens":
            return Loss(losses, int(target_lengths.sum()))
        sizes = lengths if mode.endswith("input") else target_lengths.to(lengths).clamp(min=1)
        power = {"none": 0, "input": 1, "target": 1}.get(mode, 0.5)
        return Loss(losses / beside(sizes**power, losses), len(losses))

    def online_decoder(self) -> OnlineFrameDecoder:
        return OnlineFrameDecoder(self)

    def heatmap_labels(self) -> tuple[str, list[str]]:
        """Return the heatmap's title, and the name of each output."""
        raise NotImplementedError

    def heatmap(self, taps: Taps) -> Heatmap:
        probs = self.logits(taps)[0].softmax(dim=-1).numpy(force=True).T  # (outputs, T)
        likeliest = np.argsort(-probs.max(axis=1))[:_MAX_HEATMAP_ROWS]
        rows = [i for i in likeliest if probs[i].max() > _MIN_HEATMAP_PROB] or [likeliest[0]]
        title, names = self.heatmap_labels()
        rows.sort(key=lambda i: (names[i] != "(blank)", probs[i].argmax()))
        return Heatmap(title, [names[i] for i in rows], probs[rows])
