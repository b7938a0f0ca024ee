"""The words of real corpora come through normalisation whole."""

import itertools
import lzma
import unicodedata

import pytest

from sonant.corpus.options import Reading
from sonant.corpus.reader import read_corpus
from sonant.text.orthography import infer_policy
from tests.helpers import real_data


def words_in(text):
    """Runs of letters, marks, digits, apostrophes and joiners, found with none of sonant's rules.
    These corpora have no other character in a word, and one tag. Most of the Malayalam corpus
    writes a chillu as one character, and the rest as a consonant, a virama and a joiner."""
    for name in ("NN", "N", "RR", "L", "LL"):
        consonant = unicodedata.lookup(f"MALAYALAM LETTER {'R' if name == 'RR' else name}A")
        chillu = unicodedata.lookup(f"MALAYALAM LETTER CHILLU {name}")
        text = text.replace(f"{consonant}\u0d4d\u200d", chillu)

    def is_in_word(character):
        return unicodedata.category(character)[0] in "LMN" or character in "'\u200c\u200d"

    runs = itertools.groupby(unicodedata.normalize("NFC", text.replace("[UNK]", " ")), is_in_word)
    return ["".join(run).lower() for is_word, run in runs if is_word]


@pytest.mark.parametrize(
    "name",
    [
        *("librispeech", "speechocean762", "an4", "fsdd", "kichwa", "malayalam"),
        *("formats/common_voice", "formats/textgrid"),
    ],
)
def test_no_word_of_a_corpus_is_split_or_shortened(name):
    reading = Reading(tiers=("default",) if name == "kichwa" else ())
    texts = [item.text for item in read_corpus(real_data(name), None, reading).utterances]
    policy = infer_policy(texts)
    assert len(texts) > 5
    assert [policy.apply(text).split() for text in texts] == list(map(words_in, texts))


def test_no_word_of_a_book_is_split_or_shortened():
    with lzma.open(real_data("text/books.txt.xz"), "rt") as file:
        lines = [line.strip() for line in itertools.islice(file, 10_000)]
    policy = infer_policy(lines)
    assert [policy.apply(line) for line in lines] == [line.lower() for line in lines]
