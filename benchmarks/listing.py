"""Measure the time and peak memory to read a long manifest, in a fresh process (Unix only)."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIST = """
import resource, sys
from sonant.corpus.reader import read_corpus
count = len(read_corpus(sys.argv[1]).utterances)
scale = 1 if sys.platform == "darwin" else 1024
print(count, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * scale)
"""
TEXT = "the quick brown fox jumps over the lazy dog and runs into the forest before anyone can see"


def lines(kind, count):
    """Yield the lines of a manifest with this format and this many utterances."""
    if kind == "csv":
        yield "file_name,text,speaker"
    for n in range(count):
        path = f"audio/{n // 300}/utterance-{n:07}.flac"
        text, speaker = f"{TEXT} {n}", f"s{n // 300}"
        yield {
            "csv": f"{path},{text},{speaker}",
            "lst": f"u{n} {path} 6500.0 {text}",
            "jsonl": json.dumps(
                {"audio_filepath": path, "duration": 6.5, "text": text, "speaker": speaker}
            ),
        }[kind]


with tempfile.TemporaryDirectory() as folder:
    for kind in ("jsonl", "csv", "lst"):
        for count in (100_000, 1_000_000):
            manifest = Path(folder, f"train.{kind}")
            with manifest.open("w") as file:
                file.writelines(f"{line}\n" for line in lines(kind, count))
            started = time.perf_counter()
            listed, peak = subprocess.check_output([sys.executable, "-c", LIST, manifest]).split()
            seconds = time.perf_counter() - started
            print(f"{kind:>5} {int(listed):>9,} lines: {seconds:5.1f} s, {int(peak) / 1e9:.2f} GB")
