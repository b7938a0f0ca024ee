"""Multinomial logistic regression over sparse, named features."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

BIAS = "bias"
"""The feature that every example has."""

_MAX_FEATURES = 40_000
_EPOCHS, _MIN_UPDATES, _BATCHES_PER_EPOCH = 5, 300, 300
_LEARNING_RATE = 0.1
_INITIAL_ACCUMULATOR = 0.3  # It keeps AdaGrad from taking a whole step for a tiny gradient.


class Example(NamedTuple):
    """One training example."""

    features: Sequence[str]
    label: str
    owners: Sequence[int]
    """For each word that the features describe, a number that stands for its sentence and for that
    sentence's repetitions."""


@dataclass(frozen=True, eq=False)
class Classifier:
    """A linear classifier, with a weight for each pair of a feature and a label."""

    labels: tuple[str, ...]
    features: tuple[str, ...]
    weights: NDArray[np.float16]  # (features, labels)

    @classmethod
    def train(cls, examples: Iterable[Example], word_of: Callable[[str], int]) -> Self:
        """Fit the weights with AdaGrad. There must be at least one example.

        `word_of` says which of an example's `owners` a feature belongs to. A feature that only one
        owner has is left out, since it would give that sentence away. The others are sorted,
        because the order in which they were first seen is that of the text.
        """
        ids: dict[str, int] = {}
        rows, targets, owners = [], [], []
        for example in examples:
            rows.append([ids.setdefault(name, len(ids)) for name in (BIAS, *example.features)])
            targets.append(example.label)
            owners.append(example.owners)
        lengths = np.array([len(row) for row in rows])
        flat = np.fromiter((i for row in rows for i in row), np.int64, lengths.sum())
        columns = np.array([word_of(name) for name in ids])[flat]
        flat_owners = np.array(owners)[np.arange(len(rows)).repeat(lengths), columns]
        counts = _count_owners(flat, flat_owners)
        shared = (name for name, i in ids.items() if counts[i] > 1 or name == BIAS)
        names = sorted(sorted(shared, key=lambda name: (-counts[ids[name]], name))[:_MAX_FEATURES])
        new_ids = np.full(len(ids), len(names))
        new_ids[[ids[name] for name in names]] = np.arange(len(names))
        labels, classes = np.unique(targets, return_inverse=True)
        weights = _fit(new_ids[flat], lengths, classes, (len(names), len(labels)))
        return cls(tuple(labels.tolist()), tuple(names), weights.astype(np.float16))

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.features)}

    def logits(self, features: Iterable[str]) -> NDArray[np.float32]:
        """Return each label's unnormalised log-probability. Unknown features are ignored."""
        ids = self._ids
        rows = [ids[name] for name in (BIAS, *features) if name in ids]
        return np.asarray(self.weights[rows].sum(axis=0, dtype=np.float32))

    def predict(self, features: Iterable[str]) -> str:
        """Return the likeliest label."""
        return self.labels[self.logits(features).argmax()]


def _count_owners(features: NDArray[np.int64], owners: NDArray[np.int64]) -> list[int]:
    """Return how many different owners have each feature."""
    num_owners = owners.max() + 1
    pairs = np.sort(features * num_owners + owners)
    is_new = np.diff(pairs, prepend=-1) > 0
    return list(np.bincount(pairs[is_new] // num_owners).tolist())


def _fit(
    features: NDArray[np.int64],  # All the examples' feature ids, one example after another.
    lengths: NDArray[np.int64],  # (N,) How many features each example has.
    classes: NDArray[np.int64],  # (N,)
    shape: tuple[int, int],
) -> NDArray[np.float64]:
    """Minimise the cross-entropy. The id `shape[0]` stands for the features that are left out."""
    weights, squares = np.zeros((shape[0] + 1, shape[1])), np.zeros((shape[0] + 1, shape[1]))
    starts, rng = lengths.cumsum() - lengths, np.random.default_rng(0)
    num_batches = min(_BATCHES_PER_EPOCH, len(lengths))
    for _ in range(max(_EPOCHS, _MIN_UPDATES // num_batches)):
        for batch in np.array_split(rng.permutation(len(lengths)), num_batches):
            sizes = lengths[batch]
            firsts = sizes.cumsum() - sizes
            ids = features[np.repeat(starts[batch] - firsts, sizes) + np.arange(sizes.sum())]
            logits = np.add.reduceat(weights[ids], firsts)  # (B, labels)
            errors = np.exp(logits - logits.max(axis=1, keepdims=True))
            errors /= errors.sum(axis=1, keepdims=True)
            errors[np.arange(len(batch)), classes[batch]] -= 1
            used, inverse = np.unique(ids, return_inverse=True)
            columns = np.repeat(errors, sizes, axis=0).T
            gradient = np.column_stack([np.bincount(inverse, column) for column in columns])
            squares[used] += gradient**2
            weights[used] -= (
                _LEARNING_RATE * gradient / np.sqrt(squares[used] + _INITIAL_ACCUMULATOR)
            )
            weights[-1] = 0
    return weights[:-1]
