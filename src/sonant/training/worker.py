"""What may change when a run is resumed.

One launch of a run, from its recipe to its report.
"""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from sonant.corpus.hashing import AudioHashes
from sonant.corpus.holdout import SPLIT_VERSION
from sonant.model.file_format import MODEL_FORMAT, TrainingRecord, find_model_file
from sonant.model.io import load_model, save_model
from sonant.model.model import Model
from sonant.recognition.leakage import get_training_record
from sonant.training.checkpoint import Checkpoint, average_models, load_latest_checkpoint
from sonant.training.config.loader import RecipeBuilder, to_yaml
from sonant.training.config.schema import Recipe
from sonant.training.data.datasets import DataModule, FeatureCache
from sonant.training.distributed import DistributedContext
from sonant.training.prepare import prepare_new_run, prepare_resumed_run
from sonant.training.reporting.report import (
    describe_plan,
    diagnose_blank_output,
    log_heat_maps,
    summarize_run,
    write_report,
)
from sonant.training.run_dir import Heartbeat, Run, launch_info, read_run_info, update_run_info
from sonant.training.trainer import Trainer
from sonant.training.validation import ValidationResult
from sonant.utils.console import errors_only, format_clock, log, logging_to
from sonant.utils.devices import (
    choose_device,
    device_context,
    disable_malloc_trim,
    is_out_of_memory,
)
from sonant.utils.errors import SonantError, TrainingError
from sonant.utils.files import atomic_write
from sonant.utils.parallel import core_count, torch_threads

_CHANGEABLE_ON_RESUME = (
    "budget.*",
    "threads",
    "device",
    "deterministic",
    "precision",
    "compile",
    "recompute",
    "worker_timeout_seconds",
    "cache_megabytes",
    "max_skipped",
    "batch.prefetch",
    "batch.loaders",
    "checkpoints.*",
    "watch.*",
    "lm.*",
    "validation.start",
    "validation.every",
    "validation.patience",
    "validation.train_sample",
    "data.*.path",  # The fingerprint checks that moved data is the same data.
    "validation.sets.*.path",
    "*.encoding",  # It checks the text too.
)


def _check_recipe_changes(before: Recipe, after: Recipe, run: object) -> list[str]:
    """The keys that differ and may change the result, all of them safe."""
    changes = list(_diff_settings(before.dump(), after.dump(), ()))
    for key, old, new in changes:
        if not any(fnmatchcase(key, pattern) for pattern in _CHANGEABLE_ON_RESUME):
            raise SonantError(
                f"{key} cannot change in the middle of a run (from {old!r} to {new!r}). Change it "
                f"back, or start a new run from this one: sonant train DATA --init {run}\n"
                f"These may change: {', '.join(_CHANGEABLE_ON_RESUME)}"
            )
    if any(after.stage_shares) and not any(after.budget.dump().values()):
        raise SonantError("The run would have no end. Give --minutes, --updates or --epochs.")
    return [key for key, _, _ in changes if not key.endswith(".encoding")]


def _check_new_budget(trainer: Trainer) -> None:
    """A budget that would change nothing is a mistake."""
    timeline, recipe = trainer.timeline, trainer.recipe
    if timeline.stage + 1 < len(recipe.stages):
        return
    if trainer.should_stop_early():
        raise SonantError("This run stopped early. Also pass --set validation.patience=null.")
    if timeline.is_stage_over():
        why = "Give a larger one."
        if recipe.stages[-1].has_fixed_length:
            why = (
                f"Its last stage has a fixed length, so use: sonant train --init {trainer.run.path}"
            )
        raise SonantError(
            f"A budget of {recipe.budget} leaves nothing to do after the {timeline.updates:,} "
            f"updates that this run has had. {why}"
        )


def _diff_settings(old: Any, new: Any, place: tuple[str, ...]) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _diff_settings(old.get(key), new.get(key), (*place, key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from _diff_settings(before, after, (*place, str(index)))
    elif old != new:
        yield ".".join(place), old, new


_REPORT_INTERVAL_SECONDS = 600.0


def run_worker(
    run: Run,
    draft: RecipeBuilder,
    started: float,
    allow_commands: bool,
    team: DistributedContext,
    resuming: bool = False,
) -> None:
    """Train from the run's last checkpoint, or from the start if it has none."""
    with draft.locating_errors(), _run_logging(run, team), _explaining_oom(), ExitStack() as stack:
        recipe = Recipe.parse(draft.document).check()
        device = choose_device(recipe.device, team.local_rank)
        for tracker in recipe.watch.trackers:
            tracker.check_installed()
        stack.enter_context(torch_threads(recipe.threads))
        _warn_if_oversubscribed(team)
        stack.enter_context(device_context(device, recipe.deterministic))
        stack.enter_context(torch.enable_grad())
        team.init_groups(device, recipe.worker_timeout_seconds)

        changes = []
        if checkpoint := team.broadcast_object(
            _find_checkpoint(run) if team.is_main else None, "the checkpoint"
        ):
            changes = _check_recipe_changes(
                Recipe.parse(checkpoint.header["recipe"]), recipe, run.path
            )
            if checkpoint.header["finished"] and not changes:
                log.info("This run has finished. To extend it, give it a larger budget.")
                return
        else:
            recipe = recipe.with_changes({"validation": {"split_version": SPLIT_VERSION}})
        inherited = team.broadcast_object(
            _inherited_hashes(run, recipe) if team.is_main else None, "the first model"
        )

        room, folder = (recipe.cache_megabytes << 20) // team.local_world_size, run.path
        cache = stack.enter_context(
            closing(FeatureCache(room, folder if folder.is_dir() else None))
        )
        beats = run.path / "heartbeat.json" if team.is_main else None
        heartbeat = stack.enter_context(Heartbeat(beats, recipe.watch.heartbeat_seconds))
        data = DataModule(recipe, cache, heartbeat, allow_commands, team, inherited)
        if checkpoint:
            setup = prepare_resumed_run(run, recipe, data, checkpoint, device)
        else:
            setup = prepare_new_run(run, recipe, data, started, device)
        setup.model.record = data.training_record() if team.is_main else None
        team.all_gather_object(None, "the start")
        disable_malloc_trim()
        trainer = Trainer(run, setup, heartbeat, started)
        if checkpoint:
            trainer.load_checkpoint(checkpoint)
            if any(key.startswith("budget.") for key in changes):
                _check_new_budget(trainer)
            log.info("Resuming from update %s.", f"{trainer.timeline.updates:,}")
        if team.is_main:
            _train_as_main(trainer, resuming)
        else:
            deque(trainer.train(), maxlen=0)
            team.shutdown()


def _warn_if_oversubscribed(team: DistributedContext) -> None:
    threads, cores = torch.get_num_threads() * team.local_world_size, core_count()
    if threads > max(cores, team.local_world_size):
        cure = f"Pass --threads {max(cores // team.local_world_size, 1)}"
        log.warning("%d threads share %d cores, which is far slower. %s.", threads, cores, cure)


def _find_checkpoint(run: Run) -> Checkpoint | None:
    if not (checkpoint := load_latest_checkpoint(run)) and run.model_path.exists():
        raise SonantError(
            f"{run.path} has a model but no checkpoint to resume from. To train it further: "
            f"sonant train DATA --init {run.path}"
        )
    return checkpoint


def _inherited_hashes(run: Run, recipe: Recipe) -> AudioHashes:
    """What the model that the run starts from was trained on. The run's own models say so too,
    since that one may be gone when the run is resumed."""
    if not recipe.init:
        return AudioHashes()
    for path in (run.model_path, *run.path.glob("checkpoints/*.sonant")):
        with suppress(SonantError):
            return get_training_record(load_model(path)).inherited
    if not find_model_file(recipe.init.model):
        return AudioHashes()
    return get_training_record(load_model(recipe.init.model)).all_trained


def _train_as_main(trainer: Trainer, resuming: bool) -> None:
    run, setup = trainer.run, trainer.setup
    _back_up_tuned_model(run, trainer.timeline.updates)
    atomic_write(run.recipe_path, to_yaml(setup.recipe.dump()))
    launches = read_run_info(run)["launches"] + [launch_info(trainer.dist.world_size)] * resuming
    update_run_info(run, launches=launches, fingerprint=setup.fingerprint)
    log.info("%s", "\n".join(f"{key:<10} {text}" for key, text in describe_plan(trainer)))
    with trainer.monitor.open():
        _train_and_report(trainer)
        trainer.dist.shutdown()
        _finalize_run(trainer)


def _back_up_tuned_model(run: Run, update: int) -> None:
    """What `sonant tune` stored is not in the recipe, and the next best model would replace it."""
    with suppress(SonantError):
        if MODEL_FORMAT.read(run.model_path)[0].get("retuned"):
            kept = run.path / f"tuned-{update}.sonant"
            atomic_write(kept, run.model_path.read_bytes())
            log.warning("The tuned model is kept as %s. Tune the new one afterwards.", kept)


def _train_and_report(trainer: Trainer) -> None:
    reported = time.monotonic()
    with closing(trainer.train()) as results:
        for result in results:
            if trainer.recipe.watch.trackers:
                log_heat_maps(trainer)
            if time.monotonic() - reported >= _REPORT_INTERVAL_SECONDS:
                write_report(trainer, trainer.model, result, "the latest model, still training")
                reported = time.monotonic()


def _finalize_run(trainer: Trainer) -> None:
    run, criterion = trainer.run, trainer.history.selection_metric
    model, result, name = _select_final_model(trainer)
    diagnosis = diagnose_blank_output(trainer, result)
    if trainer.setup.decoding and trainer.setup.data.lazy_durations:
        trainer.setup = trainer.setup.with_decoding(is_final=True)
    if trainer.setup.decoding and (decoder := trainer.setup.decoding.tune_and_store(model)):
        result = trainer.setup.validate(model, decoder)
        trainer.monitor.log_validation(result.metrics, criterion, event="decoded")
        name += ", with its LM" if model.lm or model.neural_lms else ""
    verdict = summarize_run(trainer, model, result, diagnosis)
    model.record = replace(trainer.model.record or TrainingRecord(), scores=verdict.scores)
    save_model(model, run.model_path)
    write_report(trainer, model, result, name, verdict)
    trainer.save_checkpoint(finished=True)
    log.info(
        "Finished in %s, and kept %s.\nModel:  %s\nReport: %s\n\n%s",
        *(format_clock(trainer.timeline.elapsed), name, run.model_path, run.report_path),
        "\n".join(verdict.lines),
    )
    if diagnosis:
        log.warning("%s", diagnosis)


def _select_final_model(trainer: Trainer) -> tuple[Model, ValidationResult, str]:
    """The best model, or the average of several if that validates no worse."""
    setup, checkpoints, criterion = (
        trainer.setup,
        trainer.checkpoints,
        trainer.history.selection_metric,
    )
    best = load_model(top[0] if (top := checkpoints.best_paths()) else trainer.run.model_path)
    best.move_to(trainer.model.device)
    result = setup.validate(best)
    chosen = best, result, f"the model of update {trainer.history.ranked()[0].update:,}"
    if not (which := trainer.recipe.checkpoints.average):
        return chosen
    if len(paths := top if which == "top" else checkpoints.periodic_paths()) < 2:
        log.warning("The run kept fewer than two %s models, so there is no average.", which)
        return chosen
    mean = average_models(best, paths)
    save_model(mean, checkpoints.folder / "average.sonant")
    mean_result = setup.validate(mean)
    trainer.monitor.log_validation(mean_result.metrics, criterion, event="average")
    if criterion.score(mean_result.metrics) > criterion.score(result.metrics):
        return chosen
    return mean, mean_result, f"the average of {len(paths)} models"


@contextmanager
def _explaining_oom() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise TrainingError(
            "Out of memory, in work that cannot be split. Free some and resume, or start again "
            "with a smaller model."
        ) from None


@contextmanager
def _run_logging(run: Run, team: DistributedContext) -> Iterator[None]:
    """To the run's file. Other workers would only repeat the leader."""
    if not team.is_main:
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
