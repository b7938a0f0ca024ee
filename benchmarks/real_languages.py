"""Check that training's printed score predicts the test score, and that search beats greedy.

python benchmarks/real_languages.py FOLDER [kichwa-1 kichwa-2 kichwa-5 kichwa-5-phones malayalam]

Each run has the default settings and one thread. One that is already in FOLDER is only scored.
"""

import argparse
import json
from pathlib import Path

from common import corpus, evaluate, print_hardware, sonant

RUNS = "kichwa-1", "kichwa-2", "kichwa-5", "kichwa-5-phones", "malayalam"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("runs", nargs="*", default=RUNS)
options = parser.parse_args()


def first_chapters(count):
    """Return a folder of links to the first chapters of the Kichwa training set."""
    folder = options.folder / f"chapters-{count}"
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(1, count + 1):
        for file in corpus("kichwa/train").glob(f"Chapter{number}.*"):
            if not (folder / file.name).exists():
                (folder / file.name).symlink_to(file.absolute())
    return folder


def rates(score):
    """Format a WER and a CER with their confidence intervals."""
    intervals = "{:.1f} to {:.1f}".format(*score["wer_interval"])
    text = f"WER {score['wer']:.1f} ({intervals}), CER {score['cer']:.1f}"
    return text + " ({:.1f} to {:.1f})".format(*score["cer_interval"])


print_hardware()
for name in options.runs:
    language, *details = name.split("-")
    run, flags = options.folder / name, ["--threads", 1]
    reading = ["--tier", "default"] if language == "kichwa" else []
    data = first_chapters(int(details[0])) if details else corpus(language)
    if not run.exists():
        if "phones" in details:
            lexicon = options.folder / f"{name}.dict"
            sonant("data", "lexicon", data, "--language", "qu", "--out", lexicon, *reading)
            flags += ["--lexicon", lexicon]
        sonant("train", data, "--out", run, *reading, *flags)
    scores = json.loads(sonant("info", run, "--json"))["scores"]
    test = evaluate(run, corpus(language), *reading)
    greedy = evaluate(run, corpus(language), *reading, "--greedy")
    print(name)
    for score in scores:
        print(f"  printed  {rates(score)}: {score['data']}")
    print(f"  test     {rates(test)}: {test['cer'] / scores[0]['cer']:.2f} times the printed CER")
    print(f"  greedy   {rates(greedy)}", flush=True)
