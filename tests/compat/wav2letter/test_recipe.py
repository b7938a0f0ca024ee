"""Whole runs of the wav2letter preset, and of wav2letter's own flagsfiles."""

import json
import shutil
from functools import reduce
from operator import getitem

import numpy as np
import pytest
import soundfile
import yaml

import sonant
from tests.helpers import (
    LETTER_SECONDS,
    PAUSE_SECONDS,
    WORDS,
    events,
    last_state,
    make_corpus,
    same_tensors,
    speak,
    train,
    write_text,
)

ARCH = "V -1 1 NFEAT 0", "WN 3 C NFEAT 48 7 3 -1", "GLU 2", "RO 2 0 3 1", "L 24 NLABEL"
FLAGS = (
    "--train=train.lst --valid=dev:dev.lst --arch=net.arch --tokens=tokens.txt --lexicon=words.txt "
    "--lr=0.1 --lrcrit=0.002 --momentum=0.8 --maxgradnorm=1 --linseg=5 --replabel=1 --surround=| "
    "--onorm=target --sqnorm --mfsc=true --filterbanks=20 --batchsize=8 --nthread=6 --iter=150 "
    "--reportiters=500 --rundir=runs --runname=mine"
).split()


def wer(run, corpus, **options):
    return sonant.evaluate(sonant.load(run, **options), corpus).wer


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model.heads.asg.garbage": True, "model.frontend": "mfcc"},
        {
            "model.heads.asg.states": 2,
            "model.encoder.kind": "tds",
            "model.shifts": 2,
        },
        {"model.heads.asg.forced": "max", "model.frontend": "waveform"},
        {"model.heads.asg.units": "word"},
        {"model.frontend": "power", "model.heads.asg.full": "max", "model.heads.asg.forced": "max"},
    ],
    ids=["plain", "garbage", "states", "max", "words", "power"],
)
@pytest.mark.slow
def test_it_learns_through_its_stages_then_decodes_and_aligns(corpus, tmp_path, settings):
    settings = {"model.encoder.width": 32, "augment.speed": None, **settings}
    run = train(corpus, tmp_path, settings, preset="wav2letter", updates=300)
    names = [name for line in events(run, "train") for name in line["losses"] if name != "total"]
    assert list(dict.fromkeys(names)) == ["asg.linseg", "asg.aligned", "asg"]
    words = write_text(tmp_path / "words", *WORDS)
    assert max(wer(run, corpus, greedy=True), wer(run, corpus, lexicon=words)) <= 10
    aligned = sonant.load(run).align(speak("cad dc"), "Cad, dc!", sample_rate=16_000)
    starts = [PAUSE_SECONDS, 2 * PAUSE_SECONDS + 3 * LETTER_SECONDS]
    assert [word.start for word in aligned.words] == pytest.approx(starts, abs=0.25)
    assert not aligned.mismatches


def test_it_learns_from_a_ctm_and_reports_frame_error(tmp_path):
    lines = []
    for row in make_corpus(tmp_path / "data", 40):
        time = PAUSE_SECONDS
        for word in row["text"].split():
            lines.append(
                f"{row['file_name'][:-4]} 1 {time:.3f} {len(word) * LETTER_SECONDS} {word}"
            )
            time += len(word) * LETTER_SECONDS + PAUSE_SECONDS
    settings = {"data.train.timings.words": write_text(tmp_path / "words.ctm", *lines)}
    settings |= {"stages": [{"tasks": {"main": {"losses": {"asg.segmented": 1}}}}]}
    with pytest.raises(sonant.SonantError, match="needs the head's segmentation"):
        train(tmp_path / "data", tmp_path / "run", settings, preset="wav2letter", updates=1)
    settings |= {"model.heads.asg.segmentation": "words"}
    run = train(tmp_path / "data", tmp_path / "run", settings, preset="wav2letter", updates=150)
    [line] = events(run, "valid")
    assert (line["fer"] < 15, line["wer"]) == (True, 0)
    assert "FER" in (run.path / "log.txt").read_text()


def test_effects_reach_training_and_resume_exactly(corpus, tmp_path):
    effects = {f"augment.{name}": {} for name in ("bend", "resample", "reverb", "noise")}
    effects |= {"schedule": {"kind": "constant", "warmup": 0}}
    plain = train(corpus, tmp_path / "plain", {"schedule": effects["schedule"]}, updates=6)
    whole, broken = (train(corpus, tmp_path / f"{n}", effects, updates=n) for n in (6, 3))
    sonant.resume(broken, updates=6, quiet=True)
    assert same_tensors(last_state(whole), last_state(broken))
    assert not same_tensors(last_state(whole), last_state(plain))


def test_a_model_can_learn_what_only_separate_channels_show(tmp_path):
    rows = make_corpus(tmp_path, 40)
    for row in rows:  # The mix is always a letter of noise.
        samples, noise = speak(row["text"]), speak("bad dc cad ab cad")
        noise = noise[: len(samples)]
        soundfile.write(
            tmp_path / row["file_name"], np.stack([samples, noise - samples], 1) / 2, 16_000
        )
    run = train(tmp_path, tmp_path / "run", {"model.frontend.channels": 2}, updates=200)
    assert sonant.evaluate(sonant.load(run), tmp_path, include_training=True).wer <= 10
    long = np.tile(soundfile.read(tmp_path / "u0.wav")[0], (6, 1))
    assert len(sonant.load(run).transcribe(long, sample_rate=16_000).words) >= 4


@pytest.fixture
def train_with_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = make_corpus(tmp_path / "audio", 70)
    lines = [f"u{i} audio/{row['file_name']} 1000 {row['text']}" for i, row in enumerate(rows)]
    write_text(tmp_path / "train.lst", *lines[:60]), write_text(tmp_path / "dev.lst", *lines[60:])
    write_text(tmp_path / "net.arch", *ARCH), write_text(tmp_path / "tokens.txt", "| _", *"abcd")
    write_text(tmp_path / "words.txt", *(f"{word}\t{' '.join(word)} |" for word in WORDS[1:]))

    def run(*flags, **options):
        file = write_text(tmp_path / "train.cfg", "# A comment", *FLAGS, *flags)
        return sonant.train(flagsfile=file, threads=1, quiet=True, **options)

    return run


@pytest.mark.parametrize("criterion", ["asg", "ctc"])
def test_a_flagsfile_trains_as_it_stands(train_with_flags, tmp_path, caplog, criterion):
    run = train_with_flags(f"--criterion={criterion}")
    unused = (
        "--nthread" if criterion == "asg" else "--lrcrit --linseg --replabel --surround --nthread"
    )
    assert f"mean nothing here: {unused}\n" in caplog.text
    for name in ("net.arch", "tokens.txt", "words.txt"):
        (tmp_path / name).unlink()
    assert (str(run.path), wer(run, "dev.lst") <= 10) == ("runs/mine", True)
    assert "".join(sonant.load(run).head.units.tokenize("a dc")) == "a dc "
    recipe = yaml.safe_load(run.recipe_path.read_text())
    assert recipe["model"]["heads"][criterion]["normalise"] == "root_target"
    assert (recipe["batch"]["utterances"], recipe["budget"]["updates"]) == (8, 150)
    assert sonant.resume(run, updates=152, quiet=True).metrics()[-1]["update"] == 152


def test_word_pieces_effects_and_an_lm_are_taken_and_the_command_line_wins(
    train_with_flags, tmp_path
):
    write_text(tmp_path / "tokens.txt", "_", "_a", "_ca", *"abcd")
    write_text(tmp_path / "words.txt", "cad _ca d", "cad _ c a d", "ab _a b")
    write_text(tmp_path / "noises.lst", "audio/u1.wav")
    unigrams = (f"-1 {word}" for word in WORDS)
    write_text(tmp_path / "lm.arpa", "\\data\\", "\\1-grams:", *unigrams, "-1 </s>", "\\end\\")
    noise = {"proba": 0.5, "minSnr": 20, "maxSnr": 30, "listFilePath": "noises.lst"}
    chain = [{"type": "AdditiveNoise", "additiveNoiseConfig": noise}, {"type": "ClampAmplitude"}]
    (tmp_path / "sfx.json").write_text(json.dumps({"soundEffectChain": chain}))
    flags = "--criterion=ctc --wordseparator=_ --sfx_config=sfx.json --saug_start_update=1 "
    flags += "--lm=lm.arpa --lmweight=0.5 --beamsize=9 --sampletarget=0.5 --netoptim=adam --lr=1e-3"
    run = train_with_flags(*flags.split(), updates=3, out="other", overrides={"clip_norm": 7})
    recipe = yaml.safe_load(run.recipe_path.read_text())
    assert [effect["kind"] for effect in recipe["augment"].values()] == [
        "background",
        "clamp",
        "specaugment",
    ]
    assert (recipe["clip_norm"], recipe["model"]["decode"]["search"]["size"]) == (7, 9)
    model = sonant.load(run).model
    assert model.text_head().units.tokenize("cad dc") == [" ca", "d", " ", "d", "c"]
    assert (len(model.lm.words), list(model.lexicon)) == (3 + len(WORDS), ["ab", "cad"])
    again = sonant.train(config=shutil.copy(run.recipe_path, "again.yaml"), out="again", quiet=True)
    assert same_tensors(last_state(again), last_state(run))


def test_a_lexicon_of_pronunciations_gives_a_phone_model(train_with_flags, tmp_path):
    write_text(tmp_path / "tokens.txt", "|", *(f"{letter}x" for letter in "abcd"))
    write_text(tmp_path / "words.txt", *(f"{word} {'x '.join(word)}x |" for word in WORDS))
    assert wer(train_with_flags(), "dev.lst") <= 10
    write_text(tmp_path / "tokens.txt", *WORDS)
    with pytest.raises(sonant.SonantError, match="has tokens that"):
        train_with_flags(out="mismatched")
    write_text(tmp_path / "words.txt", *(f"{word} {word}" for word in WORDS))
    run = train_with_flags("--wordseparator=", "--surround=", out="timit", updates=6)
    assert sonant.evaluate(sonant.load(run), "dev.lst").scored_as == "phones"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--lr=fast", "train.cfg:24: --lr: this should be a number"),
        ("--criterion=seq2seq", "has nothing for 'seq2seq'"),
        ("--train=[DATA]/a.lst", "Fill in what is in brackets"),
        ("--momentum=3", "train.cfg"),
        ("lr 1", "train.cfg:24: this is not a flag"),
        ("--flagsfile=train.cfg", "include each other"),
        ("--sfx_config=tokens.txt", "not JSON"),
        ("--surround=+", "is no token"),
    ],
)
def test_a_mistake_is_blamed_on_its_flag(train_with_flags, flag, message):
    with pytest.raises(sonant.SonantError, match=message):
        train_with_flags(flag)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--transdiag=4", {"model.heads.asg.diagonal": 4}),
        (
            "--linlr=0.3 --linlrcrit=0.04",
            {
                "stages.0.tasks.linseg.optimizer.lr": 0.3,
                "stages.0.tasks.linseg.groups.0.optimizer.lr": 0.04,
                "optimizer.lr": 0.1,
            },
        ),
        (
            "--features_type=mfcc --mfcccoeffs=9 --localnrmlleftctx=300",
            {
                "model.frontend.coefficients": 9,
                "model.frontend.normalise": "local",
                "model.frontend.context_seconds": [3, 0],
            },
        ),
        (
            "--lrcosine=true --lr_decay=7 --lr_decay_step=2",
            {"schedule.cosine": True, "schedule.halve_at": 7, "schedule.halve_every": 2},
        ),
        (
            "--sfx_config=sfx.json",
            {
                "augment.effect1.factor": [0.5, 3],
                "augment.effect2.only_down": False,
                "augment.effect3.rt60_seconds": [0.3, 0.9],
                "augment.effect4.factor": [0.9, 1.25],
            },
        ),
    ],
)
def test_flags_reach_their_keys(train_with_flags, tmp_path, flags, expected):
    chain = [
        {"type": "Amplify", "amplifyConfig": {"ratioMin": 0.5, "ratioMax": 3}},
        {"type": "Normalize", "normalizeOnlyIfTooHigh": False},
        {"type": "ReverbEcho", "reverbEchoConfig": {"rt60Max": 0.9}},
        {"type": "TimeStretch", "timeStretchConfig": {"minFactor": 0.9}},
    ]
    (tmp_path / "sfx.json").write_text(json.dumps({"soundEffectChain": chain}))
    recipe = yaml.safe_load(train_with_flags(*flags.split(), updates=6).recipe_path.read_text())
    for key, value in expected.items():
        path = [int(part) if part.isdigit() else part for part in key.split(".")]
        assert reduce(getitem, path, recipe) == value, key


def test_a_fork_starts_from_another_runs_weights_and_diagonal(train_with_flags):
    first = train_with_flags("--transdiag=4", "--lrcrit=0", "--linseg=0", out="first", updates=3)
    fork = train_with_flags(
        "--lr=0", "--lrcrit=0", "--linseg=0", out="fork", updates=1, init=first.path
    )
    before, after = (sonant.load(run).model.state_dict() for run in (first, fork))
    transitions = after["heads.asg.criterion.transitions"]
    assert same_tensors(before, after)
    assert np.array_equal(transitions, 4 * np.eye(len(transitions)))
