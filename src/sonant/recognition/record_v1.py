"""Working out the training record of a model of format version 1, whose file holds none.

The corpora that its recipe names are read and split again, by the rules of that version.
"""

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
    """Return the record of a version 1 model, or warn and return an empty one.

    The data is named by its run's recipe or, if the model was adapted, by its own header.
    """
    if model.path is None:
        return TrainingRecord()
    reason = "It is from an older sonant, and is not in its run folder."
    if recipe := model.private_state or find_run_recipe(model.path):
        try:
            with errors_only():
                training, validation = _rebuild_split(recipe)
            hasher, inherited = AudioHasher(), _inherited_hashes(recipe)
            if not (model.private_state or _matches_fingerprint(model.path, recipe, validation)):
                log.warning(
                    "%s is from an older sonant, and its data has changed since, so all of that "
                    "data counts as trained on.",
                    model.path,
                )
                training, validation = training + validation, []
            validated = hasher(validation).without(inherited)
            return TrainingRecord(hasher(training), inherited, validated)
        except SonantError as error:
            reason = f"It is from an older sonant, and its data cannot be read: {error}"
        except (LookupError, TypeError, AttributeError):
            reason = "It is from an older sonant, and its recipe is damaged."
    log.warning("There is no telling what %s was trained on. %s", model.path.name, reason)
    return TrainingRecord()


def _inherited_hashes(recipe: RawConfig) -> AudioHashes:
    """Return what the run's `--init` model was trained on, if that can still be loaded."""
    with suppress(SonantError):
        init = recipe.get("init")
        if init and find_model_file(init["model"]):
            parent = load_model(init["model"])
            return (parent.record or rebuild_record(parent)).all_trained
    return AudioHashes()


def _matches_fingerprint(model: Path, recipe: RawConfig, validation: Sequence[Utterance]) -> bool:
    """Return whether `validation` has the fingerprint of the utterances that the run held out.

    Rows that were added to the corpus later would have changed the choice. Where that cannot be
    checked, it is assumed.
    """
    with suppress(OSError, ValueError):
        run = json.loads((find_run_dir(model) / "run.json").read_bytes())
        if [*run["held_out"].values()] != [None] and len(recipe["data"]) == 1:
            [source] = recipe["data"].values()
            shuffled = _usable_checksums(sample_utterances(validation, None), source)
            checksums = dict(islice(shuffled, recipe["validation"]["max_utterances"]))
            kept = [(utt, checksums[utt.id]) for utt in validation if utt.id in checksums]
            return dataset_digest(kept) in run["fingerprint"].values()
    return True


def _usable_checksums(
    utterances: Iterable[Utterance], limits: RawConfig
) -> Iterator[tuple[str, int]]:
    """Yield the id and audio checksum of each utterance that training would not have skipped."""
    for utterance in utterances:
        with suppress(AudioError):
            signal = read_signal(utterance.audio)
            fits = limits["min_seconds"] <= signal.seconds <= limits["max_seconds"]
            if fits and not is_silent(signal):
                yield utterance.id, audio_checksum(signal)


def _rebuild_split(recipe: RawConfig) -> tuple[list[Utterance], list[Utterance]]:
    """Return the training and validation utterances that version 1 would choose for a recipe."""
    settings = recipe["validation"]
    training, validation = list[Utterance](), list[Utterance]()
    for source in settings["sets"].values():
        if not source["report_only"]:
            corpus = _read_corpus_v1(source, "valid")
            validation += [] if corpus.has_test_data else corpus.utterances
    needs_groups = settings.get("meta_test") and not settings["sets"]
    label = settings["split_by"] or (recipe.get("group_by") if needs_groups else None)
    has_valid_sets = bool(validation)
    main = "train" if "train" in recipe["data"] else next(iter(recipe["data"]), "")
    for name, source in recipe["data"].items():
        corpus = _read_corpus_v1(source, "train")
        is_main = main in (name, source.get("mix_into"))
        other_splits = set(corpus.splits) - {utt.split for utt in corpus.utterances}
        if (
            has_valid_sets
            or not is_main
            or (len(corpus.utterances) < MIN_FOR_HOLDOUT and not label)
        ):
            training += [utt for utt in corpus.utterances if is_main or utt.text]
        elif "valid" in map(split_role, other_splits) and not label:
            training += corpus.utterances
            whole_corpus = source | {"path": corpus.path, "where": ()}
            validation += _read_corpus_v1(whole_corpus, "valid").utterances
        else:
            split = hold_out_v1(corpus.utterances, settings["hold_out"], label)
            training += split.training
            validation += split.validation
    for lesson in recipe.get("lessons", ()):  # Each adaptation was on a corpus or on one recording.
        if lesson["data"]:
            training += _read_corpus_v1(lesson["data"], "train").utterances
        else:
            training.append(Utterance("", AudioSpan.of(lesson["audio"])))
    return training, validation


def _read_corpus_v1(source: RawConfig, role: SplitRole) -> Corpus:
    """Read one of a recipe's corpora as version 1 did, when numbered folders were speakers."""
    return read_corpus(source["path"], role, ReadingV1.from_reading(reading_from_recipe(source)))
