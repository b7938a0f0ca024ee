"""`eval`."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from sonant.audio.sources import TextSource
from sonant.cli.options import (
    DEFAULT_DECODING,
    DEFAULT_READING,
    DEFAULT_TEXT,
    AsJson,
    DecodingOptions,
    Plugins,
    ReadingOptions,
    TextOptions,
)
from sonant.utils.confidence_intervals import format_interval
from sonant.utils.console import escape_control_chars, format_table
from sonant.utils.errors import SonantError
from sonant.utils.files import require_empty_dir

if TYPE_CHECKING:
    from sonant.evaluation.evaluate import Evaluation, WerDifference


def evaluate(
    *paths: Annotated[str, Parameter(name="MODEL DATA")],
    hyp: tuple[Path, ...] = (),
    by: tuple[str, ...] = (),
    report: Path | None = None,
    trn: Path | None = None,
    alignment: Literal["levenshtein", "sclite"] = "levenshtein",
    include_training: bool = False,
    stream: bool = False,
    aligner: str | None = None,
    as_json: AsJson = False,
    plugins: Plugins = (),
    decoding: DecodingOptions = DEFAULT_DECODING,
    reading: ReadingOptions = DEFAULT_READING,
    text: TextOptions = DEFAULT_TEXT,
) -> None:
    """Score a model, or another system's output: word and character error rates.

    Args:
        paths: A run folder, .sonant file or hf:NAME, then corpora. Without DATA:split, the test
            split, or all that the model was not trained on.
             With --hyp, the model can be left out.
        hyp: Another system's output: JSONL, TRN, CTM, STM, or lines of id and text. Each system
            after the first is compared with the first.
        by: Also score each value of this label, such as speaker or folder.
        report: Write or replace this .html page, with diffs, confusions and audio.
        trn: Write ref.trn and hyp.trn in this new folder.
        alignment: How errors are counted: as jiwer does (the default), or as sclite does.
        include_training: Also score what the model was trained on, as DATA:train does.
        stream: Feed the audio as it would arrive, and also measure the words' delay.
        aligner: An offline model, which finds where the words end for that.
    """
    model, data = (None, paths) if hyp and len(paths) == 1 else (paths[:1] and paths[0], paths[1:])
    if not data:
        raise SonantError("There is nothing to score. Name a corpus after the model.")
    if hyp and len(data) > 1:
        raise SonantError("--hyp is the output for one corpus. Name only that.")
    if not model and (decoding != DEFAULT_DECODING or stream or aligner):
        raise SonantError("Decoding options are about a model. Name one, or leave them out.")
    if report and (report.suffix.lower() != ".html" or report.is_dir()):
        raise SonantError(f"--report {report}: name a file that ends in .html.")
    if trn:
        require_empty_dir(trn, "--trn")
    from sonant.corpus.labels import label_values
    from sonant.corpus.reader import find_unread_files, read_corpus
    from sonant.corpus.utterance import log_problems
    from sonant.evaluation import evaluate
    from sonant.evaluation.evaluate import ReferenceSet
    from sonant.text.orthography import infer_policy
    from sonant.utils.plugins import load_plugins

    load_plugins(plugins)
    recognizer = None
    if model:
        text.require_unset()
        recognizer = decoding.load_recognizer(model, plugins, reading.encoding)
    offline = DecodingOptions(greedy=True).load_recognizer(aligner, plugins) if aligner else None
    corpora = []
    for source in data:
        corpus = read_corpus(source, "test", reading.to_reading())
        log_problems(find_unread_files(corpus).problems, "Files not read")
        if recognizer:
            references = ReferenceSet.for_model(corpus, recognizer, include_training, alignment)
        else:
            written = [utterance.text for utterance in corpus.utterances if utterance.text]
            written += [problem.text for problem in corpus.problems if problem.text]
            policy = infer_policy(written, text.to_settings(reading.encoding))
            references = ReferenceSet(corpus, policy, alignment)
        for label in by:
            label_values(references.utterances, label, f"--by {label}")
        others = {str(path): references.score_file(path, reading.encoding) for path in hyp}
        own = recognizer and references.score_recognizer(recognizer, stream, offline)
        corpora.append(systems := ({str(model): own} if own else {}) | others)
        differences = evaluate.compare_systems(systems)
        is_text = isinstance(references.utterances[0].audio.source, TextSource)
        for name, scored in systems.items():
            show = _format_json if as_json else partial(_format_text, is_text=is_text)
            print(
                show(scored.to_evaluation(by), name if hyp else None, differences.get(name)),
                flush=True,
            )
    if report:
        evaluate.write_html_report(report, corpora, by)
    if trn:
        evaluate.write_trn(trn, corpora)


def _format_json(result: "Evaluation", system: str | None, versus: "WerDifference | None") -> str:
    extra: dict[str, object] = {
        "system": system,
        "versus": versus and asdict(versus),
        "by": result.by,
    }
    if "phones" in result.scored_as:
        extra["per"] = result.wer
    line = {key: value for key, value in asdict(result).items() if value is not None} | extra
    return json.dumps({key: value for key, value in line.items() if value or key not in extra})


def _format_text(
    result: "Evaluation", system: str | None, versus: "WerDifference | None", is_text: bool
) -> str:
    lines = [f"{result.data}{f' by {system}' if system else ''}: {format_error_rates(result)}"]
    if result.left_out:
        lines.append(
            f"  {result.left_out:,} more are left out, as the model was trained on them. "
            "--include-training scores those too"
        )
    if result.trained_on:
        lines.append(
            f"  The model was trained on {result.trained_on:,} of them, so this does not predict "
            "new recordings"
        )
    elif result.validated_on:
        lines.append(
            f"  The model was selected and tuned on {result.validated_on:,} of them, which "
            "flatters it a little"
        )
    if is_text:
        lines.append(
            f"  BLEU {result.bleu:.1f}; {result.sentence_accuracy:.1f}% of the sentences are right"
        )
    if result.word_ends:
        lines.append(f"  {_format_latency(result)}")
    if versus:
        lines.append(
            f"  {versus.difference:+.2f} points against {versus.against} (95% interval "
            f"{format_interval(versus.interval, '+')}; p = {versus.p_value:.3f}, "
            "by paired bootstrap)"
        )
    for label, groups in result.by.items():
        rows = [[label, "errors", "95% interval", "CER", "utterances", "words"]]
        for value, one in groups.items():
            interval = format_interval(one["wer_interval"])
            rates = [f"{one['wer']:.2f}%", interval, f"{one['cer']:.2f}%"]
            rows.append([value or "(none)", *rates, f"{one['utterances']:,}", f"{one['words']:,}"])
        lines += ["", format_table(rows)]
    return escape_control_chars("\n".join(lines))


def _format_latency(result: "Evaluation") -> str:
    median, late = result.delay_median_seconds, result.delay_p90_seconds
    ahead = f"Look-ahead {1000 * (result.look_ahead_seconds or 0):.0f} ms"
    if median is None or late is None:
        return f"{ahead}. No word was both aligned and heard rightly, so there is no delay to give"
    source = {"model": "model itself; --aligner names an offline one"}.get(
        result.word_ends or "", result.word_ends
    )
    return (
        f"{ahead}; delay {1000 * median:.0f} ms at the median and {1000 * late:.0f} ms at the 90th "
        f"percentile\n  of {result.delay_words:,} words, whose ends are from the {source}"
    )


def format_error_rates(result: "Evaluation") -> str:
    unit = "phones" if "phones" in result.scored_as else result.scored_as
    name = {"words": "WER", "phones": "PER"}.get(unit, "Error rate by character")
    return (
        f"{name} {result.wer:.2f}% (95% interval {format_interval(result.wer_interval)})"
        + (f", CER {result.cer:.2f}%" if unit == "words" else "")
        + f"\n  {result.substitutions:,} substituted, {result.deletions:,} deleted and "
        f"{result.insertions:,} inserted in {result.words:,} {unit}; "
        f"{result.utterances:,} utterances"
        + (f", {result.failed:,} failed" if result.failed else "")
        + (f"\n  Scored as {result.scored_as}" if result.scored_as != unit else "")
    )
