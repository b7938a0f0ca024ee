"""What a model has learned from: the data to replay and to validate on, and past adaptations."""

import hashlib
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from sonant.audio.reading import AudioSpan
from sonant.console import log
from sonant.corpus.options import Reading
from sonant.corpus.reading import Corpus, read_corpus
from sonant.corpus.splits import Role, hold_out
from sonant.corpus.utterance import Utterance, warn_of
from sonant.errors import SonantError
from sonant.files import Location, absolute_source
from sonant.model.files import model_path
from sonant.model.model import Model
from sonant.settings import Settings
from sonant.training.documents import Draft
from sonant.training.listing import FEWEST_TO_HOLD_OUT, Listing
from sonant.training.recipe import Recipe
from sonant.training.sections import DataSource, TrainingSource, ValidationSettings

_HELD_OUT = 0.1  # Of the data to replay, if there is nothing else to validate on.


class Lesson(Settings):
    """A corpus, or one recording and its text."""

    data: DataSource | None = None
    audio: str | None = None
    text: str | None = None
    digest: str | None = None
    """Of that file, since its name may be used again for other speech."""

    @classmethod
    def of(cls, data: Location, reading: Reading) -> Self:
        return cls(data=_source(data, reading))

    @classmethod
    def of_file(cls, audio: Location, text: str) -> Self:
        path = os.path.abspath(os.path.expanduser(audio))
        return cls(audio=path, text=text, digest=_digest(path))

    def utterances(self, transcript: str, allow_commands: bool) -> list[Utterance]:
        if not self.data:
            if _digest(self.audio or "") != self.digest:
                raise SonantError(f"{self.audio} is gone, or is no longer the same recording.")
            return [correction(AudioSpan.of(self.audio or ""), self.text or "", transcript)]
        corpus = _read(self.data, "train", allow_commands)
        warn_of(corpus.problems, "Entries left out")
        if corpus.holds_test_data:
            log.warning("%s is a test split. Scores on it will mean nothing.", corpus.source)
        return corpus.utterances


def _source(data: Location, reading: Reading) -> DataSource:
    options = {key: one for key, one in asdict(reading).items() if key != "allow_commands"}
    return DataSource.parse({"path": absolute_source(data), **options})


def _read(source: DataSource, role: Role, allow_commands: bool) -> Corpus:
    return read_corpus(source.path, role, source.reading(allow_commands))


def _digest(path: str) -> str | None:
    with suppress(OSError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def correction(audio: AudioSpan, text: str, transcript: str) -> Utterance:
    one = Utterance(Path(str(audio)).stem, audio, text)
    return one if transcript == "text" else replace(one, labels={transcript: text})


class Origins(Settings):
    data: dict[str, TrainingSource] = Field(default_factory=dict)
    validation: ValidationSettings = ValidationSettings()
    """These two are as in the recipe that trained it, so the same utterances are held out."""
    replay: DataSource | None = None
    valid: DataSource | None = None
    """These two were named in their place."""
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
        kept: dict[str, Any] = {"hold_out": recipe.validation.hold_out, "split_by": recipe.split_by}
        sets = {tag: one for tag, one in recipe.validation.sets.items() if not one.report_only}
        return cls(data=data, validation=ValidationSettings(sets=sets, **kept))

    def with_data(self, replay: Location | None, valid: Location | None, reading: Reading) -> Self:
        """As in training, the labels in `reading` choose only among what is taught."""
        whole, changes = replace(reading, where=()), dict[str, Any]()
        if replay:
            changes["replay"] = _source(replay, whole)
        if valid:
            changes["valid"] = _source(valid, whole)
        if valid or (replay and not (self.data or self.valid)):  # Other utterances now decide.
            changes["first_wer"] = None
        return self.model_copy(update=changes)

    def listed(
        self, model: Model, allow_commands: bool, named: Collection[str]
    ) -> tuple[list[Utterance], list[Utterance]]:
        """To replay, and to validate on. Either may be gone, unless it was `named` just now."""
        replay, valid = list[Utterance](), list[Utterance]()
        if not (self.replay and self.valid):
            replay, valid = self._of_the_run(model, allow_commands)
        if self.replay:
            with _unless_gone("data to replay", "replay" in named):
                replay = _read(self.replay, "train", allow_commands).utterances
        if self.valid:
            with _unless_gone("validation data", "valid" in named):
                if (corpus := _read(self.valid, "valid", allow_commands)).holds_test_data:
                    raise SonantError(
                        f"{corpus.source} is a test split, which must not decide. Name another."
                    )
                valid = corpus.utterances
        elif not valid and len(replay) >= FEWEST_TO_HOLD_OUT:
            valid = hold_out(replay, _HELD_OUT)[1]
        held = {one.audio for one in valid} if len(valid) < len(replay) else set()
        return [one for one in replay if one.audio not in held], valid

    def _of_the_run(
        self, model: Model, allow_commands: bool
    ) -> tuple[list[Utterance], list[Utterance]]:
        replay, valid, sets = list[Utterance](), list[Utterance](), self.validation.sets
        for source in sets.values():
            with _unless_gone("run's validation data"):
                corpus = _read(source, "valid", allow_commands)
                valid += [] if corpus.holds_test_data else corpus.utterances
        with _unless_gone("run's training data"):
            if self.data and not sets:
                listing = Listing(self._recipe(model), allow_commands)
                replay = [one for own in listing.training.values() for one in own.utterances]
                valid = listing.validation[listing.steering_tags[0]].utterances
            for own in self.data.values() if sets else ():
                replay += _read(own, "train", allow_commands).utterances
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
            with _unless_gone("data of an earlier adaptation"):
                found += lesson.utterances(transcript, allow_commands)
        return found


@contextmanager
def _unless_gone(what: str, must_exist: bool = False) -> Iterator[None]:
    try:
        yield
    except SonantError as error:
        if must_exist:
            raise
        log.warning("Going on without the %s: %s", what, error)
