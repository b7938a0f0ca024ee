"""Common Voice's spontaneous speech, FLEURS and OpenSLR."""

import json

import pytest

from sonant.corpus.options import Reading
from sonant.corpus.reader import read_corpus
from tests.corpus.folders import described
from tests.corpus.writers import put


def test_spontaneous_speech_has_splits_and_lists_what_has_no_transcript(tmp_path):
    rows = [("1", '"Well, yes', "train"), ("2", "no", "test"), ("3", "", ""), ("4", "hm", "")]
    lines = ["client_id\taudio_id\taudio_file\tduration_ms\tprompt\ttranscription\tsplit"]
    for number, text, split in rows:
        put(tmp_path / f"audios/{number}.mp3", b"")
        lines.append(f"c\t{number}\t{number}.mp3\t900\tWhy?\t{text}\t{split}")
    put(tmp_path / "ss-corpus-mi.tsv", lines)
    put(
        tmp_path / "ss-reported-audios-mi.tsv", ["client_id\taudio_file\treason", "c\t5.mp3\tother"]
    )
    assert described(read_corpus(tmp_path, "train"), tmp_path) == [("audios/1.mp3", '"Well, yes')]
    corpus = read_corpus(tmp_path)
    assert [item.split for item in corpus.utterances] == ["train", "test", "unassigned"]
    assert (corpus.problems, len(corpus.skipped)) == ([], 2)


def test_every_reading_of_a_fleurs_sentence_is_kept(tmp_path):
    for split, names in (("train", "ab"), ("dev", "c")):
        rows = [f'7\t{name}.wav\t"Go, Kim.\tgo kim\tg o | k i m |\t16000\tMALE' for name in names]
        put(tmp_path / f"mi_nz/{split}.tsv", rows)
        for name in names:
            put(tmp_path / f"mi_nz/audio/{split}/{name}.wav", b"")
    corpus = read_corpus(tmp_path, "train")
    assert described(corpus, tmp_path / "mi_nz/audio/train") == [
        ("a.wav", "go kim"),
        ("b.wav", "go kim"),
    ]
    labels = {"sentence_id": "7", "raw_transcription": '"Go, Kim.', "gender": "MALE"}
    assert corpus.utterances[0].labels == labels
    raw = read_corpus(tmp_path / "mi_nz", "valid", Reading(columns={"text": "raw_transcription"}))
    assert described(raw, tmp_path) == [("mi_nz/audio/dev/c.wav", '"Go, Kim.')]


def test_the_id_of_fleurs_names_the_sentence_in_any_table(tmp_path):
    row = {"id": 7, "num_samples": 9, "transcription": "go", "raw_transcription": "Go."}
    data = put(tmp_path / "a.jsonl", [json.dumps(row | {"path": f"{name}.wav"}) for name in "ab"])
    assert [item.id for item in read_corpus(data).utterances] == ["a", "b"]


@pytest.mark.parametrize("audio", ["data", "asr_nepali/data"])
def test_openslr_finds_recordings_by_the_start_of_their_ids(tmp_path, audio):
    put(tmp_path / "utt_spk_text.tsv", ['00ab\t7e1\t"नमस्ते"', "f1cd\t042\tgo", "bad line"])
    paths = [f"{audio}/00/00ab.flac", f"{audio}/f1/f1cd.flac"]
    for path in paths:
        put(tmp_path / path, b"")
    corpus = read_corpus(tmp_path)
    assert described(corpus, tmp_path) == list(zip(paths, ['"नमस्ते"', "go"], strict=True))
    assert [item.label("speaker") for item in corpus.utterances] == ["7e1", "042"]
    assert [problem.where[-2:] for problem in corpus.problems] == [":3"]
