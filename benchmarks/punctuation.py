"""Score restored capitals and punctuation on Kichwa, against a simple rule.

python benchmarks/punctuation.py [RUN...] [--split dev|test]

They are learned from the transcripts of chapters 1 to 5, and restored to the reference words. Each
RUN is a Kichwa model, whose own hypotheses are then scored, for utterances and for whole chapters.
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np
from common import corpus, print_hardware
from rapidfuzz.distance import Levenshtein

import sonant
from sonant.audio.io import AudioSpan
from sonant.corpus.reader import read_corpus
from sonant.text.orthography import infer_policy
from sonant.text.punctuation.labels import LabelReader
from sonant.text.punctuation.training import train_punctuator

LABELS = "capitals", ".", ",", "?"
TOLERANCE = 2  # A label counts if it is within this many letters of the reference's.


def read(split):
    """Return the utterances of each of a split's chapters, in the order in which they are said."""
    reading = sonant.Reading(tiers=("default",))
    chapters = {}
    for utt in read_corpus(corpus("kichwa") / split, None, reading).utterances:
        chapters.setdefault(Path(str(utt.audio)), []).append(utt)
    return {path: sorted(utts, key=lambda u: u.audio.offset) for path, utts in chapters.items()}


def simple_rule(words, pauses):
    """Write a capital first and a full stop last, and do the same around each pause of 0.5 s."""
    ends = [pause >= 0.5 for pause in pauses or [0] * (len(words) - 1)] + [True]
    return [
        (word.capitalize() if starts else word) + "." * stops
        for word, starts, stops in zip(words, [True, *ends], ends, strict=False)
    ]


def find_labels(texts):
    """Return the texts' letters, and each label as (label, offset in those, index of its text)."""
    letters, labels = "", []
    for index, text in enumerate(texts):
        for word in reader.read(text):
            if word.form != word.word:
                labels.append(("capitals", len(letters), index))
            letters += word.word
            labels.append((word.mark, len(letters), index))
    return letters, [label for label in labels if label[0] in LABELS]


def report(name, hypotheses):
    """Print each label's F1, with a bootstrap interval over utterances.

    Letters are aligned, not words, since most wrong words only have a boundary in the wrong place.
    """
    ref_letters, expected = find_labels(utt.text for utt in utterances)
    hyp_letters, written = find_labels(hypotheses)
    blocks = Levenshtein.opcodes(hyp_letters, ref_letters)
    edges = [(0, 0), *((block.src_end, block.dest_end) for block in blocks)]
    counts = np.zeros((len(utterances), len(LABELS), 2))  # The numerator and denominator of F1.
    for label, _, index in expected:
        counts[index, LABELS.index(label), 1] += 1
    offsets, unmatched = np.array([offset for _, offset, _ in expected]), set(expected)
    for label, offset, _ in written:
        distances = np.abs(offsets - np.interp(offset, *zip(*edges, strict=True)))
        cell = counts[expected[distances.argmin()][2], LABELS.index(label)]
        near = (expected[i] for i in np.flatnonzero(distances <= TOLERANCE))
        match = next((item for item in near if item[0] == label and item in unmatched), None)
        unmatched.discard(match)
        cell += 200 * bool(match), 1
    draws = counts[np.random.default_rng(0).integers(len(counts), size=(1000, len(counts)))].sum(1)
    low, high = np.percentile(draws[..., 0] / draws[..., 1].clip(1), [2.5, 97.5], axis=0)
    f1 = np.divide(*counts.sum(axis=0).T)
    cells = (f"{a:.0f} ({b:.0f} to {c:.0f})" for a, b, c in zip(f1, low, high, strict=True))
    print(f"{name:<40}", *(f"{cell:<15}" for cell in cells), flush=True)


def compare(name, inputs):
    """Score the rule and the model on the same pairs of words and pauses."""
    report(f"{name}: rule", [" ".join(simple_rule(*pair)) for pair in inputs])
    restored = (punctuator.restore(words, reader, pauses) for words, pauses in inputs)
    report(f"{name}: --punctuate", list(map(" ".join, restored)))


def words_and_pauses(transcript):
    """Return a transcript's normalised words, and the seconds between each and the next."""
    words = [word for word in transcript.words if reader.policy.apply(word.word)]
    pauses = [after.start - word.end for word, after in itertools.pairwise(words)]
    return [reader.policy.apply(word.word) for word in words], pauses


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("runs", nargs="*", type=Path)
parser.add_argument("--split", default="dev")
options = parser.parse_args()

print_hardware()
hour = {f"Chapter{number}" for number in range(1, 6)}
texts = [utt.text for path, utts in read("train").items() if path.stem in hour for utt in utts]
reader, started = LabelReader(infer_policy(texts)), time.process_time()
punctuator = train_punctuator([texts], reader)
seconds = time.process_time() - started
size = sum(array.nbytes for array in punctuator.to_arrays().values())
print(f"Learned {punctuator} from {len(texts):,} transcripts in {seconds:.1f} s: {size // 1000} kB")

chapters = read(options.split)
utterances = list(itertools.chain(*chapters.values()))
print(f"{'F1 in percent':<40}", *(f"{label:<15}" for label in LABELS))
compare("Reference words", [(reader.policy.apply(utt.text).split(), None) for utt in utterances])
for run in options.runs:
    print(run)
    recognizer = sonant.load(run)
    inputs = {
        "Utterances": [utt.audio for utt in utterances],
        "Chapters": [AudioSpan.of(path) for path in chapters],
    }
    for name, audio in inputs.items():
        transcripts = recognizer.transcribe(audio)
        compare(name, list(map(words_and_pauses, transcripts)))
        if recognizer.model.settings.text.punctuation == "keep":
            report(f"{name}: the network's own", [transcript.text for transcript in transcripts])
