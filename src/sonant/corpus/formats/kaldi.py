"""Audio given as a shell command. Plain conversions of one file are read without running it,
unless only that program can decode the file.

A Kaldi data folder: `wav.scp` or `feats.scp`, with `text`, `segments`, `utt2*` and `spk2*`.
"""

import os
import re
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path

from sonant.audio.backends.libsndfile import needs_sph2pipe
from sonant.audio.io import AudioSpan
from sonant.audio.sources import (
    MAX_SOURCE_BYTES,
    AudioError,
    AudioSource,
    FileSource,
    LazySource,
    check_byte_limit,
    shared_spool,
)
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.formats.base import (
    CorpusEntry,
    CorpusFormat,
    SearchDirs,
    checked_duration,
    parse_audio_source,
    parse_seconds,
    search_dirs,
    split_first_word,
)
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Problem, Utterance
from sonant.utils.text_files import read_lines

_SHELL_SYNTAX = re.compile(r"""[|&;<>`$(){}*?~\[\n]""")
_QUOTED = re.compile(r"""'[^']*'|"[^"`$\\]*\"""")

# For each program: options that stand alone, and options with a value. None changes the speech.
_SAFE_OPTIONS = {
    "cat": ("", ""),
    "flac": (r"-[cds]+|--(decode|stdout|silent|totally-silent)", ""),
    "sph2pipe": (r"-[pua]", r"-[fct]"),
    "sox": (r"-[RGqs2]|-V\d?|--(norm|no-dither|ignore-length)", r"-[trbec]|--(type|rate|channels)"),
    "ffmpeg": (
        r"-(y|vn|nostdin|hide_banner|nostats)",
        r"-(i|f|ar|ac|ab|acodec|c:a|b:a|v|loglevel|sample_fmt)",
    ),
}
_STDOUT_NAMES = ("-", "pipe:", "pipe:1")


class PipeResolver:
    def __init__(self, folders: SearchDirs, allowed: bool) -> None:
        self._folders, self._allowed = folders, allowed
        self._spool = shared_spool()
        self._spans: dict[str, AudioSpan] = {}

    def resolve(self, command: str) -> AudioSpan:
        """Raises ValueError for a command that would have to be run and may not be."""
        if command not in self._spans:
            span, to_run = _parse_conversion(command, self._folders), command
            if span and self._allowed and "sph2pipe" in command and _needs_sph2pipe(span.source):
                to_run = _resolve_command_path(command, span.source)
                span = None
            if span is None and not self._allowed:
                raise ValueError(
                    f"its audio comes from a command ({command[:80]}). "
                    "If you trust this corpus to run programs, pass --allow-commands."
                )
            self._spans[command] = span or AudioSpan(
                LazySource(f"`{command}`", self._run_once(to_run))
            )
        return self._spans[command]

    def _run_once(self, command: str) -> Callable[[], bytes]:
        """All the segments of a recording share one run of its command."""
        lock = threading.Lock()
        kept: list[Callable[[], bytes]] = []

        def fetch() -> bytes:
            with lock:
                if not kept:
                    kept.append(self._spool.add(_run_command(command)))
            return kept[0]()

        return fetch


def _needs_sph2pipe(source: AudioSource) -> bool:
    try:
        with source.open() as file:
            return needs_sph2pipe(file)
    except (OSError, ValueError):  # Whoever reads the audio reports that.
        return False


def _resolve_command_path(command: str, source: AudioSource) -> str:
    """A relative path may be counted from the corpus, while a command runs in the user's folder."""
    if not isinstance(source, FileSource) or os.path.isfile(source.name):
        return command
    words = [str(source) if word == source.name else word for word in shlex.split(command)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _run_command(command: str) -> bytes:
    with (
        tempfile.TemporaryFile() as messages,
        subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=messages
        ) as process,
    ):
        assert process.stdout
        output = process.stdout.read(MAX_SOURCE_BYTES + 1)
        process.stdout.close()  # Ends a command that would go on writing.
        check_byte_limit(len(output), f"The output of `{command}`")
        if status := process.wait():
            messages.seek(0)
            said = " ".join(messages.read(300).decode(errors="replace").split())
            raise AudioError(
                f"`{command}`", f"failed with status {status} ({said}). Try it by hand."
            )
    return output


def _parse_conversion(command: str, folders: SearchDirs) -> AudioSpan | None:
    if _SHELL_SYNTAX.search(_QUOTED.sub("", command)):
        return None
    try:
        program, *words = shlex.split(command)
        alone, with_value = _SAFE_OPTIONS[program := program.rpartition("/")[2]]
        options, operands, rest = {}, [], iter(words)
        for word in rest:
            if word in _STDOUT_NAMES or not word.startswith("-"):
                operands.append(word)
            elif re.fullmatch(with_value, word):
                options[word] = next(rest)
            elif not re.fullmatch(alone, word):
                return None
            # Options before these programs' input may describe a file with no header.
            before_input = not operands if program == "sox" else "-i" not in options
            is_raw = options.get("-t") == "raw" or options.keys() & {"-r", "-ar", "-e"}
            if program in ("sox", "ffmpeg") and before_input and is_raw:
                return None
        file, *after = [options["-i"], *operands] if program == "ffmpeg" else operands
        if file in _STDOUT_NAMES or "://" in file:
            return None
        span = AudioSpan(FileSource(file, folders))
        if program == "sph2pipe" and not after:
            return _apply_sph2pipe_options(span, options)
        if program == "sox" and after[:1] == ["-"]:
            return _apply_sox_effects(span, after[1:])
        return span if all(word in _STDOUT_NAMES for word in after) else None
    except (KeyError, StopIteration, ValueError):
        return None


def _parse_channel(number: str) -> int:
    if int(number) < 1:
        raise ValueError
    return int(number) - 1


def _apply_sph2pipe_options(span: AudioSpan, options: dict[str, str]) -> AudioSpan:
    first, last = options.get("-t", ":").split(":")
    start = parse_seconds(first or "0", "start")
    duration = checked_duration(start, parse_seconds(last, "end")) if last else None
    channel = _parse_channel(options["-c"]) if "-c" in options else None
    return replace(span, offset=start, duration=duration, channel=channel)


def _apply_sox_effects(span: AudioSpan, effects: list[str]) -> AudioSpan | None:
    for effect, value in zip(effects[::2], effects[1::2], strict=True):
        if effect == "remix" and span.channel is None:
            span = replace(span, channel=_parse_channel(value))
        elif effect == "speed" and 0.25 <= float(value) <= 4:
            span = replace(span, speed=span.speed * float(value))
        elif effect not in ("rate", "channels"):
            return None
    return span


_SCP_FILES = ("wav.scp", "feats.scp")  # Audio is preferred. To use the features, name their file.
_NON_LABEL_FILES = {"spk2utt", "utt2dur", "utt2num_frames"}


class KaldiFormat(CorpusFormat):
    name = "kaldi"
    companions = dict.fromkeys(("*.scp", "*.ark", "spk2*", "utt2*", "reco2*", "split[0-9]*"), "")

    def detect(self, path: Path) -> bool:
        return path.name in _SCP_FILES or any((path / name).is_file() for name in _SCP_FILES)

    def parts(self, path: Path, split: str | None) -> dict[Path, str]:
        listings = (path / name for name in _SCP_FILES)
        listing = next(filter(Path.is_file, listings), path)
        return {listing: listing.parent.name}

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        def recording(value: str) -> AudioSpan:
            if not value:
                raise ValueError(f"its line in {path.name} names no file. Add one after the id.")
            if value.endswith("|"):
                return commands.resolve(value[:-1].strip())
            return AudioSpan(parse_audio_source(value, folders))

        # Kaldi runs from the folder above `data/train`; other corpora count from their own root.
        folder = path.parent
        folders = search_dirs(folder.parent, folder, folder.parent.parent)
        commands = PipeResolver(folders, reading.allow_commands)
        recordings, texts = _KaldiTable(path, reading), _KaldiTable(folder / "text", reading)
        is_segmented = path.name == "wav.scp" and (folder / "segments").is_file()
        entries = _KaldiTable(folder / "segments", reading) if is_segmented else recordings
        by_utterance, by_speaker = (
            _read_label_tables(folder, "utt2", reading),
            _read_label_tables(folder, "spk2", reading),
        )
        if "speaker" not in by_utterance and not isinstance(reading, ReadingV1):
            by_utterance["speaker"] = _KaldiTable(folder / "spk2utt", reading, is_inverted=True)

        speakers = set()
        for key, (where, value) in entries.lines.items():
            text, split, name = texts.lines[key][1] if key in texts.lines else None, "", key
            try:
                labels = _look_up_labels(by_utterance, key)
                speakers.add(speaker := labels.get("speaker", ""))
                labels |= _look_up_labels(by_speaker, speaker)
                split, name = labels.pop("split", ""), labels.pop("id", key)  # As `export` writes.
                entries.check_unique(key)
                texts.check_unique(key)
                audio = (
                    _parse_segment(value, recordings, recording)
                    if is_segmented
                    else recording(value)
                )
            except ValueError as error:
                yield Problem(name, where, str(error), split, text)
            else:
                yield Utterance(name, audio, text, labels, split, where)

        listing = entries.path.name
        for key, (where, text) in texts.lines.items():
            if key not in entries.lines:
                yield Problem(key, where, f"it has no line in {listing}. Add one.", text=text)
        if is_segmented:
            cut = {split_first_word(value)[0] for _, value in entries.lines.values() if value}
            yield from recordings.report_unused(cut, "no line of segments names this recording.")
            yield from recordings.duplicates
        known = entries.lines.keys() | texts.lines.keys()  # A text without audio is listed above.
        for table in by_utterance.values():
            yield from table.report_unused(
                known, f"this utterance has no line in {listing} or text."
            )
        for table in by_speaker.values():
            yield from table.report_unused(speakers, "no utterance is by this speaker.")
        for table in (entries, texts, *by_utterance.values(), *by_speaker.values()):
            yield from table.duplicates


class _KaldiTable:
    """A file with a key and its value on each line. One that does not exist is empty."""

    def __init__(self, path: Path, reading: Reading, is_inverted: bool = False) -> None:
        """If it `is_inverted`, each line is a value and all of its keys, as in `spk2utt`."""
        self.path = path
        self.lines: dict[str, tuple[str, str]] = {}
        """Each key's first place and value."""
        self.duplicates: list[Problem] = []
        """The lines whose key has come before."""
        self._conflicts: dict[str, str] = {}
        for where, line in read_lines(path, reading.encoding) if path.is_file() else ():
            key, value = split_first_word(line)
            if is_inverted:
                for name in value.split():
                    self._add(name, where, key)
            else:
                self._add(key, where, value)

    def _add(self, key: str, where: str, value: str) -> None:
        if key not in self.lines:
            self.lines[key] = where, value
        elif value == self.lines[key][1]:
            self.duplicates.append(
                Problem(key, where, "it repeats an earlier line.", kind="skipped")
            )
        else:
            self._conflicts[key] = where
            reason = f"it has another value at {self.lines[key][0]}. Remove one."
            self.duplicates.append(Problem(key, where, reason))

    def check_unique(self, key: str) -> None:
        """Raise `ValueError` if the file gives the key two values, as neither can be trusted."""
        if key in self._conflicts:
            raise ValueError(f"{key} has another value at {self._conflicts[key]}. Remove one.")

    def report_unused(self, used: Collection[str], reason: str) -> Iterator[Problem]:
        for key, (where, _) in self.lines.items():
            if key not in used:
                yield Problem(key, where, reason, kind="skipped")


def _read_label_tables(folder: Path, prefix: str, reading: Reading) -> dict[str, _KaldiTable]:
    return {
        file.name.removeprefix(prefix).replace("spk", "speaker"): _KaldiTable(file, reading)
        for file in sorted(folder.glob(f"{prefix}*"))
        if file.name not in _NON_LABEL_FILES and not file.suffix
    }


def _look_up_labels(tables: dict[str, _KaldiTable], key: str) -> dict[str, str]:
    labels = {}
    for label, table in tables.items():
        if key in table.lines:
            table.check_unique(key)
            labels[label] = table.lines[key][1]
    return labels


def _parse_segment(
    value: str, recordings: _KaldiTable, recording: Callable[[str], AudioSpan]
) -> AudioSpan:
    fields = value.split()
    if len(fields) not in (3, 4) or not all(channel.isdecimal() for channel in fields[3:]):
        raise ValueError("write a segment as: id recording start end [channel]")
    if fields[0] not in recordings.lines:
        raise ValueError(f"its recording {fields[0]} has no line in wav.scp. Add one.")
    recordings.check_unique(fields[0])
    whole, start = recording(recordings.lines[fields[0]][1]), parse_seconds(fields[1], "start")
    if re.fullmatch(r"-1(\.0*)?", fields[2]):  # To the end.
        duration = whole.duration and checked_duration(start, whole.duration)
    else:
        duration = checked_duration(start, parse_seconds(fields[2], "end"))
    channel = int(fields[3]) if fields[3:] and whole.channel is None else whole.channel
    return replace(whole, offset=whole.offset + start, duration=duration, channel=channel)
