"""`info`.

`tune`.

`export`.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Literal

from sonant.cli.options import (
    DEFAULT_READING,
    AsJson,
    HeadName,
    LexiconFile,
    LmFiles,
    Plugins,
    ReadingOptions,
    Threads,
    set_threads,
)
from sonant.utils.console import escape_control_chars, log


def info(model: str, /, *, as_json: AsJson = False, plugins: Plugins = ()) -> None:
    """Say what a model file holds, what it gives away about its data, and what it scored.

    Args:
        model: A run folder or a .sonant file.
    """
    from sonant.model.io import read_model_info
    from sonant.utils.plugins import load_plugins

    load_plugins(plugins)
    contents = read_model_info(model)
    if as_json:
        print(json.dumps(asdict(contents)))
    else:
        print(
            escape_control_chars(
                "\n".join(f"{title:<10} {text}" for title, text in contents.table_rows())
            )
        )


def tune(
    model: str,
    data: str,
    /,
    *,
    lm: LmFiles = (),
    lm_text: tuple[str, ...] = (),
    lexicon: LexiconFile = None,
    all_ngrams: bool = False,
    out: Path | None = None,
    head: HeadName = None,
    as_json: AsJson = False,
    threads: Threads = None,
    plugins: Plugins = (),
    reading: ReadingOptions = DEFAULT_READING,
) -> None:
    """Find the decoding weights on validation data, and store them and the LM in the model.

    Args:
        model: A run folder, a .sonant file, or hf:NAME.
        data: A corpus. Its validation split is used, or what training would hold out.
        lm_text: Sentences to make the LM from, besides the corpus's training transcripts.
        all_ngrams: Keep the n-grams that only one sentence of the transcripts has. The model then
            gives the transcripts away to anyone who has the file.
        out: Write the tuned model to this new file, and leave the old one as it is.
    """
    from sonant.recognition import tuning

    set_threads(threads)
    result = tuning.tune(
        *(model, data),
        lm=lm,
        lm_text=lm_text,
        lexicon=lexicon,
        all_ngrams=all_ngrams,
        head=head,
        out=out,
        reading=reading.to_reading(),
        plugins=plugins,
    )
    if as_json:
        print(json.dumps(asdict(result), default=str))
    else:
        print(
            f"WER {result.greedy_wer:.2f}% with no LM, and {result.wer:.2f}% as tuned, on "
            f"{result.utterances:,} utterances\n  CER {result.greedy_cer:.2f}% with no LM, and "
            f"{result.cer:.2f}% as tuned\n  {result.summary}"
            + (f"\n  Stored in {result.model}" if result.model else "")
        )
    if not result.model:
        log.warning("The LM does not help, so nothing was stored. Try text more like the speech.")


def export(
    model: str,
    /,
    *,
    out: Path,
    format: Literal["onnx", "hf"] = "onnx",
    head: HeadName = None,
    int8: bool = False,
    chunk: float | None = None,
    plugins: Plugins = (),
) -> None:
    """Write a model for other programs, as ONNX or as a folder for transformers.

    Args:
        model: A run folder, a .sonant file, or hf:NAME.
        out: The new file or folder. A transducer's or attention decoder's parts go beside it.
        format: By default onnx. hf is for a CTC model of the wav2vec 2.0 family.
        int8: Store the encoder's weights in 8 bits, for a smaller file.
        chunk: The seconds that a streaming model hears at a time, or 0 for whole utterances.
    """
    from sonant import exporting

    for path in exporting.export(
        model, out, format=format, head=head, int8=int8, chunk_seconds=chunk, plugins=plugins
    ):
        print(path)
