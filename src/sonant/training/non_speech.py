"""Deciding whether a task can learn from non-speech, and preparing that for its heads."""

from collections.abc import Sequence
from dataclasses import replace

from sonant.audio.reading import Audio, AudioSpan
from sonant.corpus.cache import Example, FeatureCache
from sonant.corpus.non_speech import NonSpeechBank
from sonant.corpus.utterance import Utterance
from sonant.model.frontends.base import AudioFrontend
from sonant.model.heads.base import NoTargetError, TextHead
from sonant.model.model import Model
from sonant.training.recipe import Recipe
from sonant.training.shelves import Shelf
from sonant.training.storing import storer

_SOUNDS = 1000
_UTTERANCES_PER_STORED_SOUND = 8  # Each sound must go through the frozen layers, which is slow.
_NAME = "synthetic non-speech"


def non_speech_bank(
    recipe: Recipe, model: Model, head_names: Sequence[str], shelf: Shelf, cache: FeatureCache
) -> NonSpeechBank | None:
    """`None` unless the model reads audio and these heads learn from transcripts alone."""
    frontend, heads = model.frontend, _transcribers(model, head_names, shelf.typical.utterance)
    if not (heads and isinstance(frontend, AudioFrontend)):
        return None
    labels = {head.spelling.transcript: "" for head in heads}
    utterance = Utterance(_NAME, AudioSpan.of(_NAME), "", labels)
    targets = {head.name: head.spell("") for head in heads}
    store, size = storer(recipe, model, cache) if shelf.stored else None, _SOUNDS
    if store:
        size = min(size, 1 + len(shelf.utterances) // _UTTERANCES_PER_STORED_SOUND)

    def make_example(audio: Audio) -> Example:
        audio = Audio.of_channels([audio.samples] * frontend.channels, audio.rate)
        features = frontend.extract(audio)
        example = Example(utterance, audio.seconds, len(features), features.copy, targets=targets)
        return store(example) if store else replace(example, features=cache.add(features))

    return NonSpeechBank(make_example, frontend.rate, size)


def _transcribers(model: Model, head_names: Sequence[str], typical: Utterance) -> list[TextHead]:
    """All the heads, or none if any of them needs more than a transcript, such as its timings."""
    heads, untimed = [], replace(typical, timings={})
    for head in map(model.head, head_names):
        if not isinstance(head, TextHead) or not head.settings.transcribes:
            return []
        try:
            head.target(untimed)
            head.check_training(untimed)
            head.spell("")
        except NoTargetError:
            return []
        heads.append(head)
    return heads
