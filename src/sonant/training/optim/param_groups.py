"""One task's optimisers: groups, rates, clipping, and state that is saved by name."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim

from sonant.model.model import match_parameters
from sonant.training.config.schema import TaskDefaults
from sonant.training.optim.optimizers import OptimizerSettings
from sonant.utils.devices import beside
from sonant.utils.parallel import single_threaded
from sonant.utils.schedules import Clocks, Schedule, value_at
from sonant.utils.settings import SettingError

_MIN_PARALLEL_NUMEL = 32_768  # Elements. PyTorch's other operations have the same threshold.


@dataclass(frozen=True)
class _ParamGroup:
    name: str
    settings: OptimizerSettings
    schedule: Schedule
    optimizers: list[optim.Optimizer]


def validate_param_patterns(model: nn.Module, task: TaskDefaults) -> None:
    """Refuse now what would otherwise fail, or do nothing, when the task's stage begins."""
    names = dict(model.named_parameters())
    if len(match_parameters(names, task.freeze, "freeze")) == len(names):
        raise SettingError(("freeze",), "this freezes the whole model. Leave something to learn.")
    taken: set[str] = set()
    for index, group in enumerate(task.groups):
        if (own := match_parameters(names, group.match, "groups")) <= taken:
            reason = "it has no parameters of its own. Put it before the wider group, or remove it."
            raise SettingError(("groups", index), reason)
        taken |= own


class GroupedOptimizer:
    def __init__(self, model: nn.Module, task: TaskDefaults) -> None:
        self._model, self._task = model, task
        parameters = dict(model.named_parameters())
        self._names: dict[Tensor, str] = {one: name for name, one in parameters.items()}
        self.parameters = list(parameters.values())
        self._groups: list[_ParamGroup] = []
        left = dict(parameters)
        for index, group in enumerate(task.groups):
            names = match_parameters(parameters, group.match, "groups")
            own = {name: left.pop(name) for name in list(left) if name in names}
            self._add_group(",".join(group.match), *task.group_settings(index), own)
        self._add_group("default", task.optimizer, task.schedule, left)

    def _add_group(
        self,
        name: str,
        settings: OptimizerSettings,
        schedule: Schedule,
        parameters: Mapping[str, nn.Parameter],
    ) -> None:
        parts: dict[int, dict[str, nn.Parameter]] = {}
        for key, parameter in parameters.items():
            parts.setdefault(self._fan_in(key) if settings.per_fan_in else 1, {})[key] = parameter
        optimizers = []
        for fan_in, own in parts.items():
            optimizers += (built := settings.build(own))
            for options in (options for one in built for options in one.param_groups):
                options["lr_scale"] = options.get("lr_scale", 1.0) / fan_in
        if optimizers:
            self._groups.append(_ParamGroup(name, settings, schedule, optimizers))

    def _fan_in(self, name: str) -> int:
        """That of the weight of the layer that has this parameter, or 1."""
        weight = getattr(self._model.get_submodule(name.rpartition(".")[0]), "weight", None)
        return weight[0].numel() if isinstance(weight, Tensor) else 1

    def unscale_and_norm(self, scale: float = 1.0) -> Tensor:
        """Divide the gradients by `scale`, and return their norm."""
        gradients = [one.grad for one in self.parameters if one.grad is not None]
        if gradients and scale != 1:
            torch._foreach_div_(gradients, scale)
        return nn.utils.get_total_norm(gradients, foreach=True)

    def clip_gradients(self, norm: float) -> None:
        moving = [parameter for parameter in self.parameters if parameter.grad is not None]
        if moving and (self._task.clip_value or self._task.clip_scale):
            for parameter in moving:
                limit: Any = self._task.clip_value or 0.0
                if self._task.clip_scale:
                    limit = self._task.clip_scale * parameter.detach().abs() + limit
                parameter.grad.clamp_(-limit, limit)  # type: ignore[union-attr]
            if self._task.clip_norm:
                nn.utils.clip_grad_norm_(moving, self._task.clip_norm, foreach=True)
        elif self._task.clip_norm and norm > self._task.clip_norm:
            gradients = [one.grad for one in moving if one.grad is not None]
            torch._foreach_mul_(gradients, self._task.clip_norm / (norm + 1e-6))

    def step(self, clocks: Clocks) -> dict[str, float]:
        """Move the parameters that have a gradient, and return each group's rate."""
        rates = {}
        for group in self._groups:
            rates[group.name] = rate = group.schedule.at(clocks, group.settings.lr)
            decay = value_at(group.settings.weight_decay, clocks)
            for optimizer in group.optimizers:
                for options in optimizer.param_groups:
                    options["lr"] = rate * options.get("lr_scale", 1.0)
                    options["weight_decay"] = decay * options.get("decay_scale", 1.0)
                    if (eps := getattr(group.settings, "eps", None)) is not None:
                        options["eps"] = value_at(eps, clocks)
                with single_threaded() if _prefers_single_thread(optimizer) else nullcontext():
                    optimizer.step()
        return rates

    def zero_grad(self) -> None:
        """No gradient, unlike a zero one, leaves a parameter safe from momentum and decay."""
        for parameter in self.parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{prefix}/{key}": torch.as_tensor(value)
            for prefix, optimizer, parameter in self._named_params()
            for key, value in optimizer.state.get(parameter, {}).items()
            if value is not None
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """A parameter that has moved to another kind of optimiser starts afresh."""
        slots = {
            prefix: (optimizer, parameter) for prefix, optimizer, parameter in self._named_params()
        }
        for name, value in state.items():
            prefix, _, key = name.rpartition("/")
            if prefix in slots:
                optimizer, parameter = slots[prefix]
                # Only a fused optimiser counts its steps on the device.
                stays = key == "step" and not optimizer.defaults.get("fused")
                optimizer.state[parameter][key] = value if stays else beside(value, parameter)

    def _named_params(self) -> Iterator[tuple[str, optim.Optimizer, Tensor]]:
        for group in self._groups:
            for optimizer in group.optimizers:
                for options in optimizer.param_groups:
                    # RMSprop holds other tensors with momentum than without.
                    kind = group.settings.kind + ("+momentum" if options.get("momentum") else "")
                    for parameter in options["params"]:
                        yield f"{kind}/{self._names[parameter]}", optimizer, parameter


def _prefers_single_thread(optimizer: optim.Optimizer) -> bool:
    """A fused optimiser wakes all the threads for each parameter, however small."""
    sizes = [tensor.numel() for group in optimizer.param_groups for tensor in group["params"]]
    return bool(optimizer.defaults.get("fused")) and sum(sizes) < _MIN_PARALLEL_NUMEL * len(sizes)
