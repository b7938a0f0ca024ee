import math
import random
import re
import shutil
import subprocess

import jiwer
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from sonant.text.scoring import ErrorRates, UtteranceScore, corpus_bleu
from sonant.utils.confidence_intervals import wilson_interval
from sonant.utils.console import format_interval


def sentences(min_words):
    return st.lists(st.sampled_from(["a", "bb", "ça"]), min_size=min_words, max_size=6).map(
        " ".join
    )


@given(st.lists(st.tuples(sentences(1), sentences(0)), min_size=1, max_size=5))
def test_rates_equal_jiwers(pairs):
    references, hypotheses = map(list, zip(*pairs, strict=True))
    scores = ErrorRates(UtteranceScore("", *pair) for pair in pairs)
    assert scores.wer == pytest.approx(100 * jiwer.wer(references, hypotheses))
    assert scores.cer == pytest.approx(100 * jiwer.cer(references, hypotheses))


def test_interval_matches_the_binomial_one_for_single_words():
    scores = ErrorRates(UtteranceScore("", "a", "b" if index < 80 else "a") for index in range(400))
    assert scores.wer_interval() == pytest.approx((20 - 3.92, 20 + 3.92), abs=0.6)


def test_diff_marks_each_run():
    assert UtteranceScore("", "a b c", "a x c d").diff() == [
        (True, "a", "a"),
        (False, "b", "x"),
        (True, "c", "c"),
        (False, "", "d"),
    ]


def counts(scores):
    return scores.substitutions, scores.deletions, scores.insertions


@given(sentences(1), sentences(0))
def test_each_kind_of_error_equals_jiwers(reference, hypothesis):
    oracle = jiwer.process_words(reference, hypothesis)
    assert counts(ErrorRates([UtteranceScore("", reference, hypothesis)])) == counts(oracle)


def test_each_kind_of_error_equals_sclites(tmp_path):
    program = ["sclite"] if shutil.which("sclite") else ["sctk", "sclite"]
    if not shutil.which(program[0]):
        pytest.skip("sclite is not installed")
    rng = random.Random(0)
    texts = {
        side: [" ".join(rng.choices("abcde", k=rng.randrange(12))) for _ in range(1000)]
        for side in ("ref", "hyp")
    }
    for side, lines in texts.items():
        (tmp_path / side).write_text(
            "".join(f"{line} (s_{n:04})\n" for n, line in enumerate(lines))
        )
    arguments = "-r ref trn -h hyp trn -i spu_id -o pralign stdout".split()
    output = subprocess.check_output([*program, *arguments], cwd=tmp_path, text=True)
    oracle = re.findall(r"\(#C #S #D #I\) \d+ (\d+) (\d+) (\d+)", output)
    actual = [
        counts(ErrorRates([UtteranceScore("", *pair, "sclite")]))
        for pair in zip(*texts.values(), strict=True)
    ]
    assert actual == [tuple(map(int, row)) for row in oracle]


def test_scripts_without_spaces_are_scored_by_character():
    scores = ErrorRates([UtteranceScore("", "打开 wifi 开关", "打凯wifi开 关")])
    assert (scores.words, scores.wer, scores.cer, scores.is_by_character) == (5, 20, 12.5, True)
    assert not ErrorRates([UtteranceScore("", "문을 열어", "문을 열어")]).is_by_character


def test_a_paired_comparison_sees_what_separate_intervals_hide():
    def system(wrong):
        return ErrorRates(
            UtteranceScore("", "a", "b" if index < wrong else "a") for index in range(400)
        )

    better, worse = system(200), system(212)
    assert worse.wer_interval()[0] < better.wer_interval()[1]
    (low, high), p_value = worse.compare(better)
    assert (0 < low < 3 < high, p_value < 0.01) == (True, True)
    (low, high), p_value = better.compare(better)
    assert p_value == 1 and -1 < low == -high < 0


@pytest.mark.parametrize(("errors", "words"), [(0, 232), (1, 232), (232, 232), (0, 1), (40, 90)])
def test_the_binomial_interval_is_wilsons(errors, words):
    expected = binomtest(errors, words).proportion_ci(method="wilson")
    assert wilson_interval(errors, words) == pytest.approx([100 * end for end in expected])


@pytest.mark.parametrize("hypothesis", ["a b c d", "", "a b x d", "w x y z and more"])
@pytest.mark.parametrize("utterances", [1, 58, 30_000])
def test_an_interval_is_never_a_point(hypothesis, utterances):
    scores = ErrorRates([UtteranceScore("", "a b c d", hypothesis)] * utterances)
    for rate, interval in [
        (scores.wer, scores.wer_interval()),
        (scores.cer, scores.cer_interval()),
    ]:
        low, high = format_interval(interval).split(" to ")
        assert interval[0] <= rate <= interval[1] and float(low) < float(high)


def test_no_errors_in_232_words_allow_one_and_a_half_percent():
    scores = ErrorRates([UtteranceScore("", "a b c d", "a b c d")] * 58)
    assert format_interval(scores.wer_interval()) == "0.0 to 1.6"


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
