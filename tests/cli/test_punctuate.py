"""`--punctuate`, and how `train` and `tune` teach it."""

import json
from dataclasses import replace

import pytest

import sonant as library
from sonant.audio.io import Audio
from sonant.model.io import load_model, save_model
from sonant.recognition.transcript import Transcript, Word
from sonant.recognition.weight_search import DecoderTuner
from tests.helpers import (
    make_corpus,
    speak_long,
    spoken_file,
    streamed,
    train,
    with_punctuator,
    write_table,
    write_text,
    written_tones,
)


def written_corpus(folder):
    rows = make_corpus(folder, 30, test=4, seed=5)
    for row in rows:
        row.update(text=f"{row['text'].capitalize()}.", split=row["split"].replace("test", "dev"))
    write_table(folder / "metadata.csv", rows)
    return folder


@pytest.fixture(scope="module")
def model(trained, tmp_path_factory):
    return with_punctuator(trained, tmp_path_factory.mktemp("punctuated")).path


@pytest.fixture
def clip(tmp_path):
    (path := tmp_path / "clip.wav").write_bytes(spoken_file("bad ab cad"))
    return path


@pytest.mark.parametrize("kind", ["txt", "jsonl", "ctm", "srt", "vtt", "textgrid", "elan"])
def test_every_format_changes_only_in_how_words_are_written(sonant, model, clip, kind):
    _, plain, _ = sonant("transcribe", model, clip, "--format", kind)
    _, written, _ = sonant("transcribe", model, clip, "--format", kind, "--punctuate")
    assert "Bad," in written and "Cad." in written
    if kind != "elan":  # It has the time at which it was written.
        assert written.replace("Bad,", "bad").replace("Cad.", "cad") == plain


def test_alternatives_are_punctuated_and_scores_do_not_move(model, corpus):
    plain, written = (library.load(model, punctuate=p, search={"nbest": 3}) for p in (False, True))
    others = written.transcribe(spoken_file("dead ab")).alternatives
    assert others and all(hyp.text[0].isupper() and hyp.text[-1] in ".?" for hyp in others)
    assert library.evaluate(plain, corpus).cer == library.evaluate(written, corpus).cer


def test_a_folder_of_results_is_written_again(sonant, model, clip, tmp_path):
    for flags, expected in (((), "bad ab cad"), (("--punctuate",), "Bad, ab Cad.")):
        sonant("transcribe", model, clip, "--out", "results", *flags)
        assert (tmp_path / "results/clip.txt").read_text().strip() == expected


def test_a_stream_punctuates_its_final_results_as_its_file_does(streaming, tmp_path):
    recognizer = library.load(with_punctuator(streaming, tmp_path).path, punctuate=True)
    samples, _ = speak_long([["cad", "ab"], ["dc"]], pause=1)
    results = streamed(recognizer, samples)
    assert [result.text for result in results if result.is_final] == ["Cad ab.", "Dc?"]
    assert all(result.text.islower() for result in results if result.text and not result.is_final)
    assert recognizer.transcribe(Audio(samples, 16_000).encode()).text == "Cad ab. Dc?"


def test_chinese_has_no_space_after_a_mark():
    words = tuple(Word(text, 0, 1, 1) for text in ("你好，", "世界。", "OK", "好"))
    assert Transcript(words, 1).text == "你好，世界。 OK 好"


def test_a_model_that_has_not_learned_them_is_taught_by_tune(sonant, trained, corpus, clip):
    status, _, message = sonant("transcribe", trained.path, clip, "--punctuate")
    assert status == 2 and "sonant tune MODEL DATA [--lm-text TEXT]" in message
    assert json.loads(sonant("info", trained.path, "--json")[1])["punctuation"] is None
    text = write_text(clip.parent / "text.txt", *written_tones())
    assert sonant("tune", trained.path, corpus, "--lm-text", text, "--out", "new.sonant")[0] == 0
    assert sonant("transcribe", "new.sonant", clip, "--punctuate")[1] == "Bad, ab Cad.\n"
    assert (
        "With --punctuate, it writes capitals and the marks . ? ,"
        in sonant("info", "new.sonant")[1]
    )


def test_tune_stores_them_without_a_harmful_lm_but_never_beside_a_leaky_one(
    trained, tmp_path, monkeypatch
):
    tune = DecoderTuner.tune

    def reject(*arguments, **options):
        best, greedy, _, summary = tune(*arguments, **options)
        return best, greedy, False, summary

    monkeypatch.setattr(DecoderTuner, "tune", reject)
    data, model = written_corpus(tmp_path / "data"), load_model(trained.model_path)
    model.lm = None
    save_model(model, path := tmp_path / "model.sonant")
    tuned = load_model(library.tune(path, data, out=tmp_path / "new.sonant").model)
    assert tuned.punctuator and not tuned.lm
    model.lm = load_model(trained.model_path).lm
    save_model(model, path)
    monkeypatch.setattr(  # Screening changes this LM.
        "sonant.recognition.tuning._prepare_lm",
        lambda language, *_: replace(language, lm=replace(language.lm)),
    )
    assert library.tune(path, data, out=tmp_path / "leaky.sonant").model is None


def test_training_learns_them_from_its_own_transcripts_alone(tmp_path):
    data = written_corpus(tmp_path / "data")
    rows = make_corpus(valid := tmp_path / "valid", 4, seed=1)
    write_table(valid / "metadata.csv", [row | {"text": "A Dab!"} for row in rows])
    run = train(data, tmp_path / "run", valid=valid, updates=1)
    for path in (run.model_path, *run.path.glob("checkpoints/*.sonant")):
        punctuator = load_model(path).punctuator
        assert str(punctuator) == "capitals and the marks ." and "dab" not in punctuator.words
    private = train(data, tmp_path / "private", {"lm.enabled": False}, updates=1)
    assert load_model(private.model_path).punctuator is None


def test_adapting_to_a_new_letter_keeps_them(model, tmp_path):
    (said := tmp_path / "said.wav").write_bytes(spoken_file("dead"))
    options = {"tolerance": float("inf"), "updates": 1, "quiet": True}
    library.adapt(model, audio=said, text="Dead!", out=tmp_path / "new.sonant", **options)
    assert load_model(tmp_path / "new.sonant").punctuator.marks == [".", "?", ","]
