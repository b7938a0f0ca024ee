"""Measure what `sonant train` makes of a new language with no options but a budget.

python benchmarks/new_language.py FOLDER [kichwa-1:10 kichwa-5:30 kichwa-14:60 malayalam:30]

A run is named LANGUAGE[-CHAPTERS[+UNTRANSCRIBED]][:MINUTES]. Each starts with an empty disk
cache, unless --cache is given, as it is to time retraining: kichwa-5:30 kichwa-6:5 --cache. The
download is not timed. A run that is already in FOLDER is only scored.
"""

import argparse
import json
import os
import shutil
from pathlib import Path

from common import SONANT, corpus, kichwa_chapters, measured, print_hardware, rates, sonant

from sonant.model.hf_hub import download_model
from sonant.training.autoconfig.route import CANDIDATES

RUNS = "kichwa-1:10", "kichwa-5:30", "kichwa-14:60", "malayalam:30"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("runs", nargs="*", default=RUNS)
parser.add_argument("--cache", action="store_true", help="keep what earlier runs have cached")
parser.add_argument("--split", default="test", help="choose settings on dev, which only Kichwa has")
options = parser.parse_args()
os.environ["SONANT_CACHE"] = str(cache := options.folder / "cache")

print_hardware()
for source in {candidate.model.source for candidate in CANDIDATES}:
    download_model(source)
for name in options.runs:
    data_name, _, minutes = name.partition(":")
    language, _, chapters = data_name.partition("-")
    reading = ["--tier", "default"] if language == "kichwa" else []
    data = corpus(language)
    if chapters:
        data = kichwa_chapters(options.folder, *map(int, chapters.split("+")))
    run = options.folder / name.replace(":", "-in-")
    print(name)
    if not run.exists():
        if not options.cache:
            shutil.rmtree(cache, ignore_errors=True)
        budget = ["--minutes", minutes] if minutes else []
        seconds, peak, _ = measured(*SONANT, "train", data, "--out", run, *reading, *budget)
        size = sum(file.stat().st_size for file in run.rglob("*")) / 1e6
        print(f"  training {seconds / 60:.1f} minutes, {peak:.1f} GB, a folder of {size:.0f} MB")
    for score in json.loads(sonant("info", run, "--json"))["scores"]:
        print(f"  printed  {rates(score)}: {score['data']}")
    scored = f"{corpus(language)}:{options.split}"
    seconds, peak, output = measured(*SONANT, "eval", run, scored, "--json", *reading)
    result = json.loads(output)
    speed = f"{result['audio_seconds'] / seconds:.1f}× real time, {peak:.1f} GB"
    print(f"  {options.split:<8} {rates(result)}, at {speed}", flush=True)
