"""Tests of real and pretend GPUs, of half precision, and of running out of memory."""

import json

import pytest
import torch

import sonant
from sonant.model.heads.ctc import CtcHead
from sonant.model.model import Model
from sonant.training.optim.optimizers import LossScaler
from sonant.training.step import Task
from sonant.utils.errors import TrainingError
from tests.helpers import events, last_state, same_tensors, speak, tiny_pretrained, train
from tests.pretend_gpu import DEVICE, PretendGpu
from tests.training.families import FAMILIES, family

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
PLAIN = {"optimizer": {"kind": "sgd", "lr": 0.05}, "model.encoder.dropout": 0, "lm.enabled": False}
PLAIN["precision"] = "float32"  # Runs are compared more closely than bfloat16 rounds.
READS_BACK = {"mbr", "mocha", "discourse"}  # They search, align or keep a state on the host.


def weights(run):
    return {key: tensor for key, tensor in last_state(run).items() if key.startswith("model/")}


def losses(run):
    return [line["losses"]["total"] for line in events(run, "train")]


@pytest.fixture
def gpu(monkeypatch):
    """Make the pretend GPU the chosen device. Its `in_updates` lists the waits inside updates."""
    pretend, train_step = PretendGpu(), Task.train_step
    for module in ("utils.devices", "recognition.recognizer"):
        monkeypatch.setattr(f"sonant.{module}.choose_device", lambda *_: DEVICE)
    monkeypatch.setattr(
        "sonant.training.data.loader.prefetch_map", lambda f, items, **_: (f(x) for x in items)
    )
    pretend.in_updates = []

    def watched(*args):
        pretend.waits.clear()
        result = train_step(*args)
        pretend.in_updates += pretend.waits
        return result

    monkeypatch.setattr(Task, "train_step", watched)
    return pretend


@pytest.mark.parametrize("name", [*FAMILIES, "streamed", "pretrained", "w2v-bert"])
@pytest.mark.slow
def test_on_another_device_a_run_is_alike_and_waits_once_an_update(name, corpus, tmp_path, request):
    settings, options = family(name if name in FAMILIES else "ctc", corpus)
    settings |= {"watch.every": 1, "validation.max_utterances": 2, "data.train.max_utterances": 24}
    if name == "streamed":
        settings |= {"data.train.stream": True, "augment.specaugment.probability": 1}
    if name in ("pretrained", "w2v-bert"):
        tiny_pretrained(tmp_path / "hub", "wav2vec2-bert" if name == "w2v-bert" else "wav2vec2")
        settings = {key: value for key, value in settings.items() if "model." not in key}
        settings |= {"model.encoder.width": 16, "model.encoder.layers": 3, "precision": "float32"}
        options = {"init": f"hf:{tmp_path / 'hub'}"}
    exact = settings | {"precision": "float32"}  # The pretend GPU rounds nothing either.
    cpu_run = train(corpus, tmp_path / "here", exact, updates=4, **options)
    hyp = sonant.load(cpu_run).transcribe(speak("cad"), sample_rate=16_000)
    with request.getfixturevalue("gpu") as gpu:
        gpu_run = train(corpus, tmp_path / "there", settings, updates=4, **options)
        waits = gpu.in_updates.copy()
        assert sonant.load(cpu_run).transcribe(speak("cad"), sample_rate=16_000).text == hyp.text
        if name == "ctc":
            assert len(losses(sonant.resume(gpu_run, updates=5, quiet=True))) == 5
    assert losses(gpu_run)[:4] == pytest.approx(losses(cpu_run), rel=0.01)
    assert waits == ["base.py:materialize"] * 4 or name in READS_BACK


@needs_gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_a_gpu_has_the_losses_of_the_cpu(name, corpus, tmp_path):
    settings, options = family(name, corpus)
    settings |= {"watch.every": 1, "precision": "float32"}
    runs = [
        train(corpus, tmp_path / device, settings, updates=4, device=device, **options)
        for device in ("cpu", "cuda")
    ]
    assert losses(runs[1]) == pytest.approx(losses(runs[0]), rel=0.02)


@needs_gpu
@pytest.mark.parametrize(
    "settings",
    [{"precision": "float16"}, {"precision": "bfloat16"}, {"compile": True, "recompute": True}],
    ids=str,
)
def test_a_gpu_learns(settings, corpus, tmp_path):
    settings = settings | {"data.train.stream": True}
    run = train(corpus, tmp_path, settings, updates=300, device="cuda")
    hyp = sonant.load(run, device="cuda").transcribe(speak("cad ab"), sample_rate=16_000)
    assert hyp.text == "cad ab"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_the_deterministic_mode_repeats_and_is_then_switched_off(device, corpus, tmp_path):
    options = {"updates": 4, "device": device, "deterministic": True}
    runs = [train(corpus, tmp_path / name, {"lm.enabled": False}, **options) for name in "ab"]
    assert same_tensors(*map(last_state, runs))
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(("device", "message"), [("tpu", "Choose from"), ("cuda:99", "GPU 99")])
def test_a_device_that_is_not_there_is_refused(device, message, corpus, tmp_path):
    with pytest.raises(sonant.SonantError, match=message):
        train(corpus, tmp_path, updates=1, device=device)


def on_batches(monkeypatch, change):
    """Call `change` with each training batch and its CTC loss."""
    real = CtcHead.loss

    def loss(head, name, taps, batch):
        result = real(head, name, taps, batch)
        if batch.clocks and head.name == "ctc":
            change(batch, result)
        return result

    monkeypatch.setattr(CtcHead, "loss", loss)


@pytest.mark.parametrize("options", [{}, {"preset": "accent-maml", "group_by": "speaker"}], ids=str)
def test_an_overflow_halves_the_scale_and_retries_the_batch(options, corpus, tmp_path, monkeypatch):
    settings = PLAIN | {"precision": "float16", "batch.utterances": 8, "watch.every": 1}
    clean, seen = train(corpus, tmp_path / "clean", settings, updates=5, **options), []

    def overflow(batch, loss):
        if batch.clocks.run.update == 5 and not seen:
            seen.append(loss.values.register_hook(lambda gradient: gradient * 1e9))

    on_batches(monkeypatch, overflow)
    run = train(corpus, tmp_path / "run", settings, updates=5, **options)
    lines, before = events(run, "train"), events(clean, "train")
    assert [(line["updates"], line["skipped"]) for line in lines] == [(1, 0)] * 5
    assert [line["audio_seconds"] for line in lines] == [line["audio_seconds"] for line in before]
    scale = lines[-1]["figures"]["loss_scale"]
    assert scale == before[-1]["figures"]["loss_scale"] / 2
    assert scale in [
        tensor[0] for key, tensor in last_state(run).items() if key.endswith("loss_scale")
    ]
    torch.testing.assert_close(weights(run), weights(clean), atol=1e-4, rtol=0)


def test_the_scale_grows_while_all_is_well_and_has_a_floor(corpus, tmp_path, monkeypatch):
    scale, values = LossScaler(), []
    for _ in range(5):
        values.append(scale.value)
        for _ in range(2000):
            scale.record_good_step()
    assert values == [4096, 8192, 16_384, 32_768, 32_768]
    on_batches(monkeypatch, lambda _, loss: loss.values.register_hook(lambda x: x * torch.inf))
    with pytest.raises(TrainingError, match=r"at any scale, the gradient is not finite for u\d+"):
        train(corpus, tmp_path, PLAIN | {"precision": "float16", "batch.utterances": 1}, updates=2)


@pytest.mark.parametrize("name", ["ctc", "joint-cpc", "maml"])
@pytest.mark.parametrize("is_backward", [False, True])
def test_running_out_of_memory_splits_the_batch(
    name, is_backward, corpus, tmp_path, monkeypatch, caplog
):
    settings, options = family(name, corpus)
    settings |= PLAIN | {"batch.per_group": 6} if name == "maml" else PLAIN
    clean = train(corpus, tmp_path / "clean", settings, updates=5, **options)
    forward = Model.forward

    def fail(*_):
        raise torch.OutOfMemoryError

    def cramped(model, inputs, *args, **kwargs):
        taps = forward(model, inputs, *args, **kwargs)
        if len(inputs) > 2 and taps["encoder"].values.requires_grad:
            taps["encoder"].values.register_hook(fail) if is_backward else fail()
        return taps

    monkeypatch.setattr(Model, "forward", cramped)
    run = train(corpus, tmp_path / "run", settings, updates=5, **options)
    assert "now split" in caplog.text and "Skipped" not in caplog.text
    assert losses(run) == pytest.approx(losses(clean), rel=1e-4)
    torch.testing.assert_close(weights(run), weights(clean), atol=1e-5, rtol=0)


def test_an_utterance_that_never_fits_is_named(corpus, tmp_path, monkeypatch, caplog):
    def exhaust(batch, _):
        if any(example.utterance.id == "u3" for example in batch.examples):
            torch.empty(1 << 60, dtype=torch.uint8)

    on_batches(monkeypatch, exhaust)
    run = train(corpus, tmp_path, PLAIN, epochs=1)
    assert caplog.text.count("too little memory for u3\n") == 1
    assert json.loads((run.path / "heartbeat.json").read_text())["status"] == "finished"


@pytest.mark.parametrize("key", ["recompute", "compile"])
def test_compiled_or_recomputed_layers_learn_the_same(key, corpus, tmp_path, monkeypatch):
    graphs, real = [], torch.compile
    settings = PLAIN | {"model.encoder.dropout": 0.2, "model.encoder.layers": 1}

    def backend(graph, _):  # The usual one takes a minute, and needs a C++ compiler.
        return graphs.append(graph) or graph

    monkeypatch.setattr(torch, "compile", lambda *x, **y: real(*x, **y, backend=backend))
    runs = [train(corpus, tmp_path / str(x), settings | {key: x}, updates=3) for x in (False, True)]
    torch.testing.assert_close(*map(weights, runs), atol=1e-5, rtol=0)
    assert bool(graphs) == (key == "compile")
    with pytest.raises(sonant.SonantError, match="cannot do this"):
        train(corpus, tmp_path / "lstm", {key: True}, preset="las", updates=1)
