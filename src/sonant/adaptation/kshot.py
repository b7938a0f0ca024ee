"""The k-shot protocol: how well models learn a new group from k of its utterances."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from sonant.adaptation.finetuner import Finetuner
from sonant.corpus.batch import Example
from sonant.corpus.labels import check_label
from sonant.corpus.options import Reading
from sonant.corpus.reader import read_corpus
from sonant.corpus.splits import sample_utterances
from sonant.corpus.utterance import Utterance, log_problems
from sonant.model.file_format import find_model_file
from sonant.model.io import load_model
from sonant.recognition.decoding import TranscriptDecoder
from sonant.recognition.leakage import filter_validation, get_training_record
from sonant.text.characters import split_words
from sonant.training.config.loader import Overrides
from sonant.training.data.datasets import FeatureCache
from sonant.training.data.sampler import group_by_label
from sonant.utils.confidence_intervals import widen_to_wilson
from sonant.utils.console import ProgressBar, console_logging, format_first_few, log
from sonant.utils.errors import SonantError
from sonant.utils.files import StrPath, StrPaths, as_path_list
from sonant.utils.parallel import adaptive_threads
from sonant.utils.plugins import load_plugins
from sonant.utils.seeds import derive_rng, derive_seed
from sonant.utils.settings import RawConfig

DEFAULT_SHOTS, DEFAULT_DRAWS, DEFAULT_UPDATES = (1, 5, 10), 3, 30
_BATCH_SIZE, _BOOTSTRAP_SAMPLES = 32, 2000
_SINGLE_WORD_LR = 0.1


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
class _GroupSplit:
    support_pool: list[Utterance]
    """What the draws are from."""
    test_set: list[Utterance]

    def sample_support(self, shots: int | float, rng: np.random.Generator) -> list[Utterance]:
        """No text comes twice until each has come once, as when someone reads from a list."""
        seen, ranked = Counter[str | None](), []
        for at in rng.permutation(len(self.support_pool)):
            seen[self.support_pool[at].text] += 1
            ranked.append((seen[self.support_pool[at].text], self.support_pool[at]))
        ranked.sort(key=lambda pair: pair[0])
        return [
            one
            for _, one in ranked[: _num_shots(shots, len(self.support_pool) + len(self.test_set))]
        ]


@adaptive_threads(exact=True)
def kshot(
    models: StrPaths,
    data: StrPath,
    *,
    group_by: str,
    shots: Sequence[int] = (),
    shares: Sequence[float] = (),
    draws: int = DEFAULT_DRAWS,
    updates: int = DEFAULT_UPDATES,
    overrides: Overrides = (),
    greedy: bool = False,
    seed: int = 0,
    reading: Reading | None = None,
    plugins: StrPaths = (),
    quiet: bool = False,
) -> list[Shots]:
    """Score each model as it is, and after adapting a fresh copy to a part of each group.

    Every model gets the same draws, and every score is on the same rest of each group.
    """
    if shots and shares:
        raise SonantError("--shots and --share each give the amounts. Keep one.")
    if min(draws, updates, *shots) < 1 or not all(0 < share < 1 for share in shares):
        raise SonantError("Counts start at 1, and a share is between 0 and 1. Change them.")
    amounts = sorted({*map(int, shots), *map(float, shares)}) or [*DEFAULT_SHOTS]
    with console_logging(quiet):
        load_plugins(plugins)
        records = [
            get_training_record(load_model(model))
            for model in as_path_list(models)
            if find_model_file(model)
        ]
        corpus = read_corpus(data, "test", reading)
        log_problems(corpus.problems, "Entries left out")
        if not any(one.text for one in corpus.utterances):
            raise SonantError(f"{corpus.source} has no transcripts to score against. Add them.")
        check_label(group_by, corpus.utterances, "--group-by")
        utterances = corpus.utterances
        for record in records:
            utterances = filter_validation(record, utterances, corpus.source)
        groups = _split_groups(utterances, group_by, amounts[-1])
        protocol = _KShotProtocol(groups, amounts, draws, updates, seed)
        return [
            one for model in as_path_list(models) for one in protocol.run(model, overrides, greedy)
        ]


def _default_task(utterances: Sequence[Utterance]) -> RawConfig:
    """At the rate that suits single words, a few sentences are learned at the others' expense."""
    words = np.median([1, *(len(split_words(one.text)) for one in utterances if one.text)])
    optimizer = {"kind": "sgd", "lr": _SINGLE_WORD_LR / max(float(words), 1)}
    return {"optimizer": optimizer, "clip_norm": 5, "augment": {"speed": {}}}


def _num_shots(shots: int | float, size: int) -> int:
    return shots if isinstance(shots, int) else max(round(shots * size), 1)


def _split_groups(
    utterances: Sequence[Utterance], label: str, most: int | float
) -> dict[str, _GroupSplit]:
    groups, small = {}, []
    for name, places in group_by_label(utterances, label).items():
        own = sample_utterances([utterances[at] for at in places], None)
        if (needed := _num_shots(most, len(own))) < len(own):
            size = max(needed, min(4 * needed, len(own) // 2))
            groups[name] = _GroupSplit(own[:size], own[size:])
        else:
            small.append(name)
    if not groups:
        raise SonantError(f"No {label} has utterances left to score. Ask for fewer --shots.")
    if small:
        log.warning(
            "Groups that are too small, and are left out (%d): %s",
            len(small),
            format_first_few(small),
        )
    return groups


@dataclass(frozen=True)
class _KShotProtocol:
    groups: dict[str, _GroupSplit]
    amounts: Sequence[int | float]
    draws: int
    updates: int
    seed: int

    def run(self, source: StrPath, overrides: Overrides, greedy: bool) -> Iterator[Shots]:
        model = load_model(source)
        with closing(FeatureCache()) as cache, ProgressBar(os.fspath(source)) as progress:
            task = _default_task(
                [one for group in self.groups.values() for one in group.support_pool]
            )
            brief = Finetuner(model, task, overrides, cache)
            decoder, errors, words = (
                TranscriptDecoder.from_options(model, brief.head, greedy=greedy),
                [],
                [],
            )
            for done, (name, group) in enumerate(self.groups.items(), start=1):
                errors.append(self._count_errors(brief, decoder, name, group))
                words.append(np.array([_num_ref_words(brief, one) for one in group.test_set]))
                progress.update(done / len(self.groups))
        for at, shots in enumerate([0, *self.amounts]):
            own = [one[at] for one in errors]
            by_group = dict(zip(self.groups, map(_mean_wer, own, words), strict=True))
            every = np.concatenate(own, axis=1), np.concatenate(words)
            yield Shots(
                os.fspath(source),
                shots,
                _mean_wer(*every),
                bootstrap_wer_interval(*every),
                by_group,
                *every,
            )

    def _count_errors(
        self, brief: Finetuner, decoder: TranscriptDecoder, name: str, group: _GroupSplit
    ) -> NDArray[np.int64]:
        """(1 + amounts, draws, utterances). One that cannot be heard is all deletions."""
        (pool, problems), (scored, lost) = (
            brief.load_examples(group.support_pool, True),
            brief.load_examples(group.test_set, False),
        )
        log_problems(problems + lost, f"Utterances of {name} that cannot be used")
        usable = {one.utterance.id: one for one in pool}
        kept = {key: one.clone() for key, one in brief.model.state_dict().items()}

        def score(support: list[Example], draw: int) -> list[int]:
            seed = derive_seed(self.seed, name, draw)
            for _ in (
                brief.train_steps([(support, _BATCH_SIZE)], self.updates, seed) if support else ()
            ):
                pass
            found = {one.id: one.word_errors for one in brief.evaluate(scored, decoder)}
            brief.model.load_state_dict(kept)
            return [found.get(one.id, _num_ref_words(brief, one)) for one in group.test_set]

        rows = [[score([], 0)] * self.draws]
        for shots in self.amounts:
            rows.append([])
            for draw in range(self.draws):
                ids = (
                    one.id for one in group.sample_support(shots, derive_rng(self.seed, name, draw))
                )
                rows[-1].append(score([usable[one] for one in ids if one in usable], draw))
        return np.array(rows)


def _num_ref_words(brief: Finetuner, utterance: Utterance) -> int:
    return len(split_words(brief.head.reference(utterance) or ""))


def _mean_wer(errors: NDArray[np.int64], words: NDArray[np.int64]) -> float:
    return round(float(100 * errors.mean(axis=0).sum() / max(words.sum(), 1)), 2)


def bootstrap_wer_interval(
    errors: NDArray[np.int64], words: NDArray[np.int64]
) -> tuple[float, float]:
    """Of the rate, at 95%, by resampling both the draws and the utterances."""
    rng, rates = np.random.default_rng(0), []
    for _ in range(_BOOTSTRAP_SAMPLES):
        draws, utterances = (rng.integers(size, size=size) for size in errors.shape)
        rates.append(_mean_wer(errors[draws][:, utterances], words[utterances]))
    low, high = np.percentile(rates, [2.5, 97.5]).tolist()
    low, high = widen_to_wilson((low, high), errors.mean(axis=0).sum(), int(words.sum()))
    return round(low, 4), round(high, 4)
