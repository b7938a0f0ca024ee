"""`sonant.kshot`: measuring few-shot adaptation to a new accent, speaker or other group.

Each group is split into a support pool and a test set. A fresh copy of each model is fine-tuned on
k utterances drawn from the pool, and then scored on the test set.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from sonant.adaptation.finetuner import Finetuner
from sonant.corpus.labels import check_label
from sonant.corpus.options import Reading
from sonant.corpus.reader import read_corpus
from sonant.corpus.splits import sample_utterances
from sonant.corpus.utterance import Utterance, log_problems
from sonant.model.file_format import find_model_file
from sonant.model.io import load_model, read_training_record
from sonant.model.weights import changeable_weights
from sonant.recognition.decoding import TranscriptDecoder
from sonant.recognition.leakage import filter_validation, get_training_record
from sonant.text.characters import split_words
from sonant.training.config.loader import Overrides
from sonant.training.data.datasets import FeatureCache
from sonant.training.data.sampler import group_by_label
from sonant.utils.confidence_intervals import widen_to_wilson
from sonant.utils.console import ProgressBar, console_logging, warn_of_items
from sonant.utils.errors import SonantError
from sonant.utils.files import StrPath, StrPaths, as_path_list
from sonant.utils.parallel import adaptive_threads
from sonant.utils.plugins import load_plugins
from sonant.utils.seeds import derive_rng, derive_seed
from sonant.utils.settings import RawConfig

DEFAULT_SHOTS, DEFAULT_DRAWS, DEFAULT_UPDATES = (1, 5, 10), 3, 30
_BATCH_SIZE = 32  # In utterances.
_BOOTSTRAP_SAMPLES = 2000
_SINGLE_WORD_LR = 0.1  # The learning rate of SGD, if the utterances are single words.


@dataclass(frozen=True)
class Shots:
    """One model's result after one amount of adaptation. Error rates are in percent."""

    model: str
    shots: int | float
    """The number of utterances adapted on, or their share of each group."""
    wer: float
    """The WER over all the groups, averaged over the draws."""
    wer_interval: tuple[float, float]
    """The 95% confidence interval of `wer`."""
    by_group: dict[str, float]
    """The WER of each group."""
    errors: NDArray[np.int64] = field(repr=False, compare=False)
    """The number of word errors, with the shape (draws, utterances)."""
    words: NDArray[np.int64] = field(repr=False, compare=False)
    """The number of reference words in each utterance."""


@dataclass(frozen=True)
class _GroupSplit:
    """One group's utterances: those that support sets are drawn from, and those that are scored."""

    support_pool: list[Utterance]
    test_set: list[Utterance]

    def sample_support(self, shots: int | float, rng: np.random.Generator) -> list[Utterance]:
        """Draw a support set. No text comes twice until all have come once, as if from a list."""
        counts, ranked = Counter[str | None](), []
        for index in rng.permutation(len(self.support_pool)):
            utterance = self.support_pool[index]
            counts[utterance.text] += 1
            ranked.append((counts[utterance.text], utterance))
        ranked.sort(key=lambda pair: pair[0])
        size = _num_shots(shots, len(self.support_pool) + len(self.test_set))
        return [utterance for _, utterance in ranked[:size]]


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

    The amounts are either `shots`, in utterances, or `shares` of each group. Every model gets the
    same random draws, and every score is on the same test utterances.
    """
    if shots and shares:
        raise SonantError("--shots and --share each give the amounts. Keep one.")
    if min(draws, updates, *shots) < 1 or not all(0 < share < 1 for share in shares):
        raise SonantError(
            "--shots, --draws and --updates must be at least 1, and --share between 0 and 1."
        )
    amounts = sorted({*map(int, shots), *map(float, shares)}) or [*DEFAULT_SHOTS]
    with console_logging(quiet):
        load_plugins(plugins)
        paths = as_path_list(models)
        records = [
            read_training_record(file) or get_training_record(load_model(file))
            for file in filter(None, map(find_model_file, paths))
        ]
        corpus = read_corpus(data, "test", reading)
        log_problems(corpus.problems, "Entries left out")
        utterances = corpus.utterances
        if not any(utterance.text for utterance in utterances):
            raise SonantError(f"{corpus.source} has no transcripts to score against. Add them.")
        check_label(group_by, utterances, "--group-by")
        for record in records:
            utterances = filter_validation(record, utterances, corpus.source)
        groups = _split_groups(utterances, group_by, amounts[-1])
        protocol = _KShotProtocol(groups, amounts, draws, updates, seed)
        return [result for path in paths for result in protocol.run(path, overrides, greedy)]


def _default_task(utterances: Sequence[Utterance]) -> RawConfig:
    """Return the task settings, with the learning rate divided by the words in a typical utterance.

    At the learning rate that suits single words, a few sentences are learned at others' expense.
    """
    words = np.median([1, *(len(split_words(utt.text)) for utt in utterances if utt.text)])
    optimizer = {"kind": "sgd", "lr": _SINGLE_WORD_LR / max(float(words), 1)}
    return {"optimizer": optimizer, "clip_norm": 5, "augment": {"speed": {}}}


def _num_shots(shots: int | float, group_size: int) -> int:
    return shots if isinstance(shots, int) else max(round(shots * group_size), 1)


def _split_groups(
    utterances: Sequence[Utterance], label: str, max_shots: int | float
) -> dict[str, _GroupSplit]:
    """Split each group. Its pool has up to four times `max_shots`, within half of the group."""
    groups, too_small = {}, []
    for name, indices in group_by_label(utterances, label).items():
        members = sample_utterances([utterances[index] for index in indices], None)
        needed = _num_shots(max_shots, len(members))
        if needed < len(members):
            pool_size = max(needed, min(4 * needed, len(members) // 2))
            groups[name] = _GroupSplit(members[:pool_size], members[pool_size:])
        else:
            too_small.append(name)
    if not groups:
        raise SonantError(f"No {label} has utterances left to score. Ask for fewer --shots.")
    warn_of_items("Groups that are too small, and are left out", too_small)
    return groups


@dataclass(frozen=True)
class _KShotProtocol:
    """The splits, amounts and seeds that all the models share."""

    groups: dict[str, _GroupSplit]
    amounts: Sequence[int | float]
    draws: int
    updates: int
    seed: int

    def run(self, path: StrPath, overrides: Overrides, greedy: bool) -> Iterator[Shots]:
        """Yield one model's result with no adaptation, and then with each amount."""
        model, model_name = load_model(path), os.fspath(path)
        pooled = [utt for group in self.groups.values() for utt in group.support_pool]
        group_errors, group_words = [], []
        with closing(FeatureCache()) as cache, ProgressBar(model_name) as progress:
            finetuner = Finetuner(model, _default_task(pooled), overrides, cache)
            decoder = TranscriptDecoder.from_options(model, finetuner.head, greedy=greedy)
            for done, (name, group) in enumerate(self.groups.items(), start=1):
                group_errors.append(self._count_errors(finetuner, decoder, name, group))
                group_words.append(np.array([_num_words(finetuner, u) for u in group.test_set]))
                progress.update(done / len(self.groups))
        for index, shots in enumerate([0, *self.amounts]):
            at_amount = [errors[index] for errors in group_errors]
            by_group = dict(zip(self.groups, map(_mean_wer, at_amount, group_words), strict=True))
            errors, words = np.concatenate(at_amount, axis=1), np.concatenate(group_words)
            wer, interval = _mean_wer(errors, words), bootstrap_wer_interval(errors, words)
            yield Shots(model_name, shots, wer, interval, by_group, errors, words)

    def _count_errors(
        self, finetuner: Finetuner, decoder: TranscriptDecoder, name: str, group: _GroupSplit
    ) -> NDArray[np.int64]:
        """Count a group's word errors, with the shape (1 + amounts, draws, test utterances).

        All the words of a test utterance that cannot be loaded count as deletions.
        """
        pool, pool_problems = finetuner.load_examples(group.support_pool, for_training=True)
        test_set, test_problems = finetuner.load_examples(group.test_set, for_training=False)
        log_problems(pool_problems + test_problems, f"Utterances of {name} that cannot be used")
        pool_by_id = {example.utterance.id: example for example in pool}
        trained = changeable_weights(finetuner.model, finetuner.frozen_names)
        weights = {key: tensor.clone() for key, tensor in trained.items()}

        def adapt_and_score(shots: int | float, draw: int) -> list[int]:
            drawn = group.sample_support(shots, derive_rng(self.seed, name, draw))
            if support := [pool_by_id[utt.id] for utt in drawn if utt.id in pool_by_id]:
                seed = derive_seed(self.seed, name, draw)
                list(finetuner.train_steps([(support, _BATCH_SIZE)], self.updates, seed))
            errors = {s.id: s.word_errors for s in finetuner.evaluate(test_set, decoder)}
            finetuner.model.load_state_dict(weights, strict=False)
            return [errors.get(utt.id, _num_words(finetuner, utt)) for utt in group.test_set]

        rows = [[adapt_and_score(0, 0)] * self.draws]
        for shots in self.amounts:
            rows.append([adapt_and_score(shots, draw) for draw in range(self.draws)])
        return np.array(rows)


def _num_words(finetuner: Finetuner, utterance: Utterance) -> int:
    return len(split_words(finetuner.head.reference(utterance) or ""))


def _mean_wer(errors: NDArray[np.int64], words: NDArray[np.int64]) -> float:
    return round(float(100 * errors.mean(axis=0).sum() / max(words.sum(), 1)), 2)


def bootstrap_wer_interval(
    errors: NDArray[np.int64], words: NDArray[np.int64]
) -> tuple[float, float]:
    """Return the WER's 95% confidence interval, by resampling both the draws and the utterances."""
    rng, wers = np.random.default_rng(0), []
    for _ in range(_BOOTSTRAP_SAMPLES):
        draws, utterances = (rng.integers(size, size=size) for size in errors.shape)
        wers.append(_mean_wer(errors[draws][:, utterances], words[utterances]))
    low, high = np.percentile(wers, [2.5, 97.5]).tolist()
    low, high = widen_to_wilson((low, high), errors.mean(axis=0).sum(), int(words.sum()))
    return round(float(low), 4), round(float(high), 4)
