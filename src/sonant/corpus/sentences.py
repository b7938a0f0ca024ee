"""Text to learn a language from: a file with a sentence on each line, or a corpus's transcripts."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sonant.corpus.discovery import find_parts
from sonant.corpus.options import Reading
from sonant.corpus.reading import read_corpus
from sonant.corpus.splits import Role
from sonant.corpus.utterance import warn_of
from sonant.errors import SonantError
from sonant.files import parse_source
from sonant.text.alignment import tokens_of
from sonant.text.policy import TextPolicy, usual_case
from sonant.textfiles import numbered_lines

_LINES_SAMPLED = 1000


def read_sentences(
    sources: Iterable[str | os.PathLike[str]], role: Role | None, reading: Reading
) -> Iterator[str]:
    """As they are written. A source that does not exist is refused before any is read."""
    places = [(source, *parse_source(source)) for source in sources]
    for source, path, split in places:
        lines: Iterable[str | None]
        if split or path.is_dir() or find_parts(path, split, reading):
            corpus = read_corpus(source, role, reading)
            warn_of([one for one in corpus.problems if not one.text], "Entries left out")
            lines = [one.text for one in corpus.utterances] + [one.text for one in corpus.problems]
        elif reading.where:
            raise SonantError(f"{source} is plain text, with no labels. Leave out --where.")
        else:
            lines = (line.strip() for _, line in numbered_lines(path, reading.encoding))
        sentences = filter(None, lines)
        if (first := next(sentences, None)) is None:
            raise SonantError(f"{source} has no text. Name transcripts, or a file of sentences.")
        yield from itertools.chain([first], sentences)


def words_of(lines: Iterator[str], policy: Mapping[str, Any]) -> Iterator[list[str]]:
    """Normalised by these keys of the text policy. Its case follows the text unless it is given."""
    first = list(itertools.islice(lines, _LINES_SAMPLED))
    apply = TextPolicy.parse({"case": usual_case(first), **policy}).apply
    return map(tokens_of, map(apply, itertools.chain(first, lines)))
