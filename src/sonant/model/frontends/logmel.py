"""The default frontend."""

import math

from pydantic import Field

from sonant.audio.augment import FeatureAxes
from sonant.audio.features import DYNAMIC_RANGE, Features, LogMel
from sonant.audio.reading import Samples
from sonant.audio.running import Reach, RunningNormaliser
from sonant.model.frontends.base import AudioFrontend, Frontend, Normalisation, WindowedSettings


class LogMelSettings(WindowedSettings):
    """The log of the power in mel bins."""

    kind: str = "logmel"
    bins: int = Field(default=40, ge=8, le=512)
    normalise: Normalisation = "bins"
    """How each utterance is normalised. The plan chooses `speech`, which ignores silence."""

    def build(self) -> Frontend:
        return LogMelFrontend(self)


class LogMelFrontend(AudioFrontend):
    def __init__(self, settings: LogMelSettings) -> None:
        by_speech = settings.normalise == "speech"
        mel = LogMel(settings.sample_rate, settings.bins, settings.window, settings.hop, by_speech)
        axes = FeatureAxes(settings.hop / settings.sample_rate, mel.centres_hz)
        super().__init__(settings, settings.bins, axes)
        self._mel = mel.absolute if settings.normalise == "running" else mel
        can_batch = settings.normalise in ("speech", "bins") and settings.channels == 1
        self.batched = mel if can_batch else None
        half = settings.window // 2
        self.reach = Reach(settings.hop, half + 1, max(half - settings.hop, 0))

    def features(self, samples: Samples) -> Features:
        return self._mel(samples)

    def running_normaliser(self) -> RunningNormaliser:
        return RunningNormaliser(self.axes.frame_seconds, -math.log(DYNAMIC_RANGE))
