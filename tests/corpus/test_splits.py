from sonant.corpus.splits import role_of, sample
from tests.helpers import utterance


def test_roles():
    names = ["train-clean-100", "TEST", "train_dev", "eval92", "validated", "contest"]
    assert list(map(role_of, names)) == ["train", "test", "valid", "test", None, None]


def test_a_larger_sample_contains_a_smaller_one_in_any_order():
    utterances = [utterance(f"u{n}") for n in range(200)]
    assert sample(utterances, 30)[:10] == sample(utterances[::-1], 10) != utterances[:10]
