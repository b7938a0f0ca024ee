"""The CTC-CRF loss against an enumeration of every path."""

import itertools

import pytest
import torch

from sonant.kernels.losses.crf_loss import crf_loss
from sonant.kernels.losses.ctc_loss import ctc_loss
from sonant.utils.parallel import torch_threads


def enumerated(log_probs, target, trigram):
    blank, scores, is_target = trigram.size(2), [], []
    for path in itertools.product(range(blank + 1), repeat=len(log_probs)):
        tokens = [token for token, _ in itertools.groupby(path) if token != blank]
        context = [blank, blank, *tokens]
        lm = sum(trigram[ngram] for ngram in zip(context, context[1:], tokens, strict=False))
        scores.append(log_probs[range(len(path)), path].sum() + lm)
        is_target.append(tokens == target)
    scores = torch.stack(scores)
    return scores.logsumexp(0) - scores[torch.tensor(is_target)].logsumexp(0)


def losses(log_probs, lengths, targets, trigram, **options):
    flat = torch.tensor([*itertools.chain(*targets)], dtype=torch.long)
    counts = torch.tensor([*map(len, targets)])
    return crf_loss(log_probs, torch.tensor(lengths), flat, counts, trigram, **options)


@pytest.mark.parametrize(
    ("tokens", "lengths", "targets"),
    [
        (3, [5, 1, 4, 5], [[0, 0, 1], [2], [], [1, 1, 1]]),
        (1, [6], [[0, 0]]),
        (17, [2, 2], [[16, 15], [16]]),
    ],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_the_loss_and_its_gradient_are_those_of_enumeration(tokens, lengths, targets, threads):
    torch.manual_seed(tokens)
    logits = torch.randn(len(lengths), max(lengths), tokens + 1, requires_grad=True)
    trigram = torch.randn(tokens + 1, tokens + 1, tokens)
    with torch_threads(threads):
        actual = losses(logits.log_softmax(2), lengths, targets, trigram, beam=0.0)
    rows = zip(logits.double().log_softmax(2), lengths, targets, strict=True)
    expected = torch.stack([enumerated(row[:n], y, trigram.double()) for row, n, y in rows]).float()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    weights = torch.randn(len(lengths))
    gradients = (torch.autograd.grad(x @ weights, logits) for x in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_with_no_lm_it_is_ctc_however_long_the_utterance():
    torch.manual_seed(0)
    log_probs, target = (4 * torch.randn(1, 2000, 21)).log_softmax(2), torch.randint(20, [300])
    actual = losses(log_probs, [2000], [target.tolist()], torch.zeros(21, 21, 20), beam=0.0)
    expected = ctc_loss(log_probs, torch.tensor([2000]), target, torch.tensor([300]), 20)
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("sharpness", [0, 5])
def test_pruning_changes_the_gradient_little_whether_the_outputs_are_flat_or_peaked(sharpness):
    torch.manual_seed(0)
    logits = (sharpness * torch.randn(1, 100, 41)).requires_grad_()
    arguments = [100], [torch.randint(40, [30]).tolist()], torch.randn(41, 41, 40)
    pruned, exact = (
        torch.autograd.grad(losses(logits.log_softmax(2), *arguments, **options).sum(), logits)[0]
        for options in ({}, {"beam": 0.0})
    )
    assert (pruned - exact).norm() < 0.02 * exact.norm()


def test_what_is_not_a_number_stays_in_its_own_utterance():
    log_probs = torch.randn(2, 5, 4).log_softmax(2)
    log_probs[0, 2] = torch.nan
    with torch_threads(1):
        bad, good = losses(log_probs, [5, 5], [[0], [1]], torch.zeros(4, 4, 3))
    assert bad.isnan() and good.isfinite()
