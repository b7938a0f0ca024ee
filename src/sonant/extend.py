"""All that a plug-in needs. Defining a subclass with a new `kind` registers it.

See docs/plugins.md.
"""

from sonant.audio.augment import Augmentation, FeatureAxes
from sonant.audio.effects import Effect
from sonant.audio.io import AudioSpan
from sonant.corpus.batch import Batch
from sonant.corpus.formats.base import CorpusFormat
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Problem, Utterance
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
from sonant.search.scorers import Emissions, FrameScores, Scorer, Token
from sonant.text.normalizer import TextPolicy
from sonant.training.methods.base import Objective
from sonant.utils.devices import beside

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
