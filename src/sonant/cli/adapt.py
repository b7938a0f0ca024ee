"""The `adapt` and `kshot` commands, for few-shot adaptation and its evaluation."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from sonant.cli import options
from sonant.utils.console import (
    escape_control_chars,
    format_first_few,
    format_interval,
    format_table,
)
from sonant.utils.errors import SonantError, TrainingError

if TYPE_CHECKING:
    from sonant.adaptation.adapt import Adaptation
    from sonant.adaptation.kshot import Shots

_READING_WITHOUT_DATA = options.DEFAULT_READING, options.ReadingOptions(allow_commands=True)
"""The reading options that `adapt --audio` accepts when it is given no corpus."""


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
    overrides: options.Overrides = (),
    seed: int = 0,
    as_json: options.AsJson = False,
    threads: options.Threads = None,
    plugins: options.Plugins = (),
    quiet: options.Quiet = False,
    reading: options.ReadingOptions = options.DEFAULT_READING,
) -> None:
    """Adapt a model to a few minutes of speech or to one correction, unless that makes it worse.

    Args:
        model: A run folder, a .sonant file, or hf:NAME. It is never changed.
        data: The corpus to adapt to.
        out: A new file for the adapted model.
        audio: A single recording to adapt to, in place of DATA.
        text: The correct transcript of that recording.
        replay: Earlier data to mix in, so that the model does not forget it. Default: the model's
            training data.
        valid: The validation data that must not get worse. Default: the model's validation set.
        tolerance: How many percentage points the validation WER may rise. With inf, no validation
            data is needed. Default: 1.
        updates: The number of updates. By default, it trains until a correction is recognised
            correctly, or for 5 epochs of DATA.
        seed: The random seed for the order of the data and its augmentation.
    """
    if audio and (reading.where if replay or valid else reading not in _READING_WITHOUT_DATA):
        raise SonantError("Options for reading data do not apply to --audio. Leave them out.")
    from sonant.adaptation import adapt

    options.set_threads(threads)
    result = adapt.adapt(
        model,
        data,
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
    if as_json:
        print(json.dumps(asdict(result), default=str))
    else:
        print(_format_adaptation(result, is_correction=bool(audio)))
    if result.reason:
        raise TrainingError(f"Nothing was written. {result.reason}")


def _format_adaptation(result: "Adaptation", is_correction: bool) -> str:
    from sonant.model.io import private_state_path

    if is_correction:
        lines = [f"Before: {result.heard_before}", f"After:  {result.heard_after}"]
    else:
        lines = [f"WER on the adaptation data: {result.wer_before:.1f}% → {result.wer_after:.1f}%"]
    if result.valid_wer_before is not None:
        lines.append(
            f"Validation WER: {result.valid_wer_before:.1f}% → {result.valid_wer_after:.1f}%"
        )
    if result.new_words:
        lines.append(f"New words: {format_first_few(result.new_words)}")
    if result.model:
        updates = "1 update" if result.updates == 1 else f"{result.updates} updates"
        lines.append(f"Wrote {result.model}, after {updates}")
        lines.append(
            f"Adapting it again needs {private_state_path(result.model)}, which holds the paths of "
            "its data and the text of its corrections. Share the model without that file."
        )
    return escape_control_chars("\n".join(lines))


def kshot(
    *paths: Annotated[str, Parameter(name="MODEL… DATA")],
    group_by: str,
    shots: Annotated[tuple[int, ...], Parameter(consume_multiple=True)] = (),
    shares: Annotated[tuple[float, ...], Parameter(name="--share", consume_multiple=True)] = (),
    draws: int = 3,
    updates: int = 30,
    overrides: options.Overrides = (),
    greedy: bool = False,
    plot: Path | None = None,
    seed: int = 0,
    as_json: options.AsJson = False,
    threads: options.Threads = None,
    plugins: options.Plugins = (),
    quiet: options.Quiet = False,
    reading: options.ReadingOptions = options.DEFAULT_READING,
) -> None:
    """Compare how well models adapt to unseen speakers or accents from a few utterances of each.

    Args:
        paths: One or more models, and then a corpus of groups that none of them was trained on.
        group_by: The label that divides the corpus into groups, such as accent or speaker.
        shots: The numbers of utterances to adapt on. Default: 1 5 10.
        shares: In place of --shots, the fractions of each group's utterances to adapt on, such as
            0.1.
        draws: How many random samples of utterances to try for each number. Default: 3.
        updates: The number of updates in each adaptation. Default: 30.
        greedy: Decode greedily, with no beam search and no language model.
        plot: Also plot the results in this new .png or .svg file.
        seed: The random seed for sampling the utterances.
    """
    if len(paths) < 2:
        raise SonantError("Name one model or more, and then a corpus.")
    if plot and plot.suffix not in (".png", ".svg"):
        raise SonantError(f"--plot {plot}: end its name in .png or .svg.")
    from sonant.adaptation import kshot as protocol
    from sonant.utils.files import atomic_write, file_lock, require_new_path

    if plot:
        require_new_path(plot, "--plot")
    options.set_threads(threads)
    results = protocol.kshot(
        paths[:-1],
        paths[-1],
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
    for result in results:
        shot = result.shots
        amount = f"{100 * shot:g}%" if isinstance(shot, float) else str(shot)
        by_model.setdefault(result.model, {})[amount] = result
        if as_json:
            fields = {k: v for k, v in vars(result).items() if k not in ("errors", "words")}
            print(json.dumps(fields))
    if not as_json:
        print(escape_control_chars(_format_kshot_table(by_model)))
    if plot:
        from sonant.training.reporting.plots import plot_error_bars

        series = {
            model: {amount: (cell.wer, *cell.wer_interval) for amount, cell in row.items()}
            for model, row in by_model.items()
        }
        x_label = f"utterances of the new {group_by}"
        with file_lock(plot):
            require_new_path(plot, "--plot")
            atomic_write(plot, plot_error_bars(series, x_label, "WER (%)", plot.suffix[1:]))


def _format_kshot_table(by_model: dict[str, dict[str, "Shots"]]) -> str:
    rows = [["WER (%) by number of utterances", *next(iter(by_model.values()))]]
    for model, row in by_model.items():
        cells = (f"{cell.wer:.1f} ({format_interval(cell.wer_interval)})" for cell in row.values())
        rows.append([model, *cells])
    return format_table(rows)
