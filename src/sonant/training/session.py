"""One launch of a run, from its recipe to its report."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

import torch

from sonant.console import format_seconds, log, logging_to, silenced
from sonant.corpus.cache import FeatureCache
from sonant.corpus.hashing import AudioHashes
from sonant.corpus.holdout import SPLIT_VERSION
from sonant.devices import choose_device, is_out_of_memory, keep_freed_memory, working_on
from sonant.errors import SonantError, TrainingError
from sonant.files import write_atomically
from sonant.model.files import MODEL_FORMAT, model_path
from sonant.model.model import Model
from sonant.model.record import TrainingRecord
from sonant.parallel import core_count, using_threads
from sonant.recognition.familiarity import record_of
from sonant.recognition.model_file import load_model, save_model
from sonant.training.checkpoints import Checkpoint, average, latest_checkpoint
from sonant.training.datasets import Datasets
from sonant.training.diagnosis import diagnose
from sonant.training.documents import Draft, to_yaml
from sonant.training.heartbeat import Heartbeat
from sonant.training.overview import describe_plan
from sonant.training.preparation import prepare_again, prepare_new
from sonant.training.recipe import Recipe
from sonant.training.report import send_pictures, write_report
from sonant.training.resumption import check_changes, check_new_budget
from sonant.training.run import Run, amend_record, describe_launch, read_record
from sonant.training.team import Team
from sonant.training.trainer import Trainer
from sonant.training.validation import Result
from sonant.training.verdict import judge

_SECONDS_BETWEEN_REPORTS = 600.0


def conduct(
    run: Run, draft: Draft, started: float, allow_commands: bool, team: Team, resuming: bool = False
) -> None:
    """Train from the run's last checkpoint, or from the start if it has none."""
    with draft.blame(), _logging(run, team), _explaining_memory(), ExitStack() as stack:
        recipe = Recipe.parse(draft.document).check()
        device = choose_device(recipe.device, team.local_rank)
        for tracker in recipe.watch.trackers:
            tracker.check()
        stack.enter_context(using_threads(recipe.threads))
        _warn_of_crowding(team)
        stack.enter_context(working_on(device, recipe.deterministic))
        stack.enter_context(torch.enable_grad())
        team.settle(device, recipe.worker_timeout_seconds)

        changes = []
        if checkpoint := team.agree(_checkpoint_of(run) if team.leads else None, "the checkpoint"):
            changes = check_changes(Recipe.parse(checkpoint.header["recipe"]), recipe, run.path)
            if checkpoint.header["finished"] and not changes:
                log.info("This run has finished. To extend it, give it a larger budget.")
                return
        else:
            recipe = recipe.changed({"validation": {"split_version": SPLIT_VERSION}})
        inherited = team.agree(_inherited(run, recipe) if team.leads else None, "the first model")

        room, folder = (recipe.cache_megabytes << 20) // team.local_size, run.path
        cache = stack.enter_context(
            closing(FeatureCache(room, folder if folder.is_dir() else None))
        )
        beats = run.path / "heartbeat.json" if team.leads else None
        heartbeat = stack.enter_context(Heartbeat(beats, recipe.watch.heartbeat_seconds))
        data = Datasets(recipe, cache, heartbeat, allow_commands, team, inherited)
        if checkpoint:
            setup = prepare_again(run, recipe, data, checkpoint, device)
        else:
            setup = prepare_new(run, recipe, data, started, device)
        setup.model.record = data.record() if team.leads else None
        team.gather(None, "the start")
        keep_freed_memory()
        trainer = Trainer(run, setup, heartbeat, started)
        if checkpoint:
            trainer.restore(checkpoint)
            if any(key.startswith("budget.") for key in changes):
                check_new_budget(trainer)
            log.info("Resuming from update %s.", f"{trainer.timeline.updates:,}")
        if team.leads:
            _lead(trainer, resuming)
        else:
            deque(trainer.train(), maxlen=0)
            team.disband()


def _warn_of_crowding(team: Team) -> None:
    threads, cores = torch.get_num_threads() * team.local_size, core_count()
    if threads > max(cores, team.local_size):
        cure = f"Pass --threads {max(cores // team.local_size, 1)}"
        log.warning("%d threads share %d cores, which is far slower. %s.", threads, cores, cure)


def _checkpoint_of(run: Run) -> Checkpoint | None:
    if not (checkpoint := latest_checkpoint(run)) and run.model_path.exists():
        raise SonantError(
            f"{run.path} has a model but no checkpoint to resume from. To train it further: "
            f"sonant train DATA --init {run.path}"
        )
    return checkpoint


def _inherited(run: Run, recipe: Recipe) -> AudioHashes:
    """What the model that the run starts from was trained on. The run's own models say so too,
    since that one may be gone when the run is resumed."""
    if not recipe.init:
        return AudioHashes()
    for path in (run.model_path, *run.path.glob("checkpoints/*.sonant")):
        with suppress(SonantError):
            return record_of(load_model(path)).inherited
    if not model_path(recipe.init.model):
        return AudioHashes()
    return record_of(load_model(recipe.init.model)).learned


def _lead(trainer: Trainer, resuming: bool) -> None:
    run, setup = trainer.run, trainer.setup
    _keep_retuned(run, trainer.timeline.updates)
    write_atomically(run.recipe_path, to_yaml(setup.recipe.dump()))
    launches = read_record(run)["launches"] + [describe_launch(trainer.team.size)] * resuming
    amend_record(run, launches=launches, fingerprint=setup.fingerprint)
    log.info("%s", "\n".join(f"{key:<10} {text}" for key, text in describe_plan(trainer)))
    with trainer.monitor.watching():
        _train(trainer)
        trainer.team.disband()
        _finish(trainer)


def _keep_retuned(run: Run, update: int) -> None:
    """What `sonant tune` stored is not in the recipe, and the next best model would replace it."""
    with suppress(SonantError):
        if MODEL_FORMAT.read(run.model_path)[0].get("retuned"):
            kept = run.path / f"tuned-{update}.sonant"
            write_atomically(kept, run.model_path.read_bytes())
            log.warning("The tuned model is kept as %s. Tune the new one afterwards.", kept)


def _train(trainer: Trainer) -> None:
    reported = time.monotonic()
    with closing(trainer.train()) as results:
        for result in results:
            if trainer.recipe.watch.trackers:
                send_pictures(trainer)
            if time.monotonic() - reported >= _SECONDS_BETWEEN_REPORTS:
                write_report(trainer, trainer.model, result, "the latest model, still training")
                reported = time.monotonic()


def _finish(trainer: Trainer) -> None:
    run, criterion = trainer.run, trainer.history.criterion
    model, result, name = _choose_model(trainer)
    diagnosis = diagnose(trainer, result)
    if trainer.setup.language and trainer.setup.data.measured:
        trainer.setup = trainer.setup.with_language(is_final=True)
    if trainer.setup.language and (decoder := trainer.setup.language.give_to(model)):
        result = trainer.setup.validate(model, decoder)
        trainer.monitor.validated(result.metrics, criterion, event="decoded")
        name += ", with its LM" if model.lm or model.neural_lms else ""
    verdict = judge(trainer, model, result, diagnosis)
    model.record = replace(trainer.model.record or TrainingRecord(), scores=verdict.scores)
    save_model(model, run.model_path)
    write_report(trainer, model, result, name, verdict)
    trainer.save(finished=True)
    log.info(
        "Finished in %s, and kept %s.\nModel:  %s\nReport: %s\n\n%s",
        *(format_seconds(trainer.timeline.elapsed), name, run.model_path, run.report_path),
        "\n".join(verdict.lines),
    )
    if diagnosis:
        log.warning("%s", diagnosis)


def _choose_model(trainer: Trainer) -> tuple[Model, Result, str]:
    """The best model, or the average of several if that validates no worse."""
    setup, checkpoints, criterion = trainer.setup, trainer.checkpoints, trainer.history.criterion
    best = load_model(top[0] if (top := checkpoints.top()) else trainer.run.model_path)
    best.move_to(trainer.model.device)
    result = setup.validate(best)
    chosen = best, result, f"the model of update {trainer.history.ranked()[0].update:,}"
    if not (which := trainer.recipe.checkpoints.average):
        return chosen
    if len(paths := top if which == "top" else checkpoints.periodic()) < 2:
        log.warning("The run kept fewer than two %s models, so there is no average.", which)
        return chosen
    mean = average(best, paths)
    save_model(mean, checkpoints.folder / "average.sonant")
    mean_result = setup.validate(mean)
    trainer.monitor.validated(mean_result.metrics, criterion, event="average")
    if criterion.score(mean_result.metrics) > criterion.score(result.metrics):
        return chosen
    return mean, mean_result, f"the average of {len(paths)} models"


@contextmanager
def _explaining_memory() -> Iterator[None]:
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
def _logging(run: Run, team: Team) -> Iterator[None]:
    """To the run's file. Other workers would only repeat the leader."""
    if not team.leads:
        with silenced():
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
