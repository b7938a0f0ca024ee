"""How format version 1 held data out. Its runs resume, and its models are scored, by this rule."""

from collections.abc import Hashable, Sequence

from sonant.corpus.holdout import HoldoutSplit
from sonant.corpus.utterance import Utterance
from sonant.utils.errors import SonantError
from sonant.utils.seeds import derive_seed

DEFAULT_SHARE_V1 = 0.05
_MAX_HELD_OUT, _MIN_GROUPS = 500, 10


def hold_out_v1(
    utterances: Sequence[Utterance], share: float | None, label: str | None
) -> HoldoutSplit:
    def grouped(name: str) -> list[list[Utterance]]:
        groups: dict[Hashable, list[Utterance]] = {}
        is_label = any(name in utterance.labels for utterance in utterances)
        for item in utterances:
            other = {"utterance": item.id, "recording": item.audio.source}.get(name)
            groups.setdefault(item.labels.get(name, "") if is_label else other, []).append(item)
        return list(groups.values())

    usual = (name for name in ("speaker", "recording") if len(grouped(name)) >= _MIN_GROUPS)
    unit = label or next(usual, "utterance")
    groups = sorted(grouped(unit), key=lambda group: derive_seed("hold out", group[0].id))
    if len(groups) < 2:
        raise SonantError(f"The data no longer has more than one {unit}. Put it back as it was.")
    target, held = min((share or DEFAULT_SHARE_V1) * len(utterances), _MAX_HELD_OUT), set[str]()
    for group in groups[:-1]:
        if len(held) < target and len(held) + len(group) <= 2 * target:
            held.update(utterance.id for utterance in group)
    held = held or {utterance.id for utterance in min(groups, key=len)}
    training = [utterance for utterance in utterances if utterance.id not in held]
    return HoldoutSplit(
        training, [utterance for utterance in utterances if utterance.id in held], unit
    )
