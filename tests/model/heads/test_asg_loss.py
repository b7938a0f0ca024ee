import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from sonant import AsgLoss
from sonant.kernels.losses import asg_loss
from sonant.search.scorers import AsgLabels

VARIANTS = pytest.mark.parametrize(
    "variant", [{}, {"garbage": True}, {"states": 2}], ids=["plain", "garbage", "states"]
)
JOINS = pytest.mark.parametrize("joins", list(itertools.product(["logadd", "max"], repeat=2)))


def criterion(labels=3, **options):
    torch.manual_seed(0)
    loss = AsgLoss(labels, reduction="none", **options).double()
    torch.nn.init.normal_(loss.transitions)
    return loss


def every_path(emissions, transitions, garbage=False, states=1, labels=3):
    """Each allowed path's score and the labels that it spells, or `None` if it ends too soon."""
    parts = 2 if garbage else states
    for path in itertools.product(
        itertools.product(range(labels), range(parts)), repeat=len(emissions)
    ):
        is_whole = path[-1][1] == parts - 1
        steps = list(itertools.pairwise(path))
        if path[0][1] or not (is_whole or garbage):
            continue
        if not all(
            (n == m and t in (s, s + 1)) or (s == parts - 1 and t == 0 and (n != m or garbage))
            for (m, s), (n, t) in steps
        ):
            continue
        column = (lambda n, s: labels if s else n) if garbage else (lambda n, s: s * labels + n)
        row = (lambda n, s: n) if garbage else column
        score = sum(frame[column(*state)] for frame, state in zip(emissions, path, strict=True))
        score += sum(transitions[row(*to)][row(*start)] for start, to in steps)
        yield score, [n for (n, s), _ in itertools.groupby(path) if not s] if is_whole else None


@VARIANTS
@JOINS
def test_it_equals_enumeration_whatever_the_padding(variant, joins):
    loss = criterion(forced=joins[0], full=joins[1], **variant)
    emissions = torch.randn(3, 6, loss.outputs, dtype=torch.float64)
    emissions[1, 4:] = torch.nan
    targets, lengths, counts = [[2, 0], [1, 2], [1, -1]], [5, 4, 2], [2, 2, 1]
    losses = loss(emissions, *map(torch.tensor, (targets, lengths, counts)))
    forced, full = ({"logadd": np.logaddexp.reduce, "max": max}[join] for join in joins)
    for row, length in enumerate(lengths):
        paths = list(
            every_path(emissions[row, :length].tolist(), loss.transitions.tolist(), **variant)
        )
        target_scores = [score for score, labels in paths if labels == targets[row][: counts[row]]]
        assert losses[row].item() == pytest.approx(
            full([score for score, _ in paths]) - forced(target_scores)
        )


@VARIANTS
@JOINS
def test_gradients_match_finite_differences_and_the_tensor_version(variant, joins, monkeypatch):
    loss = criterion(forced=joins[0], full=joins[1], **variant)
    emissions = torch.randn(2, 9, loss.outputs, dtype=torch.float64, requires_grad=True)
    rest = torch.tensor([[0, 1, 0], [2, 1, 0]]), torch.tensor([9, 5]), torch.tensor([3, 2])
    inputs = emissions, loss.transitions

    def run(emissions, transitions):
        return torch.func.functional_call(loss, {"transitions": transitions}, (emissions, *rest))

    def results():
        values = run(*inputs)
        return values, *torch.autograd.grad(values @ torch.tensor([1.0, 3.0]).double(), inputs)

    assert torch.autograd.gradcheck(run, inputs)
    compiled = results()
    monkeypatch.setattr(asg_loss, "_can_use_kernel", lambda _: False)
    torch.testing.assert_close(results(), compiled)


def test_without_transitions_it_is_ctc_with_an_impossible_blank_on_any_number_of_threads():
    torch.manual_seed(0)
    emissions, targets = 5 * torch.randn(8, 500, 30), torch.randint(1, 30, (8, 150)).cumsum(1) % 30
    rest = torch.arange(430, 501, 10), torch.arange(80, 151, 10)
    log_probs = F.pad(emissions.double().log_softmax(-1), (0, 1), value=-1e4).transpose(0, 1)
    expected = F.ctc_loss(log_probs, targets, *rest, blank=30, reduction="none")
    losses = AsgLoss(30, reduction="none")(emissions, targets, *rest)
    assert losses.tolist() == pytest.approx(expected.tolist(), rel=1e-5)
    torch.set_num_threads(2)
    try:
        assert AsgLoss(30, reduction="none")(emissions, targets, *rest).equal(losses)
    finally:
        torch.set_num_threads(1)


def test_it_is_a_distribution_over_targets_and_ignores_a_shift_of_a_frame():
    loss, emissions = criterion(), torch.randn(1, 4, 3, dtype=torch.float64)
    sequences = (
        target for size in range(1, 6) for target in itertools.product(range(3), repeat=size)
    )
    targets = [target for target in sequences if all(a != b for a, b in itertools.pairwise(target))]
    emissions[0, 2] += 1000
    sizes = torch.tensor([4])
    values = [
        loss(emissions, torch.tensor([target]), sizes, torch.tensor([len(target)]))
        for target in targets
    ]
    assert torch.cat(values).neg().exp().sum().item() == pytest.approx(1)
    assert values[-1].item() == torch.inf  # It has more labels than there are frames.


@pytest.mark.parametrize(
    ("target", "length", "message"),
    [([0, 0], 4, "twice in a row"), ([0, 3], 4, "from 0 to 2"), ([0, 1], 5, "from 1 to 4")],
)
def test_bad_input_never_reaches_compiled_code(target, length, message):
    with pytest.raises(ValueError, match=message):
        AsgLoss(3)(torch.zeros(1, 4, 3), *map(torch.tensor, ([target], [length], [2])))


@pytest.mark.parametrize(
    ("replabels", "packed"), [(2, [1, 4, 1, 3, 0, 2]), (1, [1, 3, 1, 3, 1, 0, 2]), (0, [1, 0, 2])]
)
def test_runs_are_packed_as_replabels_and_silence_merges(replabels, packed):
    assert AsgLabels(3, 0, replabels).pack([1, 1, 1, 1, 1, 0, 0, 2])[0].tolist() == packed
