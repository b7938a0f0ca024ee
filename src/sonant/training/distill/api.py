"""`sonant.distill`: the teacher labels the audio, the one trainer trains, and the two are compared.

This is sequence-level distillation (Kim and Rush, 2016). The student learns the teacher's best
transcripts, so it gains from the teacher's LM, and may have any frame rate, tokens and heads.
"""

import json
import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from sonant.corpus.options import Reading, reading_from_recipe
from sonant.corpus.reader import Corpus, read_corpus
from sonant.corpus.tools.export import export_corpus
from sonant.corpus.untranscribed import PIECE_SECONDS, cut_at_pauses
from sonant.corpus.utterance import (
    Problem,
    Utterance,
    count_entries,
    format_problems,
    read_durations,
    summarize_problems,
)
from sonant.model.file_format import HF_PREFIX
from sonant.model.io import find_run_recipe
from sonant.recognition.labelling import MIN_CONFIDENCE, Labeller, transcript_cache_path
from sonant.recognition.leakage import get_training_record
from sonant.recognition.recognizer import load
from sonant.training import api as training
from sonant.training.config.loader import DEFAULT_PRESET, Overrides
from sonant.training.distill import comparison, student
from sonant.training.distill.data import (
    StudentData,
    drop_validation_text,
    sort_data,
    with_unique_ids,
)
from sonant.training.distill.folder import (
    DistillationFolder,
    Request,
    overrides_as_text,
)
from sonant.training.distill.sources import Sources
from sonant.training.run_dir import Run, write_problems
from sonant.utils import files
from sonant.utils.console import console_logging, format_duration, log
from sonant.utils.errors import SonantError
from sonant.utils.files import StrPath, StrPaths, absolute_data_path, as_path_list
from sonant.utils.parallel import torch_threads
from sonant.utils.plugins import load_plugins
from sonant.utils.settings import RawConfig


def distill(
    teacher: StrPath,
    audio: StrPaths = (),
    *,
    out: StrPath,
    valid: StrPaths = (),
    reading: Reading | None = None,
    confidence: float = MIN_CONFIDENCE,
    preset: str | None = None,
    config: StrPath | None = None,
    overrides: Overrides = (),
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
    """Teach a small model from `teacher`, over its training data and `audio`, and return its run.

    The arguments are the options of `sonant distill`, where `overrides` is `--set`. Called again
    with the same arguments, it goes on from where it stopped.
    """
    if not 0 <= confidence <= 1:
        raise SonantError(f"--confidence is from 0 to 1, not {confidence:g}. Change it.")
    defaults, chosen = asdict(Reading()), asdict(reading or Reading())
    allow_commands = chosen.pop("allow_commands")  # It is never stored, since a run may be shared.
    chosen = {key: value for key, value in chosen.items() if value != defaults[key]}
    request = Request(
        teacher=os.fspath(teacher) if str(teacher).startswith(HF_PREFIX) else _absolute(teacher),
        audio=[*map(absolute_data_path, as_path_list(audio))],
        valid=[*map(absolute_data_path, as_path_list(valid))],
        reading=json.loads(json.dumps(chosen)),
        confidence=confidence,
        preset=preset or (None if config else student.DEFAULT_PRESET),
        config=_absolute(config) if config else None,
        overrides=overrides_as_text(overrides),
        lm_text=[*map(absolute_data_path, as_path_list(lm_text))],
        lexicon=absolute_data_path(lexicon) if lexicon else None,
        seed=seed,
        budget=_given(minutes=minutes, updates=updates, epochs=epochs),
        hardware=_given(
            threads=threads, workers=workers, device=device, deterministic=deterministic or None
        ),
    )
    if training.rank_from_env() is not None:
        raise SonantError("The teacher labels in one process. Leave out torchrun; use --workers.")
    folder = DistillationFolder(Run(Path(out).expanduser()))
    options: RawConfig = request.budget | request.hardware | {"plugins": plugins, "quiet": quiet}
    with console_logging(quiet):
        load_plugins(as_path_list(plugins))
        recipe = student.preview_recipe(request, {})
        num_workers = training.resolve_world_size(workers)
        num_threads = recipe.threads and recipe.threads * num_workers  # By default, all the cores.
        if folder.is_training:
            _check_same_student(folder, request)
            training.resume(folder.run, allow_commands=allow_commands, **options)
        else:
            with _claim_folder(folder, request), torch_threads(num_threads):
                corpora, settings = _write_data(folder, request, num_workers, allow_commands)
            training.train(
                corpora,
                out=folder.run,
                valid=folder.validation_path,
                preset=request.preset or (None if request.config else DEFAULT_PRESET),
                config=request.config,
                overrides=overrides_as_text(settings) + request.overrides,
                lm_text=request.lm_text,
                lexicon=request.lexicon,
                seed=request.seed,
                **options,
            )
        if not quiet:
            with torch_threads(num_threads):
                _log_comparison(folder, recipe.device)
    return folder.run


def _check_same_student(folder: DistillationFolder, request: Request) -> None:
    """Refuse to continue a run that another command began."""
    earlier, path = folder.read_request(), shlex.quote(str(folder.run.path))
    if not earlier:
        raise SonantError(f"{path} already holds a run, and is never overwritten. Change --out.")
    if changed := request.differences(earlier):
        raise SonantError(
            f"{path} holds a student that was started with other arguments ({', '.join(changed)}). "
            f"Choose another --out, or continue it: sonant resume {path}"
        )
    log.info(
        "The audio for %s is labelled already. To take in new recordings, or a teacher that has "
        "changed, choose another --out.",
        path,
    )


@contextmanager
def _claim_folder(folder: DistillationFolder, request: Request) -> Iterator[None]:
    """Lock a folder that is empty, or in which labelling was stopped, and write the request."""
    if not folder.read_request():
        files.require_empty_dir(folder.run.path)
    with files.dir_lock(folder.run):
        if folder.is_training:  # Another command has come and gone meanwhile.
            raise SonantError(f"{folder.run.path} already holds a run. Choose another --out.")
        shutil.rmtree(folder.data_path, ignore_errors=True)
        folder.write_request(request)
        try:
            yield
        except SonantError:  # The transcripts are in the cache, so nothing is lost.
            shutil.rmtree(folder.run.distillation_path)
            raise
        except KeyboardInterrupt:
            log.warning("The transcripts so far are saved. To go on, run the same command again.")
            raise


def _write_data(
    folder: DistillationFolder, request: Request, workers: int, allow_commands: bool
) -> tuple[list[Path], RawConfig]:
    """Do all that needs the teacher, and return the student's training manifests and overrides."""
    teacher = _load_teacher(request)
    model = teacher.recognizer.model
    teacher_recipe = model.private_state or (model.path and find_run_recipe(model.path)) or {}
    if not teacher_recipe:
        log.info(
            "The teacher has no run folder, so its corpora and its LM's text are not known. Name "
            "any transcribed speech as AUDIO, and any text with --lm-text."
        )
    settings = student.inherited_settings(model, teacher_recipe, request)
    recipe = student.preview_recipe(request, settings)
    data = sort_data(Sources(request, teacher_recipe, allow_commands), get_training_record(model))
    # The teacher takes pieces of the length that it was trained on whole, and hears them only once.
    piece_seconds = min(model.settings.decode.piece_seconds, PIECE_SECONDS)
    pieces, problems = cut_at_pauses(data.untranscribed, piece_seconds)
    data.problems += problems
    _log_plan(request, data, pieces)

    validation = read_corpus(_write_manifest(folder.validation_path, data.validation)).utterances
    folder.write_teacher(comparison.measure(teacher, validation))
    labelled = _label(teacher, pieces, data, request.confidence)
    if not (data.transcribed or labelled):
        raise SonantError(
            "The teacher found no speech that it is sure of, so there is nothing to learn from. "
            "Check that it knows the language of the recordings, or lower --confidence."
            + format_problems(data.problems[::-1])
        )
    _report_problems(folder, data.problems)
    if not labelled:
        log.warning(
            "There is no untranscribed speech that the teacher could label, so it adds nothing to "
            "the transcripts. Name more recordings after it, and the student will learn more."
        )

    parts = {"transcribed.jsonl": data.transcribed, "model-labelled.jsonl": labelled}
    corpora = [
        _write_manifest(folder.data_path / name, part) for name, part in parts.items() if part
    ]
    if texts := settings.get("lm.text"):
        settings["lm.text"] = _export_lm_corpora(folder, texts, teacher_recipe, allow_commands)
    durations = read_durations(data.transcribed + labelled)
    return corpora, student.size_limit(recipe, durations, workers) | settings


def _load_teacher(request: Request) -> Labeller:
    recognizer = load(request.teacher, device=request.hardware.get("device", "auto"))
    head, input_type = recognizer.head, recognizer.model.settings.frontend.input_type
    if input_type != "audio" or head.spelling.transcript != "text" or head.units.scored_as:
        raise SonantError(
            f"{request.teacher} does not turn audio into its words, so it cannot label "
            "recordings. Name a speech recogniser as the teacher."
        )
    return Labeller(recognizer, request.teacher, transcript_cache_path(request.teacher))


def _log_plan(request: Request, data: StudentData, pieces: Sequence[Utterance]) -> None:
    rows = {
        "Teacher": request.teacher,
        "Student": request.config or f"the preset {request.preset}",
        "Transcribed": _amount(data.transcribed),
        "To label": f"{_amount(pieces)}, cut at pauses" if pieces else "nothing",
        "Validation": f"{_amount(data.validation)} ({data.validation_origin})",
    }
    log.info("%s", "\n".join(f"{name:<12} {text}" for name, text in rows.items()))


def _label(
    teacher: Labeller, pieces: Sequence[Utterance], data: StudentData, min_confidence: float
) -> list[Utterance]:
    """Return the pieces to train on, with their transcripts. Add the others to `data.problems`."""
    if not pieces:
        return []
    if (pending := teacher.pending(pieces)) and (speed := teacher.throughput.speed):
        done = len(pieces) - len(pending)
        log.info(
            f"At {comparison.format_speed(speed)} on {teacher.throughput.hardware}, labelling "
            f"will take about {format_duration(read_durations(pending).sum() / speed)}."
            + (f" {done:,} of the pieces are labelled already." if done else "")
        )
    labelled, dropped = teacher.label(pieces, min_confidence)
    labelled, repeats = drop_validation_text(labelled, data)
    data.problems += dropped + repeats
    log.info("The student gets %s of model-labelled audio.", format_duration(_seconds(labelled)))
    return labelled


def _report_problems(folder: DistillationFolder, problems: Sequence[Problem]) -> None:
    """List everything that is left out in a file, and count it by its cause."""
    if not problems:
        return
    name = folder.data_path.relative_to(folder.run.path) / "left-out.jsonl"
    path = write_problems(folder.run, problems, str(name))
    for title, is_on_purpose, show in (
        ("Left out on purpose", True, log.info),
        ("Left out, because of a fault", False, log.warning),
    ):
        if group := [item for item in problems if (item.kind == "skipped") == is_on_purpose]:
            heading = f"{title}, all listed in {path} ({count_entries(group):,}):"
            show("%s", "\n".join([heading, *summarize_problems(group, 1)]))


def _write_manifest(path: Path, utterances: Sequence[Utterance]) -> Path:
    """Write utterances without their splits, which have been taken into account already."""
    rows = with_unique_ids(replace(utterance, split="") for utterance in utterances)
    export_corpus(Corpus(path.name, path, "manifest", (), rows, [], ()), "jsonl", path)
    return path


def _export_lm_corpora(
    folder: DistillationFolder, texts: Sequence[str], recipe: RawConfig, allow_commands: bool
) -> list[str]:
    """Replace each LM text that is one of the teacher's corpora, and needs its reading options."""
    corpora, sources = {source["path"]: source for source in recipe["data"].values()}, []
    for number, text in enumerate(texts, start=1):
        if text in corpora:
            reading = reading_from_recipe(corpora[text] | {"where": ()}, allow_commands)
            path = folder.data_path / f"lm-text-{number}.jsonl"
            text = _absolute(_write_manifest(path, read_corpus(text, "train", reading).utterances))
        sources.append(text)
    return sources


def _log_comparison(folder: DistillationFolder, device: str) -> None:
    """Measure the finished student as the teacher was, and show the two side by side."""
    labeller = Labeller(load(folder.run, device=device), str(folder.run.path))
    result = comparison.measure(labeller, read_corpus(folder.validation_path).utterances)
    log.info("\n%s", comparison.describe_comparison(folder.read_teacher(), result))


def _seconds(utterances: Sequence[Utterance]) -> float:
    return float(read_durations(utterances).sum())


def _amount(utterances: Sequence[Utterance]) -> str:
    return f"{len(utterances):,} utterances, {format_duration(_seconds(utterances))}"


def _absolute(path: StrPath) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _given(**options: Any) -> RawConfig:
    return {name: value for name, value in options.items() if value is not None}
