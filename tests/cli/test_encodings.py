"""A message that names --encoding comes from a command in which that option works."""

import pytest

from sonant.cli.main import run
from sonant.corpus.options import set_default_encoding
from tests.helpers import ROOT

MODEL, TONES = ROOT / "tests/fixtures/phones-v1.sonant", ROOT / "tests/fixtures/tones"
ARPA = "\\data\\\nngram 1=2\n\n\\1-grams:\n-1\tcad\n-1\tčas\n\n\\end\\\n"


@pytest.mark.parametrize(
    ("command", "content"),
    [
        (["transcribe", MODEL, TONES / "0.flac", "--lexicon"], "cad c a d\nčas c a\n"),
        (["transcribe", MODEL, TONES / "0.flac", "--boost-file"], "cad\nčas\n"),
        (["transcribe", MODEL, TONES / "0.flac", "--lm"], ARPA),
        (["eval", TONES, "--hyp"], "0 čas\n1 dc bad\n2 ab\n"),
        (["data", "check", TONES, "--alphabet"], "a b c\nč d\n"),
        (["lm", "train", "--out", "lm.arpa"], "je čas\n"),
    ],
)
def test_each_kind_of_file_takes_the_option(tmp_path, monkeypatch, capsys, command, content):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file.txt").write_bytes(content.encode("cp1250"))
    command = [*map(str, command), "file.txt"]
    assert run(command) == 2
    assert "--encoding" in capsys.readouterr().err
    assert run([*command, "--encoding", "cp1250"]) == 0


def test_in_a_recipe_it_reaches_all_that_names_text_and_has_no_encoding():
    units, lm = {"kind": "phone", "lexicon": "words"}, {"text": ["books"]}
    data = {"train": {"path": "a"}, "more": {"path": "b", "encoding": "cp1251"}}
    set_default_encoding(
        {"data": data, "lm": lm, "model": {"heads": {"ctc": {"units": units}}}}, "cp1250"
    )
    encodings = [part["encoding"] for part in (units, lm, *data.values())]
    assert encodings == ["cp1250", "cp1250", "cp1250", "cp1251"]
