"""A decoder network for a search whose hypotheses have written different numbers of tokens."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sonant.model.decoders.base import DecoderNetwork
from sonant.search.sequences import Ints, Rows


class NetworkPredictor:
    def __init__(self, network: DecoderNetwork, finish: Callable[[Tensor], Tensor]) -> None:
        """`finish` makes the prediction from the network's features."""
        self._network, self._finish = network, finish

    def start(self, count: int) -> Rows:
        state = (part.numpy(force=True) for part in self._network.start(count, ()))
        first = np.full(count, self._network.embedding.num_embeddings - 1)
        return self.advance((first, *state), first)

    @torch.no_grad()
    def advance(self, rows: Rows, tokens: Ints) -> Rows:
        device = self._network.embedding.weight.device
        read, *state = (torch.from_numpy(one).to(device) for one in (tokens[:, None], *rows[1:]))
        decoded = self._network(read, tuple(state), ())
        parts = self._finish(decoded.features[:, 0]), *decoded.state
        return tuple(part.numpy(force=True) for part in parts)
