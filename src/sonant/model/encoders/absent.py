"""No encoder, for a model that only predicts text."""

from pydantic import Field

from sonant.model.encoders.base import Encoder, EncoderSettings
from sonant.model.taps import Frames, Tap


class AbsentSettings(EncoderSettings):
    """No encoder. The data is then text, for an `lm` head."""

    kind: str = "none"
    width: int = Field(default=0, ge=0, le=0)
    layers: int = Field(default=0, ge=0, le=0)
    stride: int = Field(default=1, ge=1, le=1)

    def build(self, input_width: int) -> Encoder:
        return Absent(input_width)


class Absent(Encoder):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layer_taps = [Tap(width, 1)]

    def forward(self, inputs: Frames) -> list[Frames]:
        return [inputs]
