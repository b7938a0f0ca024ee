"""Loading a Hugging Face speech model (w2v-BERT, wav2vec 2.0, Whisper...) as a sonant model.

The tables here map the state-dict keys of `transformers` to sonant's. `hf_hub` finds the files,
`hf_checkpoint` reads them, and `hf_config` converts the architecture. None needs `transformers`.
"""

import re
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from sonant.model.hf_checkpoint import CtcVocabulary, read_vocabulary, read_weights
from sonant.model.hf_config import FAMILIES, HfConfig
from sonant.model.hf_hub import HfFiles, HfSource, fetch_configs, fetch_weights
from sonant.model.model import Model, ModelSettings
from sonant.text.normalizer import detect_vocabulary_case
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.settings import RawConfig, SettingError

_MAX_ALPHABET_SIZE = 64
"""A larger vocabulary is multilingual, so a dotless i in it says nothing about casing rules."""

_BASE_PREFIX = re.compile(
    r"^(wav2vec2|wav2vec2_bert|hubert|wavlm|data2vec_audio|unispeech|unispeech_sat|model)\."
)
"""What a model with a head puts before the keys of the bare model."""
_KEY_MAP = {
    r"feature_extractor.conv_layers.0.conv": "frontend.first",
    r"feature_extractor.conv_layers.(\d+).conv": lambda m: f"frontend.others.{int(m[1]) - 1}",
    r"feature_extractor.conv_layers.(\d+).layer_norm": r"frontend.norms.\1",
    r"feature_projection.layer_norm": "frontend.norm",
    r"feature_projection.projection": "encoder.front.project",
    r"encoder.pos_conv_embed.conv": "encoder.front.positions.0",
    r"encoder.pos_conv_embed.layers.(\d+).conv": r"encoder.front.positions.\1",
    r"encoder.layers.0.attention.rel_attn_embed": "encoder.front.distances.embedding",
    r"encoder.conv1": "encoder.front.first",
    r"encoder.conv2": "encoder.front.second",
    r"encoder.embed_positions.weight": "encoder.front.positions",
    r"encoder.layer_norm": "encoder.norm",
    r"encoder.layers.(\d+)": lambda m: f"encoder.layer{int(m[1]) + 1}",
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
    # The rest are w2v-BERT's.
    r"ffn1_layer_norm": "feed_forward_in.norm",
    r"ffn1.intermediate_dense": "feed_forward_in.expand",
    r"ffn1.output_dense": "feed_forward_in.project",
    r"self_attn.linear_q": "attention.split",
    r"self_attn.linear_out": "attention.join",
    r"self_attn.distance_embedding": "attention.distances",
    r"conv_module.layer_norm": "convolution.norm",
    r"conv_module.pointwise_conv1": "convolution.expand",
    r"conv_module.depthwise_conv.weight": "convolution.kernel",
    r"conv_module.depthwise_layer_norm": "convolution.inner_norm",
    r"conv_module.pointwise_conv2": "convolution.project",
    r"ffn2_layer_norm": "feed_forward_out.norm",
    r"ffn2.intermediate_dense": "feed_forward_out.expand",
    r"ffn2.output_dense": "feed_forward_out.project",
}
"""The same for the part of a key that follows a Transformer layer's number."""
_MOVED_NORMS = {
    "encoder.norm.": "encoder.front.norm.",  # A post-norm wav2vec 2.0 has it before the layers.
    "frontend.norm.": "encoder.front.norm.",  # The rest are w2v-BERT's.
    ".norm1.": ".attention.norm.",
    ".norm2.": ".norm.",
}
"""Where a layer norm is instead, in an encoder that lacks the place which the tables give."""
_WEIGHT_NORM_KEYS = {
    "weight_v": "weight_g",
    "parametrizations.weight.original1": "parametrizations.weight.original0",
}
"""The keys of a weight-normalised layer's direction and length, in old and new PyTorch."""


def load_hf_model(source: str, needs_head: bool, max_layers: int | None = None) -> Model:
    """Load `hf:NAME[@REVISION][:LANGUAGE]` from the hub or from a folder.

    A model with no CTC head that sonant can run is refused if the caller `needs_head`, and
    otherwise gets one with an empty vocabulary. Layers above `max_layers` are left out. The weights
    stay memory-mapped, except for the few that have another layout or precision in sonant.
    """
    files = fetch_configs(HfSource.parse(source))
    try:
        config = _read_config(files)
        parts = config.convert(files.preprocessor_config() if config.has_preprocessor else {})
        if max_layers:
            parts["encoder"]["layers"] = min(parts["encoder"]["layers"], max_layers)
        vocabulary = read_vocabulary(files) if _has_head(files, config, needs_head) else None
        stored = read_weights(fetch_weights(files))
        token_ids, output = _convert_head(files, stored, vocabulary, parts["encoder"]["width"])
        # Further training may be on ordinary spelling, so for that the phonemes count as letters.
        writes_phones = bool(vocabulary and vocabulary.is_phonetic and needs_head)
        settings, inventory = _text_settings(list(token_ids), writes_phones)
        if parts["encoder"]["layers"] > len(stored):
            raise files.error("it has too few weights for its config.json. Download it again.")
        with torch.device("meta"):  # Every weight is about to be replaced.
            model = Model(ModelSettings.parse(parts | settings), {"ctc": inventory})
    except SettingError as error:
        raise files.error(f"{error} Use another model.") from None
    expected = model.state_dict()
    try:
        weights = convert_hf_weights(stored, expected.keys()) | output
    except KeyError as error:
        raise files.error(f"it lacks weights, such as {error}. Download it again.") from None
    except (RuntimeError, IndexError) as error:
        raise files.damaged("", error) from None
    for name, tensor in expected.items():
        if name not in weights:
            raise files.error(f"it lacks weights, such as those for {name}. Download it again.")
        if weights[name].shape != tensor.shape:
            raise files.error(
                f"its weights for {name} have the shape {tuple(weights[name].shape)}, but its "
                f"config.json gives {tuple(tensor.shape)}. Take both from the same model."
            )
    model.load_state_dict(weights, assign=True)
    return model.eval()


def _read_config(files: HfFiles) -> HfConfig:
    stored = files.read_json("config.json")
    if not (family := FAMILIES.get(str(stored.get("model_type")))):
        raise SonantError(
            f"{files.source} is not a speech model that sonant can open. "
            f"Name one of these families: {', '.join(FAMILIES)}."
        )
    return family.read(stored, "config")


def _has_head(files: HfFiles, config: HfConfig, needs_head: bool) -> bool:
    """Return whether the model has a CTC head that sonant can run. If it needs one, insist."""
    source, obstacle = files.source, config.head_obstacle()
    if files.is_ctc() and not obstacle:
        return True
    if source.language:
        raise files.error(f"it has no language adapters. Leave out :{source.language}.")
    problem = "is not a CTC model"
    if files.is_ctc():
        problem = f"has layers under its CTC head that sonant does not implement ({obstacle})"
    if needs_head:
        raise SonantError(
            f"{source} {problem}, so sonant can use only its encoder. "
            f"Train on that first: sonant train DATA --init {source}"
        )
    if files.is_ctc():
        log.info("%s %s, so only its encoder is taken.", source, problem)
    return False


def _convert_head(
    files: HfFiles, stored: Mapping[str, Tensor], vocabulary: CtcVocabulary | None, width: int
) -> tuple[dict[str, int], dict[str, Tensor]]:
    """Return the tokens that the output layer has rows for, and those rows with the blank last."""
    token_ids, output = {}, {"weight": torch.zeros(1, width), "bias": torch.zeros(1)}
    if vocabulary:
        weight, bias = stored.get("lm_head.weight"), stored.get("lm_head.bias")
        if weight is None or bias is None or weight.ndim != 2 or bias.shape != weight.shape[:1]:
            raise files.error("it lacks the weights of its CTC head, lm_head. Download it again.")
        if vocabulary.blank >= len(bias):
            raise files.error(
                f"its tokenizer gives the blank the id {vocabulary.blank}, but it has only "
                f"{len(bias)} outputs. Use the tokenizer files that it was trained with."
            )
        token_ids = {token: i for token, i in vocabulary.token_ids.items() if i < len(bias)}
        rows = [*token_ids.values(), vocabulary.blank]
        output = {"weight": weight[rows], "bias": bias[rows]}
    return token_ids, {f"heads.ctc.output.{key}": x.float() for key, x in output.items()}


def _text_settings(tokens: list[str], writes_phones: bool) -> tuple[RawConfig, RawConfig]:
    """Return the model's `text` and `heads` settings for a vocabulary, and the head's inventory."""
    if writes_phones:
        symbols = [token if token == " " else f" {token}" for token in tokens]
        heads = {"ctc": {"kind": "ctc", "units": "phone"}}
        settings = {"text": {"case": "keep", "version": 2}, "heads": heads}
        return settings, {"symbols": symbols, "lexicon": {}}
    special_letters = [token for token in tokens if len(token) > 1 or not token.isalnum()]
    text = {
        "case": detect_vocabulary_case(tokens),
        "alphabet": [letter for letter in special_letters if letter not in " '"],
        "separators": ",;-",  # Unless the alphabet has them.
        "dotless_i": "ı" in tokens and len(tokens) < _MAX_ALPHABET_SIZE,
        "version": 2,
    }
    return {"text": text, "heads": {"ctc": "ctc"}}, {"symbols": tokens}


def map_hf_keys(hf_keys: Collection[str], names: Collection[str]) -> dict[str, list[str]]:
    """Return, for each of sonant's `names` that it can, the keys of the tensors that make it.

    That is one key, or three where one layer gives the queries, the keys and the values.
    """
    sources = {}
    for hf_key in hf_keys:
        name = _BASE_PREFIX.sub("", hf_key)
        for anchor, table in (("^", _KEY_MAP), (r"(?<=\d\.)", _LAYER_KEY_MAP)):
            for pattern, replacement in table.items():
                name = re.sub(rf"{anchor}(?:{pattern})\b", replacement, name)  # type: ignore[call-overload]
        for usual, other in _MOVED_NORMS.items():
            name = name if name in names else name.replace(usual, other)
        if name in names and ".split." in name:
            sources[name] = [re.sub("q(?=_proj)|(?<=linear_)q", part, hf_key) for part in "qkv"]
        elif name in names:
            sources[name] = [hf_key]
    return sources


def convert_hf_weights(stored: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """Return those of sonant's `names` that the tensors give, in float32. No other is read."""
    stored, weights = _fold_weight_norm(stored), {}
    for name, (first, *others) in map_hf_keys(stored.keys(), names).items():
        weight = stored[first]
        if others:
            is_whisper_bias = first.endswith("self_attn.q_proj.bias")  # Its keys have no bias.
            key = torch.zeros_like(weight) if is_whisper_bias else stored[others[0]]
            weight = torch.cat([weight, key, stored[others[1]]])
        elif name.endswith("gain"):
            weight = weight.flatten()
        elif name.endswith("convolution.kernel"):
            weight = weight.flatten(1).T  # (D, 1, kernel) → (kernel, D)
        elif weight.ndim == 3 and not name.startswith("encoder.front."):
            weight = weight.mT.flatten(1)  # These convolutions are kept as matrices.
        weights[name] = weight.float().contiguous()
    return weights


def _fold_weight_norm(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors, with a plain weight for wav2vec 2.0's position embedding."""
    folded = dict(stored)
    for key, direction in stored.items():
        for direction_key, length_key in _WEIGHT_NORM_KEYS.items():
            if key.endswith(f".{direction_key}"):
                layer = key.removesuffix(direction_key)
                length = stored[layer + length_key]
                folded[f"{layer}weight"] = torch._weight_norm(direction.float(), length.float(), 2)
    return folded
