import itertools
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from sonant.kernels import beam_search
from sonant.kernels.beam_search import count_looping_tokens


def follow(probs, tokens):
    """The log of the prefix's probability, and of that of its being the whole text."""
    frames, total = probs.shape[1], 0.0
    beam_search.ctc_prefix_init(probs[-1], frames, state := np.empty((2, frames + 1)))
    for last, token in itertools.pairwise([-1, *tokens]):
        if not beam_search.ctc_prefix_score(state, probs[token], frames, token == last):
            return -np.inf, -np.inf
        arguments = probs[token], probs[-1], frames, token == last
        total += np.log(beam_search.ctc_prefix_extend(state.copy(), *arguments, state))
    return total, total + np.log(beam_search.ctc_prefix_final(state, frames))


def test_prefix_scores_equal_the_enumerated_paths():
    probs = np.random.default_rng(0).dirichlet(np.ones(3), 6).T.astype("float32").copy()
    begun, whole = defaultdict(float), defaultdict(float)
    for path in itertools.product(range(3), repeat=6):
        text = tuple(token for token, _ in itertools.groupby(path) if token != 2)
        whole[text] += (mass := probs[path, range(6)].astype(float).prod())
        for length in range(len(text) + 1):
            begun[text[:length]] += mass
    for length in range(8):
        for text in itertools.product(range(2), repeat=length):
            expected = begun[text], whole[text]
            assert np.exp(follow(probs, text)) == pytest.approx(expected, rel=1e-5, abs=1e-30)


def test_a_long_text_scores_as_the_ctc_loss_does_far_below_the_range_of_a_float():
    torch.manual_seed(0)
    text = torch.randint(20, (1, 900))
    path = torch.stack([text[0], *[torch.full((900,), 20)] * 2], dim=1).flatten()
    log_probs = (torch.randn(2700, 21) + 3 * F.one_hot(path)).log_softmax(dim=1)
    expected = -F.ctc_loss(log_probs.double(), text, [2700], [900], 20, reduction="sum").item()
    assert expected < -1000
    assert follow(log_probs.exp().T.numpy().copy(), text[0].tolist())[1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "peaks", "surplus"),
    [
        ("x" + "one " * 5 + "on", [0, *[5, 6, 7, 8] * 5, 5, 6], 16),
        ("x" + "one " * 5 + "on", range(23), 0),  # It was said five times.
        ("x" + "one " * 3, [5] * 13, 0),
        ("one two one one two two one two one one one two", [5] * 47, 20),  # It has no period.
        ("the attention says nothing of where the speech is", [5] * 49, 0),
        ("x" + "a" * 19, [3] * 20, 16),
    ],
)
def test_a_loop_is_a_repeat_that_listens_to_the_same_frames(text, peaks, surplus):
    trail = np.array([list(map(ord, text)), peaks], float).T.copy()
    assert count_looping_tokens(trail, len(text)) == surplus
