"""The things that can be transcribed or aligned: audio files, folders of them, and corpora.

Text to learn a language from: a file with a sentence on each line, or a corpus's transcripts.
"""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sonant.audio.io import AudioSpan
from sonant.audio.sources import TextSource
from sonant.corpus.annotations.elan import SAYMORE_IGNORE_MARKS
from sonant.corpus.annotations.readers import detect_annotation_format, read_annotations
from sonant.corpus.annotations.tiers import Segment, choose_tiers
from sonant.corpus.discovery import find_parts
from sonant.corpus.formats.base import is_audio_file, is_transcript_file
from sonant.corpus.labels import filter_utterances
from sonant.corpus.options import Reading
from sonant.corpus.reader import Corpus, read_corpus, select_channels
from sonant.corpus.splits import SplitRole
from sonant.corpus.utterance import Problem, Utterance, log_problems
from sonant.text.characters import split_words
from sonant.text.normalizer import detect_text_case
from sonant.text.orthography import MAX_SAMPLE_LINES, infer_policy, policy_for_vocabulary
from sonant.utils.errors import SonantError
from sonant.utils.files import StrPath, parse_data_path
from sonant.utils.text_files import read_lines, read_numbered_lines, read_text


def list_inputs(sources: Sequence[str], reading: Reading) -> tuple[list[Utterance], list[Problem]]:
    utterances, problems = [], []
    stems = Counter(Path(source).stem for source in set(sources))
    for source in sources:
        try:
            path, split = parse_data_path(source)
        except SonantError:  # It is reported as missing audio when its turn comes.
            path, split = None, None
        if (
            path
            and not is_audio_file(path)
            and (split or path.is_dir() or find_parts(path, split, reading))
        ):
            corpus = read_corpus(source, None, reading)
            utterances += corpus.utterances
            # A text file with no recording of its own is nothing to transcribe.
            problems += [one for one in corpus.problems if not is_transcript_file(Path(one.where))]
        else:
            file = Path(source).expanduser()
            name = file.stem if stems[file.stem] == 1 else file.as_posix()
            single = filter_utterances(
                [Utterance(name, AudioSpan.of(file), where=source)], reading.where
            )
            utterances += select_channels(single, reading)
    return utterances, problems


def list_alignment_inputs(
    source: str, text: str | None, transcript: str, reading: Reading
) -> tuple[list[Utterance], list[Problem]]:
    """A corpus, or one recording with `text`, which is a file or else the words themselves."""
    if text is not None:
        if not (path := parse_data_path(source)[0]).is_file() or is_transcript_file(path):
            raise SonantError(f"{source} is not a recording. Name one, or a corpus with no TEXT.")
        said, file = _read_transcript(text, reading), Path(source).expanduser()
        single = Utterance(file.stem, AudioSpan.of(file), said, where=source)
        single = single if transcript == "text" else replace(single, labels={transcript: said})
        return select_channels(filter_utterances([single], reading.where), reading), []
    corpus = read_corpus(source, None, reading)
    lacking = [one for one in corpus.utterances if one.transcript(transcript) is None]
    if len(lacking) == len(corpus.utterances):
        raise SonantError(f"{source} has no transcript. Name a text file after the recording.")
    problems = [one.problem("it has no transcript. Add one.") for one in lacking]
    usable = [one for one in corpus.utterances if one.transcript(transcript) is not None]
    return usable, [*corpus.problems, *problems]


def _read_transcript(text: str, reading: Reading) -> str:
    """Of subtitles and other annotations, only the words are taken."""
    if not os.path.exists(path := Path(os.path.expanduser(text))) or not text:
        if re.fullmatch(r"\S*[/\\].*|.*\S\.[A-Za-z]{2,8}", text):
            raise SonantError(f"{text} does not exist. Name a text file, or give the words.")
        return text
    if is_audio_file(path):
        raise SonantError(f"{text} is a recording. Name the recording first, and then its text.")
    if not detect_annotation_format(path):
        return read_text(path, reading.encoding).strip()
    segments: list[Segment] = []
    problems: list[Problem] = []
    for annotation in read_annotations(path, reading.encoding):
        for tier in choose_tiers(annotation.tiers, reading.tiers, path):
            segments += [
                item for item in tier.segments if item.text.lower() not in SAYMORE_IGNORE_MARKS
            ]
            problems += [problem for problem in tier.problems if problem.kind == "error"]
        problems += [problem for problem in annotation.problems if problem.kind == "error"]
    log_problems(problems, "Annotations that were left out of the text")
    return "\n".join(one.text for one in sorted(segments, key=lambda one: one.start) if one.text)


def read_sentences(
    sources: Iterable[str | os.PathLike[str]], role: SplitRole | None, reading: Reading
) -> Iterator[str]:
    """As they are written. A source that does not exist is refused before any is read."""
    for source in [source for source in sources if parse_data_path(source)]:
        lines: Iterable[str | None]
        if corpus := _read_if_corpus(source, role, reading):
            log_problems([one for one in corpus.problems if not one.text], "Entries left out")
            lines = [one.text for one in corpus.utterances] + [one.text for one in corpus.problems]
        else:
            path = parse_data_path(source)[0]
            lines = (line.strip() for _, line in read_numbered_lines(path, reading.encoding))
        sentences = filter(None, lines)
        if (first := next(sentences, None)) is None:
            raise _no_text_error(source)
        yield from itertools.chain([first], sentences)


def read_text_corpus(
    source: str | os.PathLike[str], role: SplitRole | None, reading: Reading
) -> Corpus:
    """The same as a corpus, in which each utterance's input is its text."""
    if corpus := _read_if_corpus(source, role, reading):
        written = [one for one in corpus.utterances if one.text]
        utterances = [replace(one, audio=AudioSpan(TextSource(one.text or ""))) for one in written]
    else:
        lines = read_lines(path := parse_data_path(source)[0], reading.encoding)
        utterances = [
            Utterance(where.rpartition(":")[2], AudioSpan(TextSource(line)), line, where=where)
            for where, line in lines
        ]
        corpus = Corpus(os.fspath(source), path, "sentences", (), [], [], ())
    if not utterances:
        raise _no_text_error(source)
    return replace(corpus, utterances=utterances)


def match_readings(
    sources: Iterable[StrPath], corpora: Mapping[Any, Reading], usual: Reading
) -> dict[StrPath, Reading]:
    """How to read each source of text. One of `corpora` keeps its tier and columns."""
    own = {parse_data_path(path)[0].resolve(): reading for path, reading in corpora.items()}
    return {
        source: replace(own.get(parse_data_path(source)[0].resolve(), usual), where=())
        for source in sources
    }


def is_corpus(source: str | os.PathLike[str], reading: Reading) -> bool:
    """Whether it has recordings, and is not plain text."""
    path, split = parse_data_path(source)
    return bool(split or path.is_dir() or find_parts(path, split, reading))


def _read_if_corpus(
    source: str | os.PathLike[str], role: SplitRole | None, reading: Reading
) -> Corpus | None:
    if is_corpus(source, reading):
        return read_corpus(source, role, reading)
    if reading.where:
        raise SonantError(f"{source} is plain text, with no labels. Leave out --where.")
    return None


def _no_text_error(source: object) -> SonantError:
    return SonantError(f"{source} has no text. Name transcripts, or a file of sentences.")


def normalize_sentences(
    lines: Iterator[str], given: Mapping[str, Any], vocabulary: Sequence[str] = ()
) -> Iterator[list[str]]:
    """Normalised by the keys of the text policy that are `given`. The others follow from the first
    lines, and from the `vocabulary` that the words are to match."""
    first = list(itertools.islice(lines, MAX_SAMPLE_LINES))
    if vocabulary:
        policy = policy_for_vocabulary(vocabulary, first, given)
    else:
        policy = infer_policy(first, given, detect_text_case(first))
    return map(split_words, map(policy.apply, itertools.chain(first, lines)))
