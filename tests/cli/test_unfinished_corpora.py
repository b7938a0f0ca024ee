"""The commands that make a corpus leave all of it or none."""

import pytest
import soundfile

from sonant.audio.io import Audio
from sonant.corpus.reader import read_corpus
from sonant.utils.errors import SonantError
from tests.helpers import speak_long, write_text


@pytest.mark.parametrize(
    "command",
    [
        "align MODEL talk.flac talk.txt --cut",
        "data label MODEL talk.flac --confidence 0 --out",
        "data augment talk.flac --effect gain --out",
    ],
)
def test_a_corpus_is_unreadable_until_it_is_whole(sonant, trained, tmp_path, monkeypatch, command):
    soundfile.write(tmp_path / "talk.flac", speak_long([["cad"], ["bad"]], pause=2)[0], 16_000)
    write_text(tmp_path / "talk.txt", "cad bad")
    arguments = [trained.path if word == "MODEL" else word for word in command.split()]
    real = Audio.encode

    def stop_at_the_second(audio):
        if not list(tmp_path.glob("out/**/*.flac")):
            return real(audio)
        with pytest.raises(SonantError, match="incomplete"):
            read_corpus(tmp_path / "out")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Audio, "encode", stop_at_the_second)
        assert sonant(*arguments, "out")[0] == 130
    assert not (tmp_path / "out").exists()
    assert sonant(*arguments, "out")[0] == 0
    assert len(read_corpus(tmp_path / "out").utterances) == 2
