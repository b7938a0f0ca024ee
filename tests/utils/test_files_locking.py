import subprocess
import sys

import pytest

from sonant.utils.errors import SonantError
from sonant.utils.files import dir_lock, file_lock


def test_a_second_writer_is_refused_under_any_name_and_nothing_is_left(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "new")
    with file_lock(tmp_path / "new/file"), file_lock(tmp_path / "new/other"):
        for name in ("new/file", "link/file", "new/../new/file"):
            with pytest.raises(SonantError, match="in use"), file_lock(tmp_path / name):
                pass
    with dir_lock(tmp_path / "a/b"):
        for lock in (file_lock, dir_lock):
            with pytest.raises(SonantError, match="in use"), lock(tmp_path / "a/b"):
                pass
    assert [path.name for path in tmp_path.iterdir()] == ["link"]


@pytest.mark.parametrize("name", ["model.sonant", "checkpoints/average.sonant"])
def test_a_model_in_a_run_folder_takes_the_lock_of_the_run(tmp_path, name):
    (tmp_path / "run.json").write_text("{}")
    with (
        dir_lock(tmp_path),
        pytest.raises(SonantError, match="in use"),
        file_lock(tmp_path / name),
    ):
        pass
    with dir_lock(tmp_path), file_lock(tmp_path / "transcripts.txt"):
        assert (tmp_path / ".transcripts.txt.lock").exists()


def test_a_killed_writer_blocks_nobody(tmp_path):
    code = "import os, sys, sonant.utils.files as f\nwith f.file_lock(sys.argv[1]): os._exit(9)"
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "file"]).returncode == 9
    with file_lock(tmp_path / "file"):
        pass
    assert not list(tmp_path.iterdir())
