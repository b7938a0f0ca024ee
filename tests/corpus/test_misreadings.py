"""Tables and folders that could be read in a wrong way, and are read rightly or asked about."""

import json

import numpy as np
import pytest

from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.holdout import ValidationNovelty, hold_out
from sonant.corpus.options import Reading
from sonant.corpus.reader import find_unread_files, read_corpus
from sonant.corpus.tools.check import check_corpus
from sonant.text.normalizer import TextPolicy
from sonant.utils.errors import SonantError
from tests.corpus.annotating import read, texts
from tests.corpus.writers import RATE, encoded, put, table
from tests.helpers import utterance

WAV = encoded(np.random.default_rng(0).integers(-9000, 9000, 4 * RATE).astype("int16"))
SEGMENTS = [(0.5, 1.5, "kia ora"), (2.5, 1, "ka pai")]


def spans(corpus):
    return [(item.audio.offset, item.audio.duration, item.text) for item in corpus.utterances]


def paths(corpus, root):
    return [item.audio.source.path.relative_to(root).as_posix() for item in corpus.utterances]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".txt", ".Table"])
@pytest.mark.parametrize(
    "content",
    [
        "tmin,tier,text,tmax\n0.5,tx,kia ora,2\n2.5,tx,ka pai,3.5\n",
        "line\ttmin\ttext\ttmax\n1\t0.5\tkia ora\t2\n2\t2.5\tka pai\t3.5\n",
        "Tale, May\n\nText;Onset;Offset;Gloss\nkia ora;0,5;2;hello\nka pai;2,5;3,5;good\n",
        'Speaker,Start (ms),Duration (ms),Māori\nKim,500,1500,"kia ora"\nBo,2500,1000,ka pai',
    ],
)
def test_a_table_of_times_that_is_named_after_a_recording(tmp_path, content, suffix):
    assert spans(read(tmp_path, {"a.wav": None, f"a{suffix}": content})) == SEGMENTS
    assert spans(read_corpus(tmp_path / f"a{suffix}")) == SEGMENTS


def test_a_transcript_that_looks_like_such_a_header(tmp_path):
    assert texts(read(tmp_path, {"a.wav": None, "a.txt": "start, stop\n"})) == ["start, stop"]


def test_the_tiers_of_such_a_table_are_not_guessed(tmp_path):
    files = {"a.wav": None, "a.csv": "tmin,tier,text,tmax\n0,mi,kia ora,2\n0,en,hello,2\n"}
    with pytest.raises(SonantError, match="--tier"):
        read(tmp_path, files)
    assert texts(read(tmp_path, files, tiers="mi")) == ["kia ora"]


def test_such_a_table_beside_other_transcripts_is_read_on_request(tmp_path):
    files = {"a.wav": None, "a.txt": "kia ora", "a.csv": "start,end,text\n0,1,kia\n1,2,ora\n"}
    assert texts(corpus := read(tmp_path, files)) == ["kia ora"]
    assert "--transcript-suffix .csv" in find_unread_files(corpus).problems[0].reason
    assert texts(read(tmp_path, files, transcript_suffix=".csv")) == ["kia", "ora"]


def test_a_table_of_times_may_name_its_recordings_without_their_suffix(tmp_path):
    put(tmp_path / "b.wav", b"")
    data = put(tmp_path / "a.csv", "Datei,start,end,text\nb,0,1,go\n")
    assert paths(read_corpus(data), tmp_path) == ["b.wav"]


@pytest.mark.parametrize(
    "content",
    [
        "de,à,texte\n0.5,2.0,oui\n2.5,3.5,non\n",
        "von;bis;Satz\n500;2000;ja\n2500;3500;nein\n",
        "Kim 0:00:01 0:00:02 yes\nBo 0:00:03 0:00:04 no\n",
        '{"text": "go"}',
        '<?xml version="1.0"?><text>go</text>',
    ],
)
def test_times_and_markup_never_become_a_plain_transcript(tmp_path, content):
    files = {"a.wav": None, "a.dat": content, "b.wav": None, "b.dat": "1 2 3\nat 10:30 or 11:45"}
    corpus = read(tmp_path, files, transcript_suffix=".dat")
    assert texts(corpus) == ["1 2 3 at 10:30 or 11:45"]
    assert ["times or markup" in problem.reason for problem in corpus.problems] == [True]
    unread = find_unread_files(read_corpus(tmp_path)).problems
    assert ["--transcript-suffix" in problem.reason for problem in unread] == [False, True]


def test_columns_with_unknown_names_that_could_be_times(tmp_path):
    content = "file,alku,loppu,text\na.wav,0.5,2,kia ora\nb.wav,2.5,3.5,ka pai\n"
    files = {"a.wav": WAV, "b.wav": WAV, "metadata.csv": content}
    with pytest.raises(SonantError, match='--column "start=alku" --column "end=loppu"'):
        read(tmp_path, files)
    assert spans(read(tmp_path, files, columns={"start": "alku", "end": "loppu"})) == SEGMENTS
    assert spans(read(tmp_path, files, columns={"start": ""}))[1] == (0, None, "ka pai")
    assert len(read_corpus(tmp_path, reading=ReadingV1()).utterances) == 2
    with pytest.raises(SonantError, match="start_ms and end_ms"):
        read(tmp_path, {"metadata.csv": "file,text,von,bis\na.wav,x,0,900\nb.wav,y,1200,3900\n"})


@pytest.mark.parametrize(
    ("first", "second"),
    [("30,2019", "41,2021"), ("1,2", "1,2"), ("3,1", "0,2"), ("1.5,40", "2,33")],
)
def test_numbers_that_cannot_be_times_are_labels(tmp_path, first, second):
    content = f"file,text,x,y\na.wav,go,{first}\nb.wav,stop,{second}\n"
    corpus = read(tmp_path, {"a.wav": WAV, "b.wav": WAV, "metadata.csv": content})
    assert texts(corpus) == ["go", "stop"]


@pytest.mark.parametrize("more", ["", ",duration"])
def test_an_offset_beside_an_onset_is_the_end(tmp_path, more):
    rows = [
        f"a.wav,{start},{start + length},{text}" + f",{length}" * bool(more)
        for start, length, text in SEGMENTS
    ]
    data = put(tmp_path / "a.csv", [f"file,onset,offset,text{more}", *rows])
    assert spans(read_corpus(data)) == SEGMENTS


def test_milliseconds_that_were_taken_for_seconds_are_named_as_the_cause(tmp_path):
    corpus = read(tmp_path, {"a.wav": WAV, "metadata.csv": "file,start,end,text\na.wav,5,900,go"})
    assert "start_ms and end_ms" in check_corpus(corpus, TextPolicy()).errors[0].reason


@pytest.mark.parametrize(
    ("content", "kept"),
    [
        ("file,text,gloss,notes\na.wav,hoa,friend,\nb.wav,yes, friend,ae hoa\n", 1),
        ("file,text,speaker\na.wav,go,kim\nb.wav,stop, 5 times\n", 1),
        ("file,text,speaker,notes\na.wav,go,kim,\nb.wav,stop,now,kim\n", 1),
        ("file,text,speaker,notes\na.wav,go,kim,\nb.wav,stop,bo,\nc.wav,no,bo,kim\n", 3),
        ("file,text,speaker,addressee\na.wav,go,kim,\nb.wav,stop,bo,kim\n", 2),
        ("file,text,place,notes\na.wav,go,home,\nb.wav,no,home,\nc.wav,stop, home,\n", 3),
    ],
)
def test_a_shifted_row_that_is_no_longer_than_the_others(tmp_path, content, kept):
    corpus = read_corpus(put(tmp_path / "a.csv", content))
    assert (len(corpus.utterances), len(corpus.problems)) == (kept, content.count(".wav") - kept)


@pytest.mark.parametrize("old", ["C:\\Users\\Kim\\field\\", "/no/such/field/"])
def test_absolute_paths_from_another_computer(tmp_path, old):
    names = ["kim/1.wav", "bo/1.wav", "1.wav", "gone/1.wav"]
    rows = [f"{old}{name.replace('/', old[-1])},go" for name in names]
    files = dict.fromkeys(names[:3]) | {"metadata.csv": "\n".join(["file,text", *rows])}
    corpus = read(tmp_path, files)
    assert paths(corpus, tmp_path)[:3] == names[:3]
    assert not corpus.utterances[3].audio.source.find()


def test_a_missing_windows_path_is_shown_as_it_was_written(tmp_path):
    corpus = read_corpus(put(tmp_path / "a.csv", "file,text\nC:\\no\\a.wav,go"))
    assert str(corpus.utterances[0].audio.source) == "C:\\no\\a.wav"


def test_label_studio_as_csv_and_on_windows(tmp_path):
    regions = [
        {"start": start, "end": start + length, "labels": ["Speech"]}
        for start, length, _ in SEGMENTS
    ]
    rows = [
        ["annotation_id", "annotator", "audio", "id", "labels", "lead_time", "transcription"],
        [1, 1, "/data/upload/1/1a2b3c4d-a.wav", 1, json.dumps(regions), 3, '["kia ora","ka pai"]'],
        [2, 1, "/data/local-files/?d=field%5Cday%5Cb.wav", 2, "", 3, '{"text": ["go", "on"]}'],
        [3, 1, "/data/upload/1/1a2b3c4e-c.wav", 3, "", 3, "[noise] stop"],
        ["", "", "/data/upload/1/1a2b3c4f-d.wav", 4, "", "", ""],
    ]
    corpus = read(tmp_path, dict.fromkeys(["a.wav", "day/b.wav", "c.wav"]) | {"p.csv": table(rows)})
    assert spans(corpus) == [*SEGMENTS, (0, None, "go on"), (0, None, "[noise] stop")]
    assert paths(corpus, tmp_path) == ["a.wav", "a.wav", "day/b.wav", "c.wav"]
    assert (corpus.problems, len(corpus.skipped)) == ([], 1)


def test_openslr_line_indexes_beside_their_unpacked_archives(tmp_path):
    files = {"line_index_male.tsv": 'm_1_1\t"Go, Kim\n', "line_index_female.tsv": "f_2_1\tstop\n"}
    corpus = read(tmp_path, files | dict.fromkeys(["xx_male/m_1_1.wav", "xx_f/wavs/f_2_1.wav"]))
    assert texts(read_corpus(tmp_path, "train")) == ["stop", '"Go, Kim']
    assert paths(corpus, tmp_path) == ["xx_f/wavs/f_2_1.wav", "xx_male/m_1_1.wav"]


def test_a_negated_word_does_not_give_a_split_its_purpose(tmp_path):
    rows = [f"{name}.wav,{name},{name}" for name in ("train_no_dev", "not_train", "dev", "NO-test")]
    data = put(tmp_path / "a.csv", ["file,text,split", *rows])
    assert texts(read_corpus(data, "train")) == ["train_no_dev"]
    assert texts(read_corpus(data, "valid")) == ["dev"]
    assert "not_train" in [warning.split for warning in read_corpus(data).warnings]
    assert texts(read_corpus(data, "test", Reading(splits={"test": "not_train"}))) == ["not_train"]
    assert texts(read_corpus(data, "train", reading=ReadingV1())) == ["not_train"]


def test_parallel_folders_with_different_texts_are_not_chosen_between(tmp_path):
    files = {"audio/a.wav": None, "maori/a.txt": "kia ora", "other/a.txt": "Kia ora"}
    assert len(read(tmp_path, files).utterances) == 1
    with pytest.raises(SonantError, match="may be a translation"):
        read(tmp_path, {"other/a.txt": "hello"})
    assert texts(read_corpus(tmp_path, reading=ReadingV1())) == ["hello"]
    assert texts(read(tmp_path, {"audio/a.txt": "kia ora"})) == ["kia ora"]


def test_a_transcript_that_cannot_be_read_counts_once(tmp_path):
    corpus = read(tmp_path, {"a.wav": WAV, "a.txt": "go", "b.wav": WAV, "b.txt": b"caf\xe9"})
    report = check_corpus(corpus, TextPolicy())
    assert (len(report.usable), ["UTF-8" in error.reason for error in report.errors]) == (1, [True])
    assert "Read from files that end in .txt (1)." in report.notes


def test_the_documents_of_timit_are_not_unread_transcripts(tmp_path):
    files = {"DOC/PROMPTS.TXT": "; prompts\nGo home. (sa1)\nStop it. (sx2)\n"}
    for name in ("TRAIN/DR1/FAB0/SA1", "TEST/DR1/MCD0/SX2"):
        files |= {f"{name}.WAV": None, f"{name}.PHN": "0 99 g", f"{name}.TXT": "0 99 Go."}
    unread = find_unread_files(read(tmp_path, files))
    assert (unread.problems, unread.others) == ([], [])


@pytest.mark.parametrize("label", [None, "speaker"])
def test_the_spellings_of_one_speaker_are_held_out_together(label):
    forms = (str.lower, str.upper, "{} ".format)
    speakers = [form(f"name{number}") for number in range(8) for form in forms]
    clips = [
        utterance(f"u{n}", f"line{n} of{n}", f"{n}.wav", speaker=speakers[n % 24])
        for n in range(240)
    ]
    split = hold_out(clips, label=label)
    training, held_out = (
        {item.label("speaker").strip().lower() for item in side}
        for side in (split.training, split.validation)
    )
    assert held_out
    assert training.isdisjoint(held_out)
    assert ValidationNovelty.measure(clips[1:2], clips[:1]).has_new_speakers is False
