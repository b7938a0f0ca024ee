"""Export to a Hugging Face folder, which `transformers` must decode as sonant does."""

import pytest
import torch
import transformers

import sonant
from sonant.audio.io import Audio
from sonant.corpus.batch import pad_features
from sonant.model.io import load_model, save_model
from sonant.model.lora_linear import match_quantization
from sonant.model.model import Model, ModelSettings
from sonant.recognition.alignment import compute_emissions
from tests.helpers import speak, tiny_pretrained

LARGE = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}
SAMPLES = speak("cad ab")


def save_variant(folder, symbols=(" ", "a", "ng", "'", "é"), frontend=(), encoder=(), head="ctc"):
    """Save a model with random weights, and the settings of that in `folder` but for these."""
    document = load_model(f"hf:{folder}").settings.dump() | {"heads": {"ctc": head}}
    document["frontend"] |= dict(frontend)
    document["encoder"] |= dict(encoder)
    torch.manual_seed(0)
    model = Model(ModelSettings.parse(document), {"ctc": {"symbols": list(symbols)}})
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    features = model.frontend.extract(Audio(SAMPLES, 16_000))
    scores = model.text_head().logits(model.eval()(*pad_features([features])))
    model.text_head().output.bias.data -= scores[0].mean(dim=0)  # So that it writes every letter.
    save_model(model, folder / "model.sonant")
    return folder / "model.sonant"


@pytest.mark.parametrize(
    ("family", "changes", "written"),
    [
        ("wav2vec2", {}, "wav2vec2"),
        ("wav2vec2", LARGE | {"adapter_attn_dim": 4}, "wav2vec2"),
        ("hubert", {"feat_proj_layer_norm": False}, "hubert"),
        ("wavlm", LARGE | {"num_buckets": 16, "max_bucket_distance": 30}, "wavlm"),
        ("data2vec-audio", {"num_conv_pos_embeddings": 3}, "data2vec-audio"),
        ("unispeech-sat", {}, "wav2vec2"),
        ("wav2vec2-bert", {"left_max_position_embeddings": 9}, "wav2vec2-bert"),
    ],
)
@torch.no_grad()
def test_transformers_writes_the_same_text_with_adapters_merged(tmp_path, family, changes, written):
    tiny_pretrained(tmp_path, family, **changes)
    path = save_variant(tmp_path, encoder={"adapter_rank": 2, "layers": 2})
    [out] = sonant.export(path, tmp_path / "new" / "out", format="hf")
    processor = transformers.AutoProcessor.from_pretrained(out)
    network = transformers.AutoModelForCTC.from_pretrained(out)
    logits = network(**processor(SAMPLES, sampling_rate=16_000, return_tensors="pt")).logits[0]
    [timed] = compute_emissions(model := load_model(path), model.text_head(), [SAMPLES], 16_000)
    assert abs(logits.log_softmax(-1).numpy() - timed.emissions.frames).max() < 1e-3
    text = sonant.load(path).transcribe(SAMPLES, sample_rate=16_000).text
    assert processor.decode(logits.argmax(-1)).split() == text.split() and " " in text
    assert sonant.load(f"hf:{out}").transcribe(SAMPLES, sample_rate=16_000).text == text
    assert network.config.model_type == written and list(out.parent.iterdir()) == [out]


@torch.no_grad()
def test_int8_weights_are_written_as_the_floats_that_they_stand_for(tmp_path):
    network = tiny_pretrained(tmp_path, "wav2vec2-bert", hidden_size=128, num_hidden_layers=1)
    floats = load_model(f"hf:{tmp_path}")
    document = floats.settings.dump()
    document["encoder"]["int8"] = True
    model = Model(ModelSettings.parse(document), floats.inventories)
    model.load_state_dict(match_quantization(floats.state_dict(), model))
    save_model(model, tmp_path / "model.sonant")
    [out] = sonant.export(tmp_path / "model.sonant", tmp_path / "out", format="hf")
    before, after = (
        one.base_model.encoder.layers[0].self_attn.linear_k.weight
        for one in (network, transformers.AutoModelForCTC.from_pretrained(out))
    )
    assert 0 < (after - before).norm() < 0.02 * before.norm()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"encoder": {"mix": [2, 3]}}, "model.encoder.mix: .* a mix of layers"),
        ({"encoder": {"top": "lean"}}, "model.encoder.top"),
        ({"encoder": {"bottleneck": 4}}, "model.encoder.bottleneck"),
        ({"frontend": {"normalise": "peak"}}, "model.frontend.normalise: .* peak"),
        ({"symbols": " a|"}, r"the token \|"),
        ({"head": "asg"}, "the asg head"),
        ({"head": {"kind": "ctc", "tap": "layer1"}}, "a head on 'layer1'"),
        ({"head": {"kind": "ctc", "units": "word"}}, "word units"),
    ],
)
def test_what_has_no_equivalent_is_refused(tmp_path, changes, message):
    tiny_pretrained(tmp_path)
    with pytest.raises(sonant.SonantError, match=f"{message}.* export it as ONNX"):
        sonant.export(save_variant(tmp_path, **changes), tmp_path / "out", format="hf")
    assert not (tmp_path / "out").exists()
