"""Validation data is as new to the model as later recordings will be."""

from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sonant.audio.io import AudioSpan
from sonant.corpus.compat_v1 import hold_out_v1
from sonant.corpus.holdout import (
    ValidationNovelty,
    hold_out,
    hold_out_sentences,
    is_command_corpus,
    sentence_key,
)
from sonant.corpus.utterance import Utterance
from sonant.utils.errors import SonantError
from tests.helpers import utterance


def clips(count=200, speakers=0, path="{n}.wav", text="sentence{n} of open{n} speech"):
    return [
        utterance(f"u{n}", text.format(n=n), path.format(n=n, group=n // 25), room=f"{n % 3}")
        if not speakers
        else utterance(f"u{n}", text.format(n=n), path.format(n=n), speaker=f"s{n % speakers}")
        for n in range(count)
    ]


def segments(*sizes, speaker=None):
    return [
        Utterance(
            f"r{number}-{n}",
            replace(AudioSpan.of(f"r{number}.wav"), offset=3.0 * n, duration=2.0),
            f"story{number} line{n}",
            {"speaker": speaker(number, n)} if speaker else {},
        )
        for number, size in enumerate(sizes)
        for n in range(size)
    ]


def speaker_of(item):
    return item.labels["speaker"]


def recording_of(item):
    return str(item.audio)


@pytest.mark.parametrize(
    ("utterances", "label", "unit", "keys"),
    [
        (clips(speakers=40), None, "speaker", [speaker_of]),
        (clips(speakers=5), None, "speaker", [speaker_of]),
        (segments(40, 45, 35, 40, 40), None, "recording", [recording_of]),
        # The same two people talk in every recording.
        (segments(*[20] * 10, speaker=lambda r, n: "ab"[n % 2]), None, "recording", [recording_of]),
        # Each pair of people has two recordings.
        (
            segments(*[10] * 20, speaker=lambda r, n: f"{r // 2}{'ab'[n % 2]}"),
            *(None, "speaker", [speaker_of, recording_of]),
        ),
        (
            clips(path="/c/story{group}/{n}/clip.wav"),
            None,
            "folder",
            [lambda utt: int(utt.id[1:]) // 25],
        ),
        (
            clips(path="/c/{group}/wav/{n}.wav"),
            "folder",
            "folder",
            [lambda utt: int(utt.id[1:]) // 25],
        ),
        (clips(), "room", "room", [lambda item: item.labels["room"]]),
    ],
)
def test_groups_are_held_out_whole(utterances, label, unit, keys):
    split = hold_out(utterances, label=label)
    assert split.grouped_by == unit
    assert sorted(split.training + split.validation, key=utterances.index) == utterances
    assert 20 <= len(split.validation) <= (67 if label == "room" else 50)
    for key in keys:
        assert not set(map(key, split.training)) & set(map(key, split.validation))


@pytest.mark.parametrize("sizes", [(200,), (120, 80), (70, 60, 70), (95, 100, 2, 3)])
def test_a_few_long_recordings_give_one_unbroken_stretch_each(sizes):
    split = hold_out(segments(*sizes)[::-1])
    assert split.grouped_by == "stretch" and 18 <= len(split.validation) <= 22
    for recording in set(map(recording_of, split.validation)):
        times = sorted(
            utt.audio.offset for utt in split.validation if recording_of(utt) == recording
        )
        assert {after - before for before, after in pairwise(times)} == {3}
    assert "training recording" in str(ValidationNovelty.measure(split.validation, split.training))


def test_a_speaker_with_most_of_the_data_stays_in_training():
    utterances = [utterance(f"u{n}", speaker=f"s{max(n - 150, 0) // 4}") for n in range(200)]
    assert all(speaker_of(item) != "s0" for item in hold_out(utterances, 0.2).validation)


def test_every_one_of_a_few_commands_is_trained_on():
    utterances = [utterance(f"u{n}", f"word{n // 20}", speaker=f"s{n % 5}") for n in range(200)]
    split = hold_out(utterances)
    assert split.grouped_by == "utterance" and len({item.text for item in split.training}) == 10


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([f"digit{n % 10}" for n in range(300)], True),
        ([" ".join(str(n * 7919)) for n in range(300)], True),
        ([f"Turn {'on' if n % 2 else 'off'} the thing{n % 25}." for n in range(400)], True),
        ([f"first{n % 40} second{n % 40} third{n % 40} end" for n in range(400)], False),
        ([f"word{n % 150}" for n in range(600)], False),
        ([f"a b c{n}" for n in range(50)], False),
    ],
)
def test_only_a_small_repeated_set_counts_as_commands(texts, expected):
    assert is_command_corpus([utterance("", text) for text in texts]) is expected


def test_sentences_are_told_apart_by_their_words_alone():
    same = ["Où est-il ?", "où est il", "Ou\u0300 EST-IL [noise]"]
    assert len({sentence_key(utterance("", text)) for text in same}) == 1


def test_a_sentence_with_a_letter_of_its_own_is_not_held_out():
    texts = [f"{'ab'[n % 2]}{n}{chr(0x3B1 + n) if n < 20 else ''}" for n in range(30)]
    held_out = hold_out_sentences([utterance(f"u{n}", texts[n % 30]) for n in range(150)], 0.2)
    assert held_out and held_out <= set(texts[20:])


@given(st.lists(st.tuples(*[st.integers(0, 6)] * 2, st.sampled_from("hhhhpb-")), min_size=1))
def test_only_new_speech_with_a_human_transcript_validates(rows):
    """Each row is a speaker, a recording and a kind: human, pseudo-labelled, barred or bare."""
    utterances = [
        utterance(
            f"{kind}{n}",
            None if kind == "-" else f"t{n}",
            f"{recording}.wav",
            speaker=f"{who}",
            labelled_by="model" * (kind == "p"),
        )
        for n, (who, recording, kind) in enumerate([(0, 0, "h"), (1, 1, "h"), *rows])
    ]
    split = hold_out(utterances, barred={item.id for item in utterances if item.id[0] == "b"})
    assert {item.id[0] for item in split.validation} == {"h"}
    assert sorted(split.training + split.validation, key=utterances.index) == utterances


def test_a_label_that_cannot_split_is_refused():
    with pytest.raises(SonantError, match="Did you mean 'speaker'"):
        hold_out(clips(speakers=4), 0.1, "speakr")
    with pytest.raises(SonantError, match="has one speaker"):
        hold_out(clips(speakers=1), 0.1, "speaker")


@pytest.mark.parametrize(
    ("utterances", "held_out"),
    [
        (clips(60, speakers=12), "u5 u17 u29 u41 u53"),
        (segments(*[6] * 10), "r8-0 r8-1 r8-2 r8-3 r8-4 r8-5"),
        (segments(30, 30), "r0-8 r0-17 r1-3"),
    ],
)
def test_version_1_holds_out_what_its_release_did(utterances, held_out):
    assert " ".join(item.id for item in hold_out_v1(utterances, None, None).validation) == held_out


def test_of_a_few_recordings_the_last_that_costs_little_is_held_out():
    def held_out(*sizes):
        return set(map(recording_of, hold_out(segments(*sizes)).validation))

    assert held_out(200, 190, 180, 205, 210) == {"r4.wav"}
    assert held_out(200, 190, 180, 205, 300) == {"r3.wav"}


@pytest.mark.parametrize("utterances", [clips(speakers=40), segments(*[4] * 50), clips()])
def test_small_groups_give_the_share_that_was_asked_for(utterances):
    assert 20 <= len(hold_out(utterances, 0.1).validation) <= 24
