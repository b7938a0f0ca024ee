"""The numbers in which training multiplies matrices."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal

import torch

Precision = Literal["float32", "bfloat16", "float16"]
FIRST_SCALE = 4096.0
_LEAST_SCALE, _GROWS_BELOW, _UPDATES_TO_GROW = 2**-10, 32_000, 2000


def computing_in(precision: Precision, device: torch.device) -> AbstractContextManager[object]:
    if precision == "float32":
        return nullcontext()
    return torch.autocast(device.type, getattr(torch, precision))


def quickest_on_gpu() -> Precision:
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


@dataclass
class LossScale:
    """Multiplies a task's loss, so that float16 does not round its small gradients to zero."""

    value: float = FIRST_SCALE
    clean: float = 0
    """Updates since it changed."""

    def lower(self) -> bool:
        """Whether there is any point in trying again."""
        self.value, self.clean = self.value / 2, 0
        return self.value >= _LEAST_SCALE

    def held(self) -> None:
        self.clean += 1
        if self.clean >= _UPDATES_TO_GROW and self.value < _GROWS_BELOW:
            self.value, self.clean = 2 * self.value, 0
