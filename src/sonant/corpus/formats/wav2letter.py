"""wav2letter's list files: `id path size transcript`."""

import re
from collections.abc import Iterator
from pathlib import Path

from sonant.audio.reading import AudioSpan
from sonant.audio.sources import File, has_audio_suffix
from sonant.corpus.formats.base import CorpusFormat, Entry, folders_near
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Problem, Utterance
from sonant.textfiles import peek, read_lines

_LINE = re.compile(r"(\S+)[ \t]+(\S+)[ \t]+\d+(?:[.,]\d*)?(?:e\+?\d+)?(?:[ \t]+(.*))?")


class List(CorpusFormat):
    name = "wav2letter"

    def detect(self, path: Path) -> bool:
        lines = [line.strip() for line in peek(path).split("\n") if line.strip()][:5]
        matches = [match for line in lines if (match := _LINE.fullmatch(line))]
        if path.suffix == ".lst":
            return bool(matches)
        # A table's header would not match, and the first line must.
        is_audio = [has_audio_suffix(match[2]) for match in matches]
        return bool(matches) and len(matches) == len(lines) and all(is_audio)

    def read(self, path: Path, reading: Reading) -> Iterator[Entry]:
        folders = folders_near(path.parent, path.parent.parent)
        for where, line in read_lines(path, reading.encoding):
            if match := _LINE.fullmatch(line):  # The size only sorts, and its unit varies.
                labels = {"category": category} if (category := match[1].partition("#")[2]) else {}
                audio = AudioSpan(File(match[2], folders))
                yield Utterance(match[1], audio, match[3], labels, where=where)
            else:
                reason = "write it as: id path size transcript. The path cannot hold spaces."
                yield Problem(line.split()[0], where, reason)
