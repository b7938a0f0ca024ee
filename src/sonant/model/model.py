"""The model: frontend → encoder → named heads."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator
from torch import Tensor, nn

from sonant.errors import suggest
from sonant.lm.ngram import NgramModel
from sonant.model.encoders.base import EncoderSettings
from sonant.model.encoders.shifting import run_shifted, shifted_taps
from sonant.model.frontends.base import FrontendSettings
from sonant.model.heads.base import Head, HeadContext, HeadSettings, TextHead, TextHeadSettings
from sonant.model.heads.frames import FrameHeadSettings
from sonant.model.taps import Frames, Tap, Taps
from sonant.search.base import Search
from sonant.settings import Document, SettingError, Settings
from sonant.text.lexicon import Lexicon
from sonant.text.policy import TextPolicy


def _check_name(name: str) -> str:
    if not name.isidentifier() or name.startswith("_") or hasattr(nn.ModuleDict(), name):
        raise ValueError(f"'{name}' cannot name a head. Use another word, of letters and digits.")
    return name


class DecodeSettings(Settings):
    head: str | None = None
    """The head that transcribes unless another is asked for. By default, the first that can."""
    search: Search = Search.parse("greedy")
    piece_seconds: float = Field(default=20.0, ge=0.1, le=900)
    """A recording over twice this long is cut at its pauses, into pieces of about this or less."""


class ModelSettings(Settings):
    text: TextPolicy = TextPolicy()
    frontend: FrontendSettings = FrontendSettings.parse("logmel")
    encoder: EncoderSettings = EncoderSettings.parse("lean")
    shifts: int = Field(default=1, ge=1, le=1000)
    """Run the encoder on this many advanced copies of its input, for as many times the frames."""
    heads: dict[Annotated[str, AfterValidator(_check_name)], HeadSettings] = Field(min_length=1)
    decode: DecodeSettings = DecodeSettings()

    @property
    def text_heads(self) -> list[str]:
        return [name for name, head in self.heads.items() if isinstance(head, TextHeadSettings)]

    @property
    def main_head(self) -> str:
        return self.decode.head or (self.text_heads or list(self.heads))[0]

    @model_validator(mode="after")
    def _check_decoding_head(self) -> Self:
        if (head := self.decode.head) and head not in self.text_heads:
            hint = suggest(head, self.text_heads)
            raise ValueError(f"decode.head is '{head}', but no such head transcribes. {hint}")
        return self


class Model(nn.Module):
    def __init__(self, settings: ModelSettings, inventories: Mapping[str, Document]) -> None:
        super().__init__()
        self.settings, self.inventories = settings, dict(inventories)
        self.lm: NgramModel | None = None
        self.lexicon: Lexicon | None = None
        """To decode with, in place of any that the units have."""
        self.frontend = settings.frontend.build()
        self.encoder = settings.encoder.build_for(self.frontend.width, self._outputs())
        if (stride := self.encoder.layer_taps[-1].stride) % settings.shifts:
            reason = f"it must divide the encoder's stride, which is {stride}. Change one of them."
            raise SettingError(("model", "shifts"), reason)
        layers = shifted_taps(self.encoder, settings.shifts)
        # Where each tap lies in the frontend's output followed by the layers' outputs.
        self._tap_index = {
            "frontend": 0,
            **{f"layer{number}": number for number in range(1, len(layers) + 1)},
            "middle": max(len(layers) // 2, 1),
            "encoder": len(layers),
        }
        shapes = [Tap(self.frontend.width, 1), *layers]
        shapes = [replace(tap, stride=tap.stride * self.frontend.stride) for tap in shapes]
        self.taps = {name: shapes[index] for name, index in self._tap_index.items()}
        self.heads = nn.ModuleDict()
        for name, head in settings.heads.items():
            if head.tap not in self.taps:
                reason = f"there is no tap '{head.tap}'. {suggest('', self.taps)}"
                raise SettingError(("model", "heads", name, "tap"), reason)
            context = HeadContext(name, self.taps, settings.text, inventories[name])
            self.heads[name] = head.build(context)

    def _outputs(self) -> int:
        name = self.settings.main_head
        if not isinstance(head := self.settings.heads[name], FrameHeadSettings):
            return self.settings.encoder.width
        return head.outputs(head.units.restore(self.inventories[name], self.settings.text))

    def forward(self, inputs: Tensor, lengths: Tensor) -> Taps:  # (B, T, F), (B,)
        features = self.frontend(Frames(inputs, lengths))
        outputs = [features, *run_shifted(self.encoder, features, self.settings.shifts)]
        return {name: outputs[index] for name, index in self._tap_index.items()}

    def head(self, name: str) -> Head:
        head = self.heads[name]
        assert isinstance(head, Head)
        return head

    def text_head(self, name: str | None = None) -> TextHead:
        """The head of this name, or the main one, which must be able to transcribe."""
        name = name or self.settings.main_head
        head = self.heads[name] if name in self.heads else None  # noqa: SIM401 (it has no `get`)
        if not isinstance(head, TextHead):
            hint = suggest(name, self.settings.text_heads)
            raise SettingError((), f"The model has no head '{name}' that transcribes. {hint}")
        return head

    def frame_seconds(self, head: Head) -> float:
        return self.frontend.axes.frame_seconds * self.taps[head.tap].stride


def select_names(names: Iterable[str], patterns: Iterable[str], key: str) -> set[str]:
    """The parameter names under any of `patterns`, such as `encoder.layer1` or `*.bias`.

    A pattern that selects nothing is a mistake in the recipe's `key`.
    """
    names, selected = list(names), set()
    for pattern in patterns:
        found = {name for name in names if fnmatchcase(f"{name}.", f"{pattern}.*")}
        # The frontend is always a part of the model, even when it has nothing to learn.
        if not found and pattern != "frontend":
            parts = {".".join(name.split(".")[:depth]) for name in names for depth in (1, 2)}
            reason = f"no parameter is named '{pattern}'. {suggest(pattern, parts)}"
            raise SettingError((key,), reason)
        selected |= found
    return selected
