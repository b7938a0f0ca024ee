"""What heads carry from each utterance of a conversation into the next."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from sonant.audio.features import Features
from sonant.cores.sharing import renew_claim
from sonant.corpus.batching import Batch, Indices, decoding_batches, pad
from sonant.corpus.cache import Example
from sonant.corpus.conversations import in_conversation
from sonant.devices import send
from sonant.model.model import Model
from sonant.model.taps import Frames, Taps


class Conversations:
    """For a model whose heads carry nothing, this changes nothing."""

    def __init__(self, model: Model, heads: Sequence[str] | None = None) -> None:
        self._model, settings = model, model.settings.heads
        self._heads = [model.head(name) for name in heads or settings if settings[name].follows()]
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
        for indices in decoding_batches(seconds, names if self._heads else None):
            renew_claim()
            inputs, lengths = pad([features(at) for at in indices.tolist()])
            own = [names[at] for at in indices]
            self.keep(taps := self.recall(self._model(inputs, lengths, stored=stored), own), own)
            yield indices, inputs, lengths, taps

    def recall(self, taps: Taps, names: Sequence[Hashable]) -> Taps:
        """With a tap for each head, of what it had after each row's last utterance, or zeros."""
        for head in self._heads:
            states = [self.states.get(f"{head.name}/{name}") for name in names]
            if known := [state for state in states if state is not None]:
                own = [known[0] * 0 if one is None else one for one in states]
                rows = torch.stack([send(one, self._model.device) for one in own])
                taps = taps | {head.carried_tap: Frames(rows[:, None], torch.ones(len(rows)))}
        return taps

    def keep(self, taps: Taps, names: Sequence[Hashable], batch: Batch | None = None) -> None:
        """The state after the batch's transcripts, or with no batch, after what each head hears."""
        for head in self._heads:
            states = head.carried(taps, batch).nan_to_num()  # One bad update must not spread.
            self.states |= {f"{head.name}/{n}": one for n, one in zip(names, states, strict=True)}

    def forget(self, names: Iterable[Hashable]) -> None:
        for head, name in itertools.product(self._heads, names):
            self.states.pop(f"{head.name}/{name}", None)


def run_over(model: Model, examples: Sequence[Example]) -> Iterator[tuple[Batch, Taps]]:
    """Inference on a set, in batches."""
    order, names = in_conversation([one.utterance for one in examples], model.settings.conversation)
    ordered = [examples[at] for at in order]
    seconds = [one.seconds for one in ordered]
    for indices, inputs, lengths, taps in Conversations(model).run(
        lambda at: ordered[at].features(), seconds, names, examples[0].stored if examples else ()
    ):
        yield Batch([ordered[at] for at in indices], inputs, lengths), taps
