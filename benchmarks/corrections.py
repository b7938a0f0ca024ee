"""An AN4 model is told, one at a time, the text of 20 test clips that it got wrong.

python benchmarks/corrections.py RUN [--data DATA] [--set KEY=VALUE]
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from common import SONANT, corpus, print_hardware

import sonant
from sonant.corpus.reader import read_corpus
from sonant.text.scoring import ErrorRates, UtteranceScore

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("run", type=Path)
parser.add_argument("--data", default=corpus("an4"))
options, passed_on = parser.parse_known_args()
utterances = read_corpus(options.data, "test").utterances


def compared(model, chosen):
    heard = sonant.load(model).transcribe([str(one.audio) for one in chosen])
    return ErrorRates(
        UtteranceScore(u.id, u.text, h.text) for u, h in zip(chosen, heard, strict=True)
    )


def adapt(model, out, *arguments):
    started = time.monotonic()
    command = [*SONANT, "adapt", model, *arguments, "--out", out, "--json", *passed_on]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout), time.monotonic() - started


print_hardware()
first = compared(options.run, utterances).comparisons
wrong = [one for one, own in zip(utterances, first, strict=True) if own.word_errors]
wrong = random.Random(0).sample(wrong, min(len(wrong), 20))
others = [one for one in utterances if one not in wrong]
with tempfile.TemporaryDirectory() as folder:
    model, results, seconds = options.run, [], []
    for at, one in enumerate(wrong):
        result, spent = adapt(model, f"{folder}/{at}", "--audio", one.audio, "--text", one.text)
        model, results, seconds = result["model"] or model, [*results, result], [*seconds, spent]
    kept = [one for one in results if one["model"]]
    print(
        f"{sum(not one['wer_after'] for one in kept)} of {len(wrong)} came out right, and "
        f"{len(wrong) - len(kept)} were refused; {np.mean([one['updates'] for one in kept]):.0f} "
        f"updates; {np.median(seconds):.1f} s at the median and {max(seconds):.1f} s at most"
    )
    print(f"still right at the end: {compared(model, wrong).sentence_accuracy:.0f}%")
    before, after = (compared(one, others) for one in (options.run, model))
    print(f"the other clips: WER {before.wer:.2f}% → {after.wer:.2f}%, {after.compare(before)}")

    original = (options.run / "model.sonant").read_bytes()
    others.sort(key=lambda one: len(one.text))  # So that the wrong text fits in the audio.
    for said, heard in zip(others[-3:], others[len(others) // 2 :], strict=False):
        out = Path(folder, said.id.replace("/", "-"))
        result, _ = adapt(options.run, out, "--audio", said.audio, "--text", heard.text)
        print(
            f"wrong text: valid. {result['valid_wer_before']}% → {result['valid_wer_after']}%, "
            f"{'written' if out.exists() else 'refused'}"
        )
    print("the original is unchanged:", original == (options.run / "model.sonant").read_bytes())
