import pytest

from sonant.audio.io import read_signal
from sonant.corpus.reader import read_corpus
from sonant.corpus.tools.synthesize import DEFAULT_VOICES, read_phrases, synthesize_corpus
from sonant.utils.errors import SonantError


def test_phrases_become_a_corpus_whose_test_sentences_are_unseen(tmp_path):
    phrases = ["Yes, please", "=one", "stop", "?!"]
    try:
        synthesize_corpus(phrases, tmp_path, DEFAULT_VOICES[:1], takes=2, test_share=0.5)
    except SonantError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip(f"no Piper voice: {error}")
    train, test = (read_corpus(tmp_path, role).utterances for role in ("train", "test"))
    assert sorted(utt.text for utt in train + test) == sorted(phrases[:3] * 2)
    assert not {utt.text for utt in train} & {utt.text for utt in test}
    assert {utt.labels["origin"] for utt in train} == {"synthetic"}
    assert abs(read_signal(train[0].audio).samples).max() > 0.1
    assert ",=" not in (tmp_path / "metadata.csv").read_text()


def test_mistakes_are_refused_before_any_download(tmp_path):
    (tmp_path / "phrases.txt").write_text("fine\n" + "long " * 200)
    with pytest.raises(SonantError, match=r"phrases\.txt:2: .*limit"):
        read_phrases(tmp_path / "phrases.txt")
    with pytest.raises(SonantError, match="not an empty folder"):
        synthesize_corpus(["go"], tmp_path)
    with pytest.raises(SonantError, match="not a Piper voice"):
        synthesize_corpus(["go"], tmp_path / "new", ["../other"])
