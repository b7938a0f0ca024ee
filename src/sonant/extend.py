"""The base classes and helpers that a plug-in needs.

Defining a settings subclass with a new `kind` registers it. See docs/plugins.md.
"""

from sonant.audio.augment import Augmentation, FeatureAxes
from sonant.audio.effects import Effect
from sonant.audio.io import AudioSpan
from sonant.corpus.batch import Batch
from sonant.corpus.formats.base import CorpusFormat
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Problem, Utterance
from sonant.model.encoders.base import Encoder, EncoderSettings
from sonant.model.frontends.base import AudioFrontend, AudioFrontendSettings
from sonant.model.heads.base import (
    Head,
    HeadContext,
    HeadExport,
    HeadSettings,
    Loss,
    Metric,
    NoTargetError,
    TextHead,
    TextHeadSettings,
)
from sonant.model.model import Model
from sonant.model.taps import Frames, Tap, Taps
from sonant.search.base import Hypothesis, SearchSettings, tokens_to_words
from sonant.search.scorers import Emissions, FrameScores, Scorer, Token, get_emissions
from sonant.text.normalizer import TextPolicy
from sonant.training.methods.base import Objective, UpdateRule
from sonant.utils.devices import beside

__all__ = [
    "AudioFrontend",
    "AudioFrontendSettings",
    "AudioSpan",
    "Augmentation",
    "Batch",
    "CorpusFormat",
    "Effect",
    "Emissions",
    "Encoder",
    "EncoderSettings",
    "FeatureAxes",
    "FrameScores",
    "Frames",
    "Head",
    "HeadContext",
    "HeadExport",
    "HeadSettings",
    "Hypothesis",
    "Loss",
    "Metric",
    "Model",
    "NoTargetError",
    "Objective",
    "Problem",
    "Reading",
    "Scorer",
    "SearchSettings",
    "Tap",
    "Taps",
    "TextHead",
    "TextHeadSettings",
    "TextPolicy",
    "Token",
    "UpdateRule",
    "Utterance",
    "beside",
    "get_emissions",
    "tokens_to_words",
]
