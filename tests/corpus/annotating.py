"""Small ELAN files and TextGrids, written by hand so that they can be as odd as real ones."""

import itertools
from xml.sax.saxutils import escape, quoteattr

from sonant.corpus.options import Reading
from sonant.corpus.reader import read_corpus
from tests.corpus.writers import textgrid_text


def link(url, offset=None, mime="audio/x-wav", relative=None):
    fields = {"MEDIA_URL": url, "MIME_TYPE": mime}
    return fields | {"TIME_ORIGIN": offset, "RELATIVE_MEDIA_URL": relative}


def element(tag, fields, content=""):
    pairs = (
        f" {key}={quoteattr(str(value))}" for key, value in fields.items() if value is not None
    )
    return f"<{tag}{''.join(pairs)}>{content}</{tag}>\n"


def annotation(kind, text, **fields):
    return element("ANNOTATION", {}, element(kind, fields, element("ANNOTATION_VALUE", {}, text)))


def eaf(tiers, links=("talk.wav",), about=None, more=""):
    """Each tier is a list of (text, start, end) in milliseconds. A time that is a tuple names a
    slot that has no time. `about` has further attributes of each tier."""
    slots, written, numbers = {}, [], itertools.count(1)
    for name, rows in tiers.items():
        cells = [
            annotation(
                "ALIGNABLE_ANNOTATION",
                escape(text),
                ANNOTATION_ID=f"a{next(numbers)}",
                TIME_SLOT_REF1=slots.setdefault(start, f"ts{len(slots)}"),
                TIME_SLOT_REF2=slots.setdefault(end, f"ts{len(slots)}"),
            )
            for text, start, end in rows
        ]
        fields = {"TIER_ID": name, **(about or {}).get(name, {})}
        written.append(element("TIER", fields, "".join(cells)))
    order = "".join(
        element(
            "TIME_SLOT",
            {"TIME_SLOT_ID": slot, "TIME_VALUE": None if isinstance(time, tuple) else time},
        )
        for time, slot in slots.items()
    )
    media = "".join(
        element("MEDIA_DESCRIPTOR", link(fields) if isinstance(fields, str) else fields)
        for fields in links
    )
    parts = element("HEADER", {}, media) + element("TIME_ORDER", {}, order) + "".join(written)
    return element("ANNOTATION_DOCUMENT", {}, parts + more)


def textgrid(tiers, long=True):
    """Each tier is a list of (text, start, end) in seconds."""
    text = "\n".join(textgrid_text(tiers, long)) + "\n"
    return text.replace("item [1]:", "item []:\nitem [1]:")


def read(root, files, **options):
    """Write the files and read the folder. `None` stands for a recording that is never opened."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content or b"")
    return read_corpus(root, reading=Reading(**options))


def texts(corpus):
    return [utterance.text for utterance in corpus.utterances]
