"""LibriSpeech's test utterances joined into long files: transcribed, aligned and cut.

python benchmarks/long_audio.py MODEL
"""

import argparse
import itertools
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from common import SONANT, corpus, evaluate, measured, print_hardware, sonant, with_interval

from sonant.corpus.reader import read_corpus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
model = parser.parse_args().model
data = f"{corpus('librispeech')}:test"
utterances = read_corpus(data, None).utterances


def join(path, minutes):
    """In a new order each time round, with nothing between. Returns each and its start."""
    rng, placed = random.Random(0), []
    rounds = (rng.sample(utterances, len(utterances)) for _ in itertools.count())
    with soundfile.SoundFile(path, "w", 16_000, 1) as file:
        for utterance in itertools.chain.from_iterable(rounds):
            if file.frames >= minutes * 60 * 16_000:
                break
            placed.append((utterance, file.frames / 16_000))
            file.write(soundfile.read(str(utterance.audio), dtype="int16")[0])
    path.with_suffix(".txt").write_text("\n".join(one.text for one, _ in placed))
    return placed


def transcribe(folder):
    print(f"separately: {with_interval(evaluate(model, data))}")
    for minutes in (18, 180):
        join(path := folder / f"joined-{minutes}.flac", minutes)
        seconds, peak, out = measured(*SONANT, "transcribe", model, path, "--format", "jsonl")
        (heard := path.with_suffix(".jsonl")).write_text(out)
        result = json.loads(sonant("eval", path, "--hyp", heard, "--json"))
        print(f"{minutes} minutes: WER {result['wer']:.2f}%, {peak:.2f} GB, {seconds:.0f} s")


def align(folder):
    placed = join(path := folder / "joined.flac", 30)
    alone = {one["id"]: one for one in map(json.loads, sonant("align", model, data).splitlines())}
    seconds, peak, out = measured(*SONANT, "align", model, path, path.with_suffix(".txt"))
    expected = [start + word["start"] for one, start in placed for word in alone[one.id]["words"]]
    words = json.loads(out)["words"]
    errors = np.abs([word["start"] for word in words] - np.array(expected)).round(3)
    shares = ", ".join(f"{np.mean(errors <= ms / 1000):.1%} within {ms} ms" for ms in (40, 100))
    print(f"aligning 30 minutes: {shares}, {peak:.2f} GB, {seconds:.0f} s")
    return path, placed, words


def cut(folder, path, placed, words):
    """A tenth each of the utterances lose their text, get another's, or have a word changed."""
    rng, lines, faults, rest = random.Random(1), [], [], iter(words)
    for utterance, _ in placed:
        text, fault = utterance.text.split(), rng.randrange(10)
        own = list(itertools.islice(rest, len(text)))
        other = rng.choice(utterances).text.split()
        if fault == 2:
            at = rng.randrange(len(text))
            text[at], own = rng.choice([one for one in other if one != text[at]]), [own[at]]
        lines.append(" ".join({0: [], 1: other}.get(fault, text)))
        faults += [(fault == 2, own[0]["start"], own[-1]["end"])] * (fault <= 2)
    (text := folder / "imperfect.txt").write_text("\n".join(lines))
    sonant("align", model, path, text, "--cut", folder / "clips")
    clips = read_corpus(folder / "clips", None).utterances
    starts = np.array([float(one.labels["cut_at"]) for one in clips])
    ends = starts + [soundfile.info(str(one.audio)).duration for one in clips]
    print(f"cutting: {(ends - starts).sum() / 60:.1f} of the 30 minutes kept")
    for is_word, name in ((False, "missing or wrong sentences"), (True, "wrong words")):
        own = [(start, end) for kind, start, end in faults if kind == is_word]
        kept = sum(((starts < end - 0.02) & (ends > start + 0.02)).any() for start, end in own)
        print(f"  {name} that reach into a clip: {kept} of {len(own)}")


print_hardware()
with tempfile.TemporaryDirectory() as scratch:
    cut(Path(scratch), *align(Path(scratch)))
    transcribe(Path(scratch))
