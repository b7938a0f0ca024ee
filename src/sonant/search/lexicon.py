"""The vocabulary that a beam search may output, as a prefix trie with LM look-ahead.

`SearchLexicon` checks the tokenizer, lexicon, n-gram LM and hotwords against each other, and
builds the `Trie`. The trie's edges are letters or phones. A token walks it letter by letter, so
subword tokens reach a word however they divide it.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.lm.characters import needs_char_lm, train_char_lm
from sonant.lm.ngram import (
    LOG10_ZERO,
    SPECIAL_WORDS,
    UNK_ID,
    Ints,
    NgramModel,
    NgramTables,
    oov_log10,
    train_spelling_model,
)
from sonant.search.scorers import FloatArray, IntArray, NeuralLm
from sonant.text.characters import UNSPACED_CHARACTER, split_words
from sonant.text.lexicon import Lexicon
from sonant.text.normalizer import TextPolicy
from sonant.text.phones import PhoneTokenizer
from sonant.text.tokenizer import Tokenizer
from sonant.utils.console import format_first_few, log, warn_of_items
from sonant.utils.errors import SonantError

MAX_HOTWORDS, MAX_HOTWORD_CHARS = 10_000, 200
_LETTER_LOG10 = -0.5  # The score of each letter of an OOV word, if there is no spelling model.
_MIN_TOKEN_PRIOR = 0.05  # The floor of a token's prior, as a share of the uniform prior.
_INTERNAL_LM_ORDER = 3
_INTERNAL_LM_SMOOTHING = 2e-4  # A context as probable as this relies half on the order below.
_HOTWORD_LOG10 = -4.0  # A hotword counts as at least this probable under the LM.
# The character LM may find a listed word at most this much less probable than the word LM does.
_MAX_CHAR_DEFICIT_LOG10 = 4.0
_is_unspaced = UNSPACED_CHARACTER.match


class TrieEntry(NamedTuple):
    """One spelling or pronunciation of a word or hotword phrase."""

    word: str
    letters: Sequence[str]
    lm_word: int
    """Its id in the n-gram LM, or that of its last word."""
    needs_space: bool
    """Whether it ends only at a word separator, and not as soon as its last letter is emitted."""
    is_open_only: bool = False
    """Whether only an open vocabulary has it."""
    hotword_ids: tuple[int, ...] = ()
    """For a hotword, the LM's id of each of its words."""
    parts: tuple[tuple[str, int], ...] = ()
    """For a hotword in phones, each of its words and that word's number of phones."""


class TrieWeights(NamedTuple):
    """The fields of `BeamSettings` that go into the trie's scores."""

    lm_weight: float
    char_share: float
    internal_lm_weight: float
    word_score: float
    unknown_score: float
    letter_score: float
    silence_score: float
    boost: float
    vocabulary: str
    spelling: str
    smearing: str


class WeightedTrie(NamedTuple):
    """The trie and its scores, as the arrays that the compiled search reads.

    Node 0 is the root. The last nodes stand for out-of-vocabulary (OOV) words that have left the
    trie, and there is one of them for each state of the spelling model.
    """

    # For each node:
    letter: NDArray[np.int32]  # The letter that leads to it.
    children: NDArray[np.int32]  # The index of its first child.
    entries: NDArray[np.int32]  # The index of the first entry that ends at it.
    is_dead_end: NDArray[np.bool_]  # Whether nothing can follow it.
    smear: NDArray[np.float32]  # The LM look-ahead, which is paid in advance on reaching it.
    oov_score: NDArray[np.float32]  # The score of its letters as the start of an OOV word.
    # For each entry:
    word: NDArray[np.int32]  # A number that all the spellings of a word share.
    lm_word: NDArray[np.int32]
    needs_space: NDArray[np.bool_]
    bonus: NDArray[np.float32]  # All of its score but the LM's.
    # For each token:
    has_space: NDArray[np.bool_]  # Whether it begins with a word separator.
    starts: NDArray[np.int32]  # The index of its first letter in `letters`.
    token_scores: NDArray[np.float32]  # What is added for each frame of it.
    letters: NDArray[np.int32]

    letter_scores: NDArray[np.float32]  # The score of each letter within an OOV word.
    letter_bonus: float  # What is added for each letter of any word.
    oov_bonus: float
    ends_without_space: bool  # Whether any entry can end without a word separator.
    oov_node: int  # The first node that is outside the trie.
    spelling: NgramTables  # The spelling model, which scores the letters of OOV words.
    spelling_state: NDArray[np.int32]  # That model's state at each node.
    spelling_weight: float
    word_weight: float  # The weight of the word LM.
    char_lm: NgramTables  # The character LM, which scores every letter and word boundary.
    char_ids: NDArray[np.int32]  # Its id for each letter.
    char_start: int  # Its state at the start of an utterance.
    char_weight: float


class _PrefixScores(NamedTuple):
    """A character n-gram model, with its state and score for the prefix at each node."""

    model: NgramModel
    states: NDArray[np.int32]
    log10: FloatArray


class _CharScores(NamedTuple):
    """The character LM, with its scores for the trie's prefixes and words."""

    model: NgramModel
    ids: NDArray[np.int32]  # Its id for each letter.
    start: int  # Its state at the start of an utterance.
    node_log10: FloatArray
    entry_log10: FloatArray  # With the space after the word.


class Trie:
    """A prefix trie of words, stored as arrays with the nodes in breadth-first order."""

    def __init__(
        self,
        entries: Sequence[TrieEntry],
        tokens: Sequence[Sequence[str]],  # The letters of each token.
        oov_letters: Collection[str],  # The letters that an OOV word may contain.
        lm: NgramModel,
        char_lm: NgramModel | None = None,
    ) -> None:
        self.lm, self._char_lm = lm, char_lm
        alphabet = [" ", *sorted({letter for token in tokens for letter in token} - {" "})]
        self._letter_ids = {letter: i for i, letter in enumerate(alphabet)}
        self._is_oov_letter = np.array([char in oov_letters and char != " " for char in alphabet])
        # These arrays have one more token, which is empty and stands for the blank.
        self._has_space = np.array([*(token[0] == " " for token in tokens), False])
        spellings = [[self._letter_ids[char] for char in token if char != " "] for token in tokens]
        self._starts = np.cumsum([0, *map(len, spellings), 0], dtype=np.int32)
        self._letters = np.array(list(itertools.chain(*spellings)), np.int32)

        end_nodes = self._add_nodes([entry.letters for entry in entries])
        order = end_nodes.argsort(kind="stable")
        self.entries, self._end_nodes = [entries[i] for i in order.tolist()], end_nodes[order]
        word_numbers = {entry.word: i for i, entry in enumerate(entries)}
        self._word = np.array([word_numbers[entry.word] for entry in self.entries], np.int32)
        self._lm_word = np.array([entry.lm_word for entry in self.entries], np.int32)
        self._needs_space = np.array([entry.needs_space for entry in self.entries], bool)
        self._is_open_only = np.array([entry.is_open_only for entry in self.entries], bool)
        self._hotwords = [i for i, entry in enumerate(self.entries) if entry.hotword_ids]

    def _add_nodes(self, spellings: list[Sequence[str]]) -> IntArray:
        """Add the nodes one depth at a time, and return the node at which each spelling ends."""
        alphabet_size = len(self._letter_ids)
        lengths = np.fromiter(map(len, spellings), int, len(spellings))
        letters = np.fromiter(map(self._letter_ids.__getitem__, itertools.chain(*spellings)), int)
        starts = lengths.cumsum() - lengths
        nodes, active = np.zeros(len(spellings), np.int64), np.arange(len(spellings))
        edges = [np.zeros(1, np.int64)]  # For each depth, `parent * alphabet_size + letter`.
        self._levels: list[slice] = []  # The nodes at each depth below the root.
        for depth in range(lengths.max(initial=0)):
            active, num_nodes = active[lengths[active] > depth], sum(map(len, edges))
            keys = nodes[active] * alphabet_size + letters[starts[active] + depth]
            new_edges, inverse = np.unique(keys, return_inverse=True)
            edges.append(new_edges)
            self._levels.append(slice(num_nodes, num_nodes + len(new_edges)))
            nodes[active] = num_nodes + inverse
        self._parent, letter = np.divmod(np.concatenate(edges), alphabet_size)
        self._letter = np.append(letter, -1).astype(np.int32)  # The last is the OOV node.
        self._children = _offsets(self._parent[1:], len(self._letter)) + 1
        return nodes

    @cached_property
    def _mass(self) -> FloatArray:
        """The total unigram probability of the words that pass through each node."""
        mass = np.zeros(len(self._letter))
        word_probs = 10 ** self.lm.unigrams[self._lm_word].astype(float) * (self._lm_word != UNK_ID)
        word_probs[self._hotwords] = 0
        np.add.at(mass, self._end_nodes, word_probs)
        for level in reversed(self._levels):
            np.add.at(mass, self._parent[level], mass[level])
        return mass

    def token_priors(self) -> FloatArray:
        """Estimate each token's log prior in running text, from its letters and the unigrams."""
        mass = self._mass
        counts = np.bincount(self._letter[1:-1], mass[1:-1], len(self._is_oov_letter))
        counts[0] = mass[0] * self._has_space.any()  # There is one space for each word.
        letter_priors = np.log(counts / max(counts.sum(), 1e-30) + 1e-30)
        sums = np.diff(np.append(0, letter_priors[self._letters].cumsum())[self._starts])
        priors = (sums + letter_priors[0] * self._has_space)[:-1]
        return priors.clip(min=np.log(_MIN_TOKEN_PRIOR / len(priors)))

    def token_entropy(self) -> float:
        """Return the entropy of the tokens' priors, in nats. It grows with the alphabet."""
        log_priors = self.token_priors()
        return float(np.average(-log_priors, weights=np.exp(log_priors)))

    @cached_property
    def _internal_lm(self) -> tuple[FloatArray, float]:
        """The cost in nats of each node's prefix under the internal LM, and that of a mean letter.

        The internal LM is what a CTC head has learned about which letters follow which. It is
        approximated by a trigram of the letters within words, which are weighted by their unigrams.
        """
        letters, alphabet_size = self._letter[:-1], len(self._letter_ids)
        mass = np.append(0, self._mass[1:-1])
        probs = np.full(len(mass), 1 / alphabet_size)
        contexts, ancestors = np.zeros(len(mass), np.int64), np.arange(len(mass))
        for _ in range(_INTERNAL_LM_ORDER):  # Each order is interpolated with the one below.
            ngrams = np.unique(contexts * alphabet_size + letters, return_inverse=True)[1]
            smoothed = np.bincount(ngrams, mass)[ngrams] + _INTERNAL_LM_SMOOTHING * probs
            probs = smoothed / (np.bincount(contexts, mass)[contexts] + _INTERNAL_LM_SMOOTHING)
            ancestors = self._parent[ancestors]
            longer = contexts * alphabet_size + self._letter[ancestors]
            contexts = np.unique(longer, return_inverse=True)[1]
        costs = -np.log(probs.clip(min=_MIN_TOKEN_PRIOR / alphabet_size))
        mean_cost = float(costs @ mass / max(mass.sum(), 1e-30))
        costs[mass == 0] = mean_cost  # As for an OOV word. An odd spelling must earn no boost.
        totals = np.zeros(len(self._letter))
        for level in self._levels:
            totals[level] = totals[self._parent[level]] + costs[level]
        return totals, mean_cost

    @cached_property
    def _spelling(self) -> _PrefixScores | None:
        """The spelling model, which is learned from the LM's words if OOV words are possible."""
        words = [
            entry.letters
            for entry in self.entries
            if entry.lm_word != UNK_ID and entry.needs_space and not entry.hotword_ids
        ]
        if not (words and self._is_oov_letter.any()):
            return None
        model = train_spelling_model(words, list(self._letter_ids))
        ids = np.arange(len(self._letter_ids)) + len(SPECIAL_WORDS)
        return self._score_prefixes(model, model.start_state, ids)

    @cached_property
    def _characters(self) -> _CharScores:
        """What the character LM makes of the trie's words, when all it knows is that one starts."""
        model = self._char_lm or NgramModel.empty()
        ids = np.array([model.word_ids.get(char, UNK_ID) for char in self._letter_ids], np.int32)
        if self._char_lm is None:
            return _CharScores(
                model, ids, 0, np.zeros(len(self._letter)), np.zeros(len(self._word))
            )
        sentence_start, word_start = model.step(np.array([model.start_state, 0]), ids[0])[1]
        _, states, log10 = self._score_prefixes(model, word_start, ids)
        spaces = model.step(states[self._end_nodes], ids[0])[0] * self._needs_space
        return _CharScores(model, ids, int(sentence_start), log10, log10[self._end_nodes] + spaces)

    def _smear(self, entry_scores: FloatArray, smearing: str) -> FloatArray:
        """Give each node the best or the total score of the words that it leads to."""
        combine = np.logaddexp if smearing == "logadd" else np.maximum
        smear = np.full(len(self._letter), -np.inf)
        combine.at(smear, self._end_nodes, entry_scores)
        for level in reversed(self._levels):
            combine.at(smear, self._parent[level], smear[level])
        return smear

    def _score_prefixes(self, model: NgramModel, start: int, ids: Ints) -> _PrefixScores:
        """Run a character n-gram model down the trie. `ids` has its id for each letter."""
        states, log10 = np.full(len(self._letter), start, np.int32), np.zeros(len(self._letter))
        for level in self._levels:
            parents = self._parent[level]
            gains, states[level] = model.step(states[parents], ids[self._letter[level]])
            log10[level] = log10[parents] + gains
        return _PrefixScores(model, states, log10)

    def apply_weights(self, weights: TrieWeights) -> WeightedTrie:
        """Compute the score of every entry, and the LM look-ahead (smear) of every node.

        The LM's own probability for `<unk>` is cancelled out, as it differs between toolkits.
        """
        num_nodes, is_open = len(self._letter), weights.vocabulary == "open"
        unigrams = self.lm.unigrams.astype(float)
        word_unigrams = unigrams[len(SPECIAL_WORDS) :]
        rarest = word_unigrams[word_unigrams > LOG10_ZERO].min(initial=0)
        chars = self._characters
        char_weight = weights.lm_weight * weights.char_share if self._char_lm else 0.0
        lm_weight = weights.lm_weight - char_weight if len(word_unigrams) else 0.0
        oov_bonus = weights.unknown_score + lm_weight * (rarest - unigrams[UNK_ID])
        bonus = np.where(self._lm_word == UNK_ID, oov_bonus, weights.word_score)
        bonus[self._is_open_only & (not is_open)] = -np.inf

        # Smear each word's unigram score over the nodes that lead to it.
        entry_scores = lm_weight * unigrams[self._lm_word] + bonus
        entry_scores[self._hotwords] = -np.inf
        smear = self._smear(entry_scores, weights.smearing)

        # The character LM never saw a word that adaptation added, which may be a name that is
        # spelled like no other. So what it charges for a listed word is capped, by a refund.
        char_costs = -char_weight * chars.node_log10
        if char_weight:
            floors = char_weight * (unigrams[self._lm_word] - _MAX_CHAR_DEFICIT_LOG10)
            floors[self._lm_word == UNK_ID] = -np.inf
            bonus += (floors - char_weight * chars.entry_log10).clip(min=0)
            smear = np.maximum(smear, self._smear(entry_scores + floors, "max") + char_costs)

        # Score each node as the start of an OOV word.
        spelling = self._spelling if weights.spelling == "ngram" and is_open else None
        per_letter = 0.0 if spelling else lm_weight * _LETTER_LOG10
        letter_scores = np.where(self._is_oov_letter & is_open, per_letter, -np.inf)
        oov_score = np.zeros(num_nodes)
        for level in self._levels:
            oov_score[level] = oov_score[self._parent[level]] + letter_scores[self._letter[level]]
        smear[-1] = weights.unknown_score + lm_weight * (oov_log10(self.lm) if spelling else rarest)
        if spelling:
            oov_bonus = smear[-1] - lm_weight * unigrams[UNK_ID]
            oov_score += lm_weight * spelling.log10
            smear = np.maximum(smear, smear[-1] + oov_score)

        # A hotword earns its boost letter by letter, and is refunded all the character LM's charge.
        for i in self._hotwords:
            entry, node = self.entries[i], self._end_nodes[i]
            words = entry.hotword_ids
            log10 = sum(rarest if word == UNK_ID else unigrams[word] for word in words)
            score = (lm_weight + char_weight) * max(log10, _HOTWORD_LOG10)
            score += weights.word_score * len(words)
            boosted = (
                score + weights.boost * len(entry.letters) - char_weight * chars.entry_log10[i]
            )
            bonus[i] = boosted - lm_weight * unigrams[entry.lm_word]
            for depth in range(len(entry.letters), 0, -1):
                smear[node] = max(smear[node], score + weights.boost * depth + char_costs[node])
                node = self._parent[node]
        if weights.smearing == "none":
            smear[smear > -np.inf] = 0
        if weights.internal_lm_weight and lm_weight:
            prefix_costs, mean_cost = self._internal_lm
            refunds = weights.internal_lm_weight * prefix_costs
            smear, oov_score = smear + refunds, oov_score + refunds
            bonus += refunds[self._end_nodes]
            letter_scores += weights.internal_lm_weight * mean_cost
        smear[0] = 0

        awaits_space = np.bincount(self._end_nodes[self._needs_space], minlength=num_nodes) > 0
        is_dead_end = (np.diff(self._children) == 0) & ~awaits_space & (oov_score == -np.inf)
        is_separator = self._has_space & (np.diff(self._starts) == 0)
        tables = (spelling.model if spelling else NgramModel.empty()).tables
        states = spelling.states if spelling else np.zeros(num_nodes, np.int32)

        def repeat_oov_node(by_node: NDArray[Any]) -> NDArray[Any]:
            return np.pad(by_node, (0, len(tables.backoff) - 1), "edge")

        return WeightedTrie(
            letter=repeat_oov_node(self._letter),
            children=repeat_oov_node(self._children),
            entries=repeat_oov_node(_offsets(self._end_nodes, num_nodes)),
            is_dead_end=repeat_oov_node(is_dead_end),
            smear=repeat_oov_node(smear.astype(np.float32)),
            oov_score=repeat_oov_node(oov_score.astype(np.float32)),
            word=self._word,
            lm_word=self._lm_word,
            needs_space=self._needs_space,
            bonus=bonus.astype(np.float32),
            has_space=self._has_space,
            starts=self._starts,
            token_scores=np.float32(weights.silence_score) * is_separator,
            letters=self._letters,
            letter_scores=letter_scores.astype(np.float32),
            letter_bonus=float(weights.letter_score),
            oov_bonus=float(oov_bonus),
            ends_without_space=not self._needs_space.all(),
            oov_node=num_nodes - 1,
            spelling=tables,
            spelling_state=np.append(states[:-1], np.arange(len(tables.backoff), dtype=np.int32)),
            spelling_weight=float(lm_weight if spelling else 0),
            word_weight=float(lm_weight),
            char_lm=chars.model.tables,
            char_ids=chars.ids,
            char_start=chars.start,
            char_weight=float(char_weight),
        )


def _offsets(nodes: NDArray[Any], num_nodes: int) -> NDArray[np.int32]:
    """Return where each node's items begin in an array that is sorted by node, as in CSR."""
    return np.append(0, np.bincount(nodes, minlength=num_nodes).cumsum()).astype(np.int32)


@dataclass(frozen=True, eq=False)
class SearchLexicon:
    """All that a search knows about the language: its tokenizer, lexicon, LMs and hotwords."""

    tokenizer: Tokenizer
    policy: TextPolicy
    lm: NgramModel | None = None
    lexicon: Lexicon | None = None
    """Replaces a phone tokenizer's own lexicon. With other tokens, it lists the vocabulary."""
    hotwords: Sequence[str] = ()
    """The phrases to boost, as the user wrote them."""
    neural_lms: Sequence[NeuralLm] = field(default=(), kw_only=True)
    is_quiet: bool = field(default=False, kw_only=True)
    """Whether to skip the warnings about mismatched words, because the user has seen them."""

    @property
    def phone_tokenizer(self) -> PhoneTokenizer | None:
        """The tokenizer, if its tokens are phones that a lexicon maps to words."""
        if isinstance(self.tokenizer, PhoneTokenizer) and self.tokenizer.outputs_words:
            return self.tokenizer
        return None

    @property
    def char_lm(self) -> NgramModel | None:
        """The n-gram LM's character LM, unless the tokens or a lexicon spell words otherwise."""
        is_usable = not (self.lexicon or self.tokenizer.is_phonetic)
        return self.lm.characters if self.lm and is_usable else None

    @property
    def has_spaced_words(self) -> bool:
        """Whether the tokens have a word separator, and most of the LM's words end with one."""
        num_unspaced = sum(bool(_is_unspaced(word[-1])) for word in self.lm_word_ids)
        return " " in self.tokenizer.tokens and 2 * num_unspaced < len(self.lm_word_ids)

    def without_lms(self) -> "SearchLexicon":
        """Return a copy that has no n-gram LM and no neural LMs."""
        return replace(self, lm=None, neural_lms=())

    def with_char_lm(self, words: Sequence[str], text: Ints) -> "SearchLexicon":
        """Return a copy whose n-gram LM has a character LM, if one can help.

        It is estimated from `text`, which has ids of `words`. It spells only words that the word LM
        lists, so that it gives away no others.
        """
        if self.lm is None or self.lexicon or self.tokenizer.is_phonetic:
            return self
        spellings = [
            (word if _is_unspaced(word[-1]) else f"{word} ") if word in self.lm_word_ids else ""
            for word in words
        ]
        if not needs_char_lm(spellings, text, oov_rate=10 ** oov_log10(self.lm)):
            return self
        return replace(self, lm=replace(self.lm, characters=train_char_lm(spellings, text)))

    @cached_property
    def lm_word_ids(self) -> dict[str, int]:
        """The LM's id of each normalised word. Of two that normalise alike, the likelier wins."""
        if self.lm is None:
            return {}
        first = len(SPECIAL_WORDS)
        by_probability = first + (-self.lm.unigrams[first:]).argsort(kind="stable")
        ids: dict[str, int] = {}
        lost = []
        for word_id in by_probability.tolist():
            word = self.lm.words[word_id]
            if not self.tokenizer.scored_as:  # Phones are taken as they are written.
                word = self.tokenizer.normalize(word, self.policy)
            if word and " " not in word:
                ids.setdefault(word, word_id)
            else:
                lost.append(self.lm.words[word_id])
        self._warn("Words of the LM that are dropped, as they do not normalise to one word", lost)
        return ids

    @cached_property
    def trie(self) -> Trie:
        """The trie of all the words and hotwords that the tokens can spell."""
        is_phones = bool(self.phone_tokenizer)
        tokens = [[token.strip()] if is_phones else token for token in self.tokenizer.tokens]
        letters = {letter for token in tokens for letter in token}
        entries = self._phone_entries() if is_phones else self._letter_entries(letters)
        spellable = [entry for entry in entries if letters.issuperset(entry.letters)]
        if len(spellable) < len(entries):
            kept = {entry.word for entry in spellable}
            lost = list(dict.fromkeys(entry.word for entry in entries if entry.word not in kept))
            self._warn("Words that are dropped, as the model's tokens cannot spell them", lost)
        if (self.lm or self.lexicon) and all(entry.is_open_only for entry in spellable):
            examples = format_first_few(sorted(letters), " ")
            raise SonantError(
                "The model's tokens can spell no word of the LM or lexicon. Check that it is for "
                f"the same language and alphabet. The model writes: {examples}"
            )
        oov_letters = set() if is_phones else set(itertools.filterfalse(_is_unspaced, letters))
        entries = [*spellable, *self._hotword_entries(letters)]
        return Trie(entries, tokens, oov_letters, self.lm or NgramModel.empty(), self.char_lm)

    def _letter_entries(self, letters: set[str]) -> list[TrieEntry]:
        """Return the entries for character or subword tokens.

        In a script without spaces, a word ends with its last letter, and an OOV word is a letter.
        """
        lm_ids = self.lm_word_ids
        spellings: Iterable[tuple[str, str]] = zip(lm_ids, lm_ids, strict=True)
        oov_words = sorted(char for char in letters if _is_unspaced(char) and char not in lm_ids)
        if self.lexicon is not None:
            spellings, oov_words = self._spellings(self.lexicon), []
            lost = [word for word in lm_ids if word not in self.lexicon]
            self._warn("Words of the LM that are dropped, as the lexicon lacks them", lost)
            self._warn_oov(self.lexicon)
        entries = [
            TrieEntry(word, spelling, lm_ids.get(word, UNK_ID), not _is_unspaced(word[-1]))
            for word, spelling in spellings
        ]
        for word in oov_words:
            entries.append(TrieEntry(word, word, UNK_ID, needs_space=False, is_open_only=True))
        return entries

    def _spellings(self, lexicon: Lexicon) -> list[tuple[str, str]]:
        """Return the (word, letters) pairs of a lexicon.

        A lexicon in other tokens, such as CMUdict with a character model, serves as a word list.
        """

        def join(spelling: str) -> str:
            return self.policy.apply("".join(spelling.split()).lstrip("_▁"))

        entries = [(word, spelling) for word in lexicon for spelling in lexicon[word] or [""]]
        pairs = [(word, join(spelling) or word) for word, spelling in entries]
        used = {token for _, spelling in entries for token in spelling.split()}
        has_our_tokens = {"", *map(str.strip, self.tokenizer.tokens)}.issuperset(map(join, used))
        if has_our_tokens or 2 * sum(word == letters for word, letters in pairs) >= len(lexicon):
            return list(dict.fromkeys(pairs))
        log.info("The lexicon is not spelled in this model's tokens, so only its words are used.")
        return [(word, word) for word in lexicon]

    def _phone_entries(self) -> list[TrieEntry]:
        """Return an entry for each pronunciation of each word of the LM and the lexicon."""
        phones, lm_ids, lexicon = self.phone_tokenizer, self.lm_word_ids, self.lexicon or {}
        assert phones
        self._warn_oov(lexicon)
        listed = [*phones.lexicon, *phones.guessed] if self.lexicon is None else list(lexicon)
        _run_g2p(phones, [word for word in (*lm_ids, *lexicon) if not lexicon.get(word)])
        return [
            TrieEntry(
                word,
                pronunciation.split(),
                lm_ids.get(word, UNK_ID),
                needs_space=False,
                is_open_only=bool(lm_ids) and word not in lm_ids and word not in lexicon,
            )
            for word in dict.fromkeys([*lm_ids, *listed])
            for pronunciation in lexicon.get(word) or phones.pronunciations(word)
        ]

    def _hotword_entries(self, letters: set[str]) -> list[TrieEntry]:
        if len(self.hotwords) > MAX_HOTWORDS:
            raise SonantError(f"At most {MAX_HOTWORDS:,} phrases can be boosted. Use an LM.")
        phones, lexicon = self.phone_tokenizer, self.lexicon or {}
        phrases = {self.tokenizer.normalize(raw, self.policy): raw for raw in self.hotwords}
        if phones:
            words = [word for text in phrases for word in split_words(text)]
            _run_g2p(phones, [word for word in words if not lexicon.get(word)])
        entries = []
        unspellable: dict[str, set[str]] = {}
        for text, raw in phrases.items():
            if not 0 < len(text) <= MAX_HOTWORD_CHARS:
                limit = f"1 to {MAX_HOTWORD_CHARS} letters"
                raise SonantError(f"--boost '{raw[:40]}': a phrase has {limit}. Change it.")
            words = split_words(text)
            ids = tuple(self.lm_word_ids.get(word, UNK_ID) for word in words)
            entry = TrieEntry(text, text, ids[-1], not _is_unspaced(text[-1]), hotword_ids=ids)
            if phones:  # Each word takes its first pronunciation.
                prons = [(lexicon.get(w) or phones.pronunciations(w))[0].split() for w in words]
                parts = tuple(zip(words, map(len, prons), strict=True))
                sequence = list(itertools.chain(*prons))
                entry = entry._replace(letters=sequence, needs_space=False, parts=parts)
            if missing := set(entry.letters) - letters - {" "}:
                unspellable[f"'{raw}'"] = missing
            entries.append(entry)
        if unspellable:
            lacking = " ".join(sorted(set().union(*unspellable.values())))
            raise SonantError(
                f"--boost {format_first_few(list(unspellable))}: the model cannot write {lacking}. "
                "Spell each phrase as its training transcripts would."
            )
        return entries

    def _warn_oov(self, lexicon: Lexicon) -> None:
        if self.lm:
            lacking = [word for word in lexicon if word not in self.lm_word_ids]
            self._warn("Words of the lexicon that the LM lacks, and scores as unknown", lacking)

    def _warn(self, heading: str, words: Sequence[str]) -> None:
        if words and not self.is_quiet:
            log.warning("%s (%s): %s", heading, f"{len(words):,}", format_first_few(words))


def _run_g2p(tokenizer: PhoneTokenizer, words: Sequence[str]) -> None:
    """Guess the pronunciations that the tokenizer's lexicon lacks, and tell the user."""
    guesses = [f"{word} ({phones})" for word, phones in tokenizer.predict_oov(words).items()]
    warn_of_items("Pronunciations that were guessed", guesses)
