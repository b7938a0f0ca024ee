import pytest

from sonant.utils.console import escape_control_chars
from sonant.utils.errors import SonantError, import_extra
from sonant.utils.files import UniqueFileNames, atomic_write, parse_data_path


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    atomic_write(tmp_path / "file", "old")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(SonantError, match="No space left"):
        atomic_write(tmp_path / "file", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_colon_in_a_name_is_not_a_split(tmp_path):
    (tmp_path / "a:b").mkdir()
    assert parse_data_path(tmp_path / "a:b") == (tmp_path / "a:b", None)
    assert parse_data_path(f"{tmp_path}/a:b:test") == (tmp_path / "a:b", "test")


def test_control_characters_are_spelled_out():
    assert escape_control_chars("a\x1b[2Jb\n") == "a\\x1b[2Jb\n"


def test_a_missing_extra_says_how_to_install_it():
    with pytest.raises(SonantError, match=r'pip install "sonant\[track\]"'):
        import_extra("a_module_that_is_absent", "track")


def test_a_write_waits_for_a_reader_where_the_system_makes_it(tmp_path, monkeypatch):
    real, refusals = type(tmp_path).replace, [PermissionError(13, "In use")] * 2

    def replace(*paths):
        if refusals:
            raise refusals.pop()
        real(*paths)

    monkeypatch.setattr(type(tmp_path), "replace", replace)
    monkeypatch.setattr("sonant.utils.files._RETRY_DELAYS_SECONDS", (0, 0))
    atomic_write(tmp_path / "file", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


def test_no_file_is_named_as_a_windows_device():
    stems = map(UniqueFileNames().allocate, ["con", "NUL.take", "com1", "console"])
    assert list(stems) == ["con_", "NUL_.take", "com1_", "console"]


def test_names_become_harmless_and_distinct_stems():
    names = ["../a", " .b", "-c", "", "..", "d\udcff", "É", "é", "ə" * 300]
    stems = ["_._a", "_b", "_c", "_", "_.", "d_", "É", "é-2", "ə" * 100]
    assert list(map(UniqueFileNames().allocate, names)) == stems
