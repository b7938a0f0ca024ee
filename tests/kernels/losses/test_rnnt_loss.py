import itertools

import pytest
import torch

from sonant.kernels.losses.rnnt_loss import rnnt_log_likelihood, rnnt_log_likelihood_torch

SIZES = [(4, 2), (1, 3), (2, 5), (3, 0), (1, 0)]
FRAMES, TOKENS = torch.tensor(SIZES).T


def enumerated(arcs, frames, tokens):
    totals = []
    for writes in itertools.combinations(range(frames - 1 + tokens), tokens):
        t = u = total = 0
        for step in range(frames + tokens):
            total += arcs[t, u, int(step in writes)]
            t, u = t + (step not in writes), u + (step in writes)
        totals.append(total)
    return torch.stack(totals).logsumexp(0)


@pytest.fixture
def arcs():
    torch.manual_seed(0)
    return torch.randn(len(SIZES), 4, 6, 2, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("version", [rnnt_log_likelihood, rnnt_log_likelihood_torch])
def test_the_sum_and_the_shares_equal_the_enumerated_alignments(version, arcs):
    expected = torch.stack([enumerated(row, *size) for row, size in zip(arcs, SIZES, strict=True)])
    padded = arcs.detach().clone()
    for row, (frames, tokens) in zip(padded, SIZES, strict=True):
        row[frames:] = row[:, tokens + 1 :] = torch.nan
    totals, posteriors = version(padded, FRAMES, TOKENS)
    torch.testing.assert_close(totals, expected)
    torch.testing.assert_close(posteriors, torch.autograd.grad(expected.sum(), arcs)[0])


@pytest.mark.parametrize("version", [rnnt_log_likelihood, rnnt_log_likelihood_torch])
def test_gradients_match_finite_differences(version, arcs):
    assert torch.autograd.gradcheck(lambda x: version(x, FRAMES, TOKENS)[0], arcs, fast_mode=True)
