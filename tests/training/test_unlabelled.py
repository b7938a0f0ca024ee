"""Whole runs that learn from audio with no transcripts."""

import csv
import json

import pytest
import soundfile

import sonant
from sonant.cli.main import run as command
from sonant.model.io import load_model
from sonant.training.trainer import Trainer
from tests.helpers import (
    ROOT,
    events,
    last_state,
    random_sentences,
    recipe,
    same_tensors,
    speak_long,
    train,
    write_text,
)

SENTENCES = random_sentences(60)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two long recordings."""
    folder = tmp_path_factory.mktemp("unlabelled")
    for name, sentences in (("a.flac", SENTENCES[:40]), ("b.mp3", SENTENCES[40:])):
        soundfile.write(folder / name, speak_long(sentences)[0], 16_000)
    return folder


def test_both_losses_learn_together(corpus, folder, tmp_path):
    run = train(
        corpus, tmp_path, preset="joint-cpc", extra_data={"unlabelled": folder}, updates=500
    )
    first, *_, last = (line["figures"] for line in events(run, "train", task="unsupervised"))
    assert last["contrastive.accuracy"] > first["contrastive.accuracy"] + 10
    assert sonant.evaluate(sonant.load(run), corpus).wer <= 10
    assert not (run.path / "problems.jsonl").exists()


def test_pretraining_needs_no_transcript_and_a_run_goes_on_from_it(corpus, folder, tmp_path):
    settings = {"data.train.window_seconds": 3, "validation.every": "20%"}
    run = train(folder, tmp_path / "first", settings, preset="pretrain", updates=100)
    first, *_, last = events(run, "valid", set="valid")
    assert last["loss"] < first["loss"] and "held out" in (run.path / "log.txt").read_text()
    with pytest.raises(sonant.SonantError, match="--init"):
        sonant.load(run)
    tuned = train(corpus, tmp_path / "second", {"freeze": ["encoder"]}, init=run, updates=2)
    assert same_tensors(*(load_model(r).encoder.state_dict() for r in (run, tuned)))
    assert load_model(tuned).settings.text_heads == ["ctc", "intermediate"]


@pytest.mark.parametrize("config", [None, *sorted(ROOT.glob("examples/contrastive/*"))], ids=str)
def test_the_papers_preset_and_each_example_train(config, corpus, tmp_path):
    settings = {"validation.max_utterances": 2}
    if not config:
        settings |= {"model.frontend.width": 8, "model.encoder.heads": 2}
    options = {"config": config} if config else {"preset": "joint-cpc-paper"}
    run = train(
        corpus, tmp_path, settings, extra_data={"unlabelled": corpus}, updates=10, **options
    )
    assert {line["task"] for line in events(run, "train")} == {"supervised", "unsupervised"}
    assert all(line["gradient_norm"] > 0 for line in events(run, "train"))


@pytest.fixture
def flagsfile(corpus, tmp_path):
    with (corpus / "metadata.csv").open() as file:
        rows = [(corpus / row["file_name"], row["text"]) for row in csv.DictReader(file)][:24]
    lines = [f"u{i}#{'xy'[i % 2]} {path} 900 {text}" for i, (path, text) in enumerate(rows)]
    write_text(tmp_path / "all.lst", *lines)
    write_text(tmp_path / "tokens.txt", *"|abcd")
    write_text(tmp_path / "categories", "y", "x")
    write_text(tmp_path / "e", "V -1 1 NFEAT 0", "C NFEAT NLABEL 320 320", "R", "RO 2 0 3 1")
    write_text(tmp_path / "c", "TR NFEAT 8 2 0 0.1", "L NFEAT NLABEL")
    write_text(tmp_path / "p", "L NFEAT NLABEL")
    flags = """criterion=cpc arch=e,c,p train=all.lst train2=all.lst codedim=6
        contextdim=8 mutualdim=4 masklength=3 netoptim=adam critoptim=adam lr=0.01 lr2=0.02
        lrcrit=0.03 lr_sched=constant batchsize=2 supbatchsize=3 unsupdates=2 supdates=1
        supdelay=2 freeze=7 traincontext use_saug l2_enc_pen=1 mtllossmapping=categories
        maxgradnorm=25 maxgradnorm2=1"""
    return write_text(tmp_path / "train.cfg", *(f"--{flag}" for flag in flags.split()))


def test_two_stages_go_on_from_a_pretrained_model_with_a_new_head(flagsfile, tmp_path):
    options = {"flagsfile": flagsfile, "threads": 1, "quiet": True}
    first = sonant.train(out=tmp_path / "first", updates=4, **options)
    more = "--twostage", f"--pretrainmodel={first.model_path}", "--supdelay=0", "--lr_sched=linear"
    write_text(flagsfile, flagsfile.read_text(), *more)
    second = sonant.train(out=tmp_path / "second", updates=4, **options)
    assert {line["task"] for line in events(second, "train")} == {"supervised"}
    old, new = last_state(first), last_state(second)
    changed = {key for key in new if key.startswith("model/") and not new[key].equal(old[key])}
    assert {key.split(".")[1] for key in changed} == {"ctc", "category"}


def test_trainencoder_lets_the_supervised_task_train_the_frontend(flagsfile, tmp_path):
    def frontend(name, updates, *flags):
        path = write_text(tmp_path / f"{name}.cfg", flagsfile.read_text(), "--twostage", *flags)
        run = sonant.train(out=tmp_path / name, flagsfile=path, updates=updates, quiet=True)
        return {key: tensor for key, tensor in last_state(run).items() if "model/frontend" in key}

    frozen = frontend("frozen", 5)
    assert frozen and same_tensors(frozen, frontend("sooner", 4))
    assert not same_tensors(frozen, frontend("trained", 5, "--trainencoder"))


def test_order_frozen_weights_and_both_optimisers_are_exact_across_a_resume(
    flagsfile, tmp_path, monkeypatch
):
    update, seen = Trainer._train_step, []

    def watched(trainer, name, clocks):
        if len(seen) == 14 + 7:
            monkeypatch.setattr(Trainer, "_train_step", update)
            raise KeyboardInterrupt
        before = {key: tensor.clone() for key, tensor in trainer.model.state_dict().items()}
        update(trainer, name, clocks)
        after = trainer.model.state_dict()
        moved = (key for key in after if not after[key].equal(before[key]))
        seen.append(name[0] + ":" + "".join(sorted({key[0] for key in moved})))

    def start(name):
        options = {"flagsfile": flagsfile, "threads": 1, "overrides": {"validation.every": 3}}
        return sonant.train(out=tmp_path / name, updates=14, quiet=True, **options)

    monkeypatch.setattr(Trainer, "_train_step", watched)
    unbroken, full = start("unbroken"), "u:efhm"  # Encoder, frontend, heads and masking.
    assert seen == [full] * 2 + [full, full, "s:h"] * 2 + [full, full, "s:eh"] * 2
    with pytest.raises(KeyboardInterrupt):
        start("interrupted")
    resumed = sonant.resume(tmp_path / "interrupted", quiet=True)
    state = last_state(unbroken)
    assert same_tensors(state, last_state(resumed))
    tasks = "unsupervised", "supervised"
    steps = [state[f"tasks/{task}/adamw/encoder.line2.weight/step"] for task in tasks]
    assert steps == [10, 2]
    assert load_model(unbroken).inventories["category"] == {"classes": ["y", "x"]}
    assert events(unbroken, "train", task="supervised")[-1]["rates"] == {"default": 0.02}


def test_a_classifier_learns_a_label(corpus, tmp_path):
    with (corpus / "metadata.csv").open() as file:
        rows = [
            {
                "audio_filepath": str(corpus / row["file_name"]),
                "text": row["text"],
                "has_c": str("c" in row["text"]),
            }
            for row in csv.DictReader(file)
        ]
    data = write_text(tmp_path / "data.jsonl", *map(json.dumps, rows))
    settings = {"model.heads.kind": {"kind": "classifier", "label": "has_c"}, "losses.kind": 1}
    run = train(data, tmp_path / "run", settings, updates=100)
    assert events(run, "valid", head="kind")[-1]["accuracy"] == 100


def test_a_model_labels_what_it_is_sure_of(trained, folder, tmp_path):
    arguments = [
        "data",
        "label",
        str(trained.path),
        str(folder),
        "--out",
        str(out := tmp_path / "out"),
    ]
    assert command([*arguments, "--confidence", "1"]) == 2 and command(arguments) == 0
    with (out / "metadata.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["labelled_by"] for row in rows} == {str(trained.path)}
    assert all(row["text"] in " ".join(sum(SENTENCES, [])) for row in rows)  # noqa: RUF017
    result = sonant.evaluate(sonant.load(trained), out)
    assert result.words > 60 and result.wer < 10


@pytest.mark.parametrize(
    ("settings", "preset", "message"),
    [
        ({}, "joint-cpc", "--data unlabelled=DATA"),
        ({"model.masking": None}, "pretrain", "Add masking"),
        ({"mask": 0}, "pretrain", "always needs masked"),
        ({"mask": 0.1}, "ctc", "model.masking"),
        ({"init": {"model": "a", "train_layers": 1}}, "ctc", "for a pretrained"),
    ],
)
def test_mistakes_are_explained(settings, preset, message):
    with pytest.raises(sonant.SonantError, match=message):
        recipe(settings, preset)


def test_it_warns_when_nothing_is_hidden(corpus, tmp_path, caplog):
    train(corpus, tmp_path, {"model.masking.probability": 0.001}, preset="pretrain", updates=10)
    assert "too few frames" in caplog.text
