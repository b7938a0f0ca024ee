import gzip
import json
import shutil

import pytest
import soundfile

from sonant.corpus.hashing import AudioHasher
from sonant.corpus.reader import read_corpus
from sonant.model.io import load_model
from tests.helpers import make_corpus, speak, train, write_table, write_text


@pytest.fixture
def clip(tmp_path):
    soundfile.write(tmp_path / "clip.wav", speak("cad ab"), 16_000)
    return "clip.wav"


def test_an_lm_is_trained_from_four_sentences_and_scored(sonant, tmp_path):
    (tmp_path / "text.gz").write_bytes(gzip.compress(b"Ab, cad!\ncad ab\nDc\n\nab ab dc\n"))
    status, out, err = sonant("lm", "train", "text.gz", "--out", "lm.arpa")
    assert (status, out, "too small" in err) == (0, "lm.arpa\n", True)
    result = json.loads(
        sonant("lm", "score", "lm.arpa", write_text(tmp_path / "t", "AB new"), "--json")[1]
    )
    assert (result["unknown_rate"], 1 < result["perplexity"] < 9) == (50, True)
    assert "lm.arpa exists" in sonant("lm", "train", "text.gz", "--out", "lm.arpa")[2]


def test_an_lm_from_a_corpus_never_sees_its_test_split(sonant, tmp_path, clip):
    rows = [
        {"file_name": clip, "text": name, "split": name, "id": name} for name in ("train", "test")
    ]
    write_table(tmp_path / "data.csv", rows)
    sonant("lm", "train", "data.csv", "--out", "lm.arpa", "--order", 2, "--prune", 0, 0)
    assert "Unknown (OOV) words 100.00%" in sonant("lm", "score", "lm.arpa", "data.csv")[1]


def test_each_option_changes_the_decoding(sonant, trained, tmp_path, clip):
    def transcribed(*options):
        return sonant("transcribe", trained.path, clip, *options)[1].strip()

    sonant("lm", "train", write_text(tmp_path / "text", "cab ab"), "--out", "lm.arpa")
    closed = "--search", "vocabulary=closed", "--search", "threshold=99"
    assert transcribed("--lm", "lm.arpa", "--beam", 9, "--search", "lm_weight=0.1") == "cad ab"
    assert transcribed("--lm", "lm.arpa", *closed) == "cab ab"
    assert (
        transcribed("--lexicon", write_text(tmp_path / "words", "AB", "CAB"), *closed) == "cab ab"
    )
    assert transcribed("--lm", "lm.arpa", *closed, "--boost", "cad") == "cad ab"
    phrases = write_text(tmp_path / "phrases", "ddd dd", "cad")
    assert transcribed("--lm", "lm.arpa", *closed, "--boost-file", phrases) == "cad ab"
    record = json.loads(transcribed("--nbest", 3, "--format", "jsonl", "--search", "threshold=99"))
    assert [list(hyp) for hyp in record["alternatives"]] == [["text", "score"]] * 2


def test_tuning_stores_the_lm_in_the_model(sonant, trained, corpus, tmp_path):
    shutil.copy(trained.model_path, "own.sonant")
    text = write_text(tmp_path / "text", "dab dab")
    before = (tmp_path / "own.sonant").read_bytes()
    status, out, _ = sonant(
        "tune", "own.sonant", corpus, "--lm-text", text, "--out", "new.sonant", "--json"
    )
    assert (status, (tmp_path / "own.sonant").read_bytes()) == (0, before)
    result, model = json.loads(out), load_model("new.sonant")
    assert result["wer"] <= result["greedy_wer"]
    assert (model.settings.decode.search.dump(), "dab" in model.lm.words) == (
        result["search"],
        True,
    )
    assert json.loads(sonant("eval", "new.sonant", corpus, "--json")[1])["wer"] == 0
    assert "must not steer" in sonant("tune", "own.sonant", f"{corpus}:test")[2]


def test_a_run_is_tuned_on_what_it_held_out_and_resuming_keeps_that(sonant, tmp_path):
    make_corpus(tmp_path / "data", 48)
    train(tmp_path / "data", "run", updates=60)
    result = json.loads(
        sonant("tune", "run", "data", "--lm-text", write_text(tmp_path / "t", "dab"), "--json")[1]
    )
    assert result["utterances"] == 4
    assert "kept as run/tuned-60.sonant" in sonant("resume", "run", "--updates", 61)[2]
    assert {"dab", "cad"} <= set(load_model("run/tuned-60.sonant").lm.words)


def test_tuning_never_takes_what_the_run_trained_on(sonant, tmp_path, corpus):
    make_corpus(tmp_path / "data", 48)
    train(tmp_path / "data", "whole", updates=2, valid=f"{corpus}:train")
    status, _, err = sonant("tune", "whole", "data")
    assert (status, "trained on all of data" in err) == (2, True)

    settings = {"validation.meta_test": {"support": 1, "episodes": 1}, "batch.groups": 2}
    train(tmp_path / "data", "meta", settings, preset="accent-maml", group_by="speaker", updates=2)
    held_out = load_model("meta").record.validated
    utterances = read_corpus("data").utterances
    result = json.loads(sonant("tune", "meta", "data", "--json")[1])
    assert 0 < result["utterances"] == AudioHasher()(utterances).overlaps(held_out).sum() < 48


def test_many_files_are_written_as_they_come_and_never_replaced(sonant, trained, tmp_path, clip):
    (tmp_path / "more").mkdir()
    shutil.copy(clip, "more/clip.wav")
    write_text(tmp_path / "bad.wav", "no audio")
    command = "transcribe", trained.path, clip, "bad.wav", "more/clip.wav", "--format", "vtt"
    assert "--out FOLDER" in sonant(*command)[2]
    assert sonant(*command, "--out", "subs")[:2] == (2, "")
    written = sorted(path.name for path in tmp_path.glob("subs/*"))
    assert written == [".sonant-results", "clip.vtt", "more_clip.vtt"]
    write_text(tmp_path / "subs/clip.vtt", "corrected")
    shutil.copy(clip, "bad.wav")
    status, _, err = sonant(*command, "--out", "subs")
    assert (status, "exist and were kept (2)" in err) == (0, True)
    assert (tmp_path / "subs/clip.vtt").read_text() == "corrected\n"
    assert "cad ab" in (tmp_path / "subs/bad.vtt").read_text()


def test_an_id_cannot_lead_out_of_the_folder(sonant, trained, tmp_path, clip):
    write_table(tmp_path / "data.csv", [{"file_name": clip, "text": "a", "id": "../../away"}])
    sonant("transcribe", trained.path, "data.csv", "--out", "texts")
    assert [path.read_text() for path in tmp_path.glob("texts/*.txt")] == ["cad ab\n"]


def test_the_line_that_hours_of_speech_give_can_be_scored(sonant, tmp_path, clip):
    record = {"id": "clip", "text": "ab", "words": [{"word": "ab", "start": 0.0}] * 50_000}
    (
        write_text(tmp_path / "clip.txt", "ab"),
        write_text(tmp_path / "heard.jsonl", json.dumps(record)),
    )
    assert json.loads(sonant("eval", clip, "--hyp", "heard.jsonl", "--json")[1])["wer"] == 0


def test_ctm_can_be_scored(sonant, trained, corpus):
    sonant("transcribe", trained.path, f"{corpus}:test", "--out", "heard.ctm")
    assert json.loads(sonant("eval", corpus, "--hyp", "heard.ctm", "--json")[1])["wer"] == 0


def test_a_lexicon_is_written_in_the_case_of_its_text(sonant, tmp_path):
    text = write_text(tmp_path / "text", "IT, US!", "US")
    assert sonant("data", "lexicon", text, "--language", "en-us")[1] == "IT\tɪ t\nUS\tʌ s\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--greedy --beam 5", "--greedy has no beam"),
        ("--beam 0", "size"),
        ("--search lm_wieght=1", "lm_weight"),
        ("--search boost=2", "there is no hotword"),
        ("--search size", "KEY=VALUE"),
        ("--nbest 2", "--format jsonl"),
        ("--lm absent", "absent"),
        ("--lm clip.wav", "not an ARPA"),
    ],
)
def test_a_mistake_exits_2_with_a_message(sonant, trained, clip, options, message):
    status, out, err = sonant("transcribe", trained.path, clip, *options.split())
    assert (status, out, message in err) == (2, "", True)
