"""`Utterance` and `Problem`: the two things that an entry of a corpus, in any format, is read into.

The functions here print lists of problems, grouped by cause, and read utterances' durations.
"""

import math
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

ProblemKind = Literal["error", "skipped", "warning"]
Durations = NDArray[np.float64]

MAX_TRAINING_SECONDS = 60.0
"""The default limit on the duration of a training utterance."""
_EMPTY_MAPPING: Mapping[str, Any] = MappingProxyType({})
_MAX_PROBLEMS_SHOWN = 10
_MAX_GROUPS_SHOWN = 20
_MAX_SEPARATE_REASONS = 10  # More variants of one cause than this are always merged.
_VARIABLE_PARTS = re.compile(r"""\S*[/\\].*\.\w{2,8}\b\S*|'[^']*'|"[^"]*"|\S*[\d/\\]\S*""")
"""Matches what differs between problems of one cause: paths, quoted values and numbers."""
_WORDS_COMPARED = 5
_HEADERS_PER_JOB = 64
_SAMPLE_SIZE = 30  # Utterances measured to estimate the hours of a corpus.


@dataclass(frozen=True, slots=True)
class TimedLabel:
    """A word, phone or other label, with its times in seconds from the start of the utterance."""

    start: float
    end: float
    label: str


@dataclass(slots=True)
class Utterance:
    """A span of audio, with its transcript and labels.

    Treat it as immutable. The class is not frozen only because frozen classes are slow to build.
    """

    id: str
    audio: AudioSpan
    text: str | None = None
    """The transcript as the corpus has it, not normalised, or `None` for unlabelled audio."""
    labels: Mapping[str, str] = field(default_factory=lambda: _EMPTY_MAPPING)
    """Anything else that the corpus says, such as the speaker, accent or further transcripts."""
    split: str = ""
    where: str = ""
    """The file and line that it came from."""
    timings: Mapping[str, tuple[TimedLabel, ...]] = field(default_factory=lambda: _EMPTY_MAPPING)
    """Time-aligned segmentations by name, such as `words` and `phones`."""
    folders: tuple[str, ...] = field(default=(), compare=False)
    """The subfolders that it lies in, outermost first, if the corpus is a plain folder."""

    def label(self, name: str) -> str:
        """Return a label's value, or "" if it is missing. `id` and `split` count as labels."""
        return self.labels.get(name) or (getattr(self, name) if name in ("id", "split") else "")

    def transcript(self, name: str) -> str | None:
        """Return the main transcript if `name` is `text`, and otherwise the label of that name."""
        return self.text if name == "text" else self.labels.get(name)

    def problem(self, reason: object, kind: ProblemKind = "error") -> "Problem":
        """Return a `Problem` about this utterance."""
        return Problem(self.id, self.where, str(reason), self.split, kind=kind)


@dataclass(slots=True, unsafe_hash=True)
class Problem:
    """The reason why an entry of a corpus is not used, or a warning about one that is."""

    id: str
    where: str
    reason: str
    """The cause, and then the cure. Summaries group problems by the last words of this."""
    split: str = ""
    text: str | None = None
    """The transcript of an entry whose audio cannot be located. Scoring still counts it."""
    kind: ProblemKind = "error"
    """An `error` entry cannot be used until it is fixed, and a `skipped` one is left out on
    purpose. A `warning` is about an entry that is used, which therefore has an utterance too."""
    count: int = 1
    """How many entries it stands for, such as all the annotations of a tier."""

    def __str__(self) -> str:
        return ": ".join(part for part in (self.where, self.id, self.reason) if part)


def sanitize_id(name: str) -> str:
    """Replace the spaces and round brackets in an id, for formats that do not allow them."""
    return re.sub(r"[\s()]", "_", name)


def count_entries(problems: Iterable[Problem]) -> int:
    """Count the corpus entries that the problems stand for."""
    return sum(problem.count for problem in problems)


def drop_moot_warnings(warnings: Sequence[Problem], errors: Sequence[Problem]) -> list[Problem]:
    """Return the warnings, without those about utterances that turned out to be unusable."""
    unusable = {(error.id, error.where) for error in errors if error.id}
    return [warning for warning in warnings if (warning.id, warning.where) not in unusable]


def format_problems(problems: Sequence[Problem]) -> str:
    """Format the first few problems, each on a new indented line, and count the rest."""
    lines = [
        f"{problem} ({problem.count:,} entries)" if problem.count > 1 else str(problem)
        for problem in problems[:_MAX_PROBLEMS_SHOWN]
    ]
    if num_hidden := count_entries(problems[_MAX_PROBLEMS_SHOWN:]):
        lines.append(f"… and {num_hidden:,} more")
    return "".join(f"\n  {line}" for line in lines)


def log_problems(problems: Sequence[Problem], heading: str) -> None:
    """Log a warning that lists the first few problems under `heading`, if there are any."""
    if problems:
        log.warning("%s (%d):%s", heading, count_entries(problems), format_problems(problems))


def summarize_problems(problems: Sequence[Problem], max_shown: int) -> Iterator[str]:
    """Yield indented lines with each cause, its number of entries and its first few locations."""
    groups = sorted(_group_by_cause(problems), key=count_entries, reverse=True)
    width = len(f"{count_entries(groups[0]):,}") if groups else 0
    for group in groups[:_MAX_GROUPS_SHOWN]:
        is_uniform = all(problem.reason == group[0].reason for problem in group)
        shown = group[:max_shown] if len(group) > max_shown + 1 else group
        num_hidden = len(group) - len(shown)
        if not is_uniform or len(group) == 1:
            lines = [str(problem) for problem in shown]
            if num_hidden:
                lines.append(f"… and {num_hidden:,} more like it")
        elif max_shown == 1:
            others = len(group) - 1
            lines = [f"{group[0]} Likewise in {others:,} other place{'s' * (others > 1)}."]
        else:
            locations = (": ".join(filter(None, (item.where, item.id))) for item in shown)
            lines = [group[0].reason, *(f"  {location}" for location in locations if location)]
            if num_hidden:
                lines.append(f"  … and {num_hidden:,} more places")
        yield f"  {count_entries(group):>{width},}  {lines[0]}"
        yield from (f"  {'':{width}}  {line}" for line in lines[1:])
    if rest_count := sum(map(count_entries, groups[_MAX_GROUPS_SHOWN:])):
        yield f"  … and {rest_count:,} more, for other reasons"


def _group_by_cause(problems: Sequence[Problem]) -> Iterator[list[Problem]]:
    """Group the problems whose reasons differ only in a path, a number or a quoted value.

    Reasons are compared by their last few words, because each ends with its cure. So a reader
    must give different causes different endings, and quote any value that varies there.
    """
    by_reason: dict[str, list[Problem]] = {}
    for problem in problems:
        by_reason.setdefault(problem.reason, []).append(problem)
    by_cause: dict[tuple[str, ...], list[list[Problem]]] = {}
    for reason, group in by_reason.items():
        words = _VARIABLE_PARTS.sub("_", reason[-500:]).split()[-_WORDS_COMPARED:]
        by_cause.setdefault(tuple(words), []).append(group)
    for groups in by_cause.values():
        # A few reasons that each stand for many entries, such as tiers, are shown apart.
        is_few = len(groups) <= _MAX_SEPARATE_REASONS
        if is_few and sum(map(count_entries, groups)) > 2 * len(groups):
            yield from groups
        else:
            yield [problem for group in groups for problem in group]


def read_durations(utterances: Sequence[Utterance]) -> Durations:
    """Return each utterance's duration in seconds, from file headers. Unreadable audio gives 0."""
    starts = range(0, len(utterances), _HEADERS_PER_JOB)
    jobs = (utterances[start : start + _HEADERS_PER_JOB] for start in starts)
    results = prefetch_map(lambda job: [measure_seconds(utt.audio) for utt in job], jobs)
    return np.array([seconds for result in results for seconds in result])


def estimate_hours(utterances: Sequence[Utterance], sample_size: int = _SAMPLE_SIZE) -> float:
    """Estimate the total duration in hours from a small, evenly spaced sample."""
    sample = utterances[:: math.ceil(len(utterances) / sample_size)]
    return float(read_durations(sample).mean()) * len(utterances) / 3600
