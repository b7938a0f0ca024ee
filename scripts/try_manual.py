"""Run the commands that the README and the tutorial show, on the demo's synthetic speech.

`make manual` runs the demo and then this, in the demo's environment. Only two things are changed:
training is cut short, and the server takes any free port.
"""

import csv
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import numpy as np
import soundfile

ROOT = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "PIP_CONSTRAINT": str(ROOT / "constraints.txt"),
    "PIP_QUIET": "1",
}
CORRECTED = "open the kitchen door"


def lay_out(speech, folder):
    """Create the corpus and the recordings that the pages refer to."""
    shutil.copytree(speech, corpus := folder / "corpus")
    with (corpus / "metadata.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    clips = [soundfile.read(corpus / row["file_name"]) for row in rows[:40]]
    soundfile.write(
        folder / "talk.mp3", np.concatenate([samples for samples, _ in clips]), clips[0][1]
    )
    [row] = (row for row in rows if row["text"] == CORRECTED)
    soundfile.write(folder / "clip.wav", *soundfile.read(corpus / row["file_name"]))


def commands(page):
    """Yield the arguments of each shell command and Python snippet in a page."""
    text = re.sub(r"(?<=minutes[ =])\d+", "0.3", page.read_text("utf-8"))
    for language, block in re.findall(r"(?s)```(sh|python)\n(.*?)```", text):
        if language == "python":
            yield ["python", "-c", block]
        else:  # CI has already run those of make.
            lines = (shlex.split(line, comments=True) for line in block.splitlines())
            yield from (words for words in lines if words and words[0] != "make")


def run(words, folder):
    """Run a command, and exit if it fails. A server is sent one request and then stopped."""
    print("$", shlex.join(words), flush=True)
    kwargs = {"cwd": folder, "env": ENVIRONMENT, "text": True}
    if words[:2] != ["sonant", "serve"]:
        # So brief a training may leave a model that refuses the correction, which exits 1.
        process = subprocess.run(words, stderr=subprocess.PIPE, **kwargs)
        print(process.stderr, end="", flush=True)
        if process.returncode and not (
            words[1] == "adapt" and "Nothing was written" in process.stderr
        ):
            sys.exit(f"That exited {process.returncode}.")
        return
    with subprocess.Popen([*words, "--port", "0"], stdout=subprocess.PIPE, **kwargs) as server:
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(f"{server.stdout.readline().strip()}/v1/corrections", timeout=120).close()
        finally:
            server.terminate()


if __name__ == "__main__":
    speech = max(ROOT.glob("runs/demo*/synthetic-speech"), key=os.path.getmtime)
    for page in (ROOT / "README.md", ROOT / "docs/tutorial.md"):
        with tempfile.TemporaryDirectory() as scratch:
            lay_out(speech, Path(scratch))
            for words in commands(page):
                run(words, scratch)
