"""What every annotation file is read into, and written from."""

from dataclasses import dataclass, field

from sonant.corpus.utterance import Problem


@dataclass(frozen=True, slots=True)
class Segment:
    start: float
    end: float
    text: str
    where: str = ""
    speaker: str = ""
    channel: int | None = None


Tiers = dict[str, list[Segment]]


@dataclass
class Annotation:
    """All that one file says about one recording."""

    recording: list[str]
    """Names that the recording may have, likeliest first, relative to the file."""
    tiers: Tiers = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
