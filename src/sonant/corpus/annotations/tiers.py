"""What every annotation file is read into, and written from.

Which tiers are the transcript: those that `--tier` selects, or else the only ones possible.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from unicodedata import normalize

from sonant.audio.io import AudioSpan
from sonant.corpus.utterance import Problem
from sonant.utils.errors import SonantError


@dataclass(frozen=True, slots=True)
class Segment:
    """A stretch of a recording and its text. Times are in seconds, on the file's own timeline."""

    start: float
    end: float
    text: str
    where: str = ""
    """The file and the line, or the nearest thing to a line that the format has."""
    speaker: str = ""
    channel: int | None = None
    """Counted from 0, if the file says which channel the speech is on."""


SegmentsByTier = dict[str, list[Segment]]
"""The segments of each tier by its name, as the writers take them."""


@dataclass(eq=False)
class Tier:
    """One layer of a file: a speaker's words, a translation, notes. Each annotation on it is in
    either `segments` or `problems`."""

    name: str
    """A format that has no tiers gives one, named after the format."""
    segments: list[Segment] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """Annotations that cannot be used. They are reported one by one only if the tier is chosen."""
    type: str = ""
    participant: str = ""
    is_transcript: bool = False
    """Whether the format itself says that this is the speech, so that `--tier` is not needed."""
    file: Path = Path()
    """The file that it is in. A reader need not set this."""
    recordings: tuple[AudioSpan, ...] = ()
    """Those that its speech may be on, each from where the tier's times count. A reader need not
    set this."""


@dataclass(frozen=True)
class MediaLink:
    """One recording that a file describes."""

    names: tuple[str, ...]
    """Paths that it may have, likeliest first, relative to the file. The suffix may be missing."""
    offset: float = 0.0
    """The time in this recording, in seconds, at which the file's timeline starts."""


@dataclass
class AnnotationDocument:
    """All that one file says about one event, which may have been recorded more than once."""

    media: list[MediaLink]
    """At least one, best first. The first that can be found is the main recording."""
    tiers: list[Tier] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """Those that belong to no tier."""


@dataclass(frozen=True)
class AnnotationFormat:
    """How to recognise and read one format of annotation file."""

    read: Callable[[Path, str], list[AnnotationDocument]]
    """Takes a file's path and text. Raises `SonantError` only if none of it can be used."""
    suffixes: tuple[str, ...] = ()
    """Lower-case suffixes that mean this format."""
    signature: str = ""
    """A regular expression that matches at the start of such a file, and of no other."""
    shared_suffixes: tuple[str, ...] = ()
    """Suffixes such as `.txt`, which mean this format only if the signature matches too."""


ALIGNER_TIER_NAME = re.compile(r"(.+ - )?(word|phone|token)s?", re.IGNORECASE)
"""The name of a forced aligner's tier: the speaker, if there are several, and the unit."""
_TRANSLATION_TIER_NAME = re.compile(r"transl|gloss|^(ft|fte|free)\b", re.IGNORECASE)
_SELECTOR_KEY = re.compile(r"(?:^|,)\s*(name|type|participant|in|channel|recording)\s*=")
_TIERLESS_FORMATS = ("labels", "srt", "stm", "vtt")  # The one tier of a format that has none.
_MAX_TIERS_SHOWN, _MAX_CHARS_SHOWN = 30, 60


@dataclass(frozen=True)
class TierSelector:
    """One `--tier` option: a name, or conditions such as `type=utterance,participant=Ana`."""

    text: str
    conditions: dict[str, str]
    channel: int | None
    """The channel that the tiers' speech is on, if the option says."""
    recording: str | None
    """The name of the linked recording that it is on, if the option says."""

    def matches_file(self, file: Path) -> bool:
        return any(_glob_matches(part, self.conditions.get("in", "*")) for part in file.parts)

    def matches_recording(self, recording: Path) -> bool:
        return any(
            _glob_matches(name, self.recording or "") for name in (recording.name, recording.stem)
        )

    def matches(self, tier: Tier) -> bool:
        values = {
            "name": [tier.name],
            "type": [tier.type],
            "participant": [tier.participant],
            "in": tier.file.parts,
        }
        return tier.name == self.text or all(
            any(_glob_matches(value, pattern) for value in values[key])
            for key, pattern in self.conditions.items()
        )


@cache
def parse_selector(text: str) -> TierSelector:
    name, *rest = _SELECTOR_KEY.split(text)
    conditions = {key: value.strip() for key, value in zip(rest[::2], rest[1::2], strict=True)}
    if name or not conditions:
        conditions["name"] = name
    channel = conditions.pop("channel", None)
    if channel is not None and not re.fullmatch(r"[0-9]{1,3}", channel):
        raise SonantError(f"--tier {text}: write the channel as a number from 0.")
    recording = conditions.pop("recording", None)
    return TierSelector(text, conditions, None if channel is None else int(channel), recording)


def _glob_matches(value: str, pattern: str) -> bool:
    value, pattern = (normalize("NFC", text).casefold() for text in (value, pattern))
    return value == pattern or fnmatchcase(value, pattern)


def matching_selectors(tier: Tier, wanted: Sequence[str]) -> list[TierSelector]:
    return [selector for selector in map(parse_selector, wanted) if selector.matches(tier)]


def applicable_selectors(tiers: Sequence[Tier], wanted: Sequence[str]) -> list[str]:
    """The `--tier` options that can be meant for a corpus with these tiers. One command's options
    serve all its corpora, of which some may be in a format that has no tiers."""
    files = {tier.file for tier in tiers}
    if tiers and all(tier.is_transcript and tier.name in _TIERLESS_FORMATS for tier in tiers):
        return [text for text in wanted if any(map(parse_selector(text).matches, tiers))]
    return [
        text for text in wanted if not files or any(map(parse_selector(text).matches_file, files))
    ]


def choose_tiers(tiers: Sequence[Tier], wanted: Sequence[str], place: object) -> list[Tier]:
    """The tiers of one recording that hold its transcript. In any doubt, the user must say."""
    if wanted:
        selectors = [parse_selector(text) for text in wanted]
        for selector in selectors:
            _check_participant(selector, tiers, place)
        return [tier for tier in tiers if any(selector.matches(tier) for selector in selectors)]

    marked_files = {tier.file for tier in tiers if tier.is_transcript}
    possible = [tier for tier in tiers if tier.is_transcript or tier.file not in marked_files]
    filled = [tier for tier in possible if has_text(tier)]
    names = {tier.name for tier in filled}
    if all(tier.is_transcript for tier in filled) and (
        len({tier.file.suffix.lower() for tier in filled}) <= 1
    ):
        return [tier for tier in possible if tier.is_transcript]
    units = {
        name: match[2].lower() for name in names if (match := ALIGNER_TIER_NAME.fullmatch(name))
    }
    if len(units) == len(names) and "word" in units.values():
        return [tier for tier in filled if units[tier.name] == "word"]
    if len(names) == 1 and not any(map(_TRANSLATION_TIER_NAME.search, names)):
        return filled
    if names == {"srt", "vtt"} and len(set(map(_tier_text, filled))) == 1:
        return [tier for tier in filled if tier.name == "vtt"]
    raise SonantError(
        f"{place}: it is not clear which tier is the transcript, and which may be a translation. "
        f"Say which with --tier NAME, once for each speaker's.{describe_tiers(filled)}"
    )


def _check_participant(selector: TierSelector, tiers: Sequence[Tier], place: object) -> None:
    """A participant usually has a translation and glosses as well as a transcript."""
    if "participant" not in selector.conditions or selector.conditions.keys() & {"name", "type"}:
        return
    filled = [tier for tier in tiers if selector.matches(tier) and has_text(tier)]
    if len({(tier.participant, tier.name) for tier in filled}) > len(
        {tier.participant for tier in filled}
    ):
        raise SonantError(
            f"{place}: --tier {selector.text} selects several tiers of one participant, and some "
            f'may be translations. Add the name or the type: --tier "{selector.text},type=TYPE".'
            f"{describe_tiers(filled)}"
        )


def check_tier_names_agree(chosen: Sequence[Tier], place: object) -> None:
    """Where each file has one tier, they may still be in different languages."""
    named = [
        tier
        for tier in chosen
        if not (tier.is_transcript or ALIGNER_TIER_NAME.fullmatch(tier.name))
    ]
    if len({tier.name for tier in named}) > 1:
        raise SonantError(
            f"{place}: the files have different tiers, and some may be translations. Name the "
            f'transcripts with --tier NAME, or take all with --tier "*".{describe_tiers(named)}'
        )


def has_text(tier: Tier) -> bool:
    """Whether anything on it could be a transcript, if need be once it is corrected."""
    return any(segment.text for segment in tier.segments) or any(
        problem.kind == "error" for problem in tier.problems
    )


def _tier_text(tier: Tier) -> str:
    return " ".join(segment.text for segment in tier.segments if segment.text)


def format_tier_names(tiers: Sequence[Tier]) -> str:
    """In quotes, which show a stray space."""
    names = sorted({f"'{tier.name}'" for tier in tiers})
    more = len(names[_MAX_TIERS_SHOWN:])
    return ", ".join(names[:_MAX_TIERS_SHOWN]) + f" and {more:,} more" * bool(more)


def describe_tiers(tiers: Sequence[Tier]) -> str:
    """A line for each tier name: the start of its text, and what else it can be selected by."""
    by_name = {tier.name: tier for tier in tiers if has_text(tier)}
    lines = []
    for name, tier in list(by_name.items())[:_MAX_TIERS_SHOWN]:
        facts = {"type": tier.type, "participant": tier.participant}
        about = ",".join(f"{key}={value}" for key, value in facts.items() if value)
        if len(start := _tier_text(tier)) > _MAX_CHARS_SHOWN:
            start = start[:_MAX_CHARS_SHOWN].rsplit(" ", 1)[0] + " …"
        lines.append(f"{name}: {start}{f'  ({about})' if about else ''}")
    if len(by_name) > _MAX_TIERS_SHOWN:
        lines.append(f"… and {len(by_name) - _MAX_TIERS_SHOWN:,} more")
    return "".join(f"\n  {line}" for line in lines)
