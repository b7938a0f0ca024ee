"""With no options, the plan chooses between a pretrained encoder and training from scratch."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
import yaml

import sonant
from sonant.corpus.reader import read_corpus
from sonant.corpus.utterance import estimate_hours
from sonant.model.encoders.pretrained import PretrainedSettings
from sonant.model.io import load_model
from sonant.training.autoconfig import resolve, route, sizing
from sonant.training.autoconfig.route import Candidate, closed_vocabulary_size
from sonant.training.config.loader import preset_path
from sonant.training.data import datasets
from sonant.training.language_model import DecodingSetup
from tests.helpers import (
    TONES,
    events,
    last_state,
    random_sentences,
    real_data,
    recipe,
    same_tensors,
    speak,
    speak_long,
    tiny_pretrained,
    utterance,
    write_table,
)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
QUICK = {"validation.every": "100%", "validation.train_sample": 0, "lm.enabled": False}


def write_open_corpus(folder, count, seed=0):
    """Write tones for sentences of random words, few of which occur twice."""
    rng, rows = np.random.default_rng(seed), []
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        words = ("".join(rng.choice(list(TONES), rng.integers(3, 6))) for _ in range(3))
        text = " ".join(words)
        soundfile.write(folder / f"u{index}.wav", speak(text, seed=index), 16_000)
        rows.append({"file_name": f"u{index}.wav", "text": text})
    write_table(folder / "metadata.csv", rows)
    return folder


@pytest.fixture(scope="module")
def open_corpus(tmp_path_factory):
    return write_open_corpus(tmp_path_factory.mktemp("open"), 50)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    sizes = {"hidden_size": 128, "intermediate_size": 128}
    tiny_pretrained(folder / "large", "wav2vec2-bert", has_head=False, **sizes)
    tiny_pretrained(folder / "small", "whisper", has_head=False)
    return folder


@pytest.fixture
def tiny_candidates(hub, monkeypatch):
    """Put tiny encoders in place of the public ones. The larger takes 100 times as long."""
    large = replace(route.W2V_BERT, source=f"hf:{hub}/large")
    small = replace(route.WHISPER_SMALL, source=f"hf:{hub}/small")
    monkeypatch.setattr(route, "CANDIDATES", (Candidate(large, (1, 2)), Candidate(small, (1, 2))))
    costs = {"w2v-bert": 20.0, "whisper": 0.2}
    monkeypatch.setattr(PretrainedSettings, "measure_frozen_seconds", lambda e, _: costs[e.kind])


def train(data, out, overrides=None, **options):
    options = {"threads": 1, "device": "cpu", "quiet": True} | options
    options |= {} if "minutes" in options else {"updates": options.get("updates", 2)}
    return sonant.train(data, out=out, overrides=QUICK | (overrides or {}), **options)


def planned(run):
    """Return the run's kind of encoder, and what the plan said about it."""
    note = json.loads((run.path / "run.json").read_text()).get("route", {})
    kind = yaml.safe_load(run.recipe_path.read_text())["model"]["encoder"]["kind"]
    return kind, " ".join(note.values())


@pytest.fixture
def one_update(monkeypatch):
    """Let a run with a budget of minutes stop as soon as it has been planned."""
    over = "sonant.training.timeline.Timeline.is_stage_over"
    monkeypatch.setattr(over, lambda timeline: timeline.updates > 0)


@pytest.mark.usefixtures("tiny_candidates")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_an_open_vocabulary_is_learned_over_a_pretrained_encoder(
    open_corpus, tmp_path, monkeypatch, device
):
    monkeypatch.setitem(sys.modules, "transformers", None)  # The plain install lacks it.
    run = train(open_corpus, tmp_path / "run", updates=150, device=device)
    kind, said = planned(run)
    assert kind == "w2v-bert" and "2.3 GB" in said and "MIT" in said and "open vocab" in said
    log = (run.path / "log.txt").read_text()
    assert "Over the first 2 layers of w2v-BERT 2.0" in log and "WARNING" not in log
    encoder = load_model(run).settings.encoder
    assert encoder.int8 and encoder.standardise and (encoder.layers, encoder.average) == (2, (1, 2))
    new = write_open_corpus(tmp_path / "new", 10, seed=1)
    for place in {"cpu", device}:
        assert sonant.evaluate(sonant.load(run, device=place), new).cer < 25


@pytest.mark.usefixtures("tiny_candidates")
def test_the_written_recipe_repeats_the_run_and_the_disk_cache_changes_nothing(
    open_corpus, tmp_path, monkeypatch
):
    monkeypatch.setenv("SONANT_CACHE", str(tmp_path / "cache"))
    first = train(open_corpus, tmp_path / "first", updates=6)
    assert len(list((tmp_path / "cache" / "encoder-outputs").iterdir())) >= 50
    again = sonant.train(config=first.recipe_path, out=tmp_path / "again", quiet=True)
    uncached = train(open_corpus, tmp_path / "uncached", {"disk_cache_megabytes": 0}, updates=6)
    assert same_tensors(last_state(first), last_state(again))
    assert same_tensors(last_state(first), last_state(uncached))


@pytest.mark.usefixtures("tiny_candidates", "one_update")
def test_the_budget_and_the_disk_cache_choose_the_encoder(open_corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("SONANT_CACHE", str(tmp_path / "cache"))
    kind, said = planned(train(open_corpus, tmp_path / "none", minutes=0.6))
    assert kind == "lean" and "too much of the budget" in said
    kind, said = planned(train(open_corpus, tmp_path / "small", minutes=5))
    assert kind == "whisper" and "Apache" in said
    minutes = int(said.partition("--minutes ")[2].partition(",")[0])
    assert planned(train(open_corpus, tmp_path / "advised", minutes=minutes))[0] == "w2v-bert"
    shutil.copytree(open_corpus, moved := tmp_path / "moved")
    assert planned(train(moved, tmp_path / "cached", minutes=5))[0] == "w2v-bert"


def test_offline_it_says_what_it_would_have_used(open_corpus, tmp_path):
    run = train(open_corpus, tmp_path)
    kind, said = planned(run)
    assert kind == "lean" and "w2v-BERT 2.0, which it would have used (2.3 GB" in said
    assert "HF_HUB_OFFLINE is set" in said
    assert "WARNING From scratch" in (run.path / "log.txt").read_text()


@pytest.mark.usefixtures("tiny_candidates")
@pytest.mark.parametrize(
    ("options", "overrides", "expected"),
    [
        ({"preset": "ctc"}, {}, "lean"),
        ({}, {"model.encoder.width": 32}, "lean"),
        ({}, {"optimizer": {"lr": 0.01}}, "lean"),
        ({}, {"choose_encoder": False}, "lean"),
        ({}, {"data.train.stream": True}, "lean"),
        ({"seed": 3, "text": {"case": "upper"}}, {"checkpoints": {"top": 2}}, "w2v-bert"),
    ],
)
def test_options_that_describe_a_model_are_obeyed(
    open_corpus, tmp_path, options, overrides, expected
):
    assert planned(train(open_corpus, tmp_path, overrides, **options))[0] == expected


@pytest.mark.usefixtures("tiny_candidates")
def test_other_corpora_are_trained_from_scratch(corpus, open_corpus, tmp_path, monkeypatch):
    assert planned(train(corpus, tmp_path / "closed")) == (
        "lean",
        "From scratch, because the transcripts keep to 5 words, which a small model learns well. ",
    )
    kind, said = planned(train(write_open_corpus(tmp_path / "few", 21), tmp_path / "tiny"))
    assert kind == "lean" and "too little to be worth" in said
    monkeypatch.setattr(route, "MAX_PRETRAINED_HOURS", 0.01)
    kind, said = planned(train(open_corpus, tmp_path / "large"))
    assert kind == "lean" and "is enough" in said


def test_phones_with_spaces_between_them_are_no_closed_vocabulary():
    rng = np.random.default_rng(0)
    phones = [f"p{number}" for number in range(40)]
    texts = [utterance(f"u{n}", " ".join(rng.choice(phones, 30))) for n in range(200)]
    assert closed_vocabulary_size(texts, mean_seconds=3) == 0
    assert closed_vocabulary_size(texts, mean_seconds=12) == 40  # At this pace they are words.


@pytest.mark.parametrize(
    ("name", "is_closed"),
    [("an4", True), ("fsdd", True), ("malayalam", False), ("speechocean762", False)],
)
def test_real_vocabularies_are_told_apart(name, is_closed):
    utterances = read_corpus(real_data(name), "train").utterances
    mean_seconds = 3600 * estimate_hours(utterances) / len(utterances)
    assert bool(closed_vocabulary_size(utterances, mean_seconds)) == is_closed


def test_the_best_candidate_is_the_presets():
    preset = yaml.safe_load(preset_path(route.PRETRAINED_PRESET).read_text())
    best, encoder = route.CANDIDATES[0], preset["model"]["encoder"]
    assert (preset["init"]["model"], encoder["layers"]) == (best.model.source, best.layers)
    assert tuple(encoder["average"]) == best.average


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_layer_of_each_real_size_can_be_timed(device):
    for candidate in route.CANDIDATES:
        assert candidate.encoder.measure_frozen_seconds(torch.device(device)) > 0


@pytest.mark.usefixtures("tiny_candidates")
def test_untranscribed_recordings_in_the_folder_are_learned_from(open_corpus, tmp_path):
    folder = tmp_path / "data"
    shutil.copytree(open_corpus, folder)
    with (folder / "metadata.csv").open("a") as table:
        table.write("long.flac,\r\n")
    soundfile.write(folder / "long.flac", np.zeros(1_600_000), 16_000)
    silent = train(folder, tmp_path / "silent", updates=6)
    assert not events(silent, "train", task="self_training")
    assert "long" in (silent.path / "problems.jsonl").read_text()

    soundfile.write(folder / "long.flac", speak_long(random_sentences(100))[0], 16_000)
    run = train(folder, tmp_path / "run", updates=6)
    assert events(run, "train", task="self_training")
    assert not (run.path / "problems.jsonl").exists()
    again = sonant.train(config=run.recipe_path, out=tmp_path / "again", quiet=True)
    assert same_tensors(last_state(run), last_state(again))


@pytest.mark.usefixtures("tiny_candidates", "one_update")
def test_an_archive_that_there_is_no_time_for_is_listed_and_changes_nothing(
    open_corpus, tmp_path, monkeypatch
):
    folder = tmp_path / "data"
    shutil.copytree(open_corpus, folder)
    for index in range(20):
        soundfile.write(folder / f"new{index}.wav", speak("abc", seed=index), 16_000)
        with (folder / "metadata.csv").open("a") as table:
            table.write(f"new{index}.wav,\r\n")
    monkeypatch.setattr(route, "count_pieces", lambda *_: {})
    monkeypatch.setattr("sonant.training.autoconfig.resolve._MAX_CACHED_UTTERANCES", 50)
    decoded, read_signal = [], datasets.read_signal
    monkeypatch.setattr(datasets, "read_signal", lambda at: decoded.append(at) or read_signal(at))
    run = train(folder, tmp_path / "run", updates=1)
    assert not yaml.safe_load(run.recipe_path.read_text())["data"]["train"]["stream"]
    assert len(decoded) == 50
    assert (run.path / "problems.jsonl").read_text().count("it has no transcript") == 20


@pytest.mark.usefixtures("tiny_candidates")
def test_it_ends_before_its_minutes_when_more_would_not_help(open_corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("sonant.training.autoconfig.sizing._new_layer_epochs", lambda *_: 1)
    run = train(open_corpus, tmp_path, minutes=600)
    assert events(run, "valid")[-1]["epoch"] == pytest.approx(2)
    assert "at most 600 minutes or 2 epochs" in (run.path / "log.txt").read_text()
    sonant.resume(run, epochs=3, quiet=True)  # A new budget lifts the limit.
    assert events(run, "valid")[-1]["epoch"] == pytest.approx(3)


@pytest.mark.usefixtures("tiny_candidates")
def test_time_that_training_leaves_goes_to_tuning_the_search(open_corpus, tmp_path, monkeypatch):
    allowed = []
    monkeypatch.setattr(sizing, "_new_layer_epochs", lambda *_: 1)
    monkeypatch.setattr(DecodingSetup, "_tune", lambda *args: allowed.append(args[-1]))
    train(open_corpus, tmp_path, {"lm.enabled": True}, minutes=600)
    assert allowed == [pytest.approx(0.08 * 600 * 60)]


def test_sentences_that_many_people_read_get_no_more_updates_than_if_one_did():
    texts = list(map(" ".join, random_sentences(300)))
    once, thrice = ([utterance("u", text) for text in texts * count] for count in (1, 3))
    readings = resolve._readings_per_sentence(thrice) / resolve._readings_per_sentence(once)
    assert readings == pytest.approx(3)
    assert sizing._new_layer_epochs(recipe(), 3600, 24, 1) == 20
    assert sizing._new_layer_epochs(recipe(), 4 * 3600, 24, 4) == 5


@pytest.mark.usefixtures("tiny_candidates")
@pytest.mark.parametrize("step", [1, -1], ids=["last", "first"])
def test_a_folder_of_recordings_alone_can_be_given_beside_the_corpus(open_corpus, tmp_path, step):
    (raw := tmp_path / "raw").mkdir()
    for index, words in enumerate(random_sentences(25)):
        soundfile.write(raw / f"{index}.wav", speak(" ".join(words), seed=900 + index), 16_000)
    run = train([open_corpus, raw][::step], tmp_path / "run", updates=6)
    log = (run.path / "log.txt").read_text()
    assert "labelled 25 utterances" in log and not (run.path / "problems.jsonl").exists()
    sonant.resume(run, updates=9, quiet=True)
    assert events(run, "valid")[-1]["update"] == 9
