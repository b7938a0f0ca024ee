import jiwer
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sonant.text.scoring import Comparison, Scores


def sentences(least):
    return st.lists(st.sampled_from(["a", "bb", "ça"]), min_size=least, max_size=6).map(" ".join)


@given(st.lists(st.tuples(sentences(1), sentences(0)), min_size=1, max_size=5))
def test_rates_equal_jiwers(pairs):
    references, hypotheses = map(list, zip(*pairs, strict=True))
    scores = Scores(Comparison("", *pair) for pair in pairs)
    assert scores.wer == pytest.approx(100 * jiwer.wer(references, hypotheses))
    assert scores.cer == pytest.approx(100 * jiwer.cer(references, hypotheses))


def test_interval_matches_the_binomial_one_for_single_words():
    scores = Scores(Comparison("", "a", "b" if index < 80 else "a") for index in range(400))
    assert scores.wer_interval() == pytest.approx((20 - 3.92, 20 + 3.92), abs=0.6)


def test_diff_marks_each_run():
    assert Comparison("", "a b c", "a x c d").diff() == [
        ("equal", "a", "a"),
        ("replace", "b", "x"),
        ("equal", "c", "c"),
        ("insert", "", "d"),
    ]
