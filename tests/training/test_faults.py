"""What a run does with bad utterances, non-finite losses and mistakes in its recipe."""

import json

import pytest
import soundfile
import torch

import sonant
from sonant.model.heads.base import Loss
from sonant.model.heads.ctc import CtcHead
from sonant.utils.errors import TrainingError
from sonant.utils.files import file_lock
from tests.helpers import events, last_state, make_corpus, speak, train, write_table


def test_bad_utterances_are_listed_and_left_out(tmp_path, caplog):
    data = tmp_path / "data"
    rows = make_corpus(data, 10)
    (data / "noise.wav").write_text("not audio")
    soundfile.write(data / "brief.wav", speak("a")[:3000], 16_000)  # Five frames of 40 ms.
    soundfile.write(data / "long.wav", speak("ab " * 9), 16_000)
    bad = {"absent": "a", "noise": "a", "long": "a", "brief": "aabb", "u0": "?"}
    rows += [{"file_name": f"{name}.wav", "text": text} for name, text in bad.items()]
    rows += [{"file_name": "brief.wav", "text": "abab"}]
    write_table(data / "metadata.csv", [row | {"id": n} for n, row in enumerate(rows)])
    settings = {"model.encoder.stride": 4, "data.train.max_seconds": 3}
    run = train(data, tmp_path / "run", settings, epochs=1)
    lines = map(json.loads, (run.path / "problems.jsonl").read_text().splitlines())
    reasons = {line["where"].rpartition(":")[2]: line["reason"] for line in lines}
    expected = ["missing", "not readable", "max_seconds is 3", "needs 6", "no words"]
    assert reasons.keys() == {"12", "13", "14", "15", "16"}
    assert all(words in reasons[str(line)] for line, words in enumerate(expected, start=12))
    assert "metadata.csv:15" in caplog.text
    assert not any(line["skipped"] for line in events(run, "train"))


def test_the_account_of_a_corpus_that_validates_itself(tmp_path, caplog):
    rows = make_corpus(tmp_path / "data", 6)
    rows = [row | {"speaker": ("Kim", "KIM")[n % 2]} for n, row in enumerate(rows)]
    rows[5]["text"] = None
    lines = [json.dumps(row) + "\n" for row in rows]
    (tmp_path / "data/list.jsonl").write_text("".join(lines))
    run = train(tmp_path / "data/list.jsonl", tmp_path / "run", updates=1)
    assert len((run.path / "problems.jsonl").read_text().splitlines()) == 1
    assert "'KIM' and 'Kim' may be one person" in caplog.text
    assert "6 utterances (1 of them left out)" in (run.path / "log.txt").read_text()


def poison(monkeypatch, is_poisoned):
    real = CtcHead.loss

    def loss(self, name, taps, batch):
        result = real(self, name, taps, batch)
        rows = [bool(batch.clocks) and is_poisoned(ex.utterance.id) for ex in batch.examples]
        return Loss(result.values * torch.where(torch.tensor(rows), torch.inf, 1), result.count)

    monkeypatch.setattr(CtcHead, "loss", loss)


def test_a_non_finite_loss_names_its_utterance_and_skips_the_update(tmp_path, monkeypatch, caplog):
    make_corpus(tmp_path / "data", 8)
    poison(monkeypatch, lambda name: name == "u3")
    run = train(tmp_path / "data", tmp_path / "run", {"batch.utterances": 2}, epochs=3)
    assert caplog.text.count("the loss is not finite for u3\n") == 3
    state = last_state(run)
    assert state["tasks/main/muon/heads.ctc.output.bias/step"] == 12 - 3
    assert all(tensor.isfinite().all() for tensor in state.values())


def test_many_non_finite_updates_in_a_row_stop_the_run(corpus, tmp_path, monkeypatch):
    poison(monkeypatch, lambda name: True)
    with pytest.raises(TrainingError, match="4 updates in a row"):
        train(corpus, tmp_path, {"max_skipped": 4}, updates=50)
    assert json.loads((tmp_path / "heartbeat.json").read_text())["status"] == "failed"


@pytest.mark.parametrize(
    ("settings", "reason"), [({}, "this one had 12"), ({"optimizer.lr": 0.2}, "too high")]
)
def test_a_model_that_says_nothing_is_explained(
    corpus, tmp_path, monkeypatch, caplog, settings, reason
):
    monkeypatch.setattr("sonant.search.scorers.Emissions.path_to_tokens", lambda *_: [])
    run = train(corpus, tmp_path, settings, updates=12)
    for text in (caplog.text, run.report_path.read_text()):
        assert "outputs only blanks" in text
        assert reason in text


def test_nothing_is_ever_overwritten(trained, corpus, tmp_path):
    before = trained.model_path.read_bytes()
    with pytest.raises(sonant.SonantError, match="sonant resume"):
        train(corpus, trained.path, updates=1)
    assert trained.model_path.read_bytes() == before
    (tmp_path / "log.txt").write_text("mine")
    with pytest.raises(sonant.SonantError, match="not an empty folder"):
        train(corpus, tmp_path, updates=1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    with file_lock(trained), pytest.raises(sonant.SonantError, match="in use"):
        sonant.resume(trained)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seeed": 1}, "--set: seeed: .*'seed'"),
        ({"freeze": ["encodr"]}, "Did you mean 'encoder'"),
        ({"freeze": ["*"]}, "whole model"),
        ({"groups": [{"match": ["*"]}, {"match": ["heads"]}]}, "no parameters of its own"),
        ({"model.heads.ctc.tap": "layer9"}, "no tap 'layer9'"),
        ({"model.heads.ctc.transcript": "phones"}, "transcript called 'phones'"),
        ({"losses.ctc": None}, "no task trains 'ctc'"),
        ({"losses.ctc": 0}, "no task trains 'ctc'"),
        ({"augment.speed.probability": 7}, "from 0 to 1"),
        ({"freeze": "encoder"}, r"a list, such as \[encoder\]"),
        ({"data.train.min_seconds": 30}, "No utterance"),
    ],
)
def test_a_mistake_leaves_the_folder_free_for_the_next_try(corpus, tmp_path, settings, message):
    with pytest.raises(sonant.SonantError, match=message):
        train(corpus, tmp_path / "run", settings, updates=1)
    assert not list(tmp_path.iterdir())


def test_more_threads_than_cores_get_a_warning(corpus, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("sonant.training.worker.core_count", lambda: 1)
    train(corpus, tmp_path, {"threads": 2}, updates=1)
    assert "2 threads share 1 cores, which is far slower. Pass --threads 1" in caplog.text
