"""Taking the transcripts out of a finished LM, such as an ARPA file that was made from them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.lm.ngram import END, MARKERS, START, Floats, Ints, NgramModel, TranscriptNgrams
from sonant.lm.transcripts import Flags, Transcripts, ngram_hashes

# An LM that has this share of a text's rare n-grams was made from it. Even one of billions of
# words has fewer. By order:
_TELLING_COVERAGE = {2: 0.98, 3: 0.9}
_MIN_EVIDENCE = 10  # N-grams.
_VARIED_SHARE = 0.7  # Of a text's bigrams, the share that is distinct in natural language.


class Screened(NamedTuple):
    model: NgramModel
    had_held_out: bool
    had_training: bool


class _Lookup(NamedTuple):
    """The n-grams of one order that only one side of the transcripts explains."""

    order: int
    nodes: Ints  # Of the LM, or -1 where it lacks the n-gram.


def screen(
    lm: NgramModel, lm_ids: Mapping[str, int], transcripts: Transcripts, all_ngrams: bool = False
) -> Screened:
    """Remove what the LM has only from held-out sentences, and unless `all_ngrams` is set, from
    single training sentences. An LM that shows no sign of either is returned as it is.

    `lm_ids` has the LM's id for each word as the transcripts write it.
    """
    to_lm = np.array([lm_ids.get(word, -1) for word in transcripts.ids.words])
    to_lm[[START, END]] = START, END
    held_out, training = [], []
    for order in range(2, len(lm.orders) + 1):
        hashes, starts = _ngrams(transcripts.training, order)
        _, first, kind = np.unique(hashes, return_index=True, return_inverse=True)
        owners = transcripts.owners[starts + order - 1]
        is_shared = np.bincount(kind, owners != owners[first][kind]) > 0
        unique = starts[first[~is_shared]]
        training.append(_Lookup(order, _find(lm, to_lm[transcripts.training], unique, order)))
        held_hashes, starts = _ngrams(transcripts.held_out, order)
        new = starts[~np.isin(held_hashes, hashes)]
        held_out.append(_Lookup(order, _find(lm, to_lm[transcripts.held_out], new, order)))

    had_held_out, had_training = _is_covered(held_out), _is_covered(training)
    if not transcripts.training_words:
        # An honest LM may well have every n-gram of sentences that follow a few patterns.
        bigrams = _ngrams(transcripts.held_out, 2)[0]
        had_held_out &= len(np.unique(bigrams)) >= _VARIED_SHARE * len(bigrams)
    if had_training:
        known = sum(
            len(np.unique(_ngrams(side, 2)[0]))
            for side in (transcripts.training, transcripts.held_out)
        )
        has_other_text = len(lm.tables.word[lm.orders[1]]) > known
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
        in_ngrams = lm.tables.word[lm.orders[0].stop :]
        words = set(np.setdiff1d([lm_ids[word] for word in leaked], in_ngrams).tolist())
    is_kept[[word + 1 for word in words]] = False
    if is_kept.all():
        return Screened(lm, False, False)
    return Screened(_pruned(lm, is_kept), had_held_out or bool(words), loses_training)


def has_sentences(
    lm: NgramModel, lm_ids: Mapping[str, int], sentences: Sequence[Sequence[str]]
) -> Flags:
    """For each sentence, whether the LM has every one of its bigrams."""
    ids = [[START, *(lm_ids.get(word, -1) for word in words), END] for words in sentences]
    tokens = np.concatenate(ids)
    owners = np.repeat(np.arange(len(ids)), [len(sentence) for sentence in ids])
    starts = np.flatnonzero(tokens != END)
    is_missing = _find(lm, tokens, starts, 2) < 0
    return np.asarray(np.bincount(owners[starts], is_missing, len(ids)) == 0)


def _ngrams(tokens: Ints, order: int) -> tuple[NDArray[np.uint64], Ints]:
    """The hash and the start of each n-gram that lies within a sentence."""
    sentence = np.cumsum(tokens == START)
    starts = np.flatnonzero(sentence[order - 1 :] == sentence[: 1 - order])
    return ngram_hashes(tokens, order)[starts], starts


def _is_covered(lookups: list[_Lookup]) -> bool:
    return any(
        len(nodes) >= _MIN_EVIDENCE and (nodes >= 0).mean() >= _TELLING_COVERAGE[order]
        for order, nodes in lookups
        if order in _TELLING_COVERAGE
    )


def _find(lm: NgramModel, words: Ints, starts: Ints, order: int) -> Ints:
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


def _pruned(lm: NgramModel, is_kept: Flags) -> NgramModel:
    """The LM with only these nodes, and any that are part of a longer n-gram among them, which
    must have come from other text. The words are sorted, as their order may be the text's."""
    from sonant.lm.arpa import sorted_levels  # It imports numba, which takes a while.

    tables, parents = lm.tables, lm.parents
    rows = [np.arange(len(lm.words), dtype=np.int32)[:, None]]  # Each n-gram's words, by order.
    for lower, nodes in zip(lm.orders, lm.orders[1:], strict=False):
        rows.append(np.column_stack([rows[-1][parents[nodes] - lower.start], tables.word[nodes]]))
    for order in range(len(rows), 1, -1):
        nodes = lm.orders[order - 1]
        ngrams = rows[order - 1][is_kept[nodes]]
        for skipped in (0, 1):
            starts = np.arange(skipped, ngrams.size, order)
            parts = _find(lm, ngrams.ravel(), starts, order - 1)
            is_kept[parts[parts >= 0]] = True
    is_kept[: len(MARKERS) + 1] = True

    backoff = np.pad(_backoffs(lm, is_kept), (0, len(is_kept) - len(tables.backoff)))
    old_ids = np.flatnonzero(is_kept[lm.orders[0]]).tolist()
    old_ids[len(MARKERS) :] = sorted(old_ids[len(MARKERS) :], key=lm.words.__getitem__)
    new_ids = np.zeros(len(lm.words), np.int32)
    new_ids[old_ids] = np.arange(len(old_ids))
    values = np.column_stack([tables.log10, backoff])
    orders = [
        (new_ids[ngrams[is_kept[nodes]]], values[nodes][is_kept[nodes]])
        for nodes, ngrams in zip(lm.orders, rows, strict=True)
        if is_kept[nodes].any()
    ]
    words = [lm.words[index] for index in old_ids]
    pruned = NgramModel.from_levels(words, sorted_levels(orders, len(words)))
    return replace(pruned, transcript_ngrams=lm.transcript_ngrams)


def _backoffs(lm: NgramModel, is_kept: Flags) -> Floats:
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
