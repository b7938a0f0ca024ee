"""Every command works on a frozen int8 w2v-BERT, with averaged layers under a new encoder."""

import shutil
import sys

import httpx
import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile
import torch
from rapidfuzz.distance import Levenshtein
from safetensors.torch import load_file

import sonant
from sonant.audio.io import Audio
from sonant.corpus.batch import pad_features
from sonant.model.io import load_model
from sonant.model.lora_linear import multiply_in_floats
from sonant.utils.parallel import torch_threads
from tests.helpers import (
    eventually,
    last_state,
    random_sentences,
    same_tensors,
    speak,
    speak_long,
    spoken_file,
    tiny_pretrained,
    write_text,
)
from tests.serve.conftest import serving  # noqa: F401

RATE = {"sample_rate": 16_000}
UPDATES = 120
SETTINGS = {
    "model.encoder": {"layers": 2, "average": [1, 2], "standardise": True, "noise": 0.1},
    "model.encoder.top": {"width": 32, "layers": 1, "heads": 2},
    "schedule": {"kind": "constant", "warmup": 0},
    "optimizer.lr": 0.02,
    "augment": None,
    "batch.seconds": 8,
    "validation": {"every": 60, "train_sample": 0},
    "lm.enabled": False,
    "precision": "float32",
}


@pytest.fixture(scope="module", autouse=True)
def small_counts_as_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sonant.model.frozen_file.MIN_FROZEN_BYTES", 1)
        yield


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    """A run that has learned the tones, and whose pretrained model is gone."""
    hub = tmp_path_factory.mktemp("hub")
    tiny_pretrained(hub, "wav2vec2-bert", has_head=False, hidden_size=128, intermediate_size=128)
    options = {"init": f"hf:{hub}", "overrides": SETTINGS, "threads": 1, "device": "cpu"}
    out = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)  # The plain install lacks it.
        trained = sonant.train(corpus, out=out, updates=UPDATES, quiet=True, **options)
    shutil.rmtree(hub)
    return trained


def pretrained_weights(tensors):
    prefixes = "encoder.front", "encoder.layer"
    return {k: x for k, x in tensors.items() if k.removeprefix("model/").startswith(prefixes)}


def assert_keeps_its_encoder(path, run):
    stored = pretrained_weights(load_file(path))
    assert sum(tensor.dtype == torch.int8 for tensor in stored.values()) == 2 * 8
    assert same_tensors(stored, pretrained_weights(load_file(run.model_path)))


def letters(text):
    """Drop the spaces, which so brief a run places only roughly."""
    return text.replace(" ", "")


def assert_hears(model, text, **options):
    transcript = sonant.load(model, **options).transcribe(speak(text), **RATE)
    assert letters(transcript.text) == letters(text)


@torch.no_grad()
def compute_taps(model, *clips):
    return model(*pad_features([model.frontend.extract(Audio(clip, 16_000)) for clip in clips]))


def test_neither_the_batch_nor_the_threads_change_what_is_rounded(run):
    """Rounding to 8 bits would turn the least difference below a layer into a large one above."""
    model, clips = load_model(run), [speak("cad ab"), speak("dc bad a cad " * 4), speak("a")]
    alone = [compute_taps(model, clip)["layer2"].values[0] for clip in clips]
    for threads in (1, 2, 3):
        with torch_threads(threads):
            together = compute_taps(model, *clips)["layer2"].values
        for row, expected in zip(together, alone, strict=True):
            torch.testing.assert_close(row[: len(expected)], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("feature", ["avx512_vnni", "neither"])
def test_other_processors_hear_the_same_also_in_bfloat16(run, feature, monkeypatch):
    model, clip = load_model(run), speak("cad ab")
    expected = compute_taps(model, clip)["layer2"].values
    monkeypatch.setattr("sonant.model.int8.cpu_has", lambda *names: feature in names)
    assert_hears(run, "cad ab")
    batch = pad_features([model.frontend.extract(Audio(clip, 16_000))])
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        error = model(*batch)["layer2"].values - expected
    assert error.norm() < 0.1 * expected.norm()


def test_long_files_and_many_files_go_through_in_bounded_batches(run, tmp_path):
    samples, _ = speak_long(sentences := random_sentences(250))
    soundfile.write(tmp_path / "long.flac", samples, 16_000)
    recognizer, frames = sonant.load(run), []
    layer = recognizer.model.encoder.layer1
    layer.register_forward_pre_hook(lambda _, inputs: frames.append(inputs[1].lengths))
    transcript = recognizer.transcribe(tmp_path / "long.flac")
    expected = "".join(map("".join, sentences))
    assert transcript.duration > 360
    assert Levenshtein.distance(letters(transcript.text), expected) < 0.1 * len(expected)
    assert max(map(max, frames)) <= 40 * 50
    first_of_many = len(frames)
    [text] = {one.text for one in recognizer.transcribe([speak("cad ab")] * 300, **RATE)}
    assert letters(text) == "cadab" and len(frames) - first_of_many < 10
    assert max(len(batch) * max(batch) for batch in frames) <= 120 * 50


def test_it_aligns(run):
    samples, starts = speak_long([["cad", "ab", "dc"]])
    words = sonant.load(run).align(samples, "cad ab dc", **RATE).words
    assert [word.start for word in words] == pytest.approx(starts, abs=0.15)


@pytest.mark.parametrize("text", ["bad cab", "dead"], ids=["old letters", "a new letter"])
def test_it_adapts(run, tmp_path, text):
    options = {"out": tmp_path / "adapted.sonant", "tolerance": 100, "quiet": True}
    result = sonant.adapt(run, audio=speak(text), text=text, **RATE, **options)
    assert_hears(result.model, text)
    assert_keeps_its_encoder(result.model, run)


def test_it_is_tuned(run, corpus, tmp_path):
    text = write_text(tmp_path / "text.txt", *map(" ".join, random_sentences(50)))
    tuning = sonant.tune(run, corpus, lm_text=text, out=tmp_path / "tuned.sonant")
    assert tuning.wer <= tuning.greedy_wer and load_model(tuning.model).lm
    assert_hears(tuning.model, "cad ab")
    assert_keeps_its_encoder(tuning.model, run)


def test_it_resumes_exactly(run, tmp_path):
    whole, parted = (shutil.copytree(run.path, tmp_path / name) for name in ("whole", "parted"))
    for folder, updates in ((whole, 4), (parted, 2), (parted, 4)):
        sonant.resume(folder, updates=UPDATES + updates, quiet=True)
    assert same_tensors(last_state(whole), last_state(parted))
    assert not same_tensors(last_state(whole), last_state(run))
    assert not pretrained_weights(last_state(parted)) and not list(parted.glob("frozen-*"))
    assert_keeps_its_encoder(parted / "model.sonant", run)


def test_it_is_served_and_learns_a_correction(run, serving, tmp_path):  # noqa: F811
    url = serving(run, corrections=tmp_path, adapting={"tolerance": 100}).url

    def post(route, spoken, **fields):
        files = {"file": spoken_file(spoken)}
        return httpx.post(f"{url}/v1/{route}", files=files, data=fields, timeout=60).json()

    def status():
        return httpx.get(f"{url}/v1/corrections", timeout=60).json()["data"][0]["status"]

    assert letters(post("audio/transcriptions", "cad ab")["text"]) == "cadab"
    post("corrections", "dead", text="dead")
    eventually(lambda: status() not in ("waiting", "learning"))
    assert status() == "learned" and post("audio/transcriptions", "dead")["text"] == "dead"
    [learned] = tmp_path.glob("learning/*.sonant")
    assert not pretrained_weights(load_file(learned))


@pytest.mark.parametrize("int8", [False, True])
def test_its_onnx_graph_keeps_the_integers(run, tmp_path, int8):
    [path] = sonant.export(run, tmp_path / "model.onnx", int8=int8)
    model, samples = load_model(run), speak("dc bad a cad " * 4)
    multiply_in_floats(model)
    session = onnxruntime.InferenceSession(path)
    inputs = {"samples": samples[None], "lengths": np.array([len(samples)])}
    found = np.exp(session.run(["log_probs"], inputs)[0])
    expected = model.text_head()(compute_taps(model, samples)).detach().exp()
    np.testing.assert_allclose(found, expected, atol=0.1 if int8 else 1e-3)
    stored = (one for one in onnx.load(path).graph.initializer if one.data_type == one.INT8)
    quantized = (x for x in model.buffers() if x.dtype == torch.int8)
    assert sum(np.prod(one.dims) for one in stored) >= sum(x.numel() for x in quantized)


def test_what_it_cannot_do_is_refused_with_a_cure(run, tmp_path):
    with pytest.raises(sonant.SonantError, match=r"an average of layers.*export it as ONNX"):
        sonant.export(run, tmp_path / "folder", format="hf")
    with pytest.raises(sonant.SonantError, match="stream"):
        sonant.load(run).stream(16_000)
    assert_hears(run, "cad ab", int8=True)  # The option is harmless.
