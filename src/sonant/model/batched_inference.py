"""What heads carry from each utterance of a conversation into the next."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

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


class BatchRunner:
    """For a model whose heads carry nothing, this changes nothing."""

    def __init__(self, model: Model, heads: Sequence[str] | None = None) -> None:
        self._model, settings = model, model.settings.heads
        self._heads = [
            model.head(name) for name in heads or settings if settings[name].conversation_label()
        ]
        self.states: dict[str, Tensor] = {}
        """By `head/conversation`."""

    def run(
        self,
        features: Callable[[int], Features],
        seconds: Sequence[float],
        names: Sequence[Hashable],
        stored: Sequence[int] = (),
    ) -> Iterator[tuple[Indices, Tensor, Tensor, Taps]]:
        """Inference: each batch's members, inputs, lengths and taps. Utterances with the same name
        are a conversation, in the order given."""
        for indices in inference_batches(seconds, names if self._heads else None):
            refresh_threads()
            inputs, lengths = pad_features([features(at) for at in indices.tolist()])
            own = [names[at] for at in indices]
            self.save_states(
                taps := self.restore_states(self._model(inputs, lengths, stored=stored), own), own
            )
            yield indices, inputs, lengths, taps

    def restore_states(self, taps: Taps, names: Sequence[Hashable]) -> Taps:
        """With a tap for each head, of what it had after each row's last utterance, or zeros."""
        for head in self._heads:
            states = [self.states.get(f"{head.name}/{name}") for name in names]
            if known := [state for state in states if state is not None]:
                own = [known[0] * 0 if one is None else one for one in states]
                rows = torch.stack([to_device(one, self._model.device) for one in own])
                taps = taps | {head.carryover_tap: Frames(rows[:, None], torch.ones(len(rows)))}
        return taps

    def save_states(
        self, taps: Taps, names: Sequence[Hashable], batch: Batch | None = None
    ) -> None:
        """The state after the batch's transcripts, or with no batch, after what each head hears."""
        for head in self._heads:
            states = head.carryover_state(
                taps, batch
            ).nan_to_num()  # One bad update must not spread.
            self.states |= {f"{head.name}/{n}": one for n, one in zip(names, states, strict=True)}

    def drop_states(self, names: Iterable[Hashable]) -> None:
        for head, name in itertools.product(self._heads, names):
            self.states.pop(f"{head.name}/{name}", None)


def run_inference(model: Model, examples: Sequence[Example]) -> Iterator[tuple[Batch, Taps]]:
    """Inference on a set, in batches."""
    order, names = conversation_order(
        [one.utterance for one in examples], model.settings.conversation_label
    )
    ordered = [examples[at] for at in order]
    seconds = [one.seconds for one in ordered]
    for indices, inputs, lengths, taps in BatchRunner(model).run(
        lambda at: ordered[at].features(),
        seconds,
        names,
        examples[0].cached_layers if examples else (),
    ):
        yield Batch([ordered[at] for at in indices], inputs, lengths), taps
