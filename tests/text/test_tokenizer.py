import json

import pytest

from sonant.text.normalizer import TextPolicy
from sonant.text.tokenizer import TokenizerSettings
from sonant.utils.errors import SonantError

TEXTS = ["the cat sat on the mat", "naïve café", "வந்து சேர்ந்தோம்", "the ﬁrst hat"]
POLICY = TextPolicy()
KINDS = ["char", "word", {"kind": "subword", "size": 40}, {"kind": "subword", "algorithm": "bpe"}]


@pytest.mark.parametrize("kind", KINDS)
def test_text_survives_encoding_and_the_model_file(kind):
    settings = TokenizerSettings.parse(kind)
    units = settings.restore(json.loads(json.dumps(settings.learn(TEXTS, POLICY).state())), POLICY)
    for text in TEXTS:
        assert [word for word, _ in units.decode_words(units.encode(text))] == text.split()
        assert not units.oov_tokens(text)
    assert units.oov_tokens("the z") == {"z"}


def test_words_know_which_symbols_spell_them():
    units = TokenizerSettings.parse("char").learn(["ab c"], POLICY)
    assert units.decode_words(units.encode(" ab  c ")) == [("ab", range(1, 3)), ("c", range(5, 6))]


def test_rare_words_become_unknown_past_the_size():
    units = TokenizerSettings.parse({"kind": "word", "size": 1}).learn(TEXTS, POLICY)
    assert [word for word, _ in units.decode_words(units.encode("the cat"))] == ["the", "<unk>"]


def test_subwords_are_shorter_than_characters_and_within_their_size():
    units = TokenizerSettings.parse({"kind": "subword", "size": 40}).learn(TEXTS * 5, POLICY)
    assert len(units) <= 40
    assert len(units.encode(TEXTS[0])) < len(TEXTS[0])


def test_too_few_subwords_is_explained():
    with pytest.raises(SonantError, match=r"Raise units\.size"):
        TokenizerSettings.parse({"kind": "subword", "size": 3}).learn(TEXTS, POLICY)
