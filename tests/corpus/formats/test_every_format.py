import json

import kaldiio
import lhotse
import numpy as np
import pytest

from sonant.audio.io import read_signal
from sonant.corpus.options import Reading
from sonant.corpus.reader import read_corpus
from sonant.corpus.tools.export import WRITERS as EXPORTS
from sonant.corpus.tools.export import export_corpus
from sonant.utils.errors import SonantError
from tests.corpus import writers
from tests.corpus.writers import ROWS, TIMED, WRITERS, put
from tests.helpers import real_data


def assert_is_the_corpus(data):
    corpus = read_corpus(data)
    assert corpus.problems == []
    audio_by_text = {utt.text: read_signal(utt.audio) for utt in corpus.utterances}
    assert (sorted(audio_by_text), len(corpus.utterances)) == (sorted(writers.TEXTS), 4)
    for _, text, clip in ROWS:
        assert audio_by_text[text].sample_rate == writers.RATE
        assert np.array_equal(audio_by_text[text].samples * 32768, clip)
    return corpus


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_and_habit_gives_the_same_utterances(name, tmp_path):
    assert_is_the_corpus(WRITERS[name](tmp_path))


@pytest.mark.parametrize("kind", EXPORTS)
@pytest.mark.parametrize("name", ["common_voice", "kaldi_segments", "parquet", "windows_paths"])
def test_every_export_reads_back_the_same(kind, name, tmp_path):
    source = read_corpus(WRITERS[name](tmp_path / "in"))
    assert export_corpus(source, kind, tmp_path / f"out.{kind}") == 4
    again = assert_is_the_corpus(tmp_path / f"out.{kind}")
    if kind != "lst" and name == "common_voice":
        described = [
            {utt.id: (utt.split, utt.labels) for utt in c.utterances} for c in (source, again)
        ]
        assert described[0] == described[1]
    with pytest.raises(SonantError, match="exists"):
        export_corpus(source, kind, tmp_path / f"out.{kind}")


def test_exports_measure_audio_and_keep_text_as_text(tmp_path):
    writers.clips(tmp_path)
    (tmp_path / "s1-1-0.wav").rename(tmp_path / "echo |")
    rows = [{"path": "echo |", "text": "=1+1", "duration": 99}, {"path": "gone.wav", "text": "x"}]
    corpus = read_corpus(put(tmp_path / "in.jsonl", map(json.dumps, rows)))
    for kind in ("jsonl", "csv", "kaldi"):
        assert export_corpus(corpus, kind, tmp_path / kind) == 1
        assert read_corpus(tmp_path / kind).utterances[0].text == "=1+1"
    line = json.loads((tmp_path / "jsonl").read_text())
    assert list(line) == ["id", "audio_filepath", "offset", "duration", "text"]
    assert (line["offset"], line["duration"]) == (0, 1)
    assert ", =1+1" in (tmp_path / "csv").read_text()
    assert (tmp_path / "kaldi/wav.scp").read_text().endswith(".flac\n")


@pytest.fixture
def lhotse_sets(tmp_path):
    put(tmp_path / "two.wav", writers.encoded(np.stack([writers.LONG[::-1], writers.LONG], 1)))
    recordings = lhotse.RecordingSet.from_recordings(
        [lhotse.Recording.from_file(tmp_path / "two.wav")]
    )
    supervisions = lhotse.SupervisionSet.from_segments(
        lhotse.SupervisionSegment(name, "two", start, end - start, 1, text, "en", name[:2])
        for name, text, start, end in TIMED
    )
    return recordings, supervisions, lhotse.CutSet.from_manifests(recordings, supervisions)


def test_manifests_written_by_lhotse(lhotse_sets, tmp_path):
    recordings, supervisions, cuts = lhotse_sets
    recordings.to_file(tmp_path / "db_recordings_train.jsonl.gz")
    supervisions.to_file(tmp_path / "db_supervisions_train.jsonl.gz")
    first = assert_is_the_corpus(tmp_path).utterances[0]
    assert (first.split, first.labels) == ("train", {"language": "en", "speaker": "s1"})
    trimmed = cuts.trim_to_supervisions(keep_overlapping=False).to_eager()
    for name, cut_set in {
        "whole.jsonl": cuts,
        "trimmed.json": trimmed,
        "padded.jsonl.gz": trimmed.pad(duration=5),
        "late.jsonl": lhotse.CutSet.from_cuts([cuts[0].truncate(offset=0.75)]),
    }.items():
        cut_set.to_file(tmp_path / name)
        assert_is_the_corpus(tmp_path / name)


def test_lhotses_speed_and_mixes(lhotse_sets, tmp_path):
    trimmed = lhotse_sets[2].trim_to_supervisions(keep_overlapping=False).to_eager()
    cuts = [trimmed[1].perturb_speed(1.25), trimmed[0].mix(trimmed[1])]
    lhotse.CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl")
    corpus = read_corpus(tmp_path)
    audio = read_signal(corpus.utterances[0].audio)
    assert np.array_equal(audio.samples * 32768, ROWS[1][2])
    assert audio.seconds == pytest.approx(cuts[0].duration)
    assert "mixes several" in corpus.problems[0].reason


@pytest.mark.parametrize(
    "options", [{}, {"text": True}, *({"compression_method": n} for n in (2, 3, 5))]
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_feature_archives_equal_kaldiios_reading(tmp_path, options, dtype):
    matrices = {n: np.random.default_rng(0).normal(size=(len(c) // 160, 13)) for n, _, c in ROWS}
    matrices = {name: matrix.astype(dtype) for name, matrix in matrices.items()}
    kaldiio.save_ark(str(tmp_path / "f.ark"), matrices, str(tmp_path / "feats.scp"), **options)
    oracle = kaldiio.load_scp(str(tmp_path / "feats.scp"))
    locations = [line.split() for line in (tmp_path / "feats.scp").read_text().splitlines()]
    rows = [[name, "s", location, 9, 13, "go", "1 2", 2, 500] for name, location in locations]
    header = "utt_id speaker feat_path xlen xdim text token_id ylen ydim prev_utt".split()
    tsv = put(tmp_path / "tsv/train.tsv", writers.table([header, *rows], "\t"))
    for data in (tmp_path, tsv):
        utterances = read_corpus(data).utterances
        assert [utt.id for utt in utterances] == writers.NAMES
        for utt in utterances:
            assert read_signal(utt.audio).samples == pytest.approx(oracle[utt.id], abs=1e-4)


def test_a_pickle_in_an_archive_is_never_loaded(tmp_path):
    path = str(tmp_path / "f.ark")
    kaldiio.save_ark(
        path, {"a": np.ones((2, 2))}, str(tmp_path / "feats.scp"), write_function="pickle"
    )
    with pytest.raises(SonantError, match="neither WAV audio nor a matrix"):
        read_signal(read_corpus(tmp_path).utterances[0].audio)


def test_the_format_samples_are_read_whole():
    def read(name):
        corpus = read_corpus(real_data("formats") / name)
        assert corpus.problems == []
        return corpus.utterances

    tamil = read("common_voice")
    assert (len(tamil), len({utt.label("speaker") for utt in tamil})) == (13, 2)
    assert sum(read_signal(utt.audio).seconds for utt in tamil) == pytest.approx(91, abs=1)
    [sphere] = read("sphere")
    assert (sphere.text, len(read_signal(sphere.audio).samples)) == (None, 230_108)
    aligned = read("textgrid")
    assert aligned[0].text.startswith("this is the acoustic corpus")
    assert aligned[-1].id.startswith("mfa_michael")
    for utt in aligned:
        assert " ".join(word.label for word in utt.timings["words"]) == utt.text
        assert utt.timings["phones"][-1].end <= read_signal(utt.audio).seconds + 0.01
    assert len(read("stm/ref.stm")) == 6  # And one segment with no words.


@pytest.mark.parametrize(
    "command",
    ["cat a.wav | cat", "sox a.wav -t wav - reverse", "sox -t raw -r 8000 a.wav -t wav -"],
)
def test_anything_but_a_plain_conversion_needs_permission(tmp_path, command):
    with pytest.raises(SonantError, match="--allow-commands"):
        read_corpus(put(tmp_path / "wav.scp", f"a {command} |"))


def test_an_allowed_command_runs_once_for_all_its_segments(tmp_path):
    writers.long_recording(tmp_path)
    command = f"echo >> {tmp_path}/ran; cat {tmp_path}/talk.wav"
    put(tmp_path / "wav.scp", [f"r {command} |", "bad echo no >&2; exit 3 |"])
    put(tmp_path / "segments", [*(f"{n} r {a} {b}" for n, _, a, b in TIMED), "x bad 0 1"])
    *good, bad = read_corpus(tmp_path, reading=Reading(allow_commands=True)).utterances
    assert [read_signal(utt.audio).seconds for utt in good] == [1, 1.5, 2, 2.5]
    assert (tmp_path / "ran").read_text() == "\n"
    with pytest.raises(SonantError, match=r"status 3 \(no\)"):
        read_signal(bad.audio)
