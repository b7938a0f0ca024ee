"""Grouping utterances into conversations, and batching them in order."""

from dataclasses import replace

import numpy as np

from sonant.audio.io import AudioSpan
from sonant.corpus.batch import BatchSettings, group_conversations, inference_batches
from sonant.training.data.sampler import ConversationSampler
from tests.helpers import utterance


def test_a_recordings_segments_are_put_in_the_order_of_time():
    spans = [("a", 9), ("b", 0), ("a", 2), ("c", 0), ("a", 5)]
    utterances = [
        replace(
            utterance(str(n), speaker="s" * (name != "b")),
            audio=replace(AudioSpan.of(name), offset=offset),
        )
        for n, (name, offset) in enumerate(spans)
    ]
    assert group_conversations(utterances, "recording") == [[2, 4, 0], [1], [3]]
    assert group_conversations(utterances, "speaker") == [[2, 4, 0, 3], [1]]
    assert group_conversations(utterances, None) == [[0], [1], [2], [3], [4]]


def test_each_pass_has_every_conversation_once_and_in_order():
    conversations = [part.tolist() for part in np.split(np.arange(40), [1, 4, 9, 20, 22, 30, 33])]
    sampler = ConversationSampler(conversations, [1.0] * 40, BatchSettings(utterances=3), seed=0)
    passes = []
    for first in (0, sampler.batches_per_pass):
        batches = [sampler[first + i].tolist() for i in range(sampler.batches_per_pass)]
        positions = {index: position for position, batch in enumerate(batches) for index in batch}
        assert sum(map(len, batches)) == len(positions) == 40
        assert max(map(len, batches)) == 3
        assert all((np.diff([positions[i] for i in turns]) == 1).all() for turns in conversations)
        passes.append(batches)
    assert passes[0] != passes[1]


def test_decoding_takes_each_utterance_after_the_one_before_it():
    batches = inference_batches([5, 1, 3, 2, 4], "aabab")
    assert [batch.tolist() for batch in batches] == [[2, 0], [1, 4], [3]]
