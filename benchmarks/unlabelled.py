"""AN4 with a tenth of its transcripts and all of its training audio, on equal updates.

Each run has one thread. They are kept in FOLDER, and those that are there already are not redone.

python benchmarks/unlabelled.py FOLDER
"""

import argparse
import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import corpus, evaluate, print_hardware, sonant, with_interval

from sonant.corpus.holdout import hold_out
from sonant.corpus.reader import read_corpus
from sonant.corpus.splits import sample_utterances

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--updates", type=int, default=2000)
parser.add_argument("--seeds", type=int, default=3)
options = parser.parse_args()

AN4, EXAMPLES = corpus("an4").resolve(), Path(__file__).resolve().parents[1] / "examples"
UNLABELLED = ["--data", "unlabelled=unlabelled.jsonl"]
TUNED = [
    "--set=model.encoder.dropout=0.2",
    "--set=augment.specaugment={time_masks_per_second: 3, frequency_share: 0.2}",
]
METHODS = {
    "ctc": TUNED,
    "joint-cpc": ["--preset", "joint-cpc", *UNLABELLED],
    "two-stage": ["--config", EXAMPLES / "contrastive/two-stage.yaml", *UNLABELLED],
    "self-training": [],
}


def write_data():
    """The speakers that are held out are in neither of the other two."""
    corpus_utterances = read_corpus(AN4, "train").utterances
    split = hold_out(corpus_utterances, 0.15)
    training, held_out = split.training, split.validation
    sets = {
        "labelled": sample_utterances(training, round(len(corpus_utterances) / 10)),
        "valid": held_out,
    }
    for name, utterances in (sets | {"unlabelled": training}).items():
        with open(f"{name}.jsonl", "w") as file:
            for utt in utterances:
                text = {"text": utt.text} if name in sets else {}
                print(
                    json.dumps({"id": utt.id, "audio_filepath": str(utt.audio), **text}), file=file
                )


def train(out, seed, updates, *arguments):
    common = ["--valid", "valid.jsonl", "--set=validation.every=25%", "--threads", 1, "--quiet"]
    sonant(
        "train",
        "labelled.jsonl",
        *arguments,
        *common,
        "--seed",
        seed,
        "--updates",
        updates,
        "--out",
        out,
    )


def run(job):
    (name, seed), updates = job, options.updates
    out, arguments = f"{name}-{seed}", METHODS[name]
    if not Path(out, "report.html").exists():
        if name == "self-training":  # The teacher has half of the updates.
            updates, clips = updates // 2, f"labels-{seed}"
            train(teacher := f"teacher-{seed}", seed, updates, *TUNED)
            sonant("data", "label", teacher, "unlabelled.jsonl", "--out", clips, "--threads", 1)
            arguments = [clips, "--init", teacher, *TUNED]
        train(out, seed, updates, *arguments)
    results = [evaluate(out, AN4, "--threads", 1, *search) for search in (["--greedy"], [])]
    print(out, "greedy {}; as tuned {}".format(*map(with_interval, results)), flush=True)
    return [result["wer"] for result in results]


print_hardware()
options.folder.mkdir(parents=True, exist_ok=True)
os.chdir(options.folder)
write_data()
with ThreadPoolExecutor(os.cpu_count()) as pool:
    rates = list(pool.map(run, itertools.product(METHODS, range(options.seeds))))
means = np.reshape(rates, (len(METHODS), options.seeds, 2)).mean(axis=1)
for name, mean in zip(METHODS, means, strict=True):
    print(
        f"{name}: mean WER {mean.round(1)}, {(100 - 100 * mean / means[0]).round()}% fewer errors"
    )
