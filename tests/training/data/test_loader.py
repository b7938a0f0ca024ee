"""The batch samplers, the data loader and the feature cache."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sonant.audio.augment import FeatureAxes, SpecAugment, SpeedPerturb
from sonant.corpus.batch import BatchSettings
from sonant.training.data.datasets import FeatureCache
from sonant.training.data.loader import BatchLoader
from sonant.training.data.sampler import BucketingSampler, MixtureSampler
from sonant.utils.parallel import prefetch_map
from tests.helpers import clocks, example

SECONDS = np.random.default_rng(0).uniform(1, 10, 500)
AXES = FeatureAxes(0.01, np.linspace(100, 7000, 40))


def batches_of_pass(sampler, number=0):
    return [
        list(sampler[number * sampler.batches_per_pass + index])
        for index in range(sampler.batches_per_pass)
    ]


@given(
    st.lists(st.floats(0.01, 30), min_size=1, max_size=60),
    st.none() | st.floats(1, 60),
    st.none() | st.integers(1, 9),
    st.sampled_from(["shuffled", "fixed"]),
)
def test_a_pass_has_each_utterance_once_within_the_limits(lengths, seconds, count, order):
    sampler = BucketingSampler(
        lengths, BatchSettings(seconds=seconds, utterances=count, order=order), 0
    )
    batches = batches_of_pass(sampler, 3)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in batches:
        assert len(batch) <= (count or 60)
        padded = len(batch) * max(lengths[index] for index in batch)
        assert len(batch) == 1 or padded <= (seconds or np.inf) + 1e-9


def test_buckets_waste_little_and_change_with_the_pass_and_the_seed():
    settings = BatchSettings(seconds=40)
    batches = batches_of_pass(BucketingSampler(SECONDS, settings, 0))
    assert sum(len(batch) * SECONDS[batch].max() for batch in batches) < 1.06 * SECONDS.sum()
    assert batches == batches_of_pass(BucketingSampler(SECONDS, settings, 0))
    for other in (
        batches_of_pass(BucketingSampler(SECONDS, settings, 1)),
        batches_of_pass(BucketingSampler(SECONDS, settings, 0), 1),
    ):
        assert len(set(map(frozenset, batches)) & set(map(frozenset, other))) < len(batches) / 4


def test_fixed_order_is_the_corpus_order():
    sampler = BucketingSampler(SECONDS, BatchSettings(utterances=7, order="fixed"), 0)
    assert np.concatenate(batches_of_pass(sampler, 2)).tolist() == list(range(500))


def test_the_curriculum_goes_shortest_first_and_then_shuffles():
    sampler = BucketingSampler(SECONDS, BatchSettings(seconds=40, curriculum_epochs=2), 0)
    orders = [SECONDS[np.concatenate(batches_of_pass(sampler, number))] for number in range(3)]
    assert [(np.diff(order) >= 0).all() for order in orders] == [True, True, False]


def make_loader(examples, size, augmentations, **options):
    settings = BatchSettings(utterances=size, order="fixed")
    sampler = BucketingSampler([ex.seconds for ex in examples], settings, 0)
    return BatchLoader(examples, sampler, augmentations, AXES, seed=0, **options)


def test_augmentation_depends_on_the_pass_and_the_id_but_not_the_batch():
    examples, augmentations = [example(f"u{n}", 50 + n) for n in range(4)], {"": SpeedPerturb()}
    whole, singles = (
        make_loader(examples, 4, augmentations),
        make_loader(examples, 1, augmentations),
    )
    first, second = whole.next_batch(clocks(1)), whole.next_batch(clocks(2))
    for row in range(4):
        assert (
            singles.next_batch(clocks(1)).inputs[0].equal(first.inputs[row, : first.lengths[row]])
        )
    assert not first.inputs[:, :30].equal(second.inputs[:, :30])


def test_speed_never_makes_an_utterance_too_short_for_its_text():
    tight = example("u", 50)
    tight.min_frames = 50
    loader = make_loader([tight], 1, {"": SpeedPerturb(tempo=0.5)})
    lengths = [int(loader.next_batch(clocks(1)).lengths) for _ in range(30)]
    assert min(lengths) == 50 < max(lengths)


def test_a_probability_follows_its_schedule():
    late = SpecAugment(probability={"kind": "constant", "delay": 5}, frequency_masks=9)
    loader = make_loader([example("u", 50)], 1, {"": late})
    assert [bool(loader.next_batch(clocks(u)).inputs.all()) for u in (4, 5, 6)] == [
        True,
        True,
        False,
    ]


def test_prefetching_changes_no_batch():
    examples = [example(f"u{n}", 50 + n) for n in range(5)]
    direct, ahead = (
        make_loader(examples, 2, {"": SpeedPerturb()}, prefetch=ahead) for ahead in (0, 2)
    )
    assert all(
        direct.next_batch(clocks(1)).inputs.equal(ahead.next_batch(clocks(1)).inputs)
        for _ in range(9)
    )
    ahead.close()


def test_work_ahead_is_bounded():
    source = iter(range(100))
    results = prefetch_map(lambda n: n * n, source, workers=2, ahead=3)
    assert [next(results) for _ in range(3)] == [0, 1, 4]
    assert next(source) == 6


def test_the_cache_spills_to_disk_past_its_bound(tmp_path):
    cache = FeatureCache(10_000, tmp_path)
    features = [example("", 50 + n).features() for n in range(6)]
    fetchers = [cache.add(array) for array in features]
    assert 0 < cache.memory_bytes <= 10_000 < cache.disk_bytes
    for fetch, array in zip(fetchers[::-1], features[::-1], strict=True):
        assert fetch() == pytest.approx(array, rel=1e-3, abs=1e-6)
    cache.close()
    assert not list(tmp_path.iterdir())


def test_a_mixture_keeps_to_its_weights_and_goes_through_each_corpus_whole():
    mixture = MixtureSampler(
        [[1.0] * 40, [1.0] * 4, [1.0] * 8], [2, 1, 5], BatchSettings(utterances=2), 0
    )
    seen = np.bincount(np.concatenate([mixture[position] for position in range(160)]))
    assert seen.tolist() == [2] * 40 + [10] * 4 + [25] * 8
    assert max(map(mixture.pass_index, range(160))) == 24
