import bz2
import gzip
import lzma

import pytest
from xopen import xopen

from sonant.utils.errors import SonantError
from sonant.utils.text_files import UTF8_ONLY, peek_text, read_byte_blocks, read_text

TEXT = "ab\nÚžasný večer\nc\n"
READERS = [read_text, lambda *arguments: b"".join(read_byte_blocks(*arguments)).decode()]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "file"


@pytest.mark.parametrize("named", [None, "cp1250"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), *(("\ufeff", f"utf-{kind}") for kind in "8 16-le 16-be 32-le 32-be".split())],
)
def test_unicode_reads_alike_whatever_encoding_is_named(file, mark, encoding, named):
    file.write_bytes(f"{mark}ab\r\nÚžasný večer\rc\n".encode(encoding))
    assert [read(file, named) for read in (*READERS, peek_text)] == [TEXT] * 3


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(("encoding", "line"), [("cp1250", 2), ("cp852", 2), ("utf-16-le", 1)])
def test_any_other_encoding_must_be_named(file, read, encoding, line):
    file.write_bytes(TEXT.encode(encoding))
    with pytest.raises(SonantError, match=f"file:{line}: this is not UTF-8 text.* --encoding"):
        read(file)
    assert read(file, encoding) == TEXT


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ("cp1252", "file:2: this is not UTF-8 or cp1252 text.* another --encoding"),
        (UTF8_ONLY, r"file:2: .* Save the file as UTF-8\.$"),
        ("utf-16", "file: .* another --encoding, such as utf-16-le"),
        ("czech", "--encoding czech: there is no such encoding"),
        ("hex", "--encoding hex: there is no such encoding"),
    ],
)
def test_the_cure_is_one_that_the_user_has(file, encoding, message):
    file.write_bytes("a\nchuť\n".encode("cp1250"))
    with pytest.raises(SonantError, match=message):
        read_text(file, encoding)


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, bytes])
@pytest.mark.parametrize("name", ["file", "file.gz"])
def test_compression_is_told_by_content(tmp_path, compress, name):
    (tmp_path / name).write_bytes(compress(TEXT.encode("utf-16")))
    assert read_text(tmp_path / name) == TEXT


@pytest.mark.parametrize("kind", ["gz", "bz2", "xz", "zst"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:11] + b"\xff" * 90])
def test_a_damaged_archive_is_refused(file, kind, damage):
    with xopen(file, "w", threads=0, format=kind) as packed:
        packed.write(TEXT)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(SonantError, match="cut short or damaged"):
        read_text(file)


@pytest.mark.parametrize("read", READERS)
def test_a_null_character_is_named(file, read):
    file.write_bytes(b"a\nb\0\n")
    with pytest.raises(SonantError, match=r"file:2: .* null character.* --encoding utf-16-le"):
        read(file)


def test_blocks_hold_whole_lines(file, monkeypatch):
    monkeypatch.setattr("sonant.utils.text_files._BLOCK_CHARS", 4)
    file.write_bytes(b"ab\r\ncd\re\nfgh")
    assert list(read_byte_blocks(file)) == [b"ab\ncd\n", b"e\nfgh\n"]
    file.write_bytes(b"ab\ncd\ne\n\xff")
    with pytest.raises(SonantError, match="file:4: "):
        list(read_byte_blocks(file))
