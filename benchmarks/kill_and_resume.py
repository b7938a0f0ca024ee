"""Kill runs of each kind of preset at random moments, and compare them with unbroken ones.

One kill in five falls anywhere in the start. The others come while it trains, validates or saves.
"""

import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import SONANT, corpus
from safetensors.torch import load_file

AN4, KILLS = corpus("an4"), 5
PRESETS = {name: [] for name in "ctc conformer wav2letter hybrid transducer mocha".split()}
PRESETS |= {
    "streaming": ["--set=data.train.stream=true"],
    "joint-cpc": ["--data", f"unlabelled={AN4}", "--set=data.unlabelled.max_utterances=100"],
    "accent-adversarial": ["--group-by", "speaker"],
    "accent-maml": ["--group-by", "speaker"],
}
BRIEF = ["--updates=60", "--threads=1", "--set=data.train.max_utterances=100", "--quiet"]
BRIEF += ["--set=validation={every: 4, max_utterances: 4, train_sample: 0}"]
BRIEF += ["--set=batch.seconds=12", "--set=watch.every=1"]


def start(preset, out):
    """Start a run in a new process, or resume it if it has begun."""
    arguments = ["train", AN4, "--preset", preset, *PRESETS[preset], *BRIEF, "--out", out]
    arguments = ["resume", out, "--quiet"] if (out / "run.json").exists() else arguments
    return subprocess.Popen([*SONANT, *map(str, arguments)], stdout=subprocess.DEVNULL)


def progress(out):
    """Return the size of the run's metrics file, which grows with each update."""
    return sum(path.stat().st_size for path in out.glob("metrics.jsonl"))


def check(preset):
    """Return whether a run that is killed and resumed ends with an unbroken run's tensors."""
    rng, kills = random.Random(preset), 0
    with tempfile.TemporaryDirectory() as folder:
        whole, broken = Path(folder, "whole"), Path(folder, "broken")
        assert start(preset, whole).wait() == 0
        for share in [0, *sorted(rng.random() for _ in range(KILLS - 1))]:
            process, target_size = (
                start(preset, broken),
                max(share * progress(whole), progress(broken)),
            )
            while share and progress(broken) <= target_size and process.poll() is None:
                time.sleep(0.02)
            time.sleep(rng.uniform(0, 0.2 if share else 6))
            assert not process.poll(), f"{preset} failed to resume"
            kills += process.poll() is None
            process.kill()
            process.wait()
        assert start(preset, broken).wait() == 0
        same = True
        for name in ("model.sonant", "checkpoints/state-000000060.checkpoint"):
            expected, actual = load_file(whole / name), load_file(broken / name)
            same &= expected.keys() == actual.keys() and all(
                expected[k].equal(actual[k]) for k in expected
            )
    print(f"{preset}: {kills} kills, {'identical' if same else 'DIFFERENT'}", flush=True)
    return same


with ThreadPoolExecutor(2) as pool:
    sys.exit(not all(list(pool.map(check, PRESETS))))
