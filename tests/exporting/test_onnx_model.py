"""ONNX graphs are compared with PyTorch, on other audio than export uses to check itself."""

import json
import runpy
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile
import torch

import sonant
from sonant.audio.io import Audio
from sonant.corpus.batch import pad_features
from sonant.exporting import onnx_model
from sonant.model.encoders import subsampling
from sonant.model.heads.attention import AttentionHead
from sonant.model.io import load_model, save_model
from sonant.model.model import Model, ModelSettings
from sonant.model.taps import Frames
from tests.helpers import ROOT, STREAMING_ENCODERS, speak, tiny_lm, tiny_streaming

EXAMPLE = ROOT / "examples/onnx_transcribe.py"
Recognizer = runpy.run_path(str(EXAMPLE))["Recognizer"]
ONE_THREAD = onnxruntime.SessionOptions()
ONE_THREAD.intra_op_num_threads = 1
# The last starts with digital silence.
ROWS = [speak("cad ab dc"), speak("a")[2500:2900], np.pad(speak("bad"), (1000, 0))]
PRETRAINED = {"heads": 2, "inner_width": 16}
WAV2VEC2 = PRETRAINED | {"kind": "wav2vec2", "position_groups": 2}
ARCH = (
    "V -1 NFEAT 1 0;PD 0 4 0;WN 3 C2 1 2 5 3 2 2 0 -1;BN 2 2;M 2 1 2 1;A 3 1 1 1 -1 0;PR;SH;"
    "RES 2 1;C 2 2 3 1 -1;R6;SKIP 0 3 0.7;RO 2 1 0 3;V 40 -1 1 0;L 40 6;POSEMB 6 99;"
    "TR 6 8 2 3 0.1;SINPOSEMB 6;TR 6 8 2 0 0 0 1 1;CFR 6 8 2 2 4 0.1;LSTM 6 3 1 1;RNN 6 NLABEL"
)
MOCHA = {"kind": "lstm", "width": 16, "attention": {"kind": "mocha", "offset": 0}}


def make_model(frontend="logmel", encoder=(), head="ctc", **settings):
    torch.manual_seed(0)
    sizes = {} if "lines" in encoder else {"width": 16, "layers": 2}
    document = {"frontend": frontend, "encoder": sizes | dict(encoder), "heads": {"main": head}}
    model = Model(ModelSettings.parse(document | settings), {"main": {"symbols": list(" ab")}})
    for parameter in model.parameters():  # No gain is then 1, and no adapter idle.
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


@pytest.fixture
def export(tmp_path):
    def exported(model, **options):
        save_model(model, tmp_path / "model.sonant")
        paths = sonant.export(tmp_path / "model.sonant", tmp_path / "model.onnx", **options)
        for path in paths:
            onnx.checker.check_model(path)
        return Recognizer(paths[0], ONE_THREAD)

    return exported


@torch.no_grad()
def compute_taps(model, *rows):
    channels = ([row] if row.ndim == 1 else list(row.T) for row in rows)
    audios = (Audio.from_channels(samples, 16_000) for samples in channels)
    return model(*pad_features([model.frontend.extract(audio) for audio in audios]))


def run_batch(exported, rows):
    samples = np.full((len(rows), max(map(len, rows)) + 7, *rows[0].shape[1:]), np.nan, "float32")
    for padded, row in zip(samples, rows, strict=True):
        padded[: len(row)] = row
    outputs = exported.run("main", samples=samples, lengths=np.array(list(map(len, rows))))
    return [
        row[:length] for row, length in zip(outputs["log_probs"], outputs["frames"], strict=True)
    ]


def greedy_text(model, samples):
    head = model.text_head()
    with torch.no_grad():
        [tokens] = head.scorer(compute_taps(model, samples)).best_path()
    return " ".join(word for word, _ in head.units.decode_words([token.id for token in tokens]))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected.detach().numpy(), atol=2e-3, strict=True)


@pytest.mark.parametrize(
    ("frontend", "encoder", "shifts"),
    [
        ("logmel", {"kind": "lean"}, 1),
        ({"kind": "logmel", "normalise": "speech"}, {"kind": "lean", "layers": 1}, 1),
        ({"kind": "logmel", "normalise": "running"}, {"kind": "conformer", "layers": 1}, 1),
        ({"kind": "power", "normalise": "peak"}, {"kind": "transformer", "front": "linear"}, 1),
        ({"kind": "mfsc", "normalise": "local"}, {"kind": "gated", "stride": 3}, 1),
        ({"kind": "mfcc", "normalise": "windows"}, {"kind": "tds", "layers": 1}, 1),
        ({"kind": "logmel", "normalise": "utterance"}, {"kind": "lstm", "front": "vgg"}, 2),
        (
            {"kind": "waveform", "filters": 8, "channels": 2},
            {"kind": "gru", "pyramid": [2], "stride": 6, "front": "convolutional", "projection": 8},
            1,
        ),
        ("mfsc", {"kind": "arch", "lines": ARCH.split(";")}, 2),
        ({"kind": "arch", "width": 8, "lines": ["C 1 NLABEL 200 160", "R"]}, {"layers": 1}, 1),
        ({"kind": "convolutional", "width": 8}, WAV2VEC2 | {"adapter_rank": 2}, 1),
        (
            {"kind": "convolutional", "width": 8, "norm": "each", "normalise": "none"},
            WAV2VEC2
            | {"buckets": 16, "max_distance": 30, "position_layers": 2, "mix": [1, 2]}
            | {"pre_norm": True, "bottleneck": 4, "top": {"width": 16, "layers": 1}},
            1,
        ),
        ("whisper", PRETRAINED | {"kind": "whisper"}, 1),
        ("whisper", PRETRAINED | {"kind": "whisper", "layers": 1, "stored_positions": 50}, 1),
        ("w2v-bert", PRETRAINED | {"kind": "w2v-bert", "left_positions": 20}, 1),
    ],
    ids=lambda value: value.get("kind", "lean") if isinstance(value, dict) else str(value),
)
def test_every_frontend_and_encoder_scores_a_padded_batch_as_pytorch_does(
    export, frontend, encoder, shifts
):
    model, rows = make_model(frontend, encoder, shifts=shifts), ROWS
    if model.frontend.channels == 2:
        rows = [np.column_stack([row, row[::-1]]) for row in rows]
    for log_probs, row in zip(run_batch(export(model), rows), rows, strict=True):
        assert_close(log_probs, model.text_head()(compute_taps(model, row))[0])


@pytest.mark.parametrize(
    "settings",
    [
        *({"encoder": encoder} for encoder in STREAMING_ENCODERS),
        {"encoder": {"front": "vgg", "stride": 3, "history": 0}, "frontend": {"kind": "mfcc"}},
        {"encoder": {"front": "linear", "layers": 1}, "frontend": {"kind": "power"}},
    ],
    ids=str,
)
def test_a_stream_scores_as_pytorch_does_wherever_it_ends(export, settings):
    exported = export(model := tiny_streaming(**settings))
    edge = exported.about["first_samples"] + exported.about["chunk_samples"]
    for row in [*ROWS, *(ROWS[0][: edge + step] for step in (-161, -1, 0, 1, 160))]:
        assert_close(exported.stream(row)[0], model.text_head()(compute_taps(model, row))[0])


def test_a_streaming_model_can_be_exported_for_whole_utterances(export):
    exported = export(model := tiny_streaming({"layers": 1}), chunk_seconds=0, head="ctc")
    model.set_chunking(0)
    assert_close(run_batch(exported, ROWS)[0], model.head("ctc")(compute_taps(model, ROWS[0]))[0])


@pytest.mark.parametrize(
    "head",
    [
        {"kind": "asg"},
        {"kind": "asg", "garbage": True},
        {"kind": "asg", "states": 2, "tap": "frontend"},
        {"kind": "transducer", "decoder": {"kind": "stateless", "width": 16, "context": 3}},
        {"kind": "transducer", "decoder": {"kind": "lstm", "layers": 2}, "tap": "layer1"},
    ],
    ids=str,
)
def test_the_example_reads_asg_and_transducers_as_sonant_does(export, head):
    model = make_model(encoder={"layers": 1}, head=head)
    text_head = model.text_head()
    getattr(text_head, "joiner", text_head).output.weight.data *= 5
    exported, expected = export(model), [greedy_text(model, row) for row in ROWS]
    assert list(map(exported, ROWS)) == expected and len(set(expected[0])) > 1


@pytest.mark.parametrize(
    "head",
    [
        {"decoder": {"kind": "lstm", "layers": 2, "attention": {"kind": "location", "heads": 2}}},
        {"decoder": {"kind": "transformer", "width": 16}, "backward": True},
        {"decoder": MOCHA, "tap": "layer1"},
        {
            "decoder": {"kind": "lstm", "attention": "dot"},
            "fusion": {"lm": "lm.sonant", "decoder": {"kind": "lstm", "width": 8}},
            "embedding": {"vectors": "vectors.txt", "width": 4, "share": 0.3},
        },
    ],
    ids=["location", "transformer", "mocha", "fused"],
)
@torch.no_grad()
def test_an_attention_decoders_parts_score_several_hypotheses_as_pytorch_does(export, head):
    model = make_model(encoder={"layers": 1}, head={"kind": "attention", **head})
    exported, attention = export(model), model.text_head()
    sequences = [[1, 2, 0, 1], [2, 2, 1, 0], [0, 1, 1, 2], [1, 0, 2, 2]]
    expected = attention.teacher_force(
        compute_taps(model, *ROWS[::2]), sequences, utts=torch.tensor([0, 0, 1, 1])
    )

    samples, lengths = pad_features([row[:, None] for row in ROWS[::2]])
    encoded = exported.run("main", samples=samples[..., 0].numpy(), lengths=lengths.numpy())
    inputs = exported.run("start", **encoded)
    inputs |= {name: array.repeat(2, axis=0) for name, array in inputs.items() if "state" in name}
    for i, tokens in enumerate([np.full(4, attention.eos_id), *expected.targets.T[:-1].numpy()]):
        step = exported.run("decoder", tokens=tokens, **inputs)
        assert_close(step["log_probs"], expected.log_probs[:, i])
        assert_close(step["attention"], expected.output.attention[:, i])
        inputs = {name: step.get(f"next_{name}", array) for name, array in inputs.items()}


def test_the_example_reads_a_streaming_mocha_model_as_sonant_does(export):
    model = tiny_streaming({"layers": 1}, {"kind": "attention", "decoder": MOCHA, "max_rate": 1})
    assert export(model)(ROWS[0]) == greedy_text(model, ROWS[0]) != ""


def test_mocha_writes_the_same_while_frames_arrive_as_the_manual_says(export):
    model = tiny_streaming({"layers": 1}, {"kind": "attention", "decoder": MOCHA})
    model.text_head().decoder.attention.output.weight.data[0] *= -3
    exported, tokens = export(model), [[3], [1], [2], [0], [1]]
    encoded = exported.stream(ROWS[0])[0]

    def scores(counts):
        state, steps = {}, []
        for count in counts:
            inputs = exported.run("start", encoded=encoded[None, :count], frames=np.array([count]))
            inputs |= state
            padding = count - inputs["state3"].shape[2]
            inputs["state3"] = np.pad(inputs["state3"], [(0, 0), (0, 0), (0, padding)])
            for token in tokens[len(steps) :]:
                step = exported.run("decoder", tokens=np.array(token), **inputs)
                if not step["attention"].any():
                    break
                inputs |= (state := {k[5:]: v for k, v in step.items() if k.startswith("next_")})
                steps.append((step["attention"].argmax(), *step["log_probs"][0]))
        return np.array(steps)

    whole = scores([len(encoded)])
    np.testing.assert_allclose(scores(range(1, len(encoded) + 1)), whole, atol=1e-4)
    assert len(whole) > 1 and whole[:, 0].max() > 0


def test_the_example_needs_nothing_of_sonant(trained, tmp_path):
    sonant.export(trained, tmp_path / "model.onnx")
    soundfile.write(tmp_path / "speech.wav", speak("cad ab"), 16_000)
    program = "import runpy, sys; sys.modules.update(sonant=None, torch=None, onnx=None); "
    program += f"runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')"
    command = [sys.executable, "-c", program, "model.onnx", "speech.wav"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "cad ab\n"

    metadata = {
        prop.key: json.loads(prop.value)
        for prop in onnx.load(tmp_path / "model.onnx").metadata_props
    }
    model = load_model(trained)
    assert (
        Model(ModelSettings.parse(metadata["settings"]), model.inventories).settings
        == model.settings
    )
    assert (metadata["units"], metadata["blank"], metadata["sample_rate"]) == (
        list(" abcd"),
        5,
        16_000,
    )


def test_int8_keeps_the_text_and_the_batch_changes_nothing(trained, export):
    exported = export(model := load_model(trained), int8=True)
    [alone], together = run_batch(exported, ROWS[2:]), run_batch(exported, ROWS)
    errors = np.abs(alone - model.text_head()(compute_taps(model, ROWS[2]))[0].detach().numpy())
    assert np.array_equal(alone, together[2]) and 1e-3 < errors.mean() < 0.1
    assert exported(ROWS[0]) == "cad ab dc"


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny_streaming({"kind": "lstm", "width": 128, "layers": 1, "future": 1}),
        lambda: make_model(encoder={"kind": "gated", "width": 256, "layers": 3}),
        lambda: make_model(
            {"kind": "convolutional", "width": 8}, WAV2VEC2 | {"width": 96, "inner_width": 999}
        ),
    ],
    ids=["stream", "gated", "wav2vec2"],
)
def test_int8_takes_about_a_byte_for_each_weight(export, tmp_path, make):
    exported = export(model := make(), int8=True)
    transform = 2 * 4 * 400 * 257 * (model.frontend.stride == 1)
    size = (tmp_path / "model.onnx").stat().st_size - transform
    assert exported.about["int8"] and size < 2 * sum(param.numel() for param in model.parameters())


def constant_length(inputs, count):
    values = inputs.values[:, : len(inputs.values[0])]
    return Frames(values, inputs.lengths.clamp(max=len(values[0])))


@pytest.mark.parametrize(
    ("owner", "name", "broken", "message"),
    [
        (subsampling, "stack_frames", constant_length, "would be"),
        (
            subsampling,
            "stack_frames",
            lambda x, _: x.map(lambda v: v + len(v[0]) / 99),
            "would differ",
        ),
        (
            subsampling,
            "stack_frames",
            lambda x, _: x.map(lambda v: v.cummax(1)[0]),
            "cannot be traced",
        ),
        (
            AttentionHead,
            "init_decoder",
            lambda self, taps: (
                self.decoder.init_state(
                    len(taps["encoder"].values), memory := self.decoder.init_memory(taps["encoder"])
                ),
                memory,
            ),
            "state0 would be",
        ),
    ],
)
def test_a_wrong_graph_is_never_written(
    export, tmp_path, monkeypatch, owner, name, broken, message
):
    monkeypatch.setattr(owner, name, broken)
    encoder = {"front": "linear", "stride": 1, "layers": 1}
    with pytest.raises(sonant.SonantError, match=f"Nothing was exported: .*{message}"):
        export(make_model(encoder=encoder, head="attention"))
    assert [path.name for path in tmp_path.iterdir()] == ["model.sonant"]


def test_what_cannot_be_exported_is_explained(export, tmp_path, monkeypatch):
    for frontend, options, message in (
        ("stored", {}, "80 stored features, and a graph takes a waveform"),
        ("text", {}, "text by character, and a graph takes a waveform"),
        ({"kind": "logmel", "window_seconds": 1}, {}, "shorter window_seconds"),
        ("logmel", {"head": "mian"}, "Did you mean 'main'"),
        ("logmel", {"chunk_seconds": 0.2}, "cannot stream"),
        ("logmel", {"format": "onxx"}, "Did you mean 'onnx'"),
        ("logmel", {"format": "hf", "int8": True}, "--int8 is for ONNX"),
    ):
        with pytest.raises(sonant.SonantError, match=message):
            export(make_model(frontend), **options)
    tiny_lm(tmp_path / "lm.sonant")
    with pytest.raises(sonant.SonantError, match="It is an LM"):
        sonant.export(tmp_path / "lm.sonant", tmp_path / "lm.onnx")
    monkeypatch.setattr(onnx_model, "_MAX_BYTES", 99)
    with pytest.raises(sonant.SonantError, match="one ONNX file holds 99"):
        export(make_model())
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(sonant.SonantError, match=r'pip install "sonant\[onnx\]"'):
        export(make_model())
