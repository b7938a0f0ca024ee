"""`resolve`, which plans a new run, and the defaults that follow from the kind of data.

Each `*_defaults` function proposes a part of a recipe, and `Recipe.with_defaults` takes only the
keys that are still unset. So the user's settings always win, and an earlier step wins over a later
one. The defaults that follow from the amount of data and time are in `sizing`.
docs/performance.md gives the reasons for the numbers.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from sonant.audio.io import Audio, TextInput, read_signal
from sonant.audio.sources import AudioError
from sonant.corpus.holdout import sentence_key
from sonant.corpus.splits import sample_utterances
from sonant.corpus.utterance import Utterance, estimate_hours
from sonant.model.frontends.base import Frontend
from sonant.model.heads.base import NoTargetError, TextHeadSettings, TrainingFacts
from sonant.model.model import Model
from sonant.text.characters import split_words
from sonant.text.normalizer import detect_text_case
from sonant.text.orthography import infer_policy
from sonant.training.autoconfig import sizing
from sonant.training.config.schema import Recipe
from sonant.training.data.datasets import DataModule
from sonant.training.data.splits import Dataset, evenly_spaced_sample
from sonant.training.data.task_data import max_strides
from sonant.training.distributed import DistributedContext
from sonant.training.optim.optimizers import best_gpu_precision
from sonant.training.warm_start import WarmStart
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.settings import RawConfig, SettingError, merge_configs

_LOADING_TIME_FRACTION = 0.15  # If loading would take more of a budget of minutes, it is deferred.
_MAX_CACHED_UTTERANCES, _MAX_CACHED_HOURS = 100_000, 100.0  # A larger corpus is streamed.
_STRIDES = (3, 2)  # The encoder's subsampling factors, in order of preference.
_MIN_OPEN_WORDS = 300  # A head learns the order of fewer words than this about as well as an LM.
_MAX_READINGS = 1.5  # Above this many readings of a sentence, a corpus consists of prompts.
_STRIDE_SAMPLE_SIZE = 5000  # Examples of each dataset that the stride is chosen from.

Inventories = dict[str, RawConfig]
"""What each head has learned from the data, such as its tokenizer's vocabulary, by its name."""


def resolve(
    recipe: Recipe, data: DataModule, warm_start: WarmStart, device: torch.device, started: float
) -> tuple[Recipe, Inventories]:
    """Choose every setting that a new run's recipe leaves out, and load `data` on the way.

    `started` is when the command began, on the monotonic clock.
    """
    utterances = [utt for dataset in data.training.values() for utt in dataset.utterances]
    sample = evenly_spaced_sample(utterances)

    # 1. Take what earlier models decide, and choose how to normalise the text.
    warm_start.select_parts(recipe)
    recipe = warm_start.borrow_tokenizer(recipe)
    recipe = recipe.with_defaults(warm_start.head_file_defaults(recipe))
    recipe = choose_text_policy(recipe, sample, warm_start)
    recipe = warm_start.inherit_defaults(recipe)

    # 2. Choose what loading depends on: the frontend, the threads, and which corpora to stream.
    recipe = recipe.with_defaults(corpus_defaults(recipe, sample))
    recipe = recipe.with_defaults(hardware_defaults(recipe, device))
    torch.set_num_threads(recipe.threads or 1)
    recipe = fit_model_to_input(recipe, utterances)
    recipe = recipe.with_defaults(lazy_loading_defaults(recipe, data.training))
    recipe = _broadcast(recipe, data.dist)

    # 3. Load the data, which gives the utterances' durations.
    budget = 60 * (recipe.budget.minutes or 0)
    data.load(recipe, data.dist.now() + _LOADING_TIME_FRACTION * budget if budget else None)
    sized_by = [name for name in data.training if name not in recipe.self_training_sources]
    seconds = np.concatenate([data.training[name].durations for name in sized_by])
    time_left = max(started + budget - data.dist.now(), 0) if budget else None

    # 4. Learn the tokenizers, and size the model and its training to the data and the time left.
    hardware = sizing.Hardware(device, data.dist.world_size)
    readings = _readings_per_sentence(data.transcribed_utterances)
    finetuning = sizing.finetuning_defaults(recipe, seconds, time_left, hardware, readings)
    recipe = recipe.with_defaults(finetuning)
    inventories = {name: _inventory(recipe, name, data, warm_start) for name in recipe.model.heads}
    num_tokens = sum(len(inventory.get("symbols", ())) for inventory in inventories.values())
    sizes = sizing.size_defaults(recipe, seconds, time_left, hardware, num_tokens)
    recipe = _broadcast(recipe.with_defaults(sizes), data.dist)

    # 5. Choose what depends on the tokenizers: the heads that decode together, the stride, and
    # how much is left to the LM.
    strides = _measure_strides(recipe, inventories, data.training)
    recipe = recipe.with_defaults(search_defaults(recipe, warm_start.search_heads(inventories)))
    recipe = recipe.with_defaults(stride_defaults(recipe, strides))
    recipe = recipe.with_defaults(lm_decoding_defaults(recipe, inventories, sample, device))
    return Recipe.parse(recipe.dump()), inventories  # Every key then counts as set.


def _readings_per_sentence(utterances: list[Utterance]) -> float:
    """Return how often a sentence is read on average, weighting each by its length."""
    sentences = list(map(sentence_key, evenly_spaced_sample(utterances)))
    return max(sum(map(len, sentences)), 1) / max(sum(map(len, set(sentences))), 1)


def choose_text_policy(
    recipe: Recipe, utterances: Sequence[Utterance], warm_start: WarmStart
) -> Recipe:
    """Infer the unset keys of `model.text`, the text normalisation, from the transcripts."""
    texts = transcripts_to_normalize(recipe, utterances)
    explicit = recipe.dump_explicit()["model"].get("text", {})
    policy = warm_start.inherited_text_policy(texts, explicit, utterances)
    policy = policy or infer_policy(texts, explicit, detect_text_case(texts))
    if merged := policy.merged_letters(texts):
        log.warning("Capitals lose these letters: %s. --case lower keeps them.", " ".join(merged))
    return recipe.with_changes({"model": {"text": policy.dump()}})


def transcripts_to_normalize(recipe: Recipe, utterances: Sequence[Utterance]) -> list[str]:
    """Return the transcripts that the heads learn, except those that are written in phones."""
    labels = dict.fromkeys(
        head.transcript
        for head in recipe.model.heads.values()
        if isinstance(head, TextHeadSettings) and head.units.uses_text_policy
    )
    return [text for label in labels for utt in utterances if (text := utt.transcript(label))]


def corpus_defaults(recipe: Recipe, utterances: Sequence[Utterance]) -> RawConfig:
    """Propose the frontend and the size of the validation sets, and add the heads' proposals."""
    proposal: RawConfig = {"model": {"frontend": frontend_defaults(recipe, utterances)}}
    minutes = recipe.budget.minutes
    if minutes:
        proposal["validation"] = {"max_utterances": validation_limit(recipe)}
    median_chars = float(np.median([1, *(len(utt.text) for utt in utterances if utt.text)]))
    facts = TrainingFacts(recipe.model.main_head, median_chars, minutes, recipe.group_by)
    for name, head in recipe.model.heads.items():
        proposal = merge_configs(proposal, head.propose_defaults(name, facts))
    return proposal


def validation_limit(recipe: Recipe) -> int | None:
    """Return the most utterances in a validation set, which a budget of minutes limits."""
    minutes = recipe.budget.minutes
    return recipe.validation.max_utterances or (max(200, round(50 * minutes)) if minutes else None)


def frontend_defaults(recipe: Recipe, utterances: Sequence[Utterance]) -> RawConfig:
    """Open a few inputs, to see if they are text, stored features or audio, and at what rate."""
    signals = []
    for utterance in sample_utterances(utterances, 30):
        with suppress(AudioError):  # It will be reported when the data is loaded.
            signals.append(read_signal(replace(utterance.audio, duration=0.01)))
    if any(isinstance(signal, TextInput) for signal in signals):
        return {"kind": "text"}
    rates = [signal.sample_rate for signal in signals if isinstance(signal, Audio)]
    if len(rates) < len(signals) / 2:
        features = next(signal for signal in signals if not isinstance(signal, Audio))
        return {"kind": "stored", "bins": features.samples.shape[1]}
    sample_rate = 8000 if rates and np.median(rates) <= 8000 else 16_000
    return recipe.model.frontend.audio_defaults(sample_rate, recipe.model.encoder.accepts_waveform)


def hardware_defaults(recipe: Recipe, device: torch.device) -> RawConfig:
    """Propose the number of threads and the precision, unless the encoder prefers others."""
    proposal: RawConfig = {"threads": torch.get_num_threads()}
    if device.type == "cuda":
        proposal["precision"] = best_gpu_precision()
    proposal |= recipe.model.encoder.hardware_defaults(device)
    # On a CPU, only the fused layers gain from rounding, and a frontend's own layers may suffer.
    has_layers = type(recipe.model.frontend.build()).forward is not Frontend.forward
    if device.type == "cpu" and (recipe.compile or has_layers):
        proposal.pop("precision", None)
    return proposal


def fit_model_to_input(recipe: Recipe, utterances: Sequence[Utterance]) -> Recipe:
    """Take the frontend's proposals for the model, and turn augmentation off for text input."""
    proposal = recipe.model.frontend.model_defaults(utterances, recipe.model.heads)
    recipe = recipe.with_defaults({"model": proposal})
    if recipe.model.frontend.input_type == "text":
        recipe = recipe.with_changes({"augment": None})
        if any(task.augment for task in recipe.all_tasks):
            reason = "a task augments its input, which is text. Leave that out."
            raise SettingError(("stages",), reason)
    return recipe


def lazy_loading_defaults(recipe: Recipe, datasets: Mapping[str, Dataset]) -> RawConfig:
    """Propose to stream each training corpus that is too large to cache."""
    streamed = {}
    for name, dataset in datasets.items():
        count, source = len(dataset.utterances), recipe.data[name]
        if source.max_utterances or recipe.model.frontend.input_type == "text":
            continue
        if count > _MAX_CACHED_UTTERANCES or (
            count * source.max_seconds > 3600 * _MAX_CACHED_HOURS  # This spares opening files.
            and estimate_hours(dataset.utterances) > _MAX_CACHED_HOURS
        ):
            streamed[name] = {"stream": True}
    return {"data": streamed}


def search_defaults(recipe: Recipe, pretrained_heads: Collection[str]) -> RawConfig:
    """Propose to keep a head out of joint decoding if it stops training before the encoder."""
    text_heads = recipe.model.text_heads
    partners = [name for name in recipe.up_to_date_heads(pretrained_heads) if name in text_heads]
    return {"model": {"decode": {"partners": partners}}} if partners != text_heads else {}


def lm_decoding_defaults(
    recipe: Recipe, inventories: Inventories, utterances: Sequence[Utterance], device: torch.device
) -> RawConfig:
    """Let the main head and the encoder leave the order of words to the LM, if there are many.

    That is for a model that is trained from scratch on a CPU, and decodes whole utterances.
    """
    model, name = recipe.model, recipe.model.main_head
    head = model.heads[name]
    if not (isinstance(head, TextHeadSettings) and recipe.lm.enabled and device.type == "cpu"):
        return {}
    if model.encoder.is_pretrained or not model.frontend.validate_streaming():
        return {}
    texts = (utt.transcript(head.transcript) or "" for utt in utterances)
    if len({word for text in texts for word in split_words(text.lower())}) < _MIN_OPEN_WORDS:
        return {}
    if not (proposal := head.lm_decoding_defaults(len(inventories[name].get("symbols", ())))):
        return {}
    if _readings_per_sentence(list(utterances)) > _MAX_READINGS:
        proposal = {}  # The trigram of CTC-CRF would overfit the few different sentences.
    return {"model": {"heads": {name: proposal}, "encoder": model.encoder.lm_decoding_defaults()}}


def stride_defaults(recipe: Recipe, largest_strides: Sequence[float]) -> RawConfig:
    """Propose the largest encoder stride that leaves enough frames for 99.5% of the transcripts.

    `largest_strides` has, for each transcript, the largest stride at which it fits.
    """
    if recipe.model.encoder.is_pretrained:
        return {}
    strides = np.array(largest_strides)
    if np.median([0, *strides]) >= 3:
        # Most fit with ease, so a transcript that needs a stride of 1 is probably mislabelled.
        strides = strides[strides >= _STRIDES[-1]]
    stride = _STRIDES[-1]
    if len(strides):
        limit = np.percentile(strides, 0.5)
        stride = next((candidate for candidate in _STRIDES if candidate <= limit), 1)
    return {"model": {"encoder": {"stride": stride * recipe.model.shifts}}}


def _measure_strides(
    recipe: Recipe, inventories: Inventories, datasets: Mapping[str, Dataset]
) -> list[float]:
    """Return the largest stride at which each of a sample of the training targets fits."""
    model = Model(recipe.model.model_copy(update={"shifts": 1}), inventories)
    strides = []
    for name, dataset in datasets.items():
        examples = dataset.examples[:: 1 + len(dataset.examples) // _STRIDE_SAMPLE_SIZE]
        strides += max_strides(model, examples, recipe.trained_heads(name))
    return strides


def _inventory(recipe: Recipe, head: str, data: DataModule, warm_start: WarmStart) -> RawConfig:
    """Inherit a head's tokenizer or classes, or else learn them from the data that it trains on."""
    names = [name for name in data.training if head in recipe.trained_heads(name)]
    names = names or list(data.training)
    utterances = [utt for name in names for utt in data.training[name].representative]
    try:
        inherited = warm_start.inherited_inventory(head, recipe.model, utterances)
        return inherited or recipe.model.heads[head].learn(utterances, recipe.model.text)
    except NoTargetError as error:
        paths = ", ".join(recipe.data[name].path for name in names)
        raise SonantError(f"{paths}: the head '{head}' cannot learn: {error}") from None


def _broadcast(recipe: Recipe, dist: DistributedContext) -> Recipe:
    """Give every worker rank 0's recipe, since a plan depends on the machine that made it."""
    if dist.world_size == 1:
        return recipe
    return Recipe.parse(dist.broadcast_object(recipe.dump_explicit(), "the plan"))
