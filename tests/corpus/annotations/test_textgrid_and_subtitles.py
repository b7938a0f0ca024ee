"""Praat's trigraphs, damaged cues, and text that is written and read back."""

import html
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sonant.corpus.annotations.subtitles import read_subtitles
from sonant.corpus.annotations.textgrid import read_textgrid
from sonant.corpus.annotations.tiers import Segment
from sonant.corpus.annotations.writers import format_srt, format_textgrid, format_vtt
from sonant.utils.errors import SonantError
from tests.corpus.annotating import read, textgrid, texts


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r"\sh\swp\^h \nga\:f", "ʃəpʰ ŋaː"),
        (r"""m\u"de \c,a \l/\o'd\z'""", "müde ça łódź"),
        (r"\ef\~^ t\lis ma\-5\-1", "ɛ\u0303 t\u0361s ma˥˩"),
        (r"50\%  \bssw", "50% \\sw"),
        (r"a\qq \\ng b\ ", "a\\qq \\ŋ b\\"),
    ],
)
def test_trigraphs_are_decoded_as_praat_does(tmp_path, typed, meant):
    assert texts(read(tmp_path, {"a.TextGrid": textgrid({"ipa": [(typed, 0, 1)]})})) == [meant]


PIECES = [
    "\\",
    "sw",
    "bs",
    "n",
    "N",
    "h",
    "p1",
    '"',
    "ə",
    "%",
    "{",
    "}",
    "<i>",
    "&amp;",
    "-->",
    " ",
]
TEXTS = st.lists(st.sampled_from([*PIECES, "1", "NOTE", "item ["]), min_size=1).map("".join)


@given(st.lists(TEXTS.map(lambda text: " ".join(text.split())).filter(bool), max_size=3))
def test_written_text_reads_back_the_same(labels):
    segments = [Segment(i + 0.5, i + 1.25, text) for i, text in enumerate(labels)]
    for [annotation] in (
        read_textgrid(Path("a"), format_textgrid({"tx": segments}, 9)),
        read_subtitles(Path("a.srt"), format_srt(segments)),
        read_subtitles(Path("a.vtt"), format_vtt(segments)),
    ):
        [tier] = annotation.tiers
        actual = [Segment(item.start, item.end, item.text) for item in tier.segments if item.text]
        assert (actual, tier.problems) == (segments, [])


def test_written_subtitles_have_no_live_markup():
    cues = [Segment(0, 1, "<b>{\\an8}")]
    assert "<b" not in format_srt(cues) and "{\\" not in format_srt(cues) + format_vtt(cues)
    assert html.escape("<b>") in format_vtt(cues)


@pytest.mark.parametrize(
    "timing",
    ["00:00:03,000 - 00:00:04,000\n", "00:00:03,000 → 00:00:04,000\n", "00:00:03,000 -->\n", ""],
)
def test_a_cue_with_a_damaged_timing_is_reported_and_joins_no_other(tmp_path, timing):
    cues = f"1\n0:01,0 --> 0:02,0\none\n\n2\n{timing}lost\n\n3\n0:05,0 --> 0:06,0\nthree\n"
    corpus = read(tmp_path, {"a.srt": f"My film\n\n{cues}"})
    assert texts(corpus) == ["one", "three"]
    assert [(problem.where[-2:], problem.text) for problem in corpus.problems] == [(":8", "lost")]
    assert [entry.where[-2:] for entry in corpus.skipped] == [":1"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"ooBinaryFile\x08TextGrid\0\0\0\0", "binary form"),
        ('"Praat chronological TextGrid text file"\n0 1\n', "long or short form"),
    ],
)
def test_praats_other_forms_are_named(tmp_path, content, cause):
    with pytest.raises(SonantError, match=cause):
        read(tmp_path, {"a.TextGrid": content})
