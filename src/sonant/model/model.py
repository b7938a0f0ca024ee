"""The model, frontend → encoder → named heads, and its section of a recipe."""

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
from sonant.model.heads.lm import LmHead
from sonant.model.masking import MASK_TAP, MaskingSettings, SpanMasking
from sonant.model.taps import Frames, Tap, Taps
from sonant.search.base import GreedySettings, SearchSettings
from sonant.search.scorers import Scorer, ScorerSet, SearchRole
from sonant.text.lexicon import Lexicon
from sonant.text.normalizer import TextPolicy
from sonant.text.punctuation.restorer import Punctuator
from sonant.utils.devices import CPU, to_device
from sonant.utils.errors import SonantError, suggest
from sonant.utils.settings import RawConfig, SettingError, Settings

ChunkSeconds = Annotated[float, Field(ge=0, le=60)]
"""The seconds of audio that the encoder takes at a time, or 0 for a whole utterance."""


def _check_head_name(name: str) -> str:
    if not name.isidentifier() or name.startswith("_") or hasattr(nn.ModuleDict(), name):
        raise ValueError(f"'{name}' cannot name a head. Use another word, of letters and digits.")
    return name


class DecodeSettings(Settings):
    """How the model decodes, unless a command's options say otherwise."""

    head: str | None = None
    """The head that transcribes unless another is asked for. By default, the first that can."""
    search: SearchSettings = SearchSettings.parse("greedy")
    """The decoding algorithm. Training replaces `greedy` by a tuned search, and keeps any other."""
    partners: tuple[str, ...] | None = None
    """The heads that may join another head's search. By default, all with the same tokenizer."""
    piece_seconds: float = Field(default=20.0, ge=0.1, le=900)
    """A recording over twice this many seconds long is cut at its pauses, into segments of about
    this length or less."""
    chunk_seconds: ChunkSeconds = 0.0
    """The chunk size of a streaming model, in seconds, or 0 to decode whole utterances."""
    pause_seconds: float = Field(default=0.8, ge=0.05, le=60)
    """Endpointing: in chunked decoding, an utterance ends after a pause of this many seconds."""


class ModelSettings(Settings):
    """The model: a frontend feeds an encoder, whose layers the heads read."""

    text: TextPolicy = TextPolicy()
    """How transcripts are normalised."""
    frontend: FrontendSettings = FrontendSettings.parse("logmel")
    """The feature extractor."""
    masking: MaskingSettings | None = None
    """Span masking of the frontend's output, for self-supervised training."""
    encoder: EncoderSettings = EncoderSettings.parse("lean")
    """The acoustic encoder."""
    shifts: int = Field(default=1, ge=1, le=1000)
    """Run the encoder on this many time-shifted copies of its input, and interleave the outputs,
    which multiplies the frame rate."""
    heads: dict[Annotated[str, AfterValidator(_check_head_name)], HeadSettings] = Field(
        min_length=1
    )
    """The heads, under names of your choice. Each name is also that of the head's main loss."""
    decode: DecodeSettings = DecodeSettings()
    """How the model decodes."""

    @property
    def text_heads(self) -> list[str]:
        """The names of the heads that transcribe."""
        return [name for name, head in self.heads.items() if head.transcribes]

    @property
    def conversation_label(self) -> str | None:
        """The label that groups utterances into conversations, if a head carries state over."""
        return next(filter(None, (head.conversation_label() for head in self.heads.values())), None)

    def search_for(self, name: str) -> SearchSettings:
        """Return the stored search if a head is decoded like the main one, or else greedy."""
        heads = self.heads[name], self.heads[self.main_head]
        kinds = {head.default_search for head in heads if isinstance(head, TextHeadSettings)}
        return self.decode.search if len(kinds) == 1 else GreedySettings()

    @property
    def main_head(self) -> str:
        """The name of the head that transcribes by default, or of the first if none can."""
        return self.decode.head or (self.text_heads or list(self.heads))[0]

    def validate_streaming(self) -> str | None:
        """Return why the model cannot run in chunks, or `None` if it can."""
        if self.shifts > 1 or self.conversation_label:
            return "a model with shifts or conversations cannot stream. Leave those out."
        return self.encoder.validate_streaming() or self.frontend.validate_streaming()

    @model_validator(mode="after")
    def _check_chunks(self) -> Self:
        if self.decode.chunk_seconds and (reason := self.validate_streaming()):
            raise ValueError(f"decode.chunk_seconds is set, but {reason}")
        return self

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        for key, names in (("head", [self.decode.head]), ("partners", self.decode.partners or ())):
            for name in set(filter(None, names)).difference(self.text_heads):
                hint = suggest(name, self.text_heads)
                raise ValueError(f"decode.{key} is '{name}', but no such head transcribes. {hint}")
        if any(head.needs_masks for head in self.heads.values()) and not self.masking:
            raise ValueError("a contrastive head needs masked frames. Add masking: {}.")
        for name, head in self.heads.items():
            if not self.encoder.layers and head.needs_encoder:
                raise ValueError(f"the head '{name}' needs an encoder. Name one, such as lean.")
        if self.masking and self.shifts > 1:
            raise ValueError("masking does not go with shifts. Leave one out.")
        if len({head.conversation_label() for head in self.heads.values()} - {None}) > 1:
            raise ValueError("its heads follow different conversations. Give them one label.")
        return self


class Model(nn.Module):
    """A frontend, an encoder and named heads, with the LMs and lexicon that decode their output.

    `forward` runs the frontend and the encoder, and returns the taps. A head computes its own
    losses and scores from those. `inventories` has each head's vocabulary or classes, by its name.
    """

    def __init__(self, settings: ModelSettings, inventories: Mapping[str, RawConfig]) -> None:
        super().__init__()
        self.settings, self.inventories = settings, dict(inventories)
        self.lm: NgramModel | None = None
        self.neural_lms: list[LmHead] = []
        """They have the main head's vocabulary. They are not submodules, and are not trained."""
        self.lexicon: Lexicon | None = None
        """The lexicon to decode with, in place of any that the tokenizer has."""
        self.punctuator: Punctuator | None = None
        """What restores capitals and punctuation, if its text had any to learn from."""
        self.record: TrainingRecord | None = None
        """What it was trained on. `get_training_record` works this out for an older model."""
        self.private_state: RawConfig | None = None
        """Where an adapted model's data can be found again. This is kept out of its file."""
        self.path: Path | None = None
        """The file that it was loaded from."""
        self.frontend = settings.frontend.build()
        self.encoder = settings.encoder.build_with_outputs(self.frontend.width, self._num_outputs())
        stride = self.encoder.layer_taps[-1].stride
        if stride % settings.shifts:
            reason = f"it must divide the encoder's stride, which is {stride}. Change one of them."
            raise SettingError(("model", "shifts"), reason)
        masking = settings.masking
        self.masking = SpanMasking(masking, self.frontend.width, stride) if masking else None
        layers = shifted_taps(self.encoder, settings.shifts)
        self.tap_layers = {
            "frontend": 0,
            **{f"layer{number}": number for number in range(1, len(layers) + 1)},
            "middle": self.encoder.middle_layer,
            "encoder": len(layers),
        }
        """The layer that each tap names. Layer 0 is the frontend."""
        shapes = [Tap(self.frontend.width, 1), *layers]
        shapes = [replace(tap, stride=tap.stride * self.frontend.stride) for tap in shapes]
        self.taps = {name: shapes[index] for name, index in self.tap_layers.items()}
        self.heads = nn.ModuleDict()
        hop_seconds = self.frontend.axes.frame_seconds
        for name, head in settings.heads.items():
            if head.tap not in self.taps:
                reason = f"there is no tap '{head.tap}'. {suggest('', self.taps)}"
                raise SettingError(("model", "heads", name, "tap"), reason)
            context = HeadContext(name, self.taps, settings.text, inventories[name], hop_seconds)
            self.heads[name] = head.build(context)
        for name in self.heads:
            self.head(name).link_heads({other: self.head(other) for other in self.heads})

    def _num_outputs(self) -> int:
        """Return the main head's number of logits, for an encoder that ends in its output layer."""
        name = self.settings.main_head
        head = self.settings.heads[name]
        if not isinstance(head, FrameHeadSettings):
            return self.settings.encoder.width
        return head.num_outputs(head.units.restore(self.inventories[name], self.settings.text))

    def forward(
        self,
        inputs: Tensor,  # (B, T, F)
        lengths: Tensor,  # (B,)
        chunk_seconds: float | None = None,
        mask: float = 0.0,
        stored: Sequence[int] = (),
        seeds: Sequence[int] = (),
    ) -> Taps:
        """Run the frontend and the encoder, and return every layer's output by its tap's name.

        `chunk_seconds` is the chunk size, by default that of decoding. `mask` is the probability
        of span masking, and `seeds` may give each utterance the seed of its masks. If `stored`
        lists layers, `inputs` holds their cached outputs side by side, in place of features.
        """
        if (device := self.device) != CPU:
            inputs = to_device(inputs, device)
        if stored:
            parts = zip(stored, inputs.chunk(len(stored), dim=2), strict=True)
            outputs = {layer: Frames(values, lengths) for layer, values in parts}
        else:
            outputs = {0: self.frontend(Frames(inputs, lengths))}
        chunk = self.chunk_frames(chunk_seconds)
        if not (mask and self.masking):
            return self._encode(outputs, chunk)
        # The `frontend` tap keeps the unmasked frames, which a contrastive loss needs as targets.
        masked, is_masked = self.masking(outputs[0], mask, seeds)
        return self._encode({0: masked}, chunk) | {MASK_TAP: is_masked, "frontend": outputs[0]}

    def _encode(self, outputs: dict[int, Frames], chunk: int) -> Taps:
        """Run the layers above those whose `outputs` are known, in chunks of `chunk` frames."""
        if 0 not in outputs:
            return self.to_taps(self.encoder.forward_from(outputs))
        if chunk:
            assert isinstance(self.encoder, StreamingEncoder)
            layers = self.encoder(outputs[0], chunk)
        else:
            layers = run_shifted(self.encoder, outputs[0], self.settings.shifts)
        return self.to_taps(dict(enumerate([outputs[0], *layers])))

    def to_taps(self, outputs: Mapping[int, Frames]) -> Taps:
        """Name the layers' outputs, which are given by number. Layer 0 is the frontend."""
        return {name: outputs[layer] for name, layer in self.tap_layers.items() if layer in outputs}

    @property
    def device(self) -> torch.device:
        """The device that holds the parameters."""
        return next(self.parameters()).device

    def move_to(self, device: torch.device) -> Self:
        """Move the model and its neural LMs to a device."""
        for lm in self.neural_lms:
            lm.to(device)
        return self.to(device)

    @property
    def has_vocabulary(self) -> bool:
        """Whether any head has tokens. A model that is only pretrained has none."""
        return any(inventory.get("symbols") for inventory in self.inventories.values())

    def layer_stride(self, layer: int) -> int:
        """Return a layer's subsampling factor. Layer 0 is the frontend."""
        return self.taps[f"layer{layer}" if layer else "frontend"].stride

    def chunk_frames(self, seconds: float | None = None) -> int:
        """Return the output frames in a chunk: at least 1, or 0 for whole utterances."""
        seconds = self.settings.decode.chunk_seconds if seconds is None else seconds
        frames = seconds / (self.frontend.axes.frame_seconds * self.taps["encoder"].stride)
        return max(int(frames + 1e-6), 1) if seconds else 0

    def set_chunking(self, seconds: float | None, pause_seconds: float | None = None) -> None:
        """Change the chunk size and the endpointing pause. `None` keeps a setting as it is."""
        options = {"chunk_seconds": seconds, "pause_seconds": pause_seconds}
        changes = {key: value for key, value in options.items() if value is not None}
        decode = DecodeSettings.parse(self.settings.decode.dump() | changes)
        self.settings = self.settings.model_copy(update={"decode": decode})
        if pause_seconds and not self.chunk_frames():
            raise SonantError("--pause is for a model that decodes in chunks. Leave it out.")
        if seconds:
            self.require_streaming()

    def require_streaming(self) -> None:
        """Raise `SonantError` unless the model is able, and set, to decode in chunks."""
        cure = "Train one that can with --preset streaming"
        if self.settings.validate_streaming():
            raise SonantError(f"This model cannot stream: it needs whole utterances. {cure}.")
        if not self.chunk_frames():
            raise SonantError(
                f"This model is set to decode whole utterances, so it cannot stream. {cure}, or "
                "if it was trained on chunks, give their size with --chunk SECONDS."
            )

    def head(self, name: str) -> Head:
        """Return the head of this name."""
        head = self.heads[name]
        assert isinstance(head, Head)
        return head

    def text_head(self, name: str | None = None) -> TextHead:
        """Return the head of this name, or the main one. It must be able to transcribe."""
        name = name or self.settings.main_head
        head = self.heads[name] if name in self.heads else None  # noqa: SIM401 (it has no `get`)
        if isinstance(head, TextHead) and head.settings.transcribes:
            return head
        if not self.has_vocabulary:
            hint = "Train one on it: sonant train DATA --init MODEL"
        elif isinstance(head, LmHead):
            hint = "It is an LM, for --lm."
        else:
            hint = suggest(name, self.settings.text_heads)
        raise SettingError((), f"The model has no head '{name}' that transcribes. {hint}")

    def search_roles(self, head: TextHead) -> list[SearchRole]:
        """Return the roles of the heads that join `head`'s search, and their `further_roles`."""
        heads = self.search_heads(head)
        return [*heads, *(role for x in heads.values() for role in x.settings.further_roles)]

    def search_heads(self, main: TextHead) -> dict[SearchRole, TextHead]:
        """Return the heads that decode together with `main`, by role.

        Besides `main` itself, each role goes to the highest head with the same tokens and frames.
        """
        partners = self.settings.decode.partners
        candidates = map(self.text_head, self.settings.text_heads if partners is None else partners)
        roles = {"forward", "backward"}
        if main.settings.role != "other":  # An ASG head gives the per-frame scores itself.
            roles.add("ctc")
        heads = {main.settings.role: main}
        for head in sorted(candidates, key=lambda head: -self.tap_layers[head.tap]):
            if head.settings.role in roles and head.output_signature() == main.output_signature():
                heads.setdefault(head.settings.role, head)
        return heads

    def scorer(self, main: TextHead, taps: Taps) -> Scorer:
        """Return a batch's scores from `main` and from the heads that decode together with it."""
        heads = self.search_heads(main)
        scorers: dict[str, Any] = {role: head.scorer(taps) for role, head in heads.items()}
        partners = map(scorers.get, ("ctc", "forward", "backward"))
        return ScorerSet(scorers[main.settings.role], *partners)

    def alignment_head(self, main: TextHead) -> TextHead:
        """Return `main` or its CTC partner, whichever gives the per-frame scores for alignment."""
        heads = self.search_heads(main)
        if head := heads.get("other", heads.get("ctc")):
            return head
        raise SonantError(f"The head '{main.name}' cannot align. Name a CTC or ASG --head.")


def match_parameters(names: Iterable[str], patterns: Iterable[str], key: str) -> set[str]:
    """Return the parameter names under any of `patterns`, such as `encoder.layer1` or `*.bias`.

    A pattern that matches nothing is reported as a mistake in the recipe's `key`.
    """
    names = list(names)
    selected: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(f"{name}.", f"{pattern}.*")}
        # The frontend is always a part of the model, even when it has no parameters.
        if not matches and pattern != "frontend":
            modules = {".".join(name.split(".")[:depth]) for name in names for depth in (1, 2)}
            reason = f"no parameter is named '{pattern}'. {suggest(pattern, modules)}"
            raise SettingError((key,), reason)
        selected |= matches
    return selected
