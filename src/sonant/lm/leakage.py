"""Keeping a user's transcripts out of the LM that is stored in a model.

Held-out sentences must not reach it, or the validation score would flatter the model. Nor must an
n-gram that only one training sentence has, because such n-grams can be chained into that sentence.

Taking the transcripts out of a finished LM, such as an ARPA file that was made from them.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.lm.ngram import (
    BOS_ID,
    EOS_ID,
    PUBLIC_OWNER,
    SPECIAL_WORDS,
    Floats,
    Ints,
    NgramModel,
    NgramSettings,
    TranscriptNgrams,
    WordIndexer,
    train_ngram_from_ids,
)

Sentences = Iterable[Sequence[str]]
Bools = NDArray[np.bool_]

_MIN_COPY_WORDS = 5  # Two texts that share a run of so many words probably have it from one source.
_MAX_COPIES = 2  # Per occurrence in the transcripts. A commoner run is a stock phrase.
_MIN_COVERAGE, _MIN_SPARE_SHARE = 0.8, 0.005


class TranscriptLm(NamedTuple):
    model: NgramModel
    repeated_words: int
    """How many words of the other texts were left out, because they repeat the transcripts."""


class LmTranscripts:
    """The training and held-out sentences of a corpus, as ids between sentence markers."""

    def __init__(self, training: Sentences, held_out: Sentences) -> None:
        self.indexer = WordIndexer()
        self.sentence_counts = Counter[str]()
        """How often each training sentence occurs, with spaces between its words."""
        self.training = self.indexer.encode(self._count_sentences(training))
        self._training_word_count = len(self.indexer.words)
        self._new_sentences = dict.fromkeys(
            text for words in held_out if (text := " ".join(words)) not in self.sentence_counts
        )
        self.held_out = self.indexer.encode(map(str.split, self._new_sentences))
        """Each held-out sentence that the training text lacks, once."""
        self.training_words = set(
            self.indexer.words[len(SPECIAL_WORDS) : self._training_word_count]
        )
        self.new_words = set(self.indexer.words[self._training_word_count :])
        """The held-out words that the training text lacks."""

    def _count_sentences(self, sentences: Sentences) -> Iterator[Sequence[str]]:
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

    def train_lm(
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
        others, repeated = self._drop_copies(other_transcripts, self.training)
        private = np.concatenate([self.training, others])
        public, also_repeated = self._drop_copies(text, private)
        words, tokens = self.indexer.limit_vocabulary(np.concatenate([private, public]), settings)
        owners = None
        if not all_ngrams:
            owners = np.pad(
                sentence_owners(private), (0, len(public)), constant_values=PUBLIC_OWNER
            )
        model = train_ngram_from_ids(words, tokens, settings, owners).model
        model = replace(model, transcript_ngrams="all" if all_ngrams else "shared")
        return TranscriptLm(model, repeated + also_repeated)

    def _drop_copies(self, sentences: Sentences, known: Ints) -> tuple[Ints, int]:
        """Encode a text, less what it repeats of `known` or the held-out sentences, and count the
        words that were left out. The text's lines need not be divided as the utterances are."""
        repeated = 0

        def is_new(words: Sequence[str]) -> bool:
            nonlocal repeated
            line = " ".join(words)
            is_copy = line in self.sentence_counts or line in self._new_sentences
            repeated += len(words) * is_copy
            return not is_copy

        tokens = self.indexer.encode(filter(is_new, sentences))
        places = np.flatnonzero(_is_word(tokens))
        original = np.concatenate([known, self.held_out])
        copied = places[_find_copied_runs(tokens[places], original[_is_word(original)])]
        tokens = np.delete(tokens, copied)
        emptied = np.flatnonzero((tokens[:-1] == BOS_ID) & (tokens[1:] == EOS_ID))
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
    starts = np.flatnonzero(tokens == BOS_ID)
    numbers: dict[bytes, int] = {}
    sentences = np.split(tokens, starts)[1:]
    firsts = [numbers.setdefault(sentence.tobytes(), len(numbers)) for sentence in sentences]
    owners = np.repeat(np.array(firsts, np.int32), np.diff(starts, append=len(tokens)))
    markers_before = np.append(0, np.cumsum(~_is_word(tokens)))
    runs = np.flatnonzero(markers_before[_MIN_COPY_WORDS:] == markers_before[:-_MIN_COPY_WORDS])
    hashes = ngram_hashes(tokens, _MIN_COPY_WORDS)[runs]
    _, first, kind = np.unique(hashes, return_index=True, return_inverse=True)
    run_owners = owners[runs[first[kind]]]
    for offset in range(_MIN_COPY_WORDS):
        owners[runs + offset] = np.minimum(owners[runs + offset], run_owners)
    ends = np.flatnonzero(tokens == EOS_ID)
    owners[ends] = owners[ends - 1]
    return owners


def _is_word(tokens: Ints) -> Bools:
    return np.asarray((tokens != BOS_ID) & (tokens != EOS_ID))


def _find_copied_runs(words: Ints, original: Ints) -> Bools:
    """Which words lie in a long run that `original` has too, and that is no stock phrase."""
    is_copied = np.zeros(len(words), bool)
    known, counts = np.unique(ngram_hashes(original, _MIN_COPY_WORDS), return_counts=True)
    hashes = ngram_hashes(words, _MIN_COPY_WORDS)
    # Sieving by the top bits is several times as fast as looking up every hash.
    sieve, shift = np.zeros(1 << 24, bool), np.uint64(40)
    sieve[known >> shift] = True
    starts = np.flatnonzero(sieve[hashes >> shift])
    rows = known.searchsorted(hashes[starts]).clip(max=len(known) - 1)
    is_known = known[rows] == hashes[starts]
    starts, rows = starts[is_known], rows[is_known]
    starts = starts[np.bincount(rows)[rows] <= _MAX_COPIES * counts[rows]]
    for offset in range(_MIN_COPY_WORDS):
        is_copied[starts + offset] = True
    return is_copied


# An LM that has this share of a text's rare n-grams was made from it. Even one of billions of
# words has fewer. By order:
_LEAK_COVERAGE = {2: 0.98, 3: 0.9}
_MIN_NGRAMS = 10  # N-grams.
_MIN_DISTINCT_SHARE = 0.7  # Of a text's bigrams, the share that is distinct in natural language.


class ScreenedLm(NamedTuple):
    model: NgramModel
    had_held_out: bool
    had_training: bool


class _NgramLookup(NamedTuple):
    """The n-grams of one order that only one side of the transcripts explains."""

    order: int
    nodes: Ints  # Of the LM, or -1 where it lacks the n-gram.


def remove_leaked_ngrams(
    lm: NgramModel, lm_ids: Mapping[str, int], transcripts: LmTranscripts, all_ngrams: bool = False
) -> ScreenedLm:
    """Remove what the LM has only from held-out sentences, and unless `all_ngrams` is set, from
    single training sentences. An LM that shows no sign of either is returned as it is.

    `lm_ids` has the LM's id for each word as the transcripts write it.
    """
    to_lm = np.array([lm_ids.get(word, -1) for word in transcripts.indexer.words])
    to_lm[[BOS_ID, EOS_ID]] = BOS_ID, EOS_ID
    held_out, training = [], []
    for order in range(2, len(lm.order_nodes) + 1):
        hashes, starts = _sentence_ngrams(transcripts.training, order)
        _, first, kind = np.unique(hashes, return_index=True, return_inverse=True)
        owners = transcripts.owners[starts + order - 1]
        is_shared = np.bincount(kind, owners != owners[first][kind]) > 0
        unique = starts[first[~is_shared]]
        training.append(
            _NgramLookup(order, _find_nodes(lm, to_lm[transcripts.training], unique, order))
        )
        held_hashes, starts = _sentence_ngrams(transcripts.held_out, order)
        new = starts[~np.isin(held_hashes, hashes)]
        held_out.append(
            _NgramLookup(order, _find_nodes(lm, to_lm[transcripts.held_out], new, order))
        )

    had_held_out, had_training = _is_covered(held_out), _is_covered(training)
    if not transcripts.training_words:
        # An honest LM may well have every n-gram of sentences that follow a few patterns.
        bigrams = _sentence_ngrams(transcripts.held_out, 2)[0]
        had_held_out &= len(np.unique(bigrams)) >= _MIN_DISTINCT_SHARE * len(bigrams)
    if had_training:
        known = sum(
            len(np.unique(_sentence_ngrams(side, 2)[0]))
            for side in (transcripts.training, transcripts.held_out)
        )
        has_other_text = len(lm.tables.word[lm.order_nodes[1]]) > known
        left: TranscriptNgrams = "screened" if has_other_text else "shared"
        lm = replace(lm, transcript_ngrams="all" if all_ngrams else left)
    loses_training = had_training and not all_ngrams

    is_kept = np.ones(len(lm.tables.word), bool)
    for _, nodes in held_out * had_held_out + training * loses_training:
        is_kept[nodes[nodes >= 0]] = False
    if had_held_out:
        words = {lm_ids[word] for word in transcripts.new_words if word in lm_ids}
    else:  # Pruning may have left the held-out words, but none of their n-grams.
        leaked = transcripts.leaked_words(lm_ids, ()) if transcripts.training_words else set()
        in_ngrams = lm.tables.word[lm.order_nodes[0].stop :]
        words = set(np.setdiff1d([lm_ids[word] for word in leaked], in_ngrams).tolist())
    is_kept[[word + 1 for word in words]] = False
    if is_kept.all():
        return ScreenedLm(lm, False, False)
    return ScreenedLm(_prune(lm, is_kept), had_held_out or bool(words), loses_training)


def covers_sentences(
    lm: NgramModel, lm_ids: Mapping[str, int], sentences: Sequence[Sequence[str]]
) -> Bools:
    """For each sentence, whether the LM has every one of its bigrams."""
    ids = [[BOS_ID, *(lm_ids.get(word, -1) for word in words), EOS_ID] for words in sentences]
    tokens = np.concatenate(ids)
    owners = np.repeat(np.arange(len(ids)), [len(sentence) for sentence in ids])
    starts = np.flatnonzero(tokens != EOS_ID)
    is_missing = _find_nodes(lm, tokens, starts, 2) < 0
    return np.asarray(np.bincount(owners[starts], is_missing, len(ids)) == 0)


def _sentence_ngrams(tokens: Ints, order: int) -> tuple[NDArray[np.uint64], Ints]:
    """The hash and the start of each n-gram that lies within a sentence."""
    sentence = np.cumsum(tokens == BOS_ID)
    starts = np.flatnonzero(sentence[order - 1 :] == sentence[: 1 - order])
    return ngram_hashes(tokens, order)[starts], starts


def _is_covered(lookups: list[_NgramLookup]) -> bool:
    return any(
        len(nodes) >= _MIN_NGRAMS and (nodes >= 0).mean() >= _LEAK_COVERAGE[order]
        for order, nodes in lookups
        if order in _LEAK_COVERAGE
    )


def _find_nodes(lm: NgramModel, words: Ints, starts: Ints, order: int) -> Ints:
    """The node of the n-gram at each of `starts`, or -1, by a binary search for all at once."""
    nodes = np.zeros(len(starts), np.int64)
    for offset in range(order):
        wanted = words[starts + offset]
        low, stop = (lm.tables.children[nodes + side].astype(np.int64) for side in (0, 1))
        high = stop = np.where(nodes >= 0, stop, low)
        while (is_open := low < high).any():
            middle = (low + high) // 2
            is_below = lm.tables.word.take(middle, mode="clip") < wanted
            low = np.where(is_open & is_below, middle + 1, low)
            high = np.where(is_open & ~is_below, middle, high)
        nodes = np.where((low < stop) & (lm.tables.word.take(low, mode="clip") == wanted), low, -1)
    return nodes


def _prune(lm: NgramModel, is_kept: Bools) -> NgramModel:
    """The LM with only these nodes, and any that are part of a longer n-gram among them, which
    must have come from other text. The words are sorted, as their order may be the text's."""
    from sonant.lm.arpa import build_levels  # It imports numba, which takes a while.

    tables, parents = lm.tables, lm.parents
    rows = [np.arange(len(lm.words), dtype=np.int32)[:, None]]  # Each n-gram's words, by order.
    for lower, nodes in zip(lm.order_nodes, lm.order_nodes[1:], strict=False):
        rows.append(np.column_stack([rows[-1][parents[nodes] - lower.start], tables.word[nodes]]))
    for order in range(len(rows), 1, -1):
        nodes = lm.order_nodes[order - 1]
        ngrams = rows[order - 1][is_kept[nodes]]
        for skipped in (0, 1):
            starts = np.arange(skipped, ngrams.size, order)
            parts = _find_nodes(lm, ngrams.ravel(), starts, order - 1)
            is_kept[parts[parts >= 0]] = True
    is_kept[: len(SPECIAL_WORDS) + 1] = True

    backoff = np.pad(_recompute_backoffs(lm, is_kept), (0, len(is_kept) - len(tables.backoff)))
    old_ids = np.flatnonzero(is_kept[lm.order_nodes[0]]).tolist()
    old_ids[len(SPECIAL_WORDS) :] = sorted(old_ids[len(SPECIAL_WORDS) :], key=lm.words.__getitem__)
    new_ids = np.zeros(len(lm.words), np.int32)
    new_ids[old_ids] = np.arange(len(old_ids))
    values = np.column_stack([tables.log10, backoff])
    orders = [
        (new_ids[ngrams[is_kept[nodes]]], values[nodes][is_kept[nodes]])
        for nodes, ngrams in zip(lm.order_nodes, rows, strict=True)
        if is_kept[nodes].any()
    ]
    words = [lm.words[index] for index in old_ids]
    pruned = NgramModel.from_levels(words, build_levels(orders, len(words)))
    return replace(pruned, transcript_ngrams=lm.transcript_ngrams)


def _recompute_backoffs(lm: NgramModel, is_kept: Bools) -> Floats:
    """Each context's back-off weight, once it has the probability of the n-grams that it lost.
    The old weights would betray which contexts lost any."""
    tables, count = lm.tables, len(lm.tables.backoff)
    nodes = np.flatnonzero(is_kept & (lm.parents > 0))
    contexts = lm.parents[nodes]
    shorter_log10 = lm.step(tables.shorter[contexts], tables.word[nodes])[0]
    left, left_below = (
        (1 - np.bincount(contexts, 10 ** log10.astype(float), count)).clip(min=1e-9)
        for log10 in (tables.log10[nodes], shorter_log10)
    )
    return np.asarray(np.log10(left / left_below))
