"""The settings of sonant's frontend and encoder that equal a Hugging Face model's `config.json`.

Each family has a class with the keys that matter, and with the defaults of `transformers`. A key
with one possible value is one for which sonant implements no other.
"""

from typing import Literal, Self

from pydantic import Field, field_validator

from sonant.utils.settings import RawConfig, Settings


class _StoredSettings(Settings):
    """The keys that sonant reads from a file that has many more."""

    @classmethod
    def read(cls, stored: RawConfig, file: str) -> Self:
        """Validate the known keys of `stored`, or raise a `SettingError` that names the file."""
        return cls.parse({key: stored[key] for key in cls.model_fields if key in stored}, (file,))


class _WaveformPreprocessor(_StoredSettings):
    """The keys of `Wav2Vec2FeatureExtractor`."""

    sampling_rate: int = 16_000
    do_normalize: bool = True


class _FilterbankPreprocessor(_StoredSettings):
    """The keys of `SeamlessM4TFeatureExtractor`, which w2v-BERT uses."""

    sampling_rate: Literal[16_000] = 16_000
    num_mel_bins: Literal[80] = 80
    stride: Literal[2] = 2


class HfConfig(_StoredSettings):
    """The architecture of a family of Hugging Face models."""

    add_adapter: bool = False
    """Whether there are further layers, which lower the frame rate, under the head."""

    @property
    def has_preprocessor(self) -> bool:
        """Whether `convert` needs the feature extractor's settings."""
        return True

    def convert(self, preprocessor: RawConfig) -> RawConfig:
        """Return the `frontend` and `encoder` settings that equal this and a feature extractor."""
        raise NotImplementedError

    def head_obstacle(self) -> str | None:
        """Return the config key that puts layers which sonant lacks under the CTC head, if any."""
        return "add_adapter" if self.add_adapter else None


class _Wav2vec2Config(HfConfig):
    """wav2vec 2.0, XLS-R, MMS, HuBERT and UniSpeech."""

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: Literal["gelu"] = "gelu"
    layer_norm_eps: float = Field(default=1e-5, ge=1e-5, le=1e-5)
    do_stable_layer_norm: bool = False
    adapter_attn_dim: int | None = None
    conv_dim: tuple[int, ...] = (512,) * 7
    conv_kernel: tuple[int, ...] = (10, 3, 3, 3, 3, 2, 2)
    conv_stride: tuple[int, ...] = (5, 2, 2, 2, 2, 2, 2)
    conv_bias: bool = False
    feat_extract_norm: Literal["group", "layer"] = "group"
    feat_extract_activation: Literal["gelu"] = "gelu"
    feat_proj_layer_norm: bool = True
    num_conv_pos_embeddings: int = 128
    num_conv_pos_embedding_groups: int = 16
    conv_pos_batch_norm: Literal[False] = False

    @field_validator("conv_dim")
    @classmethod
    def _check_widths(cls, widths: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(widths)) != 1:
            raise ValueError("the convolutions should all have one width.")
        return widths

    def convert(self, preprocessor: RawConfig) -> RawConfig:
        extractor = _WaveformPreprocessor.read(preprocessor, "preprocessor_config")
        frontend = {
            "kind": "convolutional",
            "sample_rate": extractor.sampling_rate,
            "normalise": "utterance" if extractor.do_normalize else "none",
            "width": self.conv_dim[0],
            "kernels": self.conv_kernel,
            "strides": self.conv_stride,
            "bias": self.conv_bias,
            "norm": "each" if self.feat_extract_norm == "layer" else "first",
            "final_norm": self.feat_proj_layer_norm,
        }
        encoder = {
            "kind": "wav2vec2",
            "width": self.hidden_size,
            "layers": self.num_hidden_layers,
            "heads": self.num_attention_heads,
            "inner_width": self.intermediate_size,
            "pre_norm": self.do_stable_layer_norm,
            "bottleneck": (self.do_stable_layer_norm and self.adapter_attn_dim) or 0,
            "position_kernel": self.num_conv_pos_embeddings,
            "position_groups": self.num_conv_pos_embedding_groups,
            "position_layers": 1,
        }
        return {"frontend": frontend, "encoder": encoder}


class _WavlmConfig(_Wav2vec2Config):
    """WavLM, which adds a relative position bias."""

    num_buckets: int = 320
    max_bucket_distance: int = 800

    def convert(self, preprocessor: RawConfig) -> RawConfig:
        parts = super().convert(preprocessor)
        parts["encoder"] |= {"buckets": self.num_buckets, "max_distance": self.max_bucket_distance}
        return parts


class _Data2vecConfig(_Wav2vec2Config):
    """data2vec, whose position embedding has several layers."""

    num_conv_pos_embeddings: int = 5
    conv_pos_kernel_size: int = 19

    def convert(self, preprocessor: RawConfig) -> RawConfig:
        parts = super().convert(preprocessor)
        parts["frontend"]["norm"] = "each"
        parts["encoder"] |= {
            "pre_norm": False,
            "bottleneck": 0,
            "position_kernel": self.conv_pos_kernel_size,
            "position_layers": self.num_conv_pos_embeddings,
        }
        return parts


class _W2vBertConfig(HfConfig):
    """w2v-BERT 2.0."""

    hidden_size: int = 1024
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    intermediate_size: int = 4096
    hidden_act: Literal["swish", "silu"] = "swish"
    layer_norm_eps: float = Field(default=1e-5, ge=1e-5, le=1e-5)
    feature_projection_input_dim: Literal[160] = 160
    position_embeddings_type: Literal["relative_key"] = "relative_key"
    left_max_position_embeddings: int = 64
    right_max_position_embeddings: int = 8
    conv_depthwise_kernel_size: int = 31
    use_intermediate_ffn_before_adapter: bool = False

    def convert(self, preprocessor: RawConfig) -> RawConfig:
        _FilterbankPreprocessor.read(preprocessor, "preprocessor_config")
        encoder = {
            "kind": "w2v-bert",
            "width": self.hidden_size,
            "layers": self.num_hidden_layers,
            "heads": self.num_attention_heads,
            "inner_width": self.intermediate_size,
            "pre_norm": False,
            "kernel": self.conv_depthwise_kernel_size,
            "left_positions": self.left_max_position_embeddings,
            "right_positions": self.right_max_position_embeddings,
        }
        return {"frontend": {"kind": "w2v-bert"}, "encoder": encoder}

    def head_obstacle(self) -> str | None:
        if self.use_intermediate_ffn_before_adapter:
            return "use_intermediate_ffn_before_adapter"
        return super().head_obstacle()


class _WhisperConfig(HfConfig):
    """Whisper, of which only the encoder is taken."""

    d_model: int = 384
    encoder_layers: int = 4
    encoder_attention_heads: int = 6
    encoder_ffn_dim: int = 1536
    activation_function: Literal["gelu"] = "gelu"
    num_mel_bins: int = 80
    max_source_positions: int = 1500

    @property
    def has_preprocessor(self) -> bool:
        return False

    def convert(self, preprocessor: RawConfig) -> RawConfig:
        encoder = {
            "kind": "whisper",
            "width": self.d_model,
            "layers": self.encoder_layers,
            "heads": self.encoder_attention_heads,
            "inner_width": self.encoder_ffn_dim,
            "stored_positions": self.max_source_positions,
        }
        return {"frontend": {"kind": "whisper", "bins": self.num_mel_bins}, "encoder": encoder}


FAMILIES: dict[str, type[HfConfig]] = {
    "wav2vec2": _Wav2vec2Config,
    "wav2vec2-bert": _W2vBertConfig,
    "hubert": _Wav2vec2Config,
    "wavlm": _WavlmConfig,
    "data2vec-audio": _Data2vecConfig,
    "unispeech": _Wav2vec2Config,
    "unispeech-sat": _Wav2vec2Config,
    "whisper": _WhisperConfig,
}
"""The class for each `model_type` that can be loaded. XLS-R and MMS are of the type `wav2vec2`."""
