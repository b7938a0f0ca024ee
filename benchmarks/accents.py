"""Compare the four accent presets on unseen groups, before and after adapting on k utterances.

On FSDD, each accent is held out in turn. Its recordings 5 to 24 are for choosing settings, and the
rest are for reporting. On speechocean762, the groups are up to 20 test speakers or, for choosing
settings, the speakers that training held out. Its models are trained on 600 utterances, on top of
Whisper-tiny's encoder. Each run has one thread. Runs are kept in FOLDER, and finished ones are
reused.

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
parser.add_argument("--set", action="append", default=[], help="a recipe key for adapting")
parser.add_argument("--methods", nargs="+", default=["joint", "multitask", "adversarial", "maml"])
options = parser.parse_args()
DATA = corpus(options.corpus).resolve()


def trained(out, method, **kwargs):
    """Train an accent preset into `out`, unless that run has finished, and return `out`."""
    if not Path(out, "report.html").exists():
        defaults = {"preset": f"accent-{method}", "updates": options.updates, "threads": 1}
        sonant.train(DATA, out=out, quiet=True, **defaults, **kwargs)
    return out


def fsdd(method):
    """Yield the k-shot results for each accent, from a model trained on the other accents."""
    utterances = read_corpus(DATA, None).utterances
    for accent in sorted({utt.labels["accent"] for utt in utterances}):
        with open(name := f"{accent[:3]}-{os.getpid()}.jsonl", "w") as file:
            for utt in utterances:
                is_chosen = (5 <= int(utt.id.rpartition("_")[2]) < 25) == options.validation
                if utt.labels["accent"] == accent and is_chosen:
                    row = {"id": utt.id, "audio_filepath": str(utt.audio), "text": utt.text}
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
    """Yield the k-shot results for speakers that the model was not trained on."""
    frozen = {"model.encoder": {"mix": [2, 4], "top": "lean"}, "data.train.max_utterances": 600}
    run = trained(
        method, method, init="hf:openai/whisper-tiny", group_by="speaker", overrides=frozen
    )
    data, utterances = DATA, read_corpus(DATA, "test").utterances
    if options.validation:
        data, utterances = (
            f"{DATA}:train",
            hold_out(read_corpus(DATA, "train").utterances).validation,
        )
    speakers = sorted({utt.labels["speaker"] for utt in utterances})
    kwargs = {"shots": [1, 3], "draws": 1, "updates": 10, "overrides": options.set}
    speakers = speakers[:: 1 + len(speakers) // 20]
    kwargs["reading"] = sonant.Reading(where=f"speaker={','.join(speakers)}")
    yield sonant.kshot(run, data, group_by="speaker", quiet=True, **kwargs)


torch.set_num_threads(1)
print_hardware()
options.folder.mkdir(parents=True, exist_ok=True)
os.chdir(options.folder)
series, baseline_errors = {}, {}
for method in options.methods:
    for results in zip(*globals()[options.corpus](method), strict=True):
        errors = np.hstack([result.errors for result in results])
        words = np.hstack([result.words for result in results])
        wer, shots = 100 * errors.mean(axis=0).sum() / words.sum(), results[0].shots
        interval = bootstrap_wer_interval(errors, words)
        series.setdefault(method, {})[str(shots)] = wer, *interval
        baseline = baseline_errors.setdefault(shots, errors)  # The first method is the baseline.
        difference = bootstrap_wer_interval(errors - baseline, words)
        print(f"{method}, {shots}: WER {wer:.2f}% {interval}; difference {difference}", flush=True)
Path("kshot.svg").write_bytes(plot_error_bars(series, "utterances adapted on", "WER (%)", "svg"))
