"""A run's model of capitals and punctuation.

It needs only text, so it is learned before training, and every model that the run saves has it.
"""

from sonant.corpus.inputs import match_readings
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Utterance
from sonant.recognition.punctuation import describe_punctuator, learn_punctuator
from sonant.text.punctuation.restorer import Punctuator
from sonant.training.prepare import PreparedRun


def train_run_punctuator(setup: PreparedRun) -> Punctuator | None:
    """Learn from the text that the LM is made from: the training transcripts and `lm.text`.

    With `lm.enabled` off, nothing is learned, so that the model lists no word of the transcripts.
    """
    recipe = setup.recipe
    if not (recipe.model.text_heads and recipe.lm.enabled):
        return None
    corpora, head = [], recipe.model.main_head
    for dataset in setup.data.training.values():
        learned = [example.utterance for example in dataset.examples if head in example.targets]
        corpora.append(dataset.used_utterances if learned and dataset.is_lazy else learned)
    readings = {source.path: source.reading_options(False) for source in recipe.data.values()}
    texts = match_readings(recipe.lm.text, readings, Reading(encoding=recipe.lm.encoding))
    return learn_punctuator(setup.model, corpora, texts, _held_out(setup))


def describe_run_punctuator(setup: PreparedRun) -> list[str]:
    """Return the summary's line about capitals and punctuation, if the run learned any."""
    model = setup.model
    return [describe_punctuator(model, _held_out(setup))] if model.punctuator else []


def _held_out(setup: PreparedRun) -> list[Utterance]:
    sets = (data for data in setup.data.validation.values() if not data.is_training_data)
    return [utterance for data in sets for utterance in data.used_utterances]
