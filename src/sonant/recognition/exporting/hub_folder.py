"""Writing a model of the wav2vec 2.0 family as a folder that `transformers` opens."""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.nn.utils import parametrize

from sonant.errors import SonantError
from sonant.files import PARTIAL, explaining_writes, refuse_to_replace
from sonant.model.dense import Dense
from sonant.model.encoders.pretrained import Wav2vec2Settings
from sonant.model.frontends.convolutional import Convolutional, ConvolutionalFrontendSettings
from sonant.model.heads.base import TextHead
from sonant.model.heads.ctc import CtcHead
from sonant.model.hub import quiet_transformers
from sonant.model.model import Model
from sonant.recognition.exporting.graphs import compare, explaining
from sonant.recognition.exporting.probes import probe, taps_of
from sonant.recognition.families import our_settings, our_weights
from sonant.settings import Document

_PAD, _GAP = "<pad>", "|"  # A tokenizer forgets any other gap when it is opened again.


def write_hub_folder(model: Model, head: TextHead, out: Path) -> list[Path]:
    frontend, encoder = _settings(model, head)
    assert isinstance(head, CtcHead) and isinstance(model.frontend, Convolutional)
    size = {"vocab_size": head.blank + 1, "pad_token_id": head.blank}
    with quiet_transformers() as transformers, explaining("transformers cannot write it"):
        config = transformers.AutoConfig.for_model(**_config(frontend, encoder), **size)
        extractor = transformers.Wav2Vec2FeatureExtractor(
            sampling_rate=frontend.sample_rate,
            do_normalize=frontend.normalise == "utterance",
            return_attention_mask=frontend.norm == "each",
        )
        for part, reopened in our_settings(config, extractor).items():
            for key, value in reopened.items():
                if (own := getattr(getattr(model.settings, part), key)) != value:
                    _refuse(f"model.{part}.{key}", f"{own} among these settings")
        network = transformers.AutoModelForCTC.from_config(config).eval()
        _copy_weights(model, network.base_model)
        network.lm_head.load_state_dict(head.output.state_dict())

        samples = probe(model.frontend, frontend.sample_rate + model.frontend.window)
        inputs = extractor(samples.numpy(), sampling_rate=frontend.sample_rate, return_tensors="pt")
        found = network(**inputs).logits.log_softmax(dim=-1)
        compare("log_probs", found.numpy(), head(taps_of(model, samples)))

        with explaining_writes(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(PARTIAL, f".{out.name}", out.parent) as scratch:
                network.save_pretrained(folder := Path(scratch, "model"))
                tokenizer = _tokenizer(transformers, head.units.symbols, folder)
                transformers.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(folder)
                refuse_to_replace(out)
                os.rename(folder, out)
    return [out]


def _refuse(place: str, what: str) -> NoReturn:
    raise SonantError(
        f"{place}: transformers' CTC models have no equivalent of {what}. "
        "Leave out --format hf, to export it as ONNX."
    )


def _settings(
    model: Model, head: TextHead
) -> tuple[ConvolutionalFrontendSettings, Wav2vec2Settings]:
    frontend, encoder, own = model.settings.frontend, model.settings.encoder, head.settings
    if not isinstance(encoder, Wav2vec2Settings):
        _refuse("model.encoder", f"the {encoder.kind} encoder")
    if not isinstance(frontend, ConvolutionalFrontendSettings):
        _refuse("model.frontend", f"the {frontend.kind} frontend")
    place, symbols = f"model.heads.{head.name}", head.units.symbols
    for key, is_odd, what in (
        ("model.encoder.mix", encoder.mix, "a mix of layers"),
        ("model.encoder.top", encoder.top, "a further encoder"),
        (place, not isinstance(head, CtcHead), f"the {own.kind} head"),
        (f"{place}.tap", own.tap != "encoder", f"a head on '{own.tap}'"),
        (f"{place}.units", own.units.kind != "char", f"{own.units.kind} units"),
        *((f"{place}.units", one in symbols, f"the unit {one}") for one in (_PAD, _GAP)),
    ):
        if is_odd:
            _refuse(key, what)
    return frontend, encoder


def _config(frontend: ConvolutionalFrontendSettings, encoder: Wav2vec2Settings) -> Document:
    """HuBERT and UniSpeech are mostly wav2vec 2.0 under other names, and are written as that."""
    config: Document = {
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
        if isinstance(layer, Dense):
            ours[f"{name}.weight"] = layer.merged()
    normed = list(filter(parametrize.is_parametrized, network.modules()))
    for module in normed:
        parametrize.remove_parametrizations(module, "weight")
    theirs = [one for name, one in network.state_dict().items() if "masked_spec" not in name]
    for number, tensor in enumerate(theirs):
        tensor.fill_(number)
    places = our_weights(network, ours).items()
    for name, numbers in [(name, one.unique_consecutive().long().tolist()) for name, one in places]:
        for number, part in zip(numbers, ours[name].chunk(len(numbers)), strict=True):
            theirs[number].copy_(_shaped(part, theirs[number], name))
    for module in normed:
        nn.utils.parametrizations.weight_norm(module, dim=2)


def _shaped(ours: Tensor, theirs: Tensor, name: str) -> Tensor:
    if name.startswith("frontend") and theirs.ndim == 3:
        return ours.view(theirs.mT.shape).mT
    return ours.view(theirs.shape)


def _tokenizer(transformers: Any, symbols: list[str], folder: Path) -> Any:
    tokens = [_GAP if symbol == " " else symbol for symbol in symbols] + [_PAD]
    (path := folder / "vocab.json").write_text(json.dumps({k: at for at, k in enumerate(tokens)}))
    return transformers.Wav2Vec2CTCTokenizer(
        str(path),
        bos_token=None,
        eos_token=None,
        pad_token=_PAD,
        word_delimiter_token=_GAP,
        clean_up_tokenization_spaces=False,
    )
