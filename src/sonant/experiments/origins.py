"""What a model has learned from: the data to replay and to validate on, and past adaptations."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from sonant.audio.reading import AudioSpan
from sonant.console import log
from sonant.corpus.options import Reading
from sonant.corpus.reading import read_corpus
from sonant.corpus.utterance import Utterance, warn_of
from sonant.errors import SonantError
from sonant.files import absolute_source
from sonant.model.files import model_path
from sonant.model.model import Model
from sonant.recognition.decoding import Location
from sonant.settings import Settings
from sonant.training.documents import Draft
from sonant.training.listing import Listing
from sonant.training.recipe import Recipe
from sonant.training.sections import Source, TrainingSource, ValidationSettings, ValidationSource


class Lesson(Settings):
    """A corpus, or one recording and its text."""

    data: Source | None = None
    audio: str | None = None
    text: str | None = None

    @classmethod
    def of(cls, data: Location, reading: Reading) -> Self:
        options = {key: one for key, one in asdict(reading).items() if key != "allow_commands"}
        return cls.parse({"data": {"path": absolute_source(data), **options}})

    def utterances(self, transcript: str, allow_commands: bool) -> list[Utterance]:
        if not self.data:
            return [correction(AudioSpan.of(self.audio or ""), self.text or "", transcript)]
        corpus = read_corpus(self.data.path, "train", self.data.reading(allow_commands))
        warn_of(corpus.problems, "Entries left out")
        if corpus.holds_test_data:
            log.warning("%s is a test split. Scores on it will mean nothing.", corpus.source)
        return corpus.utterances


def correction(audio: AudioSpan, text: str, transcript: str) -> Utterance:
    one = Utterance(Path(str(audio)).stem, audio, text)
    return one if transcript == "text" else replace(one, labels={transcript: text})


class Origins(Settings):
    data: dict[str, TrainingSource] = Field(default_factory=dict)
    validation: ValidationSettings = ValidationSettings()
    """These two are as in the recipe that trained it, so the same utterances are held out."""
    lessons: tuple[Lesson, ...] = ()
    first_wer: float | None = None
    """On that validation data, before the first adaptation."""

    @classmethod
    def of(cls, model: Model, source: Location) -> Self:
        """An adapted model holds its own. Any other has those of the run folder that it is in."""
        if model.origins is not None:
            return cls.parse(model.origins, (os.fspath(source),))
        path = model_path(source)
        if not path or path.name != "model.sonant" or not path.with_name("recipe.yaml").is_file():
            return cls()
        (draft := Draft()).add_file(path.with_name("recipe.yaml"))
        with draft.blame():
            recipe = Recipe.parse(draft.document)
        head = model.settings.main_head
        data = {
            name: one for name, one in recipe.data.items() if head in recipe.trained_heads(name)
        }
        kept: dict[str, Any] = {
            key: getattr(recipe.validation, key) for key in ("hold_out", "split_by")
        }
        if recipe.validation.meta_test and not recipe.validation.sets:
            kept["split_by"] = kept["split_by"] or recipe.group_by
        sets = {tag: one for tag, one in recipe.validation.sets.items() if not one.report_only}
        return cls(data=data, validation=ValidationSettings(sets=sets, **kept))

    def with_data(self, replay: Location | None, valid: Location | None) -> Self:
        own = self.model_copy(update={"first_wer": None}) if replay or valid else self
        if replay:
            own = own.model_copy(
                update={"data": {"train": TrainingSource(path=absolute_source(replay))}}
            )
        if valid:
            sets = {"valid": ValidationSource(path=absolute_source(valid))}
            own = own.model_copy(update={"validation": ValidationSettings(sets=sets)})
        return own

    def listed(
        self, model: Model, allow_commands: bool, must_exist: bool
    ) -> tuple[list[Utterance], list[Utterance]]:
        """To replay, and to validate on. Either may be gone."""
        replay, valid, named = list[Utterance](), list[Utterance](), self.validation.sets
        for source in named.values():
            with _unless_gone("validation data", must_exist):
                corpus = read_corpus(source.path, "valid", source.reading(allow_commands))
                if corpus.holds_test_data and must_exist:
                    raise SonantError(
                        f"{corpus.source} is a test split, which must not decide. Name another."
                    )
                valid += [] if corpus.holds_test_data else corpus.utterances
        with _unless_gone("training data", must_exist):
            if self.data and not named:
                listing = Listing(self._recipe(model), allow_commands)
                replay = [one for own in listing.training.values() for one in own.utterances]
                valid = listing.validation[listing.steering_tags[0]].utterances
            for own in self.data.values() if named else ():
                replay += read_corpus(own.path, "train", own.reading(allow_commands)).utterances
        return replay, valid

    def _recipe(self, model: Model) -> Recipe:
        """One task for each corpus that is not mixed into another."""
        tasks = {name: {"data": name} for name, one in self.data.items() if not one.mix_into}
        own = {"model": model.settings.dump(), "losses": {model.settings.main_head: 1}}
        data = {key: self.dump()[key] for key in ("data", "validation")}
        return Recipe.parse(own | data | {"stages": [{"tasks": tasks}]})

    def earlier(self, transcript: str, allow_commands: bool) -> list[Utterance]:
        """Of past adaptations, the latest first."""
        found = []
        for lesson in reversed(self.lessons):
            with _unless_gone("data of an earlier adaptation", must_exist=False):
                found += lesson.utterances(transcript, allow_commands)
        return found


@contextmanager
def _unless_gone(what: str, must_exist: bool) -> Iterator[None]:
    try:
        yield
    except SonantError as error:
        if must_exist:
            raise
        log.warning("Going on without the %s: %s", what, error)
