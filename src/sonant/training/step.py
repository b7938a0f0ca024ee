"""One training step: the forward pass, the losses, the backward pass and the optimiser step.

Start at `Task.train_step`. It has the stage's update rule call `Task.forward_backward` on one or
more batches, sums the gradients over the workers, and steps the optimiser. The end of the file
applies `torch.compile` and activation checkpointing to the encoder's blocks.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sonant.corpus.batch import Batch
from sonant.model.batched_inference import ConversationStates
from sonant.model.encoders.fused import use_fused_kernels
from sonant.model.heads.base import Loss
from sonant.model.model import Model, match_parameters
from sonant.model.taps import Taps
from sonant.training.config.schema import Recipe, TaskSettings
from sonant.training.data.sampler import group_by_label
from sonant.training.data.task_data import TaskData
from sonant.training.distributed import SINGLE_PROCESS, DistributedContext
from sonant.training.methods.base import Episode, Objective, PendingLoss, StepResult, UpdateRule
from sonant.training.optim.optimizers import LossScaler, autocast
from sonant.training.optim.param_groups import GroupedOptimizer
from sonant.utils.console import log
from sonant.utils.devices import is_out_of_memory, seed_torch
from sonant.utils.errors import TrainingError
from sonant.utils.parallel import adaptive_threads, set_omp_threads
from sonant.utils.schedules import Clocks, value_at
from sonant.utils.seeds import derive_seed
from sonant.utils.settings import SettingError

_LOSS_SCALE_KEY = "loss_scale"  # Its name in `TaskState.tensors`, and so in checkpoints.


@dataclass(frozen=True)
class TaskState:
    """What a task carries into its next stage, or through a checkpoint."""

    position: int = 0
    """The number of batches that its loader has given."""
    batches_per_pass: int = 1
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """The optimiser's state, the loss scale, and the decoder states of open conversations."""


class Task:
    """A data loader, a set of weighted losses, and the optimiser that trains the model on them."""

    def __init__(
        self,
        settings: TaskSettings,
        model: Model,
        objectives: Mapping[str, Objective],
        data: TaskData,
        state: TaskState,
        dist: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        use_fused_kernels(model)
        self.model, self.loader, self.accumulate = model, data.loader, settings.accumulate
        self._settings, self._objectives, self._data, self._dist = settings, objectives, data, dist
        # The workers that split each batch. For MAML they split its groups, and each works alone.
        self._batch_dist = data.data_parallel
        self._frozen = match_parameters(dict(model.named_parameters()), settings.freeze, "freeze")
        self._max_input_numel = math.inf  # Of a micro-batch. Running out of memory lowers it.
        self._warned_of_oom = False
        # If the batch size has changed, the same point in the data is another number of batches.
        batches_per_pass = self.loader.sampler.batches_per_pass
        self.loader.position = state.position * batches_per_pass // state.batches_per_pass
        self.optimizer = GroupedOptimizer(model, settings)
        self.optimizer.load_state_dict(state.tensors)
        self._conversations = ConversationStates(model, data.heads)
        self._conversations.load_state_dict(state.tensors)
        self._scaler = None
        if settings.precision == "float16":
            saved = state.tensors.get(_LOSS_SCALE_KEY)
            self._scaler = LossScaler() if saved is None else LossScaler(*saved.tolist())

    def state(self) -> TaskState:
        """Return all that is needed to continue this task later."""
        tensors = self.optimizer.state_dict() | self._conversations.state_dict()
        if self._scaler:
            tensors[_LOSS_SCALE_KEY] = torch.tensor(astuple(self._scaler))
        return TaskState(self.loader.position, self.loader.sampler.batches_per_pass, tensors)

    @property
    def loss_scale(self) -> float:
        """The factor on the loss and the gradients, which is 1 except in float16."""
        return self._scaler.value if self._scaler else 1.0

    def activate(self) -> None:
        """Put the model in training mode, and freeze the parameters that this task leaves alone."""
        self.model.train()
        for name, param in self.model.named_parameters():
            param.requires_grad_(name not in self._frozen)
        if self._frozen:  # A wholly frozen module has no dropout, and keeps its running statistics.
            for module in self.model.modules():
                is_trainable = [param.requires_grad for param in module.parameters()]
                if is_trainable and not any(is_trainable):
                    module.eval()

    @adaptive_threads(exact=True)
    def train_step(self, rule: UpdateRule, clocks: Clocks, seed: int) -> StepResult:
        """Compute the gradients and update the weights. Every worker gets the same result.

        After running out of memory or a float16 overflow, the step is retried on the same data.
        If the result has a `skip_reason`, no weight has changed.
        """
        position, conversations = self.loader.position, self._conversations.state_dict()
        num_threads = torch.get_num_threads()
        while True:
            seed_torch(seed + self._dist.rank, self.model.device)
            local = StepResult()
            rule.compute_gradients(self, clocks, local)  # This calls `forward_backward`.
            with local.timed("update"):
                self._dist.all_reduce_gradients(self.optimizer.parameters)
                local.materialize(self.optimizer.unscale_and_norm(self.loss_scale))
                gathered = self._dist.all_gather_object(local, "an update")
            result = replace(StepResult.merge(gathered), phase_seconds=local.phase_seconds)
            if not self._should_retry(result):
                break
            set_omp_threads(num_threads)  # The failure may have come inside a single-threaded part.
            self.optimizer.zero_grad()
            self.loader.close()
            self.loader.position = position
            self._conversations.load_state_dict(conversations)

        with result.timed("update"):
            if not result.skip_reason:
                self.optimizer.clip_gradients(result.grad_norm)
                result.lrs = self.optimizer.step(clocks)
                self._after_step(result)
            self.optimizer.zero_grad()
        return result

    def forward_backward(
        self, batch: Batch, result: StepResult, weight: float, is_support: bool = False
    ) -> None:
        """Add the gradient of the task's weighted losses on `batch`, times `weight * loss_scale`.

        Each loss is a mean over the whole batch, however that is split among workers and into
        micro-batches. The losses of a support batch (MAML's inner loop) are not logged.
        """
        loss_weights = self._loss_weights(batch, is_support)
        micro_batches = self._micro_batches(batch)
        is_split = len(micro_batches) > 1

        # The means need each loss's count over the whole batch before any backward pass. Only one
        # micro-batch's activations fit in memory, so a split batch is run forward twice.
        counts = dict.fromkeys(loss_weights, 0)
        for micro_batch in micro_batches:
            with self._catch_oom(micro_batch, result), torch.set_grad_enabled(not is_split):
                taps, losses = self._forward(micro_batch, loss_weights, result)
                counts = {name: counts[name] + loss.count for name, loss in losses.items()}
        totals = self._batch_dist.all_reduce_ints(list(counts.values()), "the sizes of a batch")
        factors = {name: weight / max(total, 1) for name, total in zip(counts, totals, strict=True)}

        for micro_batch in micro_batches:
            if result.oom_batches:
                break
            with self._catch_oom(micro_batch, result):
                if is_split:
                    taps, losses = self._forward(micro_batch, loss_weights, result)
                ids = [example.utterance.id for example in micro_batch.examples]
                for name in losses:
                    detached = replace(losses[name], values=losses[name].values.detach())
                    mean_factor = 0.0 if is_support else factors[name]
                    pending = PendingLoss(name, detached, ids, mean_factor, loss_weights[name])
                    result.pending_losses.append(pending)
                self._conversations.save(taps, self._conversation_ids(micro_batch), micro_batch)
                scales = {key: self.loss_scale * factors[key] * loss_weights[key] for key in losses}
                self._backward(losses, scales, result)
                del taps, losses
                micro_batch.shared.clear()
        self._sync_conversations(batch)

    def _forward(
        self, batch: Batch, loss_names: Iterable[str], result: StepResult
    ) -> tuple[Taps, dict[str, Loss]]:
        """Run the frontend and the encoder, and compute the named losses from their outputs."""
        assert batch.clocks
        settings, cached_layers = self._settings, batch.examples[0].cached_layers
        chunks = settings.chunk_seconds or (None,)
        chunk = chunks[derive_seed("chunk", batch.clocks.run.update) % len(chunks)]
        mask = value_at(settings.mask or 0.0, batch.clocks)
        with self._cudnn_guard():
            with result.timed("forward"):
                with autocast(settings.precision, self.model.device):
                    inputs, lengths = batch.inputs, batch.lengths
                    taps = self.model(inputs, lengths, chunk, mask, cached_layers, batch.seeds)
                if settings.precision != "float32":  # Heads and losses run in full precision.
                    taps = {name: tap.in_full_precision() for name, tap in taps.items()}
                taps = self._conversations.restore(taps, self._conversation_ids(batch))
            with result.timed("loss"):
                return taps, {name: self._loss(name, taps, batch) for name in loss_names}

    def _loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        """Compute one loss, named as in a recipe: an objective, `HEAD` or `HEAD.LOSS`."""
        if name in self._objectives:
            return self._objectives[name].loss(self.model, taps, batch)
        head_name, _, loss_name = name.partition(".")
        return self.model.head(head_name).loss(loss_name, taps, batch)

    def _backward(
        self, losses: Mapping[str, Loss], scales: Mapping[str, float], result: StepResult
    ) -> None:
        terms = [scales[name] * loss.values.sum() for name, loss in losses.items()]
        if not terms:  # Every loss's weight may be scheduled to zero at this update.
            return
        total = sum(terms[1:], terms[0])
        if not total.requires_grad:
            reason = "every parameter that affects these losses is frozen. Unfreeze some."
            raise SettingError(("freeze",), reason)
        with result.timed("backward"):
            torch.autograd.backward(total)

    def _loss_weights(self, batch: Batch, is_support: bool) -> dict[str, float]:
        """Return the losses' current weights, leaving out the losses that take no part."""
        assert batch.clocks
        weights = {}
        for name, scheduled in self._settings.losses.items():
            head = self.model.settings.heads.get(name.partition(".")[0])
            weight = value_at(scheduled, batch.clocks)
            # MAML's inner loop adapts to one group, so it skips the group classifiers' losses.
            if weight and not (is_support and head and head.is_group_classifier):
                weights[name] = weight
        return weights

    def _cudnn_guard(self) -> AbstractContextManager[object]:
        """Disable cuDNN if an RNN is frozen, since it has no backward pass in evaluation mode."""
        modules = self.model.modules() if self.model.device.type == "cuda" else ()
        if any(isinstance(module, nn.RNNBase) and not module.training for module in modules):
            return torch.backends.cudnn.flags(enabled=False)
        return nullcontext()

    def _after_step(self, result: StepResult) -> None:
        """Let the loss scale grow, and show each head the metrics that its main loss reported."""
        if self._scaler:
            result.metrics[_LOSS_SCALE_KEY] = self._scaler.value
            self._scaler.record_good_step()
        metrics_by_head: dict[str, dict[str, float]] = {}
        for key, value in result.metrics.items():
            name, _, metric = key.partition(".")
            if name in self.model.heads and name in result.losses:
                metrics_by_head.setdefault(name, {})[metric] = value
        for name, metrics in metrics_by_head.items():
            self.model.head(name).after_update(metrics)

    # Recovering from running out of memory, and from float16 overflow.

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        """Split the batch into as few parts as are expected to fit in memory."""
        size = len(batch.examples)
        count = min(math.ceil(batch.inputs.numel() / self._max_input_numel), size)
        if count <= 1:
            return [batch] if size else []
        return [batch.select_rows(rows.tolist()) for rows in np.array_split(np.arange(size), count)]

    @contextmanager
    def _catch_oom(self, batch: Batch, result: StepResult) -> Iterator[None]:
        """Record running out of memory and carry on, to stay in step with the other workers."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            batch.shared.clear()
            result.oom_batches.append([example.utterance.id for example in batch.examples])
            if len(batch.examples) > 1:
                self._max_input_numel = min(self._max_input_numel, batch.inputs.numel() / 2)

    def _should_retry(self, result: StepResult) -> bool:
        """Decide whether smaller micro-batches or a lower loss scale could save a failed step."""
        if result.oom_batches:
            can_split = all(len(ids) > 1 for ids in result.oom_batches)
            if can_split and not self._warned_of_oom:
                log.warning("Out of memory, so large batches are now split. That is slower.")
                self._warned_of_oom = True
            return can_split
        if result.is_finite or not self._scaler:
            return False
        if not self._scaler.back_off():
            raise TrainingError(
                f"Stopped: with float16 loss scaling, at any scale, {result.skip_reason}. Check "
                "those utterances, or resume with --set precision=bfloat16 or float32."
            )
        return True

    # Batches for the update rule.

    def next_batch(self, clocks: Clocks, result: StepResult) -> Batch:
        """Load this worker's part of the next batch, and record its utterances in `result`."""
        with result.timed("loading"):
            batch = self.loader.next_batch(clocks)
        result.problems += batch.problems
        # For MAML every worker loads the whole batch, which must be counted only once.
        is_replicated = self._batch_dist.world_size < self._dist.world_size
        if self._dist.is_main or not is_replicated:
            result.audio_seconds += sum(example.seconds for example in batch.examples)
            result.utterance_ids += [example.utterance.id for example in batch.examples]
        return batch

    def next_episodes(self, clocks: Clocks, result: StepResult) -> list[Episode]:
        """Return an episode for each of this worker's groups in the next batch.

        A group is halved into support and query. If the task has separate query data
        (meta-transfer), the whole group is the support, and it gets a share of a query batch.
        """
        batch = self.next_batch(clocks, result)
        utterances = (example.utterance for example in batch.examples)
        groups = list(group_by_label(utterances, self._data.group_by).values())
        weight = 1 / max(len(groups), 1)
        queries = None
        if self._data.query_loader:
            with result.timed("loading"):
                queries = self._data.query_loader.batch_at(self.loader.position - 1, clocks)
            result.problems += queries.problems
        episodes = []
        for index, rows in list(enumerate(groups))[self._dist.shard]:
            if queries is None:
                half = len(rows) // 2
                support = batch.select_rows(rows[:half]) if half else None
                episodes.append(Episode(support, batch.select_rows(rows[half:]), weight))
            elif size := len(queries.examples):
                query = queries.select_rows(range(index % size, size, len(groups)))
                episodes.append(Episode(batch.select_rows(rows), query, weight))
        return episodes

    # Heads that carry a decoder state from one utterance of a conversation to the next.

    def _conversation_ids(self, batch: Batch) -> list[str]:
        turns = self._data.turns
        return [turns[ex.utterance.id].conversation for ex in batch.examples] if turns else []

    def _sync_conversations(self, batch: Batch) -> None:
        if not self._data.turns:
            return
        turns = [self._data.turns[example.utterance.id] for example in batch.examples]
        ended = [turn.conversation for turn in turns if turn.is_last]
        self._conversations.synchronize(
            self._conversation_ids(batch),
            ended,
            lambda changes: self._batch_dist.all_gather_object(changes, "the conversations"),
        )


def blocks_to_wrap(model: Model, recipe: Recipe) -> list[nn.Module]:
    """Return the encoder blocks that the recipe's `compile` and `recompute` apply to, if set."""
    if not (recipe.compile or recipe.recompute):
        return []
    children = model.encoder.named_children()
    blocks = [block for name, block in children if name.removeprefix("layer").isdecimal()]
    # An RNN's state or a running mean would advance each time that the block was run.
    modules = (module for block in blocks for module in block.modules())
    is_stateful = any(isinstance(m, nn.RNNBase) or list(m.buffers()) for m in modules)
    if is_stateful or not blocks:
        cause = "its layers keep a state" if blocks else "it has no separate layers"
        reason = f"the {recipe.model.encoder.kind} encoder cannot do this: {cause}. Leave it out."
        raise SettingError(("compile" if recipe.compile else "recompute",), reason)
    return blocks


@contextmanager
def wrap_encoder_blocks(model: Model, recipe: Recipe) -> Iterator[None]:
    """Temporarily train the encoder's blocks with `torch.compile` or activation checkpointing."""
    use_fused_kernels(model)  # This must come first, since it changes each block's `forward`.
    blocks = blocks_to_wrap(model, recipe)
    for block in blocks:
        vars(block)["forward"] = _wrap_forward(block.forward, recipe)
    try:
        yield
    finally:
        for block in blocks:
            del vars(block)["forward"]


def _wrap_forward(eager: Callable[..., Any], recipe: Recipe) -> Callable[..., Any]:
    run = torch.compile(eager, dynamic=True) if recipe.compile else eager

    def forward(*args: Any) -> Any:
        if not torch.is_grad_enabled():
            return eager(*args)
        return checkpoint(run, *args, use_reentrant=False) if recipe.recompute else run(*args)

    return forward
