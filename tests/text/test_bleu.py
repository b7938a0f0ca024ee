import math

import pytest

from sonant.text.scoring import corpus_bleu


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([("a b c d e", "a b c d x")], 100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** (1 / 4)),
        ([("a b c", "a b"), ("d", "")], 100 * math.exp(1 - 4 / 2)),
        ([("開けて門", "開けて")], 100 * math.exp(1 - 4 / 3)),
        ([("a b", "b a")], 0),
        ([("a", "")], 0),
        ([], 0),
    ],
)
def test_bleu_follows_its_formula(pairs, expected):
    assert corpus_bleu(pairs) == pytest.approx(expected)
