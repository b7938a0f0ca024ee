"""The commands that have no model infer the text normalisation, and `data check` shows it."""

import json
from collections import defaultdict

import pytest

from tests.helpers import make_corpus, write_table, write_text


@pytest.fixture
def check(sonant, tmp_path):
    def run(texts, *options):
        rows = make_corpus(tmp_path / "d", len(texts))
        rows = [row | {"text": text} for row, text in zip(rows, texts, strict=True)]
        write_table(tmp_path / "d/metadata.csv", rows)
        status, out, _ = sonant("data", "check", "d", "--json", *options)
        assert status == 0
        return json.loads(out)

    return run


def test_a_decision_is_shown_with_an_option_that_overrules_it(check):
    texts = ["’ob lu’", "‘e a-b:a", "!u ba:"]
    report = check(texts)
    assert [report["alphabet"][mark] for mark in "'-:!"] == [3, 1, 2, 1]
    assert '--separators ",;-"' in next(line for line in report["spelling"] if line[0] == "-")
    overruled = check(texts, "--separators", "-,;:", "--initial-marks", "", "--final-marks", "")
    assert {mark: overruled["alphabet"].get(mark) for mark in "-:!"} == dict.fromkeys("-:!")
    assert overruled["alphabet"]["'"] == 1


def test_dotless_i_follows_the_text_unless_it_is_given(check):
    assert "i" not in check(["Iş ılık"])["alphabet"]
    assert check(["Iş ılık"], "--no-dotless-i")["alphabet"]["i"] == 1


def test_look_alikes_are_folded_or_pointed_out_with_their_code_points(check):
    report = check(["t'a şu", "tʼa șu", "t'a şe"])
    assert "ʼ" not in report["alphabet"] and "U+02BC" in " ".join(report["spelling"])
    [problem] = report["problems"]
    assert problem["where"].endswith(":3") and "U+0219" in problem["reason"]


def test_transcribers_marks_are_counted_and_missing_speech_is_listed(check):
    texts = ["ab ((laughs))", "xxx ab", "(inaudible)", "ba [ab]", "ab ((laughs))"]
    report = check(texts)
    assert report["dropped"] == {"((laughs))": 2, "xxx": 1, "(inaudible)": 1, "[ab]": 1}
    reasons = {item["where"][-1]: (item["usable"], item["reason"]) for item in report["problems"]}
    assert {line: usable for line, (usable, _) in reasons.items()} == {"3": 1, "4": 0, "5": 1}
    assert "not transcribed" in reasons["3"][1] and "--brackets speech" in reasons["5"][1]
    assert check(texts, "--brackets", "speech")["alphabet"] == {"a": 5, "b": 5}


def test_text_that_another_program_damaged_is_pointed_out(check):
    garbled = [
        text.encode().decode(page) for text, page in [("ñawi", "cp1252"), ("чистая вода", "cp1251")]
    ]
    texts = [*garbled, "#¿NOMBRE?", "#N/A", "wa\ufffdi", "Úžas", "IRMÃ É", "#oa!"]
    reasons = defaultdict(str)
    for problem in check(texts)["problems"]:
        reasons[problem["where"][-1]] += problem["reason"]
    causes = {"2": "garbled", "3": "garbled", "4": "spreadsheet", "5": "spreadsheet", "6": "U+FFFD"}
    assert reasons.keys() == causes.keys()
    assert all(cause in reasons[line] for line, cause in causes.items())


def test_digits_in_words_are_letters_and_a_number_is_not(check):
    [problem] = check(["7a ma3", "a7 ta3", "7u 7a", "7i 7"])["problems"]
    assert problem["where"].endswith(":5") and "digits" in problem["reason"]


def test_scoring_and_language_models_keep_the_letters_too(sonant, check, tmp_path):
    check(["’ob lu’", "Iş ılık-a"])
    write_text(tmp_path / "hyp.txt", "u0 ob lu", "u1 ış ılık-a")
    assert json.loads(sonant("eval", "d", "--hyp", "hyp.txt", "--json")[1])["wer"] == 50
    assert sonant("lm", "train", "d", "--out", "lm.arpa")[0] == 0
    assert {"'ob", "lu'", "ış", "ılık-a"} <= set((tmp_path / "lm.arpa").read_text("utf-8").split())
    write_text(tmp_path / "new.txt", "Iş ‘ob lu’.")
    assert json.loads(sonant("lm", "score", "lm.arpa", "new.txt", "--json")[1])["unknown"] == 0
