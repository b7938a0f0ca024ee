import pytest

from sonant.corpus.splits import hold_out, role_of, sample
from sonant.errors import SonantError
from tests.helpers import utterance


def make(speakers, recordings=200):
    return [
        utterance(f"u{n}", audio=f"r{n % recordings}", speaker=f"s{n % speakers}", room=f"{n % 3}")
        for n in range(200)
    ]


@pytest.mark.parametrize(
    ("utterances", "label", "unit", "key"),
    [
        (make(40), None, "speaker", lambda one: one.labels["speaker"]),
        (make(4, 50), None, "recording", lambda one: one.audio),
        (make(1, 1), None, "utterance", lambda one: one.id),
        (make(40), "room", "room", lambda one: one.labels["room"]),
    ],
)
def test_groups_are_held_out_whole(utterances, label, unit, key):
    kept, held, chosen = hold_out(utterances, 0.1, label)
    assert chosen == unit
    assert len(kept) + len(held) == 200
    assert 20 <= len(held) <= (24 if label is None else 67)
    assert not set(map(key, kept)) & set(map(key, held))


def test_a_speaker_with_most_of_the_data_stays_in_training():
    utterances = [utterance(f"u{n}", speaker=f"s{max(n - 150, 0) // 4}") for n in range(200)]
    assert all(one.labels["speaker"] != "s0" for one in hold_out(utterances, 0.2)[1])


def test_a_label_that_cannot_split_is_refused():
    with pytest.raises(SonantError, match="Did you mean 'speaker'"):
        hold_out(make(4), 0.1, "speakr")
    with pytest.raises(SonantError, match="has one speaker"):
        hold_out(make(1), 0.1, "speaker")


def test_roles():
    names = ["train-clean-100", "TEST", "train_dev", "eval92", "validated", "contest"]
    assert list(map(role_of, names)) == ["train", "test", "valid", "test", None, None]


def test_a_larger_sample_contains_a_smaller_one_in_any_order():
    assert sample(make(4), 30)[:10] == sample(make(4)[::-1], 10) != make(4)[:10]
