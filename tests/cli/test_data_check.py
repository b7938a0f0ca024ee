import json

import numpy as np
import pytest
import soundfile
import torch

from sonant import load
from sonant.model.heads.base import Loss
from tests.corpus.writers import put
from tests.helpers import make_corpus, speak, write_table


def test_each_kind_of_problem_is_found_with_its_place(sonant, tmp_path):
    rows = [row | {"id": row["file_name"]} for row in make_corpus(tmp_path / "d", 20, test=2)]
    put(tmp_path / "d/junk.wav", "junk")
    for name, samples in {
        "silent": np.zeros(9000),
        "nan": np.full(9000, np.nan),
        "loud": (9 * speak("ab")).clip(-1, 1),
        "long": speak("ab " * 20),
        **{f"x{n}": speak("ab", seed=90 + n) for n in range(4)},
    }.items():
        soundfile.write(tmp_path / f"d/{name}.wav", samples, 16_000, "FLOAT")
    planted = [
        ({"file_name": "gone.wav"}, "missing", False),
        ({"file_name": "junk.wav"}, "not readable", False),
        ({"file_name": "silent.wav"}, "silent", False),
        ({"file_name": "nan.wav"}, "NaN", False),
        ({"file_name": "x0.wav", "id": "u0.wav"}, "duplicate", False),
        ({"file_name": "x0.wav", "text": "ab " * 40}, "speaking rate", False),
        ({"file_name": "x1.wav", "text": ""}, "empty", False),
        ({"file_name": "loud.wav"}, "clipped", True),
        ({"file_name": "long.wav"}, "speaking rate", True),
        ({"file_name": "x2.wav", "text": "Ab, 7 [hum]"}, "digits", True),
        ({"file_name": "u1.wav", "split": "test"}, "overlap", True),
        (
            {"file_name": "x3.wav", "text": "abé", "split": "test"},
            "é, which the training data lacks",
            True,
        ),
    ]
    defaults = {"text": "ab", "speaker": "s0", "split": "train"}
    rows += [defaults | {"id": f"p{n}"} | row for n, (row, _, _) in enumerate(planted)]
    write_table(tmp_path / "d/metadata.csv", rows)

    status, out, _ = sonant("data", "check", "d", "--json")
    result = json.loads(out)
    by_line = {int(problem["where"].rpartition(":")[2]): problem for problem in result["problems"]}
    assert (status, len(result["problems"])) == (0, len(planted))
    for line, (_, words, usable) in enumerate(planted, start=24):
        assert (words in by_line[line]["reason"], by_line[line]["usable"]) == (True, usable)
    assert (result["format"], result["utterances"], result["speakers"]) == ("manifest", 27, 12)
    assert sum(length_bin["utterances"] for length_bin in result["lengths"]) == 27
    assert (result["dropped"], list(result["rare"])) == ({",": 1, "[hum]": 1}, ["7", "é"])
    shown = sonant("data", "check", "d")[1]
    assert all(words in shown for words in ("█", "Cannot be used (7)", "shares 3 of its speakers"))

    put(tmp_path / "letters", "a b c\nd 7")
    declared = sonant("data", "check", "d", "--alphabet", "letters")[1]
    assert ("digits" in declared, "é, which the alphabet lacks" in declared) == (False, True)


def test_hours_are_measured(sonant, tmp_path):
    soundfile.write("a.wav", speak("ab"), 16_000)
    put(tmp_path / "a.jsonl", '{"audio_filepath": "a.wav", "duration": 999}')
    hours = json.loads(sonant("data", "check", "a.jsonl", "--json")[1])["hours"]
    assert 3600 * hours == pytest.approx(0.56)


def test_a_model_ranks_wrong_transcripts_first(sonant, trained, tmp_path):
    rows = make_corpus(tmp_path / "d", 30, seed=4)
    rows[5]["text"] += " cad"
    rows[11]["text"] = "dd"
    write_table(tmp_path / "d/metadata.csv", rows)
    result = json.loads(sonant("data", "check", "d", "--model", trained.path, "--json")[1])
    assert {suspect["id"] for suspect in result["suspects"][:2]} == {"u5", "u11"}


def test_an_asg_models_scores_are_per_unit_too(sonant, tmp_path, monkeypatch):
    make_corpus(tmp_path / "d", 24, seed=4)
    sonant("train", "d", "--preset", "wav2letter", "--updates", 1, "--out", "run")
    loss = Loss(torch.tensor([400.0]), 1)
    monkeypatch.setattr(type(load("run").head), "loss", lambda *_: loss)
    result = json.loads(sonant("data", "check", "d", "--model", "run", "--json")[1])
    sizes = [(len(item["text"]), len(item["heard"]), item["score"]) for item in result["suspects"]]
    assert any(ref > max(hyp, 2) for ref, hyp, _ in sizes)
    assert all(score == round(400 / max(ref, hyp), 3) for ref, hyp, score in sizes)


def test_augmenting_reports_the_entries_left_out(sonant, tmp_path):
    rows = make_corpus(tmp_path / "d", 3)
    write_table(tmp_path / "d/metadata.csv", [*rows, dict.fromkeys(rows[0], "") | {"text": "a"}])
    status, _, err = sonant("data", "augment", "d", "--out", "x", "--effect", "echo")
    assert status == 0
    assert "Entries left out" in err


def test_export_takes_a_split_and_conditions(sonant, corpus, tmp_path):
    options = "--where", "speaker=s0,s1", "--out", "out.jsonl"
    assert sonant("data", "export", f"{corpus}:test", *options)[:2] == (0, "out.jsonl\n")
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [(line["id"], line["speaker"]) for line in lines] == [("u60", "s0"), ("u61", "s1")]


def test_no_problems_are_found_only_if_every_file_is_accounted_for(sonant, tmp_path):
    make_corpus(tmp_path / "d", 3)
    put(tmp_path / "d/README.md", "Three tones")
    assert sonant("data", "check", "d")[1].endswith("No problems found.\n")
    put(tmp_path / "d/u1.trn", "ab")
    shown = sonant("data", "check", "d")[1]
    assert ("u1.trn" in shown, "No problems" in shown) == (True, False)
    [problem] = json.loads(sonant("data", "check", "d", "--json")[1])["problems"]
    assert (problem["kind"], problem["usable"]) == ("unread", False)
    assert "u1.trn" in sonant("data", "export", "d", "--out", "d/all.jsonl")[2]


def test_the_counts_add_up_with_a_split_and_a_condition(sonant, tmp_path):
    rows = make_corpus(tmp_path / "d", 6, test=2, speakers=2)
    write_table(tmp_path / "d/metadata.csv", [*rows, rows[0] | {"file_name": "gone.wav"}])
    arguments = "data", "check", "d:train", "--where", "speaker=s0"
    assert "9 entries = 3 usable + 5 left out on purpose + 1 unusable." in sonant(*arguments)[1]
    result = json.loads(sonant(*arguments, "--json")[1])
    assert (result["entries"], [item["count"] for item in result["skipped"]]) == (9, [2, 3])


def test_several_corpora_are_checked_in_turn(sonant, tmp_path):
    make_corpus(tmp_path / "north", 2)
    make_corpus(tmp_path / "south", 3)
    shown = sonant("data", "check", "north", "south")[1]
    assert shown.index("Corpus: north") < shown.index("Corpus: south")
    result = json.loads(sonant("data", "check", "north", "south", "--json")[1])
    counts = {corpus["source"]: corpus["utterances"] for corpus in result["corpora"]}
    assert (result["utterances"], counts) == (5, {"north": 2, "south": 3})


def test_speakers_whose_names_differ_only_in_form_are_pointed_out(sonant, tmp_path):
    rows = make_corpus(tmp_path / "d", 3)
    rows = [row | {"speaker": name} for row, name in zip(rows, ["ana", "Ana.", "Bo"], strict=True)]
    write_table(tmp_path / "d/metadata.csv", rows)
    assert "'Ana.' and 'ana' may be one person." in sonant("data", "check", "d")[1]


def test_the_alphabet_is_not_called_unread(sonant, tmp_path):
    make_corpus(tmp_path / "d", 3)
    put(tmp_path / "d/letters.alphabet", "a b c")
    assert "letters.alphabet" in sonant("data", "check", "d")[1]
    report = sonant("data", "check", "d", "--alphabet", "d/letters.alphabet")[1]
    assert "letters.alphabet" not in report
