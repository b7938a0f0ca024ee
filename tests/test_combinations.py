"""Every encoder under every head keeps the invariants, or is refused as its recipe is read."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import yaml

import sonant
from sonant.model.encoders.base import EncoderSettings
from sonant.model.heads.base import HeadSettings
from sonant.model.io import load_model, save_model
from sonant.training.config.schema import Recipe
from sonant.training.trainer import Trainer
from sonant.utils.errors import TrainingInterrupted
from sonant.utils.parallel import torch_threads
from tests.helpers import hear, last_state, make_corpus, same_tensors, speak, streamed

SMALL = {"width": 16, "layers": 2, "stride": 2}
PRETRAINED = {"width": 16, "layers": 2, "heads": 2, "inner_width": 16}
STREAMING = ["lean", "conformer", "transformer", "lstm", "gru"]
ENCODERS = dict.fromkeys([*STREAMING, "gated", "tds"], SMALL) | {
    "arch": {"lines": ["C NCHANNEL 16 3 2", "H", "C 16 16 3 1"]},
    "wav2vec2": PRETRAINED | {"position_kernel": 4, "position_groups": 2},
    "whisper": PRETRAINED | {"stored_positions": 20},
    "w2v-bert": PRETRAINED | {"kernel": 5, "left_positions": 4, "right_positions": 2},
    "none": {},
}
_ATTENTION = {"kind": "attention", "max_rate": 2}
HEADS = {
    "ctc": {"kind": "ctc"},
    "asg": {"kind": "asg"},
    "attention": _ATTENTION | {"decoder": {"kind": "lstm", "width": 16}},
    "transformer": _ATTENTION | {"decoder": {"kind": "transformer", "width": 16, "layers": 1}},
    "backward": _ATTENTION | {"decoder": {"kind": "lstm", "width": 16}, "backward": True},
    "mocha": _ATTENTION | {"decoder": {"kind": "lstm", "width": 16, "attention": "mocha"}},
    "transducer": {"kind": "transducer", "decoder": {"width": 16}},
    "contrastive": {"kind": "contrastive", "width": 8},
    "classifier": {"kind": "classifier", "label": "speaker"},
    "lm": {"kind": "lm", "decoder": {"width": 16}},
}
CLIPS = [speak(text) for text in ("cad ab", "a", "dc")]
# `make test` takes each encoder and each head, and `make test-slow` the other pairs.
PAIRS = [
    pytest.param(encoder, head, marks=[pytest.mark.slow] * bool((row - column) % len(HEADS)))
    for row, encoder in enumerate(ENCODERS)
    for column, head in enumerate(HEADS)
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    make_corpus(folder := tmp_path_factory.mktemp("few"), 6, speakers=2)
    return folder


def document_of(encoder, head, data):
    model = {"encoder": {"kind": encoder, **ENCODERS[encoder]}, "heads": {"own": HEADS[head]}}
    if head == "contrastive":
        model["masking"] = {"probability": 0.3, "span": 2}
    if encoder == "none":
        model["frontend"] = {"kind": "text", "symbols": [], "width": 1}
    if encoder in STREAMING:
        model["frontend"] = {"kind": "logmel", "normalise": "running"}
    return {
        "model": model,
        "data": {"train": {"path": str(data)}},
        "losses": {"own": 1},
        "augment": {} if encoder == "none" else {"speed": {}},
        "freeze": [] if encoder == "none" else ["encoder.*.bias"],
        "optimizer": {"kind": "adamw", "lr": 1e-4},
        "batch": {"utterances": 3},
        "budget": {"updates": 3},
        "validation": {"every": "100%", "train_sample": 0, "max_utterances": 1},
        "lm": {"enabled": False},
        "threads": 1,
        "device": "cpu",
    }


def test_no_kind_is_left_out():
    def built_in(family):
        return {k for k, one in family.kinds.items() if one.__module__.startswith("sonant.")}

    assert built_in(EncoderSettings) == set(ENCODERS)
    assert built_in(HeadSettings) == {one["kind"] for one in HEADS.values()}


@pytest.mark.parametrize(("encoder", "head"), PAIRS)
def test_a_pair(encoder, head, data, tmp_path, monkeypatch):
    document = document_of(encoder, head, data)
    if encoder == "none" and head != "lm":
        with pytest.raises(sonant.SonantError, match="needs an encoder"):
            Recipe.parse(document)
        return
    (config := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(document))
    unbroken = sonant.train(config=config, out=tmp_path / "unbroken", quiet=True)
    with pytest.raises(TrainingInterrupted), monkeypatch.context() as patch:
        patch.setattr(
            Trainer, "_validate_or_save", lambda *_: signal.raise_signal(signal.SIGINT) or ()
        )
        sonant.train(config=config, out=tmp_path / "broken", quiet=True)
    early = last_state(tmp_path / "broken")
    late = last_state(sonant.resume(tmp_path / "broken", quiet=True))
    assert same_tensors(late, last_state(unbroken))
    moved = {
        name for name in early if name.startswith("model/") and not early[name].equal(late[name])
    }
    assert moved and not [name for name in moved if "/encoder." in name and name.endswith(".bias")]

    alone = shutil.copy(unbroken.model_path, tmp_path / "alone.sonant")
    shutil.rmtree(unbroken.path)
    if encoder != "none":
        assert_padding_changes_no_tap(load_model(alone))
    if head in ("contrastive", "classifier", "lm"):
        with pytest.raises(sonant.SonantError, match="transcribes"):
            sonant.load(alone)
        return
    make_it_write(alone)
    for search in ({"greedy": True}, {"beam": 2}):
        assert_only_the_audio_matters(sonant.load(alone, **search))
    assert_aligns(sonant.load(alone), can=head in ("ctc", "asg"))
    can_stream = encoder in STREAMING and head in ("ctc", "asg", "transducer", "mocha")
    assert_streams(alone, can=can_stream)


@torch.no_grad()
def make_it_write(path):
    """Make a barely trained model write letters that depend on the audio, and not just blanks."""
    model = load_model(path)
    head = model.text_head()
    output, outputs = getattr(head, "joiner", head).output, []
    with output.register_forward_hook(lambda *call: outputs.append(call[2].flatten(0, -2))):
        head.scorer(hear(model, 90)[0]).best_path()
    logits = torch.cat(outputs)
    # Each class gets the same mean and a wide spread, so that all of them win at times.
    scale = 4 / logits.std(dim=0)
    output.weight *= scale[:, None]
    output.bias.sub_(logits.mean(dim=0)).mul_(scale)
    output.bias[head.units.encode("abcd")] += 4
    if hasattr(head, "eos_id"):
        output.bias[head.eos_id] -= 20
    save_model(model, path)


@torch.no_grad()
def assert_padding_changes_no_tap(model):
    together, alone = hear(model, 50, 21)[0], hear(model, 21)[0]
    for name, frames in alone.items():
        own = together[name].values[1, : frames.lengths[0]]
        torch.testing.assert_close(own, frames.values[0, : len(own)], atol=1e-4, rtol=0)


def assert_only_the_audio_matters(recognizer):
    def text_of(clip):
        return recognizer.transcribe(clip, sample_rate=16_000).text

    with torch_threads(2):
        together = [one.text for one in recognizer.transcribe(CLIPS, sample_rate=16_000)]
    assert any(together), "Empty transcripts would agree whatever the model did."
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(text_of, CLIPS)) == together


def assert_aligns(recognizer, can):
    if not can:
        with pytest.raises(sonant.SonantError, match="cannot align"):
            recognizer.align(CLIPS[0], "cad ab", sample_rate=16_000)
        return
    first, second = recognizer.align(CLIPS[0], "cad ab", sample_rate=16_000).words
    assert (first.word, second.word) == ("cad", "ab")
    assert 0 <= first.start <= first.end <= second.start <= second.end <= len(CLIPS[0]) / 16_000


def assert_streams(model, can):
    try:
        recognizer = sonant.load(model, chunk_seconds=0.16, greedy=True)
        finals = [one.text for one in streamed(recognizer, CLIPS[0]) if one.is_final and one.text]
    except sonant.SonantError as error:
        assert not can and "stream" in str(error)
    else:
        assert can and finals
        assert " ".join(finals) == recognizer.transcribe(CLIPS[0], sample_rate=16_000).text
