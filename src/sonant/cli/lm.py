"""`lm train` and `lm score`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from sonant.cli.options import READ_PLAINLY, USUAL_TEXT, AsJson, ReadingOptions, TextOptions, Texts
from sonant.console import log
from sonant.errors import SonantError


def train(
    sources: Texts,
    /,
    *,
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
        out: A new file. It is compressed if its name ends in .gz, .xz or .bz2.
        order: The longest n-gram; 3 by default.
        prune: For each order, drop n-grams seen at most this often, such as: 0 0 1
        vocabulary: Keep this many of the commonest words.
    """
    from sonant.corpus.sentences import read_sentences, words_of
    from sonant.files import refuse_to_replace
    from sonant.lm.arpa import write_arpa
    from sonant.lm.kneser_ney import NgramSettings, estimate

    settings = NgramSettings.parse({"order": order, "prune": prune, "vocabulary": vocabulary})
    refuse_to_replace(out)
    lines = read_sentences(sources, "train", reading.reading())
    model, remarks = estimate(words_of(lines, text.settings()), settings)
    for remark in remarks:
        log.warning("%s", remark)
    write_arpa(model, out)
    log.info("Wrote a %s.", model)
    print(out)


def score(
    lm: Path,
    sources: Texts,
    /,
    *,
    as_json: AsJson = False,
    reading: ReadingOptions = READ_PLAINLY,
    text: TextOptions = USUAL_TEXT,
) -> None:
    """Measure how well a language model predicts a text, and how many of its words it lacks.

    Args:
        lm: An ARPA file.
        sources: Files with a sentence on each line, or corpora, of which the test split is taken.
    """
    from sonant.corpus.sentences import read_sentences, words_of
    from sonant.lm.arpa import load_arpa
    from sonant.text.policy import case_of

    lines, model = read_sentences(sources, "test", reading.reading()), load_arpa(lm)
    sentences = words_of(lines, {"case": case_of(model.words)} | text.settings())
    result = model.perplexity(filter(None, sentences))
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
