"""SPHERE files that only sph2pipe can decompress. A script stands in for that program."""

import os

import numpy as np
import pytest
import soundfile

from sonant.audio.io import read_signal
from sonant.audio.sources import AudioError
from sonant.corpus.options import Reading
from sonant.corpus.reader import read_corpus
from tests.helpers import speak, write_text

pytestmark = pytest.mark.skipif(os.name == "nt", reason="The stand-in is a shell script.")


@pytest.fixture
def kaldi(tmp_path):
    fields = "sample_rate -i 8000\nchannel_count -i 2\nsample_n_bytes -i 1\nsample_count -i 9000"
    header = (
        f"NIST_1A\n   1024\n{fields}\nsample_coding -s27 ulaw,embedded-shorten-v2.00\nend_head\n"
    )
    (tmp_path / "call.sph").write_bytes(header.encode().ljust(1024) + b"ajkg\x02" + bytes(999))
    soundfile.write(tmp_path / "plain.sph", speak("a", 8000), 8000, "ULAW", format="NIST")
    soundfile.write(tmp_path / "output.wav", speak("cad ab", 8000), 8000)
    script = f'test -f "$6" && echo "$@" >> {tmp_path}/calls && cat {tmp_path}/output.wav'
    write_text(tmp_path / "sph2pipe", "#!/bin/sh", script)
    (tmp_path / "sph2pipe").chmod(0o755)
    program = f"{tmp_path}/sph2pipe -f wav -p -c"
    write_text(tmp_path / "wav.scp", f"b {program} 2 call.sph |", f"p {program} 1 plain.sph |")
    write_text(tmp_path / "segments", "b1 b 0 0.5", "b2 b 0.5 1", "p1 p 0 0.4")
    write_text(tmp_path / "text", "b1 cad", "b2 ab", "p1 a")
    return tmp_path


def test_the_command_runs_once_if_allowed_and_only_where_it_is_needed(kaldi):
    utterances = read_corpus(kaldi, reading=Reading(allow_commands=True)).utterances
    first, second, plain = (read_signal(utterance.audio).samples for utterance in utterances)
    assert np.append(first, second) == pytest.approx(speak("cad ab", 8000)[:8000], abs=1e-4)
    assert len(plain) == 3200
    assert (kaldi / "calls").read_text() == f"-f wav -p -c 2 {kaldi}/call.sph\n"


def test_otherwise_the_message_names_the_option(kaldi):
    with pytest.raises(AudioError, match=r"only sph2pipe reads.*--allow-commands"):
        read_signal(read_corpus(kaldi).utterances[0].audio)
    assert not (kaldi / "calls").exists()
