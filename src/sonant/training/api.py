"""`sonant.train` and `sonant.resume`, which turn their options into a recipe and start the workers.

Unless an option needs it, PyTorch is imported only once the run folder holds the request. So a run
that is killed in its first seconds can be resumed, and a budget of minutes covers the import too.
"""

import copy
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sonant.corpus.compat_v1 import read_guessed_encoding
from sonant.corpus.options import Reading, set_default_encoding
from sonant.training import run_dir
from sonant.training.config import loader
from sonant.training.config.loader import Overrides, RecipeBuilder
from sonant.training.precompile import compiling_ahead
from sonant.training.run_dir import Job, Run
from sonant.utils import files
from sonant.utils.console import console_logging, log
from sonant.utils.errors import SonantError
from sonant.utils.files import StrPath, StrPaths, absolute_data_path, as_path_list
from sonant.utils.plugins import load_plugins

if TYPE_CHECKING:
    from sonant.training.warm_start import WarmStart

MAX_WORKERS = 256
# The recipe keys that mean the same for any encoder. To set another is to choose the model.
_KEYS_FOR_ANY_MODEL = """
    data.* validation.* budget.* lm.* watch.* checkpoints.* model.text.* model.decode.pause_seconds
    model.decode.piece_seconds units_of seed threads device deterministic worker_timeout_seconds
    *cache_megabytes max_skipped batch.prefetch batch.loaders choose_encoder
""".split()
_SET_MEANS_SCRATCH = (
    "--set describes the model or its training, so this run is from scratch. For a pretrained "
    "encoder with the same settings, add --preset low-resource."
)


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
    started, world_size = time.monotonic(), resolve_world_size(workers)
    plugins, corpora = as_path_list(plugins), as_path_list(data)
    if rank_from_env():
        return _run_workers(None, world_size, plugins, quiet)

    # Start from a preset, a recipe file or a flagsfile, and from any --init model's architecture.
    if preset and config:
        raise SonantError(f"Give --preset or --config, not both. Put 'extends: {preset}' in it.")
    builder, limits = RecipeBuilder(), {}
    if flagsfile is None:
        builder.add_file(Path(config or loader.preset_path(preset or loader.DEFAULT_PRESET)))
    elif preset or config:
        raise SonantError("--flagsfile is the recipe. Leave out --preset and --config; use --set.")
    else:
        from sonant.compat.wav2letter.recipe import convert_flagsfile

        with console_logging(quiet):
            flags = convert_flagsfile(Path(flagsfile), not corpora, not valid, out is None)
        for setting in flags.settings:
            builder.set(*setting)
        corpora, valid = corpora or list(flags.train), valid or flags.valid
        limits, out = flags.limits, flags.out or out
    if init is not None:
        builder.set(("init", "model"), os.fspath(init), "--init")
    has_own_model = bool(preset or config or flagsfile or not init)
    with console_logging(quiet):
        warm_start = _load_init_model(builder, overrides, threads, has_own_model, plugins)

    # Apply the other options, with --set last.
    _add_data(builder, corpora, weights, extra_data or {}, valid, reading)
    if limits:
        for name in builder.document.get("data", ()):
            builder.set(("data", name), limits, str(flagsfile))
    for key, value in (text or {}).items():
        builder.set(("model", "text", key), value, f"--{key.replace('_', '-')}")
    if lexicon is not None:
        _use_phone_tokenizer(builder, lexicon, plugins)
    for path, value, option in (
        (("lm", "text"), [os.fspath(file) for file in as_path_list(lm_text)] or None, "--lm-text"),
        (("units_of",), units_of and os.fspath(units_of), "--units-of"),
        (("validation", "split_by"), split_by, "--split-by"),
        (("group_by",), group_by, "--group-by"),
        (("seed",), seed, "--seed"),
    ):
        if value is not None:
            builder.set(path, value, option)
    hardware = {"threads": threads, "device": device, "deterministic": deterministic or None}
    _apply_options(builder, overrides, hardware, minutes=minutes, updates=updates, epochs=epochs)
    has_no_recipe = not (preset or config or flagsfile or init or _init_source(builder))
    if has_no_recipe and _describes_model(builder):
        with console_logging(quiet):
            log.info(_SET_MEANS_SCRATCH)
    elif has_no_recipe:
        builder.document.setdefault("choose_encoder", True)
    set_default_encoding(builder.document, reading.encoding if reading else None)
    sources = builder.document.get("data")
    if not isinstance(sources, dict) or not sources:
        raise SonantError("There is no data to train on. Name a corpus: sonant train DATA")

    # Claim the run folder, and train.
    is_torchrun = rank_from_env() is not None
    if out is None and is_torchrun:
        raise SonantError("Under torchrun, a restart must find the run. Give it --out.")
    name = files.parse_data_path(corpora[0])[0].stem if corpora else "run"
    run = Run(run_dir.unused_run_dir(name) if out is None else Path(out).expanduser())
    allow_commands = bool(reading and reading.allow_commands)
    if is_torchrun and run_dir.matches_request(run, builder.document):  # torchrun has restarted it.
        del warm_start  # This frees the init model, which `resume` loads again if it must.
        return resume(run, plugins=plugins, allow_commands=allow_commands, quiet=quiet)
    job = Job(run, builder, started, allow_commands, resuming=False)
    plugin_names = [str(plugin) for plugin in plugins]
    with (
        console_logging(quiet),
        run_dir.create_run(run, builder.document, plugin_names, world_size),
        compiling_ahead(),
    ):
        return _run_workers(job, world_size, plugins, quiet, warm_start)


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
    started, world_size = time.monotonic(), resolve_world_size(workers)
    run, plugins = Run(Path(run).expanduser()), as_path_list(plugins)
    if rank_from_env():
        return _run_workers(None, world_size, plugins, quiet)
    info = run_dir.read_run_info(run)
    if info["plugins"] and not plugins:
        options = " ".join(f"--plugin {plugin}" for plugin in info["plugins"])
        raise SonantError(f"This run used code that is loaded only if you ask. Add: {options}")
    with console_logging(quiet), files.dir_lock(run):
        builder = RecipeBuilder(info["request"])
        if run.recipe_path.exists():  # It is missing if the run stopped before it was planned.
            builder = RecipeBuilder()
            builder.add_file(run.recipe_path)
            if world_size != info["launches"][-1].get("workers", 1):  # Divide the cores again.
                builder.document["threads"] = info["request"].get("threads")
        hardware = {"threads": threads, "device": device, "deterministic": deterministic or None}
        budget = {"minutes": minutes, "updates": updates, "epochs": epochs}
        _apply_options(builder, overrides, hardware, **budget)
        set_default_encoding(builder.document, encoding or read_guessed_encoding(run.path))
        job = Job(run, builder, started, allow_commands, resuming=True)
        return _run_workers(job, world_size, plugins, quiet)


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


def _run_workers(
    job: Job | None,
    world_size: int,
    plugins: Sequence[StrPath],
    quiet: bool,
    warm_start: "WarmStart | None" = None,
) -> Run:
    """Train in this process, or launch `world_size` processes that each call this again.

    Under torchrun only rank 0 has the job, so the other workers need not see the run folder.
    """
    from sonant.training.distributed import init_distributed, launch_workers

    if job and world_size > 1 and rank_from_env() is None:
        if warm_start:  # Each new process loads its own copy.
            warm_start.release()
        launch_workers(world_size, partial(_run_workers, job, world_size, plugins, quiet))
        return job.run
    with console_logging(quiet), init_distributed(world_size) as dist:
        load_plugins(plugins)
        from sonant.training.worker import run_worker

        job = dist.broadcast_object(job, "the recipe")
        assert job
        run_worker(job, dist, warm_start)
    return job.run


def _describes_model(builder: RecipeBuilder) -> bool:
    """Return whether `--set` has changed a key that depends on the kind of model."""
    paths = [path for path, origin in builder.origins.items() if origin == "--set"]
    keys = [".".join(map(str, path)) for path in paths]
    return not all(
        any(fnmatchcase(key, pattern) or f"{key}.*" == pattern for pattern in _KEYS_FOR_ANY_MODEL)
        for key in keys
    )


def _load_init_model(
    builder: RecipeBuilder,
    overrides: Overrides,
    threads: int | None,
    has_own_model: bool,
    plugins: Sequence[StrPath],
) -> "WarmStart | None":
    """If the recipe or an override names an init model, load it and give the recipe its shape."""
    preview = copy.deepcopy(builder)
    preview.set(("threads",), threads or preview.document.get("threads"), "--threads")
    preview.apply_overrides(overrides)
    source = _init_source(preview)
    if not source:
        return None
    from sonant.training.warm_start import WarmStart

    load_plugins(plugins)
    warm_start = WarmStart(source, _encoder_layers(preview))
    threads = preview.document.get("threads")
    warm_start.inherit_architecture(builder.document, has_own_model, threads)
    return warm_start


def _init_source(builder: RecipeBuilder) -> str | None:
    """Return `init.model` from a recipe that has not yet been validated."""
    init = builder.document.get("init")
    source = init.get("model") if isinstance(init, dict) else None
    return source if isinstance(source, str) else None


def _encoder_layers(builder: RecipeBuilder) -> int | None:
    """Return the layers that a recipe, not yet validated, wants of a pretrained encoder.

    A recipe whose encoder has a kind or a width of its own is not counting pretrained layers.
    """
    model = builder.document.get("model")
    encoder = model.get("encoder") if isinstance(model, dict) else None
    if not isinstance(encoder, dict) or "width" in encoder or encoder.get("kind", "lean") != "lean":
        return None
    layers = encoder.get("layers")
    return layers if type(layers) is int and layers > 0 else None


def _add_data(
    builder: RecipeBuilder,
    corpora: Sequence[StrPath],
    weights: Sequence[float],
    extra_data: Mapping[str, StrPath],
    valid: StrPaths | Mapping[str, StrPath] | None,
    reading: Reading | None,
) -> None:
    """Add the corpora to the recipe. The first is called `train`, and others are mixed into it."""
    if weights and len(weights) != len(corpora):
        raise SonantError(f"Give one --weight for each of the {len(corpora)} corpora, or none.")
    for index, (name, corpus) in enumerate(_number_names("train", corpora).items()):
        if name in extra_data:
            raise SonantError(f"DATA is the data called '{name}'. Give --data another name.")
        builder.set(("data", name), os.fspath(corpus), "--data")
        if index > 0:
            builder.set(("data", name, "mix_into"), "train", "--data")
        if weights:
            builder.set(("data", name, "weight"), weights[index], "--weight")
    for name, corpus in extra_data.items():
        builder.set(("data", name), os.fspath(corpus), "--data")
    sets = valid if isinstance(valid, Mapping) else _number_names("valid", as_path_list(valid))
    for tag, corpus in sets.items():
        builder.set(("validation", "sets", tag), os.fspath(corpus), "--valid")

    defaults, options = asdict(Reading()), asdict(reading or Reading())
    options = {key: value for key, value in options.items() if value != defaults[key]}
    options.pop("allow_commands", None)  # A recipe never holds this, since it may be shared.
    for sources in loader.data_sections(builder.document):
        if sources is not builder.document.get("data"):
            options.pop("where", None)  # It filters the training data. A named set is taken whole.
        for source in sources.values():
            if isinstance(source, dict):
                source |= options


def _number_names(name: str, paths: Sequence[StrPath]) -> dict[str, StrPath]:
    """Name the paths NAME, NAME2, NAME3 and so on."""
    return {f"{name}{n}" if n > 1 else name: path for n, path in enumerate(paths, start=1)}


def _use_phone_tokenizer(
    builder: RecipeBuilder, lexicon: StrPath, plugins: Sequence[StrPath]
) -> None:
    """Give every head that learns the main transcript the lexicon's phones as its tokens."""
    from sonant.model.model import ModelSettings

    load_plugins(plugins)
    with builder.locating_errors():
        model = ModelSettings.parse(builder.document.get("model"), ("model",))
    names = [name for name in model.text_heads if model.heads[name].dump()["transcript"] == "text"]
    if not names:
        raise SonantError("--lexicon is for a head that learns the transcripts. Add one.")
    units = {"kind": "phone", "lexicon": str(Path(lexicon).expanduser().absolute())}
    for name in names:
        builder.set(("model", "heads", name, "units"), units, "--lexicon")


def _apply_options(
    builder: RecipeBuilder,
    overrides: Overrides,
    hardware: Mapping[str, object],
    **budget: float | None,
) -> None:
    """Apply the options that `train` and `resume` share: the budget, the hardware and `--set`."""
    lengths = {unit: amount for unit, amount in budget.items() if amount is not None}
    if len(lengths) > 1:
        raise SonantError(f"--{' and --'.join(lengths)} each give the run's length. Keep one.")
    for unit, amount in lengths.items():
        builder.set(("budget", unit), amount, f"--{unit}")
    for key, value in hardware.items():
        if value is not None:
            builder.set((key,), value, f"--{key}")
    builder.apply_overrides(overrides)
    _make_paths_absolute(builder)


def _make_paths_absolute(builder: RecipeBuilder) -> None:
    """Make the recipe mean the same if the run is resumed from another working folder."""
    for sources in loader.data_sections(builder.document):
        for source in sources.values():
            if isinstance(source, dict) and isinstance(source.get("path"), str):
                source["path"] = absolute_data_path(source["path"])
                timings = source.get("timings")
                if isinstance(timings, dict):
                    timings |= {name: absolute_data_path(str(timings[name])) for name in timings}
    lm = builder.document.get("lm")
    if isinstance(lm, dict):
        if isinstance(lm.get("text"), list):
            lm["text"] = [absolute_data_path(str(source)) for source in lm["text"]]
        for key in ("file", "lexicon"):
            if isinstance(lm.get(key), str):
                lm[key] = absolute_data_path(lm[key])
    init = _init_source(builder)
    if init and not init.startswith("hf:"):
        builder.document["init"]["model"] = str(Path(init).expanduser().absolute())
