"""The things that can be transcribed: audio files, folders of them, and corpora."""

from collections.abc import Iterable
from pathlib import Path

from sonant.audio.reading import AUDIO_SUFFIXES, AudioSpan
from sonant.corpus.reading import is_corpus, read_corpus
from sonant.corpus.utterance import Problem, Utterance
from sonant.errors import SonantError
from sonant.files import parse_source


def list_inputs(sources: Iterable[str]) -> tuple[list[Utterance], list[Problem]]:
    utterances, problems = [], []
    for source in sources:
        try:
            path, split = parse_source(source)
        except SonantError:  # It is reported as missing audio when its turn comes.
            path, split = None, None
        if path and (split or is_corpus(path)):
            corpus = read_corpus(source)
            utterances += corpus.utterances
            problems += corpus.problems
        elif path and path.is_dir():
            utterances += _recordings_in(Path(source).expanduser())
        else:
            file = Path(source).expanduser()
            utterances.append(Utterance(file.stem, AudioSpan(file), where=source))
    return utterances, problems


def _recordings_in(folder: Path) -> list[Utterance]:
    files = sorted(
        file
        for file in folder.rglob("[!.]*")
        if file.suffix.lower() in AUDIO_SUFFIXES and not file.is_dir()
    )
    if not files:
        raise SonantError(f"{folder} holds no audio files and no corpus. Check the path.")
    names = (file.relative_to(folder).with_suffix("").as_posix() for file in files)
    return [Utterance(name, AudioSpan(file)) for name, file in zip(names, files, strict=True)]
