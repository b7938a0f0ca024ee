"""Why a run's model says nothing."""

from statistics import fmean

from sonant.training.trainer import Trainer
from sonant.training.validation import Result

_UPDATES_TO_LEAVE_BLANK = 300


def diagnose(trainer: Trainer, result: Result) -> str | None:
    """An explanation if the kept model gives no words for any validation utterance."""
    criterion, recipe = trainer.history.criterion, trainer.recipe
    comparisons = result.comparisons[criterion.tag][criterion.head]
    if not comparisons or any(comparison.hypothesis for comparison in comparisons):
        return None
    lines = [line for line in trainer.run.metrics() if criterion.head in line.get("losses", {})]
    updates = sum(line["updates"] - line["skipped"] for line in lines)
    losses = [line["losses"][criterion.head] for line in lines]
    optimizer = next(reversed(recipe.tasks[-1].values())).optimizer
    usual = type(optimizer)().lr  # type: ignore[call-arg]
    lower = min(usual, optimizer.lr / 4)
    if optimizer.lr > 10 * usual or (len(losses) > 2 and fmean(losses[-2:]) > 2 * min(losses)):
        why = f"A rate of {optimizer.lr:g} seems too high. Try --set optimizer.lr={lower:g}."
    elif optimizer.lr < usual / 10:
        why = f"A rate of {optimizer.lr:g} seems too low. Try --set optimizer.lr={usual:g}."
    elif updates < _UPDATES_TO_LEAVE_BLANK:
        why = (
            f"Every model starts that way and takes a few hundred updates to stop, and this one "
            f"had {updates}. Train for longer, with more --minutes, --updates or --epochs."
        )
    else:
        why = (
            f"In {updates:,} updates it found nothing in the audio that predicts the text. Check "
            "that each transcript belongs to its recording, and that the recordings hold speech."
        )
    return f"The model outputs only blanks or silence, so greedy decoding finds no words. {why}"
