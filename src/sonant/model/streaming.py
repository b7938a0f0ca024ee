"""Running a model on one utterance while it is being said."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sonant.audio.reading import Samples
from sonant.audio.running import Sliding
from sonant.model.encoders.chunked import ChunkedEncoder, Past
from sonant.model.frontends.base import AudioFrontend
from sonant.model.model import Model
from sonant.model.taps import Frames, Taps


class ModelStream:
    """Gives the taps that the whole utterance would have in chunks. It works on portions of its own
    choosing, so that not even rounding depends on how the samples arrive."""

    def __init__(self, model: Model) -> None:
        frontend, encoder = model.frontend, model.encoder
        assert isinstance(frontend, AudioFrontend) and isinstance(encoder, ChunkedEncoder)
        self._model, self._encoder, self._chunk = model, encoder, model.chunk()
        self._extract = Sliding(frontend.features, frontend.reach)
        self._normalise = frontend.running_normaliser()
        self._front = Sliding(self._through_front, encoder.front.reach)
        self._stride, hop = model.taps["encoder"].stride, frontend.reach.stride
        self._portion = hop * self._chunk * self._stride
        ahead = encoder.front.reach.after + encoder.future * self._stride
        self._wanted = self._portion + hop * ahead + frontend.reach.after
        self.look_ahead_seconds = self._wanted / frontend.rate
        """The longest from a sample's arrival until its frame is given."""
        self._like = next(encoder.front.parameters())
        self._past: Past = {}
        self._samples: Samples = np.zeros(0, np.float32)
        self._features: list[NDArray[np.float32]] = []
        self._fronted: list[NDArray[np.float32]] = []

    @property
    def lacking(self) -> int:
        """The samples that the next chunk still waits for."""
        return self._wanted - len(self._samples)

    def __call__(self, samples: Samples, is_last: bool) -> Iterator[Taps]:
        """Each chunk that these samples complete, as a batch of one."""
        self._samples = np.concatenate([self._samples, samples])
        while len(self._samples) >= self._wanted:
            portion, self._samples = np.split(self._samples, [self._wanted])
            self._wanted = self._portion
            yield from self._chunks(portion, is_last=False)
        if is_last:
            yield from self._chunks(self._samples, is_last=True)

    def _chunks(self, samples: Samples, is_last: bool) -> Iterator[Taps]:
        new = self._normalise(self._extract(samples, is_last))
        features = np.concatenate([*self._features, new])
        fronted = np.concatenate([*self._fronted, self._front(new, is_last)])
        each = self._stride // self._encoder.front.reach.stride
        size, needed = self._chunk * self._stride, each * (self._chunk + self._encoder.future)
        while len(fronted) >= (1 if is_last else needed):
            layers = self._encoder.step(self._tensor(fronted[:needed]), self._chunk, self._past)
            outputs = map(Frames.of, [self._tensor(features[:size]), *layers])
            yield self._model.named(dict(enumerate(outputs)))
            features, fronted = features[size:], fronted[each * self._chunk :]
        self._features, self._fronted = [features], [fronted]

    def _through_front(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        return self._encoder.front(Frames.of(self._tensor(features)))[0].numpy(force=True)

    def _tensor(self, array: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(array).to(self._like)
