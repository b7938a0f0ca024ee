"""The `distill` command, which teaches a small model from a large one."""

import os
from pathlib import Path

from sonant.cli import options
from sonant.cli.train import Deterministic, Device, Workers


def distill(
    teacher: str,
    /,
    *audio: str,
    out: Path,
    minutes: float | None = None,
    updates: int | None = None,
    epochs: float | None = None,
    preset: str | None = None,
    config: Path | None = None,
    overrides: options.Overrides = (),
    valid: tuple[str, ...] = (),
    confidence: float | None = None,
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
) -> None:
    """Teach a small, fast model from a large one, and print the path of its run folder.

    Args:
        teacher: A run folder, whose training and validation data are used too, a .sonant file, or
            hf:NAME.
        audio: Recordings of any length, folders of recordings, or corpora. The teacher labels those
            that have no transcript.
        out: A new folder for the student's run. Run the same command again to continue it.
        minutes: The time budget for training the student, in minutes. The teacher's labelling comes
            on top of it.
        updates: Train the student for this many updates.
        epochs: Train the student for this many epochs (passes over the data).
        preset: The student's recipe, such as streaming. Default: ctc.
        config: A recipe file for the student, in YAML.
        valid: Transcribed speech to validate on. Default: the teacher's validation data.
        confidence: Drop a piece of audio if the mean confidence of its words is below this, from 0
            to 1. Default: 0.2.
        lm_text: Text to build the student's language model from, in addition to the transcripts.
            By default, it is the teacher's.
        lexicon: A pronunciation lexicon, for a student that predicts phones. By default, it is the
            teacher's, if that has one.
        seed: The random seed for the initial weights, the order of the data and its augmentation.
    """
    from sonant.recognition.labelling import MIN_CONFIDENCE
    from sonant.training.distill import api

    run = api.distill(
        teacher,
        audio,
        out=out,
        valid=valid,
        reading=reading.to_reading(),
        confidence=MIN_CONFIDENCE if confidence is None else confidence,
        preset=preset,
        config=config,
        overrides=overrides,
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
    print(os.fspath(run))
