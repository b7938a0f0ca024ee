"""Export to Hugging Face: a wav2vec 2.0 or w2v-BERT CTC model, as a folder for `transformers`.

This reverses `sonant.model.hf_convert`, and uses that module's mappings so that the two agree.
"""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from torch import nn
from torch.nn.utils import parametrize

from sonant.exporting.tracing import as_export_error, check_close, make_test_audio, run_reference
from sonant.model.encoders.pretrained import Wav2vec2Settings
from sonant.model.encoders.w2v_bert import W2vBertSettings
from sonant.model.frontends.base import AudioFrontend
from sonant.model.frontends.w2v_bert import W2vBertFrontendSettings
from sonant.model.frontends.waveform import ConvFrontendSettings
from sonant.model.heads.base import TextHead
from sonant.model.heads.ctc import CtcHead
from sonant.model.hf_config import FAMILIES
from sonant.model.hf_convert import map_hf_keys
from sonant.model.hf_transformers import quiet_transformers
from sonant.model.lora_linear import LoraLinear
from sonant.model.model import Model, ModelSettings
from sonant.utils.errors import SonantError
from sonant.utils.files import PARTIAL_SUFFIX, require_new_path, wrap_write_errors
from sonant.utils.settings import RawConfig

_PAD = "<pad>"  # To `transformers`, the padding token is the CTC blank.
_WORD_DELIMITER = "|"  # Its tokenizer forgets any other delimiter when it is loaded again.


def write_hf_model(model: Model, head: TextHead, out: Path) -> list[Path]:
    """Write the folder `out`, after checking that `transformers` gives the same probabilities."""
    _validate_settings(model, head)
    frontend = model.frontend
    assert isinstance(head, CtcHead) and isinstance(frontend, AudioFrontend)
    vocabulary = {"vocab_size": head.blank + 1, "pad_token_id": head.blank}
    no_ends = {"bos_token_id": None, "eos_token_id": None}
    with quiet_transformers() as transformers, as_export_error("transformers cannot write it"):
        architecture, extractor, processor_class = _describe_model(model.settings, transformers)
        config = transformers.AutoConfig.for_model(**architecture, **vocabulary, **no_ends)
        # A setting that does not survive the round trip has no equivalent there.
        stored = FAMILIES[config.model_type].read(config.to_dict(), "config")
        for part, converted in stored.convert(extractor.to_dict()).items():
            for key, value in converted.items():
                original = getattr(getattr(model.settings, part), key)
                if original != value:
                    _raise_unsupported(f"model.{part}.{key}", f"{original} among these settings")
        hf_model = transformers.AutoModelForCTC.from_config(config).eval()
        _copy_weights(model, hf_model.base_model)
        hf_model.lm_head.load_state_dict(head.output.state_dict())

        samples = make_test_audio(frontend, frontend.sample_rate + frontend.min_input_frames)
        inputs = extractor(samples.numpy(), sampling_rate=frontend.sample_rate, return_tensors="pt")
        log_probs = hf_model(**inputs).logits.log_softmax(dim=-1)
        check_close("log_probs", log_probs.numpy(), head(run_reference(model, samples)))

        with wrap_write_errors(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(PARTIAL_SUFFIX, f".{out.name}", out.parent) as scratch:
                folder = Path(scratch, "model")
                hf_model.save_pretrained(folder)
                tokenizer = _make_tokenizer(transformers, head.units.tokens, folder)
                processor_class(extractor, tokenizer).save_pretrained(folder)
                require_new_path(out)
                os.rename(folder, out)
    return [out]


def _raise_unsupported(key: str, feature: str) -> NoReturn:
    raise SonantError(
        f"{key}: transformers' CTC models have no equivalent of {feature}. "
        "Leave out --format hf, to export it as ONNX."
    )


def _validate_settings(model: Model, head: TextHead) -> None:
    """Raise an error unless the model has a form that `transformers` has too."""
    frontend, encoder = model.settings.frontend, model.settings.encoder
    if not isinstance(encoder, Wav2vec2Settings | W2vBertSettings):
        _raise_unsupported("model.encoder", f"the {encoder.kind} encoder")
    is_w2v_bert = isinstance(encoder, W2vBertSettings)
    if not isinstance(frontend, W2vBertFrontendSettings if is_w2v_bert else ConvFrontendSettings):
        _raise_unsupported("model.frontend", f"the {frontend.kind} frontend under this encoder")
    head_key, units = f"model.heads.{head.name}", head.settings.units.kind
    reserved = next((x for x in (_PAD, _WORD_DELIMITER) if x in head.units.tokens), None)
    for key, is_unsupported, feature in (
        ("model.encoder.mix", encoder.mix, "a mix of layers"),
        ("model.encoder.average", encoder.average, "an average of layers"),
        ("model.encoder.standardise", encoder.standardise, "a standardised output"),
        ("model.encoder.top", encoder.top, "a further encoder"),
        (head_key, not isinstance(head, CtcHead), f"the {head.settings.kind} head"),
        (f"{head_key}.tap", head.tap != "encoder", f"a head on '{head.tap}'"),
        (f"{head_key}.units", units != "char", f"{units} units"),
        (f"{head_key}.units", reserved, f"the token {reserved}"),
    ):
        if is_unsupported:
            _raise_unsupported(key, feature)


def _describe_model(settings: ModelSettings, transformers: Any) -> tuple[RawConfig, Any, Any]:
    """Return the config's keys, the feature extractor and the class of the processor."""
    frontend, encoder = settings.frontend, settings.encoder
    if isinstance(encoder, W2vBertSettings):
        assert isinstance(frontend, W2vBertFrontendSettings)
        extractor = transformers.SeamlessM4TFeatureExtractor(num_mel_bins=frontend.bins)
        return _w2v_bert_config(encoder), extractor, transformers.Wav2Vec2BertProcessor
    assert isinstance(frontend, ConvFrontendSettings) and isinstance(encoder, Wav2vec2Settings)
    extractor = transformers.Wav2Vec2FeatureExtractor(
        sampling_rate=frontend.sample_rate,
        do_normalize=frontend.normalise == "utterance",
        return_attention_mask=frontend.norm == "each",
    )
    return _wav2vec2_config(frontend, encoder), extractor, transformers.Wav2Vec2Processor


def _w2v_bert_config(encoder: W2vBertSettings) -> RawConfig:
    return {
        "model_type": "wav2vec2-bert",
        "hidden_size": encoder.width,
        "num_hidden_layers": encoder.layers,
        "num_attention_heads": encoder.heads,
        "intermediate_size": encoder.inner_width,
        "conv_depthwise_kernel_size": encoder.kernel,
        "left_max_position_embeddings": encoder.left_positions,
        "right_max_position_embeddings": encoder.right_positions,
    }


def _wav2vec2_config(frontend: ConvFrontendSettings, encoder: Wav2vec2Settings) -> RawConfig:
    """Return the config. A HuBERT or UniSpeech that equals wav2vec 2.0 is written as that."""
    config: RawConfig = {
        "model_type": "wav2vec2",
        "conv_dim": [frontend.width] * len(frontend.kernels),
        "conv_kernel": frontend.kernels,
        "conv_stride": frontend.strides,
        "conv_bias": frontend.bias,
        "feat_extract_norm": "layer" if frontend.norm == "each" else "group",
        "hidden_size": encoder.width,
        "num_hidden_layers": encoder.layers,
        "num_attention_heads": encoder.heads,
        "intermediate_size": encoder.inner_width,
        "do_stable_layer_norm": encoder.pre_norm,
        "num_conv_pos_embeddings": encoder.position_kernel,
        "num_conv_pos_embedding_groups": encoder.position_groups,
    }
    if encoder.buckets:
        config |= {"num_buckets": encoder.buckets, "max_bucket_distance": encoder.max_distance}
        return config | {"model_type": "wavlm"}
    if encoder.position_layers > 1:
        config["conv_pos_kernel_size"] = encoder.position_kernel
        config["num_conv_pos_embeddings"] = encoder.position_layers
        return config | {"model_type": "data2vec-audio"}
    if not frontend.final_norm:
        return config | {"model_type": "hubert", "feat_proj_layer_norm": False}
    return config | {"adapter_attn_dim": encoder.bottleneck or None}


def _copy_weights(model: Model, hf_model: nn.Module) -> None:
    """Copy the weights into `hf_model`, with any LoRA updates merged."""
    weights = dict(model.state_dict())
    for name, module in model.named_modules():
        if isinstance(module, LoraLinear):
            weights[f"{name}.weight"] = module.merged_weight()
    weight_normed = list(filter(parametrize.is_parametrized, hf_model.modules()))
    for module in weight_normed:
        parametrize.remove_parametrizations(module, "weight")
    targets = hf_model.state_dict()
    for name, hf_keys in map_hf_keys(targets.keys(), weights).items():
        for hf_key, part in zip(hf_keys, weights[name].chunk(len(hf_keys)), strict=True):
            target = targets[hf_key]
            is_conv = name.startswith("frontend") and target.ndim == 3  # It is stored as a matrix.
            part = part.T if name.endswith("convolution.kernel") else part
            target.copy_(part.view(target.mT.shape).mT if is_conv else part.reshape(target.shape))
    for module in weight_normed:
        nn.utils.parametrizations.weight_norm(module, dim=2)


def _make_tokenizer(transformers: Any, tokens: list[str], folder: Path) -> Any:
    tokens = [_WORD_DELIMITER if token == " " else token for token in tokens] + [_PAD]
    path = folder / "vocab.json"
    path.write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    return transformers.Wav2Vec2CTCTokenizer(
        str(path),
        bos_token=None,
        eos_token=None,
        pad_token=_PAD,
        word_delimiter_token=_WORD_DELIMITER,
        clean_up_tokenization_spaces=False,
    )
