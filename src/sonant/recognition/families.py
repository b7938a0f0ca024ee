"""What the settings and weights of `transformers`' speech encoders are called here."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sonant.settings import Document, SettingError

FAMILIES = "wav2vec2", "hubert", "wavlm", "data2vec-audio", "unispeech", "unispeech-sat", "whisper"
"""XLS-R and MMS are of the first."""
_ONLY = {"add_adapter": False, "conv_pos_batch_norm": False, "layer_norm_eps": 1e-5}
_ONLY |= dict.fromkeys(("hidden_act", "feat_extract_activation", "activation_function"), "gelu")  # type: ignore[arg-type]
_NAMES = {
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
_IN_A_LAYER = {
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


def our_settings(config: Any, extractor: Any) -> Document:
    """The frontend and the encoder."""
    theirs = config.to_dict()
    odd = [key for key, value in _ONLY.items() if theirs.get(key, value) != value]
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


def our_weights(network: nn.Module, wanted: Collection[str]) -> dict[str, Tensor]:
    for module in list(filter(parametrize.is_parametrized, network.modules())):
        parametrize.remove_parametrizations(module, "weight")
    theirs, ours = network.state_dict(), {}
    for key, weight in theirs.items():
        name = key
        for start, table in (("^", _NAMES), (r"(?<=\d\.)", _IN_A_LAYER)):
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
