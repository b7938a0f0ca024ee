"""Defaults that follow from the kind of data and the hardware. `sizing` has those for the budget.

Each function proposes settings, and `fill` takes only those that the recipe left out.
docs/performance.md gives the reasons for the numbers.

Choosing a new run's text policy from its training transcripts.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sonant.audio.io import Audio, TextInput, read_signal
from sonant.audio.sources import AudioError, TextSource
from sonant.corpus.splits import sample_utterances
from sonant.corpus.utterance import Utterance, estimate_hours
from sonant.model.encoders.conformer import BlockEncoderSettings
from sonant.model.encoders.pretrained import PretrainedSettings
from sonant.model.encoders.rnn import RnnSettings
from sonant.model.frontends.non_audio import TextFrontendSettings
from sonant.model.frontends.spectral import LogMelSettings
from sonant.model.heads.attention import AttentionHeadSettings
from sonant.model.heads.base import TextHeadSettings
from sonant.model.model import Model
from sonant.search.scorers import MAX_TOKENS_PER_SECOND
from sonant.text.normalizer import TextPolicy, detect_text_case
from sonant.text.orthography import USER_POLICY_KEYS, infer_policy
from sonant.text.phones import PhoneSettings
from sonant.text.tokenizer import CharacterSettings
from sonant.training.config.schema import Recipe
from sonant.training.optim.optimizers import best_gpu_precision
from sonant.utils.console import log
from sonant.utils.settings import RawConfig, SettingError, Settings, merge_configs

_LENGTH_RATIO_MARGIN = 2  # Times the most text for its source that training has, but for outliers.
_LONG_TEXT_CHARS = (
    60  # Characters. Past this, an LSTM decoder's steps take most of the training time.
)
_VALID_CHARS_PER_MINUTE = 500  # Characters of validation data, for each minute of the budget.
_STRIDES = (3, 2)
_MAX_THREADS = 8  # More would get too few of a batch's frames to pay for summing their gradients.
_MAX_CACHED_UTTERANCES, _MAX_CACHED_HOURS = 100_000, 100.0


def fill_defaults(recipe: Recipe, proposal: RawConfig) -> Recipe:
    return recipe.with_changes(_unset_only(recipe, proposal))


def _unset_only(section: Settings | Mapping[str, Any], proposal: RawConfig) -> RawConfig:
    """The part of `proposal` that names settings which exist and were not given."""
    accepted: RawConfig = {}
    for key, value in proposal.items():
        if isinstance(section, Settings) and key in type(section).model_fields:
            child, is_given = getattr(section, key), key in section.model_fields_set
        elif isinstance(section, Mapping) and key in section:
            child, is_given = section[key], True
        else:
            continue
        if isinstance(value, dict) and value.get("kind", None) not in (
            None,
            getattr(child, "kind", None),
        ):
            accepted |= {} if is_given else {key: value}
        elif isinstance(value, dict):
            if changes := _unset_only(child, value):
                accepted[key] = changes | ({"kind": child.kind} if hasattr(child, "kind") else {})
        elif not is_given:
            accepted[key] = value
    return accepted


def corpus_defaults(recipe: Recipe, utterances: Sequence[Utterance]) -> RawConfig:
    """What has to be settled before any features are made."""
    signals = []
    for utterance in sample_utterances(utterances, 30):
        with suppress(AudioError):  # It will be reported when the data is loaded.
            signals.append(read_signal(replace(utterance.audio, duration=0.01)))
    rates = [signal.sample_rate for signal in signals if isinstance(signal, Audio)]
    frontend: RawConfig = {"sample_rate": 8000 if rates and np.median(rates) <= 8000 else 16_000}
    frontend["filters"] = 0 if recipe.model.encoder.accepts_waveform else 40
    if isinstance(recipe.model.frontend, LogMelSettings):
        frontend["normalise"] = "speech"
    if any(isinstance(signal, TextInput) for signal in signals):
        frontend = {"kind": "text"}
    elif len(rates) < len(signals) / 2:
        bins = next(one.samples.shape[1] for one in signals if not isinstance(one, Audio))
        frontend = {"kind": "stored", "bins": bins}
    texts = [utterance.text for utterance in utterances if utterance.text]
    proposal: RawConfig = {"model": {"frontend": frontend}}
    if recipe.group_by:
        heads = recipe.model.heads.items()
        proposal["model"]["heads"] = {
            name: {"label": recipe.group_by} for name, one in heads if one.is_group_classifier
        }
    if minutes := recipe.budget.minutes:
        proposal["validation"] = {"max_utterances": max(200, round(50 * minutes))}
    return merge_configs(
        proposal, _attention_defaults(recipe, float(np.median([1, *map(len, texts)])))
    )


def hardware_defaults(recipe: Recipe, device: torch.device) -> RawConfig:
    """cuDNN's recurrent layers may take float16 whatever is asked, and so need its loss scale."""
    is_recurrent = isinstance(recipe.model.encoder, RnnSettings)
    own: RawConfig = {"threads": torch.get_num_threads()}
    if device.type == "cpu" and isinstance(recipe.model.encoder, BlockEncoderSettings):
        own["threads"] = min(own["threads"], _MAX_THREADS)
    if device.type == "cuda":
        own["precision"] = "float16" if is_recurrent else best_gpu_precision()
    return own


def lazy_loading_defaults(recipe: Recipe, listed: Mapping[str, Sequence[Utterance]]) -> RawConfig:
    """Which data is too much to decode beforehand."""
    large = [
        name
        for name, own in listed.items()
        if len(own) > _MAX_CACHED_UTTERANCES
        or (
            len(own) * recipe.data[name].max_seconds > 3600 * _MAX_CACHED_HOURS
            and estimate_hours(own) > _MAX_CACHED_HOURS
        )
    ]
    is_text = isinstance(recipe.model.frontend, TextFrontendSettings)
    unbounded = [name for name in large if not (is_text or recipe.data[name].max_utterances)]
    return {"data": {name: {"stream": True} for name in unbounded}}


def _attention_defaults(recipe: Recipe, characters: float) -> RawConfig:
    """For attention, whose cost grows with the product of a typical utterance's text and audio."""
    heads = recipe.model.heads
    if not (own := [name for name in heads if isinstance(heads[name], AttentionHeadSettings)]):
        return {}
    validation: RawConfig = {"metric": "accuracy"} if recipe.model.main_head in own else {}
    if minutes := recipe.budget.minutes:
        count = int(
            np.clip(_VALID_CHARS_PER_MINUTE * minutes / characters, 20, max(200, 50 * minutes))
        )
        validation |= {"max_utterances": count, "train_sample": min(count // 2, 50)}
    parallel = [
        name
        for name in own
        if characters > _LONG_TEXT_CHARS and not heads[name].conversation_label()
    ]
    decoders = {name: {"decoder": {"kind": "transformer"}} for name in parallel}
    return {"validation": validation, "model": {"heads": decoders}}


def search_defaults(recipe: Recipe, trained_before: Collection[str]) -> RawConfig:
    """A head that the encoder has moved on from stays out of the search."""
    heads = recipe.model.text_heads
    fresh = [name for name in recipe.up_to_date_heads(trained_before) if name in heads]
    return {"model": {"decode": {"partners": fresh}}} if fresh != heads else {}


def configure_text_input(recipe: Recipe, utterances: Sequence[Utterance]) -> Recipe:
    """If the input is text: its symbols, a frame for each, room to answer, and no augmentation."""
    if not isinstance(frontend := recipe.model.frontend, TextFrontendSettings):
        return recipe
    pairs = [
        (one.audio.source.content, one.text or "")
        for one in utterances
        if isinstance(one.audio.source, TextSource)
    ]
    rates = [len(text) / max(len(frontend.split(source)), 1) for source, text in pairs]
    rate = _LENGTH_RATIO_MARGIN * np.percentile([1, *rates], 99) / frontend.symbol_seconds
    model = {
        "frontend": {"symbols": frontend.build_vocabulary(source for source, _ in pairs)},
        "encoder": {"stride": 1, "front": "linear"},
        "heads": {
            name: {"max_rate": min(math.ceil(rate), MAX_TOKENS_PER_SECOND)}
            for name in recipe.model.heads
        },
    }
    recipe = fill_defaults(recipe, {"model": model}).with_changes({"augment": None})
    if any(task.augment for tasks in recipe.tasks for task in tasks.values()):
        raise SettingError(("stages",), "a task augments its input, which is text. Leave that out.")
    return recipe


def stride_defaults(recipe: Recipe, widest_strides: Sequence[float]) -> RawConfig:
    """The cheapest stride in which nearly all the transcripts fit."""
    if isinstance(recipe.model.encoder, PretrainedSettings):
        return {}
    strides, shifts = np.array(widest_strides), recipe.model.shifts
    # What does not fit even the narrowest is a wrong transcript, and should not decide.
    strides = strides[strides >= _STRIDES[-1]] if np.median([0, *strides]) >= 3 else strides
    limit = np.percentile(strides, 0.5) if len(strides) else 0
    stride = next((stride for stride in _STRIDES if stride <= limit), 1 if len(strides) else 2)
    return {"model": {"encoder": {"stride": stride * shifts}}}


def resolve_text_policy(
    recipe: Recipe, utterances: Sequence[Utterance], donor: Model | None
) -> Recipe:
    """Fill in the keys that the recipe leaves open. `donor` is the model that it starts from."""
    texts, given = (
        transcripts_to_normalize(recipe, utterances),
        recipe.dump_explicit()["model"].get("text", {}),
    )
    if donor is None or not donor.has_vocabulary:
        policy = infer_policy(texts, given, detect_text_case(texts))
    else:
        earlier = donor.settings.text
        chosen = {key: earlier.dump()[key] for key in USER_POLICY_KEYS}
        policy = infer_policy(texts, chosen | given, earlier.case, earlier)
        unchanged = TextPolicy.parse(earlier.dump() | given)
        if not _can_keep_tokenizer(donor, utterances, policy) and _can_keep_tokenizer(
            donor, utterances, unchanged
        ):
            log.info(
                "The text policy is that of the earlier model, whose units cannot be added to."
            )
            policy = unchanged
    if merged := policy.merged_letters(texts):
        log.warning("Capitals lose these letters: %s. --case lower keeps them.", " ".join(merged))
    return recipe.with_changes({"model": {"text": policy.dump()}})


def transcripts_to_normalize(recipe: Recipe, utterances: Sequence[Utterance]) -> list[str]:
    """Those that the policy will normalise. Transcripts in phones are taken as they are written."""
    names = dict.fromkeys(
        head.transcript
        for head in recipe.model.heads.values()
        if isinstance(head, TextHeadSettings)
        and not (isinstance(head.units, PhoneSettings) and not head.units.lexicon)
    )
    return [text for name in names for item in utterances if (text := item.transcript(name))]


def _can_keep_tokenizer(donor: Model, utterances: Sequence[Utterance], policy: TextPolicy) -> bool:
    """Whether its main head could keep its units. Letters can be added to, and subwords cannot."""
    name = donor.settings.main_head
    head = donor.settings.heads[name]
    if not isinstance(head, TextHeadSettings) or isinstance(
        head.units, CharacterSettings | PhoneSettings
    ):
        return True
    return head.reuse_inventory(donor.inventories[name], utterances, policy) is not None
