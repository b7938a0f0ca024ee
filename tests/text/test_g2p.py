import numpy as np
import pytest

from sonant.text.g2p import EspeakG2P, predict_pronunciations
from sonant.text.normalizer import TextPolicy
from sonant.text.phones import PhoneSettings
from sonant.utils.errors import SonantError
from tests.helpers import write_text

# A spelling with pairs of letters, a letter of two sounds, and one that depends on the next.
SYLLABLES = {"sha": "SH A", "xo": "K S O", "ci": "S I", "ca": "K A", "sa": "S A", "hoo": "H U"}
SYLLABLES |= {"ti": "T I", "tho": "TH O", "na": "N A"}


def test_the_rules_of_a_spelling_are_learned():
    rng = np.random.default_rng(0)
    drawn = [rng.choice(list(SYLLABLES), rng.integers(1, 5)) for _ in range(500)]
    entries = {"".join(syllables): " ".join(map(SYLLABLES.get, syllables)) for syllables in drawn}
    new = list(entries)[-60:]
    lexicon = {word: [phones] for word, phones in entries.items() if word not in new}
    guesses = predict_pronunciations(lexicon, new)
    assert sum(entries[word] == guess for word, guess in zip(new, guesses, strict=True)) >= 58


def test_every_word_gets_phones_of_the_lexicon(tmp_path):
    settings = PhoneSettings(lexicon=str(write_text(tmp_path / "lexicon", "ab AE B")))
    units = settings.learn(["ab ba", "да 42 " + "b" * 300], TextPolicy())
    assert units.guessed["ba"] == "B AE"
    assert all(units.encode(word) for word in ("да", "42", "b" * 300, "later"))


@pytest.mark.parametrize(
    ("language", "word", "phones"),
    [("en-US", "church", "tʃ ɜː tʃ"), ("es", "gato", "ɡ a t o"), ("fr", "chat", "ʃ a")],
)
def test_espeak_gives_separate_phones_without_stress(language, word, phones):
    assert list(EspeakG2P(language).pronounce([word, "x" * 999])) == [phones, ""]


def test_espeak_keeps_to_its_language():
    assert list(EspeakG2P("tr").pronounce(["IŞIK"])) == list(EspeakG2P("tr").pronounce(["ışık"]))
    assert list(EspeakG2P("ja").pronounce(["語"])) == [""]


def test_a_language_that_espeak_lacks_is_refused():
    with pytest.raises(SonantError, match="en-us"):
        EspeakG2P("en-zz")
