"""Building, loading and copying models without touching more memory than is needed."""

import pytest
import torch
from torch import nn

from sonant.model.file_format import limit_model_size
from sonant.model.io import load_model, save_model
from sonant.model.weights import (
    SkipRandomInit,
    assign_weights,
    copy_sharing_weights,
    count_parameters,
    frozen_names,
    unshare_weights,
)
from tests.helpers import same_tensors, tiny_model


class Quantized(nn.Module):
    """It has 8-bit weights of both kinds, a tied parameter, statistics and a computed table."""

    def __init__(self, width=4):
        super().__init__()
        self.buffer = nn.Buffer(torch.zeros(width, width, dtype=torch.int8))
        self.param = nn.Parameter(torch.empty(4, 4, dtype=torch.int8), requires_grad=False)
        self.low, self.high = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
        self.embedding, self.output = nn.Embedding(4, 4), nn.Linear(4, 4)
        self.output.weight = self.embedding.weight
        table = torch.empty(4).uniform_(generator=torch.Generator().manual_seed(0))
        self.table = nn.Buffer(table, persistent=False)


def addresses(model):
    return {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}


def test_a_model_is_built_without_random_draws_and_takes_over_the_weights():
    original = Quantized()
    weights = {name: tensor.clone() for name, tensor in original.state_dict().items()}
    weights["low.bias"] = torch.ones(4, dtype=torch.float64)
    random_state = torch.get_rng_state()
    with SkipRandomInit():
        model = Quantized()
    assert torch.get_rng_state().equal(random_state)
    assign_weights(model, weights)
    assert same_tensors(model.state_dict(), weights) and model.table.equal(original.table)
    copied = {name for name, at in addresses(model).items() if at != weights[name].data_ptr()}
    assert copied == {"low.bias", "embedding.weight"} and model.low.bias.dtype == torch.float32
    assert model.output.weight is model.embedding.weight and not model.param.requires_grad


@pytest.mark.parametrize("encoder", ["lean", "conformer", "lstm"])
def test_a_loaded_model_computes_what_the_saved_one_did(tmp_path, encoder):
    model = tiny_model(encoder).eval()
    save_model(model, tmp_path / "model.sonant")
    inputs = torch.randn(1, 40, model.frontend.width), torch.tensor([40])
    outputs = (m(*inputs)["encoder"].values for m in (model, load_model(tmp_path)))
    assert torch.equal(*outputs)


def test_only_what_no_task_can_change_is_frozen():
    model, always = Quantized(), {"buffer", "param"}
    assert frozen_names(model, [["low"], []]) == always
    low = set(model.low.state_dict(prefix="low."))
    assert frozen_names(model, [["low", "high"], ["low", "high.bias"]]) == {
        *always,
        *low,
        "high.bias",
    }
    assert frozen_names(model, [["embedding"]]) == {*always, "embedding.weight", "output.weight"}


def test_a_copy_shares_only_its_frozen_weights():
    model = Quantized()
    frozen, copy = frozen_names(model, [["low"]]), copy_sharing_weights(model)
    unshare_weights(copy, frozen)
    assert {name for name, _ in addresses(model).items() & addresses(copy).items()} == frozen
    assert same_tensors(copy.state_dict(), model.state_dict())
    assert copy.output.weight is copy.embedding.weight
    copy.low.requires_grad_(False)
    assert model.low.weight.requires_grad


def test_quantised_buffers_count_towards_a_models_size():
    assert count_parameters(Quantized()) == 16 + 16 + 2 * 8 + 16 + 4
    with limit_model_size(Quantized(2000).state_dict().values()):
        Quantized(2000)
    with limit_model_size([]), pytest.raises(RuntimeError, match="larger network"):
        Quantized(2000)
