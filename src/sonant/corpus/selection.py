"""Keeping the utterances whose labels meet conditions."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence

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
    kept = utterances
    for condition in conditions:
        if not (match := _CONDITION.fullmatch(condition)):
            raise SonantError(f"--where {condition}: write it like speaker=a,b or age>=18.")
        label, relation, wanted = match.groups()
        check_label(label, utterances, f"--where {condition}")
        holds = _test(relation, wanted, condition)
        values = {utterance.label(label) for utterance in kept}
        passing = set(filter(holds, values))
        if not (kept := [utterance for utterance in kept if utterance.label(label) in passing]):
            hint = suggest(wanted, filter(None, values))
            raise NothingSelectedError(f"--where {condition} leaves no utterances. {hint}")
    return kept


def _test(relation: str, wanted: str, condition: str) -> Callable[[str], bool]:
    if relation in ("=", "!="):
        choices = {wanted, *map(str.strip, wanted.split(","))}
        return lambda value: (value in choices) == (relation == "=")

    def compare(value: str) -> bool:
        try:
            return bool(value) and _ORDERS[relation](float(value.replace(",", ".")), float(wanted))
        except ValueError:
            raise SonantError(
                f"--where {condition}: '{value}' and '{wanted}' are not both numbers. Use = or !=."
            ) from None

    return compare
