"""`sonant.train` and `sonant.resume`.

PyTorch is imported only once the run folder holds the request. So a run that is killed in
its first seconds can be resumed, and a budget of minutes covers the import too.
"""

import copy
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sonant.corpus.compat_v1 import read_guessed_encoding
from sonant.corpus.options import Reading, set_default_encoding
from sonant.training.config.loader import (
    DEFAULT_PRESET,
    Overrides,
    RecipeBuilder,
    data_sections,
    preset_path,
)
from sonant.training.run_dir import Run, create_run, matches_request, read_run_info, unused_run_dir
from sonant.utils.console import console_logging
from sonant.utils.errors import SonantError
from sonant.utils.files import (
    StrPath,
    StrPaths,
    absolute_data_path,
    as_path_list,
    dir_lock,
    parse_data_path,
)
from sonant.utils.plugins import load_plugins

MAX_WORKERS = 256


class _Job(NamedTuple):
    """What rank 0 tells every worker to train."""

    run: Run
    builder: RecipeBuilder
    started: float
    allow_commands: bool
    resuming: bool


def train(
    data: StrPaths | None = None,
    *,
    out: StrPath | None = None,
    valid: StrPaths | Mapping[str, StrPath] | None = None,
    extra_data: Mapping[str, StrPath] | None = None,
    weights: Sequence[float] = (),
    reading: Reading | None = None,
    text: Mapping[str, Any] | None = None,
    split_by: str | None = None,
    group_by: str | None = None,
    preset: str | None = None,
    config: StrPath | None = None,
    flagsfile: StrPath | None = None,
    overrides: Overrides = (),
    init: StrPath | None = None,
    units_of: StrPath | None = None,
    lm_text: StrPaths = (),
    lexicon: StrPath | None = None,
    minutes: float | None = None,
    updates: int | None = None,
    epochs: float | None = None,
    seed: int | None = None,
    threads: int | None = None,
    workers: int | None = None,
    device: str | None = None,
    deterministic: bool = False,
    plugins: StrPaths = (),
    quiet: bool = False,
) -> Run:
    """Train a recogniser on `data`, and return its run folder.

    The arguments are the options of `sonant train`, where `extra_data` is `--data`, `text` holds
    keys of the text policy, and `overrides` is `--set`. With `quiet`, only warnings are shown.
    """
    started, size = time.monotonic(), resolve_world_size(workers)
    plugins = as_path_list(plugins)
    if rank_from_env():
        return _run_workers(None, size, plugins, quiet)
    hardware = {"threads": threads, "device": device, "deterministic": deterministic or None}
    if preset and config:
        raise SonantError(f"Give --preset or --config, not both. Put 'extends: {preset}' in it.")
    corpora = as_path_list(data)
    draft, limits = RecipeBuilder(), {}
    if flagsfile is None:
        draft.add_file(Path(config) if config else preset_path(preset or DEFAULT_PRESET))
    elif preset or config:
        raise SonantError("--flagsfile is the recipe. Leave out --preset and --config; use --set.")
    else:
        from sonant.compat.wav2letter.recipe import convert_flagsfile

        with console_logging(quiet):
            flags = convert_flagsfile(Path(flagsfile), not corpora, not valid, out is None)
        draft, limits, out = flags.builder, flags.limits, flags.out or out
        corpora, valid = corpora or [*flags.train], valid or flags.valid
    if init is not None:
        draft.set(("init", "model"), os.fspath(init), "--init")
    if source := _init_model_source(draft, overrides):
        from sonant.training.warm_start import inherit_model_settings

        load_plugins(plugins)
        with console_logging(quiet):
            inherit_model_settings(
                draft.document, source, is_chosen=bool(preset or config or flagsfile or not init)
            )
    _add_data(draft, corpora, weights, extra_data or {}, _tag_validation_sets(valid), reading)
    for name in draft.document.get("data", ()) if limits else ():
        draft.set(("data", name), limits, os.fspath(flagsfile or ""))
    for key, value in (text or {}).items():
        draft.set(("model", "text", key), value, f"--{key.replace('_', '-')}")
    if texts := as_path_list(lm_text):
        draft.set(("lm", "text"), [os.fspath(one) for one in texts], "--lm-text")
    if lexicon is not None:
        _use_phone_tokenizer(draft, lexicon, plugins)
    if units_of is not None:
        draft.set(("units_of",), os.fspath(units_of), "--units-of")
    if split_by is not None:
        draft.set(("validation", "split_by"), split_by, "--split-by")
    if group_by is not None:
        draft.set(("group_by",), group_by, "--group-by")
    if seed is not None:
        draft.set(("seed",), seed, "--seed")
    _apply_options(draft, overrides, hardware, minutes=minutes, updates=updates, epochs=epochs)
    set_default_encoding(draft.document, reading.encoding if reading else None)

    sources = draft.document.get("data")
    if not isinstance(sources, dict) or not sources:
        raise SonantError("There is no data to train on. Name a corpus: sonant train DATA")
    if out is None and rank_from_env() is not None:
        raise SonantError("Under torchrun, a restart must find the run. Give it --out.")
    name = parse_data_path(corpora[0])[0].stem if corpora else "run"
    run = Run(unused_run_dir(name) if out is None else Path(out).expanduser())
    allow_commands = bool(reading and reading.allow_commands)
    if rank_from_env() is not None and matches_request(run, draft.document):
        return resume(run, plugins=plugins, allow_commands=allow_commands, quiet=quiet)
    with (
        console_logging(quiet),
        create_run(run, draft.document, [str(one) for one in plugins], size),
    ):
        _run_workers(_Job(run, draft, started, allow_commands, False), size, plugins, quiet)
    return run


def resume(
    run: StrPath,
    *,
    overrides: Overrides = (),
    minutes: float | None = None,
    updates: int | None = None,
    epochs: float | None = None,
    threads: int | None = None,
    workers: int | None = None,
    device: str | None = None,
    deterministic: bool = False,
    plugins: StrPaths = (),
    allow_commands: bool = False,
    encoding: str | None = None,
    quiet: bool = False,
) -> Run:
    """Continue a run exactly where it stopped. A budget given here is the run's new total."""
    started, folder, size = (
        time.monotonic(),
        Run(Path(run).expanduser()),
        resolve_world_size(workers),
    )
    plugins = as_path_list(plugins)
    if rank_from_env():
        return _run_workers(None, size, plugins, quiet)
    hardware = {"threads": threads, "device": device, "deterministic": deterministic or None}
    record = read_run_info(folder)
    if record["plugins"] and not plugins:
        options = " ".join(f"--plugin {plugin}" for plugin in record["plugins"])
        raise SonantError(f"This run used code that is loaded only if you ask. Add: {options}")
    with console_logging(quiet), dir_lock(folder):
        draft = RecipeBuilder(record["request"])
        if folder.recipe_path.exists():
            draft = RecipeBuilder()
            draft.add_file(folder.recipe_path)
            if size != record["launches"][-1].get("workers", 1):  # The cores are shared anew.
                draft.document["threads"] = record["request"].get("threads")
        _apply_options(draft, overrides, hardware, minutes=minutes, updates=updates, epochs=epochs)
        set_default_encoding(draft.document, encoding or read_guessed_encoding(folder.path))
        _run_workers(_Job(folder, draft, started, allow_commands, True), size, plugins, quiet)
    return folder


def rank_from_env() -> int | None:
    """Return this process's rank, or `None` unless a launcher such as torchrun started it."""
    return int(os.environ["RANK"]) if os.environ.keys() >= {"RANK", "MASTER_ADDR"} else None


def resolve_world_size(workers: int | None) -> int:
    """Return the number of workers, from the launcher if there is one, or else from `--workers`."""
    if rank_from_env() is not None:
        if workers is not None:
            raise SonantError("torchrun has started the workers. Leave out --workers.")
        return int(os.environ["WORLD_SIZE"])
    if workers is not None and not 1 <= workers <= MAX_WORKERS:
        raise SonantError(f"--workers {workers}: give a number from 1 to {MAX_WORKERS}.")
    return workers or 1


def _run_workers(job: _Job | None, world_size: int, plugins: Sequence[StrPath], quiet: bool) -> Run:
    """Train in this process, or launch `world_size` processes that each call this again.

    Under torchrun only rank 0 has the job, so the other workers need not see the run folder.
    """
    from sonant.training.distributed import init_distributed, launch_workers

    if job and world_size > 1 and rank_from_env() is None:
        launch_workers(world_size, partial(_run_workers, job, world_size, plugins, quiet))
        return job.run
    with console_logging(quiet), init_distributed(world_size) as dist:
        load_plugins(plugins)
        from sonant.training.worker import run_worker

        job = dist.broadcast_object(job, "the recipe")
        assert job
        run_worker(job.run, job.builder, job.started, job.allow_commands, dist, job.resuming)
    return job.run


def _tag_validation_sets(valid: StrPaths | Mapping[str, StrPath] | None) -> Mapping[str, StrPath]:
    if isinstance(valid, Mapping):
        return valid
    return {f"valid{n}" if n > 1 else "valid": one for n, one in enumerate(as_path_list(valid), 1)}


def _add_data(
    draft: RecipeBuilder,
    corpora: Sequence[StrPath],
    weights: Sequence[float],
    extra: Mapping[str, StrPath],
    valid: Mapping[str, StrPath],
    reading: Reading | None,
) -> None:
    """The first corpus is the data called `train`, and the others are mixed into it."""
    if weights and len(weights) != len(corpora):
        raise SonantError(f"Give one --weight for each of the {len(corpora)} corpora, or none.")
    for number, corpus in enumerate(corpora, start=1):
        name = f"train{number}" if number > 1 else "train"
        if name in extra:
            raise SonantError(f"DATA is the data called '{name}'. Give --data another name.")
        draft.set(("data", name), os.fspath(corpus), "--data")
        if number > 1:
            draft.set(("data", name, "mix_into"), "train", "--data")
        if weights:
            draft.set(("data", name, "weight"), weights[number - 1], "--weight")
    for name, corpus in extra.items():
        draft.set(("data", name), os.fspath(corpus), "--data")
    for tag, corpus in valid.items():
        draft.set(("validation", "sets", tag), os.fspath(corpus), "--valid")

    usual = asdict(Reading())
    given = {key: one for key, one in asdict(reading or Reading()).items() if one != usual[key]}
    given.pop("allow_commands", None)
    for sources in data_sections(draft.document):
        # Labels choose among the training data. Data that is named for validation is taken whole.
        is_training = sources is draft.document.get("data")
        for source in filter(lambda one: isinstance(one, dict), sources.values()):
            source |= {key: one for key, one in given.items() if is_training or key != "where"}


def _apply_options(
    draft: RecipeBuilder,
    overrides: Overrides,
    hardware: Mapping[str, object],
    **budget: float | None,
) -> None:
    given = {unit: amount for unit, amount in budget.items() if amount is not None}
    if len(given) > 1:
        raise SonantError(f"--{' and --'.join(given)} each give the run's length. Keep one.")
    for unit, amount in given.items():
        draft.set(("budget", unit), amount, f"--{unit}")
    for key, value in hardware.items():
        if value is not None:
            draft.set((key,), value, f"--{key}")
    draft.apply_overrides(overrides)
    # The recipe must mean the same when the run is resumed from another folder.
    for sources in data_sections(draft.document):
        for source in sources.values():
            if isinstance(source, dict) and isinstance(source.get("path"), str):
                source["path"] = absolute_data_path(source["path"])
                if isinstance(timings := source.get("timings"), dict):
                    timings |= {key: absolute_data_path(str(one)) for key, one in timings.items()}
    if isinstance(lm := draft.document.get("lm"), dict) and isinstance(lm.get("text"), list):
        lm["text"] = [absolute_data_path(str(source)) for source in lm["text"]]
    for key in ("file", "lexicon"):
        if isinstance(lm, dict) and isinstance(lm.get(key), str):
            lm[key] = absolute_data_path(lm[key])
    if (init := _init_model_source(draft, ())) and not init.startswith("hf:"):
        draft.document["init"]["model"] = str(Path(init).expanduser().absolute())


def _init_model_source(draft: RecipeBuilder, overrides: Overrides) -> str | None:
    (final := copy.deepcopy(draft)).apply_overrides(overrides)
    init = final.document.get("init")
    return (
        source if isinstance(init, dict) and isinstance(source := init.get("model"), str) else None
    )


def _use_phone_tokenizer(
    draft: RecipeBuilder, lexicon: StrPath, plugins: Sequence[StrPath]
) -> None:
    """Every head that learns the main transcript gets the lexicon's phones as its units."""
    from sonant.model.model import ModelSettings

    load_plugins(plugins)
    with draft.locating_errors():
        model = ModelSettings.parse(draft.document.get("model"), ("model",))
    if not (
        names := [
            name for name in model.text_heads if model.heads[name].dump()["transcript"] == "text"
        ]
    ):
        raise SonantError("--lexicon is for a head that learns the transcripts. Add one.")
    units = {"kind": "phone", "lexicon": str(Path(lexicon).expanduser().absolute())}
    for name in names:
        draft.set(("model", "heads", name, "units"), units, "--lexicon")
