"""What each worker process does in one launch of a run: prepare, train, and write the results.

`run_worker` is the step between `sonant.train` and `Trainer.train`. After training, rank 0 selects
the final model, tunes its decoder and writes the report.
"""

import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from sonant.corpus.holdout import SPLIT_VERSION
from sonant.model.file_format import MODEL_FORMAT, TrainingRecord
from sonant.model.io import load_model, save_model
from sonant.model.model import Model
from sonant.training.autoconfig.route import choose_route, follow_route
from sonant.training.autoconfig.self_training import add_self_training
from sonant.training.checkpoint import Checkpoint, average_models, load_latest_checkpoint
from sonant.training.config.loader import to_yaml
from sonant.training.config.schema import Recipe
from sonant.training.data.datasets import DataModule, FeatureCache
from sonant.training.distributed import DistributedContext
from sonant.training.prepare import prepare_new_run, prepare_resumed_run
from sonant.training.punctuation import train_run_punctuator
from sonant.training.reporting import report
from sonant.training.run_dir import Heartbeat, Job, Run, launch_info, read_run_info, write_run_info
from sonant.training.trainer import Trainer
from sonant.training.validation import ValidationResult
from sonant.training.warm_start import WarmStart
from sonant.utils import devices
from sonant.utils.console import errors_only, format_clock, log, logging_to
from sonant.utils.errors import SonantError, TrainingError, TrainingInterrupted
from sonant.utils.files import atomic_open, atomic_write
from sonant.utils.parallel import core_count, torch_threads

_REPORT_INTERVAL_SECONDS = 600.0  # The least time between reports while training.
# The recipe keys that may differ when a run is resumed. Data may move or be given an encoding,
# because the fingerprint checks that its audio and text are still the same.
_CHANGEABLE_ON_RESUME = """
    budget.* threads device deterministic precision compile recompute worker_timeout_seconds
    *cache_megabytes max_skipped batch.prefetch batch.loaders checkpoints.* watch.* lm.*
    validation.start validation.every validation.patience validation.train_sample
    data.*.path validation.sets.*.path *.encoding
""".split()


def run_worker(job: Job, dist: DistributedContext, warm_start: WarmStart | None) -> None:
    """Train from the run's latest checkpoint, or from the start if it has none.

    `warm_start` is given if this process has already loaded the `--init` model.
    """
    run, builder, started, allow_commands, resuming = job
    with builder.locating_errors(), _run_logging(run, dist), _explain_oom(), ExitStack() as stack:
        recipe = Recipe.parse(builder.document).check()
        device = devices.choose_device(recipe.device, dist.local_rank)
        for tracker in recipe.watch.trackers:
            tracker.check_installed()
        stack.enter_context(torch_threads(recipe.threads))
        _warn_if_oversubscribed(dist)
        stack.enter_context(devices.device_context(device, recipe.deterministic))
        stack.enter_context(torch.enable_grad())
        dist.init_groups(device, recipe.worker_timeout_seconds)

        # Only rank 0 reads the run folder, which the others may not be able to see.
        checkpoint = _find_checkpoint(run) if dist.is_main else None
        checkpoint = dist.broadcast_object(checkpoint, "the checkpoint")
        changed_keys = _check_recipe_changes(checkpoint, recipe, run) if checkpoint else []
        if not checkpoint:
            recipe = recipe.with_changes({"validation": {"split_version": SPLIT_VERSION}})
        elif checkpoint.header["finished"] and not changed_keys:
            log.info("This run has finished. To extend it, give it a larger budget.")
            return
        warm_start = warm_start or WarmStart.for_recipe(recipe)
        inherited = warm_start.inherited_hashes(run) if dist.is_main else None
        inherited = dist.broadcast_object(inherited, "the --init model's training record")

        cache_bytes = (recipe.cache_megabytes << 20) // dist.local_world_size
        cache = FeatureCache(cache_bytes, run.path if run.path.is_dir() else None)
        stack.callback(cache.close)
        heartbeat_path = run.path / "heartbeat.json" if dist.is_main else None
        heartbeat = stack.enter_context(Heartbeat(heartbeat_path, recipe.watch.heartbeat_seconds))

        def read_data(recipe: Recipe) -> DataModule:
            return DataModule(recipe, cache, heartbeat, allow_commands, dist, inherited)

        data = read_data(recipe)
        if checkpoint:
            setup = prepare_resumed_run(run, recipe, data, checkpoint, device)
        else:
            if recipe.choose_encoder and not recipe.init:
                route, download_seconds = choose_route(recipe, data, device, started)
                recipe, warm_start = follow_route(route, recipe)
                if route.untranscribed:
                    recipe, data = add_self_training(recipe, data, route.untranscribed, read_data)
                started += download_seconds  # The budget is for the work on this machine.
                if dist.is_main:
                    note = {"summary": str(route), "advice": route.advice}
                    write_run_info(run, read_run_info(run) | {"route": note})
            setup = prepare_new_run(run, recipe, data, warm_start, device, started)
        warm_start.release()
        setup.model.record = data.training_record() if dist.is_main else None
        setup.model.punctuator = train_run_punctuator(setup) if dist.is_main else None
        dist.all_gather_object(None, "the start")
        devices.disable_malloc_trim()

        trainer = Trainer(run, setup, heartbeat, started)
        if checkpoint:
            trainer.load_checkpoint(checkpoint)
            if any(key.startswith("budget.") for key in changed_keys):
                _check_new_budget(trainer)
            log.info("Resuming from update %s.", f"{trainer.timeline.updates:,}")
        if dist.is_main:
            _record_launch(trainer, resuming)
            stack.enter_context(trainer.monitor.open())
            stack.enter_context(_completing_model_if_stopped(trainer))
        reported_at = time.monotonic()
        for result in stack.enter_context(closing(trainer.train())):  # It yields each validation.
            if dist.is_main and recipe.watch.trackers:
                report.log_heat_maps(trainer)
            if dist.is_main and time.monotonic() - reported_at >= _REPORT_INTERVAL_SECONDS:
                name = "the latest model, still training"
                report.write_report(trainer, trainer.model, result, name)
                reported_at = time.monotonic()
        dist.shutdown()
        if dist.is_main:
            _finalize_run(trainer)


@contextmanager
def _completing_model_if_stopped(trainer: Trainer) -> Iterator[None]:
    """Leave `model.sonant` self-contained if a signal or an error stops the run."""
    try:
        yield
    except (Exception, TrainingInterrupted):
        with suppress(SonantError):  # The disk may be full. The model still works in its folder.
            trainer.checkpoints.complete_run_model()
        raise


def _warn_if_oversubscribed(dist: DistributedContext) -> None:
    threads, cores = torch.get_num_threads() * dist.local_world_size, core_count()
    if threads > max(cores, dist.local_world_size):
        cure = f"Pass --threads {max(cores // dist.local_world_size, 1)}"
        log.warning("%d threads share %d cores, which is far slower. %s.", threads, cores, cure)


def _find_checkpoint(run: Run) -> Checkpoint | None:
    checkpoint = load_latest_checkpoint(run)
    if not checkpoint and run.model_path.exists():
        raise SonantError(
            f"{run.path} has a model but no checkpoint to resume from. To train it further: "
            f"sonant train DATA --init {run.path}"
        )
    return checkpoint


def _check_recipe_changes(checkpoint: Checkpoint, recipe: Recipe, run: Run) -> list[str]:
    """Refuse any unsafe change since the checkpoint, and return the keys of those that matter."""
    changes = list(_diff(Recipe.parse(checkpoint.header["recipe"]).dump(), recipe.dump(), ()))
    for key, old, new in changes:
        if not any(fnmatchcase(key, pattern) for pattern in _CHANGEABLE_ON_RESUME):
            raise SonantError(
                f"{key} cannot change in the middle of a run (from {old!r} to {new!r}). Change it "
                f"back, or start a new run from this one: sonant train DATA --init {run.path}\n"
                f"These may change: {', '.join(_CHANGEABLE_ON_RESUME)}"
            )
    if any(recipe.stage_shares) and not any(recipe.budget.dump().values()):
        raise SonantError("The run would have no end. Give --minutes, --updates or --epochs.")
    return [key for key, _, _ in changes if not key.endswith(".encoding")]


def _diff(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted key, the old value and the new value of each setting that differs."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _diff(old.get(key), new.get(key), (*path, key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index in range(len(old)):
            yield from _diff(old[index], new[index], (*path, str(index)))
    elif old != new:
        yield ".".join(path), old, new


def _check_new_budget(trainer: Trainer) -> None:
    """Refuse a changed budget under which the resumed run would make no further update."""
    timeline, recipe = trainer.timeline, trainer.recipe
    if timeline.stage + 1 < len(recipe.stages):
        return
    if trainer.should_stop_early():
        raise SonantError("This run stopped early. Also pass --set validation.patience=null.")
    if timeline.is_stage_over():
        cure, path = "Give a larger one.", trainer.run.path
        if recipe.stages[-1].has_fixed_length:
            cure = f"Its last stage has a fixed length, so use: sonant train DATA --init {path}"
        raise SonantError(
            f"A budget of {recipe.budget} leaves nothing to do after the {timeline.updates:,} "
            f"updates that this run has had. {cure}"
        )


def _record_launch(trainer: Trainer, resuming: bool) -> None:
    """Write recipe.yaml and run.json, and log the plan."""
    run = trainer.run
    with suppress(SonantError):
        # What `sonant tune` stored is not in the recipe, and the next best model would replace it.
        if MODEL_FORMAT.read_header(run.model_path).get("retuned"):
            backup = run.path / f"tuned-{trainer.timeline.updates}.sonant"
            with atomic_open(backup) as copy, run.model_path.open("rb") as original:
                shutil.copyfileobj(original, copy)
            log.warning("The tuned model is kept as %s. Tune the new one afterwards.", backup)
    atomic_write(run.recipe_path, to_yaml(trainer.recipe.dump()))
    info = read_run_info(run)
    if resuming:
        info["launches"].append(launch_info(trainer.dist.world_size))
    write_run_info(run, info | {"fingerprint": trainer.setup.fingerprint})
    log.info("%s", "\n".join(f"{key:<10} {text}" for key, text in report.describe_plan(trainer)))


def _finalize_run(trainer: Trainer) -> None:
    """Select the final model, tune its decoder, and save it with its scores and its report."""
    run, metric = trainer.run, trainer.history.selection_metric
    model, result, name = _select_final_model(trainer)
    model.punctuator = trainer.model.punctuator  # The best model may be from an earlier launch.
    diagnosis = report.diagnose_blank_output(trainer, result)
    if trainer.setup.decoding and trainer.setup.data.lazy_durations:
        trainer.setup = trainer.setup.with_decoding(is_final=True)
    decoding = trainer.setup.decoding
    if decoding and (decoder := decoding.tune_and_store(model, trainer.timeline.elapsed)):
        result = trainer.setup.validate(model, decoder)
        trainer.monitor.log_validation(result.metrics, metric, event="decoded")
        name += ", with its LM" if model.lm or model.neural_lms else ""
    summary = report.summarize_run(trainer, model, result, diagnosis)
    model.record = replace(trainer.model.record or TrainingRecord(), scores=summary.scores)
    save_model(model, run.model_path)
    trainer.checkpoints.complete_run_model()
    report.write_report(trainer, model, result, name, summary)
    trainer.save_checkpoint(finished=True)
    elapsed, verdict = format_clock(trainer.timeline.elapsed), "\n".join(summary.lines)
    message = "Finished in %s, and kept %s.\nModel:  %s\nReport: %s\n\n%s"
    log.info(message, elapsed, name, run.model_path, run.report_path, verdict)
    if diagnosis:
        log.warning("%s", diagnosis)


def _select_final_model(trainer: Trainer) -> tuple[Model, ValidationResult, str]:
    """Return the best model, or an average that validates no worse, with its scores and name."""
    checkpoints, metric = trainer.checkpoints, trainer.history.selection_metric
    best_paths = checkpoints.best_paths()
    best_path = best_paths[0] if best_paths else trainer.run.model_path
    best = load_model(best_path, frozen=checkpoints.frozen)
    best_result = trainer.setup.validate(best.move_to(trainer.model.device))
    kind = trainer.recipe.checkpoints.average
    paths = best_paths if kind == "top" else checkpoints.periodic_paths()
    if kind and len(paths) < 2:
        log.warning("The run kept fewer than two %s models, so there is no average.", kind)
    elif kind:
        average = average_models(best, paths, trainer.frozen_names)
        checkpoints.save_model(average, checkpoints.folder / "average.sonant")
        result = trainer.setup.validate(average)
        trainer.monitor.log_validation(result.metrics, metric, event="average")
        is_worse = metric.score(result.metrics) > metric.score(best_result.metrics)
        if not is_worse:
            return average, result, f"the average of {len(paths)} models"
    return best, best_result, f"the model of update {trainer.history.ranked()[0].update:,}"


@contextmanager
def _explain_oom() -> Iterator[None]:
    """Explain running out of memory anywhere but in a training step, which splits its batch."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not devices.is_out_of_memory(error):
            raise
        raise TrainingError(
            "Out of memory, in work that cannot be split. Free some and resume, or start again "
            "with a smaller model."
        ) from None


@contextmanager
def _run_logging(run: Run, dist: DistributedContext) -> Iterator[None]:
    """Copy rank 0's log to log.txt. The other workers log only errors, as they would repeat it."""
    if not dist.is_main:
        with errors_only():
            yield
        return
    handler = logging.FileHandler(run.path / "log.txt", encoding="utf-8", errors="replace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    with closing(handler), logging_to(handler):
        try:
            yield
        except (SonantError, KeyboardInterrupt) as error:  # The caller shows it on the console.
            message = str(error) or "Interrupted."
            handler.handle(logging.makeLogRecord({"msg": message, "levelname": "ERROR"}))
            raise
