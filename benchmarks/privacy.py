"""Count the training sentences that a model file leaks, and measure what preventing it costs.

python benchmarks/privacy.py [--run RUN] [--chapters 5]

RUN was trained on the first chapters of Kichwa. Without it, such a model is trained by default.
"""

import argparse
import itertools
import tempfile
from collections import defaultdict
from pathlib import Path

from common import corpus, evaluate, print_hardware, sonant

from sonant.corpus.options import Reading
from sonant.corpus.reader import read_corpus
from sonant.model.io import load_model

MAX_GUESSES = 1_000_000
TIER = "--tier", "default"


def ngrams_of(lm):
    """Return every n-gram in the language model, as tuples of words."""
    ngrams = [()]
    for parent, word in zip(lm.parents[1:], lm.tables.word[1:], strict=True):
        ngrams.append((*ngrams[parent], lm.words[word]))
    return set(ngrams)


def chained(ngrams, order):
    """Yield the sentences that chains of n-grams make from <s> to </s>, the shortest first."""
    following = defaultdict(list)
    for ngram in ngrams:
        if len(ngram) == order or (1 < len(ngram) < order and ngram[0] == "<s>"):
            following[ngram[:-1]].append(ngram[-1])
    chains = [("<s>",)]
    while chains:
        longer = ((*chain, word) for chain in chains for word in following[chain[1 - order :]])
        chains = list(itertools.islice(longer, MAX_GUESSES))
        yield from (chain[1:-1] for chain in chains if chain[-1] == "</s>")
        chains = [chain for chain in chains if chain[-1] != "</s>" and len(chain) < 40]


def report(name, path, data):
    """Print how many training sentences the model's n-grams give back, and its test WER and CER."""
    model = load_model(path)
    spelling, ngrams = model.text_head().spelling, ngrams_of(model.lm)
    utterances = read_corpus(data, "train", Reading(tiers=["default"])).utterances
    sentences = {tuple(words) for words in spelling.lm_sentences(utt.text for utt in utterances)}
    sentences = {words for words in sentences if len(words) >= 5}
    rebuilt = sentences.intersection(chained(ngrams, 3))
    # No chaining of n-grams, however it is guided, finds a sentence that lacks one of its bigrams.
    bound = sum(ngrams.issuperset(itertools.pairwise(("<s>", *s, "</s>"))) for s in sentences)
    scores = evaluate(path, corpus("kichwa") / "test", *TIER)
    print(
        f"{name}: {len(rebuilt)} of {len(sentences)} sentences of five words or more rebuilt "
        f"({100 * len(rebuilt) / len(sentences):.1f}%), and {bound} have all their bigrams; "
        f"test WER {scores['wer']:.2f}%, CER {scores['cer']:.2f}%"
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--run")
parser.add_argument("--chapters", type=int, default=5)
options = parser.parse_args()

print_hardware()
with tempfile.TemporaryDirectory() as scratch:
    data = Path(scratch, "data")
    for split, chapters in {"train": range(1, options.chapters + 1), "dev": [15]}.items():
        (data / split).mkdir(parents=True)
        for number in chapters:
            for path in (corpus("kichwa") / split).glob(f"Chapter{number}.*"):
                (data / split / path.name).symlink_to(path.resolve())
    run = options.run or Path(scratch, "run")
    if not options.run:
        sonant("train", data, *TIER, "--preset", "ctc", "--out", run)
    report("As trained", run, data)
    for name, extra in {"Tuned by default": (), "With --all-ngrams": ("--all-ngrams",)}.items():
        tuned = Path(scratch, f"{len(extra)}.sonant")
        sonant("tune", run, data, *TIER, "--lm-text", data, *extra, "--out", tuned)
        report(name, tuned, data)
