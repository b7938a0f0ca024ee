"""What the benchmarks share."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import torch

SONANT = [sys.executable, "-m", "sonant"]


def corpus(name):
    if "SONANT_DATA" not in os.environ:
        sys.exit("Set SONANT_DATA to the folder that holds the corpora. See docs/performance.md.")
    return Path(os.environ["SONANT_DATA"], name)


def sonant(*arguments):
    """Run a command, and return its standard output."""
    command = [*SONANT, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def evaluate(run, data, *options):
    return json.loads(sonant("eval", run, data, "--json", *options))


def print_hardware():
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = found[1] if found else platform.processor()
    print(
        f"{processor}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads, PyTorch {torch.__version__}"
    )
