"""`export`."""

from pathlib import Path
from typing import Literal

from sonant.cli.options import HeadName, Plugins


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
    from sonant.recognition.exporting import exporter

    for path in exporter.export(
        model, out, format=format, head=head, int8=int8, chunk_seconds=chunk, plugins=plugins
    ):
        print(path)
