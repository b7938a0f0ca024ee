"""The k-shot protocol: how well models learn a new group from k of its utterances."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from sonant.console import Progress, log, some_of, speaking
from sonant.cores.sharing import sharing_cores
from sonant.corpus.cache import Example, FeatureCache
from sonant.corpus.groups import groups_in
from sonant.corpus.options import Reading
from sonant.corpus.reading import read_corpus
from sonant.corpus.selection import check_label
from sonant.corpus.splits import sample
from sonant.corpus.utterance import Utterance, warn_of
from sonant.errors import SonantError
from sonant.files import Location, Locations, listed
from sonant.intervals import at_least_binomial
from sonant.model.files import model_path
from sonant.plugins import load_plugins
from sonant.recognition.decoding import Decoder
from sonant.recognition.familiarity import fit_to_validate, record_of
from sonant.recognition.model_file import load_model
from sonant.seeds import derive_rng, derive_seed
from sonant.settings import Document
from sonant.text.alignment import tokens_of
from sonant.training.brief import Brief
from sonant.training.documents import Overrides

USUAL_SHOTS, USUAL_DRAWS, USUAL_UPDATES = (1, 5, 10), 3, 30
_BATCH, _REPLICATES = 32, 2000
_RATE_FOR_ONE_WORD = 0.1


@dataclass(frozen=True)
class Shots:
    """One model after one amount of adaptation. Rates are in percent, over all the groups."""

    model: str
    shots: int | float
    """A count of utterances, or a share of each group's."""
    wer: float
    wer_interval: tuple[float, float]
    by_group: dict[str, float]
    errors: NDArray[np.int64] = field(repr=False, compare=False)  # (draws, utterances)
    words: NDArray[np.int64] = field(repr=False, compare=False)  # (utterances,)


@dataclass(frozen=True)
class _Group:
    pool: list[Utterance]
    """What the draws are from."""
    scored: list[Utterance]

    def draw(self, shots: int | float, rng: np.random.Generator) -> list[Utterance]:
        """No text comes twice until each has come once, as when someone reads from a list."""
        seen, ranked = Counter[str | None](), []
        for at in rng.permutation(len(self.pool)):
            seen[self.pool[at].text] += 1
            ranked.append((seen[self.pool[at].text], self.pool[at]))
        ranked.sort(key=lambda pair: pair[0])
        return [one for _, one in ranked[: _count(shots, len(self.pool) + len(self.scored))]]


@sharing_cores(exact=True)
def kshot(
    models: Locations,
    data: Location,
    *,
    group_by: str,
    shots: Sequence[int] = (),
    shares: Sequence[float] = (),
    draws: int = USUAL_DRAWS,
    updates: int = USUAL_UPDATES,
    overrides: Overrides = (),
    greedy: bool = False,
    seed: int = 0,
    reading: Reading | None = None,
    plugins: Locations = (),
    quiet: bool = False,
) -> list[Shots]:
    """Score each model as it is, and after adapting a fresh copy to a part of each group.

    Every model gets the same draws, and every score is on the same rest of each group.
    """
    if shots and shares:
        raise SonantError("--shots and --share each give the amounts. Keep one.")
    if min(draws, updates, *shots) < 1 or not all(0 < share < 1 for share in shares):
        raise SonantError("Counts start at 1, and a share is between 0 and 1. Change them.")
    amounts = sorted({*map(int, shots), *map(float, shares)}) or [*USUAL_SHOTS]
    with speaking(quiet):
        load_plugins(plugins)
        records = [record_of(load_model(model)) for model in listed(models) if model_path(model)]
        corpus = read_corpus(data, "test", reading)
        warn_of(corpus.problems, "Entries left out")
        if not any(one.text for one in corpus.utterances):
            raise SonantError(f"{corpus.source} has no transcripts to score against. Add them.")
        check_label(group_by, corpus.utterances, "--group-by")
        utterances = corpus.utterances
        for record in records:
            utterances = fit_to_validate(record, utterances, corpus.source)
        groups = _parted(utterances, group_by, amounts[-1])
        protocol = _Protocol(groups, amounts, draws, updates, seed)
        return [one for model in listed(models) for one in protocol.run(model, overrides, greedy)]


def _task_for(utterances: Sequence[Utterance]) -> Document:
    """At the rate that suits single words, a few sentences are learned at the others' expense."""
    words = np.median([1, *(len(tokens_of(one.text)) for one in utterances if one.text)])
    optimizer = {"kind": "sgd", "lr": _RATE_FOR_ONE_WORD / max(float(words), 1)}
    return {"optimizer": optimizer, "clip_norm": 5, "augment": {"speed": {}}}


def _count(shots: int | float, size: int) -> int:
    return shots if isinstance(shots, int) else max(round(shots * size), 1)


def _parted(utterances: Sequence[Utterance], label: str, most: int | float) -> dict[str, _Group]:
    groups, small = {}, []
    for name, places in groups_in(utterances, label).items():
        own = sample([utterances[at] for at in places], None)
        if (needed := _count(most, len(own))) < len(own):
            size = max(needed, min(4 * needed, len(own) // 2))
            groups[name] = _Group(own[:size], own[size:])
        else:
            small.append(name)
    if not groups:
        raise SonantError(f"No {label} has utterances left to score. Ask for fewer --shots.")
    if small:
        log.warning(
            "Groups that are too small, and are left out (%d): %s", len(small), some_of(small)
        )
    return groups


@dataclass(frozen=True)
class _Protocol:
    groups: dict[str, _Group]
    amounts: Sequence[int | float]
    draws: int
    updates: int
    seed: int

    def run(self, source: Location, overrides: Overrides, greedy: bool) -> Iterator[Shots]:
        model = load_model(source)
        with closing(FeatureCache()) as cache, Progress(os.fspath(source)) as progress:
            task = _task_for([one for group in self.groups.values() for one in group.pool])
            brief = Brief(model, task, overrides, cache)
            decoder, errors, words = Decoder.of(model, brief.head, greedy=greedy), [], []
            for done, (name, group) in enumerate(self.groups.items(), start=1):
                errors.append(self._errors(brief, decoder, name, group))
                words.append(np.array([_words(brief, one) for one in group.scored]))
                progress.show(done / len(self.groups))
        for at, shots in enumerate([0, *self.amounts]):
            own = [one[at] for one in errors]
            by_group = dict(zip(self.groups, map(_rate, own, words), strict=True))
            every = np.concatenate(own, axis=1), np.concatenate(words)
            yield Shots(os.fspath(source), shots, _rate(*every), interval(*every), by_group, *every)

    def _errors(
        self, brief: Brief, decoder: Decoder, name: str, group: _Group
    ) -> NDArray[np.int64]:
        """(1 + amounts, draws, utterances). One that cannot be heard is all deletions."""
        (pool, problems), (scored, lost) = (
            brief.load(group.pool, True),
            brief.load(group.scored, False),
        )
        warn_of(problems + lost, f"Utterances of {name} that cannot be used")
        usable = {one.utterance.id: one for one in pool}
        kept = {key: one.clone() for key, one in brief.model.state_dict().items()}

        def score(support: list[Example], draw: int) -> list[int]:
            seed = derive_seed(self.seed, name, draw)
            for _ in brief.updates([(support, _BATCH)], self.updates, seed) if support else ():
                pass
            found = {one.id: one.word_errors for one in brief.compare(scored, decoder)}
            brief.model.load_state_dict(kept)
            return [found.get(one.id, _words(brief, one)) for one in group.scored]

        rows = [[score([], 0)] * self.draws]
        for shots in self.amounts:
            rows.append([])
            for draw in range(self.draws):
                ids = (one.id for one in group.draw(shots, derive_rng(self.seed, name, draw)))
                rows[-1].append(score([usable[one] for one in ids if one in usable], draw))
        return np.array(rows)


def _words(brief: Brief, utterance: Utterance) -> int:
    return len(tokens_of(brief.head.reference(utterance) or ""))


def _rate(errors: NDArray[np.int64], words: NDArray[np.int64]) -> float:
    return round(float(100 * errors.mean(axis=0).sum() / max(words.sum(), 1)), 2)


def interval(errors: NDArray[np.int64], words: NDArray[np.int64]) -> tuple[float, float]:
    """Of the rate, at 95%, by resampling both the draws and the utterances."""
    rng, rates = np.random.default_rng(0), []
    for _ in range(_REPLICATES):
        draws, utterances = (rng.integers(size, size=size) for size in errors.shape)
        rates.append(_rate(errors[draws][:, utterances], words[utterances]))
    low, high = np.percentile(rates, [2.5, 97.5]).tolist()
    low, high = at_least_binomial((low, high), errors.mean(axis=0).sum(), int(words.sum()))
    return round(low, 4), round(high, 4)
