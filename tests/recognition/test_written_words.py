"""Models that write capitals and punctuation themselves, on planted posteriors."""

import numpy as np
import pytest

from sonant.model.model import Model, ModelSettings
from sonant.recognition.alignment import TimedEmissions, align_each
from sonant.recognition.decoding import TranscriptDecoder
from sonant.search.scorers import Emissions, FrameScores
from sonant.text.orthography import infer_policy
from tests.helpers import posteriors

SYMBOLS = " abcABC.,:¿"
KEPT = {"case": "keep", "punctuation": "keep", "version": 2, "capital_prefixes": ["Ab"]}


def make_model(**text):
    document = {"encoder": {"width": 16, "layers": 1}, "heads": {"ctc": "ctc"}, "text": KEPT | text}
    return Model(ModelSettings.parse(document), {"ctc": {"symbols": list(SYMBOLS)}})


def in_frames(result, model):
    step = model.text_head().frame_seconds
    return [(word.word, round(word.start / step), round(word.end / step)) for word in result.words]


def decode(frames, options=None, **text):
    model = make_model(**text)
    decoder = TranscriptDecoder.from_options(model, model.text_head(), **(options or {}))
    [result] = decoder(FrameScores([Emissions(posteriors(SYMBOLS, *frames))]), [99.0])
    return in_frames(result, model)


@pytest.mark.parametrize("options", [{}, {"beam": 4}])
def test_a_mark_in_a_pause_does_not_stretch_its_word(options):
    assert decode("Ab_____. ¿____Ca__,", options) == [("Ab.", 0, 2), ("¿Ca,", 14, 16)]


def test_a_mark_that_is_a_letter_or_a_word_keeps_its_time():
    assert decode("ab_:__. _,", final_marks=":") == [("ab:.", 0, 4), (",", 9, 10)]


def test_a_mark_does_not_stretch_an_aligned_word(monkeypatch):
    model, table = make_model(), posteriors(SYMBOLS, *"Ab_____. _Ca__.")
    step = model.text_head().frame_seconds
    planted = TimedEmissions(Emissions(table), step * np.arange(len(table)), step, 99.0)
    monkeypatch.setattr(
        "sonant.recognition.alignment.compute_emissions", lambda *_: iter([planted])
    )
    [result] = align_each(model, model.text_head(), [(b"", "Ab. Ca.")], None)
    assert in_frames(result, model) == [("Ab.", 0, 2), ("Ca.", 10, 12)]


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ("caBa", [("caba", 0, 4)]),
        ("CABa", [("Caba", 0, 4)]),
        ([{"a": 0.6, "A": 0.4}, "A", "b"], [("Ab", 0, 3)]),
        ("cab.___Bac", [("cab.", 0, 3), ("Bac", 7, 10)]),
        ("AbCa", [("AbCa", 0, 4)]),
    ],
)
def test_a_stray_capital_is_lowered_or_begins_a_word(frames, expected):
    assert decode(frames) == expected


def test_capitals_stay_in_a_hotword_and_where_they_are_letters():
    assert decode("caBa", {"boost": ["caBa"]}) == [("caBa", 0, 4)]
    assert decode("caBa", capital_prefixes=None) == [("caBa", 0, 4)]


def test_the_transcripts_say_where_a_capital_may_stand():
    def prefixes(*texts):
        return infer_policy([*texts, *["We met them."] * 200], {"case": "keep"}).capital_prefixes

    assert prefixes("Jean-Luc O'Neil") == ()
    assert prefixes("McCoy speaks isiZulu.") == ("Mc", "isi")
    assert prefixes(*["uThemba eGoli kwaZulu"] * 20) is None
    assert infer_policy(["McCoy"]).capital_prefixes is None
