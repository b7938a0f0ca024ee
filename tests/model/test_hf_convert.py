"""Models that are loaded from Hugging Face folders are compared with `transformers`."""

import sys

import numpy as np
import pytest
import torch
import transformers

import sonant
from sonant.audio.io import Audio
from sonant.corpus.batch import pad_features
from sonant.model import lora_linear
from sonant.model.io import load_model, save_model
from sonant.recognition.alignment import compute_emissions
from tests.helpers import speak, tiny_pretrained

LARGE = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("wav2vec2", {}),
        ("wav2vec2", LARGE),  # XLS-R
        ("wav2vec2", LARGE | {"adapter_attn_dim": 4}),  # MMS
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
    inputs = transformers.Wav2Vec2FeatureExtractor()(samples, sampling_rate=16_000).input_values
    logits = network(torch.from_numpy(inputs[0])[None]).logits[0, :, [4, 5, 6, 7, 0]]
    save_model(load_model(f"hf:{tmp_path}"), tmp_path / "saved.sonant")
    monkeypatch.setitem(sys.modules, "transformers", None)
    model = load_model(tmp_path / "saved.sonant")
    timed, *_ = compute_emissions(
        model, model.text_head(), [samples, speak("bad cad"), samples[:99]], 16_000
    )
    expected = logits.log_softmax(-1).detach().numpy()
    assert np.abs(timed.emissions.frames - expected).max() < 1e-3
    assert model.text_head().units.tokens == [" ", "A", "B", "'"]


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


@pytest.mark.parametrize("has_vnni", [True, False])
def test_int8_is_close_and_the_batch_changes_nothing(tmp_path, monkeypatch, has_vnni):
    monkeypatch.setattr(lora_linear, "cpu_has", lambda *_: has_vnni)
    tiny_pretrained(tmp_path)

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
