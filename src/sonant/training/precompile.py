"""Compiling the CPU kernels in a second process, while the first run after installing starts.

numba compiles on one core, and keeps what it has compiled on disk. So a helper process runs a tiny
model and a tiny search, and the trainer finds most kernels ready by the time it needs them. It
never waits for the helper: it compiles for itself whatever is still missing.

This module imports little, so that the helper starts before PyTorch has been imported.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sonant.utils.parallel import core_count

_LAST_KERNELS = "encoder_loops.patch_embed_backward", "beam_search.trace"  # Of its two jobs.
_is_helping = ContextVar("is_helping", default=False)


@contextmanager
def compiling_ahead() -> Iterator[None]:
    """Run the helper during the block, unless its work is done or it would have no core."""
    from sonant.kernels.runtime.jit import is_cached

    if all(map(is_cached, _LAST_KERNELS)) or core_count() < 2:
        yield
        return
    command = [sys.executable, "-P", "-m", __name__]  # -P keeps the working folder off the path.
    hidden = subprocess.DEVNULL  # If it fails, so will the trainer, with a better message.
    with subprocess.Popen(command, stdin=hidden, stdout=hidden, stderr=hidden) as helper:
        token = _is_helping.set(True)
        try:
            yield
        finally:
            _is_helping.reset(token)
            helper.kill()


def is_compiling_ahead() -> bool:
    """Return whether a helper was started for this run, and so will compile the beam search."""
    return _is_helping.get()


def compile_kernels() -> None:
    """Compile the default encoder's layers and the beam search, by using each of them once."""
    import numpy as np
    import torch

    from sonant.kernels import LANES
    from sonant.model.encoders.conformer import LeanSettings
    from sonant.model.encoders.fused import use_fused_kernels
    from sonant.model.taps import Frames
    from sonant.search.beam import BeamSettings
    from sonant.search.lexicon import SearchLexicon
    from sonant.search.scorers import Emissions, FrameScores
    from sonant.text.normalizer import TextPolicy
    from sonant.text.tokenizer import TokenizerSettings

    torch.set_num_threads(1)
    encoder = LeanSettings(width=LANES, layers=1, dropout=0.0, mean_norm_every=1).build(LANES)
    use_fused_kernels(encoder)
    encoder(Frames.from_single(torch.zeros(20, LANES)))[-1].values.sum().backward()

    policy = TextPolicy()
    tokenizer = TokenizerSettings.parse("char").learn(["a b"], policy)
    search = BeamSettings().build(SearchLexicon(tokenizer, policy))
    search(FrameScores([Emissions(np.zeros((2, len(tokenizer) + 1), np.float32))]))


if __name__ == "__main__":
    compile_kernels()
