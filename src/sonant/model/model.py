"""The model: frontend → encoder → named heads."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import AfterValidator, Field, model_validator
from torch import Tensor, nn

from sonant.lm.ngram import NgramModel
from sonant.model.encoders.base import EncoderSettings, StreamingEncoder, run_shifted, shifted_taps
from sonant.model.encoders.pretrained import PretrainedEncoder
from sonant.model.file_format import TrainingRecord
from sonant.model.frontends.base import FrontendSettings
from sonant.model.heads.base import (
    FrameHeadSettings,
    Head,
    HeadContext,
    HeadSettings,
    TextHead,
    TextHeadSettings,
)
from sonant.model.heads.lm import LmHead, LmHeadSettings
from sonant.model.masking import MASK_TAP, MaskingSettings, SpanMasking
from sonant.model.taps import Frames, Tap, Taps
from sonant.search.base import GreedySettings, SearchSettings
from sonant.search.scorers import Scorer, ScorerSet, SearchRole
from sonant.text.lexicon import Lexicon
from sonant.text.normalizer import TextPolicy
from sonant.utils.devices import CPU, to_device
from sonant.utils.errors import SonantError, suggest
from sonant.utils.settings import RawConfig, SettingError, Settings

ChunkSeconds = Annotated[float, Field(ge=0, le=60)]
"""How much audio the encoder takes at a time, or 0 for a whole utterance."""


def _check_head_name(name: str) -> str:
    if not name.isidentifier() or name.startswith("_") or hasattr(nn.ModuleDict(), name):
        raise ValueError(f"'{name}' cannot name a head. Use another word, of letters and digits.")
    return name


class DecodeSettings(Settings):
    """How the model transcribes, unless it is told otherwise."""

    head: str | None = None
    """The head that transcribes unless another is asked for. By default, the first that can."""
    search: SearchSettings = SearchSettings.parse("greedy")
    """Training tunes a search in place of `greedy`, and keeps any other as it is given."""
    partners: tuple[str, ...] | None = None
    """The heads that may join another's search. By default, all that write the same units."""
    piece_seconds: float = Field(default=20.0, ge=0.1, le=900)
    """A recording over twice this long is cut at its pauses, into pieces of about this or less."""
    chunk_seconds: ChunkSeconds = 0.0
    """How much audio a model that streams hears at a time, or 0 for whole utterances."""
    pause_seconds: float = Field(default=0.8, ge=0.05, le=60)
    """In chunks, an utterance ends after a pause of this length."""


class ModelSettings(Settings):
    """A frontend feeds an encoder, whose layers the heads read."""

    text: TextPolicy = TextPolicy()
    frontend: FrontendSettings = FrontendSettings.parse("logmel")
    masking: MaskingSettings | None = None
    encoder: EncoderSettings = EncoderSettings.parse("lean")
    shifts: int = Field(default=1, ge=1, le=1000)
    """Run the encoder on this many advanced copies of its input, for as many times the frames."""
    heads: dict[Annotated[str, AfterValidator(_check_head_name)], HeadSettings] = Field(
        min_length=1
    )
    """By names of your choice, which are also those of their losses."""
    decode: DecodeSettings = DecodeSettings()

    @property
    def text_heads(self) -> list[str]:
        """Those that transcribe."""
        heads = self.heads.items()
        return [n for n, head in heads if isinstance(head, TextHeadSettings) and head.transcribes]

    @property
    def conversation_label(self) -> str | None:
        """The label that parts conversations, if a head follows them."""
        return next(filter(None, (head.conversation_label() for head in self.heads.values())), None)

    def search_for(self, name: str) -> SearchSettings:
        """The stored search is for heads that are searched in the same way as the main one."""
        heads = [self.heads[one] for one in (name, self.main_head)]
        kinds = {one.default_search for one in heads if isinstance(one, TextHeadSettings)}
        return self.decode.search if len(kinds) == 1 else GreedySettings()

    @property
    def main_head(self) -> str:
        return self.decode.head or (self.text_heads or list(self.heads))[0]

    def validate_streaming(self) -> str | None:
        """Why it cannot run in chunks, if it cannot."""
        if self.shifts > 1 or self.conversation_label:
            return "a model with shifts or conversations cannot stream. Leave those out."
        return self.encoder.validate_streaming() or self.frontend.validate_streaming()

    @model_validator(mode="after")
    def _check_chunks(self) -> Self:
        if self.decode.chunk_seconds and (objection := self.validate_streaming()):
            raise ValueError(f"decode.chunk_seconds is set, but {objection}")
        return self

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        for key, names in (("head", [self.decode.head]), ("partners", self.decode.partners or ())):
            for name in set(filter(None, names)).difference(self.text_heads):
                hint = suggest(name, self.text_heads)
                raise ValueError(f"decode.{key} is '{name}', but no such head transcribes. {hint}")
        if any(head.needs_masks for head in self.heads.values()) and not self.masking:
            raise ValueError("a contrastive head needs hidden frames. Add masking: {}.")
        for name, head in self.heads.items() if not self.encoder.layers else ():
            if not isinstance(head, LmHeadSettings):
                raise ValueError(f"the head '{name}' needs an encoder. Name one, such as lean.")
        if self.masking and self.shifts > 1:
            raise ValueError("masking does not go with shifts. Leave one out.")
        if len({head.conversation_label() for head in self.heads.values()} - {None}) > 1:
            raise ValueError("its heads follow different conversations. Give them one label.")
        return self


class Model(nn.Module):
    def __init__(self, settings: ModelSettings, inventories: Mapping[str, RawConfig]) -> None:
        super().__init__()
        self.settings, self.inventories = settings, dict(inventories)
        self.lm: NgramModel | None = None
        self.neural_lms: list[LmHead] = []
        """In the main head's units. They are no part of the network that is trained."""
        self.lexicon: Lexicon | None = None
        """To decode with, in place of any that the units have."""
        self.record: TrainingRecord | None = None
        """`recognition.familiarity.record_of` also knows that of a model that has none."""
        self.private_state: RawConfig | None = None
        """If it has been adapted: where to find its data again. This is kept out of its file."""
        self.path: Path | None = None
        """The file that it was loaded from."""
        self.frontend = settings.frontend.build()
        self.encoder = settings.encoder.build_with_outputs(self.frontend.width, self._num_outputs())
        if (stride := self.encoder.layer_taps[-1].stride) % settings.shifts:
            reason = f"it must divide the encoder's stride, which is {stride}. Change one of them."
            raise SettingError(("model", "shifts"), reason)
        self.masking = settings.masking and SpanMasking(
            settings.masking, self.frontend.width, stride
        )
        layers = shifted_taps(self.encoder, settings.shifts)
        self.tap_layers = {
            "frontend": 0,
            **{f"layer{number}": number for number in range(1, len(layers) + 1)},
            "middle": self.encoder.middle_layer,
            "encoder": len(layers),
        }
        shapes = [Tap(self.frontend.width, 1), *layers]
        shapes = [replace(tap, stride=tap.stride * self.frontend.stride) for tap in shapes]
        self.taps = {name: shapes[index] for name, index in self.tap_layers.items()}
        self.heads, hop = nn.ModuleDict(), self.frontend.axes.frame_seconds
        for name, head in settings.heads.items():
            if head.tap not in self.taps:
                reason = f"there is no tap '{head.tap}'. {suggest('', self.taps)}"
                raise SettingError(("model", "heads", name, "tap"), reason)
            context = HeadContext(name, self.taps, settings.text, inventories[name], hop)
            self.heads[name] = head.build(context)
        for name in self.heads:
            self.head(name).link_heads({other: self.head(other) for other in self.heads})

    def _num_outputs(self) -> int:
        name = self.settings.main_head
        if not isinstance(head := self.settings.heads[name], FrameHeadSettings):
            return self.settings.encoder.width
        return head.num_outputs(head.units.restore(self.inventories[name], self.settings.text))

    def forward(
        self,
        inputs: Tensor,  # (B, T, F)
        lengths: Tensor,  # (B,)
        chunk_seconds: float | None = None,  # By default, as it decodes.
        mask: float = 0.0,  # The probability for `masking`.
        stored: Sequence[int] = (),  # If any, the inputs are these layers' outputs, side by side.
        seeds: Sequence[int] = (),  # If any, each row's masks follow from its own.
    ) -> Taps:
        inputs = inputs if (device := self.device) == CPU else to_device(inputs, device)
        known = {0: Frames(inputs, lengths) if stored else self.frontend(Frames(inputs, lengths))}
        if stored:
            parts = zip(stored, inputs.chunk(len(stored), dim=2), strict=True)
            known = {number: Frames(values, lengths) for number, values in parts}
        heard, hidden = known, {}
        if mask and self.masking:
            masked, hidden[MASK_TAP] = self.masking(known[0], mask, seeds)
            heard = {0: masked}
        taps = self.to_taps(self._encode(heard, self.chunk_frames(chunk_seconds))) | hidden
        return taps | {"frontend": known[0]} if hidden else taps

    def _encode(self, known: dict[int, Frames], chunk: int) -> Mapping[int, Frames]:
        if 0 not in known:
            assert isinstance(self.encoder, PretrainedEncoder)
            return self.encoder.forward_from(known)
        if chunk:
            assert isinstance(self.encoder, StreamingEncoder)
            return dict(enumerate([known[0], *self.encoder(known[0], chunk)]))
        return dict(
            enumerate([known[0], *run_shifted(self.encoder, known[0], self.settings.shifts)])
        )

    def to_taps(self, outputs: Mapping[int, Frames]) -> Taps:
        """From the layers' outputs by number, where 0 is the frontend."""
        return {name: outputs[at] for name, at in self.tap_layers.items() if at in outputs}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def move_to(self, device: torch.device) -> Self:
        for one in self.neural_lms:
            one.to(device)
        return self.to(device)

    @property
    def has_vocabulary(self) -> bool:
        """A model that is only pretrained has none."""
        return any(inventory.get("symbols") for inventory in self.inventories.values())

    def layer_stride(self, layer: int) -> int:
        return self.taps[f"layer{layer}" if layer else "frontend"].stride

    def chunk_frames(self, seconds: float | None = None) -> int:
        """The whole output frames that fit in a chunk, and at least one unless there are none."""
        seconds = self.settings.decode.chunk_seconds if seconds is None else seconds
        frames = seconds / (self.frontend.axes.frame_seconds * self.taps["encoder"].stride)
        return max(int(frames + 1e-6), 1) if seconds else 0

    def set_chunking(self, seconds: float | None, pause_seconds: float | None = None) -> None:
        """`None` keeps a setting as it is."""
        given = {"chunk_seconds": seconds, "pause_seconds": pause_seconds}
        changes = {key: value for key, value in given.items() if value is not None}
        decode = DecodeSettings.parse(self.settings.decode.dump() | changes)
        self.settings = self.settings.model_copy(update={"decode": decode})
        if pause_seconds and not self.chunk_frames():
            raise SonantError("--pause is for a model that hears chunks. Leave it out.")
        if seconds:
            self.require_streaming()

    def require_streaming(self) -> None:
        cure = "Train one that can with --preset streaming"
        if self.settings.validate_streaming():
            raise SonantError(f"This model cannot stream: it needs whole utterances. {cure}.")
        if not self.chunk_frames():
            raise SonantError(
                f"This model is set to hear whole utterances, so it cannot stream. {cure}, or if "
                "it has learned chunks, give their size with --chunk SECONDS."
            )

    def head(self, name: str) -> Head:
        head = self.heads[name]
        assert isinstance(head, Head)
        return head

    def text_head(self, name: str | None = None) -> TextHead:
        """The head of this name, or the main one, which must be able to transcribe."""
        name = name or self.settings.main_head
        head = self.heads[name] if name in self.heads else None  # noqa: SIM401 (it has no `get`)
        if not isinstance(head, TextHead) or not head.settings.transcribes:
            is_lm = isinstance(head, LmHead)
            hint = "It is an LM, for --lm." if is_lm else suggest(name, self.settings.text_heads)
            hint = (
                hint if self.has_vocabulary else "Train one on it: sonant train DATA --init MODEL"
            )
            raise SettingError((), f"The model has no head '{name}' that transcribes. {hint}")
        return head

    def search_heads(self, lead: TextHead) -> dict[SearchRole, TextHead]:
        """The heads that can search with `lead`: itself, and the highest one of each other role."""
        names, panel = self.settings.decode.partners, {lead.settings.role: lead}
        heads = map(self.text_head, self.settings.text_heads if names is None else names)
        able = {"forward", "backward", *["ctc"] * ("other" not in panel)}  # One gives the frames.
        for head in sorted(heads, key=lambda head: -self.tap_layers[head.tap]):
            if head.output_signature() == lead.output_signature() and head.settings.role in able:
                panel.setdefault(head.settings.role, head)
        return panel

    def scorer(self, lead: TextHead, taps: Taps) -> Scorer:
        scorers: dict[str, Any] = {
            role: one.scorer(taps) for role, one in self.search_heads(lead).items()
        }
        own: Scorer = scorers[lead.settings.role]
        return ScorerSet(own, *map(scorers.get, ("ctc", "forward", "backward")))

    def alignment_head(self, lead: TextHead) -> TextHead:
        """The head that scores frames for `lead`, which aligning needs."""
        if not (head := (panel := self.search_heads(lead)).get("other", panel.get("ctc"))):
            raise SonantError(f"The head '{lead.name}' cannot align. Name a CTC or ASG --head.")
        return head


def match_parameters(names: Iterable[str], patterns: Iterable[str], key: str) -> set[str]:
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
