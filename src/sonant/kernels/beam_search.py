"""The loop of the beam search. `search.beam` lays out its arguments and reads its result.

CTC prefix scores (Graves, 2008), for a search that goes a token at a time.

A prefix's state is (2, T + 1): the probability that the first t frames spell it, ending in its last
token and ending in a blank. Both are divided by the prefix's own probability, ψ. That keeps them in
range with no logarithms, and makes the score of a next token one dot product.

Telling a decoder that is stuck from speech that repeats itself.

A token is stale if it was written before, after the same two tokens and with the attention's peak
on the same frame. A search can steer round any test for an exact period, but not round this.

One step of the search that goes a token at a time. `search.stepping` lays out its arguments.

Words are followed, and the beam is kept, just as in the search that goes a frame at a time.

One round of the transducer's search, which follows words as the other searches do.
"""

import math
from typing import Any

import numpy as np
from numba import njit

from sonant.kernels.ngram import binary_search, lm_step
from sonant.kernels.runtime.jit import JIT_OPTIONS, Array, as_int64, compiled, inlined, with_cache

SPACE = 0
"""The letter that parts words."""
NO_WORD, UNLISTED = -1, -2
"""In place of an entry of the trie: no word ends here, or one that was spelt freely does."""
_EOS = -2
"""In place of a token."""
_ROOT, _NO_TOKEN = 0, -1
_UNKNOWN_WORD, _END_OF_SENTENCE = 0, 2
_END_OF_WORD, _FIRST_LETTER = 2, 3  # In the spelling model.

_HypState = tuple[float, int, int, int]
"""A score, a node of the trie, a state of the LM and a history."""

PATH = np.dtype(
    [
        ("score", "f8"),  # With the smear of its node paid in advance.
        ("history", "i8"),  # A hash of its words, if paths with other words are kept apart.
        ("key", "i8"),
        ("node", "i4"),
        ("state", "i4"),
        ("token", "i4"),
        ("link", "i4"),
        ("before", "i4"),  # The words that end before and after a token that it has just entered.
        ("after", "i4"),
        ("is_new", "i4"),
        ("slot", "i4"),
    ]
)
TALLY = np.dtype(
    [
        *(("count", "i8"), ("best", "f8"), ("cutoff", "f8")),  # Of the next beam.
        *(("frames", "i8"), ("kept", "i8"), ("links", "i8"), ("lead", "f8")),  # Of the search.
    ]
)
LINK = np.dtype([(name, "i4") for name in ("previous", "token", "start", "before", "after")])


@inlined
def _hash(key: int, value: int) -> int:
    key = (key * 0x2545F4914F6CDD1D + value + 0x5BD1E995) * -0x61C8864680B583EB
    return key ^ key >> 31


@inlined
def _find_slot(work: Any, key: int, count: int) -> tuple[int, int]:
    """The key's slot, and the path in it or -1. A slot that no path claims is free, so the
    table never needs clearing."""
    slot = key >> 20 & len(work.table) - 1
    while work.table[slot] < count and work.next[work.table[slot]].slot == slot:
        if work.next[work.table[slot]].key == key:
            return slot, as_int64(work.table[slot])
        slot = slot + 1 & len(work.table) - 1
    return slot, -1


@inlined
def _quickselect(values: Array, count: int, rank: int) -> float:
    """Hoare's selection, with rank 0 the largest."""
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
    """Copy the paths that are in the beam to `kept`, which may be where they are."""
    tally, size = work.tally[0], len(work.beam)
    ties = tally.count
    if tally.count > size:
        for at in range(tally.count):
            work.scores[at] = work.next[at].score
        tally.cutoff = max(tally.cutoff, _quickselect(work.scores, tally.count, size - 1))
        ties = size
        for at in range(size):
            ties -= work.scores[at] > tally.cutoff
    count = 0
    for at in range(tally.count):
        ties -= work.next[at].score == tally.cutoff
        if work.next[at].score > tally.cutoff or (
            work.next[at].score == tally.cutoff and ties >= 0
        ):
            kept[count] = work.next[at]
            count += 1
    return count


@inlined
def _add_hyp(work: Any, rules: Any, place: _HypState, token: int, link: int, ends: Any) -> None:
    """Add a path to the next beam, or merge it with the one that has the same future."""
    (score, node, state, history), tally = place, work.tally[0]
    if not (score >= tally.cutoff and np.isfinite(score)):
        return
    key = _hash(history if rules.distinct else state, node << 24 ^ token)
    slot, at = _find_slot(work, key, tally.count)
    other = work.next[at].score if at >= 0 else -np.inf
    if at < 0:
        work.table[slot], at, tally.count = tally.count, tally.count, tally.count + 1
    path = work.next[at]
    if score > other:
        path.score, path.node, path.state, path.history = place
        path.key, path.slot, path.token, path.link = key, slot, token, link
        path.is_new, path.before, path.after = ends
    if rules.logadd:
        path.score = max(score, other) + math.log1p(math.exp(-abs(score - other)))
    if path.score > tally.best:
        tally.best, tally.cutoff = path.score, max(tally.cutoff, path.score - rules.threshold)
    if tally.count == len(work.next):
        tally.count = _prune(work, work.next)
        for at in range(tally.count):
            work.next[at].slot = _find_slot(work, work.next[at].key, at)[0]
            work.table[work.next[at].slot] = at


@inlined
def _score_oov_letter(trie: Any, node: int, symbol: int) -> tuple[float, int]:
    """The spelling model's weighted score for the symbol, and the node that it leads to."""
    if not trie.spelling_weight:
        return 0.0, as_int64(trie.oov_node)
    log10, state = lm_step(trie.spelling, as_int64(trie.spelling_state[node]), symbol)
    return trie.spelling_weight * log10, trie.oov_node + state


@inlined
def _end_word(trie: Any, lm: Any, rules: Any, place: _HypState, entry: int) -> _HypState:
    """Trade the smear that was paid for the word's true score."""
    score, node, state, history = place
    if entry == UNLISTED:
        word, name, bonus = _UNKNOWN_WORD, ~node, trie.oov_score[node] + trie.oov_bonus
        bonus += _score_oov_letter(trie, node, as_int64(_END_OF_WORD))[0]
    else:
        word, name, bonus = trie.lm_word[entry], trie.word[entry], trie.bonus[entry]
    log10, state = lm_step(lm, state, as_int64(word))
    score += rules.lm_weight * log10 + bonus - trie.smear[node]
    return score, as_int64(_ROOT), state, _hash(history, as_int64(name))


@inlined
def _follow_letters(trie: Any, place: _HypState, token: int) -> _HypState:
    """Follow the token's letters, out of the trie if need be, which may cost everything."""
    score, node, state, history = place
    score -= trie.smear[node]
    for at in range(trie.starts[token], trie.starts[token + 1]):
        letter = as_int64(trie.letters[at])
        child = binary_search(trie.letter, trie.children[node], trie.children[node + 1], letter)
        if child < 0:
            gain, child = _score_oov_letter(trie, node, letter + _FIRST_LETTER)
            score += trie.oov_score[node] + trie.letter_scores[letter] + gain
            history = _hash(history, node << 24 ^ letter)
        node = child
    return score + trie.smear[node], node, state, history


@inlined
def _extend_hyp(
    work: Any, trie: Any, lm: Any, rules: Any, path: Any, token: int, score: float
) -> None:
    """Offer every way in which `path` can go on into a new token."""
    node, nothing = as_int64(path.node), len(trie.has_space) - 1
    unit, copies = (nothing, 0) if token == _EOS else (rules.token_ids[token], rules.repeats[token])
    if unit < 0:  # A replabel.
        unit = rules.token_ids[path.token] if path.token >= 0 else nothing
        unit = nothing if unit < 0 else unit
        if copies > 1 and trie.has_space[unit]:  # Words cannot end between its copies.
            return
    is_parted = (token == _EOS or trie.has_space[unit]) and trie.letter[node] != SPACE
    first = last = 0  # The words that can end here. Before them comes the way that ends none.
    may_be_unlisted = False
    if is_parted and not (token == _EOS and rules.force_silence):
        first, last = trie.entries[node], trie.entries[node + 1]
        may_be_unlisted = first == last and trie.oov_score[node] > -np.inf
    for way in range(first - 1, last + may_be_unlisted):
        place, before = (score, node, as_int64(path.state), path.history), as_int64(NO_WORD)
        if way >= first:
            if way < last and not trie.needs_space[way]:
                continue
            before = way if way < last else UNLISTED
            place = _end_word(trie, lm, rules, place, before)
        elif is_parted:  # Only a phrase goes on over a gap.
            child = as_int64(trie.children[node])
            if child == trie.children[node + 1] or trie.letter[child] != SPACE:
                continue
            place = score + trie.smear[child] - trie.smear[node], child, place[2], place[3]
        ending = stop = 0
        if token == _EOS:
            if place[1] != _ROOT:
                continue
            log10 = lm_step(lm, place[2], as_int64(_END_OF_SENTENCE))[0]
            place = place[0] + rules.lm_weight * log10, place[1], place[2], place[3]
        else:
            for _ in range(copies):
                place = _follow_letters(trie, place, as_int64(unit))
            if not place[0] + rules.slack > work.tally[0].cutoff:
                continue
            if trie.ends_without_space and unit != nothing:  # As a word of phones does.
                ending, stop = trie.entries[place[1]], trie.entries[place[1] + 1]
        for entry in range(ending - 1, stop):
            if trie.needs_space[entry] if entry >= ending else trie.is_dead_end[place[1]]:
                continue
            after = entry if entry >= ending else NO_WORD
            ended = _end_word(trie, lm, rules, place, entry) if entry >= ending else place
            _add_hyp(work, rules, ended, token, path.link, (1, before, after))


@inlined
def _rank_tokens(frame: Array, trie: Any, rules: Any, work: Any) -> int:
    """List those that are worth trying, the likeliest first, and return their count."""
    top, count = -np.inf, 0
    for token in range(len(frame)):
        work.frame_scores[token] = frame[token] + trie.token_scores[rules.token_ids[token]]
        top = max(top, work.frame_scores[token])
    for token in range(len(frame)):
        if work.frame_scores[token] >= top - rules.token_threshold or token == rules.blank:
            at, count = count, count + 1
            while at and work.frame_scores[work.tokens[at - 1]] < work.frame_scores[token]:
                work.tokens[at], at = work.tokens[at - 1], at - 1
            work.tokens[at] = token
    return count


@compiled
def search(
    frames: Array, transitions: Array, trie: Any, lm: Any, rules: Any, work: Any, ends: bool
) -> int:
    """Go on through the frames that `work` has not seen, and finish the paths if the utterance
    `ends`. Leave them at the start of `work.beam`, and return their count."""
    tally, beam = work.tally[0], work.beam
    if not tally.frames:
        beam[0].state, beam[0].token, beam[0].link, tally.kept = rules.start, _NO_TOKEN, -1, 1
    count, links, best = tally.kept, tally.links, tally.lead
    for t in range(tally.frames, len(frames) + ends):
        tally.count, tally.best, tally.cutoff = 0, -np.inf, -np.inf
        is_over = t == len(frames)
        # The likeliest tokens raise the cutoff, which then rules out the others.
        for turn in range(1 if is_over else _rank_tokens(frames[t], trie, rules, work)):
            token = _EOS if is_over else work.tokens[turn]
            heard = 0.0 if is_over else work.frame_scores[token]
            if best + heard + rules.slack + rules.transition_slack < tally.cutoff:
                break
            may_gain = is_over or trie.has_space[rules.token_ids[token]] or trie.ends_without_space
            is_silent = not is_over and not rules.repeats[token]
            for at in range(count):
                path = beam[at]
                score = path.score + heard
                if len(transitions) and 0 < t < len(frames):
                    score += transitions[token, path.token]
                if is_silent or token == path.token:
                    place = score, as_int64(path.node), as_int64(path.state), path.history
                    _add_hyp(work, rules, place, token, path.link, (0, NO_WORD, NO_WORD))
                    if is_silent or not rules.may_double:
                        continue
                if score + (rules.slack if may_gain else rules.boost) >= tally.cutoff:
                    _extend_hyp(work, trie, lm, rules, path, token, score)
        if tally.count:  # If no path can go on, the beam waits for the next frame.
            count, best = _prune(work, beam), tally.best
            for at in range(count):
                path = beam[at]
                if path.is_new:
                    link = work.links[links]
                    link.previous, link.token, link.start = path.link, path.token, t
                    link.before, link.after = path.before, path.after
                    path.link, links = links, links + 1
    tally.frames, tally.kept, tally.links, tally.lead = len(frames), count, links, best
    return int(count)


@compiled
def trace(frames: Array, blank: int, links: Array, last: int, out: Array) -> int:
    """Write a path's tokens at the end of `out`, and return the row of the first. A row has the
    token, its start, end and best score, and the words that end before and after it."""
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


MIN_LOG_PROB = -80.0
"""Emissions are raised to this, and states below the next are dropped, so no number is denormal."""
_MIN_PROB = 1e-250


@compiled
def ctc_prefix_init(blanks: Array, frames: int, state: Array) -> None:
    """Of the empty prefix."""
    state[0, 0], state[1, 0] = 0.0, 1.0
    for t in range(frames):
        blank = state[1, t] * blanks[t]
        state[0, t + 1], state[1, t + 1] = 0.0, blank if blank > _MIN_PROB else 0.0


@with_cache(njit, fastmath={"reassoc", "contract"}, **JIT_OPTIONS)
def ctc_prefix_score(state: Array, heard: Array, frames: int, is_repeat: bool) -> float:
    """ψ(prefix + token) / ψ(prefix), where `heard` has the token's probability in each frame."""
    total, share = 0.0, 0.0 if is_repeat else 1.0
    for t in range(frames):
        total += (state[1, t] + share * state[0, t]) * heard[t]
    return total


@compiled
def ctc_prefix_final(state: Array, frames: int) -> float:
    """The same for the end, which is never quite impossible."""
    return float(max(state[0, frames] + state[1, frames], _MIN_PROB))


@compiled
def ctc_prefix_extend(
    state: Array, heard: Array, blanks: Array, frames: int, is_repeat: bool, new: Array
) -> float:
    """Write the state of prefix + token in `new`, and return its `gain`."""
    gained = ctc_prefix_score(state, heard, frames, is_repeat)
    share, scale = 0.0 if is_repeat else 1.0, 1 / gained if gained > 0 else 0.0
    token = blank = new[0, 0] = new[1, 0] = 0.0
    for t in range(frames):
        entering = (state[1, t] + share * state[0, t]) * scale
        token, blank = (token + entering) * heard[t], (blank + token) * blanks[t]
        token, blank = token if token > _MIN_PROB else 0.0, blank if blank > _MIN_PROB else 0.0
        new[0, t + 1], new[1, t + 1] = token, blank
    return float(gained)


_REPEAT_WINDOW, _MIN_FRESH_TOKENS = 20, 5


@inlined
def _is_repeat(trail: Array, at: int) -> bool:
    for before in range(2, at):
        is_same = trail[before, 1] == trail[at, 1]
        for back in range(3 * is_same):
            is_same &= trail[before - back, 0] == trail[at - back, 0]
        if is_same:
            return True
    return False


@compiled
def count_looping_tokens(trail: Array, length: int) -> int:
    """If nearly all the recent tokens are stale, how many to drop to be rid of those; or else 0.
    Each of the first `length` rows of `trail` begins with a token and its peak."""
    fresh = surplus = 0
    for back in range(1, _REPEAT_WINDOW + 1):
        if back <= length and _is_repeat(trail, length - back):
            surplus = back
        elif (fresh := fresh + 1) == _MIN_FRESH_TOKENS:
            return 0
    return surplus


@inlined
def _weighted_ctc_score(ctc: Any, row: int, state: Array, token: int, last: int) -> float:
    """The weighted score that CTC gives the token."""
    if not ctc.weight:
        return 0.0
    if token == ctc.probs.shape[1] - 1:
        return float(ctc.weight * math.log(ctc_prefix_final(state, ctc.lengths[row])))
    gained = ctc_prefix_score(state, ctc.probs[row, token], ctc.lengths[row], token == last)
    return float(ctc.weight * math.log(gained) if gained > 0 else -np.inf)


@compiled
def label_sync_step(
    length: int,
    owners: Array,  # (A,) the utterances that are still going
    scores: Array,  # (A, K, V + 1) from the networks
    candidates: Array,  # (A, K, C) the tokens to try
    trails: Array,  # (A, K, length or more, 2 or more), for `looped`
    ctc: Any,
    beams: Any,
    words: Any,
) -> None:
    """Replace each utterance's paths with their best extensions, those that have ended last.
    A path's `link` is the place of its parent."""
    trie, lm, rules, work = words
    tally, end = work.tally[0], scores.shape[2] - 1
    for a in range(len(owners)):
        row = owners[a]
        paths, before, after = (
            beams.paths[row],
            ctc.states[length & 1, row],
            ctc.states[~length & 1, row],
        )
        tally.count, tally.best, tally.cutoff = 0, -np.inf, beams.floors[row]
        for k in range(beams.num_active[row]):
            path = paths[k]
            path.link, path.history, beams.last[k] = k, k, path.token  # No two paths are merged.
            must_end = length >= beams.max_lengths[row] or (
                not ctc.weight and count_looping_tokens(trails[a, k], length) > 0
            )
            for turn in range(1 if must_end else candidates.shape[2]):
                token = as_int64(end if must_end else candidates[a, k, turn])
                score = path.score + scores[a, k, token]
                if score + rules.slack >= tally.cutoff:
                    score += _weighted_ctc_score(ctc, row, before[k], token, as_int64(path.token))
                    _extend_hyp(work, trie, lm, rules, path, _EOS if token == end else token, score)
        count = _prune(work, work.beam)
        first, last = 0, count
        for at in range(count):
            path = work.beam[at]
            token, parent = as_int64(end if path.token == _EOS else path.token), path.link
            gained = _weighted_ctc_score(ctc, row, before[parent], token, beams.last[parent])
            place = last - 1 if token == end else first
            first, last = first + (token != end), last - (token == end)
            paths[place], beams.gains[row, place] = path, scores[a, parent, token] + gained
            if ctc.weight and token != end:
                heard, is_repeat = ctc.probs[row], token == beams.last[parent]
                ctc_prefix_extend(
                    before[parent],
                    heard[token],
                    heard[end],
                    ctc.lengths[row],
                    is_repeat,
                    after[place],
                )
        beams.num_active[row], beams.counts[row] = first, count


@compiled
def transducer_step(
    owners: Array,  # (N,) each path's utterance, in order
    paths: Array,  # (N,)
    gains: Array,  # (N, V) what each token would add to it
    floors: Array,  # (B,) the least score worth keeping
    words: Any,
    out: Array,
) -> int:
    """Write each utterance's best paths with one more token, and return their count. A path's
    `link` is the place of its parent."""
    trie, lm, rules, work = words
    tally, count = work.tally[0], 0
    for at in range(len(paths)):
        if at == 0 or owners[at] != owners[at - 1]:
            tally.count, tally.best, tally.cutoff = 0, -np.inf, floors[owners[at]]
        path = paths[at]
        path.link, path.history = at, at  # No two paths are merged here.
        for token in range(gains.shape[1]):
            score = path.score + gains[at, token]
            if score + rules.slack >= tally.cutoff:
                _extend_hyp(work, trie, lm, rules, path, as_int64(token), score)
        if at == len(paths) - 1 or owners[at] != owners[at + 1]:
            count += _prune(work, out[count:])
    return count
