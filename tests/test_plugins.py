import pytest

from sonant.corpus.formats.base import CorpusFormat
from sonant.corpus.reader import read_corpus
from sonant.utils.errors import SonantError
from sonant.utils.plugins import load_plugins
from tests.corpus.writers import put

FORMAT = """
from sonant import extend

class Arrows(extend.CorpusFormat):
    name = "arrows"

    def detect(self, path):
        return path.suffix == ".arrows"

    def read(self, path, reading):
        name, text = path.read_text().split(" -> ")
        yield extend.Utterance(name, extend.AudioSpan.of(name), text)
"""


def test_an_entry_point_adds_a_corpus_format_only_when_it_is_named(tmp_path, monkeypatch):
    put(tmp_path / "arrows_plugin.py", FORMAT)
    put(tmp_path / "arrows-1.dist-info/METADATA", "Name: arrows\nVersion: 1\n")
    put(
        tmp_path / "arrows-1.dist-info/entry_points.txt", "[sonant.plugins]\narrows = arrows_plugin"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(CorpusFormat, "registry", list(CorpusFormat.registry))
    data = put(tmp_path / "list.arrows", "a -> go")
    with pytest.raises(SonantError, match="not in a corpus format"):
        read_corpus(data)
    load_plugins(["arrows"])
    assert [one.text for one in read_corpus(data).utterances] == ["go"]
