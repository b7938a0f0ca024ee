"""Working out the training record of a model of format version 1, which holds none."""

from dataclasses import fields

from sonant.audio.reading import AudioSpan
from sonant.console import log, silenced
from sonant.corpus.hashing import AudioHasher
from sonant.corpus.holdout import FEWEST_TO_HOLD_OUT
from sonant.corpus.holdout_v1 import hold_out_v1
from sonant.corpus.options import Reading
from sonant.corpus.reading import Corpus, read_corpus
from sonant.corpus.splits import Role, role_of
from sonant.corpus.utterance import Utterance
from sonant.errors import SonantError
from sonant.model.model import Model
from sonant.model.record import TrainingRecord
from sonant.recognition.model_file import recipe_beside
from sonant.settings import Document

_OPTIONS = {field.name for field in fields(Reading)} - {"allow_commands"}


def rebuild_record(model: Model) -> TrainingRecord:
    """From the data that its run's recipe names, or if it was adapted, its own header."""
    if model.path is None:
        return TrainingRecord()
    reason = "It is from an older sonant, and is not in its run folder."
    if recipe := model.origins or recipe_beside(model.path):
        try:
            with silenced():
                training, validation = _split_as_it_was(recipe)
            hashes = AudioHasher()
            return TrainingRecord(hashes(training), validated=hashes(validation))
        except SonantError as error:
            reason = f"It is from an older sonant, and its data cannot be read: {error}"
        except (LookupError, TypeError, AttributeError):
            reason = "It is from an older sonant, and its recipe is damaged."
    log.warning("There is no telling what %s was trained on. %s", model.path.name, reason)
    return TrainingRecord()


def _split_as_it_was(recipe: Document) -> tuple[list[Utterance], list[Utterance]]:
    settings, training, validation = recipe["validation"], list[Utterance](), list[Utterance]()
    for source in settings["sets"].values():
        if not (source["report_only"] or (corpus := _read(source, "valid")).holds_test_data):
            validation += corpus.utterances
    needs_groups = settings.get("meta_test") and not settings["sets"]
    label = settings["split_by"] or (recipe.get("group_by") if needs_groups else None)
    names, is_given = list(recipe["data"]), bool(validation)
    main = "train" if "train" in names else next(iter(names), "")
    for name, source in recipe["data"].items():
        corpus, is_main = _read(source, "train"), main in (name, source.get("mix_into"))
        unread = set(corpus.splits) - {utterance.split for utterance in corpus.utterances}
        if is_given or not is_main or (len(corpus.utterances) < FEWEST_TO_HOLD_OUT and not label):
            training += [item for item in corpus.utterances if is_main or item.text]
        elif "valid" in map(role_of, unread) and not label:
            training += corpus.utterances
            validation += _read(source | {"path": corpus.path, "where": ()}, "valid").utterances
        else:
            split = hold_out_v1(corpus.utterances, settings["hold_out"], label)
            training, validation = training + split.training, validation + split.validation
    for lesson in recipe.get("lessons", ()):
        if lesson["data"]:
            training += _read(lesson["data"], "train").utterances
        else:
            training.append(Utterance("", AudioSpan.of(lesson["audio"])))
    return training, validation


def _read(source: Document, role: Role) -> Corpus:
    reading = Reading(**{key: value for key, value in source.items() if key in _OPTIONS})
    return read_corpus(source["path"], role, reading, numbered_speakers=True)
