import itertools

import pytest
import torch

from sonant.model.decoders.attention import expected_alignment, expected_alignment_torch

VERSIONS = pytest.mark.parametrize("version", [expected_alignment, expected_alignment_torch])


def arguments(frames, rows=2):
    torch.manual_seed(0)
    stops, energies, previous = torch.randn(3, rows, frames, dtype=torch.float64)
    return [
        tensor.requires_grad_() for tensor in (stops.sigmoid(), 3 * energies, previous.softmax(1))
    ]


@VERSIONS
@pytest.mark.parametrize("window", [1, 2, 9])
def test_three_tokens_equal_the_enumerated_stops(version, window):
    stops, energies, _ = arguments(frames := 5, rows=3)
    expected = torch.zeros(2, frames, dtype=torch.float64)
    for path in itertools.combinations_with_replacement(range(frames), 3):
        steps = enumerate(itertools.pairwise((0, *path)))
        chance = torch.stack([(1 - stops[i, a:b]).prod() * stops[i, b] for i, (a, b) in steps])
        chunk = slice(max(path[-1] + 1 - window, 0), path[-1] + 1)
        expected[0, path[-1]] += chance.prod()
        expected[1, chunk] += chance.prod() * energies[2, chunk].softmax(0)
    alignment = torch.eye(1, frames, dtype=torch.float64)
    for token in range(3):
        alignment, weights = version(stops[token, None], energies[token, None], alignment, window)
    torch.testing.assert_close(torch.cat([alignment, weights]), expected)
    assert weights.sum().item() == pytest.approx(alignment.sum().item()) and alignment.sum() < 1


@VERSIONS
def test_gradients_match_finite_differences(version):
    assert torch.autograd.gradcheck(version, [*arguments(7), 3])


@VERSIONS
def test_no_mass_is_lost_far_into_a_long_input(version):
    stops, previous = torch.full((1, 3000), 0.9, requires_grad=True), torch.zeros(1, 3000)
    previous[0, 2500] = 1
    alignment, weights = version(stops, torch.zeros(1, 3000), previous, 4)
    assert [alignment.sum().item(), weights.sum().item()] == pytest.approx([1, 1])
    assert alignment[0, 2499:2502].tolist() == pytest.approx([0, 0.9, 0.09])
