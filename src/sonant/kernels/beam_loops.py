"""The loop of the beam search. `search.beam` lays out its arguments and reads its result."""

import math
from typing import Any

import numpy as np

from sonant.kernels.compiling import Array, compiled, inlined, whole
from sonant.kernels.ngram_loops import find, step

GAP = 0
"""The letter that parts words."""
NO_WORD, UNLISTED = -1, -2
"""In place of an entry of the trie: no word ends here, or one that was spelt freely does."""
THE_END = -2
"""In place of a token."""
_ROOT, _NO_TOKEN = 0, -1
_UNKNOWN_WORD, _END_OF_SENTENCE = 0, 2
_END_OF_WORD, _FIRST_LETTER = 2, 3  # In the spelling model.

Place = tuple[float, int, int, int]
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
def _mix(key: int, value: int) -> int:
    key = (key * 0x2545F4914F6CDD1D + value + 0x5BD1E995) * -0x61C8864680B583EB
    return key ^ key >> 31


@inlined
def _slot(work: Any, key: int, count: int) -> tuple[int, int]:
    """The key's slot, and the path in it or -1. A slot that no path claims is free, so the
    table never needs clearing."""
    slot = key >> 20 & len(work.table) - 1
    while work.table[slot] < count and work.next[work.table[slot]].slot == slot:
        if work.next[work.table[slot]].key == key:
            return slot, whole(work.table[slot])
        slot = slot + 1 & len(work.table) - 1
    return slot, -1


@inlined
def _largest(values: Array, count: int, rank: int) -> float:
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
def prune(work: Any, kept: Array) -> int:
    """Copy the paths that are in the beam to `kept`, which may be where they are."""
    tally, size = work.tally[0], len(work.beam)
    ties = tally.count
    if tally.count > size:
        for at in range(tally.count):
            work.scores[at] = work.next[at].score
        tally.cutoff = max(tally.cutoff, _largest(work.scores, tally.count, size - 1))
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
def _offer(work: Any, rules: Any, place: Place, token: int, link: int, ends: Any) -> None:
    """Add a path to the next beam, or merge it with the one that has the same future."""
    (score, node, state, history), tally = place, work.tally[0]
    if not (score >= tally.cutoff and np.isfinite(score)):
        return
    key = _mix(history if rules.distinct else state, node << 24 ^ token)
    slot, at = _slot(work, key, tally.count)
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
        tally.count = prune(work, work.next)
        for at in range(tally.count):
            work.next[at].slot = _slot(work, work.next[at].key, at)[0]
            work.table[work.next[at].slot] = at


@inlined
def _spell_freely(trie: Any, node: int, symbol: int) -> tuple[float, int]:
    """The spelling model's weighted score for the symbol, and the node that it leads to."""
    if not trie.spelling_weight:
        return 0.0, whole(trie.outside)
    log10, state = step(trie.spelling, whole(trie.spelling_state[node]), symbol)
    return trie.spelling_weight * log10, trie.outside + state


@inlined
def _end_word(trie: Any, lm: Any, rules: Any, place: Place, entry: int) -> Place:
    """Trade the smear that was paid for the word's true score."""
    score, node, state, history = place
    if entry == UNLISTED:
        word, name, bonus = _UNKNOWN_WORD, ~node, trie.spelt[node] + trie.unlisted_bonus
        bonus += _spell_freely(trie, node, whole(_END_OF_WORD))[0]
    else:
        word, name, bonus = trie.lm_word[entry], trie.word[entry], trie.bonus[entry]
    log10, state = step(lm, state, whole(word))
    score += rules.lm_weight * log10 + bonus - trie.smear[node]
    return score, whole(_ROOT), state, _mix(history, whole(name))


@inlined
def _spell(trie: Any, place: Place, token: int) -> Place:
    """Follow the token's letters, out of the trie if need be, which may cost everything."""
    score, node, state, history = place
    score -= trie.smear[node]
    for at in range(trie.starts[token], trie.starts[token + 1]):
        letter = whole(trie.letters[at])
        child = find(trie.letter, trie.children[node], trie.children[node + 1], letter)
        if child < 0:
            gain, child = _spell_freely(trie, node, letter + _FIRST_LETTER)
            score += trie.spelt[node] + trie.letter_scores[letter] + gain
            history = _mix(history, node << 24 ^ letter)
        node = child
    return score + trie.smear[node], node, state, history


@inlined
def enter(work: Any, trie: Any, lm: Any, rules: Any, path: Any, token: int, score: float) -> None:
    """Offer every way in which `path` can go on into a new token."""
    node, nothing = whole(path.node), len(trie.has_gap) - 1
    unit, copies = (nothing, 0) if token == THE_END else (rules.units[token], rules.copies[token])
    if unit < 0:  # A replabel.
        unit = rules.units[path.token] if path.token >= 0 else nothing
        unit = nothing if unit < 0 else unit
        if copies > 1 and trie.has_gap[unit]:  # Words cannot end between its copies.
            return
    is_parted = (token == THE_END or trie.has_gap[unit]) and trie.letter[node] != GAP
    first = last = 0  # The words that can end here. Before them comes the way that ends none.
    may_be_unlisted = False
    if is_parted and not (token == THE_END and rules.force_silence):
        first, last = trie.entries[node], trie.entries[node + 1]
        may_be_unlisted = first == last and trie.spelt[node] > -np.inf
    for way in range(first - 1, last + may_be_unlisted):
        place, before = (score, node, whole(path.state), path.history), whole(NO_WORD)
        if way >= first:
            if way < last and not trie.needs_gap[way]:
                continue
            before = way if way < last else UNLISTED
            place = _end_word(trie, lm, rules, place, before)
        elif is_parted:  # Only a phrase goes on over a gap.
            child = whole(trie.children[node])
            if child == trie.children[node + 1] or trie.letter[child] != GAP:
                continue
            place = score + trie.smear[child] - trie.smear[node], child, place[2], place[3]
        ending = stop = 0
        if token == THE_END:
            if place[1] != _ROOT:
                continue
            log10 = step(lm, place[2], whole(_END_OF_SENTENCE))[0]
            place = place[0] + rules.lm_weight * log10, place[1], place[2], place[3]
        else:
            for _ in range(copies):
                place = _spell(trie, place, whole(unit))
            if not place[0] + rules.slack > work.tally[0].cutoff:
                continue
            if trie.ends_without_gap and unit != nothing:  # As a word of phones does.
                ending, stop = trie.entries[place[1]], trie.entries[place[1] + 1]
        for entry in range(ending - 1, stop):
            if trie.needs_gap[entry] if entry >= ending else trie.is_dead_end[place[1]]:
                continue
            after = entry if entry >= ending else NO_WORD
            ended = _end_word(trie, lm, rules, place, entry) if entry >= ending else place
            _offer(work, rules, ended, token, path.link, (1, before, after))


@inlined
def _rank_tokens(frame: Array, trie: Any, rules: Any, work: Any) -> int:
    """List those that are worth trying, the likeliest first, and return their count."""
    top, count = -np.inf, 0
    for token in range(len(frame)):
        work.heard[token] = frame[token] + trie.token_scores[rules.units[token]]
        top = max(top, work.heard[token])
    for token in range(len(frame)):
        if work.heard[token] >= top - rules.token_threshold or token == rules.blank:
            at, count = count, count + 1
            while at and work.heard[work.tokens[at - 1]] < work.heard[token]:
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
            token = THE_END if is_over else work.tokens[turn]
            heard = 0.0 if is_over else work.heard[token]
            if best + heard + rules.slack + rules.reach < tally.cutoff:
                break
            may_gain = is_over or trie.has_gap[rules.units[token]] or trie.ends_without_gap
            is_silent = not is_over and not rules.copies[token]
            for at in range(count):
                path = beam[at]
                score = path.score + heard
                if len(transitions) and 0 < t < len(frames):
                    score += transitions[token, path.token]
                if is_silent or token == path.token:
                    place = score, whole(path.node), whole(path.state), path.history
                    _offer(work, rules, place, token, path.link, (0, NO_WORD, NO_WORD))
                    if is_silent or not rules.may_double:
                        continue
                if score + (rules.slack if may_gain else rules.boost) >= tally.cutoff:
                    enter(work, trie, lm, rules, path, token, score)
        if tally.count:  # If no path can go on, the beam waits for the next frame.
            count, best = prune(work, beam), tally.best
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
