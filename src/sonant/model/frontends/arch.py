"""A learned frontend made from the lines of an architecture file, which reads the samples."""

from typing import Any, Self

from pydantic import ModelWrapValidatorHandler

from sonant.model.encoders.arch.codes import read_lines
from sonant.model.encoders.arch.network import ArchSettings, Network
from sonant.model.frontends.base import Frontend
from sonant.model.frontends.convolutional import Learned, LearnedSettings
from sonant.model.taps import Frames


class ArchFrontendSettings(LearnedSettings):
    """The layers of a wav2letter file. The width is what `NLABEL` stands for."""

    kind: str = "arch"
    file: str | None = None
    """It is read into `lines`, so that a model never needs it again."""
    name: str = "model.frontend.lines"
    """What messages call the lines."""
    lines: tuple[str, ...] = ()

    @classmethod
    def _read(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not (own := super()._read(value, handler)).file:
            return own
        read = ArchSettings.parse({"file": own.file})
        return handler({**value, "file": None, "name": read.name, "lines": read.lines})

    def build(self) -> Frontend:
        return ArchFrontend(self)


class ArchFrontend(Learned):
    def __init__(self, settings: ArchFrontendSettings) -> None:
        network = Network(read_lines(settings.name, settings.lines, 1, settings.width), 1)
        super().__init__(settings, network.layer_taps[-1].width)
        self.network, self.stride = network, network.layer_taps[-1].stride

    def encode(self, inputs: Frames) -> Frames:
        return self.network(inputs)[-1]
