import numpy as np
import pytest

from sonant.search.scorers import Emissions, FrameScores


def test_a_planted_path_is_collapsed_with_its_frames_and_peaks():
    path, peaks = [2, 0, 0, 2, 0, 1, 1, 0], [0.9, 0.6, 0.8, 0.9, 0.7, 0.5, 0.9, 0.9]
    probabilities = np.full((1, 8, 3), 0.05)
    probabilities[0, range(8), path] = peaks
    [tokens] = FrameScores([Emissions(np.log(probabilities)[0, :7])]).best_path()
    assert [(token.id, token.start, token.end) for token in tokens] == [
        (0, 1, 3),
        (0, 4, 5),
        (1, 5, 7),
    ]
    assert [token.probability for token in tokens] == pytest.approx([0.8, 0.7, 0.9])
