"""`transcribe`."""

import json
from dataclasses import asdict
from typing import Literal

from sonant.cli.options import (
    AS_THE_MODEL_SAYS,
    READ_PLAINLY,
    DecodingOptions,
    Plugins,
    ReadingOptions,
)
from sonant.errors import SonantError


def transcribe(
    model: str,
    /,
    *inputs: str,
    format: Literal["txt", "jsonl"] = "txt",
    plugins: Plugins = (),
    decoding: DecodingOptions = AS_THE_MODEL_SAYS,
    reading: ReadingOptions = READ_PLAINLY,
) -> None:
    """Transcribe recordings, one line each, in the order given.

    Args:
        model: A run folder (its best model), or a .sonant file.
        inputs: Audio files, folders of them, or corpora.
        format: txt is the text, after the id and a tab unless one file was named. jsonl adds
            word times and confidence.
    """
    if not inputs:
        raise SonantError("There is nothing to transcribe. Name an audio file after the model.")
    from sonant.console import log, printable
    from sonant.corpus.inputs import list_inputs
    from sonant.corpus.utterance import warn_of

    recognizer = decoding.load(model, plugins)
    utterances, problems = list_inputs(inputs, reading.reading())
    warn_of(problems, "Entries that cannot be transcribed")
    is_one_file = len(inputs) == len(utterances) == 1 and str(utterances[0].where) == inputs[0]
    failed = len(problems)
    results = recognizer.transcribe_each(utterance.audio for utterance in utterances)
    for utterance, result in zip(utterances, results, strict=True):
        line: dict[str, object] = {"id": utterance.id, "audio": str(utterance.audio)}
        if utterance.audio.offset:
            line["offset"] = utterance.audio.offset
        if utterance.audio.channel is not None:
            line["channel"] = utterance.audio.channel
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
