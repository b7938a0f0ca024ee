"""Whole runs that start from an earlier model, a pretrained encoder, or with new letters."""

import gc
import shutil
import weakref

import pytest
import torch

import sonant
from sonant.audio.io import read_signal
from sonant.corpus.batch import pad_features
from sonant.corpus.reader import read_corpus
from sonant.model.io import load_model, save_model
from sonant.training.trainer import Trainer
from tests.helpers import (
    events,
    last_state,
    make_corpus,
    same_tensors,
    speak,
    spoken_file,
    tiny_pretrained,
    train,
    write_table,
)
from tests.training.weights import weights_in

RATE = {"sample_rate": 16_000}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    tiny_pretrained(folder / "ctc")
    for family in ("wavlm", "whisper"):
        tiny_pretrained(folder / family, family, has_head=False)
    return f"hf:{folder}"


def finetune(data, out, init, settings=None, updates=3, **options):
    defaults = {"batch.seconds": 8, "validation.every": "100%", "validation.train_sample": 0}
    overrides = defaults | {"lm.enabled": False, "precision": "float32"} | (settings or {})
    return sonant.train(
        data,
        out=out,
        init=init,
        overrides=overrides,
        updates=updates,
        threads=1,
        quiet=True,
        **options,
    )


def moved(run, source):
    """Return the parts below the heads whose weights differ from the source's."""
    before, after = (load_model(path, needs_head=False).state_dict() for path in (source, run))
    changed = [key for key in after if not (key in before and after[key].equal(before[key]))]
    kept = (
        key
        for key in changed
        if not key.startswith("heads") and (key in before or after[key].any())
    )
    return {
        "frontend" if key[0] == "f" else key.split(".")[1] + "+" * ("adapter" in key)
        for key in kept
    }


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("ctc", {}, "front layer1 layer2 layer3"),
        ("ctc", {"freeze": [], "precision": "bfloat16"}, "frontend front layer1 layer2 layer3"),
        ("ctc", {"init.train_layers": 0}, ""),
        ("wavlm", {"init.train_layers": 1, "model.encoder.layers": 2}, "layer2"),
        ("whisper", {"init.train_layers": 1}, "layer3 norm"),
        (
            "whisper",
            {"init.train_layers": 0, "model.encoder": {"mix": [1, 3], "top": "lstm"}},
            "mix top",
        ),
        ("ctc", {"model.encoder.adapter_rank": 2}, "layer1+ layer2+ layer3+"),
    ],
    ids=str,
)
def test_only_what_is_asked_for_learns(corpus, hub, tmp_path, name, settings, expected):
    run = finetune(corpus, tmp_path, f"{hub}/{name}", settings)
    assert moved(run, f"{hub}/{name}") == set(expected.split())


@pytest.mark.parametrize(("key", "train_layers"), [("mix", 1), ("average", 1), ("average", 0)])
def test_stored_layers_give_what_computing_them_does(
    corpus, hub, tmp_path, monkeypatch, key, train_layers
):
    settings = {"init.train_layers": train_layers, f"model.encoder.{key}": [1, 3], "augment": None}
    stored = finetune(corpus, tmp_path / "stored", f"{hub}/wavlm", settings)
    monkeypatch.setattr("sonant.training.data.frozen_cache.layers_to_cache", lambda *_: ())
    computed = finetune(corpus, tmp_path / "computed", f"{hub}/wavlm", settings)
    assert [
        f"stored up to layer {3 - train_layers}" in (run.path / "log.txt").read_text()
        for run in (stored, computed)
    ] == [True, False]
    for event, key in (("train", "losses"), ("valid", "loss")):
        assert events(stored, event)[0][key] == pytest.approx(
            events(computed, event)[0][key], rel=0.01
        )


def test_the_output_is_standardised_over_the_training_data_once(corpus, hub, tmp_path):
    encoder = {"average": [2, 3], "standardise": True, "noise": 0.5}
    settings = {"model.encoder": encoder, "init.train_layers": 0}
    (tmp_path / "new.wav").write_bytes(spoken_file("dab"))
    write_table(other := tmp_path / "other.csv", [{"file_name": "new.wav", "text": "dab"}])
    first = finetune(corpus, tmp_path / "first", f"{hub}/wavlm", settings, valid=other)
    model, source = load_model(first), load_model(f"{hub}/wavlm", needs_head=False)
    clips = [read_signal(utt.audio) for utt in read_corpus(corpus, "train").utterances]

    @torch.no_grad()
    def frames(network, tap):
        inputs = (pad_features([network.frontend.extract(clip)]) for clip in clips)
        return torch.cat([network(*batch)[tap].values[0] for batch in inputs])

    average = sum(torch.layer_norm(frames(source, f"layer{n}"), [16]) for n in (2, 3)) / 2
    expected = (average - average.mean(0)) / average.std(0)
    torch.testing.assert_close(frames(model, "encoder"), expected, atol=0.02, rtol=0)
    model.encoder.standardizer.train()
    noise = frames(model, "encoder") - expected
    assert noise.std() == pytest.approx(0.5, abs=0.01) and abs(noise.mean()) < 0.01

    second = load_model(finetune(other, tmp_path / "second", first))
    assert second.encoder.standardizer.mean.equal(model.encoder.standardizer.mean)


def test_it_resumes_exactly_with_no_hub(corpus, tmp_path):
    tiny_pretrained(tmp_path / "hub")
    settings = {
        "init.train_layers": 1,
        "schedule": {"kind": "constant", "warmup": 0},
        "validation.every": 2,
    }
    whole, parted = (
        finetune(corpus, tmp_path / str(n), f"hf:{tmp_path}/hub", settings, n) for n in (4, 2)
    )
    shutil.rmtree(tmp_path / "hub")
    assert same_tensors(last_state(whole), last_state(sonant.resume(parted, updates=4, quiet=True)))


@pytest.mark.parametrize("preset", ["hybrid", "transducer", "wav2letter", "joint-cpc"])
def test_it_goes_under_any_head(corpus, hub, tmp_path, preset):
    extra = {"unlabelled": corpus} if preset == "joint-cpc" else {}
    run = finetune(
        corpus,
        tmp_path,
        f"{hub}/whisper",
        {"validation.max_utterances": 2},
        4,
        preset=preset,
        extra_data=extra,
    )
    assert all(line["gradient_norm"] > 0 for line in events(run, "train"))
    assert load_model(run).settings.encoder.kind == "whisper"
    assert sonant.load(run, int8=True).transcribe(speak("a"), **RATE).duration


@pytest.mark.slow
def test_the_low_resource_preset_learns(corpus, hub, tmp_path):
    small = {"model.encoder": {"layers": 3, "mix": [1, 3], "top": {"width": 32, "layers": 2}}}
    run = finetune(
        corpus, tmp_path, f"{hub}/ctc", small | {"augment": None}, 400, preset="low-resource"
    )
    assert sonant.evaluate(sonant.load(run), f"{corpus}:train").wer <= 15


@pytest.mark.parametrize("head", ["ctc", "asg", "attention", "transducer"])
def test_old_letters_keep_their_weights_beside_new_ones(corpus, tmp_path, head):
    settings = {"model.heads": {"ctc": None, "intermediate": None, "main": head}}
    settings["losses"] = {"ctc": None, "intermediate": None, "main": 1}
    first = train(corpus, tmp_path / "first", settings, updates=3)
    write_table(table := tmp_path / "new.csv", [{"file_name": corpus / "u0.wav", "text": "aß 0"}])
    second = train(table, tmp_path / "second", {"optimizer.lr": 0}, init=first, updates=1)
    old, new = (load_model(path).text_head() for path in (first, second))
    assert new.units.tokens == [*" abcd", "0", "ß"]
    for name, before in old.state_dict().items():
        after = new.state_dict()[name]
        for axis, size in enumerate(before.shape):
            if after.size(axis) != size:
                after = after.index_select(axis, torch.tensor([*range(5), *range(7, size + 2)]))
        assert after.equal(before)


def test_an_imported_model_keeps_its_letters_too(corpus, hub, tmp_path):
    save_model(old := load_model(f"{hub}/ctc"), tmp_path / "saved")
    run = finetune(corpus, tmp_path / "run", tmp_path / "saved", {"optimizer.lr": 0})
    assert (new := load_model(run).text_head()).units.tokens == [*" AB'CD"]
    assert new.output.weight[[0, 1, 2, 3, -1]].equal(old.text_head().output.weight)


@pytest.mark.parametrize(
    ("preset", "settings", "expected"),
    [
        ("low-resource", {}, "standardizer top"),
        ("low-resource", {"model.encoder.mix": [1, 3]}, "mix standardizer top"),
        ("low-resource", {"init.train_layers": 1}, "layer3 standardizer top"),
        (
            "low-resource",
            {"model.encoder.adapter_rank": 2},
            "standardizer top layer1+ layer2+ layer3+",
        ),
        (None, {"model.encoder.adapter_rank": 2, "freeze": []}, "layer1+ layer2+ layer3+"),
    ],
)
def test_a_recipe_fits_itself_to_the_encoder(corpus, hub, tmp_path, preset, settings, expected):
    run = finetune(corpus, tmp_path, f"{hub}/ctc", settings, preset=preset)
    assert moved(run, f"{hub}/ctc") == set(expected.split())


def test_the_pretrained_layers_keep_their_lr_beside_other_groups(corpus, hub, tmp_path):
    run = finetune(corpus, tmp_path, f"{hub}/ctc", {"schedule": "constant"}, 4, preset="wav2letter")
    rates = events(run, "train")[-1]["rates"]
    assert len(rates) == 3 and rates["frontend,encoder.front,encoder.layer*"] <= 1e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.encoder.layers": 4}, "has only 3"),
        ({"init.train_layers": 4}, "has only 3"),
        ({"init.train_layers": 0, "model.encoder.adapter_rank": 2}, "would not learn"),
    ],
)
def test_what_could_not_be_obeyed_is_refused(corpus, hub, tmp_path, settings, message):
    with pytest.raises(sonant.SonantError, match=message):
        finetune(corpus, tmp_path, f"{hub}/ctc", settings)


def test_init_takes_the_shape_and_weights_of_its_model(trained, corpus, tmp_path):
    still = {"optimizer.lr": 0}
    run = sonant.train(corpus, out=tmp_path, init=trained, updates=1, overrides=still, quiet=True)
    assert same_tensors(weights_in(run.model_path), weights_in(trained.model_path))


def test_init_can_take_a_part(trained, corpus, tmp_path):
    settings = {"optimizer.lr": 0, "init.parts": ["encoder.layer1"]}
    new = weights_in(train(corpus, tmp_path, settings, init=trained, updates=1).model_path)
    old = weights_in(trained.model_path)
    same = {name for name in new if name in old and new[name].equal(old[name])}
    assert same == {name for name in new if name.startswith("encoder.layer1.")}


def test_init_says_what_did_not_match(trained, tmp_path, caplog):
    rows = make_corpus(tmp_path / "data", 8)
    respelt = [row | {"text": row["text"].replace("a", "é")} for row in rows]
    write_table(tmp_path / "data/metadata.csv", respelt)
    settings = {"model.encoder.layers": 3, "model.encoder.front_channels": 8}
    train(tmp_path / "data", tmp_path / "run", settings, init=trained, updates=1)
    assert "vocabularies differ" not in caplog.text
    assert "shapes differ: encoder.front" in caplog.text
    assert "lacks them: encoder.layer3" in caplog.text


def test_the_init_model_is_loaded_once_and_freed_before_training(
    trained, corpus, tmp_path, monkeypatch
):
    loaded = []

    def load(source, **options):
        model = load_model(source, **options)
        loaded.append(weakref.ref(model))
        return model

    def start_training(*args):
        gc.collect()
        assert [model() for model in loaded] == [None]
        return Trainer(*args)

    monkeypatch.setattr("sonant.training.warm_start.load_model", load)
    monkeypatch.setattr("sonant.training.worker.Trainer", start_training)
    train(corpus, tmp_path, {"lm.enabled": False}, init=trained, updates=1)


def test_letters_that_capitals_lose_are_told_and_can_be_kept(corpus, hub, tmp_path, caplog):
    write_table(table := tmp_path / "new.csv", [{"file_name": corpus / "u0.wav", "text": "aß"}])
    finetune(table, tmp_path / "upper", f"{hub}/ctc", updates=1)
    assert "lose these letters: ß." in caplog.text
    run = finetune(
        table, tmp_path / "lower", f"{hub}/ctc", {"optimizer.lr": 0}, text={"case": "lower"}
    )
    old, new = (load_model(path).text_head() for path in (f"{hub}/ctc", run))
    assert new.units.tokens == [*" ab'ß"]
    assert new.output.weight[[0, 1, 2, 3, -1]].equal(old.output.weight)
