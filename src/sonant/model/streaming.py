"""Running a model on one utterance while it is being said."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sonant.audio.io import Samples
from sonant.audio.streaming import SlidingWindow
from sonant.model.encoders.base import EncoderCache, StreamingEncoder
from sonant.model.encoders.fused import use_fused_kernels
from sonant.model.frontends.base import AudioFrontend
from sonant.model.model import Model
from sonant.model.taps import Frames, Taps


class StreamingModel:
    """Gives the taps that the whole utterance would have in chunks. It works on portions of its own
    choosing, so that not even rounding depends on how the samples arrive."""

    def __init__(self, model: Model) -> None:
        frontend, encoder = model.frontend, model.encoder
        assert isinstance(frontend, AudioFrontend) and isinstance(encoder, StreamingEncoder)
        use_fused_kernels(encoder)
        self._model, self._encoder, self._chunk_frames = model, encoder, model.chunk_frames()
        self._extract = SlidingWindow(frontend.compute_features, frontend.receptive_field)
        self._normalize = frontend.running_normalizer()
        self._subsampling = SlidingWindow(self._subsample, encoder.front.receptive_field)
        self._stride, hop = model.taps["encoder"].stride, frontend.receptive_field.stride
        self._chunk_samples = hop * self._chunk_frames * self._stride
        ahead = encoder.front.receptive_field.right + encoder.lookahead * self._stride
        self._next_samples = self._chunk_samples + hop * ahead + frontend.receptive_field.right
        self.look_ahead_seconds = self._next_samples / frontend.sample_rate
        """The longest from a sample's arrival until its frame is given."""
        self._reference_param = next(encoder.front.parameters())
        self._cache: EncoderCache = {}
        self._samples: Samples = np.zeros(0, np.float32)
        self._features: list[NDArray[np.float32]] = []
        self._subsampled: list[NDArray[np.float32]] = []

    @property
    def samples_needed(self) -> int:
        """The samples that the next chunk still waits for."""
        return self._next_samples - len(self._samples)

    def __call__(self, samples: Samples, is_last: bool) -> Iterator[Taps]:
        """Each chunk that these samples complete, as a batch of one."""
        self._samples = np.concatenate([self._samples, samples])
        while len(self._samples) >= self._next_samples:
            portion, self._samples = np.split(self._samples, [self._next_samples])
            self._next_samples = self._chunk_samples
            yield from self._run_chunks(portion, is_last=False)
        if is_last:
            yield from self._run_chunks(self._samples, is_last=True)

    def _run_chunks(self, samples: Samples, is_last: bool) -> Iterator[Taps]:
        new = self._normalize(self._extract(samples, is_last))
        features = np.concatenate([*self._features, new])
        fronted = np.concatenate([*self._subsampled, self._subsampling(new, is_last)])
        each = self._stride // self._encoder.front.receptive_field.stride
        size, needed = (
            self._chunk_frames * self._stride,
            each * (self._chunk_frames + self._encoder.lookahead),
        )
        while len(fronted) >= (1 if is_last else needed):
            layers = self._encoder.forward_chunk(
                self._to_tensor(fronted[:needed]), self._chunk_frames, self._cache
            )
            outputs = map(Frames.from_single, [self._to_tensor(features[:size]), *layers])
            yield self._model.to_taps(dict(enumerate(outputs)))
            features, fronted = features[size:], fronted[each * self._chunk_frames :]
        self._features, self._subsampled = [features], [fronted]

    def _subsample(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        return self._encoder.front(Frames.from_single(self._to_tensor(features)))[0].numpy(
            force=True
        )

    def _to_tensor(self, array: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(array).to(self._reference_param)
