"""`data` and its subcommands."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter


def synth(
    phrases: Path,
    /,
    *,
    out: Path,
    voices: Annotated[tuple[str, ...], Parameter(name="--voice")] = (),
    takes: int = 1,
    test_share: float = 0.1,
) -> None:
    """Make a corpus of synthetic speech from your own phrases. Needs the synth extra.

    Args:
        phrases: A text file with one phrase on each line.
        out: A new folder for the corpus.
        voices: A Piper voice's name or .onnx file. By default, two English voices.
        takes: How many times each phrase is spoken, by the voices in turn.
        test_share: The share of the phrases that are kept for testing.
    """
    from sonant.corpus.synthesis import DEFAULT_VOICES, read_phrases, synthesise

    synthesise(read_phrases(phrases), out, voices or DEFAULT_VOICES, takes, test_share)
    print(out)
