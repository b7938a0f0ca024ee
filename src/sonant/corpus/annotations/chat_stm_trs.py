"""Reading TalkBank's CHAT (`.cha`), NIST's STM (`.stm`) and Transcriber's `.trs` files.

`pylangacq` is not used for CHAT because it gives no line numbers, keeps only the first time bullet
of an utterance, and joins a malformed line to the utterance before it.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from sonant.corpus.annotations.tiers import AnnotationDocument, MediaLink, Segment, Tier
from sonant.corpus.formats.base import parse_seconds
from sonant.corpus.utterance import Problem
from sonant.utils.errors import SonantError

_CHAT_LINE = re.compile(r"([*%@])([^:\t]{1,60}):\s*(.*)")
# Times are in milliseconds. Older files name the recording too, and a copy from CLAN shows a dot.
_TIME_BULLET = re.compile(r'[\x15•](?:%\w+:"([^"\x15]{0,255})"_)?(\d{1,12})_(\d{1,12})-?[\x15•]')
_CHAT_TOKEN = re.compile(r"\[[^\[\]]*\]|[<>]|[^\s\[\]<>]+")
_REPETITION = re.compile(r"\[x ?(\d{1,2})\]")
# Events, another speaker's interjection, omitted words, linkers, terminators and pauses.
_UNSPOKEN = re.compile(r"&[=*{}].*|0(\D.*)?|\+.*|\([\d:.]*\)|#[\d_#]*|[.?!,;]+")
# A filler's or fragment's prefix, sounds that were left out, and a marker of form or language.
_NOT_PRONOUNCED = re.compile(r"^&[-+~]?|\([^()]*\)|[@$].*")
# Marks of overlap, stress, pitch and voice quality. For the colon, see `drop_length_marks`.
_PROSODY = re.compile(r"[⌈⌉⌊⌋]\d?|[~^ˈˌ↑↓⇗↗→↘⇘∞≋≈≡∙∆∇°◉▁▔☺♋⁇∬∮§⁎↻⤇⤆≠‡„“”‹›〔〕\x01\x02]")
_UNTRANSCRIBED = ("xxx", "yyy", "www", "xx", "yy")
_MAX_REPEATED_WORDS = 500  # Nested repetitions could otherwise fill the memory.

_STM_LABELS = re.compile(r"^<(?:[^<>\s]*,[^<>\s]*|[oO]|NA)?>(\s+|$)")
_STM_ALTERNATIVES = re.compile(r"\{([^{}/]*)/[^{}]*\}")
_STM_IGNORE = "ignore_time_segment_in_scoring"

_UNINTELLIGIBLE_EVENTS = ("pi", "pif", "unintelligible", "inintelligible")
"""Transcriber's events that stand for words which could not be understood."""
_SyncSpan = tuple[str, dict[str, list[str]]]
"""A start time as written, and the words of each speaker, by their number in the turn."""

CHAT_SIGNATURE = r"\s*+@(UTF8|Begin)[ \t]*\n"
TRANSCRIBER_SIGNATURE = r"\s*+(<[?!][^>]*>\s*+){0,3}<Trans[\s>]"


def read_chat(path: Path, text: str) -> list[AnnotationDocument]:
    """Parse a CHAT file, as CLAN writes it.

    Each speaker's main lines are a tier, and so is each kind of dependent line, such as `%eng`.
    """
    media: list[str] = []
    speaker_names: dict[str, str] = {}
    tiers: dict[str, Tier] = {}
    problems: list[Problem] = []
    speaker, span = "", None
    for where, line in _logical_lines(path, text):
        if not (match := _CHAT_LINE.fullmatch(line)):
            if not line.startswith("@"):
                reason = "a line of CHAT begins with *SPEAKER:, %tier:, @ or a tab. Correct it."
                problems.append(Problem("", where, reason))
            continue
        mark, code, content = match.groups()
        if mark == "@" and code == "Media":
            media.append(content.partition(",")[0].strip().strip('"'))
        elif mark == "@" and code == "Participants":
            people = (entry.split() for entry in content.split(","))  # Code, perhaps name, role.
            speaker_names |= {person[0]: person[1] for person in people if len(person) > 2}
        elif mark == "*":
            speaker = speaker_names.get(code, code)
            tier = tiers.setdefault(code, Tier(code, participant=speaker, is_transcript=True))
            span = _add_main_line(tier, content, where)
            if not media:
                media += [name for name, _, _ in _TIME_BULLET.findall(content)[:1] if name]
        elif mark == "%":
            tier = tiers.setdefault(f"%{code}", Tier(f"%{code}"))
            words = " ".join(_TIME_BULLET.sub(" ", content).split())
            if span:
                tier.segments.append(Segment(*span, words, where, speaker))
            else:
                tier.problems.append(_untimed_problem(where, words))
    if not tiers:
        raise SonantError(f"{path} has no utterances. In CHAT, each begins with *SPEAKER:")
    link = MediaLink((*filter(None, media[:1]), path.stem))
    return [AnnotationDocument([link], list(tiers.values()), problems)]


def _logical_lines(path: Path, text: str) -> Iterator[tuple[str, str]]:
    """Yield the location and text of each line, joined with its indented continuations."""
    where, parts = "", list[str]()
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        if not parts or not line[0].isspace() or re.match(r"\s*[*%][\w-]+:\s", line):
            if parts:
                yield where, " ".join(parts)
            where, parts = f"{path}:{number}", []
        parts.append(line.strip())
    if parts:
        yield where, " ".join(parts)


def _add_main_line(tier: Tier, content: str, where: str) -> tuple[float, float] | None:
    """Add a segment for each time bullet of a line, which times the words since the last bullet.

    The result is the span of the whole line, if all of it is timed.
    """
    position, spans = 0, []
    for bullet in _TIME_BULLET.finditer(content):
        words = strip_chat_codes(content[position : bullet.start()])
        spans.append((int(bullet[2]) / 1000, int(bullet[3]) / 1000))
        tier.segments.append(Segment(*spans[-1], words, where, tier.participant))
        position = bullet.end()
    rest = strip_chat_codes(content[position:])
    if rest:
        tier.problems.append(_untimed_problem(where, rest))
    elif not spans:
        tier.problems.append(Problem("", where, "it has no words.", kind="skipped"))
    return (spans[0][0], spans[-1][1]) if spans and not rest else None


def _untimed_problem(where: str, text: str) -> Problem:
    reason = "it has no time bullet after it. Link it to the recording in CLAN."
    return Problem("", where, reason, text=text)


def strip_chat_codes(line: str) -> str:
    """Return the words that were spoken in a main line, without CHAT's codes.

    Retraced words and fillers are kept. Where a code gives a word's standard form, the word stays
    as it was pronounced.
    """
    words, group_starts = list[str](), list[int]()
    scope = 0  # Where the word or the <group> begins that a code in brackets would apply to.
    for token in _CHAT_TOKEN.findall(re.sub(r"(?<!\S)\+<", "", line)):
        if token == "<":
            group_starts.append(len(words))
        elif token == ">":
            scope = group_starts.pop() if group_starts else scope
        elif not token.startswith("["):
            scope = len(words)
            words += _clean_chat_word(token)
        elif (repetition := _REPETITION.fullmatch(token)) and len(words) < _MAX_REPEATED_WORDS:
            words += (words[scope:] * (int(repetition[1]) - 1))[:_MAX_REPEATED_WORDS]
    return " ".join(words)


def _clean_chat_word(token: str) -> list[str]:
    if _UNSPOKEN.fullmatch(token):
        return []
    word = _PROSODY.sub("", _NOT_PRONOUNCED.sub("", token))
    parts = re.split("[+_↫]", word)  # Compounds, and sounds repeated in a stutter.
    return ["xxx" if part in _UNTRANSCRIBED else part for part in parts if part.strip(".?!,;:")]


def drop_length_marks(tiers: list[Tier]) -> None:
    """Remove the colons from the tiers' text if they mark lengthening and are not spelling.

    CHAT's colon marks a drawn-out sound, but many orthographies spell a long sound with it. It is
    removed if the words that have a colon mostly occur at least as often without it.
    """
    texts = (segment.text.lower() for tier in tiers for segment in tier.segments)
    words = Counter(word.strip(".?!,;") for text in texts for word in text.split())
    marked = Counter({word: count for word, count in words.items() if ":" in word})
    num_optional = sum(n for word, n in marked.items() if words[word.replace(":", "")] >= n)
    if 2 * num_optional > marked.total():
        for tier in tiers:
            tier.segments = [replace(seg, text=seg.text.replace(":", "")) for seg in tier.segments]


def read_stm(path: Path, text: str) -> list[AnnotationDocument]:
    """Parse an STM file into a document for each recording.

    Each line is `file channel speaker start end [<labels>] text`.
    """
    documents: dict[str, AnnotationDocument] = {}
    first_channel = 0 if re.search(r"(?m)^[ \t]*[^;\s]+[ \t]+0\s", text) else 1
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip() or line.lstrip().startswith(";;"):
            continue
        where, fields = f"{path}:{number}", line.split(maxsplit=5)
        if (name := fields[0]) not in documents:
            link = MediaLink((name, f"../sph/{name}", f"../wav/{name}"))
            documents[name] = AnnotationDocument([link], [Tier("stm", is_transcript=True)])
        document = documents[name]
        words = keep_first_alternatives(_STM_LABELS.sub("", "".join(fields[5:])))
        try:
            if len(fields) < 5:
                raise ValueError("write it as: file channel speaker start end text")
            start, end = parse_seconds(fields[3], "start"), parse_seconds(fields[4], "end")
        except ValueError as error:
            document.problems.append(Problem("", where, str(error), text=words))
            continue
        [tier] = document.tiers
        channel = parse_nist_channel(fields[1], first_channel)
        if words.lower() == _STM_IGNORE:
            tier.problems.append(Problem("", where, f"it is marked {words}.", kind="skipped"))
        else:
            tier.segments.append(Segment(start, end, words, where, fields[2], channel))
    return list(documents.values())


def keep_first_alternatives(text: str) -> str:
    """Replace each of NIST's alternations, such as `{ the / a }`, by its first choice.

    An `@` in an alternation stands for no word.
    """
    chosen = _STM_ALTERNATIVES.sub(lambda match: f" {match[1].replace('@', '')} ", text)
    return " ".join(chosen.split())


def parse_nist_channel(name: str, first: int = 1) -> int | None:
    """Convert an STM or CTM channel to an index from 0, or `None` if it is not recognised.

    NIST counts channels from A or from 1. Some other writers count from 0, and `first` is then 0.
    """
    if name.upper() in ("A", "B"):
        return "AB".index(name.upper())
    return max(int(name) - first, 0) if re.fullmatch(r"[0-9]{1,2}", name) else None


def read_transcriber(path: Path, text: str) -> list[AnnotationDocument]:
    """Parse a Transcriber file, whose speaker turns are divided by `Sync` marks.

    Each speaker has a tier. Noises, comments and other events are not part of the text.
    """
    if "<!ENTITY" in text:  # They can make a small file stand for a huge one.
        raise SonantError(f"{path} defines XML entities. Save it again from Transcriber.")
    try:
        root = ElementTree.fromstring(re.sub(r"^\s*<\?xml[^>]*>", "", text))
    except ElementTree.ParseError as error:
        where = f"{path}:{error.position[0]}"
        raise SonantError(f"{where}: its XML is damaged or cut short. Save it again.") from None
    if root.tag != "Trans":
        raise SonantError(f"{path} is XML, but not a transcript of Transcriber's. Check the path.")
    names = {person.get("id"): person.get("name") for person in root.iter("Speaker")}
    tiers: dict[str, Tier] = {}
    for turn in root.iter("Turn"):
        speakers = [names.get(key) or key for key in turn.get("speaker", "").split()]
        numbered = {str(number): name for number, name in enumerate(speakers, start=1)}
        spans = _split_turn(turn)
        ends = [start for start, _ in spans[1:]] + [turn.get("endTime", "")]
        for (start, words_by_speaker), end in zip(spans, ends, strict=True):
            for number, words in (words_by_speaker or {"1": []}).items():
                speaker, where = numbered.get(number, ""), f"{path}, at {start} s"
                name = speaker or "speech"
                tier = tiers.setdefault(name, Tier(name, participant=speaker, is_transcript=True))
                try:
                    times = parse_seconds(start, "start"), parse_seconds(end, "end")
                    tier.segments.append(Segment(*times, " ".join(words), where, speaker))
                except ValueError as error:
                    tier.problems.append(Problem("", where, str(error), text=" ".join(words)))
    link = MediaLink((*filter(None, [root.get("audio_filename")]), path.stem))
    return [AnnotationDocument([link], list(tiers.values()))]


def _split_turn(turn: ElementTree.Element) -> list[_SyncSpan]:
    """Split a turn at its `Sync` marks. In overlapping speech, `Who` marks say who is speaking."""
    first_words = (turn.text or "").split()
    spans: list[_SyncSpan] = [(turn.get("startTime", ""), {})]
    if first_words:
        spans[0][1]["1"] = first_words
    number = "1"
    for mark in turn:
        words = (mark.tail or "").split()
        if mark.tag == "Sync":
            if mark is turn[0] and not first_words:
                spans.clear()  # It repeats the start of the turn.
            spans.append((mark.get("time", ""), {}))
        elif mark.tag == "Who":
            number = mark.get("nb", "")
        elif mark.tag == "Event" and mark.get("desc", "").lower() in _UNINTELLIGIBLE_EVENTS:
            is_alone = mark.get("extent", "instantaneous") == "instantaneous"
            words = ["xxx", *words] if is_alone else words
        if words:
            spans[-1][1].setdefault(number, []).extend(words)
    return spans
