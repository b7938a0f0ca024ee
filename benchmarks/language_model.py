"""Time the training of a trigram on 8 million words against IRSTLM, and the loading of it.

python benchmarks/language_model.py MODEL
"""

import argparse
import json
import lzma
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import kenlm
from common import SONANT, books, corpus, measured, print_hardware, sonant

from sonant.lm.arpa import read_arpa

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a model of English whose tokens are letters")
model = parser.parse_args().model

print_hardware()
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # One core, for every command below.
data = corpus("librispeech")
with tempfile.TemporaryDirectory() as scratch:
    os.environ["SONANT_CACHE"], folder = scratch, Path(scratch)
    plain, marked = folder / "text", folder / "marked"
    arpa, peer_arpa = folder / "sonant", folder / "irstlm"
    plain.write_bytes(lzma.decompress(books().read_bytes()))
    marked.write_text("".join(f"<s> {line} </s>\n" for line in plain.read_text().splitlines()))
    sonant("lm", "train", data, "--out", folder / "warm")  # This compiles the kernels.
    irstlm = ["irstlm", "tlm", "-n=3", "-lm=ikn", "-ps=no"]
    commands = {
        peer_arpa: [*irstlm, f"-tr={marked}", f"-o={peer_arpa}"],
        arpa: [*SONANT, "lm", "train", plain, "--out", arpa],
    }
    times = {}
    for lm, command in commands.items():
        times[lm], peak, _ = measured(*command, stderr=subprocess.DEVNULL)
        perplexity = json.loads(sonant("lm", "score", lm, data, "--json"))["perplexity"]
        print(f"{lm.name}: {times[lm]:.1f} s, {peak:.2f} GB, test perplexity {perplexity:.2f}")
    print(f"{times[peer_arpa] / times[arpa]:.1f}× as fast")

    oracle, ngram_model = kenlm.Model(str(arpa)), read_arpa(arpa)
    lines = [
        line for file in data.glob("test-clean/*/*/*.txt") for line in file.read_text().splitlines()
    ]
    differences = [
        abs(score - expected[0])
        for _, *words in map(str.split, lines)
        for score, expected in zip(
            ngram_model.score(words), oracle.full_scores(" ".join(words)), strict=True
        )
    ]
    print(f"of {len(differences):,} scores, the furthest from kenlm's: {max(differences):.1e}")

    decode = *SONANT, "transcribe", model, min(data.glob("test-clean/*/*/*.flac"))
    measured(*decode, "--lm", arpa)
    pairs = [
        (measured(*decode, "--greedy")[0], measured(*decode, "--lm", arpa)[0]) for _ in range(7)
    ]
    without, with_lm = map(statistics.median, zip(*pairs, strict=True))
    print(f"second start: {without:.2f} s greedy, {with_lm:.2f} s with the LM")
