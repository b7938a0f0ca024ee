import itertools
from collections import Counter
from functools import cache

import numpy as np
import pytest

from sonant.lm.ngram import BOS_ID, NgramModel, NgramSettings, train_ngram
from sonant.utils.errors import SonantError
from tests.helpers import random_sentences

VOCABULARY = [f"w{number}" for number in range(300)]
TEXT = random_sentences(900, VOCABULARY, longest=9)


def textbook(sentences, order):
    """Chen and Goodman's equations, written for clarity."""
    seen = Counter()
    for sentence in sentences:
        words = ("<s>", *sentence, "</s>")
        for size, i in itertools.product(range(1, order + 1), range(len(words))):
            if i + size <= len(words):
                seen[words[i : i + size]] += 1
    follows = Counter(gram[1:] for gram in seen)
    counts = {gram: follows[gram] or count for gram, count in seen.items() if gram != ("<s>",)}
    size = 1 + sum(len(gram) == 1 for gram in counts)  # With <unk>.

    @cache
    def discount(length, count):
        n = Counter(value for gram, value in counts.items() if len(gram) == length)
        scale = n[1] / (n[1] + 2 * n[2])
        return count and count - (count + 1) * scale * n[count + 1] / n[count]

    def probability(context, word):
        lower = probability(context[1:], word) if context else 1 / size
        next_counts = {gram[-1]: count for gram, count in counts.items() if gram[:-1] == context}
        if not next_counts:
            return lower
        taken = {
            key: discount(len(context) + 1, min(count, 3)) for key, count in next_counts.items()
        }
        return (next_counts.get(word, 0) - taken.get(word, 0) + sum(taken.values()) * lower) / sum(
            next_counts.values()
        )

    return probability


@pytest.mark.parametrize("order", [2, 3])
def test_it_agrees_with_the_textbook(order):
    model, remarks = train_ngram(TEXT, NgramSettings(order=order))
    probability = textbook(TEXT, order)
    assert not remarks
    for sentence in [*TEXT[:3], *random_sentences(5, [*VOCABULARY, "new"], 1, 8), ["new", "w0"]]:
        words = ("<s>", *sentence, "</s>")
        expected = [
            probability(words[max(i - order + 1, 0) : i], words[i]) for i in range(1, len(words))
        ]
        assert 10 ** model.score(sentence) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{"order": 1}, {"order": 6}, {"prune": (0, 1, 2)}, {"prune": (0, 2)}, {"vocabulary": 20}],
)
@pytest.mark.parametrize("count", [1, 4, 300])
def test_every_context_sums_to_one(settings, count):
    model = train_ngram(TEXT[:count], NgramSettings(**settings)).model
    states, words = np.arange(len(model.tables.backoff)), np.arange(len(model.words))
    scores, _ = model.step(states[:, None], words[words != BOS_ID])
    assert (10**scores).sum(axis=1) == pytest.approx(1, abs=1e-4)


def test_longer_contexts_help_and_pruning_shrinks():
    text = [[f"w{(start + step) % 9}" for step in range(5)] for start in range(9)] * 3 + TEXT[:20]
    unigram, trigram = (train_ngram(text, NgramSettings(order=order)).model for order in (1, 3))
    pruned = train_ngram(text, NgramSettings(prune=(0, 1))).model
    assert trigram.perplexity(text[:9]).perplexity < unigram.perplexity(text[:9]).perplexity / 2
    assert len(pruned.tables.word) < len(trigram.tables.word)


def test_a_capped_vocabulary_keeps_the_commonest():
    model = train_ngram([["a", "b", "a", "c", "b", "a"]], NgramSettings(vocabulary=2)).model
    result = model.perplexity([["a", "c", "d", "b"]])
    assert (model.words[3:], result.unknown, result.unknown_rate) == (["a", "b"], 2, 50)


def test_too_little_text_is_remarked_on_and_none_is_refused():
    remarks = train_ngram([["go"], ["go", "on"]], NgramSettings(order=9)).warnings
    assert ["long enough" in remarks[0], "discounts" in remarks[1]] == [True, True]
    with pytest.raises(SonantError, match="no words"):
        train_ngram([[]], NgramSettings())
    with pytest.raises(SonantError, match="leaves no word"):
        train_ngram([["go"]], NgramSettings(prune=(1,)))


@pytest.mark.parametrize("order", [1, 2, 3])
def test_added_words_are_known_and_change_little_else(order):
    old = train_ngram(sentences := random_sentences(200), NgramSettings(order=order)).model
    new = NgramModel.from_arrays(old.with_words(["x", "y"]).to_arrays())
    assert new.perplexity([["ab", "x", "y", "dc"]]).unknown == 0
    assert (10**new.unigrams).sum() == pytest.approx(1, abs=1e-4)
    shift = new.unigrams[3] - old.unigrams[3]
    for sentence in [*sentences[:20], ["dc"] * 4]:
        changes = new.score(sentence) - old.score(sentence)
        assert all(min(abs(change), abs(change - shift)) < 1e-5 for change in changes)
    assert new.score(["x", "ab"])[1] == new.unigrams[new.word_ids["ab"]]
