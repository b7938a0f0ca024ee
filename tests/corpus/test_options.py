"""Where a corpus leaves something open, the message names the option that settles it."""

import numpy as np
import pytest

from sonant.audio.io import read_signal
from sonant.corpus.options import Reading
from sonant.corpus.reader import read_corpus
from sonant.corpus.utterance import TimedLabel
from sonant.utils.errors import SonantError
from tests.corpus import writers
from tests.corpus.folders import texts
from tests.corpus.writers import put


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("открой ворота", "cp1251"),
        ("Úžasný večer", "cp1250"),
        ("déjà vu", "cp1252"),
        ("門を開けて", "cp932"),
    ],
)
def test_a_code_page_must_be_named(tmp_path, text, encoding):
    data = put(tmp_path / "a.csv", f"path;text\na.wav;{text}\n", encoding)
    with pytest.raises(SonantError, match=r"a\.csv:2: this is not UTF-8 text.* --encoding"):
        texts(data)
    assert texts(data, encoding=encoding) == [text]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_no_byte_order_mark_must_be_named(tmp_path, encoding):
    data = put(tmp_path / "a.csv", "file_name,text\na.wav,открой\n", encoding)
    with pytest.raises(SonantError, match=r"a\.csv:1: .* --encoding utf-16"):
        texts(data)
    assert texts(data, encoding=encoding) == ["открой"]


def test_one_bad_byte_in_utf8_is_placed(tmp_path):
    data = put(tmp_path / "a.csv", "path,text\na.wav,éééé\n".encode() + b"b.wav,\xe9t\n")
    with pytest.raises(SonantError, match=r"a\.csv:3: "):
        texts(data)


@pytest.mark.parametrize(
    ("header", "column"),
    [("path,Satz,Deutsch", "satz"), ("path,sentence,transcript", "sentence"), ("", "2")],
)
def test_two_columns_that_could_be_the_transcript(tmp_path, header, column):
    data = put(tmp_path / "a.csv", f"{header}\na.wav,kia ora,hallo\n")
    with pytest.raises(SonantError, match="--column text="):
        texts(data)
    assert texts(data, columns={"text": column}) == ["kia ora"]
    assert texts(data, columns={"text": ""}) == [None]
    with pytest.raises(SonantError, match="no column 'other'"):
        texts(data, columns={"text": "other"})


def test_a_translation_column_is_never_taken_for_the_transcript(tmp_path):
    assert texts(put(tmp_path / "a.csv", "path,Translation\na.wav,hello\n")) == [None]


def test_elan_tiers_are_never_guessed(tmp_path):
    def referring(name, *values):
        cells = "".join(
            f'<ANNOTATION><REF_ANNOTATION ANNOTATION_ID="{name}{value}" ANNOTATION_REF="s1-1-1">'
            f"<ANNOTATION_VALUE>{value}</ANNOTATION_VALUE></REF_ANNOTATION></ANNOTATION>"
            for value in values
        )
        return f'<TIER TIER_ID="{name}" PARENT_REF="tx">{cells}</TIER>'

    writers.long_recording(tmp_path)
    put(
        tmp_path / "a.eaf", writers.elan_text(referring("en", "zero") + referring("mb", "nu", "ll"))
    )
    with pytest.raises(SonantError, match=r"(?s)--tier.*tx: Open the gate.*en: zero"):
        texts(tmp_path)
    assert texts(tmp_path, tiers="T*") == writers.TEXTS
    [joined] = read_corpus(tmp_path, reading=Reading(tiers="mb")).utterances
    assert (joined.text, joined.audio.offset, joined.audio.duration) == ("nu ll", 2, 1.5)
    with pytest.raises(SonantError, match="--tier fr: no file"):
        texts(tmp_path, tiers="fr")


def test_subtitles_in_two_languages_are_never_guessed(tmp_path):
    writers.long_recording(tmp_path)
    for language, text in (("en", "hello"), ("mi", "kia ora")):
        put(tmp_path / f"talk.{language}.srt", f"1\n00:00:01,000 --> 00:00:02,000\n{text}\n")
    with pytest.raises(SonantError, match="--tier"):
        texts(tmp_path)
    assert texts(tmp_path, tiers="mi") == ["kia ora"]


def test_an_aligners_words_are_joined_between_pauses(tmp_path):
    words = [("a", 1, 1.5), ("b", 1.5, 2), ("", 2, 3), ("c", 3, 4)]
    put(tmp_path / "a.TextGrid", writers.textgrid_text({"words": words, "phones": [("B", 1.5, 2)]}))
    first, second = read_corpus(tmp_path).utterances
    assert (first.text, second.text, first.timings["phones"]) == (
        "a b",
        "c",
        (TimedLabel(0.5, 1, "B"),),
    )


def test_timit_keeps_its_segmentations(tmp_path):
    utt = read_corpus(writers.timit(tmp_path), "train").utterances[0]
    assert utt.timings["phones"] == (TimedLabel(0, 0.15, "h#"), TimedLabel(0.15, 0.25, "ow"))
    assert (utt.label("phones"), utt.label("speaker"), utt.label("dialect")) == (
        "h# ow",
        "FABC0",
        "dr1",
    )


def test_common_voices_overlapping_table_is_read_only_on_request(tmp_path):
    writers.common_voice(tmp_path)
    assert [len(texts(f"{tmp_path}:{name}")) for name in ("train", "validated")] == [3, 4]


def test_a_folder_has_speakers_splits_and_strays(tmp_path):
    for name in ("train/s1/a.wav", "train/s1/a.txt", "test/b.mp3", "train/lost.txt"):
        put(tmp_path / name, "go")
    corpus = read_corpus(tmp_path)
    described = [(utt.id, utt.text, utt.split, utt.label("speaker")) for utt in corpus.utterances]
    assert described == [("test/b", None, "test", ""), ("train/s1/a", "go", "train", "s1")]
    assert [problem.id for problem in corpus.problems] == ["train/lost"]


def test_filtering_by_labels(tmp_path):
    data = put(tmp_path / "a.csv", "path,text,age,accent\na.wav,a,9,x\nb.wav,b,30,y\nc.wav,c,,z\n")
    assert texts(data, where="accent=x,z") == ["a", "c"]
    assert texts(data, where=["accent!=z", "age >= 18"]) == ["b"]
    for condition, message in [
        ("acent=x", "Did you mean 'accent'"),
        ("accent=w", "leaves no utterances"),
        ("accent>3", "not both numbers"),
        ("accent", "write it like"),
    ]:
        with pytest.raises(SonantError, match=message):
            texts(data, where=condition)


def test_channels_are_mixed_chosen_or_parted(tmp_path):
    left, right = writers.CLIPS[0], writers.CLIPS[1][:16_000]
    put(tmp_path / "call.wav", writers.encoded(np.stack([left, right], axis=1)))

    def heard(channel):
        utterances = read_corpus(tmp_path, reading=Reading(channel=channel)).utterances
        return {utt.id: (read_signal(utt.audio).samples * 32768).tolist() for utt in utterances}

    assert heard("mix") == {"call": ((left + right) / 2).tolist()}
    assert heard(1) == {"call": right.tolist()}
    assert heard("each") == {"call-0": left.tolist(), "call-1": right.tolist()}


def test_an_option_with_no_effect_is_pointed_out(tmp_path, caplog):
    texts(writers.sphinx(tmp_path), tiers="words")
    assert "--tier has no effect" in caplog.text


def test_a_speaker_column_is_never_taken_for_the_transcript(tmp_path):
    assert texts(put(tmp_path / "a.csv", "path,speaker\na.wav,kim\n")) == [None]


def test_in_a_tsv_a_quoted_line_break_is_told_from_a_loose_quote(tmp_path):
    content = 'path\ttext\na.wav\t"one\n\ntwo"\nb.wav\t"Wait, she said\nc.wav\tgo"\n'
    assert texts(put(tmp_path / "a.tsv", content)) == ["one\n\ntwo", '"Wait, she said', 'go"']


@pytest.mark.parametrize(
    "start", ["1200,5", "1.200,5", "1,200.5", "1\xa0200,5", "20:00.5", "１２００．５"]
)
def test_times_as_people_write_them(tmp_path, start):
    corpus = read_corpus(put(tmp_path / "a.csv", f"path;start;end\na.wav;{start};1300\nb.wav;;9"))
    assert [utt.audio.offset for utt in corpus.utterances] == [1200.5]
    assert "the start is ''" in corpus.problems[0].reason
