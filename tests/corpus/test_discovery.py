"""Layouts in which utterances could be lost, or test data trained on, without a word."""

import json

import pytest

from sonant.audio.io import read_signal
from sonant.corpus.reader import read_corpus
from sonant.corpus.tools.check import check_corpus
from sonant.corpus.tools.export import export_corpus
from sonant.text.normalizer import TextPolicy
from sonant.utils.errors import SonantError
from tests.corpus import writers
from tests.corpus.folders import WAV, lay_out, texts
from tests.corpus.writers import put


def table(text):
    return f"path,text\na.wav,{text}\n"


@pytest.mark.parametrize(
    "files",
    [
        {"train/list.csv": table("x"), "test/list.csv": table("y")},
        {"en/train/s1/metadata.csv": table("x"), "en/test/metadata.csv": table("y")},
        {"train/metadata.csv": table("x"), "test/deeper/metadata.csv": table("y")},
        {"metadata.csv": table("x"), "test.csv": table("y")},
        {"metadata.csv": "path,text\ndata/train/a.wav,x\ndata/test/a.wav,y\n"},
        {"a.csv": "path,text,split\na.wav,x,Train\nb.wav,y,TEST\n"},
        {
            **{f"etc/db_{name}_clean.fileids": "a" for name in ("train", "test")},
            "etc/db_train_clean.transcription": "x (a)",
            "etc/db_test_clean.transcription": "y (a)",
        },
    ],
)
def test_test_data_is_kept_from_training(tmp_path, files):
    lay_out(tmp_path, files)
    assert (texts(tmp_path, "train"), texts(tmp_path, "test")) == (["x"], ["y"])


@pytest.mark.parametrize(
    "files",
    [
        {"en/train/metadata.csv": table("x"), "fr/train/metadata.csv": table("y")},
        {"a.csv": "path,text,split\na.wav,x,train\nb.wav,y,Train\n"},
        {
            "a.wav": None,
            "a.txt": "x",
            "b.wav": None,
            "b.txt": "y",
            "todo.csv": "file,status\na.wav,ok",
        },
        {"wav/p/a.wav": None, "wav/q/a.wav": None, "txt/p/a.txt": "x", "txt/q/a.txt": "y"},
        {"audio/1/a.wav": None, "audio/2/b.wav": None, "transcripts.txt": "a x\nb.wav y\n"},
        {"a.wav": None, "a.lab": "0 250000 x", "b.wav": None, "b.lab": "0.0 1.5 y"},
        {"media/a.wav": None, "subs/a.srt": "1\n0:00,0 --> 0:01,0\nx\n\n2\n0:01,0 --> 0:02,0\ny"},
        {"a.jsonl": '{"path": "a.wav", "label": "x"}\n{"path": "b.wav", "label": "y"}'},
        {"a.csv": "file,words,Orthography\na.wav,1,x\nb.wav,1,y\n"},
        {"metadata.csv": "a|x\nb|y\n", "wavs/b.wav": None},
        {
            "a.vtt": "WEBVTT\n\n00:00.000 --> 00:02.000\n \n<00:00:00.500><c>x</c>\n\n"
            "00:02.000 --> 00:02.010\nx\n \n\n00:02.010 --> 00:04.000\nx\n<00:00:03.000><c>y</c>\n"
        },
    ],
)
def test_nothing_is_lost_or_misread(tmp_path, files):
    assert texts(lay_out(tmp_path, files), "train") == ["x", "y"]


@pytest.mark.parametrize(
    ("header", "times"),
    [("Begin Time,End Time", "2,3"), ("start,stop", "2,3"), ("start_ms,end (ms)", "2000,3000")],
)
def test_other_names_for_times(tmp_path, header, times):
    [utt] = read_corpus(put(tmp_path / "a.csv", f"file,text,{header}\na.wav,x,{times}")).utterances
    assert (utt.audio.offset, utt.audio.duration) == (2, 1)


def test_half_a_pair_of_times_is_asked_about(tmp_path):
    data = put(tmp_path / "a.csv", "file,text,Start,Ende\na.wav,x,2,3")
    with pytest.raises(SonantError, match='--column "end=Ende"'):
        texts(data)
    assert texts(data, columns={"end": "Ende"}) == ["x"]


def test_files_with_one_tier_each_must_agree(tmp_path):
    cue = "1\n0:00,0 --> 0:01,0\n"
    lay_out(tmp_path, {"a.wav": None, "b.wav": None, "a.mi.srt": f"{cue}x", "b.en.srt": f"{cue}y"})
    with pytest.raises(SonantError, match="different tiers"):
        texts(tmp_path)
    assert texts(tmp_path, tiers="*") == ["x", "y"]


def test_the_check_notes_recordings_that_nothing_lists(tmp_path):
    lay_out(tmp_path, {"list.csv": table("x"), "a.wav": None, "new/b.wav": None})
    notes = check_corpus(read_corpus(tmp_path), TextPolicy()).notes
    assert [note.split()[-1] for note in notes] == ["list.csv.", "new/b.wav."]


def test_a_sample_with_two_texts_is_reported_and_audio_is_told_by_content(tmp_path):
    members = [
        ("a.wav", WAV),
        ("a.en.txt", b"x"),
        ("a.mi.txt", b"y"),
        ("b.audio", WAV),
        ("b.txt", b"z"),
    ]
    corpus = read_corpus(writers.shard(tmp_path / "a.tar", members))
    assert ([utt.text for utt in corpus.utterances], corpus.problems[0].id) == (["z"], "a")


def test_a_tarred_nemo_set(tmp_path):
    writers.shard(tmp_path / "audio_0.tar", [("_data_a.wav", WAV)])
    rows = [{"audio_filepath": name, "text": "x"} for name in ("_data_a.wav", "_data_a-sub1.wav")]
    put(tmp_path / "tarred_audio_manifest.json", map(json.dumps, rows))
    assert [read_signal(utt.audio).seconds for utt in read_corpus(tmp_path).utterances] == [1, 1]


def test_a_kaldi_export_sorts_alike_by_id_and_by_speaker(tmp_path):
    rows = "id,path,text,speaker\n1,a.wav,x,s2\n2,a.wav,y,s1\n"
    export_corpus(
        read_corpus(lay_out(tmp_path, {"a.wav": None, "a.csv": rows})), "kaldi", tmp_path / "k"
    )
    assert (tmp_path / "k/utt2spk").read_text() == "s1-2 s1\ns2-1 s2\n"
    assert [utt.id for utt in read_corpus(tmp_path / "k").utterances] == ["2", "1"]


def test_one_recording_is_a_corpus_and_two_of_one_name_are_both_kept(tmp_path):
    lay_out(tmp_path, {"a.wav": None, "a.mp3": None, "a.txt": "x", "b.wav": None})
    assert texts(tmp_path / "a.wav") == ["x"]
    assert [utt.id for utt in read_corpus(tmp_path).utterances] == ["a.mp3", "a.wav", "b"]
