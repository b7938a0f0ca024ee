"""The inner loops of the beam searches, with a lexicon trie, an n-gram LM and hotwords.

- `search` and `trace`: the frame-synchronous search of CTC and ASG, for `search/beam`.
- `ctc_prefix_*`: CTC prefix scores (Graves, 2008), for joint CTC/attention decoding.
- `count_looping_tokens`: the test for an attention decoder that is stuck in a loop.
- `label_sync_step`: one step of the label-synchronous search, for `search/joint`.
- `transducer_step`: one round of the RNN-T search, for `search/transducer`.

All three searches extend hypotheses with `_extend_hyp`, and prune them with `_prune`. Their
arguments are named tuples: `trie` is a `WeightedTrie`, `lm` is an `NgramTables`, and `params` (the
search's weights) and `work` (its scratch arrays) come from `search/beam`.
"""

import math
from typing import Any

import numpy as np
from numba import njit

from sonant.kernels.ngram import binary_search, lm_step
from sonant.kernels.runtime.jit import JIT_OPTIONS, Array, as_int64, compiled, inlined, with_cache

SPACE = 0
"""The id of the letter that separates words."""
NO_WORD, UNLISTED = -1, -2
"""In place of an entry of the trie: no word ends here, or an out-of-vocabulary (OOV) word does."""
MIN_LOG_PROB = -80.0
"""Callers raise CTC emissions to this, so that no probability is a slow, subnormal number."""

_MIN_PROB = 1e-250  # Smaller CTC prefix probabilities become zero, for the same reason.
_NO_TOKEN, _EOS = -1, -2  # In place of a token: none yet, and the end of the utterance.
_ROOT = 0  # The trie's node between words.
_UNKNOWN_WORD, _END_OF_SENTENCE = 0, 2  # Ids in the word LM and the character LM.
_END_OF_WORD, _FIRST_LETTER = 2, 3  # Ids in the spelling model, which scores OOV words.
_REPEAT_WINDOW = 20  # A decoder is stuck if, of this many recent tokens,
_MIN_FRESH_TOKENS = 5  # fewer than this many are not repeats.

_Cursor = tuple[float, int, int, int, int]
"""The part of a hypothesis that letters and words change: its score, its trie node, the word LM's
state, its history and the character LM's state."""

PATH = np.dtype(
    [
        ("score", "f8"),  # It includes the LM look-ahead (the smeared score) of its node.
        ("history", "i8"),  # A hash of its words.
        ("key", "i8"),  # Hypotheses with the same key are merged.
        ("char_state", "i8"),  # The character LM's state.
        ("node", "i4"),  # Where it is in the trie.
        ("state", "i4"),  # The word LM's state.
        ("token", "i4"),  # Its last token.
        ("link", "i4"),  # Its back-pointer.
        ("before", "i4"),  # The word that ends before a token that it has just entered.
        ("after", "i4"),  # The word that ends with that token.
        ("is_new", "i4"),  # Whether it has just entered its token, and so needs a new link.
        ("slot", "i4"),  # Where it is in the hash table.
    ]
)
"""A hypothesis in the beam."""
TALLY = np.dtype(
    [
        *(("count", "i8"), ("best", "f8"), ("cutoff", "f8")),
        *(("frames", "i8"), ("kept", "i8"), ("links", "i8"), ("lead", "f8")),
    ]
)
"""A search's counters. For the next beam: its size, its best score and its pruning threshold. For
going on later: the frames done, the beam's size, the links used and the beam's best score."""
LINK = np.dtype([(name, "i4") for name in ("previous", "token", "start", "before", "after")])
"""A back-pointer: the link before, a token, its first frame, and the words that end around it."""


@inlined
def _hash(key: int, value: int) -> int:
    """Mix `value` into the 64-bit hash `key`."""
    key = (key * 0x2545F4914F6CDD1D + value + 0x5BD1E995) * -0x61C8864680B583EB
    return key ^ key >> 31


@inlined
def _find_slot(work: Any, key: int, count: int) -> tuple[int, int]:
    """Return the key's slot in the hash table, and the index in `work.next` of the hypothesis that
    has it, or -1. A slot that no hypothesis points back to is free, so the table never needs
    clearing."""
    slot = key >> 20 & len(work.table) - 1
    while work.table[slot] < count and work.next[work.table[slot]].slot == slot:
        if work.next[work.table[slot]].key == key:
            return slot, as_int64(work.table[slot])
        slot = slot + 1 & len(work.table) - 1
    return slot, -1


@inlined
def _quickselect(values: Array, count: int, rank: int) -> float:
    """Return the value of this rank among the first `count`, where 0 is the largest, by Hoare's
    selection. It reorders them."""
    low, high = 0, count - 1
    while low < high:
        pivot, left, right = values[rank], low, high
        while left <= right:
            while values[left] > pivot:
                left += 1
            while values[right] < pivot:
                right -= 1
            if left <= right:
                values[left], values[right] = values[right], values[left]
                left, right = left + 1, right - 1
        low, high = left if right < rank else low, right if rank < left else high
    return float(values[rank])


@compiled
def _prune(work: Any, kept: Array) -> int:
    """Copy the hypotheses that survive the beam's size and threshold from `work.next` to `kept`,
    which may be the same array. Return their count."""
    tally, size = work.tally[0], len(work.beam)
    ties = tally.count  # How many of those that score exactly the cutoff there is room for.
    if tally.count > size:
        for i in range(tally.count):
            work.scores[i] = work.next[i].score
        tally.cutoff = max(tally.cutoff, _quickselect(work.scores, tally.count, size - 1))
        ties = size
        for i in range(size):
            ties -= work.scores[i] > tally.cutoff
    count = 0
    for i in range(tally.count):
        score = work.next[i].score
        ties -= score == tally.cutoff
        if score > tally.cutoff or (score == tally.cutoff and ties >= 0):
            kept[count] = work.next[i]
            count += 1
    return count


@inlined
def _add_hyp(work: Any, params: Any, cursor: _Cursor, token: int, link: int, ends: Any) -> None:
    """Add a hypothesis to the next beam, or merge it with the one that has the same future. `ends`
    has its `is_new`, `before` and `after`."""
    score, node, state, history, char_state = cursor
    tally = work.tally[0]
    if not (score >= tally.cutoff and np.isfinite(score)):
        return
    key = _hash(history if params.distinct else char_state << 32 ^ state, node << 24 ^ token)
    slot, i = _find_slot(work, key, tally.count)
    old_score = work.next[i].score if i >= 0 else -np.inf
    if i < 0:
        work.table[slot], i, tally.count = tally.count, tally.count, tally.count + 1
    hyp = work.next[i]
    if score > old_score:
        hyp.score, hyp.node, hyp.state, hyp.history, hyp.char_state = cursor
        hyp.key, hyp.slot, hyp.token, hyp.link = key, slot, token, link
        hyp.is_new, hyp.before, hyp.after = ends
    if params.logadd:
        hyp.score = max(score, old_score) + math.log1p(math.exp(-abs(score - old_score)))
    if hyp.score > tally.best:
        tally.best, tally.cutoff = hyp.score, max(tally.cutoff, hyp.score - params.threshold)
    if tally.count == len(work.next):  # It is full, so prune it early and rebuild the table.
        tally.count = _prune(work, work.next)
        for i in range(tally.count):
            work.next[i].slot = _find_slot(work, work.next[i].key, i)[0]
            work.table[work.next[i].slot] = i


@inlined
def _score_oov_letter(trie: Any, node: int, symbol: int) -> tuple[float, int]:
    """Return the spelling model's weighted score for an OOV word's next symbol, and its node."""
    if not trie.spelling_weight:
        return 0.0, as_int64(trie.oov_node)
    log10, state = lm_step(trie.spelling, as_int64(trie.spelling_state[node]), symbol)
    return trie.spelling_weight * log10, trie.oov_node + state


@inlined
def _cursor(hyp: Any, score: float) -> _Cursor:
    """Return the cursor of a hypothesis, with a new score."""
    return score, as_int64(hyp.node), as_int64(hyp.state), hyp.history, hyp.char_state


@inlined
def _read_character(trie: Any, cursor: _Cursor, char: int) -> _Cursor:
    """Add the character LM's weighted score for the character that has this id in it."""
    if not trie.char_weight:
        return cursor
    score, node, state, history, char_state = cursor
    log10, char_state = lm_step(trie.char_lm, char_state, as_int64(char))
    return score + trie.char_weight * log10, node, state, history, char_state


@inlined
def _end_word(trie: Any, lm: Any, params: Any, cursor: _Cursor, entry: int) -> _Cursor:
    """End the word of this trie entry, replacing the LM look-ahead by the word's true score."""
    if entry == UNLISTED or trie.needs_space[entry]:
        cursor = _read_character(trie, cursor, trie.char_ids[SPACE])
    score, node, state, history, char_state = cursor
    if entry == UNLISTED:
        lm_word, word_id, bonus = _UNKNOWN_WORD, ~node, trie.oov_score[node] + trie.oov_bonus
        bonus += _score_oov_letter(trie, node, as_int64(_END_OF_WORD))[0]
    else:
        lm_word, word_id, bonus = trie.lm_word[entry], trie.word[entry], trie.bonus[entry]
    log10, state = lm_step(lm, state, as_int64(lm_word))
    score += params.lm_weight * log10 + bonus - trie.smear[node]
    return score, as_int64(_ROOT), state, _hash(history, as_int64(word_id)), char_state


@inlined
def _follow_letters(trie: Any, cursor: _Cursor, token: int) -> _Cursor:
    """Follow the token's letters down the trie. One that leaves the trie makes the word OOV, which
    scores -inf if the vocabulary is closed."""
    for i in range(trie.starts[token], trie.starts[token + 1]):
        cursor = _read_character(trie, cursor, trie.char_ids[trie.letters[i]])
    score, node, state, history, char_state = cursor
    score += trie.letter_bonus * (trie.starts[token + 1] - trie.starts[token]) - trie.smear[node]
    for i in range(trie.starts[token], trie.starts[token + 1]):
        letter = as_int64(trie.letters[i])
        child = binary_search(trie.letter, trie.children[node], trie.children[node + 1], letter)
        if child < 0:
            oov_score, child = _score_oov_letter(trie, node, letter + _FIRST_LETTER)
            score += trie.oov_score[node] + trie.letter_scores[letter] + oov_score
            history = _hash(history, node << 24 ^ letter)
        node = child
    return score + trie.smear[node], node, state, history, char_state


@inlined
def _extend_hyp(
    work: Any, trie: Any, lm: Any, params: Any, hyp: Any, token: int, score: float
) -> None:
    """Add to the next beam every extension of `hyp` by `token`, whose acoustics `score` includes.

    There can be several, because the hypothesis's letters may spell several words, or none yet. A
    word may end before the token, if the token begins with a space, and after it, if words need no
    space.
    """
    node, no_unit = as_int64(hyp.node), len(trie.has_space) - 1
    unit = no_unit if token == _EOS else params.token_ids[token]
    copies = 0 if token == _EOS else params.repeats[token]
    if unit < 0:  # A replabel, which repeats the token before it.
        unit = params.token_ids[hyp.token] if hyp.token >= 0 else no_unit
        unit = no_unit if unit < 0 else unit
        if copies > 1 and trie.has_space[unit]:  # Words cannot end between its copies.
            return
    is_boundary = (token == _EOS or trie.has_space[unit]) and trie.letter[node] != SPACE
    first = last = 0  # The range of the entries that can end before the token.
    may_be_oov = False
    if is_boundary and not (token == _EOS and params.force_silence):
        first, last = trie.entries[node], trie.entries[node + 1]
        may_be_oov = first == last and trie.oov_score[node] > -np.inf
    # The choice before that range ends no word, and the one after it ends an OOV word.
    for choice in range(first - 1, last + may_be_oov):
        cursor, before = _cursor(hyp, score), as_int64(NO_WORD)
        if choice >= first:
            if choice < last and not trie.needs_space[choice]:
                continue
            before = choice if choice < last else UNLISTED
            cursor = _end_word(trie, lm, params, cursor, before)
        elif is_boundary:  # Only a hotword of several words goes on past a space.
            child = as_int64(trie.children[node])
            if child == trie.children[node + 1] or trie.letter[child] != SPACE:
                continue
            gain = trie.smear[child] - trie.smear[node]
            cursor = score + gain, child, cursor[2], cursor[3], cursor[4]
            cursor = _read_character(trie, cursor, trie.char_ids[SPACE])
        start = stop = 0  # The range of the entries that can end with the token.
        if token == _EOS:
            if cursor[1] != _ROOT:
                continue
            log10 = lm_step(lm, cursor[2], as_int64(_END_OF_SENTENCE))[0]
            total = cursor[0] + params.lm_weight * log10
            cursor = total, cursor[1], cursor[2], cursor[3], cursor[4]
            cursor = _read_character(trie, cursor, _END_OF_SENTENCE)
        else:
            for _ in range(copies):
                cursor = _follow_letters(trie, cursor, as_int64(unit))
            if not cursor[0] + params.slack > work.tally[0].cutoff:
                continue
            if trie.ends_without_space and unit != no_unit:  # As a word of phones does.
                start, stop = trie.entries[cursor[1]], trie.entries[cursor[1] + 1]
        for entry in range(start - 1, stop):  # Again, the first choice ends no word.
            if trie.needs_space[entry] if entry >= start else trie.is_dead_end[cursor[1]]:
                continue
            after = entry if entry >= start else NO_WORD
            ended = _end_word(trie, lm, params, cursor, entry) if entry >= start else cursor
            _add_hyp(work, params, ended, token, hyp.link, (1, before, after))


@inlined
def _rank_tokens(frame: Array, trie: Any, params: Any, work: Any) -> int:
    """List in `work.tokens` the tokens of this frame that are worth trying, the likeliest first,
    and return their count."""
    top, count = -np.inf, 0
    for token in range(len(frame)):
        work.frame_scores[token] = frame[token] + trie.token_scores[params.token_ids[token]]
        top = max(top, work.frame_scores[token])
    for token in range(len(frame)):
        if work.frame_scores[token] >= top - params.token_threshold or token == params.blank:
            i, count = count, count + 1
            while i and work.frame_scores[work.tokens[i - 1]] < work.frame_scores[token]:
                work.tokens[i], i = work.tokens[i - 1], i - 1
            work.tokens[i] = token
    return count


@compiled
def search(
    frames: Array, transitions: Array, trie: Any, lm: Any, params: Any, work: Any, is_final: bool
) -> int:
    """Run the frame-synchronous beam search over the frames that `work` has not yet seen.

    If `is_final`, end the utterance after them. Leave the hypotheses at the start of `work.beam`,
    and return their count. `transitions[to, from]` is ASG's, and is empty for CTC.
    """
    tally, beam = work.tally[0], work.beam
    if not tally.frames:
        beam[0].state, beam[0].char_state = params.start, trie.char_start
        beam[0].token, beam[0].link, tally.kept = _NO_TOKEN, -1, 1
    count, num_links, best = tally.kept, tally.links, tally.lead
    for t in range(tally.frames, len(frames) + is_final):
        tally.count, tally.best, tally.cutoff = 0, -np.inf, -np.inf
        is_end = t == len(frames)
        # The likeliest tokens raise the cutoff, which then rules out the others.
        for rank in range(1 if is_end else _rank_tokens(frames[t], trie, params, work)):
            token = _EOS if is_end else work.tokens[rank]
            emission = 0.0 if is_end else work.frame_scores[token]
            if best + emission + params.slack + params.transition_slack < tally.cutoff:
                break
            may_gain = is_end or trie.has_space[params.token_ids[token]] or trie.ends_without_space
            is_blank = not is_end and not params.repeats[token]
            for i in range(count):
                hyp = beam[i]
                score = hyp.score + emission
                if len(transitions) and 0 < t < len(frames):
                    score += transitions[token, hyp.token]
                if is_blank or token == hyp.token:
                    cursor = _cursor(hyp, score)
                    _add_hyp(work, params, cursor, token, hyp.link, (0, NO_WORD, NO_WORD))
                    if is_blank or not params.may_double:
                        continue
                if score + (params.slack if may_gain else params.boost) >= tally.cutoff:
                    _extend_hyp(work, trie, lm, params, hyp, token, score)
        if tally.count:  # If no hypothesis can go on, the beam waits for the next frame.
            count, best = _prune(work, beam), tally.best
            for i in range(count):
                hyp = beam[i]
                if hyp.is_new:
                    link = work.links[num_links]
                    link.previous, link.token, link.start = hyp.link, hyp.token, t
                    link.before, link.after = hyp.before, hyp.after
                    hyp.link, num_links = num_links, num_links + 1
    tally.frames, tally.kept, tally.links, tally.lead = len(frames), count, num_links, best
    return int(count)


@compiled
def trace(frames: Array, blank: int, links: Array, last: int, out: Array) -> int:
    """Follow the back-pointers from `last`, write the tokens to the end of `out`, and return the
    row of the first.

    A row has the token, its start and end frames, its best score, and the words that end before and
    after it.
    """
    row, limit = len(out), len(frames)
    while last >= 0:
        link, row = links[last], row - 1
        end, peak = link.start, -np.inf
        # A CTC token lasts while it is likelier than the blank, and any other until the next.
        while end < limit and (
            end == link.start or blank < 0 or frames[end, link.token] > frames[end, blank]
        ):
            end, peak = end + 1, max(peak, frames[end, link.token])
        out[row, 0], out[row, 1], out[row, 2], out[row, 3] = link.token, link.start, end, peak
        out[row, 4], out[row, 5] = link.before, link.after
        last, limit = link.previous, link.start
    return row


@compiled
def ctc_prefix_init(blanks: Array, frames: int, state: Array) -> None:
    """Write the state of the empty prefix, given the blank's probability in each frame.

    A prefix's state is (2, T + 1): the probability that the first t frames spell it, ending in its
    last token (row 0) or in a blank (row 1). Both are divided by the prefix's own probability, ψ.
    That keeps them in range with no logarithms, and makes the score of a next token one dot
    product.
    """
    state[0, 0], state[1, 0] = 0.0, 1.0
    for t in range(frames):
        blank = state[1, t] * blanks[t]
        state[0, t + 1], state[1, t + 1] = 0.0, blank if blank > _MIN_PROB else 0.0


@with_cache(njit, fastmath={"reassoc", "contract"}, **JIT_OPTIONS)
def ctc_prefix_score(state: Array, probs: Array, frames: int, is_repeat: bool) -> float:
    """Return ψ(prefix + token) / ψ(prefix), given the token's probability in each frame.
    `is_repeat` says that the prefix ends in the same token, so that a blank must come between."""
    total, may_follow = 0.0, 0.0 if is_repeat else 1.0
    for t in range(frames):
        total += (state[1, t] + may_follow * state[0, t]) * probs[t]
    return total


@compiled
def ctc_prefix_final(state: Array, frames: int) -> float:
    """Return the probability that the prefix is the whole sequence, over its ψ. It is never 0."""
    return float(max(state[0, frames] + state[1, frames], _MIN_PROB))


@compiled
def ctc_prefix_extend(
    state: Array, probs: Array, blanks: Array, frames: int, is_repeat: bool, new: Array
) -> float:
    """Write the state of prefix + token to `new`, and return its `ctc_prefix_score`."""
    ratio = ctc_prefix_score(state, probs, frames, is_repeat)
    may_follow, scale = 0.0 if is_repeat else 1.0, 1 / ratio if ratio > 0 else 0.0
    token = blank = new[0, 0] = new[1, 0] = 0.0
    for t in range(frames):
        entering = (state[1, t] + may_follow * state[0, t]) * scale
        token, blank = (token + entering) * probs[t], (blank + token) * blanks[t]
        token, blank = token if token > _MIN_PROB else 0.0, blank if blank > _MIN_PROB else 0.0
        new[0, t + 1], new[1, t + 1] = token, blank
    return float(ratio)


@inlined
def _is_repeat(trail: Array, i: int) -> bool:
    """Return whether token `i` came before, after the same two tokens and with the same peak."""
    for j in range(2, i):
        is_same = trail[j, 1] == trail[i, 1]
        for k in range(3 * is_same):
            is_same &= trail[j - k, 0] == trail[i - k, 0]
        if is_same:
            return True
    return False


@compiled
def count_looping_tokens(trail: Array, length: int) -> int:
    """Return how many tokens to drop from the end of a decoder that is stuck, or 0 if it is not.

    Each of the first `length` rows of `trail` begins with a token, and the frame at which its
    attention peaked. Speech that repeats itself moves on in time, so a token counts as a repeat
    only if its peak is the same too. A search can steer round any test for an exact period, but not
    round this.
    """
    fresh = surplus = 0
    for back in range(1, _REPEAT_WINDOW + 1):
        if back <= length and _is_repeat(trail, length - back):
            surplus = back
        else:
            fresh += 1
            if fresh == _MIN_FRESH_TOKENS:
                return 0
    return surplus


@inlined
def _weighted_ctc_score(ctc: Any, row: int, state: Array, token: int, last: int) -> float:
    """Return the weighted CTC prefix score of `token`, after a prefix that ends in `last`."""
    if not ctc.weight:
        return 0.0
    if token == ctc.probs.shape[1] - 1:
        return float(ctc.weight * math.log(ctc_prefix_final(state, ctc.lengths[row])))
    ratio = ctc_prefix_score(state, ctc.probs[row, token], ctc.lengths[row], token == last)
    return float(ctc.weight * math.log(ratio) if ratio > 0 else -np.inf)


@compiled
def label_sync_step(
    length: int,
    rows: Array,  # (A,): the utterances that are still active
    scores: Array,  # (A, K, V + 1): the networks' score for each hypothesis's next token
    candidates: Array,  # (A, K, C): the tokens to try
    trails: Array,  # (A, K, length or more, 2 or more), for `count_looping_tokens`
    ctc: Any,
    beams: Any,
    lexicon: Any,  # (trie, lm, params, work)
) -> None:
    """Replace each utterance's hypotheses by their best extensions, the finished ones last.

    `length` is the number of tokens so far. Afterwards, a hypothesis's `link` is the index of its
    parent.
    """
    trie, lm, params, work = lexicon
    tally, eos_id = work.tally[0], scores.shape[2] - 1
    for a in range(len(rows)):
        row = rows[a]
        hyps = beams.paths[row]
        ctc_states, new_states = ctc.states[length & 1, row], ctc.states[~length & 1, row]
        tally.count, tally.best, tally.cutoff = 0, -np.inf, beams.floors[row]
        for k in range(beams.num_active[row]):
            hyp = hyps[k]
            hyp.link, hyp.history, beams.last[k] = k, k, hyp.token  # None are merged.
            must_end = length >= beams.max_lengths[row] or (
                not ctc.weight and count_looping_tokens(trails[a, k], length) > 0
            )
            for rank in range(1 if must_end else candidates.shape[2]):
                token = as_int64(eos_id if must_end else candidates[a, k, rank])
                score = hyp.score + scores[a, k, token]
                if score + params.slack >= tally.cutoff:
                    previous = as_int64(hyp.token)
                    score += _weighted_ctc_score(ctc, row, ctc_states[k], token, previous)
                    token = _EOS if token == eos_id else token
                    _extend_hyp(work, trie, lm, params, hyp, token, score)
        count = _prune(work, work.beam)
        first, last = 0, count  # Active hypotheses fill from the front, and others from the back.
        for i in range(count):
            hyp = work.beam[i]
            token, parent = as_int64(eos_id if hyp.token == _EOS else hyp.token), hyp.link
            ctc_score = _weighted_ctc_score(ctc, row, ctc_states[parent], token, beams.last[parent])
            slot = last - 1 if token == eos_id else first
            first, last = first + (token != eos_id), last - (token == eos_id)
            hyps[slot], beams.gains[row, slot] = hyp, scores[a, parent, token] + ctc_score
            if ctc.weight and token != eos_id:
                probs, is_repeat = ctc.probs[row], token == beams.last[parent]
                state, new, frames = ctc_states[parent], new_states[slot], ctc.lengths[row]
                ctc_prefix_extend(state, probs[token], probs[eos_id], frames, is_repeat, new)
        beams.num_active[row], beams.counts[row] = first, count


@compiled
def transducer_step(
    rows: Array,  # (N,): each hypothesis's utterance, in ascending order
    hyps: Array,  # (N,)
    token_scores: Array,  # (N, V): what each token would add to its score
    floors: Array,  # (B,): the least score worth keeping
    lexicon: Any,  # (trie, lm, params, work)
    out: Array,
) -> int:
    """Write each utterance's best extensions by one token to `out`, and return their total count.
    An extension's `link` is the index of its parent."""
    trie, lm, params, work = lexicon
    tally, count = work.tally[0], 0
    for i in range(len(hyps)):
        if i == 0 or rows[i] != rows[i - 1]:
            tally.count, tally.best, tally.cutoff = 0, -np.inf, floors[rows[i]]
        hyp = hyps[i]
        hyp.link, hyp.history = i, i  # None are merged here.
        for token in range(token_scores.shape[1]):
            score = hyp.score + token_scores[i, token]
            if score + params.slack >= tally.cutoff:
                _extend_hyp(work, trie, lm, params, hyp, as_int64(token), score)
        if i == len(hyps) - 1 or rows[i] != rows[i + 1]:
            count += _prune(work, out[count:])
    return count
