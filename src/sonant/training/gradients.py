"""The gradient of a task's losses on one batch, however workers and memory part it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from sonant.corpus.batching import Batch
from sonant.devices import is_out_of_memory
from sonant.model.conversations import Conversations
from sonant.model.heads.base import Loss
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.schedules import current
from sonant.seeds import derive_seed
from sonant.settings import SettingError
from sonant.training.feeding import Feed
from sonant.training.objectives import Objective
from sonant.training.outcome import Outcome, Unread
from sonant.training.precision import computing_in
from sonant.training.recipe import TaskSettings


class Gradients:
    def __init__(
        self, settings: TaskSettings, model: Model, objectives: Mapping[str, Objective], feed: Feed
    ) -> None:
        self._settings, self._model, self._objectives = settings, model, objectives
        self._turns, self._sharing = feed.turns, feed.sharing
        self.carried = Conversations(model, feed.heads)
        self._most_inputs = math.inf  # In one pass, so far as running out of memory has shown.

    def add(
        self, batch: Batch, outcome: Outcome, share: float, scale: float, is_support: bool
    ) -> None:
        """Each loss is divided by its count in the whole batch, so that comes first. A support has
        no losses that tell groups apart."""
        weights, parts = self._weights(batch, is_support), self._parts(batch)
        counts, found = dict.fromkeys(weights, 0), []
        for part in parts:  # Only one part's activations fit, so with more, each is run twice.
            with self._minding_memory(part, outcome), torch.set_grad_enabled(len(parts) == 1):
                found = [self._run(part, weights, outcome)]
                counts = {name: counts[name] + one.count for name, one in found[0][1].items()}
        totals = self._sharing.sum([*counts.values()], "the sizes of a batch")
        shares = {name: share / max(total, 1) for name, total in zip(counts, totals, strict=True)}
        for part in parts:
            with self._minding_memory(part, outcome):
                if outcome.too_large:
                    break
                taps, losses = found.pop() if len(parts) == 1 else self._run(part, weights, outcome)
                ids = [example.utterance.id for example in part.examples]
                for name, loss in losses.items():
                    own, part_of_mean = loss.values.detach(), shares[name] * (not is_support)
                    outcome.unread.append(
                        Unread(name, replace(loss, values=own), ids, part_of_mean, weights[name])
                    )
                self.carried.keep(taps, self._conversations(part), part)
                self._backward(losses, {n: scale * shares[n] * weights[n] for n in losses}, outcome)
                del taps, losses
                part.shared.clear()
        self._pass_on(batch)

    def _weights(self, batch: Batch, is_support: bool) -> dict[str, float]:
        assert batch.clocks
        weights = {}
        for name, scheduled in self._settings.losses.items():
            head = self._model.settings.heads.get(name.partition(".")[0])
            weight = current(scheduled, batch.clocks)
            if weight and not (is_support and head and head.learns_groups):
                weights[name] = weight
        return weights

    def _parts(self, batch: Batch) -> list[Batch]:
        rows = len(batch.examples)
        if (count := min(math.ceil(batch.inputs.numel() / self._most_inputs), rows)) <= 1:
            return [batch] if rows else []
        return [batch.rows(own.tolist()) for own in np.array_split(np.arange(rows), count)]

    @contextmanager
    def _minding_memory(self, part: Batch, outcome: Outcome) -> Iterator[None]:
        """The other workers go on, so this one does too, and all then try the update again."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            part.shared.clear()
            outcome.too_large.append([example.utterance.id for example in part.examples])
            if len(part.examples) > 1:
                self._most_inputs = min(self._most_inputs, part.inputs.numel() / 2)

    def _run(
        self, batch: Batch, weights: Mapping[str, float], outcome: Outcome
    ) -> tuple[Taps, dict[str, Loss]]:
        with self._minding_cudnn():
            with outcome.timing("forward"):
                taps = self.carried.recall(self._forward(batch), self._conversations(batch))
            with outcome.timing("loss"):
                return taps, {name: self._loss(name, taps, batch) for name in weights}

    def _minding_cudnn(self) -> AbstractContextManager[object]:
        """It has no backward pass for a recurrent layer in evaluation mode, as a frozen one is."""
        modules = self._model.modules() if self._model.device.type == "cuda" else ()
        is_resting = any(isinstance(one, nn.RNNBase) and not one.training for one in modules)
        return torch.backends.cudnn.flags(enabled=False) if is_resting else nullcontext()

    def _forward(self, batch: Batch) -> Taps:
        assert batch.clocks
        own, stored = self._settings, batch.examples[0].stored
        chunks = own.chunk_seconds or (None,)
        chunk = chunks[derive_seed("chunk", batch.clocks.run.update) % len(chunks)]
        mask = current(own.mask or 0.0, batch.clocks)
        with computing_in(own.precision, self._model.device):
            taps = self._model(batch.inputs, batch.lengths, chunk, mask, stored, batch.seeds)
        if own.precision == "float32":
            return taps
        return {  # Heads and losses keep the full precision.
            name: one.through(Tensor.float) if one.values.element_size() == 2 else one
            for name, one in taps.items()
        }

    def _loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        if objective := self._objectives.get(name):
            return objective.loss(self._model, taps, batch)
        head, _, loss = name.partition(".")
        return self._model.head(head).loss(loss, taps, batch)

    def _backward(
        self, losses: Mapping[str, Loss], factors: Mapping[str, float], outcome: Outcome
    ) -> None:
        terms = [factors[name] * loss.values.sum() for name, loss in losses.items()]
        if not terms:  # Every weight may be scheduled to zero just now.
            return
        if not (total := sum(terms[1:], terms[0])).requires_grad:
            reason = "all that these losses depend on is frozen. Leave something to learn."
            raise SettingError(("freeze",), reason)
        with outcome.timing("backward"):
            torch.autograd.backward(total)

    def _conversations(self, batch: Batch) -> list[str]:
        turns = self._turns
        return [turns[one.utterance.id].conversation for one in batch.examples] if turns else []

    def _pass_on(self, batch: Batch) -> None:
        """A conversation's next utterance may go to any worker."""
        if not self._turns:
            return
        turns = [self._turns[one.utterance.id] for one in batch.examples]
        names, states = {turn.conversation for turn in turns}, self.carried.states
        new = {key: states[key].cpu() for key in states if key.partition("/")[2] in names}
        ended = [turn.conversation for turn in turns if turn.is_last]
        for theirs, over in self._sharing.gather((new, ended), "the conversations"):
            self.carried.states |= theirs
            self.carried.forget(over)
