"""The `eval` command, which prints word and character error rates."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from sonant.audio.sources import TextSource
from sonant.cli import options
from sonant.utils.console import escape_control_chars, format_interval, format_table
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
    as_json: options.AsJson = False,
    plugins: options.Plugins = (),
    decoding: options.DecodingOptions = options.DEFAULT_DECODING,
    reading: options.ReadingOptions = options.DEFAULT_READING,
    text: options.TextOptions = options.DEFAULT_TEXT,
) -> None:
    """Compute the word and character error rates (WER, CER) of a model or of another system.

    Args:
        paths: A run folder, .sonant file or hf:NAME, and then one or more corpora. Without
            DATA:split, the test split is scored, or else everything that the model was not trained
            on. With --hyp, the model can be left out.
        hyp: A file of another system's hypotheses: JSONL, TRN, CTM, STM, or lines of id and text.
            Each system after the first is compared with the first.
        by: Also report the error rates for each value of this label, such as speaker or folder.
        report: Write or replace this .html report, which has alignments, confusions and audio.
        trn: Write ref.trn and hyp.trn, for sclite, in this new folder.
        alignment: Count errors as jiwer does (levenshtein, the default), or as sclite does.
        include_training: Also score the utterances that the model was trained on, as DATA:train
            does.
        stream: Stream the audio chunk by chunk, and also measure the latency of the words.
        aligner: An offline model that finds where each word ends, for measuring latency with
            --stream.
    """
    model, data = None, paths
    if paths and not (hyp and len(paths) == 1):
        model, data = paths[0], paths[1:]
    if not data:
        raise SonantError("There is nothing to score. Name a corpus after the model.")
    if hyp and len(data) > 1:
        raise SonantError("--hyp holds the hypotheses for one corpus. Name only that corpus.")
    if not model and (decoding != options.DEFAULT_DECODING or stream or aligner):
        raise SonantError("Decoding options need a model. Name one, or leave them out.")
    if report and (report.suffix.lower() != ".html" or report.is_dir()):
        raise SonantError(f"--report {report}: name a file that ends in .html.")
    if trn:
        require_empty_dir(trn, "--trn")
    from sonant.corpus.labels import label_values
    from sonant.corpus.reader import find_unread_files, read_corpus
    from sonant.corpus.utterance import log_problems
    from sonant.evaluation import evaluate
    from sonant.text.orthography import infer_policy
    from sonant.utils.plugins import load_plugins

    load_plugins(plugins)
    recognizer = offline = None
    if model:
        text.require_unset()
        recognizer = decoding.load_recognizer(model, plugins, reading.encoding)
    if aligner:
        offline = options.DecodingOptions(greedy=True).load_recognizer(aligner, plugins)
    corpora = []
    for source in data:
        corpus = read_corpus(source, "test", reading.to_reading())
        log_problems(find_unread_files(corpus).problems, "Files not read")
        if recognizer:
            refs = evaluate.ReferenceSet.for_model(corpus, recognizer, include_training, alignment)
        else:
            texts = [utterance.text for utterance in corpus.utterances if utterance.text]
            texts += [problem.text for problem in corpus.problems if problem.text]
            policy = infer_policy(texts, text.to_settings(reading.encoding))
            refs = evaluate.ReferenceSet(corpus, policy, alignment)
        for label in by:
            label_values(refs.utterances, label, f"--by {label}")
        # The files are scored first, so that a mistake in one shows before the slow decoding.
        systems = {str(path): refs.score_file(path, reading.encoding) for path in hyp}
        if recognizer:
            systems = {str(model): refs.score_recognizer(recognizer, stream, offline)} | systems
        corpora.append(systems)
        differences = evaluate.compare_systems(systems)
        is_text = isinstance(refs.utterances[0].audio.source, TextSource)
        format_result = _format_json if as_json else partial(_format_text, is_text=is_text)
        for name, scores in systems.items():
            system = name if hyp else None
            result = scores.to_evaluation(by)
            print(format_result(result, system, differences.get(name)), flush=True)
    if report:
        evaluate.write_html_report(report, corpora, by)
    if trn:
        evaluate.write_trn(trn, corpora)


def _format_json(result: "Evaluation", system: str | None, versus: "WerDifference | None") -> str:
    """Format one system's result as a line of JSON, leaving out the fields that do not apply."""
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
    """Format one system's result for reading. `is_text` means that the model's input was text."""
    lines = [f"{result.data}{f' by {system}' if system else ''}: {format_error_rates(result)}"]
    if result.left_out:
        lines.append(
            f"  {result.left_out:,} more are left out, as the model was trained on them. "
            "--include-training scores those too"
        )
    if result.trained_on:
        lines.append(
            f"  The model was trained on {result.trained_on:,} of them, so this does not predict "
            "its accuracy on new recordings"
        )
    elif result.validated_on:
        lines.append(
            f"  The model was selected and tuned on {result.validated_on:,} of them, so this is "
            "slightly optimistic"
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
        for value, group in groups.items():
            interval = format_interval(group["wer_interval"])
            rates = [f"{group['wer']:.2f}%", interval, f"{group['cer']:.2f}%"]
            counts = [f"{group['utterances']:,}", f"{group['words']:,}"]
            rows.append([value or "(none)", *rates, *counts])
        lines += ["", format_table(rows)]
    return escape_control_chars("\n".join(lines))


def _format_latency(result: "Evaluation") -> str:
    median, p90 = result.delay_median_seconds, result.delay_p90_seconds
    look_ahead = f"Look-ahead {1000 * (result.look_ahead_seconds or 0):.0f} ms"
    if median is None or p90 is None:
        return f"{look_ahead}. No word was both aligned and recognised, so the delay is unknown"
    source = result.word_ends
    if source == "model":
        source = "model itself; --aligner names an offline one"
    return (
        f"{look_ahead}; delay {1000 * median:.0f} ms at the median and {1000 * p90:.0f} ms at the "
        f"90th percentile\n  of {result.delay_words:,} words, whose ends are from the {source}"
    )


def format_error_rates(result: "Evaluation") -> str:
    """Format the error rate with its confidence interval, and the counts of each kind of error."""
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
