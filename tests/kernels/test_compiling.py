import os
import subprocess
import sys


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
