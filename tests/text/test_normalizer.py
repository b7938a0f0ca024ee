import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sonant.text.normalizer import TextPolicy


@pytest.mark.parametrize(
    ("written", "normalised"),
    [
        ("  Hello,\tWORLD! ", "hello world"),
        ("Don’t say 'well-known'.", "don't say well known"),
        ("the dogs' bowls", "the dogs' bowls"),
        ("3.5% [noise] <unk>", "3.5%"),
        ("İstanbul Straße", "istanbul straße"),
        ("வந்து சேர்ந்தோம்.", "வந்து சேர்ந்தோம்"),
        ("नमस्ते, दुनिया।", "नमस्ते दुनिया"),
        ("می\u200cخواهم\u200f", "می\u200cخواهم"),
        ("你好。世界", "你好 世界"),
        ("Col·lecció · צה״ל", "col·lecció צה״ל"),
    ],
)
def test_default_policy(written, normalised):
    assert TextPolicy().apply(written) == normalised


def test_case_and_punctuation_can_be_kept():
    assert TextPolicy(case="keep", punctuation="keep").apply("Yes,  Sir!") == "Yes, Sir!"
    assert TextPolicy(case="upper").apply("Yes, Sir!") == "YES SIR"


@given(st.text() | st.text("aé' ’‘.1-<>[]\u0301"), st.sampled_from(["lower", "keep"]))
def test_composed_and_decomposed_agree_and_a_second_pass_changes_nothing(text, case):
    policy = TextPolicy(case=case)
    once = policy.apply(text)
    assert policy.apply(unicodedata.normalize("NFD", text)) == once
    assert policy.apply(once) == once


def test_an_alphabet_protects_marks_and_joins_letters():
    policy = TextPolicy(alphabet=("Ng", "k'", "'", ":", "ʔ", "3"))
    text = policy.apply("'Ngak'a: ma3', ʔa!")
    assert text == "'ngak'a: ma3' ʔa"
    assert policy.split_letters(text)[:6] == ["'", "ng", "a", "k'", "a", ":"]


def test_a_kept_tag_is_one_word_and_one_letter():
    policy = TextPolicy(tags="keep")
    assert policy.split_letters(policy.apply("a[Door slams]b")) == [
        "a",
        " ",
        "[door_slams]",
        " ",
        "b",
    ]


def test_what_is_dropped_is_counted():
    dropped = TextPolicy().dropped("Don’t, [noise] go,\u200f now!")
    assert dropped == {",": 2, "!": 1, "[noise]": 1, "\u200f": 1}
