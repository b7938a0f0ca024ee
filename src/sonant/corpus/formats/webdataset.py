"""WebDataset shards: tar files in which neighbouring members with one key form a sample.

NeMo's tarred sets: shards of audio alone, beside a manifest of their flattened names.
"""

import itertools
import json
import lzma
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import webencodings

from sonant.audio.sources import (
    ArchiveSource,
    AudioSource,
    FileSource,
    LazySource,
    check_byte_limit,
    has_audio_magic,
    has_audio_suffix,
    shared_spool,
)
from sonant.corpus.formats.base import CorpusEntry, CorpusFormat
from sonant.corpus.formats.columns import RowParser
from sonant.corpus.formats.manifest import ManifestFormat, parse_json, scalar_fields
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Problem, Utterance
from sonant.utils import disk_cache
from sonant.utils.errors import SonantError
from sonant.utils.text_files import MAX_LINE_CHARS

_TEXT_SUFFIXES = (".txt", ".text", ".lab", ".json")
_MIN_CACHED_BYTES = 1 << 24
_ARCHIVE_NAME = re.compile(r"\.(tar(\.(gz|xz|bz2))?|tgz)$")


@dataclass(frozen=True)
class _TarMember:
    name: str
    content: AudioSource | bytes
    """A recording, the bytes of a text, or no bytes for a member that is neither."""

    @property
    def key(self) -> str:
        """The name up to the file name's first dot."""
        folder, slash, file = self.name.rpartition("/")
        return folder + slash + file.partition(".")[0]

    @property
    def is_text(self) -> bool:
        return isinstance(self.content, bytes) and self.name.lower().endswith(_TEXT_SUFFIXES)

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0]


class WebDatasetFormat(CorpusFormat):
    name = "webdataset"
    options = ("columns",)

    def detect(self, path: Path) -> bool:
        return path.is_file() and (_is_plain_tar(path) or bool(_ARCHIVE_NAME.search(path.name)))

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        columns = RowParser(reading, ())
        for key, group in itertools.groupby(_list_shard(path), lambda item: item.key):
            items = list(group)
            recordings = [item for item in items if isinstance(item.content, AudioSource)]
            by_stem: dict[str, list[_TarMember]] = {}
            for item in items:
                if item.is_text:
                    by_stem.setdefault(item.stem, []).append(item)
            for item in items:
                if isinstance(item.content, bytes) and not item.is_text:
                    yield _unread_problem(f"{path}:{item.name}", bool(recordings and not by_stem))
            for recording in recordings:
                # WeNet's keys may hold dots, so a longer shared stem comes first.
                name, beside = recording.stem, by_stem.pop(recording.stem, [])
                if not beside and len(recordings) == 1:
                    name, beside, by_stem = key, [*itertools.chain(*by_stem.values())], {}
                if any(item.name.lower().endswith(".txt") for item in beside):
                    for item in [item for item in beside if item.name.lower().endswith(".lab")]:
                        reason = "its recording has a .txt transcript, which is used instead."
                        yield Problem(name, f"{path}:{item.name}", reason, kind="skipped")
                        beside.remove(item)
                yield _parse_sample(
                    f"{path}:{recording.name}", name, recording, beside, columns, reading
                )
            for stem, (item, *_) in by_stem.items():
                yield Problem(stem, f"{path}:{item.name}", "it has no audio next to it. Add that.")


def _unread_problem(where: str, may_be_transcript: bool) -> Problem:
    reason = f"only audio and {', '.join(_TEXT_SUFFIXES)} are read from a shard."
    if may_be_transcript:
        return Problem("", where, f"{reason} If this is the transcript, rename it.")
    return Problem("", where, reason, kind="skipped")


def _is_plain_tar(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(262)[257:] == b"ustar"


def _parse_sample(
    where: str,
    name: str,
    recording: _TarMember,
    beside: list[_TarMember],
    columns: RowParser,
    reading: Reading,
) -> CorpusEntry:
    cells, text = {}, None
    if len(texts := [item.name for item in beside if not item.name.lower().endswith(".json")]) > 1:
        return Problem(name, where, f"either {' or '.join(texts)} could be its text. Keep one.")
    for item in beside:
        assert isinstance(item.content, bytes)
        try:
            content = _decode_text(item.content, reading.encoding)
            if item.name.lower().endswith(".json"):
                cells = scalar_fields(parse_json(content))
            else:
                text = content.strip()
        except UnicodeError:
            cure = "Save it as UTF-8, or name its encoding with --encoding."
            return Problem(name, where, f"{item.name} is not UTF-8 text. {cure}")
        except (ValueError, AttributeError, RecursionError):
            return Problem(name, where, f"{item.name} is not a JSON object. Write it again.")
    assert isinstance(recording.content, AudioSource)
    return columns.parse_row(where, cells, recording.content, name, text)


def _decode_text(content: bytes, encoding: str | None) -> str:
    """As with any text file, `encoding` is only for what is not Unicode."""
    try:
        return str(webencodings.decode(content, "utf-8", "strict")[0])
    except UnicodeError:
        return content.decode(encoding or "utf-8")


def _list_shard(path: Path) -> Iterator[_TarMember]:
    """Going through a large archive takes a while, so where its members are is cached."""
    status = path.stat()
    if status.st_size < _MIN_CACHED_BYTES or not _is_plain_tar(path):
        return _scan_tar(path)
    archive, stamp = FileSource(str(path)), [status.st_size, status.st_mtime_ns]
    with suppress(LookupError, ValueError, TypeError):
        then, rows = json.loads(disk_cache.load_arrays(str(path), "shards")["index"].tobytes())
        if then == stamp:
            return iter([_from_index_row(archive, *row) for row in rows])
    items = list(_scan_tar(path))
    if not any(isinstance(one.content, LazySource) for one in items):
        index = json.dumps([stamp, list(map(_to_index_row, items))]).encode()
        disk_cache.save_arrays(str(path), {"index": np.frombuffer(index, np.uint8)}, "shards")
    return iter(items)


def _to_index_row(item: _TarMember) -> list[object]:
    if isinstance(own := item.content, bytes):
        return [item.name, own.decode("latin-1")]
    assert isinstance(own, ArchiveSource)
    return [item.name, own.offset, own.size]


def _from_index_row(archive: FileSource, name: str, first: str | int, size: int = 0) -> _TarMember:
    is_text = isinstance(first, str)
    return _TarMember(
        name,
        str(first).encode("latin-1") if is_text else ArchiveSource(archive, int(first), size, name),
    )


def _scan_tar(path: Path) -> Iterator[_TarMember]:
    """Nothing is unpacked by name, so no member can be written anywhere."""
    archive, spool = FileSource(str(path)), shared_spool()
    try:
        is_plain = _is_plain_tar(path)
        with tarfile.open(path) as tar:
            while member := tar.next():
                name = member.name.removeprefix("./")
                is_text = name.lower().endswith(_TEXT_SUFFIXES)
                check_byte_limit(member.size, f"{path}:{name}")
                if is_text and member.size > MAX_LINE_CHARS:
                    limit = f"{MAX_LINE_CHARS:,} bytes"
                    raise SonantError(f"{path}:{name} is past the limit of {limit}. Shorten it.")
                is_hidden = name.rpartition("/")[2].startswith(".")
                opened = tar.extractfile(member) if member.isreg() and not is_hidden else None
                start = opened.read(12) if opened else b""
                if not opened:
                    continue
                if not (is_text or has_audio_suffix(name) or has_audio_magic(start)):
                    yield _TarMember(name, b"")
                elif is_plain and not is_text and not member.issparse():
                    yield _TarMember(
                        name, ArchiveSource(archive, member.offset_data, member.size, name)
                    )
                else:
                    content = start + opened.read()
                    yield _TarMember(
                        name,
                        content if is_text else LazySource(f"{path}:{name}", spool.add(content)),
                    )
            # tarfile takes a cut in a header for the end. A whole archive has a block of zeros.
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError
    except (tarfile.TarError, EOFError, OSError, ValueError, zlib.error, lzma.LZMAError):
        raise SonantError(f"{path} is cut short, or is not a tar file. Copy it again.") from None


_NEMO_MANIFEST = "tarred_audio_manifest.json"


class NemoTarredFormat(CorpusFormat):
    name = "nemo-tarred"
    options = ("columns",)
    companions = dict.fromkeys(("*.tar", "sharded_manifests*", "metadata.yaml"), "")

    def detect(self, path: Path) -> bool:
        return path.name == _NEMO_MANIFEST or (path / _NEMO_MANIFEST).is_file()

    def parts(self, path: Path, split: str | None) -> dict[Path, str]:
        folder = path if path.is_dir() else path.parent
        return {folder / _NEMO_MANIFEST: folder.name}

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        members = {
            item.name: item.content
            for shard in sorted(path.parent.glob("*.tar"))
            for item in _list_shard(shard)
            if isinstance(item.content, AudioSource)
        }
        for entry in ManifestFormat().read(path, reading):
            if isinstance(entry, Utterance):
                # A recording that several rows share is stored once, and they count `-sub1` on.
                name = getattr(entry.audio.source, "name", "").replace("/", "_")
                source = members.get(name) or members.get(re.sub(r"-sub\d+(?=\.\w+$)", "", name))
                entry = replace(
                    entry, audio=replace(entry.audio, source=source or entry.audio.source)
                )
            yield entry
