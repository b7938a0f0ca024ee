"""Compare the default threads with `--threads 1`, while a busy process starts and stops (Linux).

Each command runs once for each thread setting, and goes through four phases: an idle machine, a
busy process at normal priority, idle again, and a busy process at the lowest priority. So a phase's
speed includes the time taken to notice the change. Speeds are multiples of real time, and medians
of the rounds. Other options, such as `--preset las`, are passed on to the command.

python benchmarks/busy.py [--only train|transcribe|serve] [--model MODEL] [--against CHECKOUT]
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import soundfile
from common import SONANT, corpus, print_hardware, sonant

from sonant.corpus.reader import read_corpus

PHASES = {"idle": None, "normal priority": 0, "idle again": None, "lowest priority": 19}
CLIENTS = 4

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--only", choices=["train", "transcribe", "serve"], action="append")
parser.add_argument("--model", help="to transcribe with. By default, one is trained briefly")
parser.add_argument("--against", type=Path, help="another checkout, to time on an idle machine")
parser.add_argument("--against-model", help="for that checkout, if it cannot open the other")
parser.add_argument("--idle", action="store_true", help="time only the first phase")
parser.add_argument("--seconds", type=float, default=10, help="of each phase")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--busy", type=int, default=1, help="how many busy processes")
parser.add_argument("--threads", type=int, help="to time in place of the default")
options, extra_args = parser.parse_known_args()


@contextmanager
def running(*command, **keywords):
    """Start a command, and kill it when the context ends."""
    with subprocess.Popen([*map(str, command)], text=True, **keywords) as process:
        try:
            yield process
        finally:
            process.kill()


def train(start, folder, _):
    """Start training, and yield the seconds of audio in each update as it is logged."""
    settings = "--set=watch.every=1", "--set=validation.every=100%", "--set=lm.enabled=false"
    process = start("train", corpus("an4"), "--out", folder, "--updates=9999", *settings, "--quiet")
    metrics = folder / "metrics.jsonl"
    while not metrics.exists() and process.poll() is None:
        time.sleep(0.1)
    with metrics.open() as file:
        while process.poll() is None:
            time.sleep(0.05)
            if lines := file.readlines():
                yield sum(json.loads(line).get("audio_seconds", 0) for line in lines)


def transcribe(start, folder, model):
    """Start transcribing, and yield the duration of each clip as its transcript is printed."""
    folder.mkdir()
    rows = enumerate(clips * 300)
    lines = [json.dumps({"id": str(number), "audio": str(path)}) for number, (path, _) in rows]
    (folder / "clips.jsonl").write_text("\n".join(lines))
    process = start("transcribe", model, folder / "clips.jsonl")
    for _, (_, seconds) in zip(process.stdout, itertools.cycle(clips)):
        yield seconds


def serve(start, folder, model):
    """Start a server and its clients, and yield the seconds of audio in the requests answered."""
    process, answered = start("serve", model, "--port=0"), []
    route = httpx.URL(process.stdout.readline().strip()).join("v1/audio/transcriptions")

    def client(first):
        with httpx.Client(trust_env=False) as session, suppress(httpx.TransportError):
            for path, seconds in itertools.cycle(clips[first::CLIENTS]):
                session.post(route, files={"file": path.read_bytes()}).raise_for_status()
                answered.append(seconds)

    for first in range(CLIENTS):
        threading.Thread(target=client, args=[first], daemon=True).start()
    while process.poll() is None:
        time.sleep(0.05)
        if answered:
            yield sum(answered.pop() for _ in range(len(answered)))


def speeds(work, threads, phases, model, checkout=None):
    """Run a command once, and return its speed in each phase."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    environment |= {"PYTHONPATH": str(checkout / "src")} if checkout else {}
    with ExitStack() as stack:

        def start(*arguments):
            command = (
                *SONANT,
                *arguments,
                *extra_args,
                *([f"--threads={threads}"] if threads else []),
            )
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            return stack.enter_context(running(*command, env=environment, **pipes))

        progress = work(
            start, Path(stack.enter_context(tempfile.TemporaryDirectory()), "run"), model
        )
        next(progress)
        speed_over(progress, 2.0)  # The first pieces of work load compiled kernels.
        return [beside_busy_processes(progress, niceness) for niceness in phases]


def beside_busy_processes(progress, niceness):
    """Return the speed beside busy processes of this niceness, or beside none if it is None."""
    with ExitStack() as stack:
        for _ in range(0 if niceness is None else options.busy):
            loop = sys.executable, "-c", "while True: pass"
            stack.enter_context(running("nice", "-n", niceness, *loop))
        return speed_over(progress, options.seconds)


def speed_over(progress, seconds):
    """Return the speed over about this many seconds.

    Results come in bursts, so the measurement runs from the start of one burst to that of another.
    """
    started = previous = time.perf_counter()
    audio_seconds = 0.0
    for piece in progress:
        now, audio_seconds = time.perf_counter(), audio_seconds + piece
        if now - started >= seconds and now - previous > 0.03:
            return audio_seconds / (now - started)
        previous = now
    sys.exit("The command ended early. Run it by itself to see why, or lower --seconds.")


def compare(work, model):
    """Time a command with each thread setting, and print the speeds in each phase."""
    phases = {"idle": None} if options.idle else PHASES
    settings = [(threads, phases.values(), model) for threads in (options.threads, 1)]
    if options.against:
        settings.append((options.threads, [None], options.against_model or model, options.against))
    rounds = [[speeds(work, *setting) for setting in settings] for _ in range(options.rounds)]
    default, single, *other = (np.array(runs).T for runs in zip(*rounds, strict=True))
    for phase, measured, baseline in zip(phases, default, single, strict=True):
        report(f"{work.__name__}, {phase}", measured, baseline)
    for [baseline] in other:
        report(f"{work.__name__}, idle, against {options.against}", default[0], baseline)


def report(title, measured, baseline):
    """Print the median speeds, their ratio, and each round's ratio, which shows the noise."""
    ratios = ", ".join(f"{ratio:.2f}" for ratio in measured / baseline)
    speed, base = np.median(measured), np.median(baseline)
    print(f"{title}: {speed:,.0f}× against {base:,.0f}× ({speed / base:.2f}; by round {ratios})")


print_hardware()
paths = [Path(str(utterance.audio)) for utterance in read_corpus(corpus("an4"), "test").utterances]
clips = [(path, soundfile.info(path).duration) for path in paths]
commands = options.only or ["train", "transcribe", "serve"]
with tempfile.TemporaryDirectory() as scratch:
    model = options.model
    if not model and commands != ["train"]:
        model = f"{scratch}/run"
        sonant("train", corpus("an4"), "--out", model, "--epochs=20", "--quiet")
    for name in commands:
        compare(globals()[name], model)
