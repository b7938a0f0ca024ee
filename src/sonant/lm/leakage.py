"""Keeping a user's transcripts from leaking into the n-gram LM that is stored in a model.

Held-out sentences must not reach the LM, or the validation score would flatter the model. Nor must
an n-gram that only one training sentence has, because such n-grams can be chained to recover it.

`LmTranscripts.train_lm` estimates an LM without them. `remove_leaked_ngrams` takes them out of a
finished LM, such as an ARPA file that was made from the transcripts.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.lm import ngram
from sonant.lm.ngram import BOS_ID, EOS_ID, SPECIAL_WORDS, Floats, Ints, NgramModel

Sentences = Iterable[Sequence[str]]
Bools = NDArray[np.bool_]

_MIN_COPY_WORDS = 5  # Two texts that share a run of this many words probably have one source.
_MAX_COPIES = 2  # Per occurrence in the transcripts. A commoner run is a stock phrase.
_MIN_COVERAGE, _MIN_SPARE_SHARE = 0.8, 0.005  # See `LmTranscripts.leaked_words`.
# For each n-gram order: an LM with this share of a text's rare n-grams was trained on that text.
# Even an unrelated LM of billions of words has a smaller share.
_LEAK_COVERAGE = {2: 0.98, 3: 0.9}
_MIN_NGRAMS = 10  # Fewer rare n-grams than this show nothing.
_MIN_DISTINCT_SHARE = 0.7  # In natural language, at least this share of the bigrams are distinct.


class TranscriptLm(NamedTuple):
    """An LM that was estimated from transcripts and other text."""

    model: NgramModel
    repeated_words: int
    """How many words of the other texts were left out, because they repeat the transcripts."""
    text: Ints
    """All that it was estimated from, in the ids of `LmTranscripts.indexer`."""


class LmTranscripts:
    """The training and held-out sentences of a corpus, encoded by one `WordIndexer`."""

    def __init__(self, training: Sentences, held_out: Sentences) -> None:
        self.indexer = ngram.WordIndexer()
        self.sentence_counts = Counter[str]()
        """How often each training sentence occurs, with spaces between its words."""
        self.training = self.indexer.encode(self._count_sentences(training))
        num_known = len(self.indexer.words)
        self._new_sentences = dict.fromkeys(
            text for words in held_out if (text := " ".join(words)) not in self.sentence_counts
        )
        self.held_out = self.indexer.encode(map(str.split, self._new_sentences))
        """Each held-out sentence that the training text lacks, once."""
        self.training_words = set(self.indexer.words[len(SPECIAL_WORDS) : num_known])
        self.new_words = set(self.indexer.words[num_known:])
        """The held-out words that the training text lacks."""

    def _count_sentences(self, sentences: Sentences) -> Iterator[Sequence[str]]:
        for words in filter(None, sentences):
            self.sentence_counts[" ".join(words)] += 1
            yield words

    @cached_property
    def owners(self) -> Ints:
        """The `sentence_owners` of the training text."""
        return sentence_owners(self.training)

    def leaked_words(self, vocabulary: Collection[str], explained: Collection[str]) -> set[str]:
        """Find the held-out words that a vocabulary has only because it was made from them.

        Such a vocabulary has nearly all the new words, and they are a noticeable share of its
        words that neither the training text nor `explained` accounts for. A general dictionary
        misses more of them, and has far more words to spare.
        """
        new = {word for word in self.new_words if word not in explained}
        covered = {word for word in new if word in vocabulary}
        if not covered:
            return set()
        spare = sum(not (word in self.training_words or word in explained) for word in vocabulary)
        # One more miss is assumed, since covering a handful of words may be luck.
        miss_rate = (len(new) - len(covered) + 1) / (len(new) + 1)
        is_noticeable = len(covered) / spare >= max(miss_rate, _MIN_SPARE_SHARE)
        return covered if len(covered) >= _MIN_COVERAGE * len(new) and is_noticeable else set()

    def train_lm(
        self,
        settings: ngram.NgramSettings,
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
        whole_text = np.concatenate([private, public])
        words, tokens = self.indexer.limit_vocabulary(whole_text, settings)
        owners = None
        if not all_ngrams:
            owners = sentence_owners(private)
            owners = np.pad(owners, (0, len(public)), constant_values=ngram.PUBLIC_OWNER)
        model = ngram.train_ngram_from_ids(words, tokens, settings, owners).model
        model = replace(model, transcript_ngrams="all" if all_ngrams else "shared")
        return TranscriptLm(model, repeated + also_repeated, whole_text)

    def _drop_copies(self, sentences: Sentences, known: Ints) -> tuple[Ints, int]:
        """Encode a text without what it repeats of `known` or of the held-out sentences.

        Also returns the number of words left out. The lines need not be divided as utterances are.
        """
        repeated = 0

        def is_new(words: Sequence[str]) -> bool:
            nonlocal repeated
            line = " ".join(words)
            is_copy = line in self.sentence_counts or line in self._new_sentences
            repeated += len(words) if is_copy else 0
            return not is_copy

        tokens = self.indexer.encode(filter(is_new, sentences))
        positions = np.flatnonzero(_is_word(tokens))
        original = np.concatenate([known, self.held_out])
        copied = positions[_find_copied_runs(tokens[positions], original[_is_word(original)])]
        tokens = np.delete(tokens, copied)
        emptied = np.flatnonzero((tokens[:-1] == BOS_ID) & (tokens[1:] == EOS_ID))
        return np.delete(tokens, np.append(emptied, emptied + 1)), repeated + len(copied)


def ngram_hashes(tokens: Ints, order: int) -> NDArray[np.uint64]:
    """Hash the n-gram that starts at each position, giving len(tokens) - order + 1 hashes."""
    hashes = np.zeros(max(len(tokens) - order + 1, 0), np.uint64)
    for offset in range(order):
        hashes += tokens[offset : offset + len(hashes)].astype(np.uint64) + np.uint64(1)
        hashes *= np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio mixes the bits.
        hashes ^= hashes >> np.uint64(29)
    return hashes


def sentence_owners(tokens: Ints, run_length: int = _MIN_COPY_WORDS) -> Ints:
    """Give each token its *owner*: the number of the first sentence that says the same thing.

    All takes of a sentence have one owner. So does a run of `run_length` tokens that two sentences
    share, since takes may differ by a slip of the tongue, or be cut in different places.
    """
    starts = np.flatnonzero(tokens == BOS_ID)
    numbers: dict[bytes, int] = {}
    sentences = np.split(tokens, starts)[1:]
    firsts = [numbers.setdefault(sentence.tobytes(), len(numbers)) for sentence in sentences]
    owners = np.repeat(np.array(firsts, np.int32), np.diff(starts, append=len(tokens)))
    markers_before = np.append(0, np.cumsum(~_is_word(tokens)))
    runs = np.flatnonzero(markers_before[run_length:] == markers_before[:-run_length])
    hashes = ngram_hashes(tokens, run_length)[runs]
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    run_owners = owners[runs[first[inverse]]]
    for offset in range(run_length):
        owners[runs + offset] = np.minimum(owners[runs + offset], run_owners)
    ends = np.flatnonzero(tokens == EOS_ID)
    owners[ends] = owners[ends - 1]
    return owners


def _is_word(tokens: Ints) -> Bools:
    return np.asarray((tokens != BOS_ID) & (tokens != EOS_ID))


def _find_copied_runs(words: Ints, original: Ints) -> Bools:
    """Mark the words in a long run that `original` has too, unless the run is a stock phrase."""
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


class ScreenedLm(NamedTuple):
    """An LM after `remove_leaked_ngrams`, and which of the transcripts were removed from it."""

    model: NgramModel
    had_held_out: bool
    had_training: bool


class _NgramLookup(NamedTuple):
    """The n-grams of one order that only the held-out text, or one training sentence, has."""

    order: int
    nodes: Ints  # Each n-gram's node in the LM, or -1 if the LM lacks it.


def remove_leaked_ngrams(
    lm: NgramModel, lm_ids: Mapping[str, int], transcripts: LmTranscripts, all_ngrams: bool = False
) -> ScreenedLm:
    """Remove the n-grams that an LM has only because it was made from the transcripts.

    Those are the n-grams of held-out sentences and, unless `all_ngrams` is set, those of single
    training sentences. An LM that shows no sign of either is returned unchanged.

    `lm_ids` has the LM's id for each word as the transcripts write it.
    """
    to_lm = np.array([lm_ids.get(word, -1) for word in transcripts.indexer.words])
    to_lm[[BOS_ID, EOS_ID]] = BOS_ID, EOS_ID
    held_out, training = [], []
    for order in range(2, len(lm.order_nodes) + 1):
        hashes, starts = _sentence_ngrams(transcripts.training, order)
        _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        owners = transcripts.owners[starts + order - 1]
        is_shared = np.bincount(inverse, owners != owners[first][inverse]) > 0
        unique = starts[first[~is_shared]]
        nodes = _find_nodes(lm, to_lm[transcripts.training], unique, order)
        training.append(_NgramLookup(order, nodes))
        held_out_hashes, starts = _sentence_ngrams(transcripts.held_out, order)
        new = starts[~np.isin(held_out_hashes, hashes)]
        nodes = _find_nodes(lm, to_lm[transcripts.held_out], new, order)
        held_out.append(_NgramLookup(order, nodes))

    had_held_out, had_training = _is_covered(held_out), _is_covered(training)
    if not transcripts.training_words:
        # An honest LM may well have every n-gram of sentences that follow a few patterns.
        bigrams = _sentence_ngrams(transcripts.held_out, 2)[0]
        had_held_out &= len(np.unique(bigrams)) >= _MIN_DISTINCT_SHARE * len(bigrams)
    if had_training:
        texts = transcripts.training, transcripts.held_out
        num_bigrams = sum(len(np.unique(_sentence_ngrams(text, 2)[0])) for text in texts)
        has_other_text = len(lm.order_nodes[1]) > num_bigrams
        left: ngram.TranscriptNgrams = "screened" if has_other_text else "shared"
        lm = replace(lm, transcript_ngrams="all" if all_ngrams else left)
    loses_training = had_training and not all_ngrams

    is_kept = np.ones(len(lm.tables.word), bool)
    for _, nodes in (held_out if had_held_out else []) + (training if loses_training else []):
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
    """Return, for each sentence, whether the LM has every one of its bigrams."""
    ids = [[BOS_ID, *(lm_ids.get(word, -1) for word in words), EOS_ID] for words in sentences]
    tokens = np.concatenate(ids)
    owners = np.repeat(np.arange(len(ids)), [len(sentence) for sentence in ids])
    starts = np.flatnonzero(tokens != EOS_ID)
    is_missing = _find_nodes(lm, tokens, starts, 2) < 0
    return np.asarray(np.bincount(owners[starts], is_missing, len(ids)) == 0)


def _sentence_ngrams(tokens: Ints, order: int) -> tuple[NDArray[np.uint64], Ints]:
    """Return the hash and the start of each n-gram that lies within a sentence."""
    sentence = np.cumsum(tokens == BOS_ID)
    starts = np.flatnonzero(sentence[order - 1 :] == sentence[: 1 - order])
    return ngram_hashes(tokens, order)[starts], starts


def _is_covered(lookups: list[_NgramLookup]) -> bool:
    """Return whether the LM has so many of these rare n-grams that it was made from them."""
    return any(
        len(nodes) >= _MIN_NGRAMS and (nodes >= 0).mean() >= _LEAK_COVERAGE[order]
        for order, nodes in lookups
        if order in _LEAK_COVERAGE
    )


def _find_nodes(lm: NgramModel, words: Ints, starts: Ints, order: int) -> Ints:
    """Return the node of the n-gram at each of `starts`, or -1, by vectorised binary search."""
    nodes = np.zeros(len(starts), np.int64)
    for offset in range(order):
        target = words[starts + offset]
        low, stop = (lm.tables.children[nodes + side].astype(np.int64) for side in (0, 1))
        high = stop = np.where(nodes >= 0, stop, low)
        while (is_open := low < high).any():
            middle = (low + high) // 2
            is_below = lm.tables.word.take(middle, mode="clip") < target
            low = np.where(is_open & is_below, middle + 1, low)
            high = np.where(is_open & ~is_below, middle, high)
        nodes = np.where((low < stop) & (lm.tables.word.take(low, mode="clip") == target), low, -1)
    return nodes


def _prune(lm: NgramModel, is_kept: Bools) -> NgramModel:
    """Return the LM with only the nodes that `is_kept` marks, and the shorter n-grams in those.

    A kept n-gram must have come from other text, so its parts are safe too. The vocabulary is
    sorted, because its order might be that of the transcripts.
    """
    from sonant.lm.arpa import build_levels  # It imports numba, which takes a while.

    tables, parents = lm.tables, lm.parents
    rows = [np.arange(len(lm.words), dtype=np.int32)[:, None]]  # Each n-gram's words, by order.
    for lower, nodes in zip(lm.order_nodes, lm.order_nodes[1:], strict=False):
        rows.append(np.column_stack([rows[-1][parents[nodes] - lower.start], tables.word[nodes]]))
    for order in range(len(rows), 1, -1):
        nodes = lm.order_nodes[order - 1]
        kept = rows[order - 1][is_kept[nodes]]
        for skipped in (0, 1):
            starts = np.arange(skipped, kept.size, order)
            parts = _find_nodes(lm, kept.ravel(), starts, order - 1)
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
    """Recompute each context's back-off weight to take in the probability of its pruned n-grams.

    The old weights would reveal which contexts lost any.
    """
    tables, count = lm.tables, len(lm.tables.backoff)
    nodes = np.flatnonzero(is_kept & (lm.parents > 0))
    contexts = lm.parents[nodes]
    shorter_log10 = lm.step(tables.shorter[contexts], tables.word[nodes])[0]
    left, left_below = (
        (1 - np.bincount(contexts, 10 ** log10.astype(float), count)).clip(min=1e-9)
        for log10 in (tables.log10[nodes], shorter_log10)
    )
    return np.asarray(np.log10(left / left_below))
