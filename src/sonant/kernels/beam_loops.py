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
_ROOT, _NO_TOKEN, _THE_END = 0, -1, -2
_UNKNOWN_WORD, _END_OF_SENTENCE = 0, 2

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
TALLY = np.dtype([("count", "i8"), ("best", "f8"), ("cutoff", "f8")])
LINK = np.dtype([(name, "i4") for name in ("previous", "token", "start", "before", "after")])


@inlined
def _mix(key: int, value: int) -> int:
    key = (key ^ value) * -0x61C8864680B583EB + 1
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
def _prune(work: Any, kept: Array) -> int:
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
def _offer(work: Any, rules: Any) -> None:
    """Add the draft to the next beam, or merge it with the path that has the same future."""
    path, tally = work.draft[0], work.tally[0]
    if not (path.score >= tally.cutoff and np.isfinite(path.score)):
        return
    past = path.history if rules.distinct else whole(path.state)
    path.key = _mix(_mix(past, whole(path.node) << 32), whole(path.token))
    path.slot, same = _slot(work, path.key, tally.count)
    score = path.score
    if same < 0:
        work.table[path.slot], work.next[tally.count] = tally.count, path
        tally.count += 1
    else:
        other = work.next[same].score
        if score > other:
            work.next[same] = path
        if rules.logadd:
            score = max(score, other) + math.log1p(math.exp(-abs(score - other)))
            work.next[same].score = score
    if score > tally.best:
        tally.best, tally.cutoff = score, max(tally.cutoff, score - rules.threshold)
    if tally.count == len(work.next):
        tally.count = _prune(work, work.next)
        for at in range(tally.count):
            work.next[at].slot = _slot(work, work.next[at].key, at)[0]
            work.table[work.next[at].slot] = at


@inlined
def _end_word(draft: Any, trie: Any, lm: Any, rules: Any, node: int, entry: int) -> None:
    """Trade the smear that was paid for the word's true score."""
    if entry == UNLISTED:
        word, name, bonus = _UNKNOWN_WORD, ~node, trie.spelt[node] + trie.unlisted_bonus
    else:
        word, name, bonus = trie.lm_word[entry], trie.word[entry], trie.bonus[entry]
    log10, draft.state = step(lm, whole(draft.state), whole(word))
    draft.score += rules.lm_weight * log10 + bonus - trie.smear[node]
    draft.history, draft.node = _mix(draft.history, whole(name)), _ROOT


@inlined
def _spell(draft: Any, trie: Any, token: int) -> bool:
    """Follow the token's letters, out of the trie if need be. False if that is not allowed."""
    node, outside = whole(draft.node), len(trie.letter) - 1
    for at in range(trie.starts[token], trie.starts[token + 1]):
        letter = whole(trie.letters[at])
        child = find(trie.letter, trie.children[node], trie.children[node + 1], letter)
        if child < 0:
            draft.score += trie.spelt[node] + trie.letter_scores[letter]
            if draft.score == -np.inf:
                return False
            draft.history, child = _mix(_mix(draft.history, node), letter), outside
        node = child
    draft.score += trie.smear[node] - trie.smear[draft.node]
    draft.node = node
    return True


@inlined
def _extend(work: Any, trie: Any, lm: Any, rules: Any, path: Any, token: int, score: float) -> None:
    """Offer every way in which `path` can go on with `token`."""
    draft, tally, node = work.draft[0], work.tally[0], whole(path.node)
    is_new = token == _THE_END or (token != rules.blank and token != path.token)
    has_gap = is_new and (token == _THE_END or trie.has_gap[token])
    first = last = 0  # The words that can end here. Before them comes the way that ends none.
    may_be_unlisted = False
    if has_gap and trie.letter[node] != GAP and not (token == _THE_END and rules.force_silence):
        first, last = trie.entries[node], trie.entries[node + 1]
        may_be_unlisted = first == last and trie.spelt[node] > -np.inf
    for way in range(first - 1, last + may_be_unlisted):
        work.draft[0] = path
        draft.score, draft.token, draft.is_new = score, token, is_new
        draft.before = draft.after = NO_WORD
        if way >= first:
            if way < last and not trie.needs_gap[way]:
                continue
            draft.before = way if way < last else UNLISTED
            _end_word(draft, trie, lm, rules, node, whole(draft.before))
        elif has_gap and trie.letter[node] != GAP:  # Only a phrase goes on over a gap.
            child = trie.children[node]
            if child == trie.children[node + 1] or trie.letter[child] != GAP:
                continue
            draft.node, draft.score = child, score + trie.smear[child] - trie.smear[node]
        ending = stop = 0
        if token == _THE_END:
            if draft.node != _ROOT:
                continue
            draft.score += (
                rules.lm_weight * step(lm, whole(draft.state), whole(_END_OF_SENTENCE))[0]
            )
        elif is_new:
            if not _spell(draft, trie, token) or draft.score + rules.slack < tally.cutoff:
                continue
            ending, stop = trie.entries[draft.node], trie.entries[draft.node + 1]
        work.draft[1] = draft
        reached = whole(draft.node)
        for entry in range(ending - 1, stop):  # Phones end a word with no gap after them.
            if entry >= ending:
                if trie.needs_gap[entry]:
                    continue
                work.draft[0] = work.draft[1]
                draft.after = entry
                _end_word(draft, trie, lm, rules, reached, whole(entry))
            elif trie.is_dead_end[reached]:
                continue
            _offer(work, rules)


@compiled
def search(frames: Array, transitions: Array, trie: Any, lm: Any, rules: Any, work: Any) -> int:
    """Leave the finished paths at the start of `work.beam`, and return their count."""
    tally, beam, tokens = work.tally[0], work.beam, work.tokens
    beam[0].state, beam[0].token, beam[0].link = rules.start, _NO_TOKEN, -1
    count, links, best = 1, 0, 0.0
    for t in range(len(frames) + 1):
        tally.count, tally.best, tally.cutoff = 0, -np.inf, -np.inf
        left, top = 0, -np.inf
        for token in range(frames.shape[1] if t < len(frames) else 0):
            work.heard[token] = frames[t, token] + trie.token_scores[token]
            top = max(top, work.heard[token])
        for token in range(frames.shape[1] if t < len(frames) else 0):
            tokens[left] = token
            left += work.heard[token] + rules.slack + rules.reach >= top - rules.threshold
        # The likeliest tokens go first: they raise the cutoff, which then rules out the others.
        for turn in range(left if t < len(frames) else 1):
            token, heard = _THE_END, 0.0
            if t < len(frames):
                chosen = turn
                for at in range(turn + 1, left):
                    chosen = at if work.heard[tokens[at]] > work.heard[tokens[chosen]] else chosen
                token, tokens[chosen] = tokens[chosen], tokens[turn]
                heard = work.heard[token]
            slack = rules.slack if token != rules.blank else 0.0
            if best + heard + rules.slack + rules.reach < tally.cutoff:
                break
            for at in range(count):
                score = beam[at].score + heard
                if len(transitions) and 0 < t < len(frames):
                    score += transitions[token, beam[at].token]
                if score + slack >= tally.cutoff:
                    _extend(work, trie, lm, rules, beam[at], whole(token), score)
        if tally.count:  # If no path can go on, the beam waits for the next frame.
            count, best = _prune(work, beam), tally.best
            for at in range(count):
                path = beam[at]
                if path.is_new:
                    link = work.links[links]
                    link.previous, link.token, link.start = path.link, path.token, t
                    link.before, link.after = path.before, path.after
                    path.link, links = links, links + 1
    return count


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
