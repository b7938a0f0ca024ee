"""Writing a corpus in another format."""

import io
import itertools
import json
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from sonant.audio.io import Audio, AudioSpan, TextInput, read_signal
from sonant.audio.sources import ArchiveSource, AudioError, AudioSource, FileSource
from sonant.corpus.formats.columns import COLUMN_NAMES, column_key
from sonant.corpus.hashing import embed_source_hash
from sonant.corpus.reader import Corpus, find_unread_files
from sonant.corpus.tools.audio_stats import AudioStats, compute_audio_stats
from sonant.corpus.utterance import (
    Utterance,
    count_entries,
    format_problems,
    log_problems,
    summarize_problems,
)
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.files import atomic_open, atomic_write, staged_dir, staged_file
from sonant.utils.spreadsheets import write_csv

UTTERANCES_PER_SHARD = 1000
_FOLDER_FORMATS = "kaldi", "tar"
_RESERVED_COLUMNS = {
    key for field, keys in COLUMN_NAMES.items() if field != "speaker" for key in keys
}


@dataclass(frozen=True)
class _ExportRow:
    utterance: Utterance
    stats: AudioStats

    @property
    def text(self) -> str:
        """On one line."""
        return " ".join((self.utterance.text or "").split())

    @property
    def labels(self) -> dict[str, str]:
        return exported_labels(self.utterance)


def exported_labels(utterance: Utterance) -> dict[str, str]:
    """Named so that none can be taken for a field when they are read again."""
    labels = utterance.labels.items()
    own = {f"{k}_label" if column_key(k) in _RESERVED_COLUMNS else k: value for k, value in labels}
    return own | ({"split": utterance.split} if utterance.split else {})


class _AudioLocator:
    """Refers to audio where it lies. What a format cannot refer to is written out as FLAC."""

    def __init__(self, folder: Path, open_staging: Callable[[], Path]) -> None:
        """`open_staging` gives the folder that holds the copies until they move to `folder`."""
        self._folder, self._staging, self._num_copied = folder, cache(open_staging), 0
        self._external_path = lru_cache(maxsize=4096)(
            _external_path
        )  # Segments share their recording.

    def locate(
        self, row: _ExportRow, cuts: bool = True, unfit: str = r"[\r\n]"
    ) -> tuple[str, AudioSpan]:
        span, name = row.utterance.audio, self._external_path(row.utterance.audio.source)
        is_whole = not span.offset and span.duration is None and span.channel is None
        if name and not re.search(unfit, name) and span.speed == 1 and (cuts or is_whole):
            return name, span
        if not self._num_copied:
            log.info("Audio that this format cannot point to is being copied to %s", self._folder)
        self._num_copied += 1
        path = self._folder / f"{self._num_copied:07}.flac"
        if re.search(unfit, str(path)):
            raise SonantError(f"This format cannot hold the path {path}. Choose a plainer --out.")
        atomic_write(self._staging() / path.name, _encode_flac(row))
        return str(path), AudioSpan.of(path)


def _external_path(source: AudioSource) -> str | None:
    """What another program can open it by, if anything."""
    is_addressed = isinstance(source, ArchiveSource) and source.size is None
    return str(source) if isinstance(source, FileSource) or is_addressed else None


def _encode_flac(row: _ExportRow) -> bytes:
    signal = read_signal(row.utterance.audio)
    if not isinstance(signal, Audio):
        cure = "Keep it as it is." if isinstance(signal, TextInput) else "Use --format jsonl."
        raise SonantError(f"{row.utterance.audio} is not audio. {cure}")
    return embed_source_hash(signal.encode(), row.utterance.audio)


def export_corpus(corpus: Corpus, kind: str, out: Path) -> int:
    """Write every utterance that can be read, and return how many there were.

    Nothing appears at `out` until all of it is written.
    """
    problems, count = list(corpus.problems), 0

    def rows() -> Iterator[_ExportRow]:
        nonlocal count
        measurements = compute_audio_stats(corpus, "Exporting")
        for utterance, measured in zip(corpus.utterances, measurements, strict=True):
            if isinstance(measured, AudioError):
                problems.append(utterance.problem(measured))
            elif not measured.seconds:
                problems.append(utterance.problem(f"{utterance.audio} has no samples here."))
            else:
                count += 1
                yield _ExportRow(utterance, measured)
        if not count:
            raise SonantError(f"None of {corpus.source} can be read:{format_problems(problems)}")

    out = out.absolute()
    with ExitStack() as stack:
        if kind in _FOLDER_FORMATS:
            staging = stack.enter_context(staged_dir(out))
            placer = _AudioLocator(out / "audio", lambda: staging / "audio")
        else:
            staging, copies = stack.enter_context(staged_file(out)), Path(f"{out}.audio")
            placer = _AudioLocator(copies, lambda: stack.enter_context(staged_dir(copies)))
        WRITERS[kind](rows(), staging, placer)
    unread = find_unread_files(corpus)
    if skipped := corpus.skipped + unread.skipped:
        title = f"Left out on purpose ({count_entries(skipped):,}):"
        log.info("%s", "\n".join([title, *summarize_problems(skipped, 1)]))
    log_problems(problems, "Entries left out")
    log_problems(unread.problems, "Files not read")
    return count


def _manifest_record(row: _ExportRow, placer: _AudioLocator) -> dict[str, Any]:
    name, span = placer.locate(row)
    record = {
        "id": row.utterance.id,
        "audio_filepath": name,
        "offset": round(span.offset, 7),
        "duration": round(row.stats.seconds, 7),
        "text": row.utterance.text,
        "channel": span.channel,
    }
    return {key: value for key, value in record.items() if value is not None} | row.labels


def _write_lines(out: Path, lines: Iterable[str]) -> None:
    with atomic_open(out) as file:
        file.writelines(f"{line}\n".encode(errors="backslashreplace") for line in lines)


def _write_jsonl(rows: Iterator[_ExportRow], out: Path, placer: _AudioLocator) -> None:
    encode = json.JSONEncoder(ensure_ascii=False).encode
    _write_lines(out, (encode(_manifest_record(row, placer)) for row in rows))


def _write_csv(rows: Iterator[_ExportRow], out: Path, placer: _AudioLocator) -> None:
    write_csv(out, [_manifest_record(row, placer) for row in rows])


class _UniqueKeys:
    """Ids as single words, kept distinct."""

    def __init__(self, unfit: str = r"\s") -> None:
        self._forbidden, self._taken = unfit, set[str]()

    def add(self, name: str) -> str:
        base = re.sub(self._forbidden, "_", name)
        keys = (f"{base}_{number}" if number > 1 else base for number in itertools.count(1))
        self._taken.add(key := next(key for key in keys if key not in self._taken))
        return key


def _write_lst(rows: Iterator[_ExportRow], out: Path, placer: _AudioLocator) -> None:
    keys, splits = _UniqueKeys(), set()

    def line(row: _ExportRow) -> str:
        splits.add(row.utterance.split)
        path, _ = placer.locate(row, cuts=False, unfit=r"\s|:\d+$")
        return f"{keys.add(row.utterance.id)} {path} {1000 * row.stats.seconds:.2f} {row.text}"

    _write_lines(out, (line(row).rstrip() for row in rows))
    if len(splits) > 1:
        log.warning("A list has no splits, so they are merged. Export DATA:split to part them.")


def _write_kaldi(rows: Iterator[_ExportRow], out: Path, placer: _AudioLocator) -> None:
    tables: dict[str, dict[str, str]] = {}
    recordings: dict[str, str] = {}
    keys, is_cut = _UniqueKeys(), False

    def put(file: str, key: str, value: str) -> None:
        tables.setdefault(file, {})[key] = " ".join(value.split()) if file[-4:] != ".scp" else value

    # Kaldi wants the order by id to be the order by speaker, which a prefix ensures.
    listed = list(rows)
    by_id = sorted((row.utterance.id, row.utterance.label("speaker")) for row in listed)
    needs_prefix = any(one[1] > after[1] for one, after in itertools.pairwise(by_id))
    for row in listed:
        name, speaker, seconds = (
            row.utterance.id,
            row.utterance.label("speaker"),
            row.stats.seconds,
        )
        key = keys.add(f"{speaker}-{name}" if needs_prefix and speaker else name)
        if key != name:
            put("utt2id", key, name)
        # Kaldi would run a name that ends in a bar.
        path, span = placer.locate(row, cuts=bool(row.stats.sample_rate), unfit=r"[\r\n]|[|\s]$")
        put("wav.scp" if row.stats.sample_rate else "feats.scp", key, path)
        is_cut |= bool(span.offset) or span.duration is not None or span.channel is not None
        times = f"{span.offset:.7f} {span.offset + seconds:.7f}"
        channel = "" if span.channel is None else span.channel
        put("segments", key, f"{recordings.setdefault(path, key)} {times} {channel}")
        put("utt2dur", key, f"{seconds:.7f}")
        labels = row.labels
        put("utt2spk", key, re.sub(r"\s", "_", labels.pop("speaker", key)))
        for label, value in labels.items():
            put("utt2" + re.sub(r"\W", "_", label), key, value)
        if row.utterance.text is not None:
            put("text", key, row.text)
    if is_cut:
        tables["wav.scp"] = {key: path for path, key in recordings.items()}
    else:
        del tables["segments"]
    by_speaker: dict[str, list[str]] = {}
    for key, speaker in sorted(tables["utt2spk"].items()):
        by_speaker.setdefault(speaker, []).append(key)
    tables["spk2utt"] = {speaker: " ".join(own) for speaker, own in by_speaker.items()}
    for file, table in tables.items():
        _write_lines(out / file, (f"{key} {table[key]}".rstrip() for key in sorted(table)))


def _write_shards(rows: Iterator[_ExportRow], out: Path, placer: _AudioLocator) -> None:
    keys = _UniqueKeys(r"[^\w-]")
    for number in itertools.count():
        if not (shard := list(itertools.islice(rows, UTTERANCES_PER_SHARD))):
            break
        with (
            atomic_open(out / f"shard-{number:06}.tar") as file,
            tarfile.open(fileobj=file, mode="w") as tar,
        ):
            for row in shard:
                key, text = keys.add(row.utterance.id), row.utterance.text
                fields = {"id": row.utterance.id, **row.labels}
                members = {"flac": _encode_flac(row), "json": json.dumps(fields).encode()}
                members |= {} if text is None else {"txt": text.encode(errors="replace")}
                for suffix, content in members.items():
                    member = tarfile.TarInfo(f"{key}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))


WRITERS: dict[str, Callable[[Iterator[_ExportRow], Path, _AudioLocator], None]] = {
    "jsonl": _write_jsonl,
    "csv": _write_csv,
    "lst": _write_lst,
    "kaldi": _write_kaldi,
    "tar": _write_shards,
}
