"""Compare an ONNX export with PyTorch on the AN4 test set: text, WER, size and speed.

All decode greedily on one core. examples/onnx_transcribe.py runs the graphs. Like them, the row
`PyTorch` treats each recording as one utterance. The row `sonant` is `transcribe --greedy`, which
cuts a streaming model's audio at pauses.

python benchmarks/onnx_export.py MODEL…
"""

import argparse
import runpy
import tempfile
import time
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from common import corpus, print_hardware

import sonant
from sonant.audio.io import read_signal
from sonant.corpus.reader import read_corpus
from sonant.exporting.tracing import run_reference
from sonant.model.io import load_model
from sonant.text.scoring import ErrorRates, UtteranceScore

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="+")
parser.add_argument("--split", default="test")
parser.add_argument("--every", type=int, default=1, help="take one utterance in this many")
options = parser.parse_args()

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/onnx_transcribe.py"))
ONE_THREAD = onnxruntime.SessionOptions()
ONE_THREAD.intra_op_num_threads = 1
torch.set_num_threads(1)


@torch.no_grad()
def by_pytorch(model, samples):
    """Transcribe the samples greedily with the plain PyTorch model."""
    head = model.text_head()
    [tokens] = head.scorer(run_reference(model, torch.from_numpy(samples))).best_path()
    return " ".join(word for word, _ in head.units.decode_words([token.id for token in tokens]))


def systems(source, model, folder):
    """Yield each system's name, its function for transcribing, and a note of its size."""
    yield "PyTorch", partial(by_pytorch, model), ""
    recognizer = sonant.load(source, greedy=True)
    rate = model.frontend.sample_rate
    yield "sonant", lambda samples: recognizer.transcribe(samples, sample_rate=rate).text, ""
    for name, int8 in (("ONNX", False), ("ONNX int8", True)):
        paths = sonant.export(source, Path(folder, f"{name}.onnx"), int8=int8)
        size = f", {sum(path.stat().st_size for path in paths) / 1e6:.1f} MB"
        yield name, EXAMPLE["Recognizer"](paths[0], ONE_THREAD), size


def compare(source, utterances):
    """Print each system's WER, its speed, and how many of its transcripts match PyTorch's."""
    model, pytorch_texts = load_model(source), None
    spelling, rate = model.text_head().spelling, model.frontend.sample_rate
    clips = [read_signal(utt.audio).resample(rate) for utt in utterances]
    with tempfile.TemporaryDirectory() as folder:
        for name, transcribe, size in systems(source, model, folder):
            transcribe(clips[0])  # Loads any compiled kernels.
            started, texts = time.process_time(), list(map(transcribe, clips))
            speed = sum(map(len, clips)) / rate / (time.process_time() - started)
            pytorch_texts = pytorch_texts or texts
            same = sum(map(str.__eq__, texts, pytorch_texts))
            scores = ErrorRates(
                UtteranceScore(utt.id, spelling.reference(utt.text), spelling.for_scoring(text))
                for utt, text in zip(utterances, texts, strict=True)
            )
            print(
                f"{source} {name}: WER {scores.wer:.2f}%, {same} of {len(texts)} texts as "
                f"PyTorch's, {speed:.0f}× real time{size}",
                flush=True,
            )


print_hardware()
print("ONNX Runtime", onnxruntime.__version__)
utterances = read_corpus(f"{corpus('an4')}:{options.split}", "test").utterances[:: options.every]
for source in options.models:
    compare(source, utterances)
