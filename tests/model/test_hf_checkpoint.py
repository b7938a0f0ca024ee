"""A CTC model's tokenizer and language adapters are read as `transformers` reads them."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import sonant
from sonant.model.io import load_model, save_model
from sonant.recognition.alignment import compute_emissions
from tests.helpers import speak, tiny_pretrained

SAMPLES = speak("cad ab dab")
INPUTS = torch.from_numpy((SAMPLES - SAMPLES.mean()) / SAMPLES.std())[None]
MMS = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "adapter_attn_dim": 4}


def numbered(tokens):
    return {token: index for index, token in enumerate(tokens.split())}


def save_tokenizer(folder, vocabulary, kind=transformers.Wav2Vec2CTCTokenizer, **options):
    for name in ("tokenizer_config.json", "added_tokens.json"):
        (folder / name).unlink(missing_ok=True)
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    tokenizer = kind(str(folder / "vocab.json"), **options)
    tokenizer.save_pretrained(folder)
    return tokenizer


@torch.no_grad()
def save_talkative(folder, never):
    """Save a network that writes every token but those with the ids `never`, and return its ids."""
    network = tiny_pretrained(folder)
    network.lm_head.weight /= network(INPUTS).logits[0].std(dim=0)[:, None]
    network.lm_head.bias -= network(INPUTS).logits[0].mean(dim=0)
    network.lm_head.bias[never] = -100
    network.save_pretrained(folder)
    return network(INPUTS).logits[0].argmax(-1)


def transcribe(source):
    return sonant.load(source).transcribe(SAMPLES, sample_rate=16_000).text


@pytest.mark.parametrize("has_old_files", [False, True])
def test_the_blank_is_the_tokenizers_padding_token_whatever_the_config_says(
    tmp_path, has_old_files
):
    ids = save_talkative(tmp_path, never=[4, 6, 7])
    options = {"pad_token": "[PAD]", "unk_token": "[UNK]", "word_delimiter_token": "_"}
    tokenizer = save_tokenizer(tmp_path, numbered("a b _ ng [UNK] [PAD]"), **options)
    if has_old_files:
        special = {"pad_token": {"content": "[PAD]"}, "unk_token": "[UNK]"}
        (tmp_path / "special_tokens_map.json").write_text(json.dumps(special))
        (tmp_path / "tokenizer_config.json").write_text('{"word_delimiter_token": "_"}')
        (tmp_path / "added_tokens.json").write_text('{"<s>": 6, "</s>": 7}')
    assert json.loads((tmp_path / "config.json").read_text())["pad_token_id"] == 0
    assert load_model(f"hf:{tmp_path}").text_head().units.tokens == ["a", "b", " ", "ng"]
    assert set(ids.tolist()) == {0, 1, 2, 3, 5}
    assert transcribe(f"hf:{tmp_path}").split() == tokenizer.decode(ids).split()


@pytest.mark.parametrize("delimiter", [None, "|"])
def test_phonemes_are_written_with_spaces_between_them(tmp_path, delimiter):
    ids = save_talkative(tmp_path, never=[1, 2, 3])
    tokenizer = save_tokenizer(
        tmp_path,
        numbered(f"<pad> <s> </s> <unk> {delimiter or 'S'} a aː tʃ"),
        transformers.Wav2Vec2PhonemeCTCTokenizer,
        word_delimiter_token=delimiter,
        do_phonemize=False,
    )
    expected = tokenizer.decode(ids)
    assert set(ids.tolist()) == {0, 4, 5, 6, 7} and transcribe(f"hf:{tmp_path}") == expected
    save_model(load_model(f"hf:{tmp_path}"), tmp_path / "saved.sonant")
    assert transcribe(tmp_path / "saved.sonant") == expected
    # Further training on ordinary spelling must not take each word for a phone.
    assert not load_model(f"hf:{tmp_path}", needs_head=False).text_head().units.is_phonetic


@pytest.fixture
def mms(tmp_path):
    """A folder with English in its main weights, and adapters for two other languages."""
    network = tiny_pretrained(tmp_path, **MMS)
    vocabularies = {
        "eng": numbered("<pad> <s> </s> <unk> | a b c"),
        "qug": numbered("<pad> <s> </s> <unk> | k"),
        "cmn-script_simplified": numbered("<s> <pad> </s> <unk> | 一 二 三 四 五"),
    }
    save_tokenizer(tmp_path, vocabularies, target_lang="eng")
    for code, vocabulary in list(vocabularies.items())[1:]:
        network.lm_head = torch.nn.Linear(16, len(vocabulary))
        adapter = {key: torch.randn_like(x) for key, x in network._get_adapters().items()}
        save_file(adapter, tmp_path / f"adapter.{code}.safetensors")
    return tmp_path


@pytest.mark.parametrize(
    ("language", "tokens", "rows"),
    [
        (None, " abc", [4, 5, 6, 7, 0]),
        ("qug", " k", [4, 5, 0]),
        ("cmn-script_simplified", " 一二三四五", [4, 5, 6, 7, 8, 9, 1]),
    ],
)
@torch.no_grad()
def test_a_language_adapter_scores_as_in_transformers(mms, language, tokens, rows):
    network = transformers.AutoModelForCTC.from_pretrained(mms)
    if language:
        network.load_adapter(language)
    model = load_model(f"hf:{mms}:{language}" if language else f"hf:{mms}")
    assert model.text_head().units.tokens == list(tokens)
    [timed] = compute_emissions(model, model.text_head(), [SAMPLES], 16_000)
    expected = network(INPUTS).logits[0, :, rows].log_softmax(-1).numpy()
    assert abs(timed.emissions.frames - expected).max() < 1e-3


def test_a_wrong_language_is_answered_with_the_codes(mms):
    codes = "Its languages are: cmn-script_simplified, eng, qug"
    with pytest.raises(sonant.SonantError, match=f"no language 'qu'. {codes}.* mean 'qug'"):
        load_model(f"hf:{mms}:qu")
    with pytest.raises(sonant.SonantError, match=r"has no adapter\.eng\.safetensors"):
        load_model(f"hf:{mms}:eng")
    (mms / "tokenizer_config.json").unlink()
    with pytest.raises(sonant.SonantError, match=f"no default language. {codes}"):
        load_model(f"hf:{mms}")
    for has_head in (True, False):
        tiny_pretrained(mms, has_head=has_head)
        with pytest.raises(sonant.SonantError, match=r"no language adapters\. Leave out :qug"):
            load_model(f"hf:{mms}:qug", needs_head=False)
