"""LibriSpeech: `SPEAKER/CHAPTER/` folders of audio, each with one `.trans.txt`."""

from collections.abc import Iterator
from pathlib import Path

from sonant.audio.reading import AudioSpan
from sonant.audio.sources import File
from sonant.corpus.formats.base import CorpusFormat, Entry, split_key
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Utterance
from sonant.textfiles import read_lines

_LISTINGS = ("*.trans.txt", "*/*.trans.txt", "*/*/*.trans.txt")  # A chapter, speaker or subset.


class LibriSpeech(CorpusFormat):
    name = "librispeech"

    def detect(self, path: Path) -> bool:
        return any(any(path.glob(pattern)) for pattern in _LISTINGS)

    def read(self, path: Path, reading: Reading) -> Iterator[Entry]:
        for listing in sorted(file for pattern in _LISTINGS for file in path.glob(pattern)):
            if listing.name.startswith("."):
                continue
            for where, line in read_lines(listing, reading.encoding):
                name, text = split_key(line)
                labels = dict(zip(("speaker", "chapter"), name.split("-")[:-1], strict=False))
                audio = AudioSpan(File(name, (str(listing.parent),)))
                yield Utterance(name, audio, text, labels, where=where)
