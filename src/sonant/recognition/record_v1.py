"""Working out the training record of a model of format version 1, which holds none."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from sonant.audio.io import AudioSpan, is_silent, read_signal
from sonant.audio.sources import AudioError
from sonant.corpus.batch import audio_checksum, dataset_digest
from sonant.corpus.compat_v1 import ReadingV1, hold_out_v1
from sonant.corpus.hashing import AudioHasher, AudioHashes
from sonant.corpus.holdout import MIN_FOR_HOLDOUT
from sonant.corpus.options import reading_from_recipe
from sonant.corpus.reader import Corpus, read_corpus
from sonant.corpus.splits import SplitRole, sample_utterances, split_role
from sonant.corpus.utterance import Utterance
from sonant.model.file_format import TrainingRecord, find_model_file
from sonant.model.io import find_run_recipe, load_model
from sonant.model.model import Model
from sonant.utils.console import errors_only, log
from sonant.utils.errors import SonantError
from sonant.utils.files import find_run_dir
from sonant.utils.settings import RawConfig


def rebuild_record(model: Model) -> TrainingRecord:
    """From the data that its run's recipe names, or if it was adapted, its own header."""
    if model.path is None:
        return TrainingRecord()
    reason = "It is from an older sonant, and is not in its run folder."
    if recipe := model.private_state or find_run_recipe(model.path):
        try:
            with errors_only():
                training, validation = _rebuild_split(recipe)
            hashes, inherited = AudioHasher(), _inherited_hashes(recipe)
            if not (model.private_state or _matches_fingerprint(model.path, recipe, validation)):
                log.warning(
                    "%s is from an older sonant, and its data has changed since, so all of that "
                    "data counts as trained on.",
                    model.path,
                )
                training, validation = training + validation, []
            return TrainingRecord(
                hashes(training), inherited, hashes(validation).without(inherited)
            )
        except SonantError as error:
            reason = f"It is from an older sonant, and its data cannot be read: {error}"
        except (LookupError, TypeError, AttributeError):
            reason = "It is from an older sonant, and its recipe is damaged."
    log.warning("There is no telling what %s was trained on. %s", model.path.name, reason)
    return TrainingRecord()


def _inherited_hashes(recipe: RawConfig) -> AudioHashes:
    """What the model that its run started from was trained on, if that can still be opened."""
    with suppress(SonantError):
        if (init := recipe.get("init")) and find_model_file(init["model"]):
            first = load_model(init["model"])
            return (first.record or rebuild_record(first)).all_trained
    return AudioHashes()


def _matches_fingerprint(model: Path, recipe: RawConfig, validation: Sequence[Utterance]) -> bool:
    """Whether the utterances held out now have the fingerprint of those that the run held out.
    Rows that were added to the corpus later would have changed the choice."""
    run = find_run_dir(model)
    with suppress(OSError, ValueError):
        record = json.loads((run / "run.json").read_bytes())
        if [*record["held_out"].values()] != [None] and len(recipe["data"]) == 1:
            [source] = recipe["data"].values()
            shuffled = _usable_checksums(sample_utterances(validation, None), source)
            checksums = dict(islice(shuffled, recipe["validation"]["max_utterances"]))
            kept = [(item, checksums[item.id]) for item in validation if item.id in checksums]
            return dataset_digest(kept) in record["fingerprint"].values()
    return True


def _usable_checksums(
    utterances: Iterable[Utterance], limits: RawConfig
) -> Iterator[tuple[str, int]]:
    """The id and the checksum of each one that training would not have left out."""
    for utterance in utterances:
        with suppress(AudioError):
            signal = read_signal(utterance.audio)
            fits = limits["min_seconds"] <= signal.seconds <= limits["max_seconds"]
            if fits and not is_silent(signal):
                yield utterance.id, audio_checksum(signal)


def _rebuild_split(recipe: RawConfig) -> tuple[list[Utterance], list[Utterance]]:
    settings, training, validation = recipe["validation"], list[Utterance](), list[Utterance]()
    for source in settings["sets"].values():
        if not (
            source["report_only"] or (corpus := _read_corpus_v1(source, "valid")).has_test_data
        ):
            validation += corpus.utterances
    needs_groups = settings.get("meta_test") and not settings["sets"]
    label = settings["split_by"] or (recipe.get("group_by") if needs_groups else None)
    names, is_given = list(recipe["data"]), bool(validation)
    main = "train" if "train" in names else next(iter(names), "")
    for name, source in recipe["data"].items():
        corpus, is_main = _read_corpus_v1(source, "train"), main in (name, source.get("mix_into"))
        unread = set(corpus.splits) - {utterance.split for utterance in corpus.utterances}
        if is_given or not is_main or (len(corpus.utterances) < MIN_FOR_HOLDOUT and not label):
            training += [item for item in corpus.utterances if is_main or item.text]
        elif "valid" in map(split_role, unread) and not label:
            training += corpus.utterances
            validation += _read_corpus_v1(
                source | {"path": corpus.path, "where": ()}, "valid"
            ).utterances
        else:
            split = hold_out_v1(corpus.utterances, settings["hold_out"], label)
            training, validation = training + split.training, validation + split.validation
    for lesson in recipe.get("lessons", ()):
        if lesson["data"]:
            training += _read_corpus_v1(lesson["data"], "train").utterances
        else:
            training.append(Utterance("", AudioSpan.of(lesson["audio"])))
    return training, validation


def _read_corpus_v1(source: RawConfig, role: SplitRole) -> Corpus:
    """Read one of a recipe's corpora as version 1 did, when numbered folders were speakers."""
    return read_corpus(source["path"], role, ReadingV1.from_reading(reading_from_recipe(source)))
