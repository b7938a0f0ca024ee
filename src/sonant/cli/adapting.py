"""`adapt` and `kshot`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from sonant.cli.options import (
    READ_PLAINLY,
    AsJson,
    Overrides,
    Plugins,
    Quiet,
    ReadingOptions,
    Threads,
    use_threads,
)
from sonant.console import printable, some_of, tabulate
from sonant.errors import SonantError, TrainingError
from sonant.intervals import format_interval

if TYPE_CHECKING:
    from sonant.experiments.adapting import Adaptation
    from sonant.experiments.kshot import Shots

_FOR_NO_DATA = READ_PLAINLY, ReadingOptions(allow_commands=True)


def adapt(
    model: str,
    data: str | None = None,
    /,
    *,
    out: Path,
    audio: Path | None = None,
    text: str | None = None,
    replay: str | None = None,
    valid: str | None = None,
    tolerance: float = 1.0,
    updates: int | None = None,
    overrides: Overrides = (),
    seed: int = 0,
    as_json: AsJson = False,
    threads: Threads = None,
    plugins: Plugins = (),
    quiet: Quiet = False,
    reading: ReadingOptions = READ_PLAINLY,
) -> None:
    """Teach a model a few minutes of speech, or one correction, unless that harms it.

    Args:
        model: A run folder, a .sonant file, or hf:NAME. It is never changed.
        data: A corpus to learn.
        out: A new file for the adapted model.
        audio: One recording to learn, in place of DATA.
        text: What was said in that recording.
        replay: Old data to mix in. By default, what the model was trained on.
        valid: Data that must not get worse. By default, what it was validated on.
        tolerance: By how many points the validation WER may rise (1). With inf, no validation
            data is needed.
        updates: By default, until a correction is right, or 5 passes over DATA.
        seed: Seeds the order of the data and its augmentation.
    """
    if audio and (reading.where if replay or valid else reading not in _FOR_NO_DATA):
        raise SonantError("Options for reading data do not apply to --audio. Leave them out.")
    from sonant.experiments import adapting

    use_threads(threads)
    result = adapting.adapt(
        *(model, data),
        out=out,
        audio=audio,
        text=text,
        replay=replay,
        valid=valid,
        tolerance=tolerance,
        updates=updates,
        overrides=overrides,
        seed=seed,
        reading=reading.reading(),
        plugins=plugins,
        quiet=quiet,
    )
    print(json.dumps(asdict(result), default=str) if as_json else _told(result, bool(audio)))
    if result.reason:
        raise TrainingError(f"Nothing was written. {result.reason}")


def _told(result: "Adaptation", is_correction: bool) -> str:
    from sonant.recognition.model_file import private_path

    lines = [f"WER on what it was taught: {result.wer_before:.1f}% → {result.wer_after:.1f}%"]
    if is_correction:
        lines = [f"Before: {result.heard_before}", f"After:  {result.heard_after}"]
    if result.valid_wer_before is not None:
        lines.append(
            f"Validation WER: {result.valid_wer_before:.1f}% → {result.valid_wer_after:.1f}%"
        )
    if result.new_words:
        lines.append(f"New words: {some_of(result.new_words)}")
    if result.model:
        lines.append(f"Wrote {result.model}, after {result.updates} updates")
        lines.append(
            f"Adapting it again needs {private_path(result.model)}, which holds the paths of its "
            "data and the text of its corrections. Share the model without that."
        )
    return printable("\n".join(lines))


def kshot(
    *paths: Annotated[str, Parameter(name="MODEL… DATA")],
    group_by: str,
    shots: Annotated[tuple[int, ...], Parameter(consume_multiple=True)] = (),
    shares: Annotated[tuple[float, ...], Parameter(name="--share", consume_multiple=True)] = (),
    draws: int = 3,
    updates: int = 30,
    overrides: Overrides = (),
    greedy: bool = False,
    plot: Path | None = None,
    seed: int = 0,
    as_json: AsJson = False,
    threads: Threads = None,
    plugins: Plugins = (),
    quiet: Quiet = False,
    reading: ReadingOptions = READ_PLAINLY,
) -> None:
    """Compare how well models learn groups that they have not heard, from a few utterances of each.

    Args:
        paths: The models, and then a corpus of groups that none was trained on.
        group_by: The label that parts it, such as accent or speaker.
        shots: How many utterances to adapt on (1 5 10).
        shares: In place of --shots, which shares of each group's utterances, such as 0.1.
        draws: How many times they are drawn (3).
        updates: Of each adaptation (30).
        greedy: Decode with no search and no language model.
        plot: Also draw the result, in this new .png or .svg file.
        seed: Seeds the draws.
    """
    if len(paths) < 2:
        raise SonantError("Name one model or more, and then a corpus.")
    if plot and plot.suffix not in (".png", ".svg"):
        raise SonantError(f"--plot {plot}: end its name in .png or .svg.")
    from sonant.experiments import kshot as protocol
    from sonant.files import refuse_to_replace, write_atomically
    from sonant.locking import locked

    if plot:
        refuse_to_replace(plot, "--plot")
    use_threads(threads)
    results = protocol.kshot(
        *(paths[:-1], paths[-1]),
        group_by=group_by,
        shots=shots,
        shares=shares,
        draws=draws,
        updates=updates,
        overrides=overrides,
        greedy=greedy,
        seed=seed,
        reading=reading.reading(),
        plugins=plugins,
        quiet=quiet,
    )
    by_model: dict[str, dict[str, Shots]] = {}
    for one in results:
        amount = f"{100 * one.shots:g}%" if isinstance(one.shots, float) else str(one.shots)
        by_model.setdefault(one.model, {})[amount] = one
        if as_json:
            print(json.dumps({k: v for k, v in vars(one).items() if k not in ("errors", "words")}))
    if not as_json:
        print(printable(_table(by_model)))
    if plot:
        from sonant.training.plots import with_intervals

        series = {
            model: {amount: (one.wer, *one.wer_interval) for amount, one in own.items()}
            for model, own in by_model.items()
        }
        across = f"utterances of the new {group_by}"
        with locked(plot):
            refuse_to_replace(plot, "--plot")
            write_atomically(plot, with_intervals(series, across, "WER (%)", plot.suffix[1:]))


def _table(by_model: dict[str, dict[str, "Shots"]]) -> str:
    rows: list[Sequence[str]] = [
        ["WER (%) after so many utterances", *next(iter(by_model.values()))]
    ]
    for model, own in by_model.items():
        cells = (f"{one.wer:.1f} ({format_interval(one.wer_interval)})" for one in own.values())
        rows.append([model, *cells])
    return tabulate(rows)
