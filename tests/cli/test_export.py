from pathlib import Path

from sonant.model.io import save_model
from tests.helpers import tiny_transducer


def test_it_lists_its_files_and_replaces_none(sonant):
    save_model(tiny_transducer(), Path("own.sonant"))
    status, out, messages = sonant("export", "own.sonant", "--out", "new/a.onnx", "--int8")
    names = ["new/a.onnx", "new/a.start.onnx", "new/a.decoder.onnx", "new/a.joiner.onnx"]
    assert (status, out.split(), messages) == (0, names, "")
    assert sorted(map(str, Path("new").iterdir())) == sorted(names)

    for name in names[:3]:
        Path(name).write_text("mine")
        status, _, messages = sonant("export", "own.sonant", "--out", "new/a.onnx")
        assert status == 2 and f"{name} exists" in messages and Path(name).read_text() == "mine"
        Path(name).unlink()


def test_mistakes_exit_2_and_write_nothing(sonant):
    save_model(tiny_transducer(), Path("own.sonant"))
    for options, message in (
        (["--out", "a", "--format", "hf"], "no equivalent of the lean encoder"),
        (["--out", "a.onnx", "--chunk", "-1"], "chunk_seconds"),
        (["--out", "own.sonant/a.onnx"], "Cannot write own.sonant/a.onnx"),
    ):
        status, out, messages = sonant("export", "own.sonant", *options)
        assert (status, out) == (2, "") and message in messages
    assert list(Path().iterdir()) == [Path("own.sonant")]
