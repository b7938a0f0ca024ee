"""The gradient of a task's losses on one batch, however workers and memory part it.

A task: a data stream, weighted losses and an optimiser.

Trading memory, or a slow start, for the speed of the encoder's layers.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sonant.corpus.batch import Batch
from sonant.model.batched_inference import BatchRunner
from sonant.model.encoders.fused import use_fused_kernels
from sonant.model.heads.base import Loss
from sonant.model.model import Model, match_parameters
from sonant.model.taps import Taps
from sonant.training.config.schema import Recipe, TaskSettings
from sonant.training.data.sampler import group_by_label
from sonant.training.data.task_data import TaskData
from sonant.training.distributed import SINGLE_PROCESS, DistributedContext
from sonant.training.methods.base import Episode, Objective, PendingLoss, StepResult, UpdateRuleLike
from sonant.training.optim.optimizers import LossScaler, autocast
from sonant.training.optim.param_groups import GroupedOptimizer
from sonant.utils.console import log
from sonant.utils.devices import is_out_of_memory, seed_torch
from sonant.utils.errors import TrainingError
from sonant.utils.parallel import adaptive_threads, set_omp_threads
from sonant.utils.schedules import Clocks, value_at
from sonant.utils.seeds import derive_seed
from sonant.utils.settings import SettingError


class _ForwardBackward:
    def __init__(
        self,
        settings: TaskSettings,
        model: Model,
        objectives: Mapping[str, Objective],
        feed: TaskData,
    ) -> None:
        self._settings, self._model, self._objectives = settings, model, objectives
        self._turns, self._dist = feed.turns, feed.data_parallel
        self.conversation_context = BatchRunner(model, feed.heads)
        self._max_input_numel = math.inf  # In one pass, so far as running out of memory has shown.

    def accumulate(
        self, batch: Batch, outcome: StepResult, share: float, scale: float, is_support: bool
    ) -> None:
        """Each loss is divided by its count in the whole batch, so that comes first. A support has
        no losses that tell groups apart."""
        weights, parts = self._loss_weights(batch, is_support), self._micro_batches(batch)
        counts, found = dict.fromkeys(weights, 0), []
        for part in parts:  # Only one part's activations fit, so with more, each is run twice.
            with self._catch_oom(part, outcome), torch.set_grad_enabled(len(parts) == 1):
                found = [self._forward_losses(part, weights, outcome)]
                counts = {name: counts[name] + one.count for name, one in found[0][1].items()}
        totals = self._dist.all_reduce_ints([*counts.values()], "the sizes of a batch")
        shares = {name: share / max(total, 1) for name, total in zip(counts, totals, strict=True)}
        for part in parts:
            with self._catch_oom(part, outcome):
                if outcome.oom_batches:
                    break
                taps, losses = (
                    found.pop() if len(parts) == 1 else self._forward_losses(part, weights, outcome)
                )
                ids = [example.utterance.id for example in part.examples]
                for name, loss in losses.items():
                    own, part_of_mean = loss.values.detach(), shares[name] * (not is_support)
                    outcome.pending_losses.append(
                        PendingLoss(
                            name, replace(loss, values=own), ids, part_of_mean, weights[name]
                        )
                    )
                self.conversation_context.save_states(taps, self._conversation_ids(part), part)
                self._backward(losses, {n: scale * shares[n] * weights[n] for n in losses}, outcome)
                del taps, losses
                part.shared.clear()
        self._sync_conversations(batch)

    def _loss_weights(self, batch: Batch, is_support: bool) -> dict[str, float]:
        assert batch.clocks
        weights = {}
        for name, scheduled in self._settings.losses.items():
            head = self._model.settings.heads.get(name.partition(".")[0])
            weight = value_at(scheduled, batch.clocks)
            if weight and not (is_support and head and head.is_group_classifier):
                weights[name] = weight
        return weights

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        rows = len(batch.examples)
        if (count := min(math.ceil(batch.inputs.numel() / self._max_input_numel), rows)) <= 1:
            return [batch] if rows else []
        return [batch.select_rows(own.tolist()) for own in np.array_split(np.arange(rows), count)]

    @contextmanager
    def _catch_oom(self, part: Batch, outcome: StepResult) -> Iterator[None]:
        """The other workers go on, so this one does too, and all then try the update again."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            part.shared.clear()
            outcome.oom_batches.append([example.utterance.id for example in part.examples])
            if len(part.examples) > 1:
                self._max_input_numel = min(self._max_input_numel, part.inputs.numel() / 2)

    def _forward_losses(
        self, batch: Batch, weights: Mapping[str, float], outcome: StepResult
    ) -> tuple[Taps, dict[str, Loss]]:
        with self._cudnn_guard():
            with outcome.timed("forward"):
                taps = self.conversation_context.restore_states(
                    self._forward(batch), self._conversation_ids(batch)
                )
            with outcome.timed("loss"):
                return taps, {name: self._loss(name, taps, batch) for name in weights}

    def _cudnn_guard(self) -> AbstractContextManager[object]:
        """It has no backward pass for a recurrent layer in evaluation mode, as a frozen one is."""
        modules = self._model.modules() if self._model.device.type == "cuda" else ()
        is_resting = any(isinstance(one, nn.RNNBase) and not one.training for one in modules)
        return torch.backends.cudnn.flags(enabled=False) if is_resting else nullcontext()

    def _forward(self, batch: Batch) -> Taps:
        assert batch.clocks
        own, stored = self._settings, batch.examples[0].cached_layers
        chunks = own.chunk_seconds or (None,)
        chunk = chunks[derive_seed("chunk", batch.clocks.run.update) % len(chunks)]
        mask = value_at(own.mask or 0.0, batch.clocks)
        with autocast(own.precision, self._model.device):
            taps = self._model(batch.inputs, batch.lengths, chunk, mask, stored, batch.seeds)
        if own.precision == "float32":
            return taps
        return {  # Heads and losses keep the full precision.
            name: one.map(Tensor.float) if one.values.element_size() == 2 else one
            for name, one in taps.items()
        }

    def _loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        if objective := self._objectives.get(name):
            return objective.loss(self._model, taps, batch)
        head, _, loss = name.partition(".")
        return self._model.head(head).loss(loss, taps, batch)

    def _backward(
        self, losses: Mapping[str, Loss], factors: Mapping[str, float], outcome: StepResult
    ) -> None:
        terms = [factors[name] * loss.values.sum() for name, loss in losses.items()]
        if not terms:  # Every weight may be scheduled to zero just now.
            return
        if not (total := sum(terms[1:], terms[0])).requires_grad:
            reason = "all that these losses depend on is frozen. Leave something to learn."
            raise SettingError(("freeze",), reason)
        with outcome.timed("backward"):
            torch.autograd.backward(total)

    def _conversation_ids(self, batch: Batch) -> list[str]:
        turns = self._turns
        return [turns[one.utterance.id].conversation for one in batch.examples] if turns else []

    def _sync_conversations(self, batch: Batch) -> None:
        """A conversation's next utterance may go to any worker."""
        if not self._turns:
            return
        turns = [self._turns[one.utterance.id] for one in batch.examples]
        names, states = {turn.conversation for turn in turns}, self.conversation_context.states
        new = {key: states[key].cpu() for key in states if key.partition("/")[2] in names}
        ended = [turn.conversation for turn in turns if turn.is_last]
        for theirs, over in self._dist.all_gather_object((new, ended), "the conversations"):
            self.conversation_context.states |= theirs
            self.conversation_context.drop_states(over)


_CONTEXT_PREFIX, _LOSS_SCALE_KEY = "carried/", "loss_scale"


@dataclass(frozen=True)
class TaskState:
    """What a task carries into its next stage, or through a checkpoint."""

    position: int = 0
    batches_per_epoch: int = 1
    tensors: dict[str, Tensor] = field(default_factory=dict)


class Task:
    def __init__(
        self,
        settings: TaskSettings,
        model: Model,
        objectives: Mapping[str, Objective],
        feed: TaskData,
        state: TaskState,
        team: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        use_fused_kernels(model)
        self.model, self.accumulate, self._dist = model, settings.accumulate, team
        self._frozen = match_parameters(dict(model.named_parameters()), settings.freeze, "freeze")
        self._backprop, self._losses = (
            _ForwardBackward(settings, model, objectives, feed),
            settings.losses,
        )
        self.loader, self._query_loader, self._group_label = (
            feed.loader,
            feed.query_loader,
            feed.group_by,
        )
        self._is_batch_replicated = feed.data_parallel.world_size < team.world_size
        # With another batch size, the same place in the data is another number of batches.
        self.loader.position = (
            state.position * self.loader.sampler.batches_per_pass // state.batches_per_epoch
        )
        self.optimizer, saved = GroupedOptimizer(model, settings), state.tensors
        self.optimizer.load_state_dict(saved)
        self._context = self._backprop.conversation_context
        self._context.states = {
            key.removeprefix(_CONTEXT_PREFIX): saved[key]
            for key in saved
            if key.startswith(_CONTEXT_PREFIX)
        }
        self._scaler, self._warned_of_oom = None, False
        if settings.precision == "float16":
            self._scaler = (
                LossScaler(*saved[_LOSS_SCALE_KEY].tolist())
                if _LOSS_SCALE_KEY in saved
                else LossScaler()
            )

    def state(self) -> TaskState:
        stream, carried = self.loader, self._context.states
        tensors = self.optimizer.state_dict() | {
            _CONTEXT_PREFIX + key: carried[key] for key in carried
        }
        tensors |= {_LOSS_SCALE_KEY: torch.tensor(astuple(self._scaler))} if self._scaler else {}
        return TaskState(stream.position, stream.sampler.batches_per_pass, tensors)

    @property
    def loss_scale(self) -> float:
        return self._scaler.value if self._scaler else 1.0

    def activate(self) -> None:
        """Set the model up for this task's updates."""
        self.model.train()
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name not in self._frozen)
        # A wholly frozen module also stops dropping out, and its running statistics stay put.
        for module in self.model.modules() if self._frozen else ():
            learning = [parameter.requires_grad for parameter in module.parameters()]
            if learning and not any(learning):
                module.eval()

    @adaptive_threads(exact=True)
    def train_step(self, rule: UpdateRuleLike, clocks: Clocks, seed: int) -> StepResult:
        """One that has a fault moves nothing. The outcome is the same for every worker."""
        position, carried = self.loader.position, dict(self._context.states)
        threads = torch.get_num_threads()
        while self._should_retry(outcome := self._try_step(rule, clocks, seed)):
            set_omp_threads(threads)  # The backward pass may have failed inside `run_serially`.
            self.optimizer.zero_grad()
            self.loader.close()
            self.loader.position, self._context.states = position, dict(carried)
        with outcome.timed("update"):
            if not outcome.skip_reason:
                self.optimizer.clip_gradients(outcome.grad_norm)
                outcome.lrs = self.optimizer.step(clocks)
                self._after_step(outcome)
            self.optimizer.zero_grad()
        return outcome

    def _try_step(self, rule: UpdateRuleLike, clocks: Clocks, seed: int) -> StepResult:
        seed_torch(seed + self._dist.rank, self.model.device)
        rule.compute_gradients(self, clocks, outcome := StepResult())
        with outcome.timed("update"):
            self._dist.all_reduce_gradients(self.optimizer.parameters)
            outcome.materialize(self.optimizer.unscale_and_norm(self.loss_scale))
            everyones = self._dist.all_gather_object(outcome, "an update")
        return replace(StepResult.merge(everyones), phase_seconds=outcome.phase_seconds)

    def _should_retry(self, outcome: StepResult) -> bool:
        if outcome.oom_batches:
            if (
                can_split := all(len(one) > 1 for one in outcome.oom_batches)
            ) and not self._warned_of_oom:
                log.warning("Out of memory, so large batches are now split. That is slower.")
                self._warned_of_oom = True
            return can_split
        if outcome.is_finite or not self._scaler:
            return False
        if not self._scaler.back_off():
            raise TrainingError(
                f"Stopped: in float16, at any scale, {outcome.skip_reason}. Check those, or resume with "  # noqa: E501
                "--set precision=bfloat16 or float32."
            )
        return True

    def _after_step(self, outcome: StepResult) -> None:
        if self._scaler:
            outcome.metrics[_LOSS_SCALE_KEY] = self._scaler.value
            self._scaler.record_good_step()
        for name in self.model.heads.keys() & outcome.losses.keys() if outcome.metrics else ():
            parts = ((key.partition("."), value) for key, value in outcome.metrics.items())
            if own := {key: value for (head, _, key), value in parts if head == name}:
                self.model.head(name).after_update(own)

    def next_batch(self, clocks: Clocks, outcome: StepResult) -> Batch:
        with outcome.timed("loading"):
            batch = self.loader.next_batch(clocks)
        outcome.problems += batch.problems
        if self._dist.is_main or not self._is_batch_replicated:
            outcome.audio_seconds += sum(example.seconds for example in batch.examples)
            outcome.utterance_ids += [example.utterance.id for example in batch.examples]
        return batch

    def next_episodes(self, clocks: Clocks, outcome: StepResult) -> list[Episode]:
        """This worker's groups of the next batch, as support and query with no utterance in common.
        With data for the queries, a group is all support, and gets a share of a batch of that."""
        batch = self.next_batch(clocks, outcome)
        groups = list(
            group_by_label((one.utterance for one in batch.examples), self._group_label).values()
        )
        mine, share = list(enumerate(groups))[self._dist.shard], 1 / max(len(groups), 1)
        if not self._query_loader:
            halves = ((own[: len(own) // 2], own[len(own) // 2 :]) for _, own in mine)
            return [
                Episode(batch.select_rows(first) if first else None, batch.select_rows(rest), share)
                for first, rest in halves
            ]
        with outcome.timed("loading"):
            queries = self._query_loader.batch_at(self.loader.position - 1, clocks)
        outcome.problems += queries.problems
        return [
            Episode(
                batch.select_rows(own),
                queries.select_rows(range(at % count, count, len(groups))),
                share,
            )
            for at, own in mine
            if (count := len(queries.examples))
        ]

    def forward_backward(
        self, batch: Batch, outcome: StepResult, share: float, is_support: bool = False
    ) -> None:
        """Add `share` of the gradient of the weighted losses, times `scale`."""
        self._backprop.accumulate(batch, outcome, share, self.loss_scale, is_support)


def blocks_to_wrap(model: Model, recipe: Recipe) -> list[nn.Module]:
    """Those that `compile` and `recompute` are for."""
    children = model.encoder.named_children()
    layers = [one for name, one in children if name.removeprefix("layer").isdecimal()]
    keys = [key for key in ("compile", "recompute") if getattr(recipe, key)]
    # A recurrent layer's state, or a running mean, would move on each time that it was run.
    has_state = any(
        isinstance(x, nn.RNNBase) or [*x.buffers()] for one in layers for x in one.modules()
    )
    if keys and (has_state or not layers):
        reason = f"the {recipe.model.encoder.kind} encoder's layers cannot do this. Leave it out."
        raise SettingError((keys[0],), reason)
    return layers if keys else []


@contextmanager
def wrap_encoder_blocks(model: Model, recipe: Recipe) -> Iterator[None]:
    use_fused_kernels(model)  # Before their `forward` is wrapped.
    for layer in (layers := blocks_to_wrap(model, recipe)):
        vars(layer)["forward"] = _wrap_forward(layer.forward, recipe)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _wrap_forward(plain: Callable[..., Any], recipe: Recipe) -> Callable[..., Any]:
    quick = torch.compile(plain, dynamic=True) if recipe.compile else plain

    def forward(*given: Any) -> Any:
        if not torch.is_grad_enabled():
            return plain(*given)
        return checkpoint(quick, *given, use_reentrant=False) if recipe.recompute else quick(*given)

    return forward
