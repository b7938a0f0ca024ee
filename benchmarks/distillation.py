"""Measure what a small model gains from a teacher and 100 minutes of untranscribed Kichwa.

python benchmarks/distillation.py FOLDER [--teacher RUN] [--scratch RUN] [--minutes N] [--split dev]

The teacher and the model from scratch are trained on the Kichwa hour, chapters 1 to 5. The student
also gets the recordings of chapters 6 to 14, without their ELAN files. All are scored on the test
chapters. A run that is already in FOLDER is continued, or only scored. Speed is given twice: from
the Opus files, whose decoding can take longer than a small model does, and from audio in memory.
"""

import argparse
import json
import time
from pathlib import Path

from common import corpus, evaluate, kichwa_chapters, print_hardware, sonant

from sonant import Reading, load
from sonant.audio.io import read_signal
from sonant.corpus.reader import read_corpus

TIER = "--tier", "default"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--teacher", type=Path, help="An existing run that was trained on the hour.")
parser.add_argument("--scratch", type=Path, help="An existing run of --preset ctc on the hour.")
parser.add_argument("--minutes", type=float, help="The student's budget. Default: the plan's.")
parser.add_argument("--preset", default="ctc", help="The student's preset.")
parser.add_argument("--last-chapter", type=int, default=14, help="Lower it for a quick trial.")
parser.add_argument("--split", default="test", choices=["dev", "test"], help="What is scored.")
parser.add_argument("--skip-teacher", action="store_true", help="Do not score the slow teacher.")
options = parser.parse_args()


def trained_on_the_hour(name, *flags):
    """Train on chapters 1 to 5, or finish doing so, and return the run."""
    run, hour = options.folder / name, kichwa_chapters(options.folder, 5)
    if run.exists():
        sonant("resume", run)
    else:
        sonant("train", hour, *TIER, "--out", run, *flags)
    return run


def score(name, run, *flags):
    """Print a model's error rates on the chosen split, its size and its speed. Return its CER."""
    result = evaluate(run, corpus(f"kichwa/{options.split}"), *TIER, *flags)
    megabytes = json.loads(sonant("info", run, "--json"))["bytes"] / 1e6
    rates = "WER {wer:.1f} ({wer_interval[0]:.1f} to {wer_interval[1]:.1f}), "
    rates += "CER {cer:.1f} ({cer_interval[0]:.1f} to {cer_interval[1]:.1f})"
    speed = result["audio_seconds"] / result["decode_seconds"]
    summary = f"{rates.format(**result)}, {megabytes:,.1f} MB, {speed:,.0f}× real time"
    print(f"{name:<20} {summary}", flush=True)
    return result["cer"]


def print_speed_from_memory(run):
    """Print how fast a model transcribes the chosen split once its audio has been decoded."""
    split = read_corpus(corpus(f"kichwa/{options.split}"), None, Reading(tiers=("default",)))
    audio = [read_signal(utterance.audio) for utterance in split.utterances]
    for name, greedy in (("with its LM", False), ("greedily", True)):
        recognizer = load(run, greedy=greedy)
        recognizer.warm_up()
        started = time.perf_counter()
        recognizer.transcribe(audio)
        speed = sum(signal.seconds for signal in audio) / (time.perf_counter() - started)
        print(f"From memory, the student runs at {speed:,.0f}× real time {name}.", flush=True)


print_hardware()
teacher = options.teacher or trained_on_the_hour("teacher", "--minutes", 30)
scratch = options.scratch or trained_on_the_hour("scratch", "--preset", "ctc")
chapters = range(6, options.last_chapter + 1)
untranscribed = [corpus(f"kichwa/train/Chapter{number}.opus") for number in chapters]
student, started = options.folder / f"student-{options.preset}", time.monotonic()
budget = ["--minutes", options.minutes] if options.minutes else []
sonant("distill", teacher, *untranscribed, "--out", student, "--preset", options.preset, *budget)
print(f"sonant distill took {(time.monotonic() - started) / 60:.1f} minutes.")

before, after = score("from scratch", scratch), score("student", student)
print(f"The student makes {1 - after / before:.0%} fewer character errors than from scratch.")
print_speed_from_memory(student)
if not options.skip_teacher:
    score("teacher", teacher)
