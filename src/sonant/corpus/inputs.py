"""Reading the inputs of commands that accept more than corpora.

Transcription and alignment take single audio files as well. Language models and text-to-text
models take plain text, with a sentence on each line, as well as a corpus's transcripts.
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
    """List the utterances to transcribe in audio files, folders and corpora, and any problems."""
    utterances, problems = [], []
    stems = Counter(Path(source).stem for source in set(sources))
    for source in sources:
        try:
            is_single_file = is_audio_file(parse_data_path(source)[0])
        except SonantError:  # It is reported as missing audio when its turn comes.
            is_single_file = True
        if not is_single_file and is_corpus(source, reading):
            corpus = read_corpus(source, None, reading)
            utterances += corpus.utterances
            # A text file with no recording of its own is nothing to transcribe.
            problems += [p for p in corpus.problems if not is_transcript_file(Path(p.where))]
        else:
            file = Path(source).expanduser()
            name = file.stem if stems[file.stem] == 1 else file.as_posix()
            utterance = Utterance(name, AudioSpan.of(file), where=source)
            utterances += select_channels(filter_utterances([utterance], reading.where), reading)
    return utterances, problems


def list_alignment_inputs(
    source: str, text: str | None, transcript: str, reading: Reading
) -> tuple[list[Utterance], list[Problem]]:
    """List the utterances to align, and any problems.

    `source` is a corpus, or one recording if `text` is given. `text` is the name of a file, or else
    the words themselves. `transcript` names the transcript that the model reads, usually `text`.
    """
    if text is not None:
        path = parse_data_path(source)[0]
        if not path.is_file() or is_transcript_file(path):
            raise SonantError(f"{source} is not a recording. Name one, or a corpus with no TEXT.")
        words, file = _read_transcript(text, reading), Path(source).expanduser()
        labels = {} if transcript == "text" else {transcript: words}
        utterance = Utterance(file.stem, AudioSpan.of(file), words, labels, where=source)
        return select_channels(filter_utterances([utterance], reading.where), reading), []
    corpus = read_corpus(source, None, reading)
    lacking = [utt for utt in corpus.utterances if utt.transcript(transcript) is None]
    if len(lacking) == len(corpus.utterances):
        raise SonantError(f"{source} has no transcript. Name a text file after the recording.")
    problems = [utt.problem("it has no transcript. Add one.") for utt in lacking]
    usable = [utt for utt in corpus.utterances if utt.transcript(transcript) is not None]
    return usable, [*corpus.problems, *problems]


def _read_transcript(text: str, reading: Reading) -> str:
    """Return the words in the file named `text`, without any times, or else `text` itself."""
    path = Path(os.path.expanduser(text))
    if not text or not os.path.exists(path):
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
            segments += [s for s in tier.segments if s.text.lower() not in SAYMORE_IGNORE_MARKS]
            problems += [problem for problem in tier.problems if problem.kind == "error"]
        problems += [problem for problem in annotation.problems if problem.kind == "error"]
    log_problems(problems, "Annotations that were left out of the text")
    return "\n".join(seg.text for seg in sorted(segments, key=lambda seg: seg.start) if seg.text)


def read_sentences(
    sources: Iterable[StrPath], role: SplitRole | None, reading: Reading
) -> Iterator[str]:
    """Yield the lines of text files and the transcripts of corpora, not normalised."""
    paths = [(source, parse_data_path(source)[0]) for source in sources]  # Fail before reading.
    for source, path in paths:
        lines: Iterable[str | None]
        if corpus := _read_if_corpus(source, role, reading):
            log_problems([item for item in corpus.problems if not item.text], "Entries left out")
            lines = [utt.text for utt in corpus.utterances] + [p.text for p in corpus.problems]
        else:
            lines = (line.strip() for _, line in read_numbered_lines(path, reading.encoding))
        sentences = filter(None, lines)
        if (first := next(sentences, None)) is None:
            raise _no_text_error(source)
        yield from itertools.chain([first], sentences)


def read_text_corpus(source: StrPath, role: SplitRole | None, reading: Reading) -> Corpus:
    """Read a text file or a corpus's transcripts as utterances whose input is their own text."""
    if corpus := _read_if_corpus(source, role, reading):
        written = [utt for utt in corpus.utterances if utt.text]
        utterances = [replace(utt, audio=AudioSpan(TextSource(utt.text or ""))) for utt in written]
    else:
        path = parse_data_path(source)[0]
        utterances = [
            Utterance(where.rpartition(":")[2], AudioSpan(TextSource(line)), line, where=where)
            for where, line in read_lines(path, reading.encoding)
        ]
        corpus = Corpus(os.fspath(source), path, "sentences", (), [], [], ())
    if not utterances:
        raise _no_text_error(source)
    return replace(corpus, utterances=utterances)


def match_readings(
    sources: Iterable[StrPath], corpora: Mapping[Any, Reading], default: Reading
) -> dict[StrPath, Reading]:
    """Return each text source's reading options: its own if it is in `corpora`, or `default`.

    So a training corpus keeps its tier and columns. Conditions from `--where` are dropped.
    """
    by_path = {parse_data_path(path)[0].resolve(): reading for path, reading in corpora.items()}
    return {
        source: replace(by_path.get(parse_data_path(source)[0].resolve(), default), where=())
        for source in sources
    }


def is_corpus(source: StrPath, reading: Reading) -> bool:
    """Return whether `source` is a corpus with recordings, as opposed to plain text."""
    path, split = parse_data_path(source)
    return bool(split or path.is_dir() or find_parts(path, split, reading))


def _read_if_corpus(source: StrPath, role: SplitRole | None, reading: Reading) -> Corpus | None:
    if is_corpus(source, reading):
        return read_corpus(source, role, reading)
    if reading.where:
        raise SonantError(f"{source} is plain text, with no labels. Leave out --where.")
    return None


def _no_text_error(source: object) -> SonantError:
    return SonantError(f"{source} has no text. Name transcripts, or a file of sentences.")


def normalize_sentences(
    lines: Iterator[str], overrides: Mapping[str, Any], vocabulary: Sequence[str] = ()
) -> Iterator[list[str]]:
    """Normalise lines of text, and yield the words of each.

    `overrides` holds the keys of the text policy that the user set. The others are inferred from
    the first lines, and from the `vocabulary` that the words are to match.
    """
    first = list(itertools.islice(lines, MAX_SAMPLE_LINES))
    if vocabulary:
        policy = policy_for_vocabulary(vocabulary, first, overrides)
    else:
        policy = infer_policy(first, overrides, detect_text_case(first))
    return map(split_words, map(policy.apply, itertools.chain(first, lines)))
