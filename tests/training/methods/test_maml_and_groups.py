"""Groups, accent losses and meta-learning."""

from collections import Counter
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from torch import nn

import sonant
from sonant.corpus.batch import BatchSettings
from sonant.model.model import Model, ModelSettings
from sonant.training.data.sampler import GroupSampler
from sonant.training.methods.base import StepResult
from sonant.training.methods.maml import MamlUpdate
from sonant.training.prepare import PreparedRun
from sonant.training.step import Task
from sonant.training.validation import run_meta_test
from tests.helpers import (
    ROOT,
    batch_of,
    clocks,
    events,
    example,
    last_state,
    recipe,
    same_tensors,
    train,
)

GROUPS = {"a": range(100), "b": range(100, 110), "c": range(110, 130)}


@pytest.mark.parametrize(
    ("weights", "expected"), [({}, [1 / 3] * 3), ({"a": 2}, [0.5, 0.25, 0.25])]
)
def test_groups_are_drawn_evenly_or_by_weight_and_no_utterance_twice(weights, expected):
    settings = BatchSettings(groups=2, per_group=4, weights=weights)
    batches = list(map(GroupSampler(GROUPS, [1.0] * 130, settings, 0).__getitem__, range(1000)))
    assert all(len(set(batch)) == len(batch) == 8 for batch in batches)
    counts = Counter(index for batch in batches for index in batch)
    shares = [sum(counts[i] for i in indices) / 8000 for indices in GROUPS.values()]
    assert shares == pytest.approx(expected, abs=0.03) and len(counts) == 130


class Point:
    """A batch, whose loss is half the squared distance to it."""

    def __init__(self, *values):
        self.examples = torch.tensor(values)


class Quadratic:
    accumulate = loss_scale = 1

    def __init__(self, episodes):
        self.model, self._episodes = (
            nn.ParameterDict({"theta": torch.tensor([1.0, -2.0])}),
            episodes,
        )

    def next_episodes(self, *_):
        return [(*episode, 1 / len(self._episodes)) for episode in self._episodes]

    def forward_backward(self, batch, result, weight, is_support=False):
        (weight * (self.model["theta"] - batch.examples).square().sum() / 2).backward()


@pytest.mark.parametrize(("lr", "steps"), [(0.3, 1), (0.3, 3), (0, 1)])
def test_the_outer_gradient_has_its_closed_form(lr, steps):
    episodes = [(Point(3.0, 1.0), Point(0.5, 4.0)), (Point(-1.0, 0.0), Point(2.0, 2.0))]
    theta = (task := Quadratic(episodes)).model["theta"]
    MamlUpdate(lr=lr, steps=steps).compute_gradients(task, None, StepResult())
    grads = [
        a.examples + (1 - lr) ** steps * (theta - a.examples) - b.examples for a, b in episodes
    ]
    torch.testing.assert_close(theta.grad, sum(grads) / 2)
    assert theta.tolist() == [1, -2]


def classifier_and_batch(**head):
    torch.manual_seed(0)
    document = {
        "encoder": {"width": 16, "dropout": 0},
        "heads": {"group": {"kind": "classifier", **head}},
    }
    model = Model(ModelSettings.parse(document), {"group": {"classes": ["x", "y", "z"]}})
    batch = replace(
        batch_of([example("", n, {"group": n % 3}) for n in (30, 19)]), clocks=clocks(3)
    )
    return model, batch


def gradients(loss, **head):
    model, batch = classifier_and_batch(**head)
    value = model.head("group").loss(loss, model(batch.inputs, batch.lengths), batch).mean()
    value.backward()
    return model.encoder.layer1.feed_forward.expand.weight.grad, model.head(
        "group"
    ).output.weight.grad


@pytest.mark.parametrize(
    ("reversal", "beta"), [(0.5, 0.5), ({"kind": "flashlight", "factor": 0.9, "every": 1}, 0.9**3)]
)
def test_reversal_gives_the_encoder_minus_beta_times_the_multitask_gradient(reversal, beta):
    (encoder, classifier), reversed_grads = gradients(""), gradients("", reversal=reversal)
    torch.testing.assert_close(reversed_grads, (-beta * encoder, classifier))
    assert encoder.abs().max() > 1e-3


def test_an_encoder_cannot_defeat_the_classifier_by_growing():
    model, batch = classifier_and_batch()
    head, taps = model.head("group"), model(batch.inputs, batch.lengths)
    grown = {head.tap: taps[head.tap].map(lambda values: 1000 * values)}
    usual = head.loss("", taps, batch).mean().item()
    assert head.loss("", grown, batch).mean().item() == pytest.approx(usual, abs=0.01)


def test_with_confusion_each_side_learns_from_its_own_loss_alone():
    encoder, classifier = gradients("detached")
    assert encoder is None and classifier.equal(gradients("")[1])
    encoder, classifier = gradients("confusion")
    assert classifier is None and encoder.any()


@pytest.mark.parametrize("method", ["joint", "multitask", "adversarial", "maml"])
@pytest.mark.slow
def test_each_method_learns_and_scores_each_group(method, corpus, tmp_path):
    settings = {"batch.groups": 2, "validation.hold_out": 0.25}
    run = train(
        corpus, tmp_path, settings, preset=f"accent-{method}", group_by="speaker", updates=300
    )
    assert sonant.evaluate(sonant.load(run), corpus).wer <= 10
    assert (
        len({line["set"] for line in events(run, "valid") if line["set"].startswith("valid/s")})
        == 3
    )


@pytest.mark.parametrize("config", [None, *sorted(ROOT.glob("examples/accents/*"))], ids=str)
def test_the_papers_preset_and_each_example_train(config, corpus, tmp_path, monkeypatch):
    seen, loss = [], Task.forward_backward
    monkeypatch.setattr(
        Task,
        "forward_backward",
        lambda *args, **kwargs: seen.append((args[1], kwargs)) or loss(*args, **kwargs),
    )
    options = {"config": config} if config else {"preset": "accent-maml-paper"}
    settings = {"validation.hold_out": 0.1}
    if not config:
        settings |= {
            "model.encoder.front_channels": 2,
            "model.heads.attention.decoder": {"width": 16, "layers": 1},
        }
        settings |= {"validation.meta_test": {"support": 2, "episodes": 2}, "batch.groups": 2}
    elif is_transfer := config.stem == "meta-transfer":
        options["extra_data"] = {"target": f"{corpus}:test"}
    run = train(corpus, tmp_path, settings, group_by="speaker", updates=5, **options)
    assert all(line["gradient_norm"] > 0 for line in events(run, "train"))
    for (support, support_options), (query, query_options) in zip(seen, seen[1:], strict=False):  # noqa: RUF007
        if support_options and not query_options:
            first, second = ([ex.utterance for ex in batch.examples] for batch in (support, query))
            assert not {utt.id for utt in first} & {utt.id for utt in second}
            if config and is_transfer:
                assert {utt.split for utt in second} == {"test"}
            else:
                assert len({utt.labels["speaker"] for utt in first + second}) == 1


def test_a_meta_test_adapts_and_then_leaves_everything_bit_identical(corpus, tmp_path, monkeypatch):
    settings = {
        "validation.every": 2,
        "validation.split_by": "speaker",
        "validation.metric": "loss",
    }
    settings["model.encoder"] = {"kind": "arch", "lines": ["C NFEAT 16 3 2 -1", "BN 16 2", "R"]}
    settings |= {"model.encoder.width": None, "model.encoder.layers": None}
    validate = PreparedRun.validate

    def watched(setup, model, *args):
        before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        result = validate(setup, model, *args)
        assert same_tensors(before, model.state_dict())
        return result

    def compared(tag, episodes, task, rule, score):
        unadapted.append(fmean([score(query).metrics[tag]["ctc"]["loss"] for _, query in episodes]))
        return run_meta_test(tag, episodes, task, rule, score)

    unadapted = []
    monkeypatch.setattr(PreparedRun, "validate", watched)
    monkeypatch.setattr("sonant.training.validation.run_meta_test", compared)
    runs = [
        sonant.train(
            corpus,
            out=tmp_path / str(index),
            preset="accent-maml",
            group_by="speaker",
            updates=6,
            threads=1,
            quiet=True,
            overrides={key: value for key, value in settings.items() if value} | extra,
        )
        for index, extra in enumerate([{}, {"validation.meta_test": {"support": 2, "query": 99}}])
    ]
    assert same_tensors(*map(last_state, runs))
    assert events(runs[1], "valid", set="valid", head="ctc")[0]["loss"] < unadapted[0]


@pytest.mark.parametrize(
    ("settings", "preset", "message"),
    [
        ({"stages.0.update": "meta"}, "ctc", "--group-by"),
        ({"batch.per_group": 3}, "ctc", "--group-by"),
        ({"validation.meta_test": {}}, "accent-joint", "update: meta"),
        ({"stages.0.tasks.main.query": "train"}, "accent-joint", "update: meta"),
        ({"losses.group.confusion": 1}, "accent-adversarial", "alternative to gradient reversal"),
    ],
)
def test_mistakes_are_explained(settings, preset, message):
    with pytest.raises(sonant.SonantError, match=message):
        recipe(settings, preset)
