import csv
import itertools
import json

import pytest
import soundfile

from sonant.corpus.reader import read_corpus
from tests.helpers import random_sentences, speak, speak_long, write_text


@pytest.fixture
def talk(tmp_path):
    samples, starts = speak_long(sentences := random_sentences(40, seed=2), pause=0.6)
    soundfile.write(tmp_path / "talk.flac", samples, 16_000)
    return sentences, starts


def test_words_keep_their_writing_and_get_their_times(sonant, trained, talk, tmp_path):
    sentences, starts = talk
    lines = [f"— “{' '.join(sentence).capitalize()}!” [door slams]" for sentence in sentences]
    status, out, _ = sonant(
        "align", trained.path, "talk.flac", write_text(tmp_path / "t.txt", *lines)
    )
    record = json.loads(out)
    assert (status, record["mismatches"]) == (0, [])
    assert [word["start"] for word in record["words"]] == pytest.approx(starts, abs=0.25)
    for word in record["words"]:
        assert word["word"] == record["text"][slice(*word["place"])]
        assert (
            "".join(token["word"] for token in word["tokens"]) == word["word"].strip("“!”").lower()
        )


@pytest.mark.parametrize("suffix", ["TextGrid", "eaf", "srt", "vtt"])
def test_what_is_written_can_be_read_as_a_corpus(sonant, trained, talk, tmp_path, suffix):
    text = " ".join(itertools.chain(*talk[0]))
    assert sonant("align", trained.path, "talk.flac", text, "--out", f"talk.{suffix}")[0] == 0
    assert " ".join(utt.text for utt in read_corpus(tmp_path, None).utterances) == text
    assert sonant("align", trained.path, "talk.flac", text, "--out", f"talk.{suffix}")[0] == 2


def test_subtitles_keep_a_word_that_cannot_be_spelt(sonant, trained):
    soundfile.write("a.wav", speak("ab dc cad"), 16_000)
    status, out, err = sonant("align", trained.path, "a.wav", "1 ab 23 cad", "--format", "srt")
    assert (status, "\n1 ab 23 cad\n" in out, "cannot be spelt (2): 1, 23" in err) == (
        0,
        True,
        True,
    )


def test_subtitles_can_be_the_text(sonant, trained, talk):
    sonant("transcribe", trained.path, "talk.flac", "--out", "talk.srt")
    out = sonant("align", trained.path, "talk.flac", "talk.srt", "--format", "ctm", "--tokens")[1]
    assert [line.split()[4] for line in out.splitlines()] == [*"".join(itertools.chain(*talk[0]))]


def test_cutting_leaves_out_what_does_not_match(sonant, trained, talk, tmp_path):
    lines = [" ".join(sentence).upper() + "." for sentence in talk[0]]
    lines[5], lines[20:24] = "dcdcdc 1984 cbcb", []
    lines[30:30] = ["dcb dcb dcb"] * 20
    write_text(tmp_path / "talk.txt", *lines)
    status, out, err = sonant("align", trained.path, tmp_path, "--cut", "clips")
    assert (status, out, "Cut " in err) == (0, "", True)
    rows = list(csv.DictReader((tmp_path / "clips/metadata.csv").open()))
    whole, spoken = (
        soundfile.read("talk.flac")[0],
        list(zip(itertools.chain(*talk[0]), talk[1], strict=True)),
    )
    for row in rows:
        samples, start = soundfile.read(f"clips/{row['file_name']}")[0], float(row["cut_at"])
        inside = [
            word for word, time in spoken if 0 < time + 0.06 - start < len(samples) / 16_000 <= 15
        ]
        assert row["text"].replace(".", "") == " ".join(inside).upper()
        assert (samples == whole[round(start * 16_000) :][: len(samples)]).all()
    assert sum(len(row["text"].split()) for row in rows) > 0.7 * len(spoken)
    assert json.loads(sonant("data", "check", "clips", "--json")[1])["utterances"] == len(rows)


def test_a_corpus_is_aligned_past_its_bad_entries(sonant, trained, tmp_path):
    for name, text in {"one": "ab cad", "two": "?", "six": "да", "ten": "dc"}.items():
        soundfile.write(f"{name}.wav", speak("ab cad" if name == "one" else "dc"), 16_000)
        write_text(tmp_path / f"{name}.txt", text)
    status, out, err = sonant("align", trained.path, ".", "--format", "ctm")
    assert [line.split()[::4] for line in out.splitlines()] == [
        ["one", "ab"],
        ["one", "cad"],
        ["ten", "dc"],
    ]
    assert (status, "2 of the 4 inputs could not be aligned" in err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("talk.flac", "has no transcript"),
        ("talk.flac absent.txt", "absent.txt does not exist"),
        ("talk.flac talk.flac", "is a recording"),
        (". ab", "is not a recording"),
        ("talk.flac ab --tokens", "is for --format ctm"),
        ("talk.flac ab --out a.srt --format ctm", "not a name for"),
        ("talk.flac ab --out a.txt", "must be one of"),
        ("talk.flac ab --cut .", "not an empty folder"),
        ("talk.flac dcdcdcbcbcbc --cut clips", "nothing to cut"),
    ],
)
def test_a_mistake_exits_2_with_a_message(sonant, trained, talk, arguments, message):
    status, out, err = sonant("align", trained.path, *arguments.split())
    assert (status, out, message in err) == (2, "", True)
