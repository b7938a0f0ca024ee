import itertools
import logging
from collections import Counter

import numpy as np
import pytest
from flashlight.lib.text import decoder as flashlight
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

from sonant.lm.arpa import write_arpa
from sonant.lm.ngram import NgramSettings, train_ngram
from sonant.search.beam import BeamSettings
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import AsgEmissions, AsgLabels, Emissions
from sonant.text.normalizer import TextPolicy
from sonant.text.phones import PhoneSettings, PhoneTokenizer
from sonant.text.tokenizer import CharTokenizer, Tokenizer
from sonant.utils.errors import SonantError
from tests.helpers import posteriors, random_sentences

POLICY = TextPolicy()
LETTERS = CharTokenizer([" ", "a", "b"], POLICY)
WORDS = ["a", "ab", "ba", "bb", "aba"]
LM = train_ngram(random_sentences(30, WORDS), NgramSettings()).model
UNPRUNED = {"size": 5000, "threshold": 1e6, "vocabulary": "closed", "lm_weight": 0.8}
UNPRUNED |= {"word_score": 0.7}
HOMOPHONES = {"a": ["x"], "ab": ["x y"], "ba": ["x y", "y x"], "bb": ["y y"], "aba": ["x y x"]}
PHONES = PhoneTokenizer([" x", " y"], PhoneSettings(lexicon="given"), HOMOPHONES, {})


def noise(frames, classes, seed):
    logits = 2 * np.random.default_rng(seed).normal(size=(frames, classes))
    return (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)).astype("float32")


def decode(frames, tokenizer=LETTERS, lm=LM, lexicon=None, **settings):
    searcher = BeamSettings(**settings).build(SearchLexicon(tokenizer, POLICY, lm, lexicon))
    hyps = searcher.search(frames if isinstance(frames, Emissions) else Emissions(frames))
    return {" ".join(word.word for word in hyp.words): hyp.score for hyp in hyps}


def readings(tokenizer, ids):
    """Every sequence of known words that these tokens can be."""
    if tokenizer is not PHONES:
        words = "".join(tokenizer.tokens[index] for index in ids).split()
        yield from [words] * set(WORDS).issuperset(words)
    elif not ids:
        yield []
    else:
        for word, spellings in HOMOPHONES.items():
            for phones in (
                [["x", "y"].index(phone) for phone in spelling.split()] for spelling in spellings
            ):
                if ids[: len(phones)] == phones:
                    yield from ([word, *rest] for rest in readings(tokenizer, ids[len(phones) :]))


def enumerate_paths(frames, tokenizer, merge=max):
    scores = {}
    for path in itertools.product(range(frames.shape[1]), repeat=len(frames)):
        score = float(frames[range(len(frames)), path].sum())
        ids = [index for index, _ in itertools.groupby(path) if index < len(tokenizer)]
        for words in readings(tokenizer, ids):
            total = score + 0.8 * LM.score(words).sum() + 0.7 * len(words)
            scores[" ".join(words)] = merge(scores.get(" ".join(words), -np.inf), total)
    return scores


def assert_same_best(actual, expected):
    best = sorted(expected, key=expected.get, reverse=True)[: len(actual)]
    assert actual == pytest.approx({text: expected[text] for text in best}, abs=1e-3)


@pytest.mark.parametrize("smearing", ["max", "logadd", "none"])
@pytest.mark.parametrize(
    "tokenizer",
    [LETTERS, Tokenizer([" a", " b", "a", "ba"]), PHONES],
    ids=["letters", "subwords", "phones"],
)
def test_an_unpruned_ctc_search_equals_enumeration(tokenizer, smearing):
    for seed in range(3):
        frames = noise(
            8 - len(tokenizer) // 2 * 2 + (tokenizer is PHONES), len(tokenizer) + 1, seed
        )
        expected = enumerate_paths(frames, tokenizer)
        for nbest in (1, 5):
            actual = decode(frames, tokenizer, smearing=smearing, nbest=nbest, **UNPRUNED)
            assert len(actual) == nbest
            assert_same_best(actual, expected)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("tokenizer", "labels", "length"),
    [
        (LETTERS, AsgLabels(3, 0, 1), 6),
        (PHONES, AsgLabels(2, 2, 2), 5),
        (LETTERS, AsgLabels(3, 0, 1, garbage=True), 5),
        (LETTERS, AsgLabels(3, 0, 1, states=2), 5),
    ],
    ids=["letters", "phones", "garbage", "states"],
)
def test_an_unpruned_asg_search_equals_enumeration(tokenizer, labels, length, seed):
    layout, scores = labels.layout, {}
    size = len(layout.output_index)
    frames, transitions = noise(length, size, seed) + 3, noise(size, size, seed + 9)
    transitions[~layout.allowed_transitions], frames[0, ~layout.is_initial] = -1e9, -1e9
    for path in itertools.product(range(size), repeat=length):
        if (
            not layout.is_initial[path[0]]
            or not layout.allowed_transitions[path[1:], path[:-1]].all()
        ):
            continue
        score = frames[range(length), path].sum() + transitions[path[1:], path[:-1]].sum()
        score -= 0.4 * sum(state % layout.labels == 0 for state in path) * (tokenizer is LETTERS)
        ids, last = [], None
        for label in (state for state, _ in itertools.groupby(path) if state < layout.labels):
            ids += [label] * (label < len(tokenizer)) + [last] * (label - 2) * (last is not None)
            last = label if label < len(tokenizer) else None
        for words in readings(tokenizer, ids):
            total = score + 0.8 * LM.score(words).sum() + 0.7 * len(words)
            scores[" ".join(words)] = max(scores.get(" ".join(words), -np.inf), total)
    settings = UNPRUNED | {"silence_score": -0.4 * (tokenizer is LETTERS), "nbest": 3}
    assert_same_best(
        decode(AsgEmissions(frames, transitions, labels), tokenizer, **settings), scores
    )


def test_without_replabels_the_vocabulary_restores_a_double_letter():
    frames, transitions = posteriors(" ab", *" bb a")[:, :3], np.zeros((3, 3), "float32")
    assert list(
        decode(AsgEmissions(frames, transitions, AsgLabels(3, 0)), vocabulary="closed")
    ) == ["bb a"]


@pytest.mark.parametrize("tokenizer", [LETTERS, PHONES], ids=["letters", "phones"])
def test_logadd_sums_every_path_of_a_sentence(tokenizer):
    frames = noise(6, len(tokenizer) + 1, 0)
    actual = decode(frames, tokenizer, merge="logadd", nbest=4, **UNPRUNED)
    assert_same_best(actual, enumerate_paths(frames, tokenizer, merge=np.logaddexp))


def test_it_agrees_with_flashlight(tmp_path):
    write_arpa(LM, tmp_path / "lm.arpa")
    dictionary = Dictionary([*WORDS, "<unk>"])
    lm, trie = KenLM(str(tmp_path / "lm.arpa"), dictionary), flashlight.Trie(4, 0)
    for index, word in enumerate(WORDS):
        trie.insert(LETTERS.encode(f"{word} "), index, lm.score(lm.start(False), index)[1])
    trie.smear(flashlight.SmearingMode.MAX)
    options = flashlight.LexiconDecoderOptions(
        *(5000, 4, 1e6, 0.8, 0.7, -np.inf, 0.0, False, flashlight.CriterionType.CTC)
    )
    oracle = flashlight.LexiconDecoder(options, trie, lm, 0, 3, len(WORDS), [], False)
    for seed in range(10):
        frames = noise(30, 4, seed)
        best = max(oracle.decode(frames.ctypes.data, *frames.shape), key=lambda hyp: hyp.score)
        text = " ".join(WORDS[index] for index in best.words if index >= 0)
        actual = decode(frames, force_silence=True, **UNPRUNED)
        assert actual == pytest.approx({text: best.score}, abs=1e-3)


def test_the_lm_settles_what_the_sound_leaves_open():
    frames = posteriors(" ab", "a", "_", {"a": 0.55, "b": 0.45}, "_")
    assert [*decode(frames, lm=None), *decode(frames)] == ["aa", "ab"]


@pytest.mark.parametrize("tokenizer", [LETTERS, Tokenizer([" a", " b", "a", "ba"]), PHONES])
def test_dividing_by_the_priors_equals_enumeration(tokenizer):
    counts = Counter()
    for word in WORDS:
        spellings = (
            [spelling.split() for spelling in HOMOPHONES[word]]
            if tokenizer is PHONES
            else [f" {word}"]
        )
        for letter in itertools.chain(*spellings):
            counts[letter] += 10 ** float(LM.unigrams[LM.words.index(word)])
    tokens = [[token.strip()] if tokenizer is PHONES else token for token in tokenizer.tokens]
    priors = [np.prod([counts[letter] / counts.total() for letter in token]) for token in tokens]
    frames = noise(5, len(tokenizer) + 1, seed=0)
    expected = enumerate_paths(frames - 0.4 * np.log([*priors, 1]), tokenizer)
    assert_same_best(decode(frames, tokenizer, prior_weight=0.4, nbest=5, **UNPRUNED), expected)


def test_only_an_open_vocabulary_spells_a_new_word():
    frames = posteriors(" ab", *"a bab_b ab")
    assert list(decode(frames)) == ["a babb ab"]
    for settings in ({"vocabulary": "closed"}, {"unknown_score": -100}):
        [text] = decode(frames, **settings)
        assert set(WORDS).issuperset(text.split())


def test_a_lexicon_limits_and_respells_the_words():
    lexicon = {"ab": ["a b"], "b": ["b"], "x": ["b a b"]}
    frames = posteriors(" ab", *"bab ab")
    assert list(decode(frames, lm=None, lexicon=lexicon, vocabulary="closed")) == ["x ab"]
    lexicon = {"ab": ["AE B"], "bab": ["B AE B"]}
    assert list(decode(frames, lm=None, lexicon=lexicon, vocabulary="closed")) == ["bab ab"]


def test_a_script_without_spaces_is_written_without_them():
    tokenizer = CharTokenizer([" ", "门", "们", "开", "新"], POLICY)
    lm = train_ngram([["开", "门"]] * 5 + [["们"]], NgramSettings()).model
    frames = posteriors(tokenizer.tokens, "开", {"门": 0.4, "们": 0.6}, "_", "新")
    assert list(decode(frames, tokenizer, lm)) == ["开门新"]


@pytest.mark.parametrize("tokenizer", [LETTERS, PHONES], ids=["letters", "phones"])
@pytest.mark.parametrize("vocabulary", ["open", "closed"])
@pytest.mark.parametrize("size", [1, 3, 50])
def test_any_scores_give_a_result(tokenizer, vocabulary, size):
    rng = np.random.default_rng(size)
    for length in (0, 1, 2, 200):
        frames = noise(length, len(tokenizer) + 1, size)
        frames[rng.random(frames.shape) < 0.3] = rng.choice([np.nan, -np.inf, np.inf])
        [text] = decode(frames, tokenizer, size=size, vocabulary=vocabulary, threshold=0.5)
        assert vocabulary == "open" or set(WORDS).issuperset(text.split())


def test_words_that_do_not_fit_are_listed(caplog):
    lm = train_ngram([["AB", "café", "a-b", "b"]], NgramSettings()).model
    with caplog.at_level(logging.WARNING):
        assert list(decode(posteriors(" ab", *"ab"), lm=lm, vocabulary="closed")) == ["ab"]
    assert "do not normalise to one word (1): a-b" in caplog.text
    assert "cannot spell them (1): café" in caplog.text
    with pytest.raises(SonantError, match="can spell no word"):
        decode(posteriors(" ab", "a"), lm=train_ngram([["да"]], NgramSettings()).model)


def internal_lm_cost(spelling, spellings, alphabet_size):
    """The cost under an interpolated trigram of the letters within words, counted directly."""
    counts = Counter()
    for word, letters in spellings:
        padded = ("^", "^", *letters)
        for end, order in itertools.product(range(2, len(padded)), range(3)):
            mass = 10 ** float(LM.unigrams[LM.words.index(word)])
            counts[padded[end - order : end], padded[end]] += mass
            counts[padded[end - order : end], None] += mass
    cost, padded = 0.0, ("^", "^", *spelling)
    for end in range(2, len(padded)):
        prob = 1 / alphabet_size
        for context in (padded[end - order : end] for order in range(3)):
            prob = (counts[context, padded[end]] + 2e-4 * prob) / (counts[context, None] + 2e-4)
        cost -= np.log(prob)
    return cost


@pytest.mark.parametrize("smearing", ["max", "none"])
@pytest.mark.parametrize("tokenizer", [LETTERS, Tokenizer([" a", " b", "a", "ba"])])
def test_subtracting_the_internal_lm_equals_enumeration(tokenizer, smearing):
    costs = {word: internal_lm_cost(word, zip(WORDS, WORDS, strict=True), 3) for word in WORDS}
    frames = noise(6, len(tokenizer) + 1, seed=1)
    expected = {
        text: score + 0.6 * sum(map(costs.get, text.split()))
        for text, score in enumerate_paths(frames, tokenizer).items()
    }
    settings = UNPRUNED | {"internal_lm_weight": 0.6, "smearing": smearing, "nbest": 8}
    assert_same_best(decode(frames, tokenizer, **settings), expected)


def test_the_internal_lm_scores_the_pronunciation_that_was_heard():
    spellings = [(word, pron.split()) for word, prons in HOMOPHONES.items() for pron in prons]
    frames = np.log(np.eye(3, dtype="float32")[[1, 2, 0]] + 1e-30)  # It can only be `y x`.
    plain, subtracted = (decode(frames, PHONES, internal_lm_weight=w, **UNPRUNED) for w in (0, 1))
    gain = internal_lm_cost(["y", "x"], spellings, 3)
    assert subtracted == pytest.approx({"ba": plain["ba"] + gain}, abs=1e-3)
