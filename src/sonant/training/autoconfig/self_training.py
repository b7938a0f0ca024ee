"""Planning self-training on the untranscribed recordings that a run's corpora turn out to have."""

from collections.abc import Callable, Mapping

from sonant.audio.segmentation import max_segment_seconds
from sonant.corpus.untranscribed import PIECE_SECONDS, has_transcript
from sonant.corpus.utterance import Utterance, estimate_hours
from sonant.training.config.loader import RecipeBuilder, preset_path
from sonant.training.config.schema import Recipe
from sonant.training.data.datasets import DataModule
from sonant.utils.console import errors_only, log
from sonant.utils.settings import RawConfig

_PRESET, _DATA_NAME = "self-training", "unlabelled"
# Self-training takes this many times as much audio as is transcribed. Less would add nothing.
_MIN_RATIO, _MAX_RATIO = 0.5, 5.0
_MIN_PIECES = 10
_MAX_MEASURED = 1000


def total_seconds(utterances: list[Utterance]) -> float:
    """Add up the durations in the files' headers, or estimate that for a large corpus."""
    return 3600 * estimate_hours(utterances, _MAX_MEASURED)


def count_pieces(
    recipe: Recipe, data: DataModule, transcribed_seconds: float, max_seconds: float
) -> dict[str, int]:
    """Return how many untranscribed pieces to take from each corpus, or nothing if too few.

    A corpus that has no transcripts at all can only be meant for this, and so is always taken.
    """
    untranscribed = {name: data.training[name].utterances for name in _without_transcripts(data)}
    for name, dataset in data.training.items():
        if dataset.untranscribed:
            untranscribed[name] = dataset.untranscribed
    seconds = {name: total_seconds(utterances) for name, utterances in untranscribed.items()}
    available = sum(seconds.values())
    if recipe.group_by or not available:
        return {}
    wanted = min(max_seconds, _MAX_RATIO * transcribed_seconds)
    least = _MIN_RATIO * transcribed_seconds
    if min(available, wanted) < least and not _without_transcripts(data):
        if available >= least:
            log.info("The budget leaves no time to learn from the untranscribed recordings too.")
        return {}
    counts = {}
    for name in filter(seconds.get, untranscribed):
        mean = seconds[name] / len(untranscribed[name])
        piece = mean if mean <= max_segment_seconds(PIECE_SECONDS) else PIECE_SECONDS
        counts[name] = max(round(wanted * seconds[name] / available / piece), _MIN_PIECES)
    return counts


def add_self_training(
    recipe: Recipe,
    data: DataModule,
    pieces: Mapping[str, int],
    read_data: Callable[[Recipe], DataModule],
) -> tuple[Recipe, DataModule]:
    """Add a task on the untranscribed audio, unless that turns out to hold no speech."""
    builder = RecipeBuilder(recipe.dump_explicit())
    builder.add_changes(preset_path(_PRESET))
    sources, left_out = builder.document["data"], _without_transcripts(data)
    transcribed = [source for name, source in sources.items() if name not in left_out]
    untranscribed = [
        sources[name] | {"max_utterances": pieces[name], "weight": None} for name in pieces
    ]
    builder.document["data"] = _as_mix("train", transcribed) | _as_mix(_DATA_NAME, untranscribed)
    extended = Recipe.parse(builder.document).check()
    with errors_only():  # The warnings about the corpora have been given once.
        extended_data = read_data(extended)
    counts = [len(extended_data.training[key].utterances) for key in extended.self_training_sources]
    if all(counts) and (left_out or sum(counts) >= _MIN_PIECES):
        return extended, extended_data
    return recipe, data


def _without_transcripts(data: DataModule) -> list[str]:
    datasets = data.training.items()
    return [name for name, dataset in datasets if not any(map(has_transcript, dataset.utterances))]


def _as_mix(name: str, sources: list[RawConfig]) -> dict[str, RawConfig]:
    """Name the corpora NAME, NAME2 and so on, and mix the others into the first."""
    first, *others = sources
    mix = {name: first | {"mix_into": None} | ({} if others else {"weight": None})}
    return mix | {f"{name}{n}": other | {"mix_into": name} for n, other in enumerate(others, 2)}
