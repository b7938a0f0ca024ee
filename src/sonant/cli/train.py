"""The `train`, `resume` and `presets` commands."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from sonant.cli import options
from sonant.utils.errors import SonantError

Workers = Annotated[
    int | None, Parameter(help="The number of data-parallel processes, usually one per GPU.")
]
Device = Annotated[
    str | None, Parameter(help="Train on cpu, cuda or cuda:N. Default: a GPU if there is one.")
]
Deterministic = Annotated[bool, Parameter(help="Make a run on a GPU reproducible, but slower.")]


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
    overrides: options.Overrides = (),
    init: str | None = None,
    units_of: options.UnitsOf = None,
    lm_text: tuple[str, ...] = (),
    lexicon: Path | None = None,
    seed: int | None = None,
    threads: options.Threads = None,
    workers: Workers = None,
    device: Device = None,
    deterministic: Deterministic = False,
    plugins: options.Plugins = (),
    quiet: options.Quiet = False,
    reading: options.ReadingOptions = options.DEFAULT_READING,
    text: options.TextOptions = options.DEFAULT_TEXT,
) -> None:
    """Train a recogniser, and print the path of its run folder.

    For open speech, it builds on a pretrained encoder, which it downloads once (2.3 GB). With
    --preset ctc, it trains a small model from scratch.

    Args:
        data: A corpus in any supported format. DATA:split picks a split. Several corpora are mixed.
        out: A new folder for the run. By default, one is made under runs/.
        minutes: The time budget of the whole command, in minutes.
        updates: Train for this many updates. On one CPU and thread count, the same seed then gives
            the same weights.
        epochs: Train for this many epochs (passes over the data).
        valid: A validation set, as DATA or TAG=DATA. A test split is only reported on, and never
            steers training.
        split_by: Hold out validation data by this label, such as speaker, so that no value of it is
            in both sets.
        group_by: Balance each batch across the values of this label, and report a score for each
            value.
        weights: The sampling weight of a corpus, given once for each. Without weights, the corpora
            are pooled.
        extra_data: A further data set for the recipe's tasks to refer to, as NAME=DATA.
        preset: The name of a built-in recipe. `sonant presets` lists them.
        config: A recipe file, in YAML.
        flagsfile: A wav2letter flagsfile to use in place of a recipe. It can name the data too.
        init: Fine-tune from this model's weights, or with hf:NAME, from a pretrained Hugging Face
            encoder.
        lm_text: Text to build the language model from, in addition to the training transcripts.
        lexicon: A pronunciation lexicon. The model then predicts phones, and decodes them to words.
        seed: The random seed for the initial weights, the order of the data and its augmentation.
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
    """Print the run folder, from only the first process if several were launched."""
    from sonant.training.api import rank_from_env

    if not rank_from_env():
        print(os.fspath(run))


def _parse_named_data(
    values: Sequence[str], option: str, default: str | None = None
) -> dict[str, str]:
    """Parse the `NAME=DATA` values of an option.

    If there is a `default`, a value may leave out its name. It is then called `default`, with a
    number added if that name is taken.
    """
    named: dict[str, str] = {}
    for value in values:
        match = re.fullmatch(r"([\w-]+)=(.*)", value, re.DOTALL)
        if match and not os.path.lexists(value):
            name, source = match.groups()
        elif default:
            name = f"{default}{len(named) + 1}" if default in named else default
            source = value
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
    overrides: options.Overrides = (),
    threads: options.Threads = None,
    workers: Workers = None,
    device: Device = None,
    deterministic: Deterministic = False,
    plugins: options.Plugins = (),
    allow_commands: options.AllowCommands = False,
    encoding: options.Encoding = None,
    quiet: options.Quiet = False,
) -> None:
    """Resume a training run exactly where it stopped.

    Args:
        run: The run folder.
        minutes: A new time budget for the whole run, including the minutes already spent.
        updates: A new total number of updates for the whole run.
        epochs: A new total number of epochs for the whole run.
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
    """List the built-in recipes, or print one as YAML for you to edit.

    Args:
        name: The preset to print.
        schema: Print the JSON Schema of recipes instead, for completion in an editor.
    """
    from sonant.training.config.loader import SCHEMA_PATH, list_presets, preset_path
    from sonant.utils.text_files import read_text

    if schema and name is not None:
        raise SonantError(f"All recipes have the same schema. Leave out '{name}', or --schema.")
    if schema or name is not None:
        print(read_text(SCHEMA_PATH if name is None else preset_path(name)), end="")
        return
    summaries = list_presets()
    for preset, summary in summaries.items():
        print(f"{preset:<{max(map(len, summaries))}}  {summary}")
