"""`adapt` and `kshot`, for a speaker whose tones are higher."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import soxr

import sonant
from sonant import SonantError, adapt, evaluate, kshot, load
from sonant.adaptation.finetuner import Finetuner
from sonant.adaptation.kshot import _default_task, _GroupSplit
from sonant.audio.io import Audio
from sonant.corpus.batch import pad_features
from sonant.model.io import load_model
from tests.helpers import (
    make_corpus,
    random_sentences,
    speak,
    tiny_pretrained,
    train,
    utterance,
    write_table,
    write_text,
)

RATE = {"sample_rate": 16_000}


def accented(text, seed=0, pitch=1.4):
    return soxr.resample(speak(text, seed=seed), 16_000 * pitch, 16_000)


@pytest.fixture(scope="module")
def accents(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("accents"), []
    for index, words in enumerate(random_sentences(40)):
        soundfile.write(
            folder / f"{index}.wav",
            accented(text := " ".join(words), index, 1.4 + index % 2 / 20),
            16_000,
        )
        rows.append({"file_name": f"{index}.wav", "text": text, "accent": "xy"[index % 2]})
    write_table(folder / "metadata.csv", rows)
    return folder


def test_corrections_chain_and_bring_their_words_and_letters(sonant, trained, corpus):
    model, original = trained.path, trained.model_path.read_bytes()
    for name, text in (("first", "dead ab"), ("second", "cab")):
        soundfile.write(f"{name}.wav", speak(text), 16_000)
        arguments = [
            "--audio",
            f"{name}.wav",
            "--text",
            text,
            "--updates",
            150,
            "--set",
            "optimizer.lr=0.003",
        ]
        status, out, _ = sonant("adapt", model, *arguments, "--out", model := name, "--json")
        assert status == 0 and json.loads(out)["valid_wer_after"] == 0
    assert json.loads(out)["replayed"] > 50 and trained.model_path.read_bytes() == original
    assert [hyp.text for hyp in load("second").transcribe(["first.wav", "second.wav"])] == [
        "dead ab",
        "cab",
    ]
    assert evaluate(load("second"), corpus).wer <= 5


def test_new_words_join_a_closed_vocabulary_and_it_stops_once_it_is_right(corpus, tmp_path):
    settings = {"model.decode.search": {"kind": "beam", "vocabulary": "closed"}}
    settings["lm.lexicon"] = write_text(tmp_path / "words", "ab", "cad", "dc", "bad", "a")
    run = train(corpus, tmp_path / "run", settings, updates=200)
    result = adapt(run, audio=speak("cab"), text="cab", out=tmp_path / "new", **RATE)
    assert (result.heard_after, result.new_words) == ("cab", ("cab",)) and result.updates < 40
    assert result.heard_before != "cab" == load(result.model).transcribe(speak("cab"), **RATE).text
    assert "cab" in load_model(result.model).lm.words and "cab" in load_model(result.model).lexicon


def test_harm_is_refused_and_nothing_changes(sonant, trained, tmp_path):
    soundfile.write("a.wav", speak("cad ab dc bad"), 16_000)
    before = trained.model_path.read_bytes()
    arguments = [
        "--audio",
        "a.wav",
        "--text",
        "dc a cad ab",
        "--out",
        "new",
        "--set",
        "optimizer.lr=0.1",
    ]
    status, _, err = sonant("adapt", trained.path, *arguments, "--updates", 5)
    assert status == 1 and "validation WER would go" in err
    assert trained.model_path.read_bytes() == before and not Path("new").exists()


@pytest.mark.parametrize(("length", "left"), [((), 0.5), (("--updates", 60), 0.1)])
def test_a_corpus_mends_an_accent_and_keeps_the_old_one(
    sonant, trained, corpus, accents, length, left
):
    options = "--where", "accent=x", "--out", "new", *length
    assert sonant("adapt", trained.path, accents, *options)[0] == 0
    before, after = (evaluate(load(path), accents).wer for path in (trained, "new"))
    assert after < left * before and evaluate(load("new"), corpus).wer <= 5


def test_with_its_data_gone_it_says_so_and_stays_nearer(corpus, tmp_path, caplog, monkeypatch):
    make_corpus(tmp_path / "data", 60)
    run = train(tmp_path / "data", tmp_path / "run", updates=200)
    shutil.rmtree(tmp_path / "data")
    correction = {
        "audio": accented("cad ab"),
        "text": "cad ab",
        "updates": 40,
        "tolerance": math.inf,
    }
    constrained = adapt(run, out=tmp_path / "held", **correction, **RATE)
    assert constrained.valid_wer_after is None and constrained.wer_after == 0
    assert "held near" in caplog.text
    monkeypatch.setattr("sonant.adaptation.adapt._ANCHOR_WEIGHT", 0)
    free = adapt(run, out=tmp_path / "free", **correction, **RATE)
    old, *new = (load_model(path) for path in (run, constrained.model, free.model))
    features = pad_features([old.frontend.extract(Audio(speak("dc bad a"), 16_000))])
    moved = [
        (adapted(*features)["encoder"].values - old(*features)["encoder"].values).norm()
        for adapted in new
    ]
    assert moved[0] < 0.8 * moved[1]


def test_a_pretrained_model_adapts_its_top(corpus, tmp_path):
    tiny_pretrained(tmp_path, num_hidden_layers=5)
    result = adapt(
        f"hf:{tmp_path}",
        audio=corpus / "u0.wav",
        text="ab c",
        out=tmp_path / "new",
        updates=2,
        tolerance=math.inf,
    )
    old, new = (load_model(path).encoder for path in (f"hf:{tmp_path}", result.model))
    assert [
        new.get_submodule(n).join.weight.equal(old.get_submodule(n).join.weight)
        for n in ("layer1", "layer2")
    ] == [True, False]


def test_every_model_gets_the_same_draws_and_is_scored_on_the_rest(trained, accents, monkeypatch):
    seen, updates, compare = [], Finetuner.train_steps, Finetuner.evaluate

    def note(method, examples):
        return lambda *args: (
            seen.append({example.utterance.id for example in examples(args[1])}) or method(*args)
        )

    monkeypatch.setattr(Finetuner, "train_steps", note(updates, lambda parts: parts[0][0]))
    monkeypatch.setattr(Finetuner, "evaluate", note(compare, lambda examples: examples))
    results = kshot(
        [trained, trained.model_path], accents, group_by="accent", shots=[2, 6], draws=2, quiet=True
    )
    assert seen[:18] == seen[18:] and [len(ids) for ids in seen[:9]] == [
        10,
        2,
        10,
        2,
        10,
        6,
        10,
        6,
        10,
    ]
    assert seen[1] != seen[3] and seen[1] < seen[5] and not seen[5] & seen[0]
    assert [result.wer for result in results[:3]] == [result.wer for result in results[3:]]
    assert results[2].wer < results[0].wer / 2 and set(results[0].by_group) == {"x", "y"}


def test_sentences_are_learned_at_a_lower_rate_than_words():
    def rate(text):
        return _default_task([SimpleNamespace(text=text)] * 3)["optimizer"]["lr"]

    assert (rate("one"), rate("one two three four"), rate(None)) == (0.1, 0.025, 0.1)


def test_kshot_prints_a_table_and_draws_a_plot(sonant, trained, accents):
    arguments = ["--group-by", "accent", "--share", 0.1, 0.25, "--draws", 1, "--plot", "a.svg"]
    status, out, _ = sonant("kshot", trained.path, accents, *arguments)
    assert status == 0 and out.split("\n")[0].split()[-3:] == ["0", "10%", "25%"]
    assert out.count(" to ") == 3 and "25%" in Path("a.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["adapt", "--out", "new"], "either a corpus"),
        (["adapt", "--out", "new", "--audio", "gone.wav", "--text", "a"], "is missing"),
        (["adapt", "DATA", "--out", "new", "--set", "seed=1"], "cannot be set when adapting"),
        (["adapt", "DATA", "--out", "new", "--valid", "gone"], "does not exist"),
        (["adapt", "DATA", "--out", "DATA"], "exists"),
        (["kshot", "DATA", "--group-by", "acent"], "Did you mean 'accent'"),
        (["kshot", "DATA", "--group-by", "accent", "--shots", "20"], "fewer --shots"),
    ],
)
def test_mistakes_are_explained(sonant, trained, accents, arguments, message):
    command, *rest = (accents if argument == "DATA" else argument for argument in arguments)
    status, _, err = sonant(command, trained.path, *rest)
    assert status == 2 and message in " ".join(err.split())


def test_a_file_that_has_changed_is_not_replayed_with_its_old_text(trained, tmp_path, caplog):
    results, model = [], trained
    for name, text in (("clip", "ab"), ("other", "cad")):
        soundfile.write(path := tmp_path / f"{name}.wav", speak(text), 16_000)
        results.append(adapt(model, audio=path, text=text, out=(model := tmp_path / name)))
        soundfile.write(path, speak("dc"), 16_000)
    assert results[0].replayed == results[1].replayed and "no longer the same" in caplog.text


def test_replay_and_validation_data_are_named_apart(trained, corpus, accents, tmp_path):
    correction = {"audio": corpus / "u0.wav", "text": "ab", "updates": 1, "tolerance": 100}
    adapted = adapt(trained, out=tmp_path / "a", **correction)
    other = adapt(adapted.model, out=tmp_path / "b", replay=accents, **correction)
    assert other.replayed == 40 and other.valid_wer_before == adapted.valid_wer_after
    assert load_model(other.model).private_state["first_wer"] == adapted.valid_wer_before
    write_table(tmp_path / "bare.csv", [{"file_name": corpus / "u61.wav", "text": "", "x": 1}])
    with pytest.raises(SonantError, match="Nothing in --valid"):
        adapt(trained, out=tmp_path / "c", valid=tmp_path / "bare.csv", **correction)
    with pytest.raises(SonantError, match="no transcripts"):
        kshot(trained, tmp_path / "bare.csv", group_by="x")


def test_a_draw_repeats_no_text_until_it_has_them_all():
    group = _GroupSplit([utterance(str(i), "aaaaaaabc"[i]) for i in range(9)], [])
    for seed in range(5):
        assert {utt.text for utt in group.sample_support(3, np.random.default_rng(seed))} == {
            *"abc"
        }


def test_a_gentle_correction_moves_other_outputs_far_less(trained, tmp_path):
    def scores(source):
        model, signal = load_model(source), Audio(speak("cad bad dc a", seed=5), 16_000)
        taps = model(*pad_features([model.frontend.extract(signal)]))
        return model.text_head()(taps).exp()

    moved = []
    for name, settings in (("gentle", {}), ("plain", {"clip_norm": 2})):
        correction = {
            "audio": speak("dead"),
            "sample_rate": 16_000,
            "text": "dab",
            "tolerance": 100,
        }
        result = sonant.adapt(trained, out=tmp_path / name, overrides=settings, **correction)
        assert result.heard_before != result.heard_after == "dab" or name == "plain"
        moved.append((scores(result.model) - scores(trained)).abs().sum())
    assert moved[0] < moved[1] / 2
