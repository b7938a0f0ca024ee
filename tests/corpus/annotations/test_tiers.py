"""Choosing tiers, their channels and overlaps, and the account of every annotation."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sonant.corpus.annotations.chat_stm_trs import parse_nist_channel
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.reader import read_corpus
from sonant.corpus.tools.check import check_corpus
from sonant.corpus.tools.export import export_corpus
from sonant.text.normalizer import TextPolicy
from sonant.utils.errors import SonantError
from tests.corpus.annotating import eaf, link, read, textgrid, texts
from tests.corpus.writers import encoded

DIALOGUE = eaf(
    {
        "Ana": [("ari", 0, 900)],
        "Ana, in English": [("yes", 0, 900)],
        "Ben": [("mana", 1000, 1900)],
    },
    about={
        "Ana": {"LINGUISTIC_TYPE_REF": "speech", "PARTICIPANT": "María"},
        "Ana, in English": {"LINGUISTIC_TYPE_REF": "free", "PARENT_REF": "Ana"},
        "Ben": {"LINGUISTIC_TYPE_REF": "speech", "PARTICIPANT": "Benito"},
    },
)


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("ana", ["ari"]),
        ("Ana, in English", ["yes"]),
        ("type=speech", ["ari", "mana"]),
        ("participant=Ben*", ["mana"]),
        ("participant=Mari\u0301a,type=free", ["yes"]),
        ("*n*, type = speech", ["ari", "mana"]),
    ],
)
def test_tiers_are_chosen_by_name_type_or_participant(tmp_path, option, expected):
    corpus = read(tmp_path, {"talk.wav": None, "talk.eaf": DIALOGUE}, tiers=option)
    assert texts(corpus) == expected
    assert sum(entry.count for entry in corpus.skipped) == 3 - len(expected)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("participant=María", "several tiers of one participant"),
        ("speech", r"(?s)no file .* Ben: mana  \(type=speech,participant=Benito\)"),
        ("Ana,channel=left", "a number from 0"),
    ],
)
def test_a_doubtful_choice_is_refused(tmp_path, option, message):
    with pytest.raises(SonantError, match=message):
        read(tmp_path, {"talk.wav": None, "talk.eaf": DIALOGUE}, tiers=option)


def test_the_same_options_serve_corpora_with_different_tiers(tmp_path, caplog):
    old = {"talk.wav": None, "talk.eaf": eaf({"default": [("old", 0, 900)]})}
    new = {"talk.wav": None, "talk.eaf": eaf({"tx": [("new", 0, 900)], "default": [("?", 0, 9)]})}
    options = ["tx", "default,in=1990s"]
    assert texts(read(tmp_path / "1990s", old, tiers=options)) == ["old"]
    assert texts(read(tmp_path / "2020s", new, tiers=options)) == ["new"]
    assert "--tier tx matches no tier" in caplog.text


def test_options_for_another_corpus_leave_this_one_as_it_is(tmp_path, caplog):
    labels = {"talk.wav": None, "talk.txt": "0.5\t2.0\tgo"}
    assert texts(read(tmp_path / "labels", labels, tiers="tx")) == ["go"]
    grid = {"talk.TextGrid": textgrid({"speech": [("on", 0, 1)]})}
    assert texts(read(tmp_path / "grids", grid, tiers="tx,in=survey")) == ["on"]
    assert caplog.text.count("--tier has no effect") == 2
    caplog.clear()
    assert texts(read(tmp_path / "grids", {}, tiers=["tx,in=survey", "speech"])) == ["on"]
    assert caplog.text == ""
    with pytest.raises(SonantError, match="no file in"):
        read(tmp_path / "chat", {"a.cha": "@Begin\n*A:\tgo . \x150_900\x15"}, tiers="%ort")


def test_labels_of_pauses_are_not_transcripts(tmp_path):
    labels = ["sil", "sil vous", "#", "<p:>", "silent", "sounding", "_", "go"]
    tiers = {"tx": [(text, i, i + 1) for i, text in enumerate(labels)]}
    tiers["silences"] = [("silent", 0, 1), ("sounding", 1, 2)]
    corpus = read(tmp_path, {"a.TextGrid": textgrid(tiers)})
    assert (texts(corpus), sum(entry.count for entry in corpus.skipped)) == (["sil vous", "go"], 8)
    words = [(text, i, i + 1) for i, text in enumerate(["silent", *"abcdefghijk"])]
    assert texts(read(tmp_path, {"a.TextGrid": textgrid({"tx": words})}))[0] == "silent"


def test_overlapping_speech_is_used_and_reported(tmp_path):
    first = [("long", 0, 5), ("touching", 5.97, 7), ("alone", 8, 9)]
    second = [("inside", 1, 2), ("inside too", 3, 4), ("before", 5, 6)]
    corpus = read(tmp_path, {"a.TextGrid": textgrid({"A": first, "B": second})}, tiers="*")
    text_by_id = {utterance.id: utterance.text for utterance in corpus.utterances}
    assert len(text_by_id) == 6
    assert [text_by_id[entry.id] for entry in corpus.warnings] == ["long", "inside", "inside too"]


def conversation(turns, gains, crosstalk, part=...):
    """Stereo noise for each (channel, start, end), which the other microphone picks up too."""
    random = np.random.default_rng(0)
    samples = random.normal(0, 1, (6 * 16_000, 2))
    for channel, start, end in turns:
        voice = random.normal(0, 1000, (16_000 * (end - start), 1))
        samples[16_000 * start : 16_000 * end] += voice * np.roll([1, crosstalk], channel)
    return encoded((samples * gains).astype(np.int16)[part])


def channels(corpus):
    return sorted((utterance.text, utterance.audio.channel) for utterance in corpus.utterances)


@pytest.mark.parametrize(
    ("turns", "gains", "crosstalk"),
    [
        ([(0, 0, 2), (1, 1, 3)], (1, 1), 0),
        ([(1, 0, 2), (0, 3, 5)], (1, 1), 0.2),  # The first tier is on the second channel.
        ([(0, 0, 2), (1, 3, 5)], (1, 0.1), 0.3),  # Both are louder on the first channel.
        ([(1, 0, 5), (0, 2, 3)], (1, 1), 0.1),  # The second never speaks alone.
        ([(0, 0, 1), (1, 2, 3), (0, 4, 5)], (1, 1), 0.1),
        ([(1, 0, 2), (1, 3, 5)], (1, 1), 0),
    ],
)
def test_each_tier_is_read_from_its_speakers_channel(tmp_path, turns, gains, crosstalk):
    tiers = {name: [(name, *turn[1:])] for name, turn in zip("ABC", turns, strict=False)}
    files = {"a.wav": conversation(turns, gains, crosstalk), "a.TextGrid": textgrid(tiers)}
    corpus = read(tmp_path, files, tiers="*", channel="each")
    assert channels(corpus) == [(name, turn[0]) for name, turn in zip("ABC", turns, strict=False)]
    assert corpus.warnings == corpus.problems == []
    if len(turns) == 2:
        assert channels(read(tmp_path, {}, tiers="B", channel="each")) == [("B", turns[1][0])]


def test_channels_that_cannot_be_measured_are_asked_for(tmp_path):
    tiers = {"A": [("a", 0, 2000)], "B": [("b", 0, 2000)]}
    files = {"talk.wav": conversation([(0, 0, 2), (1, 0, 2)], (1, 1), 0), "talk.eaf": eaf(tiers)}
    with pytest.raises(SonantError, match="NAME,channel=0"):
        read(tmp_path, files, tiers="*", channel="each")
    corpus = read(tmp_path, files, tiers=["A,channel=1", "B,channel=0"])
    assert (channels(corpus), corpus.warnings) == ([("a", 1), ("b", 0)], [])


def test_speakers_whom_both_microphones_hear_are_used_on_both(tmp_path):
    grid = textgrid({"A": [("a", 0, 2)], "B": [("b", 3, 5)]})
    files = {"a.wav": conversation([(0, 0, 2), (1, 3, 5)], (1, 1), 0.9), "a.TextGrid": grid}
    corpus = read(tmp_path, files, tiers="*", channel="each")
    assert channels(corpus) == [("a", 0), ("a", 1), ("b", 0), ("b", 1)]


def lapels(tiers, turns, gains=(1, 1), crosstalk=0.1):
    """A mono recording for each of two microphones. The second was started 0.5 s late."""
    rows = {
        name: [(name, 1000 * start, 1000 * end) for start, end in spans]
        for name, spans in tiers.items()
    }
    return {
        "left.wav": conversation(turns, gains, crosstalk, np.s_[:, 0]),
        "right.wav": conversation(turns, gains, crosstalk, np.s_[8000:, 1]),
        "talk.eaf": eaf(rows, ["left.wav", link("right.wav", -500)]),
    }


def cuts(corpus):
    return [
        (entry.text, entry.audio.source.path.stem, entry.audio.offset)
        for entry in corpus.utterances
    ]


@pytest.mark.parametrize(
    ("turns", "gains", "crosstalk"),
    [
        ([(0, 1, 2), (1, 3, 5)], (1, 1), 0.1),
        ([(1, 1, 3), (0, 2, 4)], (1, 1), 0.1),  # They overlap, and the first is on the second.
        ([(0, 1, 2), (1, 3, 5)], (1, 0.1), 0.3),  # Both are louder on the first.
        ([(0, 1, 5), (1, 2, 3)], (1, 1), 0.1),  # The second never speaks alone.
    ],
)
def test_each_speaker_is_cut_from_their_own_linked_recording(tmp_path, turns, gains, crosstalk):
    tiers = {"A": [turns[0][1:]], "B": [turns[1][1:]]}
    expected = [
        (name, ("left", "right")[side], start - side / 2)
        for name, (side, start, _) in zip("AB", turns, strict=True)
    ]
    corpus = read(tmp_path, lapels(tiers, turns, gains, crosstalk), tiers="*")
    assert cuts(corpus) == expected
    assert corpus.warnings == corpus.problems == corpus.skipped == []
    assert cuts(read(tmp_path, {}, tiers="B")) == expected[1:]


def test_a_tier_that_two_speakers_share_follows_each_to_their_recording(tmp_path):
    files = lapels({"tx": [(0, 4), (5, 6)]}, [(0, 0, 4), (1, 5, 6)])
    assert cuts(read(tmp_path, files)) == [("tx", "left", 0), ("tx", "right", 4.5)]


def test_recordings_that_cannot_be_told_apart_are_asked_for(tmp_path):
    files = lapels({"A": [(1, 2)], "B": [(1, 2)]}, [(0, 1, 2), (1, 1, 2)])
    with pytest.raises(SonantError, match="NAME,recording=FILE"):
        read(tmp_path, files, tiers="*")
    corpus = read(tmp_path, {}, tiers=["A,recording=Right.wav", "B,recording=l*"])
    assert (cuts(corpus), corpus.warnings) == ([("A", "right", 0.5), ("B", "left", 1)], [])
    with pytest.raises(SonantError, match=r"none of its recordings: left\.wav, right\.wav"):
        read(tmp_path, {}, tiers="A,recording=middle")


def test_a_microphone_that_is_missing_or_hears_everyone_is_pointed_out(tmp_path):
    files = lapels({"A": [(1, 2)], "B": [(3, 5)]}, [(0, 1, 2), (1, 3, 5)], crosstalk=0.9)
    corpus = read(tmp_path, files, tiers="*")
    assert ["about as loud" in entry.reason for entry in corpus.warnings] == [True, True]
    for content in (b"damaged", conversation([], (1, 1), 0, np.s_[:8000, 1])):
        assert (
            "right.wav is" in read(tmp_path, {"right.wav": content}, tiers="B").warnings[0].reason
        )
    (tmp_path / "right.wav").unlink()
    corpus = read(tmp_path, {}, tiers="B")
    assert ["right.wav is missing" in entry.reason for entry in corpus.warnings] == [True]
    assert read(tmp_path, {}, tiers="A,recording=left").warnings == []


def test_stm_channels_are_read_in_either_case_and_gaps_are_listed(tmp_path):
    lines = "t a s 0 1 one\nt b s 0 1 two\nt a gap 1 2 ignore_time_segment_in_scoring\n"
    corpus = read(tmp_path, {"t.wav": None, "t.stm": lines})
    assert (channels(corpus), len(corpus.skipped)) == ([("one", 0), ("two", 1)], 1)
    assert [parse_nist_channel(name) for name in ("A", "B", "1", "2")] == [0, 1, 0, 1]


def test_points_and_an_aligners_silences_are_listed(tmp_path):
    words = [("sil", 0, 1), ("a", 1, 2), ("", 2, 3)]
    grid = textgrid({"words": words, "phones": [("sil", 0, 1), ("A", 1, 2)], "tones": []}, False)
    grid = grid.replace('"IntervalTier"\n"tones"\n0\n9\n0', '"TextTier"\n"tones"\n0\n9\n1\n1\n"H"')
    corpus = read(tmp_path, {"a.TextGrid": grid})
    assert texts(corpus) == ["a"]
    assert {entry.reason: entry.count for entry in corpus.skipped} == {
        "the segment has no text.": 2,
        "it lies between the words.": 1,
        "the tier 'tones' was not chosen.": 1,
    }


def test_the_tiers_that_are_left_out_are_named_together(tmp_path):
    files = {"talk.eaf": DIALOGUE, "b.eaf": eaf({"Ben ": [("x", 0, 900)]}, ["b.wav"])}
    corpus = read(tmp_path, files, tiers="Ben")
    assert "only in 'Ben '." in corpus.problems[0].reason
    assert [(entry.reason, entry.count) for entry in corpus.skipped] == [
        ("the tiers 'Ana', 'Ana, in English' were not chosen.", 2)
    ]


def test_an_unusable_utterance_is_not_also_worth_a_look(tmp_path):
    grid = textgrid({"A": [("inside", 4, 6), ("beyond", 5, 60)]})
    corpus = read(tmp_path, {"a.wav": conversation([(0, 0, 6)], (1, 1), 0), "a.TextGrid": grid})
    findings = check_corpus(corpus, TextPolicy())
    assert [[entry.id for entry in listed] for listed in (findings.warnings, findings.errors)] == [
        ["a-0001"],
        ["a-0002"],
    ]


def test_a_run_of_format_version_1_reads_what_it_began_with(tmp_path):
    files = {
        "a.wav": conversation([(0, 0, 2), (1, 3, 5)], (1, 1), 0),
        "a.TextGrid": textgrid({"tx": [(r"\sw", 0, 2)], "ty": [("%ignore%", 3, 5)]}),
        "c.TextGrid": textgrid({"tx": [("sil", 0, 1), ("go", 1, 2), ("go", 1, 2)]}),
        "b.wav": None,
        "b.mp4": None,
        "b1.eaf": eaf({"tx": [("first", 0, 900)] * 2}, ["b.wav", "b.mp4"]),
        "b2.eaf": eaf({"tx": [("second", 1000, 1900)]}, ["b.wav"]),
    }
    options = {"tiers": "t?", "channel": "each"}
    assert texts(read(tmp_path, files, **options)) == ["ə", "first", "second", "go"]
    then = read_corpus(tmp_path, reading=ReadingV1(**options))
    assert texts(then)[:4] == [r"\sw", r"\sw", "%ignore%", "%ignore%"]
    assert texts(then)[4:] == ["first first", "sil", "go", "go", None]


def test_an_export_says_what_it_leaves_out(tmp_path, caplog):
    files = {"talk.wav": conversation([], (1, 1), 0), "talk.eaf": DIALOGUE}
    corpus = read(tmp_path / "in", files, tiers="type=speech")
    with caplog.at_level("INFO", "sonant"):
        assert export_corpus(corpus, "jsonl", tmp_path / "out.jsonl") == 2
    assert "the tier 'Ana, in English' was not chosen" in caplog.text


TIMES = st.sampled_from([-500, 0, 1000, 1010, 2000, 3000, "x"])
ROWS = st.lists(st.tuples(st.sampled_from(["a", "b", "%ignore%"]), TIMES, TIMES), max_size=4)


@settings(max_examples=60)
@given(st.lists(st.dictionaries(st.sampled_from(["tx", "ft"]), ROWS), max_size=3))
def test_every_annotation_is_used_or_listed(documents):
    # Annotations of a tier that chain their unaligned slots are one segment, so each has its own.
    def own_slots(rows):
        return [
            (text, f"{start}{' ' * i}", f"{' ' * (i + 1)}{end}")
            for i, (text, start, end) in enumerate(rows)
        ]

    documents = [
        {name: own_slots(rows) for name, rows in tiers.items()}
        for tiers in documents
        if any(tiers.values())
    ]
    files = {f"{number}.eaf": eaf(tiers) for number, tiers in enumerate(documents)}
    files |= {"talk.wav": None, "z.eaf": eaf({"tx": [("last", 8000, 9000)]})}
    with tempfile.TemporaryDirectory() as folder:
        corpus = read(Path(folder), files, tiers="tx")
    listed = sum(entry.count for entry in corpus.problems + corpus.skipped)
    written = sum(len(rows) for tiers in documents for rows in tiers.values())
    assert len(corpus.utterances) + listed == written + 1
    assert "%ignore%" not in texts(corpus)
