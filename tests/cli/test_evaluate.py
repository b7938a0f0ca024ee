import base64
import json
import re

import numpy as np
import pytest
import soundfile

from sonant.audio.io import AudioSpan, read_signal
from tests.corpus import writers
from tests.corpus.writers import put
from tests.helpers import make_corpus, real_data, speak, write_table

REFERENCE = "path,text,speaker\nx/a.wav,Open the gate!,p\nx/b.wav,shut it,q\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("h.txt", "x/a OPEN a gate.\nb\tshut it now\n"),
        ("h.trn", "shut it now (b)\nopen { a / the } gate (x/a)\n"),
        ("h.jsonl", '{"id": "x/a", "text": "open a gate"}\n{"id": "x/b", "text": "shut it now"}'),
        (
            "h.json",
            '{"audio_filepath": "/y/a.wav", "text": "no", "pred_text": "open a gate"}\n'
            '{"audio_filepath": "/y/b.wav", "text": "no", "pred_text": "shut it now"}',
        ),
        ("h.ctm", "a A 2 1 gate\na A 0 1 open\na A 1 1 a\nb A 0 1 shut\nb A 1 1 it\nb A 2 1 now"),
    ],
)
def test_another_systems_output_is_scored_with_no_model_or_audio(sonant, tmp_path, name, content):
    put(tmp_path / "ref.csv", REFERENCE), put(tmp_path / name, content)
    line = json.loads(sonant("eval", "ref.csv", "--hyp", name, "--json", "--by", "speaker")[1])
    assert [line[key] for key in ("wer", "substitutions", "deletions", "insertions")] == [
        40,
        1,
        0,
        1,
    ]
    assert line["by"]["speaker"]["q"]["wer"] == 50


def test_missing_stray_and_mismatched_hypotheses(sonant, tmp_path):
    put(tmp_path / "ref.csv", REFERENCE), put(tmp_path / "h", "a open the gate\nz stray\n")
    _, out, err = sonant("eval", "ref.csv", "--hyp", "h", "--json")
    assert (json.loads(out)["deletions"], json.loads(out)["failed"], "h:2: z" in err) == (
        2,
        1,
        True,
    )
    assert (
        "WER 80.00%"
        in sonant("eval", "ref.csv", "--hyp", "h", "--case=keep", "--punctuation=keep")[1]
    )
    put(tmp_path / "h", "z stray\n")
    assert "none of its ids" in sonant("eval", "ref.csv", "--hyp", "h")[2]


def test_timed_words_fall_into_their_segments(sonant, tmp_path):
    words = [
        f"talk A {start + n / 10} 0.1 {word}"
        for _, text, start, _ in writers.TIMED
        for n, word in enumerate(text.split())
    ]
    put(tmp_path / "h.ctm", words)
    assert "WER 0.00%" in sonant("eval", writers.stm(tmp_path), "--hyp", "h.ctm")[1]


def test_the_stm_samples_can_be_scored(sonant):
    folder = real_data("formats/stm")
    line = json.loads(sonant("eval", folder / "ref.stm", "--hyp", folder / "hyp.stm", "--json")[1])
    assert line["words"] > 80
    assert 0 < line["wer"] < 60


def test_a_model_is_compared_with_a_file_in_every_output(sonant, trained, tmp_path):
    rows = make_corpus(tmp_path / "data", 30)
    write_table(tmp_path / "data/metadata.csv", [row | {"room": "<script>"} for row in rows])
    put(tmp_path / "h", [f"u{n} {row['text']} <b c>" for n, row in enumerate(rows)])
    options = "--hyp", "h", "--by", "room", "--report", "r.html", "--trn", "trn", "--json"
    options += ("--include-training",)
    model_result, file_result = map(
        json.loads, sonant("eval", trained.path, "data", *options)[1].splitlines()
    )
    assert (model_result["system"], model_result["wer"], file_result["insertions"]) == (
        str(trained.path),
        0,
        60,
    )
    assert file_result["versus"]["interval"][0] > 0 < file_result["versus"]["p_value"] < 0.01

    page = (tmp_path / "r.html").read_text()
    assert not re.search("<script|<b c", page)
    assert "30 × inserted" in page
    mp3 = base64.b64decode(re.search(r'src="data:audio/mpeg;base64,([^"]+)', page)[1])
    assert read_signal(AudioSpan.of(mp3)).seconds == pytest.approx(
        len(speak(rows[0]["text"])) / 16e3
    )
    assert (tmp_path / "trn/ref.trn").read_text() == (tmp_path / "trn/hyp.trn").read_text()
    again = json.loads(sonant("eval", "data", "--hyp", "trn/hyp2.trn", "--json")[1])
    assert again["wer"] == file_result["wer"]


def test_each_party_of_a_call_is_transcribed(sonant, trained):
    soundfile.write("call.wav", np.stack([speak("ab dc"), speak("dc ab")], axis=1), 16_000)
    out = sonant("transcribe", trained.path, "call.wav", "--channel", "each")[1]
    assert out == "call-0\tab dc\ncall-1\tdc ab\n"


@pytest.mark.parametrize(
    ("name", "content", "wer"),
    [
        ("h.ctm", "s1/1 A 0 1 one\ns2/1 A 0 1 two", 0),
        ("h.json", '{"path": "x/s2/1.wav", "hyp": "two"}\n{"path": "s1/1.wav", "hyp": "one"}', 0),
        ("h.json", '{"id": "s1/1", "text": "one", "pred_text": null}', 100),
    ],
)
def test_names_that_repeat_and_predictions_that_are_null(sonant, tmp_path, name, content, wer):
    (
        put(tmp_path / "ref.csv", "path,text\ns1/1.wav,one\ns2/1.wav,two"),
        put(tmp_path / name, content),
    )
    assert json.loads(sonant("eval", "ref.csv", "--hyp", name, "--json")[1])["wer"] == wer


@pytest.mark.parametrize("option", [("--report", "ref.csv"), ("--trn", "own")])
def test_scoring_replaces_none_of_the_users_files(sonant, tmp_path, option):
    files = {tmp_path / "ref.csv": REFERENCE, tmp_path / "own/hyp.trn": "Shut it! (b)\n"}
    for path, content in files.items():
        put(path, content)
    status, _, err = sonant("eval", "ref.csv", "--hyp", "own/hyp.trn", *option)
    assert status == 2
    assert option[0] in err
    assert {path: path.read_text() for path in files} == files
