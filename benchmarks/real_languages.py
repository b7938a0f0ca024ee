"""Check that training's printed score predicts the test score, and that search beats greedy.

python benchmarks/real_languages.py FOLDER [kichwa-1 kichwa-2 kichwa-5 kichwa-5-phones malayalam]

Each run is from scratch, on one thread. One that is already in FOLDER is only scored.
"""

import argparse
import json
from pathlib import Path

from common import corpus, evaluate, kichwa_chapters, print_hardware, rates, sonant

RUNS = "kichwa-1", "kichwa-2", "kichwa-5", "kichwa-5-phones", "malayalam"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("runs", nargs="*", default=RUNS)
options = parser.parse_args()


print_hardware()
for name in options.runs:
    language, *details = name.split("-")
    run, flags = options.folder / name, ["--preset", "ctc", "--threads", 1]
    reading = ["--tier", "default"] if language == "kichwa" else []
    data = kichwa_chapters(options.folder, int(details[0])) if details else corpus(language)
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
