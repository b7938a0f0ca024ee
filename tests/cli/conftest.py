import pytest

from sonant.cli.main import run


@pytest.fixture
def sonant(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and returns its status, output and messages."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return command
