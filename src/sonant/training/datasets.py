"""A run's data, decoded and held to its limits."""

import hashlib
import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial

from sonant.audio.reading import Audio, Sentence, Signal, is_silent
from sonant.console import Progress
from sonant.corpus.cache import Example, FeatureCache, load_examples
from sonant.corpus.splits import sample
from sonant.corpus.utterance import Problem, Utterance, list_problems
from sonant.errors import SonantError
from sonant.model.frontends.base import AudioFrontend, Frontend
from sonant.settings import SettingError
from sonant.training.heartbeat import Heartbeat
from sonant.training.listing import Dataset, Listing
from sonant.training.recipe import Recipe
from sonant.training.sections import Source

_FEWEST_READ = 100


class Datasets(Listing):
    """A listing that can decode its audio."""

    def __init__(
        self, recipe: Recipe, cache: FeatureCache, heartbeat: Heartbeat, allow_commands: bool
    ) -> None:
        super().__init__(recipe, allow_commands)
        self.cache, self._heartbeat = cache, heartbeat

    def load(self, recipe: Recipe, deadline: float | None) -> dict[str, int]:
        """Decode everything. Returns how much was read of each set that `deadline` cut short."""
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
            now = time.monotonic()  # The sets still to come share the time that is left.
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
                    if name and _is_late(len(changed), deadline):
                        cut_short[name] = len(changed)
                        break
                    changed[utterance.id] = change(left[utterance.id])
                    self._heartbeat.report("running the frozen layers")
                    progress.show((done := done + 1) / total)
                dataset.examples = [changed[key] for key in left if key in changed]
        return cut_short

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
                if _is_late(len(dataset.examples), stop_at):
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


def _is_late(count: int, deadline: float | None) -> bool:
    return bool(deadline and count >= _FEWEST_READ and time.monotonic() > deadline)


def objection(limits: Source, utterance: Utterance, signal: Signal) -> str | None:
    if is_silent(signal):
        return f"{utterance.audio} is silent or empty here. Check it, its times and the channel."
    measures = [("seconds", signal.seconds, limits.min_seconds, limits.max_seconds)]
    if utterance.text is not None:
        count = len(utterance.text)
        measures.append(
            ("characters", count, limits.min_characters, limits.max_characters or count)
        )
    for unit, amount, least, most in measures:
        if not least <= amount <= most:
            key, limit = (f"min_{unit}", least) if amount < least else (f"max_{unit}", most)
            if isinstance(signal, Sentence) and unit == "seconds":
                unit = f"seconds, as its {len(signal.text):,} characters count"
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
