import numpy as np
import pytest

from sonant.lm.ngram import NgramSettings, train_ngram
from sonant.model.heads.ctc import CtcSettings
from sonant.recognition.decoding import TranscriptDecoder
from sonant.search.base import DecodedWord, GreedySettings, Hypothesis
from sonant.search.beam import BeamSettings
from sonant.search.hotwords import read_hotwords, splice_hotwords
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import Emissions, FrameScores, Token
from sonant.text.normalizer import TextPolicy
from sonant.text.tokenizer import CharTokenizer, Tokenizer
from sonant.utils.errors import SonantError
from tests.helpers import posteriors, write_text

TOKENIZER = CharTokenizer(list(" abcd"), TextPolicy())
LM = train_ngram([["ab", "cad", "dc"], ["dc", "bad", "cad"]] * 3, NgramSettings()).model
SEARCHES = pytest.mark.parametrize(
    ("search", "lm"),
    [(GreedySettings(), None), (BeamSettings(), LM), (BeamSettings(vocabulary="closed"), LM)],
)


def decode(frames, search, lm, *phrases):
    language = SearchLexicon(TOKENIZER, TextPolicy(), lm)
    decoder = TranscriptDecoder(search, language, CtcSettings(), 0.1, phrases)
    return decoder(FrameScores([Emissions(frames)]), [100.0])[0]


@SEARCHES
def test_a_phrase_wins_a_close_call_and_its_neighbours_stay(search, lm):
    frames = posteriors(TOKENIZER.tokens, *"ab ca", {"d": 0.6, "b": 0.4}, *" dc bad")
    plain = decode(frames, search, lm)
    assert plain.text == "ab cad dc bad"
    for phrase in ("Cab", "cab dc"):
        boosted = decode(frames, search, lm, phrase, "dad")
        assert boosted.text == "ab cab dc bad"
        assert (boosted.words[0], boosted.words[-1]) == (plain.words[0], plain.words[-1])


@SEARCHES
def test_a_phrase_that_was_not_said_changes_nothing(search, lm):
    frames = posteriors(TOKENIZER.tokens, *"ab cad dc")
    assert decode(frames, search, lm, "ca", "cadd", "ab cad bad", "d").text == "ab cad dc"


@pytest.mark.parametrize("boost", [1, 100])
def test_no_boost_invents_words_in_silence(boost):
    faint = [{"_": 0.7, letter: 0.3} for letter in "cab cab"]
    beam = BeamSettings(boost=boost)
    assert decode(posteriors(TOKENIZER.tokens, *faint), beam, LM, "cab").text == ""
    frames = posteriors(TOKENIZER.tokens, *"dc ", *"_" * 9, *faint[:3], *"_" * 9, *" bad")
    for phrase in ("cab", "dc cab"):
        assert len(decode(frames, beam, LM, phrase).words) == 2


def test_a_phrase_never_doubles_the_word_beside_it():
    tokenizer, policy = Tokenizer([" ab", " dc", " cad"]), TextPolicy()
    frames = posteriors(tokenizer.tokens, " ab", "_", " dc", " dc", "_", " cad", " cad", floor=0.02)
    decoder = TranscriptDecoder(
        BeamSettings(boost=5), SearchLexicon(tokenizer, policy), CtcSettings(), 0.1, ["dc cad"]
    )
    assert decoder(FrameScores([Emissions(frames)]), [9.0])[0].text == "ab dc cad"


def test_a_phrase_replaces_a_word_that_is_partly_in_the_silence_beside_it():
    def word(text, first_frame, phrase=None):
        frames = enumerate(text, first_frame)
        tokens = [Token(TOKENIZER.tokens.index(letter), i, i + 1, 1.0) for i, letter in frames]
        return DecodedWord(text, tokens, phrase)

    plain, cab = Hypothesis([word("dc", 4), word("ab", 6)]), word("cab", 5, phrase=0)
    assert splice_hotwords(plain, Hypothesis([cab]), TOKENIZER).words == [cab]
    # With speech there, the phrase would take half of a word.
    assert splice_hotwords(plain, Hypothesis([word("bad", 2), cab]), TOKENIZER) == plain


def test_on_any_input_only_phrases_are_new():
    for seed in range(40):
        logits = 4 * np.random.default_rng(seed).normal(size=(40, 6)).astype("float32")
        frames = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        plain, boosted = (
            decode(frames, BeamSettings(), LM, *phrases).words for phrases in ((), ("cab", "dad"))
        )
        assert {word.word for word in set(boosted) - set(plain)} <= {"cab", "dad"}


@pytest.mark.parametrize(("phrase", "message"), [("zab", "cannot write z"), ("?", "1 to 200")])
def test_a_phrase_that_cannot_be_written_is_refused(phrase, message):
    with pytest.raises(SonantError, match=message):
        decode(posteriors(TOKENIZER.tokens, "a"), GreedySettings(), None, phrase)


@SEARCHES
@pytest.mark.parametrize("boost", [1, 4, 20, 100])
def test_no_boost_turns_unrelated_words_into_a_phrase(search, lm, boost):
    search = search.model_copy(update={"boost": boost, "threshold": 100.0}) if lm else search
    frames = posteriors(TOKENIZER.tokens, *"ab cad dc bad", floor=0.01)
    for phrase in ("dbb", "bcda", "ab cad ba bad"):
        assert decode(frames, search, lm, phrase).text == "ab cad dc bad"
    close_call = posteriors(TOKENIZER.tokens, *"ab ca", {"d": 0.6, "b": 0.4}, *" dc", floor=0.01)
    assert decode(close_call, search, lm, "cab").text == "ab cab dc"


def test_phrases_are_read_from_files(tmp_path):
    path = write_text(tmp_path / "phrases", "cab dc", "", "  dad ")
    assert read_hotwords(path) == ["cab dc", "dad"]
    assert read_hotwords(["ab", path]) == ["ab", "cab dc", "dad"]
    assert read_hotwords(str(path)) == [str(path)]
    with pytest.raises(SonantError, match="has no phrases"):
        read_hotwords(write_text(tmp_path / "empty"))


def test_the_internal_lm_favours_no_phrase_for_its_odd_spelling_and_no_phrase_changes_it():
    def gain(text, *phrases):
        language = SearchLexicon(TOKENIZER, TextPolicy(), LM, hotwords=phrases)
        frames = Emissions(posteriors(TOKENIZER.tokens, *text))
        searchers = (BeamSettings(internal_lm_weight=w).build(language) for w in (0, 0.5))
        [plain], [subtracted] = (searcher.search(frames) for searcher in searchers)
        assert [word.word for word in subtracted.words] == [text]
        return subtracted.score - plain.score

    assert gain("adcb", "adcb") == pytest.approx(gain("adcb"), abs=1e-3)
    assert gain("cad", "cab dc", "cb ab") == pytest.approx(gain("cad"), abs=1e-3)
