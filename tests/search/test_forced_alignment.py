import itertools
import re

import numpy as np
import pytest

from sonant.search import forced_alignment
from sonant.search.forced_alignment import AsgAligner, CtcAligner, find_anchors
from sonant.search.scorers import AsgEmissions, AsgLabels, Emissions
from tests.helpers import posteriors

ALPHABET = " abcdefghijklmnop"


def some_words(count, seed):
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice(list(ALPHABET[1:]), rng.integers(3, 7))) for _ in range(count)]


def noisy_posteriors(words, wrong=0.0):
    """Posteriors in which a share of the letters are misheard, and each word's first frame."""
    rng, frames, starts = np.random.default_rng(0), ["_"], []
    for word in words:
        starts.append(len(frames))
        for letter in word:
            other = rng.choice(list(ALPHABET[1:]))
            frames += [{other: 0.8} | {letter: 0.2} if rng.random() < wrong else letter, "_"]
        frames += [" ", "_"]
    return posteriors(ALPHABET, *frames), starts


def align(frames, words):
    return CtcAligner(Emissions(frames), 0).align(
        [[[ALPHABET.index(letter) for letter in word]] for word in words]
    )


@pytest.mark.parametrize("seed", range(8))
def test_the_forced_path_is_the_best_of_all_that_spell_the_text(seed, monkeypatch):
    monkeypatch.setattr(forced_alignment, "_MISMATCH_COST", 1e6)
    monkeypatch.setattr(forced_alignment, "_PAUSE_IN_WORD_COST", 0)
    frames = np.log(np.random.default_rng(seed).dirichlet([1] * 3, 8)).astype("float32")
    words = [[[0, 0]], [[0, 1], [1]]]
    paths = [
        path
        for path in itertools.product(range(3), repeat=8)
        if [label for label, _ in itertools.groupby(path) if label != 2]
        in ([0, 0, 0, 1], [0, 0, 1])
    ]
    path = [2] * 8
    for token in itertools.chain(*CtcAligner(Emissions(frames), None).align(words).tokens):
        path[token.start : token.end] = [token.id] * (token.end - token.start)
    assert tuple(path) == max(paths, key=lambda path: frames[range(8), path].sum())


@pytest.mark.parametrize("cells", [0, 10**9], ids=["anchored", "whole"])
def test_a_planted_path_is_found_through_a_weak_model(cells, monkeypatch):
    monkeypatch.setattr(forced_alignment, "_MAX_UNBANDED_CELLS", cells)
    frames, starts = noisy_posteriors(words := some_words(300, 0), wrong=0.35)
    alignment = align(frames, words)
    assert (all(alignment.is_matched), alignment.mismatches) == (True, [])
    assert [tokens[0].start for tokens in alignment.tokens] == starts


def test_long_omissions_and_additions_disturb_nothing_else():
    spoken = some_words(2500, 0)
    frames, starts = noisy_posteriors(spoken, wrong=0.2)
    kept = [*range(100, 900), *range(1400, 2000), *range(2001, 2500)]
    ref_words = [spoken[i] for i in kept]
    ref_words[400:400] = extra = some_words(700, 1)
    alignment = align(frames, ref_words)
    assert not any(alignment.is_matched[400 : 400 + len(extra)])
    del alignment.tokens[400 : 400 + len(extra)], alignment.is_matched[400 : 400 + len(extra)]
    right = [
        tokens and tokens[0].start == starts[i]
        for tokens, i in zip(alignment.tokens, kept, strict=True)
    ]
    assert min(sum(map(bool, right)), sum(alignment.is_matched)) >= len(kept) - 4
    expected = [
        (1, starts[100]),
        (starts[500],) * 2,
        (starts[900], starts[1400]),
        starts[2000:2002],
    ]
    assert np.abs(np.subtract(alignment.mismatches, expected)).max() < 30


def test_a_wrong_word_is_flagged_and_still_timed():
    frames, starts = noisy_posteriors(["abc", "defg", "hij"])
    alignment = align(frames, ["abc", "pon", "hij"])
    assert alignment.is_matched == [True, False, True]
    assert alignment.mismatches == [(starts[1], starts[2] - 3)]
    assert starts[1] - 3 <= alignment.tokens[1][0].start < alignment.tokens[1][-1].end <= starts[2]


def test_words_that_cannot_be_spelt_or_fitted_get_no_tokens():
    frames, _ = noisy_posteriors(["abc", "de"])
    assert list(map(len, CtcAligner(Emissions(frames), 0).align([[[1, 2, 3]], []]).tokens)) == [
        3,
        0,
    ]
    assert not all(align(frames[:1], some_words(5, 0)).tokens)


def test_anchors_follow_a_text_that_repeats_itself():
    text = np.tile(np.random.default_rng(0).integers(0, 20, 2000), 6)
    hyp = np.where(np.random.default_rng(1).random(len(text)) < 0.2, 20, text)
    in_hyp, in_ref = find_anchors(hyp, text)
    assert (len(in_hyp) > 1000, np.mean(in_hyp == in_ref) > 0.99) == (True, True)
    assert [len(positions) for positions in find_anchors(text[:0], text)] == [0, 0]


@pytest.mark.parametrize("seed", range(8))
def test_with_transitions_too_the_forced_path_is_the_best(seed, monkeypatch):
    monkeypatch.setattr(forced_alignment, "_MISMATCH_COST", 1e6)
    rng = np.random.default_rng(seed)
    frames, transitions = (rng.normal(size=(rows, 4)).astype("float32") for rows in (7, 4))
    paths = [
        path
        for path in itertools.product(range(4), repeat=7)
        if re.fullmatch("0*1+3+0*2+0*", "".join(map(str, path)))
    ]
    # The path starts as if from silence.
    best = max(
        paths,
        key=lambda path: frames[range(7), path].sum() + transitions[path, (0, *path[:-1])].sum(),
    )
    alignment = AsgAligner(AsgEmissions(frames, transitions, AsgLabels(3, 0, 1))).align(
        [[[1, 1]], [[2]]]
    )
    assert [token.start for tokens in alignment.tokens for token in tokens] == [
        best.index(label) for label in (1, 3, 2)
    ]
