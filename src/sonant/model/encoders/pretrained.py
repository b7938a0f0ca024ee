"""Waveform encoders of the wav2vec 2.0 family, as `transformers` builds them."""

from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import nn
from torch.nn import functional as F

from sonant.errors import SonantError, import_extra
from sonant.model.encoders.base import Encoder, EncoderSettings
from sonant.model.taps import Frames, Tap

Family = Literal["wav2vec2", "hubert", "wavlm", "data2vec-audio", "unispeech", "unispeech-sat"]
_ABOUT_THE_FILE = {"architectures", "dtype", "model_type", "return_dict", "transformers_version"}


def shaping_keys(family: str, config: dict[str, Any]) -> dict[str, Any]:
    """Only the family's own settings: others could name code for `transformers` to fetch."""
    usual = import_extra("transformers", "pretrained").AutoConfig.for_model(family).to_dict()
    known = usual.keys() - _ABOUT_THE_FILE
    return {key: value for key, value in config.items() if key in known and key[0] != "_"}


class PretrainedSettings(EncoderSettings):
    """Made by opening `hf:NAME`. The three sizes only describe what `config` says."""

    kind: str = "pretrained"
    reads_samples: ClassVar[bool] = True
    family: Family
    config: dict[str, Any] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        sizes = self.config.get("hidden_size"), self.config.get("num_hidden_layers")
        if sizes != (self.width, self.layers):
            raise ValueError("its width and layers must be those of its config.")
        return self

    def build(self, input_width: int) -> Encoder:
        if input_width != 1:
            raise SonantError("A pretrained encoder reads samples. Use frontend: waveform.")
        return PretrainedEncoder(self)


class PretrainedEncoder(Encoder):
    def __init__(self, settings: PretrainedSettings) -> None:
        super().__init__()
        transformers = import_extra("transformers", "pretrained")
        keys = shaping_keys(settings.family, settings.config)
        config = transformers.AutoConfig.for_model(settings.family, **keys)
        self.network = transformers.AutoModel.from_config(config)
        self.layer_taps = [Tap(settings.width, settings.stride)] * settings.layers
        self._stride = settings.stride

    def forward(self, inputs: Frames) -> list[Frames]:
        """One utterance at a time, since most of these networks let padding affect them."""
        lengths, outputs = -(-inputs.lengths // self._stride), []
        for samples, count, frames in zip(inputs.values, inputs.lengths, lengths, strict=True):
            waveform = F.pad(samples[:count, 0], (0, max(2 * self._stride - int(count), 0)))
            result = self.network(waveform[None], output_hidden_states=True)
            layers = torch.cat([*result.hidden_states[1:-1], result.last_hidden_state], dim=0)
            # Their convolutions are unpadded, so the last frame stands in for what is missing.
            places = torch.arange(int(frames), device=layers.device).clamp(max=layers.size(1) - 1)
            outputs.append(layers.transpose(0, 1)[places])  # (T, layers, D)
        padded = nn.utils.rnn.pad_sequence(outputs, batch_first=True)
        return [Frames(layer, lengths) for layer in padded.unbind(dim=2)]
