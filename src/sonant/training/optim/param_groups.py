"""A task's optimiser: parameter groups, learning-rate schedules, clipping and saved state."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sonant.model.model import match_parameters
from sonant.training.config.schema import TaskDefaults
from sonant.training.optim.optimizers import NamedParams, Optimizer, OptimizerSettings
from sonant.utils.devices import beside
from sonant.utils.parallel import single_threaded
from sonant.utils.schedules import Clocks, Schedule, value_at
from sonant.utils.settings import SettingError

_MIN_PARALLEL_NUMEL = 32_768  # PyTorch's other operations use one thread below this size too.


class _ParamGroup(NamedTuple):
    """One of a recipe's parameter groups, with the PyTorch optimisers that update it."""

    name: str
    settings: OptimizerSettings
    schedule: Schedule
    optimizers: list[Optimizer]


def validate_param_patterns(model: nn.Module, task: TaskDefaults) -> None:
    """Check `freeze` and `groups` before training, since the task's stage may begin much later."""
    params = dict(model.named_parameters())
    if len(match_parameters(params, task.freeze, "freeze")) == len(params):
        raise SettingError(("freeze",), "this freezes the whole model. Leave something to learn.")
    assigned: set[str] = set()
    for index, group in enumerate(task.groups):
        matched = match_parameters(params, group.match, "groups")
        if matched <= assigned:
            reason = "it has no parameters of its own. Put it before the wider group, or remove it."
            raise SettingError(("groups", index), reason)
        assigned |= matched


class GroupedOptimizer:
    """Updates a model whose parameter groups may each have their own optimiser and schedule.

    A parameter belongs to the first of the task's `groups` that matches it, or else to `default`.
    """

    def __init__(self, model: nn.Module, task: TaskDefaults) -> None:
        self._model, self._task = model, task
        params = dict(model.named_parameters())
        self._names: dict[Tensor, str] = {param: name for name, param in params.items()}
        self.parameters = list(params.values())
        self._groups: list[_ParamGroup] = []
        unassigned = dict(params)
        for index, group in enumerate(task.groups):
            matched = match_parameters(params, group.match, "groups")
            members = {name: unassigned.pop(name) for name in list(unassigned) if name in matched}
            self._add_group(",".join(group.match), *task.group_settings(index), members)
        self._add_group("default", task.optimizer, task.schedule, unassigned)

    def _add_group(
        self, name: str, settings: OptimizerSettings, schedule: Schedule, params: NamedParams
    ) -> None:
        by_fan_in: dict[int, dict[str, nn.Parameter]] = {}
        for key, param in params.items():
            by_fan_in.setdefault(self._fan_in(key) if settings.per_fan_in else 1, {})[key] = param
        optimizers = []
        for fan_in, members in by_fan_in.items():
            for optimizer in settings.build(members):
                optimizers.append(optimizer)
                for options in optimizer.param_groups:
                    options["lr_scale"] = options.get("lr_scale", 1.0) / fan_in
        if optimizers:
            self._groups.append(_ParamGroup(name, settings, schedule, optimizers))

    def _fan_in(self, name: str) -> int:
        """Return the fan-in of the layer that holds this parameter, or 1 if it has no `weight`."""
        weight = getattr(self._model.get_submodule(name.rpartition(".")[0]), "weight", None)
        return weight[0].numel() if isinstance(weight, Tensor) else 1

    def _gradients(self) -> list[Tensor]:
        return [grad for param in self.parameters if (grad := param.grad) is not None]

    def unscale_and_norm(self, loss_scale: float = 1.0) -> Tensor:
        """Divide the gradients by `loss_scale`, and return their total norm."""
        grads = self._gradients()
        if grads and loss_scale != 1:
            torch._foreach_div_(grads, loss_scale)
        if grads and grads[0].is_cpu:
            from sonant.kernels.optim import are_plain, total_norm  # numba is slow to import.

            if are_plain(grads):
                return torch.tensor(total_norm(grads))
        return nn.utils.get_total_norm(grads, foreach=True)

    def clip_gradients(self, norm: float) -> None:
        """Clip the gradients by value, and then by norm. `norm` is their norm before clipping."""
        task = self._task
        if task.clip_value or task.clip_scale:
            params = [param for param in self.parameters if param.grad is not None]
            for param in params:
                assert param.grad is not None
                limit: Any = task.clip_value or 0.0
                if task.clip_scale:
                    limit = task.clip_scale * param.detach().abs() + limit
                param.grad.clamp_(-limit, limit)
            if params and task.clip_norm:
                nn.utils.clip_grad_norm_(params, task.clip_norm, foreach=True)
        elif task.clip_norm and norm > task.clip_norm:
            torch._foreach_mul_(self._gradients(), task.clip_norm / (norm + 1e-6))

    def step(self, clocks: Clocks) -> dict[str, float]:
        """Update the parameters that have a gradient, and return each group's learning rate."""
        lrs = {}
        for name, settings, schedule, optimizers in self._groups:
            lrs[name] = schedule.at(clocks, settings.lr)
            weight_decay = value_at(settings.weight_decay, clocks)
            eps = getattr(settings, "eps", None)
            for optimizer in optimizers:
                for options in optimizer.param_groups:
                    options["lr"] = lrs[name] * options["lr_scale"]
                    options["weight_decay"] = weight_decay * options.get("decay_scale", 1.0)
                    if eps is not None:
                        options["eps"] = value_at(eps, clocks)
                with single_threaded() if _prefers_single_thread(optimizer) else nullcontext():
                    optimizer.step()
        return lrs

    def zero_grad(self) -> None:
        """Set the gradients to `None`. With zeros, momentum and decay would move frozen weights."""
        for param in self.parameters:
            param.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        """Return the optimisers' state, with keys of the form `OPTIMISER/PARAMETER/KEY`."""
        return {
            f"{prefix}/{key}": torch.as_tensor(value)
            for prefix, optimizer, param in self._named_params()
            for key, value in optimizer.state.get(param, {}).items()
            if value is not None
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the state. A parameter whose kind of optimiser has changed starts afresh."""
        owners = {prefix: (optimizer, param) for prefix, optimizer, param in self._named_params()}
        for name, value in state.items():
            prefix, _, key = name.rpartition("/")
            if prefix in owners:
                optimizer, param = owners[prefix]
                # Only a fused optimiser keeps its step count on the parameter's device.
                stays_on_cpu = key == "step" and not optimizer.defaults.get("fused")
                optimizer.state[param][key] = value if stays_on_cpu else beside(value, param)

    def _named_params(self) -> Iterator[tuple[str, Optimizer, Tensor]]:
        """Yield each parameter's prefix in the state dict, its optimiser, and the parameter."""
        for group in self._groups:
            for optimizer in group.optimizers:
                for options in optimizer.param_groups:
                    # RMSprop's state has different tensors with momentum than without it.
                    kind = group.settings.kind + ("+momentum" if options.get("momentum") else "")
                    for param in options["params"]:
                        yield f"{kind}/{self._names[param]}", optimizer, param


def _prefers_single_thread(optimizer: Optimizer) -> bool:
    """A fused optimiser wakes all the threads for each parameter, however small that is."""
    sizes = [param.numel() for group in optimizer.param_groups for param in group["params"]]
    return bool(optimizer.defaults.get("fused")) and sum(sizes) < _MIN_PARALLEL_NUMEL * len(sizes)
