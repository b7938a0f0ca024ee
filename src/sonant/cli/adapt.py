"""`adapt` and `kshot`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from sonant.cli.options import (
    DEFAULT_READING,
    AsJson,
    Overrides,
    Plugins,
    Quiet,
    ReadingOptions,
    Threads,
    set_threads,
)
from sonant.utils.confidence_intervals import format_interval
from sonant.utils.console import escape_control_chars, format_first_few, format_table
from sonant.utils.errors import SonantError, TrainingError

if TYPE_CHECKING:
    from sonant.adaptation.adapt import Adaptation
    from sonant.adaptation.kshot import Shots

_READING_WITHOUT_DATA = DEFAULT_READING, ReadingOptions(allow_commands=True)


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
    reading: ReadingOptions = DEFAULT_READING,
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
    if audio and (reading.where if replay or valid else reading not in _READING_WITHOUT_DATA):
        raise SonantError("Options for reading data do not apply to --audio. Leave them out.")
    from sonant.adaptation import adapt

    set_threads(threads)
    result = adapt.adapt(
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
        reading=reading.to_reading(),
        plugins=plugins,
        quiet=quiet,
    )
    print(
        json.dumps(asdict(result), default=str)
        if as_json
        else _format_adaptation(result, bool(audio))
    )
    if result.reason:
        raise TrainingError(f"Nothing was written. {result.reason}")


def _format_adaptation(result: "Adaptation", is_correction: bool) -> str:
    from sonant.model.io import private_state_path

    lines = [f"WER on what it was taught: {result.wer_before:.1f}% → {result.wer_after:.1f}%"]
    if is_correction:
        lines = [f"Before: {result.heard_before}", f"After:  {result.heard_after}"]
    if result.valid_wer_before is not None:
        lines.append(
            f"Validation WER: {result.valid_wer_before:.1f}% → {result.valid_wer_after:.1f}%"
        )
    if result.new_words:
        lines.append(f"New words: {format_first_few(result.new_words)}")
    if result.model:
        lines.append(f"Wrote {result.model}, after {result.updates} updates")
        lines.append(
            f"Adapting it again needs {private_state_path(result.model)}, which holds the paths of its "  # noqa: E501
            "data and the text of its corrections. Share the model without that."
        )
    return escape_control_chars("\n".join(lines))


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
    reading: ReadingOptions = DEFAULT_READING,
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
    from sonant.adaptation import kshot as protocol
    from sonant.utils.files import atomic_write, file_lock, require_new_path

    if plot:
        require_new_path(plot, "--plot")
    set_threads(threads)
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
        reading=reading.to_reading(),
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
        print(escape_control_chars(_format_kshot_table(by_model)))
    if plot:
        from sonant.training.reporting.plots import plot_error_bars

        series = {
            model: {amount: (one.wer, *one.wer_interval) for amount, one in own.items()}
            for model, own in by_model.items()
        }
        across = f"utterances of the new {group_by}"
        with file_lock(plot):
            require_new_path(plot, "--plot")
            atomic_write(plot, plot_error_bars(series, across, "WER (%)", plot.suffix[1:]))


def _format_kshot_table(by_model: dict[str, dict[str, "Shots"]]) -> str:
    rows: list[Sequence[str]] = [
        ["WER (%) after so many utterances", *next(iter(by_model.values()))]
    ]
    for model, own in by_model.items():
        cells = (f"{one.wer:.1f} ({format_interval(one.wer_interval)})" for one in own.values())
        rows.append([model, *cells])
    return format_table(rows)
