"""Measure the time and memory that a run on a million utterances takes to its first update.

The rows name LibriSpeech's recordings again and again, each with its transcript, as 2,000 speakers.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from common import SONANT, corpus, print_hardware

from sonant.audio.io import read_signal
from sonant.corpus.reader import read_corpus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--utterances", type=int, default=1_000_000)
options = parser.parse_args()

STOP = """
import os, resource, time
from sonant.training.trainer import Trainer
def update(*args, real=Trainer._train_step):
    real(*args)
    seconds = time.time() - float(os.environ["STARTED"])
    print(f"{seconds:.1f} s, {resource.getrusage(0).ru_maxrss * 1024 / 1e9:.2f} GB", flush=True)
    os._exit(0)
Trainer._train_step = update
"""

print_hardware()
utterances = read_corpus(corpus("librispeech"), "train").utterances[::5]
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    for i, utt in enumerate(utterances):
        Path(f"{i}.flac").write_bytes(read_signal(utt.audio).encode())
    with open("manifest.jsonl", "w") as file:
        for number in range(options.utterances):
            i = number % len(utterances)
            row = {"id": f"u{number}", "audio_filepath": f"{i}.flac", "text": utterances[i].text}
            print(json.dumps(row | {"speaker": f"s{number // 500}"}), file=file)
    Path("stop.py").write_text(STOP)
    for name, command in {
        "first start": ["train", "manifest.jsonl", "--preset=ctc", "--out", "first"],
        "second start": ["train", "manifest.jsonl", "--preset=ctc", "--out", "second"],
        "for an hour": [
            "train",
            "manifest.jsonl",
            "--preset=ctc",
            "--out",
            "third",
            "--minutes",
            "60",
        ],
    }.items():
        env = os.environ | {"SONANT_CACHE": "cache", "STARTED": str(time.time())}
        print(name, end=": ", flush=True)
        subprocess.run([*SONANT, *command, "--plugin", "stop.py", "--quiet"], env=env, check=True)
