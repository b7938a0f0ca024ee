"""One task's optimisers: groups, rates, clipping, and state that is saved by name."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim

from sonant.cores.openmp import single_threaded
from sonant.devices import beside
from sonant.model.model import select_names
from sonant.schedules import Clocks, Schedule, current
from sonant.settings import SettingError
from sonant.training.optimizers import OptimizerSettings
from sonant.training.recipe import TaskDefaults

_WORTH_THREADS = 32_768  # Elements. PyTorch's other operations have the same threshold.


@dataclass(frozen=True)
class _Group:
    name: str
    settings: OptimizerSettings
    schedule: Schedule
    optimizers: list[optim.Optimizer]


def check_names(model: nn.Module, task: TaskDefaults) -> None:
    """Refuse now what would otherwise fail, or do nothing, when the task's stage begins."""
    names = dict(model.named_parameters())
    if len(select_names(names, task.freeze, "freeze")) == len(names):
        raise SettingError(("freeze",), "this freezes the whole model. Leave something to learn.")
    taken: set[str] = set()
    for index, group in enumerate(task.groups):
        if (own := select_names(names, group.match, "groups")) <= taken:
            reason = "it has no parameters of its own. Put it before the wider group, or remove it."
            raise SettingError(("groups", index), reason)
        taken |= own


class Optimization:
    def __init__(self, model: nn.Module, task: TaskDefaults) -> None:
        self._model, self._task = model, task
        parameters = dict(model.named_parameters())
        self._names: dict[Tensor, str] = {one: name for name, one in parameters.items()}
        self.parameters = list(parameters.values())
        self._groups: list[_Group] = []
        left = dict(parameters)
        for index, group in enumerate(task.groups):
            names = select_names(parameters, group.match, "groups")
            own = {name: left.pop(name) for name in list(left) if name in names}
            self._add(",".join(group.match), *task.optimization(index), own)
        self._add("default", task.optimizer, task.schedule, left)

    def _add(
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
            self._groups.append(_Group(name, settings, schedule, optimizers))

    def _fan_in(self, name: str) -> int:
        """That of the weight of the layer that has this parameter, or 1."""
        weight = getattr(self._model.get_submodule(name.rpartition(".")[0]), "weight", None)
        return weight[0].numel() if isinstance(weight, Tensor) else 1

    def unscaled_norm(self, scale: float = 1.0) -> Tensor:
        """Divide the gradients by `scale`, and return their norm."""
        gradients = [one.grad for one in self.parameters if one.grad is not None]
        if gradients and scale != 1:
            torch._foreach_div_(gradients, scale)
        return nn.utils.get_total_norm(gradients, foreach=True)

    def clip(self, norm: float) -> None:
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
            decay = current(group.settings.weight_decay, clocks)
            for optimizer in group.optimizers:
                for options in optimizer.param_groups:
                    options["lr"] = rate * options.get("lr_scale", 1.0)
                    options["weight_decay"] = decay * options.get("decay_scale", 1.0)
                    if (eps := getattr(group.settings, "eps", None)) is not None:
                        options["eps"] = current(eps, clocks)
                with single_threaded() if _has_small_steps(optimizer) else nullcontext():
                    optimizer.step()
        return rates

    def clear(self) -> None:
        """No gradient, unlike a zero one, leaves a parameter safe from momentum and decay."""
        for parameter in self.parameters:
            parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        return {
            f"{prefix}/{key}": torch.as_tensor(value)
            for prefix, optimizer, parameter in self._slots()
            for key, value in optimizer.state.get(parameter, {}).items()
            if value is not None
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """A parameter that has moved to another kind of optimiser starts afresh."""
        slots = {prefix: (optimizer, parameter) for prefix, optimizer, parameter in self._slots()}
        for name, value in state.items():
            prefix, _, key = name.rpartition("/")
            if prefix in slots:
                optimizer, parameter = slots[prefix]
                # Only a fused optimiser counts its steps on the device.
                stays = key == "step" and not optimizer.defaults.get("fused")
                optimizer.state[parameter][key] = value if stays else beside(value, parameter)

    def _slots(self) -> Iterator[tuple[str, optim.Optimizer, Tensor]]:
        for group in self._groups:
            for optimizer in group.optimizers:
                for options in optimizer.param_groups:
                    # RMSprop holds other tensors with momentum than without.
                    kind = group.settings.kind + ("+momentum" if options.get("momentum") else "")
                    for parameter in options["params"]:
                        yield f"{kind}/{self._names[parameter]}", optimizer, parameter


def _has_small_steps(optimizer: optim.Optimizer) -> bool:
    """A fused optimiser wakes all the threads for each parameter, however small."""
    sizes = [tensor.numel() for group in optimizer.param_groups for tensor in group["params"]]
    return bool(optimizer.defaults.get("fused")) and sum(sizes) < _WORTH_THREADS * len(sizes)
