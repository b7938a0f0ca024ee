"""The demo: make or take a corpus, train, score and transcribe."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

from sonant.corpus.options import Reading
from sonant.corpus.reader import Corpus, read_corpus
from sonant.corpus.splits import sample_utterances, split_role
from sonant.corpus.tools.synthesize import synthesize_corpus
from sonant.corpus.utterance import Utterance
from sonant.evaluation.evaluate import Evaluation, ReferenceSet
from sonant.recognition.recognizer import load
from sonant.recognition.transcript import Transcript
from sonant.training.api import train
from sonant.training.config.loader import RecipeBuilder
from sonant.training.config.schema import Recipe
from sonant.training.data.splits import DataSplits
from sonant.training.run_dir import Run
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.seeds import derive_seed

_ROOMS = ("kitchen", "bedroom", "garage", "office", "garden", "hallway", "bathroom", "attic")
_NUMBERS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "twenty")
_PATTERNS = (
    (("turn on", "turn off", "check"), ("the",), _ROOMS, ("lights", "fan", "heater", "radio")),
    (("open", "close", "lock"), ("the",), _ROOMS, ("door", "window", "blinds")),
    (("set", "cancel"), ("the timer", "the alarm"), ("for",), _NUMBERS, ("minutes", "hours")),
    (("dim", "raise"), ("the",), _ROOMS, ("lights to",), _NUMBERS[::2]),
)
_NUM_SENTENCES = 300


@dataclass(frozen=True)
class DemoResult:
    run: Run
    is_synthetic: bool
    scored_on: str
    evaluation: Evaluation
    utterance: Utterance
    transcript: Transcript


def _make_sentences() -> list[str]:
    every = [" ".join(words) for slots in _PATTERNS for words in itertools.product(*slots)]
    return sorted(every, key=derive_seed)[:_NUM_SENTENCES]


def run_demo(
    data: str | None, out: Path, minutes: float, encoding: str | None = None
) -> DemoResult:
    reading = Reading(encoding=encoding)
    source = data or str(out / "synthetic-speech")
    if data is None:
        log.info(
            "Speaking %d commands with Piper voices. This speech is synthetic.", _NUM_SENTENCES
        )
        synthesize_corpus(_make_sentences(), Path(source), test_share=0.15)
    run = train(source, out=out / "run", minutes=minutes, reading=reading)
    corpus = read_corpus(source, "train", reading)
    if any(split_role(split) == "test" for split in corpus.splits):
        corpus = read_corpus(corpus.path, "test", reading)
        scored_on = "test utterances" if data else "unseen sentences"
    else:
        corpus, scored_on = (
            _validation_data(run, reading),
            "validation utterances (there is no test split)",
        )
    recognizer = load(run)
    evaluation = (
        ReferenceSet.for_model(corpus, recognizer).score_recognizer(recognizer).to_evaluation()
    )
    utterances = sample_utterances(corpus.utterances, None)
    for utterance in utterances:
        if isinstance(
            transcript := next(recognizer.transcribe_each([utterance.audio])), Transcript
        ):
            return DemoResult(run, data is None, scored_on, evaluation, utterance, transcript)
    raise SonantError(f"None of the audio in {corpus.source} can be read. Check its paths.")


def _validation_data(run: Run, reading: Reading) -> Corpus:
    draft = RecipeBuilder()
    draft.add_file(run.recipe_path)
    data = DataSplits(Recipe.parse(draft.document))
    held = data.validation[data.selection_tags[0]]
    corpus = read_corpus(held.source.path, "train", reading)
    return replace(corpus, utterances=held.utterances, problems=[])
