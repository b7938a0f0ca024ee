"""Why sonant writes annotation files with pympi, praatio and pysubs2, but reads them itself.

Each case is one that sonant reads correctly and the library does not. Once a library gets all of
its cases right, it can replace our reader.
"""

from contextlib import suppress
from pathlib import Path

import pympi
import pysubs2
import pytest
from praatio.utilities.errors import ParsingError
from praatio.utilities.textgrid_io import parseTextgridStr

from sonant.corpus.annotations.elan import read_elan
from sonant.corpus.annotations.subtitles import read_subtitles
from sonant.corpus.annotations.textgrid import read_textgrid
from sonant.corpus.annotations.tiers import Segment
from sonant.corpus.annotations.writers import format_elan
from sonant.utils.errors import SonantError
from tests.corpus.annotating import textgrid


def rows(annotations):
    return [(item.text, item.start, item.end) for item in annotations[0].tiers[0].segments]


@pytest.mark.parametrize(
    ("old", "new"), [('"3000"', '"3000.0"'), ("xsi:noNamespaceSchemaLocation", "SCHEMA")]
)
def test_pympi_loses_a_file_over_one_attribute(tmp_path, old, new):
    path, tiers = tmp_path / "a.eaf", {"tx": [Segment(1, 2, "a"), Segment(3, 4, "b")]}
    path.write_text(format_elan(tiers, None, tmp_path).replace(old, new))
    assert rows(read_elan(path, path.read_text())) == [("a", 1, 2), ("b", 3, 4)]
    with pytest.raises((KeyError, ValueError)):
        pympi.Eaf(path)


def praatio_rows(text):
    with suppress(ParsingError):
        entries = parseTextgridStr(text)["tiers"][0]["entries"]
        return [(label, float(start), float(end)) for start, end, label in entries]


@pytest.mark.parametrize(
    ("intervals", "long", "spacing"),
    [
        ([("a", -0.5, 1)], True, "\n"),
        ([("a", 5e-05, 1)], True, "\n"),
        ([("the item [unclear]", 0, 1)], True, "\n"),
        ([("a", 0, 1), ("b", 1, 2)], False, "\n\n"),
    ],
)
def test_praatio_misreads_textgrids_that_praat_opens(intervals, long, spacing):
    text = textgrid({"tx": intervals}, long).replace('"a"\n', f'"a"{spacing}')
    assert rows(read_textgrid(Path("a"), text)) == intervals != praatio_rows(text)


def test_praatio_does_not_notice_a_truncated_file():
    text = textgrid({"tx": [("a", 0, 1), ("b", 1, 2)]}).partition("intervals [2]")[0]
    assert praatio_rows(text) == [("a", 0, 1)]
    with pytest.raises(SonantError, match=r"a:\d+: .*ends"):
        read_textgrid(Path("a"), text)


CUE = "00:00:01.000 --> 00:00:02.000\nhello\n"


@pytest.mark.parametrize(
    ("kind", "text", "first"),
    [
        ("vtt", f"WEBVTT\n\n{CUE}\nNOTE check this\n", "hello"),
        ("vtt", f"WEBVTT\n\n{CUE}\nsecond-cue\n{CUE}", "hello"),
        ("vtt", f"WEBVTT\n\n{CUE}<00:00:01.200>to <00:00:01.500>you\n", "hello to you"),
        ("srt", f"1\n{CUE}1984\n", "hello 1984"),
        ("srt", f"1\n{CUE}\n2\n00:00:03,000 --> 00:00:04\nbye\n", "hello"),
    ],
)
def test_pysubs2_misreads_the_text_of_cues(kind, text, first):
    library_text = " ".join(pysubs2.SSAFile.from_string(text, kind)[0].plaintext.split())
    assert rows(read_subtitles(Path(f"a.{kind}"), text))[0][0] == first != library_text
