"""Back-off n-gram language models, and their estimation with Kneser-Ney smoothing.

`NgramModel` is a trie in flat arrays, which can be memory-mapped and read by compiled code.
`train_ngram` estimates one by interpolated, modified Kneser-Ney (Chen and Goodman, 1998).
`train_spelling_model` and `oov_log10` model the spelling and frequency of out-of-vocabulary words.
"""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from sonant.utils.errors import SonantError
from sonant.utils.settings import Settings

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]

SPECIAL_WORDS = ("<unk>", "<s>", "</s>")
"""The first three words of every model."""
UNK_ID, BOS_ID, EOS_ID = range(3)
LOG10_ZERO = -99.0
"""What ARPA files write for a probability of zero."""
MAX_ORDER = 32
TranscriptNgrams = Literal["shared", "screened", "all", "unknown"]
"""Which n-grams of the user's transcripts an LM holds: `all` of them, or only those `shared` by
different sentences. A `screened` LM has lost those of the transcripts that were at hand, but was
made from other text too. It is `unknown` for an LM made elsewhere, or by an early release."""
MAX_TEXT_WORDS = 300_000_000
"""The most words of training text. All is held in memory, at about 100 bytes a word for order 3."""
PUBLIC_OWNER = -1
"""The owner of tokens whose n-grams need not be kept private. See `train_ngram_from_ids`."""
_DEFAULT_DISCOUNTS = (0.5, 1.0, 1.5)  # For n-grams seen once, twice and more often.
_CHARACTERS_PREFIX = "characters/"  # Begins the names of the character LM's arrays.
_SPELLING_ORDER = 6
_MAX_SPELLING_WORDS = 30_000  # More would slow the loading of a model, and teach little.
_RARE_MARGIN_LOG10 = 0.1  # A word this close to the rarest was probably seen as often.


class NgramTables(NamedTuple):
    """The trie of an n-gram model, with a node for each n-gram.

    Node 0 is the empty context. The n-grams follow, sorted by order, context and word, so the
    unigram of word w is node w + 1. Nodes below the highest order are *contexts*, which are the
    model's states.
    """

    word: NDArray[np.int32]  # (nodes,) the id of the last word
    log10: NDArray[np.float32]  # (nodes,) its probability in its context
    backoff: NDArray[np.float32]  # (contexts,) the log10 back-off weight
    shorter: NDArray[np.int32]  # (contexts,) the node of the longest proper suffix
    children: NDArray[np.int32]  # (contexts + 1,) the first node that extends the context


class NgramLevel(NamedTuple):
    """The sorted n-grams of one order. Each `context` is a row of the level below."""

    context: Ints
    word: Ints
    log10: Floats
    backoff: Floats


@dataclass(frozen=True)
class Perplexity:
    """A language model's perplexity on a text, with the counts that it rests on."""

    perplexity: float
    """It is over known words and sentence ends. Leaving out OOV words makes LMs comparable."""
    unknown_rate: float
    """The percentage of the words that are out of vocabulary (OOV)."""
    sentences: int
    words: int
    unknown: int

    @classmethod
    def from_totals(cls, log10: float, sentences: int, words: int, unknown: int) -> Self:
        """Compute it from the total log10 probability of the known words and sentence ends."""
        perplexity = 10 ** min(-log10 / max(words - unknown + sentences, 1), 300)
        return cls(perplexity, 100 * unknown / max(words, 1), sentences, words, unknown)


@dataclass(frozen=True, eq=False)
class NgramModel:
    """A back-off n-gram language model. A word's id is its index in `words`."""

    words: Sequence[str]
    tables: NgramTables
    transcript_ngrams: TranscriptNgrams = "unknown"
    characters: "NgramModel | None" = None
    """The character LM that a search combines with this one. See `sonant.lm.characters`."""

    @classmethod
    def from_levels(cls, words: Sequence[str], levels: Sequence[NgramLevel]) -> Self:
        """Build the trie from each order's n-grams. A NaN probability is found by backing off."""
        from sonant.kernels.ngram import link_backoffs  # Importing numba takes a while.

        def joined(first: Sequence[int], parts: Iterable[NDArray[Any]], dtype: type) -> Any:
            return np.concatenate([first, *parts], dtype=dtype, casting="unsafe")

        pairs = itertools.pairwise(levels)
        num_children = [np.bincount(high.context, minlength=len(low.word)) for low, high in pairs]
        backoff = joined([0], (level.backoff for level in levels[:-1]), np.float32)
        tables = NgramTables(
            joined([0], (level.word for level in levels), np.int32),
            joined([0], (level.log10 for level in levels), np.float32),
            backoff,
            np.zeros(len(backoff), np.int32),
            joined([1, len(words)], num_children, np.int32).cumsum(dtype=np.int32),
        )
        link_backoffs(tables)
        return cls(words, tables)

    @classmethod
    def empty(cls) -> Self:
        """Return a model that knows no word, and gives every sentence a log probability of 0."""
        zeros = np.zeros(len(SPECIAL_WORDS))
        unigrams = NgramLevel(zeros.astype(int), np.arange(len(zeros)), zeros, zeros)
        return cls.from_levels(SPECIAL_WORDS, [unigrams])

    @cached_property
    def word_ids(self) -> dict[str, int]:
        """The id of each word."""
        return dict(zip(self.words, itertools.count()))

    @property
    def unigrams(self) -> NDArray[np.float32]:
        """The log10 unigram probability of each word, by id."""
        return self.tables.log10[1 : len(self.words) + 1]

    @property
    def start_state(self) -> int:
        """The state in which a sentence begins."""
        return BOS_ID + 1 if len(self.tables.backoff) > 1 else 0

    @cached_property
    def order_nodes(self) -> list[range]:
        """The range of nodes of each order, starting with the unigrams."""
        bounds = [1, len(self.words) + 1]
        while bounds[-2] < bounds[-1] < len(self.tables.children):
            bounds.append(int(self.tables.children[bounds[-1]]))
        return [range(*pair) for pair in itertools.pairwise(bounds)]

    @cached_property
    def parents(self) -> Ints:
        """The node of each node's context, or -1 for node 0."""
        contexts = np.arange(-1, len(self.tables.backoff), dtype=np.int32)
        return np.repeat(contexts, np.diff(self.tables.children, prepend=0))

    def __str__(self) -> str:
        num_words, num_ngrams = len(self.words) - len(SPECIAL_WORDS), len(self.tables.word) - 1
        text = f"{len(self.order_nodes)}-gram, {num_words:,} words, {num_ngrams:,} n-grams"
        if self.characters:
            text += f", and a character {len(self.characters.order_nodes)}-gram"
        return text

    def score(self, sentence: Sequence[str]) -> NDArray[np.float64]:
        """Return the log10 probability of each word of a sentence, and then of its end."""
        ids = np.array([*(self.word_ids.get(word, UNK_ID) for word in sentence), EOS_ID])
        return self.step(np.array([self.start_state] + [-1] * len(sentence)), ids)[0]

    def step(self, states: Ints, words: Ints) -> tuple[NDArray[np.float64], Ints]:
        """Return the log10 probability of each word id in its state, and the state after it.

        The arguments are broadcast together. A state of -1 continues from the element before.
        """
        from sonant.kernels.ngram import lm_step_batch

        states, words = np.broadcast_arrays(states, words)
        states, words = np.array(states, np.int64, order="C"), np.array(words, np.int64, order="C")
        scores = np.empty(words.shape)
        lm_step_batch(self.tables, states.reshape(-1), words.reshape(-1), scores.reshape(-1))
        return scores, states

    def perplexity(self, sentences: Iterable[Sequence[str]]) -> Perplexity:
        """Compute the perplexity of sentences, each of which is a list of words."""
        total, num_sentences, num_words, num_unknown = 0.0, 0, 0, 0
        for sentence in sentences:
            is_known = [*(self.word_ids.get(word, UNK_ID) != UNK_ID for word in sentence), True]
            total += float(self.score(sentence)[is_known].sum())
            num_sentences += 1
            num_words += len(sentence)
            num_unknown += is_known.count(False)
        return Perplexity.from_totals(total, num_sentences, num_words, num_unknown)

    def with_words(self, new: Sequence[str]) -> Self:
        """Return a model with new words, as unigrams of median probability that start no n-gram."""
        word, log10, backoff, shorter, children = self.tables
        node, count = len(self.words) + 1, len(new)  # They go in after the last unigram.
        typical = np.median(self.unigrams[len(SPECIAL_WORDS) :])
        word = np.insert(word, node, np.arange(node - 1, node - 1 + count))
        log10 = np.insert(log10, node, [typical] * count)
        log10[1 : node + count] -= np.log10(1 + count * 10**typical)
        children = np.where(children >= node, children + count, children)
        if len(backoff) > 1:
            backoff = np.insert(backoff, node, np.zeros(count))
            shorter = np.where(shorter >= node, shorter + count, shorter)
            shorter = np.insert(shorter, node, [0] * count)
            children = np.insert(children, node, [children[node]] * count)
        tables = NgramTables(word, log10, backoff, shorter, children)
        return replace(self, words=[*self.words, *new], tables=tables)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the model as named arrays, to store in a model file or the cache."""
        words = np.frombuffer(bytearray("\n".join(self.words).encode()), np.uint8)
        kind = np.frombuffer(bytearray(self.transcript_ngrams.encode()), np.uint8)
        arrays = {"words": words, "transcript_ngrams": kind, **self.tables._asdict()}
        characters = self.characters.to_arrays() if self.characters else {}
        return arrays | {_CHARACTERS_PREFIX + name: array for name, array in characters.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Load the output of `to_arrays`.

        Raises `ValueError` for arrays that could make compiled code read out of bounds.
        """
        words = arrays["words"].tobytes().decode().split("\n")
        tables = NgramTables(*(arrays[name] for name in NgramTables._fields))
        kind: Any = bytes(arrays.get("transcript_ngrams", b"unknown")).decode()
        word, log10, backoff, shorter, children = tables
        dtypes = [table.dtype if table.ndim == 1 else None for table in tables]
        is_valid = (
            dtypes == [np.int32, np.float32, np.float32, np.int32, np.int32]
            and kind in get_args(TranscriptNgrams)
            and tuple(words[:3]) == SPECIAL_WORDS
            and len(word) == len(log10) == children[-1]
            and len(backoff) == len(shorter) == len(children) - 1 <= len(word)
            and (len(backoff) == 1 or len(backoff) > len(words))
            and children[:2].tolist() == [1, len(words) + 1]
            and (np.diff(children) >= 0).all()
            and ((shorter >= 0) & (shorter < np.arange(len(shorter)).clip(min=1))).all()
        )
        if not is_valid:
            raise ValueError("its language model is damaged")
        characters = {
            name.removeprefix(_CHARACTERS_PREFIX): array
            for name, array in arrays.items()
            if name.startswith(_CHARACTERS_PREFIX)
        }
        return cls(words, tables, kind, cls.from_arrays(characters) if characters else None)


class NgramSettings(Settings):
    """How an n-gram language model is estimated."""

    order: int = Field(default=3, ge=1, le=MAX_ORDER)
    """The order of the model, which is the number of words in its longest n-grams."""
    prune: tuple[NonNegativeInt, ...] = ()
    """A count for each order, starting with unigrams. N-grams that occur at most this often are
    pruned. The last count also applies to higher orders."""
    vocabulary: PositiveInt | None = None
    """The vocabulary size. Only the commonest words are kept, and the others count as `<unk>`."""

    @model_validator(mode="after")
    def _check_pruning(self) -> Self:
        if len(self.prune) > self.order or list(self.prune) != sorted(self.prune):
            raise ValueError(
                "prune has a count for each order, none smaller than the one before. "
                "For example, 0 0 1 drops the trigrams that were seen once."
            )
        return self

    def prune_threshold(self, order: int) -> int:
        """Return the count at or below which n-grams of this order are pruned."""
        return self.prune[min(order, len(self.prune)) - 1] if self.prune else 0


class NgramEstimate(NamedTuple):
    """A newly estimated model."""

    model: NgramModel
    warnings: list[str]
    """Sentences that say where the text was too small for the settings."""


class _NgramCounts(NamedTuple):
    """The n-grams of one order. `context` and `suffix` are rows of the order below."""

    context: Ints
    word: Ints
    suffix: Ints
    counts: Ints
    is_private: Any = np.False_


class WordIndexer:
    """Gives each word an id when it is first seen."""

    def __init__(self) -> None:
        self._ids: dict[str, int] = defaultdict(itertools.count(len(SPECIAL_WORDS)).__next__)
        self._ids |= dict.fromkeys(SPECIAL_WORDS, UNK_ID)

    @property
    def words(self) -> list[str]:
        """The words seen so far, by id."""
        return list(self._ids)

    def encode(self, sentences: Iterable[Sequence[str]]) -> Ints:
        """Encode sentences as one array of word ids, with `<s>` and `</s>` around each."""
        text, id_of = array("i"), self._ids.__getitem__
        for sentence in filter(None, sentences):
            text.fromlist([BOS_ID, *map(id_of, sentence), EOS_ID])
            if len(text) > MAX_TEXT_WORDS:
                limit = f"the limit of {MAX_TEXT_WORDS:,} words"
                raise SonantError(f"The text is over {limit}. Use a part of it.")
        return np.frombuffer(text, np.int32)

    def limit_vocabulary(self, text: Ints, settings: NgramSettings) -> tuple[list[str], Ints]:
        """Return the sorted vocabulary that `settings` keep, and the text encoded in its ids."""
        if not len(text):
            raise SonantError("The text has no words to learn from. Write a sentence on each line.")
        ids = self._ids
        counts = np.bincount(text, minlength=len(ids)).tolist()
        threshold = settings.prune_threshold(1)
        common = [word for word in list(ids)[len(SPECIAL_WORDS) :] if counts[ids[word]] > threshold]
        common.sort(key=lambda word: (-counts[ids[word]], word))
        kept = sorted(common[: settings.vocabulary])
        if not kept and threshold:
            raise SonantError("Pruning leaves no word. Start it with 0, as in --prune 0 1.")
        old_ids = [BOS_ID, EOS_ID, *(ids[word] for word in kept)]
        renumbered = np.full(len(ids), UNK_ID, np.int32)
        renumbered[old_ids] = range(1, len(old_ids) + 1)
        return [*SPECIAL_WORDS, *kept], renumbered[text]


def train_ngram(sentences: Iterable[Sequence[str]], settings: NgramSettings) -> NgramEstimate:
    """Estimate a Kneser-Ney model from sentences, each of which is a list of words."""
    indexer = WordIndexer()
    words, tokens = indexer.limit_vocabulary(indexer.encode(sentences), settings)
    return train_ngram_from_ids(words, tokens, settings)


def train_ngram_from_ids(
    words: Sequence[str],
    tokens: Ints,
    settings: NgramSettings,
    owners: Ints | None = None,
    public_orders: Ints | None = None,
) -> NgramEstimate:
    """Estimate a Kneser-Ney model from text that `WordIndexer` has encoded.

    `owners` gives each token the number of the sentence that it belongs to. An n-gram of two words
    or more is private, and is pruned, if it always ends in tokens of the same owner, unless that is
    `PUBLIC_OWNER`. `public_orders` gives each token an order, up to which the n-grams that end in
    it are not private.
    """
    orders = _count_ngrams(tokens, len(words), settings.order, owners, public_orders)
    levels: list[NgramLevel] = []
    warnings, unestimated = [], []
    if len(orders) < settings.order:
        warnings.append(f"No sentence is long enough for more than order {len(orders)}.")
    probs: Floats = np.array([1 / (len(words) - 1)])  # Order 0 is uniform over all words but <s>.
    rows: Ints = np.zeros(1, int)  # Where each n-gram of the order below lies after pruning.
    was_kept = np.ones(1, bool)
    for order, ngrams in enumerate(orders, start=1):
        counts = ngrams.counts
        if order < len(orders):  # Use continuation counts, unless the n-gram opens a sentence.
            continuations = np.bincount(orders[order].suffix, minlength=len(counts))
            counts = np.where(continuations > 0, continuations, counts)
        if order == 1:
            counts = np.where(ngrams.word == BOS_ID, 0, counts)
        if (discounts := _kneser_ney_discounts(counts)) is None:
            discounts = _DEFAULT_DISCOUNTS
            unestimated.append(str(order))
        is_kept = ngrams.counts > (settings.prune_threshold(order) if order > 1 else -1)
        is_kept &= ~ngrams.is_private & was_kept[ngrams.context] & was_kept[ngrams.suffix]
        discounted = (counts - np.array([0, *discounts])[counts.clip(max=3)]) * is_kept
        totals = np.bincount(ngrams.context, counts, len(probs)).clip(min=1)
        backoff = 1 - np.bincount(ngrams.context, discounted, len(probs)) / totals
        probs = discounted / totals[ngrams.context] + backoff[ngrams.context] * probs[ngrams.suffix]
        if not is_kept.any():
            warnings.append(f"Pruning left nothing above order {order - 1}.")
            break
        if levels:
            levels[-1] = levels[-1]._replace(backoff=np.log10(backoff[was_kept]))
        context, log10 = rows[ngrams.context[is_kept]], np.log10(probs[is_kept])
        levels.append(NgramLevel(context, ngrams.word[is_kept], log10, np.zeros(0)))
        rows, was_kept = is_kept.cumsum() - 1, is_kept
    levels[0].log10[BOS_ID] = LOG10_ZERO
    if unestimated:
        warnings.append(
            "The text is too small or too regular to estimate the discounts of order "
            f"{', '.join(unestimated)}, so the usual ones are used there (0.5, 1 and 1.5)."
        )
    return NgramEstimate(NgramModel.from_levels(words, levels), warnings)


def _count_ngrams(
    tokens: Ints, size: int, highest: int, owners: Ints | None, public_orders: Ints | None
) -> list[_NgramCounts]:
    """Count the n-grams of each order up to `highest`, in a vocabulary of `size` words."""
    zeros = np.zeros(size, np.int32)
    orders = [_NgramCounts(zeros, np.arange(size), zeros, np.bincount(tokens, minlength=size))]
    ending_at = tokens  # The row of the longest n-gram so far that ends at each token, or -1.
    while len(orders) < highest:
        ends: Ints = np.flatnonzero((ending_at[:-1] >= 0) & (tokens[1:] != BOS_ID))
        ends = ends.astype(np.int32) + 1
        if not len(ends):
            break
        keys: Ints = ending_at[ends - 1].astype(np.int64) * size + tokens[ends]
        keys, ends = _sort_by_key(keys, ends)
        is_first = np.concatenate([[True], keys[1:] != keys[:-1]])
        firsts = np.flatnonzero(is_first)
        context, word = (part.astype(np.int32) for part in np.divmod(keys[firsts], size))
        counts = np.diff(firsts, append=len(keys)).astype(np.int32)
        orders.append(_NgramCounts(context, word, ending_at[ends[firsts]], counts))
        if owners is not None:
            ngram_owners = owners[ends]
            if public_orders is not None:
                ngram_owners[public_orders[ends] >= len(orders)] = PUBLIC_OWNER
            low, high = (op.reduceat(ngram_owners, firsts) for op in (np.minimum, np.maximum))
            orders[-1] = orders[-1]._replace(is_private=(low == high) & (low != PUBLIC_OWNER))
        if len(orders) < highest:
            ending_at = np.full(len(tokens), -1, np.int32)
            ending_at[ends] = is_first.cumsum(dtype=np.int32) - 1
    return orders


def _sort_by_key(keys: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """Sort `keys`, and reorder the ascending positions `ends` along with them."""
    bits = int(ends[-1]).bit_length()
    if int(keys.max()).bit_length() + bits > 63:
        order = keys.argsort()
        return keys[order], ends[order]
    packed = keys << bits | ends  # `sort` is several times as fast as `argsort`.
    packed.sort()
    return packed >> bits, packed & (1 << bits) - 1


def _kneser_ney_discounts(counts: Ints) -> tuple[float, ...] | None:
    """Estimate the discounts for counts of 1, 2 and more, or return `None` if data is lacking."""
    seen = np.bincount(counts.clip(max=5), minlength=5).tolist()
    if not all(seen[1:5]):
        return None
    scale = seen[1] / (seen[1] + 2 * seen[2])
    discounts = tuple(n - (n + 1) * scale * seen[n + 1] / seen[n] for n in (1, 2, 3))
    return discounts if min(discounts) > 0 else None


def train_spelling_model(words: Sequence[Sequence[str]], alphabet: Sequence[str]) -> NgramModel:
    """Estimate a character n-gram model from words in the letters of `alphabet`.

    Each word counts once, because new words resemble the rare ones more than the common ones.
    In the model, the letter at index `i` has the id `i + len(SPECIAL_WORDS)`.
    """
    ids = {letter: index for index, letter in enumerate(alphabet, start=len(SPECIAL_WORDS))}
    tokens = [
        token
        for word in words[:: len(words) // _MAX_SPELLING_WORDS + 1]
        for token in (BOS_ID, *map(ids.__getitem__, word), EOS_ID)
    ]
    settings, vocabulary = NgramSettings(order=_SPELLING_ORDER), [*SPECIAL_WORDS, *alphabet]
    return train_ngram_from_ids(vocabulary, np.array(tokens, np.int32), settings).model


def oov_log10(lm: NgramModel) -> float:
    """Estimate the log10 probability that a word is out of vocabulary (OOV).

    As in Good-Turing estimation, it is the probability of all the rarest words together.
    """
    unigrams = lm.unigrams[len(SPECIAL_WORDS) :].astype(float)
    unigrams = unigrams[unigrams > LOG10_ZERO]
    rarest = unigrams[unigrams <= unigrams.min(initial=0) + _RARE_MARGIN_LOG10]
    return float(np.log10((10**rarest).sum())) if len(rarest) else 0.0
