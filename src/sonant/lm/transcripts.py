"""Keeping a user's transcripts out of the LM that is stored in a model.

Held-out sentences must not reach it, or the validation score would flatter the model. Nor must an
n-gram that only one training sentence has, because such n-grams can be chained into that sentence.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.lm.kneser_ney import PUBLIC, NgramSettings, WordIds, estimate_from_ids
from sonant.lm.ngram import END, MARKERS, START, Ints, NgramModel

Sentences = Iterable[Sequence[str]]
Flags = NDArray[np.bool_]

_COPIED_WORDS = 5  # Two texts that share a run of so many words probably have it from one source.
_MAX_COPIES = 2  # Per occurrence in the transcripts. A commoner run is a stock phrase.
_MIN_COVERAGE, _MIN_SPARE_SHARE = 0.8, 0.005


class TranscriptLm(NamedTuple):
    model: NgramModel
    repeated_words: int
    """How many words of the other texts were left out, because they repeat the transcripts."""


class Transcripts:
    """The training and held-out sentences of a corpus, as ids between sentence markers."""

    def __init__(self, training: Sentences, held_out: Sentences) -> None:
        self.ids = WordIds()
        self.sentence_counts = Counter[str]()
        """How often each training sentence occurs, with spaces between its words."""
        self.training = self.ids.encode(self._counted(training))
        self._training_word_count = len(self.ids.words)
        self._new_sentences = dict.fromkeys(
            text for words in held_out if (text := " ".join(words)) not in self.sentence_counts
        )
        self.held_out = self.ids.encode(map(str.split, self._new_sentences))
        """Each held-out sentence that the training text lacks, once."""
        self.training_words = set(self.ids.words[len(MARKERS) : self._training_word_count])
        self.new_words = set(self.ids.words[self._training_word_count :])
        """The held-out words that the training text lacks."""

    def _counted(self, sentences: Sentences) -> Iterator[Sequence[str]]:
        for words in filter(None, sentences):
            self.sentence_counts[" ".join(words)] += 1
            yield words

    @cached_property
    def owners(self) -> Ints:
        return sentence_owners(self.training)

    def leaked_words(self, vocabulary: Collection[str], explained: Collection[str]) -> set[str]:
        """Find the held-out words that a vocabulary has only because it was made from them.

        Such a vocabulary has nearly all the new words, and they are a noticeable share of its
        words that neither the training text nor `explained` accounts for. A general dictionary
        misses more of them, and has far more words to spare.
        """
        new = {word for word in self.new_words if word not in explained}
        if not (covered := {word for word in new if word in vocabulary}):
            return set()
        spare = sum(not (word in self.training_words or word in explained) for word in vocabulary)
        # One more miss is assumed, since covering a handful of words may be luck.
        miss_rate = (len(new) - len(covered) + 1) / (len(new) + 1)
        is_noticeable = len(covered) / spare >= max(miss_rate, _MIN_SPARE_SHARE)
        return covered if len(covered) >= _MIN_COVERAGE * len(new) and is_noticeable else set()

    def estimate(
        self,
        settings: NgramSettings,
        other_transcripts: Sentences = (),
        text: Sentences = (),
        all_ngrams: bool = False,
    ) -> TranscriptLm:
        """Estimate an LM from the training sentences, those of other corpora, and plain text.

        Unless `all_ngrams` is set, an n-gram is kept only if the plain text or two different
        sentences of transcripts have it.
        """
        others, repeated = self._without_copies(other_transcripts, self.training)
        private = np.concatenate([self.training, others])
        public, also_repeated = self._without_copies(text, private)
        words, tokens = self.ids.select(np.concatenate([private, public]), settings)
        owners = None
        if not all_ngrams:
            owners = np.pad(sentence_owners(private), (0, len(public)), constant_values=PUBLIC)
        model = estimate_from_ids(words, tokens, settings, owners).model
        model = replace(model, transcript_ngrams="all" if all_ngrams else "shared")
        return TranscriptLm(model, repeated + also_repeated)

    def _without_copies(self, sentences: Sentences, known: Ints) -> tuple[Ints, int]:
        """Encode a text, less what it repeats of `known` or the held-out sentences, and count the
        words that were left out. The text's lines need not be divided as the utterances are."""
        repeated = 0

        def is_new(words: Sequence[str]) -> bool:
            nonlocal repeated
            line = " ".join(words)
            is_copy = line in self.sentence_counts or line in self._new_sentences
            repeated += len(words) * is_copy
            return not is_copy

        tokens = self.ids.encode(filter(is_new, sentences))
        places = np.flatnonzero(_is_word(tokens))
        original = np.concatenate([known, self.held_out])
        copied = places[_copied_runs(tokens[places], original[_is_word(original)])]
        tokens = np.delete(tokens, copied)
        emptied = np.flatnonzero((tokens[:-1] == START) & (tokens[1:] == END))
        return np.delete(tokens, np.append(emptied, emptied + 1)), repeated + len(copied)


def ngram_hashes(tokens: Ints, order: int) -> NDArray[np.uint64]:
    """A hash of the n-gram that starts at each place where there is room for one."""
    hashes = np.zeros(max(len(tokens) - order + 1, 0), np.uint64)
    for offset in range(order):
        hashes += tokens[offset : offset + len(hashes)].astype(np.uint64) + np.uint64(1)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes


def sentence_owners(tokens: Ints) -> Ints:
    """For each token, the number of the first sentence that says the same thing.

    All takes of a sentence have one owner. So does a long run of words that two sentences share,
    since takes may differ by a slip of the tongue, or be cut in different places.
    """
    starts = np.flatnonzero(tokens == START)
    numbers: dict[bytes, int] = {}
    sentences = np.split(tokens, starts)[1:]
    firsts = [numbers.setdefault(sentence.tobytes(), len(numbers)) for sentence in sentences]
    owners = np.repeat(np.array(firsts, np.int32), np.diff(starts, append=len(tokens)))
    markers_before = np.append(0, np.cumsum(~_is_word(tokens)))
    runs = np.flatnonzero(markers_before[_COPIED_WORDS:] == markers_before[:-_COPIED_WORDS])
    hashes = ngram_hashes(tokens, _COPIED_WORDS)[runs]
    _, first, kind = np.unique(hashes, return_index=True, return_inverse=True)
    run_owners = owners[runs[first[kind]]]
    for offset in range(_COPIED_WORDS):
        owners[runs + offset] = np.minimum(owners[runs + offset], run_owners)
    ends = np.flatnonzero(tokens == END)
    owners[ends] = owners[ends - 1]
    return owners


def _is_word(tokens: Ints) -> Flags:
    return np.asarray((tokens != START) & (tokens != END))


def _copied_runs(words: Ints, original: Ints) -> Flags:
    """Which words lie in a long run that `original` has too, and that is no stock phrase."""
    is_copied = np.zeros(len(words), bool)
    known, counts = np.unique(ngram_hashes(original, _COPIED_WORDS), return_counts=True)
    hashes = ngram_hashes(words, _COPIED_WORDS)
    # Sieving by the top bits is several times as fast as looking up every hash.
    sieve, shift = np.zeros(1 << 24, bool), np.uint64(40)
    sieve[known >> shift] = True
    starts = np.flatnonzero(sieve[hashes >> shift])
    rows = known.searchsorted(hashes[starts]).clip(max=len(known) - 1)
    is_known = known[rows] == hashes[starts]
    starts, rows = starts[is_known], rows[is_known]
    starts = starts[np.bincount(rows)[rows] <= _MAX_COPIES * counts[rows]]
    for offset in range(_COPIED_WORDS):
        is_copied[starts + offset] = True
    return is_copied
