"""A run's data, decoded and held to its limits."""

import hashlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from sonant import caching
from sonant.audio.reading import Audio, Sentence, Signal, is_silent
from sonant.console import Progress
from sonant.corpus.cache import Example, FeatureCache, load_examples
from sonant.corpus.durations import Durations, digest_of, estimate_hours, measure_each
from sonant.corpus.splits import sample
from sonant.corpus.utterance import Problem, Utterance, list_problems
from sonant.errors import SonantError
from sonant.model.frontends.base import AudioFrontend, Frontend
from sonant.settings import SettingError
from sonant.training.heartbeat import Heartbeat
from sonant.training.listing import Dataset, Listing, thinned
from sonant.training.recipe import Recipe
from sonant.training.sections import DataSource
from sonant.training.team import Team

_FEWEST_READ, _BETWEEN_MEETINGS = 100, 25
_PLANNED_FROM, _MEASURED_AT_ONCE = 300, 5000


class Datasets(Listing):
    """A listing that can decode its audio."""

    def __init__(
        self,
        recipe: Recipe,
        cache: FeatureCache,
        heartbeat: Heartbeat,
        allow_commands: bool,
        team: Team,
    ) -> None:
        super().__init__(recipe, allow_commands)
        self.cache, self._heartbeat, self.team = cache, heartbeat, team
        self.measured: dict[str, Durations] = {}
        """Of all that a streamed set lists. A run keeps them, so that no batch ever changes."""
        self.digests: dict[str, str] = {}

    def load(self, recipe: Recipe, deadline: float | None) -> dict[str, int]:
        """Decode all but what is streamed. Returns how much was read of each set cut short."""
        frontend, keep = recipe.model.frontend.build(), None
        if recipe.effects:
            if not isinstance(frontend, AudioFrontend):
                raise SettingError(("augment",), "sound effects need audio, not stored features.")
            keep = frontend.heard
        for effect in recipe.effects:
            effect.check()
        load = partial(self._load, frontend)
        for dataset in self.validation.values():
            load(dataset, dataset.limits.max_utterances or recipe.validation.max_utterances)
        cut_short = {}
        for index, (name, dataset) in enumerate(self.training.items()):
            if recipe.data[name].stream:
                self._shelve(name, dataset, frontend)
                continue
            now = self.team.now()  # The sets still to come share the time that is left.
            stop_at = deadline and now + (deadline - now) / (len(self.training) - index)
            if not load(dataset, dataset.limits.max_utterances, stop_at, keep):
                cut_short[name] = len(dataset.examples)
        return cut_short

    def convert(
        self, change: Callable[[Example], Example], deadline: float | None
    ) -> dict[str, int]:
        """Replace every example, in the order of reading. Returns the same as `load`."""
        sets = [*(("", one) for one in self.validation.values()), *self.training.items()]
        total, done, cut_short = sum(len(one.examples) for _, one in sets), 0, {}
        with Progress("Running the frozen layers") as progress:
            for name, dataset in sets:
                left, changed = (
                    {one.utterance.id: one for one in dataset.examples},
                    dict[str, Example](),
                )
                for utterance in sample([one.utterance for one in dataset.examples], None):
                    if self._is_late(len(changed), deadline if name else None):
                        cut_short[name] = len(changed)
                        break
                    changed[utterance.id] = change(left[utterance.id])
                    self._heartbeat.report("running the frozen layers")
                    progress.show((done := done + 1) / total)
                dataset.examples = [changed[key] for key in left if key in changed]
        return cut_short

    def _shelve(self, name: str, dataset: Dataset, frontend: Frontend) -> None:
        limits, utterances = dataset.limits, dataset.utterances
        if limits.max_utterances:
            utterances = sample(utterances, limits.max_utterances)
        self.digests[name] = digest = digest_of(utterances)
        if len(self.measured.get(name, ())) != len(utterances):
            self.measured[name] = self._measure(
                f"lengths {limits.path} {digest} {estimate_hours(utterances)}", utterances, limits
            )
        seconds = self.measured[name]
        is_kept = _is_within(seconds, limits)
        for at in np.flatnonzero(~is_kept).tolist():
            reason = f"{utterances[at].audio} is missing, empty or not audio. Check it."
            own = _past_limits(limits, utterances[at], seconds[at]) if seconds[at] > 0 else reason
            self.problems.append(utterances[at].problem(own))
        dataset.utterances = list(itertools.compress(utterances, is_kept.tolist()))
        few = replace(
            dataset, utterances=thinned(dataset.utterances, _PLANNED_FROM) or utterances[:9]
        )
        self._load(frontend, few, None)
        dataset.examples, dataset.stated = few.examples, seconds[is_kept]

    def _measure(self, key: str, utterances: list[Utterance], limits: DataSource) -> Durations:
        """Each worker takes a share. What was out of bounds the last time may have been mended."""
        known = self.team.agree(self.team.leads and dict(caching.recall(key)), "the lengths") or {}
        seconds = np.array(known.get("seconds", np.zeros(len(utterances))))
        wanted = np.flatnonzero(~_is_within(seconds, limits))
        with Progress("Measuring audio") as progress:
            for start in range(0, len(wanted), _MEASURED_AT_ONCE):
                own = wanted[start : start + _MEASURED_AT_ONCE][self.team.share]
                found = measure_each([utterances[at] for at in own])
                for places, values in self.team.gather((own, found), "the lengths"):
                    seconds[places] = values
                self._heartbeat.report("measuring audio")
                progress.show(min((start + _MEASURED_AT_ONCE) / len(wanted), 1))
        if self.team.leads and len(wanted):
            caching.keep(key, {"seconds": seconds})
        return seconds

    def _is_late(self, count: int, deadline: float | None) -> bool:
        if self.team.size > 1:  # Meeting now and then also keeps one from waiting long at the end.
            if count % _BETWEEN_MEETINGS:
                return False
            self.team.gather(None, "the reading of the data")
        return bool(deadline and count >= _FEWEST_READ and self.team.now() > deadline)

    def _load(
        self,
        frontend: Frontend,
        dataset: Dataset,
        cap: int | None,
        stop_at: float | None = None,
        keep: Callable[[Signal], Audio] | None = None,
    ) -> bool:
        """Reads in a fixed random order, so stopping early gives a fair, repeatable sample."""
        utterances, in_time = dataset.utterances, True
        wanted = min(cap or len(utterances), len(utterances))
        check = partial(objection, dataset.limits)
        results = load_examples(sample(utterances, None), frontend.extract, self.cache, check, keep)
        problems = []
        with Progress("Reading audio") as progress, closing(results):
            for seen, result in enumerate(results, start=1):
                if isinstance(result, Problem):
                    problems.append(result)
                else:
                    dataset.examples.append(result)
                self._heartbeat.report("reading audio")
                progress.show(max(len(dataset.examples) / wanted, seen / len(utterances)))
                if len(dataset.examples) == wanted or seen == len(utterances):
                    break
                if self._is_late(seen, stop_at):
                    in_time = False
                    break
        order = {utterance.id: index for index, utterance in enumerate(utterances)}
        dataset.examples.sort(key=lambda example: order[example.utterance.id])
        self.problems += sorted(problems, key=lambda problem: order[problem.id])
        if not dataset.examples:
            raise SonantError(
                f"No utterance of {dataset.limits.path} ({dataset.origin}) can be used:"
                + list_problems(problems)
            )
        return in_time


def _is_within(seconds: Durations, limits: DataSource) -> NDArray[np.bool_]:
    return (seconds > 0) & (seconds >= limits.min_seconds) & (seconds <= limits.max_seconds)


def objection(limits: DataSource, utterance: Utterance, signal: Signal) -> str | None:
    if is_silent(signal):
        return f"{utterance.audio} is silent or empty here. Check it, its times and the channel."
    characters = len(signal.text) if isinstance(signal, Sentence) else 0
    return _past_limits(limits, utterance, signal.seconds, characters)


def _past_limits(
    limits: DataSource, utterance: Utterance, seconds: float, characters: int = 0
) -> str | None:
    """`characters` are those of an input that is text."""
    measures = [("seconds", seconds, limits.min_seconds, limits.max_seconds)]
    if utterance.text is not None:
        count = len(utterance.text)
        measures.append(
            ("characters", count, limits.min_characters, limits.max_characters or count)
        )
    for unit, amount, least, most in measures:
        if not least <= amount <= most:
            key, limit = (f"min_{unit}", least) if amount < least else (f"max_{unit}", most)
            if characters and unit == "seconds":
                unit = f"seconds, as its {characters:,} characters count"
            return f"it has {amount:g} {unit}, and the data's {key} is {limit:g}."
    return None


def fingerprint(sets: Mapping[str, Sequence[Example]]) -> dict[str, str]:
    """A digest of each set's ids, transcripts, labels and audio, but not its paths."""
    digests = {}
    for name, examples in sets.items():
        digest = hashlib.sha256()
        for example in examples:
            one = example.utterance
            fields = [one.id, one.text, sorted(one.labels.items()), example.checksum]
            digest.update(json.dumps(fields).encode())
        digests[name] = digest.hexdigest()[:16]
    return digests
