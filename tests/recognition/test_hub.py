import json

import numpy as np
import pytest
import torch
import transformers

import sonant
from sonant.recognition.emitting import emit
from sonant.recognition.model_file import load_model, save_model
from tests.helpers import speak

VOCABULARY = ["<pad>", "<s>", "</s>", "<unk>", "|", "A", "B", "'"]


def tiny_network(folder, family="wav2vec2", **changes):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 16, "conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=8, **sizes, **changes)
    torch.manual_seed(0)
    network = transformers.AutoModelForCTC.from_config(config).eval()
    network.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({one: at for at, one in enumerate(VOCABULARY)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return network


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("wav2vec2", {}),
        ("wav2vec2", {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}),
        *((one, {}) for one in ("hubert", "wavlm", "data2vec-audio", "unispeech", "unispeech-sat")),
    ],
)
def test_it_scores_as_transformers_does_even_in_a_batch_and_once_saved(tmp_path, family, changes):
    network, samples = tiny_network(tmp_path, family, **changes), speak("ab a")
    inputs = transformers.Wav2Vec2FeatureExtractor()(samples, sampling_rate=16_000).input_values
    logits = network(torch.from_numpy(inputs[0])[None]).logits[0, :, [4, 5, 6, 7, 0]]
    save_model(load_model(f"hf:{tmp_path}"), tmp_path / "own.sonant")
    model = load_model(tmp_path / "own.sonant")
    emitted, *_ = emit(model, model.text_head(), [samples, speak("bad cad"), samples[:99]], 16_000)
    expected = logits.log_softmax(-1).detach().numpy()
    assert np.abs(emitted.emissions.frames[: len(expected)] - expected).max() < 1e-3
    assert model.text_head().units.symbols == [" ", "A", "B", "'"]


def test_pickled_weights_open_only_if_the_user_allows_it(tmp_path, monkeypatch):
    torch.save(tiny_network(tmp_path).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(sonant.SonantError, match="SONANT_ALLOW_PICKLE=1"):
        sonant.load(f"hf:{tmp_path}")
    monkeypatch.setenv("SONANT_ALLOW_PICKLE", "1")
    assert sonant.load(f"hf:{tmp_path}").transcribe(speak("a"), sample_rate=16_000).duration


def test_another_kind_of_model_is_refused(tmp_path):
    transformers.WhisperConfig().save_pretrained(tmp_path)
    with pytest.raises(sonant.SonantError, match="not a CTC model"):
        sonant.load(f"hf:{tmp_path}")
