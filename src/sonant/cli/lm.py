"""`lm train` and `lm score`."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from sonant.cli.options import READ_PLAINLY, USUAL_TEXT, AsJson, ReadingOptions, TextOptions
from sonant.console import log
from sonant.errors import SonantError

_LINES_SAMPLED = 1000


def train(
    *sources: Annotated[str, Parameter(name="TEXT")],
    out: Path,
    order: int = 3,
    prune: Annotated[tuple[int, ...], Parameter(consume_multiple=True)] = (),
    vocabulary: int | None = None,
    reading: ReadingOptions = READ_PLAINLY,
    text: TextOptions = USUAL_TEXT,
) -> None:
    """Estimate a Kneser-Ney n-gram model, and write it as an ARPA file.

    Args:
        sources: Files with a sentence on each line, perhaps compressed, or corpora.
        out: A new file. It is compressed if its name ends in .gz.
        order: The longest n-gram; 3 by default.
        prune: For each order, drop n-grams seen at most this often, such as: 0 0 1
        vocabulary: Keep this many of the commonest words.
    """
    from sonant.corpus.sentences import read_sentences
    from sonant.files import refuse_to_replace
    from sonant.lm.arpa import write_arpa
    from sonant.lm.kneser_ney import NgramSettings, estimate
    from sonant.text.policy import usual_case

    settings = NgramSettings.parse({"order": order, "prune": prune, "vocabulary": vocabulary})
    refuse_to_replace(out)
    lines = read_sentences(_some(sources), "train", reading.reading())
    first = list(itertools.islice(lines, _LINES_SAMPLED))
    sentences = _words(itertools.chain(first, lines), text, usual_case(first))
    model, remarks = estimate(sentences, settings)
    for remark in remarks:
        log.warning("%s", remark)
    write_arpa(model, out)
    log.info("Wrote a %s.", model)
    print(out)


def score(
    lm: Path,
    /,
    *sources: Annotated[str, Parameter(name="TEXT")],
    as_json: AsJson = False,
    reading: ReadingOptions = READ_PLAINLY,
    text: TextOptions = USUAL_TEXT,
) -> None:
    """Measure how well a language model predicts a text, and how many of its words it lacks.

    Args:
        lm: An ARPA file.
        sources: Files with a sentence on each line, or corpora, of which the test split is taken.
    """
    from sonant.corpus.sentences import read_sentences
    from sonant.lm.arpa import load_arpa
    from sonant.text.policy import case_of

    lines, model = read_sentences(_some(sources), "test", reading.reading()), load_arpa(lm)
    result = model.perplexity(filter(None, _words(lines, text, case_of(model.words))))
    if not result.words:
        raise SonantError(f"{', '.join(sources)} has no words to score. Name another text.")
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        print(
            f"Perplexity {result.perplexity:.2f}, on {result.words:,} words in "
            f"{result.sentences:,} sentences\nUnknown words {result.unknown_rate:.2f}% "
            f"({result.unknown:,}), which the perplexity leaves out"
        )


def _some(sources: tuple[str, ...]) -> tuple[str, ...]:
    if not sources:
        raise SonantError("There is no text. Name a file of sentences, or a corpus.")
    return sources


def _words(lines: Iterator[str], text: TextOptions, case: str) -> Iterator[list[str]]:
    from sonant.text.alignment import tokens_of
    from sonant.text.policy import TextPolicy

    return map(tokens_of, map(TextPolicy.parse({"case": case} | text.settings()).apply, lines))
