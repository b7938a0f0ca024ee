"""Each search with a character LM, against an enumeration that scores whole texts."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from sonant.lm.characters import train_char_lm
from sonant.lm.leakage import LmTranscripts
from sonant.lm.ngram import NgramSettings, oov_log10, train_spelling_model
from sonant.model.heads.ctc import CtcSettings
from sonant.recognition.decoding import TranscriptDecoder
from sonant.search.beam import BeamSettings
from sonant.search.joint import JointSettings
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import Emissions, FrameScores
from sonant.search.transducer import TransducerSearchSettings
from sonant.text.characters import split_words
from sonant.text.normalizer import TextPolicy
from sonant.text.tokenizer import CharTokenizer, Tokenizer
from tests.helpers import hear, posteriors, random_sentences, tiny_hybrid, tiny_transducer
from tests.lm import test_characters as invented
from tests.search import test_beam, test_joint, test_transducer

POLICY = TextPolicy()
LETTERS, SUBWORDS = CharTokenizer([" ", "a", "b"], POLICY), Tokenizer([" a", " b", "a", "ba"])
THAI = CharTokenizer(["ก", "ข", "ค"], POLICY)
WEIGHTS = {"lm_weight": 2.0, "char_share": 0.3, "word_score": 0.7, "unknown_score": -0.4}
WEIGHTS["spelling"] = "ngram"
UNPRUNED = WEIGHTS | {"size": 5000, "threshold": 1e6}


def language_of(sentences, tokenizer):
    transcripts = LmTranscripts(sentences, [])
    lm, _, tokens = transcripts.train_lm(NgramSettings())
    space = "" if tokenizer is THAI else " "
    spellings = ["", "", "", *(word + space for word in transcripts.indexer.words[3:])]
    return SearchLexicon(
        tokenizer, POLICY, replace(lm, characters=train_char_lm(spellings, tokens))
    )


SENTENCES = random_sentences(30, ["a", "ab", "ba", "bb", "aba", "abab", "baa"])
LM = language_of(SENTENCES, LETTERS).lm.with_words(["aaaaa", "bbb"])
SPELLING = train_spelling_model(LM.words[3:], " ab")


def lm_score(words, lm=LM, space=" "):
    """The formula of docs/decoding.md, for a whole text at once."""
    new = [word for word in words if word not in lm.words]
    word_log10 = lm.score(words).sum()
    for word in new:
        word_log10 += oov_log10(lm) - lm.unigrams[0] + SPELLING.score(word).sum()
    char_log10 = lm.characters.score(" " + "".join(word + space for word in words))[1:].sum()
    for word in words:
        if word not in new:  # What a listed word costs is capped.
            ids = np.array([lm.characters.word_ids[char] for char in f" {word}{space}"])
            alone = lm.characters.step(np.array([0] + [-1] * (len(ids) - 1)), ids)[0][1:].sum()
            char_log10 += max(lm.unigrams[lm.word_ids[word]] - 4 - alone, 0)
    return 2 * (0.7 * word_log10 + 0.3 * char_log10) + 0.7 * len(words) - 1.1 * len(new)


def enumerate_texts(frames, tokenizer, merge):
    """Return the acoustic score of each text that any path spells."""
    scores = {}
    for path in itertools.product(range(frames.shape[1]), repeat=len(frames)):
        tokens = [tokenizer.tokens[i] for i, _ in itertools.groupby(path) if i < len(tokenizer)]
        text, score = " ".join("".join(tokens).split()), frames[range(len(frames)), path].sum()
        scores[text] = merge(scores.get(text, -np.inf), float(score))
    return scores


@pytest.mark.parametrize("merge", ["max", "logadd"])
@pytest.mark.parametrize("tokenizer", [LETTERS, SUBWORDS], ids=["letters", "subwords"])
def test_an_unpruned_ctc_search_equals_enumeration(tokenizer, merge):
    for seed in range(2):
        frames = test_beam.noise(9 - len(tokenizer), len(tokenizer) + 1, seed)
        acoustic = enumerate_texts(frames, tokenizer, max if merge == "max" else np.logaddexp)
        expected = {text: score + lm_score(text.split()) for text, score in acoustic.items()}
        for nbest in (1, 40) if merge == "max" else (40,):
            actual = test_beam.decode(frames, tokenizer, LM, nbest=nbest, merge=merge, **UNPRUNED)
            assert len(actual) == nbest
            test_beam.assert_same_best(actual, expected)
        assert not set(LM.words).issuperset(" ".join(actual).split())


@pytest.mark.parametrize("tokenizer", [LETTERS, SUBWORDS], ids=["letters", "subwords"])
def test_the_scores_of_letters_and_blanks_and_the_temperature_equal_enumeration(tokenizer):
    frames = test_beam.noise(9 - len(tokenizer), len(tokenizer) + 1, seed=3)
    adjusted = frames.copy()
    if tokenizer is LETTERS:
        for frame in adjusted:
            frame[0] = (frame[0] + max(frame[1:])) / 2
    adjusted[:, -1] += 0.6
    expected = {
        text: score + lm_score(text.split()) + 0.9 * len(text.replace(" ", ""))
        for text, score in enumerate_texts(adjusted, tokenizer, max).items()
    }
    settings = UNPRUNED | {"letter_score": 0.9, "blank_score": 0.6, "space_temperature": 2}
    actual = test_beam.decode(frames, tokenizer, LM, nbest=20, **settings)
    assert len(actual) == 20
    test_beam.assert_same_best(actual, expected)


def test_without_spaces_it_equals_enumeration():
    lm = language_of(random_sentences(40, THAI.tokens, longest=7), THAI).lm
    frames = test_beam.noise(6, 4, seed=0)
    acoustic = enumerate_texts(frames, THAI, max)
    expected = {text: acoustic[text] + lm_score(split_words(text), lm, "") for text in acoustic}
    for nbest in (1, 20):
        test_beam.assert_same_best(
            test_beam.decode(frames, THAI, lm, nbest=nbest, **UNPRUNED), expected
        )


@torch.no_grad()
@pytest.mark.parametrize("head_name", ["attention", "backward"])
def test_an_unpruned_joint_search_equals_enumeration(monkeypatch, head_name):
    monkeypatch.setattr("sonant.search.scorers._EXTRA_TOKENS", test_joint.LONGEST)
    taps, _ = hear(model := tiny_hybrid(), 22)
    expected = test_joint.best_by_text(
        lambda ids, words: test_joint.alone(model.head(head_name), taps, ids) + lm_score(words)
    )
    settings = JointSettings(**test_joint.UNPRUNED | WEIGHTS, ctc_weight=0)
    [hyps] = test_joint.search(model, taps, settings, head_name, lm=LM)
    actual = {test_joint.text_of(hyp): hyp.score for hyp in hyps}
    assert actual == pytest.approx(expected, abs=1e-4)


@torch.no_grad()
def test_an_unpruned_transducer_search_equals_enumeration():
    model, settings = tiny_transducer(), test_transducer.UNPRUNED | WEIGHTS
    expected = test_transducer.enumerated(model, lambda _, words: lm_score(words))
    [actual] = test_transducer.search(model, [8], TransducerSearchSettings(**settings), lm=LM)
    assert actual == pytest.approx(expected, abs=1e-4)


def test_a_lexicon_and_a_share_of_zero_leave_it_out():
    frames, words_only = test_beam.noise(30, 4, seed=0), replace(LM, characters=None)
    for settings in ({"lexicon": {"ab": [], "bab": []}}, {"char_share": 0}):
        with_it, without = (test_beam.decode(frames, lm=lm, **settings) for lm in (LM, words_only))
        assert with_it == without


def test_a_stream_has_the_words_of_the_whole_file():
    settings = BeamSettings(**WEIGHTS, letter_score=0.9, blank_score=0.6, space_temperature=2)
    searcher = settings.build(SearchLexicon(LETTERS, POLICY, LM))
    frames = np.vstack([test_beam.noise(60, 4, seed=1), posteriors(" ab", *"ab ", floor=1e-9)])
    advance = searcher.online_decoder()
    partials = [advance(Emissions(frames[:stop])) for stop in range(7, len(frames) + 1, 7)]
    assert partials[-1] == searcher.search(Emissions(frames))[0].words


def test_a_hotword_that_is_spelled_like_no_known_word_is_still_found():
    tokenizer = CharTokenizer(list(" aiklmnptuxz"), POLICY)
    language, search = language_of(invented.TRAINING, tokenizer), BeamSettings(spelling="ngram")
    frames = posteriors(
        tokenizer.tokens, *"pak ", {"x": 0.6, "k": 0.4}, *"ali", {"z": 0.6, "t": 0.4}, "a"
    )
    texts = [
        TranscriptDecoder(search, language, CtcSettings(), 0.1, hotwords)(
            FrameScores([Emissions(frames)]), [9.0]
        )[0].text
        for hotwords in ((), ["xaliza"])
    ]
    assert texts == ["pak kalita", "pak xaliza"]


def test_a_name_that_adaptation_adds_is_written_though_it_is_spelled_like_no_known_word():
    tokenizer = CharTokenizer(list(" aiklmnptuxz"), POLICY)
    lm = language_of(invented.TRAINING, tokenizer).lm
    unsure = [{odd: 0.9, usual: 0.1} for odd, usual in ("xk", "zl", "xp")]
    frames = posteriors(tokenizer.tokens, unsure[0], "a", unsure[1], "i", unsure[2], *"ak")
    before, after = (
        list(test_beam.decode(frames, tokenizer, lm, spelling="ngram", lm_weight=1.6))
        for lm in (lm, lm.with_words(["xazixak"]))
    )
    assert (before, after) == (["kalipak"], ["xazixak"])


def test_a_head_of_phones_leaves_it_out():
    frames, words_only = test_beam.noise(30, 3, seed=0), replace(LM, characters=None)
    with_it, without = (test_beam.decode(frames, test_beam.PHONES, lm) for lm in (LM, words_only))
    assert with_it == without
