"""The recipe's sections for the whole run: data, validation, LM, checkpoints, logging and `init`.

The docstring of each field is its entry in docs/keys.md.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from sonant.corpus.holdout import SPLIT_VERSION
from sonant.corpus.options import Reading, reading_from_recipe
from sonant.corpus.utterance import MAX_TRAINING_SECONDS
from sonant.lm.ngram import NgramSettings
from sonant.model.encoders.base import EncoderSettings
from sonant.model.file_format import AbsolutePath
from sonant.training.reporting.trackers import Tracker
from sonant.utils.schedules import UpdateSpan
from sonant.utils.settings import SettingError, Settings

Identifier = Annotated[str, StringConstraints(pattern=r"^\w[\w-]*$", max_length=60)]
"""A name that the user chooses, such as a task's or a validation set's. It is safe in a path."""


class DataSource(Settings):
    """A corpus, how to read it, and the limits on which utterances are taken from it."""

    path: str
    """The corpus, written as `DATA` is on the command line."""
    where: tuple[str, ...] = ()
    """Conditions on labels that an utterance must meet, such as `speaker=a,b`, as for `--where`."""
    tiers: tuple[str, ...] = ()
    """The annotation tiers that hold the transcripts, as for `--tier`."""
    columns: dict[str, str] = Field(default_factory=dict)
    """The table column that holds each field, such as `{text: Satz}`, as for `--column`."""
    splits: dict[str, str] = Field(default_factory=dict)
    """The corpus's own names for its `train`, `valid` and `test` splits, as for `--split`."""
    transcript_suffix: str | None = None
    """The ending of the names of transcript files that lie beside their recordings."""
    encoding: str | None = None
    """The character encoding of text files that are not in Unicode."""
    channel: NonNegativeInt | Literal["mix", "each"] = "mix"
    """The audio channel to read, counted from 0. `mix` averages them all, and `each` makes an
    utterance of every channel."""
    timings: dict[Identifier, str] = Field(default_factory=dict)
    """CTM files with alignments of the corpus, each under the name that heads will use for it."""
    min_seconds: NonNegativeFloat = 0.0
    """Utterances shorter than this many seconds are listed and left out."""
    max_seconds: PositiveFloat = MAX_TRAINING_SECONDS
    """Utterances longer than this many seconds are listed and left out."""
    window_seconds: float = Field(default=10.0, ge=0.5)
    """For self-supervised training, in which no head learns the transcripts, recordings are cut
    into equal windows of at most this many seconds."""
    min_characters: NonNegativeInt = 0
    """Utterances whose transcripts have fewer characters than this are listed and left out."""
    max_characters: PositiveInt | None = None
    """Utterances whose transcripts have more characters than this are listed and left out."""
    max_utterances: PositiveInt | None = None
    """Use only a random sample of this many utterances, which is the same in every run."""

    def reading_options(self, allow_commands: bool) -> Reading:
        """Return the options for `read_corpus`."""
        return reading_from_recipe(dict(self), allow_commands)


class TrainingSource(DataSource):
    """A corpus to train on."""

    mix_into: Identifier | None = None
    """The name of other training data. Tasks that train on that data then train on this too."""
    weight: PositiveFloat | None = None
    """This corpus's relative share of the batches of a mix. With no weights, the corpora are
    simply pooled."""
    stream: bool = False
    """Decode each recording whenever a batch needs it, and cache no features. The plan sets it for
    a large corpus."""


class ValidationSource(DataSource):
    """A corpus to validate on."""

    report_only: bool = False
    """Report its scores, but never use them to select a model, lower the learning rate or stop
    early. A test split is always treated this way."""


class MetaTestSettings(Settings):
    """MAML's validation. Each episode adapts to a held-out group, and scores more of that group."""

    episodes: PositiveInt = 10
    """The number of episodes in each validation."""
    support: PositiveInt = 6
    """The number of utterances that an episode adapts on."""
    query: PositiveInt = 20
    """The number of other utterances that an episode scores."""


class ValidationSettings(Settings):
    """What is scored during training, and how the best model is selected."""

    sets: dict[Identifier, ValidationSource] = Field(default_factory=dict)
    """The validation sets, each under the tag that its scores are reported with."""
    hold_out: float | None = Field(default=None, gt=0, le=0.5)
    """The fraction of the training data to validate on, if there is no validation set. The default
    is 5%, or up to 10% of a small corpus."""
    split_by: str | None = None
    """A label, such as `speaker`, whose groups are held out whole."""
    new_sentences: bool | None = None
    """Whether the model is selected and tuned on sentences that the training data lacks. By default
    it is, unless the corpus is plainly a small fixed set of commands."""
    split_version: int = Field(default=1, ge=1, le=SPLIT_VERSION)
    """The version of the rules for holding out data. A new run always takes the latest, and keeps
    it when resumed."""
    max_utterances: PositiveInt | None = None
    """The maximum number of utterances in each set that has no such limit of its own. The plan sets
    it for a budget of minutes."""
    train_sample: NonNegativeInt = 50
    """The number of training utterances that are also scored, under the tag `train`. The plan may
    lower it."""
    start: UpdateSpan = 0
    """The amount of training before validation starts."""
    every: UpdateSpan = "10%"
    """The amount of training between validations."""
    select: Identifier | None = None
    """The tag of the set that selects the best model. The default is the first that is neither
    `report_only` nor a test split."""
    metric: str = "cer"
    """The main head's metric that selects the best model: `cer`, `wer`, `bleu`, `loss`, or one of
    the head's own, such as `accuracy`. The plan may set it."""
    patience: PositiveInt | None = None
    """Early stopping: end a stage after this many validations without a new best."""
    decoder: bool = False
    """Validate the main head with the beam search and the LM, instead of greedy decoding."""
    meta_test: MetaTestSettings | None = None
    """Score each held-out group after adapting to it, as the `meta` update rule does."""


class LmSettings(NgramSettings):
    """The n-gram language model (LM) that is estimated, tuned and stored with the model."""

    enabled: bool = True
    """Whether the model gets an n-gram LM."""
    text: tuple[str, ...] = ()
    """Text files or corpora to estimate the LM from, besides the training transcripts."""
    all_ngrams: bool = False
    """Keep the n-grams that occur in only one sentence of the transcripts. Anyone who has the model
    file can then rebuild the transcripts from it."""
    file: str | None = None
    """An ARPA file to use, instead of estimating an LM."""
    lexicon: str | None = None
    """A lexicon of the words to decode, as for `--lexicon` when transcribing."""
    encoding: str | None = None
    """The character encoding of `text`, `file` and `lexicon`, if they are not in Unicode."""
    neural: tuple[AbsolutePath, ...] = ()
    """Neural LMs for the search to consult, with or without the n-gram LM."""

    @property
    def is_default(self) -> bool:
        """Whether every key but `enabled` has its default value."""
        return self.dump() | {"enabled": True} == LmSettings().dump()

    @model_validator(mode="after")
    def _check_unused_keys(self) -> Self:
        fields = type(self).model_fields
        changed = {key for key in fields if getattr(self, key) != fields[key].default} - {"neural"}
        if self.file and changed - {"file", "lexicon", "encoding", "all_ngrams"}:
            raise ValueError("with a file, its other keys would do nothing. Drop it, or them.")
        if not self.enabled and changed - {"enabled"}:
            raise ValueError("it is not enabled, so its other keys would do nothing. Drop them.")
        return self


class CheckpointSettings(Settings):
    """Which checkpoints and models are saved."""

    minutes: PositiveFloat = 5.0
    """The most minutes between checkpoints to resume from. Each validation also saves one."""
    top: PositiveInt = 1
    """The number of best models to keep."""
    every: UpdateSpan | None = None
    """Also keep a periodic model, with this amount of training between them."""
    keep: PositiveInt | None = None
    """The number of the latest periodic models to keep. By default, all are kept."""
    average: Literal["top", "periodic"] | None = None
    """Average the weights of the best or the periodic models at the end. The average is used if it
    validates no worse than the best model."""

    @model_validator(mode="after")
    def _check_averaging(self) -> Self:
        if self.every is None and (self.keep or self.average == "periodic"):
            raise ValueError("there are no periodic models. Set checkpoints.every too.")
        if self.average == "top" and self.top < 2:
            raise ValueError("one model cannot be averaged. Set checkpoints.top to 2 or more.")
        return self


class WatchSettings(Settings):
    """What is logged during training."""

    every: PositiveInt = 20
    """The number of updates that each line of metrics.jsonl is averaged over."""
    heartbeat_seconds: PositiveFloat = 10.0
    """The seconds between writes of heartbeat.json."""
    trackers: tuple[Tracker, ...] = ()
    """Experiment trackers that also get the metrics, such as TensorBoard."""


class InitSettings(Settings):
    """The model that training starts from, and how it is fine-tuned."""

    model: str
    """A run folder, a model file, or `hf:NAME` for a Hugging Face model."""
    parts: tuple[str, ...] = Field(("*",), min_length=1)
    """The parameters to take from it, such as `encoder`, named as for `freeze`."""
    train_layers: NonNegativeInt | None = None
    """Train only this many of a pretrained encoder's top layers, in every task. The plan sets
    it."""
    lr: PositiveFloat | None = None
    """Train a pretrained encoder's layers with AdamW at this learning rate, unless a task's
    `groups` match them. The plan sets it."""

    def frozen_parts(self, encoder: EncoderSettings) -> list[str]:
        """Return the patterns of the parameters that `train_layers` freezes."""
        if self.train_layers is None:
            return []
        patterns = encoder.frozen_patterns(self.train_layers)
        if self.train_layers > encoder.layers:
            reason = f"the encoder has only {encoder.layers} layers. Lower it."
            raise SettingError(("init", "train_layers"), reason)
        return patterns

    def parts_with_own_lr(self, encoder: EncoderSettings, groups: Sequence[str]) -> tuple[str, ...]:
        """Return the patterns that `lr` applies to, unless these of a task's groups cover them."""
        if self.lr is None:
            return ()
        patterns = encoder.pretrained_parts()
        for part in ("encoder.front", f"encoder.layer{encoder.layers}"):
            if not any(fnmatchcase(f"{part}.", f"{group}.*") for group in groups):
                return patterns
        return ()


class LengthSettings(Settings):
    """A section that gives a length of training, in at most one unit."""

    @model_validator(mode="after")
    def _check_single_length(self) -> Self:
        keys = ("minutes", "share", "updates", "epochs")
        lengths = [key for key in keys if getattr(self, key, None)]
        if len(lengths) > 1:
            raise ValueError(f"{' and '.join(lengths)} each give a length. Keep one.")
        return self


class Budget(LengthSettings):
    """The length of the run, in one unit. The plan sets it if it is left out."""

    minutes: PositiveFloat | None = None
    """The wall-clock minutes for the whole command, from start-up to the report."""
    updates: PositiveInt | None = None
    """The number of optimiser updates."""
    epochs: PositiveFloat | None = None
    """The number of epochs over the training data."""
    max_epochs: PositiveFloat | None = None
    """With `minutes`, end sooner once this many epochs are done. The plan sets it over a frozen
    encoder, and a new budget lifts it."""

    @model_validator(mode="after")
    def _check_max_epochs(self) -> Self:
        if self.max_epochs and not self.minutes:
            raise ValueError("max_epochs limits a budget of minutes. Use epochs in its place.")
        return self

    def __str__(self) -> str:
        for unit, amount in self.dump().items():
            if amount:
                return f"{amount:,.10g} {unit[:-1] if amount == 1 else unit}"
        return "as long as its stages"
