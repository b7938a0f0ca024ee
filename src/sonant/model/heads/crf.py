"""What a CTC head needs for CTC-CRF: a correction to its logits, and a trigram of its tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sonant.utils.settings import SettingError

MAX_TOKENS = 100
"""The largest vocabulary. The trigram is a table, which for this many tokens takes 4 MB."""
_DISCOUNT = 0.8


class CrfLayer(nn.Module):
    """Gives what is added to a CTC head's logits to get its scores under CTC-CRF.

    As a correction that starts at zero, those scores keep the timing of CTC's, and follow whatever
    else changes the head, such as a correction by its user.
    """

    trigram: Tensor
    """The log weight of each token after each two, (V + 1, V + 1, V), where V is the start."""

    def __init__(self, width: int, num_tokens: int, head_name: str) -> None:
        super().__init__()
        if num_tokens > MAX_TOKENS:
            reason = f"it is for at most {MAX_TOKENS} tokens, not {num_tokens:,}. Set it to 0."
            raise SettingError(("model", "heads", head_name, "crf_weight"), reason)
        self.output = nn.Linear(width, num_tokens + 1)
        for param in self.output.parameters():
            nn.init.zeros_(param)
        self.register_buffer("trigram", torch.zeros(num_tokens + 1, num_tokens + 1, num_tokens))

    def forward(self, hidden: Tensor) -> Tensor:  # (B, T, D) → (B, T, V + 1)
        """Compute the correction."""
        return self.output(hidden)

    def fit(self, targets: Sequence[NDArray[np.int32]]) -> None:
        """Estimate the trigram from the training transcripts' tokens."""
        self.trigram.copy_(torch.from_numpy(estimate_trigram(targets, self.trigram.size(2))))


def estimate_trigram(targets: Sequence[NDArray[np.int32]], size: int) -> NDArray[np.float64]:
    """Return log-probabilities by interpolated absolute discounting, less their mean.

    With that offset a typical token costs nothing, so the blank is not favoured. A transcript that
    is repeated counts once, and an n-gram that only one transcript has is left out, for privacy.
    """
    distinct = {np.asarray(target, np.int64).tobytes() for target in targets}
    padded = [np.append([size, size], np.frombuffer(key, np.int64)) for key in distinct]
    trigrams = [(ids[:-2] * (size + 1) + ids[1:-1]) * size + ids[2:] for ids in padded]
    shape, nothing = (size + 1, size + 1, size), np.zeros(0, np.int64)

    def count(ngrams: Sequence[NDArray[np.int64]], length: int) -> NDArray[np.int64]:
        return np.bincount(np.concatenate([nothing, *ngrams]), minlength=length)

    probs = np.full(size, 1 / size)
    for order in (1, 2, 3):
        length = int(np.prod(shape[-order:]))
        ngrams = [codes % length for codes in trigrams]
        is_shared = count([np.unique(codes) for codes in ngrams], length) > 1
        counts = count(ngrams, length).reshape(shape[-order:])
        kept = (counts - _DISCOUNT) * is_shared.reshape(counts.shape)
        totals = counts.sum(axis=-1, keepdims=True).clip(min=1)
        probs = kept / totals + (1 - kept.sum(axis=-1, keepdims=True) / totals) * probs
    log_probs: NDArray[np.float64] = np.log(probs)
    return log_probs - float((counts * log_probs).sum() / max(counts.sum(), 1))
