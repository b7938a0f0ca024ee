"""Whole runs that start from a pretrained encoder, or with new letters."""

import shutil

import pytest
import torch

import sonant
from sonant.model.io import load_model, save_model
from tests.helpers import (
    events,
    last_state,
    same_tensors,
    speak,
    tiny_pretrained,
    train,
    write_table,
)

RATE = {"sample_rate": 16_000}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    tiny_pretrained(folder / "ctc")
    for family in ("wavlm", "whisper"):
        tiny_pretrained(folder / family, family, has_head=False)
    return f"hf:{folder}"


def tune(data, out, init, settings=None, updates=3, **options):
    usual = {"batch.seconds": 8, "validation.every": "100%", "validation.train_sample": 0}
    overrides = usual | {"lm.enabled": False, "precision": "float32"} | (settings or {})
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
    """The parts below the heads that differ from the source's."""
    before, after = (load_model(one, needs_head=False).state_dict() for one in (source, run))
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
    ("name", "settings", "wanted"),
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
def test_only_what_is_asked_for_learns(corpus, hub, tmp_path, name, settings, wanted):
    run = tune(corpus, tmp_path, f"{hub}/{name}", settings)
    assert moved(run, f"{hub}/{name}") == set(wanted.split())


def test_stored_layers_give_what_computing_them_does(corpus, hub, tmp_path, monkeypatch):
    settings = {"init.train_layers": 1, "model.encoder.mix": [1, 3], "augment": None}
    stored = tune(corpus, tmp_path / "stored", f"{hub}/wavlm", settings)
    monkeypatch.setattr("sonant.training.data.frozen_cache.layers_to_cache", lambda *_: ())
    computed = tune(corpus, tmp_path / "computed", f"{hub}/wavlm", settings)
    assert [
        "stored up to layer 2" in (one.path / "log.txt").read_text() for one in (stored, computed)
    ] == [True, False]
    for event, key in (("train", "losses"), ("valid", "loss")):
        assert events(stored, event)[0][key] == pytest.approx(
            events(computed, event)[0][key], rel=0.01
        )


def test_it_resumes_exactly_with_no_hub(corpus, tmp_path):
    tiny_pretrained(tmp_path / "hub")
    settings = {
        "init.train_layers": 1,
        "schedule": {"kind": "constant", "warmup": 0},
        "validation.every": 2,
    }
    whole, parted = (
        tune(corpus, tmp_path / str(n), f"hf:{tmp_path}/hub", settings, n) for n in (4, 2)
    )
    shutil.rmtree(tmp_path / "hub")
    assert same_tensors(last_state(whole), last_state(sonant.resume(parted, updates=4, quiet=True)))


@pytest.mark.parametrize("preset", ["hybrid", "transducer", "wav2letter", "joint-cpc"])
def test_it_goes_under_any_head(corpus, hub, tmp_path, preset):
    extra = {"unlabelled": corpus} if preset == "joint-cpc" else {}
    run = tune(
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
    run = tune(
        corpus, tmp_path, f"{hub}/ctc", small | {"augment": None}, 400, preset="low-resource"
    )
    assert sonant.evaluate(sonant.load(run), f"{corpus}:train").wer <= 15


@pytest.mark.parametrize("head", ["ctc", "asg", "attention", "transducer"])
def test_old_letters_keep_their_weights_beside_new_ones(corpus, tmp_path, head):
    settings = {"model.heads": {"ctc": None, "intermediate": None, "own": head}}
    settings["losses"] = {"ctc": None, "intermediate": None, "own": 1}
    first = train(corpus, tmp_path / "first", settings, updates=3)
    write_table(table := tmp_path / "new.csv", [{"file_name": corpus / "u0.wav", "text": "aß 0"}])
    second = train(table, tmp_path / "second", {"optimizer.lr": 0}, init=first, updates=1)
    old, new = (load_model(one).text_head() for one in (first, second))
    assert new.tokenizer.tokens == [*" abcd", "0", "ß"]
    for name, before in old.state_dict().items():
        after = new.state_dict()[name]
        for axis, size in enumerate(before.shape):
            if after.size(axis) != size:
                after = after.index_select(axis, torch.tensor([*range(5), *range(7, size + 2)]))
        assert after.equal(before)


def test_an_imported_model_keeps_its_letters_too(corpus, hub, tmp_path):
    save_model(old := load_model(f"{hub}/ctc"), tmp_path / "saved")
    run = tune(corpus, tmp_path / "run", tmp_path / "saved", {"optimizer.lr": 0})
    assert (new := load_model(run).text_head()).tokenizer.tokens == [*" AB'CD"]
    assert new.output.weight[[0, 1, 2, 3, -1]].equal(old.text_head().output.weight)


@pytest.mark.parametrize(
    ("preset", "settings", "wanted"),
    [
        ("low-resource", {}, "mix top"),
        ("low-resource", {"model.encoder.adapter_rank": 2}, "mix top layer1+ layer2+ layer3+"),
        (None, {"model.encoder.adapter_rank": 2, "freeze": []}, "layer1+ layer2+ layer3+"),
    ],
)
def test_a_recipe_fits_itself_to_the_encoder(corpus, hub, tmp_path, preset, settings, wanted):
    run = tune(corpus, tmp_path, f"{hub}/ctc", settings, preset=preset)
    assert moved(run, f"{hub}/ctc") == set(wanted.split())


def test_the_pretrained_layers_keep_their_rate_beside_other_groups(corpus, hub, tmp_path):
    run = tune(corpus, tmp_path, f"{hub}/ctc", {"schedule": "constant"}, 4, preset="wav2letter")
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
        tune(corpus, tmp_path, f"{hub}/ctc", settings)


def test_letters_that_capitals_lose_are_told_and_can_be_kept(corpus, hub, tmp_path, caplog):
    write_table(table := tmp_path / "new.csv", [{"file_name": corpus / "u0.wav", "text": "aß"}])
    tune(table, tmp_path / "upper", f"{hub}/ctc", updates=1)
    assert "lose these letters: ß." in caplog.text
    run = tune(table, tmp_path / "lower", f"{hub}/ctc", {"optimizer.lr": 0}, text={"case": "lower"})
    old, new = (load_model(one).text_head() for one in (f"{hub}/ctc", run))
    assert new.tokenizer.tokens == [*" ab'ß"]
    assert new.output.weight[[0, 1, 2, 3, -1]].equal(old.output.weight)
