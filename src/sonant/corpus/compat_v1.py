"""How runs of format version 1 (sonant 0.1.0) read their corpora and held out validation data.

Such runs resume, and their models are scored, by these rules, so the rules must never change.
"""

from collections.abc import Hashable, Sequence
from pathlib import Path

from sonant.corpus.holdout import HoldoutSplit
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Utterance
from sonant.utils.errors import SonantError
from sonant.utils.seeds import derive_seed

V1_GUESSED_ENCODING = "cp1252"
"""The encoding that version 1 assumed for a non-Unicode file that looked Western European."""
DEFAULT_SHARE_V1 = 0.05
_MAX_HELD_OUT = 500  # Utterances.
_MIN_GROUPS = 10  # With fewer speakers or recordings than this, they are not held out whole.


class ReadingV1(Reading):
    """Reading options that make a corpus read exactly as it did in a version 1 run.

    Code that reads a corpus tests for this class. Where it would otherwise ask the user or leave
    an entry out, it takes the format, splits, speakers and entries that version 1 took.
    """

    @classmethod
    def from_reading(cls, reading: Reading) -> "ReadingV1":
        """Return the same options, marked as those of a version 1 run."""
        return cls(**vars(reading))


def read_guessed_encoding(run: Path) -> str | None:
    """Return the encoding that a version 1 run guessed, if any. Only the run's log records it."""
    try:
        log = (run / "log.txt").read_bytes()
    except OSError:
        return None
    return V1_GUESSED_ENCODING if b"is not UTF-8, so it was read as " in log else None


def hold_out_v1(
    utterances: Sequence[Utterance], share: float | None, label: str | None
) -> HoldoutSplit:
    """Hold out whole groups of `label`: by default speakers, recordings or single utterances."""

    def group_by(name: str) -> list[list[Utterance]]:
        groups: dict[Hashable, list[Utterance]] = {}
        is_label = any(name in utt.labels for utt in utterances)
        for utt in utterances:
            derived = {"utterance": utt.id, "recording": utt.audio.source}.get(name)
            groups.setdefault(utt.labels.get(name, "") if is_label else derived, []).append(utt)
        return list(groups.values())

    candidates = (name for name in ("speaker", "recording") if len(group_by(name)) >= _MIN_GROUPS)
    unit = label or next(candidates, "utterance")
    groups = sorted(group_by(unit), key=lambda group: derive_seed("hold out", group[0].id))
    if len(groups) < 2:
        raise SonantError(f"The data no longer has more than one {unit}. Put it back as it was.")
    target = min((share or DEFAULT_SHARE_V1) * len(utterances), _MAX_HELD_OUT)
    valid_ids: set[str] = set()
    for group in groups[:-1]:
        if len(valid_ids) < target and len(valid_ids) + len(group) <= 2 * target:
            valid_ids.update(utt.id for utt in group)
    valid_ids = valid_ids or {utt.id for utt in min(groups, key=len)}
    training = [utt for utt in utterances if utt.id not in valid_ids]
    return HoldoutSplit(training, [utt for utt in utterances if utt.id in valid_ids], unit)
