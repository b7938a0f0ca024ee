"""An export that is killed, or that fails, never reads as a corpus."""

import shutil
from dataclasses import replace

import pytest

from sonant.corpus.reader import read_corpus
from sonant.corpus.tools import export
from sonant.utils.errors import SonantError
from tests.helpers import make_corpus


@pytest.fixture
def segments(tmp_path):
    """Most formats must copy audio that is played at another speed."""
    make_corpus(tmp_path / "data", 5)
    corpus = read_corpus(tmp_path / "data")
    faster = [replace(utt, audio=replace(utt.audio, speed=1.5)) for utt in corpus.utterances]
    return replace(corpus, utterances=faster)


@pytest.mark.parametrize("kind", export.WRITERS)
def test_an_unfinished_export_cannot_be_read_and_can_be_repeated(
    segments, tmp_path, monkeypatch, kind
):
    real, written = export._encode_flac, []
    failed, killed, name = tmp_path / "failed", tmp_path / "killed", f"out.{kind}"

    def fail_on_the_fourth(row):
        written.append(row)
        if len(written) == 4:
            shutil.copytree(failed, killed)  # What a kill would leave.
            raise SonantError("The disk is full.")
        return real(row)

    monkeypatch.setattr(export, "UTTERANCES_PER_SHARD", 2)
    monkeypatch.setattr(export, "_encode_flac", fail_on_the_fourth)
    with pytest.raises(SonantError, match="full"):
        export.export_corpus(segments, kind, failed / name)
    assert not list(failed.glob("[!.]*"))
    for path in (killed, killed / name, *killed.glob("[!.]*")):
        with pytest.raises(SonantError, match=r"incomplete|does not exist|holds no audio"):
            read_corpus(path)
    assert export.export_corpus(segments, kind, killed / name) == 5
    assert all(utt.audio.source.open().read() for utt in read_corpus(killed / name).utterances)
    assert not list(killed.rglob(".*"))
