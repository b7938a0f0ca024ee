import pytest

import sonant
from sonant.lm.kneser_ney import NgramSettings, estimate
from sonant.recognition.listening import Heard
from sonant.recognition.model_file import load_model
from sonant.recognition.weighing import Case, Tuner
from sonant.search.base import Greedy
from sonant.search.beam import Beam
from sonant.search.emissions import Emissions, FrameScores
from sonant.search.language import Language
from tests.helpers import (
    LETTER_SECONDS,
    PAUSE_SECONDS,
    events,
    posteriors,
    speak,
    tiny_model,
    train,
    write_text,
)


@pytest.fixture(scope="module")
def phones(corpus, tmp_path_factory):
    """Its lexicon lacks a word of the transcripts, and one of the text."""
    folder = tmp_path_factory.mktemp("phones")
    entries = (f"{word.upper()}  {' '.join(word).upper()}" for word in ("ab", "cad", "dc", "a"))
    lexicon, text = write_text(folder / "lexicon", *entries), write_text(folder / "text", "Dab ab")
    run = train(corpus, folder / "run", lexicon=lexicon, lm_text=text, updates=240)
    lexicon.unlink(), text.unlink()
    return run


def test_a_lexicon_gives_words_with_times_and_costs_no_utterance(phones, corpus):
    assert (phones.path / "guessed.dict").read_text() == "bad\tB A D\ndab\tD A B\n"
    assert not (phones.path / "problems.jsonl").exists()
    for options in ({}, {"greedy": True}):
        result = sonant.evaluate(sonant.load(phones, **options), corpus)
        assert (result.scored_as, result.wer <= 5) == ("words", True)
    words = sonant.load(phones).transcribe(speak("bad dc"), sample_rate=16_000).words
    starts = [PAUSE_SECONDS, 2 * PAUSE_SECONDS + 3 * LETTER_SECONDS]
    assert [word.start for word in words] == pytest.approx(starts, abs=0.2)


def test_new_words_are_guessed_for_boosting_and_aligning(phones, caplog):
    recognizer, audio = sonant.load(phones, boost=["abad"]), speak("dc abad")
    assert "abad (A B A D)" in caplog.text
    assert recognizer.transcribe(audio, sample_rate=16_000).text == "dc abad"
    words = sonant.load(phones).align(audio, "Dc, abad.", sample_rate=16_000).words
    assert [(word.matched, len(word.tokens)) for word in words] == [(True, 2), (True, 4)]


def test_a_corrected_pronunciation_reaches_alignment_and_digits_are_never_guessed(
    phones, corpus, tmp_path
):
    lexicon = write_text(tmp_path / "lexicon", "xyz D C B")
    tuned = sonant.tune(phones, corpus, lexicon=lexicon, out=tmp_path / "new.sonant").model
    words = sonant.load(tuned).align(speak("dcb a"), "xyz 7", sample_rate=16_000).words
    assert [[token.word for token in word.tokens] for word in words] == [["D", "C", "B"], []]


def test_the_case_of_phones_is_never_changed(corpus, tmp_path):
    lexicon = write_text(tmp_path / "lexicon", "ab A B", "cad C A D")
    settings = {"model.heads.ctc.units.writes": "phones", "model.decode.search": "beam"}
    run = train(corpus, tmp_path / "run", settings, lexicon=lexicon, updates=150)
    assert sonant.load(run).transcribe(speak("cad"), sample_rate=16_000).text == "C A D"


def test_the_lm_is_kept_only_if_it_helps(corpus, trained, tmp_path):
    assert events(trained, "valid", set="valid", head="ctc")[-1]["wer"] == 0
    assert load_model(trained).lm is None
    weak = train(corpus, tmp_path, updates=35)
    [plain], [decoded] = (
        events(weak, name, head="ctc", set="valid") for name in ("valid", "decoded")
    )
    assert decoded["wer"] < plain["wer"]
    with_lm, greedy = (
        sonant.evaluate(sonant.load(weak, greedy=one), corpus) for one in (False, True)
    )
    assert with_lm.wer < greedy.wer


def test_validation_can_use_the_decoder_and_the_lm_can_be_left_out(corpus, tmp_path):
    decoded = train(corpus, tmp_path / "a", {"validation.decoder": True}, updates=24)
    plain = train(corpus, tmp_path / "b", {"lm.enabled": False}, updates=24)
    first, second = (events(run, "valid", head="ctc")[0] for run in (decoded, plain))
    assert (first["loss"] == second["loss"], first["cer"] != second["cer"]) == (True, True)
    assert load_model(plain).lm is None


def test_a_bad_text_is_refused_before_any_training(corpus, tmp_path):
    with pytest.raises(sonant.SonantError, match="has no text"):
        train(corpus, tmp_path / "run", lm_text=write_text(tmp_path / "empty"), updates=10**6)


@pytest.mark.parametrize(("reference", "is_heavier"), [("a b", True), ("a a", False)])
def test_the_tuner_moves_the_weight_the_way_that_helps(reference, is_heavier):
    head = (model := tiny_model()).text_head()
    lm = estimate([["a", "b"]] * 9 + [["b", "a"]], NgramSettings()).model
    gain = 1.6 * (lm.score(["a", "b"]).sum() - lm.score(["a", "a"]).sum())
    odds = 2.718 ** (gain * (1.2 if is_heavier else 0.8))
    frames = posteriors(" ab", *"a ", {"a": odds / (1 + odds), "b": 1 / (1 + odds)}, floor=1e-12)
    head.scorer = lambda taps: FrameScores([Emissions(frames)])
    tuner = Tuner(model, head, Language(head.units, head.spelling.policy, lm))
    tuner.cases.append(Case("u", reference, Heard(1.0, [(0.0, 1.0)], [*tuner.hear({}, [1.0])])))
    best = tuner.tune(Beam())
    assert (best.scores.wer, best.search.lm_weight > 1.6) == (0, is_heavier)
    assert tuner.score(Greedy()).scores.wer == 50 * is_heavier


@pytest.mark.parametrize("has_text", [False, True])
def test_on_a_tie_only_the_users_own_text_keeps_the_lm(trained, corpus, tmp_path, has_text):
    text = [write_text(tmp_path / "text", "dab ab")] * has_text
    settings = {"optimizer.lr": 0}
    run = train(corpus, tmp_path / "run", settings, init=trained.path, lm_text=text, updates=1)
    assert events(run, "valid")[-1]["wer"] == 0
    assert bool(load_model(run).lm) == has_text
