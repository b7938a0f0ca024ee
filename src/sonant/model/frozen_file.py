"""Storing a model's frozen weights once, for all the checkpoints and models that have them.

Such a file leaves them out, and its header's `frozen` gives their names and their digest. They are
looked for in its folder and its run folder: in a `frozen-DIGEST.weights`, or else in a
`model.sonant`. Only their content identifies them, so a folder can be moved and a model tuned.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor, nn

from sonant.model.file_format import MODEL_FORMAT, validate_frozen_reference
from sonant.utils.errors import SonantError
from sonant.utils.files import find_run_dir, wrap_write_errors
from sonant.utils.settings import RawConfig
from sonant.utils.tensor_file import TensorFileFormat, digest_tensors

FROZEN_FORMAT = TensorFileFormat("file of frozen weights", version=MODEL_FORMAT.version)
FROZEN_FILES = "frozen-*.weights"
MIN_FROZEN_BYTES = 20_000_000
"""Frozen weights that are smaller than this are stored in every file, like any others."""


def frozen_file_name(digest: str) -> str:
    """Return the name of the file that holds the frozen weights with this digest."""
    return FROZEN_FILES.replace("*", digest[:16])


class MissingFrozenWeightsError(SonantError):
    """The frozen weights that a file refers to are not in any of the places that they could be."""

    def __init__(self, path: Path, file_name: str) -> None:
        super().__init__(
            f"{path} holds only the weights that were trained, and the frozen ones that go with "
            "them are missing or damaged. Move it back to the folder that it was written in, or "
            f"put beside it the {file_name} that was written with it. A run that has stopped may "
            "have no such file, and then its model.sonant serves."
        )
        self.file_name = file_name


@dataclass(frozen=True)
class FrozenWeights:
    """The tensors of a state dict that are stored apart, by their names, and their SHA-256."""

    tensors: Mapping[str, Tensor]
    digest: str

    @classmethod
    def from_model(cls, model: nn.Module, names: Collection[str]) -> Self | None:
        """Return the named weights, uncopied, or `None` if they are too small to store apart."""
        tensors = {name: tensor for name, tensor in model.state_dict().items() if name in names}
        if sum(tensor.nbytes for tensor in tensors.values()) < MIN_FROZEN_BYTES:
            return None
        return cls(tensors, digest_tensors((name, tensors[name]) for name in sorted(tensors)))

    @classmethod
    def find(cls, header: RawConfig, path: Path, known: Self | None = None) -> Self | None:
        """Return the frozen weights that a file's header refers to, or `None` if it has them all.

        If they are the `known` ones, nothing is read.
        """
        if "frozen" not in header:
            return None
        validate_frozen_reference(header, path)
        digest, names = header["frozen"]["digest"], sorted(header["frozen"]["names"])
        if known and known.digest == digest:
            return known
        for source in _possible_sources(path, digest):
            with suppress(SonantError):
                tensors = dict(MODEL_FORMAT.read_tensors(source, names))
                if digest_tensors(tensors.items()) == digest:
                    return cls(tensors, digest)
        raise MissingFrozenWeightsError(path, frozen_file_name(digest))

    def reference(self) -> RawConfig:
        """Return what a file that leaves these weights out has in its header."""
        return {"frozen": {"digest": self.digest, "names": sorted(self.tensors)}}

    def path_in(self, folder: Path) -> Path:
        """Return the path that their file has in a folder."""
        return folder / frozen_file_name(self.digest)

    def write(self, folder: Path) -> None:
        """Write their file, which must be done before writing any file that refers to them."""
        FROZEN_FORMAT.write(self.path_in(folder), {}, self.tensors)

    def is_stored_in(self, path: Path) -> bool:
        """Return whether a file holds them all, undamaged. It is read one tensor at a time."""
        try:
            stored = MODEL_FORMAT.read_tensors(path, sorted(self.tensors))
            return digest_tensors(stored) == self.digest
        except SonantError:
            return False

    def merge_into(self, model: Path) -> None:
        """Make a run's `model.sonant` self-contained, and then delete their file beside it."""
        if MODEL_FORMAT.read_header(model).get("frozen") == self.reference()["frozen"]:
            header, tensors = MODEL_FORMAT.read(model)
            del header["frozen"]
            MODEL_FORMAT.write(model, header, {**self.tensors, **tensors})
        if self.is_stored_in(model):
            with wrap_write_errors(model.parent):
                self.path_in(model.parent).unlink(missing_ok=True)


def _possible_sources(path: Path, digest: str) -> Iterator[Path]:
    """Yield the files that may hold a file's frozen weights. A link is also followed."""
    files = path.absolute(), path.resolve()
    for folder in dict.fromkeys(f for file in files for f in (find_run_dir(file), file.parent)):
        yield folder / frozen_file_name(digest)
        yield folder / "model.sonant"


def read_model_file(
    path: Path, known: FrozenWeights | None = None
) -> tuple[RawConfig, dict[str, Tensor]]:
    """Return a model file's header and all its tensors, with any that are stored apart."""
    header, tensors = MODEL_FORMAT.read(path)
    frozen = FrozenWeights.find(header, path, known)
    return header, {**frozen.tensors, **tensors} if frozen else tensors


def delete_unused_frozen_files(folder: Path) -> None:
    """Delete the files of frozen weights to which no model in the folder refers."""
    unused = set(folder.glob(FROZEN_FILES))
    with suppress(SonantError):  # There is no telling what a model that cannot be read needs.
        for model in folder.glob("*.sonant") if unused else ():
            if "frozen" in (header := MODEL_FORMAT.read_header(model)):
                validate_frozen_reference(header, model)
                unused.discard(folder / frozen_file_name(header["frozen"]["digest"]))
        for path in unused:
            path.unlink(missing_ok=True)
