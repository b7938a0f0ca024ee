"""What each way of using a model makes of a damaged recording."""

import json

import pytest

import sonant
from sonant.audio.io import Audio
from sonant.cli.main import run
from sonant.recognition.output.clips import choose_clips
from tests.helpers import ROOT, speak_long

MODEL = ROOT / "tests/fixtures/run-v2/model.sonant"
SENTENCES = [["cad", "ab"], ["dc"], ["bad", "ab"]] * 3


def damaged_recording():
    """A FLAC file with a hole in its fourth sentence, and when each word starts."""
    samples, starts = speak_long(SENTENCES)
    content = Audio(samples, 16_000).encode()
    offset = round(len(content) * (starts[5] + 0.2) * 16_000 / len(samples))
    return content[:offset] + bytes(3000) + content[offset + 3000 :], starts


def test_transcribe_says_what_is_lost_and_keeps_later_times(tmp_path, capfd):
    content, starts = damaged_recording()
    (tmp_path / "a.flac").write_bytes(content)
    run(["transcribe", str(MODEL), str(tmp_path / "a.flac"), "--format", "jsonl"])
    printed = capfd.readouterr()
    record = json.loads(printed.out)
    [(start, end)] = record["lost"]
    assert starts[4] < start < starts[5] + 0.4 and end < starts[7]
    assert record["text"].startswith("cad ab dc bad ab") and record["text"].endswith("dc bad ab")
    assert [word["start"] for word in record["words"][-5:]] == pytest.approx(starts[-5:], abs=0.12)
    [warning] = printed.err.splitlines()
    assert f"a.flac is damaged: its audio from 0:0{int(start)}." in warning


def test_no_clip_is_cut_from_where_audio_is_lost():
    text = " ".join(word for sentence in SENTENCES for word in sentence)
    alignment = sonant.load(MODEL).align(damaged_recording()[0], text)
    [(start, end)], clips = alignment.lost, list(choose_clips(alignment))
    assert clips and all(clip.end <= start or clip.start >= end for clip in clips)


def test_a_stream_from_a_file_says_what_is_lost(tmp_path, capsys):
    (path := tmp_path / "a.flac").write_bytes(damaged_recording()[0])
    model = ROOT / "tests/fixtures/streaming-v1.sonant"
    run(["transcribe", str(model), str(path), "--stream", "--format", "jsonl"])
    assert len(json.loads(capsys.readouterr().out)["lost"]) == 1
