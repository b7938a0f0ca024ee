"""The `lm train` and `lm score` commands, for n-gram and neural language models."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from sonant.cli import options
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.files import atomic_write, file_lock, looks_like_model, require_new_path

if TYPE_CHECKING:
    from sonant.lm.ngram import Perplexity


@Parameter(name="*", group="With --neural")
@dataclass(frozen=True, kw_only=True)
class NeuralLmOptions:
    """The options of `lm train` that apply only to a neural LM."""

    decoder: Literal["lstm", "transformer"] = "lstm"
    """The architecture of the network. Default: lstm."""
    backward: bool = False
    """Train a backward LM, which reads each sentence from its end."""
    units_of: options.UnitsOf = None
    minutes: float | None = None
    """The time budget of the whole command, in minutes."""
    updates: int | None = None
    """Train for this many updates."""
    epochs: float | None = None
    """Train for this many epochs."""
    overrides: options.Overrides = ()
    threads: options.Threads = None


_DEFAULT_NEURAL = NeuralLmOptions()


def train(
    sources: options.TextPaths,
    /,
    *,
    out: Path,
    order: int | None = None,
    prune: Annotated[tuple[int, ...], Parameter(consume_multiple=True)] = (),
    vocabulary: int | None = None,
    neural: bool = False,
    network: NeuralLmOptions = _DEFAULT_NEURAL,
    reading: options.ReadingOptions = options.DEFAULT_READING,
    text: options.TextOptions = options.DEFAULT_TEXT,
) -> None:
    """Estimate a Kneser-Ney n-gram model and write it as an ARPA file, or train a neural LM.

    Args:
        sources: Corpora, or text files with one sentence on each line, which may be compressed.
        out: A new file for the LM. An ARPA file is compressed if its name ends in .gz, .xz, .bz2 or
            .zst.
        order: The order of the n-gram model. Default: 3.
        prune: A count for each order, such as 0 0 1. N-grams seen at most that often are pruned.
        vocabulary: Limit the vocabulary to this many of the most frequent words.
        neural: Train a neural LM. Its run folder has the name of --out, with the suffix .run.
    """

    ngram_options = {"order": order, "prune": prune or None, "vocabulary": vocabulary}
    ngram_options = {key: value for key, value in ngram_options.items() if value is not None}
    if neural and ngram_options:
        option = next(iter(ngram_options))
        raise SonantError(f"--{option} is for n-grams. Leave out either it or --neural.")
    if not neural and network != _DEFAULT_NEURAL:
        raise SonantError("Some of these options are for a neural LM. Add --neural.")
    if neural and ".arpa" in out.suffixes:
        raise SonantError(f"{out}: a neural LM is not an ARPA file. Use a name like lm.sonant.")
    with file_lock(out):
        require_new_path(out)
        if neural:
            _train_neural(sources, out, network, reading, text)
        else:
            _train_ngram(sources, out, ngram_options, reading, text)
    print(out)


def _train_ngram(
    sources: options.TextPaths,
    out: Path,
    ngram_options: Mapping[str, object],
    reading: options.ReadingOptions,
    text: options.TextOptions,
) -> None:
    from sonant.corpus.inputs import normalize_sentences, read_sentences
    from sonant.lm.arpa import write_arpa
    from sonant.lm.ngram import NgramSettings, train_ngram

    settings = NgramSettings.parse(ngram_options)
    lines = read_sentences(sources, "train", reading.to_reading())
    sentences = normalize_sentences(lines, text.to_settings(reading.encoding))
    model, warnings = train_ngram(sentences, settings)
    for warning in warnings:
        log.warning("%s", warning)
    write_arpa(model, out)
    log.info("Wrote a %s.", model)


def _train_neural(
    sources: options.TextPaths,
    out: Path,
    network: NeuralLmOptions,
    reading: options.ReadingOptions,
    text: options.TextOptions,
) -> None:
    """Train with the `lm` preset in a run folder beside `out`, and copy the model to `out`."""
    from sonant.training import api

    kwargs = asdict(network)
    head_overrides = [f"model.heads.lm.{key}={kwargs.pop(key)}" for key in ("decoder", "backward")]
    kwargs["overrides"] = [*head_overrides, *network.overrides]
    run = api.train(
        sources,
        out=out.with_name(f"{out.name.removesuffix('.sonant')}.run"),
        preset="lm",
        reading=reading.to_reading(),
        text=text.to_settings(reading.encoding),
        **kwargs,
    )
    atomic_write(out, run.model_path.read_bytes())


def score(
    lm: Path,
    sources: options.TextPaths,
    /,
    *,
    as_json: options.AsJson = False,
    reading: options.ReadingOptions = options.DEFAULT_READING,
    text: options.TextOptions = options.DEFAULT_TEXT,
) -> None:
    """Compute a language model's perplexity and out-of-vocabulary (OOV) rate on a text.

    Args:
        lm: An ARPA file or a neural LM.
        sources: Text files with one sentence on each line, or corpora, whose test split is used.
    """
    from sonant.corpus.inputs import read_sentences

    lines = read_sentences(sources, "test", reading.to_reading())
    result = _compute_perplexity(lm, lines, text, reading.encoding)
    if not result.words:
        raise SonantError(f"{', '.join(sources)} has no words to score. Name another text.")
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        print(
            f"Perplexity {result.perplexity:.2f}, on {result.words:,} words in "
            f"{result.sentences:,} sentences\nUnknown (OOV) words {result.unknown_rate:.2f}% "
            f"({result.unknown:,}), which the perplexity leaves out"
        )


def _compute_perplexity(
    lm: Path, lines: Iterator[str], text: options.TextOptions, encoding: str | None
) -> "Perplexity":
    from sonant.corpus.inputs import normalize_sentences
    from sonant.lm.arpa import load_arpa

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
