"""Feed a parser damaged copies of small samples: python -m scripts.fuzz TARGET --minutes 10

A parser may refuse its input with a `SonantError`. Any other exception is a find: each distinct one
is printed and its input is kept, and the script fails. A hang or runaway memory ends it at once,
and leaves the input in the folder `current`. The targets are in `fuzz_targets.py`.
"""

import argparse
import faulthandler
import functools
import itertools
import json
import logging
import os
import pkgutil
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

import atheris

from scripts.fuzz_targets import TARGETS
from sonant.kernels import __path__ as KERNELS  # numba cannot compile instrumented functions.
from sonant.utils.errors import SonantError

HANG_CPU_SECONDS = 20
MAX_MEGABYTES = 2000
BETWEEN_FILES = b"\n\x1c\x1c\n"
ODD_VALUES = [None, True, 0, -1, 1, 3, 0.5, 1000, 10**5, 10**9, 10**30, 1e308]
ODD_VALUES += ["", " ", "x", "\ud800"]
ODD_VALUES += [float("nan"), [], [[]], [None], [""], ["x", "x"], [1], {}, {"x": 1}, {"": []}]


class Fuzzer:
    """Runs a target on inputs, and keeps those that crash it.

    An input is a byte that chooses a sample, followed by the contents of that sample's files.
    """

    def __init__(self, target, out):
        self.target, self.out = target, out
        self.runs, self.accepted, self.finds = 0, 0, set()

    def seeds(self):
        """Yield each of the target's samples, encoded as an input."""
        for number, files in enumerate(self.target.samples):
            contents = [text.encode() if isinstance(text, str) else text for text in files.values()]
            yield bytes([number]) + BETWEEN_FILES.join(contents)

    def write(self, data):
        """Write an input's files, and return the path of the first."""
        names = list(self.target.samples[sum(data[:1]) % len(self.target.samples)])
        contents = data[1:].split(BETWEEN_FILES, len(names) - 1)
        shutil.rmtree(folder := self.out / "current", ignore_errors=True)
        for name, content in itertools.zip_longest(names, contents, fillvalue=b""):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder / names[0]

    def run(self, data):
        """Parse an input, and report it if it raises an unexpected exception at a new line."""
        self.runs += 1
        signal.setitimer(signal.ITIMER_PROF, HANG_CPU_SECONDS)
        try:
            self.target.read(self.write(data))
            self.accepted += 1
        except SonantError:
            pass
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((f for f in reversed(frames) if "sonant" in f.filename), frames[-1])
            if (find := (type(error), frame.filename, frame.lineno)) not in self.finds:
                self.finds.add(find)
                kept = tempfile.mkdtemp(prefix="find-", dir=self.out)
                shutil.copytree(self.out / "current", kept, dirs_exist_ok=True)
                print(f"\nFOUND, with the input in {kept}:\n{traceback.format_exc(-4)}", flush=True)


def mutate(samples, data, max_size, seed):
    """Return a damaged copy of an input.

    Changing bytes seldom leaves JSON valid, so most changes to JSON replace or drop a value.
    """
    rng = random.Random(seed)
    if rng.random() < 0.5:  # Most of libFuzzer's inputs are by now refused at their first bytes.
        data = rng.choice(samples)
    with suppress(ValueError, RecursionError):
        if rng.random() < 0.9 and (slots := list(_slots(document := json.loads(data[1:])))):
            (parent, key), (other, other_key) = rng.choice(slots), rng.choice(slots)
            parent[key] = rng.choice(ODD_VALUES) if rng.random() < 0.8 else other[other_key]
            if rng.random() < 0.1:
                del parent[key]
            return (data[:1] + json.dumps(document).encode())[:max_size]
    return atheris.Mutate(data, max_size)


def _slots(value):
    """Yield each container in a JSON document, with each of its keys or its first few indices."""
    if not isinstance(value, dict | list):
        return
    keys = value if isinstance(value, dict) else range(len(value[:3]))
    for key in keys:
        yield value, key
        yield from _slots(value[key])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--minutes", type=float, default=10, help="of CPU time, after start-up")
    parser.add_argument("--out", type=Path, help="a folder to work in, or to go on from")
    options = parser.parse_args()
    out = options.out or Path(tempfile.mkdtemp(prefix=f"fuzz-{options.target}-"))
    os.environ["SONANT_CACHE"] = str(out / "cache")
    logging.disable()
    print(f"Working in {out}", flush=True)

    (corpus := out / "corpus").mkdir(parents=True, exist_ok=True)
    kernels = [module.name for module in pkgutil.walk_packages(KERNELS, "sonant.kernels.")]
    with atheris.instrument_imports(include=["sonant"], exclude=kernels):
        fuzzer = Fuzzer(TARGETS[options.target](), out)
        for number, seed in enumerate(fuzzer.seeds()):
            fuzzer.target.read(fuzzer.write(seed))  # The samples themselves must be accepted.
            (corpus / str(number)).write_bytes(seed)
    faulthandler.register(signal.SIGPROF, chain=True)  # A hang prints where it is, and is killed.
    max_bytes = 3 * MAX_MEGABYTES << 20  # libFuzzer only polls, so it can miss a sudden allocation.
    resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    started = time.process_time()

    def run_until_time_is_up(data):
        fuzzer.run(data)
        if (minutes := (time.process_time() - started) / 60) >= options.minutes:
            counts = f"{fuzzer.runs:,} inputs, {fuzzer.accepted:,} accepted"
            print(f"{minutes:.1f} CPU-minutes, {counts}, {len(fuzzer.finds)} finds", flush=True)
            os._exit(bool(fuzzer.finds))  # libFuzzer never returns.

    flags = ["-timeout=86400", "-verbosity=0", "-max_len=16384", f"-rss_limit_mb={MAX_MEGABYTES}"]
    flags += [f"-artifact_prefix={out}/", "-report_slow_units=3600", str(corpus)]
    mutator = functools.partial(mutate, list(fuzzer.seeds()))
    atheris.Setup([sys.argv[0], *flags], run_until_time_is_up, custom_mutator=mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
