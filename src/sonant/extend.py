"""All that a plug-in needs. Defining a subclass with a new `kind` registers it.

See docs/plugins.md.
"""

from sonant.audio.augment import Augmentation, FeatureAxes
from sonant.audio.effects import Effect
from sonant.audio.reading import AudioSpan
from sonant.corpus.batching import Batch
from sonant.corpus.formats.base import CorpusFormat
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Problem, Utterance
from sonant.devices import beside
from sonant.model.encoders.base import Encoder, EncoderSettings
from sonant.model.heads.base import (
    Head,
    HeadContext,
    HeadSettings,
    Loss,
    NoTargetError,
    TextHead,
    TextHeadSettings,
)
from sonant.model.model import Model
from sonant.model.taps import Frames, Tap, Taps
from sonant.search.base import Scorer
from sonant.search.emissions import Emissions, FrameScores, Token
from sonant.text.policy import TextPolicy
from sonant.training.objectives import Objective

__all__ = [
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
    "HeadSettings",
    "Loss",
    "Model",
    "NoTargetError",
    "Objective",
    "Problem",
    "Reading",
    "Scorer",
    "Tap",
    "Taps",
    "TextHead",
    "TextHeadSettings",
    "TextPolicy",
    "Token",
    "Utterance",
    "beside",
]
