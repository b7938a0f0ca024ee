"""Measure test WER against processor time, for sonant and for Montreal Forced Aligner (MFA).

python benchmarks/mfa_race.py FOLDER [--lexicon CMUDICT] [--plot FILE]

`mfa` must be on the PATH: it is conda-forge's package `montreal-forced-aligner`. Both systems train
on one thread, from scratch, on Kichwa's first five chapters in letters and, if there is a lexicon,
on LibriSpeech in phones with the books' text. sonant's time is that of the whole command, with an
empty cache of features. MFA's is that of `mfa train` alone: it is given WAV files, the LM and
sonant's guesses for the words that the lexicon lacks, and its decoding graph is not counted.
It takes some hours. What FOLDER already holds is not done again, so empty it after a change.
"""

import argparse
import itertools
import os
import shutil
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import mfa_peer
from common import (
    SONANT,
    books,
    cached,
    corpus,
    cpu_minutes,
    evaluate,
    kichwa_chapters,
    print_hardware,
    rates,
)
from matplotlib.figure import Figure

from sonant import Reading
from sonant.corpus.inputs import read_sentences
from sonant.corpus.reader import read_corpus
from sonant.model.io import load_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--lexicon", help="such as cmudict-en-us.dict, from PocketSphinx")
parser.add_argument("--corpora", nargs="+", default=["Kichwa", "LibriSpeech"])
parser.add_argument("--ours", type=float, nargs="*", default=[2, 5.2], help="minutes")
parser.add_argument("--theirs", nargs="*", default=[*mfa_peer.RECIPES], choices=mfa_peer.RECIPES)
parser.add_argument("--seeds", type=int, default=2)
parser.add_argument("--plot", type=Path)
options = parser.parse_args()
SCORES = "wer", "wer_interval", "cer", "cer_interval"


@dataclass
class Race:
    """A corpus, with the text and the lexicon that both systems may use."""

    name: str
    train: Path
    test: Path
    tiers: tuple[str, ...] = ()
    texts: tuple[Path, ...] = ()
    lexicon: str | None = None

    @property
    def folder(self):
        return options.folder.absolute() / self.name

    def train_sonant(self, run, *arguments):
        """Train sonant, and return the minutes of processor time that it took."""
        arguments += *(f"--tier={tier}" for tier in self.tiers), "--preset=ctc", "--threads=1"
        arguments += tuple(f"--lm-text={text}" for text in self.texts)
        arguments += (f"--lexicon={self.lexicon}",) if self.lexicon else ()
        shutil.rmtree(run, ignore_errors=True)
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"SONANT_CACHE": cache}
            command = *SONANT, "train", self.train, "--out", run, *arguments
            return cpu_minutes(*command, env=environment)

    def sonant_point(self, minutes, seed):
        run = self.folder / f"sonant-{minutes:g}-{seed}"
        taken = self.train_sonant(run, "--minutes", minutes, "--seed", seed)
        result = evaluate(run, self.test, *(f"--tier={tier}" for tier in self.tiers))
        return {"minutes": taken} | {key: result[key] for key in SCORES}

    def prepare(self):
        """Compile sonant's kernels, and write the data for MFA as sonant normalises it."""
        self.train_sonant(self.folder / "first", "--minutes", 0.1)
        head, reading = load_model(self.folder / "first").text_head(), Reading(tiers=self.tiers)
        training = read_corpus(self.train, "train", reading).utterances
        test = read_corpus(self.test, "test" if self.test == self.train else None, reading)
        for name, utterances in {"train": training, "test": test.utterances}.items():
            mfa_peer.write_corpus(self.folder / name, filter(head.reference, utterances), head)
        lines = itertools.chain(
            (u.text for u in training), read_sentences(self.texts, "train", Reading())
        )
        mfa_peer.write_language(self.folder, filter(None, lines), head)
        return True

    def mfa_point(self, recipe):
        folder = self.folder
        minutes = cached(folder / f"{recipe}-training", mfa_peer.train, folder, recipe)
        decoding = cached(folder / f"{recipe}-decoding", mfa_peer.transcribe, folder, recipe)
        best = mfa_peer.best_scores(folder, recipe)
        scores = best.wer, best.wer_interval(), best.cer, best.cer_interval()
        return {"minutes": minutes, "decoding": decoding} | dict(zip(SCORES, scores, strict=True))

    def run(self):
        """Return each system's points, in the order of their times."""
        self.folder.mkdir(parents=True, exist_ok=True)
        cached(self.folder / "prepared", self.prepare)
        ours = {
            f"{minutes:g} minutes": mean(
                cached(self.folder / f"{minutes:g}-{seed}", self.sonant_point, minutes, seed)
                for seed in range(options.seeds)
            )
            for minutes in options.ours
        }
        theirs = {name: cached(self.folder / name, self.mfa_point, name) for name in options.theirs}
        for name, point in (ours | theirs).items():
            print(f"{self.name}, {name}: {point['minutes']:.1f} minutes, {rates(point)}")
        return {"sonant": [*ours.values()], "Montreal Forced Aligner": [*theirs.values()]}


def mean(points):
    """Average the figures of several seeds, and both ends of their intervals."""

    def average(values):
        is_interval = isinstance(values[0], list)
        return (
            [*map(average, zip(*values, strict=True))] if is_interval else statistics.mean(values)
        )

    points = list(points)
    return {key: average([point[key] for point in points]) for key in points[0]}


def plot(results):
    """Plot WER against time for each corpus, with 95% intervals."""
    figure = Figure(figsize=(3.8 * len(results), 3.2), layout="constrained")
    for number, (title, curves) in enumerate(results.items(), start=1):
        axes = figure.add_subplot(1, len(results), number)
        for (name, points), colour in zip(curves.items(), ("#0b6bcb", "#888"), strict=True):
            points = sorted(points, key=lambda point: point["minutes"])
            minutes, wers = ([point[key] for point in points] for key in ("minutes", "wer"))
            axes.plot(minutes, wers, "o-", color=colour, label=name)
            ends = ([point["wer_interval"][end] for point in points] for end in (0, 1))
            axes.vlines(minutes, *ends, color=colour, alpha=0.4)
        axes.set(title=title, xlabel="Minutes of processor time", ylabel="Test WER (%)")
        axes.set(xlim=0, ylim=0)
        axes.grid(color="#eee")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(options.plot or options.folder / "mfa-race.svg", metadata={"Date": None})


print_hardware()
librispeech = corpus("librispeech")
races = [Race("Kichwa", kichwa_chapters(options.folder, 5), corpus("kichwa/test"), ("default",))]
if options.lexicon:
    races.append(Race("LibriSpeech", librispeech, librispeech, (), (books(),), options.lexicon))
plot({race.name: race.run() for race in races if race.name in options.corpora})
