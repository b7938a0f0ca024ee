"""Loading a Hugging Face speech model (wav2vec 2.0, HuBERT, WavLM, Whisper...) as a sonant model.

The tables here map the config and the state-dict keys of `transformers` to sonant's.
"""

import os
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sonant.model.file_format import HF_PREFIX
from sonant.model.hf_hub import hf_loading, safe_load_options
from sonant.model.model import Model, ModelSettings
from sonant.text.normalizer import detect_vocabulary_case
from sonant.utils.errors import SonantError
from sonant.utils.settings import RawConfig, SettingError

_MODEL_TYPES = "wav2vec2 hubert wavlm data2vec-audio unispeech unispeech-sat whisper".split()
"""The families that can be loaded. XLS-R and MMS are of the type `wav2vec2`."""
_REQUIRED_CONFIG = {
    "add_adapter": False,
    "conv_pos_batch_norm": False,
    "layer_norm_eps": 1e-5,
    **dict.fromkeys(("hidden_act", "feat_extract_activation", "activation_function"), "gelu"),
}
"""The config keys for which sonant's encoders implement only one value."""
_IGNORED_CONFIG_KEYS = "architectures dtype model_type return_dict transformers_version".split()
_MAX_ALPHABET_SIZE = 64
"""A larger vocabulary is multilingual, so a dotless i in it says nothing about casing rules."""

_KEY_MAP = {
    r"feature_extractor.conv_layers.0.conv": "frontend.first",
    r"feature_extractor.conv_layers.(\d+).conv": lambda m: f"frontend.others.{int(m[1]) - 1}",
    r"feature_extractor.conv_layers.(\d+).layer_norm": r"frontend.norms.\1",
    r"feature_projection.layer_norm": "frontend.norm",
    r"feature_projection.projection": "encoder.front.project",
    r"encoder.pos_conv_embed.conv": "encoder.front.positions.0",
    r"encoder.pos_conv_embed.layers.(\d+).conv": r"encoder.front.positions.\1",
    r"encoder.layers.0.attention.rel_attn_embed": "encoder.front.distances.embedding",
    r"conv1": "encoder.front.first",
    r"conv2": "encoder.front.second",
    r"(encoder.)?layer_norm": "encoder.norm",
    r"(encoder.)?layers.(\d+)": lambda m: f"encoder.layer{int(m[2]) + 1}",
}
"""Patterns for the start of a state-dict key, and their replacements, applied in this order."""
_LAYER_KEY_MAP = {
    r"(attention|self_attn).q_proj": "split",
    r"(attention|self_attn).out_proj": "join",
    r"attention.gru_rel_pos_linear": "gate.project",
    r"attention.gru_rel_pos_const": "gate.gain",
    r"feed_forward.intermediate_dense|fc1": "expand",
    r"feed_forward.output_dense|fc2": "project",
    r"(self_attn_)?layer_norm": "norm1",
    r"final_layer_norm": "norm2",
    r"adapter_layer.norm": "bottleneck.0",
    r"adapter_layer.linear_1": "bottleneck.1",
    r"adapter_layer.linear_2": "bottleneck.3",
}
"""The same for the part of a key that follows a Transformer layer's number."""


def load_hf_model(name: str, needs_head: bool) -> Model:
    """Load a model from the hub or from a folder.

    A model that was not trained for CTC is refused if the caller `needs_head`, and otherwise gets
    a CTC head with an empty vocabulary.
    """
    hf_model, tokenizer, extractor = _load_pretrained(os.path.expanduser(name), needs_head)
    config = hf_model.config
    token_ids = _token_ids(tokenizer, config) if tokenizer else {}
    special_letters = [token for token in token_ids if len(token) > 1 or not token.isalnum()]
    text = {
        "case": detect_vocabulary_case(list(token_ids)),
        "alphabet": [letter for letter in special_letters if letter not in " '"],
        "separators": ",;-",  # Unless the alphabet has them.
        "dotless_i": "ı" in token_ids and len(token_ids) < _MAX_ALPHABET_SIZE,
        "version": 2,
    }
    try:
        settings = convert_hf_config(config, extractor) | {"text": text, "heads": {"ctc": "ctc"}}
        with torch.device("meta"):  # Every weight is about to be replaced.
            model = Model(ModelSettings.parse(settings), {"ctc": {"symbols": list(token_ids)}})
    except SettingError as error:
        raise SonantError(f"{HF_PREFIX}{name}: {error}") from None
    output = {"weight": torch.zeros(1, model.settings.encoder.width), "bias": torch.zeros(1)}
    if tokenizer:
        rows = [*token_ids.values(), config.pad_token_id]  # The padding token is the blank.
        output = {key: tensor[rows] for key, tensor in hf_model.lm_head.state_dict().items()}
    hf_encoder = hf_model.encoder if config.model_type == "whisper" else hf_model.base_model
    weights = convert_hf_weights(hf_encoder, model.state_dict().keys())
    weights |= {f"heads.ctc.output.{key}": tensor for key, tensor in output.items()}
    model.load_state_dict(weights, assign=True)
    return model.eval()


def _load_pretrained(name: str, needs_head: bool) -> tuple[Any, Any, Any]:
    """Return the `transformers` model, and its tokenizer and feature extractor or `None`."""
    source = f"{HF_PREFIX}{name}"
    with hf_loading(name) as transformers:
        stored: RawConfig = transformers.PretrainedConfig.get_config_dict(name)[0]
        family = stored.get("model_type")
        if family not in _MODEL_TYPES:
            raise SonantError(
                f"{source} is not a speech model that sonant can open. "
                f"Name one of these families: {', '.join(_MODEL_TYPES)}."
            )
        is_ctc = any(arch.endswith("ForCTC") for arch in stored.get("architectures") or ())
        if needs_head and not is_ctc:
            raise SonantError(
                f"{source} is not a CTC model, so sonant can use only its encoder. "
                f"Train on that first: sonant train DATA --init {source}"
            )
        # Only the family's own keys are kept, as others could name code to be fetched and run.
        known = transformers.AutoConfig.for_model(family).to_dict().keys() - _IGNORED_CONFIG_KEYS
        values = {key: value for key, value in stored.items() if key in known and key[0] != "_"}
        values |= {"decoder_layers": 0} if family == "whisper" else {}
        config = transformers.AutoConfig.for_model(family, **values)
        auto_class = transformers.AutoModelForCTC if is_ctc else transformers.AutoModel
        options = safe_load_options() | {"config": config, "output_loading_info": True}
        hf_model, info = auto_class.from_pretrained(name, **options)
        if missing := [key for key in info["missing_keys"] if "masked_spec_embed" not in key]:
            raise SonantError(f"{source} lacks weights, such as {min(missing)}. Fetch it again.")
        if family == "whisper":
            return hf_model, None, None
        tokenizer = transformers.Wav2Vec2CTCTokenizer.from_pretrained(name) if is_ctc else None
        return hf_model, tokenizer, transformers.Wav2Vec2FeatureExtractor.from_pretrained(name)


def _token_ids(tokenizer: Any, config: Any) -> dict[str, int]:
    """Return each token's id, without special tokens and with the word delimiter as a space."""
    delimiter, special = tokenizer.word_delimiter_token, set(tokenizer.all_special_tokens)
    return {
        " " if token == delimiter else token: index
        for token, index in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1])
        if index < config.vocab_size and (token == delimiter or token not in special)
    }


def convert_hf_config(config: Any, extractor: Any) -> RawConfig:
    """Return the `frontend` and `encoder` settings that equal a config and a feature extractor."""
    values = config.to_dict()
    unsupported = [key for key, only in _REQUIRED_CONFIG.items() if values.get(key, only) != only]
    if len(set(values.get("conv_dim", ()))) > 1:
        unsupported.append("conv_dim")
    if unsupported:
        key = unsupported[0]
        raise SettingError((key,), f"the value {values[key]} is not supported. Use another model.")
    if config.model_type == "whisper":
        encoder = {"kind": "whisper", "width": config.d_model, "layers": config.encoder_layers}
        encoder |= {"heads": config.encoder_attention_heads, "inner_width": config.encoder_ffn_dim}
        return {"frontend": {"kind": "whisper", "bins": config.num_mel_bins}, "encoder": encoder}
    is_data2vec = config.model_type == "data2vec-audio"
    frontend = {
        "kind": "convolutional",
        "sample_rate": extractor.sampling_rate,
        "normalise": "utterance" if extractor.do_normalize else "none",
        "width": config.conv_dim[0],
        "kernels": config.conv_kernel,
        "strides": config.conv_stride,
        "bias": config.conv_bias,
        "norm": "each" if is_data2vec or config.feat_extract_norm == "layer" else "first",
        "final_norm": values.get("feat_proj_layer_norm", True),
    }
    pre_norm = not is_data2vec and config.do_stable_layer_norm
    kernel_key = "conv_pos_kernel_size" if is_data2vec else "num_conv_pos_embeddings"
    encoder = {
        "kind": "wav2vec2",
        "width": config.hidden_size,
        "layers": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "inner_width": config.intermediate_size,
        "pre_norm": pre_norm,
        "bottleneck": (pre_norm and values.get("adapter_attn_dim")) or 0,
        "position_kernel": values[kernel_key],
        "position_groups": config.num_conv_pos_embedding_groups,
        "position_layers": config.num_conv_pos_embeddings if is_data2vec else 1,
    }
    if config.model_type == "wavlm":
        encoder |= {"buckets": config.num_buckets, "max_distance": config.max_bucket_distance}
    return {"frontend": frontend, "encoder": encoder}


def convert_hf_weights(hf_encoder: nn.Module, names: Collection[str]) -> dict[str, Tensor]:
    """Return the encoder's weights under sonant's keys, keeping only those that are in `names`.

    Any weight normalisation is first folded into the weights of `hf_encoder`, in place.
    """
    for module in list(filter(parametrize.is_parametrized, hf_encoder.modules())):
        parametrize.remove_parametrizations(module, "weight")
    hf_weights, weights = hf_encoder.state_dict(), {}
    for hf_name, weight in hf_weights.items():
        name = hf_name
        for anchor, table in (("^", _KEY_MAP), (r"(?<=\d\.)", _LAYER_KEY_MAP)):
            for pattern, replacement in table.items():
                name = re.sub(rf"{anchor}(?:{pattern})\b", replacement, name)  # type: ignore[call-overload]
        if name.startswith("encoder.norm") and name not in names:  # A post-norm model has it first.
            name = name.replace("norm", "front.norm")
        if ".split." in name:  # One layer gives queries, keys and values. Whisper has no key bias.
            qkv_names = (hf_name.replace("q_proj", f"{part}_proj") for part in "qkv")
            weight = torch.cat([hf_weights.get(key, torch.zeros_like(weight)) for key in qkv_names])
        elif name.startswith("frontend") and weight.ndim == 3:  # Convolutions are kept as matrices.
            weight = weight.mT.flatten(1)
        if name in names:
            weights[name] = weight.flatten() if name.endswith("gain") else weight
    return weights
