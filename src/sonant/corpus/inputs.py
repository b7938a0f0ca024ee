"""The things that can be transcribed: audio files, folders of them, and corpora."""

from collections.abc import Iterable
from pathlib import Path

from sonant.audio.reading import AudioSpan
from sonant.corpus.discovery import find_parts
from sonant.corpus.formats.pairing import is_audio, is_transcript
from sonant.corpus.options import Reading
from sonant.corpus.reading import choose_channels, read_corpus
from sonant.corpus.selection import select
from sonant.corpus.utterance import Problem, Utterance
from sonant.errors import SonantError
from sonant.files import parse_source


def list_inputs(sources: Iterable[str], reading: Reading) -> tuple[list[Utterance], list[Problem]]:
    utterances, problems = [], []
    for source in sources:
        try:
            path, split = parse_source(source)
        except SonantError:  # It is reported as missing audio when its turn comes.
            path, split = None, None
        if (
            path
            and not is_audio(path)
            and (split or path.is_dir() or find_parts(path, split, reading))
        ):
            corpus = read_corpus(source, None, reading)
            utterances += corpus.utterances
            # A text file with no recording of its own is nothing to transcribe.
            problems += [one for one in corpus.problems if not is_transcript(Path(one.where))]
        else:
            file = Path(source).expanduser()
            single = select([Utterance(file.stem, AudioSpan.of(file), where=source)], reading.where)
            utterances += choose_channels(single, reading)
    return utterances, problems
