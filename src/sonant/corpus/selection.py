"""Keeping the utterances whose labels meet conditions."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence

from sonant.corpus.labels import NESTED_LABELS, label_values
from sonant.corpus.utterance import Utterance
from sonant.errors import SonantError, suggest

_CONDITION = re.compile(r"\s*([^=!<>]+?)\s*(!=|<=|>=|=|<|>)\s*(.*?)\s*", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class NothingSelectedError(SonantError):
    pass


def check_label(label: str, utterances: Iterable[Utterance], option: str) -> None:
    known = {"id"}
    for utterance in utterances:
        if utterance.label(label):
            return
        known.update(utterance.labels)
    raise SonantError(f"{option}: the data has no label '{label}'. {suggest(label, known)}")


def select(utterances: list[Utterance], conditions: Sequence[str]) -> list[Utterance]:
    kept = list(range(len(utterances)))
    for condition in conditions:
        if not (match := _CONDITION.fullmatch(condition)):
            raise SonantError(f"--where {condition}: write it like speaker=a,b or age>=18.")
        label, relation, wanted = match.groups()
        values = label_values(utterances, label, f"--where {condition}")
        holds = _test(relation, wanted, condition, is_path=label in NESTED_LABELS)
        passing = set(filter(holds, present := {values[at] for at in kept}))
        if not (kept := [at for at in kept if values[at] in passing]):
            hint = suggest(wanted, filter(None, present))
            raise NothingSelectedError(f"--where {condition} leaves no utterances. {hint}")
    return [utterances[at] for at in kept]


def _test(relation: str, wanted: str, condition: str, is_path: bool) -> Callable[[str], bool]:
    if relation in ("=", "!="):
        choices = {wanted, *map(str.strip, wanted.split(","))}

        def is_chosen(value: str) -> bool:
            if is_path:
                return any(f"/{choice.strip('/')}/" in f"/{value}/" for choice in choices)
            return value in choices

        return lambda value: is_chosen(value) == (relation == "=")

    def compare(value: str) -> bool:
        try:
            return bool(value) and _ORDERS[relation](float(value.replace(",", ".")), float(wanted))
        except ValueError:
            raise SonantError(
                f"--where {condition}: '{value}' and '{wanted}' are not both numbers. Use = or !=."
            ) from None

    return compare
