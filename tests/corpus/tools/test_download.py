import hashlib
import http.server
import os
import tarfile
import threading

import pytest

from sonant.corpus.reader import read_corpus
from sonant.corpus.tools.download import CATALOG, PublicCorpus, download_corpus
from sonant.utils.errors import SonantError
from tests.corpus import writers


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, asked = self.server, self.headers.get("Range")
        server.asked.append(asked)
        if self.path not in server.files:
            return self.send_error(404)
        content = server.files[self.path]
        start = int(asked[6:-1]) if asked and server.honours_ranges else 0
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start:][: server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.cuts, server.honours_ranges = {}, [], [], True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def archive(server, tmp_path, monkeypatch):
    """Serves a corpus called `small`, with a checksum."""
    members = [
        ("Top/dev/1/2/1-2.trans.txt", b"1-2-0 GO"),
        ("Top/dev/1/2/1-2-0.flac", os.urandom(200_000)),
    ]
    content = writers.shard(tmp_path / "made.tgz", members, "w:gz").read_bytes()
    server.files["/dev.tar.gz"] = content
    small = PublicCorpus("us", server.url, {"dev": hashlib.md5(content).hexdigest()})
    monkeypatch.setitem(CATALOG, "small", small)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_broken_download_continues_in_a_later_call(server, archive, tmp_path, honours_ranges):
    server.cuts, server.honours_ranges = [1 << 17], honours_ranges
    with pytest.raises(SonantError, match="again to continue"):
        download_corpus("small", tmp_path / "out")
    download_corpus("small", tmp_path / "out")
    assert server.asked[-1] == f"bytes={1 << 17}-"
    assert [utt.text for utt in read_corpus(tmp_path / "out").utterances] == ["GO"]
    requests = len(server.asked)
    download_corpus("small", tmp_path / "out")
    assert len(server.asked) == requests


def test_a_corpus_cannot_be_read_until_every_part_has_come(server, archive, tmp_path, monkeypatch):
    two_parts = PublicCorpus("us", server.url, {"dev": None, "more": None})
    monkeypatch.setitem(CATALOG, "small", two_parts)
    with pytest.raises(SonantError, match="404"):
        download_corpus("small", tmp_path / "out")
    with pytest.raises(SonantError, match="incomplete"):
        read_corpus(tmp_path / "out")
    members = [("Top/dev/1/3/1-3.trans.txt", b"1-3-0 ON"), ("Top/dev/1/3/1-3-0.flac", b"")]
    server.files["/more.tar.gz"] = writers.shard(tmp_path / "more", members, "w:gz").read_bytes()
    download_corpus("small", tmp_path / "out")
    assert [utt.text for utt in read_corpus(tmp_path / "out").utterances] == ["GO", "ON"]


def test_a_wrong_checksum_unpacks_nothing(server, archive, tmp_path):
    server.files["/dev.tar.gz"] += b"!"
    with pytest.raises(SonantError, match="checksum"):
        download_corpus("small", tmp_path / "out")
    assert not [path for path in tmp_path.glob("out/**/*") if path.is_file()]


@pytest.mark.parametrize("name", ["top/../../escaped", "top\\..\\..\\escaped"])
def test_nothing_lands_outside_the_folder(server, tmp_path, name):
    made = writers.shard(tmp_path / "made", [(name, b"x")], "w:gz")
    server.files["/HEAD.tar.gz"] = made.read_bytes()
    with pytest.raises(SonantError, match="outside"):
        download_corpus("an4", tmp_path / "out", mirror=server.url)
    assert not list(tmp_path.rglob("*escaped"))


def test_an_absolute_name_lands_inside_the_folder(server, tmp_path):
    made = writers.shard(tmp_path / "made", [(str(tmp_path / "escaped"), b"x")], "w:gz")
    server.files["/HEAD.tar.gz"] = made.read_bytes()
    download_corpus("an4", tmp_path / "out", mirror=server.url)
    [file] = tmp_path.rglob("escaped")
    assert file.is_relative_to(tmp_path / "out")


def test_links_are_never_made(server, tmp_path):
    link = tarfile.TarInfo("top/link")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "made", "w:gz") as tar:
        tar.addfile(link)
        tar.addfile(tarfile.TarInfo("top/link/inside"))
    server.files["/HEAD.tar.gz"] = (tmp_path / "made").read_bytes()
    download_corpus("an4", tmp_path / "out", mirror=server.url)
    assert not (tmp_path / "inside").exists()
    assert not (tmp_path / "out/link").is_symlink()


def test_fsdd_gets_its_transcripts_accents_and_official_split(server, tmp_path):
    members = [(f"top/recordings/{name}.wav", b"") for name in ("7_theo_4", "0_theo_5")]
    members += [("top/metadata.py", b"metadata = {'theo': {'accent': 'USA/neutral'}}\n")]
    server.files["/v1.0.10.tar.gz"] = writers.shard(tmp_path / "made", members, "w:gz").read_bytes()
    download_corpus("fsdd", tmp_path / "out", mirror=server.url)
    [test] = read_corpus(tmp_path / "out", "test").utterances
    assert (test.text, test.labels) == ("seven", {"speaker": "theo", "accent": "USA/neutral"})


def test_mistakes(server, tmp_path):
    for name, parts, message in [
        ("an5", (), "Did you mean 'an4'"),
        ("librispeech", ["dev-claen"], "Did you mean 'dev-clean'"),
        ("an4", (), "404"),
    ]:
        with pytest.raises(SonantError, match=message):
            download_corpus(name, tmp_path, parts, server.url)
    with pytest.raises(SonantError, match="not an empty folder"):
        download_corpus("fsdd", tmp_path, mirror=server.url)
