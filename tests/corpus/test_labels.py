"""Speakers, folders and times, as a corpus's layout gives them."""

import pytest
import soundfile

from sonant import Reading, SonantError
from sonant.corpus.reader import read_corpus
from tests.helpers import speak, write_table, write_text


def write_clips(root, paths):
    for path in (root / name for name in paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path.with_suffix(".wav"), speak("a"), 16_000)
        write_text(path.with_suffix(".txt"), "a")
    return root


@pytest.mark.parametrize(
    ("pattern", "speakers"),
    [
        ("{n}/{n}", {""}),
        ("Chapter{group}/{n}/{n}", {""}),
        ("clips/utt_{n:03}/audio", {""}),
        ("batch-{group}/{n}", {""}),
        ("{name}/{n}/clip", {"ana", "ben"}),
        ("{name}/take{n}/wav/clip", {"ana", "ben"}),
        ("{name}/{n}", {"ana", "ben"}),
        ("p22{group}/{n}", {"p220", "p221"}),
        ("1{group}/{n}", {""}),
        ("2023-05-0{group}/{n}", {""}),
    ],
)
def test_numbered_clip_folders_are_not_speakers(tmp_path, pattern, speakers):
    names = [pattern.format(n=n, group=n % 2, name=("ana", "ben")[n % 2]) for n in range(6)]
    utterances = read_corpus(write_clips(tmp_path, names)).utterances
    assert {utterance.label("speaker") for utterance in utterances} == speakers


@pytest.mark.parametrize(
    ("condition", "numbers"),
    [
        ("folder=north", "0123"),
        ("folder=north/hunt", "01"),
        ("folder=hunt", "0145"),
        ("folder!=north,hunt", "67"),
        ("recording=3,6", "36"),
    ],
)
def test_folders_and_recordings_can_be_chosen(tmp_path, condition, numbers):
    folders = [
        f"{village}/{story}" for village in ("north", "south") for story in ("hunt", "hunter")
    ]
    write_clips(tmp_path, [f"{folders[n // 2]}/{n}/{n}" for n in range(8)])
    chosen = read_corpus(tmp_path, None, Reading(where=[condition])).utterances
    assert "".join(utterance.id[-1] for utterance in chosen) == numbers


@pytest.mark.parametrize(
    ("conditions", "texts"),
    [
        (["offset<300"], "abw"),
        (["offset>=100", "end<=302"], "b"),
        (["duration<1"], "w"),
        (["duration>2.5"], "c"),
    ],
)
def test_times_can_be_chosen(tmp_path, conditions, texts):
    write_clips(tmp_path, ["whole"])
    rows = [("long.wav", "a", 0, 2), ("long.wav", "b", 299.5, 2.5), ("long.wav", "c", 300, 3)]
    rows.append(("whole.wav", "w", "", ""))
    names = "file_name", "text", "offset", "duration"
    write_table(
        table := tmp_path / "list.csv", [dict(zip(names, row, strict=True)) for row in rows]
    )
    chosen = read_corpus(table, None, Reading(where=conditions)).utterances
    assert "".join(utterance.text for utterance in chosen) == texts


def test_a_mistaken_label_names_the_derived_ones(tmp_path):
    with pytest.raises(SonantError, match="Did you mean 'offset'"):
        read_corpus(write_clips(tmp_path, ["a"]), None, Reading(where=["ofset<3"]))
