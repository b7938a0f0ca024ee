"""Learning capitals and punctuation from text, and restoring them."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sonant.text.characters import split_words
from sonant.text.normalizer import TextPolicy
from sonant.text.orthography import infer_policy
from sonant.text.punctuation.classifier import Classifier, Example
from sonant.text.punctuation.labels import LabelReader
from sonant.text.punctuation.restorer import Punctuator
from sonant.text.punctuation.scoring import CAPITALS, RestorationScores
from sonant.text.punctuation.training import train_punctuator

NO_MARKS = str.maketrans("", "", ".,?")
PLAIN = LabelReader(TextPolicy(version=2))


def fill(patterns, *choices):
    """Return the patterns, with every combination of the choices in their places."""
    combinations = itertools.product(*(words.split() for words in choices))
    return [pattern.format(*words) for words in combinations for pattern in patterns]


# A grammar in which the suffix -chu asks a question, and a comma follows "well".
TEXTS = fill(
    ["The {0} {1}s Rosa.", "Well, the {0} {1}s McCoy.", "The {0} {1}chu?", "A {0} {1}s us."],
    "cat dog hen fox owl",
    "see hear like meet",
)


def learn(texts, **keys):
    reader = LabelReader(infer_policy(texts, keys))
    return train_punctuator([texts], reader), reader


def restore(learned, text, pauses=None):
    punctuator, reader = learned
    return " ".join(punctuator.restore(reader.policy.apply(text).split(), reader, pauses))


LEARNED = learn(TEXTS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('He said, "Go!" (twice).', "He said, Go! twice."),
        ("Wait... what ?", "Wait... what?"),
        ("Yes,no -- it's 3.5 [noise].", "Yes, no it's 3.5."),
        ("वह गया। तुम |", "वह गया। तुम|"),
        ("你好，世界。", "你 好， 世 界。"),
    ],
)
def test_labels_are_read_off_written_text(text, expected):
    words = PLAIN.read(text)
    assert " ".join(word.form + word.mark for word in words) == expected
    assert [word.word for word in words] == split_words(PLAIN.policy.apply(text))


def test_a_mark_that_is_a_letter_is_not_a_label():
    reader = LabelReader(TextPolicy(version=2, final_marks=":"))
    assert [word[:3] for word in reader.read("Ka: ma:.")] == [
        ("ka:", "Ka:", ""),
        ("ma:", "ma:", "."),
    ]


def test_the_classifier_learns_the_frequencies_of_the_labels():
    counts = {("a", "x"): 300, ("a", "y"): 100, ("b", "x"): 80, ("b", "y"): 320}
    pairs = [pair for pair, count in counts.items() for _ in range(count)]
    examples = (Example([feature], label, [i]) for i, (feature, label) in enumerate(pairs))
    classifier = Classifier.train(examples, lambda _: 0)
    odds = [np.exp(np.diff(classifier.logits([feature, "unseen"]))[0]) for feature in "ab"]
    assert odds == pytest.approx([100 / 300, 320 / 80], rel=0.15)


@pytest.mark.parametrize(
    "text", ["Well, the yak follows Rosa.", "The yak followchu?", "A yak greets McCoy."]
)
def test_the_grammar_carries_over_to_new_words(text):
    assert restore(LEARNED, text) == text


def test_a_long_pause_ends_a_sentence_unless_all_pauses_are_long():
    text = " ".join(["the cat sees us"] * 2 + ["the yak the elk"] * 6)
    pauses = [0.05] * 31
    pauses[13] = 2.5
    assert "yak. The elk" in restore(LEARNED, text, pauses)
    assert "yak." not in restore(LEARNED, text, [0.05] * 31) + restore(LEARNED, text, [0.9] * 31)


@pytest.mark.parametrize(
    ("patterns", "words", "expected"),
    [
        (["¿Es {0} {1}?", "Hay {0} {1}."], ("un mi tu su", "sol mar pan"), "¿Es el río?"),
        (["{0} {1} ılık."], ("Su Çay Irmak İnek", "az çok pek"), "İnsan az ılık."),
        (["{0} is {1}."], ("IJs IJzer IJver Het", "koud hard"), "IJdel is hard."),
        (["{0} an tUisce {1}."], ("Tá Bhí Níl", "fuar te glan"), "Tá an tUisce ann."),
        (["{0}好吗？", "{0}好，{1}走。"], ("你 他 她 您", "我 快 先"), "它好，我走。"),
        (["{0} {1} है।", "क्या {0} {1}?"], ("वह यह घर", "बड़ा नया ठीक"), "जल ठीक है।"),
    ],
)
def test_other_orthographies_get_their_own_conventions(patterns, words, expected):
    restored = restore(learn(fill(patterns, *words)), expected)
    assert restored.replace("， ", "，") == expected


@pytest.mark.parametrize("keys", [{"case": "upper"}, {"case": "keep"}, {"punctuation": "keep"}])
def test_it_adds_what_the_text_policy_takes_away(keys):
    assert restore(learn(TEXTS, **keys), "Well, the yak sees Rosa.") == "Well, the yak sees Rosa."


@given(st.text("abßıŉ'-3.,!? 好ก\u0e31\u0301[]", max_size=30), st.floats(0, 3))
def test_the_words_never_change(text, pause):
    punctuator, reader = LEARNED
    words = [*reader.policy.apply(text).split(), "[noise]"]
    restored = punctuator.restore(words, reader, [pause] * (len(words) - 1))
    assert restored.pop() == words.pop()
    for word, written in zip(words, restored, strict=True):
        assert reader.fold(written).translate(NO_MARKS) == word.translate(NO_MARKS)
        assert split_words(reader.policy.apply(written)) == split_words(word)


@pytest.mark.parametrize("convert", [str.lower, str.upper])
def test_text_without_capitals_or_marks_teaches_nothing_and_is_not_read_through(convert):
    lines = (convert(f"enter {number} go") for number in range(10**6))
    assert train_punctuator([["A stray one."], lines], PLAIN) is None
    assert int(next(lines).split()[1]) < 2000


def test_a_normalised_text_does_not_undo_the_transcripts():
    text = fill(["the {0} sees rosa {1}"], "a b c d e f g h", "i j k l m n o p")
    both = train_punctuator([TEXTS], PLAIN, [text])
    assert restore((both, PLAIN), "the cat sees rosa") == "The cat sees Rosa."


def test_held_out_sentences_in_another_text_are_not_learned():
    secret = "Then we all met Zelda there."
    assert "zelda" in train_punctuator([], PLAIN, [[*TEXTS, secret]]).words
    assert "zelda" not in train_punctuator([], PLAIN, [[*TEXTS, secret]], [secret.lower()]).words


def test_it_stores_nothing_of_one_sentence_but_the_spelling_of_its_names():
    """Two takes of a sentence count as one, and no order of the text survives."""
    takes = ["Our zebra bit Quentin, jolly vexed.", "Our zebra bit Quentin, jolly sad."]
    punctuator = train_punctuator([TEXTS + takes], PLAIN)
    stored = punctuator.to_arrays()["header"].tobytes().decode()
    assert not any(word in stored for word in ("=our", "zebra", "bit", "jolly", "vexed"))
    header = json.loads(stored)
    assert list(header["conventions"]["forms"].values()) == ["McCoy", "Quentin", "Rosa"]
    for names in header["features"].values():
        assert names == sorted(names) and not any(" " in name or "quen" in name for name in names)


def test_it_is_stored_exactly_and_damage_is_noticed():
    arrays = LEARNED[0].to_arrays()
    assert restore((Punctuator.from_arrays(arrays), LEARNED[1]), TEXTS[1]) == TEXTS[1]
    header = arrays["header"].tobytes()
    for change in (
        {"gaps": arrays["gaps"][1:]},
        {"header": arrays["header"][:-1]},
        {"header": np.frombuffer(header.replace(b'"?"', b'"word"'), np.uint8)},
    ):
        with pytest.raises(ValueError):
            Punctuator.from_arrays(arrays | change)


def test_f1_is_counted_for_each_label():
    scores = RestorationScores()
    scores.add(PLAIN.read("Yes, McCoy, come. Now?"), PLAIN.read("Yes, Mccoy come, now?"))
    assert [scores.f1(label) for label in (CAPITALS, ",", ".", "?")] == [40, 50, 0, 100]
