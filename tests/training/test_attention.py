"""Whole runs of attention recognisers, and every example recipe."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file

import sonant
from sonant.cli.main import run as command
from sonant.model.io import load_model, save_model
from sonant.training.step import Task
from tests.helpers import (
    LETTER_SECONDS,
    PAUSE_SECONDS,
    ROOT,
    WORDS,
    events,
    last_state,
    make_corpus,
    random_sentences,
    same_tensors,
    speak,
    speak_long,
    tiny_lm,
    tiny_text_encoder,
    train,
    write_table,
    write_text,
)

EXAMPLES = ROOT / "examples/attention"
SMALL = {"model.heads.attention.decoder.width": 32}
RATE = {"sample_rate": 16_000}


def texts(path, count, seed=0):
    """A corpus that asks for the words in reverse."""
    sentences = random_sentences(count, seed=seed, longest=4)
    write_table(
        path,
        [{"source_text": " ".join(one).upper(), "text": " ".join(one[::-1])} for one in sentences],
    )
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With all that the examples name."""
    folder = tmp_path_factory.mktemp("attention")
    make_corpus(folder / "data", 200, test=12)
    run = train(folder / "data", folder / "runs/hybrid", SMALL, preset="hybrid", updates=500)
    for name in ("teacher", "other"):
        shutil.copytree(run, folder / "runs" / name)
    text = write_text(folder / "text.txt", *map(" ".join, random_sentences(300)))
    options = ["--updates", "60", "--set", "model.heads.lm.decoder.width=24"]
    assert not command(
        ["lm", "train", str(text), "--neural", "--out", str(folder / "lm.sonant"), *options]
    )
    rows = zip([*WORDS, "</s>"], np.eye(6), strict=True)
    write_text(
        folder / "words.vec", "6 6", *(" ".join([word, *map(str, one)]) for word, one in rows)
    )
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def example(name, out, settings=None, data="data", updates=6):
    settings = {"validation.max_utterances": 3} | (settings or {})
    return train(data, out, settings, config=EXAMPLES / f"{name}.yaml", updates=updates)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_example_trains_and_transcribes(path, tmp_path):
    data, settings, given = "data", {}, speak("cad")
    if path.stem == "text-input":
        data, given = texts(tmp_path / "pairs.csv", 30), "CAD"
    elif path.stem == "text-encoder":
        settings["model.heads.attention.embedding.vectors"] = tiny_text_encoder(tmp_path / "bert")
    elif path.stem == "gru-pyramid":
        settings["model.encoder.projection"] = 16
    run = example(path.stem, tmp_path / "run", settings, data)
    lines = events(run, "train")
    assert sum(line["updates"] - line["skipped"] for line in lines) == 6
    assert all(line["gradient_norm"] > 0 for line in lines)
    assert sonant.load(run).transcribe(given, **RATE).duration > 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"greedy": True},
        {"head": "ctc"},
        {"search": {"ctc_weight": 0}},
        {"search": {"kind": "rescore"}},
        {"lm": "lm.sonant"},
        {"lm": "lm.sonant", "head": "ctc"},
    ],
    ids=str,
)
def test_the_hybrid_has_learned_whichever_way_it_decodes(options):
    assert sonant.evaluate(sonant.load("runs/hybrid", **options), "data").wer <= 5


@pytest.mark.parametrize(
    "options", [{"preset": "las"}, {"config": EXAMPLES / "transformer-decoder.yaml"}], ids=str
)
@pytest.mark.slow
def test_other_encoders_and_decoders_learn(options, tmp_path):
    run = train("data", tmp_path, SMALL, updates=300, **options)
    assert sonant.evaluate(sonant.load(run, greedy=True), "data").wer <= 15


@pytest.mark.slow
def test_a_backward_decoder_learns_and_joins_the_search(tmp_path):
    settings = SMALL | {"model.heads.backward.decoder.width": 32}
    run = example("backward", tmp_path, settings, updates=300)
    for options in (
        {"head": "backward", "greedy": True},
        {"head": "backward"},
        {"search": {"splice": True}},
    ):
        assert sonant.evaluate(sonant.load(run, **options), "data").wer <= 10


@pytest.mark.parametrize("preset", ["las-paper", "conformer-paper", "mocha-paper"])
def test_the_papers_presets_train_when_they_are_narrowed(preset, tmp_path):
    settings = SMALL | {"accumulate": 1, "model.encoder.front_channels": 2}
    settings |= {"model.heads.attention.decoder.attention.width": 8, "validation.max_utterances": 2}
    [line] = events(train("data", tmp_path, settings, preset=preset, updates=2), "train")
    assert line["losses"]["attention"] > 0 < line["gradient_norm"]


@pytest.mark.parametrize(("options", "error"), [({}, 0.1), ({"greedy": True}, 0.3)])
def test_words_are_timed(options, error):
    words = sonant.load("runs/hybrid", **options).transcribe(speak("cad ab dc"), **RATE).words
    starts = PAUSE_SECONDS * np.arange(1, 4) + LETTER_SECONDS * np.array([0, 3, 5])
    assert [one.start for one in words] == pytest.approx(starts, abs=error)


def test_alternatives_boosting_a_lexicon_and_aligning_work_as_for_ctc(tmp_path):
    def heard(text, **options):
        return sonant.load("runs/hybrid", **options).transcribe(speak(text), **RATE)

    listed = heard("cad ab", search={"nbest": 3, "threshold": 50})
    assert (listed.text, len(listed.alternatives)) == ("cad ab", 2)
    boosted = heard("cad dc", boost=["cab"], search={"boost": 12, "threshold": 50})
    assert boosted.text == "cab dc"
    lexicon = write_text(tmp_path / "words", "cab", "dc")
    assert {one.word for one in heard("cad dc", lexicon=lexicon).words} == {"cab", "dc"}
    aligned = sonant.load("runs/hybrid").align(speak("cad ab"), "cad ab", **RATE)
    assert all(word.matched for word in aligned.words)


def test_long_audio_and_noise_do_not_run_away():
    recognizer, sentences = sonant.load("runs/hybrid"), random_sentences(40)
    heard = recognizer.transcribe(speak_long(sentences)[0], **RATE).words
    assert len(heard) == pytest.approx(sum(map(len, sentences)), rel=0.1)
    for seconds in (0.6, 3, 20):
        noise = np.random.default_rng(0).normal(0, 0.003, round(16_000 * seconds))
        assert recognizer.transcribe(noise, **RATE).text == ""


def test_each_head_is_scored_and_has_its_best_model(folder):
    run = sonant.Run(f"{folder}/runs/hybrid")
    for head in ("attention", "ctc", "intermediate"):
        assert events(run, "valid", head=head)[-1]["wer"] <= 10
        best = sonant.load(run.path / f"checkpoints/best-valid-{head}.sonant")
        assert (best.head.name, best.transcribe(speak("dc"), **RATE).text) == (head, "dc")


def test_a_dropped_head_leaves_the_search(tmp_path):
    run = example("drop-ctc", tmp_path)
    assert "ctc" not in events(run, "train", stage=2)[0]["losses"]
    assert list((model := load_model(run)).search_heads(model.text_head())) == ["forward"]
    with pytest.raises(sonant.SonantError, match="no CTC head joins"):
        sonant.load(run, search={"ctc_weight": 0.3})


@pytest.mark.parametrize(
    ("frozen", "roles"), [([], ["forward"]), (["encoder"], ["forward", "ctc"])]
)
def test_a_head_that_comes_trained_joins_only_if_the_encoder_stays_put(frozen, roles, tmp_path):
    settings = {"losses": {"ctc": None, "intermediate": None}, "freeze": frozen}
    settings["validation.max_utterances"] = 2
    model = load_model(
        train("data", tmp_path, settings, preset="hybrid", init="runs/hybrid", updates=1)
    )
    assert list(model.search_heads(model.text_head())) == roles


def test_a_new_decoder_takes_the_units_of_the_earlier_models_ctc(tmp_path):
    rows = make_corpus(tmp_path / "wider", 6)
    write_table(tmp_path / "wider/metadata.csv", [row | {"text": "abcdz"} for row in rows])
    first = train(tmp_path / "wider", tmp_path / "first", updates=1)
    settings = {"validation.max_utterances": 2}
    model = load_model(
        train("data", tmp_path / "run", settings, preset="hybrid", init=first, updates=1)
    )
    assert list(model.search_heads(model.text_head())) == ["forward", "ctc"]


def test_an_earlier_model_does_not_overwrite_a_new_lm(tmp_path):
    first = example("cold-fusion", tmp_path / "first", updates=1)
    new = tiny_lm(tmp_path / "new", " abcd", decoder={"width": 24})
    settings = {"init.model": first, "model.heads.attention.fusion.lm": tmp_path / "new"}
    held = load_model(example("cold-fusion", tmp_path / "second", settings, updates=1)).text_head()
    assert same_tensors(held.fusion.lm.state_dict(), new.state_dict())


def test_a_text_may_be_far_longer_than_its_source_and_unread_symbols_are_told(tmp_path, caplog):
    rows = [
        {"source_text": "甲乙"[n % 2], "text": ("abcdefgh ijklmnop qrstuvw", "x")[n % 2]}
        for n in range(18)
    ]
    write_table(tmp_path / "long.csv", rows)
    settings = {"model.frontend.units": "char"}
    run = example("text-input", tmp_path / "run", settings, tmp_path / "long.csv", 60)
    assert sonant.load(run, greedy=True).transcribe("甲").text == rows[0]["text"]
    train(texts(tmp_path / "other.csv", 9), tmp_path / "other", init=run, updates=1)
    assert "no vector for 100% of the source's symbols" in caplog.text


def test_tasks_that_share_a_batch_take_it_in_turn(tmp_path, monkeypatch):
    seen, loss = [], Task.forward_backward
    monkeypatch.setattr(
        Task, "forward_backward", lambda own, *x: seen.append(x[0].inputs) or loss(own, *x)
    )
    example("task-order", tmp_path, {"accumulate": 2, "augment.specaugment.probability": 1})
    firsts = [next(at for at, other in enumerate(seen) if other.equal(one)) for one in seen]
    assert firsts == [0, 1, 0, 1, 0, 1, 6, 7, 6, 7, 6, 7]


@pytest.mark.parametrize(
    "name", ["discourse", "task-order", "scheduled-sampling", "switch-to-sgd", "mbr", "distil-lm"]
)
def test_resuming_gives_the_same_weights(name, tmp_path):
    run = example(name, tmp_path, {"validation.every": 4, "lm.enabled": False}, updates=8)
    whole = last_state(run)
    *_, before, last = sorted(run.path.glob("checkpoints/state-*"))
    last.unlink()
    assert not same_tensors(load_file(before), whole)
    assert same_tensors(last_state(sonant.resume(run, quiet=True)), whole)


@pytest.mark.parametrize(
    ("name", "moved"),
    [("deep-fusion", {"heads.attention.output"}), ("transfer", {"encoder.layer2", "encoder.norm"})],
)
def test_only_what_is_not_frozen_moves(name, moved, tmp_path):
    before, after = (
        load_model(one).state_dict() for one in ("runs/other", example(name, tmp_path))
    )
    kept = [key for key in before if name == "deep-fusion" or key.startswith("encoder")]
    depth = 3 if name == "deep-fusion" else 2
    assert {
        ".".join(key.split(".")[:depth]) for key in kept if not before[key].equal(after[key])
    } == moved


def test_a_model_needs_none_of_the_files_that_it_was_made_from(tmp_path):
    lm = str(shutil.copy("lm.sonant", tmp_path))
    settings = {"model.heads.attention.fusion.lm": lm, "lm.neural": [lm]}
    run = example("cold-fusion", tmp_path / "run", settings)
    wanted = load_model(lm).head("lm").decoder.lstm.state_dict()
    (tmp_path / "lm.sonant").unlink()
    again = load_model(
        train("data", tmp_path / "again", {"validation.max_utterances": 2}, init=run, updates=1)
    )
    for held in (load_model(run).neural_lms[0], again.text_head().fusion.lm):
        assert same_tensors(held.decoder.lstm.state_dict(), wanted)


def test_a_conversation_is_heard_in_order_however_it_is_batched(tmp_path):
    recognizer = sonant.load(example("discourse", tmp_path, SMALL, updates=40), greedy=True)
    clips = [speak(text) for text in ("ab", "cad", "dc a", "bad")]

    def sureness(clips, names):
        heard = recognizer.transcribe_each(clips, conversations=names, **RATE)
        return [sum(word.confidence for word in one.words) for one in heard]

    apart, joined = sureness(clips, None), sureness(clips, "xxyy")
    assert np.isclose(apart, joined, atol=1e-3, rtol=0).tolist() == [True, False, True, False]
    for names in ("xxy", "xxyyz"):
        with pytest.raises(sonant.SonantError, match="one for each"):
            sureness(clips, names)
    assert sureness(clips[2:], "yy") == pytest.approx(joined[2:], abs=1e-3)


@pytest.mark.slow
def test_a_text_model_learns_to_reverse_and_is_scored_by_bleu(tmp_path, capsys):
    settings = {"validation.max_utterances": 20, "batch.seconds": 16}
    run = example("text-input", tmp_path / "run", settings, texts(tmp_path / "a.csv", 600), 400)
    assert events(run, "valid")[-1]["accuracy"] > 95
    assert sonant.load(run).transcribe("AB  CAD DC").text == "dc cad ab"
    assert not command(["eval", str(run.path), str(texts(tmp_path / "b.csv", 40, seed=1))])
    assert float(capsys.readouterr().out.split("BLEU ")[1].split(";")[0]) > 80
    with pytest.raises(sonant.SonantError, match="limit of 5,000 characters"):
        sonant.load(run).transcribe("AB " * 2000)


@pytest.mark.parametrize("options", [[], ["--decoder", "transformer", "--backward"]])
@pytest.mark.slow
def test_a_neural_lm_nears_the_texts_own_perplexity(options, tmp_path, capsys):
    lm, words = str(tmp_path / "lm"), np.random.default_rng(0).choice(WORDS, (400, 2))
    text = str(write_text(tmp_path / "text", *map(" ".join, words)))
    own = [
        "--updates",
        "300",
        "--set",
        "model.heads.lm.decoder.width=32",
        "--units-of",
        "runs/hybrid",
    ]
    assert not command(["lm", "train", text, "--neural", "--out", lm, *own, *options])
    capsys.readouterr()
    assert not command(["lm", "score", lm, text, "--json"])
    assert json.loads(capsys.readouterr().out)["perplexity"] == pytest.approx(
        25 ** (1 / 3), rel=0.2
    )
    assert sonant.evaluate(sonant.load("runs/hybrid", lm=lm), "data").wer <= 5


def test_tuning_stores_a_neural_lm(tmp_path):
    tuned = sonant.tune("runs/hybrid", "data", lm="lm.sonant", out=tmp_path / "tuned")
    assert "neural_weight" in tuned.summary
    assert sonant.load(tuned.model, search={"neural_weight": 0.2}).model.lm


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("transcribe lm.sonant data", "It is an LM"),
        ("transcribe runs/hybrid data --lm runs/other", "not a neural language model"),
        ("transcribe runs/hybrid data --search splice=true", "a forward and a backward"),
        ("transcribe runs/hybrid data --search neural_weight=1", "no neural LM"),
        ("transcribe runs/hybrid data --search kind=beam --lm lm.sonant", "Choose rescore"),
        ("lm train text.txt --out new --neural --order 2", "is for n-grams"),
        ("lm train text.txt --out new --backward", "Add --neural"),
        ("lm score runs/hybrid text.txt", "is a recogniser"),
        ("train data --set model.decode.search=joint", "needs an attention head"),
        ("train data --set validation.metric=accuracy", "has no accuracy"),
        ("train data --preset las --set losses.attention.embedding=1", "needs word vectors"),
        ("train data --preset las --set model.heads.attention.conversation=recording", "No two"),
        (
            "train data --preset las --set model.heads.attention.conversation=talk",
            "no label 'talk'",
        ),
        ("train data --set model.heads.ctc.units=word --units-of lm.sonant", "Keep one"),
        ("train data --preset las --set model.heads.attention.sampling=2", "a probability"),
        ("train text.txt --preset lm --set lm.order=2", "nothing to decode"),
        ("train text.txt --preset lm --set validation.metric=wer", "has no wer"),
        ("train data --set stages.0.tasks.main.batch_of=main", "an earlier task"),
    ],
)
def test_mistakes_are_explained(arguments, message, caplog):
    assert command(arguments.split()) == 2
    assert message in caplog.text


def test_the_trainer_knows_nothing_of_attention():
    for name in ("trainer", "step", "data/task_data", "optim/param_groups", "timeline", "worker"):
        source = (ROOT / f"src/sonant/training/{name}.py").read_text().lower()
        assert "attention" not in source and "autoregressivehead" not in source


def test_a_decoder_that_has_learned_nothing_does_not_spoil_ctc(tmp_path):
    model = load_model("runs/hybrid")
    model.text_head().output.bias.data[1] += 500
    save_model(model, tmp_path / "deaf")
    tuned = sonant.tune(tmp_path / "deaf", "data")
    assert (tuned.greedy_wer > 50, tuned.wer, tuned.search["kind"] != "joint") == (True, 0, True)
