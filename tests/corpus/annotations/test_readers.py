"""Audacity's labels, CHAT, Transcriber and ELAN's tab-delimited export."""

import itertools

import pytest
from hypothesis import given

from sonant.audio.io import read_signal
from sonant.corpus.annotations.chat_stm_trs import strip_chat_codes
from sonant.corpus.options import Reading
from sonant.corpus.reader import read_corpus
from sonant.utils.errors import SonantError
from tests.corpus.test_robustness import EDITS, damaged
from tests.corpus.writers import put


def read(folder, name, content, encoding="utf-8", **options):
    put(folder / "talk.wav", b"")
    put(folder / name, content, encoding)
    return read_corpus(folder, reading=Reading(**options))


def spans(corpus):
    audio = [(item.audio, item.text) for item in corpus.utterances]
    return [(span.offset, round(span.offset + span.duration, 6), text) for span, text in audio]


def speakers(corpus):
    return [item.label("speaker") for item in corpus.utterances]


def recordings(corpus):
    return [item.audio.source.path.name for item in corpus.utterances]


def reasons(corpus):
    return {problem.where.rpartition(":")[2]: problem.reason for problem in corpus.problems}


def test_audacity_labels_with_points_frequencies_and_decimal_commas(tmp_path):
    lines = ["0,500000\t2,250000\t3 gates", "\\\t100,0\t4000,0", "3.0\t3.0\there", "4\t5\t007", "x"]
    corpus = read(tmp_path, "talk_labels.txt", "\r\n".join(lines))
    assert spans(corpus) == [(0.5, 2.25, "3 gates"), (4, 5, "007")]
    assert recordings(corpus) == ["talk.wav"] * 2
    assert reasons(corpus).keys() == {"3", "5"}
    assert "point" in reasons(corpus)["3"]


@pytest.mark.parametrize(
    "content",
    [
        "Labels, May\n\n0.5\t2.0\tyes, go",
        "Start (s)\tEnd (s)\tLabel\n5e-1\t2\tyes, go",
        '"0.5"\t"2.0"\t"yes, go"',
        '0.5,2.0,"yes, go"',
        "0,5;2;yes, go",
        "０．５\t２．０\tyes, go",
        "０.５,２.０,yes, go",
        "tx\t\t０．５\t２．０\tyes, go",
        "tx\t\t００：００：００．５\t００：００：０２．０\tyes, go",
        "tx\t\t５００\t２０００\tyes, go",
        "0.500000    2.000000    yes, go",
        "Exported\tMay\n\ntx\t\t0.5\t2.0\tyes, go",
        '"tx"\t""\t"0.5"\t"2.0"\t"yes, go"',
        'tx,,0.5,2,"yes, go"',
        "tx;;0,5;2;yes, go",
        "Exported\tMay\nBegin Time - msec\tEnd Time - msec\ttx\n500\t2000\tyes, go",
    ],
)
def test_times_never_become_text_when_a_file_is_saved_again(tmp_path, content):
    corpus = read(tmp_path, "talk.txt", content)
    assert (spans(corpus), corpus.problems) == ([(0.5, 2, "yes, go")], [])


@pytest.mark.parametrize("header", ["start,end,file,text", "start\tend\tfile\ttext"])
def test_a_table_that_begins_with_times_is_not_a_label_file(tmp_path, header):
    row = "0.5,2.0,talk,go".replace(",", header[5])
    assert spans(read(tmp_path, "list.txt", [header, row])) == [(0.5, 2, "go")]


def test_two_label_tracks_over_the_same_audio_must_be_chosen_from(tmp_path):
    lines = ["1.0\t2.0\tkia ora", "3.0\t4.0\tāe", "1.0\t2.0\thello", "3.0\t4.0\tyes"]
    with pytest.raises(SonantError, match="--tier"):
        read(tmp_path, "talk.txt", lines)
    assert spans(read(tmp_path, "talk.txt", lines, tiers="track 1"))[1] == (3, 4, "āe")
    assert len(read(tmp_path, "talk.txt", lines[1::-1]).utterances) == 2


@pytest.mark.parametrize("order", ["aab", "abb", "aba", "abab"])
def test_a_repeated_label_is_used_once_and_is_no_second_track(tmp_path, order):
    lines = {"a": "1.0\t2.0\tkia ora", "b": "3.0\t4.0\tāe"}
    corpus = read(tmp_path, "talk.txt", [lines[key] for key in order])
    assert spans(corpus) == [(1, 2, "kia ora"), (3, 4, "āe")]
    assert (len(corpus.skipped), corpus.warnings) == (len(order) - 2, [])


def test_labels_that_name_no_recording_are_told_to(tmp_path):
    corpus = read(tmp_path, "Label Track.txt", "0.5\t2.0\tgo")
    with pytest.raises(SonantError, match="give the transcript the name of its recording"):
        read_signal(corpus.utterances[0].audio)


@pytest.mark.parametrize("text", ["1 2 3 go", "12\tmonkeys", "10:30 is late", "hi - pal, come in"])
def test_a_transcript_that_begins_with_numbers_is_not_a_label_file(tmp_path, text):
    [item] = read(tmp_path, "talk.txt", text).utterances
    assert (item.text, item.audio.duration) == (text, None)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("<I want> [/] I want &-um a &+c cookie .", "I want I want um a c cookie"),
        ("he goed [: went] [* m] (be)cause 0it broke ! [+ bch]", "he goed cause broke"),
        (
            "+< ice+cream , Santa_Claus doggie@c hola@s:spa$n +...",
            "ice cream Santa Claus doggie hola",
        ),
        ("no [x 3] <go on> [x 2] [=! cries] ?", "no no no go on go on"),
        ("&=laughs well (.) so (1:02.5) &*MOT:mm &{l=sings la &}l=sings .", "well so la"),
        ("ba:nana rhi^no ↑yes ⌈2 no ⌉2 ‡ °soft°", "ba:nana rhino yes no soft"),
        ("xxx ka'a ʔaː yyy@a www .", "xxx ka'a ʔaː xxx xxx"),
        ("0 [=! nods] .", ""),
    ],
)
def test_chat_codes_leave_what_was_said(line, words):
    assert strip_chat_codes(line) == words


CHAT = """@UTF8
@Begin
@Participants:\tCHI Ana Target_Child,
\tMOT Mother
@Media:\ttalk, audio
*CHI:\topen the
\tgate . \x15500_2250\x15
%eng:\tplease open it
@Comment:\tthey go outside
*MOT:\twait \x153000_3500\x15 now go . \x154000_5000\x15 [+ bch]
*MOT:\tnot linked .
a stray line
@End
"""


def test_chat_speakers_bullets_and_continued_lines(tmp_path):
    corpus = read(tmp_path, "session.cha", CHAT)
    assert spans(corpus) == [(0.5, 2.25, "open the gate"), (3, 3.5, "wait"), (4, 5, "now go")]
    assert (speakers(corpus), recordings(corpus)[0]) == (["Ana", "MOT", "MOT"], "talk.wav")
    assert reasons(corpus).keys() == {"11", "12"}
    translated = read(tmp_path, "session.cha", CHAT, tiers="%eng")
    assert spans(translated) == [(0.5, 2.25, "please open it")]


@pytest.mark.parametrize(
    ("lines", "first"),
    [
        (["no: a ba::nana so:", "no banana", "no"], "no a banana so"),
        (["ma:ta ka: ki:wa", "ma:ta ka:", "mata"], "ma:ta ka: ki:wa"),
    ],
)
def test_a_chat_colon_stays_where_the_corpus_spells_with_it(tmp_path, lines, first):
    for i, line in enumerate(lines):
        chat = f"@Begin\n@Media:\ttalk\n*A:\t{line} . \x15{i}000_{i}900\x15"
        corpus = read(tmp_path, f"{i}.cha", chat)
    assert corpus.utterances[0].text == first


def test_an_older_chat_bullet_names_the_recording(tmp_path):
    corpus = read(tmp_path, "old.cha", '@Begin\n*A:\tgo . \x15%snd:"talk"_100_900\x15\n@End')
    assert (spans(corpus), recordings(corpus)) == ([(0.1, 0.9, "go")], ["talk.wav"])


TRANSCRIBER = """<?xml version="1.0" encoding="ISO-8859-2"?>
<!DOCTYPE Trans SYSTEM "trans-14.dtd">
<Trans audio_filename="talk"><Speakers>
<Speaker id="spk1" name="Jiří"/><Speaker id="spk2" name="Eva"/></Speakers>
<Episode><Section type="report" startTime="0" endTime="9">
<Turn speaker="spk1" startTime="0" endTime="4">
<Sync time="0"/>
<Sync time="0.5"/>
děkuji
<Event desc="b" type="noise" extent="instantaneous"/>
<Comment desc="quietly"/>přijdu
<Sync time="2.25"/>
<Event desc="pi" type="pronounce"/>večer
</Turn>
<Turn speaker="spk2 spk1" startTime="4" endTime="6"><Sync time="4"/>
<Who nb="1"/>ano
<Who nb="2"/>ne
</Turn>
<Turn startTime="6" endTime="soon">lost</Turn>
</Section></Episode></Trans>
"""


@pytest.mark.parametrize("encoding", ["iso-8859-2", "utf-8", "utf-16"])
def test_transcriber_turns_in_the_declared_encoding_or_saved_again(tmp_path, encoding):
    corpus = read(tmp_path, "session.trs", TRANSCRIBER, encoding)
    assert sorted(zip(spans(corpus), speakers(corpus), strict=True)) == [
        ((0.5, 2.25, "děkuji přijdu"), "Jiří"),
        ((2.25, 4, "xxx večer"), "Jiří"),
        ((4, 6, "ano"), "Eva"),
        ((4, 6, "ne"), "Jiří"),
    ]
    assert [problem.text for problem in corpus.problems] == ["lost"]


TIME_FORMATS = {
    "hh:mm:ss.ms": lambda ms: f"00:{ms // 60000:02}:{ms % 60000 / 1000:06.3f}",
    "ss.msec": lambda ms: str(ms / 1000),
    "msec": str,
    "PAL": lambda ms: f"00:{ms // 60000:02}:{ms // 1000 % 60:02}:{ms % 1000 // 40:02}",
}
ANNOTATIONS = [
    (520, 2000, '"Wait, she said'),
    (3000, 4200, "1200"),
    (61_000, 62_480, "yes, go, go"),
]
EXPECTED = [(start / 1000, end / 1000, text) for start, end, text in ANNOTATIONS]
CHOICES = [names for n in (1, 2, 4) for names in itertools.combinations(TIME_FORMATS, n)]


def time_cells(start, end, formats, groups):
    times = [start, end, end - start][:groups]
    return [TIME_FORMATS[name](time) for time in times for name in formats]


@pytest.mark.parametrize("groups", [2, 3])
@pytest.mark.parametrize("names", [["tx", "Kim"], ["tx", ""], ["tx", "01"], ["tx"]])
def test_an_elan_export_with_no_header_in_any_time_formats(tmp_path, names, groups):
    for formats in CHOICES:
        rows = [
            [*names, *time_cells(*times, formats, groups), text] for *times, text in ANNOTATIONS
        ]
        lines = list(map("\t".join, rows))
        if formats == ("PAL",):
            with pytest.raises(SonantError, match="count frames"):
                read_corpus(put(tmp_path / "talk.txt", lines))
        else:
            corpus = read(tmp_path, "talk.txt", lines)
            assert (spans(corpus), speakers(corpus)[0]) == (EXPECTED, "".join(names[1:])), formats


@pytest.mark.parametrize(
    "names", [("Begin Time", "End Time", "Duration"), ("Temps de départ", "temps de fin")]
)
def test_an_elan_export_with_a_column_for_each_tier(tmp_path, names):
    for formats in CHOICES:
        header = [*(f"{name} - {kind}" for name in names for kind in formats), "tx", "en"]
        rows = [
            [*time_cells(*times, formats, len(names)), text, ""] for *times, text in ANNOTATIONS
        ]
        rows[0][-1] = "wait"
        lines = ['"#file:///C:/gone/talk.wav -- offset: 0"', *map("\t".join, [header, *rows])]
        corpus = read(tmp_path, "export.txt", lines, tiers="tx")
        assert (spans(corpus), recordings(corpus)[0]) == (EXPECTED, "talk.wav"), formats
    with pytest.raises(SonantError, match="--tier"):
        read(tmp_path, "export.txt", lines)


@pytest.mark.parametrize(
    "content",
    [
        "tx\t\t1.0\t2.0\tgo\ttalk.eaf\t/gone/talk.eaf\ntx\t\t1.0\t2.0\tstop\tb.eaf\t/gone/b.eaf",
        '"#talk.eaf"\ntx\t\t1.0\t2.0\tgo\n\n"#b.eaf"\ntx\t\t1.0\t2.0\tstop',
        '"tx","",1.0,2.0,"go","talk.eaf"\n"tx","",1.0,2.0,"stop","b.eaf"',
        "Begin Time - msec\tDuration - msec\ttx\tFile\n"
        "1000\t1000\tgo\ttalk.wav\n1000\t1000\tstop\tb.wav",
        "Begin Time - ss.msec;End Time - ss.msec;tx;File\ntalk.eaf\n1,0;2;go\nb.eaf\n1;2;stop",
    ],
)
def test_an_elan_export_of_several_files(tmp_path, content):
    put(tmp_path / "b.wav", b"")
    corpus = read(tmp_path, "all.csv", content)
    spans_by_recording = dict(zip(recordings(corpus), spans(corpus), strict=True))
    assert spans_by_recording == {"talk.wav": (1, 2, "go"), "b.wav": (1, 2, "stop")}


def test_an_elan_export_whose_first_row_is_cut_short(tmp_path):
    rows = ["tx\t0.5\t1.0\t", "tx\t\t2.0\t3.0\t1.0\tgo", "tx\t\t4.0\t5.0\t1.0\ton"]
    corpus = read(tmp_path, "talk.txt", rows)
    assert (spans(corpus), list(reasons(corpus))) == ([(2, 3, "go"), (4, 5, "on")], ["1"])


def test_a_sentence_that_elan_repeats_for_each_word_is_one_utterance(tmp_path):
    rows = [
        "Begin Time - msec\tEnd Time - msec\ttx\twd",
        "0\t400\tgo on\tgo",
        "400\t900\tgo on\ton",
    ]
    assert spans(read(tmp_path, "talk.txt", rows, tiers="tx")) == [(0, 0.9, "go on")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('"#file:///talk.wav -- offset: 250"\n\ntx\t\t1.0\t2.0\tgo', "does not say whether"),
        ("tx\t\t10.0\t2.0\tgo\ntx\t\t20.0\t1.5\tstop", "lacks a begin or an end"),
        ("Begin Time - msec\ttx\n100\tgo", "lacks a begin or an end"),
    ],
)
def test_an_elan_export_whose_times_are_in_doubt_is_refused(tmp_path, content, cause):
    with pytest.raises(SonantError, match=cause):
        read_corpus(put(tmp_path / "talk.txt", content))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.cha", CHAT),
        ("a.trs", TRANSCRIBER),
        ("a.txt", "0.5\t2.0\tgo\n\\\t1.0\t9.0\n3.0\t4.0\ton\n"),
        ("a.txt", '"#a.wav -- offset: 0"\ntx\tKim\t1.0\t1000\t2.5\t2500\tgo\ta.eaf\n'),
        ("a.txt", "Begin Time - msec\tEnd Time - PAL\ttx\tFile\n0\t00:00:01:05\tgo\ta.eaf\n"),
    ],
    ids=["chat", "transcriber", "audacity", "export", "export with a header"],
)
def test_a_damaged_file_gives_utterances_or_a_message_that_names_it(tmp_path, name, content):
    @given(EDITS)
    def check(edits):
        path = put(tmp_path / name, damaged(content.encode(), edits))
        try:
            assert read_corpus(path).utterances
        except SonantError as error:
            assert str(path) in str(error)

    check()
