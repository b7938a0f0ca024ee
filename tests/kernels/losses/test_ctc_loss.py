import itertools

import pytest
import torch

from sonant.kernels.losses.ctc_loss import ctc_loss, ctc_loss_torch
from sonant.utils.parallel import torch_threads


def kernel_and_reference(logits, frames, targets):
    """Each version's losses and gradient. PyTorch's has double precision."""
    tokens = torch.tensor([token for target in targets for token in target], dtype=torch.long)
    args = torch.tensor(frames), tokens, torch.tensor(list(map(len, targets))), logits.size(2) - 1
    for version, kind in ((ctc_loss, torch.float32), (ctc_loss_torch, torch.float64)):
        leaf = logits.to(kind).clone().requires_grad_()
        losses = version(leaf.log_softmax(dim=2), *args)
        (losses * torch.arange(1, len(frames) + 1)).sum().backward()
        yield losses.detach().float(), leaf.grad.float()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("sharpness", [0.1, 8])
def test_it_agrees_with_pytorch_at_every_length(threads, sharpness):
    torch.manual_seed(0)
    targets = [torch.randint(3, (count,)).tolist() for count in [*range(26), 0, 1]]
    frames = [2 * len(ids) + 1 + len(ids) % 5 for ids in targets[:-1]] + [1]
    with torch_threads(threads):
        actual, expected = kernel_and_reference(
            sharpness * torch.randn(len(frames), 56, 4), frames, targets
        )
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-5)


def test_a_long_utterance_that_is_heard_as_all_blank_does_not_underflow():
    torch.manual_seed(0)
    logits = torch.randn(1, 1200, 30) + 9 * (torch.arange(30) == 29)
    actual, expected = kernel_and_reference(logits, [1200], [torch.randint(29, (500,)).tolist()])
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-5)


@pytest.mark.parametrize("spare", [0, 1, 20])
def test_it_agrees_with_pytorch_when_the_text_only_just_fits(spare):
    torch.manual_seed(spare)
    targets = [torch.randint(5, (count,)).tolist() for count in (15, 16, 17, 31, 32, 33, 70)]
    targets += [[0, 1] * 8, [0, 1] * 16, [2] * 16]
    frames = [len(ids) + sum(a == b for a, b in itertools.pairwise(ids)) + spare for ids in targets]
    logits = 4 * torch.randn(len(frames), max(frames), 6)
    actual, expected = kernel_and_reference(logits, frames, targets)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-5)
    too_few = [count - spare - 1 for count in frames]
    (losses, gradient), _ = kernel_and_reference(logits, too_few, targets)
    assert losses.isposinf().all() and not gradient.any()


def test_only_what_cannot_fit_or_is_not_a_number_has_no_finite_loss():
    logits = torch.zeros(4, 3, 4)
    logits[2, 1, 0], logits[3, :, 2] = torch.nan, -torch.inf
    (actual, _), (expected, _) = kernel_and_reference(
        logits, [2, 3, 3, 3], [[0, 0], [0, 0], [1], [1]]
    )
    assert actual.isfinite().tolist() == [False, True, False, True]
    torch.testing.assert_close(actual, expected, equal_nan=True)
