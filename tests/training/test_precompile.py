"""The helper that compiles kernels while a first run starts."""

import os
import subprocess
import sys

import pytest

from sonant.kernels.runtime import jit
from sonant.training import precompile

TRAIN_AND_LIST_COMPILED = """
import sys
from numba.core import event
from sonant.kernels.runtime.jit import is_cached
from tests.helpers import train

assert is_cached("beam_search.trace")
with event.install_recorder("numba:compile") as recorder:
    train(sys.argv[1], sys.argv[2], updates=2)
print(*{item.data["dispatcher"].py_func.__module__ for _, item in recorder.buffer})
"""


@pytest.mark.slow
def test_training_needs_the_very_kernels_that_the_helper_compiles(corpus, tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "loops")}
    subprocess.run([sys.executable, "-m", precompile.__name__], env=environment, check=True)
    command = [sys.executable, "-c", TRAIN_AND_LIST_COMPILED, corpus, tmp_path / "run"]
    modules = set(subprocess.check_output(command, env=environment, text=True).split())
    assert "sonant.kernels.losses.ctc_loops" in modules
    assert not modules & {"sonant.kernels.encoder_loops", "sonant.kernels.beam_search"}


@pytest.mark.parametrize(
    ("is_cached", "cores", "starts"), [(False, 2, True), (True, 2, False), (False, 1, False)]
)
def test_the_helper_starts_only_if_it_can_help_and_ends_with_the_run(
    monkeypatch, is_cached, cores, starts
):
    helpers, start = [], subprocess.Popen
    monkeypatch.setattr(jit, "is_cached", lambda _: is_cached)
    monkeypatch.setattr(precompile, "core_count", lambda: cores)
    monkeypatch.setattr(
        subprocess, "Popen", lambda *args, **kw: helpers.append(start(*args, **kw)) or helpers[-1]
    )
    with pytest.raises(KeyError), precompile.compiling_ahead():
        assert precompile.is_compiling_ahead() == starts
        raise KeyError
    assert [bool(helper.poll()) for helper in helpers] == [True] * starts
    assert not precompile.is_compiling_ahead()
