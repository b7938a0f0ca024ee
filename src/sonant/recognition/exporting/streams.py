"""The main graph of a model that streams: a chunk at a time, with its state passed in and out.

Each call takes the end of the audio that it holds for the end of the utterance. That is right if
it is, and harmless if it is not, since the chunk does not look so far ahead.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sonant.audio.running import Reach
from sonant.model.encoders.branches import SelfAttention
from sonant.model.encoders.chunked import ChunkedEncoder, Past
from sonant.model.frontends.base import AudioFrontend
from sonant.model.model import Model
from sonant.model.taps import Frames
from sonant.recognition.exporting.features import Extractor, count_of
from sonant.recognition.exporting.graphs import (
    Graph,
    Named,
    Traceable,
    compare,
    numbered,
    runner,
    starting,
)
from sonant.recognition.exporting.heads import Ending
from sonant.recognition.exporting.normalising import Totals, running
from sonant.recognition.exporting.probes import probe, taps_of

_CHECKED_SECONDS = 3.1  # Longer than attention's usual history.


class Stream(nn.Module):
    def __init__(self, model: Model, frontend: AudioFrontend, ending: Ending) -> None:
        super().__init__()
        encoder = model.encoder
        assert isinstance(encoder, ChunkedEncoder)
        self.model, self.frontend, self.features = model, frontend, Extractor(frontend)
        self.encoder, self._ending, self._chunk = encoder, ending, model.chunk()
        stride, hop = model.taps["encoder"].stride, frontend.reach.stride
        self._size, self._each = self._chunk * stride, stride // encoder.front.reach.stride
        # Reading at least a frame ahead is what tells it that there is more.
        ahead = max(encoder.front.reach.after + encoder.future * stride, 1)
        self._portion = hop * self._size
        self._wanted = self._portion + hop * ahead + frontend.reach.after
        self.metadata = {"first_samples": self._wanted, "chunk_samples": self._portion}
        self._past: Past = {}
        encoder.step(self._fronted(torch.zeros(1, frontend.width)), self._chunk, self._past)

    def _start(self) -> Named:
        bins = self.frontend.width
        state = [torch.tensor(0), torch.zeros(0), torch.zeros(0, bins), *Totals.at_first(bins)]
        for module, kept in self._past.items():
            is_growing = isinstance(module, SelfAttention)
            state += [one[:0] if is_growing else torch.zeros_like(one) for one in _parts(kept)]
        return numbered("state", state)

    def _step(self, given: Named) -> Named:
        done, held, earlier, *rest = starting("state", given)
        totals, rest = Totals(*rest[:4]), rest[4:]
        past: Past = {}
        for module, like in self._past.items():
            own = tuple(rest.pop(0) for _ in _parts(like))
            past[module] = own if isinstance(like, tuple) else own[0]

        hop, front = self.frontend.reach.stride, self.encoder.front.reach
        old, next_old = (
            one.clamp(max=_lead(self.frontend.reach)) for one in (done, done + self._size)
        )
        held = torch.cat([held, given["samples"]])
        raw = self.features(held[: old * hop + self._wanted])[old:]
        new, totals = running(self.frontend, raw, totals, self._wanted // hop + 1)
        fronted = self._fronted(torch.cat([earlier, new]))[count_of(earlier) // front.stride :]
        needed = self._each * (self._chunk + self.encoder.future)
        layers = self.encoder.step(fronted[:needed], self._chunk, past)
        taps = self.model.named(dict(enumerate(map(Frames.of, [new[: self._size], *layers]))))

        state = [
            done + self._size,
            held[(old + self._size - next_old) * hop :],
            torch.cat([earlier, new[: self._size]])[-_lead(front) * front.stride :],
            *(one[: self._size][-1:] for one in totals),
            *(one for module in self._past for one in _parts(past[module])),
        ]
        outputs = {self._ending.output: self._ending.read(taps)[0]}
        return outputs | {"more": count_of(new) > self._size} | numbered("next_state", state)

    def _fronted(self, features: Tensor) -> Tensor:
        return self.encoder.front(Frames.of(features))[0]

    def _calls(
        self, step: Callable[[Any], Mapping[str, Any]], samples: Any, state: Mapping[str, Any]
    ) -> Iterator[tuple[Any, Any]]:
        """The inputs and the frames of each call, as tensors or as arrays."""
        start, end = 0, self._wanted
        while True:
            found = step(given := {"samples": samples[start:end], **state})
            yield given, found[self._ending.output]
            if not found["more"]:
                return
            state = {name: found[f"next_{name}"] for name in state}
            start, end = end, end + self._portion

    def trace(self) -> Graph:
        examples = []
        for count in (self._wanted + 2 * self._portion, 1):
            calls = self._calls(self._step, probe(self.frontend, count), self._start())
            examples += [given for given, _ in calls]
        return Traceable(self._step, self, [examples[1], *examples]).trace()

    def finish(self, traced: Graph) -> Graph:
        return traced

    def check(self, graph: Graph, is_int8: bool) -> None:
        run, start = runner(graph), {name: one.numpy() for name, one in self._start().items()}
        longest = self._wanted + self._portion + int(_CHECKED_SECONDS * self.frontend.rate)
        for count in (longest, self._wanted + self._portion + 1, self._wanted // 2, 2):
            samples = probe(self.frontend, count)
            found = np.concatenate([own for _, own in self._calls(run, samples.numpy(), start)])
            wanted = self._ending.read(taps_of(self.model, samples))[0]
            compare(self._ending.output, found, wanted, is_int8)


def _lead(reach: Reach) -> int:
    """How many earlier outputs' inputs must be kept."""
    return 1 + reach.before // reach.stride


def _parts(kept: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return kept if isinstance(kept, tuple) else (kept,)
