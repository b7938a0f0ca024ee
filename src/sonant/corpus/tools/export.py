"""Exporting a corpus as JSON Lines, CSV, a wav2letter list, a Kaldi folder or tar shards."""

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
    """An utterance whose audio could be read, with its measurements."""

    utterance: Utterance
    stats: AudioStats

    @property
    def text(self) -> str:
        """The transcript, on one line."""
        return " ".join((self.utterance.text or "").split())

    @property
    def labels(self) -> dict[str, str]:
        return exported_labels(self.utterance)


def exported_labels(utterance: Utterance) -> dict[str, str]:
    """Return the labels and split, renaming any label that a reader would take for a field."""
    labels = {
        f"{name}_label" if column_key(name) in _RESERVED_COLUMNS else name: value
        for name, value in utterance.labels.items()
    }
    return labels | ({"split": utterance.split} if utterance.split else {})


class _AudioLocator:
    """Finds a path for each utterance, copying to FLAC the audio that a format cannot point to."""

    def __init__(self, folder: Path, open_staging: Callable[[], Path]) -> None:
        """`open_staging` returns the folder that holds the copies until they move to `folder`."""
        self._folder, self._staging, self._num_copied = folder, cache(open_staging), 0
        self._path_of = lru_cache(maxsize=4096)(_external_path)  # Segments share their recording.

    def locate(
        self, row: _ExportRow, allows_spans: bool = True, forbidden: str = r"[\r\n]"
    ) -> tuple[str, AudioSpan]:
        """Return the path to write in the exported corpus, and the span within that file.

        `allows_spans` says whether the format can refer to a part of a file. `forbidden` matches
        what the format cannot hold in a path.
        """
        span = row.utterance.audio
        name = self._path_of(span.source)
        is_whole = not span.offset and span.duration is None and span.channel is None
        is_expressible = span.speed == 1 and (allows_spans or is_whole)
        if name and is_expressible and not re.search(forbidden, name):
            return name, span
        if not self._num_copied:
            log.info("Audio that this format cannot point to is being copied to %s", self._folder)
        self._num_copied += 1
        path = self._folder / f"{self._num_copied:07}.flac"
        if re.search(forbidden, str(path)):
            raise SonantError(f"This format cannot hold the path {path}. Choose a plainer --out.")
        atomic_write(self._staging() / path.name, _encode_flac(row))
        return str(path), AudioSpan.of(path)


def _external_path(source: AudioSource) -> str | None:
    """Return the path by which another program can open the audio, if there is one."""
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
        for utterance, stats in zip(corpus.utterances, measurements, strict=True):
            if isinstance(stats, AudioError):
                problems.append(utterance.problem(stats))
            elif not stats.seconds:
                problems.append(utterance.problem(f"{utterance.audio} has no samples here."))
            else:
                count += 1
                yield _ExportRow(utterance, stats)
        if not count:
            raise SonantError(f"None of {corpus.source} can be read:{format_problems(problems)}")

    out = out.absolute()
    with ExitStack() as stack:
        if kind in _FOLDER_FORMATS:
            staging = stack.enter_context(staged_dir(out))
            locator = _AudioLocator(out / "audio", lambda: staging / "audio")
        else:
            staging, copies = stack.enter_context(staged_file(out)), Path(f"{out}.audio")
            locator = _AudioLocator(copies, lambda: stack.enter_context(staged_dir(copies)))
        WRITERS[kind](rows(), staging, locator)
    unread = find_unread_files(corpus)
    if skipped := corpus.skipped + unread.skipped:
        title = f"Left out on purpose ({count_entries(skipped):,}):"
        log.info("%s", "\n".join([title, *summarize_problems(skipped, 1)]))
    log_problems(problems, "Entries left out")
    log_problems(unread.problems, "Files not read")
    return count


def _manifest_record(row: _ExportRow, locator: _AudioLocator) -> dict[str, Any]:
    name, span = locator.locate(row)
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


def _write_jsonl(rows: Iterator[_ExportRow], out: Path, locator: _AudioLocator) -> None:
    encode = json.JSONEncoder(ensure_ascii=False).encode
    _write_lines(out, (encode(_manifest_record(row, locator)) for row in rows))


def _write_csv(rows: Iterator[_ExportRow], out: Path, locator: _AudioLocator) -> None:
    write_csv(out, [_manifest_record(row, locator) for row in rows])


class _UniqueKeys:
    """Turns ids into distinct keys that have none of the `forbidden` characters."""

    def __init__(self, forbidden: str = r"\s") -> None:
        self._forbidden, self._taken = forbidden, set[str]()

    def add(self, name: str) -> str:
        base = re.sub(self._forbidden, "_", name)
        keys = (f"{base}_{number}" if number > 1 else base for number in itertools.count(1))
        key = next(key for key in keys if key not in self._taken)
        self._taken.add(key)
        return key


def _write_lst(rows: Iterator[_ExportRow], out: Path, locator: _AudioLocator) -> None:
    keys, splits = _UniqueKeys(), set()

    def line(row: _ExportRow) -> str:
        splits.add(row.utterance.split)
        path, _ = locator.locate(row, allows_spans=False, forbidden=r"\s|:\d+$")
        return f"{keys.add(row.utterance.id)} {path} {1000 * row.stats.seconds:.2f} {row.text}"

    _write_lines(out, (line(row).rstrip() for row in rows))
    if len(splits) > 1:
        log.warning("A list has no splits, so they are merged. To export one, name it: DATA:split")


def _write_kaldi(rows: Iterator[_ExportRow], out: Path, locator: _AudioLocator) -> None:
    tables: dict[str, dict[str, str]] = {}
    recordings: dict[str, str] = {}
    keys, has_segments = _UniqueKeys(), False

    def put(file: str, key: str, value: str) -> None:
        is_path = file.endswith(".scp")
        tables.setdefault(file, {})[key] = value if is_path else " ".join(value.split())

    # Kaldi needs sorting by id to sort by speaker too. A speaker prefix on each id ensures that.
    all_rows = list(rows)
    by_id = sorted((row.utterance.id, row.utterance.label("speaker")) for row in all_rows)
    needs_prefix = any(first[1] > second[1] for first, second in itertools.pairwise(by_id))
    for row in all_rows:
        name, speaker = row.utterance.id, row.utterance.label("speaker")
        seconds, is_audio = row.stats.seconds, bool(row.stats.sample_rate)
        key = keys.add(f"{speaker}-{name}" if needs_prefix and speaker else name)
        if key != name:
            put("utt2id", key, name)
        # Kaldi would run a path that ends in a bar as a command.
        path, span = locator.locate(row, allows_spans=is_audio, forbidden=r"[\r\n]|[|\s]$")
        put("wav.scp" if is_audio else "feats.scp", key, path)
        has_segments |= bool(span.offset) or span.duration is not None or span.channel is not None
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
    if has_segments:
        tables["wav.scp"] = {key: path for path, key in recordings.items()}
    else:
        del tables["segments"]
    by_speaker: dict[str, list[str]] = {}
    for key, speaker in sorted(tables["utt2spk"].items()):
        by_speaker.setdefault(speaker, []).append(key)
    tables["spk2utt"] = {speaker: " ".join(ids) for speaker, ids in by_speaker.items()}
    for file, table in tables.items():
        _write_lines(out / file, (f"{key} {table[key]}".rstrip() for key in sorted(table)))


def _write_shards(rows: Iterator[_ExportRow], out: Path, locator: _AudioLocator) -> None:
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
                if text is not None:
                    members["txt"] = text.encode(errors="replace")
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
