"""Measure the time, memory and disk that a large frozen encoder costs.

python benchmarks/large_model.py [--layers 16] [--seconds 300]

The model has the shape of w2v-BERT 2.0 in int8, under a small new encoder, and random weights. It
is saved and loaded. Then a run over it takes a few updates on a few of AN4's utterances, is
extended, adapted and exported, and transcribes that much speech as many files and as one. The bytes
written are those that Linux counts for the process, and the cores are CPU time over elapsed time.
"""

import argparse
import csv
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import torch
from common import corpus, measured, print_hardware

from sonant.audio.io import read_signal
from sonant.corpus.reader import read_corpus
from sonant.model.io import save_model
from sonant.model.model import Model, ModelSettings

RATE, UTTERANCES = 16_000, 12
TRAINING = {"validation.every": 2, "checkpoints": {"top": 3, "average": "top"}, "lm.enabled": False}
PROGRAM = """
import glob, json, resource, time, sonant, sonant.model.io
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
started, cpu_started = time.perf_counter(), time.process_time()
{}
seconds = time.perf_counter() - started
cores = (time.process_time() - cpu_started) / seconds
added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
written = dict(line.split(": ") for line in open("/proc/self/io"))["wchar"]
print(json.dumps([seconds, cores, added * 1024, int(written)]))
"""


def random_model(layers):
    """Build the model, with random integers for its quantised weights."""
    top = {"width": 192, "layers": 3, "heads": 4, "attention_every": 0}
    encoder = {"kind": "w2v-bert", "width": 1024, "inner_width": 4096, "heads": 16}
    encoder |= {"layers": layers, "int8": True, "mix": [layers // 2, layers], "top": top}
    settings = {"frontend": "w2v-bert", "encoder": encoder, "heads": {"ctc": "ctc"}}
    model = Model(ModelSettings.parse(settings), {"ctc": {"symbols": list(" AB")}})
    for name, buffer in model.named_buffers():
        if buffer.dtype == torch.int8:
            buffer.random_(-20, 20)
        elif name.endswith((".scales", ".factors")):
            buffer.fill_(0.005)
    return model


def write_corpus(path):
    """Write a table of AN4's shortest utterances."""
    utterances = read_corpus(corpus("an4"), "train").utterances
    shortest = sorted(utterances, key=lambda utterance: len(utterance.text))[:UTTERANCES]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("file_name", "text"), *((u.audio, u.text) for u in shortest)])


def write_audio(folder, seconds):
    """Write this much of AN4 to a folder of files, and again as one recording."""
    (folder / "files").mkdir()
    clips = []
    for utterance in read_corpus(corpus("an4"), "train").utterances:
        if sum(map(len, clips)) < seconds * RATE:
            clips.append(read_signal(utterance.audio).resample(RATE))
            soundfile.write(folder / f"files/{len(clips)}.wav", clips[-1], RATE)
    soundfile.write(folder / "long.wav", np.concatenate(clips), RATE)


def measure(name, statement):
    """Run a statement in a new process, and print what it cost."""
    _, peak, output = measured(sys.executable, "-c", PROGRAM.format(statement))
    seconds, cores, added, written = json.loads(output.splitlines()[-1])
    memory = f"{added / 1e6:.0f} MB more memory, peak {peak:.2f} GB"
    time_taken = f"{seconds:.1f} s on {cores:.2f} cores"
    print(f"{name}: {time_taken}, {memory}, {written / 1e6:.0f} MB written", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=300, help="how much speech to transcribe")
    arguments = parser.parse_args()
    print_hardware()
    with tempfile.TemporaryDirectory() as folder:
        path, data, run, out = (f"{folder}/{n}" for n in ("m.sonant", "d.csv", "run", "a.sonant"))
        write_corpus(Path(data))
        model, started = random_model(arguments.layers), time.perf_counter()
        save_model(model, Path(path))
        megabytes = Path(path).stat().st_size / 1e6
        print(f"Saving {megabytes:.0f} MB: {time.perf_counter() - started:.2f} s")
        del model
        measure("Loading", f"sonant.model.io.load_model({path!r})")
        options = f"init={path!r}, updates=10, overrides={TRAINING}, quiet=True"
        measure("Training, 5 validations", f"sonant.train({data!r}, out={run!r}, {options})")
        size = sum(file.stat().st_size for file in Path(run).rglob("*"))
        print(f"The run folder: {size / 1e6:.0f} MB")
        measure("Resuming, 2 validations", f"sonant.resume({run!r}, updates=14, quiet=True)")
        options = f"out={out!r}, updates=2, tolerance=float('inf'), quiet=True"
        measure("Adapting", f"sonant.adapt({run!r}, {data!r}, {options})")
        write_audio(Path(folder), arguments.seconds)
        for name, pattern in (("many files", "files/*.wav"), ("one file", "long.wav")):
            files = f"glob.glob({f'{folder}/{pattern}'!r})"
            measure(f"Transcribing {name}", f"list(sonant.load({run!r}).transcribe({files}))")
        measure("Exporting to ONNX", f"sonant.export({run!r}, {f'{folder}/m.onnx'!r})")


if __name__ == "__main__":
    main()
