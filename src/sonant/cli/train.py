"""`train`, `resume` and `presets`.

`demo`.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from sonant.cli.evaluate import format_error_rates
from sonant.cli.options import (
    DEFAULT_READING,
    DEFAULT_TEXT,
    AllowCommands,
    Encoding,
    Overrides,
    Plugins,
    Quiet,
    ReadingOptions,
    TextOptions,
    Threads,
    UnitsOf,
)
from sonant.utils.errors import SonantError

Workers = Annotated[
    int | None, Parameter(help="Processes to train in, one for each GPU or few cores.")
]
Device = Annotated[
    str | None, Parameter(help="cpu, cuda or cuda:N. By default, a GPU if there is one.")
]
Deterministic = Annotated[bool, Parameter(help="Make a run on a GPU repeatable, and slower.")]


def train(
    *data: str,
    out: Path | None = None,
    minutes: float | None = None,
    updates: int | None = None,
    epochs: float | None = None,
    valid: tuple[str, ...] = (),
    split_by: str | None = None,
    group_by: str | None = None,
    weights: Annotated[tuple[float, ...], Parameter(name="--weight")] = (),
    extra_data: Annotated[tuple[str, ...], Parameter(name="--data")] = (),
    preset: str | None = None,
    config: Path | None = None,
    flagsfile: Path | None = None,
    overrides: Overrides = (),
    init: str | None = None,
    units_of: UnitsOf = None,
    lm_text: tuple[str, ...] = (),
    lexicon: Path | None = None,
    seed: int | None = None,
    threads: Threads = None,
    workers: Workers = None,
    device: Device = None,
    deterministic: Deterministic = False,
    plugins: Plugins = (),
    quiet: Quiet = False,
    reading: ReadingOptions = DEFAULT_READING,
    text: TextOptions = DEFAULT_TEXT,
) -> None:
    """Train a recogniser, and print the path of its run folder.

    Args:
        data: A corpus in any supported format. DATA:split picks a split. Several are mixed.
        out: A new folder for the run. By default, one under runs/.
        minutes: How long the whole command may take.
        updates: Train for this many updates. A seed then fixes the weights.
        epochs: Train for this many passes over the data.
        valid: DATA or TAG=DATA to validate on. A test split is only reported on.
        split_by: Hold out validation data in whole groups of this label.
        group_by: Give the values of this label equal shares of each batch, and score each.
        weights: Once for each corpus: its share of the batches. Without, they are pooled.
        extra_data: NAME=DATA: further data, for the recipe's tasks to name.
        preset: A shipped recipe; see `sonant presets`.
        config: A recipe file.
        flagsfile: wav2letter's flags, in place of a recipe. They can name the data too.
        init: Start from this model's weights, or with hf:NAME, from a pretrained encoder.
        lm_text: Sentences for the language model, besides the training transcripts.
        lexicon: Pronunciations. The model then learns phones, and decodes them to words.
        seed: Seeds the weights, the order of the data and its augmentation.
    """
    from sonant.training import api

    run = api.train(
        data,
        out=out,
        valid=_parse_named_data(valid, "--valid", default="valid"),
        extra_data=_parse_named_data(extra_data, "--data"),
        weights=weights,
        reading=reading.to_reading(),
        text=text.to_settings(reading.encoding),
        split_by=split_by,
        group_by=group_by,
        preset=preset,
        config=config,
        flagsfile=flagsfile,
        overrides=overrides,
        init=init,
        units_of=units_of,
        lm_text=lm_text,
        lexicon=lexicon,
        minutes=minutes,
        updates=updates,
        epochs=epochs,
        seed=seed,
        threads=threads,
        workers=workers,
        device=device,
        deterministic=deterministic,
        plugins=plugins,
        quiet=quiet,
    )
    _print_run_dir(run)


def _print_run_dir(run: os.PathLike[str]) -> None:
    from sonant.training.launcher import rank_from_env

    if not rank_from_env():
        print(os.fspath(run))


def _parse_named_data(
    values: Sequence[str], option: str, default: str | None = None
) -> dict[str, str]:
    named: dict[str, str] = {}
    for value in values:
        match = re.fullmatch(r"([\w-]+)=(.*)", value, re.DOTALL)
        if match and not os.path.lexists(value):
            name, source = match.groups()
        elif default:
            name, source = f"{default}{len(named) + 1}" if default in named else default, value
        else:
            raise SonantError(f"{option} {value}: give it a name, as NAME=DATA.")
        if name in named:
            raise SonantError(f"{option}: the name '{name}' is used twice. Change one.")
        named[name] = source
    return named


def resume(
    run: Path,
    /,
    *,
    minutes: float | None = None,
    updates: int | None = None,
    epochs: float | None = None,
    overrides: Overrides = (),
    threads: Threads = None,
    workers: Workers = None,
    device: Device = None,
    deterministic: Deterministic = False,
    plugins: Plugins = (),
    allow_commands: AllowCommands = False,
    encoding: Encoding = None,
    quiet: Quiet = False,
) -> None:
    """Continue a run exactly where it stopped.

    Args:
        run: Its folder.
        minutes: A new total for the run, counting what it has spent.
        updates: A new total for the run.
        epochs: A new total for the run.
    """
    from sonant.training import api

    resumed = api.resume(
        run,
        overrides=overrides,
        minutes=minutes,
        updates=updates,
        epochs=epochs,
        threads=threads,
        workers=workers,
        device=device,
        deterministic=deterministic,
        plugins=plugins,
        allow_commands=allow_commands,
        encoding=encoding,
        quiet=quiet,
    )
    _print_run_dir(resumed)


def presets(name: str | None = None, /, *, schema: bool = False) -> None:
    """List the shipped recipes, or print one as YAML to edit.

    Args:
        name: The preset to print.
        schema: Print the JSON Schema of recipes instead, for an editor.
    """
    from sonant.training.config.loader import SCHEMA_PATH, list_presets, preset_path
    from sonant.utils.text_files import read_text

    if schema and name is not None:
        raise SonantError(f"All recipes have the same schema. Leave out '{name}', or --schema.")
    if schema or name is not None:
        print(read_text(SCHEMA_PATH if name is None else preset_path(name)), end="")
        return
    known = list_presets()
    for preset, summary in known.items():
        print(f"{preset:<{max(map(len, known))}}  {summary}")


def demo(
    data: str | None = None,
    /,
    *,
    out: Path | None = None,
    minutes: float = 2.0,
    encoding: Encoding = None,
) -> None:
    """Train, score and transcribe, on synthetic speech or on a corpus of yours.

    Args:
        data: A corpus. Without one, a few hundred commands are synthesised.
        out: A new folder for the corpus and the run. By default, runs/demo.
        minutes: How long to train.
    """
    from sonant.cli.demo import run_demo
    from sonant.training.run_dir import unused_run_dir
    from sonant.utils.console import escape_control_chars

    result = run_demo(data, out or unused_run_dir("demo"), minutes, encoding)
    print(f"\nOn {result.scored_on}: {format_error_rates(result.evaluation)}")
    if result.is_synthetic:
        print("The speech is synthetic, from two voices. Real speech is harder.")
    print(escape_control_chars(f"\n{result.utterance.audio}\n  said:  {result.utterance.text}"))
    print(f"  heard: {result.transcript.text}\n\nReport: {result.run.report_path}")
