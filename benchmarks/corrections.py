"""Correct 20 test clips that an AN4 model got wrong, one at a time, and measure the effect.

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
options, extra_args = parser.parse_known_args()
utterances = read_corpus(options.data, "test").utterances


def error_rates(model, utts):
    """Transcribe the utterances, and return their error rates."""
    hyps = sonant.load(model).transcribe([str(utt.audio) for utt in utts])
    return ErrorRates(
        UtteranceScore(utt.id, utt.text, hyp.text) for utt, hyp in zip(utts, hyps, strict=True)
    )


def adapt(model, out, *arguments):
    """Run `sonant adapt`, and return its JSON result and the seconds that it took."""
    started = time.monotonic()
    command = [*SONANT, "adapt", model, *arguments, "--out", out, "--json", *extra_args]
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert process.returncode in (0, 1), process.stderr
    return json.loads(process.stdout), time.monotonic() - started


print_hardware()
scores = error_rates(options.run, utterances).comparisons
wrong = [utt for utt, score in zip(utterances, scores, strict=True) if score.word_errors]
wrong = random.Random(0).sample(wrong, min(len(wrong), 20))
others = [utt for utt in utterances if utt not in wrong]
with tempfile.TemporaryDirectory() as folder:
    model, results, seconds = options.run, [], []
    for index, utt in enumerate(wrong):
        result, elapsed = adapt(
            model, f"{folder}/{index}", "--audio", utt.audio, "--text", utt.text
        )
        model = result["model"] or model
        results.append(result)
        seconds.append(elapsed)
    kept = [result for result in results if result["model"]]
    num_fixed = sum(not result["wer_after"] for result in kept)
    mean_updates = np.mean([result["updates"] for result in kept])
    print(
        f"{num_fixed} of {len(wrong)} came out right, and "
        f"{len(wrong) - len(kept)} were refused; {mean_updates:.0f} "
        f"updates; {np.median(seconds):.1f} s at the median and {max(seconds):.1f} s at most"
    )
    print(f"still right at the end: {error_rates(model, wrong).sentence_accuracy:.0f}%")
    before, after = (error_rates(path, others) for path in (options.run, model))
    print(f"the other clips: WER {before.wer:.2f}% → {after.wer:.2f}%, {after.compare(before)}")

    original = (options.run / "model.sonant").read_bytes()
    others.sort(key=lambda utt: len(utt.text))  # So that the wrong text fits in the audio.
    for utt, other in zip(others[-3:], others[len(others) // 2 :], strict=False):
        out = Path(folder, utt.id.replace("/", "-"))
        result, _ = adapt(options.run, out, "--audio", utt.audio, "--text", other.text)
        print(
            f"wrong text: valid. {result['valid_wer_before']}% → {result['valid_wer_after']}%, "
            f"{'written' if out.exists() else 'refused'}"
        )
    print("the original is unchanged:", original == (options.run / "model.sonant").read_bytes())
