"""Montreal Forced Aligner (MFA) as a recogniser: Kaldi's GMM recipe, trained by `mfa train`.

Its commands, and the Kaldi programs that come with it, must be on the PATH.
"""

import contextlib
import itertools
import os
import shutil
import sqlite3
import subprocess
from pathlib import Path

import soundfile
import yaml
from common import cpu_minutes

from sonant.audio.io import read_signal
from sonant.lm.arpa import write_arpa
from sonant.lm.ngram import NgramSettings, train_ngram
from sonant.text.scoring import ErrorRates, UtteranceScore

_MONOPHONES = {"monophone": {"subset": 500, "boost_silence": 1.25}}
_TRIPHONES = {"triphone": {"num_leaves": 2000, "max_gaussians": 10_000, "boost_silence": 1.25}}
_SIZES = {"num_leaves": 2500, "max_gaussians": 15_000}
RECIPES = {
    "short": [_MONOPHONES, _TRIPHONES, {"sat": _SIZES}],
    "kaldi": [_MONOPHONES, _TRIPHONES, {"lda": _SIZES}, {"sat": _SIZES}],
    "default": None,
}
"""The stages of training. `kaldi` has those of Kaldi's `mini_librispeech` recipe, `short` leaves
out its LDA stage, and `default` is what `mfa train` does when it is given no configuration."""
# MFA's own beams are narrower than those of Kaldi's scripts, which these are.
_DECODING = {"beam": 13, "max_active": 7000, "lattice_beam": 6}
_LM_WEIGHTS, _WORD_PENALTIES = range(4, 21, 2), (-2, -1, 0, 1)


def write_corpus(folder, utterances, head):
    """Write each utterance as a WAV file and a transcript, in a folder for its speaker.

    Without speaker labels, each recording counts as one speaker.
    """
    speakers = {}
    for number, utt in enumerate(utterances):
        speaker = speakers.setdefault(utt.label("speaker") or utt.audio.source, len(speakers))
        (stem := folder / f"s{speaker}" / f"u{number}").parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(stem.with_suffix(".wav"), read_signal(utt.audio).resample(16_000), 16_000)
        stem.with_suffix(".lab").write_text(head.reference(utt).lower(), encoding="utf-8")


def write_language(folder, texts, head):
    """Write a trigram of the texts, and a lexicon that has all its words.

    The pronunciations are those of sonant's `head`, with its guesses, or else the words' letters.
    """
    sentences = ([word.lower() for word in words] for words in head.spelling.lm_sentences(texts))
    lm = train_ngram(sentences, NgramSettings()).model
    write_arpa(lm, folder / "lm.arpa")
    words = [word for word in lm.words if not word.startswith("<")]
    head.units.prefetch(words)
    with (folder / "lexicon.dict").open("w", encoding="utf-8") as file:
        for word in words:
            spellings = head.units.pronunciations(word) if head.units.is_phonetic else [word]
            for spelling in spellings:
                units = spelling if head.units.is_phonetic else " ".join(spelling)
                file.write(f"{word}\t{units}\n")


def train(folder, recipe):
    """Train on `folder`/train, and return the minutes of processor time that it took."""
    (work := folder / recipe).mkdir(exist_ok=True)
    options = []
    if RECIPES[recipe]:
        (work / "recipe.yaml").write_text(yaml.safe_dump({"training": RECIPES[recipe]}))
        options = ["--config_path", work / "recipe.yaml"]
    inputs = folder / "train", folder / "lexicon.dict"
    return _mfa(work, "train", *inputs, work / "model.zip", *options)


def transcribe(folder, recipe):
    """Decode `folder`/test to lattices, and return the minutes of processor time that it took."""
    work = folder / recipe
    # If training has estimated pronunciation and silence probabilities, it writes a new lexicon.
    lexicon = next(work.glob("*.dict"), folder / "lexicon.dict")
    inputs = folder / "test", lexicon, work / "model.zip", folder / "lm.arpa"
    (work / "decoding.yaml").write_text(yaml.safe_dump(_DECODING))
    options = "--config_path", work / "decoding.yaml", "--no_final_clean"
    return _mfa(work, "transcribe", *inputs, work / "transcripts", *options)


def best_scores(folder, recipe):
    """Score the lattices at the LM weight and word penalty that suit the test data best.

    Kaldi's own scripts choose them in this way, which favours MFA.
    """
    work = folder / recipe / "temporary" / "test"
    [lattices], [symbols] = work.glob("transcription/lat.*.ark"), work.glob("models/words.*.txt")
    lines = symbols.read_text(encoding="utf-8").splitlines()
    words = {number: word for word, number in map(str.split, lines) if word[0] not in "<["}
    texts = {lab.stem: lab.read_text(encoding="utf-8") for lab in folder.glob("test/*/*.lab")}
    with contextlib.closing(sqlite3.connect(work / "test.db")) as database:
        query = "SELECT file.name, kaldi_id FROM utterance JOIN file ON file.id = file_id"
        keys = dict(database.execute(query))

    def score(weight, penalty):
        scaled = _kaldi("lattice-scale", f"--inv-acoustic-scale={weight}", lattices.read_bytes())
        penalised = _kaldi("lattice-add-penalty", f"--word-ins-penalty={penalty}", scaled)
        paths = _kaldi("lattice-best-path", "--lm-scale=1", penalised, "ark,t:-").decode()
        hypotheses = {
            key: " ".join(words[number] for number in numbers if number in words)
            for key, *numbers in map(str.split, paths.splitlines())
        }
        return ErrorRates(
            UtteranceScore(name, text, hypotheses.get(keys.get(name), ""))
            for name, text in sorted(texts.items())
        )

    trials = itertools.starmap(score, itertools.product(_LM_WEIGHTS, _WORD_PENALTIES))
    return min(trials, key=lambda rates: rates.wer)


def _mfa(work, *arguments):
    python = Path(shutil.which("mfa")).with_name("python")
    script = Path(__file__).with_name("mfa_with_backoff.py")
    command = [python, script, *arguments, "--num_jobs", 1, "--clean", "--overwrite"]
    environment = os.environ | {"MFA_ROOT_DIR": str(work / "temporary"), "OMP_NUM_THREADS": "1"}
    environment.pop("PYTHONPATH", None)
    with (work / f"{arguments[0]}.log").open("w") as log:
        return cpu_minutes(*command, env=environment, stdout=log, stderr=log)


def _kaldi(program, option, lattices, output="ark:-"):
    command = program, option, "ark:-", output
    return subprocess.run(command, input=lattices, capture_output=True, check=True).stdout
