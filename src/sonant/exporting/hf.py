"""Writing a model of the wav2vec 2.0 family as a folder that `transformers` opens."""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.nn.utils import parametrize

from sonant.exporting.tracing import as_export_error, check_close, make_test_audio, run_reference
from sonant.model.encoders.pretrained import Wav2vec2Settings
from sonant.model.frontends.waveform import ConvFrontend, ConvFrontendSettings
from sonant.model.heads.base import TextHead
from sonant.model.heads.ctc import CtcHead
from sonant.model.hf_convert import convert_hf_config, convert_hf_weights
from sonant.model.hf_hub import quiet_transformers
from sonant.model.lora_linear import LoraLinear
from sonant.model.model import Model
from sonant.utils.errors import SonantError
from sonant.utils.files import PARTIAL_SUFFIX, require_new_path, wrap_write_errors
from sonant.utils.settings import RawConfig

_PAD, _WORD_DELIMITER = "<pad>", "|"  # A tokenizer forgets any other gap when it is opened again.


def write_hf_model(model: Model, head: TextHead, out: Path) -> list[Path]:
    frontend, encoder = _validate_settings(model, head)
    assert isinstance(head, CtcHead) and isinstance(model.frontend, ConvFrontend)
    size = {"vocab_size": head.blank + 1, "pad_token_id": head.blank}
    with quiet_transformers() as transformers, as_export_error("transformers cannot write it"):
        config = transformers.AutoConfig.for_model(**_to_hf_config(frontend, encoder), **size)
        extractor = transformers.Wav2Vec2FeatureExtractor(
            sampling_rate=frontend.sample_rate,
            do_normalize=frontend.normalise == "utterance",
            return_attention_mask=frontend.norm == "each",
        )
        for part, reopened in convert_hf_config(config, extractor).items():
            for key, value in reopened.items():
                if (own := getattr(getattr(model.settings, part), key)) != value:
                    _raise_unsupported(f"model.{part}.{key}", f"{own} among these settings")
        network = transformers.AutoModelForCTC.from_config(config).eval()
        _copy_weights(model, network.base_model)
        network.lm_head.load_state_dict(head.output.state_dict())

        samples = make_test_audio(
            model.frontend, frontend.sample_rate + model.frontend.min_input_frames
        )
        inputs = extractor(samples.numpy(), sampling_rate=frontend.sample_rate, return_tensors="pt")
        found = network(**inputs).logits.log_softmax(dim=-1)
        check_close("log_probs", found.numpy(), head(run_reference(model, samples)))

        with wrap_write_errors(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(PARTIAL_SUFFIX, f".{out.name}", out.parent) as scratch:
                network.save_pretrained(folder := Path(scratch, "model"))
                tokenizer = _make_tokenizer(transformers, head.tokenizer.tokens, folder)
                transformers.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(folder)
                require_new_path(out)
                os.rename(folder, out)
    return [out]


def _raise_unsupported(place: str, what: str) -> NoReturn:
    raise SonantError(
        f"{place}: transformers' CTC models have no equivalent of {what}. "
        "Leave out --format hf, to export it as ONNX."
    )


def _validate_settings(
    model: Model, head: TextHead
) -> tuple[ConvFrontendSettings, Wav2vec2Settings]:
    frontend, encoder, own = model.settings.frontend, model.settings.encoder, head.settings
    if not isinstance(encoder, Wav2vec2Settings):
        _raise_unsupported("model.encoder", f"the {encoder.kind} encoder")
    if not isinstance(frontend, ConvFrontendSettings):
        _raise_unsupported("model.frontend", f"the {frontend.kind} frontend")
    place, symbols = f"model.heads.{head.name}", head.tokenizer.tokens
    for key, is_odd, what in (
        ("model.encoder.mix", encoder.mix, "a mix of layers"),
        ("model.encoder.top", encoder.top, "a further encoder"),
        (place, not isinstance(head, CtcHead), f"the {own.kind} head"),
        (f"{place}.tap", own.tap != "encoder", f"a head on '{own.tap}'"),
        (f"{place}.units", own.units.kind != "char", f"{own.units.kind} units"),
        *((f"{place}.units", one in symbols, f"the unit {one}") for one in (_PAD, _WORD_DELIMITER)),
    ):
        if is_odd:
            _raise_unsupported(key, what)
    return frontend, encoder


def _to_hf_config(frontend: ConvFrontendSettings, encoder: Wav2vec2Settings) -> RawConfig:
    """HuBERT and UniSpeech are mostly wav2vec 2.0 under other names, and are written as that."""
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
        "bos_token_id": None,
        "eos_token_id": None,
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


def _copy_weights(model: Model, network: nn.Module) -> None:
    """Each of their tensors is filled with its own number and taken in as a model from the hub is,
    which shows where ours keeps it."""
    ours = dict(model.state_dict())
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLinear):
            ours[f"{name}.weight"] = layer.merged_weight()
    normed = list(filter(parametrize.is_parametrized, network.modules()))
    for module in normed:
        parametrize.remove_parametrizations(module, "weight")
    theirs = [one for name, one in network.state_dict().items() if "masked_spec" not in name]
    for number, tensor in enumerate(theirs):
        tensor.fill_(number)
    places = convert_hf_weights(network, ours).items()
    for name, numbers in [(name, one.unique_consecutive().long().tolist()) for name, one in places]:
        for number, part in zip(numbers, ours[name].chunk(len(numbers)), strict=True):
            theirs[number].copy_(_reshape_for_hf(part, theirs[number], name))
    for module in normed:
        nn.utils.parametrizations.weight_norm(module, dim=2)


def _reshape_for_hf(ours: Tensor, theirs: Tensor, name: str) -> Tensor:
    if name.startswith("frontend") and theirs.ndim == 3:
        return ours.view(theirs.mT.shape).mT
    return ours.view(theirs.shape)


def _make_tokenizer(transformers: Any, symbols: list[str], folder: Path) -> Any:
    tokens = [_WORD_DELIMITER if symbol == " " else symbol for symbol in symbols] + [_PAD]
    (path := folder / "vocab.json").write_text(json.dumps({k: at for at, k in enumerate(tokens)}))
    return transformers.Wav2Vec2CTCTokenizer(
        str(path),
        bos_token=None,
        eos_token=None,
        pad_token=_PAD,
        word_delimiter_token=_WORD_DELIMITER,
        clean_up_tokenization_spaces=False,
    )
