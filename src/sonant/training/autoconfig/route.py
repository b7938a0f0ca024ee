"""The plan's first choice: to train from scratch, or over a frozen pretrained encoder, and which.

It is made only for a recipe with `choose_encoder`, which `sonant train` sets unless its options
describe a model. docs/pretrained.md gives the reasons for the limits and the encoders.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from sonant.corpus.holdout import is_command_corpus, sentence_key
from sonant.corpus.splits import sample_utterances
from sonant.corpus.untranscribed import has_transcript
from sonant.corpus.utterance import Utterance, read_durations
from sonant.model import hf_hub
from sonant.model.encoders.base import EncoderSettings
from sonant.text.characters import split_words
from sonant.training.autoconfig.resolve import frontend_defaults, validation_limit
from sonant.training.autoconfig.self_training import count_pieces, total_seconds
from sonant.training.autoconfig.sizing import timing_threads
from sonant.training.config.loader import RecipeBuilder, preset_path
from sonant.training.config.schema import Recipe
from sonant.training.data.datasets import DataModule
from sonant.training.data.output_store import is_stored
from sonant.training.data.splits import evenly_spaced_sample
from sonant.training.warm_start import WarmStart
from sonant.utils.console import format_duration, log
from sonant.utils.settings import RawConfig, merge_configs

PRETRAINED_PRESET = "low-resource"
MAX_PRETRAINED_HOURS = 20.0
_MIN_PRETRAINED_SECONDS = 60.0
_MAX_CLOSED_VOCABULARY = 300
_MAX_SINGLETON_SHARE = 0.02  # Words that occur once estimate the share of unseen ones (Good, 1953).
_MAX_WORDS_PER_SECOND = 5.0  # Faster "words" are phones, with spaces between them.
_UNTIMED_UNTRANSCRIBED_SECONDS = 7200.0  # For self-training, with no budget of minutes.
_ENCODING_TIME_FRACTION = 0.65  # Of the time that is left, for running the frozen layers.
_SAMPLE_SIZE = 300  # Utterances of each dataset that are looked up in the disk cache.
_FIXED_SECONDS = 25.0  # For loading, quantising and saving a large encoder, and tuning its search.


@dataclass(frozen=True)
class PretrainedModel:
    """A public model, and what the plan must know of it before it is downloaded."""

    name: str
    source: str
    gigabytes: float
    licence: str
    architecture: RawConfig
    """Enough of its encoder's settings to build a layer of the same cost."""

    @property
    def size_and_licence(self) -> str:
        """What a user should know before it is downloaded."""
        return f"{self.gigabytes:g} GB, under the {self.licence} licence"


W2V_BERT = PretrainedModel(
    "w2v-BERT 2.0",
    "hf:facebook/w2v-bert-2.0@da985ba0987f70aaeb84a80f2851cfac8c697a7b",
    2.3,
    "MIT",
    {"kind": "w2v-bert", "width": 1024, "heads": 16, "inner_width": 4096},
)
WHISPER_SMALL = PretrainedModel(
    "Whisper-small's encoder",
    "hf:openai/whisper-small@973afd24965f72e36ca33b3055d56a652f456b4d",
    1.0,
    "Apache 2.0",
    {"kind": "whisper", "width": 768, "heads": 12, "inner_width": 3072},
)


@dataclass(frozen=True)
class Candidate:
    """A pretrained model, and the layers of it whose outputs are averaged."""

    model: PretrainedModel
    average: tuple[int, ...]

    @property
    def layers(self) -> int:
        """The number of its layers that are run."""
        return self.average[-1]

    @property
    def encoder(self) -> EncoderSettings:
        """The settings of an encoder that costs as much to run."""
        return EncoderSettings.parse(
            self.model.architecture | {"layers": self.layers, "int8": True}
        )

    def __str__(self) -> str:
        return f"the first {self.layers} layers of {self.model.name}"


CANDIDATES = (
    Candidate(W2V_BERT, (12, 13, 14, 15, 16)),
    Candidate(W2V_BERT, (8, 9, 10)),
    Candidate(WHISPER_SMALL, (6, 7, 8)),
)
"""From the most accurate to the quickest. The first is that of `PRETRAINED_PRESET`."""


@dataclass(frozen=True)
class Route:
    """How a run starts, with the reason in words for its user."""

    reason: str
    candidate: Candidate | None = None
    """The pretrained encoder, or `None` to train from scratch."""
    advice: str = ""
    """What would let a better encoder be used, if anything would."""
    untranscribed: dict[str, int] = field(default_factory=dict)
    """For self-training, the number of untranscribed pieces to take from each corpus."""

    def __str__(self) -> str:
        if not self.candidate:
            return f"From scratch, because {self.reason}."
        facts = f"a download of {self.candidate.model.size_and_licence}"
        return f"Over {self.candidate}, which is pretrained ({facts}), because {self.reason}."


def choose_route(
    recipe: Recipe, data: DataModule, device: torch.device, started: float
) -> tuple[Route, float]:
    """Choose the route and download its encoder. Also return the seconds that downloading took."""
    dist, minutes = data.dist, recipe.budget.minutes
    seconds_left = started + 60 * minutes - dist.now() if minutes else None
    route = _best_route(recipe, data, device, seconds_left) if dist.is_main else None
    route = dist.broadcast_object(route, "the plan")
    assert route
    if not route.candidate:
        return route, 0.0
    began = dist.now()
    failures = dist.all_gather_object(_download(route), "the download")
    if failure := next(filter(None, failures), None):
        route = _offline_route(route.candidate, failure)
        log.warning("%s It will make more errors. %s", route, route.advice)
    return route, dist.now() - began


def follow_route(route: Route, recipe: Recipe) -> tuple[Recipe, WarmStart]:
    """Return the recipe with the route's model in it, and what that model starts from."""
    recipe = recipe.with_changes({"choose_encoder": False})
    if not route.candidate:
        return recipe, WarmStart(None)
    builder, candidate = RecipeBuilder(recipe.dump_explicit()), route.candidate
    builder.add_changes(preset_path(PRETRAINED_PRESET))
    encoder = {"layers": candidate.layers, "average": list(candidate.average)}
    changes = {"init": {"model": candidate.model.source}, "model": {"encoder": encoder}}
    document = merge_configs(builder.document, changes)
    warm_start = WarmStart(candidate.model.source, candidate.layers)
    warm_start.inherit_architecture(document, True, recipe.threads)
    return Recipe.parse(document).check(), warm_start


def _best_route(
    recipe: Recipe, data: DataModule, device: torch.device, seconds_left: float | None
) -> Route:
    utterances = [utt for dataset in data.training.values() for utt in dataset.utterances]
    utterances = list(filter(has_transcript, utterances))
    if not utterances:
        return Route("there are no transcripts")
    if "sample_rate" not in frontend_defaults(recipe, utterances):
        return Route("the input is not audio")
    if any(source.stream for source in recipe.data.values()):
        return Route("the data is streamed, and so would be encoded again in every epoch")
    seconds = total_seconds(utterances)
    amount = f"about {format_duration(seconds)} of speech"
    if seconds > 3600 * MAX_PRETRAINED_HOURS:
        return Route(f"{amount} is enough to train an encoder that is far quicker")
    if size := closed_vocabulary_size(evenly_spaced_sample(utterances), seconds / len(utterances)):
        return Route(f"the transcripts keep to {size:,} words, which a small model learns well")
    if seconds < _MIN_PRETRAINED_SECONDS:
        return Route(f"{amount} is too little to be worth a large download")
    reason = f"{amount} is too little to learn an open vocabulary from scratch"
    if seconds_left is None:
        untranscribed = count_pieces(recipe, data, seconds, _UNTIMED_UNTRANSCRIBED_SECONDS)
        return Route(reason, CANDIDATES[0], "", untranscribed)

    allowed = _ENCODING_TIME_FRACTION * (seconds_left - _FIXED_SECONDS)
    advice = ""
    for candidate in CANDIDATES:
        encoder = candidate.encoder
        with timing_threads(device) as speed_up:
            real_time_factor = encoder.measure_frozen_seconds(device) / speed_up
        needed = real_time_factor * _uncached_seconds(encoder, recipe, data)
        if needed <= allowed:
            if advice:
                reason += ", and a larger encoder would take too much of the budget"
            untranscribed = count_pieces(
                recipe, data, seconds, (allowed - needed) / real_time_factor
            )
            return Route(reason, candidate, advice, untranscribed)
        if not advice:
            spare = (needed - allowed) / _ENCODING_TIME_FRACTION
            minutes = math.ceil(1.2 * ((recipe.budget.minutes or 0) + spare / 60))
            advice = (
                f"For {candidate}, start a new run with --minutes {minutes}, or with no budget."
            )
    return Route("a pretrained encoder would take too much of the budget", None, advice)


def _uncached_seconds(encoder: EncoderSettings, recipe: Recipe, data: DataModule) -> float:
    """Estimate the seconds of transcribed audio whose frozen outputs the disk cache lacks."""
    name, total = (encoder.kind, encoder.layers), 0.0
    for key, dataset in data.datasets.items():
        cap = dataset.source.max_utterances
        cap = cap or (validation_limit(recipe) if key.startswith("validation.") else None)
        utterances = list(filter(has_transcript, dataset.utterances))
        utterances = sample_utterances(utterances, cap) if cap else utterances
        if not (sample := evenly_spaced_sample(utterances, _SAMPLE_SIZE)):
            continue
        seconds = read_durations(sample)
        if recipe.disk_cache_megabytes:
            seconds = seconds * ~is_stored(name, data.hasher, sample)
        total += float(seconds.mean()) * len(utterances)
    return total


def closed_vocabulary_size(utterances: Sequence[Utterance], mean_seconds: float) -> int:
    """Return the number of distinct words if new speech would have hardly any others, or else 0."""
    texts = {sentence_key(utt): utt.text or "" for utt in utterances}
    words = Counter(word for text in texts.values() for word in split_words(text.casefold()))
    if words.total() > _MAX_WORDS_PER_SECOND * mean_seconds * len(texts):
        return 0
    singletons = sum(count == 1 for count in words.values())
    is_small = len(words) <= _MAX_CLOSED_VOCABULARY
    is_closed = is_small and singletons <= _MAX_SINGLETON_SHARE * words.total()
    return len(words) if is_closed or is_command_corpus(utterances) else 0


def _download(route: Route) -> str | None:
    """Download the route's encoder unless it is here already. Return why that failed, if it did."""
    assert route.candidate
    source = route.candidate.model.source
    try:
        if not hf_hub.is_downloaded(source):
            log.info("%s To train from scratch instead, pass --preset ctc.", route)
            hf_hub.download_model(source)
    except hf_hub.DownloadError as error:
        return error.reason or str(error)
    return None


def _offline_route(candidate: Candidate, failure: str) -> Route:
    model = candidate.model
    wanted = f"{model.name}, which it would have used ({model.size_and_licence})"
    reason = f"{wanted}, cannot be downloaded: {failure}"
    return Route(reason, None, f"For {model.name}, train again when it can be downloaded.")
