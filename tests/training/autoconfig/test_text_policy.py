"""A run decides its text policy once, and a stored model keeps the one that it has."""

import shutil

import pytest

import sonant
from sonant.model.file_format import redact_paths
from sonant.model.io import load_model
from sonant.text.normalizer import TextPolicy
from tests.helpers import ROOT, make_corpus, train, write_table, write_text

WRITTEN = ["‘ab ca:d’", "’ad ba: dc’", "Iab-ıd ((laughs))", "ab’ xxx ’ac"]


@pytest.fixture
def data(tmp_path):
    rows = make_corpus(tmp_path / "data", 5)
    texts = zip(rows, [*WRITTEN, "'ab, dc'"], strict=True)
    rows = [row | {"text": text, "split": "train"} for row, text in texts]
    write_table(tmp_path / "data/metadata.csv", [*rows[:4], rows[4] | {"split": "dev"}])
    return tmp_path / "data"


def test_the_decision_is_shown_stored_and_used_for_all_text(data, tmp_path):
    extra = write_text(tmp_path / "lm.txt", "‘ada dad’", "Iab ba:")
    run = train(data, tmp_path / "run", lm_text=extra, updates=1)
    plan = (run.path / "log.txt").read_text(encoding="utf-8")
    for phrase in ("' is a letter at the start of", ": is a letter", "ıab-ıd", "((laughs))", "xxx"):
        assert phrase in plan
    model = load_model(run)
    assert "".join(model.text_head().units.tokens) == " '-:abcdı"
    assert {"'ada", "dad'", "ıab", "ba:"} <= set(model.lm.words)
    assert model.text_head().spelling.reference("'Ab, dc'") == "'ab dc'"
    sonant.resume(run, updates=2, quiet=True)
    assert load_model(run).settings.text == model.settings.text


def test_a_run_from_an_old_model_learns_the_new_orthography(data, tmp_path):
    old = ROOT / "tests/fixtures/run-v1/model.sonant"
    model = load_model(sonant.train(data, out=tmp_path / "run", init=old, updates=1, quiet=True))
    assert model.settings.text.apply(WRITTEN[0]) == "'ab ca:d'"
    assert model.text_head().units.tokens[:5] == load_model(old).text_head().units.tokens

    lent = load_model(train(data, tmp_path / "lent", units_of=old, updates=1))
    assert lent.settings.text == load_model(old).settings.text


def test_subwords_that_can_spell_the_text_only_by_their_own_policy_keep_it(tmp_path):
    rows = make_corpus(tmp_path / "data", 6)
    units = {"model.heads.ctc.units": "subword"}
    first = train(tmp_path / "data", tmp_path / "first", units, text={"separators": "-"}, updates=1)
    hyphenated = [row | {"text": row["text"].replace(" ", "-")} for row in rows]
    write_table(tmp_path / "data/metadata.csv", hyphenated)
    second = sonant.train(
        tmp_path / "data", out=tmp_path / "next", init=first.path, updates=1, quiet=True
    )
    assert any("-" in row["text"] for row in hyphenated)
    assert load_model(second).settings.text == load_model(first).settings.text


def test_an_old_run_keeps_the_rules_that_it_was_trained_under(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/run-v1", tmp_path / "run")
    data = {"data.train": ROOT / "tests/fixtures/tones"}
    policy = load_model(sonant.resume(run, updates=301, overrides=data, quiet=True)).settings.text
    assert policy == TextPolicy(version=1)
    written = "‘Ab-cd’ ta[n]ga ((laughs)) xxx <a b> ka:ta ﬁ a=b"
    assert policy.apply(written) == "ab cd ta ga laughs xxx <a b> ka ta ﬁ a=b"  # As 0.1.0 gives.


def test_marks_are_not_taken_for_a_path():
    settings = {"text": TextPolicy(initial_marks="/|").dump()}
    assert redact_paths(settings) == settings
