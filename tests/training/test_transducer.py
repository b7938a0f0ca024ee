"""Whole runs of transducers."""

import numpy as np
import pytest

import sonant
from tests.helpers import LETTER_SECONDS, PAUSE_SECONDS, recipe, speak, tiny_lm, train, write_text

SMALL = {"model.heads.transducer.decoder.width": 32, "precision": "float32"}
RATE = {"sample_rate": 16_000}


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    return train(corpus, tmp_path_factory.mktemp("run"), SMALL, preset="transducer", updates=300)


@pytest.mark.parametrize("options", [{"greedy": True}, {"beam": 4}, {"head": "ctc"}], ids=str)
def test_it_has_learned_whichever_way_it_decodes(run, corpus, options):
    assert sonant.evaluate(sonant.load(run, **options), corpus).wer <= 10


def test_an_lstm_learns_on_the_whole_lattice_with_no_help_from_ctc(corpus, tmp_path):
    settings = {"model.heads.transducer": {"decoder": {"kind": "lstm", "width": 32}, "band": 0}}
    settings["losses"] = {"transducer": 1, "ctc": None, "intermediate": None}
    run = train(corpus, tmp_path, settings, preset="transducer", updates=400)
    assert sonant.evaluate(sonant.load(run, greedy=True), corpus).wer <= 15


def test_times_alternatives_boosting_a_lexicon_and_a_neural_lm(run, tmp_path):
    def heard(text, **options):
        return sonant.load(run, **options).transcribe(speak(text), **RATE)

    starts = PAUSE_SECONDS * np.arange(1, 4) + LETTER_SECONDS * np.array([0, 3, 5])
    assert [one.start for one in heard("cad ab dc", beam=4).words] == pytest.approx(starts, abs=0.2)
    assert len(heard("cad ab", search={"nbest": 3, "threshold": 50}).alternatives) == 2
    assert heard("cad dc", boost=["cab"], search={"boost": 4, "threshold": 50}).text == "cab dc"
    lexicon = write_text(tmp_path / "words", "cab", "dc")
    assert heard("cad dc", lexicon=lexicon, search={"threshold": 50}).text in ("cab dc", "dc dc")
    tiny_lm(tmp_path / "lm", " abcd")
    assert heard("cad dc", lm=tmp_path / "lm").text == "cad dc"
    assert all(one.matched for one in sonant.load(run).align(speak("ab"), "ab", **RATE).words)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decoder": "transformer"}, "an lstm or a stateless"),
        ({"decoder": {"kind": "lstm", "attention": "dot"}}, "nothing to attend to"),
        ({"band": 1}, "no room"),
        ({"band": 0, "simple_weight": 1}, "no simple joiner"),
    ],
)
def test_mistakes_are_explained(settings, message):
    with pytest.raises(sonant.SonantError, match=message):
        recipe({"model.heads.transducer": settings}, "transducer")
