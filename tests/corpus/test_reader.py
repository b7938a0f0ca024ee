"""Every row, annotation and transcript-like file is either used or listed with a reason."""

import random
from pathlib import Path

import pytest

from sonant.audio.io import AudioSpan
from sonant.corpus.annotations.readers import ANNOTATION_FORMATS, detect_annotation_format
from sonant.corpus.formats.base import CorpusFormat
from sonant.corpus.options import Reading
from sonant.corpus.reader import find_unread_files, read_corpus
from sonant.corpus.tools.check import check_corpus
from sonant.corpus.utterance import Problem, Utterance, count_entries, summarize_problems
from sonant.text.normalizer import TextPolicy
from sonant.utils.errors import SonantError
from tests.corpus import writers
from tests.corpus.annotating import textgrid
from tests.corpus.damaged import DAMAGEABLE, FLAWS, Row
from tests.corpus.folders import WAV, lay_out, texts
from tests.corpus.writers import put
from tests.helpers import ROOT


def random_rows(seed):
    """Most rows are intact. Any row may be damaged, the first and the last too."""
    generator = random.Random(seed)
    flaws = [None] * 7 + generator.choices(FLAWS, k=generator.randint(1, 4))
    generator.shuffle(flaws)
    rows = []
    for number, flaw in enumerate(flaws):
        rows += [Row(number), Row(number, flaw)] if flaw == "repeated" else [Row(number, flaw)]
    return rows


def assert_accounted_for(root, name, seed):
    DAMAGEABLE[name](root, rows := random_rows(seed))
    report = check_corpus(read_corpus(root), TextPolicy())
    listed = report.errors + report.skipped
    assert len(report.usable) + count_entries(listed) == len(rows), (rows, listed)
    intact = {row.text for row in rows if not row.flaw}
    assert {utterance.text for utterance, _ in report.usable} == intact, (rows, listed)
    assert all(problem.where.startswith(str(root)) and problem.reason for problem in listed)
    assert report.unread == []


@pytest.mark.parametrize("name", DAMAGEABLE)
def test_entries_in_equal_entries_used_and_listed(tmp_path, name):
    for attempt in range(3):
        assert_accounted_for(tmp_path / f"c{attempt}", name, f"{name} {attempt}")


def test_that_property_covers_every_format_and_reader(tmp_path):
    formats, readers = set(), set()
    for name, write in DAMAGEABLE.items():
        write(tmp_path / name, [Row(0), Row(1)])
        formats.add(read_corpus(tmp_path / name).format)
        readers.update(
            detect_annotation_format(file, False) for file in (tmp_path / name).glob("*.*")
        )
    built_in = [
        known for known in CorpusFormat.registry if type(known).__module__.startswith("sonant.")
    ]
    assert {known.name for known in built_in} <= formats
    assert set(ANNOTATION_FORMATS) <= readers


# Each would make a format of its own, were it alone. `{0}` is the name of one of the recordings.
STRAYS = {
    "labs/{0}.phn": "0 1600 sil\n1600 2400 t\n",
    "old/x-1.trans.txt": "gone OPEN IT\n",
    "etc/db.fileids": "{0}\n",
    "wav.scp": "{0} /gone/{0}.wav\n",
    "manifest.csv": "name,village\nAna,North\nBo,South\n",
    "metadata.xlsx": "{0}.wav",
    "manifest.json": '{{"sources": ["the archive"], "recordings": 3}}',
    "dev.tsv": "client_id\tpath\tsentence\nc\tgone.mp3\tgo\n",
    "utt_spk_text.tsv": "gone\ts\tgo\n",
    "extra/redo.lst": "gone gone.wav 500 go\n",
    "extra/gone.srt": "1\n00:00:01,000 --> 00:00:02,000\ngo\n",
    "{0}.trn": "go on",
    "{0}.docx": "PK\x03\x04\0\0\0\0",
}
HOSTS = ["table", "kaldi", "librispeech", "sphinx", "same_name_transcripts", "elan", "lhotse_cut"]


@pytest.mark.parametrize("host", HOSTS)
def test_a_stray_file_never_decides_the_format_and_is_always_named(tmp_path, host):
    rows = [Row(number) for number in range(4)]
    DAMAGEABLE[host](tmp_path, rows)
    clean, recording = read_corpus(tmp_path), next(tmp_path.rglob("*.wav")).stem
    for name, content in STRAYS.items():
        if (stray := tmp_path / name.format(recording)).exists():
            continue
        put(stray, content.format(recording))
        report = check_corpus(read_corpus(tmp_path), TextPolicy())
        assert [item.text for item, _ in report.usable] == [row.text for row in rows], name
        assert report.format == clean.format, name
        locations = [problem.where for problem in report.errors + report.unread]
        assert stray.name in " ".join(locations + report.notes), name
        stray.unlink()


def unread(data, **options):
    problems = find_unread_files(read_corpus(data, None, Reading(**options))).problems
    return {Path(problem.where).name: problem.reason for problem in problems}


THREE = dict.fromkeys(["a.wav", "b.wav", "c.wav"])
TABLE = "file,text\na.wav,x\nb.wav,y\nc.wav,z\n"


def test_one_transcript_does_not_hide_a_table(tmp_path):
    lay_out(tmp_path, THREE | {"list.csv": TABLE, "a.txt": "a note"})
    assert (texts(tmp_path), list(unread(tmp_path))) == (["x", "y", "z"], ["a.txt"])


def test_a_stray_does_not_hide_untranscribed_recordings(tmp_path):
    lay_out(tmp_path, THREE | {"labs/a.phn": "0 9 sil"})
    assert texts(tmp_path) == [None] * 3


def test_a_catalogue_of_recordings_does_not_hide_their_annotations(tmp_path):
    cue = "1\n00:00:00,000 --> 00:00:01,000\n"
    catalogue = "file,place,genre\na.wav,the ford,a story\nb.wav,the mill,a song\n"
    lay_out(tmp_path, THREE | {"metadata.csv": catalogue, "a.srt": f"{cue}x", "b.srt": f"{cue}y"})
    assert (texts(tmp_path), list(unread(tmp_path))) == (["x", "y", None], ["metadata.csv"])


def test_a_table_that_needs_an_option_is_not_passed_over(tmp_path):
    asks = "file,text,transcript\na.wav,x,X\n"
    lay_out(tmp_path, THREE | {"metadata.csv": asks, "old/metadata.csv": TABLE, "a.txt": "a note"})
    with pytest.raises(SonantError, match="--column text="):
        texts(tmp_path)


def test_a_table_with_splits_is_kept_although_it_lists_few_recordings(tmp_path):
    files = {f"{name}.wav": None for name in "abcde"} | {f"{name}.txt": "x" for name in "abcde"}
    lay_out(tmp_path, files | {"metadata.csv": "file,text,split\na.wav,x,train\nb.wav,y,test\n"})
    assert texts(tmp_path, "train") == ["x"]


def test_a_corpus_below_the_nearest_is_named(tmp_path):
    lay_out(tmp_path, THREE | {"list.csv": TABLE, "more/new/metadata.csv": "file,text\nd.wav,w"})
    assert "a corpus of its own" in unread(tmp_path)["metadata.csv"]


def test_a_loose_table_that_cannot_be_read_costs_only_itself(tmp_path):
    lay_out(tmp_path, THREE | {"list.csv": TABLE, "todo.csv": "file,text,sentence\na.wav,x,y"})
    corpus = read_corpus(tmp_path)
    assert len(corpus.utterances) == 3
    assert [problem.where for problem in corpus.problems] == [f"{tmp_path / 'todo.csv'}:1"]


def test_files_that_hold_no_transcripts_are_no_problem(tmp_path):
    others = {
        "README.md": "See a.wav\n",
        "LICENSE.TXT": "CC0",
        "a.pfsx": "<preferences/>",
        "b.npy": b"\x93NUMPY\0\0\0\0",
        "speakers.csv": "name,age\nAna,40\n",
    }
    files = find_unread_files(read_corpus(lay_out(tmp_path, THREE | {"list.csv": TABLE} | others)))
    assert (files.problems, files.others) == ([], [str(tmp_path / "speakers.csv")])


@pytest.mark.parametrize("name", ["nemo_text_files", "common_voice", "timit", "kaldi_conversions"])
def test_the_files_that_a_format_reads_or_knows_are_no_problem(tmp_path, name):
    writers.WRITERS[name](tmp_path)
    files = find_unread_files(read_corpus(tmp_path))
    assert (files.problems, files.others) == ([], [])
    assert [Path(item.where).name for item in files.skipped] == ["validated.tsv"] * (
        "voice" in name
    )


@pytest.mark.parametrize("suffix", [".xyz", ".Orth", ".normalized.txt", "_tx.txt", ".wav.trn"])
def test_the_option_that_is_suggested_reads_transcripts_with_any_suffix(tmp_path, suffix):
    lay_out(tmp_path, THREE | {f"{name}{suffix}": name * 2 for name in "abc"})
    report = check_corpus(read_corpus(tmp_path), TextPolicy())
    [reason] = {problem.reason for problem in report.unread + report.errors}
    suggested = reason.partition("--transcript-suffix")[2].strip(" =").removesuffix(".")
    assert texts(tmp_path, transcript_suffix=suggested) == ["aa", "bb", "cc"]
    assert texts(tmp_path / "b.wav", transcript_suffix=suggested) == ["bb"]
    assert unread(tmp_path, transcript_suffix=suggested) == {}


def test_a_translation_never_stands_in_for_a_missing_transcript(tmp_path):
    lay_out(tmp_path, THREE | {"a.tx": "x", "b.tx": "y", "b.txt": "yes", "c.txt": "no"})
    corpus = read_corpus(tmp_path, reading=Reading(transcript_suffix="tx"))
    assert [item.text for item in corpus.utterances] == ["x", "y", None]
    assert [Path(item.where).name for item in corpus.skipped] == ["b.txt", "c.txt"]


def test_a_transcript_that_another_replaces_is_listed(tmp_path):
    cue = "1\n00:00:00,000 --> 00:00:01,000\nz"
    files = {"a.lab": "x", "a.txt": "X", "b.lab": "y", "b.txt": "no", "c.srt": cue, "c.txt": "z"}
    corpus = read_corpus(lay_out(tmp_path, THREE | files))
    assert sorted(item.text for item in corpus.utterances) == ["x", "y", "z"]
    assert sorted(Path(item.where).name for item in corpus.skipped) == ["a.txt", "b.txt", "c.txt"]
    assert [problem.id for problem in corpus.warnings] == ["b"]


def test_members_of_a_shard_that_are_not_read_are_listed(tmp_path):
    members = [("a.wav", WAV), ("a.trn", b"x"), ("b.wav", WAV), ("b.lab", b"y"), ("b.txt", b"y")]
    corpus = read_corpus(writers.shard(tmp_path / "all.tar", members))
    listed = [problem.where.rpartition(":")[2] for problem in corpus.problems + corpus.skipped]
    assert listed == ["a.trn", "b.lab"]


def test_the_history_of_a_corrections_folder_is_no_corpus():
    assert unread(ROOT / "tests/fixtures/corrections-v1") == {}


def test_a_plug_in_that_opens_its_own_files_has_read_them(tmp_path, monkeypatch):
    monkeypatch.setattr(CorpusFormat, "registry", list(CorpusFormat.registry))

    class Own(CorpusFormat):
        name = "own"

        def detect(self, path):
            return (path / "a.own").exists()

        def read(self, path, reading):
            for file in path.glob("*.own"):
                audio = AudioSpan.of(file.with_suffix(".wav"))
                yield Utterance(file.stem, audio, file.read_text(), where=f"{file}, record 1")

    lay_out(tmp_path, THREE | {"a.own": "x", "b.own": "y", "c.trn": "z"})
    assert list(unread(tmp_path)) == ["c.trn"]


def test_a_summary_is_short_and_its_counts_add_up():
    problems = [Problem(f"u{n}", f"a.csv:{n}", f"/my clips/u{n}.wav is gone.") for n in range(900)]
    problems += [Problem("", f"{n}.eaf", "its tier was not chosen.", count=40) for n in range(50)]
    problems += [Problem("", "b.csv", f"odd {chr(ord('a') + n)}.") for n in range(26)]
    lines = list(summarize_problems(problems, 3))
    counts = [line.removeprefix("  … and").split()[0] for line in lines if line[6] != " "]
    assert sum(int(count.replace(",", "")) for count in counts) == count_entries(problems)
    assert (counts[:2], len(lines) < 30) == (["2,000", "900"], True)
    assert any("897 more" in line for line in lines)


def test_an_annotation_file_with_another_suffix_is_not_taken_for_plain_text(tmp_path):
    grid = textgrid({"speech": [("go", 0, 1)]})
    lay_out(tmp_path, {"a.wav": None, "a.tg": grid})
    assert unread(tmp_path)["a.tg"].endswith("--transcript-suffix .tg.")
    assert texts(tmp_path, transcript_suffix=".tg") == ["go"]
