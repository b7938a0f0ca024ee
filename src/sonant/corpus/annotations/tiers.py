"""The tiers and segments that every annotation file is read into, and the choice of tiers.

The transcript is on the tiers that `--tier` selects. Without that option, it must be clear which
tiers are the transcript, or the user is asked.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from unicodedata import normalize

from sonant.audio.io import AudioSpan
from sonant.corpus.utterance import Problem
from sonant.utils.console import log
from sonant.utils.errors import SonantError

ALIGNER_TIER_NAME = re.compile(r"(.+ - )?(word|phone|token)s?", re.IGNORECASE)
"""The name of a forced aligner's tier: the speaker, if there are several, and the unit."""
_TRANSLATION_TIER_NAME = re.compile(r"transl|gloss|^(ft|fte|free)\b", re.IGNORECASE)
_SELECTOR_KEY = re.compile(r"(?:^|,)\s*(name|type|participant|in|channel|recording)\s*=")
_TIERLESS_FORMATS = ("labels", "srt", "stm", "vtt")  # The one tier of a format that has none.
_MAX_TIERS_SHOWN, _MAX_CHARS_SHOWN = 30, 60


@dataclass(frozen=True, slots=True)
class Segment:
    """A stretch of a recording and its text. Times are in seconds, on the file's own timeline."""

    start: float
    end: float
    text: str
    where: str = ""
    """The location, as `file:line` or with the nearest thing to a line that the format has."""
    speaker: str = ""
    channel: int | None = None
    """The channel that the speech is on, counted from 0, if the file says."""


SegmentsByTier = dict[str, list[Segment]]
"""The segments of each tier, by the tier's name. This is what the writers take."""


@dataclass(eq=False)
class Tier:
    """One layer of an annotation file, such as a speaker's words, a translation or notes.

    Each annotation on it is in either `segments` or `problems`.
    """

    name: str
    """The tier's name. A format that has no tiers gets a single one, named after the format."""
    segments: list[Segment] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """Annotations that cannot be used. They are reported one by one only if the tier is chosen."""
    type: str = ""
    participant: str = ""
    is_transcript: bool = False
    """Whether the format itself says that this is the speech, so that `--tier` is not needed."""
    file: Path = Path()
    """The file that the tier is in. A reader need not set this."""
    recordings: tuple[AudioSpan, ...] = ()
    """The recordings that its speech may be on, each starting at the tier's time zero.

    A reader need not set this.
    """


@dataclass(frozen=True)
class MediaLink:
    """A link from an annotation file to one recording."""

    names: tuple[str, ...]
    """The paths to try, likeliest first, relative to the file. They may lack their suffix."""
    offset: float = 0.0
    """The time in this recording, in seconds, at which the file's timeline starts."""


@dataclass
class AnnotationDocument:
    """All that one file says about one event, of which there may be several recordings."""

    media: list[MediaLink]
    """At least one link, best first. The first that can be found is the main recording."""
    tiers: list[Tier] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """The problems that belong to no tier."""


@dataclass(frozen=True)
class TierSelector:
    """One `--tier` option: a name, or conditions such as `type=utterance,participant=Ana`."""

    text: str
    """The option as the user wrote it."""
    conditions: dict[str, str]
    """A glob for any of `name`, `type`, `participant` and `in`, which is a file or folder name."""
    channel: int | None
    """The channel that the tiers' speech is on, if the option says."""
    recording: str | None
    """The name of the linked recording that the tiers' speech is on, if the option says."""

    def matches_file(self, file: Path) -> bool:
        """Return whether a file, or a folder above it, meets any `in=` condition."""
        return any(_glob_matches(part, self.conditions.get("in", "*")) for part in file.parts)

    def matches_recording(self, recording: Path) -> bool:
        """Return whether `recording=` names this recording, with or without its suffix."""
        names = recording.name, recording.stem
        return any(_glob_matches(name, self.recording or "") for name in names)

    def matches(self, tier: Tier) -> bool:
        """Return whether a tier meets every condition, or has the whole option as its name."""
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
    """Parse the value of a `--tier` option."""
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


def matching_selectors(tier: Tier, tier_options: Sequence[str]) -> list[TierSelector]:
    """Return the selectors of the `--tier` options that match a tier."""
    return [selector for selector in map(parse_selector, tier_options) if selector.matches(tier)]


def choose_corpus_tiers(
    tiers_by_recording: Mapping[Path, list[Tier]],
    tier_options: Sequence[str],
    root: Path,
    has_problems: bool,
) -> dict[Path, list[Tier]]:
    """Choose the transcript tiers of each recording in the corpus at `root`.

    It is an error if no `--tier` option matches any text, unless the corpus has no text and
    `has_problems`, since those then explain more.
    """
    all_tiers = [tier for tiers in tiers_by_recording.values() for tier in tiers]
    options = _applicable_options(all_tiers, tier_options)
    if tier_options and not options:
        log.warning("--tier has no effect on %s.", root)
    chosen = {
        recording: choose_tiers(tiers, options, tiers[0].file) if tiers else []
        for recording, tiers in tiers_by_recording.items()
    }
    if not options:
        _check_tier_names_agree([tier for tiers in chosen.values() for tier in tiers], root)
        return chosen
    with_text = list(filter(has_text, all_tiers))
    unmatched = [text for text in options if not any(map(parse_selector(text).matches, with_text))]
    if len(unmatched) == len(options) and (with_text or not has_problems):
        cure = f"There are:{_describe_tiers(with_text)}" if with_text else "Leave the option out."
        raise SonantError(
            f"--tier {' --tier '.join(options)}: no file in {root} has text in such a tier. {cure}"
        )
    if with_text:
        for text in unmatched:
            hint = f'If it is meant for another corpus, write "{text},in=FOLDER".'
            log.warning("--tier %s matches no tier with text in %s. %s", text, root, hint)
    return chosen


def _applicable_options(tiers: Sequence[Tier], tier_options: Sequence[str]) -> list[str]:
    """Return the `--tier` options that can be meant for a corpus with these tiers.

    One command's options serve all its corpora, some of which may be in a format without tiers.
    """
    if not tiers:
        return list(tier_options)
    if all(tier.is_transcript and tier.name in _TIERLESS_FORMATS for tier in tiers):
        return [text for text in tier_options if any(map(parse_selector(text).matches, tiers))]
    files = {tier.file for tier in tiers}
    return [text for text in tier_options if any(map(parse_selector(text).matches_file, files))]


def choose_tiers(tiers: Sequence[Tier], tier_options: Sequence[str], where: object) -> list[Tier]:
    """Choose the tiers of one recording that hold its transcript.

    Without `--tier` options, any doubt raises an error at `where` that asks the user to choose.
    """
    if tier_options:
        selectors = [parse_selector(text) for text in tier_options]
        for selector in selectors:
            _check_participant(selector, tiers, where)
        return [tier for tier in tiers if any(selector.matches(tier) for selector in selectors)]

    marked_files = {tier.file for tier in tiers if tier.is_transcript}
    candidates = [tier for tier in tiers if tier.is_transcript or tier.file not in marked_files]
    with_text = [tier for tier in candidates if has_text(tier)]
    names = {tier.name for tier in with_text}
    suffixes = {tier.file.suffix.lower() for tier in with_text}
    if all(tier.is_transcript for tier in with_text) and len(suffixes) <= 1:
        return [tier for tier in candidates if tier.is_transcript]
    matches = filter(None, map(ALIGNER_TIER_NAME.fullmatch, names))
    units = {match[0]: match[2].lower() for match in matches}
    if len(units) == len(names) and "word" in units.values():
        return [tier for tier in with_text if units[tier.name] == "word"]
    if len(names) == 1 and not any(map(_TRANSLATION_TIER_NAME.search, names)):
        return with_text
    if names == {"srt", "vtt"} and len(set(map(_tier_text, with_text))) == 1:
        return [tier for tier in with_text if tier.name == "vtt"]
    raise SonantError(
        f"{where}: it is not clear which tier is the transcript, and which may be a translation. "
        f"Say which with --tier NAME, once for each speaker's.{_describe_tiers(with_text)}"
    )


def _check_participant(selector: TierSelector, tiers: Sequence[Tier], where: object) -> None:
    """Refuse a selector that names only a participant who has several tiers, such as glosses."""
    if "participant" not in selector.conditions or selector.conditions.keys() & {"name", "type"}:
        return
    with_text = [tier for tier in tiers if selector.matches(tier) and has_text(tier)]
    participants = {tier.participant for tier in with_text}
    if len({(tier.participant, tier.name) for tier in with_text}) > len(participants):
        raise SonantError(
            f"{where}: --tier {selector.text} selects several tiers of one participant, and some "
            f'may be translations. Add the name or the type: --tier "{selector.text},type=TYPE".'
            f"{_describe_tiers(with_text)}"
        )


def _check_tier_names_agree(chosen: Sequence[Tier], where: object) -> None:
    """Refuse files whose single tiers have different names, as they may be different languages."""
    unmarked = [tier for tier in chosen if not tier.is_transcript]
    named = [tier for tier in unmarked if not ALIGNER_TIER_NAME.fullmatch(tier.name)]
    if len({tier.name for tier in named}) > 1:
        raise SonantError(
            f"{where}: the files have different tiers, and some may be translations. Name the "
            f'transcripts with --tier NAME, or take all with --tier "*".{_describe_tiers(named)}'
        )


def has_text(tier: Tier) -> bool:
    """Return whether a tier has any text, counting annotations that must first be corrected."""
    has_errors = any(problem.kind == "error" for problem in tier.problems)
    return has_errors or any(segment.text for segment in tier.segments)


def _tier_text(tier: Tier) -> str:
    return " ".join(segment.text for segment in tier.segments if segment.text)


def format_tier_names(tiers: Sequence[Tier]) -> str:
    """List the names of tiers for a message, in quotes so that a stray space shows."""
    names = sorted({f"'{tier.name}'" for tier in tiers})
    shown = ", ".join(names[:_MAX_TIERS_SHOWN])
    num_hidden = len(names) - _MAX_TIERS_SHOWN
    return f"{shown} and {num_hidden:,} more" if num_hidden > 0 else shown


def _describe_tiers(tiers: Sequence[Tier]) -> str:
    """Describe each tier on a line: its name, the start of its text, its type and participant."""
    by_name = {tier.name: tier for tier in tiers if has_text(tier)}
    lines = []
    for name, tier in list(by_name.items())[:_MAX_TIERS_SHOWN]:
        attributes = {"type": tier.type, "participant": tier.participant}
        conditions = ",".join(f"{key}={value}" for key, value in attributes.items() if value)
        excerpt = _tier_text(tier)
        if len(excerpt) > _MAX_CHARS_SHOWN:
            excerpt = excerpt[:_MAX_CHARS_SHOWN].rsplit(" ", 1)[0] + " …"
        lines.append(f"{name}: {excerpt}  ({conditions})" if conditions else f"{name}: {excerpt}")
    if len(by_name) > _MAX_TIERS_SHOWN:
        lines.append(f"… and {len(by_name) - _MAX_TIERS_SHOWN:,} more")
    return "".join(f"\n  {line}" for line in lines)
