"""The `demo` command, which trains, evaluates and transcribes in one go."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sonant.cli.evaluate import format_error_rates
from sonant.cli.options import Encoding
from sonant.utils.console import escape_control_chars, log
from sonant.utils.errors import SonantError

if TYPE_CHECKING:
    from sonant.corpus.options import Reading
    from sonant.corpus.reader import Corpus
    from sonant.recognition.recognizer import Recognizer
    from sonant.training.run_dir import Run

_ROOMS = ("kitchen", "bedroom", "garage", "office", "garden", "hallway", "bathroom", "attic")
_NUMBERS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "twenty")
_PATTERNS = (
    (("turn on", "turn off", "check"), ("the",), _ROOMS, ("lights", "fan", "heater", "radio")),
    (("open", "close", "lock"), ("the",), _ROOMS, ("door", "window", "blinds")),
    (("set", "cancel"), ("the timer", "the alarm"), ("for",), _NUMBERS, ("minutes", "hours")),
    (("dim", "raise"), ("the",), _ROOMS, ("lights to",), _NUMBERS[::2]),
)
"""The grammar of the synthetic commands. A sentence takes one choice from each slot of a row."""
_NUM_SENTENCES = 300


def demo(
    data: str | None = None,
    /,
    *,
    out: Path | None = None,
    minutes: float = 2.0,
    encoding: Encoding = None,
) -> None:
    """Train, evaluate and transcribe in one go, on synthetic speech or on your own corpus.

    The model is trained from scratch, so that nothing large is downloaded.

    Args:
        data: A corpus. Without one, a few hundred spoken commands are synthesised.
        out: A new folder for the corpus and the run. Default: runs/demo.
        minutes: How long to train, in minutes. Default: 2.
    """
    from sonant.corpus.options import Reading
    from sonant.corpus.reader import read_corpus
    from sonant.corpus.splits import split_role
    from sonant.evaluation.evaluate import ReferenceSet
    from sonant.recognition.recognizer import load
    from sonant.training.api import train
    from sonant.training.run_dir import unused_run_dir

    out = out or unused_run_dir("demo")
    reading = Reading(encoding=encoding)
    source = data or str(out / "synthetic-speech")
    if data is None:
        _synthesize_commands(Path(source))
    run = train(source, out=out / "run", preset="ctc", minutes=minutes, reading=reading)

    corpus = read_corpus(source, "train", reading)
    if any(split_role(split) == "test" for split in corpus.splits):
        corpus = read_corpus(corpus.path, "test", reading)
        scored_on = "test utterances" if data else "unseen sentences"
    else:
        corpus = _read_validation_set(run, reading)
        scored_on = "validation utterances (there is no test split)"
    recognizer = load(run)
    scores = ReferenceSet.for_model(corpus, recognizer).score_recognizer(recognizer)
    example = _transcribe_example(recognizer, corpus)

    print(f"\nOn {scored_on}: {format_error_rates(scores.to_evaluation())}")
    if data is None:
        print("The speech is synthetic, from two voices. Real speech is harder.")
    print(f"\n{example}\n\nReport: {run.report_path}")


def _synthesize_commands(folder: Path) -> None:
    """Write a corpus of synthetic speech, whose sentences are a fixed sample of `_PATTERNS`."""
    from sonant.corpus.tools.synthesize import synthesize_corpus
    from sonant.utils.seeds import derive_seed

    log.info("Speaking %d commands with Piper voices. This speech is synthetic.", _NUM_SENTENCES)
    sentences = [" ".join(words) for slots in _PATTERNS for words in itertools.product(*slots)]
    synthesize_corpus(sorted(sentences, key=derive_seed)[:_NUM_SENTENCES], folder, test_share=0.15)


def _read_validation_set(run: "Run", reading: "Reading") -> "Corpus":
    """Return the utterances that `run` selected its model on."""
    from sonant.corpus.reader import read_corpus
    from sonant.training.config.loader import RecipeBuilder
    from sonant.training.config.schema import Recipe
    from sonant.training.data.splits import DataSplits

    builder = RecipeBuilder()
    builder.add_file(run.recipe_path)
    splits = DataSplits(Recipe.parse(builder.document))
    valid_set = splits.validation[splits.selection_tags[0]]
    corpus = read_corpus(valid_set.source.path, "train", reading)
    return replace(corpus, utterances=valid_set.utterances, problems=[])


def _transcribe_example(recognizer: "Recognizer", corpus: "Corpus") -> str:
    """Transcribe one readable utterance, and format its reference and hypothesis."""
    from sonant.corpus.splits import sample_utterances

    for utterance in sample_utterances(corpus.utterances, None):
        hyp = next(recognizer.transcribe_each([utterance.audio]))
        if not isinstance(hyp, SonantError):
            header = escape_control_chars(f"{utterance.audio}\n  transcript: {utterance.text}")
            return f"{header}\n  recognised: {hyp.text}"
    raise SonantError(f"None of the audio in {corpus.source} can be read. Check its paths.")
