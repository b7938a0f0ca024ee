"""Tables as people save them: no row shifts, vanishes or gets a guessed transcript."""

import csv
import json

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.options import Reading
from sonant.corpus.reader import read_corpus
from sonant.utils.errors import SonantError
from sonant.utils.spreadsheets import read_rows
from tests.corpus.folders import texts
from tests.corpus.writers import put, table


def lines_reported(corpus):
    return [int(problem.where.rpartition(":")[2]) for problem in corpus.problems]


SENTENCES = st.lists(
    st.text("ab ,;|'\"\t\n", min_size=1, max_size=12).map(str.strip).filter(bool),
    min_size=1,
    max_size=4,
)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "top", [[["file", "text"]], [["Made in May, by us"], [], ["path", "text"]]]
)
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path, delimiter, top):
    @given(SENTENCES, st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    def check(sentences, quoting):
        if delimiter in "\t|":  # There, a delimiter on a cell's later line shows a loose quote.
            sentences = [text.replace("\n", " ") for text in sentences]
        rows = [[f"{number}.wav", text] for number, text in enumerate(sentences)]
        data = put(tmp_path / "a.csv", table([*top, *rows], delimiter, quoting=quoting))
        assert texts(data) == sentences

    check()


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "sentences", [["a, b, c", "d, e, f"], ["'a'ole 'oe'", "'ae', ka'a"], ["a; b", "c; d"]]
)
def test_punctuation_is_not_taken_for_the_dialect_of_a_table_with_no_header(
    tmp_path, delimiter, sentences
):
    rows = [[f"{number}.wav", text] for number, text in enumerate(sentences)]
    assert texts(put(tmp_path / "a.csv", table(rows, delimiter))) == sentences


@pytest.mark.parametrize(
    "content",
    [
        "file,text,speaker,notes\na.wav,go,kim,loud\nb.wav,stop, now,kim,\n",
        "file,text,speaker,notes\na.wav,go,kim,loud\nb.wav,1,5,kim,\n",
        "file,text,speaker,notes,,\na.wav,go,kim,loud,,\nb.wav,stop,now,kim,,,\n",
        "file,text,speaker,notes\na.wav,go,kim,loud,\nb.wav,stop,now,kim,,\n",
        "file,text,speaker,notes\na.wav,go,kim\nb.wav,stop, now,kim\n",
        "file,text,speaker\na.wav,go,kim\nb.wav,stop, now\n",
        "file,notes,text,speaker\na.wav,loud,go\nb.wav,loud, far,stop\n",
        "file,notes,text\na.wav,loud,go\nb.wav,loud, far,\n",
        "file;text;speaker;notes\na.wav;go;kim;\nb.wav;stop; now;kim;\n",
        "file\ttext\tspeaker\tnotes\na.wav\tgo\tkim\t\nb.wav\tstop\tnow\tkim\t\n",
        "file,text,start,end,notes\na.wav,go,0,1,\nb.wav,stop,1,2,5,\n",
    ],
)
def test_a_delimiter_in_unquoted_text_never_shifts_a_row_unnoticed(tmp_path, content):
    corpus = read_corpus(put(tmp_path / "a.csv", content))
    assert ([item.text for item in corpus.utterances], lines_reported(corpus)) == (["go"], [3])


@pytest.mark.parametrize(
    "content",
    [
        "file,text,speaker\na.wav,go,kim,\nb.wav,stop,bo,\n",
        "file, text, speaker\na.wav, go, kim\nb.wav, stop, bo\n",
        "file,text,speaker\na.wav, go, kim\nb.wav,stop,bo\n",
        "file,text,speaker\na.wav,go,kim\nb.wav,stop, kim\n",
        "file,text,speaker,notes\na.wav, go\nb.wav,stop,bo\n",
        'file,text,speaker\na.wav,"go" ,kim\nb.wav,"stop", bo\n',
        "file,text\na.wav,go,,\nb.wav,stop\n",
    ],
)
def test_spare_delimiters_and_spaces_are_not_shifts(tmp_path, content):
    assert texts(put(tmp_path / "a.csv", content)) == ["go", "stop"]


def test_a_column_with_an_unknown_name_is_not_taken_for_the_transcript(tmp_path):
    data = put(tmp_path / "a.csv", "file_name,location\na.wav,kitchen\n")
    with pytest.raises(SonantError, match=r"a\.csv:1: .*'kitchen'.*--column \"text=location\""):
        texts(data)
    assert texts(data, columns={"text": "location"}) == ["kitchen"]
    assert read_corpus(data, reading=Reading(columns={"text": ""})).utterances[0].labels == {
        "location": "kitchen"
    }


def test_the_table_of_a_version_1_run_reads_as_it_did(tmp_path):
    data = put(tmp_path / "a.csv", "file,Kichwa,speaker\na.wav,ari,kim\nb.wav,mana, mana,\n")
    corpus = read_corpus(data, reading=ReadingV1.from_reading(Reading()))
    assert [item.text for item in corpus.utterances] == ["ari", "mana"]


@pytest.mark.parametrize("heading", ["Transcripción", "Orthography", "Satz", "Текст", "raw_text"])
def test_the_only_column_that_is_called_something_like_a_transcript(tmp_path, heading):
    assert texts(put(tmp_path / "a.csv", f"file,{heading},gender\na.wav,go,f\n")) == ["go"]


def test_rows_that_are_no_utterances_are_listed(tmp_path):
    content = "Datei,Satz\n,lost\n\nDatei,Satz\na.wav,go\nTotal,\n"
    corpus = read_corpus(put(tmp_path / "a.csv", content))
    assert [problem.where[-1] for problem in corpus.skipped + corpus.problems] == ["1", "2", "6"]
    corpus = read_corpus(put(tmp_path / "b.csv", "file,words\ngone,stop\na.wav,go\n"))
    assert [item.text for item in corpus.utterances] == ["stop", "go"]


def test_a_sheet_with_no_recordings_is_listed_with_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in [["To do"], [], ["ask Kim"]]:
        book.active.append(row)
    sheet = book.create_sheet("clips")
    sheet.append(["file", "text"])
    sheet.append(["a.wav", "go"])
    book.save(tmp_path / "a.xlsx")
    corpus = read_corpus(tmp_path / "a.xlsx")
    assert (len(corpus.utterances), [problem.count for problem in corpus.skipped]) == (1, [2])


def test_a_speaker_with_a_decomposed_accent_is_the_same_speaker(tmp_path):
    data = put(tmp_path / "a.csv", "file,text,speaker\na.wav,x,Jose\u0301\nb.wav,y,Jos\xe9\n")
    assert {item.label("speaker") for item in read_corpus(data).utterances} == {"Jos\xe9"}


@pytest.mark.parametrize(
    ("unit", "times"),
    [("msec", "2000,3000"), ("ss.msec", "2.0,3.0"), ("hh:mm:ss.ms", "00:00:02.000,00:00:03.000")],
)
def test_the_unit_in_a_heading_is_obeyed(tmp_path, unit, times):
    content = f"file,text,Start - {unit},Stop - {unit}\na.wav,x,{times}"
    [item] = read_corpus(put(tmp_path / "a.csv", content)).utterances
    assert (item.audio.offset, item.audio.duration) == (2, 1)


def test_a_json_array_on_one_line_may_be_longer_than_a_line(tmp_path):
    rows = [{"path": f"{number}.wav", "text": "go " * 100} for number in range(4000)]
    corpus = read_corpus(put(tmp_path / "a.json", json.dumps([*rows, {"text": "lost"}])))
    assert len(corpus.utterances) == 4000
    assert corpus.problems[0].where.endswith("a.json:1, item 4001")


def test_comments_around_an_indented_json_array(tmp_path):
    content = json.dumps([{"path": "a.wav", "text": "# go"}], indent=1)
    assert texts(put(tmp_path / "a.json", f"// May\n```json\n{content}\n```")) == ["# go"]


@pytest.mark.parametrize("start", ["", "sep=;\n", "My words, May\n\n"])
def test_the_rows_of_any_table(tmp_path, start):
    path = put(tmp_path / "a.csv", f'{start}\'ae;ʔ a e\n;\n"a;b"; x, y \n')
    assert [cells for _, cells in read_rows(path)][-2:] == [["'ae", "ʔ a e"], ["a;b", "x, y"]]
