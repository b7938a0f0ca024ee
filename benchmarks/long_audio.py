"""Join LibriSpeech's test utterances into long files, and transcribe, align and cut those.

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
    """Write a long recording and its text, and return each utterance in it with its start time.

    The utterances follow each other without a pause, and are shuffled again on each pass.
    """
    rng, timeline = random.Random(0), []
    rounds = (rng.sample(utterances, len(utterances)) for _ in itertools.count())
    with soundfile.SoundFile(path, "w", 16_000, 1) as file:
        for utterance in itertools.chain.from_iterable(rounds):
            if file.frames >= minutes * 60 * 16_000:
                break
            timeline.append((utterance, file.frames / 16_000))
            file.write(soundfile.read(str(utterance.audio), dtype="int16")[0])
    path.with_suffix(".txt").write_text("\n".join(utt.text for utt, _ in timeline))
    return timeline


def transcribe(folder):
    """Print the WER, memory and time on long files, beside the WER on the separate utterances."""
    print(f"separately: {with_interval(evaluate(model, data))}")
    for minutes in (18, 180):
        join(path := folder / f"joined-{minutes}.flac", minutes)
        seconds, peak, out = measured(*SONANT, "transcribe", model, path, "--format", "jsonl")
        (hyp_path := path.with_suffix(".jsonl")).write_text(out)
        result = json.loads(sonant("eval", path, "--hyp", hyp_path, "--json"))
        print(f"{minutes} minutes: WER {result['wer']:.2f}%, {peak:.2f} GB, {seconds:.0f} s")


def align(folder):
    """Align a long file, and compare its word times with those from the separate utterances."""
    timeline = join(path := folder / "joined.flac", 30)
    alone = {row["id"]: row for row in map(json.loads, sonant("align", model, data).splitlines())}
    seconds, peak, out = measured(*SONANT, "align", model, path, path.with_suffix(".txt"))
    expected = [start + word["start"] for utt, start in timeline for word in alone[utt.id]["words"]]
    words = json.loads(out)["words"]
    errors = np.abs([word["start"] for word in words] - np.array(expected)).round(3)
    shares = ", ".join(f"{np.mean(errors <= ms / 1000):.1%} within {ms} ms" for ms in (40, 100))
    print(f"aligning 30 minutes: {shares}, {peak:.2f} GB, {seconds:.0f} s")
    return path, timeline, words


def cut(folder, path, timeline, words):
    """Cut a long file into clips with a faulty text, and count the faults that reach a clip.

    A tenth of the utterances lose their text, a tenth get another's, and a tenth have one word
    changed.
    """
    rng, lines, faults, rest = random.Random(1), [], [], iter(words)
    for utterance, _ in timeline:
        text, fault = utterance.text.split(), rng.randrange(10)
        aligned = list(itertools.islice(rest, len(text)))
        other = rng.choice(utterances).text.split()
        if fault == 2:
            i = rng.randrange(len(text))
            text[i] = rng.choice([word for word in other if word != text[i]])
            aligned = [aligned[i]]
        lines.append(" ".join({0: [], 1: other}.get(fault, text)))
        if fault <= 2:
            faults.append((fault == 2, aligned[0]["start"], aligned[-1]["end"]))
    (text := folder / "imperfect.txt").write_text("\n".join(lines))
    sonant("align", model, path, text, "--cut", folder / "clips")
    clips = read_corpus(folder / "clips", None).utterances
    starts = np.array([float(clip.labels["cut_at"]) for clip in clips])
    ends = starts + [soundfile.info(str(clip.audio)).duration for clip in clips]
    print(f"cutting: {(ends - starts).sum() / 60:.1f} of the 30 minutes kept")
    for is_word, name in ((False, "missing or wrong sentences"), (True, "wrong words")):
        spans = [(start, end) for kind, start, end in faults if kind == is_word]
        kept = sum(((starts < end - 0.02) & (ends > start + 0.02)).any() for start, end in spans)
        print(f"  {name} that reach into a clip: {kept} of {len(spans)}")


print_hardware()
with tempfile.TemporaryDirectory() as scratch:
    cut(Path(scratch), *align(Path(scratch)))
    transcribe(Path(scratch))
