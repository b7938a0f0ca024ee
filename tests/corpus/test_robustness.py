"""Damaged and oversized files get a result or a clear error, never a traceback."""

import contextlib
import gzip
import json
import tarfile
import tempfile
import zipfile
from pathlib import Path

import kaldiio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sonant.audio.io import AudioSpan, read_signal
from sonant.corpus.reader import read_corpus
from sonant.evaluation.evaluate import read_hypotheses
from sonant.text.lexicon import read_lexicon
from sonant.text.normalizer import TextPolicy, read_alphabet
from sonant.utils.errors import SonantError
from tests.corpus import writers
from tests.corpus.writers import WRITERS, put
from tests.helpers import utterance

SNIPPETS = [
    *(bytes([byte]) for byte in b'\n\r\t ,;|"\\:-.0{}[]<>()\0\xff'),
    *(
        b"",
        b"-->",
        b"1e999",
        b"nan",
        b"-1",
        b"9" * 30,
        b"null",
        b"\xc2\xb2",
        b"\xe2\x80\xa8",
        b"\\ud800",
    ),
]
EDITS = st.lists(
    st.tuples(st.integers(0, 9973), st.integers(0, 12), st.sampled_from(SNIPPETS)),
    min_size=1,
    max_size=4,
)


def damaged(content, edits):
    for offset, length, snippet in edits:
        start = offset * 7919 % (len(content) + 1)
        content = content[:start] + snippet + content[start + length :]
    return content


def lhotse_cuts(root):
    writers.long_recording(root)
    source = {"type": "file", "channels": [0], "source": "talk.wav"}
    speed = {"name": "Speed", "kwargs": {"factor": 1.1}}
    supervision = {"id": "s", "start": 0, "duration": 1, "channel": 0, "text": "go"}
    cut = {
        "id": "c",
        "start": 1,
        "supervisions": [supervision | {"alignment": {"word": [["go", 1, 1]]}}],
    }
    recording = {"sources": [source], "transforms": [speed]}
    return put(root / "cuts.jsonl", [json.dumps(cut | {"recording": recording})] * 2)


def kaldi_features(root):
    for name, options in {"a": {}, "b": {"compression_method": 2}, "c": {"text": True}}.items():
        matrix = {name: np.eye(9, 2, dtype="float32")}
        kaldiio.save_ark(f"{root}/{name}.ark", matrix, f"{root}/feats.scp", append=True, **options)
    return root


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "write",
    [
        *(WRITERS[name] for name in WRITERS if name not in writers.HABITS),
        *(WRITERS[name] for name in ("commas", "tabs", "utf16", "no_header")),
        lhotse_cuts,
        kaldi_features,
    ],
)
def test_a_damaged_corpus(write, tmp_path):
    data = write(tmp_path)
    files = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    files = [path for path in files if path.suffix.lower() not in (".wav", ".flac", ".sph", ".mp3")]

    @given(st.sampled_from(files), EDITS)
    def check(file, edits):
        whole = file.read_bytes()
        file.write_bytes(damaged(whole, edits))
        try:
            corpus = read_corpus(data)
            assert corpus.utterances
            for utt in corpus.utterances:
                with contextlib.suppress(SonantError):
                    assert np.isfinite(read_signal(utt.audio).samples).all()
        except SonantError as error:
            assert str(tmp_path) in str(error)
        finally:
            file.write_bytes(whole)

    check()


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "NIST", "OGG"])
@given(edits=EDITS)
def test_a_damaged_audio_header(kind, edits):
    content = writers.encoded(writers.CLIPS[0][:2000], kind)
    with contextlib.suppress(SonantError):
        audio = read_signal(AudioSpan.of(damaged(content[:120], edits) + content[120:]))
        assert np.isfinite(audio.samples).all()


def hypotheses(path):
    return read_hypotheses(path, [utterance("a"), utterance("b")])


@pytest.mark.parametrize(
    ("name", "content", "read"),
    [
        ("h.trn", "go { on / @ } (a)\n(b)\n", hypotheses),
        ("h.ctm", "a A 0.5 0.3 go 0.9\nb 1 1 1 on\n", hypotheses),
        ("h.stm", "a A s 0 1 go\nb A s 1 2 on\n", hypotheses),
        ("h.txt", "a go\nb\ton\n", hypotheses),
        ("h.json", '{"id": "a", "text": "go"}\n{"path": "b.wav", "pred_text": ""}', hypotheses),
        ("lexicon", "a 0.5 AH0\na(2) 1 EY1 # x\n", lambda path: read_lexicon(path, TextPolicy())),
        ("alphabet", "a ng k'\n", lambda path: TextPolicy.parse({"alphabet": read_alphabet(path)})),
    ],
)
@settings(max_examples=100)
@given(edits=EDITS)
def test_other_damaged_files(name, content, read, edits):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(SonantError):
        assert read(put(Path(folder, name), damaged(content.encode(), edits))) is not None


def test_a_line_past_the_limit_is_refused_even_when_compressed(tmp_path):
    content = b"path,text\na.wav," + b"a" * 2_000_000
    for path in (
        put(tmp_path / "a.csv", content),
        put(tmp_path / "a.csv.gz", gzip.compress(content)),
    ):
        with pytest.raises(SonantError, match=r":2: .*limit of 1,000,000"):
            read_corpus(path)


@pytest.mark.parametrize(("name", "size"), [("a.wav", 1 << 31), ("a.txt", 1 << 21)])
def test_a_member_past_the_limit_is_refused_from_its_header(tmp_path, name, size):
    member = tarfile.TarInfo(name)
    member.size = size
    with pytest.raises(SonantError, match="limit"):
        read_corpus(put(tmp_path / "a.tar.gz", gzip.compress(member.tobuf() + bytes(9999))))


@pytest.mark.parametrize("length", [512 + 32_256 + 100, 20_000])
def test_a_cut_shard_is_not_taken_for_a_short_one(tmp_path, length):
    members = [(f"{name}.wav", writers.encoded(writers.CLIPS[0])) for name in "ab"]
    whole = writers.shard(tmp_path / "a.tar", members).read_bytes()
    with pytest.raises(SonantError, match="cut short"):
        read_corpus(put(tmp_path / "a.tar", whole[:length]))


def test_a_workbook_or_xml_that_would_swell_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("sonant.utils.spreadsheets.MAX_WORKBOOK_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/workbook.xml", " " * 20_000)
    with pytest.raises(SonantError, match="limit"):
        read_corpus(tmp_path / "a.xlsx")
    with pytest.raises(SonantError, match="entities"):
        read_corpus(put(tmp_path / "a.eaf", '<!DOCTYPE x [<!ENTITY a "b">]><x>&a;</x>'))
