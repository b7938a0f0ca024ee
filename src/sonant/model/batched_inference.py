"""Running a model over many utterances in batches, and the state that conversations carry.

An attention head with `conversation` set starts each utterance in the decoder state in which the
previous one ended. `ConversationStates` holds those states, for training and inference alike.
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sonant.audio.features import Features
from sonant.corpus.batch import (
    Batch,
    Example,
    Indices,
    conversation_order,
    inference_batches,
    pad_features,
)
from sonant.model.model import Model
from sonant.model.taps import Frames, Taps
from sonant.utils.devices import to_device
from sonant.utils.parallel import refresh_threads

_STATE_PREFIX = "carried/"  # Checkpoints store each state as `carried/HEAD/CONVERSATION`.


def run_inference(model: Model, examples: Sequence[Example]) -> Iterator[tuple[Batch, Taps]]:
    """Run the model over examples, and yield each batch with its taps."""
    utterances = [example.utterance for example in examples]
    order, conversations = conversation_order(utterances, model.settings.conversation_label)
    ordered = [examples[i] for i in order]
    seconds = [example.seconds for example in ordered]
    cached_layers = examples[0].cached_layers if examples else ()
    states = ConversationStates(model)
    for indices, inputs, lengths, taps in run_batches(
        model, lambda i: ordered[i].features(), seconds, conversations, states, cached_layers
    ):
        yield Batch([ordered[i] for i in indices], inputs, lengths), taps


def run_batches(
    model: Model,
    features: Callable[[int], Features],
    seconds: Sequence[float],
    conversations: Sequence[Hashable],
    states: "ConversationStates",
    cached_layers: Sequence[int] = (),
) -> Iterator[tuple[Indices, Tensor, Tensor, Taps]]:
    """Batch utterances by duration, and yield each batch's indices, inputs, lengths and taps.

    `features(i)` loads utterance i. If the model follows conversations, utterances with the same
    id in `conversations` are run one after another, in the order given.
    """
    for indices in inference_batches(seconds, conversations if states.heads else None):
        refresh_threads()
        inputs, lengths = pad_features([features(i) for i in indices.tolist()])
        ids = [conversations[i] for i in indices]
        taps = states.restore(model(inputs, lengths, stored=cached_layers), ids)
        states.save(taps, ids)
        yield indices, inputs, lengths, taps


class ConversationStates:
    """The latest state of each open conversation, for each head that follows conversations.

    If there is no such head, its methods do nothing.
    """

    def __init__(self, model: Model, head_names: Sequence[str] | None = None) -> None:
        self._model, settings = model, model.settings.heads
        names = [name for name in head_names or settings if settings[name].conversation_label()]
        self.heads = [model.head(name) for name in names]
        self._states: dict[str, Tensor] = {}  # By `HEAD/CONVERSATION`.

    def restore(self, taps: Taps, ids: Sequence[Hashable]) -> Taps:
        """Return the taps, plus each head's states for these conversations. New ones get zeros."""
        for head in self.heads:
            states = [self._states.get(f"{head.name}/{conversation}") for conversation in ids]
            if known := [state for state in states if state is not None]:
                filled = [known[0] * 0 if state is None else state for state in states]
                rows = torch.stack([to_device(state, self._model.device) for state in filled])
                taps = taps | {head.carryover_tap: Frames(rows[:, None], torch.ones(len(rows)))}
        return taps

    def save(self, taps: Taps, ids: Sequence[Hashable], batch: Batch | None = None) -> None:
        """Keep the states after the batch's transcripts, or without one, after the hypotheses."""
        for head in self.heads:
            # A NaN from one bad update must not spread through the rest of the conversation.
            states = head.carryover_state(taps, batch).nan_to_num()
            for conversation, state in zip(ids, states, strict=True):
                self._states[f"{head.name}/{conversation}"] = state

    def drop(self, ids: Iterable[Hashable]) -> None:
        """Forget the conversations that have ended."""
        for head, conversation in itertools.product(self.heads, ids):
            self._states.pop(f"{head.name}/{conversation}", None)

    def synchronize(
        self, updated: Collection[str], ended: list[str], all_gather: Callable[[Any], list[Any]]
    ) -> None:
        """Exchange changes with the other workers, as any may get a conversation's next turn."""
        keys = [key for key in self._states if key.partition("/")[2] in updated]
        changes = {key: self._states[key].cpu() for key in keys}
        for worker_changes, worker_ended in all_gather((changes, ended)):
            self._states |= worker_changes
            self.drop(worker_ended)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the states, under their names in a checkpoint."""
        return {_STATE_PREFIX + key: state for key, state in self._states.items()}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Replace all the states by those in `tensors`, which may hold other things too."""
        keys = [key for key in tensors if key.startswith(_STATE_PREFIX)]
        self._states = {key.removeprefix(_STATE_PREFIX): tensors[key] for key in keys}
