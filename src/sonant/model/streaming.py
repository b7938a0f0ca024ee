"""Streaming inference: running the frontend and encoder chunk by chunk, as the audio arrives."""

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
    """Computes one utterance's taps chunk by chunk, as a chunked pass over all of it would.

    It buffers the samples into blocks of fixed sizes, so that not even rounding depends on how
    they arrive.
    """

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
        # The first block also holds the right context, of `lookahead` feature frames.
        lookahead = encoder.front.receptive_field.right + encoder.lookahead * self._stride
        self._block_samples = self._chunk_samples + hop * lookahead + frontend.receptive_field.right
        self.look_ahead_seconds = self._block_samples / frontend.sample_rate
        """The algorithmic latency: the longest that a sample waits until its frame is output."""
        self._reference_param = next(encoder.front.parameters())
        self._cache: EncoderCache = {}
        self._samples: Samples = np.zeros(0, np.float32)
        self._features: list[NDArray[np.float32]] = []
        self._subsampled: list[NDArray[np.float32]] = []

    @property
    def samples_needed(self) -> int:
        """How many more samples the next chunk needs."""
        return self._block_samples - len(self._samples)

    def __call__(self, samples: Samples, is_last: bool) -> Iterator[Taps]:
        """Add samples, and yield the taps of each chunk that they complete, as a batch of one."""
        self._samples = np.concatenate([self._samples, samples])
        while len(self._samples) >= self._block_samples:
            block, self._samples = np.split(self._samples, [self._block_samples])
            self._block_samples = self._chunk_samples
            yield from self._run_chunks(block, is_last=False)
        if is_last:
            yield from self._run_chunks(self._samples, is_last=True)

    def _run_chunks(self, samples: Samples, is_last: bool) -> Iterator[Taps]:
        encoder, chunk = self._encoder, self._chunk_frames
        new_features = self._normalize(self._extract(samples, is_last))
        features = np.concatenate([*self._features, new_features])
        subsampled = np.concatenate([*self._subsampled, self._subsampling(new_features, is_last)])
        # The encoder's layers may reduce the frame rate further, by `inner_stride`.
        inner_stride = self._stride // encoder.front.receptive_field.stride
        num_features, needed = chunk * self._stride, inner_stride * (chunk + encoder.lookahead)
        while len(subsampled) >= (1 if is_last else needed):
            layers = encoder.forward_chunk(self._to_tensor(subsampled[:needed]), chunk, self._cache)
            outputs = map(Frames.from_single, [self._to_tensor(features[:num_features]), *layers])
            yield self._model.to_taps(dict(enumerate(outputs)))
            features, subsampled = features[num_features:], subsampled[inner_stride * chunk :]
        self._features, self._subsampled = [features], [subsampled]

    def _subsample(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        inputs = Frames.from_single(self._to_tensor(features))
        return self._encoder.front(inputs)[0].numpy(force=True)

    def _to_tensor(self, array: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(array).to(self._reference_param)
