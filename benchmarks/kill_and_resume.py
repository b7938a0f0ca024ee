"""Kill a run again and again at random moments, and compare it with an unbroken one."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import SONANT, corpus, sonant
from safetensors.torch import load_file

training = ["train", str(corpus("an4")), "--preset", "two-stage", "--updates", "600", "--quiet"]
rng = random.Random(0)
with tempfile.TemporaryDirectory() as folder:
    whole, broken = Path(folder, "whole"), Path(folder, "broken")
    started = time.monotonic()
    sonant(*training, "--out", whole)
    longest_wait, kills = (time.monotonic() - started) * 0.45, 0
    while True:
        exists = (broken / "run.json").exists()
        arguments = ["resume", broken, "--quiet"] if exists else [*training, "--out", broken]
        process = subprocess.Popen([*SONANT, *arguments], stdout=subprocess.DEVNULL)
        try:
            if process.wait(rng.uniform(0, longest_wait)):
                sys.exit("The run failed.")
            break
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            kills += 1
    same = True
    for name in ("model.sonant", "checkpoints/state-000000600.checkpoint"):
        ours, theirs = load_file(whole / name), load_file(broken / name)
        same &= ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key]) for key in ours)
print(f"{kills} kills; weights and optimiser state are {'identical' if same else 'DIFFERENT'}")
sys.exit(not same)
