import copy

import pytest
import torch
from torch import nn, optim

from sonant.training.config.schema import TaskDefaults
from sonant.training.optim.muon import Muon, newton_schulz
from sonant.training.optim.param_groups import GroupedOptimizer
from tests.helpers import clocks, same_tensors

ORACLES = [
    ({"kind": "sgd"}, optim.SGD),
    ({"kind": "sgd", "momentum": 0.9}, optim.SGD),
    ({"kind": "sgd", "momentum": 0.9, "nesterov": True}, optim.SGD),
    ({"kind": "adam", "betas": (0.8, 0.9), "eps": 1e-3}, optim.Adam),
    ({"kind": "adamw", "betas": (0.8, 0.9), "eps": 1e-3}, optim.AdamW),
    ({"kind": "adadelta", "rho": 0.8, "eps": 1e-3}, optim.Adadelta),
    ({"kind": "adagrad", "eps": 1e-3}, optim.Adagrad),
    ({"kind": "rmsprop", "alpha": 0.8, "momentum": 0.5, "eps": 1e-3}, optim.RMSprop),
]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 6))


def backward(model, update):
    inputs = torch.randn(32, 6, generator=torch.Generator().manual_seed(update))
    (model(inputs) - inputs).square().mean().backward()


def run(model, optimizer, updates):
    for update in updates:
        backward(model, update)
        optimizer.clip_gradients(float(optimizer.unscale_and_norm()))
        lrs = optimizer.step(clocks(update))
        optimizer.zero_grad()
    return lrs


@pytest.mark.parametrize(("settings", "oracle"), ORACLES)
def test_each_kind_with_decay_and_warm_up_equals_pytorch(settings, oracle):
    settings = settings | {"lr": 0.05, "weight_decay": 0.1}
    actual, expected = network(), network()
    task = TaskDefaults.parse(
        {"optimizer": settings, "schedule": {"kind": "constant", "warmup": 4}}
    )
    run(actual, GroupedOptimizer(actual, task), range(1, 7))
    optimizer = oracle(expected.parameters(), **{k: v for k, v in settings.items() if k != "kind"})
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 4, 1))
    for update in range(1, 7):
        optimizer.zero_grad()
        backward(expected, update)
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


@pytest.mark.parametrize("settings", [{"kind": "muon"}, *(settings for settings, _ in ORACLES)])
def test_saved_state_continues_exactly(settings):
    task, whole = TaskDefaults.parse({"optimizer": settings}), network()
    run(whole, first := GroupedOptimizer(whole, task), range(1, 4))
    resumed = copy.deepcopy(whole)
    second = GroupedOptimizer(resumed, task)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    run(whole, first, range(4, 7))
    run(resumed, second, range(4, 7))
    assert same_tensors(whole.state_dict(), resumed.state_dict())


def test_muon_agrees_with_pytorchs_to_its_precision():
    start, actual, expected = network(), network(), network()
    muon = Muon([actual[0].weight, actual[2].weight], momentum=0.9, steps=5)
    muon.param_groups[0].update(lr=0.02, weight_decay=0.3)
    oracle = optim.Muon(
        [expected[0].weight, expected[2].weight], 0.02, 0.3, momentum=0.9, ns_steps=5
    )
    for model, optimizer in ((actual, muon), (expected, oracle)):
        for update in range(4):
            model.zero_grad()
            backward(model, update)
            optimizer.step()
    for layer in (0, 2):
        moved = (expected[layer].weight - start[layer].weight).norm()
        assert (actual[layer].weight - expected[layer].weight).norm() < 0.05 * moved


def test_orthogonalising_brings_singular_values_near_one():
    torch.manual_seed(0)
    values = torch.linalg.svdvals(newton_schulz(100 * torch.randn(3, 16, 48), steps=4))
    assert 0.6 < values.min() < values.max() < 1.3


@pytest.mark.parametrize(
    ("clipping", "expected"),
    [({}, [3, -4]), ({"clip_norm": 1}, [0.6, -0.8]), ({"clip_value": 3.5}, [3, -3.5])],
)
def test_clipping_reports_the_norm_from_before(clipping, expected):
    model = nn.Linear(2, 1, bias=False)
    model.weight.grad = torch.tensor([[3.0, -4.0]])
    optimizer = GroupedOptimizer(model, TaskDefaults.parse(clipping))
    assert optimizer.unscale_and_norm() == 5
    optimizer.clip_gradients(5)
    assert model.weight.grad[0].tolist() == pytest.approx(expected)


def test_a_group_has_its_own_optimiser_and_schedule():
    group = {"match": ["2"], "optimizer": {"kind": "sgd", "lr": 0.5}, "schedule": {"warmup": 10}}
    model = network()
    optimizer = GroupedOptimizer(
        model, TaskDefaults.parse({"optimizer": "adam", "groups": [group]})
    )
    assert run(model, optimizer, [1]) == {"2": 0.05, "default": 0.003}
    assert {key.split("/")[1] for key in optimizer.state_dict()} == {"0.weight", "0.bias"}


def test_adadelta_can_decay_its_epsilon_instead_of_its_learning_rate():
    eps = {"kind": "epoch_decay", "value": 1e-4, "factor": 0.01}
    models = network(), network()
    for model, value in zip(models, (eps, 1e-6), strict=True):
        task = TaskDefaults.parse({"optimizer": {"kind": "adadelta", "eps": value}})
        run(model, GroupedOptimizer(model, task), [11])
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=1e-7, rtol=0)


def test_a_scaled_clamp_and_learning_rates_by_fan_in_give_the_step_computed_by_hand():
    model = network()
    task = {"optimizer": {"kind": "sgd", "lr": 3, "per_fan_in": True}}
    task |= {"clip_value": 0.001, "clip_scale": 0.02}
    backward(model, 1)
    expected = []
    for parameter, inputs in zip(model.parameters(), (6, 6, 10, 10), strict=True):
        limit = 0.001 + 0.02 * parameter.abs()
        assert (parameter.grad.abs() > limit).any()
        expected.append(parameter - 3 / inputs * parameter.grad.clamp(-limit, limit))
    model.zero_grad()
    run(model, GroupedOptimizer(model, TaskDefaults.parse(task)), [1])
    torch.testing.assert_close(list(model.parameters()), expected)
