import gzip

import openpyxl
import pytest

from sonant.text.lexicon import read_lexicon
from sonant.text.normalizer import TextPolicy
from sonant.utils.errors import SonantError
from tests.helpers import real_data

EXPECTED = {"a": ["AH", "EY"], "gate": ["G EY T"]}


@pytest.fixture
def read(tmp_path):
    def read(content, policy=None, **options):
        path = tmp_path / "lexicon"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_lexicon(path, policy or TextPolicy(), **options)

    return read


LAYOUTS = {
    "cmudict 0.7b": ";;; # Comment, é\n;;;\nA  AH0\nA(1)  EY1\nGATE  G EY1 T\n",
    "cmudict.dict": "a AH0\na(2) EY1 # letter\ngate G EY1 T\n",
    "lexiconp": "a 0.4 EY\na 1.0 AH\ngate 1 G EY T\n",
    "lexiconp of ones": "a 1 AH\na 1 EY\ngate 1 G EY T\n",
    "wav2letter": "a\tAH |\na\tEY |\ngate\tG EY T |\n",
    "htk": "A [A] AH\nA(2) [A] EY\nGATE [GATE] G EY T\n",
    "one number": "a\t1e-3\tEY\na\t0.99\tAH\ngate\t1.0\tG EY T\n",
    "two numbers": "a 0.3 0.9 EY\na 0.99 0.1 AH\ngate 1.0 0.2 G EY T\n",
    "four numbers": "a\t0.3\t0.5\t1.04\t1.2\tEY\na\t1\t0\t2\t1\tAH\ngate\t1\t0.2\t1\t1\tG EY T\n",
    "numbers on some lines": "a\t0.3\t0.5\t1.04\t1.2\tEY\na\tAH\ngate 1 0.2 1 G EY T\n",
    "comments": "# Mine\na\tAH\t# the, article\n\n// More\na EY\n##\n  gate   G  EY T  \n",
    "header": "Word\tPronunciation\na\tAH\na\tEY\ngate G EY T\n",
    "header with spaces": "word phones\na AH\na EY\ngate G EY T\n",
    "stray tabs": "\ta AH\na EY\t\ngate G EY T\n",
    "empty first column": ",a,AH\n,a,EY\n,gate,G EY T\n",
    "csv": "a,AH\na, EY\n,\ngate,G EY T,\n",
    "quotes": '"a"\t"AH"\n"a"\t"EY"\n"gate"\t"G EY T"\n',
    "bars": "a|AH\na|EY\ngate|G EY T\n",
    "decimal commas": "sep=;\na;0,3;EY\na;1;AH\ngate;0,5;G EY T\n",
    "more columns": 'No,IPA,Gloss,Headword,Prob\n1,EY,A,a,0.1\n2,AH,"one, any",a\n3,G EY T,,gate',
    "a cell for each phone": "word,phones,,\na,AH,,\na,EY,,\ngate,G,EY,T\n",
    "slashes": "a\t/AH/\na\t/EY/\ngate\t[G EY T]\n",
    "compressed": gzip.compress("a,AH\na,EY\ngate,G EY T\n".encode("utf-16"), mtime=0),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_entries(read, caplog, layout):
    assert read(LAYOUTS[layout]) == read(LAYOUTS[layout], bare_words=True) == EXPECTED
    assert not caplog.text


def test_a_workbook_with_a_header_on_each_sheet(tmp_path):
    book = openpyxl.Workbook()
    for row in [["Word", "Weight", "Phones"], ["a", 0.25, "EY"], [], ["a", 1, "AH"]]:
        book.active.append(row)
    second_sheet = book.create_sheet("More")
    for row in [[None, "Pronunciation", "Word"], [None, "G EY T", "gate"]]:
        second_sheet.append(row)
    book.save(path := tmp_path / "words.xlsx")
    assert read_lexicon(path, TextPolicy()) == EXPECTED
    second_sheet.append([None, None, "shut"])
    book.save(path)
    with pytest.raises(SonantError, match="xlsx:More:3: 'shut' has no phones"):
        read_lexicon(path, TextPolicy())


@pytest.mark.parametrize(
    ("first", "listed"),
    [
        ("new york\tN UW Y AO R K", "several words, which each need their own entry (1): new york"),
        ("<UNK> SPN", "no word once they are normalised (1): <UNK>"),
        ("a. EY Z", "without its punctuation (1): a."),
        ("#shut SH AH T", "--alphabet does not list (1): #shut"),
        ("Slovo\tVýslovnost", "a title or a header (1): Slovo"),
        ("Made in May\nword\tphones", "above the header (1): Made"),
    ],
)
def test_what_is_left_out_is_listed_with_its_line(read, caplog, first, listed):
    assert read(f"{first}\na AH\na EY\ngate G EY T\nshy SH AY\ngo G OW\n") == EXPECTED | {
        "shy": ["SH AY"],
        "go": ["G OW"],
    }
    assert f"{listed} (line 1)" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a AH\nb\n", ":2: 'b' has no phones"),
        ("a\tAH\nb\tB IY\nnew york\t\n", ":3: 'new york' has no phones"),
        ("a,AH\nb,B IY\nnew york\n", ":3: 'new york' has no phones"),
        ("a 1.0 AH\nb 0.5\n", ":2: 'b' has no phones"),
        ("a AH\nb B IY 0.5\n", ":2: 'b' has the number 0.5 among its phones"),
        ("a AH\nnew york N UW Y AO R K\n", ":2: it is not clear whether 'york' is a phone"),
        ("a a\nsan luis s a n l w i s\n", ":2: it is not clear whether 'luis' is a phone"),
        ("a\tAH\ngate\tG EY T\tdoor\n", ":2: 'gate' has several columns"),
        ("gate,ɡeɪt,door\nshut,ʃʌt,close\n", ":1: 'gate' has several columns"),
        ("gate\t/ɡeɪt/\nopen\t/oʊpən/\n", ":1: 'ɡeɪt' would be a single phone"),
        ('a\tAH\nthe\t"DH AH\nDH IY"\n', ":2: a cell after 'the' has several lines"),
        ("a\tAH\nthe\tDH AH, DH IY\n", ":2: 'the' seems to have several pronunciations"),
        ("# Nothing yet\n", " has no words"),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(read, content, message):
    with pytest.raises(SonantError, match=f"lexicon{message}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("妈 m a1\n", {"妈": ["m a1"]}),
        ("中 zhong1\n文 wen2\n", {"中": ["zhong1"], "文": ["wen2"]}),
        ("œuf 9 f\nneuf n 9 f\n", {"œuf": ["9 f"], "neuf": ["n 9 f"]}),
        ("œuf 1.0 9 f\nneuf 1 n 9 f\n", {"œuf": ["9 f"], "neuf": ["n 9 f"]}),
        ("one 1 7 3\ntwo 1 4\n", {"one": ["1 7 3"], "two": ["1 4"]}),
    ],
)
def test_digits_can_be_tones_or_phones(read, content, expected):
    assert read(content) == expected


def test_a_probability_is_never_taken_for_a_missing_word(read, caplog):
    assert read("a,0.5,AH\n,0.2,EY\n") == {"a": ["AH"]}
    assert "(line 2)" in caplog.text


def test_a_hash_that_is_a_letter_starts_no_comment(read):
    assert read("#ab K a b\n", TextPolicy(alphabet=("#",))) == {"#ab": ["K a b"]}


def test_a_list_of_words_may_have_phrases_and_a_few_spellings(read):
    words = read("gate\nnew york\nok o k a y\nshut\n", bare_words=True)
    assert words == {"gate": [], "new": [], "york": [], "ok": ["o k a y"], "shut": []}


def test_an4s_lexicon_is_read_whole(caplog):
    lexicon = read_lexicon(path := real_data("an4/etc/an4.dic"), TextPolicy())
    assert sum(map(len, lexicon.values())) == len(path.read_text().splitlines())
    assert not caplog.text


def test_a_lexicon_that_is_read_twice_gives_its_warning_once(read, caplog):
    for _ in range(2):
        read("Made in May\nword\tphones\na AH\ngate G EY T\n")
    assert caplog.text.count("above the header") == 1
