"""The character n-gram LM, which is combined with the word LM where many words are new.

It reads whole sentences, with a space after each word. So it scores the stem and suffixes of a word
that the word LM lacks, where that word ends, and how it follows the ending of the word before.

It keeps the transcripts private in the way that the word LM does. An n-gram that lies within a word
is part of a word that the model lists anyway. One that reaches into another word, or to the start
or end of a sentence, is kept only if two different sentences share it.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from sonant.lm import ngram
from sonant.lm.leakage import sentence_owners
from sonant.lm.ngram import BOS_ID, EOS_ID, SPECIAL_WORDS, UNK_ID, Ints, NgramModel

CHAR_ORDER = 8
_MIN_OOV_RATE = 0.05  # With fewer new words than this, a character LM would only slow the search.
_MIN_WORDS = 100  # A vocabulary of no more words than this is probably a set of commands.
_MAX_CHARACTERS = 1_000_000  # Of training text. The model's size grows with it.
_MAX_ALPHABET = 200  # A script with more characters writes a syllable or a word with each.
_MIN_COPY_LETTERS = 15  # Without spaces, this many shared letters stand for five shared words.


def needs_char_lm(spellings: Sequence[str], tokens: Ints, oov_rate: float) -> bool:
    """Return whether a character LM would add to a word LM of this text.

    The arguments are those of `train_char_lm`, and the share of new speech that the word LM is
    expected to lack.
    """
    num_words = sum(bool(spellings[word]) for word in np.flatnonzero(np.bincount(tokens)).tolist())
    if _is_unspaced(
        spellings, tokens
    ):  # Each letter is a word, so the word LM sees little context.
        return sum(len(spelling) == 1 for spelling in spellings) <= _MAX_ALPHABET
    return num_words > _MIN_WORDS and oov_rate >= _MIN_OOV_RATE


def train_char_lm(spellings: Sequence[str], tokens: Ints) -> NgramModel:
    """Estimate a character LM from sentences of word ids.

    `spellings` has the characters of each word, which end in a space if its script has spaces. A
    word whose spelling is empty becomes `<unk>`, and nothing of it is stored.
    """
    num_characters = int(np.bincount(tokens, minlength=len(spellings)) @ [*map(len, spellings)])
    tokens = _distinct_sentences(tokens, stride=1 + num_characters // _MAX_CHARACTERS)
    used_words = np.unique(tokens).tolist()
    alphabet = [*SPECIAL_WORDS, *sorted({" "}.union(*(spellings[word] for word in used_words)))]
    char_ids = dict(zip(alphabet, itertools.count()))
    encoded = {
        word: [char_ids[char] for char in spellings[word]] or [UNK_ID] for word in used_words
    }
    # A sentence opens with a space, so that its first word starts as the others do.
    encoded |= {BOS_ID: [BOS_ID, char_ids[" "]], EOS_ID: [EOS_ID]}
    parts = [encoded[token] for token in tokens.tolist()]
    chars, sizes = np.fromiter(itertools.chain(*parts), np.int32), np.array([*map(len, parts)])

    # An n-gram is within a word if it reaches back no further than the space before that word.
    starts = np.repeat(sizes.cumsum() - sizes, sizes)
    follows_space = (chars[starts - 1] == char_ids[" "]) & (chars != EOS_ID)
    public_orders = np.arange(len(chars)) - starts + 1 + follows_space
    if _is_unspaced(spellings, tokens):
        owners = sentence_owners(chars, _MIN_COPY_LETTERS)
    else:
        owners = np.repeat(sentence_owners(tokens), sizes)
    settings = ngram.NgramSettings(order=CHAR_ORDER)
    return ngram.train_ngram_from_ids(alphabet, chars, settings, owners, public_orders).model


def _is_unspaced(spellings: Sequence[str], tokens: Ints) -> bool:
    """Return whether most of the text's words are characters of a script without spaces."""
    counts, lengths = (
        np.bincount(tokens, minlength=len(spellings)),
        np.array([*map(len, spellings)]),
    )
    return bool(counts[lengths == 1].sum() > counts[lengths > 1].sum())


def _distinct_sentences(tokens: Ints, stride: int) -> Ints:
    """Take one sentence in every `stride`, and drop the repeats among those.

    Repeats would make the smoothing expect new sentences to be much like the known ones.
    """
    bounds = np.append(np.flatnonzero(tokens == BOS_ID), len(tokens))
    spans = zip(bounds[:-1:stride], bounds[1::stride], strict=True)
    distinct = dict.fromkeys(tokens[start:stop].tobytes() for start, stop in spans)
    return np.frombuffer(b"".join(distinct), tokens.dtype)
