"""A run stores large frozen weights once, and loses nothing by it."""

import itertools
import shutil
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import sonant
from sonant.model.file_format import MODEL_FORMAT
from sonant.model.io import load_model, save_model
from sonant.training.trainer import Trainer
from sonant.utils import tensor_file
from sonant.utils.errors import TrainingInterrupted
from tests.helpers import last_state, make_corpus, same_tensors, tiny_pretrained, train

FROZEN = "encoder.layer1"
SETTINGS = {
    "freeze": [FROZEN],
    "schedule": {"kind": "constant", "warmup": 0},
    "validation.every": 2,
    "checkpoints": {"top": 2, "every": 3, "average": "top"},
    "lm.enabled": False,
}
LIMIT = "sonant.model.frozen_file.MIN_FROZEN_BYTES"


class Killed(BaseException):
    pass


@pytest.fixture(scope="module", autouse=True)
def small_counts_as_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LIMIT, 1)
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    make_corpus(folder := tmp_path_factory.mktemp("data"), 12)
    return folder


@pytest.fixture(scope="module")
def plain(data, tmp_path_factory):
    """The same run, with all the weights in every file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LIMIT, 10**9)
        return train(data, tmp_path_factory.mktemp("plain"), SETTINGS, updates=6).path


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("finished"), SETTINGS, updates=6).path


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copied")


def has_frozen(tensors):
    return any(FROZEN in name for name in tensors)


def files_with_frozen(folder):
    patterns = "*.sonant", "*.checkpoint", "*.weights", "*.partial"
    paths = (path for pattern in patterns for path in folder.rglob(pattern))
    return sorted(path.name for path in paths if has_frozen(load_file(path)))


def weights(path):
    return load_model(path).state_dict()


def assert_same_as(run, plain):
    assert files_with_frozen(run) == ["model.sonant"]
    assert same_tensors(load_file(run / "model.sonant"), load_file(plain / "model.sonant"))
    state = {name: tensor for name, tensor in last_state(plain).items() if FROZEN not in name}
    assert same_tensors(last_state(run), state)


def test_every_model_is_as_if_it_held_all_its_weights(copied, plain):
    assert_same_as(copied, plain)
    names = [path.relative_to(plain) for path in plain.glob("checkpoints/*.sonant")]
    assert len(names) >= 6 and len(files_with_frozen(plain)) == len(names) + 3
    assert all(same_tensors(weights(copied / name), weights(plain / name)) for name in names)


def test_what_a_later_stage_trains_is_not_frozen(data, tmp_path):
    first = {"updates": 1, "tasks": {"first": {"freeze": [FROZEN, "encoder.layer2"]}}}
    run = train(data, tmp_path, SETTINGS | {"stages": [first, {}]}, updates=2)
    assert not has_frozen(last_state(run)) and any("layer2" in name for name in last_state(run))


def test_they_are_written_twice_and_read_once(data, tmp_path, monkeypatch):
    counts = Counter()
    write, read = tensor_file._write_safetensors, tensor_file._read_tensor

    def counting_write(file, tensors, metadata):
        counts.update(("written", key) for key in tensors if FROZEN in key)
        write(file, tensors, metadata)

    def counting_read(file, key):
        counts.update([("read", key)] if FROZEN in key else [])
        return read(file, key)

    monkeypatch.setattr(tensor_file, "_write_safetensors", counting_write)
    monkeypatch.setattr(tensor_file, "_read_tensor", counting_read)
    train(data, tmp_path, SETTINGS, updates=6)
    assert {(action, count) for (action, _), count in counts.items()} == {
        ("written", 2),
        ("read", 1),
    }


def kill_in_write(patch, number):
    """Die just before the given write takes effect."""
    real, writes = Path.replace, itertools.count(1)

    def replace(partial, target):
        if target.suffix in (".sonant", ".checkpoint", ".weights") and next(writes) == number:
            raise Killed
        return real(partial, target)

    patch.setattr(Path, "replace", replace)


def test_dying_in_any_write_changes_nothing(data, plain, tmp_path, monkeypatch):
    for number in itertools.count(1):
        with monkeypatch.context() as patch:
            kill_in_write(patch, number)
            try:
                train(data, tmp_path / "run", SETTINGS, updates=6)
                break
            except Killed:
                moved = (tmp_path / "run").rename(tmp_path / str(number))
        if (moved / "model.sonant").exists():
            assert has_frozen(weights(moved))
        assert_same_as(sonant.resume(moved, quiet=True).path, plain)
    assert number > 12


@pytest.mark.parametrize("death", [1, 2, 5])
def test_a_run_is_extended_after_its_model_was_rewritten(
    copied, plain, tmp_path, monkeypatch, death
):
    with monkeypatch.context() as patch:
        patch.setattr(LIMIT, 10**9)
        longer = sonant.resume(shutil.copytree(plain, tmp_path / "plain"), updates=10, quiet=True)
    save_model(load_model(copied), copied / "model.sonant", is_retuned=True)  # As `tune` does.
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_in_write(patch, death + 1)
        sonant.resume(copied, updates=10, quiet=True)
    sonant.resume(copied, updates=10, quiet=True)
    for tuned in copied.glob("tuned-*"):
        assert has_frozen(weights(tuned.rename(tmp_path / tuned.name)))
    assert_same_as(copied, longer.path)


def test_a_run_that_held_them_in_every_file_goes_on_with_one_copy(plain, tmp_path):
    run = sonant.resume(shutil.copytree(plain, tmp_path / "run"), updates=10, quiet=True)
    assert not has_frozen(last_state(run)) and has_frozen(load_file(run.model_path))


def test_an_int8_encoder_resumes_exactly_without_its_init_model(data, tmp_path):
    tiny_pretrained(tmp_path / "hub", hidden_size=128, intermediate_size=128)
    settings = {key: value for key, value in SETTINGS.items() if key != "freeze"}
    settings |= {"model.encoder": {"int8": True, "top": "lstm"}, "precision": "float32"}
    options = {"init": f"hf:{tmp_path}/hub", "overrides": settings, "threads": 1, "quiet": True}
    whole, parted = (
        sonant.train(data, out=tmp_path / str(n), updates=n, **options) for n in (4, 2)
    )
    shutil.rmtree(tmp_path / "hub")
    resumed = sonant.resume(parted, updates=4, quiet=True)
    assert same_tensors(last_state(whole), last_state(resumed))
    assert same_tensors(weights(whole), weights(resumed))
    assert any(tensor.dtype == torch.int8 for tensor in load_file(resumed.model_path).values())
    assert not any(name.startswith("model/encoder.layer") for name in last_state(resumed))


def test_a_stopped_run_has_a_model_that_can_be_shared(data, plain, tmp_path, monkeypatch):
    real = Trainer._train_step

    def step(self, name, clocks):
        if clocks.run.update == 3:
            signal.raise_signal(signal.SIGINT)
        real(self, name, clocks)

    monkeypatch.setattr(Trainer, "_train_step", step)
    with pytest.raises(TrainingInterrupted):
        train(data, tmp_path, SETTINGS, updates=6)
    assert files_with_frozen(tmp_path) == ["model.sonant"]
    assert_same_as(sonant.resume(tmp_path, quiet=True).path, plain)


def test_a_model_outside_its_folder_gives_a_cure_that_works(finished, tmp_path):
    original = finished / "checkpoints/average.sonant"
    (link := tmp_path / "link.sonant").symlink_to(original)
    assert same_tensors(weights(link), weights(original))
    path = shutil.copy(original, tmp_path)
    with pytest.raises(sonant.SonantError, match=r"average\.sonant holds only.*model\.sonant"):
        load_model(path)
    shutil.copy(finished / "model.sonant", tmp_path)
    assert same_tensors(weights(path), weights(original))


def test_other_weights_of_the_same_names_are_never_taken(copied, finished):
    model = load_model(copied)
    with torch.no_grad():
        next(model.get_submodule(FROZEN).parameters()).view(-1)[0] += 1
    save_model(model, copied / "model.sonant")
    with pytest.raises(sonant.SonantError, match=r"cannot be resumed.*its own model\.sonant"):
        sonant.resume(copied, updates=7, quiet=True)
    shutil.copy(finished / "model.sonant", copied)
    assert sonant.resume(copied, updates=7, quiet=True).metrics()[-1]["update"] == 7


@pytest.mark.parametrize("value", [None, {"digest": "../x", "names": ["a"]}, {"digest": "0" * 64}])
def test_a_malformed_reference_is_refused(finished, tmp_path, value):
    header, tensors = MODEL_FORMAT.read(finished / "checkpoints/average.sonant")
    MODEL_FORMAT.write(tmp_path / "model.sonant", header | {"frozen": value}, tensors)
    with pytest.raises(sonant.SonantError, match="damaged: 'frozen'"):
        load_model(tmp_path)


def test_an_adapted_model_is_self_contained(finished, data, tmp_path):
    source, out = finished / "checkpoints/average.sonant", tmp_path / "adapted.sonant"
    options = {"updates": 1, "tolerance": float("inf"), "overrides": {"freeze": [FROZEN]}}
    sonant.adapt(source, data, out=out, quiet=True, **options)
    assert files_with_frozen(tmp_path) == ["adapted.sonant"]
    before, after = weights(source), weights(out)
    changed = [name for name in before if not before[name].equal(after[name])]
    assert changed and not has_frozen(changed)
