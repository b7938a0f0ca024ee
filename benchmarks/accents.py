"""The four accent presets on groups that they have not heard, at 0 and k utterances.

FSDD has each accent held out in turn. Its recordings 5 to 24 are for choosing, and the rest for
reporting. speechocean762's groups are up to 20 of its test speakers, or for choosing those that
training held out. Its models learn from 600 utterances, over Whisper-tiny's encoder.
Each run has one thread. They are kept in FOLDER, and those that are there already are not redone.

python benchmarks/accents.py fsdd|speechocean762 FOLDER [--validation] [--set KEY=VALUE]
"""

import argparse
import json
import os
from pathlib import Path

import numpy as np
import torch
from common import corpus, print_hardware

import sonant
from sonant.adaptation.kshot import bootstrap_wer_interval
from sonant.corpus.holdout import hold_out
from sonant.corpus.reader import read_corpus
from sonant.training.reporting.plots import plot_error_bars

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("corpus", choices=["fsdd", "speechocean762"])
parser.add_argument("folder", type=Path)
parser.add_argument("--updates", type=int, default=1000)
parser.add_argument("--validation", action="store_true")
parser.add_argument("--set", action="append", default=[], help="for adapting")
parser.add_argument("--methods", nargs="+", default=["joint", "multitask", "adversarial", "maml"])
options = parser.parse_args()
DATA = corpus(options.corpus).resolve()


def trained(out, method, **more):
    if not Path(out, "report.html").exists():
        usual = {"preset": f"accent-{method}", "updates": options.updates, "threads": 1}
        sonant.train(DATA, out=out, quiet=True, **usual, **more)
    return out


def fsdd(method):
    utterances = read_corpus(DATA, None).utterances
    for accent in sorted({one.labels["accent"] for one in utterances}):
        with open(name := f"{accent[:3]}-{os.getpid()}.jsonl", "w") as file:
            for one in utterances:
                is_chosen = (5 <= int(one.id.rpartition("_")[2]) < 25) == options.validation
                if one.labels["accent"] == accent and is_chosen:
                    row = {"id": one.id, "audio_filepath": str(one.audio), "text": one.text}
                    print(json.dumps(row | {"accent": accent}), file=file)
        run = trained(
            f"{accent[:3]}-{method}", method, reading=sonant.Reading(where=f"accent!={accent}")
        )
        yield sonant.kshot(
            run,
            name,
            group_by="accent",
            shots=[10] if options.validation else [1, 5, 10],
            draws=3,
            overrides=options.set,
            quiet=True,
        )
        os.remove(name)


def speechocean762(method):
    frozen = {"model.encoder": {"mix": [2, 4], "top": "lean"}, "data.train.max_utterances": 600}
    run = trained(
        method, method, init="hf:openai/whisper-tiny", group_by="speaker", overrides=frozen
    )
    data, speakers = DATA, read_corpus(DATA, "test").utterances
    if options.validation:
        data, speakers = f"{DATA}:train", hold_out(read_corpus(DATA, "train").utterances).validation
    chosen = sorted({one.labels["speaker"] for one in speakers})
    more = {"shots": [1, 3], "draws": 1, "updates": 10, "overrides": options.set}
    more["reading"] = sonant.Reading(where=f"speaker={','.join(chosen[:: 1 + len(chosen) // 20])}")
    yield sonant.kshot(run, data, group_by="speaker", quiet=True, **more)


torch.set_num_threads(1)
print_hardware()
options.folder.mkdir(parents=True, exist_ok=True)
os.chdir(options.folder)
series, first = {}, {}
for method in options.methods:
    for results in zip(*globals()[options.corpus](method), strict=True):
        errors, words = (
            np.hstack([one.errors for one in results]),
            np.hstack([one.words for one in results]),
        )
        wer, shots = 100 * errors.mean(axis=0).sum() / words.sum(), results[0].shots
        series.setdefault(method, {})[str(shots)] = wer, *bootstrap_wer_interval(errors, words)
        apart = bootstrap_wer_interval(errors - first.setdefault(shots, errors), words)
        print(
            f"{method}, {shots}: WER {wer:.2f}% {bootstrap_wer_interval(errors, words)}; difference {apart}",  # noqa: E501
            flush=True,
        )
Path("kshot.svg").write_bytes(plot_error_bars(series, "utterances adapted on", "WER (%)", "svg"))
