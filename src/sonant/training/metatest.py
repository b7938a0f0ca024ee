"""Validation that first adapts to each group, as a user of a meta-learned model would."""

from collections.abc import Callable, Sequence
from statistics import fmean

import torch

from sonant.corpus.batching import Batch, pad
from sonant.corpus.cache import Example
from sonant.corpus.groups import groups_in
from sonant.errors import SonantError
from sonant.schedules import AT_THE_END
from sonant.seeds import derive_rng
from sonant.training.meta import Meta
from sonant.training.outcome import Outcome
from sonant.training.sections import MetaTestSettings
from sonant.training.task import Task
from sonant.training.validation import Result

Draw = tuple[list[Example], list[Example]]
"""Support and query."""


def draw_episodes(
    examples: Sequence[Example], label: str, heads: Sequence[str], settings: MetaTestSettings
) -> list[Draw]:
    """The groups take turns. No seed takes part, so every validation has the same episodes."""
    usable = [one for one in examples if one.targets.keys() >= {*heads}]
    groups = groups_in((one.utterance for one in usable), label).values()
    if not (large := [own for own in groups if len(own) > settings.support]):
        raise SonantError(
            f"No {label} of the validation data has more than {settings.support} utterances. "
            "Lower validation.meta_test.support."
        )
    episodes = []
    for number in range(settings.episodes):
        own = [
            usable[at]
            for at in derive_rng("episode", number).permutation(large[number % len(large)])
        ]
        episodes.append((own[: settings.support], own[settings.support :][: settings.query]))
    return episodes


def meta_test(
    tag: str,
    episodes: Sequence[Draw],
    task: Task,
    rule: Meta,
    validate: Callable[[Sequence[Example]], Result],
) -> Result:
    """The means over the episodes of what `validate` gives for each query, as the set `tag`."""
    task.take_over()
    task.model.eval()
    results = []
    for support, query in episodes:
        batch = Batch(support, *pad([one.features() for one in support]), AT_THE_END)
        with torch.random.fork_rng(devices=[]), rule.adapted(task, batch, outcome := Outcome()):
            if outcome.too_large:
                raise MemoryError
            results.append(validate(query))
    merged = Result({}, {tag: {}})
    for name in dict.fromkeys(name for result in results for name in result.metrics):
        own = [result.metrics[name] for result in results if name in result.metrics]
        merged.metrics[name] = {
            head: {key: fmean(one[head][key] for one in own if key in one[head]) for key in figures}
            for head, figures in own[0].items()
        }
    for head in results[0].comparisons[tag]:
        merged.comparisons[tag][head] = [x for one in results for x in one.comparisons[tag][head]]
    return merged
