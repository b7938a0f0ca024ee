import itertools

import numpy as np
import pytest

from sonant.lm.leakage import LmTranscripts, remove_leaked_ngrams
from sonant.lm.ngram import BOS_ID, NgramModel, NgramSettings, train_ngram
from tests.helpers import random_sentences

VOCABULARY = ["".join(letters) for letters in itertools.product("abcdefgh", repeat=4)]
SETTINGS = NgramSettings()


def sentences(count, seed):
    return [words for words in random_sentences(count, VOCABULARY, seed, 9) if len(words) >= 5]


TRAINING, HELD_OUT, BOOKS = sentences(200, 0), sentences(40, 1), sentences(300, 2)


def ngrams_of(lm):
    ngrams = [()]
    for parent, word in zip(lm.parents[1:], lm.tables.word[1:], strict=True):
        ngrams.append((*ngrams[parent], lm.words[word]))
    return set(ngrams[1:])


def rebuilt(lm):
    """The attack: chain trigrams from the start of a sentence to its end."""
    ngrams = ngrams_of(lm)
    following = {}
    for *context, word in ngrams:
        following.setdefault(tuple(context), []).append(word)
    chains, sentences = [("<s>", word) for word in following.get(("<s>",), ())], set()
    for _ in range(10):
        chains = [(*chain, word) for chain in chains for word in following.get(chain[-2:], ())]
        sentences |= {chain[1:-1] for chain in chains if chain[-1] == "</s>"}
    return sentences


def share_rebuilt(lm, text=TRAINING):
    return len(rebuilt(lm) & set(map(tuple, text))) / len(text)


def assert_normalised(lm):
    words = np.delete(np.arange(len(lm.words)), BOS_ID)
    for state in range(0, len(lm.tables.backoff), 7):
        total = (10 ** lm.step(np.array(state), words)[0]).sum()
        assert total == pytest.approx(1, abs=1e-3)


def screened(lm, transcripts, **options):
    return remove_leaked_ngrams(
        lm, {word: lm.word_ids[word] for word in lm.words[3:]}, transcripts, **options
    )


def test_chaining_rebuilds_every_sentence_only_when_all_ngrams_are_asked_for():
    transcripts = LmTranscripts(TRAINING, HELD_OUT)
    private, whole = (
        transcripts.train_lm(SETTINGS, all_ngrams=keep).model for keep in (False, True)
    )
    assert (share_rebuilt(private), share_rebuilt(whole)) == (0, 1)
    assert private.words == whole.words == train_ngram(TRAINING, SETTINGS).model.words
    assert private.words[3:] == sorted(private.words[3:])
    assert_normalised(private)
    stored = [NgramModel.from_arrays(lm.with_words(["x"]).to_arrays()) for lm in (private, whole)]
    assert [lm.transcript_ngrams for lm in stored] == ["shared", "all"]


def test_each_ngram_that_stays_is_in_two_different_sentences_however_many_takes_there_are():
    lm = LmTranscripts(TRAINING * 3, []).train_lm(SETTINGS).model
    texts = {f" <s> {' '.join(words)} </s> " for words in TRAINING}
    longer = [f" {' '.join(ngram)} " for ngram in ngrams_of(lm) if len(ngram) > 1]
    assert len(longer) > 30
    assert min(sum(ngram in text for text in texts) for ngram in longer) == 2


def test_takes_that_differ_by_a_slip_are_one_sentence():
    secret = "the key is under the third stone".split()
    takes = [secret, ["um", *secret], [*secret, "there"]]
    lm = LmTranscripts(TRAINING + takes, []).train_lm(SETTINGS).model
    assert not set(itertools.pairwise(secret)) & ngrams_of(lm)


def test_the_back_off_of_a_word_does_not_show_what_followed_it():
    first, second = (
        LmTranscripts([*TRAINING, *pairs], []).train_lm(SETTINGS).model.to_arrays()
        for pairs in ([["p", "q"], ["r", "s"]], [["p", "s"], ["r", "q"]])
    )
    assert all(np.array_equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(
    "layout",
    [
        lambda text: text,
        lambda text: [list(itertools.chain(*text))],
        lambda text: [[f"id{number}", *words] for number, words in enumerate(text)],
        lambda text: [part for words in text for part in (words[:3], words[3:])],
    ],
    ids=["lines", "paragraph", "numbered", "subtitles"],
)
def test_text_that_repeats_the_transcripts_adds_only_what_is_new(layout):
    transcripts = LmTranscripts(TRAINING, HELD_OUT)
    lm, repeated, _ = transcripts.train_lm(SETTINGS, text=layout(TRAINING + HELD_OUT) + BOOKS)
    assert repeated == sum(map(len, TRAINING + HELD_OUT))
    assert (share_rebuilt(lm), share_rebuilt(lm, BOOKS)) == (0, 1)
    assert transcripts.new_words & set(lm.words) <= set(itertools.chain(*BOOKS))


def test_a_stock_phrase_stays_in_the_text_and_another_corpus_is_private():
    phrase = "i would like to speak to".split()
    text = [[*phrase, name] for name in VOCABULARY[:9]]
    transcripts = LmTranscripts([*TRAINING, [*phrase, "mum"]], [])
    lm, repeated, _ = transcripts.train_lm(SETTINGS, other_transcripts=BOOKS, text=text)
    assert (repeated, share_rebuilt(lm, text), share_rebuilt(lm, BOOKS)) == (0, 1, 0)
    assert set(itertools.chain(*BOOKS)) <= set(lm.words)


@pytest.mark.parametrize("settings", [SETTINGS, NgramSettings(order=4, prune=(0, 0, 1))])
def test_an_lm_of_the_whole_corpus_loses_its_sentences_and_keeps_other_text(settings):
    transcripts = LmTranscripts(TRAINING, HELD_OUT)
    whole = train_ngram(TRAINING + HELD_OUT + BOOKS, settings).model
    lm, had_held_out, had_training = screened(whole, transcripts)
    assert (had_held_out, had_training, lm.transcript_ngrams) == (True, True, "screened")
    assert set(lm.words[3:]) == set(itertools.chain(*TRAINING, *BOOKS))
    ngrams = ngrams_of(lm)
    for text, low, high in ((TRAINING, 0, 0.3), (HELD_OUT, 0, 0.3), (BOOKS, 0.85, 1)):
        is_covered = [pair in ngrams for words in text for pair in itertools.pairwise(words)]
        assert low <= np.mean(is_covered) <= high
    assert share_rebuilt(lm) == 0


def test_screening_leaves_a_distribution_and_spares_an_unrelated_lm():
    transcripts = LmTranscripts(TRAINING, HELD_OUT)
    training_lm = train_ngram(TRAINING, SETTINGS).model
    assert_normalised(screened(training_lm, transcripts).model)
    assert share_rebuilt(screened(training_lm, transcripts, all_ngrams=True).model) == 1
    general = train_ngram(BOOKS, SETTINGS).model
    assert screened(general, transcripts).model is general


def test_without_the_training_text_only_varied_sentences_are_evidence():
    whole = train_ngram(TRAINING + HELD_OUT, SETTINGS).model
    assert screened(whole, LmTranscripts([], HELD_OUT)).had_held_out
    commands = random_sentences(500, longest=5)
    assert not screened(
        train_ngram(commands, SETTINGS).model, LmTranscripts([], commands)
    ).had_held_out


def test_a_word_list_of_the_corpus_is_told_from_a_general_dictionary():
    transcripts = LmTranscripts(TRAINING, HELD_OUT)
    new, corpus_words = transcripts.new_words, set(itertools.chain(*TRAINING, *HELD_OUT))
    assert transcripts.leaked_words(corpus_words, ()) == new
    with_books = corpus_words.union(*BOOKS)
    assert transcripts.leaked_words(with_books, ()) == new
    assert transcripts.leaked_words(corpus_words, sorted(new)[1:]) == {min(new)}
    assert not transcripts.leaked_words(corpus_words | set(map(str, range(100_000))), ())
    assert not transcripts.leaked_words(corpus_words - set(sorted(new)[::3]), ())


def test_a_unigram_model_of_the_corpus_loses_the_held_out_words():
    whole = train_ngram(TRAINING + HELD_OUT, NgramSettings(order=1)).model
    lm = screened(whole, LmTranscripts(TRAINING, HELD_OUT)).model
    assert lm.words[3:] == sorted(set(itertools.chain(*TRAINING)))
