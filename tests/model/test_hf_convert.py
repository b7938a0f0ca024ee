"""Models that are loaded from Hugging Face folders are compared with `transformers`."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sonant
from sonant.audio.io import Audio
from sonant.corpus.batch import pad_features
from sonant.model import int8
from sonant.model.encoders import w2v_bert
from sonant.model.file_format import MODEL_FORMAT
from sonant.model.frontends.w2v_bert import W2vBertFrontendSettings
from sonant.model.hf_config import FAMILIES
from sonant.model.io import load_model, save_model
from sonant.model.taps import Frames
from sonant.recognition.alignment import compute_emissions
from sonant.utils.devices import cpu_has
from tests.helpers import speak, tiny_pretrained

LARGE = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}


@torch.no_grad()
def hf_outputs(network, folder, samples):
    """Return the logits or the last hidden state (T, D) of `transformers`, without any padding."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    inputs = extractor(samples, sampling_rate=16_000, return_tensors="pt")
    outputs = network(**inputs)[0][0]
    return outputs[inputs.attention_mask[0].bool()] if "input_features" in inputs else outputs


@torch.no_grad()
def encode(model, samples):
    features = model.frontend.extract(Audio(samples, 16_000))
    return model(*pad_features([features]))["encoder"].values[0]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({key: x.clone() for key, x in load_file(path).items()}), path)


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("wav2vec2", {}),
        ("wav2vec2", LARGE),  # XLS-R
        ("wav2vec2", LARGE | {"adapter_attn_dim": 4}),  # MMS
        ("wav2vec2-bert", {}),
        ("wav2vec2-bert", {"left_max_position_embeddings": 3, "right_max_position_embeddings": 0}),
        ("hubert", {"feat_proj_layer_norm": False}),
        ("wavlm", LARGE | {"num_buckets": 16, "max_bucket_distance": 30}),
        *(
            (name, {})
            for name in ("hubert", "wavlm", "data2vec-audio", "unispeech", "unispeech-sat")
        ),
    ],
)
def test_it_scores_as_transformers_does_even_in_a_batch_and_once_saved(
    tmp_path, family, changes, monkeypatch
):
    network, samples = tiny_pretrained(tmp_path, family, **changes), speak("ab a")
    logits = hf_outputs(network, tmp_path, samples)[:, [4, 5, 6, 7, 0]]
    monkeypatch.setitem(sys.modules, "transformers", None)
    save_model(load_model(f"hf:{tmp_path}"), tmp_path / "saved.sonant")
    model = load_model(tmp_path / "saved.sonant")
    timed, *_ = compute_emissions(
        model, model.text_head(), [samples, speak("bad cad"), samples[:99]], 16_000
    )
    expected = logits.log_softmax(-1).numpy()
    assert np.abs(timed.emissions.frames - expected).max() < 1e-3
    assert model.text_head().units.tokens == [" ", "A", "B", "'"]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("wav2vec2-bert", {"has_head": False}),
        ("wav2vec2-bert", {"add_adapter": True}),
        ("wav2vec2-bert", {"use_intermediate_ffn_before_adapter": True, "add_adapter": True}),
        ("wav2vec2", {"add_adapter": True, "output_hidden_size": 8}),
    ],
)
def test_the_encoder_is_taken_where_the_head_cannot_be(tmp_path, family, changes):
    network, samples = tiny_pretrained(tmp_path, family, **changes).base_model, speak("cad ab")
    network.adapter = network.intermediate_ffn = None
    model = load_model(f"hf:{tmp_path}", needs_head=False)
    expected = hf_outputs(network, tmp_path, samples)
    torch.testing.assert_close(encode(model, samples), expected, atol=1e-3, rtol=0)
    assert not model.has_vocabulary
    cause = "not a CTC model" if "has_head" in changes else next(iter(changes))
    with pytest.raises(sonant.SonantError, match=f"{cause}.* only its encoder.* --init hf:"):
        load_model(f"hf:{tmp_path}")


@pytest.mark.parametrize("num_samples", [560, 719, 720, 16_000])
def test_w2v_berts_features_equal_those_of_transformers(num_samples):
    samples = speak("cad ab")[2000 : 2000 + num_samples]
    hf_inputs = transformers.SeamlessM4TFeatureExtractor()(samples, sampling_rate=16_000)
    expected = hf_inputs.input_features[0][hf_inputs.attention_mask[0] == 1].reshape(-1, 80)
    features = W2vBertFrontendSettings().build().extract(Audio(samples, 16_000))
    np.testing.assert_allclose(features, expected, atol=2e-3, strict=True)


def test_w2v_bert_equals_transformers_where_it_attends_in_blocks(tmp_path):
    network = tiny_pretrained(tmp_path, "wav2vec2-bert", has_head=False)
    samples = speak("cad ab " * 13)
    encoded = encode(load_model(f"hf:{tmp_path}", needs_head=False), samples)
    assert len(encoded) > 3 * w2v_bert._QUERY_BLOCK
    torch.testing.assert_close(encoded, hf_outputs(network, tmp_path, samples), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_key_that_the_config_lacks_has_the_default_of_transformers(family):
    defaults = transformers.AutoConfig.for_model(family).to_dict()
    config = FAMILIES[family]
    assert config.read({}, "").convert({}) == config.read(defaults, "").convert({})


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the memory map from /proc.")
def test_weights_stay_in_their_file_and_layers_that_are_cut_off_are_not_needed(tmp_path):
    tiny_pretrained(tmp_path, "wav2vec2-bert", has_head=False)
    edit_weights(tmp_path, lambda old: {k: x for k, x in old.items() if ".layers.2." not in k})
    model = load_model(f"hf:{tmp_path}", needs_head=False, max_layers=2)
    assert model.settings.encoder.layers == 2
    lines = [x for x in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in x]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    copied = {
        name.split(".")[-2]
        for name, tensor in model.encoder.state_dict().items()
        if not any(tensor.data_ptr() in span for span in spans)
    }
    assert copied == {"split", "convolution"}  # The second is the small depthwise kernel.
    before = (tmp_path / "model.safetensors").read_bytes()
    for parameter in model.parameters():
        parameter.data += 1
    assert (tmp_path / "model.safetensors").read_bytes() == before


def test_shards_old_weight_norm_keys_half_precision_and_a_processor_file_are_read(tmp_path):
    network = tiny_pretrained(tmp_path).half()
    network.float().save_pretrained(tmp_path)
    edit_json(tmp_path / "preprocessor_config.json", do_normalize=False)
    expected = load_model(f"hf:{tmp_path}")
    assert expected.settings.frontend.normalise == "none"

    network.half().save_pretrained(other := tmp_path / "other", max_shard_size="4kB")
    transformers.AutoProcessor.from_pretrained(tmp_path).save_pretrained(other)
    assert len(list(other.glob("*.safetensors"))) > 2
    assert not (other / "preprocessor_config.json").exists()
    assert_same_weights(model := load_model(f"hf:{other}"), expected)
    assert model.settings == expected.settings

    def rename(key):
        new = "parametrizations.weight.original"
        return key.replace(f"{new}0", "weight_g").replace(f"{new}1", "weight_v")

    weights = {rename(key): x for key, x in network.state_dict().items()}
    assert any(key.endswith("weight_g") for key in weights)
    save_file(weights, tmp_path / "model.safetensors")
    assert_same_weights(load_model(f"hf:{tmp_path}"), expected)


def without(part):
    return lambda folder: edit_weights(
        folder, lambda old: {key: x for key, x in old.items() if part not in key}
    )


def with_config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def with_file(name, text):
    def write(folder):
        if name.endswith("index.json"):
            (folder / "model.safetensors").unlink()
        (folder / name).unlink() if text is None else (folder / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without("layers.1.final_layer_norm"), "lacks weights.*layer2.norm2"),
        (without("layers.1.attention.k_proj.bias"), "lacks weights.*k_proj.bias"),
        (without("lm_head"), "lacks the weights of its CTC head"),
        (with_config(intermediate_size=8), r"shape \(16, 16\), but its config.json gives"),
        (with_config(num_hidden_layers=10**9), "too few weights"),
        (with_config(hidden_act="relu"), "config.hidden_act: .*'relu'. Use another model"),
        (with_config(conv_dim=[8, 4]), "config.conv_dim: .* one width"),
        (with_config(hidden_size="wide"), "config.hidden_size"),
        (with_file("config.json", "{"), "config.json is damaged"),
        (with_file("config.json", None), "has no config.json"),
        (with_file("preprocessor_config.json", None), "has no preprocessor_config.json"),
        (with_file("vocab.json", '{"a": "b"}'), "vocab.json is damaged"),
        (with_file("vocab.json", '{"<pad>": 8}'), "blank the id 8, but it has only 8 outputs"),
        (with_file("model.safetensors", "version 1"), "model.safetensors is damaged"),
        (
            with_file("model.safetensors.index.json", '{"weight_map": {"a": "1.safetensors"}}'),
            "has no 1.safetensors",
        ),
        *(
            (
                with_file("model.safetensors.index.json", json.dumps({"weight_map": {"a": shard}})),
                "index.json is damaged",
            )
            for shard in ("../a.safetensors", "pickle.bin")
        ),
    ],
)
def test_a_damaged_folder_gets_a_clear_error(tmp_path, damage, message):
    tiny_pretrained(tmp_path)
    damage(tmp_path)
    with pytest.raises(sonant.SonantError, match=f"Cannot open hf:.*{message}"):
        load_model(f"hf:{tmp_path}")


def test_pickled_weights_open_only_if_the_user_allows_it(tmp_path, monkeypatch):
    torch.save(tiny_pretrained(tmp_path).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(sonant.SonantError, match="SONANT_ALLOW_PICKLE=1"):
        sonant.load(f"hf:{tmp_path}")
    monkeypatch.setenv("SONANT_ALLOW_PICKLE", "1")
    assert sonant.load(f"hf:{tmp_path}").transcribe(speak("a"), sample_rate=16_000).duration


def test_whispers_encoder_equals_transformers_and_takes_any_length(tmp_path):
    network = tiny_pretrained(tmp_path, "whisper", has_head=False)
    speech = speak("cad ab")
    samples = np.pad(speech, (0, 480_000 - len(speech)))
    hf_inputs = transformers.WhisperFeatureExtractor()(
        samples, sampling_rate=16_000, return_tensors="pt"
    )
    model = load_model(f"hf:{tmp_path}", needs_head=False)
    features = [model.frontend.extract(Audio(x, 16_000)) for x in (samples, speech[:9999])]
    together, alone = (
        model(*pad_features(batch))["encoder"].values for batch in (features, features[1:])
    )
    torch.testing.assert_close(
        together[:1], network.encoder(hf_inputs.input_features)[0], atol=1e-3, rtol=0
    )
    torch.testing.assert_close(together[1:, :31], alone)


@torch.no_grad()
def test_whisper_has_sinusoids_past_its_stored_positions_and_in_older_models(tmp_path):
    stored = tiny_pretrained(tmp_path, "whisper", has_head=False, max_source_positions=20)
    model = load_model(f"hf:{tmp_path}", needs_head=False)
    model.encoder.front.second.weight.zero_()
    model.encoder.front.second.bias.zero_()  # Only the positions are left.
    silence = Frames.from_single(torch.zeros(60, 80))
    sinusoids = transformers.models.whisper.modeling_whisper.sinusoids(30, 16)
    expected = torch.cat([stored.encoder.embed_positions.weight, sinusoids[20:]])
    torch.testing.assert_close(model.encoder.front(silence).values[0], expected)

    save_model(model, path := tmp_path / "old.sonant")
    header, tensors = MODEL_FORMAT.read(path)
    del header["settings"]["encoder"]["stored_positions"], tensors["encoder.front.positions"]
    replace(MODEL_FORMAT, version=2).write(path, header, tensors)
    torch.testing.assert_close(load_model(path).encoder.front(silence).values[0], sinusoids)


@pytest.mark.parametrize("has_vnni", [True, False])
def test_int8_is_close_and_the_batch_changes_nothing(tmp_path, monkeypatch, has_vnni):
    monkeypatch.setattr(int8, "cpu_has", lambda *names: has_vnni or cpu_has(*names[:-1]))
    tiny_pretrained(tmp_path, intermediate_size=128)  # Narrower layers are not quantised.

    def scores(count, **options):
        model = sonant.load(f"hf:{tmp_path}", **options).model
        first, *_ = compute_emissions(
            model, model.text_head(), [speak("ab"), speak("cad dc")][:count], 16_000
        )
        return first.emissions.frames

    assert 0 < np.abs(scores(1, int8=True) - scores(1)).mean() < 0.03
    assert np.abs(scores(1, int8=True) - scores(2, int8=True)).mean() < 1e-3


def test_other_models_are_refused(tmp_path, trained):
    for config, message in (
        (transformers.WhisperConfig, "--init"),
        (transformers.BertConfig, "families"),
    ):
        config().save_pretrained(tmp_path)
        with pytest.raises(sonant.SonantError, match=message):
            sonant.load(f"hf:{tmp_path}")
    with pytest.raises(sonant.SonantError, match="only pretrained"):
        sonant.load(trained, int8=True)
