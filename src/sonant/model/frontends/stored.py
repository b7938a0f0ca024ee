"""For a corpus that has features, 10 ms apart, in place of audio."""

from pydantic import Field

from sonant.audio.augment import FeatureAxes
from sonant.audio.features import Features, standardise
from sonant.audio.reading import STORED_FRAME_SECONDS, Signal, StoredFeatures
from sonant.audio.sources import AudioError
from sonant.model.frontends.base import Frontend, FrontendSettings


class StoredSettings(FrontendSettings):
    """A corpus's own features. The plan takes them, with their `bins`, if it has no audio."""

    kind: str = "stored"
    bins: int = Field(80, ge=1, le=8192)

    def build(self) -> Frontend:
        return StoredFrontend(self)

    def __str__(self) -> str:
        return f"{self.bins} stored features"


class StoredFrontend(Frontend):
    def __init__(self, settings: StoredSettings) -> None:
        super().__init__()
        self.width, self.axes = settings.bins, FeatureAxes(STORED_FRAME_SECONDS, None)

    def extract(self, signal: Signal) -> Features:
        if not isinstance(signal, StoredFeatures) or signal.samples.shape[1] != self.width:
            wanted = f"{self.width} stored features a frame"
            raise AudioError("This input", f"does not have the {wanted} that the model reads.")
        return standardise(signal.samples)
