import pytest
import soundfile

import sonant
from sonant.audio.io import AudioSpan
from sonant.corpus.utterance import Utterance
from sonant.lm.arpa import write_arpa
from sonant.lm.ngram import NgramSettings, train_ngram
from sonant.model.io import load_model
from sonant.recognition.inference import SegmentOutputs
from sonant.recognition.weight_search import DecoderTuner
from sonant.search.base import GreedySettings
from sonant.search.beam import BeamSettings
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import Emissions, FrameScores
from tests.helpers import (
    LETTER_SECONDS,
    PAUSE_SECONDS,
    WORDS,
    events,
    posteriors,
    speak,
    tiny_model,
    train,
    write_table,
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


def test_the_lm_is_kept_on_a_tie_and_helps_a_weak_model(corpus, trained, tmp_path):
    assert events(trained, "valid", set="valid", head="ctc")[-1]["wer"] == 0
    assert load_model(trained).lm
    weak = train(corpus, tmp_path, updates=35)
    [plain], [decoded] = (
        events(weak, name, head="ctc", set="valid") for name in ("valid", "decoded")
    )
    assert decoded["wer"] < plain["wer"]
    with_lm, greedy = (
        sonant.evaluate(sonant.load(weak, greedy=flag), corpus) for flag in (False, True)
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
    lm = train_ngram([["a", "b"]] * 9 + [["b", "a"]], NgramSettings()).model
    gain = 1.6 * (lm.score(["a", "b"]).sum() - lm.score(["a", "a"]).sum())
    odds = 2.718 ** (gain * (1.2 if is_heavier else 0.8))
    frames = posteriors(" ab", *"a ", {"a": odds / (1 + odds), "b": 1 / (1 + odds)}, floor=1e-12)
    head.scorer = lambda taps: FrameScores([Emissions(frames)])
    tuner = DecoderTuner(model, head, SearchLexicon(head.units, head.spelling.policy, lm))
    segments = SegmentOutputs(1.0, [(0.0, 1.0)], [*tuner.add_batch({}, [1.0])])
    tuner.add_utterance(Utterance("u", AudioSpan.of(b""), reference), segments)
    best = tuner.tune(BeamSettings()).best
    assert (best.scores.wer, best.search.lm_weight > 1.6) == (0, is_heavier)
    assert tuner.evaluate(GreedySettings()).scores.wer == 50 * is_heavier


SECRETS = ["ab cad dc bad a", "dc a ab bad cad", "bad dc cad a ab"]
NEW_WORDS = ["dab", "cab", "abd", "bac", "dca"]


@pytest.fixture(scope="module")
def confidential(tmp_path_factory):
    """Each long training sentence has two takes, and each validation sentence has a new word."""
    folder = tmp_path_factory.mktemp("confidential")
    texts = {"train": [*SECRETS * 2, *WORDS], "valid": [f"ab {word} dc a" for word in NEW_WORDS]}
    rows = []
    for split, sentences in texts.items():
        for text in sentences:
            soundfile.write(folder / f"{len(rows)}.wav", speak(text, seed=len(rows)), 16_000)
            rows.append({"file_name": f"{len(rows)}.wav", "text": text, "split": split})
    write_table(folder / "metadata.csv", rows)
    return folder, [row["text"] for row in rows]


def holds_a_secret(model):
    lm = model.lm
    ngrams = [()]
    for parent, word in zip(lm.parents[1:], lm.tables.word[1:], strict=True):
        ngrams.append((*ngrams[parent], lm.words[word]))
    chains = (["<s>", *secret.split(), "</s>"] for secret in SECRETS)
    return any(set(ngrams) >= set(zip(c, c[1:], c[2:], strict=False)) for c in chains)


@pytest.mark.parametrize("source", ["nothing", "corpus", "text", "arpa", "words"])
def test_the_stored_model_has_no_training_sentence_and_no_held_out_word(
    trained, confidential, tmp_path, source
):
    data, texts = confidential
    text, arpa = write_text(tmp_path / "text", *texts), tmp_path / "lm.arpa"
    write_arpa(train_ngram(map(str.split, texts), NgramSettings()).model, arpa)
    words = write_text(tmp_path / "words", *dict.fromkeys(" ".join(texts).split()))
    settings, options = {
        "nothing": ({}, {}),
        "corpus": ({"lm.text": [str(data)]}, {"lm_text": data}),
        "text": ({"lm.text": [str(text)]}, {"lm_text": text}),
        "arpa": ({"lm.file": str(arpa)}, {"lm": arpa}),
        "words": ({"lm.lexicon": str(words)}, {"lexicon": words}),
    }[source]
    run = train(
        data, tmp_path / "run", settings | {"optimizer.lr": 0}, init=trained.path, updates=1
    )
    tuned = sonant.tune(run, data, out=tmp_path / "tuned.sonant", **options).model
    for model in map(load_model, (run, tuned)):
        assert (holds_a_secret(model), model.lm.transcript_ngrams) == (False, "shared")
        assert model.lm.words[3:] == list(model.lexicon or sorted(WORDS)) == sorted(WORDS)


def test_every_ngram_is_kept_on_request_and_tuning_takes_them_out_again(
    trained, confidential, tmp_path
):
    data, settings = confidential[0], {"lm.all_ngrams": True, "optimizer.lr": 0}
    run = train(data, tmp_path / "run", settings, init=trained.path, updates=1)
    assert (holds_a_secret(load_model(run)), load_model(run).lm.transcript_ngrams) == (True, "all")
    assert not holds_a_secret(load_model(sonant.tune(run, data).model))
    assert holds_a_secret(load_model(sonant.tune(run, data, all_ngrams=True).model))


@pytest.mark.parametrize("listed", [WORDS, [*WORDS, *NEW_WORDS]], ids=["guessed", "listed"])
def test_a_phone_model_cannot_write_the_words_that_only_validation_has(
    confidential, tmp_path, caplog, listed
):
    lexicon = write_text(tmp_path / "lexicon", *(f"{word} {' '.join(word)}" for word in listed))
    run = train(confidential[0], tmp_path / "run", lexicon=lexicon, updates=2)
    assert ("made from the corpus" in (run.path / "log.txt").read_text()) == ("dab" in listed)
    for inventory in load_model(run).inventories.values():
        assert {*inventory["lexicon"], *inventory["guessed"]} == set(WORDS)
