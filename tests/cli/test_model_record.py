"""A model knows what it was trained on, and gives away neither paths nor corrections."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import soundfile

from sonant import SonantError, adapt, evaluate, kshot, load, tune
from sonant.model.io import load_model
from tests.helpers import ROOT, WORDS, speak, train, write_table, write_text


@pytest.fixture
def moved(trained, corpus, tmp_path):
    """The model alone, and its training split with no name, split or order left as it was."""
    with (corpus / "metadata.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row.pop("split") == "train"][::-1]
    (folder := tmp_path / "moved").mkdir()
    for number, row in enumerate(rows):
        shutil.copy(corpus / row["file_name"], folder / f"clip{number}.wav")
        row["file_name"] = f"clip{number}.wav"
    write_table(folder / "metadata.csv", rows)
    return shutil.copy(trained.model_path, tmp_path / "copy.sonant"), folder


def test_eval_scores_training_data_only_on_request(sonant, moved, corpus):
    def counts(*arguments):
        line = json.loads(sonant("eval", moved[0], *arguments, "--json")[1])
        return [line[key] for key in ("utterances", "left_out", "trained_on", "validated_on")]

    assert counts(moved[1]) == [5, 55, 0, 5]
    assert counts(moved[1], "--include-training") == counts(f"{corpus}:train") == [60, 0, 55, 5]
    assert counts(corpus) == [12, 0, 0, 0]
    assert "55 more are left out" in sonant("eval", *moved)[1]
    assert evaluate(load(moved[0]), moved[1]).utterances == 5
    assert evaluate(load(moved[0]), moved[1], include_training=True).utterances == 60


def test_tune_takes_only_what_was_held_out(moved):
    assert tune(*moved).utterances == 5
    assert len(load_model(moved[0]).record.trained) == 55


def test_nothing_scores_or_tunes_on_training_data_alone(sonant, moved):
    model, data = moved
    held_out = set(evaluate(load(model), data, by="speaker").by["speaker"])
    where, before = f"--where=speaker!={','.join(held_out)}", Path(model).read_bytes()
    for command in (["eval"], ["tune"], ["kshot", "--group-by=speaker"]):
        status, _, err = sonant(*command, model, data, where)
        assert status == 2 and "trained on all of" in err
    assert Path(model).read_bytes() == before
    [unadapted, _] = kshot(model, data, group_by="speaker", shots=[1], draws=1, updates=1)
    assert unadapted.by_group.keys() == held_out


def test_a_copied_model_is_not_adapted_unchecked(sonant, moved):
    model, data = moved
    soundfile.write("a.wav", speak("cad ab dc bad"), 16_000)
    harm = ["--audio=a.wav", "--text=dc a cad ab", "--set=optimizer.lr=0.1", "--updates=5"]
    status, _, err = sonant("adapt", model, *harm, "--out=new")
    assert status == 2 and "--valid" in err
    for option in ("--valid", "--replay"):
        status, _, err = sonant("adapt", model, *harm, "--out=new", option, data)
        assert status == 1 and "validation WER would go" in err
    assert not [*Path().glob("*new*")]
    assert sonant("adapt", model, *harm, "--out=new", "--tolerance=inf")[0] == 0


def test_adapting_on_the_whole_corpus_keeps_its_validation_data_apart(trained, corpus, tmp_path):
    result = adapt(trained, corpus, out=tmp_path / "new", updates=1)
    record = load_model(result.model).record
    assert (len(record.trained), len(record.validated), record.scores[0].utterances) == (55, 5, 5)


def test_a_correction_is_recorded_but_stays_beside_the_model(sonant, trained, corpus, tmp_path):
    soundfile.write("secret-name.wav", speak("dc dc bad cad", seed=99), 16_000)
    correction = {"audio": "secret-name.wav", "text": "dc dc bad cad", "updates": 1}
    model = adapt(trained, out="new.sonant", **correction).model
    for private in (correction["text"], "secret-name", str(tmp_path), str(corpus)):
        assert private.encode() not in model.read_bytes()
        assert private in Path("new.sonant.private.json").read_text()
    write_table(
        tmp_path / "list.csv", [{"file_name": correction["audio"], "text": correction["text"]}]
    )
    with pytest.raises(SonantError, match="trained on all of"):
        evaluate(load(model), "list.csv")
    assert adapt(model, out="next.sonant", **correction).valid_wer_after is not None
    shutil.copy(trained.model_path, model)  # What lies beside it is now another model's.
    assert load_model(model).private_state is None


def test_no_model_of_a_run_holds_a_path(sonant, corpus, tmp_path):
    (folder := tmp_path / "private-folder").mkdir()
    lexicon = write_text(folder / "words.dict", *(f"{word} {' '.join(word)}" for word in WORDS))
    texts = write_text(folder / "more.txt", "ab cad")
    run = train(corpus, folder / "run", lexicon=lexicon, lm_text=texts, updates=2)
    for model in run.path.rglob("*.sonant"):
        assert b"private-folder" not in model.read_bytes()
        assert str(corpus.parent).encode() not in model.read_bytes()
    assert load_model(run).settings.heads["ctc"].units.lexicon == str(lexicon)

    copy = shutil.copy(run.model_path, tmp_path / "copy.sonant")
    shutil.rmtree(folder)
    again = train(corpus, tmp_path / "again", init=copy, updates=1)
    assert load_model(again).text_head().units.tokens == load_model(copy).text_head().units.tokens


def test_info_says_what_a_model_holds_and_scored(sonant, moved):
    contents = json.loads(sonant("info", moved[0], "--json")[1])
    assert (contents["trained_on"], contents["validated_on"], contents["words"]) == (55, 5, 5)
    assert contents["scores"][0]["wer"] == 0 < contents["scores"][0]["wer_interval"][1]
    out = sonant("info", moved[0])[1]
    assert "It lists 5 words" in out and "WER 0.0%" in out and "no path" in out
    out = sonant("info", ROOT / "tests/fixtures/phones-v1.sonant")[1]
    assert "format 1" in out and "does not record" in out and "can be rebuilt" in out


@pytest.mark.parametrize(
    "command", [["data", "export", "--format=tar"], ["data", "label", "MODEL"]]
)
def test_audio_that_sonant_copies_is_still_known(sonant, moved, command):
    model, data = moved
    assert (
        sonant(*[model if word == "MODEL" else word for word in command], data, "--out=x")[0] == 0
    )
    result = evaluate(load(model), "x")
    assert result.validated_on == result.utterances == 5 and result.left_out >= 50


def test_tuning_on_other_data_keeps_the_words_of_the_run(trained, tmp_path):
    soundfile.write(tmp_path / "a.wav", speak("ab", seed=77), 16_000)
    write_table(tmp_path / "dev.csv", [{"file_name": "a.wav", "text": "ab"}])
    texts = write_text(tmp_path / "more.txt", "cab")
    result = tune(trained, tmp_path / "dev.csv", lm_text=texts, out=tmp_path / "new.sonant")
    assert {*WORDS, "cab"} <= set(load_model(result.model).lm.words)
