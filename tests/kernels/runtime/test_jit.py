import os
import subprocess
import sys
from pathlib import Path

from sonant.kernels.runtime import jit


def test_compiling_is_announced_only_until_it_is_cached(tmp_path):
    (tmp_path / "text.txt").write_text("a b c\nb c a\n")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "loops")}
    command = [sys.executable, "-m", "sonant", "lm", "train", "text.txt", "--out"]
    first, second = (
        subprocess.run(
            [*command, name], cwd=tmp_path, env=environment, capture_output=True, check=True
        )
        for name in ("first.arpa", "second.arpa")
    )
    assert (first.stderr.count(b"Compiling"), second.stderr.count(b"Compiling")) == (1, 0)


def test_loops_are_kept_wherever_there_is_room(tmp_path, monkeypatch, caplog):
    (blocked := tmp_path / "a file").touch()
    monkeypatch.setattr(jit.config, "CACHE_DIR", str(blocked))
    monkeypatch.setenv("SONANT_CACHE", str(tmp_path / "cache"))
    assert Path(jit._cache_dir.__wrapped__()).parent == tmp_path / "cache"
    monkeypatch.setenv("SONANT_CACHE", str(blocked))
    assert Path(jit._cache_dir.__wrapped__()).is_dir() and "cannot be kept" in caplog.text
