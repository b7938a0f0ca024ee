"""The encoders. Importing one registers it."""

from sonant.model.encoders import (
    absent,
    conformer,
    convolutional,
    lean,
    pretrained,
    recurrent,
    transformer,
)

__all__ = ["absent", "conformer", "convolutional", "lean", "pretrained", "recurrent", "transformer"]
