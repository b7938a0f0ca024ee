import json

import pytest
import torch

import sonant
from sonant.training.timeline import Timeline
from sonant.training.validation import ValidationResult
from tests.helpers import events, last_state, make_corpus, same_tensors, train, write_table
from tests.training.weights import weights_in


def weights(run, prefix="model/"):
    return {key: tensor for key, tensor in last_state(run).items() if key.startswith(prefix)}


def script_scores(monkeypatch, scores):
    """Give each set's successive validations these scores, and the last from then on."""
    calls = []

    def validate(model, tag, examples, heads, *_):
        calls.append(tag)
        score = scores[tag][min(calls.count(tag), len(scores[tag])) - 1]
        metrics = {head: {"cer": score, "wer": score, "loss": -score} for head in heads}
        return ValidationResult({tag: metrics}, {tag: {head: [] for head in heads}})

    monkeypatch.setattr("sonant.training.validation.run_validation", validate)


def periodic_weights(run, update):
    return weights_in(run.path / f"checkpoints/periodic-{update:09}.sonant")


def test_a_seed_fixes_the_weights_wherever_the_features_are_cached(corpus, tmp_path):
    before = torch.get_rng_state()
    first = train(corpus, tmp_path / "a", updates=12)
    on_disk = train(
        corpus, tmp_path / "b", {"cache_megabytes": 0, "validation.every": 5}, updates=12
    )
    other = train(corpus, tmp_path / "c", updates=12, seed=1)
    assert same_tensors(weights(first), weights(on_disk))
    assert not same_tensors(weights(first), weights(other))
    assert torch.get_rng_state().equal(before)


def test_frozen_parameters_stay_bit_identical_under_momentum_and_decay(corpus, tmp_path):
    frozen = {"freeze": ["encoder.layer1", "frontend"]}
    settings = {"stages": [{}, {"tasks": {"main": frozen}}], "checkpoints.every": 5}
    run = train(corpus, tmp_path, settings, updates=10)
    before, after = periodic_weights(run, 5), periodic_weights(run, 10)
    still = {name for name in before if before[name].equal(after[name])}
    assert still == {name for name in before if name.startswith("encoder.layer1.")}


def test_a_wavering_estimate_of_the_length_does_not_repeat_a_validation(
    corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(Timeline, "stage_lengths", lambda self: [24 if self.updates == 10 else 20])
    run = train(corpus, tmp_path, {"validation.every": "50%"}, updates=20)
    assert sorted({line["update"] for line in events(run, "valid")}) == [10, 20]


def test_a_task_carries_its_state_across_stages(corpus, tmp_path):
    one_stage = train(corpus, tmp_path / "one", updates=12)
    two_stages = train(corpus, tmp_path / "two", {"stages": [{}, {}]}, updates=12)
    assert same_tensors(last_state(one_stage), last_state(two_stages))


def test_two_tasks_have_their_own_data_and_optimisers(corpus, tmp_path):
    make_corpus(tmp_path / "more", 4, seed=5)
    second = {"data": "more", "losses": {"intermediate": 1}, "optimizer": "adam", "repeat": 2}
    settings = {"stages": [{"tasks": {"a": {}, "b": second}}], "watch.every": 1}
    run = train(
        corpus, tmp_path / "run", settings, extra_data={"more": tmp_path / "more"}, updates=6
    )
    lines = events(run, "train")
    assert [line["task"] for line in lines] == list("abbabb")
    assert lines[1]["losses"].keys() == {"intermediate", "total"}
    assert last_state(run)["tasks/b/adam/heads.intermediate.output.bias/step"] == 4
    assert last_state(run)["tasks/a/muon/heads.intermediate.output.bias/step"] == 2


def test_accumulating_two_batches_equals_one_of_twice_the_size(tmp_path):
    rows = make_corpus(tmp_path / "data", 8)
    write_table(tmp_path / "data/metadata.csv", [row | {"text": "ab"} for row in rows])
    common = {"optimizer": "sgd", "batch.order": "fixed", "model.encoder.dropout": 0}
    common |= {"augment": None, "batch.seconds": 99, "precision": "float32"}
    small = {"batch.utterances": 2, "accumulate": 2}
    runs = [
        train(tmp_path / "data", tmp_path / name, common | settings, epochs=2)
        for name, settings in (("a", small), ("b", {"batch.utterances": 4}))
    ]
    assert [events(run, "valid")[-1]["update"] for run in runs] == [4, 4]
    torch.testing.assert_close(*map(weights, runs))


def test_a_loss_weight_follows_its_schedule(corpus, tmp_path):
    late = {"kind": "constant", "delay": 2, "value": 0.5}
    run = train(corpus, tmp_path, {"losses.intermediate": late, "watch.every": 1}, updates=3)
    _, early, last = (line["losses"] for line in events(run, "train"))
    assert "intermediate" not in early
    assert last["total"] == pytest.approx(0.7 * last["ctc"] + 0.5 * last["intermediate"], rel=1e-4)


def test_validation_starts_and_repeats_as_asked_over_a_fixed_epoch(corpus, tmp_path):
    settings = {"batch.epoch_size": 3, "validation.every": "1 epoch", "validation.start": 5}
    run = train(corpus, tmp_path, settings | {"validation.train_sample": 3}, epochs=4)
    for tag in ("valid", "train"):
        assert [line["update"] for line in events(run, "valid", set=tag, head="ctc")] == [6, 9, 12]


def test_only_the_selecting_set_chooses_and_tests_never_do(corpus, tmp_path, monkeypatch):
    make_corpus(tmp_path / "other", 3, seed=3)
    script_scores(monkeypatch, {"exam": [1, 2, 3, 4], "a": [5, 2, 3, 4], "b": [5, 4, 1, 2]})
    valid = {"exam": f"{corpus}:test", "a": tmp_path / "other", "b": tmp_path / "other"}
    settings = {"validation.every": 1, "checkpoints.every": 1, "checkpoints.top": 2}
    run = train(corpus, tmp_path / "run", settings | {"lm.enabled": False}, valid=valid, updates=4)
    folder = run.path / "checkpoints"
    assert same_tensors(weights_in(run.model_path), periodic_weights(run, 2))
    assert same_tensors(weights_in(folder / "best-b-intermediate.sonant"), periodic_weights(run, 3))
    assert sonant.load(folder / "best-b-intermediate.sonant").head.name == "intermediate"
    assert sorted(path.stem[-1] for path in folder.glob("top-*")) == ["2", "3"]
    assert not list(folder.glob("best-exam-*"))
    assert len(events(run, "valid", set="exam", head="ctc")) == 4
    with pytest.raises(sonant.SonantError, match="not a validation set, or is a test split"):
        train(corpus, tmp_path / "no", {"validation.select": "exam"}, valid=valid, updates=1)


def test_the_loss_can_select(corpus, tmp_path, monkeypatch):
    script_scores(monkeypatch, {"valid": [3, 9, 1]})
    settings = {"validation.every": 1, "checkpoints.every": 1, "validation.metric": "loss"}
    run = train(corpus, tmp_path, settings, updates=3)
    assert same_tensors(weights_in(run.model_path), periodic_weights(run, 2))


def test_learning_rate_cuts_do_not_put_off_early_stopping(corpus, tmp_path, monkeypatch):
    script_scores(monkeypatch, {"valid": [5, 4, 4]})
    settings = {"validation.every": 1, "validation.patience": 3, "watch.every": 1}
    settings |= {"schedule": {"kind": "plateau", "warmup": 0}, "optimizer.lr": 0.008}
    run = train(corpus, tmp_path, settings, updates=50)
    lrs = [line["rates"]["default"] for line in events(run, "train")]
    assert lrs == [0.008, 0.008, 0.008, 0.004, 0.002]


@pytest.mark.parametrize("which", ["top", "periodic"])
def test_the_average_is_the_mean_of_the_models_kept(corpus, tmp_path, which):
    checkpoints = {"top": 3, "every": 2, "keep": 3, "average": which}
    run = train(corpus, tmp_path, {"checkpoints": checkpoints, "validation.every": 3}, updates=12)
    models = [weights_in(path) for path in run.path.glob(f"checkpoints/{which}-*")]
    assert len(models) == 3
    mean = {name: sum(model[name] for model in models) / 3 for name in models[0]}
    torch.testing.assert_close(weights_in(run.path / "checkpoints/average.sonant"), mean)
    [averaged] = events(run, "average", head="ctc")
    wins = averaged["cer"] <= min(line["cer"] for line in events(run, "valid", head="ctc"))
    final = weights_in(run.model_path)
    assert all(final[name].allclose(mean[name], atol=1e-6) for name in mean) == wins


def test_a_run_records_itself(trained):
    record = json.loads((trained.path / "run.json").read_text())
    assert record["launches"][0]["versions"]["torch"] == torch.__version__
    assert record["launches"][0]["command"]
    assert record["fingerprint"].keys() == {"data.train", "validation.valid"}
    line = events(trained, "train")[0]
    assert line["seconds"].keys() == {"loading", "forward", "loss", "backward", "update"}
    assert min(*line["seconds"].values(), line["gradient_norm"], line["rates"]["default"]) > 0
    beat = json.loads((trained.path / "heartbeat.json").read_text())
    assert (beat["status"], beat["update"]) == ("finished", 240)
    assert "held out by speaker" in (trained.path / "log.txt").read_text()
