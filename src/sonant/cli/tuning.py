"""`tune`."""

import json
from dataclasses import asdict
from pathlib import Path

from sonant.cli.options import (
    READ_PLAINLY,
    AsJson,
    HeadName,
    LexiconFile,
    Lm,
    Plugins,
    ReadingOptions,
    Threads,
    use_threads,
)
from sonant.console import log


def tune(
    model: str,
    data: str,
    /,
    *,
    lm: Lm = (),
    lm_text: tuple[str, ...] = (),
    lexicon: LexiconFile = None,
    all_ngrams: bool = False,
    out: Path | None = None,
    head: HeadName = None,
    as_json: AsJson = False,
    threads: Threads = None,
    plugins: Plugins = (),
    reading: ReadingOptions = READ_PLAINLY,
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

    use_threads(threads)
    result = tuning.tune(
        *(model, data),
        lm=lm,
        lm_text=lm_text,
        lexicon=lexicon,
        all_ngrams=all_ngrams,
        head=head,
        out=out,
        reading=reading.reading(),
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
