"""What every corpus format is read into.

A long list of problems, shortened for a reader: grouped by cause, with counts that add up.

The lengths of many recordings, from their headers.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from sonant.audio.io import AudioSpan, measure_seconds
from sonant.utils.console import log
from sonant.utils.parallel import prefetch_map

MAX_TRAINING_SECONDS = 60.0
"""The longest utterance that training takes, unless it is told otherwise."""
ProblemKind = Literal["error", "skipped", "warning"]
_MAX_PROBLEMS_SHOWN = 10
_EMPTY_MAPPING: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True, slots=True)
class TimedLabel:
    """A word, phone or other label, in seconds from the start of its utterance."""

    start: float
    end: float
    label: str


@dataclass(slots=True)
class Utterance:
    """Once read, it is never changed. It is not frozen only because that is slow to build."""

    id: str
    audio: AudioSpan
    text: str | None = None
    """The transcript as the source has it, or `None` for unlabelled audio."""
    labels: Mapping[str, str] = field(default_factory=lambda: _EMPTY_MAPPING)
    """Anything else that the source says: speaker, accent, further transcripts."""
    split: str = ""
    where: str = ""
    """The file and line that it came from."""
    timings: Mapping[str, tuple[TimedLabel, ...]] = field(default_factory=lambda: _EMPTY_MAPPING)
    """Its segmentations, such as `words` and `phones`."""
    folders: tuple[str, ...] = field(default=(), compare=False)
    """In a corpus that is a bare folder: the subfolders that it lies in, outermost first."""

    def label(self, name: str) -> str:
        """Empty if it has none. The id and the split count as labels."""
        return self.labels.get(name) or (getattr(self, name) if name in ("id", "split") else "")

    def transcript(self, name: str) -> str | None:
        return self.text if name == "text" else self.labels.get(name)

    def problem(self, reason: object, kind: ProblemKind = "error") -> "Problem":
        return Problem(self.id, self.where, str(reason), self.split, kind=kind)


@dataclass(slots=True, unsafe_hash=True)
class Problem:
    """Why an entry of a corpus is not used, or why it deserves a look."""

    id: str
    where: str
    reason: str
    split: str = ""
    text: str | None = None
    """The transcript of an entry whose audio cannot be found out. Scoring still counts it."""
    kind: ProblemKind = "error"
    """An `error` cannot be used and needs fixing. What is `skipped` is left out on purpose. A
    `warning` is about an entry that is used, and so comes as well as its utterance."""
    count: int = 1
    """How many entries it stands for, such as all the annotations of a tier."""

    def __str__(self) -> str:
        return ": ".join(part for part in (self.where, self.id, self.reason) if part)


def drop_moot_warnings(warnings: Sequence[Problem], errors: Sequence[Problem]) -> list[Problem]:
    """A reader's warnings, without those about utterances that proved to be unusable."""
    unusable = {(error.id, error.where) for error in errors if error.id}
    return [warning for warning in warnings if (warning.id, warning.where) not in unusable]


def format_problems(problems: Sequence[Problem]) -> str:
    """The first few problems, on indented lines."""
    lines = [
        f"{problem} ({problem.count:,} entries)" if problem.count > 1 else str(problem)
        for problem in problems[:_MAX_PROBLEMS_SHOWN]
    ]
    if more := sum(problem.count for problem in problems[_MAX_PROBLEMS_SHOWN:]):
        lines.append(f"… and {more:,} more")
    return "".join(f"\n  {line}" for line in lines)


def sanitize_id(name: str) -> str:
    """An id as one word without brackets, for formats that allow no other."""
    return re.sub(r"[\s()]", "_", name)


def log_problems(problems: Sequence[Problem], heading: str) -> None:
    if problems:
        count = sum(problem.count for problem in problems)
        log.warning("%s (%d):%s", heading, count, format_problems(problems))


_VARIABLE_PARTS = re.compile(r"""\S*[/\\].*\.\w{2,8}\b\S*|'[^']*'|"[^"]*"|\S*[\d/\\]\S*""")
_WORDS_COMPARED = 5
_MAX_GROUPS = 20
_MAX_EXACT_REASONS = 10


def count_entries(problems: Iterable[Problem]) -> int:
    return sum(problem.count for problem in problems)


def summarize_problems(problems: Sequence[Problem], places_shown: int) -> Iterator[str]:
    """Yield indented lines that give each cause, its number of entries, and its first places."""
    groups = sorted(_group_by_cause(problems), key=count_entries, reverse=True)
    width = len(f"{count_entries(groups[0]):,}") if groups else 0
    for group in groups[:_MAX_GROUPS]:
        is_uniform = all(problem.reason == group[0].reason for problem in group)
        shown = group[:places_shown] if len(group) > places_shown + 1 else group
        if is_uniform and places_shown == 1 and len(group) > 1:
            shown, others = group, len(group) - 1
            lines = [f"{group[0]} Likewise in {others:,} other place{'s' * (others > 1)}."]
        elif is_uniform and len(group) > 1:
            places = [": ".join(filter(None, (item.where, item.id))) for item in shown]
            lines = [group[0].reason, *(f"  {place}" for place in places if place)]
        else:
            lines = list(map(str, shown))
        if more := len(group) - len(shown):
            rest = f"  … and {more:,} more places" if is_uniform else f"… and {more:,} more like it"
            lines.append(rest)
        yield f"  {count_entries(group):>{width},}  {lines[0]}"
        yield from (f"  {'':{width}}  {line}" for line in lines[1:])
    if rest_count := sum(map(count_entries, groups[_MAX_GROUPS:])):
        yield f"  … and {rest_count:,} more, for other reasons"


def _group_by_cause(problems: Sequence[Problem]) -> Iterator[list[Problem]]:
    """Reasons that differ only in a file, a number or a quoted value have one cause. They are
    compared by their last words, since a reason ends with its cure."""
    by_reason: dict[str, list[Problem]] = {}
    for problem in problems:
        by_reason.setdefault(problem.reason, []).append(problem)
    by_cause: dict[tuple[str, ...], list[list[Problem]]] = {}
    for reason, group in by_reason.items():
        words = _VARIABLE_PARTS.sub("_", reason[-500:]).split()[-_WORDS_COMPARED:]
        by_cause.setdefault(tuple(words), []).append(group)
    for groups in by_cause.values():
        # A few reasons that each stand for many entries, such as tiers, are shown apart.
        if len(groups) <= _MAX_EXACT_REASONS and sum(map(count_entries, groups)) > 2 * len(groups):
            yield from groups
        else:
            yield [problem for group in groups for problem in group]


Durations = NDArray[np.float64]
_HEADERS_PER_JOB, _SAMPLE_SIZE = 64, 30


def read_durations(utterances: Sequence[Utterance]) -> Durations:
    """0 for what cannot be read."""
    chunks = (
        utterances[at : at + _HEADERS_PER_JOB] for at in range(0, len(utterances), _HEADERS_PER_JOB)
    )
    found = prefetch_map(lambda chunk: [measure_seconds(one.audio) for one in chunk], chunks)
    return np.array([seconds for chunk in found for seconds in chunk])


def estimate_hours(utterances: Sequence[Utterance]) -> float:
    some = utterances[:: -(-len(utterances) // _SAMPLE_SIZE)]
    return float(read_durations(some).mean()) * len(utterances) / 3600
