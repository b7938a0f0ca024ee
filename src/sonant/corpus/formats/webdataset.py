"""Corpora in tar shards: WebDataset, WeNet and NeMo's tarred sets.

Recordings in an uncompressed shard are read in place, by their offsets. Those in a compressed shard
are copied to a temporary spool.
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

from sonant.audio import sources
from sonant.audio.sources import ArchiveSource, AudioSource, FileSource, LazySource
from sonant.corpus.formats.base import CorpusEntry, CorpusFormat, group_by
from sonant.corpus.formats.columns import RowParser
from sonant.corpus.formats.manifest import ManifestFormat, parse_json, scalar_fields
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Problem, Utterance
from sonant.utils import disk_cache
from sonant.utils.errors import SonantError
from sonant.utils.text_files import MAX_LINE_CHARS

_TEXT_SUFFIXES = (".txt", ".text", ".lab", ".json")
_NEMO_MANIFEST = "tarred_audio_manifest.json"
_MIN_CACHED_BYTES = 1 << 24  # A smaller shard is scanned each time.
_ARCHIVE_NAME = re.compile(r"\.(tar(\.(gz|xz|bz2))?|tgz)$")


@dataclass(frozen=True)
class _TarMember:
    """A file in a shard."""

    name: str
    content: AudioSource | bytes
    """A recording, the bytes of a text file, or empty bytes for a member that is neither."""

    @property
    def key(self) -> str:
        """WebDataset's sample key, which is the path up to the file name's first dot."""
        folder, slash, file = self.name.rpartition("/")
        return folder + slash + file.partition(".")[0]

    @property
    def is_text(self) -> bool:
        return isinstance(self.content, bytes) and self.name.lower().endswith(_TEXT_SUFFIXES)

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0]


class WebDatasetFormat(CorpusFormat):
    """A WebDataset shard: a tar file in which neighbouring members with one key form a sample."""

    name = "webdataset"
    options = ("columns",)

    def detect(self, path: Path) -> bool:
        return path.is_file() and (_is_plain_tar(path) or bool(_ARCHIVE_NAME.search(path.name)))

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        parser = RowParser(reading, ())
        for key, group in itertools.groupby(_list_shard(path), lambda member: member.key):
            members = list(group)
            recordings = [member for member in members if isinstance(member.content, AudioSource)]
            texts = [member for member in members if member.is_text]
            by_stem = group_by(texts, lambda member: member.stem)
            for member in members:
                if isinstance(member.content, bytes) and not member.is_text:
                    yield _unread_problem(f"{path}:{member.name}", bool(recordings and not texts))
            for recording in recordings:
                # WeNet's keys may hold dots, so a longer shared stem comes first.
                name, sidecars = recording.stem, by_stem.pop(recording.stem, [])
                if not sidecars and len(recordings) == 1:
                    name, sidecars = key, list(itertools.chain(*by_stem.values()))
                    by_stem.clear()
                if any(file.name.lower().endswith(".txt") for file in sidecars):
                    for file in [file for file in sidecars if file.name.lower().endswith(".lab")]:
                        reason = "its recording has a .txt transcript, which is used instead."
                        yield Problem(name, f"{path}:{file.name}", reason, kind="skipped")
                        sidecars.remove(file)
                where = f"{path}:{recording.name}"
                yield _parse_sample(where, name, recording, sidecars, parser, reading)
            for stem, (file, *_) in by_stem.items():
                yield Problem(stem, f"{path}:{file.name}", "it has no audio next to it. Add that.")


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
    sidecars: list[_TarMember],
    parser: RowParser,
    reading: Reading,
) -> CorpusEntry:
    """Turn a recording and its text and JSON members into an utterance."""
    cells, text = {}, None
    texts = [member.name for member in sidecars if not member.name.lower().endswith(".json")]
    if len(texts) > 1:
        return Problem(name, where, f"either {' or '.join(texts)} could be its text. Keep one.")
    for member in sidecars:
        assert isinstance(member.content, bytes)
        try:
            content = _decode_text(member.content, reading.encoding)
            if member.name.lower().endswith(".json"):
                cells = scalar_fields(parse_json(content))
            else:
                text = content.strip()
        except UnicodeError:
            cure = "Save it as UTF-8, or name its encoding with --encoding."
            return Problem(name, where, f"{member.name} is not UTF-8 text. {cure}")
        except (ValueError, AttributeError, RecursionError):
            return Problem(name, where, f"{member.name} is not a JSON object. Write it again.")
    assert isinstance(recording.content, AudioSource)
    return parser.parse_row(where, cells, recording.content, name, text)


def _decode_text(content: bytes, encoding: str | None) -> str:
    """Decode a member. As with any text file, `encoding` applies only if it is not Unicode."""
    try:
        return str(webencodings.decode(content, "utf-8", "strict")[0])
    except UnicodeError:
        return content.decode(encoding or "utf-8")


def _list_shard(path: Path) -> Iterator[_TarMember]:
    """List a shard's members. The index of a large uncompressed shard is cached."""
    status = path.stat()
    if status.st_size < _MIN_CACHED_BYTES or not _is_plain_tar(path):
        return _scan_tar(path)
    archive, stamp = FileSource(str(path)), [status.st_size, status.st_mtime_ns]
    with suppress(LookupError, ValueError, TypeError):
        cached = disk_cache.load_arrays(str(path), "shards")["index"]
        cached_stamp, rows = json.loads(cached.tobytes())
        if cached_stamp == stamp:
            return iter([_from_index_row(archive, *row) for row in rows])
    members = list(_scan_tar(path))
    if not any(isinstance(member.content, LazySource) for member in members):
        index = json.dumps([stamp, list(map(_to_index_row, members))]).encode()
        disk_cache.save_arrays(str(path), {"index": np.frombuffer(index, np.uint8)}, "shards")
    return iter(members)


def _to_index_row(member: _TarMember) -> list[object]:
    """Serialise a member as `[name, text]`, or a recording as `[name, offset, size]`."""
    if isinstance(member.content, bytes):
        return [member.name, member.content.decode("latin-1")]
    assert isinstance(member.content, ArchiveSource)
    return [member.name, member.content.offset, member.content.size]


def _from_index_row(archive: FileSource, name: str, value: str | int, size: int = 0) -> _TarMember:
    if isinstance(value, str):
        return _TarMember(name, value.encode("latin-1"))
    return _TarMember(name, ArchiveSource(archive, int(value), size, name))


def _scan_tar(path: Path) -> Iterator[_TarMember]:
    """Yield a shard's regular files.

    Nothing is extracted by name, so no member can be written to an arbitrary path.
    """
    archive, spool = FileSource(str(path)), sources.shared_spool()
    try:
        is_plain = _is_plain_tar(path)
        with tarfile.open(path) as tar:
            while member := tar.next():
                name = member.name.removeprefix("./")
                is_text = name.lower().endswith(_TEXT_SUFFIXES)
                sources.check_byte_limit(member.size, f"{path}:{name}")
                if is_text and member.size > MAX_LINE_CHARS:
                    limit = f"{MAX_LINE_CHARS:,} bytes"
                    raise SonantError(f"{path}:{name} is past the limit of {limit}. Shorten it.")
                is_hidden = name.rpartition("/")[2].startswith(".")
                opened = tar.extractfile(member) if member.isreg() and not is_hidden else None
                if not opened:
                    continue
                start = opened.read(12)
                if is_text:
                    yield _TarMember(name, start + opened.read())
                elif not (sources.has_audio_suffix(name) or sources.has_audio_magic(start)):
                    yield _TarMember(name, b"")
                elif is_plain and not member.issparse():
                    source = ArchiveSource(archive, member.offset_data, member.size, name)
                    yield _TarMember(name, source)
                else:
                    fetch = spool.add(start + opened.read())
                    yield _TarMember(name, LazySource(f"{path}:{name}", fetch))
            # tarfile takes a truncated header for the end, but a real end is a block of zeros.
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError
    except (tarfile.TarError, EOFError, OSError, ValueError, zlib.error, lzma.LZMAError):
        raise SonantError(f"{path} is cut short, or is not a tar file. Copy it again.") from None


class NemoTarredFormat(CorpusFormat):
    """NeMo's tarred set: shards of audio alone, beside a manifest of their flattened names."""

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
            member.name: member.content
            for shard in sorted(path.parent.glob("*.tar"))
            for member in _list_shard(shard)
            if isinstance(member.content, AudioSource)
        }
        for entry in ManifestFormat().read(path, reading):
            if isinstance(entry, Utterance):
                # A recording that several rows share is stored once, and the rows add `-subN`.
                name = getattr(entry.audio.source, "name", "").replace("/", "_")
                source = members.get(name) or members.get(re.sub(r"-sub\d+(?=\.\w+$)", "", name))
                if source:
                    entry = replace(entry, audio=replace(entry.audio, source=source))
            yield entry
