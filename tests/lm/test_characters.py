"""The character LM, on an invented language whose words are a stem and a suffix."""

import itertools
from collections import Counter, defaultdict

import numpy as np
import pytest

from sonant.lm import characters
from sonant.lm.characters import CHAR_ORDER
from sonant.lm.leakage import LmTranscripts
from sonant.lm.ngram import BOS_ID, NgramModel, NgramSettings
from sonant.search.lexicon import SearchLexicon
from sonant.text.characters import split_words
from sonant.text.normalizer import TextPolicy
from sonant.text.tokenizer import CharTokenizer
from tests.helpers import random_sentences
from tests.lm.test_leakage import ngrams_of

STEMS = ["".join(parts) for parts in itertools.product("klmnpt", "aiu", "klmnpt", "aiu")]
WORDS = [stem + suffix for stem in STEMS for suffix in ("", "kuna", "pak", "manta")]
WORDS = np.random.default_rng(0).permutation(WORDS).tolist()
TONES = "", "\u0300", "\u0301", "\u0304"
SYLLABLES = ["".join(parts) for parts in itertools.product("bdgkmnprstwy", "ɛɔʉɨ", TONES)]
THAI = [chr(code) for code in range(0xE01, 0xE2F)]


def sentences(count, seed, words=WORDS):
    return random_sentences(count, words, seed, longest=9)


TRAINING = sentences(150, 0)


def train(text, held_out=(), settings=None, **options):
    transcripts, policy = LmTranscripts(text, held_out), TextPolicy()
    lm, _, tokens = transcripts.train_lm(settings or NgramSettings(), **options)
    tokenizer = CharTokenizer(sorted({" ", *"".join(itertools.chain(*text))}), policy)
    return SearchLexicon(tokenizer, policy, lm).with_char_lm(transcripts.indexer.words, tokens).lm


def spell(words, space=" "):
    return ("<s>", " ", *"".join(word + space for word in words), "</s>")


def windows(chars, order):
    return [chars[start : start + order] for start in range(len(chars) - order + 1)]


def crosses_a_boundary(ngram):
    is_at_edge = ngram[0] == "<s>" or ngram[-1] == "</s>"
    return len(ngram) > 1 and ngram != ("<s>", " ") and (is_at_edge or " " in ngram[1:-1])


def kneser_ney(text):
    """Chen and Goodman's equations over dictionaries, without one sentence's crossing n-grams."""
    counts, sources = Counter(), defaultdict(set)
    for chars in set(map(spell, text)):
        for order in range(1, CHAR_ORDER + 1):
            for ngram in windows(chars, order):
                counts[ngram] += order == CHAR_ORDER or (ngram[0] == "<s>" and order > 1)
                sources[ngram].add(chars)
    counts.update(ngram[1:] for ngram in sources if len(ngram) > 1)
    kept, totals, left = {}, Counter(), Counter()
    for order in range(1, CHAR_ORDER + 1):
        level = {ngram: n for ngram, n in counts.items() if len(ngram) == order and n}
        seen, discounts = Counter(level.values()), [0.5, 1, 1.5]
        if all(seen[n] for n in (1, 2, 3, 4)):
            y = seen[1] / (seen[1] + 2 * seen[2])
            estimates = [n - (n + 1) * y * seen[n + 1] / seen[n] for n in (1, 2, 3)]
            discounts = estimates if min(estimates) > 0 else discounts
        for ngram, n in level.items():
            is_private = crosses_a_boundary(ngram) and len(sources[ngram]) < 2
            kept[ngram] = 0 if is_private else n - discounts[min(n, 3) - 1]
            totals[ngram[:-1]] += n
            left[ngram[:-1]] += n - kept[ngram]

    def probability(ngram):
        if not ngram:
            return 1 / sum(len(known) == 1 for known in sources)  # `<unk>` stands in for `<s>`.
        lower, total = probability(ngram[1:]), totals[ngram[:-1]]
        return (kept.get(ngram, 0) + left[ngram[:-1]] * lower) / total if total else lower

    return probability


def test_it_equals_the_textbook_estimate():
    text = [words[:4] for words in TRAINING]  # No two of these share a run of five words.
    lm, probability = train(text).characters, kneser_ney(text)
    for chars in map(spell, [*text[:10], *sentences(20, 1)]):
        ends = range(2, len(chars) + 1)
        expected = [probability(chars[max(end - CHAR_ORDER, 0) : end]) for end in ends]
        assert 10 ** lm.score(chars[1:-1]) == pytest.approx(expected, rel=1e-4)
    symbols = np.delete(np.arange(len(lm.words)), BOS_ID)
    states = np.arange(0, len(lm.tables.backoff), 11)[:, None]
    assert (10 ** lm.step(states, symbols)[0]).sum(axis=1) == pytest.approx(1, abs=1e-4)


def test_it_learns_where_a_new_word_ends():
    lm, known = train(TRAINING).characters, set(itertools.chain(*TRAINING))
    new = [word for word in WORDS if word not in known and len(word) > 4][:200]

    def score(*words):
        return lm.score(spell(words)[1:-1]).sum()

    is_right = [score(word) > score(word[:4], word[4:]) for word in new]
    is_right += [score(a, b) > score(a + b) for a, b in itertools.pairwise(new)]
    assert np.mean(is_right) > 0.95


def test_a_repeated_sentence_counts_once():
    once, often = (train(text).characters.to_arrays() for text in (TRAINING, TRAINING * 3))
    assert all(np.array_equal(once[name], often[name]) for name in once)


@pytest.mark.parametrize("all_ngrams", [False, True])
def test_each_ngram_is_within_a_listed_word_or_in_two_different_sentences(all_ngrams):
    lm = train(TRAINING * 2, all_ngrams=all_ngrams)
    texts = {"".join(spell(words)) for words in TRAINING}
    word_list = "|".join(f" {word} " for word in lm.words[3:])
    ngrams = [ngram for ngram in ngrams_of(lm.characters) if len(ngram) > 2]
    crossing = ["".join(ngram) for ngram in ngrams if crosses_a_boundary(ngram)]
    assert len(crossing) > 500
    assert min(sum(ngram in text for text in texts) for ngram in crossing) == 2
    assert all("".join(ngram) in word_list for ngram in ngrams if not crosses_a_boundary(ngram))


@pytest.mark.parametrize(
    ("words", "space"),
    [
        (WORDS, " "),
        (SYLLABLES, " "),
        (["".join(word) for word in np.random.default_rng(0).choice(THAI, (600, 3))], ""),
    ],
    ids=["long words", "short words", "no spaces"],
)
def test_no_long_sentence_can_be_chained_though_it_has_takes_with_slips(words, space, monkeypatch):
    text = [sentence for sentence in sentences(150, 0, words) if len(sentence) >= 6]
    takes = [take for one in text for take in (one, [words[-1], *one], [*one, words[-2]])]

    def count_chained():
        ngrams = ngrams_of(train([split_words(space.join(take)) for take in takes]).characters)
        return sum(ngrams.issuperset(windows(spell(one, space), CHAR_ORDER)) for one in text)

    assert count_chained() == 0
    monkeypatch.setattr(characters, "sentence_owners", lambda tokens, *_: np.arange(len(tokens)))
    assert count_chained() == len(text)  # If takes counted as different sentences.


def test_it_does_not_show_which_word_followed_which():
    pairs = [["xyx", "zwz"], ["qrq", "sts"]], [["xyx", "sts"], ["qrq", "zwz"]]
    first, second = (train([*TRAINING, *text]).characters.to_arrays() for text in pairs)
    assert all(np.array_equal(first[name], second[name]) for name in first)


def test_it_spells_no_word_that_the_word_list_lacks():
    lm = train([*TRAINING * 2, ["xerxes"]], [["zorro"]], NgramSettings(prune=(1,)))
    assert "xerxes" not in lm.words
    assert not set("xerszo") & set(lm.characters.words)


def test_only_a_text_with_new_words_or_an_alphabet_without_spaces_gets_one():
    han = [chr(code) for code in range(0x4E00, 0x5200)]
    assert train(sentences(400, 0, WORDS[:40])).characters is None
    assert train(sentences(400, 0, han)).characters is None
    assert train(sentences(400, 0, THAI)).characters.words[3:] == [" ", *THAI]


def test_a_large_text_is_sampled(monkeypatch):
    whole = len(train(TRAINING).characters.tables.word)
    monkeypatch.setattr(characters, "_MAX_CHARACTERS", 1000)
    assert 500 < len(train(TRAINING).characters.tables.word) < whole / 2


def test_it_is_stored_with_the_word_lm_and_checked_on_loading():
    lm, chars = train(TRAINING), spell(["kalikuna", "x"])[1:-1]
    arrays = lm.with_words(["x"]).to_arrays()
    loaded = NgramModel.from_arrays(arrays)
    assert str(loaded).endswith("and a character 8-gram")
    assert np.array_equal(loaded.characters.score(chars), lm.characters.score(chars))
    with pytest.raises(ValueError, match="damaged"):
        NgramModel.from_arrays(arrays | {"characters/shorter": arrays["characters/shorter"] + 9})
