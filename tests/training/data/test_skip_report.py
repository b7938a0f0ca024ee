"""Training accounts for every entry of its corpora."""

import json
import shutil

import sonant
from tests.corpus.writers import put
from tests.helpers import ROOT, events, make_corpus, train, write_table


def listed(run, name):
    return [json.loads(line) for line in (run.path / name).read_text().splitlines()]


def test_each_row_is_trained_on_validated_on_or_listed(tmp_path, caplog):
    rows = make_corpus(data := tmp_path / "data", 20)
    splits = ["tr"] * 9 + ["train-extra"] * 3 + ["trian", "spare"] + ["dev"] * 3 + ["test"] * 3
    rows = [row | {"split": split, "keep": "yes"} for row, split in zip(rows, splits, strict=True)]
    rows[0]["keep"] = "no"
    rows.append(rows[14] | {"split": "tr"})  # It is validation data too.
    write_table(data / "metadata.csv", rows)
    put(data / "u1.trn", "ab")
    reading = sonant.Reading(splits={"train": "tr"}, where="keep=yes")
    settings = {"data.train.max_utterances": 7}
    run = train(data, tmp_path / "run", settings, updates=1, reading=reading)

    skipped = listed(run, "skipped.jsonl")
    causes = {"'spare'": 1, "'test'": 3, "--where": 1, "also in the validation": 1, "max_utt": 4}
    for cause, count in causes.items():
        assert [line["count"] for line in skipped if cause in line["reason"]] == [count]
        assert cause in caplog.text
    misspelt, unread = listed(run, "problems.jsonl")
    assert ("'trian'" in misspelt["reason"], unread["where"]) == (True, str(data / "u1.trn"))
    validated = 3
    assert 7 + validated + sum(line["count"] for line in skipped) + 1 == len(rows)


def test_a_version_1_run_resumes_without_the_splits_that_it_left_out(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/run-v1", tmp_path / "run")
    data = shutil.copytree(ROOT / "tests/fixtures/tones", tmp_path / "tones")
    (data / "metadata.csv").rename(data / "train.csv")
    shutil.copy(data / "0.flac", data / "new.flac")
    put(data / "train-extra.csv", "file_name,text\nnew.flac,ab\n")
    resumed = sonant.resume(run, updates=301, overrides={"data.train": data}, quiet=True)
    assert events(resumed, "valid", head="ctc")[-1]["update"] == 301
    assert "'train-extra'" in listed(resumed, "skipped.jsonl")[0]["reason"]
