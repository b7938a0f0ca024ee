"""`lm train` and `lm score`."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from sonant.cli.options import (
    DEFAULT_READING,
    DEFAULT_TEXT,
    AsJson,
    Overrides,
    ReadingOptions,
    TextOptions,
    TextPaths,
    Threads,
    UnitsOf,
)
from sonant.utils.console import log
from sonant.utils.errors import SonantError

if TYPE_CHECKING:
    from sonant.lm.ngram import Perplexity


@Parameter(name="*", group="With --neural")
@dataclass(frozen=True, kw_only=True)
class NeuralLmOptions:
    decoder: Annotated[Literal["lstm", "transformer"], Parameter(help="The network.")] = "lstm"
    backward: Annotated[bool, Parameter(help="Predict from the end of a sentence.")] = False
    units_of: UnitsOf = None
    minutes: Annotated[float | None, Parameter(help="How long the command may take.")] = None
    updates: Annotated[int | None, Parameter(help="Train for this many updates.")] = None
    epochs: Annotated[float | None, Parameter(help="Train for this many passes.")] = None
    overrides: Overrides = ()
    threads: Threads = None


_DEFAULT_NEURAL = NeuralLmOptions()


def train(
    sources: TextPaths,
    /,
    *,
    out: Path,
    order: int | None = None,
    prune: Annotated[tuple[int, ...], Parameter(consume_multiple=True)] = (),
    vocabulary: int | None = None,
    neural: bool = False,
    network: NeuralLmOptions = _DEFAULT_NEURAL,
    reading: ReadingOptions = DEFAULT_READING,
    text: TextOptions = DEFAULT_TEXT,
) -> None:
    """Estimate a Kneser-Ney n-gram model and write it as an ARPA file, or train a neural LM.

    Args:
        sources: Files with a sentence on each line, perhaps compressed, or corpora.
        out: A new file. An ARPA file is compressed if its name ends in .gz, .xz, .bz2 or .zst.
        order: The longest n-gram; 3 by default.
        prune: For each order, drop n-grams seen at most this often, such as: 0 0 1
        vocabulary: Keep this many of the commonest words.
        neural: Train a network, in a run folder that is named as OUT is, with the suffix .run.
    """
    from sonant.utils.files import file_lock, require_new_path

    counting = {"order": order, "prune": prune or None, "vocabulary": vocabulary}
    counting = {key: value for key, value in counting.items() if value is not None}
    if neural and counting:
        raise SonantError(f"--{next(iter(counting))} is for n-grams. Leave out it, or --neural.")
    if not neural and network != _DEFAULT_NEURAL:
        raise SonantError("Some of these options are for a neural LM. Add --neural.")
    if neural and ".arpa" in out.suffixes:
        raise SonantError(f"{out}: a neural LM is no ARPA file. Name it as in lm.sonant.")
    with file_lock(out):
        require_new_path(out)
        if neural:
            _train_neural(sources, out, network, reading, text)
        else:
            _train_ngram(sources, out, counting, reading, text)
    print(out)


def _train_ngram(
    sources: TextPaths,
    out: Path,
    counting: Mapping[str, object],
    reading: ReadingOptions,
    text: TextOptions,
) -> None:
    from sonant.corpus.inputs import normalize_sentences, read_sentences
    from sonant.lm.arpa import write_arpa
    from sonant.lm.ngram import NgramSettings, train_ngram

    settings = NgramSettings.parse(counting)
    lines = read_sentences(sources, "train", reading.to_reading())
    model, remarks = train_ngram(
        normalize_sentences(lines, text.to_settings(reading.encoding)), settings
    )
    for remark in remarks:
        log.warning("%s", remark)
    write_arpa(model, out)
    log.info("Wrote a %s.", model)


def _train_neural(
    sources: TextPaths,
    out: Path,
    network: NeuralLmOptions,
    reading: ReadingOptions,
    text: TextOptions,
) -> None:
    from sonant.training import api
    from sonant.utils.files import atomic_write

    options = asdict(network)
    own = [f"model.heads.lm.decoder={options.pop('decoder')}"]
    own += [f"model.heads.lm.backward={options.pop('backward')}"]
    options["overrides"] = [*own, *network.overrides]
    run = api.train(
        sources,
        out=out.with_name(f"{out.name.removesuffix('.sonant')}.run"),
        preset="lm",
        reading=reading.to_reading(),
        text=text.to_settings(reading.encoding),
        **options,
    )
    atomic_write(out, run.model_path.read_bytes())


def score(
    lm: Path,
    sources: TextPaths,
    /,
    *,
    as_json: AsJson = False,
    reading: ReadingOptions = DEFAULT_READING,
    text: TextOptions = DEFAULT_TEXT,
) -> None:
    """Measure how well a language model predicts a text, and how many of its words it lacks.

    Args:
        lm: An ARPA file, or a neural LM.
        sources: Files with a sentence on each line, or corpora, of which the test split is taken.
    """
    from sonant.corpus.inputs import read_sentences

    lines = read_sentences(sources, "test", reading.to_reading())
    result = _perplexity(lm, lines, text, reading.encoding)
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


def _perplexity(
    lm: Path, lines: Iterator[str], text: TextOptions, encoding: str | None
) -> "Perplexity":
    from sonant.corpus.inputs import normalize_sentences
    from sonant.lm.arpa import load_arpa
    from sonant.utils.files import looks_like_model

    if looks_like_model(lm):
        from sonant.model.heads.lm import LmHead
        from sonant.model.io import load_model

        text.require_unset()
        for head in load_model(lm).heads.values():
            if isinstance(head, LmHead):
                return head.perplexity(lines)
        raise SonantError(f"{lm} is a recogniser. Name an ARPA file or a neural LM.")
    model = load_arpa(lm, encoding)
    sentences = normalize_sentences(lines, text.to_settings(encoding), model.words)
    return model.perplexity(filter(None, sentences))
