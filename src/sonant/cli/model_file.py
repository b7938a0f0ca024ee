"""The commands that inspect or rewrite a model file: `info`, `tune` and `export`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Literal

from sonant.cli import options
from sonant.utils.console import escape_control_chars, log


def info(model: str, /, *, as_json: options.AsJson = False, plugins: options.Plugins = ()) -> None:
    """Show what a model file contains, what it reveals about its training data, and its scores.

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
        lines = [f"{title:<10} {text}" for title, text in contents.table_rows()]
        print(escape_control_chars("\n".join(lines)))


def tune(
    model: str,
    data: str,
    /,
    *,
    lm: options.LmFiles = (),
    lm_text: tuple[str, ...] = (),
    lexicon: options.LexiconFile = None,
    all_ngrams: bool = False,
    out: Path | None = None,
    head: options.HeadName = None,
    as_json: options.AsJson = False,
    threads: options.Threads = None,
    plugins: options.Plugins = (),
    reading: options.ReadingOptions = options.DEFAULT_READING,
) -> None:
    """Tune the decoding weights on validation data, and store them and the LM in the model.

    Args:
        model: A run folder, a .sonant file, or hf:NAME.
        data: A corpus. Its validation split is used, or else the part that training would hold out.
        lm_text: Text to build the LM from, in addition to the corpus's training transcripts.
        all_ngrams: Keep the n-grams that occur in only one sentence of the transcripts. Anyone who
            has the model file can then recover the transcripts.
        out: Write the tuned model to this new file, and leave the original unchanged.
    """
    from sonant.recognition import tuning

    options.set_threads(threads)
    result = tuning.tune(
        model,
        data,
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
    head: options.HeadName = None,
    int8: bool = False,
    chunk: float | None = None,
    plugins: options.Plugins = (),
) -> None:
    """Export a model to ONNX, or as a folder for Hugging Face transformers.

    Args:
        model: A run folder, a .sonant file, or hf:NAME.
        out: A new file or folder. The other networks of an RNN-T or attention model are written
            beside it.
        format: The format to write. hf is for CTC models of the wav2vec 2.0 family. Default: onnx.
        int8: Quantise the encoder's weights to 8 bits, for a smaller file.
        chunk: The chunk size of a streaming model in seconds, or 0 for whole utterances.
    """
    from sonant import exporting

    for path in exporting.export(
        model, out, format=format, head=head, int8=int8, chunk_seconds=chunk, plugins=plugins
    ):
        print(path)
