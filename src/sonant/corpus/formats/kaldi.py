"""Kaldi data folders: `wav.scp` or `feats.scp`, with `text`, `segments`, `utt2*` and `spk2*`.

An entry of `wav.scp` may be a shell pipe. `PipeResolver`, which Lhotse's reader shares, reads a
plain conversion of one file without running it, unless only that program can decode the file. Any
other command needs `--allow-commands`.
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

from sonant.audio import sources
from sonant.audio.backends.libsndfile import needs_sph2pipe
from sonant.audio.io import AudioSpan
from sonant.audio.sources import AudioError, AudioSource, FileSource, LazySource
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.formats import base
from sonant.corpus.formats.base import CorpusEntry, CorpusFormat, SearchDirs, parse_seconds
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Problem, Utterance
from sonant.utils.text_files import read_lines

_SCP_FILES = ("wav.scp", "feats.scp")  # Audio is preferred. To use the features, name their file.
_NON_LABEL_FILES = {"spk2utt", "utt2dur", "utt2num_frames"}
_SHELL_SYNTAX = re.compile(r"""[|&;<>`$(){}*?~\[\n]""")
_QUOTED = re.compile(r"""'[^']*'|"[^"`$\\]*\"""")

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
"""For each program, patterns for the flags and for the options with a value that are understood.

The command need not be run if it has no others.
"""
_STDOUT_NAMES = ("-", "pipe:", "pipe:1")


class KaldiFormat(CorpusFormat):
    """A Kaldi data folder. Each `utt2X` or `spk2X` file becomes the label `X`."""

    name = "kaldi"
    companions = dict.fromkeys(("*.scp", "*.ark", "spk2*", "utt2*", "reco2*", "split[0-9]*"), "")

    def detect(self, path: Path) -> bool:
        return path.name in _SCP_FILES or any((path / name).is_file() for name in _SCP_FILES)

    def parts(self, path: Path, split: str | None) -> dict[Path, str]:
        scp_files = (path / name for name in _SCP_FILES)
        scp_file = next(filter(Path.is_file, scp_files), path)
        return {scp_file: scp_file.parent.name}

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        def parse_recording(value: str) -> AudioSpan:
            if not value:
                raise ValueError(f"its line in {path.name} names no file. Add one after the id.")
            if value.endswith("|"):
                return pipes.resolve(value[:-1].strip())
            return AudioSpan(base.parse_audio_source(value, folders))

        # Kaldi runs from the folder above `data/train`; other corpora count from their own root.
        folder = path.parent
        folders = base.search_dirs(folder.parent, folder, folder.parent.parent)
        pipes = PipeResolver(folders, reading.allow_commands)
        recordings, texts = _KaldiTable(path, reading), _KaldiTable(folder / "text", reading)
        is_segmented = path.name == "wav.scp" and (folder / "segments").is_file()
        entries = _KaldiTable(folder / "segments", reading) if is_segmented else recordings
        by_utterance = _read_label_tables(folder, "utt2", reading)
        by_speaker = _read_label_tables(folder, "spk2", reading)
        if "speaker" not in by_utterance and not isinstance(reading, ReadingV1):
            by_utterance["speaker"] = _KaldiTable(folder / "spk2utt", reading, is_inverted=True)

        speakers = set()
        for key, (where, value) in entries.lines.items():
            text = texts.lines[key][1] if key in texts.lines else None
            split, name = "", key
            try:
                labels = _look_up_labels(by_utterance, key)
                speaker = labels.get("speaker", "")
                speakers.add(speaker)
                labels |= _look_up_labels(by_speaker, speaker)
                split, name = labels.pop("split", ""), labels.pop("id", key)  # As `export` writes.
                entries.check_unique(key)
                texts.check_unique(key)
                if is_segmented:
                    audio = _parse_segment(value, recordings, parse_recording)
                else:
                    audio = parse_recording(value)
            except ValueError as error:
                yield Problem(name, where, str(error), split, text)
            else:
                yield Utterance(name, audio, text, labels, split, where)

        entries_name = entries.path.name
        for key, (where, text) in texts.lines.items():
            if key not in entries.lines:
                yield Problem(key, where, f"it has no line in {entries_name}. Add one.", text=text)
        if is_segmented:
            segments = [value for _, value in entries.lines.values() if value]
            used = {base.split_first_word(segment)[0] for segment in segments}
            yield from recordings.report_unused(used, "no line of segments names this recording.")
            yield from recordings.duplicates
        known_ids = entries.lines.keys() | texts.lines.keys()  # A lone text is listed above.
        for table in by_utterance.values():
            reason = f"this utterance has no line in {entries_name} or text."
            yield from table.report_unused(known_ids, reason)
        for table in by_speaker.values():
            yield from table.report_unused(speakers, "no utterance is by this speaker.")
        for table in (entries, texts, *by_utterance.values(), *by_speaker.values()):
            yield from table.duplicates


class _KaldiTable:
    """A Kaldi text table, with a key and its value on each line. A missing file is empty."""

    def __init__(self, path: Path, reading: Reading, is_inverted: bool = False) -> None:
        """If it `is_inverted`, each line is a value and all of its keys, as in `spk2utt`."""
        self.path = path
        self.lines: dict[str, tuple[str, str]] = {}
        """The location and the value of each key's first line."""
        self.duplicates: list[Problem] = []
        """A problem for each line that repeats a key."""
        self._conflicts: dict[str, str] = {}
        if not path.is_file():
            return
        for where, line in read_lines(path, reading.encoding):
            key, value = base.split_first_word(line)
            if is_inverted:
                for name in value.split():
                    self._add(name, where, key)
            else:
                self._add(key, where, value)

    def _add(self, key: str, where: str, value: str) -> None:
        if key not in self.lines:
            self.lines[key] = where, value
        elif value == self.lines[key][1]:
            reason = "it repeats an earlier line."
            self.duplicates.append(Problem(key, where, reason, kind="skipped"))
        else:
            self._conflicts[key] = where
            reason = f"it has another value at {self.lines[key][0]}. Remove one."
            self.duplicates.append(Problem(key, where, reason))

    def check_unique(self, key: str) -> None:
        """Raise `ValueError` if the file gives the key two values, as neither can be trusted."""
        if key in self._conflicts:
            raise ValueError(f"{key} has another value at {self._conflicts[key]}. Remove one.")

    def report_unused(self, used: Collection[str], reason: str) -> Iterator[Problem]:
        """Yield a skipped entry for each key that is not in `used`."""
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
    value: str, recordings: _KaldiTable, parse_recording: Callable[[str], AudioSpan]
) -> AudioSpan:
    """Parse the value of a line of `segments`: `recording start end [channel]`."""
    fields = value.split()
    if len(fields) not in (3, 4) or not all(channel.isdecimal() for channel in fields[3:]):
        raise ValueError("write a segment as: id recording start end [channel]")
    if fields[0] not in recordings.lines:
        raise ValueError(f"its recording {fields[0]} has no line in wav.scp. Add one.")
    recordings.check_unique(fields[0])
    whole = parse_recording(recordings.lines[fields[0]][1])
    start = parse_seconds(fields[1], "start")
    if re.fullmatch(r"-1(\.0*)?", fields[2]):  # To the end.
        duration = whole.duration and base.checked_duration(start, whole.duration)
    else:
        duration = base.checked_duration(start, parse_seconds(fields[2], "end"))
    channel = int(fields[3]) if fields[3:] and whole.channel is None else whole.channel
    return replace(whole, offset=whole.offset + start, duration=duration, channel=channel)


class PipeResolver:
    """Turns shell commands that write audio to standard output into audio spans."""

    def __init__(self, folders: SearchDirs, allow_commands: bool) -> None:
        self._folders, self._allow_commands = folders, allow_commands
        self._spool = sources.shared_spool()
        self._spans: dict[str, AudioSpan] = {}

    def resolve(self, command: str) -> AudioSpan:
        """Return a command's audio. Raise `ValueError` if it would have to run but may not."""
        if command in self._spans:
            return self._spans[command]
        span = _parse_conversion(command, self._folders)
        if span is None and not self._allow_commands:
            raise ValueError(
                f"its audio comes from a command ({command[:80]}). "
                "If you trust this corpus to run programs, pass --allow-commands."
            )
        if span is None:
            span = AudioSpan(LazySource(f"`{command}`", self._run_once(command)))
        elif self._allow_commands and "sph2pipe" in command and _needs_sph2pipe(span.source):
            fetch = self._run_once(_resolve_command_path(command, span.source))
            span = AudioSpan(LazySource(f"`{command}`", fetch))
        self._spans[command] = span
        return span

    def _run_once(self, command: str) -> Callable[[], bytes]:
        """Return a function that gives a command's output. All of its callers share one run."""
        lock = threading.Lock()
        spooled: list[Callable[[], bytes]] = []

        def fetch() -> bytes:
            with lock:
                if not spooled:
                    spooled.append(self._spool.add(_run_command(command)))
            return spooled[0]()

        return fetch


def _needs_sph2pipe(source: AudioSource) -> bool:
    try:
        with source.open() as file:
            return needs_sph2pipe(file)
    except (OSError, ValueError):  # Whoever reads the audio reports that.
        return False


def _resolve_command_path(command: str, source: AudioSource) -> str:
    """Put the input file's full path into a command, which runs in the user's working folder."""
    if not isinstance(source, FileSource) or os.path.isfile(source.name):
        return command
    words = [str(source) if word == source.name else word for word in shlex.split(command)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _run_command(command: str) -> bytes:
    """Run a shell command and return its standard output, up to the size limit of a recording."""
    with (
        tempfile.TemporaryFile() as stderr,
        subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr
        ) as process,
    ):
        assert process.stdout
        output = process.stdout.read(sources.MAX_SOURCE_BYTES + 1)
        process.stdout.close()  # Ends a command that would go on writing.
        sources.check_byte_limit(len(output), f"The output of `{command}`")
        if status := process.wait():
            stderr.seek(0)
            message = " ".join(stderr.read(300).decode(errors="replace").split())
            reason = f"failed with status {status} ({message}). Try it by hand."
            raise AudioError(f"`{command}`", reason)
    return output


def _parse_conversion(command: str, folders: SearchDirs) -> AudioSpan | None:
    """Return the audio that a command would write, if it is a plain conversion of one file."""
    if _SHELL_SYNTAX.search(_QUOTED.sub("", command)):
        return None
    try:
        program, *words = shlex.split(command)
        program = program.rpartition("/")[2]
        flags, valued_options = _SAFE_OPTIONS[program]
        options, operands, remaining = {}, [], iter(words)
        for word in remaining:
            if word in _STDOUT_NAMES or not word.startswith("-"):
                operands.append(word)
            elif re.fullmatch(valued_options, word):
                options[word] = next(remaining)
            elif not re.fullmatch(flags, word):
                return None
            # Options before these programs' input may describe a file with no header.
            before_input = not operands if program == "sox" else "-i" not in options
            is_raw = options.get("-t") == "raw" or options.keys() & {"-r", "-ar", "-e"}
            if program in ("sox", "ffmpeg") and before_input and is_raw:
                return None
        file, *other_operands = [options["-i"], *operands] if program == "ffmpeg" else operands
        if file in _STDOUT_NAMES or "://" in file:
            return None
        span = AudioSpan(FileSource(file, folders))
        if program == "sph2pipe" and not other_operands:
            return _apply_sph2pipe_options(span, options)
        if program == "sox" and other_operands[:1] == ["-"]:
            return _apply_sox_effects(span, other_operands[1:])
        return span if all(word in _STDOUT_NAMES for word in other_operands) else None
    except (KeyError, StopIteration, ValueError):
        return None


def _parse_channel(number: str) -> int:
    """Convert a channel that is counted from 1 to one that is counted from 0."""
    if int(number) < 1:
        raise ValueError
    return int(number) - 1


def _apply_sph2pipe_options(span: AudioSpan, options: dict[str, str]) -> AudioSpan:
    first, last = options.get("-t", ":").split(":")
    start = parse_seconds(first or "0", "start")
    duration = base.checked_duration(start, parse_seconds(last, "end")) if last else None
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
