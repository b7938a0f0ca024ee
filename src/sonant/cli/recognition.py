"""`transcribe` and `eval`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from sonant.cli.options import Greedy, HeadName, ModelPath, Plugins
from sonant.errors import SonantError

if TYPE_CHECKING:
    from sonant.recognition.evaluation import Evaluation


def transcribe(
    model: ModelPath,
    /,
    *inputs: str,
    format: Literal["txt", "jsonl"] = "txt",
    head: HeadName = None,
    greedy: Greedy = False,
    plugins: Plugins = (),
) -> None:
    """Transcribe recordings, one line each, in the order given.

    Args:
        inputs: Audio files, folders of them, or corpora.
        format: txt is the text, after the id and a tab unless one file was named. jsonl adds
            word times and confidence.
    """
    if not inputs:
        raise SonantError("There is nothing to transcribe. Name an audio file after the model.")
    from sonant.console import log, printable
    from sonant.corpus.inputs import list_inputs
    from sonant.corpus.utterance import warn_of
    from sonant.recognition.recognizer import load

    recognizer = load(model, head=head, greedy=greedy, plugins=plugins)
    utterances, problems = list_inputs(inputs)
    warn_of(problems, "Entries that cannot be transcribed")
    is_one_file = len(inputs) == len(utterances) == 1 and str(utterances[0].where) == inputs[0]
    failed = len(problems)
    results = recognizer.transcribe_each(utterance.audio for utterance in utterances)
    for utterance, result in zip(utterances, results, strict=True):
        line = {"id": utterance.id, "audio": str(utterance.audio)}
        if isinstance(result, SonantError):
            if is_one_file:
                raise result
            log.error("%s", result)
            failed += 1
            record = {**line, "duration": 0.0, "text": "", "words": [], "error": str(result)}
        else:
            words = [asdict(word) for word in result.words]
            record = {**line, "duration": result.duration, "text": result.text, "words": words}
        if format == "jsonl":
            print(json.dumps(record, ensure_ascii=False), flush=True)
        else:
            name = "" if is_one_file else " ".join(printable(utterance.id).split()) + "\t"
            print(f"{name}{record['text']}", flush=True)
    if failed:
        total = len(utterances) + len(problems)
        raise SonantError(f"{failed} of the {total} inputs could not be transcribed; see above.")


def evaluate(
    model: ModelPath,
    /,
    *data: str,
    as_json: Annotated[bool, Parameter(name="--json")] = False,
    head: HeadName = None,
    greedy: Greedy = False,
    plugins: Plugins = (),
) -> None:
    """Score a model: word and character error rates.

    Args:
        data: Corpora. Without DATA:split, the test split, or all of a corpus that has none.
        as_json: Print a line of JSON for each corpus.
    """
    if not data:
        raise SonantError("There is nothing to score. Name a corpus after the model.")
    from sonant.recognition import evaluation
    from sonant.recognition.recognizer import load

    recognizer = load(model, head=head, greedy=greedy, plugins=plugins)
    for source in data:
        result = evaluation.evaluate(recognizer, source)
        line = json.dumps(asdict(result)) if as_json else f"{source}: {summarise(result)}"
        print(line, flush=True)


def summarise(result: "Evaluation") -> str:
    low, high = result.wer_interval
    return (
        f"WER {result.wer:.2f}% (95% interval {low:.1f} to {high:.1f}), CER {result.cer:.2f}%; "
        f"{result.utterances:,} utterances, {result.words:,} words"
        + (f", {result.failed:,} failed" if result.failed else "")
    )
