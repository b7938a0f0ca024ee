"""What the settings and weights of `transformers`' speech encoders are called here.

Opening a Hugging Face speech model, or a folder with one, as a model of ours.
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

_MODEL_TYPES = (
    "wav2vec2",
    "hubert",
    "wavlm",
    "data2vec-audio",
    "unispeech",
    "unispeech-sat",
    "whisper",
)
"""XLS-R and MMS are of the first."""
_REQUIRED_CONFIG: dict[str, object] = {
    "add_adapter": False,
    "conv_pos_batch_norm": False,
    "layer_norm_eps": 1e-5,
}
_REQUIRED_CONFIG |= dict.fromkeys(
    ("hidden_act", "feat_extract_activation", "activation_function"), "gelu"
)
_KEY_MAP = {
    r"feature_extractor.conv_layers.0.conv": "frontend.first",
    r"feature_extractor.conv_layers.(\d+).conv": lambda at: f"frontend.others.{int(at[1]) - 1}",
    r"feature_extractor.conv_layers.(\d+).layer_norm": r"frontend.norms.\1",
    r"feature_projection.layer_norm": "frontend.norm",
    r"feature_projection.projection": "encoder.front.project",
    r"encoder.pos_conv_embed.conv": "encoder.front.positions.0",
    r"encoder.pos_conv_embed.layers.(\d+).conv": r"encoder.front.positions.\1",
    r"encoder.layers.0.attention.rel_attn_embed": "encoder.front.distances.embedding",
    r"conv1": "encoder.front.first",
    r"conv2": "encoder.front.second",
    r"(encoder.)?layer_norm": "encoder.norm",
    r"(encoder.)?layers.(\d+)": lambda at: f"encoder.layer{int(at[2]) + 1}",
}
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


def convert_hf_config(config: Any, extractor: Any) -> RawConfig:
    """The frontend and the encoder."""
    theirs = config.to_dict()
    odd = [key for key, value in _REQUIRED_CONFIG.items() if theirs.get(key, value) != value]
    for key in odd + ["conv_dim"] * (len(set(theirs.get("conv_dim", ()))) > 1):
        raise SettingError((key,), f"sonant cannot build {theirs[key]}. Use another model.")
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
        "final_norm": theirs.get("feat_proj_layer_norm", True),
    }
    pre_norm = not is_data2vec and config.do_stable_layer_norm
    encoder = {
        "kind": "wav2vec2",
        "width": config.hidden_size,
        "layers": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "inner_width": config.intermediate_size,
        "pre_norm": pre_norm,
        "bottleneck": (pre_norm and theirs.get("adapter_attn_dim")) or 0,
        "position_kernel": theirs[
            "conv_pos_kernel_size" if is_data2vec else "num_conv_pos_embeddings"
        ],
        "position_groups": config.num_conv_pos_embedding_groups,
        "position_layers": config.num_conv_pos_embeddings if is_data2vec else 1,
    }
    if config.model_type == "wavlm":
        encoder |= {"buckets": config.num_buckets, "max_distance": config.max_bucket_distance}
    return {"frontend": frontend, "encoder": encoder}


def convert_hf_weights(network: nn.Module, wanted: Collection[str]) -> dict[str, Tensor]:
    for module in list(filter(parametrize.is_parametrized, network.modules())):
        parametrize.remove_parametrizations(module, "weight")
    theirs, ours = network.state_dict(), {}
    for key, weight in theirs.items():
        name = key
        for start, table in (("^", _KEY_MAP), (r"(?<=\d\.)", _LAYER_KEY_MAP)):
            for pattern, replacement in table.items():
                name = re.sub(rf"{start}(?:{pattern})\b", replacement, name)  # type: ignore[call-overload]
        if name.startswith("encoder.norm") and name not in wanted:
            name = name.replace("norm", "front.norm")
        if ".split." in name:  # Whisper's keys have no bias.
            parts = (key.replace("q_proj", f"{one}_proj") for one in "qkv")
            weight = torch.cat([theirs.get(one, torch.zeros_like(weight)) for one in parts])
        elif name.startswith("frontend") and weight.ndim == 3:
            weight = weight.mT.flatten(1)
        if name in wanted:
            ours[name] = weight.flatten() if name.endswith("gain") else weight
    return ours


_IGNORED_CONFIG_KEYS = {
    "architectures",
    "dtype",
    "model_type",
    "return_dict",
    "transformers_version",
}
_MAX_ALPHABET_SIZE = 64


def load_hf_model(name: str, needs_head: bool) -> Model:
    """If it was not trained for CTC, it gets a head with no units."""
    network, tokenizer, extractor = _load_pretrained(os.path.expanduser(name), needs_head)
    config, rows = network.config, _token_ids(tokenizer, network.config) if tokenizer else {}
    base = network.encoder if config.model_type == "whisper" else network.base_model
    letters = [symbol for symbol in rows if len(symbol) > 1 or not symbol.isalnum()]
    text = {
        "case": detect_vocabulary_case(list(rows)),
        "alphabet": [letter for letter in letters if letter not in " '"],
        "separators": ",;-",  # Unless the alphabet has them.
        "dotless_i": "ı" in rows and len(rows) < _MAX_ALPHABET_SIZE,
        "version": 2,
    }
    try:
        document = convert_hf_config(config, extractor) | {"text": text, "heads": {"ctc": "ctc"}}
        with torch.device("meta"):  # Every weight is about to be replaced.
            model = Model(ModelSettings.parse(document), {"ctc": {"symbols": list(rows)}})
    except SettingError as error:
        raise SonantError(f"{HF_PREFIX}{name}: {error}") from None
    output: dict[str, Tensor] = {"weight": torch.zeros(1, model.settings.encoder.width)}
    output["bias"] = torch.zeros(1)
    if tokenizer:  # Its padding token is the blank.
        order = [*rows.values(), config.pad_token_id]
        output = {key: one[order] for key, one in network.lm_head.state_dict().items()}
    weights = convert_hf_weights(base, model.state_dict().keys())
    model.load_state_dict(
        weights | {f"heads.ctc.output.{k}": output[k] for k in output}, assign=True
    )
    return model.eval()


def _token_ids(tokenizer: Any, config: Any) -> dict[str, int]:
    gap, special = tokenizer.word_delimiter_token, set(tokenizer.all_special_tokens)
    return {
        " " if token == gap else token: row
        for token, row in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1])
        if row < config.vocab_size and (token == gap or token not in special)
    }


def _load_pretrained(name: str, needs_head: bool) -> tuple[Any, Any, Any]:
    with hf_loading(name) as transformers:
        given: RawConfig = transformers.PretrainedConfig.get_config_dict(name)[0]
        if (family := given.get("model_type")) not in _MODEL_TYPES:
            raise SonantError(
                f"{HF_PREFIX}{name} is not a speech model that sonant can open. "
                f"Name one of these families: {', '.join(_MODEL_TYPES)}."
            )
        is_ctc = any(one.endswith("ForCTC") for one in given.get("architectures") or ())
        if needs_head and not is_ctc:
            raise SonantError(
                f"{HF_PREFIX}{name} is not a CTC model, so sonant can use only its encoder. "
                f"Train on that first: sonant train DATA --init {HF_PREFIX}{name}"
            )
        # Only the family's own settings: others could name code for `transformers` to fetch.
        known = transformers.AutoConfig.for_model(family).to_dict().keys() - _IGNORED_CONFIG_KEYS
        keys = {key: value for key, value in given.items() if key in known and key[0] != "_"}
        keys |= {"decoder_layers": 0} if family == "whisper" else {}
        maker = transformers.AutoModelForCTC if is_ctc else transformers.AutoModel
        config = transformers.AutoConfig.for_model(family, **keys)
        network, found = maker.from_pretrained(
            name, config=config, output_loading_info=True, **safe_load_options()
        )
        if lacking := [one for one in found["missing_keys"] if "masked_spec_embed" not in one]:
            raise SonantError(
                f"{HF_PREFIX}{name} lacks weights, such as {min(lacking)}. Fetch it again."
            )
        if family == "whisper":
            return network, None, None
        tokenizer = transformers.Wav2Vec2CTCTokenizer.from_pretrained(name) if is_ctc else None
        return network, tokenizer, transformers.Wav2Vec2FeatureExtractor.from_pretrained(name)
