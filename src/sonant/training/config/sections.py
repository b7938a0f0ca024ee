"""The sections of a recipe that are about the whole run: data, validation, the LM and the rest."""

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
from sonant.model.encoders.pretrained import PretrainedSettings
from sonant.model.file_format import AbsolutePath
from sonant.training.reporting.trackers import Tracker
from sonant.utils.schedules import UpdateSpan
from sonant.utils.settings import SettingError, Settings

Identifier = Annotated[str, StringConstraints(pattern=r"^\w[\w-]*$", max_length=60)]


class DataSource(Settings):
    """A corpus, and the limits on what is taken from it."""

    path: str
    """As `DATA` is written on the command line."""
    where: tuple[str, ...] = ()
    """As `--where` is, and the next six as their options are."""
    tiers: tuple[str, ...] = ()
    columns: dict[str, str] = Field(default_factory=dict)
    splits: dict[str, str] = Field(default_factory=dict)
    transcript_suffix: str | None = None
    encoding: str | None = None
    channel: NonNegativeInt | Literal["mix", "each"] = "mix"
    timings: dict[Identifier, str] = Field(default_factory=dict)
    """CTM files with its segmentations, by the names that they are to have."""
    min_seconds: NonNegativeFloat = 0.0
    """Utterances outside these limits are listed and left out."""
    max_seconds: PositiveFloat = MAX_TRAINING_SECONDS
    window_seconds: float = Field(default=10.0, ge=0.5)
    """If nothing learns from its transcripts, longer recordings are cut into equal parts."""
    min_characters: NonNegativeInt = 0
    max_characters: PositiveInt | None = None
    max_utterances: PositiveInt | None = None
    """A sample of this many is taken."""

    def reading_options(self, allow_commands: bool) -> Reading:
        return reading_from_recipe(dict(self), allow_commands)


class TrainingSource(DataSource):
    mix_into: Identifier | None = None
    """Tasks that train on that data then train on this too."""
    weight: PositiveFloat | None = None
    """Its share of the batches of a mix. With no weights, the corpora are simply pooled."""
    stream: bool = False
    """Read each recording in its turn, and cache none. The plan sets it for a large corpus."""


class ValidationSource(DataSource):
    report_only: bool = False
    """It never selects a model, cuts a rate or stops a run. True of every test split."""


class MetaTestSettings(Settings):
    """Each episode adapts to a held-out group, and scores other utterances of it."""

    episodes: PositiveInt = 10
    support: PositiveInt = 6
    query: PositiveInt = 20


class ValidationSettings(Settings):
    """What is scored during training, and what selects the model."""

    sets: dict[Identifier, ValidationSource] = Field(default_factory=dict)
    """By their tags."""
    hold_out: float | None = Field(default=None, gt=0, le=0.5)
    """The share of the training data to validate on, when there is nothing else. By default, a
    twentieth, or up to a tenth of a small corpus."""
    split_by: str | None = None
    """The label whose groups are held out whole."""
    new_sentences: bool | None = None
    """Whether the model is selected and tuned on sentences that training lacks. By default it is,
    unless the corpus is plainly a small fixed set of commands."""
    split_version: int = Field(default=1, ge=1, le=SPLIT_VERSION)
    """Of the rules for holding out. A new run always takes the latest, and keeps it on resuming."""
    max_utterances: PositiveInt | None = None
    """For each set that gives no cap of its own."""
    train_sample: NonNegativeInt = 50
    """How many training utterances are scored too. The plan sets it."""
    start: UpdateSpan = 0
    every: UpdateSpan = "10%"
    select: Identifier | None = None
    """The tag of the set that selects. By default, the first that may."""
    metric: Literal["cer", "wer", "loss", "accuracy", "bleu"] = "cer"
    """What selects. Only some heads measure `accuracy`. The plan sets it."""
    patience: PositiveInt | None = None
    """End a stage after this many validations without a new best."""
    decoder: bool = False
    """Score the main head through the beam search and the LM, and not by its own symbols."""
    meta_test: MetaTestSettings | None = None
    """Score each held-out group after adapting to it, as the `meta` update rule does."""


class LmSettings(NgramSettings):
    """The n-gram LM that is made, tuned and stored with the model."""

    enabled: bool = True
    text: tuple[str, ...] = ()
    """Files of sentences, or corpora, to learn from besides the training transcripts."""
    all_ngrams: bool = False
    """Keep the n-grams that only one sentence of the transcripts has. The model then gives the
    transcripts away to anyone who has the file."""
    file: str | None = None
    """An ARPA file, in place of an LM that is made."""
    lexicon: str | None = None
    """The words to decode, as `--lexicon` is when decoding."""
    encoding: str | None = None
    """Of those files, if they are not in Unicode."""
    neural: tuple[AbsolutePath, ...] = ()
    """Neural LMs for the search to consult, with or without the n-gram LM."""

    @property
    def is_default(self) -> bool:
        """Whether it asks for nothing."""
        return self.dump() | {"enabled": True} == LmSettings().dump()

    @model_validator(mode="after")
    def _check_enabled(self) -> Self:
        fields = type(self).model_fields
        changed = {key for key in fields if getattr(self, key) != fields[key].default} - {"neural"}
        if self.file and changed - {"file", "lexicon", "encoding", "all_ngrams"}:
            raise ValueError("with a file, its other keys would do nothing. Drop it, or them.")
        if not self.enabled and changed - {"enabled"}:
            raise ValueError("it is not enabled, so its other keys would do nothing. Drop them.")
        return self


class CheckpointSettings(Settings):
    """What is saved."""

    minutes: PositiveFloat = 5.0
    """The state to resume from is saved at each validation, and at least this often."""
    top: PositiveInt = 1
    """How many of the best models to keep."""
    every: UpdateSpan | None = None
    """Keep a model at this interval too."""
    keep: PositiveInt | None = None
    """How many of those periodic models to keep. By default, all."""
    average: Literal["top", "periodic"] | None = None
    """Average those models at the end, and use the average if it validates no worse."""

    @model_validator(mode="after")
    def _check_averaging(self) -> Self:
        if self.every is None and (self.keep or self.average == "periodic"):
            raise ValueError("there are no periodic models. Set checkpoints.every too.")
        if self.average == "top" and self.top < 2:
            raise ValueError("one model cannot be averaged. Set checkpoints.top to 2 or more.")
        return self


class WatchSettings(Settings):
    """What is logged."""

    every: PositiveInt = 20
    """Updates to each line of metrics.jsonl, which holds their means."""
    heartbeat_seconds: PositiveFloat = 10.0
    """Between writes of heartbeat.json."""
    trackers: tuple[Tracker, ...] = ()


class InitSettings(Settings):
    """The model to start from."""

    model: str
    """A run folder, a model file or `hf:NAME`."""
    parts: tuple[str, ...] = Field(("*",), min_length=1)
    """The parameters to take from it, such as `encoder`."""
    train_layers: NonNegativeInt | None = None
    """Of a pretrained encoder, only this many top layers learn, in every task."""
    lr: PositiveFloat | None = None
    """Its layers get AdamW at this rate, unless one of a task's groups takes them."""

    def frozen_parts(self, encoder: EncoderSettings) -> list[str]:
        if self.train_layers is None:
            return []
        if self.train_layers > (own := self._require_pretrained(encoder, "train_layers")).layers:
            reason = f"the encoder has only {own.layers} layers. Lower it."
            raise SettingError(("init", "train_layers"), reason)
        return own.frozen_patterns(self.train_layers)

    def parts_with_own_lr(
        self, encoder: EncoderSettings, matched: Sequence[str]
    ) -> tuple[str, ...]:
        """The parts that `lr` is for, given the patterns of a task's own groups."""
        if self.lr is None:
            return ()
        parts = "encoder.front", f"encoder.layer{self._require_pretrained(encoder, 'lr').layers}"
        if all(any(fnmatchcase(f"{part}.", f"{one}.*") for one in matched) for part in parts):
            return ()
        return "frontend", "encoder.front", "encoder.layer*"

    @staticmethod
    def _require_pretrained(encoder: EncoderSettings, key: str) -> PretrainedSettings:
        if not isinstance(encoder, PretrainedSettings):
            reason = "it is for a pretrained encoder. Name this one's parts in freeze or groups."
            raise SettingError(("init", key), reason)
        return encoder


class LengthSettings(Settings):
    @model_validator(mode="after")
    def _check_single_length(self) -> Self:
        names = ("minutes", "share", "updates", "epochs")
        if len(given := [name for name in names if getattr(self, name, None)]) > 1:
            raise ValueError(f"{' and '.join(given)} each give a length. Keep one.")
        return self


class Budget(LengthSettings):
    """The run's length, in one unit. The plan sets it."""

    minutes: PositiveFloat | None = None
    updates: PositiveInt | None = None
    epochs: PositiveFloat | None = None

    def __str__(self) -> str:
        given = [
            f"{amount:,.10g} {unit[:-1] if amount == 1 else unit}"
            for unit, amount in self.dump().items()
            if amount
        ]
        return given[0] if given else "as long as its stages"
