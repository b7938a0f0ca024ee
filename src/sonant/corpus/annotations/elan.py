"""ELAN's `.eaf` files."""

import re
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

from sonant.corpus.annotations.base import Annotation, Segment
from sonant.corpus.utterance import Problem
from sonant.errors import SonantError

_Slots = tuple[str, str]


def read_elan(path: Path, text: str) -> list[Annotation]:
    if "<!ENTITY" in text:  # ELAN writes none, and they can make a small file stand for a huge one.
        raise SonantError(f"{path} defines XML entities. Open it in ELAN and save it again.")
    try:
        root = ElementTree.fromstring(re.sub(r"^\s*<\?xml[^>]*>", "", text))
        return [_annotation(path, root)]
    except ElementTree.ParseError as error:
        where = f"{path}:{error.position[0]}"
        raise SonantError(f"{where}: this is not whole XML. Save it again from ELAN.") from None
    except (KeyError, ValueError, OverflowError) as error:
        raise SonantError(f"{path} is not as ELAN writes it ({error!r}). Save it again.") from None


def _annotation(path: Path, root: ElementTree.Element) -> Annotation:
    media = root.findall("HEADER/MEDIA_DESCRIPTOR")
    main = min(
        media, key=lambda one: not one.get("MIME_TYPE", "").startswith("audio"), default=None
    )
    names, origin = [path.stem], 0.0
    if main is not None:
        links = [main.get("RELATIVE_MEDIA_URL", ""), main.get("MEDIA_URL", "")]
        paths = [unquote(re.sub(r"^file:(//)?", "", link)) for link in links if link]
        names = [*paths[:1], *(re.split(r"[/\\]", one)[-1] for one in paths), *names, *paths]
        origin = int(main.get("TIME_ORIGIN", 0)) / 1000  # Where in the file the timeline starts.
    times = {
        slot.attrib["TIME_SLOT_ID"]: origin + int(slot.attrib["TIME_VALUE"]) / 1000
        for slot in root.iterfind("TIME_ORDER/TIME_SLOT")
        if "TIME_VALUE" in slot.attrib
    }
    by_id = {one.attrib["ANNOTATION_ID"]: one for one in root.iterfind("TIER/ANNOTATION/*")}
    annotation = Annotation(names)
    for tier in root.iterfind("TIER"):
        name, speaker = tier.attrib["TIER_ID"], tier.get("PARTICIPANT", "")
        # Symbolic subdivisions share their parent's slots, and so join into one text.
        texts: dict[_Slots, tuple[str, list[str]]] = {}
        for one in tier.iterfind("ANNOTATION/*"):
            words = (one.findtext("ANNOTATION_VALUE") or "").split()
            texts.setdefault(_slots(one, by_id), (one.attrib["ANNOTATION_ID"], []))[1].extend(words)
        segments = annotation.tiers.setdefault(name, [])
        following = {start: end for start, end in texts}  # noqa: C416
        ends = set(following.values())
        for (start, end), (number, words) in texts.items():
            where = f"{path}:{name}:{number}"
            if start not in times:
                if words and start not in ends:
                    reason = "it has no start time. Align it in ELAN."
                    annotation.problems.append(Problem("", where, reason))
                continue
            while end not in times:  # Subdivisions that were never aligned join up too.
                slots = end, following.pop(end)
                words, end = words + texts[slots][1], slots[1]
            segments.append(Segment(times[start], times[end], " ".join(words), where, speaker))
    return annotation


def _slots(one: ElementTree.Element, by_id: dict[str, ElementTree.Element]) -> _Slots:
    for _ in range(100):
        if "ANNOTATION_REF" not in one.attrib:
            return one.attrib["TIME_SLOT_REF1"], one.attrib["TIME_SLOT_REF2"]
        one = by_id[one.attrib["ANNOTATION_REF"]]
    raise ValueError("its annotations refer to each other in a circle")
